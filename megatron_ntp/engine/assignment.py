"""Assigns each step's microbatches to the teams by their speed, and to the ranks of each team."""

import itertools
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.trainer import Settings
from megatron_ntp.layout import batch
from megatron_ntp.layout.batch import Pace, Share, TeamSamples
from megatron_ntp.layout.cuts import Build
from megatron_ntp.layout.granularity import GROWTHS, Granularity

_WORTH_A_NEW_ASSIGNMENT = 0.03
"""A smaller change in a measured speed is taken for noise."""
_TRANSFERS_WORTH_ONE = 0.25
"""Likewise, in rounds."""
FORWARD_SHARE = 1 / 3
"""Of a microbatch's time."""


class Timing(NamedTuple):
    """One team's, in any unit of time."""

    round: float
    transfers: float = 0.0
    """What they add to a step."""

    def differs_from(self, other: "Timing") -> bool:
        """Both are in a healthy team's rounds."""
        is_other_pace = abs(1 - self.round / other.round) > _WORTH_A_NEW_ASSIGNMENT
        return is_other_pace or abs(self.transfers - other.transfers) > _TRANSFERS_WORTH_ONE


class _Team(NamedTuple):
    replicas: int
    granularity: Granularity
    bubble: float
    """The time that its pipeline takes to fill, in its own rounds."""
    window: float
    """The rounds behind which overlapped transfers can hide."""
    recomputing: float
    """The factor by which that lengthens a round."""
    work: float
    """The layers of its fullest stage, over the degree of its narrowest group."""


def _team(generation: Generation, settings: Settings, degrees: list[int], build: Build) -> _Team:
    cut = generation.topology.cut_of(build)
    virtual, group = settings.virtual_stages or 1, settings.microbatch_group
    if build.chunks:
        virtual, group = build.virtual_stages, None
    layers = cut.most_layers or 1
    granularity = Granularity.of(cut.depth, virtual > 1, group)
    return _Team(
        len(degrees) // generation.topology.cp,
        granularity,
        (cut.depth - 1) / virtual,
        granularity.window(virtual),
        1 + FORWARD_SHARE * min(1, build.recomputed * virtual / layers),
        layers / min(degrees),
    )


