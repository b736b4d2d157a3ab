"""A node that wakes late changes nothing, and a job is never started again behind its own back."""

import signal
import time

import psutil
import pytest

from harness import QUICK, Spec, assert_same_curve, blamed, column, other_release, slow, stop
from jobs import OVERLAPPED, read_checkpoint

TWO_NODES = Spec(tp=2, dp=2, steps=8, flags=OVERLAPPED)


def contents(directory):
    """What a resume would read, with each file's time."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in files
        if not path.relative_to(directory).parts[0].startswith(("unpublished-", "abandoned-"))
    }


def test_ranks_that_wake_in_mid_save_leave_the_checkpoint_alone(jobs, tmp_path):
    saved = tmp_path / "saved"
    flags = f"--save {saved} --save-interval 6 --exit-interval 6 {QUICK}"
    job = jobs.start(TWO_NODES, flags, nodes=2, probe={"save_seconds": 0.5})
    job.wait_until((job.log_dir / "saving-0").exists)
    job.signal_node(0, signal.SIGSTOP)
    assert job.agents[1].wait(200) == 0
    before, lines = contents(saved), len(job.events())
    agent, *others = job.processes(0)
    for process in others:
        process.resume()
    time.sleep(1)  # for the ranks to write all that they would
    agent.resume()
    assert job.agents[0].wait(60) == 2
    assert contents(saved) == before and len(job.events()) == lines
    resumed = jobs.run(TWO_NODES, f"--load {saved}", ntp=False)
    assert_same_curve(resumed, jobs.stock(TWO_NODES), first=6)


def test_a_rank_that_wakes_adds_nothing_to_tensorboard(jobs, tmp_path):
    flags = f"--tensorboard-dir {tmp_path}/board --tensorboard-queue-size 1 {QUICK}"
    job = jobs.start(TWO_NODES.but(tp=1), flags, nodes=2, probe={"lingers": [1, 3]})
    job.wait_until((job.log_dir / "lingering").exists)
    time.sleep(1)  # for the writer's thread to catch up
    job.signal_node(1, signal.SIGSTOP)
    assert job.agents[0].wait(200) == 0
    before = contents(tmp_path / "board")
    (job.log_dir / "go on").touch()
    for process in job.processes(1)[1:]:
        process.resume()
    time.sleep(1)
    assert len(before) == 1 and contents(tmp_path / "board") == before


def test_a_node_that_wakes_after_the_end_exits(jobs, tmp_path):
    saved, spec = tmp_path / "saved", TWO_NODES.but(steps=16)
    flags = f"--save {saved} --save-interval 4 --save-retain-interval 8 {QUICK}"
    job = jobs.start(spec, flags, nodes=2, probe={"pace": 0.02})
    job.wait_for_step(2)
    job.signal_node(1, signal.SIGSTOP)
    assert job.agents[0].wait(200) == 0
    before, lines = contents(saved), len(job.events())
    job.signal_node(1, signal.SIGCONT)
    assert job.agents[1].wait(60) == 2
    assert "the job has given this node up" in job.stderr.splitlines()[-1]
    assert contents(saved) == before and len(job.events()) == lines
    assert {path.name for path in saved.iterdir() if path.is_dir()} == {
        "iter_0000008",
        "iter_0000016",
    }
    assert (saved / "latest_checkpointed_iteration.txt").read_text() == "16"
    assert_same_curve(job, jobs.stock(spec))


@pytest.mark.parametrize(
    ("flags", "release"),
    [
        ("", None),
        slow("--ckpt-format torch", None),
        slow("", "megatron-0.20"),
        slow("--async-save --use-persistent-ckpt-worker", "nvrx-0.7"),
    ],
)
def test_a_published_save_has_stocks_files(jobs, tmp_path, flags, release):
    def files(ntp):
        saved = tmp_path / str(ntp)
        saving = f"--save {saved} --save-interval 1 --save-retain-interval 3 {flags}"
        jobs.run(Spec(1, 2, 4), saving, ntp=ntp, env=release and other_release(release))
        assert not any(b"unpublished" in path.read_bytes() for path in saved.rglob("*.yaml"))
        return {path.relative_to(saved) for path in saved.rglob("*")}

    assert files(ntp=True) == files(ntp=False)


def test_a_job_that_wakes_whole_after_its_relaunch_stops(jobs, tmp_path):
    """As when Slurm has taken its nodes for dead, and requeued it on others."""
    saved, spec = tmp_path / "saved", Spec(1, 2, 0).open_ended()
    where = f"--save {saved} --load {saved} --save-interval 2"
    old = jobs.start(spec, where)
    old.wait_until(lambda: old.events("checkpoint"))
    old.signal_node(0, signal.SIGSTOP)
    time.sleep(2)  # no requeue is as quick as this test's
    (old.log_dir / "lock").unlink()  # a lost node's lock expires
    zombie, processes = old.agents[0], old.processes(0)
    old.agents[0] = old.start_node(0)
    old.wait_until(lambda: len(old.events("configured")) == 2)
    old.wait_until(lambda: old.events()[-1]["event"] == "step")
    stop(old, spec)
    before, lines = contents(saved), len(old.events())
    for process in reversed(processes):
        process.resume()
    assert zombie.wait(60) == 2
    psutil.wait_procs(processes[1:], 20)
    assert "a later launch of the job has taken over" in old.stderr
    assert contents(saved) == before and len(old.events()) == lines
    assert read_checkpoint(saved)


@pytest.mark.parametrize("start", ["from scratch", slow("from pretrained weights")])
def test_a_job_that_has_trained_does_not_start_again_when_its_log_is_gone(jobs, tmp_path, start):
    flags = ""
    if start != "from scratch":
        jobs.run(Spec(1, 1, 1), f"--save {tmp_path}/base --save-interval 1", ntp=False)
        flags = f"--pretrained-checkpoint {tmp_path}/base"
    spec = Spec(1, 3, 2000, "--global-batch-size 6")
    job = jobs.start(spec, f"{flags} {QUICK}", nodes=3)
    job.wait_for_step(3)
    for node in (0, 1):
        job.signal_node(node, signal.SIGSTOP)
    assert not blamed(job) and column(job, "iteration")
    (job.log_dir / "events.jsonl").unlink()
    for node in (0, 1):
        job.signal_node(node)
    assert job.agents[2].wait(200) == 2
    assert "there is no checkpoint to resume from" in job.stderr.splitlines()[-1]
    assert '"step"' not in (job.log_dir / "events.jsonl").read_text()
