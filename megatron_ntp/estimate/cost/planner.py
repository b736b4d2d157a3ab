"""Chooses, by the cost model, the shapes that a job's damaged teams take. It is pure.

`run`, `check`, `simulate` and `plan` all ask it. docs/shapes.md has the rules.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import batched, chain, islice
from typing import NamedTuple

from megatron_ntp.estimate.config.job import TeamShape
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.shapes import Shapes
from megatron_ntp.estimate.cost.teams import (
    Damage,
    Remains,
    Sizes,
    TeamCounts,
    counts_of,
    damage_of,
    layout_of,
    remains_of,
    sizes_of,
)
from megatron_ntp.layout.placement import (
    Block,
    Layout,
    Placement,
    Team,
    Topology,
    arrange,
    place,
    world_of,
)

_FINALISTS = 6
"""Of a remnant's shapes, those for which a whole step is worked out."""
_BEYOND_THE_MODEL = 5e-4
"""Seconds a step. Among choices so close, the one with the most GPUs at work is taken."""


class Choice(NamedTuple):
    healthy: tuple[TeamShape, int]
    remnants: dict[Remains, TeamShape]
    """Those that are not dropped."""
    added: tuple[TeamShape, ...] = ()
    """Teams of free GPUs, each from the next lot of them."""
    is_lone: bool = False
    """Whether the one healthy team is made of free GPUs."""

    def counts(self, damage: Damage) -> TeamCounts:
        kept = ((self.remnants[r], n) for r, n in damage.remains if r in self.remnants)
        return layout_of([self.healthy, *kept, *((team, 1) for team in self.added)])


