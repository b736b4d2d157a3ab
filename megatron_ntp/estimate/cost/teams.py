"""The teams that are left at work once placement has dealt with the missing ranks."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.layout.placement import Team, Topology, place

type Degrees = tuple[int, ...]
"""Of a team's live replicas, narrowest first."""

type TeamCounts = tuple[tuple[TeamShape, int], ...]
"""Each kind of team at work, and its count: the healthy, then the degraded from the largest."""


class Damage(NamedTuple):
    healthy: int
    healthy_degrees: Degrees
    degraded: frozenset[tuple[Degrees, int]]
    """Each kind of degraded team, and how many there are of it."""


def placed(topology: Topology, missing: Collection[int]) -> Damage:
    """As a real job finds it."""

    def degrees(team: Team) -> Degrees:
        return tuple(sorted(len(pipeline[0]) for pipeline in team[:: topology.cp]))

    if (layout := place(topology, missing)) is None:
        return Damage(0, (), frozenset())
    degraded = frozenset(Counter(map(degrees, layout.degraded_teams)).items())
    return Damage(len(layout.healthy_teams), degrees(layout.healthy_teams[0]), degraded)


def layout_of(teams: Iterable[tuple[TeamShape, int]]) -> TeamCounts:
    counts: Counter[TeamShape] = Counter()
    for team, count in teams:
        if team.ranks and count:
            counts[team] += count
    return tuple(sorted(counts.items(), key=lambda i: (not i[0].is_degraded, i[0]), reverse=True))


def layout_after(job: Job, damage: Damage, min_tp: int) -> TeamCounts:
    """Replicas below `min_tp` drop out, and without a healthy team nothing runs."""
    healthy = job.team_of(damage.healthy_degrees, is_degraded=False)
    if healthy.degree < min_tp:
        return ()
    degraded = ((job.team_of(degrees, True, min_tp), count) for degrees, count in damage.degraded)
    return layout_of([(healthy, damage.healthy), *degraded])
