"""Nodes that join a running job with nothing but its log directory."""

import json
import shlex

import psutil

from harness import QUICK, Spec, assert_same_curve, blamed, column, stop


def test_a_node_is_asked_for_takes_over_and_a_request_is_withdrawn_at_the_end(jobs, tmp_path):
    spec, asked = Spec(2, 2, 0).open_ended(), tmp_path / "asked"
    command = f'echo "$MEGATRON_NTP_REQUEST $MEGATRON_NTP_LOG_DIR $$" >>{asked}; sleep 2'
    command = shlex.quote(f'{command}; [ "$MEGATRON_NTP_REQUEST" = 1 ] || exec sleep 300')
    hosts = {node: {"SLURMD_NODENAME": f"n{node}"} for node in range(3)}
    job = jobs.start(
        spec,
        f"{QUICK} --ntp-inject-fault 3@2",
        nodes=2,
        launch=f"--replace-node {command}",
        env_by_node=hosts,
        probe={"pace": 0.03},
    )
    job.wait_for_step(tp_sizes=[2, 1])
    job.wait_until(asked.exists)
    assert json.loads(job.command("status", "--json").stdout)["nodes_requested"] == 1
    newcomer = job.join(hosts[2])
    assert job.agents.pop(1).wait(100) == 0
    job.wait_for_step(job.wait_for_step() + 1, [2, 2])
    assert json.loads(job.command("status", "--json").stdout)["missing_ranks"] == []
    assert job.command("exclude").stdout == "n1\n"

    job.signal_node(job.agents.index(newcomer))
    job.agents.pop().wait()
    job.wait_until(lambda: len(asked.read_text().splitlines()) == 2)
    job.wait_for_step(tp_sizes=[2, 0])
    assert_same_curve(job, jobs.stock(stop(job, spec)))
    assert blamed(job) == [3, 4, 5]
    assert column(job, "hosts", "joined") == [["n2"] * 2]
    assert column(job, "ranks", "released") == [[2, 3]]
    number, directory, pid = asked.read_text().splitlines()[1].split()
    assert (number, directory) == ("2", str(job.log_dir)) and not psutil.pid_exists(int(pid))


def test_each_rack_has_its_own_spare(jobs):
    spec, flags = Spec(1, 2, 4), "--ntp-domain-size 2 --ntp-spread-spares --ntp-inject-fault 1@3"
    hosts = {node: {"SLURMD_NODENAME": f"rack{node // 2}-{node % 2}"} for node in range(4)}
    job = jobs.run(spec, flags, spares=2, nodes=4, env_by_node=hosts)
    started = sorted((event["rank"], event["host"]) for event in job.events("rank_started"))
    assert [host for _, host in started] == ["rack0-0", "rack1-0", "rack0-1", "rack1-1"]
    assert column(job, "tp_sizes") == [[1, 1]] * 4
    assert_same_curve(job, jobs.stock(spec))
