"""Reads a fault trace in InfiniteHBD's fields as JSON, JSON lines or CSV; or Slurm's events."""

import csv
import json
import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ntp.console import with_progress
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.inputs import Entry, normal_key, read_text, suggestion
from megatron_ntp.estimate.failures import slurm_events
from megatron_ntp.estimate.failures.moments import days_from_start

_REQUIRED = ("node-id", "event-time", "event-type")
_VALUE = re.compile(r"[^\s,\[\]]")
_MOST_MIB = 32
_LONGEST_HEADER = 1000
_SLURMS_HEADER = re.compile(r"(?im)^(?=.*node ?name).*\b(time ?)?(start|end)\b")
_DECIMAL_COMMA = re.compile(r"\s*\d*,\d+\s*")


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
        server_days, peak, previous, down = 0.0, 0, 0.0, 0
        for day, change, server in sorted(edges):
            server_days += (day - previous) * down
            peak, previous = max(peak, down * (day > previous)), day
            down += (open_faults[server] + change > 0) - (open_faults[server] > 0)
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
    except RecursionError:
        raise UserError(f"{path}:{line}: is nested too deeply") from None


def _column(name: str) -> str:
    return normal_key(name.strip().replace(" ", "-").rpartition(".")[2])


def _csv_records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    lines = text.splitlines(keepends=True)
    # Spreadsheets put titles above the header.
    top = next(
        (i for i, line in enumerate(lines) if re.search("(?i)node.(id|name)|nodename", line)), None
    )
    if top is None:
        raise UserError(
            f"{path}:1: expected JSON, or CSV with node_id, event_time and event_type, "
            "or the output of `sacctmgr show event -P`"
        )
    try:
        delimiter = csv.Sniffer().sniff(lines[top][:_LONGEST_HEADER], ",;\t|").delimiter
    except csv.Error:
        raise UserError(f"{path}:{top + 1}: no , ; | or tab separates these headings") from None
    # Slurm quotes nothing, and a reason may have a quote in it.
    is_raw = delimiter == "|" and '"' not in lines[top] and _SLURMS_HEADER.match(lines[top])
    quoting: Any = csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL
    rows = csv.reader(lines[top:], delimiter=delimiter, quoting=quoting)
    try:
        header = next(rows)
        for row in rows:
            if not any(cell.strip() for cell in row) or row == header or row[0].startswith("#"):
                continue
            line = top + rows.line_num
            if is_raw and "Reason" in header and len(row) > len(header):
                reason = slice(at := header.index("Reason"), at + 1 + len(row) - len(header))
                row[reason] = ["|".join(row[reason])]
            if any(cell.strip() for cell in row[len(header) :]):
                raise UserError(f"{path}:{line}: {len(row)} cells under {len(header)} headings")
            cells = dict(zip(map(_column, header), row, strict=False))
            if _DECIMAL_COMMA.fullmatch(cells.get("event-time", "")) and delimiter != ",":
                cells["event-time"] = cells["event-time"].replace(",", ".")
            yield line, cells
    except csv.Error as error:
        raise UserError(f"{path}:{top + rows.line_num}: not valid CSV: {error}") from None


def _slurms_records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    for outage in slurm_events.faults(_csv_records(text, path), path):
        for end, time in (("start", outage.start), ("end", outage.end)):
            if time:
                event = {"event_time": time.value, "event_type": f"fault_{end}"}
                yield outage.line, event | {"node_id": outage.node, "class": outage.kind}


class _Event(NamedTuple):
    ends: bool
    node: str
    kind: str
    time: Entry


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
        change.choice(("fault_start", "fault_end")) == "fault_end",
        node.text().lower(),
        normal_key(str(fields.get("class", kind))),
        time,
    )


def read_trace(path: Path) -> Trace:
    """A fault may have begun before the trace's start, and may last to its last event."""
    text = unicodedata.normalize("NFKC", read_text(path, _MOST_MIB))
    is_json = text.lstrip().startswith(("[", "{")) or re.search(r'"node_id"\s*:', text)
    records = _json_records if is_json else _csv_records
    records = _slurms_records if not is_json and _SLURMS_HEADER.search(text[:10_000]) else records
    unordered = [
        _event(record, f"{path}:{line}")
        for line, record in with_progress(records(text, path), "events read")
    ]
    days = days_from_start([event.time for event in unordered])
    events = sorted(zip(days, unordered, strict=True), key=lambda each: (each[0], each[1][:3]))
    if not (last := max(days, default=0)):
        raise UserError(f"{path}: no event after day 0")
    servers = {node: i for i, node in enumerate(sorted({event.node for event in unordered}))}
    waiting: dict[str, defaultdict[str, deque[float]]] = {n: defaultdict(deque) for n in servers}
    faults, has_failed = [], set()

    for day, event in events:
        # An end need not repeat its fault's class, as long as only one fault can be meant.
        kinds, kind = waiting[event.node], event.kind
        if event.ends and not kind and not kinds[kind]:
            candidates = [each for each, starts in kinds.items() if starts]
            kind = candidates[0] if len(candidates) == 1 else kind
        if not event.ends:
            kinds[kind].append(day)
            has_failed.add(event.node)
        elif kinds[kind]:
            faults.append(ServerFault(servers[event.node], kinds[kind].popleft(), day, kind))
        elif event.node not in has_failed:
            faults.append(ServerFault(servers[event.node], 0.0, day, kind))
        else:
            fault = f"class {event.kind!r} on {event.node!r}"
            raise UserError(f"{event.time.where}: fault_end matches no fault_start of {fault}")
    for node, kinds in waiting.items():
        faults += [ServerFault(servers[node], day, last, k) for k in kinds for day in kinds[k]]
    return Trace(sorted(faults), len(servers), last)