class Planner:
    def __init__(self, cost: CostModel, block: int = 1, keeps_teams: bool = False) -> None:
        """`block` is the topology's. If it `keeps_teams`, none is dropped for being slow."""
        self.keeps_teams = keeps_teams
        self.cost, self._job, self._shapes = cost, cost.job, Shapes(cost, block)
        self._lot = cost.job.spec.team * cost.job.pp // block
        """The blocks of one team."""
        self._finalists = cache(self._rank_shapes)
        self.choose = lru_cache(maxsize=64)(self._choose)

    def teams(self, damage: Damage) -> TeamCounts:
        """Those at work, or none if the model cannot run."""
        return choice.counts(damage) if (choice := self.choose(damage)) else ()

    def as_placed(self, remains: Remains) -> TeamShape | None:
        return self._shapes.as_placed(remains)

    def has_room(self, remains: Remains) -> bool:
        return bool(self._finalists(remains))

    # Choosing.

    def _rank_shapes(self, remains: Remains) -> list[TeamShape]:
        """By the microbatches that each gets through while a whole team does its share."""
        deadline = self.cost.full_share_seconds

        def output(team: TeamShape) -> tuple[int, int, float]:
            pace = self.cost.pace(team)
            unrounded = pace.replicas * (deadline - pace.fixed_seconds) / pace.round_seconds
            return pace.count_within(deadline), self._job.gpus_of(team), unrounded

        ranked = sorted(self._shapes.degraded(remains), key=output, reverse=True)
        by_rate = sorted(ranked, key=lambda team: -output(team)[2])
        return [*islice(dict.fromkeys(chain(*zip(ranked, by_rate, strict=True))), _FINALISTS)]

    def _ways_to_shape(self, damage: Damage) -> Iterator[dict[Remains, TeamShape]]:
        kinds = sorted(remains for remains, _ in damage.remains)
        placed = ((each, self.as_placed(each)) for each in kinds)
        yield {each: team for each, team in placed if team in self._shapes.degraded(each)}
        ranked = {each: teams for each in kinds if (teams := self._finalists(each))}
        for place_ in range(_FINALISTS if len(ranked) == 1 else 1):
            yield {each: teams[min(place_, len(teams) - 1)] for each, teams in ranked.items()}
        # A team that is too slow even for its smallest share would hold up the rest.
        paces = {each: self.cost.pace(teams[0]) for each, teams in ranked.items()}
        deadline = self.cost.full_share_seconds
        yield {each: ranked[each][0] for each in ranked if paces[each].count_within(deadline)}
        yield {}

    def _ways_to_add(self, free: Sizes) -> list[tuple[TeamShape, ...]]:
        added: list[TeamShape] = []
        for lot in batched((size for size, count in free for _ in range(count)), self._lot):
            if not (teams := self._finalists(Remains((), sizes_of(lot)))):
                break
            added.append(teams[0])
        return [*dict.fromkeys([(), tuple(added[:1]), tuple(added)])]

    def _choices(self, damage: Damage) -> Iterator[Choice]:
        job = self._job
        healthy = job.team_of(damage.healthy_degrees, False)._replace(build=damage.healthy_build)
        is_whole = healthy == job.whole
        if healthy.degree >= job.min_tp:
            additions = self._ways_to_add(damage.free) if is_whole else [()]
            for shapes in self._ways_to_shape(damage):
                yield from (Choice((healthy, damage.healthy), shapes, each) for each in additions)
        if not is_whole:
            lone = self._shapes.lone(damage.free)
            yield from (Choice((team, 1), {}, is_lone=True) for team in lone)

    def _choose(self, damage: Damage) -> Choice | None:
        choices: dict[TeamCounts, Choice] = {}
        for choice in self._choices(damage):
            choices.setdefault(choice.counts(damage), choice)
        if len(fitting := [each for each in choices if self.cost.can_run(each)]) < 2:
            return next((choices[each] for each in fitting or choices), None)
        seconds = {each: self.cost.seconds_a_batch(each) for each in fitting}
        if self.keeps_teams:
            kept = {
                each: (seconds[each] < math.inf, len(choices[each].remnants)) for each in fitting
            }
            fitting = [each for each in fitting if kept[each] == max(kept.values())]
        close = min(seconds[each] for each in fitting) + _BEYOND_THE_MODEL
        best = (each for each in fitting if seconds[each] <= close)
        return choices[max(best, key=lambda each: sum(self._job.gpus_of(t) * n for t, n in each))]

    # Giving the shapes their ranks.

    def layout(
        self, topology: Topology, missing: Collection[int], previous: Layout | None = None
    ) -> Layout | None:
        """The best without the `missing` ranks, or None if the model cannot run."""
        placement = arrange(topology, missing, previous)
        if not (choice := self.choose(damage_of(placement, topology.cp))):
            return None
        if choice.healthy == (self._job.whole, self._job.teams):
            layout = place(topology, missing, previous)
        elif choice.is_lone:
            layout = self._alone(topology, placement, choice.healthy[0])
        else:
            layout = self._beside_healthy_teams(topology, placement, choice)
        assert layout
        is_alike = previous and counts_of(self._job, previous) == counts_of(self._job, layout)
        if previous and is_alike and set(missing).isdisjoint(previous.active_ranks):
            return previous
        return layout

    def _carve(self, blocks: Sequence[Block], shape: TeamShape) -> Team:
        """From the fullest blocks, in their order, so that a stage's ranks stay near each other."""
        run, width = self._shapes.run_of(shape), shape.ranks // shape.degree
        groups = []
        for block in sorted(blocks, key=lambda block: -sum(map(len, block))):
            wide = [group[: shape.degree] for group in block if len(group) >= shape.degree]
            groups += wide[: len(wide) // run * run]
        stages = islice(batched(groups, width), shape.build.depth or self._job.pp)
        return tuple(zip(*stages, strict=True))

    def _alone(self, topology: Topology, placement: Placement, shape: TeamShape) -> Layout:
        team = self._carve(placement.free, shape)
        counted = Counter(map(placement.slot_of.get, world_of(team)))
        return Layout(
            healthy=team,
            degraded=(),
            tp_sizes=tuple(counted[slot] for slot in range(topology.pp * topology.dp)),
            team=len(team),
            degraded_sizes=(),
            slots=(tuple(range(topology.pp * topology.dp)),) * len(team),
            degraded_builds=(),
            healthy_build=shape.build,
        )

    def _beside_healthy_teams(
        self, topology: Topology, placement: Placement, choice: Choice
    ) -> Layout:
        layout = placement.layout
        assert layout
        teams: list[tuple[Team, TeamShape]] = []
        for remnant in placement.remnants:
            if shape := choice.remnants.get(remains := remains_of(remnant, topology.cp)):
                is_as_placed = shape == self.as_placed(remains)
                team = remnant.team if is_as_placed else self._carve(remnant.blocks, shape)
                teams.append((team, shape))
        lots = zip(batched(placement.free, self._lot), choice.added, strict=False)
        teams += [(self._carve(lot, shape), shape) for lot, shape in lots]
        counted = Counter(placement.slot_of.get(r) for team, _ in teams for r in world_of(team))
        return replace(
            layout,
            degraded=tuple(replica for team, _ in teams for replica in team),
            tp_sizes=tuple(n + counted[slot] for slot, n in enumerate(layout.healthy_tp_sizes)),
            degraded_sizes=tuple(len(team) for team, _ in teams),
            degraded_builds=tuple(shape.build for _, shape in teams),
        )
