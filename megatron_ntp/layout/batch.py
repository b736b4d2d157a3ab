"""How a step's microbatches are dealt to replicas of different speeds."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from megatron_ntp.layout.split import even_span

_LOWEST_PACE = 1e-3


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


def share_of(counts: Sequence[int], team: int, dp_size: int, dp_rank: int, quantum: int) -> Share:
    """`counts` are the teams'; this team has `dp_size` data-parallel ranks."""
    start, stop = even_span(counts[team], dp_size, dp_rank)
    rounds = -(-counts[team] // (dp_size * quantum)) * quantum
    return Share(sum(counts[:team]) + start, stop - start, rounds, sum(counts))
