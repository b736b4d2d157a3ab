"""The event log, `LOG_DIR/events.jsonl`. docs/event-log.md describes each event."""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
FILE_NAME = "events.jsonl"


class EventLog:
    """Appends whole lines, so that the file can be read at any moment."""

    def __init__(self, log_dir: Path) -> None:
        self._fd = os.open(log_dir / FILE_NAME, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        size = os.fstat(self._fd).st_size
        # A writer that died in mid-line must not spoil the next line too.
        self._line_is_open = size > 0 and os.pread(self._fd, 1, size - 1) != b"\n"

    def write(self, event: str, **fields: Any) -> dict[str, Any]:
        record = {"v": FORMAT_VERSION, "time": time.time(), "event": event}
        for name, value in fields.items():
            record[name] = None if isinstance(value, float) and not math.isfinite(value) else value
        line = b"\n" * self._line_is_open + json.dumps(record).encode() + b"\n"
        self._line_is_open = os.write(self._fd, line) < len(line)
        return record

    def close(self) -> None:
        os.close(self._fd)


def read(path: Path) -> Iterator[dict[str, Any]]:
    """Each whole event. A line that a dying writer cut short is passed over."""
    with open(path, "rb") as lines:
        for line in lines:
            with suppress(ValueError):
                yield json.loads(line)
