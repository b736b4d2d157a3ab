"""Passes through the model that count for nothing: a rehearsal, a check, or a count of tokens.

They run the script's own forward step, stay inside a team, and leave no trace in the next step.
"""

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.utils import unwrap_model

from megatron_ntp.compat import patches
from megatron_ntp.compat.mcore import routers, te_state
from megatron_ntp.compat.mcore.built_layers import without_dropout
from megatron_ntp.compat.mcore.cuda_graphs import CudaGraphs
from megatron_ntp.engine import scheduling
from megatron_ntp.engine.assignment import Assigner
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.trainer import Built, Data, ForwardStep, Loop, Report
from megatron_ntp.model.gpt import UnevenGPTModel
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


@contextmanager
def _generators_unchanged() -> Iterator[None]:
    python, arrays = random.getstate(), numpy.random.get_state()
    on_cpu, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    # Fused attention draws from these even without dropout.
    tracked = dict(get_cuda_rng_tracker().get_states())
    # With CUDA graphs these are live generators, which have to be wound back in place.
    live = {g: g.get_state() for g in tracked.values() if isinstance(g, torch.Generator)}
    yield
    get_cuda_rng_tracker().set_states(tracked)
    for generator, state in live.items():
        generator.set_state(state)
    random.setstate(python)
    numpy.random.set_state(arrays)
    torch.set_rng_state(on_cpu)
    torch.cuda.set_rng_state(on_device)


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    torch.cuda.manual_seed(seed)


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
        self.balance: GlobalBalance | None = None

    def figures(self) -> list[Figure]:
        place = self._generation.tp_rank, self._generation.degree
        return [*figures.of_model(self.chunks, *place), *self._loop.figures()]

    def first_position(self, tokens: int) -> int:
        """In the sequence, of the `tokens` that this rank has between two layers."""
        is_split = unwrap_model(self.chunks[0]).config.sequence_parallel
        return self._generation.tp_rank * tokens if is_split else 0

    def real_tokens(self, tokens: int) -> int:
        """How many of those are not padding."""
        if not isinstance(model := unwrap_model(self.chunks[0]), UnevenGPTModel):
            return tokens
        return min(max(model.padding.tokens - self.first_position(tokens), 0), tokens)

    def sample_microbatch(self) -> Any:
        with _generators_unchanged():
            return self._loop.sample_microbatch()

    @patches.handles("RerunStateMachine.validate_result")
    def pass_no_verdict(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A NaN or a spike here says nothing of the job."""

    @contextmanager
    def _leaving_no_trace(self, rounds: int, needs_memory: bool, **options: Any) -> Iterator[None]:
        options |= scheduling.options_for(rounds, self._assigner.granularity) | _NOTHING_SHARED
        options["finalize_model_grads_func"] = lambda *args, **kwargs: None
        with ExitStack() as stack:
            if self._graphs:
                stack.enter_context(self._graphs.bypassed(self.chunks, frees_memory=needs_memory))
            stack.enter_context(
                scheduling.overriding(scheduling.configs_of(self.chunks), **options)
            )
            stack.enter_context(patches.handled_by(self))
            stack.enter_context(_generators_unchanged())
            stack.enter_context(figures.unchanged(self.figures))
            stack.enter_context(te_state.scales_unchanged(self.chunks))
            stack.callback(setattr, Trials, "is_running", False)
            Trials.is_running = True
            for model in unwrap_model(list(self.chunks)):
                if isinstance(model, UnevenGPTModel):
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

    @contextmanager
    def one_microbatch(
        self, forward_step: ForwardStep, data: Data, microbatch: Any, is_rehearsal: bool = False
    ) -> Iterator[list[Report]]:
        """Forward and backward, the same on every team. A rehearsal keeps its dropout's kernels.

        An interleaved pipeline repeats the microbatch as often as its schedule needs. In the
        block, each parameter's `main_grad` has this rank's own gradient.
        """
        rounds, config = self._assigner.granularity.least, self.chunks[0].config
        factor = 1 if config.calculate_per_token_loss else rounds / self._loop.microbatches()
        factor /= _FP16_HEADROOM if config.fp16 else 1
        scale = scheduling.scaling_like_stock(self._optimizer.scale_loss, factor)
        with ExitStack() as stack:
            options = {"grad_scale_func": scale} | ({} if is_rehearsal else _NOTHING_RANDOM)
            stack.enter_context(self._leaving_no_trace(rounds, needs_memory=True, **options))
            if not is_rehearsal:
                stack.enter_context(without_dropout(m for c in self.chunks for m in c.modules()))
                _seed_global_generators(self._loop.iteration())
            if self.balance:
                stack.enter_context(self.balance.alone())
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
                stack.enter_context(chunk.no_sync())
            copies = scheduling.map_data(
                lambda _: map(copy.deepcopy, itertools.repeat(microbatch)), data
            )
            yield self._run(forward_step, copies, rounds, backward=True)
