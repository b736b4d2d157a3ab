"""Process groups for a degraded team whose TP groups differ in size."""

from collections import defaultdict
from collections.abc import Sequence


class RaggedRanks:
    """Stands in for Megatron's `RankGenerator`, which knows only full grids."""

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
