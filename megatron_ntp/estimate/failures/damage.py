"""What a set of dead GPUs does to a job's teams, and how that changes over time."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress, count, islice, starmap, zip_longest
from operator import ne

import numpy as np

from megatron_ntp.console import with_progress
from megatron_ntp.estimate.cost.teams import Damage, Remains, placed, sizes_of
from megatron_ntp.estimate.failures.outages import Outage
from megatron_ntp.layout.placement import Topology
from megatron_ntp.units import DAY

type _Stage = tuple[tuple[int, ...], tuple[int, ...]]
"""Of one team: the live ranks of its damaged replicas, and of its damaged blocks."""
_WHOLE: _Stage = (), ()
_LOOKS_AT_A_FAULT_A_DAY = 600
_FEWEST_LOOKS = _FEWEST_REPAIRS_SEEN = 50
_NEW_PEAK = 1.02


@lru_cache(maxsize=4096)
def _degrees_left(tp: int, replicas: int, stages: frozenset[tuple[int, ...]]) -> tuple[int, ...]:
    """What placement makes of one team, given the sizes of each stage's damaged groups.

    Stages that are damaged alike count as one, so few cases ever come up. A whole team stands
    beside the damaged one, which therefore neither takes ranks nor falls back.
    """
    topology = Topology(tp=tp, pp=len(stages), dp=2 * replicas, team=replicas)
    missing = {
        (stage * topology.dp + group) * tp + tp_rank
        for stage, sizes in enumerate(stages)
        for group, size in enumerate(sizes)
        for tp_rank in range(size, tp)
    }
    return next(remains.degrees for remains, _ in placed(topology, missing).remains)


def placed_briefly(topology: Topology, missing: Collection[int]) -> Damage:
    """As `placed`, on only the teams that have lost a GPU, one whole team, and the spares."""
    teams, span = topology.dp // topology.team, topology.team * topology.tp
    stages = 1 if topology.pipelines_first else topology.pp
    span *= topology.pp // stages
    kept = {rank // span % teams for rank in missing if rank < topology.nominal_size}
    kept.update(islice((team for team in range(teams) if team not in kept), 1))
    firsts = [(stage * teams + team) * span for stage in range(stages) for team in sorted(kept)]
    ranks = [rank for first in firsts for rank in range(first, first + span)]
    ranks += range(topology.nominal_size, topology.world_size)
    domains = [topology.domains[rank] for rank in ranks] if topology.domains else ()
    small = replace(topology, dp=len(kept) * topology.team, domains=domains)
    damage = placed(small, [bisect_left(ranks, rank) for rank in missing])
    return damage._replace(healthy=damage.healthy + teams - len(kept))


class _Ranking:
    """A stage's damaged teams in placement's order, worst first."""

    def __init__(self, tp: int) -> None:
        self._tp = tp
        self._keys: list[tuple[int, int]] = []
        self.teams: list[_Stage] = []
        self._last_seen: list[_Stage] = []

    def _key(self, team: int, stage: _Stage) -> tuple[int, int]:
        return sum(stage[0]) - self._tp * len(stage[0]), -team

    def update(self, team: int, before: _Stage, after: _Stage) -> None:
        if before != _WHOLE:
            at = bisect_left(self._keys, self._key(team, before))
            del self._keys[at], self.teams[at]
        if after != _WHOLE:
            at = bisect_left(self._keys, key := self._key(team, after))
            self._keys.insert(at, key)
            self.teams.insert(at, after)

    def changed_places(self) -> Iterator[int]:
        """Since the last call. They are few, as most damage is alike."""
        old, self._last_seen = self._last_seen, self.teams.copy()
        return compress(count(), starmap(ne, zip_longest(old, self._last_seen)))


class Cluster:
    """Follows faults and repairs at a cost that does not grow with the healthy GPUs.

    Placement joins each stage's worst team with the other stages' worst, and so on down. With
    `repack`, all stages share one ranking, and neighbours in it are joined.
    """

    def __init__(self, topology: Topology, repack: bool) -> None:
        self._topology, self._blocks, self._repack = topology, topology.in_blocks(), repack
        self._teams = topology.dp // topology.team
        self._whole = (topology.tp,) * (topology.team // topology.cp)
        self._spares = range(topology.nominal_size, topology.world_size)
        self.down: dict[int, int] = {}
        """The open faults of each dead GPU."""
        self._dead_in_group: dict[int, int] = {}
        self._damaged_in_stage = [0] * topology.pp
        self._newly_dead: defaultdict[int, int] = defaultdict(int)
        """In each block, since `damage` was last asked for."""
        # For each team of each stage, the live ranks of its damaged blocks.
        self._groups: dict[int, dict[int, int]] = {}
        self._rankings = [_Ranking(self._blocks.tp) for _ in range(1 if repack else topology.pp)]
        # The damaged teams once their stages are joined: by place, and counted.
        self._joined: dict[int, Remains] = {}
        self._degraded: Counter[Remains] = Counter()
        self._remains = lru_cache(maxsize=4096)(self._remains_of)
        self._alone: dict[Remains, Damage] = {}

    @property
    def damaged_groups(self) -> int:
        return len(self._dead_in_group)

    @property
    def damaged_in_worst_stage(self) -> int:
        return max(self._damaged_in_stage)

    def _stage(self, blocks: dict[int, int]) -> _Stage:
        if not blocks:
            return _WHOLE
        replicas = blocks
        if (cp := self._blocks.cp) > 1:
            # The narrowest of each set of context peers comes last, and so stays.
            replicas = {b // cp: blocks[b] for b in sorted(blocks, key=lambda b: -blocks[b])}
        return tuple(sorted(replicas.values())), tuple(sorted(blocks.values()))

    def _in_tp_groups(self, damaged: tuple[int, ...]) -> tuple[int, ...]:
        """A block's live ranks close up."""
        tp, block, cp = self._topology.tp, self._topology.block, self._topology.cp
        firsts = [index * tp for index in range(cp - 1, block, cp)] or [(block - 1) * tp]
        groups = (max(size - first, 0) for size in damaged for first in firsts)
        return tuple(sorted(size for size in groups if size < tp))

    def _remains_of(self, stages: Sequence[_Stage]) -> Remains:
        blocks, damaged = self._blocks, [size for _, sizes in stages for size in sizes]
        whole = [blocks.tp] * (blocks.team * blocks.pp - len(damaged))
        narrowed = frozenset(self._in_tp_groups(replicas) for replicas, _ in stages)
        degrees = _degrees_left(self._topology.tp, len(self._whole), narrowed)
        least = self._topology.min_tp
        return Remains(tuple(d for d in degrees if d >= least), sizes_of(whole + damaged))

    def _join(self, at: int) -> None:
        if self._repack:
            pp = self._topology.pp
            at //= pp
            stages = self._rankings[0].teams[at * pp : (at + 1) * pp]
        else:
            stages = [r.teams[at] for r in self._rankings if at < len(r.teams)]
        if (old := self._joined.pop(at, None)) is not None:
            self._degraded[old] -= 1
            if not self._degraded[old]:
                self._degraded.pop(old)
        if stages:
            self._joined[at] = self._remains(tuple(stages))
            self._degraded[self._joined[at]] += 1

    def change(self, gpus: range, faults: int) -> int:
        """Open (1) or close (-1) a fault. Returns how many training GPUs went down or came up."""
        changed, tp, block = 0, self._topology.tp, self._blocks.tp
        for gpu in gpus:
            before = self.down.pop(gpu, 0)
            if before + faults:
                self.down[gpu] = before + faults
            if (before and before + faults) or gpu in self._spares:
                continue
            changed += 1
            self._newly_dead[gpu // block] += faults
            dead = self._dead_in_group.pop(group := gpu // tp, 0)
            if dead + faults:
                self._dead_in_group[group] = dead + faults
            if not (dead and dead + faults):
                self._damaged_in_stage[group // self._topology.dp] += faults
        return changed

    def _catch_up(self) -> None:
        tp, touched = self._blocks.tp, set()
        for block, dead in self._newly_dead.items():
            if not dead:
                continue
            team = block // self._blocks.team
            blocks = self._groups.setdefault(team, {})
            was = self._stage(blocks)
            if (size := blocks.pop(block, tp) - dead) < tp:
                blocks[block] = size
            touched.add(ranking := self._rankings[0 if self._repack else team // self._teams])
            ranking.update(team, was, self._stage(blocks))
        self._newly_dead.clear()
        for at in {at for ranking in touched for at in ranking.changed_places()}:
            self._join(at)

    def _do_spares_cover(self) -> bool:
        """Whether each damaged block can move to whole spares of one domain."""
        live = Counter(
            self._topology.domain_of(gpu) for gpu in self._spares if gpu not in self.down
        )
        whole = sum(count // self._blocks.tp for count in live.values())
        return sum(map(len, self._groups.values())) <= whole

    def damage(self) -> Damage:
        self._catch_up()
        healthy = self._teams - len(self._joined)
        if healthy and not self._spares:
            return Damage(healthy, self._whole, frozenset(self._degraded.items()))
        if self._spares and self._do_spares_cover():
            return Damage(self._teams, self._whole, frozenset())
        # Spares, and teams that lend ranks to make one whole, take placement itself to follow.
        if self._spares or self._teams > 1:
            return placed_briefly(self._topology, self.down)
        if self._joined[0] not in self._alone:
            self._alone[self._joined[0]] = placed(self._topology, self.down)
        return self._alone[self._joined[0]]


@dataclass(frozen=True)
class History:
    """One run. Interval `i` lasts from `times[i]` to `times[i + 1]`."""

    times: np.ndarray
    struck: np.ndarray
    """Whether the interval opens with a fault on a GPU that was up."""
    damages: list[Damage]
    damage_index: np.ndarray
    damaged_groups: np.ndarray
    gpus_down: np.ndarray
    outages: Sequence[Outage]
    is_skimmed: np.ndarray
    """Whether the interval has an earlier one's damage in place of its own."""

    @property
    def durations(self) -> np.ndarray:
        return np.diff(self.times)


def follow(cluster: Cluster, outages: Sequence[Outage], seconds: float) -> History:
    """Past so many kinds of damage, it looks only at even times, and at new peaks.

    The more often faults come, the less their sum varies, and the fewer looks it needs.
    """
    edges = [(outage.start, False, i) for i, outage in enumerate(outages)]
    edges += [(outage.end, True, i) for i, outage in enumerate(outages)]
    edges = sorted(edge for edge in edges if edge[0] < seconds)
    times = np.array([0.0, *(edge[0] for edge in edges), seconds])
    daily = max(len(outages), 1) / (seconds / DAY)
    most = max(_FEWEST_LOOKS, _LOOKS_AT_A_FAULT_A_DAY / daily)
    has_a_look = (np.diff(times // (seconds / most))[1:] > 0).tolist()
    damages, index, repairs = {cluster.damage(): 0}, 0, 0
    peak = peak_in_a_stage = 0
    rows = [(False, 0, 0, 0, False)]
    for n, (_, repaired, i) in enumerate(with_progress(edges, "faults and repairs of one run")):
        struck = cluster.change(outages[i].gpus, -1 if repaired else 1) > 0 and not repaired
        damaged, repairs = cluster.damaged_groups, repairs + repaired
        is_early = len(damages) < most or repairs <= _FEWEST_REPAIRS_SEEN
        in_a_stage = cluster.damaged_in_worst_stage
        is_peak = damaged > peak * _NEW_PEAK or in_a_stage > peak_in_a_stage * _NEW_PEAK
        if looks := is_early or has_a_look[n] or is_peak:
            index = damages.setdefault(cluster.damage(), len(damages))
            peak, peak_in_a_stage = max(peak, damaged), max(peak_in_a_stage, in_a_stage)
        rows.append((struck, index, damaged, len(cluster.down), not looks))
    strikes, indices, damaged_groups, down, skimmed = map(np.array, zip(*rows, strict=True))
    return History(times, strikes, list(damages), indices, damaged_groups, down, outages, skimmed)
