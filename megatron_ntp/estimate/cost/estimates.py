"""The cost model: a step's time and each rank's memory, on any set of teams."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice
from operator import mul
from typing import NamedTuple

from megatron_ntp.estimate.config.hardware import Hardware
from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.estimate.cost import memory
from megatron_ntp.estimate.cost.teams import TeamCounts
from megatron_ntp.estimate.cost.timing import Timing
from megatron_ntp.layout import batch
from megatron_ntp.layout.batch import Pace
from megatron_ntp.layout.granularity import GROWTHS, Granularity

_MOST_TEAMS_ASSIGNED = 1024
_WITH_ANOTHER_FORWARD_PASS = 4 / 3


class StepCost(NamedTuple):
    seconds: float
    samples: int


def _scaled_down(teams: Sequence[int], nominal: int) -> tuple[tuple[int, ...], int]:
    """A job of the same proportions that is quick to plan for. Its damage is rounded up."""
    if nominal <= _MOST_TEAMS_ASSIGNED:
        return tuple(teams), nominal
    dropped, *degraded = (
        -(-count * _MOST_TEAMS_ASSIGNED // nominal) for count in (nominal - sum(teams), *teams[1:])
    )
    healthy = max(1, _MOST_TEAMS_ASSIGNED - dropped - sum(degraded))
    return (healthy, *degraded), healthy + dropped + sum(degraded)


@lru_cache(maxsize=4096)
def _most_assigned(
    policy: str, total: int, full: int, paces: Sequence[Pace], teams: Sequence[int], samples: int
) -> tuple[list[batch.Count], bool]:
    """The most that a team of each pace gets, and whether all get the whole batch between them."""
    each = [pace for pace, count in zip(paces, teams, strict=True) for _ in range(count)]
    counts = iter(assigned := batch.counts_under(policy, total, full, each, samples))
    return [max(islice(counts, count)) for count in teams], sum(assigned) == total


class CostModel:
    def __init__(self, job: Job, hardware: Hardware) -> None:
        self.job, self.hardware = job, hardware
        self._run_by = cache(job.run_by)
        self.timing = cache(lambda team: Timing(self._run_by(team), hardware, team))
        self.gpu_bytes = cache(self._gpu_bytes)
        self.pace = cache(self._pace)
        self._copies = cache(job.copies)
        self._growth = cache(self._growth_of_groups)
        self._update = cache(lambda team, *counts: self.timing(team).update_seconds(*counts))
        each, bubble = self.timing(job.whole).pipeline
        self.full_share_seconds = job.microbatches * each + bubble
        self.step_seconds = self.full_share_seconds + self._update(job.whole, job.teams, (0, 0))

    def _gpu_bytes(self, team: TeamShape, count: int = 1, copies: Sequence[float] = (0, 0)) -> int:
        return memory.gpu_bytes(self._run_by(team), team, count, copies)

    def _pace(self, team: TeamShape) -> Pace:
        timing = self.timing(team)
        each, bubble = timing.pipeline
        fixed = bubble + (timing.reshard_seconds() if team.is_degraded else 0)
        granularity = self._run_by(team).granularity
        return Pace(each, fixed, team.replicas, granularity, team.is_degraded)

    def slowdown(self, team: TeamShape) -> float:
        """How much longer than a whole team it takes, over the share of the replicas that it has.

        A team that is cut anew has no such replicas, and stands for them all.
        """
        replicas = self.job.whole.replicas if team.build.chunks else team.replicas
        return self.pace(team).seconds(self.job.microbatches * replicas) / self.full_share_seconds

    def _degraded_copies(self, layout: TeamCounts) -> tuple[float, ...]:
        return tuple(sum(self._copies(team)[i] * n for team, n in layout[1:]) for i in (0, 1))

    def step(
        self,
        layout: TeamCounts,
        speedups: Mapping[TeamShape, float] | None = None,
        told: Mapping[TeamShape, Pace] | None = None,
    ) -> StepCost:
        """A step under the job's batch policy.

        `speedups` are what a power boost gives, and `told` what the policy takes the paces to be.
        """
        job = self.job
        teams, counts = zip(*layout, strict=True)
        update = self._update(*layout[0], self._degraded_copies(layout))
        growth = self._growth(*layout[0])

        def in_step(pace: Pace) -> Pace:
            granularity = pace.granularity
            if growth:
                granularity = granularity.finer(GROWTHS[-1] if pace.is_degraded else growth)
            return pace._replace(fixed_seconds=pace.fixed_seconds + update, granularity=granularity)

        paces = [in_step(self.pace(t).faster(speedups[t] if speedups else 1)) for t in teams]
        believed = tuple(in_step(told[team]) for team in teams) if told else tuple(paces)
        unit, full = teams[0].replicas, job.microbatches
        scaled, nominal = _scaled_down(counts, job.dp // unit)
        assigned, is_whole = _most_assigned(
            job.batch_policy, full * nominal * unit, full, believed, scaled, job.samples_to_assign
        )
        samples = (
            job.global_batch if is_whole else job.micro_batch * sum(map(mul, assigned, counts))
        )
        slowest = max(map(Pace.seconds, paces, assigned)) - update
        is_stock = counts[0] * unit == job.dp
        if job.balances_globally and job.batch_policy == "exact" and not is_stock:
            slowest *= _WITH_ANOTHER_FORWARD_PASS
        return StepCost(slowest + update, int(samples))

    def seconds_a_batch(self, layout: TeamCounts) -> float:
        """For as many samples as a whole job's step has. Infinite if they cannot be shared out."""
        try:
            step = self.step(layout)
        except ValueError:
            return float("inf")
        return step.seconds * self.job.global_batch / step.samples

    def throughput(self, layout: TeamCounts) -> float:
        """Over a whole job's. As in `report`, outrunning that earns nothing."""
        return min(1.0, self.step_seconds / self.seconds_a_batch(layout))

    def _growth_of_groups(self, healthy: TeamShape, count: int) -> float:
        """By the rule of `engine/assignment.py`."""
        granularity: Granularity = self.pace(healthy).granularity
        if granularity.least == 1:
            return GROWTHS[-1]
        free = self.hardware.memory_bytes - self.gpu_bytes(healthy, count)
        room = 1 + free / memory.activation_bytes(self._run_by(healthy), healthy)
        return next((each for each in GROWTHS if granularity.peak_factor(each) <= room), 0.0)

    def fits(self, team: TeamShape, count: int = 1) -> bool:
        return self.gpu_bytes(team, count) <= self.hardware.memory_bytes

    def healthy_bytes(self, layout: TeamCounts) -> int:
        return self.gpu_bytes(*layout[0], self._degraded_copies(layout))

    def can_run(self, layout: TeamCounts) -> bool:
        """Fewer healthy teams each hold more optimizer state, and out of memory they end the job.

        A job that is estimated to overflow even when whole is not judged by its memory.
        """
        if not layout:
            return False
        fits = self.healthy_bytes(layout) <= self.hardware.memory_bytes
        return fits or not self.fits(self.job.whole, self.job.teams)
