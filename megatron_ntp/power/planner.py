"""The power limit at which a degraded group keeps pace."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from megatron_ntp.layout.placement import Layout, Replica, Topology, world_of

# (power, speed), relative to the normal limit. Arfeen et al. (arXiv 2504.06095) find that
# performance per watt falls 2.8% at 1.1x and 6.5% at 1.2x. The last segment is extended.
_CURVE = ((1.0, 1.0), (1.1, 1.1 * (1 - 0.028)), (1.2, 1.2 * (1 - 0.065)))


def _interpolate(points: Sequence[tuple[float, float]], x: float) -> float:
    segments = list(pairwise(points))
    (x0, y0), (x1, y1) = next((s for s in segments if x <= s[1][0]), segments[-1])
    return y0 + (x - x0) * (y1 - y0) / (x1 - x0)


def speed_at(power: float) -> float:
    """A GPU's speed at `power` times its normal limit."""
    return _interpolate(_CURVE, power)


def power_for(speed: float) -> float:
    """The inverse of `speed_at`."""
    return _interpolate([(y, x) for x, y in _CURVE], speed)


@dataclass(frozen=True)
class PowerRange:
    """One GPU's limit in a healthy job and the highest that it accepts, in any one unit."""

    normal: float
    maximum: float


@dataclass(frozen=True)
class Boost:
    limits: tuple[float, ...]
    speedup: float
    keeps_pace: bool
    """If not, the batch policy has to absorb what remains of the slowdown."""


def boost(slowdown: float, gpus: Sequence[PowerRange], budget: float) -> Boost:
    """The lowest limits that make up for a step `slowdown` times as long as a healthy one.

    `budget` is what `gpus` may draw together: the domain's, less what its other live GPUs draw.
    A TP group runs at its slowest GPU's pace, so all rise by one factor. None is ever lowered.
    """
    if not gpus or any(gpu.normal <= 0 for gpu in gpus):
        raise ValueError("a boost needs at least one GPU, each with a positive power limit")
    needed = power_for(max(slowdown, 1.0))
    affordable = budget / sum(gpu.normal for gpu in gpus)
    allowed = max(1.0, min(affordable, *(gpu.maximum / gpu.normal for gpu in gpus)))
    factor = min(needed, allowed)
    limits = tuple(max(gpu.normal, min(gpu.normal * factor, gpu.maximum)) for gpu in gpus)
    return Boost(limits, speed_at(factor), keeps_pace=needed <= allowed)


@dataclass(frozen=True)
class DegradedBoost:
    limits: dict[int, float]
    """By launch rank."""
    held_by: Literal["range", "budget"] | None
    """What keeps the replica from the healthy ones' pace, if anything does."""


def _spare_power(
    topology: Topology, layout: Layout, gpus: Mapping[int, PowerRange], budget: float
) -> dict[int, float]:
    """Each domain's budget, less the normal limits of its GPUs that train."""
    training = {
        r for replica in layout.healthy + layout.degraded for group in replica for r in group
    }
    members: dict[int, list[int]] = defaultdict(list)
    for rank in range(topology.world_size):
        members[topology.domain_of(rank)].append(rank)
    spare = {}
    for domain, ranks in members.items():
        # A GPU that was dead at launch has never been read.
        lowest = min((gpus[rank].normal for rank in ranks if rank in gpus), default=0.0)
        spare[domain] = sum(
            (gpus[rank].normal if rank in gpus else lowest) * (budget - (rank in training))
            for rank in ranks
        )
    return spare


def _slowdowns(layout: Layout) -> Iterator[tuple[Replica, float]]:
    """Each degraded pipeline's own, or its team's if more, as when a whole group is gone."""
    for team in layout.degraded_teams:
        of_team = len(world_of(layout.healthy_teams[0])) / len(world_of(team))
        for replica in team:
            gpus = layout.healthy_degree * len(layout.healthy[0])
            is_alike = len(replica) == len(layout.healthy[0])
            yield replica, max(of_team, is_alike * gpus / sum(map(len, replica)))


def boost_degraded(
    topology: Topology, layout: Layout, gpus: Mapping[int, PowerRange], budget: float = 1.0
) -> list[DegradedBoost]:
    """A boost for each degraded replica whose ranks are all in `gpus`.

    A domain may draw `budget` times the sum of its normal limits. A pipeline runs at its slowest
    stage's pace, so all stages rise alike. Those in one domain get equal shares of what they ask.
    """
    wishes: list[tuple[dict[int, float], bool]] = []
    asked: dict[int, float] = defaultdict(float)
    for replica, slowdown in _slowdowns(layout):
        ranks = [rank for group in replica for rank in group]
        if all(rank in gpus for rank in ranks):
            wish = boost(slowdown, [gpus[rank] for rank in ranks], math.inf)
            extra = {r: limit - gpus[r].normal for r, limit in zip(ranks, wish.limits, strict=True)}
            wishes.append((extra, wish.keeps_pace))
            for rank, watts in extra.items():
                asked[topology.domain_of(rank)] += watts
    spare = _spare_power(topology, layout, gpus, budget) if wishes else {}

    def affordable(extra: Mapping[int, float]) -> float:
        domains = {topology.domain_of(rank) for rank, watts in extra.items() if watts > 1e-6}
        return max(0.0, min([1.0, *(spare[domain] / asked[domain] for domain in domains)]))

    boosts = []
    # The poorest first, since what it cannot use in its other domains is left for the rest.
    for extra, is_in_range in sorted(wishes, key=lambda wish: affordable(wish[0])):
        share = affordable(extra)
        for rank, watts in extra.items():
            asked[topology.domain_of(rank)] -= watts
            spare[topology.domain_of(rank)] -= watts * share
        limits = {rank: gpus[rank].normal + watts * share for rank, watts in extra.items()}
        is_funded = math.isclose(share, 1)
        boosts.append(
            DegradedBoost(limits, "budget" if not is_funded else None if is_in_range else "range")
        )
    return boosts
