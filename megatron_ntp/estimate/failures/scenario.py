"""How fast a damaged job runs, by the product's own planner, batch and power policies."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from math import ceil, lcm
from typing import Any, NamedTuple, Self

from megatron_ntp.estimate.config.job import TeamShape
from megatron_ntp.estimate.config.job_config import Config
from megatron_ntp.estimate.config.settings import Recovery
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.memory import MIRROR_COPIES, mirror_bytes
from megatron_ntp.estimate.cost.planner import Planner
from megatron_ntp.estimate.cost.teams import Damage, TeamCounts, layout_of, placed
from megatron_ntp.estimate.failures.damage import Cluster
from megatron_ntp.estimate.failures.outages import Blocks
from megatron_ntp.layout.batch import Pace
from megatron_ntp.power.planner import Boost, PowerRange, boost

# Measured on CPU, in docs/performance.md: a layout for 16,384 GPUs takes the coordinator 0.16 s
# and a rank 0.36 s, and a rank reads its state at 2 GB/s.
# The rest, NCCL's set-up above all, is assumed.
_SECONDS_FOR_EACH_GPU = (0.16 + 0.36) / 16_384
_RESTORE_BYTES_A_SECOND = 2e9
_ASSUMED_RECONFIGURE_SECONDS = 30.0


class Saves(NamedTuple):
    """The checkpoints that the job's flags ask for."""

    interval: int | None = None
    is_async: bool = False

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        return cls(flags.get("save-interval"), bool(flags.get("async-save")))


class Operation(NamedTuple):
    throughput: float
    """Of a healthy job's."""
    gpus: int
    power: float
    """Of the working GPUs together, in normal limits."""
    replicas_short: int
    """The whole replicas that it would take to run the full batch at the healthy pace."""


