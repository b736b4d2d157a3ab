"""One logger's calls: in a local file for its writer, and in the log directory for a successor."""

import os
import queue
import shutil
import signal
import subprocess
import tempfile
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO

from megatron_ntp import background, helper_processes
from megatron_ntp.console import say
from megatron_ntp.loggers import calls

_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 3600.0
_TRIES_AT_THE_END = 2


class Spool:
    """All its work is on a thread of its own, so that nothing waits for a disk or a logger."""

    def __init__(self, logger: str, log_dir: Path, launched: float) -> None:
        self._logger, self.shared = logger, log_dir / f"{logger}-calls-{launched:.3f}.jsonl"
        self._progress = self.shared.with_suffix(".progress")
        self._batches: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._exit_code: int | None = None
        self._writer: subprocess.Popen[bytes] | None = None
        self._pause, self._paused_until = _FIRST_PAUSE, 0.0
        self._done = background.start(self._work)

    def add(self, lines: bytes) -> None:
        if not self._done.done():
            self._batches.put(lines)

    def end(self, exit_code: int | None) -> Future[bool]:
        """Whether all has been logged. Without the job's exit code, the writer is just stopped."""
        self._exit_code = exit_code
        self._batches.put(None)
        return self._done

    def _work(self) -> bool:
        try:
            with tempfile.TemporaryFile(buffering=0) as local:
                self._take_over(local)
                while lines := self._batches.get():
                    local.write(lines)
                    self._share(local)
                    self._keep_writer(local)
                return self._exit_code is not None and self._finish(local)
        except OSError as error:
            say(f"nothing more goes to {self._logger}: {error}")
            return False
        finally:
            self._stop_writer()

    def _take_over(self, local: IO[bytes]) -> None:
        with suppress(OSError):
            for path in self.shared.parent.glob(f"{self._logger}-calls-*"):
                if path.stem != self.shared.stem:  # of a launch that was killed
                    path.unlink()
        with suppress(OSError), open(self.shared, "rb") as earlier:
            local.writelines(line for line in earlier if line.endswith(b"\n"))
        with suppress(OSError):
            os.truncate(self.shared, local.tell())

    def _share(self, local: IO[bytes]) -> None:
        """From wherever the copy ends, as the directory may have been full or emptied."""
        private = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with suppress(OSError), open(os.open(self.shared, private, 0o600), "ab") as shared:
            local.seek(shared.tell())
            shutil.copyfileobj(local, shared)
        local.seek(0, os.SEEK_END)

    def _keep_writer(self, local: IO[bytes]) -> None:
        if self._writer and self._writer.poll() is not None:
            say(f"{self._logger}'s writer has ended; the next, in {self._pause:g} s, catches up")
            self._stop_writer()
            self._paused_until = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if not self._writer and time.monotonic() > self._paused_until:
            self._start_writer(local)

    def _start_writer(self, local: IO[bytes]) -> subprocess.Popen[bytes]:
        arguments = self._logger, str(self._progress), str(os.getpid())
        self._writer = helper_processes.start(
            "megatron_ntp.loggers.writer", local.fileno(), arguments
        )
        return self._writer

    def _stop_writer(self) -> None:
        if writer := self._writer:
            with suppress(ProcessLookupError):
                os.killpg(writer.pid, signal.SIGKILL)
            writer.wait()
        self._writer = None

    def _finish(self, local: IO[bytes]) -> bool:
        local.write(f"{calls.dumps(calls.Call('finish', [self._exit_code]))}\n".encode())
        for _ in range(_TRIES_AT_THE_END):
            if (self._writer or self._start_writer(local)).wait() == 0:
                for path in (self.shared, self._progress):
                    with suppress(OSError):
                        path.unlink()
                return True
            self._stop_writer()
        return False
