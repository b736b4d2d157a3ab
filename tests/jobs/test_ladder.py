"""An exception in a recovery takes the next rung, until the job goes on or none is left."""

import pytest

from harness import Spec, assert_same_curve, blamed, column, layouts
from jobs import OVERLAPPED

SPEC = Spec(2, 3, 8, f"{OVERLAPPED} --global-batch-size 12 --num-layers 1")
FAULT = "--ntp-inject-fault 1@6"
RUNGS = [
    "with all teams built anew",
    "without the degraded teams",
    "with a new process for the rank that failed",
    "from the last checkpoint",
]


@pytest.mark.parametrize(("times", "last_layout"), [(1, [1, 2, 2]), (2, [0, 2, 2])])
def test_a_restore_that_fails_is_tried_again(jobs, times, last_layout):
    job = jobs.run(SPEC, FAULT, probe={"restore_fails": {"rank": 4, "times": times}})
    assert column(job, "how", "retry") == RUNGS[:times]
    assert column(job, "rung", "reconfigured") == ["rebuild"]
    assert layouts(job) == [[2, 2, 2], last_layout] and blamed(job) == [1]
    assert_same_curve(job, jobs.stock(SPEC))


@pytest.mark.quick
def test_a_mirror_that_cannot_be_restored_gives_way_to_the_checkpoint(jobs):
    spec = SPEC.but("--save-interval 4", saves=True)
    job = jobs.run(spec, FAULT, probe={"restore_fails": {}, "slow_to_restart": 3})
    assert column(job, "how", "retry") == RUNGS and blamed(job) == [1]
    resumed = job.events("reconfigured")[0]
    assert (resumed["source"], resumed["iteration"]) == ("checkpoint", 5)
    # The new process has been waited for: to take it in later would need the mirror.
    assert resumed["missing_ranks"] == [1]
    last_runs = {step["iteration"]: step["loss"] for step in job.events("step")}
    assert list(last_runs.values()) == pytest.approx(column(jobs.stock(SPEC), "loss"), abs=1e-4)


def test_without_a_checkpoint_the_job_ends_with_the_first_error(jobs):
    job = jobs.start(SPEC, FAULT, probe={"restore_fails": {}})
    assert job.wait() == [1]
    assert "a bug in the restore" in job.stderr.splitlines()[-1]
    assert column(job, "iteration") == [1, 2, 3, 4, 5]


def test_a_rank_that_cannot_clean_up_gets_a_new_process(jobs):
    job = jobs.run(SPEC, FAULT, probe={"clean_up_fails": 4})
    assert blamed(job) == [1] and column(job, "rank", "rank_started")[6:] == [4]
    assert_same_curve(job, jobs.stock(SPEC))


def test_the_scripts_own_bug_beside_a_degraded_team_still_ends_the_job(jobs):
    bug = {"do": "bug", "ranks": [4], "step": 6}
    job = jobs.start(SPEC, "--ntp-inject-fault 1@2", probe={"faults": [bug]})
    assert job.wait() == [1]
    assert "ZeroDivisionError: a bug in the model" in job.stderr.splitlines()[-1]
    assert column(job, "how", "retry") == ["without the degraded teams"]
