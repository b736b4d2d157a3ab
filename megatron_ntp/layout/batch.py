"""How a step's microbatches are assigned to replicas of different speeds."""

import heapq
from collections.abc import Iterable, Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

from megatron_ntp.layout.granularity import Granularity
from megatron_ntp.layout.split import even_span

_LOWEST_PACE = 1e-3
CHEAP = 0.01
"""Under `auto`, the most by which a step may grow so that it keeps its whole batch."""
_SHORT_MICROBATCH_OVERHEAD = 0.1
"""Assumed: smaller products, and no TP overlap."""
ANY_COUNT = Granularity()

type Count = int | Fraction
"""Of microbatches."""


def _assign_singly(total: int, speeds: Sequence[float], least: int) -> list[int]:
    if total < least * len(speeds):
        raise ValueError(f"{len(speeds)} replicas each need {least}, of {total}")
    # No optimal assignment falls below this start, so the loop runs few times for each replica.
    per_speed = (total - least * len(speeds)) / sum(speeds)
    counts = [max(least, int(per_speed * speed)) for speed in speeds]
    finish = [((count + 1) / speeds[i], i) for i, count in enumerate(counts)]
    heapq.heapify(finish)
    for _ in range(total - sum(counts)):
        replica = finish[0][1]
        counts[replica] += 1
        heapq.heapreplace(finish, ((counts[replica] + 1) / speeds[replica], replica))
    return counts


def assign(
    microbatches: int, speeds: Sequence[float], granularity: Granularity = ANY_COUNT
) -> list[int]:
    """Counts that add up to `microbatches` and let the slowest replica finish soonest."""
    return granularity.nearest(_assign_singly(microbatches, speeds, granularity.least), speeds)


def shrink(
    per_replica: int, speeds: Sequence[float], granularity: Granularity = ANY_COUNT
) -> list[int]:
    """Counts with which no replica outlasts a healthy one, whose speed is 1."""
    return [granularity.round_down(int(per_replica * min(speed, 1) + 1e-9)) for speed in speeds]


def work(count: Count) -> float:
    """In the time of one microbatch."""
    return min(count + _SHORT_MICROBATCH_OVERHEAD, ceil(count))


def stretch(counts: Sequence[Count], speeds: Sequence[float], full: int, bubble: float) -> float:
    """The step's length, over that of one in which each replica is healthy and gets `full`."""
    longest = max(work(count) / speed for count, speed in set(zip(counts, speeds, strict=True)))
    return (longest + bubble) / (full + bubble)


def counts_under(
    policy: str,
    total: int,
    full: int,
    speeds: Sequence[float],
    granularity: Granularity,
    bubble: float,
    samples: int = 1,
) -> Sequence[Count]:
    """Each replica's part of `total` microbatches, of which a healthy job's replicas get `full`.

    With `samples` to a microbatch, a replica may get part of one, if that is worth it.
    """
    if policy != "shrink":
        counts: Sequence[Count] = assign(total, speeds, granularity)
        length = stretch(counts, speeds, full, bubble)
        if samples > 1:
            parts = [Fraction(n, samples) for n in _assign_singly(total * samples, speeds, samples)]
            if (shorter := stretch(parts, speeds, full, bubble)) < length - CHEAP:
                counts, length = parts, shorter
        if policy == "exact" or length < 1 + CHEAP:
            return counts
    return shrink(full, speeds, granularity)


def rough_throughput(
    policy: str,
    replicas: int,
    full: int,
    speed: float,
    granularity: Granularity,
    bubble: float,
    samples: int,
) -> float:
    """Of a job in which one replica runs at `speed`, over a healthy job's."""
    speeds = [1.0] * (replicas - 1) + [pace(speed, full, bubble)] * (speed > 0)
    counts = counts_under(policy, replicas * full, full, speeds, granularity, bubble, samples)
    return sum(counts) / (replicas * full) / stretch(counts, speeds, full, bubble)


