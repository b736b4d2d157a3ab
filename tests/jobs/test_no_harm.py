"""Without a hardware fault a job is stock's to the bit, whatever its data and its files do."""

import math

import pytest

from harness import (
    Spec,
    assert_same_curve,
    blamed,
    column,
    layouts,
    other_release,
    quick,
    slow,
)
from jobs import OVERLAPPED, state_gaps
from test_experts import MOE

DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
SPEC = Spec(tp=2, dp=2, steps=8, flags=f"{OVERLAPPED} {DROPOUT}")
IN_STEP_5 = 8 * 4 + 3


def assert_same_bits(job, stock):
    for field in ("iteration", "consumed_samples", "loss", "grad_norm"):
        assert column(job, field) == column(stock, field)


def assert_unharmed(job, stock):
    assert not job.events("fault") + job.events("drained")
    assert len(layouts(job)) == 1
    assert len(job.events("rank_started")) == len(stock.events("rank_started"))
    assert_same_bits(job, stock)


SPIKY = {
    "auto": (SPEC, "--ntp-batch-policy auto"),
    "exact": (SPEC.but(tp=1, dp=4), ""),
    "shrink": (SPEC.but("--sequence-parallel --num-workers 1"), "--ntp-batch-policy shrink"),
    "interleaved": (
        SPEC.but("--num-layers 4 --num-layers-per-virtual-pipeline-stage 1", tp=1, pp=2),
        "--ntp-snapshot-interval 3",
    ),
    "experts": (SPEC.but(f"{MOE} --expert-model-parallel-size 2", tp=1, dp=4), ""),
    "fp8": (SPEC.but("--bf16 --fp8-format hybrid", on_gpu=True), ""),
}


@pytest.mark.parametrize("name", [quick("auto"), "exact", *map(slow, [*SPIKY][2:])])
def test_a_spike_in_the_data_is_replayed_and_leaves_no_trace(jobs, name):
    (spec, flags), probe = SPIKY[name], {"spike": [IN_STEP_5, 300]}
    job = jobs.run(spec, flags, probe=probe)
    assert column(job, "iteration", "replay") == [5]
    assert column(job, "loss")[4] > 10 * column(job, "loss")[3]
    assert_unharmed(job, jobs.stock(spec, probe=probe))


@pytest.mark.parametrize("sample", [8 * 4, 8 * 4 + 7], ids=["healthy", "degraded"])
def test_a_spike_beside_a_degraded_team_blames_nobody(jobs, sample):
    spec, probe = Spec(2, 2, 6, OVERLAPPED), {"spike": [sample, 300]}
    job = jobs.run(spec, "--ntp-failed-ranks 3", probe=probe)
    assert column(job, "iteration", "replay") == [5] and not blamed(job)
    assert_same_curve(job, jobs.stock(spec, probe=probe))


def test_a_spare_goes_on_with_the_lost_ranks_dropout_masks(jobs):
    job = jobs.run(SPEC, "--ntp-inject-fault 3@4", spares=1)
    assert blamed(job) == [3]
    assert_same_bits(job, jobs.stock(SPEC))


def test_a_job_that_does_not_check_for_nan_trains_on_as_stock_does(jobs):
    spec = SPEC.but("--bf16 --no-check-for-nan-in-loss-and-grad", tp=1)
    probe = {"spike": [IN_STEP_5, 1e22]}
    job = jobs.run(spec, probe=probe)
    assert column(job, "grad_norm")[4] is None
    assert_unharmed(job, jobs.stock(spec, probe=probe))


@pytest.mark.parametrize(
    ("flags", "saved"),
    [("", "4"), slow("--rerun-mode disabled", "3")],
    ids=["default", "no reruns"],
)
def test_a_divergence_ends_the_job_with_stocks_status_and_last_save(jobs, flags, saved):
    spec = SPEC.but(f"--save-interval 3 {flags}", saves=True)
    probe = {"spike": [IN_STEP_5, math.nan]}
    job = jobs.start(spec, probe=probe)
    assert job.wait() == [1]
    stock = jobs.start(spec, ntp=False, probe=probe)
    assert stock.wait() == [1]
    assert "found NaN" in job.stderr.splitlines()[-1] and not blamed(job)
    for each in (job, stock):
        assert (each.log_dir / "saved/latest_checkpointed_iteration.txt").read_text() == saved
    assert not any(state_gaps(job.log_dir / "saved", stock.log_dir / "saved").values())


def test_a_stall_of_the_data_kills_no_reader(jobs):
    """For longer than a step may take, and then a stop."""
    spec = SPEC.but("--micro-batch-size 8 --global-batch-size 16", steps=5)
    job = jobs.run(spec, "--ntp-hang-timeout 1", probe={"slow_reads": [48, 64, 2]})
    assert column(job, "seconds")[3] > 16 and not job.events("reconfigured")
    assert_unharmed(job, jobs.stock(spec))


@pytest.mark.slow
def test_a_stall_of_all_teams_is_waited_out(jobs):
    pause = {"do": "pause", "ranks": [0, 2], "step": 4, "after": 24, "once": True}
    job = jobs.run(SPEC, "--ntp-hang-timeout 1", probe={"faults": [pause]})
    assert len(job.events("reconfigured")) == 1
    assert_unharmed(job, jobs.stock(SPEC))


def test_a_reader_whose_storage_is_slow_is_not_drained(jobs):
    spec = SPEC.but(steps=20)
    job = jobs.run(spec, "--ntp-hang-timeout 2", probe={"slow_reads": [24, 160, 0.08, 2]})
    assert min(column(job, "seconds")[3:]) > 0.3
    assert_unharmed(job, jobs.stock(spec))


@pytest.mark.parametrize(
    ("policy", "release"), [("exact", None), slow("auto", None), slow("exact", "megatron-0.20")]
)
def test_steps_are_skipped_on_every_team(jobs, policy, release):
    spec = Spec(2, 2, 12, f"{OVERLAPPED} --iterations-to-skip 2 5 6 9 12 --num-workers 1")
    env = release and other_release(release)
    faults = "--ntp-inject-fault 1@4 --ntp-inject-fault 0@8"
    job = jobs.run(spec, f"--ntp-batch-policy {policy} {faults * (policy == 'exact')}", env=env)
    assert column(job, "iteration") == [1, 3, 4, 7, 8, 10, 11]
    assert column(job, "consumed_samples") == [8 * step for step in column(job, "iteration")]
    assert layouts(job) == ([[2, 2], [1, 2], [0, 2]] if policy == "exact" else [[2, 2]])
    stock = jobs.stock(spec, env=env)
    assert column(job, "loss") == pytest.approx(column(stock, "loss"), abs=1e-4)
