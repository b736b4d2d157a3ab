from functools import cache

import pytest

import published_runs as published
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.hardware import load_hardware
from megatron_ntp.estimate.config.job import Job
from megatron_ntp.estimate.config.job_config import load_config
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.loss import estimate_loss
from megatron_ntp.estimate.cost.memory import activation_bytes
from megatron_ntp.units import GIB


@pytest.fixture
def llama(configs):
    return load_config(configs / "llama3-70b.yaml").arguments


@pytest.fixture(scope="module", autouse=True)
def _estimate_each_published_run_once():
    with pytest.MonkeyPatch.context() as patch:
        for group in (published.FITTED, published.HELD_OUT_DENSE, published.HELD_OUT_MIXTURES):
            for title, source in group.items():
                patch.setitem(group, title, cache(lambda source=source: list(source())))
        yield


def test_step_times_of_runs_that_the_model_was_not_fitted_to():
    for source in published.HELD_OUT_DENSE.values():
        assert published.mean_error(list(source())) < 0.10
    assert max(abs(run.error) for run in published.runs(published.HELD_OUT_DENSE)) < 0.15
    assert published.mean_error(published.runs(published.HELD_OUT_MIXTURES)) < 0.20
    assert published.mean_error(published.held_out_on_h100_and_b200()) < 0.10


def test_every_published_run_fits_its_gpus():
    groups = published.FITTED, published.HELD_OUT_DENSE, published.HELD_OUT_MIXTURES
    for name, _, estimate, _ in published.runs(*groups):
        assert estimate.gpu_memory_bytes <= estimate.gpu_capacity_bytes, name


def test_megatron_lms_llama_3_example_fits_with_its_weights_in_fp8():
    flags = published.OVERLAPPED | published.MODELS["Llama3-8B"] | published.OPTIONS["fp8"]
    flags |= {"seq_length": 8192, "global_batch_size": 128, "grad_reduce_in_bf16": True}
    example, wide = (
        estimate_loss(flags | {"fp8_param_gather": is_on}, 8, "h100") for is_on in (True, False)
    )
    assert example.fits
    tables = 2 * 128256 * 4096
    assert wide.gpu_memory_bytes - example.gpu_memory_bytes == example.parameters - tables


def test_tp_overlap_helps_only_healthy_replicas(llama):
    plain, overlapped = (
        CostModel(Job.from_flags(llama | {"tp_comm_overlap": is_on}, 1024), load_hardware("h100"))
        for is_on in (False, True)
    )
    assert 0.8 < overlapped.step_seconds / plain.step_seconds < 0.97
    degraded = plain.job.degraded_at(7)
    assert overlapped.pace(degraded) == plain.pace(degraded)


@pytest.mark.parametrize("name", published.KORTHIKANTI)
def test_published_activations_and_the_gain_of_selective_recomputation(name):
    # Only the step times of these runs were fitted to, by one efficiency for both settings.
    plain, full, selective = (
        published.korthikanti_estimate(name, settings)
        for settings in ({}, published.FULL, published.SELECTIVE)
    )
    sizes = (plain.activation_bytes / GIB, selective.activation_bytes / GIB)
    assert sizes == pytest.approx(published.KORTHIKANTI[name][2], rel=0.01)
    assert 1.20 < full.step_seconds / selective.step_seconds < 1.35


def test_parameters_of_llama_3(llama):
    assert estimate_loss(llama, 1024, "h100").parameters == pytest.approx(70.55e9, rel=1e-3)


def test_one_lost_gpu(llama):
    loss = estimate_loss(llama, 1024, "h100")
    job = Job.from_flags(llama, 1024)
    shard = job.parameters(job.whole, 0).dense
    assert 1 < loss.degraded_step_seconds / loss.step_seconds < 8 / 7
    grown = loss.healthy_gpu_memory_bytes - loss.gpu_memory_bytes
    assert grown == pytest.approx(
        12 * shard * (1 / 31 - 1 / 32) + 4 * shard / 31, abs=2
    )  # and staging
    assert loss.mirror_bytes_per_rank == pytest.approx(48 * shard / 31)
    assert loss.gpu_memory_bytes < loss.degraded_gpu_memory_bytes < loss.gpu_capacity_bytes


