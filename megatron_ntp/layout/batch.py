"""How a step's microbatches are assigned to teams of different shapes and speeds."""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from math import ceil, floor
from typing import NamedTuple

from megatron_ntp.layout.granularity import Granularity, with_same_sum
from megatron_ntp.layout.split import even_span

CHEAP = 0.01
"""Under `auto`, the most by which a step may grow so that it keeps its whole batch."""
_SHORT_MICROBATCH_OVERHEAD = 0.1
"""Assumed: smaller products, and no TP overlap."""
ANY_COUNT = Granularity()

type Count = int | Fraction
"""Of microbatches."""


class Pace(NamedTuple):
    """How long a team takes. In a *round*, each of its replicas runs one microbatch."""

    round_seconds: float = 1.0
    fixed_seconds: float = 0.0
    """Whatever its share: its pipeline fills and drains, and its transfers stick out."""
    replicas: int = 1
    granularity: Granularity = ANY_COUNT
    is_degraded: bool = False
    """Only then can it round a share up with fillers, which a stock router would count."""

    def rounds(self, count: int) -> int:
        rounds = -(-count // self.replicas)
        return self.granularity.round_up(rounds) if self.is_degraded else rounds

    def seconds(self, count: Count) -> float:
        if count % 1:
            rounds = min(count + _SHORT_MICROBATCH_OVERHEAD, ceil(count))
            return rounds * self.round_seconds + self.fixed_seconds
        return self.rounds(int(count)) * self.round_seconds + self.fixed_seconds

    def count_within(self, seconds: float) -> int:
        rounds = floor((seconds - self.fixed_seconds) / self.round_seconds + 1e-9)
        if rounds < self.granularity.least:
            return 0
        return self.replicas * (self.granularity.round_down(rounds) if self.is_degraded else rounds)

    def faster(self, factor: float) -> "Pace":
        return self._replace(
            round_seconds=self.round_seconds / factor, fixed_seconds=self.fixed_seconds / factor
        )


def _level(turns: int, paces: Sequence[Pace], fewest: int = 1) -> list[int]:
    """Each *turn*, a round of a healthy team, goes to the team that would end soonest with it."""
    unit, teams = paces[0].replicas, Counter(paces)
    least = {pace: fewest * (pace.is_degraded or pace.granularity.least) for pace in teams}
    if turns < sum(least[pace] * n for pace, n in teams.items()):
        least = {pace: 0 if pace.is_degraded else least[pace] for pace in teams}
    if turns < sum(least[pace] * n for pace, n in teams.items()):
        raise ValueError(f"{turns} rounds are too few for {len(paces)} teams")

    def within(seconds: float) -> dict[Pace, int]:
        return {pace: max(least[pace], pace.count_within(seconds) // unit) for pace in teams}

    # No optimal assignment falls below this start, so the loop runs few times for each team.
    early, late = 0.0, paces[0].seconds(unit * turns)
    while late - early > paces[0].round_seconds / 2:
        middle = (early + late) / 2
        is_short = sum(teams[pace] * n for pace, n in within(middle).items()) <= turns
        early, late = (middle, late) if is_short else (early, middle)
    start = within(early)
    ends = {pace: pace.seconds(unit * (start[pace] + 1)) for pace in teams}
    counts, finish = [start[p] for p in paces], [(ends[p], i) for i, p in enumerate(paces)]
    heapq.heapify(finish)
    for _ in range(turns - sum(counts)):
        team = finish[0][1]
        counts[team] += 1
        heapq.heapreplace(finish, (paces[team].seconds(unit * (counts[team] + 1)), team))
    return counts


def _allowed_near(ideal: list[int], paces: Sequence[Pace]) -> list[int]:
    """Turns with the same sum that the healthy teams' schedule allows; or else `ideal`."""
    granularity, unit = paces[0].granularity, paces[0].replicas
    kinds = list(zip(ideal, paces, strict=True))

    def allows(pace: Pace, turns: int) -> bool:
        return turns > 0 if pace.is_degraded else granularity.allows(turns)

    if all(pace.is_degraded or allows(pace, n) for n, pace in set(kinds)):
        return ideal
    reach = 2 * granularity.longest_group
    near = {
        (n, pace): {
            turns: pace.seconds(unit * turns)
            for turns in range(n - reach, n + reach + 1)
            if allows(pace, turns)
        }
        for n, pace in set(kinds)
    }
    ends = sorted({end for options in near.values() for end in options.values()})

    def within(end: float) -> list[int] | None:
        options = {kind: [n for n in near[kind] if near[kind][n] <= end] for kind in near}
        return with_same_sum(ideal, [options[kind] for kind in kinds], reach)

    soonest = bisect_left(ends, True, key=lambda end: within(end) is not None)
    return (soonest < len(ends) and within(ends[soonest])) or ideal


def assign(microbatches: int, paces: Sequence[Pace]) -> list[int]:
    """Each team's, so that the slowest ends soonest. The healthy teams come first."""
    unit = paces[0].replicas
    return [unit * n for n in _allowed_near(_level(microbatches // unit, paces), paces)]


def shrink(full: int, paces: Sequence[Pace]) -> list[int]:
    """Counts with which no team outlasts a healthy one that runs `full` rounds."""
    most = full * paces[0].replicas
    deadline = paces[0].seconds(most)
    counts = {
        pace: min(most, max(pace.count_within(deadline), pace.replicas * pace.rounds(1)))
        for pace in set(paces)
    }
    return [counts[pace] if pace.is_degraded else most for pace in paces]


def stretch(counts: Sequence[Count], paces: Sequence[Pace], full: int) -> float:
    """The step's length, over that of one in which a healthy team runs `full` rounds."""
    longest = max(pace.seconds(count) for count, pace in set(zip(counts, paces, strict=True)))
    return longest / paces[0].seconds(full * paces[0].replicas)


def counts_under(
    policy: str, total: int, full: int, paces: Sequence[Pace], samples: int = 1
) -> Sequence[Count]:
    """Each team's part of `total` microbatches, of which a healthy job's replicas get `full`.

    With `samples` to a microbatch, a team may get part of one, if that is worth it.
    """
    shrunk = shrink(full, paces)
    if policy == "shrink" and sum(shrunk) <= total:
        return shrunk
    counts: Sequence[Count] = assign(total, paces)
    length = stretch(counts, paces, full)
    if samples > 1 and total >= len(paces):
        each = [pace._replace(round_seconds=pace.round_seconds / samples) for pace in paces]
        parts = [Fraction(n, samples) for n in _level(total * samples, each, samples)]
        if (shorter := stretch(parts, paces, full)) < length - CHEAP:
            counts, length = parts, shorter
    if policy != "auto" or length < 1 + CHEAP or sum(shrunk) > total:
        return counts
    return counts if total / length > sum(shrunk) / stretch(shrunk, paces, full) + 1e-9 else shrunk


def throughput(policy: str, teams: int, full: int, paces: Sequence[Pace], samples: int) -> float:
    """Over that of so many healthy `teams`."""
    total = teams * full * paces[0].replicas
    counts = counts_under(policy, total, full, paces, samples)
    return sum(counts) / total / stretch(counts, paces, full)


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


def share_of(counts: Sequence[int], team: int, pace: Pace, dp_rank: int, size: int) -> Share:
    """`counts` are the teams'. This team's replicas all run as many, with fillers."""
    first = sum(counts[:team])
    start, stop = even_span(counts[team], pace.replicas, dp_rank)
    real = _whole(range(first + start, first + stop), size)
    fillers = [first % sum(counts)] * (pace.rounds(counts[team]) - len(real))
    return Share(real + _whole(fillers, size, weight=0.0), sum(counts))


def share_by_samples(counts: Sequence[Count], replica: int, size: int) -> Share:
    """For `counts` that are not all whole. A replica's last microbatch may then be short."""
    start, stop = (int(size * sum(counts[:end])) for end in (replica, replica + 1))
    runs = (range(first, min(first + size, stop)) for first in range(start, stop, size))
    microbatches = tuple(Microbatch(run, len(run) / size) for run in runs)
    return Share(microbatches, int(sum(counts)), is_regrouped=True)
