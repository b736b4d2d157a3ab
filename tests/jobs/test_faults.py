"""Any fault at any moment: the curve stays stock's, and blame lands on the culprit alone."""

import itertools
import os
import re
import signal
import statistics
from collections import Counter
from pathlib import Path

import psutil
import pytest

from harness import (
    QUICK,
    Spec,
    assert_same_curve,
    assert_same_state,
    blamed,
    column,
    layouts,
    probed,
    quick,
    stop,
)
from jobs import OVERLAPPED
from megatron_ntp.config import KINDS, PHASES

TP4 = Spec(tp=4, dp=2, steps=8, flags=OVERLAPPED)
TP2 = Spec(tp=2, dp=3, steps=8, flags=f"{OVERLAPPED} --global-batch-size 12")


def most_repeats(job):
    """The most steps that any one recovery went back by."""
    by_rank = {}
    for record in probed(job, "step"):
        by_rank.setdefault(record["rank"], []).append(record["step"])
    return max(a - b + 1 for steps in by_rank.values() for a, b in itertools.pairwise(steps))


@pytest.mark.parametrize("kind", KINDS)
def test_every_phase_on_a_degraded_and_on_a_healthy_replica(jobs, kind):
    """Ranks 1 to 3 are degraded, as rank 0 never starts. Each victim returns at once."""
    spec = Spec(4, 2, 26, f"{OVERLAPPED} --save-interval 12", saves=True)
    *in_a_step, recovery = PHASES
    on_degraded = [(1 + i % 3, 2 + 2 * i, phase) for i, phase in enumerate(in_a_step)]
    on_healthy = [(4 + i % 4, 14 + 2 * i, phase) for i, phase in enumerate(in_a_step)]
    # Each of these ranks has had its other drills, or has time to return before them.
    on_degraded.append((1, 10, recovery))
    on_healthy.insert(0, (7, 12, recovery))
    drills = [*on_degraded, *on_healthy]
    flags = " ".join(f"--ntp-inject-fault {r}@{step}:{phase}:{kind}" for r, step, phase in drills)
    job = jobs.run(
        spec,
        f"{flags} --ntp-hang-timeout 1 --ntp-failed-ranks 0",
        launch="--respawn-after 0",
        probe={"steps": True},
    )
    culprits, half = blamed(job), len(PHASES)
    assert sorted(culprits[:half]) == sorted(rank for rank, _, _ in on_degraded)
    assert sorted(culprits[half:]) == sorted(rank for rank, _, _ in on_healthy)
    assert set(column(job, "source", "reconfigured")) == {"peers"}
    assert most_repeats(job) <= 2
    assert_same_curve(job, jobs.stock(spec))
    assert_same_state(job, jobs.stock(spec))


def test_faults_in_the_first_step_at_once_and_during_recovery(jobs):
    drills = ["1@1", "2@4:backward", "3@4:backward:hang", "6@4:recovery"]
    job = jobs.run(TP4, " ".join(f"--ntp-inject-fault {d}" for d in drills) + f" {QUICK}")
    assert sorted(blamed(job)) == [1, 2, 3, 6]
    assert layouts(job)[0] == [3, 4] and sum(layouts(job)[-1]) == 4
    assert_same_curve(job, jobs.stock(TP4))


