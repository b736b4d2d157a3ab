"""Arranges the live ranks into healthy teams, degraded teams and idle ranks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, batched, pairwise, product
from math import lcm
from typing import NamedTuple, Self

from megatron_ntp.layout.cuts import AS_LAUNCHED, PLAIN, Build, Cut

type Replica = tuple[tuple[int, ...], ...]
"""The launch ranks of one pipeline: a TP group for each stage."""

type Team = tuple[Replica, ...]
"""Pipelines that run in lockstep, as they share experts or a context. In a dense job, just one."""

type Block = tuple[tuple[int, ...], ...]
"""The live ranks of TP groups that lie in one domain: all whole, but for the last."""


@dataclass(frozen=True, kw_only=True)
class Topology:
    """The job as launched. Ranks run TP first, then DP and PP; spares come last."""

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
    pipelines_first: bool = False
    """Whether PP comes before DP."""
    block: int = 1
    """TP groups in a row that must share a domain, as DeepEP takes them for NVLink peers."""
    chunks: Sequence[int] = ()
    """The job's own cut, as a `Build` has a new one. Without it, no team is cut anew."""

    @property
    def nominal_size(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def world_size(self) -> int:
        return self.nominal_size + self.spares

    def domain_of(self, rank: int) -> int:
        return self.domains[rank] if self.domains else 0

    def cut_of(self, build: Build) -> Cut:
        return Cut(build.chunks, build.depth) if build.chunks else Cut(tuple(self.chunks), self.pp)

    def in_blocks(self) -> Self:
        """As if each block were one TP group."""
        if (size := self.block) == 1:
            return self
        grid = {"dp": self.dp // size, "cp": lcm(self.cp, size) // size, "team": self.team // size}
        return replace(self, tp=self.tp * size, block=1, **grid)  # type: ignore[arg-type]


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
    slots: tuple[tuple[int, ...], ...]
    """For each healthy pipeline, where in `tp_sizes` its TP groups are."""
    degraded_builds: tuple[Build, ...]
    healthy_build: Build = AS_LAUNCHED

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
    def builds(self) -> list[Build]:
        """Those of `teams`."""
        return [self.healthy_build] * (len(self.healthy) // self.team) + [*self.degraded_builds]

    @property
    def has_two_cuts(self) -> bool:
        return any(build.chunks for build in self.degraded_builds)

    @property
    def healthy_degree(self) -> int:
        return len(self.healthy[0][0])

    def is_narrow(self, topology: Topology) -> bool:
        """Whether a healthy stage has fewer ranks than at launch."""
        return (self.healthy_degree, self.team) != (topology.tp, topology.team)

    def has_nominal_shape(self, topology: Topology) -> bool:
        return not self.is_narrow(topology) and self.healthy_build == AS_LAUNCHED

    @property
    def degrees(self) -> list[int]:
        """The TP degree of each replica, the healthy ones first."""
        return [len(replica[0]) for replica in self.healthy + self.degraded]

    @property
    def healthy_tp_sizes(self) -> tuple[int, ...]:
        """`tp_sizes` while the healthy teams train alone."""
        slots = {slot for pipeline in self.slots for slot in pipeline}
        return tuple(size * (slot in slots) for slot, size in enumerate(self.tp_sizes))

    @property
    def healthy_ranks(self) -> list[int]:
        return world_of(self.healthy)

    @property
    def degraded_ranks(self) -> list[int]:
        return [rank for team in self.degraded_teams for rank in world_of(team)]

    @property
    def active_ranks(self) -> list[int]:
        return self.healthy_ranks + self.degraded_ranks


class Remnant(NamedTuple):
    """What is left of a team."""

    team: Team
    """In the launched stages, each pipeline as its narrowest group. It may have none."""
    blocks: list[Block]


class Placement(NamedTuple):
    """A layout in the launched stages, and what a planner may shape otherwise."""

    layout: Layout | None
    remnants: list[Remnant]
    free: list[Block]
    """The fullest first: those that no team has, or all if no team is whole."""
    slot_of: dict[int, int]
    """For the ranks of those blocks, where in `tp_sizes` they count."""


def world_of(replicas: Sequence[Replica]) -> list[int]:
    """Launch ranks in the order of Megatron's rank numbers."""
    return [rank for stage in zip(*replicas, strict=True) for group in stage for rank in group]


def ranks_in_stage(replicas: Sequence[Replica], stage: int) -> list[int]:
    return [rank for replica in replicas for rank in replica[stage]]


class _Groups:
    """The live members of each TP group, as ranks move between groups of one domain."""

    def __init__(self, topology: Topology, taken: set[int], settled: set[int]) -> None:
        """`taken` ranks cannot be used, and `settled` groups need none."""
        self.topology = topology
        ranks = range(topology.nominal_size)
        self.members = [*map(list, batched(ranks, topology.tp))]
        for rank in (rank for rank in taken if rank in ranks):
            self.members[rank // topology.tp].remove(rank)
        stages: Iterable[Sequence[int]] = batched(range(len(self.members)), topology.dp)
        if topology.pipelines_first:
            peers = list(batched(range(len(self.members)), topology.team))
            stages = (sum(peers[stage :: topology.pp], ()) for stage in range(topology.pp))
        self._order = [[group for group in stage if group not in settled] for stage in stages]

    def _launched(self, group: int) -> range:
        return range(group * self.topology.tp, (group + 1) * self.topology.tp)

    def in_tp_groups(self, topology: Topology) -> "_Groups":
        """From those of `topology.in_blocks()`. A rank stays in its own TP group if it can."""
        if (size := topology.block) == 1:
            return self
        groups = _Groups(topology, set(), set())
        groups._order = [
            [block * size + index for block in self.stage(stage) for index in range(size)]
            for stage in range(topology.pp)
        ]
        for block, members in enumerate(self.members):
            if members == [*self._launched(block)]:
                continue
            own = range(block * size, (block + 1) * size)
            for group in own:
                groups.members[group] = [r for r in members if r // topology.tp == group]
            loose = [rank for rank in members if rank // topology.tp not in own]
            fullest = sorted((groups.members[group] for group in own), key=len, reverse=True)
            for index, group_members in enumerate(fullest):
                for donors in (loose, *reversed(fullest[index + 1 :])):
                    while donors and len(group_members) < topology.tp:
                        group_members.append(donors.pop(0))
        return groups

    def blocks(self, slots: Iterable[int]) -> list[Block]:
        blocks = defaultdict(list)
        for slot in sorted(slots):
            if members := self.members[slot]:
                blocks[slot // self.topology.block].append(tuple(members))
        return [tuple(sorted(block, key=len, reverse=True)) for block in blocks.values()]

    def stage(self, stage: int) -> list[int]:
        """A stage's groups, fullest first, as far as teams and context peers stay together."""
        groups, members = self._order[stage], self.members
        if self.topology.team == 1:
            return sorted(groups, key=lambda group: -len(members[group]))
        cp, size = self.topology.cp, self.topology.team // self.topology.cp
        peers = [*batched(groups, cp)]
        degrees = [*map(min, batched([len(members[group]) for group in groups], cp))]
        teams = [
            sorted(team, key=degrees.__getitem__, reverse=True)
            for team in batched(range(len(peers)), size)
        ]
        teams.sort(key=lambda team: sum(map(degrees.__getitem__, team)), reverse=True)
        return [group for team in teams for index in team for group in peers[index]]

    def damaged(self, stage: int) -> list[int]:
        """Those of `stage` that lack a rank, in its order."""
        tp = self.topology.tp
        return [group for group in self.stage(stage) if len(self.members[group]) < tp]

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


type _Kept = dict[tuple[int, ...], Replica]
"""Whole teams' pipelines, by their slots."""


def _spare_blocks(topology: Topology, spares: Iterable[int]) -> list[Block]:
    domains = defaultdict(list)
    for rank in sorted(spares):
        domains[topology.domain_of(rank)].append(rank)
    runs = (run for each in domains.values() for run in batched(each, topology.block * topology.tp))
    return [tuple(batched(run, topology.tp)) for run in runs]


def _regroup(
    topology: Topology, missing: Collection[int], kept: _Kept
) -> tuple[_Groups, list[int]]:
    """Moves ranks so as to make teams whole. Also returns the spares that are left."""
    settled = {group // topology.block for slots in kept for group in slots}
    taken = {*missing, *(rank for replica in kept.values() for group in replica for rank in group)}
    groups = _Groups(topology.in_blocks(), taken, settled)
    # A rank that returns to a group which is whole without it is a spare.
    spares = [rank for group in sorted(settled) for rank in groups.members[group]]
    spares += [r for r in range(topology.nominal_size, topology.world_size) if r not in taken]
    for stage in range(topology.pp):
        if spares:
            for group in groups.damaged(stage):
                groups.top_up(group, spares)
            for group in reversed(groups.damaged(stage)):
                groups.relocate(group, spares)
        if not kept:
            groups.make_one_team_whole(stage)
    return groups.in_tp_groups(topology), spares


def _arrange(topology: Topology, missing: Collection[int], kept: _Kept) -> Placement:
    groups, spares = _regroup(topology, missing, kept)
    for slots, replica in kept.items():
        for group, members in zip(slots, replica, strict=True):
            groups.members[group] = list(members)
    pipelines = [*kept, *zip(*map(groups.stage, range(topology.pp)), strict=True)]
    degrees = []
    # Context peers exchange keys and values head by head, so they share one degree.
    for peers in batched(pipelines, topology.cp):
        degree = min(len(groups.members[group]) for pipeline in peers for group in pipeline)
        degrees += [degree if degree >= topology.min_tp else 0] * topology.cp
    shape = _healthy_shape(topology, degrees)
    is_whole = shape == (topology.tp, topology.team)
    loose = [] if is_whole else list(range(len(groups.members)))
    free = _spare_blocks(topology, spares) + groups.blocks(loose)
    free.sort(key=lambda block: -sum(map(len, block)))
    slot_of = {rank: slot for slot, members in enumerate(groups.members) for rank in members}
    if shape is None:
        return Placement(None, [], free, slot_of)
    healthy_degree, team_size = shape

    healthy: list[_Kept] = []
    remnants: list[Remnant] = []
    tp_sizes = [0] * len(groups.members)
    for indices in batched(range(topology.dp), team_size):
        team = {}
        for index in indices:
            if degree := min(degrees[index], healthy_degree):
                slots = pipelines[index]
                team[slots] = tuple(tuple(groups.members[group][:degree]) for group in slots)
                for group in slots:
                    tp_sizes[group] = degree
        if all(degrees[index] >= healthy_degree for index in indices):
            healthy.append(team)
        else:
            own = (slot for index in indices if is_whole for slot in pipelines[index])
            remnants.append(Remnant(tuple(team.values()), groups.blocks(own)))
    if kept:  # so that a job that has regrown has the rank numbers with which it was launched
        healthy.sort(key=min)
    degraded = [remnant.team for remnant in remnants if remnant.team]
    layout = Layout(
        healthy=tuple(replica for team in healthy for replica in team.values()),
        degraded=tuple(replica for team in degraded for replica in team),
        tp_sizes=tuple(tp_sizes),
        team=team_size,
        degraded_sizes=tuple(map(len, degraded)),
        slots=tuple(slots for team in healthy for slots in team),
        degraded_builds=(PLAIN,) * len(degraded),
        healthy_build=AS_LAUNCHED if is_whole else PLAIN,
    )
    return Placement(layout, remnants, free, slot_of)


def _arrange_anew(topology: Topology, missing: Collection[int]) -> Placement:
    """Where no team has whole blocks, it does without its dispatcher, and any TP group will do."""
    found = _arrange(topology, missing, kept={})
    if topology.block == 1 or (found.layout and found.layout.has_nominal_shape(topology)):
        return found
    layout, remnants, *_ = _arrange(replace(topology, block=1), missing, kept={})
    if layout and not layout.is_narrow(topology):
        layout = replace(layout, healthy_build=Build(keeps_dispatcher=False))
    return found._replace(layout=layout, remnants=[Remnant(each.team, []) for each in remnants])


def _untouched(layout: Layout, missing: set[int]) -> _Kept:
    teams = zip(batched(layout.slots, layout.team), layout.healthy_teams, strict=True)
    return {
        slots: replica
        for team_slots, team in teams
        if missing.isdisjoint(world_of(team))
        for slots, replica in zip(team_slots, team, strict=True)
    }


def set_apart(layout: Layout, ranks: set[int]) -> Layout:
    """The healthy teams with any of `ranks` count as degraded, if that leaves a healthy one."""
    if not (staying := _untouched(layout, ranks)):
        return layout
    leaving = [team for team in layout.healthy_teams if not ranks.isdisjoint(world_of(team))]
    return replace(
        layout,
        healthy=tuple(staying.values()),
        slots=tuple(staying),
        degraded=layout.degraded + tuple(replica for team in leaving for replica in team),
        degraded_sizes=layout.degraded_sizes + tuple(map(len, leaving)),
        degraded_builds=layout.degraded_builds + (PLAIN,) * len(leaving),
    )


def arrange(
    topology: Topology, missing: Collection[int], previous: Layout | None = None
) -> Placement:
    """The healthy teams of `previous` keep their ranks, unless that leaves fewer at work."""
    missing = set(missing)
    best = _arrange_anew(topology, missing)
    if not (best.layout and previous and previous.has_nominal_shape(topology)):
        return best
    if not (kept := _untouched(previous, missing)):
        return best
    gentle = _arrange(topology, missing, kept)
    assert gentle.layout
    return best if sum(gentle.layout.tp_sizes) < sum(best.layout.tp_sizes) else gentle


def place(
    topology: Topology, missing: Collection[int], previous: Layout | None = None
) -> Layout | None:
    """The best layout in the launched stages, or None if the model cannot run so."""
    layout = arrange(topology, missing, previous).layout
    if not (layout and previous and previous.has_nominal_shape(topology)):
        return layout
    is_as_good = sum(previous.tp_sizes) >= sum(layout.tp_sizes)
    is_as_good &= len(previous.healthy) >= len(layout.healthy)
    is_as_good &= set(previous.degraded_builds) <= {PLAIN}
    return previous if is_as_good and set(missing).isdisjoint(previous.active_ranks) else layout
