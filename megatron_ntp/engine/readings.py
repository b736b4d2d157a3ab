"""Takes each step's readings, by which the coordinator finds wrong and slow GPUs."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from megatron_ntp.compat.comm.waits import BusyTime
from megatron_ntp.compat.mcore import ddp
from megatron_ntp.compat.patches import handles
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.trainer import StepOutcome
from megatron_ntp.layout.batch import TeamSamples
from megatron_ntp.protocol.messages import Commit, Measured, Reading, Rejection

_NORM_CHECK = "found NaN in local grad norm"


class Readings:
    """A handler of patches. It changes nothing that is computed."""

    def __init__(self, generation: Generation) -> None:
        self._generation, rank = generation, generation.link.rank
        layout = generation.layout
        alike = set(layout.active_ranks) - set(layout.healthy_ranks)
        alike = alike if generation.is_degraded else set(layout.healthy_ranks)
        self._on_this_agent = sum(
            generation.agent_of(r) == generation.agent_of(rank) for r in alike
        )
        self._norms: list[torch.Tensor] = []
        self._losses: list[torch.Tensor] = []
        self._rejected: Rejection | None = None
        self.weight = 0.0
        """This rank's share of the step that is being measured, over stock's."""

    def watch_reductions(self, chunks: ddp.Chunks) -> None:
        if not ddp.checks_norms(chunks):
            ddp.before_each_reduction(chunks, self._take_norms)

    def take_final_norms(self, chunks: ddp.Chunks) -> None:
        """On a rank that reduces nothing."""
        if not ddp.checks_norms(chunks):
            self._take_norms([bucket.grad_data for bucket, _ in ddp.buckets(chunks)])

    def _take_norms(self, gradients: list[torch.Tensor]) -> None:
        self._norms += [torch.linalg.vector_norm(each) for each in gradients]

    @handles("RerunStateMachine.validate_result")
    def validate_result(
        self,
        stock: Callable[..., None],
        machine: Any,
        result: Any,
        rejection_func: Callable[[Any], Any],
        message: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("fatal", True):
            self._norms += [result] * message.startswith(_NORM_CHECK)
            return stock(machine, result, rejection_func, message, *args, **kwargs)
        is_loss = "loss" in message.lower()
        self._losses += [result.detach()] if is_loss else []

        def rejects(value: Any) -> Any:
            if is_rejected := rejection_func(value):
                self._rejected = "loss" if is_loss else self._rejected or "gradients"
            return is_rejected

        stock(machine, result, rejects, message, *args, **kwargs)

    def measure(
        self, step: Callable[[], StepOutcome], iteration: int, samples: TeamSamples
    ) -> StepOutcome:
        generation, link = self._generation, self._generation.link
        self._norms, self._losses, self._rejected, self.weight = [], [], None, 0.0
        commit = link.latest_in(generation.number, Commit)
        is_timed = commit and iteration in range(*commit.timed) and not generation.is_degraded
        with BusyTime() if is_timed else nullcontext() as busy:
            outcome = step()
        if generation.is_over:
            return outcome
        reading = reading_of(link.rank, self._norm(), self._losses)
        if outcome.is_skipped:  # fp16's overflows are no news
            reading.rejected = None
        elif not (reading.rejected or math.isfinite(outcome.grad_norm or 0.0)):
            reading.rejected = "shared NaN"
        reading.rejected = reading.rejected or self._rejected
        reading.busy_seconds = busy.seconds() if busy else None
        reading.samples = samples if link.rank == generation.team_ranks[0] else None
        role = generation.is_degraded, self._on_this_agent
        link.send(Measured(generation.number, iteration, *role, [reading]))
        return outcome

    def _norm(self) -> float | None:
        if not (self._norms and self.weight):
            return None
        return float(torch.stack([n.float() for n in self._norms]).norm()) / self.weight


def reading_of(rank: int, norm: float | None, losses: list[torch.Tensor]) -> Reading:
    numbers = [*map(float, losses), norm or 0.0]
    if not all(map(math.isfinite, numbers)):
        return Reading(rank, None, rejected="own NaN")
    return Reading(rank, norm, max(numbers[:-1], default=None))
