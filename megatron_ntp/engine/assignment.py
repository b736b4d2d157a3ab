"""Assigns each step's microbatches to the teams by their speed, and to the ranks of each team."""

import itertools
import statistics
from collections.abc import Sequence
from functools import cache

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.trainer import Settings
from megatron_ntp.layout import batch
from megatron_ntp.layout.batch import Share, TeamSamples
from megatron_ntp.layout.granularity import Granularity

_WORTH_A_NEW_ASSIGNMENT = 0.03
"""A smaller change in a measured speed is taken for noise."""


class Assigner:
    """The trainer's own batch arithmetic stays at the nominal DP; this shares out its result."""

    def __init__(self, generation: Generation, settings: Settings, policy: str) -> None:
        layout, topology = generation.layout, generation.topology
        self._settings, self.policy = settings, policy
        is_interleaved = bool(settings.virtual_stages)
        self.granularity = Granularity.of(topology.pp, is_interleaved, settings.microbatch_group)
        self.is_refined = False
        self._has_masked_tokens = generation.has_masked_tokens
        self.bubble = (topology.pp - 1) / (settings.virtual_stages or 1)
        """The time that a pipeline takes to fill, in microbatches."""
        self.team, self.teams = generation.team, len(layout.teams)
        self._healthy_teams, self._dp_rank = len(layout.healthy_teams), generation.dp_rank
        self._dp_sizes = [len(team) // topology.cp for team in layout.teams]
        self._dp, self._cp = topology.dp // topology.cp, topology.cp
        self._speeds = {0: [1.0] * self._healthy_teams}
        """Of the teams that take part, by the first step that they hold for."""
        self._degrees = [min(len(replica[0]) for replica in team) for team in layout.teams]
        self.is_stock = len(layout.healthy) == topology.dp
        self.has_degraded_teams = bool(layout.degraded)
        self._share = cache(self._work_out_share)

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
            # Twice the growth, as a degraded replica has more activations and no history.
            growth = self.granularity.finer().longest_group / self.granularity.group - 1
            vote = torch.tensor(int(device.has_room_for_peak(1 + 2 * growth)))
            dist.all_reduce(vote := vote.to(device.current()), dist.ReduceOp.MIN)
            if vote:
                self.refine()
        elif not self._has_masked_tokens:
            self.refine()

    def refine(self) -> None:
        self.granularity, self.is_refined = self.granularity.finer(), True
        self._share.cache_clear()

    def admit(self, first_step: int) -> None:
        """Assign to the degraded teams too. Until measured, each is as its narrowest group."""
        self.revise(first_step, [1 / degree for degree in self._degrees])

    def revise(self, first_step: int, seconds: Sequence[float]) -> None:
        """Take the time that each team needs for a microbatch. Healthy teams count as equals."""
        healthy = self._healthy_teams
        usual = statistics.median(seconds[:healthy])
        speeds = [1.0] * healthy + [usual / each for each in seconds[healthy:]]
        pairs = itertools.zip_longest(self._speeds[max(self._speeds)], speeds, fillvalue=0.0)
        if any(abs(1 - before / now) > _WORTH_A_NEW_ASSIGNMENT for before, now in pairs):
            self._speeds[first_step] = speeds

    def share(self, nominal: int, step: int) -> Share:
        """This rank's, in a step in which stock gives `nominal` microbatches to each replica."""
        if step in self._settings.skipped_steps and not self.is_stock:
            return Share((), nominal * self._dp)
        since = next(first for first in reversed(self._speeds) if first <= step)
        parts = self._settings.microbatch_parts if self.is_refined else 1
        return self._share(nominal, since, self.policy, self._settings.micro_batch_size, parts)

    def evaluation_share(self, nominal: int, size: int) -> Share:
        """Only healthy teams evaluate, and always the whole batch."""
        return self._share(nominal, 0, "exact", size, 1)

    def _work_out_share(
        self, nominal: int, since: int, policy: str, size: int, parts: int
    ) -> Share:
        replicas, dp_size = self._dp_sizes[0], self._dp_sizes[self.team]
        if self.is_stock:
            share = batch.stock_share(nominal, self.team * dp_size + self._dp_rank, self._dp, size)
            run, stride = dp_size * size, self._dp * size
            return share._replace(
                of_team=TeamSamples(self.team * run, nominal * stride, run, stride)
            )
        speeds = [
            batch.pace(speed, nominal, self.bubble) * team_size / replicas
            for speed, team_size in zip(self._speeds[since], self._dp_sizes, strict=False)
        ]
        # In turns, each of which is a microbatch for every replica of a healthy team.
        total = nominal * self._dp // replicas
        turns = batch.counts_under(
            policy, total, nominal, speeds, self.granularity, self.bubble, parts
        )
        if any(each % 1 for each in turns):
            share = batch.share_by_samples(turns, self.team, size)
        else:
            counts = [int(each) * replicas for each in turns]
            share = batch.share_of(
                counts, self.team, dp_size, self._dp_rank, size, self.granularity
            )
        ends = (int(size * replicas * sum(turns[:end])) for end in (self.team, self.team + 1))
        return share._replace(of_team=TeamSamples(*ends))

    def gradient_weight(self, nominal: int, share: Share) -> float:
        """For a rank that divides each loss by `nominal`, as in stock: its part of the mean."""
        return nominal / share.total / self._cp
