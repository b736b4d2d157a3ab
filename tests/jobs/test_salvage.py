"""An undamaged team does not run again the microbatches that it had finished."""

import pytest

from features import INTERLEAVED, PER_TOKEN
from harness import Spec, assert_same_curve, assert_same_state, column
from jobs import OVERLAPPED
from test_experts import MOE, SHARED_AND_BIASED

BATCH = f"{OVERLAPPED} --micro-batch-size 1 --global-batch-size 12"
OTHER_BATCH = "--micro-batch-size 1 --global-batch-size 12"
EXPERTS = f"{MOE} {SHARED_AND_BIASED} --expert-model-parallel-size 2"
CASES = {
    "pipelines": Spec(2, 2, 3, BATCH, pp=2, saves=True),
    "interleaved, per token": Spec(
        1, 2, 3, f"{OTHER_BATCH} {INTERLEAVED} {PER_TOKEN} --num-layers 6", pp=3, saves=True
    ),
    "stages that talk over the world's group": Spec(
        1, 3, 3, f"{BATCH} {INTERLEAVED}", pp=2, saves=True
    ),
    "experts": Spec(1, 4, 3, f"{BATCH} {EXPERTS}", saves=True),
    "NCCL": Spec(2, 2, 3, BATCH, saves=True, on_gpu=True),
}
KEPT = {"pipelines": 6, "interleaved, per token": 6, "experts": 4, "NCCL": 2}
IN_MID_STEP = {"meet": {"victim": 1, "step": 3}}


@pytest.mark.parametrize("name", CASES)
def test_finished_microbatches_are_kept(jobs, name):
    spec = CASES[name]
    job = jobs.run(spec, probe=IN_MID_STEP)
    (kept,) = column(job, "kept_microbatches", "reconfigured")
    assert kept == KEPT.get(name, 0)
    assert_same_curve(job, jobs.stock(spec))
    assert_same_state(job, jobs.stock(spec))


def test_teams_that_are_left_nothing_run_fillers_and_a_spare_keeps_the_deal(jobs):
    spec = Spec(1, 4, 4, "--micro-batch-size 1 --global-batch-size 8")
    job = jobs.run(spec, spares=1, probe=IN_MID_STEP)
    assert column(job, "kept_microbatches", "reconfigured") == [6]
    assert column(job, "tp_sizes", "reconfigured") == [[1, 1, 1, 1]]
    assert_same_curve(job, jobs.stock(spec))


def test_gradients_from_parameters_that_a_cut_left_stale_are_not_kept(jobs):
    spec = Spec(2, 2, 3, BATCH)
    job = jobs.run(spec, probe={"meet": {"victim": 1, "step": 3, "stale": 2}})
    assert column(job, "kept_microbatches", "reconfigured") == [0]
    assert_same_curve(job, jobs.stock(spec))
