"""Arranges the live ranks into healthy teams, degraded teams and idle ranks."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, pairwise, product

type Replica = tuple[tuple[int, ...], ...]
"""The launch ranks of one pipeline: a TP group for each stage."""

type Team = tuple[Replica, ...]
"""Pipelines that run in lockstep, as they share experts or a context. In a dense job, just one."""


@dataclass(frozen=True, kw_only=True)
class Topology:
    """The job as launched. Ranks run TP first, then DP, then PP; spares come last."""

    tp: int
    pp: int
    dp: int
    """TP groups in each stage, which is Megatron's DP x CP."""
    cp: int = 1
    team: int = 1
    """Pipelines in a team."""
    spares: int = 0
    min_tp: int = 1
    fallback_degrees: Sequence[int] = ()
    """Degrees below `tp` at which stock Megatron can run the model."""
    fallback_teams: Sequence[int] = ()
    """Likewise, sizes below `team`."""
    domains: Sequence[int] = ()
    """Each rank's scale-up domain. Empty means that all share one."""

    @property
    def nominal_size(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def world_size(self) -> int:
        return self.nominal_size + self.spares

    def domain_of(self, rank: int) -> int:
        return self.domains[rank] if self.domains else 0


@dataclass(frozen=True)
class Layout:
    """The healthy teams run one stock Megatron job. Each degraded team is a world of its own."""

    healthy: tuple[Replica, ...]
    degraded: tuple[Replica, ...]
    tp_sizes: tuple[int, ...]
    team: int
    """Pipelines in each healthy team."""
    degraded_sizes: tuple[int, ...]
    """Pipelines in each degraded team."""

    @property
    def healthy_teams(self) -> list[Team]:
        return list(batched(self.healthy, self.team))

    @property
    def degraded_teams(self) -> list[Team]:
        return [self.degraded[a:b] for a, b in pairwise(accumulate(self.degraded_sizes, initial=0))]

    @property
    def teams(self) -> list[Team]:
        return self.healthy_teams + self.degraded_teams

    @property
    def healthy_degree(self) -> int:
        return len(self.healthy[0][0])

    def has_nominal_shape(self, topology: Topology) -> bool:
        return (self.healthy_degree, self.team) == (topology.tp, topology.team)

    @property
    def degrees(self) -> list[int]:
        """The TP degree of each replica, the healthy ones first."""
        return [len(replica[0]) for replica in self.healthy + self.degraded]

    @property
    def healthy_ranks(self) -> list[int]:
        return world_of(self.healthy)

    @property
    def active_ranks(self) -> list[int]:
        return self.healthy_ranks + world_of(self.degraded)


def world_of(replicas: Sequence[Replica]) -> list[int]:
    """Launch ranks in the order of Megatron's rank numbers."""
    return [rank for stage in zip(*replicas, strict=True) for group in stage for rank in group]


def ranks_in_stage(replicas: Sequence[Replica], stage: int) -> list[int]:
    return [rank for replica in replicas for rank in replica[stage]]


class _Groups:
    """The live members of each TP group, as ranks move between groups of one domain."""

    def __init__(self, topology: Topology, missing: Collection[int]) -> None:
        self.topology = topology
        self.members = [
            [rank for rank in self._launched(group) if rank not in missing]
            for group in range(topology.pp * topology.dp)
        ]
        self._order = [list(stage) for stage in batched(range(len(self.members)), topology.dp)]

    def _launched(self, group: int) -> range:
        return range(group * self.topology.tp, (group + 1) * self.topology.tp)

    def stage(self, stage: int) -> list[int]:
        """A stage's groups, fullest first, as far as teams and context peers stay together."""
        groups, members = self._order[stage], self.members
        if self.topology.team == 1:
            return sorted(groups, key=lambda group: -len(members[group]))

        def degree(peers: Sequence[int]) -> int:
            return min(len(members[group]) for group in peers)

        teams = [
            sorted(batched(team, self.topology.cp), key=degree, reverse=True)
            for team in batched(groups, self.topology.team)
        ]
        teams.sort(key=lambda team: sum(map(degree, team)), reverse=True)
        return [group for team in teams for peers in team for group in peers]

    def make_one_team_whole(self, stage: int) -> None:
        """One team must be healthy, so the best trades groups with the worst, or takes ranks."""
        order, size, tp = self.stage(stage), self.topology.team, self.topology.tp
        for index in (index for index in range(size) if len(self.members[order[index]]) < tp):
            others = range(len(order) - 1, size - 1, -1)
            if whole := next((i for i in others if len(self.members[order[i]]) == tp), None):
                order[index], order[whole] = order[whole], order[index]
                self._order[stage] = order
            for donor in others:
                self.top_up(order[index], self.members[order[donor]])

    def top_up(self, group: int, donors: list[int]) -> None:
        """Move ranks out of `donors` until `group` is whole, never across domains."""
        members = self.members[group]
        if len(members) < self.topology.tp and donors:
            domains = {self.topology.domain_of(rank) for rank in members or self._launched(group)}
            nearby = [rank for rank in reversed(donors) if self.topology.domain_of(rank) in domains]
            for rank in nearby[: self.topology.tp - len(members)]:
                donors.remove(rank)
                members.append(rank)

    def relocate(self, group: int, spares: list[int]) -> None:
        """Swap `group` for the spares of some other domain, if that has more of them."""
        members = self.members[group]
        if len(members) < min(self.topology.tp, len(spares)):
            ((domain, count),) = Counter(map(self.topology.domain_of, spares)).most_common(1)
            if count > len(members):
                there = [rank for rank in spares if self.topology.domain_of(rank) == domain]
                self.members[group] = there[: self.topology.tp]
                spares[:] = [rank for rank in spares if rank not in self.members[group]] + members


def _healthy_shape(topology: Topology, degrees: Sequence[int]) -> tuple[int, int] | None:
    """The largest TP degree and team size at which some team is whole."""
    shapes = product(
        (topology.tp, *topology.fallback_degrees), (topology.team, *topology.fallback_teams)
    )
    for degree, size in sorted(shapes, key=lambda s: (s[0] * s[1], s[0]), reverse=True):
        if degree >= topology.min_tp and any(min(t) >= degree for t in batched(degrees, size)):
            return degree, size
    return None


def place(topology: Topology, missing: Collection[int]) -> Layout | None:
    """The best layout without the `missing` ranks, or None if the model cannot run."""
    groups = _Groups(topology, missing)
    spares = [r for r in range(topology.nominal_size, topology.world_size) if r not in missing]
    for stage in range(topology.pp):
        for group in groups.stage(stage):
            groups.top_up(group, spares)
        for group in reversed(groups.stage(stage)):
            groups.relocate(group, spares)
        groups.make_one_team_whole(stage)

    pipelines = list(zip(*map(groups.stage, range(topology.pp)), strict=True))
    degrees = []
    # Context peers exchange keys and values head by head, so they share one degree.
    for peers in batched(pipelines, topology.cp):
        degree = min(len(groups.members[group]) for pipeline in peers for group in pipeline)
        degrees += [degree if degree >= topology.min_tp else 0] * topology.cp
    if (shape := _healthy_shape(topology, degrees)) is None:
        return None
    healthy_degree, team_size = shape

    healthy: list[Replica] = []
    degraded: list[list[Replica]] = []
    tp_sizes = [0] * len(groups.members)
    for indices in batched(range(topology.dp), team_size):
        team = []
        for index in indices:
            if degree := min(degrees[index], healthy_degree):
                team.append(tuple(tuple(groups.members[g][:degree]) for g in pipelines[index]))
                for group in pipelines[index]:
                    tp_sizes[group] = degree
        if all(degrees[index] >= healthy_degree for index in indices):
            healthy += team
        elif team:
            degraded.append(team)
    replicas = tuple(replica for team in degraded for replica in team)
    return Layout(tuple(healthy), replicas, tuple(tp_sizes), team_size, tuple(map(len, degraded)))
