"""Passes through the model that count for nothing: a rehearsal, a check, a replay, a count.

They run the script's own forward step, stay inside a team, and leave no trace in the next step.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.utils import unwrap_model

from megatron_ntp.compat import patches
from megatron_ntp.compat.mcore import ddp, routers, te_state
from megatron_ntp.compat.mcore.built_layers import without_dropout
from megatron_ntp.compat.mcore.cuda_graphs import CudaGraphs
from megatron_ntp.engine import generators, scheduling
from megatron_ntp.engine.assignment import Assigner
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.trainer import Built, Data, ForwardStep, Loop, Report
from megatron_ntp.layout.batch import TeamSamples
from megatron_ntp.model.language_model import UnevenModel
from megatron_ntp.reshard import figures
from megatron_ntp.reshard.balance import GlobalBalance
from megatron_ntp.reshard.figures import Figure

_NOTHING_RANDOM = {
    "attention_dropout": 0.0,
    "moe_input_jitter_eps": None,
    "moe_router_force_load_balancing": False,
    "moe_router_force_biased": None,
}
_NOTHING_SHARED = dict.fromkeys(["timers", "no_sync_func", "grad_sync_func", "param_sync_func"])
_FP16_HEADROOM = 16
"""The loss scale is kept just below an overflow, which must not strike only one of two teams."""


class Trials:
    is_running = False
    """In this process."""

    def __init__(
        self,
        generation: Generation,
        loop: Loop,
        assigner: Assigner,
        built: Built,
        graphs: CudaGraphs | None,
    ) -> None:
        self._generation, self._loop, self._assigner = generation, loop, assigner
        self.chunks, self._optimizer, self._graphs = built.chunks, built.optimizer, graphs
        self._configs = scheduling.configs_of_layers(built.chunks)
        self.balance: GlobalBalance | None = None
        self.losses: list[torch.Tensor] = []
        """Those that the script has shown Megatron's checks in the last pass."""

    def figures(self) -> list[Figure]:
        place = self._generation.tp_rank, self._generation.degree
        return [*figures.of_model(self.chunks, *place), *self._loop.figures()]

    def first_position(self, tokens: int) -> int:
        """In the sequence, of the `tokens` that this rank has between two layers."""
        is_split = unwrap_model(self.chunks[0]).config.sequence_parallel
        return self._generation.tp_rank * tokens if is_split else 0

    def real_tokens(self, tokens: int) -> int:
        """How many of those are not padding."""
        if not isinstance(model := unwrap_model(self.chunks[0]), UnevenModel):
            return tokens
        return min(max(model.padding.tokens - self.first_position(tokens), 0), tokens)

    def sample_microbatch(self, first: int | None = None) -> Any:
        """By default, the next step's first."""
        with generators.unchanged():
            return self._loop.read_microbatch(self._loop.samples() if first is None else first)

    @patches.handles("RerunStateMachine.validate_result")
    def pass_no_verdict(
        self,
        stock: Callable[..., None],
        machine: Any,
        result: Any,
        rejection_func: Any,
        message: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """A NaN or a spike here ends nothing."""
        if "loss" in message.lower():
            self.losses.append(result.detach())

    @contextmanager
    def _leaving_no_trace(self, rounds: int, needs_memory: bool, **options: Any) -> Iterator[None]:
        options |= scheduling.options_for(rounds, self._assigner.granularity) | _NOTHING_SHARED
        options["finalize_model_grads_func"] = lambda *args, **kwargs: None
        with ExitStack() as stack:
            if self._graphs:
                stack.enter_context(self._graphs.bypassed(self.chunks, frees_memory=needs_memory))
            stack.enter_context(scheduling.overriding(self._configs, **options))
            stack.enter_context(patches.handled_by(self))
            stack.enter_context(generators.unchanged())
            stack.enter_context(figures.unchanged(self.figures))
            stack.enter_context(te_state.scales_unchanged(self.chunks))
            stack.callback(setattr, Trials, "is_running", False)
            Trials.is_running, self.losses = True, []
            for model in unwrap_model(list(self.chunks)):
                if isinstance(model, UnevenModel):
                    model.is_filler = False
            yield
            routers.forget_step(self.chunks)

    def _run(
        self, forward_step: ForwardStep, data: Data, rounds: int, backward: bool
    ) -> list[Report]:
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=list(self.chunks),
            num_microbatches=rounds,
            forward_only=not backward,
            **scheduling.shapes_between_stages(self.chunks, self._loop.settings),
        )

    def forward(self, forward_step: ForwardStep, data: Data, rounds: int) -> None:
        with self._leaving_no_trace(rounds, needs_memory=False), torch.no_grad():
            self._run(forward_step, data, rounds, backward=False)

    def one_microbatch(
        self, forward_step: ForwardStep, data: Data, microbatch: Any, is_rehearsal: bool = False
    ) -> AbstractContextManager[list[Report]]:
        """Forward and backward, the same on every team. A rehearsal keeps its dropout's kernels.

        An interleaved pipeline repeats the microbatch as often as its schedule needs. In the
        block, each parameter's `main_grad` has this rank's own gradient.
        """
        copies = scheduling.map_data(
            lambda _: map(copy.deepcopy, itertools.repeat(microbatch)), data
        )
        return self._with_gradients(forward_step, copies, self.repeats, is_rehearsal)

    @property
    def repeats(self) -> int:
        return self._assigner.granularity.least

    def replay(self, forward_step: ForwardStep, data: Data, samples: TeamSamples) -> float:
        """Runs another team's samples as a step would. Returns the norm, as a reading has it."""
        generation, size = self._generation, self._loop.settings.micro_batch_size
        starts = samples.microbatches(size) or [samples.first]  # a team may have only fillers
        replicas = len(generation.team_degrees) // generation.topology.cp
        rounds = self._assigner.granularity.round_up(-(-len(starts) // replicas))
        own = [starts[(n * replicas + generation.dp_rank) % len(starts)] for n in range(rounds)]
        # In Megatron's wrapper, reading them counts as a wait for data.
        data = scheduling.map_data(
            lambda _: RerunDataIterator(map(self.sample_microbatch, own)), data
        )
        with self._with_gradients(forward_step, data, rounds, is_random=True):
            norms = [
                torch.linalg.vector_norm(each.grad_data) for each, _ in ddp.buckets(self.chunks)
            ]
            norm = math.hypot(*map(float, norms))
        return norm * self._headroom() * self._loop.microbatches() / rounds

    def _headroom(self) -> int:
        return _FP16_HEADROOM if self.chunks[0].config.fp16 else 1

    @contextmanager
    def _with_gradients(
        self, forward_step: ForwardStep, data: Data, rounds: int, is_random: bool
    ) -> Iterator[list[Report]]:
        is_per_token = self.chunks[0].config.calculate_per_token_loss
        factor = (1 if is_per_token else rounds / self._loop.microbatches()) / self._headroom()
        scale = scheduling.scaling_like_stock(self._optimizer.scale_loss, factor)
        with ExitStack() as stack:
            options = {"grad_scale_func": scale} | ({} if is_random else _NOTHING_RANDOM)
            stack.enter_context(self._leaving_no_trace(rounds, needs_memory=True, **options))
            if not is_random:
                stack.enter_context(without_dropout(m for c in self.chunks for m in c.modules()))
                generators.seed_global_ones(self._loop.iteration())
            if self.balance:
                stack.enter_context(self.balance.alone())
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
                stack.enter_context(chunk.no_sync())
            yield self._run(forward_step, data, rounds, backward=True)
