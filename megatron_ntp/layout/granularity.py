"""The counts of microbatches that a pipeline can run in one step.

An interleaved pipeline runs them in groups, and neither a group nor the last one's remainder may
be shorter than the pipeline. Longer groups allow more counts, but keep more activations alive.
"""

from functools import lru_cache
from itertools import chain
from typing import NamedTuple, Self

GROWTHS = (1 / 2, 1 / 8)
"""By which groups may be longer than the job's own: the first that healthy ranks have room for."""


class Granularity(NamedTuple):
    least: int = 1
    """The stages of an interleaved pipeline, and 1 for any other."""
    group: int = 1
    """As the job has it."""
    longest_group: int = 1

    @classmethod
    def of(cls, pp: int, is_interleaved: bool, group: int | None = None) -> Self:
        return cls(pp, group or pp, group or pp) if is_interleaved else cls()

    def finer(self, growth: float = GROWTHS[-1]) -> Self:
        """With groups that are so much longer, or by one microbatch."""
        longest = self.group + max(1, int(self.group * growth))
        return self._replace(longest_group=longest) if self.least > 1 else self

    def peak_factor(self, growth: float) -> float:
        """Of the activations: for twice the growth, so that there is a margin."""
        return 2 * self.finer(growth).longest_group / self.group - 1

    def window(self, virtual_stages: int) -> float:
        """Rounds' worth of forward passes before the last chunk's weights are first needed."""
        return 1 + (self.group - 1) * (1 - 1 / virtual_stages)

    def group_for(self, count: int) -> int:
        """The job's own if that will do, and else the shortest."""
        sizes = chain([self.group], range(self.least, count + 1))
        return next(s for s in sizes if s <= count and not 0 < count % s < self.least)

    @lru_cache(maxsize=4096)  # noqa: B019 - three numbers, compared by value
    def allows(self, count: int) -> bool:
        return count >= self.least and self.group_for(count) <= self.longest_group

    def round_up(self, count: int) -> int:
        return next(filter(self.allows, range(count, count + 2 * self.least)))

    def round_down(self, count: int) -> int:
        return next(filter(self.allows, range(count, 0, -1)), self.least)


def with_same_sum(ideal: list[int], options: list[list[int]], reach: int) -> list[int] | None:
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
