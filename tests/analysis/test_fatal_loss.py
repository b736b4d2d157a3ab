"""Estimates go on after a loss exactly when a real job would."""

import re
from itertools import combinations, product

import pytest

from megatron_ntp.estimate.config.job_config import load_config, megatron_flags
from megatron_ntp.estimate.cost.loss import cost_model, estimate_loss, fatal_loss_warning
from megatron_ntp.layout.placement import place
from megatron_ntp.units import GIB

TORCH_SAVES = {"save": "saved", "ckpt_format": "torch"}
TP4 = {"tensor_model_parallel_size": 4}
EP4 = {"tensor_model_parallel_size": 1, "num_experts": 4, "expert_model_parallel_size": 4}
CP2 = {"context_parallel_size": 2}
ONE_REPLICA = ["--world-size", 2, "--set", "save=saved", "--set", "failures.per-gpu-day=0.05"]


@pytest.fixture
def tiny(configs):
    return load_config(configs / "tiny.yaml").arguments


@pytest.mark.parametrize(
    ("changes", "world_size", "words"),
    [
        (TORCH_SAVES, 2, "only one replica, and saving from a smaller shape needs --ckpt-format"),
        (TORCH_SAVES | CP2, 4, "--ckpt-format torch_dist"),
        (TORCH_SAVES | EP4, 4, "only one team of replicas, and saving"),
        (TORCH_SAVES | {"ntp_spares": 1}, 3, "Once its spares are used up"),
        ({"no_pad_vocab_size": True}, 2, "--padded-vocab-size"),
        ({"disable_pad_vocab_size": True}, 2, "--padded-vocab-size"),
        ({"pad_vocab_size": False}, 2, "--padded-vocab-size"),
        (TP4 | {"ntp_min_tp_size": 3}, 4, "--ntp-min-tp-size 3"),
        (TORCH_SAVES | {"ntp_min_tp_size": 2}, 2, "torch_dist, and --ntp-min-tp-size 2"),
        (TORCH_SAVES | {"tensor_model_parallel_size": 1}, 1, "replica, and at TP1"),
    ],
)
def test_a_loss_that_ends_the_job_is_explained(tiny, changes, world_size, words):
    assert estimate_loss(tiny | changes, world_size, "h100").degraded_step_seconds is None
    assert words in fatal_loss_warning(cost_model(tiny | changes, world_size, "h100"))


@pytest.mark.parametrize(
    ("changes", "world_size"),
    [
        (TORCH_SAVES, 4),
        ({"ckpt_format": "torch"}, 2),
        ({"save": "saved"}, 2),
        ({"no_pad_vocab_size": True, "padded_vocab_size": 256}, 2),
        (EP4 | {"no_pad_vocab_size": True}, 4),
        (TP4 | {"ntp_min_tp_size": 2}, 4),
    ],
)
def test_a_job_one_flag_away_from_those_goes_on(tiny, changes, world_size):
    assert estimate_loss(tiny | changes, world_size, "h100").degraded_step_seconds > 0
    assert fatal_loss_warning(cost_model(tiny | changes, world_size, "h100")) is None


def test_no_job_ends_without_a_cause(tiny):
    shapes = [{}, TP4, EP4, CP2, {"pipeline_model_parallel_size": 2}]
    limits = [{}, TORCH_SAVES, {"no_pad_vocab_size": True}]
    for shape, limit, min_tp, gpus in product(shapes, limits, (1, 2), (4, 8)):
        flags = tiny | shape | limit | {"ntp_min_tp_size": min_tp}
        if min_tp <= flags["tensor_model_parallel_size"]:
            ends = estimate_loss(flags, gpus, "h100").degraded_step_seconds is None
            warning = fatal_loss_warning(cost_model(flags, gpus, "h100"))
            assert ends == bool(warning), flags
            assert not ends or not warning.endswith("and ."), flags