@lru_cache(maxsize=8)
def _domain_numbers(domains: Blocks) -> list[int]:
    return [gpu // domains.unit for gpu in range(domains.world_size)]


class Scenario:
    """A job on a cluster. The last three arguments are measurements, if given."""

    def __init__(
        self,
        cost: CostModel,
        recovery: Recovery,
        saves: Saves,
        step_seconds: float | None = None,
        throughputs: Mapping[TeamCounts, float] | None = None,
        stepping_share: float = 1.0,
    ) -> None:
        self.cost, self.job, self.recovery = cost, cost.job, recovery
        self.saves = saves
        self.step_seconds = step_seconds or cost.step_seconds
        self._measured, self._stepping_share = throughputs or {}, stepping_share
        job = self.job
        # GPUs of a domain that do not make up a whole TP group are not part of the job.
        self.domains = Blocks(job.world_size, max(1, cost.hardware.domain_size // job.tp) * job.tp)
        self.topology = job.topology(_domain_numbers(self.domains))
        self.planner = Planner(cost, self.topology.block)
        self._boosted_planner = Planner(cost, self.topology.block, keeps_teams=True)
        self.fits = cost.fits(job.whole, job.teams)
        self.running = cache(self._running)
        self.layout = cache(self._layout)
        self._boost = cache(self._lowest_boost)

    @property
    def _shard_bytes(self) -> float:
        return mirror_bytes(self.job, self.job.whole, self.job.teams) / MIRROR_COPIES

    @cached_property
    def reconfigure_seconds(self) -> float:
        if self.recovery.reconfigure_seconds is not None:
            return self.recovery.reconfigure_seconds
        growth = self.job.world_size * _SECONDS_FOR_EACH_GPU
        return _ASSUMED_RECONFIGURE_SECONDS + growth + self._shard_bytes / _RESTORE_BYTES_A_SECOND

    @cached_property
    def steps_for_a_snapshot(self) -> float:
        """How long a node takes to send its second copies."""
        gpus = self.cost.hardware.gpus_per_node
        sent = gpus * self._shard_bytes * (self.job.world_size > gpus)
        return sent / (self.recovery.mirror_bandwidth * 1e9) / self.step_seconds

    @property
    def idle_slowdown(self) -> float:
        """A step with the mirror, over a stock one."""
        waiting = self.steps_for_a_snapshot / self.job.snapshot_interval
        return max(1 + self.recovery.ntp_overhead, waiting)

    def save_seconds(self, is_async: bool) -> float:
        """How long a save stalls training."""
        whole = self.recovery.checkpoint_seconds
        return min(whole, self.recovery.async_save_seconds) if is_async else whole

    @cached_property
    def spare_gpus(self) -> int:
        """What one spare has to be: whole nodes, with all that shares a scale-up domain's links."""
        job, hardware = self.job, self.cost.hardware
        bound = job.whole.ranks if job.whole.ranks <= hardware.domain_size else job.tp
        return min(lcm(hardware.gpus_per_node, bound), max(bound, job.world_size - job.spares))

    @property
    def after_one_loss(self) -> Damage:
        return placed(self.topology, {0, *range(self.topology.nominal_size, self.job.world_size)})

    def cluster(self) -> Cluster:
        return Cluster(self.topology, self.recovery.repack)

    def _layout(self, damage: Damage, shrinks: bool, boosts: bool = False) -> TeamCounts:
        """With NTP, or else with whole teams only."""
        if shrinks:
            return (self._boosted_planner if boosts else self.planner).teams(damage)
        job = self.job
        healthy = job.team_of(damage.healthy_degrees, False)._replace(build=damage.healthy_build)
        return self.without(job.teams - damage.healthy) if healthy == job.whole else ()

    def without(self, teams: int) -> TeamCounts:
        return layout_of([(self.job.whole, self.job.teams - teams)])

    def _lowest_boost(self, team: TeamShape, enabled: bool) -> Boost:
        highest = self.recovery.max_gpu_power if enabled else 1.0
        gpus = self.job.gpus_of(team)
        budget = max(gpus, self.job.team_gpus) * self.recovery.max_group_power
        return boost(self.cost.slowdown(team), [PowerRange(1.0, highest)] * gpus, budget)

    def _by_degree(self, team: TeamShape, boost: Boost) -> Pace:
        """As if a team's speed went with its GPUs."""
        job, pace = self.job, self.cost.pace(team)
        speed = team.degree / job.tp * (team.build.depth or job.pp) / job.pp * boost.speedup
        whole = self.cost.pace(job.whole)
        seconds = whole.round_seconds / (1.0 if boost.keeps_pace else min(1.0, speed))
        return pace._replace(round_seconds=seconds, fixed_seconds=0.0)

    def _running(self, layout: TeamCounts, boosted: bool = False) -> Operation:
        job, cost = self.job, self.cost
        if not cost.can_run(layout):
            return Operation(0.0, 0, 0.0, job.dp)
        boosts = {team: self._boost(team, boosted) for team, _ in layout}
        speedups = {team: b.speedup for team, b in boosts.items()}
        told = None
        if self.recovery.degraded_speed == "degree":
            told = {team: self._by_degree(team, each) for team, each in boosts.items()}
        step = cost.step(layout, speedups, told)
        throughput = step.samples / step.seconds / (job.global_batch / cost.step_seconds)
        if max(speedups.values()) == 1:
            throughput = self._measured.get(layout, throughput)

        def on_pace(team: TeamShape) -> int:
            count = cost.pace(team).faster(speedups[team]).count_within(cost.full_share_seconds)
            return min(count, job.microbatches * job.whole.replicas)

        return Operation(
            # As in `report`, a degraded layout earns nothing for outrunning the healthy one.
            min(1.0, throughput) * self._stepping_share,
            gpus=sum(job.gpus_of(team) * count for team, count in layout),
            power=sum(sum(boosts[team].limits) * count for team, count in layout),
            replicas_short=max(
                0, job.dp - sum(n * on_pace(t) for t, n in layout) // job.microbatches
            ),
        )


def paced(config: Config, scenario: Scenario) -> Config:
    """With a snapshot interval at which no step waits, unless it has its own."""
    steps = ceil(scenario.steps_for_a_snapshot)
    if steps <= 1 or "ntp-snapshot-interval" in config.flags:
        return config
    return replace(config, flags=config.flags | {"ntp-snapshot-interval": steps})
