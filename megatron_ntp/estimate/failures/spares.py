"""A pool of real spares, which replace whole nodes and fail as the job's own do."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import cycle, islice
from operator import itemgetter

import numpy as np

from megatron_ntp.estimate.failures.damage import History

type _Span = tuple[float, float]

_GOLDEN = (5**0.5 - 1) / 2
_SIZES_TRIED_AT_ONCE = 8


def _merged(spans: list[_Span]) -> list[_Span]:
    merged: list[_Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def _open_at(times: np.ndarray, spans: Iterable[_Span]) -> np.ndarray:
    starts, ends = np.sort(np.array(list(spans)).reshape(-1, 2), axis=0).T
    return np.searchsorted(starts, times, "right") - np.searchsorted(ends, times, "right")


class Pool:
    """Counts in units of `unit` GPUs, for each interval of a history."""

    def __init__(self, history: History, unit: int, gpus: int) -> None:
        self._times, self.period = history.times[:-1], history.times[-1]
        self._units = -(-gpus // unit)
        self.outages = [
            (start, end, each)
            for start, end, lost in sorted(history.outages, key=itemgetter(0))
            if start < self.period
            for each in range(lost[0] // unit, min(lost[-1] // unit + 1, self._units))
        ]
        """Of each unit, in the order of their starts."""
        spans = defaultdict(list)
        for start, end, each in self.outages:
            spans[each].append((start, end))
        self._down = {each: _merged(own) for each, own in spans.items()}
        self.damaged = _open_at(self._times, (s for own in self._down.values() for s in own))

    def live(self, size: int) -> np.ndarray:
        """A spare has the faults of one of the job's units, at another time of the period."""
        spans = []
        for spare, twin in enumerate(islice(cycle(range(self._units)), size), 1):
            shift = self.period * (spare * _GOLDEN % 1)
            for start, end in self._down.get(twin, ()):
                start, end = start + shift, min(end, self.period) + shift
                spans += [(start, end), (start - self.period, end - self.period)]
        return size - _open_at(self._times, spans)


def best_size(value: Callable[[int], float], most: int) -> int:
    """From 0 to `most`, by ever finer steps around the best so far."""
    value, low, high = cache(value), 0, most
    while True:
        step = max(1, -(-(high - low) // _SIZES_TRIED_AT_ONCE))
        best = max([*range(low, high, step), high], key=value)
        if step == 1:
            return best
        low, high = max(0, best - step), min(most, best + step)
