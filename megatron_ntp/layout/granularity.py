"""The counts of microbatches that a pipeline can run in one step.

An interleaved pipeline runs them in groups, and neither a group nor the last one's remainder may
be shorter than the pipeline. Longer groups allow more counts, but keep more activations alive.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple, Self


class Granularity(NamedTuple):
    least: int = 1
    """The stages of an interleaved pipeline, and 1 for any other."""
    group: int = 1
    """As the job has it."""
    longest_group: int = 1

    @classmethod
    def of(cls, pp: int, is_interleaved: bool, group: int | None = None) -> Self:
        return cls(pp, group or pp, group or pp) if is_interleaved else cls()

    def finer(self) -> Self:
        """With groups that are an eighth longer, or one microbatch."""
        longest = self.group + max(1, self.group // 8)
        return self._replace(longest_group=longest) if self.least > 1 else self

    def group_for(self, count: int) -> int:
        """The job's own if that will do, and else the shortest."""
        sizes = (self.group, *range(self.least, count + 1))
        return next(s for s in sizes if s <= count and not 0 < count % s < self.least)

    def allows(self, count: int) -> bool:
        return count >= self.least and self.group_for(count) <= self.longest_group

    def round_up(self, count: int) -> int:
        return next(filter(self.allows, range(count, count + 2 * self.least)))

    def round_down(self, count: int) -> int:
        return next(filter(self.allows, range(count, 0, -1)), self.least)

    def nearest(self, ideal: list[int], speeds: Sequence[float]) -> list[int]:
        """Allowed counts with the same sum that end soonest; or `ideal`, if there are none."""
        if all(map(self.allows, set(ideal))):
            return ideal
        reach = 2 * self.longest_group
        near = {n: [*filter(self.allows, range(n - reach, n + reach + 1))] for n in set(ideal)}
        kinds = list(zip(ideal, speeds, strict=True))
        ends = sorted({count / speed for n, speed in set(kinds) for count in near[n]})

        def within(end: float) -> list[int] | None:
            options = {(n, s): [c for c in near[n] if c / s <= end] for n, s in set(kinds)}
            return _with_same_sum(ideal, [options[kind] for kind in kinds], reach)

        soonest = bisect_left(ends, True, key=lambda end: within(end) is not None)
        return (soonest < len(ends) and within(ends[soonest])) or ideal


def _with_same_sum(ideal: list[int], options: list[list[int]], reach: int) -> list[int] | None:
    """One of each replica's options, which are within `reach` of its ideal count."""
    sums = [1]  # sets of bits: the sums that the first replicas can have, from their lowest
    for count, choices in zip(ideal, options, strict=True):
        sums.append(0)
        for choice in choices:
            sums[-1] |= sums[-2] << choice - count + reach
    left, chosen = reach * len(ideal), []
    if not sums.pop() >> left & 1:
        return None
    for count, choices, before in zip(ideal[::-1], options[::-1], sums[::-1], strict=True):
        steps = sorted((abs(choice - count), choice - count + reach) for choice in choices)
        step = next(step for _, step in steps if step <= left and before >> left - step & 1)
        chosen.append(count + step - reach)
        left -= step
    return chosen[::-1]
