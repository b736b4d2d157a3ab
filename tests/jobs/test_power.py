"""Power limits in real jobs, on a stand-in for NVML's driver."""

import json
import signal
import time

import pytest

from harness import Spec, column
from nvml_stand_in import HOOK, Machine

SPEC = Spec(tp=2, dp=2, steps=5000, flags="--exit-signal-handler --exit-signal SIGUSR2")
BOOST = f"--ntp-power-boost {HOOK}"
NORMAL = [500] * 4


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path / "gpus")
    machine.add(*(f"cpu-{rank}" for rank in range(4)))
    machine.env["CUDA_VISIBLE_DEVICES"] = ""
    return machine


def test_a_kill_raises_limits_and_regrowth_and_exit_put_them_back(jobs, machine):
    job = jobs.start(SPEC, BOOST, env=machine.env)
    job.wait_for_step(1)
    job.signal_rank(1)
    job.wait_until(lambda: machine.watts() == [700, 500, 500, 500])
    job.wait_for_step(tp_sizes=[1, 2])
    job.command("restore", "--rank", 1)
    job.wait_for_step(tp_sizes=[2, 2])
    job.wait_until(lambda: machine.watts() == NORMAL)
    job.signal_rank(2)
    job.wait_until(lambda: len(job.events("power")) == 3)
    assert machine.watts() == [500, 500, 500, 700]
    job.agents[0].send_signal(signal.SIGUSR2)
    job.finish()
    assert (machine.watts(), machine.records()) == (NORMAL, [])
    assert column(job, "ranks", "power") == [[0], [0], [3]]
    assert column(job, "enforced_watts", "power") == [[700], [500], [700]]
    assert job.stderr.count("power boost: a GPU's maximum is too low") == 1
    assert json.loads(job.command("report", "--json").stdout)["faults"] == 2
    assert json.loads(job.command("status", "--json").stdout)["state"] == "finished"


def test_limits_return_after_a_sigkill_of_the_agent_or_of_the_whole_node(jobs, machine):
    def start(failed):
        job = jobs.start(SPEC, f"{BOOST} --ntp-failed-ranks {failed}", env=machine.env)
        job.wait_until(lambda: job.events("power"))
        return job

    job = start(failed=1)
    job.signal_node(0, signal.SIGSTOP)  # so that none sees another die
    job.signal_node(0, signal.SIGKILL)
    job.wait()
    assert machine.watts() == [700, 500, 500, 500]

    job = start(failed=0)  # the boosted GPU is not even among this job's
    assert machine.watts() == [500, 700, 500, 500]
    assert "cpu-0 was left boosted" in job.stderr
    job.agents[0].send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 60
    while machine.records() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert machine.watts() == NORMAL


def test_a_group_across_nodes_shares_its_budget_under_the_next_coordinator(jobs, machine):
    machine.add(*(f"cpu-{rank}" for rank in range(8)))
    job = jobs.start(SPEC.but(tp=4), f"{BOOST} --ntp-domain-size 4", env=machine.env, nodes=8)
    job.wait_for_step(2)
    job.signal_node(0)
    job.wait_until(lambda: machine.watts() == [500, 666, 666, 666, *NORMAL])
    job.signal_job()
    job.wait()
    assert machine.watts() == 2 * NORMAL


def test_without_permission_the_job_says_so_once_and_trains(jobs, machine):
    machine.add(*machine.gpus(), is_root=False)
    job = jobs.run(SPEC.but(steps=6), f"{BOOST} --ntp-inject-fault 1@3", env=machine.env)
    (line,) = [line for line in job.stderr.splitlines() if "power boost" in line]
    assert "no permission" in line
    assert machine.watts() == NORMAL


def test_a_hook_that_cannot_be_loaded_is_bad_input(jobs, machine):
    job = jobs.start(SPEC, "--ntp-power-boost nvml_stand_in:missing", env=machine.env)
    assert job.wait() == [2]
    assert "error: --ntp-power-boost nvml_stand_in:missing cannot be loaded" in job.stderr
