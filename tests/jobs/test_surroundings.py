"""Trouble outside the GPUs: the log directory, the output, helper processes, and bad moments."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from harness import QUICK, Spec, assert_same_curve, blamed, column, layouts, slow, stop
from jobs import OVERLAPPED, TINY_GPT

SPEC = Spec(tp=2, dp=2, steps=8, flags=OVERLAPPED)
OPEN_ENDED = SPEC.open_ended()


@contextmanager
def small_disk(directory):
    directory.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", directory]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def printed_steps(job):
    return job.stdout.count("lm loss")


def wait_for_printed_steps(job, count):
    goal = printed_steps(job) + count
    job.wait_until(lambda: printed_steps(job) >= goal)


def lines_of(log):
    return [json.loads(line) for line in log.read_text().splitlines() if line.endswith("}")]


def test_the_log_directory_is_out_of_reach_and_then_rotated(jobs, tmp_path):
    """Its path is a loop of links for a while, which stops even root."""
    real, link = tmp_path / "real", tmp_path / "link"
    real.mkdir()
    link.symlink_to(real)

    def point(target):
        (draft := tmp_path / "draft").symlink_to(target)
        draft.rename(link)

    job = jobs.start(OPEN_ENDED, QUICK, nodes=2, events_in=link)
    job.wait_for_step(2)
    point(link)
    time.sleep(2.5)
    wait_for_printed_steps(job, 2)
    point(real)
    job.signal_rank(3)
    job.wait_for_step(job.wait_for_step(tp_sizes=[2, 1]) + 1)
    (real / "events.jsonl").rename(real / "events.1")
    job.wait_until(lambda: (log := real / "events.jsonl").exists() and len(lines_of(log)) > 1)
    status = json.loads(job.command("status", "--json").stdout)
    assert (status["state"], status["tp_sizes"], status["missing_ranks"]) == (
        "running",
        [2, 1],
        [3],
    )
    job.signal_job()
    job.finish()
    lines = lines_of(real / "events.1") + lines_of(real / "events.jsonl")
    steps = [line["iteration"] for line in lines if line["event"] == "step"]
    assert steps == list(range(1, lines[-1]["iteration"] + 1))
    assert job.stderr.count("training goes on") == 1 and "Traceback" not in job.stderr


@pytest.mark.parametrize("harm", ["full", "deleted"])
def test_a_successor_needs_no_log_directory(jobs, tmp_path, harm):
    with small_disk(tmp_path / "disk") as disk:
        job = jobs.start(OPEN_ENDED, QUICK, nodes=2, events_in=disk / "log")
        job.wait_for_step(3)
        job.signal_node(0, signal.SIGSTOP)
        if harm == "deleted":
            shutil.rmtree(disk / "log")
        with pytest.raises(OSError), open(disk / "filler", "wb", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass
        job.signal_node(0)
        job.wait_until(lambda: "starts with TP degrees [0, 2]" in job.stderr)
        wait_for_printed_steps(job, 3)
        (disk / "filler").unlink()
        job.wait_until((disk / "log/token").exists)
        job.wait_until(lambda: "is not out" in job.command("restore", "--rank", 2).stderr)
        job.signal_job()
        assert job.agents[1].wait(60) == 0
        lines = lines_of(disk / "log/events.jsonl")
    steps = [line for line in lines if line["event"] == "step"]
    stock = jobs.stock(OPEN_ENDED.but(f"--exit-interval {lines[-1]['iteration']}"))
    expected = column(stock, "loss")[-len(steps) :]
    assert [step["loss"] for step in steps] == pytest.approx(expected, abs=1e-4)


def test_a_lost_rack_takes_only_one_copy(jobs):
    job = jobs.start(OPEN_ENDED, f"{QUICK} --ntp-domain-size 2", nodes=4)
    job.wait_for_step(3)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        job.signal_node(2, number)
        job.signal_node(3, number)
    job.wait_for_step(tp_sizes=[2, 0])
    job.signal_job()
    assert job.wait()[:2] == [0, 0]
    assert set(column(job, "source", "reconfigured")) == {"peers"}
    last = column(job, "iteration")[-1]
    assert_same_curve(job, jobs.stock(OPEN_ENDED.but(f"--exit-interval {last}")))


@pytest.mark.parametrize("reader", ["stalls", slow("leaves")])
def test_nobody_reads_the_output(tmp_path, text, reader):
    flags = f"{TINY_GPT} {text} --tensor-model-parallel-size 2 --train-iters 6 --enable-ntp {QUICK}"
    command = [sys.executable, "-m", "megatron_ntp", "run", "--nproc-per-node", "4", *flags.split()]
    source, sink = os.pipe()
    os.set_blocking(sink, False)
    with pytest.raises(BlockingIOError):
        while os.write(sink, b"."):
            pass
    os.set_blocking(sink, True)
    more = ["--ntp-log-dir", tmp_path, "--ntp-inject-fault", "3@3"]
    with subprocess.Popen([*command, *more], stdout=sink, stderr=sink) as agent:
        os.close(sink)
        with open(source, "rb") as output:
            if reader == "leaves":
                output.close()
            log, deadline = tmp_path / "events.jsonl", time.time() + 200
            while not (log.exists() and '"finished"' in log.read_text()):
                assert time.time() < deadline and agent.poll() in (None, 0)
                time.sleep(0.1)
            assert output.closed or output.read().count(b"lm loss") >= 6
    assert agent.returncode == 0
    lines = lines_of(log)
    assert [line["ranks"] for line in lines if line["event"] == "fault"] == [[3]]
    assert (lines[-2]["tp_sizes"], lines[-1]["event"]) == ([2, 1], "finished")


def test_a_rank_that_freezes_as_it_starts(jobs):
    job = jobs.start(SPEC, QUICK)
    job.wait_until(lambda: 3 in column(job, "rank", "rank_started"))
    job.signal_rank(3, signal.SIGSTOP)
    assert blamed(job.finish()) == [3] and layouts(job) == [[2, 1]]
    assert_same_curve(job, jobs.stock(SPEC))


def test_the_first_node_is_lost_before_the_first_step(jobs):
    job = jobs.start(SPEC, QUICK, nodes=2)
    job.wait_until(lambda: {0, 3} <= set(column(job, "rank", "rank_started")))
    job.signal_node(0)
    assert job.agents[1].wait(200) == 0
    assert blamed(job) == [0, 1] and layouts(job) == [[0, 2]]
    assert_same_curve(job, jobs.stock(SPEC))


def test_faults_in_the_last_step_and_in_the_last_save(jobs):
    spec = SPEC.but("--eval-iters 1", saves=True)
    job = jobs.run(spec, "--ntp-inject-fault 3@8:optimizer --ntp-inject-fault 1@8:checkpoint")
    assert blamed(job) == [3, 1] and column(job, "iteration", "finished") == [8]
    assert (job.log_dir / "saved/latest_checkpointed_iteration.txt").read_text() == "8"
    assert_same_curve(job, jobs.stock(spec))


def helpers(job):
    """The zygote and the monitor."""
    zygote = psutil.Process(job.pid(0)).parent()
    ranks = set(column(job, "pid", "rank_started"))
    return zygote, next((each for each in zygote.children() if each.pid not in ranks), None)


def test_a_dead_monitor_and_a_dead_zygote_are_replaced(jobs):
    job = jobs.start(OPEN_ENDED, QUICK, launch="--respawn-after 0")
    job.wait_for_step(2)
    zygote, monitor = helpers(job)
    monitor.kill()
    job.signal_rank(3)
    job.wait_until(lambda: job.events("returned") and helpers(job)[1] not in (None, monitor))
    job.wait_for_step(job.wait_for_step() + 2, [2, 2])
    job.wait_until(lambda: len(helpers(job)[1].net_connections("unix")) >= 3 * 4)
    zygote.kill()
    job.wait_until(lambda: len(job.events("rank_started")) == 9)
    job.wait_for_step(job.wait_for_step() + 3, [2, 2])
    same_steps = stop(job, OPEN_ENDED)
    assert blamed(job) == [3]
    assert "rank monitor has died" in job.stderr and "parent process" in job.stderr
    assert_same_curve(job, jobs.stock(same_steps))


def test_a_job_that_is_suspended_in_a_recovery_restarts_nobody(jobs):
    job = jobs.start(OPEN_ENDED, "--ntp-hang-timeout 1", nodes=2)
    job.wait_for_step(2)
    everyone = [each for node in (0, 1) for each in job.processes(node) if each.pid != job.pid(3)]
    job.signal_rank(3)
    job.wait_until(lambda: "lost ranks" in job.stderr)
    for process in everyone:
        process.suspend()
    time.sleep(9)  # over the 7 s in which ranks have to stop
    for process in everyone:
        process.resume()
    job.wait_for_step(job.wait_for_step(tp_sizes=[2, 1]) + 1)
    same_steps = stop(job, OPEN_ENDED)
    assert blamed(job) == [3] and len(job.events("rank_started")) == 4
    assert_same_curve(job, jobs.stock(same_steps))


def test_a_job_on_localhost_listens_only_there_and_for_all_its_agents_at_once(jobs):
    job = jobs.start(Spec(1, 2, 0).open_ended(), launch="--master-addr localhost", nodes=2)
    job.wait_for_step(1)
    sockets = [s for agent in job.agents for s in psutil.Process(agent.pid).net_connections()]
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert len(listening) == 4 and {address.ip for address in listening} == {"127.0.0.1"}
    if shutil.which("ss"):
        for address in listening:
            shown = subprocess.check_output(["ss", "-Hltn", f"sport = {address.port}"], text=True)
            assert shown.split()[2] == "4096"
