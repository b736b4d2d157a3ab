"""Finds the faults in the rows of `sacctmgr show event`, each a node's time in one state."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.inputs import Entry
from megatron_ntp.estimate.failures.moments import read_moment

_OUT_OF_SERVICE = re.compile(r"(?i)down|drain|drng|fail|maint")
_PLANNED_STATE = re.compile(r"(?i)maint|power|[~$]")
_PLANNED_REASON = re.compile(
    r"(?i)\b(maint|planned|scheduled|upgrad|updat|reboot (asap|requested))"
)
_NAMES_AN_ERROR = re.compile(r"(?i)xid|\becc\b|error|fail")
_NOT_RESPONDING = re.compile(r"(?i)not?.respond")
_NAMES_A_GPU = re.compile(r"(?i)gpu|xid(?![a-z])|\becc\b|nvlink|dcgm")


class Outage(NamedTuple):
    node: str
    line: int
    kind: str | None
    """None if it was planned."""
    start: Entry
    end: Entry | None


def _kind(node: str, state: str, reason: str) -> str | None:
    reason = reason.replace(node, "")  # many a node has "gpu" in its name
    is_planned = _PLANNED_REASON.search(reason) and not _NAMES_AN_ERROR.search(reason)
    if is_planned or _PLANNED_STATE.search(state):
        return None
    is_silent = "*" in state or _NOT_RESPONDING.search(f"{state} {reason}")
    return "gpu" if _NAMES_A_GPU.search(reason) and not is_silent else "node"


def _states(rows: Iterable[tuple[int, dict[str, str]]], path: Path) -> Iterator[Outage]:
    """A row without a node is the cluster's own."""
    for line, row in rows:
        cells = {key.removeprefix("time").replace("-", ""): row[key].strip() for key in row}
        node, state = cells.get("nodename"), cells.get("state", "down")
        if not node or not _OUT_OF_SERVICE.search(state):
            continue
        if not {"start", "end"} <= cells.keys():
            raise UserError(f"{path}:{line}: expected both TimeStart and TimeEnd")
        start, end = (Entry(key, cells[key], f"{path}:{line}") for key in ("start", "end"))
        has_ended = cells["end"].lower() not in ("unknown", "none", "")
        kind = _kind(node, state, cells.get("reason", ""))
        yield Outage(node, line, kind, start, end if has_ended else None)


def _day(time: Entry | None) -> float:
    return read_moment(time).days if time else math.inf


def faults(rows: Iterable[tuple[int, dict[str, str]]], path: Path) -> list[Outage]:
    """States that follow one another without a gap are one outage, with the first one's cause."""
    outages: list[Outage] = []
    for state in sorted(_states(rows, path), key=lambda each: (each.node, _day(each.start))):
        last = outages[-1] if outages else None
        if last and last.node == state.node and _day(state.start) <= _day(last.end):
            outages[-1] = last._replace(end=max(last.end, state.end, key=_day))
        else:
            outages.append(state)
    return [outage for outage in outages if outage.kind]
