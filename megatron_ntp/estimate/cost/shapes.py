"""The shapes that a team could take on some live GPUs, each with the layers cut evenly over it."""

from collections.abc import Iterator
from functools import cache
from itertools import product

from megatron_ntp.estimate.config.job import TeamShape
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.teams import Remains, Sizes
from megatron_ntp.layout.cuts import PLAIN, Build
from megatron_ntp.layout.split import even_span

DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 64, 128, 144, 160)
"""The expert groups for which DeepEP 1.2 has kernels and settings."""
_NVLINK_PEERS = 8
_USABLE_MEMORY = 0.95
"""Where recomputing more would leave that margin for the estimate's error."""


def groups_at(sizes: Sizes, degree: int, tp: int, run: int = 1) -> int:
    """The TP groups of this degree that the blocks have, in whole runs of `run` from each."""
    return sum(n * ((size // tp + (size % tp >= degree)) // run * run) for size, n in sizes)


class Shapes:
    def __init__(self, cost: CostModel, block: int) -> None:
        """`block` is the topology's."""
        self._cost, self._job, self._block = cost, cost.job, block
        self.degraded, self.as_placed = cache(self._degraded), cache(self._as_placed)
        self._variants = cache(self._list_variants)
        whole = cost.gpu_bytes(cost.job.whole, cost.job.teams)
        self._is_misjudged = whole > cost.hardware.memory_bytes
        """The job does run, so its own estimate is then the measure."""
        self._capacity = max(whole, cost.hardware.memory_bytes)
        self._comfortable = max(whole, _USABLE_MEMORY * cost.hardware.memory_bytes)

    def run_of(self, team: TeamShape) -> int:
        """The TP groups in a row that the team has to take from one block."""
        has_peers = team.build.keeps_dispatcher and self._job.dispatcher == "flex"
        return min(self._block, team.ranks // team.degree) if has_peers else 1

    def _depths(self, most: int) -> range:
        job = self._job
        if not job.least_depth:
            return range(job.pp, min(job.pp, most) + 1)
        return range(job.least_depth, min(most, max(job.model.layers, job.pp)) + 1)

    def _cut(self, team: TeamShape, depth: int, virtual: int) -> tuple[int, ...]:
        """A stage's layers go evenly into its chunks. The last has fewer, as it has the loss."""
        layers, head = self._job.model.layers, self._cost.timing(team).head_in_layers

        def busiest(last: int) -> float:
            return max(-((last - layers) // (depth - 1)), last + head)

        last = layers
        if depth > 1:
            options = range(virtual - 1, layers - (depth - 1) * virtual + 1)
            last = min(options, key=lambda n: (busiest(n), abs(n + head - (layers + head) / depth)))
        # Early stages keep more microbatches' activations, so the later ones take the surplus.
        stages = [_part(layers - last, depth - 1, s) for s in reversed(range(depth - 1))] + [last]
        return tuple(_part(stage, virtual, chunk) for chunk in range(virtual) for stage in stages)

    def _builds(self, team: TeamShape, depth: int) -> Iterator[Build]:
        job, build = self._job, team.build
        if depth == job.pp:
            yield build
        if not job.least_depth:
            return
        can_interleave = 0 < job.least_interleaved_depth <= depth
        most = min(max(job.virtual_stages, 2), job.model.layers // depth) if can_interleave else 1
        for virtual in {1, min(2, most), most} if depth <= job.model.layers else ():
            overlaps = build.keeps_overlaps and (virtual > 1 or depth == 1)  # as Megatron requires
            chunks = self._cut(team, depth, virtual)
            yield build._replace(chunks=chunks, depth=depth, keeps_overlaps=overlaps)

    def _list_variants(self, team: TeamShape, depth: int) -> list[TeamShape]:
        builds = self._builds(team, depth)
        return [*filter(None, (self._with_room(team._replace(build=each)) for each in builds))]

    def _with_room(self, team: TeamShape) -> TeamShape | None:
        """With as little recomputation as lets it fit."""
        job, size = self._job, self._cost.gpu_bytes
        if size(team) <= self._comfortable:
            return team
        options = [team]
        if job.may_recompute_more and (team.is_degraded or not job.has_graphs):
            plain = team.build._replace(keeps_overlaps=False)
            counts = range(1, max(team.build.chunks or job.chunks) + 1)
            options += [team._replace(build=plain._replace(recomputed=n)) for n in counts]
        if size(options[-1]) > self._comfortable:
            options = [options[0], options[-1]]
            return next((each for each in options if size(each) <= self._capacity), None)
        return next(each for each in options if size(each) <= self._comfortable)

    def _as_placed(self, remains: Remains) -> TeamShape | None:
        """In the launched stages."""
        team = self._job.team_of(remains.degrees, True, self._job.min_tp)
        if not team.ranks:
            return None
        return team if self._is_misjudged else self._with_room(team)

    def _grids(self, sizes: Sizes) -> Iterator[tuple[TeamShape, int]]:
        """Each with its depth. A replica that needs no other is a team by itself."""
        job, tp = self._job, self._job.tp
        shares_experts = job.whole.replicas > 1
        for degree in {d for d in (tp, *(size % tp for size, _ in sizes)) if d >= job.min_tp}:
            cells = groups_at(sizes, degree, tp) // job.cp
            for depth in self._depths(cells):
                replicas = cells // depth if shares_experts else 1
                yield self._grid(degree, replicas, keeps_dispatcher=False), depth
        for ranks in DEEPEP_RANKS if job.dispatcher == "flex" else ():
            peers, (replicas, rest) = self._block * tp, divmod(ranks, job.cp * tp)
            if not rest and (peers % ranks == 0 or peers == _NVLINK_PEERS):
                team = self._grid(tp, replicas, keeps_dispatcher=True)
                most = groups_at(sizes, tp, tp, self.run_of(team)) * tp // ranks
                yield from ((team, depth) for depth in self._depths(most))

    def _grid(self, degree: int, replicas: int, keeps_dispatcher: bool) -> TeamShape:
        """Megatron's overlapped schedule goes past the model's `forward`, so nothing is padded."""
        job = self._job
        team = job.team_of([degree] * replicas, is_degraded=True)
        overlaps = job.overlap_experts and degree == job.tp and team.ranks > 1
        overlaps &= job.recompute != "full"
        build = Build(keeps_dispatcher=keeps_dispatcher, keeps_overlaps=overlaps)
        return team._replace(build=build)

    def _degraded(self, remains: Remains) -> list[TeamShape]:
        """All that fit, and use at least half as many GPUs as the largest.

        None does without the job's dispatcher on a grid that could keep it.
        """
        grids = list(self._grids(remains.sizes))
        most = max((team.ranks * depth for team, depth in grids), default=0)
        large = (grid for grid in grids if 2 * grid[0].ranks * grid[1] >= most)
        teams = [self.as_placed(remains), *(t for grid in large for t in self._variants(*grid))]
        fitting = [*dict.fromkeys(filter(None, teams))]
        fused = {self._grid_of(team) for team in fitting if team.build.keeps_dispatcher}
        return [t for t in fitting if t.build.keeps_dispatcher or self._grid_of(t) not in fused]

    def _grid_of(self, team: TeamShape) -> tuple[int, int, int]:
        return team.degree, team.ranks, team.build.depth or self._job.pp

    def lone(self, sizes: Sizes) -> Iterator[TeamShape]:
        """Of a healthy team on GPUs of any stages. It is stock Megatron, so its grid is even."""
        job, spec = self._job, self._job.spec
        if not (job.least_depth and spec.can_reshard):
            return
        degrees = (degree for degree in (job.tp, *spec.fallback_degrees) if degree >= job.min_tp)
        for degree, groups in product(degrees, (spec.team, *spec.fallback_teams)):
            team = job.team_of([degree] * (groups // job.cp), is_degraded=False)
            builds = [PLAIN]
            if team.ranks == job.whole.ranks:
                builds = [Build(), *[Build(keeps_dispatcher=False)] * (self._block > 1)]
            for each in (team._replace(build=build) for build in builds):
                most = groups_at(sizes, degree, job.tp, self.run_of(each)) // groups
                for depth in self._depths(most)[-2:]:
                    yield from filter(self._can_run_alone, self._variants(each, depth))

    def _can_run_alone(self, team: TeamShape) -> bool:
        """It has no fillers, so its schedule must take each batch that the job's own did."""
        job = self._job
        if not team.build.chunks:
            return False
        granularity = job.run_by(team).granularity.finer()
        rounds = job.microbatches * job.dp // team.replicas
        return granularity.least <= job.granularity.least and granularity.allows(rounds)


def _part(total: int, parts: int, index: int) -> int:
    start, stop = even_span(total, parts, index)
    return stop - start
