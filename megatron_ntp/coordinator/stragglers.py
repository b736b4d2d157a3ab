"""Finds ranks that keep the others waiting, whatever the cause.

All ranks take as long for a step, so only a *timed* step tells them apart: in it each measures how
long it waits for others. Steps are timed now and then, and whenever they have become slower.
"""

import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_ntp.layout.placement import Layout, world_of
from megatron_ntp.protocol.messages import Reading

SLOW = 1.5
"""Times the work of the ranks that have the same place in the other healthy teams."""
STEPS_TO_CONVICT = 8
LONGEST_PATIENCE = 10.0
"""Seconds that a rank may cost in those steps, and in those that follow."""
_LEAST_SHARE_OF_A_STEP = 0.15
_SLOWER_STEPS = 1.2
_PERIOD = 200
_FIRST_LOOK = 4
_LEAD = 2
"""Steps, for a commit to reach the ranks."""


@dataclass
class _Streak:
    steps: int = 0
    seconds: float = 0.0


class Stragglers:
    """For one layout."""

    def __init__(self, layout: Layout, least_seconds: float) -> None:
        self._teams = [world_of(team) for team in layout.healthy_teams]
        self._least_seconds = least_seconds
        self._recent: deque[float] = deque(maxlen=3)
        self._usual: deque[float] = deque(maxlen=50)
        self._steps = self._slower_steps = 0
        self._wants_timing = False
        self._streaks: dict[int, _Streak] = {}
        self._timed = 0, 0
        self.convicted: set[int] = set()
        self.uncharged = 0.0
        """Seconds that the convicted have cost, and that have no line in the log yet."""

    def timed_after(self, committed: int, commit_interval: int) -> tuple[int, int]:
        if self._wants_timing or self._streaks:
            start = committed + _LEAD
            first = self._timed[0] if self._timed[1] >= committed else start
            self._timed, self._wants_timing = (first, start + 2 * commit_interval), False
        return self._timed

    def step_ended(self, seconds: float, readings: Mapping[int, Reading]) -> dict[int, float]:
        """Returns the ranks that it convicts, each with its work over its peers'."""
        if len(self._teams) < 2:
            return {}
        self._watch_pace(seconds)
        busy = [[readings[rank].busy_seconds or 0.0 for rank in team] for team in self._teams]
        if not all(map(all, busy)):
            return {}
        usual = [statistics.median_low(place) for place in zip(*busy, strict=True)]
        excess = {
            rank: (own - peers, own / peers)
            for team, times in zip(self._teams, busy, strict=True)
            for rank, own, peers in zip(team, times, usual, strict=True)
            if own > SLOW * peers and own - peers > _LEAST_SHARE_OF_A_STEP * seconds
        }
        self._streaks = {rank: self._streaks.get(rank, _Streak()) for rank in excess}
        if not excess and self._slower_steps:  # that is the job's new pace
            self._usual, self._slower_steps = deque(self._recent, self._usual.maxlen), 0
        for rank, streak in self._streaks.items():
            streak.steps += 1
            streak.seconds += min(excess[rank][0], seconds)
        self.uncharged += max((excess[r][0] for r in self.convicted & excess.keys()), default=0.0)
        return {rank: excess[rank][1] for rank in self._convict(seconds)}

    def _watch_pace(self, seconds: float) -> None:
        self._steps += 1
        self._recent.append(seconds)
        if len(self._usual) > 2 and seconds > _SLOWER_STEPS * statistics.median(self._usual):
            self._slower_steps += 1
        elif self._steps > 1:  # the first may compile kernels
            self._slower_steps = 0
            self._usual.append(seconds)
        self._wants_timing |= self._slower_steps >= 3 or self._steps % _PERIOD == _FIRST_LOOK

    def _convict(self, step_seconds: float) -> list[int]:
        due = {
            rank: streak
            for rank, streak in self._streaks.items()
            if streak.steps >= STEPS_TO_CONVICT and streak.seconds >= self._least_seconds
            if rank not in self.convicted
        }
        if not due:
            return []
        worst = max(due.values(), key=lambda streak: streak.seconds)
        each_step = worst.seconds / worst.steps
        # Several may only be waiting for one of them, inside a kernel. They cost up to a team.
        if len(due) > 1 and each_step < step_seconds / len(self._teams):
            return []
        if not self.convicted:
            self.uncharged += each_step * max(worst.steps, self._slower_steps)
        self.convicted |= due.keys()
        return sorted(due)
