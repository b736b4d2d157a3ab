"""Whole jobs on the newest tested PyTorch. All other job tests run on the oldest."""

import pytest

import warm
from harness import (
    Spec,
    assert_same_checkpoint,
    assert_same_curve,
    assert_shrank_in_place,
    layouts,
    other_release,
)
from jobs import OVERLAPPED

SPEC = Spec(tp=2, dp=2, steps=6, flags=f"{OVERLAPPED} --sequence-parallel", saves=True)


def assert_on_the_newest(ours, stocks):
    """The jobs were forked from the same template as this process."""
    import torch

    assert "torch-newest" in torch.__file__
    assert_same_checkpoint(ours, stocks)


@pytest.mark.parametrize("on_gpu", [False, True], ids=["gloo", "as_on_gpu"])
def test_a_kill_and_a_save(jobs, on_gpu):
    spec, env = SPEC.but(on_gpu=on_gpu), other_release("torch-newest")
    job = jobs.run(spec, "--ntp-inject-fault 1@3", env=env)
    assert_shrank_in_place(job, [1])
    assert layouts(job) == [[2, 2], [1, 2]]
    stock = jobs.stock(spec, env=env)
    assert_same_curve(job, stock)
    # In another process, as the oldest PyTorch cannot read the newest's checkpoints.
    saved = job.log_dir / "saved", stock.log_dir / "saved"
    assert warm.run_together(assert_on_the_newest, [saved], on_gpu=on_gpu, release=env)
