"""A rank dies, its TP group goes on without it, and the job is the one that stock would run."""

from collections import Counter

import pytest

from harness import (
    Spec,
    assert_same_curve,
    assert_same_state,
    assert_shrank_in_place,
    column,
    layouts,
    probed,
    quick,
    slow,
)
from jobs import OVERLAPPED

TP4 = Spec(tp=4, dp=2, steps=10, flags=OVERLAPPED, saves=True)


@pytest.mark.parametrize("victim", [quick(0), *map(slow, range(1, 7)), 7])
def test_tp4_survives_a_kill_from_outside(jobs, victim):
    stock = jobs.stock(TP4)
    job = jobs.start(TP4)
    job.wait_for_step(3)
    job.signal_rank(victim)
    job.finish()
    assert layouts(job) == [[4, 4], [3, 4] if victim < 4 else [4, 3]]
    assert_shrank_in_place(job, [victim])
    assert_same_curve(job, stock)
    assert_same_state(job, stock)
    assert job.events("reconfigured")[0]["bytes_moved"] > 0
    # Megatron's own log goes on, whichever rank printed it.
    assert "iteration       10/      10 | consumed samples:           80" in job.stdout


def test_a_group_loses_two_ranks_one_after_the_other(jobs):
    stock = jobs.stock(TP4)
    job = jobs.start(TP4)
    job.wait_for_step(2)
    job.signal_rank(5)
    job.wait_for_step(4, [4, 3])
    job.signal_rank(4)
    job.finish()
    assert layouts(job) == [[4, 4], [4, 3], [4, 2]]
    assert_shrank_in_place(job, [5, 4])
    assert_same_curve(job, stock)
    assert_same_state(job, stock)


@pytest.mark.parametrize(("tp", "steps"), [slow(8, 10), (2, 30)], ids=["8", "2"])
def test_other_degrees(jobs, tp, steps):
    spec = Spec(tp, 2, steps, f"{OVERLAPPED} --global-batch-size 4", saves=True)
    stock = jobs.stock(spec)
    job = jobs.start(spec)
    job.wait_for_step(4)
    job.signal_rank(1)
    job.finish()
    assert layouts(job) == [[tp, tp], [tp - 1, tp]]
    assert_shrank_in_place(job, [1])
    assert_same_curve(job, stock)
    assert_same_state(job, stock)


SMALL = Spec(tp=2, dp=2, steps=8, flags=OVERLAPPED, saves=True)


@pytest.mark.parametrize("times", [0, 2], ids=["left out", "counted twice"])
@pytest.mark.parametrize(
    ("name", "comparison"),
    [("1.mlp.linear_fc2.weight", assert_same_curve), ("1.mlp.linear_fc1.bias", assert_same_state)],
)
def test_one_wrong_gradient_turns_the_comparison_red(jobs, name, comparison, times):
    job = jobs.run(SMALL, "--ntp-failed-ranks 3", probe={"wrong_gradient": [name, times]})
    stock = jobs.stock(SMALL)
    assert column(job, "loss")[0] == pytest.approx(column(stock, "loss")[0], abs=1e-5)
    with pytest.raises(AssertionError):
        comparison(job, stock)


@pytest.mark.quick
def test_without_a_fault_every_number_is_stocks_to_the_bit(jobs):
    job, stock = jobs.run(SMALL), jobs.run(SMALL, ntp=False)
    assert len(job.events("step")) == SMALL.steps
    assert column(job, "loss") == column(stock, "loss")
    assert column(job, "grad_norm") == column(stock, "grad_norm")
    assert not job.events("fault") and not job.events("reconfigured")


def samples_by_step(job):
    steps = {}
    for record in probed(job, "samples"):
        if record["tp_rank"] == 0:
            steps.setdefault(record["step"], []).extend(record["tokens"])
    return {step: sorted(tokens) for step, tokens in steps.items()}


def test_one_of_four_replicas_degraded_sees_stocks_samples_and_validation(jobs, text):
    flags = "--global-batch-size 16 --micro-batch-size 1 --eval-iters 2 --eval-interval 3"
    spec = Spec(tp=2, dp=4, steps=6, flags=f"--use-distributed-optimizer {flags}", data=text)
    stock = jobs.stock(spec, probe={"samples": True})
    job = jobs.run(spec, "--ntp-failed-ranks 2", probe={"samples": True})
    assert layouts(job) == [[2, 1, 2, 2]]
    assert_same_curve(job, stock)
    assert samples_by_step(job) == samples_by_step(stock)
    assert [len(samples) for samples in samples_by_step(job).values()] == [16] * 6
    expected = column(stock, "loss", "evaluation")
    assert len(expected) == 4
    assert column(job, "loss", "evaluation") == pytest.approx(expected, abs=1e-5)


def test_the_shrink_policy_carries_samples_into_the_next_step(jobs, text):
    spec = Spec(tp=2, dp=2, steps=6, flags=f"{OVERLAPPED} --lr-decay-style constant", data=text)
    job = jobs.run(spec, "--ntp-failed-ranks 3 --ntp-batch-policy shrink")
    assert column(job, "consumed_samples") == [6, 12, 18, 24, 30, 36]
    # Stock with batches of 6, over a dataset of the same 48 samples.
    same_batches = jobs.stock(spec.but("--global-batch-size 6", dp=1, steps=8))
    assert column(job, "loss") == pytest.approx(column(same_batches, "loss")[:6], abs=1e-4)


MEASURED = "--micro-batch-size 1 --global-batch-size 12 --lr-decay-style constant --num-workers 1"


def test_a_degraded_replica_that_is_slower_than_its_degree_is_assigned_less(jobs, text):
    spec = Spec(tp=2, dp=2, steps=13, flags=f"{OVERLAPPED} {MEASURED}", data=text)
    job = jobs.run(spec, "--ntp-failed-ranks 3", probe={"samples": True, "burn": {"2": 0.08}})
    assigned = Counter(record["step"] for record in probed(job, "samples") if record["rank"] == 2)
    assert assigned[1] == assigned[11] == 4 and assigned[12] == assigned[13] < 4
    stock = jobs.stock(spec, probe={"samples": True})
    assert samples_by_step(job) == samples_by_step(stock)
    assert_same_curve(job, stock)


@pytest.mark.slow
def test_under_shrink_a_new_assignment_changes_the_batch_and_keeps_the_order_of_samples(jobs, text):
    spec = Spec(tp=2, dp=2, steps=30, flags=f"{MEASURED} --exit-interval 13", data=text)
    # The batch has to grow, as stock refuses a schedule in which it falls.
    probe = {"samples": True, "burn": {"0": 0.05}}
    job = jobs.run(spec, "--ntp-failed-ranks 3 --ntp-batch-policy shrink", probe=probe)
    assert column(job, "samples") == [9] * 11 + [12] * 2
    same_batches = spec.but(f"--step-batch-size-schedule '0:9 {11 * 9 * 32}:12'", dp=1)
    stock = jobs.stock(same_batches, probe={"samples": True})
    assert samples_by_step(job) == samples_by_step(stock)
    assert_same_curve(job, stock)
