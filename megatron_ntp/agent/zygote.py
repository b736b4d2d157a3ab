"""The parent of an agent's ranks. It reads requests on standard input, forks, and reports deaths.

On CPU it imports Megatron first, so that each rank starts at once. With a GPU it must not: some of
those imports start CUDA, which does not survive a fork.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from megatron_ntp.helper_processes import ignore_job_signals
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import wire

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def end_group(pid: int) -> None:
    """A rank leads its own process group, with its dataloader and checkpoint workers."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _remove_tensors_in_transit(pid: int) -> None:
    """A dataloader worker names each batch in /dev/shm for a moment, and may be killed in it."""
    for path in Path("/dev/shm").glob(f"torch_{pid}_*"):
        path.unlink(missing_ok=True)


def _become(request: m.AgentToZygote, private: list[int]) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in private:
            os.close(descriptor)
        if isinstance(request, m.StartMonitor):
            from megatron_ntp.agent import monitor

            monitor.main(request)
        else:
            from megatron_ntp.agent import worker

            status = worker.main(request)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)  # the destructors of aborted process groups can block


def _serve(reports: int, imports_once: bool) -> None:
    ignore_job_signals()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    agent = os.getppid()
    if imports_once:
        with contextlib.suppress(Exception):  # each rank meets the error again, and reports it
            from megatron_ntp.agent import worker

            worker.import_everything()
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    children: dict[int, int | None] = {}
    unread, private_directory = b"", None
    try:
        while True:
            if 0 in select.select([0, woken], [], [])[0]:
                if not (data := os.read(0, 2**16)):
                    return
                *lines, unread = (unread + data).split(b"\n")
                for request in map(wire.AGENT_TO_ZYGOTE.decode, lines):
                    private_directory = os.path.dirname(request.agent_socket)
                    if (pid := os.fork()) == 0:
                        _become(request, [reports, woken, wake])
                    with contextlib.suppress(OSError):
                        os.setpgid(pid, pid)
                    children[pid] = request.rank if isinstance(request, m.StartRank) else None
                    os.write(reports, wire.ZYGOTE_TO_AGENT.encode(m.Forked(children[pid], pid)))
            with contextlib.suppress(BlockingIOError):
                os.read(woken, 2**12)
            with contextlib.suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    _remove_tensors_in_transit(ended[0])
                    if (pid := ended[0]) in children:
                        end_group(pid)
                        code = os.waitstatus_to_exitcode(ended[1])
                        report = m.Reaped(children.pop(pid), pid, code)
                        os.write(reports, wire.ZYGOTE_TO_AGENT.encode(report))
    finally:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            while True:
                _remove_tensors_in_transit(os.wait()[0])
        if private_directory and os.getppid() != agent:  # it was killed
            shutil.rmtree(private_directory, ignore_errors=True)


class Zygote(NamedTuple):
    """The agent's side: a pipe for requests, and one for reports."""

    pid: int
    requests: int
    reports: int
    env: dict[str, str]
    imports_once: bool
    directory: str | None


def _run(reports: int, imports_once: bool, directory: str | None) -> NoReturn:
    try:
        os.setsid()  # Ctrl-C is for the agent
        sys.path[:0] = [directory] if directory else []
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        with contextlib.suppress(BrokenPipeError):
            _serve(reports, imports_once)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def start(env: dict[str, str], imports_once: bool, directory: str | None) -> Zygote:
    """Call this before the process has threads. `directory` leads the ranks' `sys.path`."""
    (their_requests, requests), (reports, their_reports) = os.pipe(), os.pipe()
    if pid := os.fork():
        os.close(their_requests)
        os.close(their_reports)
        return Zygote(pid, requests, reports, env, imports_once, directory)
    os.dup2(their_requests, 0)
    for descriptor in {their_requests, requests, reports} - {0}:
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(env)
    _run(their_reports, imports_once, directory)


def replace(dead: Zygote) -> Zygote:
    """In a new interpreter, as the agent has threads by now."""
    (their_requests, requests), (reports, their_reports) = os.pipe(), os.pipe()
    settings = json.dumps([their_reports, dead.imports_once, dead.directory])
    os.set_inheritable(their_reports, True)
    pid = os.posix_spawn(
        sys.executable,
        [sys.executable, "-P", "-m", "megatron_ntp.agent.zygote", settings],
        dead.env | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        file_actions=[(os.POSIX_SPAWN_DUP2, their_requests, 0)],
    )
    os.close(their_requests)
    os.close(their_reports)
    return dead._replace(pid=pid, requests=requests, reports=reports)


if __name__ == "__main__":
    _run(*json.loads(sys.argv[1]))
