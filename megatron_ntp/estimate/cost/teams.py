"""What placement leaves of a job, in numbers alone, and the teams that are then at work."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.layout.cuts import AS_LAUNCHED, Build
from megatron_ntp.layout.placement import Block, Layout, Placement, Remnant, Team, Topology, arrange

type Degrees = tuple[int, ...]
"""Of a team's live replicas, narrowest first."""

type Sizes = tuple[tuple[int, int], ...]
"""Each number of live ranks that some blocks have, the largest first, with how many have it."""

type TeamCounts = tuple[tuple[TeamShape, int], ...]
"""Each kind of team at work, and its count: the healthy, then the degraded from the largest."""


class Remains(NamedTuple):
    """A `Remnant`."""

    degrees: Degrees
    sizes: Sizes


class Damage(NamedTuple):
    """A `Placement`."""

    healthy: int
    healthy_degrees: Degrees
    remains: frozenset[tuple[Remains, int]]
    """Each kind, and how many there are of it."""
    free: Sizes = ()
    healthy_build: Build = AS_LAUNCHED


def sizes_of(live: Iterable[int]) -> Sizes:
    return tuple(sorted(Counter(filter(None, live)).items(), reverse=True))


def _sizes(blocks: Iterable[Block]) -> Sizes:
    return sizes_of(sum(map(len, block)) for block in blocks)


def degrees_of(team: Team, cp: int) -> Degrees:
    return tuple(sorted(len(pipeline[0]) for pipeline in team[::cp]))


def remains_of(remnant: Remnant, cp: int) -> Remains:
    return Remains(degrees_of(remnant.team, cp), _sizes(remnant.blocks))


def damage_of(placement: Placement, cp: int) -> Damage:
    if (layout := placement.layout) is None:
        return Damage(0, (), frozenset(), _sizes(placement.free))
    remains = Counter(remains_of(remnant, cp) for remnant in placement.remnants)
    return Damage(
        len(layout.healthy_teams),
        degrees_of(layout.healthy_teams[0], cp),
        frozenset(remains.items()),
        _sizes(placement.free) if remains or not layout.healthy_build.keeps_dispatcher else (),
        layout.healthy_build,
    )


def placed(topology: Topology, missing: Collection[int]) -> Damage:
    """As a real job finds it."""
    return damage_of(arrange(topology, missing), topology.cp)


def layout_of(teams: Iterable[tuple[TeamShape, int]]) -> TeamCounts:
    counts: Counter[TeamShape] = Counter()
    for team, count in teams:
        if team.ranks and count:
            counts[team] += count
    return tuple(sorted(counts.items(), key=lambda i: (not i[0].is_degraded, i[0]), reverse=True))


def counts_of(job: Job, layout: Layout) -> TeamCounts:
    healthy = len(layout.healthy_teams)
    return layout_of(
        (job.team_of(degrees_of(team, job.cp), number >= healthy)._replace(build=build), 1)
        for number, (team, build) in enumerate(zip(layout.teams, layout.builds, strict=True))
    )
