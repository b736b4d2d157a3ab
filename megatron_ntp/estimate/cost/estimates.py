"""The cost model that `check`, `simulate` and `plan` share."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from math import sumprod
from typing import Any, NamedTuple

from megatron_ntp.estimate.config.hardware import Hardware, load_hardware
from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.estimate.cost import memory
from megatron_ntp.estimate.cost.timing import Timing
from megatron_ntp.estimate.failures.damage import Damage, placed
from megatron_ntp.layout import batch

type TeamCounts = tuple[tuple[TeamShape, int], ...]
"""Each kind of team at work and how many there are of it: hosts, then guests from the largest."""

_MOST_TEAMS_DEALT = 1024


class Step(NamedTuple):
    seconds: float
    samples: int


def layout_of(teams: Iterable[tuple[TeamShape, int]]) -> TeamCounts:
    counts: Counter[TeamShape] = Counter()
    for team, count in teams:
        if team.ranks and count:
            counts[team] += count
    return tuple(sorted(counts.items(), key=lambda i: (not i[0].guest, i[0]), reverse=True))


def layout_after(job: Job, damage: Damage, min_tp: int) -> TeamCounts:
    """Replicas below `min_tp` drop out, and without hosts nothing runs."""
    healthy = job.team_of(damage.healthy_degrees, guest=False)
    if healthy.degree < min_tp:
        return ()
    degraded = ((job.team_of(degrees, True, min_tp), count) for degrees, count in damage.degraded)
    return layout_of([(healthy, damage.healthy), *degraded])


def _scaled_down(teams: Sequence[int], nominal: int) -> tuple[tuple[int, ...], int]:
    """A job of the same proportions that is quick to deal to. Its damage is rounded up."""
    if nominal <= _MOST_TEAMS_DEALT:
        return tuple(teams), nominal
    dropped, *degraded = (
        -(-count * _MOST_TEAMS_DEALT // nominal) for count in (nominal - sum(teams), *teams[1:])
    )
    healthy = max(1, _MOST_TEAMS_DEALT - dropped - sum(degraded))
    return (healthy, *degraded), healthy + dropped + sum(degraded)


@lru_cache(maxsize=4096)
def _most_dealt(units: int, speeds: Sequence[float], teams: Sequence[int]) -> list[int]:
    """The most that a team of each speed gets."""
    each = [speed for speed, count in zip(speeds, teams, strict=True) for _ in range(count)]
    counts = iter(batch.deal(units, each))
    return [max(islice(counts, count)) for count in teams]


class CostModel:
    """A job's step and memory on any set of teams."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        self.job, self.hardware = job, hardware
        self.timing = cache(lambda team: Timing(job, hardware, team))
        self.gpu_bytes = cache(lambda team, count=1: memory.gpu_bytes(job, team, count))
        self._update = cache(lambda team, *counts: self.timing(team).update_seconds(*counts))
        self._full_share_seconds = self.team_seconds(job.whole, job.microbatches)
        self.step_seconds = self._full_share_seconds + self._update(job.whole, job.teams, (0, 0))

    def team_seconds(self, team: TeamShape, microbatches: int) -> float:
        """For this many microbatches on each of its replicas."""
        each, bubble = self.timing(team).pipeline
        return microbatches * each + bubble

    def slowdown(self, team: TeamShape) -> float:
        """How much longer than a whole team's its replicas take over a full share."""
        return self.team_seconds(team, self.job.microbatches) / self._full_share_seconds

    def speed(self, team: TeamShape) -> float:
        """Of its replicas on one microbatch, which a job measures. A whole team's is 1."""
        return self.timing(self.job.whole).pipeline[0] / self.timing(team).pipeline[0]

    def pace(self, team: TeamShape, speedup: float = 1.0) -> float:
        """The part of a full share that its replicas do while a whole team's do all of it."""
        each, bubble = self.timing(team).pipeline
        allowed = self._full_share_seconds * speedup
        return max((allowed - bubble) / each / self.job.microbatches, 1e-3)

    def dealt_pace(self, team: TeamShape, speedup: float = 1.0) -> float:
        """What a job's dealer takes that part to be, from the speed that it measures."""
        bubble = (self.job.pp - 1) / self.job.virtual_stages
        return batch.pace(self.speed(team) * speedup, self.job.microbatches, bubble)

    def step(
        self,
        layout: TeamCounts,
        speeds: Mapping[TeamShape, float] | None = None,
        speedups: Mapping[TeamShape, float] | None = None,
    ) -> Step:
        """A step under the job's batch policy.

        `speeds` are what the policy is told of replicas, and `speedups` what a power boost gives.
        """
        job = self.job
        teams, counts = zip(*layout, strict=True)
        rates = [
            team.replicas * (speeds[team] if speeds else self.dealt_pace(team)) for team in teams
        ]
        told = tuple(rate / rates[0] for rate in rates)
        # Microbatches are dealt to teams, in units that give each replica of a host one turn.
        unit, units = teams[0].replicas * job.quantum, job.microbatches // job.quantum
        if job.batch_policy == "shrink":
            dealt = batch.shrink(units, told)
            samples = job.micro_batch * unit * sumprod(dealt, counts)
        else:
            scaled, nominal = _scaled_down(counts, job.dp // teams[0].replicas)
            dealt, samples = _most_dealt(units * nominal, told, scaled), job.global_batch
        slowest = max(
            # Where a guest's share does not divide over its replicas, some of them run fillers.
            self.team_seconds(
                team, batch.share_of([share * unit], 0, team.replicas, 0, job.quantum).rounds
            )
            / (speedups[team] if speedups else 1)
            for team, share in zip(teams, dealt, strict=True)
        )
        copies = tuple(sum(job.copies(team)[i] * n for team, n in layout[1:]) for i in (0, 1))
        return Step(slowest + self._update(*layout[0], copies), int(samples))

    def fits(self, team: TeamShape, count: int = 1) -> bool:
        return self.gpu_bytes(team, count) <= self.hardware.memory_bytes

    def lowest_degree(self) -> int:
        """The narrowest replica that the flags allow and memory holds; TP if there is none."""
        degree = self.job.tp
        while degree > self.job.min_tp and self.fits(self.job.degraded_at(degree - 1)):
            degree -= 1
        return degree


@dataclass(frozen=True, kw_only=True)
class LossEstimate:
    """A job, healthy and after one lost GPU. Memory is that of the fullest rank.

    `guest_gpu_memory_bytes` is 0 when the loss makes no guest. When it leaves nothing that can
    run, `degraded_step_seconds` is None and every size after the loss is 0.
    """

    parameters: int
    team_gpus: int
    """Those that one lost GPU slows down."""
    step_seconds: float
    degraded_step_seconds: float | None
    activation_bytes: int
    gpu_memory_bytes: int
    host_gpu_memory_bytes: int
    guest_gpu_memory_bytes: int
    gpu_capacity_bytes: int
    mirror_bytes_per_rank: int
    fused_attention: bool
    """Whether the estimate took attention to be fused, as Transformer Engine's is by default."""


def estimate_loss(flags: Mapping[str, Any], world_size: int, hardware: str) -> LossEstimate:
    """What one lost GPU costs the job with these Megatron flags, under the exact batch policy."""
    job = Job.from_flags({**flags, "ntp_batch_policy": "exact"}, world_size)
    cost = CostModel(job, load_hardware(hardware).with_domain(flags.get("ntp_domain_size")))
    # Spares are not counted on.
    missing = {0, *range(job.world_size - job.spares, job.world_size)}
    layout = layout_after(job, placed(job.topology(), missing), job.min_tp)
    step = cost.step(layout) if layout else None
    return LossEstimate(
        parameters=job.model.parameters,
        team_gpus=job.team_gpus,
        step_seconds=cost.step_seconds,
        degraded_step_seconds=step.seconds if step else None,
        activation_bytes=int(memory.activation_bytes(job, job.whole)),
        gpu_memory_bytes=cost.gpu_bytes(job.whole, job.teams),
        host_gpu_memory_bytes=cost.gpu_bytes(*layout[0]) if layout else 0,
        guest_gpu_memory_bytes=max((cost.gpu_bytes(team) for team, _ in layout[1:]), default=0),
        gpu_capacity_bytes=cost.hardware.memory_bytes,
        mirror_bytes_per_rank=memory.mirror_bytes(job, *layout[0]) if layout else 0,
        fused_attention=job.model.fused_attention,
    )
