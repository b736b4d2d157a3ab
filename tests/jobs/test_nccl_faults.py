"""Faults under NCCL's rules: the culprit alone leaves, and no survivor needs a new process."""

from collections import Counter

import pytest

import warm
from harness import QUICK, Spec, assert_same_curve, blamed, column
from jobs import OVERLAPPED
from megatron_ntp.config import KINDS
from test_features import shrink_and_regrow


@pytest.fixture
def spec(text):
    flags = f"{OVERLAPPED} --sequence-parallel --global-batch-size 12 --micro-batch-size 4"
    return Spec(2, 3, 6, flags, data=text, on_gpu=True)


def assert_only_culprits_left(job, culprits):
    assert blamed(job) == culprits
    assert set(Counter(column(job, "rank", "rank_started")).values()) == {1}
    assert set(column(job, "source", "reconfigured")) == {"peers"}
    # One that nobody is blamed for would be a deadlock, which the coordinator has broken.
    assert len(job.events("reconfigured")) <= len(culprits)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_in_a_step_on_a_healthy_and_then_on_a_degraded_replica(jobs, spec, kind):
    drills = f"--ntp-inject-fault 1@2:backward:{kind} --ntp-inject-fault 0@5:grad-sync:{kind}"
    job = jobs.run(spec, f"{drills} {QUICK}")
    assert_only_culprits_left(job, [1, 0])
    assert_same_curve(job, jobs.stock(spec))


@pytest.mark.quick
def test_a_group_regrows(jobs, spec):
    spec = spec.but("--exit-signal-handler", steps=10_000)
    job, same_steps = shrink_and_regrow(jobs, spec)
    assert_same_curve(job, jobs.stock(same_steps))


@pytest.mark.skipif(warm.has_real_gpu(), reason="the fault is planted inside the stand-in")
@pytest.mark.parametrize(
    ("kind", "rank", "number"),
    [("kill", 3, 1), ("hang", 2, 4), ("error", 0, 1)],
    ids=["kill, the healthy world", "hang, a subgroup", "error, the reshard group"],
)
def test_a_fault_while_communicators_are_being_made(jobs, spec, kind, rank, number):
    strikes = [["rendezvous", rank, kind, 3, number]]
    job = jobs.run(spec, f"--ntp-inject-fault 1@3:backward {QUICK}", probe={"strikes": strikes})
    assert_only_culprits_left(job, [1, rank])
    assert_same_curve(job, jobs.stock(spec))


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_in_mid_save_publishes_nothing_and_the_step_is_saved_again(
    jobs, spec, tmp_path, kind, form
):
    where = f"--save {tmp_path}/saved --save-interval 2 --ckpt-format {form}"
    probe = {"strikes": [["save", 1, kind, 4]]}
    job = jobs.start(spec, f"{where} --exit-interval 4 {QUICK}", probe=probe)
    job.wait_until(lambda: job.events("reconfigured"))
    assert (tmp_path / "saved/latest_checkpointed_iteration.txt").read_text() == "2"
    assert_only_culprits_left(job.finish(), [1])
    resumed = jobs.run(spec.but(dp=1), f"--load {tmp_path}/saved --ckpt-format {form}", ntp=False)
    assert column(job, "loss") == pytest.approx(column(jobs.stock(spec), "loss")[:4], abs=1e-4)
    assert_same_curve(resumed, jobs.stock(spec), first=4)
