"""Whole jobs on the newest tested PyTorch. All other job tests run on the oldest."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Spec, assert_same_curve, assert_shrank_in_place, layouts, other_release
from jobs import OVERLAPPED

SPEC = Spec(tp=2, dp=2, steps=6, flags=f"{OVERLAPPED} --sequence-parallel", saves=True)
SCRIPTS = Path(__file__).parents[2] / "scripts"


def state_gaps(job, stock, env):
    """In another process, as the oldest PyTorch cannot read the newest's checkpoints."""
    compare = (
        "import json, pathlib, sys, jobs; "
        "print(json.dumps(jobs.state_gaps(*map(pathlib.Path, sys.argv[1:]))))"
    )
    command = [sys.executable, "-c", compare, job.log_dir / "saved", stock.log_dir / "saved"]
    output = subprocess.check_output(command, cwd=SCRIPTS, env=os.environ | env, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("on_gpu", [False, True], ids=["gloo", "as_on_gpu"])
def test_a_kill_and_a_save(jobs, on_gpu):
    spec, env = SPEC.but(on_gpu=on_gpu), other_release("torch-newest")
    job = jobs.run(spec, "--ntp-inject-fault 1@3", env=env)
    assert_shrank_in_place(job, [1])
    assert layouts(job) == [[2, 2], [1, 2]]
    stock = jobs.stock(spec, env=env)
    assert_same_curve(job, stock)
    gaps = state_gaps(job, stock, env)
    assert any(name.startswith("optimizer.state.exp_avg.") for name in gaps)
    assert max(gaps.values()) < 1e-4, max(gaps, key=gaps.get)
