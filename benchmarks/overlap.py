"""From a rank's Chrome trace, how much of its transfers ran beside forward and backward."""

from collections.abc import Iterable
from typing import Any, NamedTuple

type Spans = list[tuple[float, float]]
type Prefixes = str | tuple[str, ...]


def union(spans: Iterable[tuple[float, float]]) -> Spans:
    merged: Spans = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged


def common(ours: Spans, theirs: Spans) -> Spans:
    pairs = ((max(a, c), min(b, d)) for a, b in ours for c, d in theirs)
    return [(start, stop) for start, stop in pairs if start < stop]


def length(spans: Spans) -> float:
    return sum(stop - start for start, stop in spans)


class Overlap(NamedTuple):
    """In seconds."""

    in_flight: float
    hidden: float
    """In flight during forward or backward, while the training thread was not waiting for it."""
    waited: float
    traced: float

    @classmethod
    def of(cls, events: list[dict[str, Any]], transfer: Prefixes, wait: str) -> "Overlap":
        def named(prefix: Prefixes) -> Spans:
            found = (e for e in events if e.get("ph") == "X" and e["name"].startswith(prefix))
            return union((e["ts"] / 1e6, (e["ts"] + e["dur"]) / 1e6) for e in found)

        transfers, waits, passes = named(transfer), named(wait), named("bench/")
        if not (transfers and passes):
            raise ValueError(f"the trace has no {'bench/' if transfers else transfer} range")
        beside = common(transfers, passes)
        hidden = length(beside) - length(common(beside, waits))
        return cls(length(transfers), hidden, length(waits), passes[-1][1] - passes[0][0])
