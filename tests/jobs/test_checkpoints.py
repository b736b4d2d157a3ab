"""Checkpoints pass both ways between NTP and stock Megatron, and planned exits save one."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import (
    Spec,
    assert_same_curve,
    blamed,
    column,
    layouts,
    other_release,
    quick,
)
from jobs import OVERLAPPED

DP4 = Spec(tp=2, dp=4, steps=8, flags=OVERLAPPED)
DP2 = Spec(tp=2, dp=2, steps=8, flags=OVERLAPPED)


def saved_iteration(directory):
    return int((directory / "latest_checkpointed_iteration.txt").read_text())


@pytest.mark.parametrize("form", [quick("torch_dist"), "torch"])
def test_stock_resumes_at_full_size_from_a_degraded_save(jobs, tmp_path, form):
    where = (
        f"--save {tmp_path}/saved --load {tmp_path}/saved --save-interval 5 --ckpt-format {form}"
    )
    degraded = jobs.run(DP4, f"{where} --exit-interval 5 --ntp-inject-fault 2@2")
    assert layouts(degraded)[-1] == [2, 1, 2, 2]
    assert column(degraded, "iteration", "finished") == [5]
    assert_same_curve(jobs.run(DP4, where, ntp=False), jobs.stock(DP4), first=5)


def test_ntp_resumes_degraded_from_a_stock_save_and_does_not_load_it_again(jobs, tmp_path):
    jobs.run(DP4, f"--save {tmp_path}/saved --save-interval 3 --exit-interval 3", ntp=False)
    load = "--ckpt-fully-parallel-load --use-checkpoint-opt_param-scheduler"
    job = jobs.start(
        DP4, f"--load {tmp_path}/saved {load} --ntp-failed-ranks 1 --ntp-inject-fault 4@7"
    )
    job.wait_for_step(4)
    (tmp_path / "saved").rename(tmp_path / "moved")
    job.finish()
    assert layouts(job) == [[1, 2, 2, 2], [1, 2, 1, 2]]
    assert_same_curve(job, jobs.stock(DP4), first=3)


def test_a_kill_during_an_async_save_then_another_save(jobs, tmp_path):
    env = other_release("nvrx-0.7")  # Megatron's async saves need it
    where = f"--save {tmp_path}/saved --load {tmp_path}/saved --save-interval 3"
    flags = f"{where} --async-save --use-persistent-ckpt-worker --exit-interval 6"
    job = jobs.run(DP2, f"{flags} --ntp-inject-fault 0@4", env=env, cold=True)
    assert blamed(job) == [0]
    saved = {path.name for path in (tmp_path / "saved").glob("iter_*")}
    assert saved & {"iter_0000003", "iter_0000004"}, "a lost save is made up for"
    assert saved_iteration(tmp_path / "saved") == 6
    assert_same_curve(jobs.run(DP2, where, ntp=False), jobs.stock(DP2), first=6)


def test_a_worker_that_is_ended_in_mid_save_has_let_go_of_the_trainers_tensors(tmp_path):
    script = Path(__file__).with_name("abandoned_save.py")
    env = os.environ | other_release("nvrx-0.7")
    subprocess.run([sys.executable, script], cwd=tmp_path, env=env, check=True, timeout=200)
    assert {path.name for path in tmp_path.iterdir()} == {
        f"{worker} {stage}" for worker in ("plain", "caching") for stage in ("writing", "released")
    }


def test_a_kill_in_the_middle_of_a_save_leaves_the_last_checkpoint_whole(jobs, tmp_path):
    saved = tmp_path / "saved"
    job = jobs.start(
        DP2, f"--save {saved} --save-interval 3 --exit-interval 6 --no-ckpt-fully-parallel-save"
    )
    job.wait_until(lambda: list(saved.glob("*iter_0000006")))
    job.signal_rank(3, signal.SIGSTOP)
    before = {path: path.read_bytes() for path in (saved / "iter_0000003").glob("*.distcp")}
    assert before
    job.signal_rank(3)
    job.finish()
    assert {path: path.read_bytes() for path in before} == before
    assert_same_curve(
        jobs.run(DP2, f"--load {saved} --override-opt_param-scheduler", ntp=False),
        jobs.stock(DP2),
        first=6,
    )


@pytest.mark.parametrize("to", ["the agent", "every process", "the agent in a recovery"])
def test_the_exit_signal_saves_once_and_is_no_fault(jobs, tmp_path, to):
    flags = f"--save {tmp_path}/saved --save-interval 5000 --exit-signal-handler --num-workers 1"
    number = signal.SIGTERM if to == "every process" else signal.SIGUSR2
    job = jobs.start(
        DP2.but(steps=5000), f"{flags} --exit-signal {number.name} --ntp-failed-ranks 3"
    )
    job.wait_for_step(2)
    if in_recovery := "recovery" in to:
        job.signal_rank(2)
        job.wait_until(lambda: job.events("fault"))
    if to == "every process":
        job.signal_node(0, number)
    else:
        job.agents[0].send_signal(number)
    job.finish()
    assert blamed(job) == [2] * in_recovery
    last = saved_iteration(tmp_path / "saved")
    assert column(job, "iteration", "checkpoint") == column(job, "iteration", "finished") == [last]
    assert column(job, "iteration")[-1] == last


def test_the_exit_duration_counts_from_launch(jobs, tmp_path):
    flags = f"--save {tmp_path}/saved --save-interval 5000 --exit-duration-in-mins 10"
    drills = " ".join(f"--ntp-inject-fault {rank}@{3 * rank + 3}" for rank in range(4))
    job = jobs.start(DP2.but(steps=5000), f"{flags} {drills}", launch="--respawn-after 0", probe={})
    job.wait_for_step(13, [2, 2])
    launched = job.events("job_started")[0]["launched"]
    seconds = time.time() - launched + 1
    (draft := tmp_path / "draft").write_text(str(seconds))
    draft.rename(job.log_dir / "exit-after-seconds")
    job.finish()
    assert sorted(blamed(job)) == [0, 1, 2, 3], "no process is as old as the job"
    *_, before, last = job.events("step")
    assert before["started"] < launched + seconds < job.events("checkpoint")[0]["time"]
    assert saved_iteration(tmp_path / "saved") == last["iteration"]


def test_a_full_disk_is_named(jobs, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        job = jobs.start(DP2, f"--save {disk} --save-interval 2")
        assert job.wait() != [0]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert job.stderr.splitlines()[-1].endswith(f"No space left on device: '{disk}'")
    assert not blamed(job)
