"""What a rank that is about to be ended leaves for its post-mortem. This imports no torch."""

import faulthandler
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

STACKS_SIGNAL = signal.SIGRTMIN + 7
STACKS, FINISHED = "stacks.txt", "finished"
_RECORDERS = {
    "flight-recorder.json": "_dump_fr_trace_json",
    "flight-recorder-nccl.json": "_dump_nccl_trace_json",  # last, as it asks the GPU
}
_LAST_COLLECTIVES = 1000
_SIGNAL_SECONDS = 0.5


def folder_of(pid: int, private_dir: Path) -> Path:
    return private_dir / f"stack-dump-{pid}"


def _stay(*_: object) -> None:
    """A process that was stopped has been woken only to dump its stacks."""
    while True:
        time.sleep(60)


class StackDump:
    def __init__(self, private_dir: Path) -> None:
        self._folder = folder_of(os.getpid(), private_dir)
        self._folder.mkdir(exist_ok=True)
        self._stacks = os.open(self._folder / STACKS, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        signal.signal(STACKS_SIGNAL, _stay)
        # This needs no GIL, which a rank that hangs may well hold.
        faulthandler.register(STACKS_SIGNAL, self._stacks, chain=True)

    def write(self) -> None:
        """Call this on another thread than training's."""
        deadline = time.monotonic() + _SIGNAL_SECONDS
        while not os.fstat(self._stacks).st_size:
            time.sleep(0.01)
            if time.monotonic() > deadline:  # a thread that is stuck in the kernel takes no signal
                faulthandler.dump_traceback(self._stacks)
        for name, function in _RECORDERS.items():
            with suppress(Exception):  # torch may not be loaded yet, or have been built without it
                record = json.loads(getattr(sys.modules["torch._C._distributed_c10d"], function)())
                record["entries"] = record["entries"][-_LAST_COLLECTIVES:]
                (self._folder / name).write_text(json.dumps(record))
        (self._folder / FINISHED).touch()
