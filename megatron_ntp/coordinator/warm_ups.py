"""Keeps the job from waiting for ranks that build a model or compile kernels."""

import math
from collections.abc import Callable, Collection

from megatron_ntp.layout.cuts import PLAIN
from megatron_ntp.layout.placement import Layout, Topology, set_apart, world_of
from megatron_ntp.protocol.messages import Marks


class WarmUps:
    def __init__(self, marks: Marks, wait: float, clock: Callable[[], float]) -> None:
        self._marks, self._wait, self._clock = marks, wait, clock
        self.warming: set[int] = set()
        """The layout's degraded ranks that have not yet rehearsed a step."""
        self._at_full_degree: set[int] = set()
        self._whole: set[int] = set()
        """Those whose team lacks no rank, and has a cold one."""
        self._deadline = math.inf
        self._first_steps: list[float] = []

    @property
    def wait(self) -> float:
        """A job that has once waited in vain does not wait again."""
        return 0.0 if self._marks.warms_slowly else self._wait

    def arrange(self, layout: Layout, topology: Topology) -> Layout:
        """A whole team with a cold rank first warms up as a degraded one does."""
        if self._marks.warms_slowly and layout.has_nominal_shape(topology):
            return set_apart(layout, self._marks.cold)
        return layout

    def begin(self, layout: Layout) -> None:
        self._marks.cold.difference_update(layout.healthy_ranks)
        degree, size = layout.healthy_degree, len(world_of(layout.healthy_teams[0]))
        teams = zip(map(world_of, layout.degraded_teams), layout.degraded_builds, strict=True)
        whole = (ranks for ranks, build in teams if len(ranks) == size and build == PLAIN)
        self._whole = {r for ranks in whole if self._marks.cold.intersection(ranks) for r in ranks}
        self.warming, self._deadline = set(layout.degraded_ranks), math.inf
        groups = (group for replica in layout.degraded for group in replica)
        self._at_full_degree = {rank for group in groups if len(group) == degree for rank in group}

    def is_only_warming_up(self, team: set[int]) -> bool:
        """Whether this degraded team has all its ranks, and is set apart only for being cold."""
        return team <= self._whole

    def training_began(self, without_degraded: bool, timeout: float) -> None:
        self._deadline = self._clock() + timeout
        self._marks.warms_slowly |= without_degraded
        if not without_degraded:
            self.warming.clear()

    def excuse(self, seconds: float) -> None:
        self._deadline += seconds

    def step_ended(self, seconds: float) -> None:
        """What the job's first step takes beyond its second, a new process will take too."""
        if len(self._first_steps) < 2:
            self._first_steps.append(seconds)
            self._marks.warms_slowly |= self._first_steps[0] - seconds > self._wait

    def is_last_to_warm(self, rank: int) -> bool:
        self.warming.discard(rank)
        if not self.warming:
            self._marks.cold -= self._at_full_degree
        return not self.warming

    def forget(self, ranks: Collection[int]) -> None:
        """They are ready for another generation, or gone."""
        self.warming.difference_update(ranks)
        self._marks.absent.difference_update(ranks)

    def give_up_if_overdue(self) -> bool:
        """From here on, a rank that does not answer a stop is stuck."""
        if (late := self.warming | self._marks.absent) and self._clock() > self._deadline:
            self.forget(late)
            return True
        return False
