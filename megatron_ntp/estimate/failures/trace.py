"""Reads a fault trace in InfiniteHBD's fields, saved as JSON, JSON lines or CSV."""

import csv
import json
import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.inputs import Entry, normal_key, read_text, suggestion
from megatron_ntp.estimate.config.schema import read

_REQUIRED = ("node-id", "event-time", "event-type")
_VALUE = re.compile(r"[^\s,\[\]]")
_Day = Annotated[float, Meta(ge=0, le=10_000, description="in days from the start of the trace")]


class ServerFault(NamedTuple):
    server: int
    start_day: float
    end_day: float
    kind: str


@dataclass(frozen=True)
class Trace:
    faults: list[ServerFault]
    servers: int
    """That have a fault. A trace does not name the others."""
    days: float

    def summary(self) -> dict[str, float]:
        edges = [(f.start_day, 1, f.server) for f in self.faults]
        edges += [(f.end_day, -1, f.server) for f in self.faults]
        open_faults: Counter[int] = Counter()
        server_days, peak, previous = 0.0, 0, 0.0
        for day, change, server in sorted(edges):
            down = len(+open_faults)
            server_days += (day - previous) * down
            peak, previous = max(peak, down * (day > previous)), day
            open_faults[server] += change
        return {
            "faults": len(self.faults),
            "servers": self.servers,
            "days": self.days,
            "mean_servers_down": server_days / self.days,
            "peak_servers_down": peak,
        }


def _json_records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each element of an array, or each value of a sequence, with its line."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    try:
        if text.lstrip().startswith("["):
            json.loads(text)  # For its check of the punctuation, which the loop skips.
        while opening := _VALUE.search(text, position):
            line += text.count("\n", position, opening.start())
            record, position = decoder.raw_decode(text, opening.start())
            yield line, record
            line += text.count("\n", opening.start(), position)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None


def _column(name: str) -> str:
    return normal_key(name.strip().replace(" ", "-").rpartition(".")[2])


def _csv_records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    lines = text.splitlines(keepends=True)
    # Spreadsheets put titles above the header.
    top = next((i for i, line in enumerate(lines) if re.search("(?i)node.id", line)), None)
    if top is None:
        raise UserError(f"{path}:1: expected JSON, or CSV with node_id, event_time and event_type")
    rows = csv.reader(lines[top:], delimiter=max(",;\t|", key=lines[top].count))
    try:
        header = next(rows)
        for row in rows:
            if not any(cell.strip() for cell in row) or row == header or row[0].startswith("#"):
                continue
            line = top + rows.line_num
            if any(cell.strip() for cell in row[len(header) :]):
                raise UserError(f"{path}:{line}: {len(row)} cells under {len(header)} headings")
            cells = dict(zip(map(_column, header), row, strict=False))
            if rows.dialect.delimiter != "," and "event-time" in cells:
                cells["event-time"] = cells["event-time"].replace(",", ".")
            yield line, cells
    except csv.Error as error:
        raise UserError(f"{path}:{top + rows.line_num}: not valid CSV: {error}") from None


class _Event(NamedTuple):
    day: float
    ends: bool
    node: str
    kind: str
    where: str


def _event(record: Any, where: str) -> _Event:
    if not isinstance(record, dict):
        raise UserError(f"{where}: expected an object with node_id, event_time and event_type")
    fields = {_column(name): value for name, value in record.items() if value not in (None, "")}
    kind = fields.get("fault-type", "")
    if isinstance(kind, dict):
        fields |= {_column(name): value for name, value in kind.items()}
        kind = ""
    for name in _REQUIRED:
        if name not in fields:
            spelling = name.replace("-", "_")
            others = [key for key in record if _column(key) not in _REQUIRED]
            found = suggestion(spelling, others).replace("did you mean", "is it spelled")
            raise UserError(f"{where}: no {spelling}{found}")
    node, time, change = (Entry(n.replace("-", "_"), str(fields[n]), where) for n in _REQUIRED)
    return _Event(
        read(time, _Day),
        change.choice(("fault_start", "fault_end")) == "fault_end",
        node.text().lower(),
        normal_key(str(fields.get("class", kind))),
        where,
    )


def read_trace(path: Path) -> Trace:
    """A fault that never ends lasts to the trace's last event."""
    text = unicodedata.normalize("NFKC", read_text(path))
    is_json = text.lstrip().startswith(("[", "{")) or re.search(r'"node_id"\s*:', text)
    records = _json_records if is_json else _csv_records
    events = sorted(_event(record, f"{path}:{line}") for line, record in records(text, path))
    if not events or not events[-1].day:
        raise UserError(f"{path}: no event after day 0")
    servers = {node: i for i, node in enumerate(sorted({event.node for event in events}))}
    waiting: defaultdict[tuple[str, str], deque[_Event]] = defaultdict(deque)
    faults = []

    def close(start: _Event, day: float) -> None:
        faults.append(ServerFault(servers[start.node], start.day, day, start.kind))

    for event in events:
        # An end need not repeat its fault's class, as long as only one fault can be meant.
        starts = waiting[event.node, event.kind]
        if event.ends and not event.kind and not starts:
            candidates = [q for (node, _), q in waiting.items() if node == event.node and q]
            starts = candidates[0] if len(candidates) == 1 else starts
        if not event.ends:
            starts.append(event)
        elif starts:
            close(starts.popleft(), event.day)
        else:
            fault = f"class {event.kind!r} on {event.node!r}"
            raise UserError(f"{event.where}: fault_end matches no fault_start of {fault}")
    for starts in waiting.values():
        for start in starts:
            close(start, events[-1].day)
    return Trace(sorted(faults), len(servers), events[-1].day)
