"""The writer and the reader of `LOG_DIR/events.jsonl`. docs/event-log.md describes each event."""

import errno
import glob
import gzip
import json
import math
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from megatron_ntp.errors import UserError

LOST_NODE = "its node was lost"
"""A fault's `cause`."""
_LONGEST_LINE = 64 * 2**20
FORMAT_VERSION = 1
FILE_NAME = "events.jsonl"

type Event = dict[str, Any]
"""Not a struct, since a reader has to pass over the events and fields that it does not know."""


def record(event: str, **fields: Any) -> Event:
    made = {"v": FORMAT_VERSION, "time": time.time(), "event": event}
    for name, value in fields.items():
        made[name] = None if isinstance(value, float) and not math.isfinite(value) else value
    return made


class EventLog:
    """Appends whole lines, so that the file can be read at any moment.

    It is opened for each batch, so that it may be rotated, removed or go stale in between.
    """

    def __init__(self, log_dir: Path) -> None:
        self.path = log_dir / FILE_NAME
        self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self._fd)

    @property
    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def append(self, event: Event) -> None:
        # A writer that died in mid-line, or a full disk, must not spoil the next line too.
        line_is_open = (size := self.size) > 0 and os.pread(self._fd, 1, size - 1) != b"\n"
        # msgspec would refuse a cause that quotes a file name which is not UTF-8.
        line = b"\n" * line_is_open + json.dumps(event).encode() + b"\n"
        if os.write(self._fd, line) < len(line) - 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def locate(location: Path) -> Path:
    """The commands take a log directory, or the file itself."""
    return location / FILE_NAME if location.is_dir() else location


def with_rotated(location: Path) -> list[Path]:
    """The log, after the files such as `events.jsonl.1.gz` that it was before, oldest first."""
    path = locate(location)
    older = path.parent.glob(f"{glob.escape(path.name)}[.-][0-9]*")
    return [*sorted(older, key=os.path.getmtime), path]


def _parse(line: str) -> Any:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:
        # Five times slower, but it also takes the NaN and lone surrogates that Python writes.
        return json.loads(line)


def read(path: Path) -> Iterator[tuple[int, Event]]:
    """Each event with its line number. Lines that are not JSON are skipped, with one warning."""
    skipped, has_events = [], False
    try:
        opened = gzip.open if path.suffix == ".gz" else open
        with opened(path, "rt", encoding="utf-8-sig", errors="replace") as lines:
            for number, line in enumerate(iter(partial(lines.readline, _LONGEST_LINE), ""), 1):
                if len(line) == _LONGEST_LINE:
                    raise UserError(f"{path}:{number}: is longer than an event's limit of 64 MiB")
                try:
                    yield number, _parse(line)
                    has_events = True
                except (ValueError, RecursionError):
                    # The last line may be half written. An earlier one was cut as its writer died.
                    if line.endswith("\n") and line.strip():
                        skipped.append(number)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {cause}") from None
    if skipped and not has_events:
        raise UserError(f"{path}:{skipped[0]}: not JSON, and no line of the file is an event")
    if skipped:
        warning = f"skipped a line that is not JSON ({len(skipped)} in all)"
        print(f"{path}:{skipped[0]}: {warning}", file=sys.stderr)


def replay(path: Path, observe: Callable[[Event], None]) -> None:
    """Show `observe` each event in order. One that it cannot use is reported with its line."""
    for number, event in read(path):
        try:
            if event["v"] > FORMAT_VERSION:
                problem = f"format version {event['v']} needs a newer megatron-ntp"
                raise UserError(f"{path}:{number}: {problem}")
            observe(event)
        except KeyError as error:
            raise UserError(f"{path}:{number}: the event has no {error}") from None
        except (TypeError, ValueError, OverflowError) as error:
            raise UserError(f"{path}:{number}: malformed event: {error}") from None