class Assigner:
    """The trainer's own batch arithmetic stays at the nominal DP; this shares out its result."""

    def __init__(self, generation: Generation, settings: Settings, policy: str) -> None:
        layout, topology = generation.layout, generation.topology
        self._settings, self.policy = settings, policy
        self._teams = [
            _team(generation, settings, [len(replica[0]) for replica in team], build)
            for team, build in zip(layout.teams, layout.builds, strict=True)
        ]
        self.growth = 0.0
        """Of the healthy teams' groups, once the assignment is refined."""
        self._has_masked_tokens = generation.has_masked_tokens
        self.team, self.teams = generation.team, len(self._teams)
        self.healthy_bubble, self.window = self._teams[0].bubble, self._teams[self.team].window
        self._healthy_teams, self._dp_rank = len(layout.healthy_teams), generation.dp_rank
        self._dp, self._cp = topology.dp // topology.cp, topology.cp
        self._timings = {0: [Timing(1.0)] * self._healthy_teams}
        """Of the teams that take part, by the first step that they hold for."""
        self.is_stock = len(layout.healthy) == topology.dp
        self.has_degraded_teams = bool(layout.degraded)
        self._share = cache(self._work_out_share)

    @property
    def granularity(self) -> Granularity:
        """This team's."""
        return self._teams[self.team].granularity

    def rounds_of_a_trial(self) -> float:
        """For the slowest team, in a healthy one's."""
        longest = max((each.granularity.least + each.bubble) * each.work for each in self._teams)
        return longest / self._teams[0].work

    def first_undrawn_step(self, finished: int) -> int:
        """The loaders draw ahead under the present assignment, at most a step for each batch."""
        steps = (n for n in itertools.count(finished + 1) if n not in self._settings.skipped_steps)
        return next(itertools.islice(steps, self._settings.batches_drawn_ahead, None))

    def refine_if_all_agree(self) -> None:
        """All healthy ranks call this, once some have trained and so know what the job needs.

        Longer groups in an interleaved pipeline need spare memory. Part of a microbatch gives
        stock's gradient only if all tokens count alike, as Megatron averages over each's own.
        """
        if self.granularity.least > 1:
            fits = (g for g in GROWTHS if device.has_room_for_peak(self.granularity.peak_factor(g)))
            vote = torch.tensor(next(fits, 0.0), device=device.current())
            dist.all_reduce(vote, dist.ReduceOp.MIN)
            self.refine(vote.item())
        elif not self._has_masked_tokens:
            self.refine(GROWTHS[-1])

    def refine(self, growth: float) -> None:
        """A degraded team has no history of its memory, so its groups grow by the least."""
        for number, team in enumerate(self._teams if growth else ()):
            own = growth if number < self._healthy_teams else GROWTHS[-1]
            self._teams[number] = team._replace(granularity=team.granularity.finer(own))
        self.growth = growth
        self._share.cache_clear()

    def admit(self, first_step: int) -> None:
        """Assign to the degraded teams too. Until measured, each is as its busiest rank's work."""
        self.revise(first_step, [Timing(each.work) for each in self._teams], has_backward=False)

    def revise(self, first_step: int, measured: Sequence[Timing], has_backward: bool) -> None:
        """Healthy teams count as equals. Without backward, recomputation has not been timed."""
        healthy = self._healthy_teams
        usual = statistics.median(each.round for each in measured[:healthy])
        timings = [Timing(1.0)] * healthy
        for team, (round_, transfers) in zip(
            self._teams[healthy:], measured[healthy:], strict=True
        ):
            factor = 1 if has_backward else team.recomputing
            timings.append(Timing(factor * round_ / usual, transfers / usual))
        before = self._timings[max(self._timings)]
        if len(before) < len(timings) or any(map(Timing.differs_from, before, timings)):
            self._timings[first_step] = timings

    def share(self, nominal: int, step: int) -> Share:
        """This rank's, in a step in which stock gives `nominal` microbatches to each replica."""
        if step in self._settings.skipped_steps and not self.is_stock:
            return Share((), nominal * self._dp)
        since = next(first for first in reversed(self._timings) if first <= step)
        parts = self._settings.microbatch_parts if self.growth else 1
        return self._share(nominal, since, self.policy, self._settings.micro_batch_size, parts)

    def evaluation_share(self, nominal: int, size: int) -> Share:
        """Only healthy teams evaluate, and always the whole batch."""
        return self._share(nominal, 0, "exact", size, 1)

    def _pace(self, number: int, timing: Timing) -> Pace:
        team, is_degraded = self._teams[number], number >= self._healthy_teams
        fixed = team.bubble * timing.round + timing.transfers
        return Pace(timing.round, fixed, team.replicas, team.granularity, is_degraded)

    def _work_out_share(
        self, nominal: int, since: int, policy: str, size: int, parts: int
    ) -> Share:
        if self.is_stock:
            replicas = self._teams[0].replicas
            share = batch.stock_share(nominal, self.team * replicas + self._dp_rank, self._dp, size)
            run, stride = replicas * size, self._dp * size
            return share._replace(
                of_team=TeamSamples(self.team * run, nominal * stride, run, stride)
            )
        paces = [*itertools.starmap(self._pace, enumerate(self._timings[since]))]
        counts = batch.counts_under(policy, nominal * self._dp, nominal, paces, parts)
        if any(each % 1 for each in counts):
            share = batch.share_by_samples(counts, self.team, size)
        else:
            whole = [*map(int, counts)]
            share = batch.share_of(whole, self.team, paces[self.team], self._dp_rank, size)
        ends = (int(size * sum(counts[:end])) for end in (self.team, self.team + 1))
        return share._replace(of_team=TeamSamples(*ends))

    def gradient_weight(self, nominal: int, share: Share) -> float:
        """For a rank that divides each loss by `nominal`, as in stock: its part of the mean."""
        return nominal / share.total / self._cp