@pytest.mark.parametrize(("changes", "world_size"), [({}, 4), (TORCH_SAVES, 6), (EP4, 8), (CP2, 8)])
def test_a_warning_means_that_some_loss_leaves_no_layout(tiny, changes, world_size):
    cost = cost_model(tiny | changes | {"global_batch_size": 48}, world_size, "h100")
    ranks = range(world_size)
    domains = [rank // 2 for rank in ranks]
    topology, verdicts = cost.job.topology(domains), set()
    for failed in (some for size in ranks for some in combinations(ranks, size)):
        if place(topology, failed):
            ends = not all(place(topology, {*failed, rank}) for rank in ranks)
            assert ends == bool(fatal_loss_warning(cost, failed, domains)), failed
            verdicts.add(ends)
    assert verdicts == {True, False}


@pytest.mark.parametrize("world_size", [32, 64])
def test_a_loss_after_which_healthy_ranks_overflow_ends_the_job(configs, tmp_path, world_size):
    """Even in the most frugal shape, which is all that is left on a GPU that only just fits."""
    flags = load_config(configs / "llama3-70b.yaml").arguments | {
        "recompute_granularity": "full",
        "global_batch_size": 64,
    }
    whole = estimate_loss(flags, world_size, "h100").gpu_memory_bytes / GIB

    def outcome(memory):
        (tmp_path / "gpu.yaml").write_text(f"{{base: h100, memory-gib: {memory}}}")
        job = flags, world_size, str(tmp_path / "gpu.yaml")
        return estimate_loss(*job).degraded_step_seconds, fatal_loss_warning(cost_model(*job))

    step, warning = outcome(whole + 0.1)
    needed = re.search(r"would need an estimated (\S+) of", warning)
    assert step is None
    step, warning = outcome(float(needed[1]) + 0.1)
    assert step > 0 and warning is None


@pytest.mark.parametrize(
    ("world_size", "flags", "cause"),
    [
        (2, "--save saved --save-interval 2 --ckpt-format torch", "--ckpt-format torch_dist"),
        (2, "--no-pad-vocab-size", "--padded-vocab-size"),
        (4, "--ntp-failed-ranks 0,1 --ntp-min-tp-size 2", "--ntp-failed-ranks leaves healthy"),
    ],
)
def test_check_predicts_no_step_for_a_job_that_would_end(check, configs, world_size, flags, cause):
    words = ["--world-size", world_size, *megatron_flags(configs / "tiny.yaml"), *flags.split()]
    assert check(*words, "--json")["degraded_step_seconds"] is None
    text = check(*words)
    assert "none: the job ends" in text and re.search(f"One lost GPU ends this job.*{cause}", text)


def test_check_refuses_failed_ranks_without_which_nothing_runs(check, configs):
    words = ["--world-size", 4, "--json", *megatron_flags(configs / "tiny.yaml")]
    words += ["--ntp-failed-ranks", "0,2", "--ntp-min-tp-size", 2]
    assert check(*words)["ok"]  # Two ranks in one domain make one whole group.
    assert check(*words, "--ntp-domain-size", 2, status=1)["refused"] == ["--ntp-failed-ranks"]


def test_simulate_gains_nothing_from_a_shrink_that_cannot_be(cli, configs):
    def simulate(ckpt_format):
        sets = [*ONE_REPLICA, "--set", f"ckpt-format={ckpt_format}", "--runs", 2]
        result = cli("simulate", configs / "tiny.yaml", *sets, "--json")
        ntp, drop = (result["strategies"][name]["goodput"] for name in ("ntp", "drop-replicas"))
        return ntp - drop, any("One lost GPU ends this job" in note for note in result["notes"])

    assert simulate("torch") == (0, True)
    gain, warns = simulate("torch_dist")
    assert gain > 0.1 and not warns


def test_plan_counts_the_wait_for_a_repair(cli, configs):
    keep = ["--keep", "tp", "--keep", "pp", "--top", 1]
    ends, shrinks = (
        ["plan", configs / "tiny.yaml", *ONE_REPLICA, *keep, "--set", f"ckpt-format={name}"]
        for name in ("torch", "torch_dist")
    )
    # Each of two GPUs fails 0.05 times a day, for 3.9 days: both are up for exp(-0.39) of the time.
    assert cli(*ends, "--json")["plans"][0]["goodput"] == pytest.approx(0.675, abs=0.03)
    assert "One lost GPU ends this job" in cli(*ends)
    assert "ends this job" not in cli(*shrinks)
