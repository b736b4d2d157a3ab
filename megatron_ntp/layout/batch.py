"""How a step's microbatches are dealt to replicas of different speeds."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple, Self

from megatron_ntp.layout.split import even_span

_LOWEST_PACE = 1e-3
CHEAP = 0.01
"""Under `auto`, the most by which a step may grow so that it keeps its whole batch."""


def deal(microbatches: int, speeds: Sequence[float], quantum: int = 1) -> list[int]:
    """Counts that add up to `microbatches` and let the slowest replica finish soonest.

    Each count is a positive multiple of `quantum`, which interleaved pipelines need.
    """
    units, remainder = divmod(microbatches, quantum)
    if remainder or units < len(speeds):
        raise ValueError(
            f"cannot deal {microbatches} microbatches to {len(speeds)} replicas in {quantum}s"
        )
    # A start that no optimal deal falls below, so that the loop runs once or twice a replica.
    per_speed = (units - len(speeds)) / sum(speeds)
    counts = [max(1, int(per_speed * speed)) for speed in speeds]
    finish = [((count + 1) / speeds[i], i) for i, count in enumerate(counts)]
    heapq.heapify(finish)
    for _ in range(units - sum(counts)):
        replica = finish[0][1]
        counts[replica] += 1
        heapq.heapreplace(finish, ((counts[replica] + 1) / speeds[replica], replica))
    return [count * quantum for count in counts]


def shrink(per_replica: int, speeds: Sequence[float], quantum: int = 1) -> list[int]:
    """Counts with which no replica outlasts a healthy one, whose speed is 1."""
    return [max(1, int(per_replica * min(speed, 1) / quantum + 1e-9)) * quantum for speed in speeds]


def stretch(counts: Sequence[int], speeds: Sequence[float], full: int, bubble: float) -> float:
    """The step's length, over that of one in which each replica is healthy and gets `full`."""
    longest = max(count / speed for count, speed in zip(counts, speeds, strict=True))
    return (longest + bubble) / (full + bubble)


def counts_under(
    policy: str, total: int, full: int, speeds: Sequence[float], quantum: int, bubble: float
) -> list[int]:
    """The deal of a batch of `total` microbatches, of which a healthy job's replicas get `full`."""
    if policy != "shrink":
        counts = deal(total, speeds, quantum)
        if policy == "exact" or stretch(counts, speeds, full, bubble) < 1 + CHEAP:
            return counts
    return shrink(full, speeds, quantum)


def rough_throughput(
    policy: str, replicas: int, full: int, speed: float, quantum: int, bubble: float
) -> float:
    """Of a job in which one replica runs at `speed`, over a healthy job's."""
    speeds = [1.0] * (replicas - 1) + [pace(speed, full, bubble)] * (speed > 0)
    counts = counts_under(policy, replicas * full, full, speeds, quantum, bubble)
    return sum(counts) / (replicas * full) / stretch(counts, speeds, full, bubble)


def steps_for(samples: int, schedule: Sequence[tuple[int, int]]) -> int:
    """`schedule` has each batch size, after the count of samples from which it holds."""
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


class Share(NamedTuple):
    """One data-parallel rank's part of a step, in microbatches."""

    first: int
    real: int
    rounds: int
    """As many as the others in its team run. Those beyond `real` are fillers."""
    total: int
    """Of the whole step."""
    stride: int = 1
    """From one of its microbatches to the next. Megatron's own sampler deals them in turns."""
    order: Sequence[int] | None = None
    """If only some of the step's microbatches are dealt, those. `first` then counts in them."""

    def microbatch(self, round_: int) -> int:
        """Its number in the step. A filler repeats another."""
        if not self.real:
            return 0
        place = self.first + round_ % self.real * self.stride
        return place if self.order is None else self.order[place]


class Finished(NamedTuple):
    """What a healthy team had done of an interrupted step, in microbatches."""

    done: int
    """By each of its data-parallel ranks."""
    first: int
    rank_stride: int
    round_stride: int
    total: int

    @classmethod
    def of(cls, done: int, share: Share, dp_rank: int) -> Self:
        """From any one rank's share."""
        rank_stride = share.rounds if share.stride == 1 else 1
        first = share.first - dp_rank * rank_stride
        return cls(done, first, rank_stride, share.stride, share.total)


def unfinished(teams: Sequence[Finished], dp_size: int) -> list[int]:
    finished = {
        team.first + rank * team.rank_stride + round_ * team.round_stride
        for team in teams
        for rank in range(dp_size)
        for round_ in range(team.done)
    }
    return [each for each in range(max(team.total for team in teams)) if each not in finished]


def deal_few(microbatches: int, speeds: Sequence[float], quantum: int) -> list[int]:
    """Like `deal`, but the last replicas get none if there are too few for all."""
    takers = min(len(speeds), microbatches // quantum)
    counts = deal(microbatches, speeds[:takers], quantum) if takers else []
    return counts + [0] * (len(speeds) - takers)


def share_of(counts: Sequence[int], team: int, dp_size: int, dp_rank: int, quantum: int) -> Share:
    """`counts` are the teams'; this team has `dp_size` data-parallel ranks."""
    start, stop = even_span(counts[team], dp_size, dp_rank)
    rounds = max(-(-counts[team] // (dp_size * quantum)), 1) * quantum
    return Share(sum(counts[:team]) + start, stop - start, rounds, sum(counts))
