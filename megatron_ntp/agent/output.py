"""Moves an agent's output to a file, for when whatever was reading it may be gone."""

import os
import stat
import threading
from contextlib import suppress

from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import Output

_STREAMS = (1, 2)


def is_relayed() -> bool:
    """Whether another process carries the output on. With a file for each task, none does."""
    return any(not stat.S_ISREG(os.fstat(stream).st_mode) for stream in _STREAMS)


def append_to(path: bytes) -> None:
    with suppress(OSError), open(path, "ab") as file:  # a full disk must not end the job
        for stream in _STREAMS:
            os.dup2(file.fileno(), stream)


def follow_agent(link: Link) -> None:
    """In a rank: write wherever the agent does."""

    def follow() -> None:
        link.wait(lambda: link.latest(Output))
        if output := link.latest(Output):
            append_to(output.path)

    threading.Thread(target=follow, name="ntp-output", daemon=True).start()
