"""When a job without NTP stands still. It runs at its full size or not at all."""

import heapq
from typing import NamedTuple

import numpy as np

from megatron_ntp.estimate.failures.spares import Pool


class Launches(NamedTuple):
    """Each lasts from when the job has its nodes until a fault, or the last until the end."""

    starts: np.ndarray
    ends: np.ndarray


def launches(pool: Pool, spares: int, queue_wait: float) -> Launches:
    """So many `spares` replace the job's damaged units.

    With too few, the job waits for a repair, or is requeued if that is quicker. It then starts
    on sound nodes, with all its spares.
    """
    starts, ends = [0.0], list[float]()
    repaired_at: dict[int, float] = {}
    repairs: list[tuple[float, int]] = []
    requeued_until = 0.0
    for start, end, unit in pool.outages:
        if start < requeued_until:
            continue
        while repairs and repairs[0][0] <= start:
            at, each = heapq.heappop(repairs)
            if repaired_at.get(each) == at:
                del repaired_at[each]
        is_struck = unit not in repaired_at
        if is_struck or end > repaired_at[unit]:
            repaired_at[unit] = end
            heapq.heappush(repairs, (end, unit))
        ready = start
        if (lacking := len(repaired_at) - spares) > 0:
            ready = sorted(repaired_at.values())[lacking - 1]
        is_waiting = start < starts[-1]
        if ready > (requeue_ends := (ends[-1] if is_waiting else start) + queue_wait):
            ready = requeued_until = requeue_ends
            repaired_at, repairs = {}, []
        if is_waiting:
            starts[-1] = max(starts[-1], ready)
        elif is_struck:
            starts.append(ready)
            ends.append(start)
    return Launches(np.array(starts), np.array([*ends, pool.period]))
