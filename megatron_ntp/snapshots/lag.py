"""Notices when the mirror is slower than training, and works out which interval would do."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

from megatron_ntp.console import say

WINDOW, LATE_IN_WINDOW = 10, 8
LATE_SHARE, LATE_SECONDS = 0.1, 0.1
"""A wait counts if it passes both: a share of the steps' own time, and a commit's round trip."""
HEADROOM = 1.2


class MirrorLag:
    def __init__(
        self,
        interval: int,
        node_bytes: int | None,
        is_silent: bool,
        clock: Callable[[], float] = time.monotonic,
        lengthen: Callable[[int], None] | None = None,
    ) -> None:
        """`node_bytes` is what this agent's ranks send for a snapshot; None without a buddy.

        Without `lengthen`, the interval is the user's, who is told of a better one.
        """
        self._lengthen = lengthen
        self._interval, self._node_bytes, self._clock = interval, node_bytes, clock
        self.is_silent = is_silent
        self._resumed: float | None = None
        self._worked: deque[float] = deque(maxlen=WINDOW)
        self._waited: deque[float] = deque(maxlen=WINDOW)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around the wait for the last snapshot's commit, just before the next one begins."""
        began = self._clock()
        yield
        resumed, self._resumed = self._resumed, self._clock()
        if resumed is None or self.is_silent:
            return
        self._worked.append(began - resumed)
        self._waited.append(self._resumed - began)
        laps = zip(self._worked, self._waited, strict=True)
        late = sum(waited > max(LATE_SHARE * worked, LATE_SECONDS) for worked, waited in laps)
        if len(self._waited) == WINDOW and late >= LATE_IN_WINDOW:
            worked, waited = median(self._worked), median(self._waited)
            needed = math.ceil(HEADROOM * self._interval * (worked + waited) / worked)
            say(self._advice(worked, waited, needed))
            self.is_silent = not self._lengthen
            if self._lengthen:
                self._lengthen(needed)
                self._interval = needed
                self._worked.clear()
                self._waited.clear()

    def _advice(self, worked: float, waited: float, needed: int) -> str:
        remedy = f"With --ntp-snapshot-interval {needed} it would not, and a fault would repeat"
        if self._lengthen:
            remedy = f"It now takes a snapshot every {needed} steps, so a fault repeats"
        text = (
            f"training keeps waiting for the mirror, {waited / (worked + waited):.0%} of the time. "
            f"{remedy} up to {needed + 1} steps."
        )
        if self._node_bytes is None:
            return text
        return (
            f"{text} Or use a faster network (--local-addr): a node's snapshots move at "
            f"{self._node_bytes / (worked + waited) / 1e9:.2g} GB/s, "
            f"and need {self._node_bytes / worked / 1e9:.2g}."
        )
