"""A step is assigned as finely as can be without changing its result."""

from collections import defaultdict

import pytest

from features import INTERLEAVED, LLAMA
from harness import Spec, assert_same_curve, blamed, layouts, probed, slow
from jobs import OVERLAPPED
from test_features import survive
from test_transformer_engine import assert_near

IN_FOURS = Spec(2, 3, 5, f"{OVERLAPPED} {LLAMA} --micro-batch-size 4 --global-batch-size 24")


def microbatch_sizes(job, step):
    """Of each replica's, the degraded one first."""
    sizes = defaultdict(list)
    for record in probed(job, "samples"):
        if (record["step"], record["tp_rank"]) == (step, 0):
            sizes[record["rank"]].append(len(record["tokens"]))
    return [sizes[rank] for rank in sorted(sizes)]


def test_a_microbatch_is_cut_into_samples(jobs):
    job = survive(jobs, IN_FOURS, probe={"samples": True})
    assert microbatch_sizes(job, 5) == [[4], [4, 4, 2], [4, 4, 2]]
    assert_same_curve(job, jobs.stock(IN_FOURS))


def test_a_short_microbatch_does_without_tp_overlap(jobs):
    spec = IN_FOURS.but("--sequence-parallel --bf16 --tp-comm-overlap", on_gpu=True)
    job = jobs.run(spec, "--ntp-inject-fault 1@3:optimizer", probe={"samples": True})
    assert microbatch_sizes(job, 5)[1] == [4, 4, 2]
    assert_near(job, jobs.stock(spec), loss=0.005, norm=0.03)


def test_a_script_that_masks_tokens_keeps_its_microbatches_whole(jobs):
    job = survive(jobs, IN_FOURS, probe={"samples": True, "masks": True})
    assert {size for sizes in microbatch_sizes(job, 5) for size in sizes} == {4}
    assert_same_curve(job, jobs.stock(IN_FOURS, probe={"masks": True}))


@pytest.mark.parametrize(
    "flags", ["", slow("--microbatch-group-size-per-virtual-pipeline-stage 3")]
)
def test_an_interleaved_pipeline_is_assigned_single_microbatches(jobs, flags):
    sizes = "--micro-batch-size 1 --global-batch-size 16"
    spec = Spec(2, 2, 3, f"{OVERLAPPED} {INTERLEAVED} {sizes}", pp=2)
    job = survive(jobs, spec.but(flags), probe={"steps": True}, step=2)
    passes = [record["rank"] for record in probed(job, "step") if record["step"] == 3]
    assert [passes.count(rank) // 2 for rank in (0, 2)] == [5, 11]  # of two chunks each
    assert_same_curve(job, jobs.stock(spec))


def test_three_interleaved_pipelines_of_three_stages_run_each_microbatch_once(jobs):
    layers = "--num-layers 6 --num-layers-per-virtual-pipeline-stage 1"
    spec = Spec(2, 3, 4, f"{layers} --micro-batch-size 1 --global-batch-size 18", pp=3)
    job = jobs.run(spec, "--ntp-inject-fault 1@2:backward --ntp-inject-fault 2@3:backward")
    assert blamed(job) == [1, 2] and layouts(job)[-1] == [1, 1, 2] * 3
    assert_same_curve(job, jobs.stock(spec))