@pytest.mark.quick
def test_a_stopped_rank_is_evicted_alone_and_cannot_wake(jobs):
    hostile = "--distributed-timeout-seconds-after-init 1"
    spec = TP2.open_ended()
    job = jobs.start(spec, f"{QUICK} {hostile}", env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"})
    job.wait_for_step(3)
    victim = psutil.Process(job.pid(3))
    victim.suspend()
    job.wait_until(lambda: job.events("reconfigured"))
    assert not victim.is_running()
    job.wait_for_step(job.wait_for_step() + 3)
    same_steps = stop(job, spec)
    assert blamed(job) == [3]
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING=0 (was 1)" in job.stderr
    assert "--distributed-timeout-seconds-after-init 1 -> 18" in job.stderr
    assert_same_curve(job, jobs.stock(same_steps))


def test_a_rank_that_is_alive_but_stuck_is_blamed_and_its_waiting_peers_are_not(jobs):
    stuck = {"do": "sleep", "ranks": [2], "step": 4}
    job = jobs.run(TP2, "--ntp-hang-timeout 1", probe={"faults": [stuck]})
    assert blamed(job) == [2]
    assert_same_curve(job, jobs.stock(TP2))


def test_slow_set_up_evicts_nobody_and_is_not_paid_again(jobs, blend):
    spec = Spec(2, 2, 6, data=blend)
    flags = "--ntp-hang-timeout 1 --ntp-inject-fault 3@3"
    job = jobs.run(spec, flags, probe={"dataset_seconds": 2})
    assert blamed(job) == [3]
    assert probed(job, "dataset")[-1]["time"] < job.events("step")[0]["started"]


def test_no_rank_that_takes_over_the_data_keeps_the_job_waiting_for_its_datasets(jobs, blend):
    """In turn, that is the group's second rank, a spare, and the first rank's new process."""
    spec = Spec(2, 2, 0, data=blend).open_ended()
    job = jobs.start(spec, spares=1, probe={"dataset_seconds": 0.1})
    job.wait_until(lambda: 4 in [record["rank"] for record in probed(job, "dataset")])
    for victim, tp_sizes in ((2, [2, 2]), (3, [2, 1])):
        job.wait_for_step(job.wait_for_step() + 2)
        job.signal_rank(victim)
        job.wait_until(lambda: len(job.events("reconfigured")) == victim - 1)  # noqa: B023
        job.wait_for_step(job.wait_for_step() + 1, tp_sizes)
    job.command("restore", "--rank", 2)
    job.wait_for_step(tp_sizes=[2, 2])
    same_steps = stop(job, spec)
    stalls = [(e["time"] - e["seconds"], e["time"]) for e in job.events("reconfigured")]
    built = probed(job, "dataset")
    assert len(stalls) == 3 and built[-1]["rank"] == 2
    assert [r for r in built if any(began < r["time"] < ended for began, ended in stalls)] == []
    assert_same_curve(job, jobs.stock(same_steps))


def test_poisoned_neighbours_are_respawned_without_blame(jobs):
    poison = {"do": "device", "ranks": [0, 2, 3], "step": 4, "once": True, "after": 2}
    spec = TP4.open_ended()
    job = jobs.start(spec, "--ntp-inject-fault 1@4", probe={"faults": [poison]})
    job.wait_for_step(6, [3, 4])
    same_steps = stop(job, spec)
    assert blamed(job) == [1]
    assert sorted(column(job, "rank", "rank_started")[8:]) == [0, 2, 3]
    assert layouts(job)[-1] == [3, 4]
    assert_same_curve(job, jobs.stock(same_steps))


def test_a_rank_that_cannot_connect_after_its_return_is_given_up(jobs):
    spec = TP2.open_ended()
    job = jobs.start(spec, probe={"fails_to_connect": 1})
    job.wait_for_step(2)
    (job.log_dir / "no-communicators").touch()
    job.signal_rank(1)
    job.wait_for_step(3, [1, 2, 2])
    job.command("restore", "--rank", 1)
    job.wait_until(lambda: len(job.events("fault")) == 2)
    job.wait_for_step(job.wait_for_step() + 2)
    same_steps = stop(job, spec)
    assert column(job, "cause", "fault") == ["killed by SIGKILL", "could not rejoin its peers"]
    assert blamed(job) == [1, 1]
    assert_same_curve(job, jobs.stock(same_steps))


def test_drain_and_restore_repeat_no_step(jobs):
    spec = TP4.but("--micro-batch-size 1 --global-batch-size 4").open_ended()  # so none is cut
    job = jobs.start(spec, probe={"steps": True})
    job.wait_for_step(1)
    assert "is not out" in job.command("restore", "--rank", 1).stderr
    assert "there is no rank 8" in job.command("drain", "--rank", 8).stderr
    for rank, tp_sizes in ((1, [3, 4]), (3, [2, 4])):
        assert job.command("drain", "--rank", rank).returncode == 0
        job.wait_for_step(tp_sizes=tp_sizes)
    assert not psutil.pid_exists(job.pid(1)), "a drained rank must let go of its GPU"
    assert job.command("restore", "--rank", "1,3").returncode == 0
    job.wait_for_step(tp_sizes=[4, 4])
    same_steps = stop(job, spec)
    assert layouts(job)[:3] == [[4, 4], [3, 4], [2, 4]] and layouts(job)[-1] == [4, 4]
    assert not blamed(job)
    expected = Counter(dict.fromkeys(column(job, "iteration"), 4))  # each microbatch once
    assert Counter(r["step"] for r in probed(job, "step") if r["rank"] in (0, 4)) == expected
    assert_same_curve(job, jobs.stock(same_steps))
    assert "is not running" in job.command("drain", "--rank", 1).stderr


def test_the_ladder_from_a_spare_to_a_dropped_replica(jobs):
    drills = " ".join(f"--ntp-inject-fault {drill}" for drill in ("1@3", "2@5", "3@7"))
    job = jobs.run(TP4, f"{drills} --ntp-min-tp-size 3", spares=1)
    assert layouts(job) == [[4, 4], [3, 4], [0, 4]]
    assert column(job, "tp_sizes", "reconfigured") == [[4, 4], [3, 4], [0, 4]]
    assert_same_curve(job, jobs.stock(TP4))


def test_a_gpu_lost_in_every_replica_and_domain(jobs):
    spec = TP4.but("--sequence-parallel --swiglu", saves=True).open_ended()
    flags = "--ntp-domain-size 4 --ntp-inject-fault 1@2 --ntp-inject-fault 6@4"
    job = jobs.start(spec, flags)
    job.wait_for_step(5, [2, 2])
    for rank in (1, 6):
        job.command("restore", "--rank", rank)
    job.wait_for_step(tp_sizes=[4, 4])
    stock = jobs.stock(stop(job, spec))
    assert layouts(job)[:3] == [[4, 4], [3, 4], [2, 2]] and layouts(job)[-1] == [4, 4]
    assert_same_curve(job, stock)
    assert_same_state(job, stock)


def test_a_snapshot_interval_repeats_the_steps_since_the_last_snapshot(jobs):
    job = jobs.run(TP2, "--ntp-snapshot-interval 4 --ntp-inject-fault 1@7:optimizer")
    assert column(job, "iteration", "reconfigured") == [5]
    assert_same_curve(job, jobs.stock(TP2))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"do": "bug", "ranks": [3]}, "ZeroDivisionError: a bug in the model"),
        ({"do": "memory", "ranks": list(range(6))}, "CUDA out of memory"),
    ],
    ids=["bug", "memory"],
)
def test_the_jobs_own_error_ends_it_and_evicts_nobody(jobs, fault, message):
    job = jobs.start(TP2, probe={"faults": [fault | {"step": 3}]})
    assert job.wait() == [1]
    assert message in job.stderr.splitlines()[-1]
    assert job.stderr.count("Traceback") == 1
    assert not blamed(job)
    assert column(job, "iteration") in ([1], [1, 2])


