"""Healthy replicas keep their speed flags through a fault, and a degraded one does without."""

import pytest

from chaos import ask
from features import LLAMA
from harness import Spec, assert_same_curve, blamed, column, layouts, probed, slow, stop
from test_experts import MOE
from test_features import survive
from test_transformer_engine import FP8, THREE_REPLICAS, assert_near, pytestmark  # noqa: F401

WATCHED = {"features": True}
BLACKWELL = {"AS_ON_GPU_ARCHITECTURE": "10"}


def after_the_fault(job, field):
    """The values that ranks had in the last layout, by whether they were degraded."""
    last = {record["rank"]: record for record in probed(job, "features")}
    last.pop(1)
    return {(record["degraded"], record[field]) for record in last.values()}


def test_tp_overlap_stays_on_and_a_stranded_teammate_gets_a_new_process(jobs):
    spec = THREE_REPLICAS.but("--bf16 --tp-comm-overlap").open_ended()
    job = jobs.start(spec, probe=WATCHED | {"dies_before_mlp": [1, 3]})
    job.wait_until(lambda: [1, 2, 2] in layouts(job))
    assert after_the_fault(job, "overlapped") == {(False, True), (True, False)}
    assert ask(job, "restore", 1)
    job.wait_until(lambda: layouts(job)[-1] == [2, 2, 2])
    stock = jobs.stock(stop(job, spec))
    assert blamed(job) == [1] and column(job, "rank", "rank_started")[6:] == [0, 1]
    assert after_the_fault(job, "overlapped") == {(False, True)}
    of_healthy_rank = [each["buffers"] for each in probed(job, "features") if each["rank"] == 2]
    assert len(of_healthy_rank) > 2 and len(set(of_healthy_rank)) == 1
    assert_near(job, stock, loss=0.005, norm=0.03)


@pytest.mark.parametrize(
    "recipe",
    [
        "delayed",
        slow("tensorwise"),
        "blockwise",
        "mxfp8 --reuse-grad-buf-for-mxfp8-param-ag",
        slow("mxfp8 --reuse-grad-buf-for-mxfp8-param-ag --use-precision-aware-optimizer"),
        slow(
            "mxfp8 --reuse-grad-buf-for-mxfp8-param-ag --optimizer muon "
            "--layer-wise-param-layout compact"
        ),
    ],
)
def test_weights_stay_in_fp8(jobs, recipe):
    spec = THREE_REPLICAS.but(f"{FP8} --fp8-param-gather --fp8-recipe {recipe}")
    spec, env = spec.but("--ffn-hidden-size 384"), BLACKWELL if "mxfp8" in recipe else {}
    job = survive(jobs, spec, probe=WATCHED, env=env)
    assert after_the_fault(job, "fp8_weights") == {(False, True), (True, False)}
    assert column(job, "rung", "reconfigured") == ["local"]
    assert_near(job, jobs.stock(spec, env=env), loss=0.01, norm=0.03)


@pytest.mark.parametrize("recipe", [slow("blockwise"), "mxfp8"])
def test_blocks_of_fp8_at_a_degree_that_divides_nothing(jobs, recipe):
    """At TP3, 8 heads of 48 values go 3, 3 and 2, and 64 tokens are padded."""
    flags = (
        f"{FP8} {LLAMA} --fp8-recipe {recipe} --sequence-parallel --num-layers 1 --hidden-size 128 "
        "--ffn-hidden-size 512 --kv-channels 48 --seq-length 64 --max-position-embeddings 64"
    )
    spec, env = Spec(4, 2, 4, flags, on_gpu=True), BLACKWELL if recipe == "mxfp8" else {}
    assert_near(survive(jobs, spec, env=env), jobs.stock(spec, env=env), loss=0.02, norm=0.05)


def test_averaged_and_deferred_gradients(jobs):
    flags = (
        f"--use-distributed-optimizer {LLAMA} --ddp-average-in-collective --global-batch-size 12 "
        "--defer-embedding-wgrad-compute --wgrad-deferral-limit 2"
    )
    spec = Spec(2, 3, 3, flags, pp=2, on_gpu=True)
    job = survive(jobs, spec, probe=WATCHED)
    assert (True, True) not in after_the_fault(job, "defers")
    assert (False, True) in after_the_fault(job, "defers")
    assert_same_curve(job, jobs.stock(spec))


