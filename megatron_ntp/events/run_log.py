"""Reads a job's event log, which may still be growing."""

import json
import sys
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ntp.errors import UserError
from megatron_ntp.events.goodput import TimeLedger
from megatron_ntp.events.log import FILE_NAME, FORMAT_VERSION

_LINES_AT_ONCE = 100


class LayoutChange(NamedTuple):
    time: float
    tp_sizes: list[int]
    first_step: int
    """An index into the log's steps."""


class Fault(NamedTuple):
    time: float
    iteration: int
    ranks: list[int]
    hosts: list[str]
    cause: str


class RunLog:
    """The ledger, and what is needed to draw the run."""

    def __init__(self, location: Path) -> None:
        self.path = location / FILE_NAME if location.is_dir() else location
        self.ledger = TimeLedger()
        self.step_times = array("d")
        self.step_seconds = array("d")
        self.step_samples = array("d")
        self.losses = array("d")
        self.layouts: list[LayoutChange] = []
        self.faults: list[Fault] = []
        self.launches = 0
        self.checkpoints = 0
        self.skipped_lines: list[int] = []
        try:
            with self.path.open(encoding="utf-8-sig", errors="replace") as file:
                self._read(file)
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None
        if self.skipped_lines:
            where = f"{self.path}:{self.skipped_lines[0]}"
            if self.ledger.started is None:
                raise UserError(f"{where}: not JSON, and no line of the file is an event")
            count = len(self.skipped_lines)
            print(f"{where}: skipped a line that is not JSON ({count} in all)", file=sys.stderr)

    def _parse(self, lines: Sequence[str], first: int) -> Iterable[tuple[int, Any]]:
        # One call for many lines takes half the time of one for each.
        with suppress(ValueError):
            if len(events := json.loads(f"[{','.join(lines)}]")) == len(lines):
                return enumerate(events, first)
        parsed = []
        for number, line in enumerate(lines, first):
            try:
                parsed.append((number, json.loads(line)))
            except ValueError:
                # The last line may be half written. An earlier one was cut when its writer died.
                if line.endswith("\n") and line.strip():
                    self.skipped_lines.append(number)
        return parsed

    def _read(self, file: Iterable[str]) -> None:
        for batch, lines in enumerate(batched(file, _LINES_AT_ONCE)):
            for number, event in self._parse(lines, batch * _LINES_AT_ONCE + 1):
                try:
                    if event["v"] > FORMAT_VERSION:
                        problem = f"format version {event['v']} needs a newer megatron-ntp"
                        raise UserError(f"{self.path}:{number}: {problem}")
                    self._record(event)
                except KeyError as error:
                    raise UserError(f"{self.path}:{number}: the event has no {error}") from None
                except (TypeError, ValueError, OverflowError) as error:
                    raise UserError(f"{self.path}:{number}: malformed event: {error}") from None

    def _record(self, event: dict[str, Any]) -> None:
        ledger, kind = self.ledger, event["event"]
        ledger.observe(event)
        if not self.layouts or ledger.tp_sizes is not self.layouts[-1].tp_sizes:
            self.layouts.append(LayoutChange(event["time"], ledger.tp_sizes, len(self.losses)))
        if kind == "step":
            loss = event.get("loss")
            self.losses.append(float("nan") if loss is None else loss)
            self.step_times.append(event["time"])
            self.step_seconds.append(event["seconds"])
            self.step_samples.append(ledger.step_samples)
        elif kind == "fault":
            hosts = [str(host) for host in event.get("hosts") or ()]
            ranks = [int(rank) for rank in event["ranks"]]
            fault = Fault(event["time"], ledger.iteration + 1, ranks, hosts, str(event["cause"]))
            self.faults.append(fault)
        elif kind == "job_started":
            self.launches += 1
        elif kind == "checkpoint":
            self.checkpoints += 1