def nans(rank, step, once=False):
    return {"faults": [{"do": "nan", "ranks": [rank], "step": step, "once": once}]}


def test_a_nan_is_replayed_elsewhere_and_its_group_gets_a_second_chance(jobs):
    """The whole TP group sees one GPU's NaN, so the first cannot say whose it is."""
    job = jobs.run(TP2, probe=nans(2, 3, once=True))
    assert column(job, "ranks", "replay") == [[2, 3]] and not blamed(job)
    assert layouts(job) == [[2, 2, 2]]
    assert_same_curve(job, jobs.stock(TP2))


def test_a_group_is_blamed_for_its_second_nan(jobs):
    job = jobs.run(TP2, probe=nans(2, 3))
    assert sorted(blamed(job)) == [2, 3]
    assert layouts(job) == [[2, 2, 2], [2, 0, 2]]
    assert_same_curve(job, jobs.stock(TP2))


@pytest.mark.parametrize("flags", ["", "--no-check-for-nan-in-loss-and-grad"])
def test_a_rank_without_tp_peers_is_blamed_for_its_first_nan(jobs, flags):
    spec = TP2.but(tp=1)
    job = jobs.run(spec, flags, probe=nans(1, 3, once=True))
    assert blamed(job) == [1]
    assert column(job, "cause", "fault") == [
        "computed a NaN in a step that was finite on other GPUs"
    ]
    assert layouts(job) == [[1, 1, 1], [1, 0, 1]]
    assert_same_curve(job, jobs.stock(spec))


