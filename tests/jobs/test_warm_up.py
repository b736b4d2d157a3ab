"""Nobody waits for a replica that is getting ready. It joins at a step boundary."""

from itertools import pairwise

import pytest

from chaos import ask
from harness import Spec, assert_same_curve, blamed, column, layouts, probed, slow, stop
from jobs import OVERLAPPED
from test_experts import MOE, SHARED_AND_BIASED
from test_transformer_engine import assert_near

IMPATIENT = "--ntp-warm-up-wait 0.2"
DENSE = Spec(2, 3, 0, f"{OVERLAPPED} --global-batch-size 12")
WITH_WORKERS = DENSE.but("--num-workers 1")
EXPERTS = Spec(2, 2, 0, f"{MOE} {SHARED_AND_BIASED} {OVERLAPPED} --sequence-parallel")


def longest_pause(job):
    return max(b - a for a, b in pairwise(column(job, "started")))


@pytest.mark.parametrize(("seconds", "flags"), [(4, IMPATIENT), slow(30, "--ntp-warm-up-wait 5")])
def test_steps_go_on_while_a_degraded_and_a_returning_replica_compile(jobs, seconds, flags):
    spec, probe = WITH_WORKERS.open_ended(), {"compile_seconds": seconds, "pace": seconds / 100}
    job = jobs.start(spec, f"--ntp-inject-fault 1@3 {flags}", probe=probe)
    job.wait_for_step(3, [1, 2, 2])
    assert ask(job, "restore", 1)
    job.wait_until(lambda: len(job.events("reconfigured")) == 4)
    job.wait_for_step(job.wait_for_step() + 2)
    same_steps = stop(job, spec)
    assert layouts(job) == [[2, 2, 2], [0, 2, 2], [1, 2, 2], [0, 2, 2], [2, 2, 2]]
    assert column(job, "rung", "reconfigured") == ["local", "join", "local", "local"]
    assert [(r["rank"], r["degree"]) for r in probed(job, "compiling")] == [(0, 1), (1, 2)]
    for began in (record["time"] for record in probed(job, "compiling")):
        assert sum(began < step < began + seconds for step in column(job, "started")) >= 2
    print(f"longest pause between steps: {longest_pause(job):.1f} s")
    assert blamed(job) == [1]
    assert_same_curve(job, jobs.stock(same_steps))


@pytest.mark.parametrize(
    "spec",
    [
        EXPERTS,
        Spec(2, 2, 0, f"{OVERLAPPED} --bf16 --fp8-format hybrid --sequence-parallel", on_gpu=True),
    ],
    ids=["experts", "fp8 and NCCL"],
)
def test_a_late_replica_joins_with_what_the_others_have_learnt(jobs, spec):
    spec = spec.open_ended()
    flags = "--ntp-inject-fault 1@2 --ntp-warm-up-wait 0"
    job = jobs.start(spec, flags, probe={"compile_seconds": 0.3})
    job.wait_for_step(job.wait_for_step(2, [1, 2]) + 1)
    stock = jobs.stock(stop(job, spec))
    assert layouts(job) == [[2, 2], [0, 2], [1, 2]]
    if spec.on_gpu:
        assert_near(job, stock, loss=0.02, norm=0.05)
    else:
        assert_same_curve(job, stock)


def test_neither_a_second_fault_nor_the_end_waits_for_a_rank_that_compiles(jobs):
    spec, drills = DENSE.but(steps=8), "--ntp-inject-fault 1@3 --ntp-inject-fault 3@6"
    job = jobs.run(spec, f"{drills} {IMPATIENT}", probe={"compile_seconds": 3600})
    assert blamed(job) == [1, 3]
    assert layouts(job) == [[2, 2, 2], [0, 2, 2], [0, 0, 2]]
    assert_same_curve(job, jobs.stock(spec))
