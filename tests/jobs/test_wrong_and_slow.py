"""A GPU that computes wrong numbers, or a rank that is slow, is found."""

import json

import pytest

from harness import QUICK, Spec, assert_same_curve, blamed, column, slow, stop
from jobs import OVERLAPPED, read_checkpoint

SPEC = Spec(tp=2, dp=2, steps=10, flags=OVERLAPPED)
UNCHECKED = "--no-check-for-nan-in-loss-and-grad"


def wrong(rank, first_step, factor=100, place="weights"):
    return {"wrong": {"rank": rank, "from": first_step, "factor": factor, "in": place}}


@pytest.mark.parametrize(
    ("spec", "flags", "fault"),
    [
        (SPEC, "", wrong(3, 4)),
        (SPEC.but(UNCHECKED), "--ntp-failed-ranks 2", wrong(3, 4, -1000)),
        (SPEC, "", wrong(1, 4, place="activations")),
        slow(SPEC.but(pp=2), "--ntp-snapshot-interval 3", wrong(6, 5)),
        slow(SPEC.but(on_gpu=True), "", wrong(0, 4, place="activations")),
    ],
    ids=["healthy", "degraded, no NaN check", "its group's too", "PP2", "TE"],
)
def test_a_rank_whose_gradients_are_scaled_is_blamed_and_changes_nothing(jobs, spec, flags, fault):
    job = jobs.run(spec, flags, probe=fault)
    assert blamed(job) == [fault["wrong"]["rank"]]
    assert column(job, "cause", "fault") == ["computed other numbers than other GPUs did"]
    assert column(job, "iteration", "replay")[0] == fault["wrong"]["from"]
    assert_same_curve(job, jobs.stock(spec))


def test_a_wrong_last_step_is_not_saved(jobs):
    spec = SPEC.but(steps=4, saves=True)
    job = jobs.run(spec, probe=wrong(2, 4))
    assert blamed(job) == [2]
    ours, stock = (read_checkpoint(run.log_dir / "saved") for run in (job, jobs.stock(spec)))
    for name in (name for name in stock if "exp_avg." in name):
        assert (ours[name] - stock[name]).abs().max() < 1e-5, name


@pytest.mark.slow
def test_megatrons_own_check_for_a_spiky_loss_starts_a_replay(jobs):
    """It looks at a hundred losses first. This one is too mild for the gradients to tell."""
    flags = "--check-for-spiky-loss --spiky-loss-factor 2 --check-for-large-grads"
    spec = Spec(1, 2, 30, f"{flags} --micro-batch-size 1")
    job = jobs.run(spec, probe=wrong(1, 28, 5, "loss"))
    assert column(job, "cause", "replay") == ["their loss is spiky"] and blamed(job) == [1]
    assert_same_curve(job, jobs.stock(spec.but("--eval-iters 0")))


@pytest.mark.parametrize("on_gpu", [False, slow(True)], ids=["asleep", "busy, with TE"])
def test_a_slow_rank_is_drained_and_charged(jobs, on_gpu):
    spec = SPEC.but(on_gpu=on_gpu).open_ended()
    probe = {"slow": {"rank": 2, "from": 8, "seconds": 0.3, "burns": on_gpu}}
    job = jobs.start(spec, QUICK, probe=probe)
    job.wait_for_step(job.wait_for_step(tp_sizes=[2, 1]) + 2)
    same_steps = stop(job, spec)
    assert column(job, "ranks", "drained") == [[2]] and not blamed(job)
    slow_steps = column(job, "iteration", "reconfigured")[0] - 8
    report = json.loads(job.command("report", "--json").stdout)
    assert report["seconds"]["stragglers"] > 0.5 * 2 * 0.3 * slow_steps
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_seconds"])
    assert_same_curve(job, jobs.stock(same_steps))