def test_a_degraded_replica_that_runs_out_of_memory_is_dropped(jobs):
    short_of_memory = {"do": "memory", "ranks": "degraded", "step": 3}
    job = jobs.run(TP2, "--ntp-inject-fault 1@3", probe={"faults": [short_of_memory]})
    assert layouts(job) == [[2, 2, 2], [0, 2, 2]]
    assert blamed(job) == [1]
    assert_same_curve(job, jobs.stock(TP2))


def test_a_degraded_replica_whose_parameters_arrive_wrong_is_dropped(jobs):
    job = jobs.run(TP2, "--ntp-inject-fault 1@3", probe={"skip": "pull"})
    assert column(job, "cause", "dropped") == [
        "Mismatch: its parameters are not the healthy ranks'"
    ]
    assert layouts(job) == [[2, 2, 2], [0, 2, 2]]
    assert_same_curve(job, jobs.stock(TP2))


def test_a_slow_mirror_is_named_once_whichever_rank_is_first(jobs):
    """The first rank is lost before it has seen enough, and the next one after it has spoken."""
    spec = Spec(tp=1, dp=3, steps=29, flags="--global-batch-size 6")
    faults = [{"do": "device", "ranks": [rank], "step": step} for rank, step in [(0, 2), (1, 16)]]
    probe = {"slow_mirror": True, "faults": faults}
    job = jobs.run(spec, "--ntp-snapshot-interval 1", nodes=3, probe=probe)
    assert blamed(job) == [0, 1]
    (advised,) = re.findall(r"With --ntp-snapshot-interval (\d+) .* GB/s", job.stderr)
    assert int(advised) > 1


def test_a_slow_mirror_gets_a_longer_interval_unless_one_was_given(jobs):
    spec = Spec(tp=1, dp=2, steps=18)
    job = jobs.run(spec, nodes=2, probe={"slow_mirror": True})
    (interval,) = re.findall(r"It now takes a snapshot every (\d+) steps", job.stderr)
    logged_at = column(job, "time")
    assert int(interval) > 1 and min(b - a for a, b in itertools.pairwise(logged_at[12:])) < 0.1
    assert_same_curve(job, jobs.stock(spec))


def flip_a_byte_in_each_snapshot(agent_pid):
    paths = [
        path
        for path in Path(f"/proc/{agent_pid}/fd").iterdir()
        if path.exists() and "megatron-ntp-mirror" in os.readlink(path)
    ]
    assert paths
    for path in paths:
        assert path.stat().st_mode & 0o777 == 0o600
        with open(path, "r+b") as snapshot:
            snapshot.seek(-1, os.SEEK_END)
            snapshot.write(b"\xff")  # makes a second moment negative, and its root NaN


def test_a_damaged_snapshot_is_read_from_its_other_copy(jobs):
    spec = TP2.open_ended()
    job = jobs.start(spec, "--ntp-snapshot-interval 1000", nodes=3, probe={"steps": True})
    job.wait_until(lambda: any(record["step"] > 2 for record in probed(job, "step")))
    flip_a_byte_in_each_snapshot(job.agents[1].pid)
    job.signal_rank(0)
    job.wait_until(lambda: job.events("reconfigured"))
    resumed = job.events("reconfigured")[0]["time"]
    job.wait_until(lambda: any(r["step"] > 4 and r["time"] > resumed for r in probed(job, "step")))
    same_steps = stop(job, spec)
    assert column(job, "source", "reconfigured") == ["peers"]
    assert_same_curve(job, jobs.stock(same_steps))


