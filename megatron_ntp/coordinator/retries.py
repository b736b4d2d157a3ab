"""When to try a rank again that is out for what may pass: slowness, or a failed link."""

from collections.abc import Callable

from megatron_ntp.protocol.messages import Marks

_MOST_DOUBLINGS = 7


class Retries:
    def __init__(self, marks: Marks, clock: Callable[[], float]) -> None:
        self._retries, self._clock = marks.retries, clock

    def schedule(self, rank: int, seconds: float) -> None:
        """The wait doubles each time that the rank is out."""
        _, times = self._retries.get(rank, (None, 0))
        self._retries[rank] = self._clock() + seconds * 2 ** min(times, _MOST_DOUBLINGS), times + 1

    def call_off(self, rank: int) -> bool:
        """Whether one was scheduled."""
        due, times = self._retries.get(rank, (None, 0))
        if due is not None:
            self._retries[rank] = None, times
        return due is not None

    def take_due(self) -> list[int]:
        due = [r for r, (at, _) in self._retries.items() if at is not None and at < self._clock()]
        return list(filter(self.call_off, due))