def size_after(consumed: int, schedule: Sequence[tuple[int, int]]) -> int:
    """`schedule` has each batch size, after the count of samples from which it holds."""
    return next(size for start, size in reversed(schedule) if start <= consumed)


def size_in(step: int, schedule: Sequence[tuple[int, int]]) -> int:
    """In a job whose every step has its whole batch."""
    return next(size for start, size in reversed(schedule) if steps_for(start, schedule) < step)


def steps_for(samples: int, schedule: Sequence[tuple[int, int]]) -> int:
    steps = consumed = 0
    ends = [start for start, _ in schedule[1:]]
    for (_, size), end in zip(schedule, [*ends, samples], strict=True):
        more = max(-((consumed - min(end, samples)) // size), 0)
        steps, consumed = steps + more, consumed + more * size
    return steps


def pace(speed: float, microbatches: int, bubble: float) -> float:
    """The part of a full share that a pipeline does while a healthy one does all of it.

    Less than its `speed`, as it also takes longer to fill, which costs `bubble` microbatches.
    """
    return max(((microbatches + bubble) * speed - bubble) / microbatches, _LOWEST_PACE)


class Microbatch(NamedTuple):
    samples: range
    """By their numbers in the step."""
    weight: float = 1.0
    """Less for a short microbatch. A *filler*, which only keeps a rank in lockstep, has none."""


class TeamSamples(NamedTuple):
    """Those that one team has in a step: from `first` to `stop`, `run` in a row every `stride`."""

    first: int
    stop: int
    run: int = 1
    stride: int = 1

    def after(self, consumed: int) -> "TeamSamples":
        return self._replace(first=consumed + self.first, stop=consumed + self.stop)

    def microbatches(self, size: int) -> list[int]:
        """The first sample of each. A short one is filled up with samples of the one before."""
        starts = range(self.first, self.stop, size)
        own = (start for start in starts if (start - self.first) % self.stride < self.run)
        return [min(start, self.stop - size) for start in own]


class Share(NamedTuple):
    """One data-parallel rank's part of a step."""

    microbatches: tuple[Microbatch, ...]
    total: int
    """The microbatches of the whole step, over all replicas."""
    is_regrouped: bool = False
    """Whether the step's samples are grouped into other microbatches than stock's."""
    of_team: TeamSamples = TeamSamples(0, 0)

    @property
    def weight(self) -> float:
        return sum(microbatch.weight for microbatch in self.microbatches)


def _whole(numbers: Iterable[int], size: int, weight: float = 1.0) -> tuple[Microbatch, ...]:
    return tuple(Microbatch(range(n * size, (n + 1) * size), weight) for n in numbers)


def stock_share(count: int, replica: int, replicas: int, size: int) -> Share:
    """Megatron's own sampler gives microbatches of `size` samples to the replicas in turn."""
    return Share(_whole(range(replica, count * replicas, replicas), size), count * replicas)


def share_of(
    counts: Sequence[int],
    team: int,
    dp_size: int,
    dp_rank: int,
    size: int,
    granularity: Granularity,
) -> Share:
    """`counts` are the teams'. This team's `dp_size` ranks all run as many, with fillers."""
    first = sum(counts[:team])
    start, stop = even_span(counts[team], dp_size, dp_rank)
    rounds = counts[team] // dp_size
    if counts[team] % dp_size or rounds < granularity.least:
        rounds = granularity.round_up(-(-counts[team] // dp_size))
    real = _whole(range(first + start, first + stop), size)
    return Share(real + _whole([first] * (rounds - len(real)), size, weight=0.0), sum(counts))


def share_by_samples(counts: Sequence[Count], replica: int, size: int) -> Share:
    """For `counts` that are not all whole. A replica's last microbatch may then be short."""
    start, stop = (int(size * sum(counts[:end])) for end in (replica, replica + 1))
    runs = (range(first, min(first + size, stop)) for first in range(start, stop, size))
    microbatches = tuple(Microbatch(run, len(run) / size) for run in runs)
    return Share(microbatches, int(sum(counts)), is_regrouped=True)
