"""A fault in one team leaves the others their modules and their own process groups."""

from dataclasses import replace

import psutil
import pytest

from chaos import ask
from harness import QUICK, Spec, assert_same_curve, blamed, column, layouts, probed, slow, stop
from jobs import OVERLAPPED
from test_experts import MOE, SHARED_AND_BIASED

IDENTITIES = {"identities": True}
KEPT = ("modules", "parameters", "tp", "pp", "cp", "ep")
PIPELINES = Spec(2, 3, 0, f"{OVERLAPPED} --sequence-parallel --global-batch-size 12", pp=2)
EXPERTS = Spec(1, 6, 0, f"{MOE} {SHARED_AND_BIASED} {OVERLAPPED} --global-batch-size 12").but(
    "--expert-model-parallel-size 2"
)


def retained(job, rank):
    """For each generation in which the rank trained, what it trained with."""
    records = (record for record in probed(job, "identities") if record["rank"] == rank)
    return [tuple(record[name] for name in KEPT) for record in records]


@pytest.mark.parametrize("on_gpu", [False, True], ids=["gloo", "NCCL"])
@pytest.mark.parametrize(
    ("spec", "undamaged"),
    [(PIPELINES, [2, 3, 4, 5, 8, 9, 10, 11]), (EXPERTS, [2, 3, 4, 5])],
    ids=["pipelines", "experts"],
)
def test_a_kill_from_outside_and_a_regrowth_leave_other_teams_what_they_have(
    jobs, spec, undamaged, on_gpu
):
    spec = replace(spec, on_gpu=on_gpu).open_ended()
    job = jobs.start(spec, probe=IDENTITIES)
    job.wait_for_step(2)
    job.signal_rank(1)
    job.wait_until(lambda: len(layouts(job)) == 2)
    assert ask(job, "restore", 1)
    job.wait_until(lambda: len(layouts(job)) == 3)
    same_steps = stop(job, spec)
    assert blamed(job) == [1]
    for rank in undamaged:
        first, *later = retained(job, rank)
        assert later == [first, first]
    assert len({state[0] for state in retained(job, 0)}) == 3
    assert column(job, "rung", "reconfigured") == ["local"] * 2
    assert column(job, "kept_ranks", "reconfigured") == [len(undamaged)] * 2
    assert_same_curve(job, jobs.stock(same_steps))


def test_a_team_that_does_not_halt_in_time_is_rebuilt_without_blame(jobs):
    spec = Spec(2, 3, 4, "--global-batch-size 6")
    probe = {"faults": [{"do": "wait for peer", "ranks": [2], "step": 3, "once": True}]}
    job = jobs.run(spec, f"--ntp-inject-fault 1@3:backward {QUICK}", probe=probe | IDENTITIES)
    assert blamed(job) == [1]
    assert [len(set(retained(job, rank))) for rank in range(2, 6)] == [2, 2, 1, 1]
    (event,) = job.events("reconfigured")
    assert event["phases"]["stop"] > 2
    assert sum(event["phases"].values()) == pytest.approx(event["seconds"], abs=1)
    assert_same_curve(job, jobs.stock(spec))


@pytest.mark.parametrize("habit", ["barrier_in_builder", "hook"])
def test_a_script_that_counts_on_a_new_model_gets_one(jobs, habit):
    spec, probe = Spec(2, 2, 3), {habit: True}
    job = jobs.run(spec, "--ntp-inject-fault 1@2:grad-sync", probe=probe)
    assert column(job, "rung", "reconfigured") == ["rebuild"]
    assert_same_curve(job, jobs.stock(spec, probe=probe))


@pytest.mark.parametrize("on_gpu", [slow(False), True], ids=["gloo", "NCCL"])
def test_a_team_keeps_no_groups_from_a_time_when_it_was_alone(jobs, on_gpu):
    """Alone, whole, alone and whole again, all on one state."""
    spec = Spec(2, 2, 0, f"{OVERLAPPED} --num-layers 1", on_gpu=on_gpu).open_ended()
    job = jobs.start(spec, probe=IDENTITIES)
    job.wait_for_step(2)
    process = psutil.Process(job.pid(0))
    threads = process.num_threads()
    for action, degrees in [("drain", [2, 1]), ("restore", [2, 2])] * 2:
        assert ask(job, action, 3)
        job.wait_for_step(tp_sizes=degrees)
    job.wait_until(lambda: process.num_threads() <= threads + 2, timeout=20)
    same_steps = stop(job, spec)
    assert len(set(retained(job, 0))) == 1
    assert_same_curve(job, jobs.stock(same_steps))
