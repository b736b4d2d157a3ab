"""When a job without NTP stands still. It runs at its full size or not at all."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from megatron_ntp.estimate.failures.damage import History


class Launches(NamedTuple):
    """Each lasts from when the job has its nodes until a fault, or the last until the end."""

    starts: np.ndarray
    ends: np.ndarray


def _units_hit(history: History, unit: int, gpus: int) -> Iterable[tuple[float, float, range]]:
    for start, end, lost in sorted(history.outages, key=lambda outage: outage.start):
        if lost[0] < gpus and start < history.times[-1]:
            yield start, end, range(lost[0] // unit, min(lost[-1], gpus - 1) // unit + 1)


def launches(history: History, unit: int, gpus: int, spares: int, queue_wait: float) -> Launches:
    """`spares` units of `unit` GPUs each replace damaged ones among the job's `gpus`.

    With too few, the job waits for a repair, or is requeued if that is quicker. It then starts
    on sound nodes, with all its spares.
    """
    starts, ends = [0.0], list[float]()
    repaired_at: dict[int, float] = {}
    repairs: list[tuple[float, int]] = []
    requeued_until = 0.0
    for start, end, units in _units_hit(history, unit, gpus):
        if start < requeued_until:
            continue
        while repairs and repairs[0][0] <= start:
            at, each = heapq.heappop(repairs)
            if repaired_at.get(each) == at:
                del repaired_at[each]
        is_struck = any(each not in repaired_at for each in units)
        for each in (each for each in units if end > repaired_at.get(each, 0)):
            repaired_at[each] = end
            heapq.heappush(repairs, (end, each))
        ready = start
        if (lacking := len(repaired_at) - spares) > 0:
            ready = heapq.nsmallest(lacking, repaired_at.values())[-1]
        is_waiting = start < starts[-1]
        if ready > (requeue_ends := (ends[-1] if is_waiting else start) + queue_wait):
            ready = requeued_until = requeue_ends
            repaired_at, repairs = {}, []
        if is_waiting:
            starts[-1] = max(starts[-1], ready)
        elif is_struck:
            starts.append(ready)
            ends.append(start)
    return Launches(np.array(starts), np.array([*ends, history.times[-1]]))
