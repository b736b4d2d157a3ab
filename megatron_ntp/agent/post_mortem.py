"""Gathers the post-mortem of a rank that has failed. No recovery waits for it."""

import asyncio
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from megatron_ntp import background
from megatron_ntp.agent.output import Output
from megatron_ntp.events import post_mortems
from megatron_ntp.health import stack_dump

STACK_DUMP_SECONDS = 2.0
_NVML_SECONDS = 5.0
_LAST_SECONDS = _NVML_SECONDS + 1
"""How long the end of the command waits for a post-mortem."""
_POLL_SECONDS = 0.02


def _gpu_state(uuid: str) -> bytes:
    command = [sys.executable, "-m", "megatron_ntp.agent.gpu_state", uuid]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        return process.communicate(timeout=_NVML_SECONDS)[0]
    except subprocess.TimeoutExpired:
        process.kill()  # and not waited for: it may be stuck in the driver
        return b'{"error": "NVML did not answer in %d s"}' % _NVML_SECONDS


class PostMortemCollector:
    def __init__(
        self, log_dir: Path, private_dir: Path, output: Output, ask: Callable[[int], None]
    ) -> None:
        """`ask(pid)` sends that process the request to dump its stacks."""
        self._log_dir, self._private_dir = log_dir, private_dir
        self._output, self._ask = output, ask
        self._writing: list[asyncio.Future[None]] = []
        self.gpus: dict[int, str | None] = {}

    async def take_stacks(self, pid: int) -> None:
        """Of a process that lives. It trains no further."""
        self._ask(pid)
        with suppress(ProcessLookupError, psutil.Error):
            # To the training thread itself, so that a stopped one takes no step before it.
            ctypes.CDLL(None).tgkill(pid, pid, stack_dump.STACKS_SIGNAL)
            os.kill(pid, signal.SIGCONT)
            finished = stack_dump.folder_of(pid, self._private_dir) / stack_dump.FINISHED
            deadline, process = time.monotonic() + STACK_DUMP_SECONDS, psutil.Process(pid)
            while not finished.exists() and process.is_running() and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(_POLL_SECONDS)  # for the last of its stacks

    def record(self, rank: int, pid: int) -> None:
        folder = stack_dump.folder_of(pid, self._private_dir)
        files = {path.name: text for path in folder.glob("*") if (text := path.read_bytes())}
        shutil.rmtree(folder, ignore_errors=True)
        files["output.txt"] = self._output.last()
        writing = background.start(partial(self._write, rank, files, self.gpus.get(rank)))
        self._writing = [each for each in self._writing if not each.done()]
        self._writing.append(asyncio.wrap_future(writing))

    def _write(self, rank: int, files: dict[str, bytes], gpu: str | None) -> None:
        with suppress(OSError):  # the event log's writer says what is wrong with its directory
            if gpu:
                files["nvml.json"] = _gpu_state(gpu)
            post_mortems.keep(self._log_dir, rank, files)

    async def close(self) -> None:
        if self._writing:
            await asyncio.wait(self._writing, timeout=_LAST_SECONDS)
