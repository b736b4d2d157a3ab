"""Faults under NCCL's rules: the culprit alone leaves, and no survivor needs a new process."""

from collections import Counter

import pytest

import warm
from harness import QUICK, Spec, assert_same_curve, blamed, column, probed, stop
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


@pytest.mark.skipif(not warm.has_real_gpu(), reason="only a real GPU has a context to lose")
def test_an_illegal_address(jobs, spec):
    fault = {"do": "illegal address", "ranks": [1], "step": 3}
    job = jobs.run(spec, QUICK, probe={"faults": [fault]})
    assert_only_culprits_left(job, [1])
    assert_same_curve(job, jobs.stock(spec))


def test_a_kill_in_a_pipeline_under_heavy_traffic_leaves_no_memory_behind(jobs, spec):
    """The kill comes from outside, and so falls among the transfers."""
    wide = f"--hidden-size {2048 if warm.has_real_gpu() else 64} --micro-batch-size 2"
    spec = spec.but(wide, dp=2, pp=2).open_ended()
    job = jobs.start(spec, QUICK, launch="--respawn-after 0", probe={"resources": True})
    job.wait_for_step(2)
    job.signal_rank(3)
    job.wait_until(lambda: job.events("returned"))
    job.wait_for_step(job.wait_for_step() + 3, [2] * 4)
    same_steps = stop(job, spec)
    assert blamed(job) == [3]
    first, *_, last = (each for each in probed(job, "resources") if each["rank"] == 0)
    assert last["gpu_bytes"] <= 1.1 * first["gpu_bytes"] + 2**28  # beside the kernels' workspaces
    assert last["models"] == 1
    assert_same_curve(job, jobs.stock(same_steps))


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