def test_bf16_gradients_summed_in_fp32(jobs):
    flags = "--bf16 --grad-reduce-in-bf16 --ddp-reduce-scatter-with-fp32-accumulation"
    spec = THREE_REPLICAS.but(flags)
    assert_near(survive(jobs, spec), jobs.stock(spec), loss=0.005, norm=0.03)


EXPERTS = THREE_REPLICAS.but(
    f"{MOE} --bf16 --expert-model-parallel-size 2 --moe-grouped-gemm --moe-router-dtype fp32"
)


def test_a_drain_leaves_no_teammate_in_deepeps_barrier(jobs):
    job = jobs.start(
        EXPERTS.but("--moe-token-dispatcher-type flex --moe-enable-deepep").open_ended()
    )
    job.wait_for_step(1)
    assert ask(job, "drain", 1)
    job.wait_for_step(tp_sizes=[1, 2, 2])
    assert len(job.events("rank_started")) == 6 and not blamed(job)


@pytest.mark.parametrize(
    "flags",
    [
        "--moe-enable-deepep --moe-deepep-num-sms 8 --overlap-moe-expert-parallel-comm "
        "--delay-wgrad-compute --ep-overlap-early-attn-memory-release "
        "--high-priority-a2a-comm-stream",
        "--moe-flex-dispatcher-backend hybridep --moe-flex-dispatcher-num-sms 8 "
        "--moe-hybridep-num-sms-preprocessing 32 --overlap-dispatch-backward-with-experts-wgrad",
    ],
    ids=["DeepEP", "HybridEP"],
)
def test_experts_keep_their_fast_exchanges_and_their_buffers(jobs, flags):
    spec = EXPERTS.but(f"--moe-token-dispatcher-type flex {flags}").open_ended()
    job = jobs.start(spec, "--ntp-inject-fault 1@3:backward", probe=WATCHED)
    job.wait_until(lambda: [1, 2, 2] in layouts(job))
    assert after_the_fault(job, "dispatcher") == {
        (False, "MoEFlexTokenDispatcher"),
        (True, "MoEAlltoAllTokenDispatcher"),
    }
    assert after_the_fault(job, "delays") == {(False, True), (True, False)}
    assert after_the_fault(job, "planned") == {(False, "deepep" in flags), (True, False)}
    assert ask(job, "restore", 1)
    job.wait_until(lambda: layouts(job)[-1] == [2, 2, 2])
    stock = jobs.stock(stop(job, spec))
    assert blamed(job) == [1] and set(column(job, "rung", "reconfigured")) == {"local"}
    _, *kept = (each["expert_buffers"] for each in probed(job, "features") if each["rank"] == 2)
    assert len(kept) > 1 and len(set(kept)) == 1 and None not in kept
    assert_near(job, stock, loss=0.01, norm=0.05)


@pytest.mark.parametrize(
    "flags",
    [
        "--fine-grained-activation-offloading --offload-modules attn_norm qkv_linear core_attn "
        "attn_proj --min-offloaded-tensor-size 1",
        slow("--cpu-offloading-num-layers 1"),
    ],
    ids=["by module", "by layer"],
)
def test_offloaded_activations(jobs, flags):
    spec, env = (
        THREE_REPLICAS.but(flags, steps=6),
        {"NVTE_CPU_OFFLOAD_V1": str(int("fine" in flags))},
    )
    job = survive(jobs, spec, env=env)
    assert_same_curve(job, jobs.stock(spec, env=env))


@pytest.mark.slow
def test_a_model_built_on_the_meta_device(jobs):
    spec = THREE_REPLICAS.but("--lr-decay-iters 5", tp=1)
    saved = jobs.stock(spec.but(steps=1, saves=True)).log_dir / "saved"
    meta = spec.but(f"--init-model-with-meta-device --load {saved} --override-opt_param-scheduler")
    assert_same_curve(survive(jobs, meta), jobs.stock(spec), first=1)
