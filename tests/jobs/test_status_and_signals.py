"""Status 0 means that all the work is done and saved, and a signal ends only what it is for."""

import signal

import psutil
import pytest

from harness import QUICK, Spec, assert_same_curve, blamed, column, layouts, slow, stop
from jobs import OVERLAPPED

SPEC = Spec(tp=2, dp=2, steps=6, flags=OVERLAPPED)
THREE_NODES = Spec(tp=1, dp=3, steps=0, flags=f"{OVERLAPPED} --global-batch-size 6").open_ended()


def saved_step(directory):
    return int((directory / "latest_checkpointed_iteration.txt").read_text())


def test_a_job_with_a_batch_size_schedule_makes_up_for_all_its_samples(jobs):
    flags = '--train-samples 96 --step-batch-size-schedule "0:4 384:8 768:16" --seq-length 16'
    spec = Spec(2, 2, 0, f"{flags} --micro-batch-size 1 --global-batch-size 16")
    job = jobs.run(spec, "--ntp-batch-policy auto --ntp-failed-ranks 3")
    assert column(job, "samples")[0] < 4
    assert 96 <= column(job, "consumed_samples")[-1] < 96 + 16


def test_the_final_save_is_made_again_though_its_step_has_a_non_persistent_one(jobs, tmp_path):
    flags = (
        f"--save {tmp_path}/saved --save-interval 4 --non-persistent-ckpt-type global "
        f"--non-persistent-save-interval 3 --non-persistent-global-ckpt-dir {tmp_path}/passing"
    )
    job = jobs.run(SPEC, flags, probe={"strikes": [["save", 3, "kill", 6]]})
    assert blamed(job) == [3]
    assert saved_step(tmp_path / "saved") == saved_step(tmp_path / "passing") == 6


def test_a_rank_that_is_killed_after_training_fails_the_job(jobs):
    job = jobs.start(SPEC.but(tp=1, steps=2), probe={"dies_at_the_end": 1})
    assert job.wait() == [1]
    cause = f"rank 1 did not get to the script's end: killed by signal {signal.SIGRTMIN + 1}"
    assert job.stderr.splitlines()[-1].endswith(cause)


@pytest.mark.parametrize(
    ("node", "number"),
    [(2, signal.SIGTERM), (0, signal.SIGTERM), slow(1, signal.SIGINT)],
    ids=["the exit signal", "to the coordinator", "another signal"],
)
def test_a_signal_to_one_node_takes_it_out_and_only_its_like_can_rejoin(jobs, node, number):
    job = jobs.start(THREE_NODES, QUICK, nodes=3, probe={"pace": 0.05})
    job.wait_for_step(2)
    job.signal_node(node, number)
    assert job.agents[node].wait(60) == 128 + number
    job.wait_for_step(job.wait_for_step() + 2)
    assert job.start_node(node, "--rejoin", flags="--seed 7 --lr=0.001").wait(60) == 2
    assert "this node cannot join: it differs from the job in --seed\n" in job.stderr
    job.agents[node] = job.start_node(node, "--rejoin")
    job.wait_for_step(tp_sizes=[1, 1, 1])
    same_steps = stop(job, THREE_NODES)
    assert column(job, "ranks", "drained") == [[node]] and not blamed(job)
    assert layouts(job) == [[1, 1, 1], [int(each != node) for each in range(3)], [1, 1, 1]]
    assert set(column(job, "source", "reconfigured")) == {"peers"}
    assert_same_curve(job, jobs.stock(same_steps))


def test_a_second_job_spares_the_first_ones_save(jobs, tmp_path):
    spec, flags = Spec(1, 1, 2), f"--save {tmp_path}/saved --save-interval 1000"
    first = jobs.start(spec.but(steps=3), flags, probe={"save_seconds": 1})
    first.wait_until((first.log_dir / "saving-0").exists)
    first.signal_node(0, signal.SIGSTOP)
    jobs.run(spec, flags)
    first.signal_node(0, signal.SIGCONT)
    first.finish()
    assert saved_step(tmp_path / "saved") == 3 and not blamed(first)


def test_a_job_on_loopback_listens_on_nothing_else(jobs):
    job = jobs.start(SPEC.open_ended(), "--ntp-inject-fault 3@2", nodes=2)
    job.wait_for_step(3)
    listeners = [
        connection.laddr.ip
        for node in range(2)
        for process in job.processes(node)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listeners) > 6 and set(listeners) == {"127.0.0.1"}


@pytest.mark.slow
def test_a_job_with_delayed_fp8_can_go_back_to_its_own_checkpoint(jobs):
    spec = Spec(2, 2, 5, "--bf16 --fp8-format hybrid --save-interval 2", saves=True, on_gpu=True)
    job = jobs.run(spec, "--ntp-inject-fault 3@4", probe={"restore_fails": {"rank": 0}})
    assert column(job, "source", "reconfigured")[-1] == "checkpoint"
    assert saved_step(job.log_dir / "saved") == 5
