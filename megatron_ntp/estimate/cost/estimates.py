"""The cost model that `check`, `simulate` and `plan` share."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice
from math import ceil
from operator import mul
from typing import Any, NamedTuple

from megatron_ntp.estimate.config.hardware import Hardware
from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.estimate.cost import memory
from megatron_ntp.estimate.cost.teams import TeamCounts
from megatron_ntp.estimate.cost.timing import Timing
from megatron_ntp.layout import batch
from megatron_ntp.layout.granularity import Granularity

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
    policy: str, total: int, full: int, speeds: Sequence[float], teams: Sequence[int], *rules: Any
) -> tuple[list[batch.Count], bool]:
    """The most that a team of each speed gets, and whether all get the whole batch between them."""
    each = [speed for speed, count in zip(speeds, teams, strict=True) for _ in range(count)]
    counts = iter(assigned := batch.counts_under(policy, total, full, each, *rules))
    return [max(islice(counts, count)) for count in teams], sum(assigned) == total


class CostModel:
    """A job's step and memory on any set of teams."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        self.job, self.hardware = job, hardware
        self._bubble = (job.pp - 1) / job.virtual_stages
        self.timing = cache(lambda team: Timing(job, hardware, team))
        self.gpu_bytes = cache(lambda team, count=1: memory.gpu_bytes(job, team, count))
        self._update = cache(lambda team, *counts: self.timing(team).update_seconds(*counts))
        self._full_share_seconds = self.team_seconds(job.whole, job.microbatches)
        self.step_seconds = self._full_share_seconds + self._update(job.whole, job.teams, (0, 0))

    def team_seconds(self, team: TeamShape, microbatches: float) -> float:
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

    def assigned_pace(self, team: TeamShape, speedup: float = 1.0) -> float:
        """What a job's assignment takes that part to be, from the speed that it measures."""
        return batch.pace(self.speed(team) * speedup, self.job.microbatches, self._bubble)

    def step(
        self,
        layout: TeamCounts,
        speeds: Mapping[TeamShape, float] | None = None,
        speedups: Mapping[TeamShape, float] | None = None,
    ) -> StepCost:
        """A step under the job's batch policy.

        `speeds` are what the policy is told of replicas, and `speedups` what a power boost gives.
        """
        job = self.job
        teams, counts = zip(*layout, strict=True)
        rates = [
            team.replicas * (speeds[team] if speeds else self.assigned_pace(team)) for team in teams
        ]
        told = tuple(rate / rates[0] for rate in rates)
        # Microbatches are assigned to teams, in units that give each healthy replica one turn.
        unit, full, granularity = teams[0].replicas, job.microbatches, self._granularity(*layout[0])
        scaled, nominal = _scaled_down(counts, job.dp // unit)
        rules = granularity, self._bubble, job.samples_to_assign
        assigned, is_whole = _most_assigned(
            job.batch_policy, full * nominal, full, told, scaled, *rules
        )
        samples = (
            job.global_batch
            if is_whole
            else job.micro_batch * unit * sum(map(mul, assigned, counts))
        )

        def work(team: TeamShape, turns: batch.Count) -> float:
            # Where a team's share does not divide over its replicas, some of them run fillers.
            rounds = granularity.round_up(ceil(turns * unit / team.replicas))
            return batch.work(turns) if turns % 1 else rounds

        slowest = max(
            self.team_seconds(team, work(team, turns)) / (speedups[team] if speedups else 1)
            for team, turns in zip(teams, assigned, strict=True)
        )
        is_stock = (teams, counts) == ((job.whole,), (job.teams,))
        if job.balances_globally and job.batch_policy == "exact" and not is_stock:
            slowest *= _WITH_ANOTHER_FORWARD_PASS
        copies = tuple(sum(job.copies(team)[i] * n for team, n in layout[1:]) for i in (0, 1))
        return StepCost(slowest + self._update(*layout[0], copies), int(samples))

    def _granularity(self, healthy: TeamShape, count: int) -> Granularity:
        """By the rule of `engine/assignment.py`."""
        granularity = self.job.granularity
        growth = 2 * (granularity.finer().longest_group / granularity.group - 1)
        more = growth and growth * memory.activation_bytes(self.job, healthy)
        has_room = self.gpu_bytes(healthy, count) + more <= self.hardware.memory_bytes
        return granularity.finer() if has_room else granularity

    def fits(self, team: TeamShape, count: int = 1) -> bool:
        return self.gpu_bytes(team, count) <= self.hardware.memory_bytes

    def can_run(self, layout: TeamCounts) -> bool:
        """Fewer healthy teams each hold more optimizer state, and out of memory they end the job.

        A job that is estimated to overflow even when whole is not judged by its memory.
        """
        if not layout:
            return False
        return self.fits(*layout[0]) or not self.fits(self.job.whole, self.job.teams)

    def lowest_degree(self) -> int:
        """The narrowest replica that the flags allow and memory holds; TP if there is none."""
        degree = self.job.tp
        while degree > self.job.min_tp and self.fits(self.job.degraded_at(degree - 1)):
            degree -= 1
        return degree
