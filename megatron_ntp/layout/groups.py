"""The ranks of process groups, where Megatron's own way of listing them does not serve."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from operator import mul


class RaggedRanks:
    """Stands in for Megatron's `RankGenerator` in a team whose TP groups differ in size."""

    def __init__(self, degrees: Sequence[int], cp: int, pp: int) -> None:
        """`degrees` are those of each stage's TP groups."""
        self._places = [
            {"tp": tp_rank, "cp": group % cp, "dp": group // cp, "pp": stage}
            for stage in range(pp)
            for group, degree in enumerate(degrees)
            for tp_rank in range(degree)
        ]

    def get_ranks(self, axes: str) -> list[list[int]]:
        """The groups of ranks that differ only along `axes`, such as "tp-cp"."""
        groups, varying = defaultdict(list), axes.split("-")
        for rank, place in enumerate(self._places):
            groups[tuple(at for axis, at in place.items() if axis not in varying)].append(rank)
        return list(groups.values())

    def get_gtp_ranks(self, size: int) -> list[list[int]]:
        """Some versions ask for the groups that shard a weight further. Each is a single rank."""
        return self.get_ranks("gtp_remat")


class OwnGroups:
    """Stands in for Megatron's `RankGenerator`, and lists only the groups that one rank is in."""

    _ALL_NEEDED = "tp-ep-pp"
    """Megatron joins these groups end to end, to make the optimizer's."""

    def __init__(self, sizes: Mapping[str, int], rank: int) -> None:
        """`sizes` are those of the grid's axes, the fastest first."""
        strides = accumulate(sizes.values(), mul, initial=1)
        self._steps = {
            axis: range(0, stride * size, stride)
            for (axis, size), stride in zip(sizes.items(), strides, strict=False)
        }
        self._rank = rank

    def _spread(self, first: int, axes: Collection[str]) -> list[int]:
        ranks = [first]
        for steps in (steps for axis, steps in self._steps.items() if axis in axes):
            ranks = [rank + step for step in steps for rank in ranks]
        return ranks

    def get_ranks(self, axes: str) -> list[list[int]]:
        varying = axes.split("-")
        if axes == self._ALL_NEEDED:
            firsts = self._spread(0, self._steps.keys() - varying)
        else:
            along = [self._steps[axis] for axis in varying]
            firsts = [self._rank - sum(s[self._rank // s.step % len(s)] for s in along)]
        return [self._spread(first, varying) for first in firsts]

    def get_gtp_ranks(self, size: int) -> list[list[int]]:
        return self.get_ranks("gtp_remat")