@pytest.mark.parametrize(
    ("node", "number"),
    [(1, signal.SIGKILL), quick(0, signal.SIGKILL), (0, signal.SIGSTOP)],
    ids=["a node dies", "the coordinator's node dies", "the coordinator's node freezes"],
)
def test_a_lost_node_is_survived_and_replaced(jobs, node, number):
    spec = TP2.open_ended()
    job = jobs.start(spec, QUICK, nodes=3)
    job.wait_for_step(3)
    job.signal_node(node, number)
    job.wait_for_step(tp_sizes=[0 if index == node else 2 for index in range(3)])
    job.signal_node(node, signal.SIGCONT)
    assert job.agents[node].wait(30) != 0
    job.agents[node] = job.start_node(node, "--rejoin")
    job.wait_for_step(job.wait_for_step(tp_sizes=[2, 2, 2]) + 2)
    same_steps = stop(job, spec)
    assert blamed(job) == [2 * node, 2 * node + 1]
    assert layouts(job)[-1] == [2, 2, 2]
    assert set(column(job, "source", "reconfigured")) == {"peers"}
    assert_same_curve(job, jobs.stock(same_steps))


SAVES = {
    "checkpoint": ("--save-interval 4", None),
    "non-persistent": (
        "--non-persistent-ckpt-type global --non-persistent-save-interval 4 "
        "--non-persistent-global-ckpt-dir {}/passing",
        None,
    ),
    "no checkpoint": ("", "there is no checkpoint"),
    "weights alone": ("--save-interval 4 --no-save-optim", "--no-save-optim has left it out"),
}


@pytest.mark.parametrize("name", SAVES)
def test_both_copies_of_a_shard_are_lost(jobs, tmp_path, name):
    (flags, error), spec = SAVES[name], TP2.but(steps=14)
    flags = f"{flags.format(tmp_path)} {QUICK} --finetune --no-load-optim"
    job = jobs.start(spec.but(saves=name != "no checkpoint"), flags, nodes=3, probe={"pace": 0.05})
    job.wait_for_step(6)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        job.signal_node(1, number)
        job.signal_node(2, number)
    if error:
        assert job.wait()[0] != 0
        assert error in job.stderr.splitlines()[-1]
        return
    assert job.wait()[0] == 0
    resumed = job.events("reconfigured")[-1]
    assert (resumed["source"], resumed["iteration"] % 4) == ("checkpoint", 1)
    last_runs = {step["iteration"]: step["loss"] for step in job.events("step")}
    assert list(last_runs.values()) == pytest.approx(column(jobs.stock(spec), "loss"), abs=1e-4)


def test_old_models_descriptors_and_threads_are_freed(jobs):
    spec = TP2.but("--num-workers 1", steps=24)
    kinds = itertools.cycle(["kill", "error"])
    drills = [
        f"--ntp-inject-fault {1 + i % 5}@{2 + 2 * i}:backward:{next(kinds)}" for i in range(10)
    ]
    job = jobs.run(spec, " ".join(drills), launch="--respawn-after 0", probe={"resources": True})
    of_survivor = [record for record in probed(job, "resources") if record["rank"] == 0]
    assert len(of_survivor) > 10
    assert {record["models"] for record in probed(job, "resources")} == {1}
    # One leaked layout is about 90 descriptors and 60 threads; roles differ by less.
    for resource, slack in (("optimizers", 0), ("descriptors", 45), ("threads", 30)):
        used = [record[resource] for record in of_survivor]
        assert statistics.median(used[-5:]) <= max(used[:3]) + slack, resource
    assert_same_curve(job, jobs.stock(spec))