def test_a_lone_replica_falls_back_to_the_next_degree_that_divides(llama):
    flags = llama | {"global_batch_size": 64, "pipeline_model_parallel_size": 1, "num_layers": 20}
    loss = estimate_loss(flags, 8, "h200")
    halved = estimate_loss(flags | {"tensor_model_parallel_size": 4}, 4, "h200")
    assert loss.degraded_step_seconds == pytest.approx(halved.step_seconds)
    assert (loss.healthy_gpu_memory_bytes, loss.degraded_gpu_memory_bytes) == (
        halved.gpu_memory_bytes,
        0,
    )


def test_tp1_drops_a_replica_or_stops(llama):
    flags = llama | {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
    two = estimate_loss(flags, 2, "h100")
    assert two.degraded_step_seconds / two.step_seconds == pytest.approx(2, rel=0.01)
    assert estimate_loss(flags, 1, "h100").degraded_step_seconds is None


def test_experts_cost_time_when_active_and_memory_when_held(llama):
    dense = estimate_loss(llama, 1024, "h100")
    top1, top2 = (
        estimate_loss(llama | {"num_experts": 8, "moe_router_topk": k}, 1024, "h100")
        for k in (1, 2)
    )
    spread = estimate_loss(
        llama | {"num_experts": 8, "expert_model_parallel_size": 8}, 1024, "h100"
    )
    assert dense.step_seconds < top1.step_seconds < top2.step_seconds
    assert dense.gpu_memory_bytes < spread.gpu_memory_bytes < top2.gpu_memory_bytes


def test_a_huge_job_is_assigned_as_a_smaller_one_of_its_proportions(llama):
    def slowdown(dp):
        job = Job.from_flags(llama | {"global_batch_size": 16 * dp}, 32 * dp)
        cost = CostModel(job, load_hardware("h100"))
        return (
            cost.step(((job.whole, dp * 3 // 4), (job.degraded_at(7), dp // 8))).seconds
            / cost.step_seconds
        )

    assert slowdown(4096) == pytest.approx(slowdown(512), rel=0.01)


def test_hardware_is_data(llama, tmp_path):
    own = tmp_path / "gpu.yaml"
    own.write_text("base: h200\ntflops: 500\n")
    a100, mine, h100, h200, gb200 = (
        estimate_loss(llama, 1024, name) for name in ("a100", str(own), "H100", "h200", "gb200")
    )
    steps = [loss.step_seconds for loss in (a100, mine, h100, h200, gb200)]
    assert steps == sorted(set(steps), reverse=True)
    assert mine.gpu_capacity_bytes == h200.gpu_capacity_bytes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: h100\ntflop: 5\n", "gpu.yaml:2: unknown key 'tflop'; did you mean 'tflops'"),
        (
            "base: h100\nmatmul-efficiency: 70\n",
            "gpu.yaml:2: matmul-efficiency must be above 0 and at most 1",
        ),
        ("tflops: 5\n", "missing memory-gib"),
    ],
)
def test_a_bad_hardware_file_is_named(tmp_path, text, message):
    (tmp_path / "gpu.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_hardware(str(tmp_path / "gpu.yaml"))


@pytest.mark.parametrize(("recompute", "stored"), [(None, 9), ("selective", 2)])
def test_a_degraded_rank_stores_the_kv_heads_that_attention_repeats(llama, recompute, stored):
    # At TP7, a rank's 9 query heads are split 7 + 2 over two groups, so each needs its own copy.
    def activations(groups):
        flags = {"num_query_groups": groups, "recompute_granularity": recompute}
        job = Job.from_flags(llama | flags | {"num_layers_per_virtual_pipeline_stage": None}, 1024)
        return job, activation_bytes(job, job.whole._replace(degree=7, is_degraded=True))

    (job, grouped), (_, one_kv_head) = activations(8), activations(1)
    a_head = 2 * 128 * 2 * job.tokens(7) * job.model.layers  # keys and values, in bf16
    assert grouped - one_kv_head == (stored - 1) * a_head
