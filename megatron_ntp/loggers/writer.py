"""The process that makes one logger's calls. It may be killed at any time: the next catches up."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from megatron_ntp.console import say
from megatron_ntp.helper_processes import ignore_job_signals
from megatron_ntp.loggers import calls
from megatron_ntp.protocol.wire import LINE_LIMIT

_POLL_SECONDS = 0.2


class Progress(msgspec.Struct):
    written: int = 0
    """Bytes of the spool."""
    offline_run: str | None = None
    """Its directory."""


class _TensorBoard:
    def __init__(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._kind = SummaryWriter
        self.logger: Any = None

    def open(self, call: calls.Call, progress: Progress) -> None:
        self.logger = self._kind(*call.args, **call.kwargs)

    def may_have_lost(self, call: calls.Call) -> bool:
        return False

    def flush(self) -> None:
        self.logger.flush()

    def finish(self, exit_code: int) -> None:
        self.logger.close()


class _Wandb:
    """W&B keeps calls in memory. A server says how far it has got, and an offline run cannot."""

    def __init__(self) -> None:
        import wandb

        self.logger: Any = wandb

    def open(self, call: calls.Call, progress: Progress) -> None:
        options = dict(call.kwargs)
        if progress.written:
            options["resume"] = "allow"
        if progress.offline_run:  # it is written anew, and whole
            shutil.rmtree(progress.offline_run, ignore_errors=True)
        self._run = call._replace(kwargs=options).make(self.logger)
        progress.offline_run = os.path.dirname(self._run.dir) if self._run.offline else None

    def may_have_lost(self, call: calls.Call) -> bool:
        step = call.argument(1, "step") if call.name in ("log", "run.log") else None
        return self._run.offline or (step is not None and step >= self._run.starting_step)

    def flush(self) -> None:
        """It has no such call."""

    def finish(self, exit_code: int) -> None:
        self.logger.finish(exit_code)


def _batches(spool: int, agent: int) -> Iterator[list[bytes]]:
    position = 0
    while os.getppid() == agent:
        *lines, _ = os.pread(spool, LINE_LIMIT, position).split(b"\n")
        position += sum(len(line) + 1 for line in lines)
        if lines:
            yield lines
        else:
            time.sleep(_POLL_SECONDS)


def _earlier_progress(path: Path, spool: int) -> Progress:
    """One that is ahead of the spool says nothing of what this spool can make up for."""
    with suppress(OSError, msgspec.DecodeError):
        progress = msgspec.json.decode(path.read_bytes(), type=Progress)
        if progress.written <= os.fstat(spool).st_size:
            return progress
    return Progress()


def _note(progress: Progress, path: Path) -> None:
    with suppress(OSError):
        (draft := path.with_suffix(".draft")).write_bytes(msgspec.json.encode(progress))
        draft.replace(path)


def write(name: str, spool: int, path: Path, agent: int) -> None:
    sink = _Wandb() if name == "wandb" else _TensorBoard()
    progress, position, is_open = _earlier_progress(path, spool), 0, False
    refused: set[str] = set()
    for lines in _batches(spool, agent):
        for line in lines:
            position += len(line) + 1
            is_opening, is_end = (line.startswith(b'["%s"' % n) for n in (b"init", b"finish"))
            if is_end:
                return sink.finish(*calls.loads(line, None).args) if is_open else None
            if is_opening and not is_open:  # each generation opens it
                sink.open(calls.loads(line, sink.logger), progress)
                _note(progress, path)
                is_open = True
            if is_opening or not is_open:
                continue
            try:
                call = calls.loads(line, sink.logger)
                if position > progress.written or sink.may_have_lost(call):
                    call.make(sink.logger)
            except ConnectionError:
                raise  # W&B's own service has died
            except Exception as error:
                if (kind := type(error).__name__) not in refused:
                    say(f"{name} has refused a call, and training goes on: {kind}: {error}")
                refused.add(kind)
        if is_open:
            sink.flush()
        progress.written = max(progress.written, position)
        _note(progress, path)
    os._exit(1)  # the run is not over, so nothing may finish it


if __name__ == "__main__":
    ignore_job_signals()  # the job then has its last steps to log
    spool, name, progress, agent = sys.argv[1:]
    try:
        write(name, int(spool), Path(progress), int(agent))
    except Exception as error:
        say(f"{name}'s writer has stopped: {type(error).__name__}: {error}")
        os._exit(1)
