"""What Slurm needs so that a job outlives a node: `srun`'s settings, and an end without `srun`."""

import argparse
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import chdir, suppress

import psutil

from megatron_ntp.console import say

_POLL_SECONDS = 3.0
_SHRINKS = 3
"""Slurm refuses a list of nodes that has one which has just left."""


def is_task() -> bool:
    return "SLURM_SRUN_COMM_PORT" in os.environ


def switch(env: Mapping[str, str]) -> str | None:
    """With a topology plugin, Slurm names the switches or the block above a node, and then it."""
    return env.get("SLURM_TOPOLOGY_ADDR", "").rpartition(".")[0].strip(".") or None


def _ask(*command: str) -> str:
    """Empty if there is no answer. Many containers lack Slurm's commands."""
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    return ""


def _srun_arguments(port: int) -> Sequence[str] | None:
    """Slurm does not pass these on, but the job's first node is also where `srun` runs."""
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            connections = process.net_connections() if process.info["name"] == "srun" else []
            if any(connection.laddr.port == port for connection in connections):
                return process.cmdline()[1:]
    return None


def _site_defaults() -> dict[str, str]:
    return dict(re.findall(r"^(\w+)\s+= (\d+)", _ask("scontrol", "show", "config"), re.MULTILINE))


def deadly_settings(
    arguments: Sequence[str], env: Mapping[str, str], site: Mapping[str, str]
) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    kill_default = env.get("SLURM_KILL_BAD_EXIT", site.get("KillOnBadExit", "0"))
    parser.add_argument("-K", "--kill-on-bad-exit", nargs="?", const="1", default=kill_default)
    parser.add_argument("-W", "--wait", default=env.get("SLURM_WAIT", site.get("WaitTime", "0")))
    parser.add_argument("-k", "--no-kill", nargs="?", const="on", default=env.get("SLURM_NO_KILL"))
    try:
        given, _ = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        return []
    needed = {
        "--kill-on-bad-exit=0": given.kill_on_bad_exit != "0",
        "--wait=0": given.wait != "0",
        "--no-kill": given.no_kill in (None, "off"),
    }
    return [flag for flag, is_missing in needed.items() if is_missing]


def warnings(env: Mapping[str, str]) -> list[str]:
    port = env.get("SLURM_SRUN_COMM_PORT")
    if port is None or (arguments := _srun_arguments(int(port))) is None:
        return []
    flags = " ".join(deadly_settings(arguments, env, _site_defaults()))
    return [f"warning: if a node is lost, srun will end the others; give it {flags}"] * bool(flags)


def give_back_this_node(env: Mapping[str, str]) -> None:
    """Shrinks the allocation, which ends whatever of it still runs here."""
    job_id, node = env["SLURM_JOB_ID"], env["SLURMD_NODENAME"]
    for attempt in range(_SHRINKS if env.get("SLURM_LOCALID", "0") == "0" else 0):
        nodes = _ask("squeue", "--noheader", f"--jobs={job_id}", "--format=%N").strip()
        hosts = _ask("scontrol", "show", "hostnames", nodes).split() if nodes else []
        if node not in hosts:
            if not attempt:
                say(f"{node} is idle; `scontrol update job={job_id} nodelist=...` gives it back")
            return
        hosts.remove(node)
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # it leaves two scripts
            _ask("scontrol", "update", f"job={job_id}", f"nodelist={','.join(hosts)}")


def _has_lost_its_script(job_id: str, env: Mapping[str, str], node_0_lost_at: float | None) -> bool:
    """Only Slurm can tell a lost machine from a lost agent, and it takes its time."""
    deadline = 0.0
    if node_0_lost_at is not None:
        deadline = node_0_lost_at + 2 * int(_site_defaults().get("SlurmdTimeout", 0))
    while True:
        job = dict(re.findall(r"(?<!\S)(\w+)=(\S*)", _ask("scontrol", "show", "job", job_id)))
        if not job and node_0_lost_at is not None:
            say(f"scontrol does not answer; if job {job_id} has lost its batch script, scancel it")
        # Slurm ends a pre-empted job itself, and cancelling it would keep it from being requeued.
        is_left_to_us = job.get("JobState") == "RUNNING" and job.get("PreemptTime") in (
            None,
            "None",
        )
        if (
            not is_left_to_us
            or job["BatchFlag"] == "0"
            or job["BatchHost"] == env["SLURMD_NODENAME"]
        ):
            return False
        hosts = _ask("scontrol", "show", "hostnames", job["NodeList"]).split()
        if hosts and job["BatchHost"] not in hosts:
            return True
        if time.time() > deadline:
            return False
        time.sleep(_POLL_SECONDS)


def end_abandoned_allocation(env: Mapping[str, str], node_0_lost_at: float | None) -> None:
    """Under `--no-kill`, a job whose batch script's node is lost idles until its time limit."""
    job_id = env["SLURM_JOB_ID"]
    if not _has_lost_its_script(job_id, env, node_0_lost_at):
        return
    steps = _ask("squeue", "--noheader", "--steps", f"--jobs={job_id}", "--format=%i").split()
    names = {step.rpartition(".")[2] for step in steps}
    if names - {"batch", "extern"} != {env["SLURM_STEP_ID"]}:
        return say(f"job {job_id} has lost its batch script; scancel it when its other steps end")
    say(f"job {job_id} has lost its batch script; cancelling it to free its nodes")
    _ask("scancel", job_id)
