"""One run of the `--replace-node` command."""

import asyncio
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from megatron_ntp import background
from megatron_ntp.agent.ranks import how_it_ended

NUMBER = "MEGATRON_NTP_REQUEST"
_WITHDRAWAL_SECONDS = 10.0


def _group_of(process: psutil.Process) -> int | None:
    with suppress(OSError, psutil.Error):
        return None if process.status() == psutil.STATUS_ZOMBIE else os.getpgid(process.pid)
    return None


class NodeRequests:
    def __init__(self, command: str, log_dir: Path) -> None:
        self._command, self._log_dir = command, log_dir.absolute()
        self._made: list[_Request] = []

    def ask(self, number: int, tasks: int, allocation: str | None) -> "_Request":
        env = os.environ | {
            NUMBER: str(number),
            "MEGATRON_NTP_LOG_DIR": str(self._log_dir),
            "MEGATRON_NTP_TASKS": str(tasks),
            "MEGATRON_NTP_JOB_ID": allocation or "",
        }
        self._made = [each for each in self._made if each.is_running()]
        self._made.append(_Request(self._command, env, self._log_dir / "node-requests.log"))
        return self._made[-1]

    async def wait_for_withdrawals(self) -> None:
        """Slurm ends whatever a task leaves behind."""
        deadline = time.monotonic() + _WITHDRAWAL_SECONDS
        while time.monotonic() < deadline and any(r.is_being_withdrawn() for r in self._made):
            await asyncio.sleep(0.02)


class _Request:
    def __init__(self, command: str, env: dict[str, str], log: Path) -> None:
        def start() -> subprocess.Popen[bytes]:
            with open(log, "ab") as output:
                return subprocess.Popen(
                    command,
                    shell=True,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )

        self._log, self.process, self.is_withdrawn = log, background.start(start), False

    def is_running(self) -> bool:
        process = self.process
        return not process.done() or (not process.exception() and process.result().poll() is None)

    def is_being_withdrawn(self) -> bool:
        """The shell may have ended before the command that it ran."""
        if not (self.is_withdrawn and self.process.done()) or self.process.exception():
            return False
        self.process.result().poll()
        return any(_group_of(each) == self.process.result().pid for each in psutil.process_iter())

    def failure(self) -> str | None:
        if self.is_running():
            return None
        if error := self.process.exception():
            return f"its command cannot start: {error}"
        code = self.process.result().returncode
        return f"its command {how_it_ended(code)}; see {self._log}" if code else None

    def withdraw(self) -> None:
        def terminate(_: object) -> None:
            with suppress(OSError):
                if self.is_running():
                    os.killpg(self.process.result().pid, signal.SIGTERM)

        self.is_withdrawn = True
        self.process.add_done_callback(terminate)
