"""One generation of a trainer's loop: what it does alike on a healthy and on a degraded rank."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, redirect_stdout, suppress
from functools import partial
from typing import Any

import pynvml
import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
from megatron.core.ssm.mamba_layer import MambaLayer
from megatron.core.transformer import TransformerLayer
from megatron.core.utils import unwrap_model

from megatron_ntp.compat import run_config
from megatron_ntp.compat.mcore import names
from megatron_ntp.compat.patches import handled_by, handles
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.trainer import (
    Built,
    Data,
    ForwardStep,
    Hooks,
    LoopState,
    ModelBuilder,
    Schedule,
    Settings,
    StepOutcome,
)
from megatron_ntp.features import supported
from megatron_ntp.features import table as features
from megatron_ntp.layout.job import samples_to_assign
from megatron_ntp.reshard.figures import Figure, Kind
from megatron_ntp.trainers.common import callbacks, stages
from megatron_ntp.trainers.common.data import DataFeed
from megatron_ntp.trainers.common.launch import Launch

_BATCHES_PREFETCHED_BY_A_WORKER = 2
_LOSSES, _IS_SKIPPED, _GRAD_NORM, _ZERO_GRADIENTS = 0, 1, 5, 6
"""In what `train_step` returns."""


def _settings(args: Namespace, has_step_callbacks: bool) -> Settings:
    prefetched = getattr(args, "prefetch_factor", None) or _BATCHES_PREFETCHED_BY_A_WORKER
    return Settings(
        seed=args.seed,
        micro_batch_size=args.micro_batch_size,
        seq_length=args.seq_length,
        packs_sequences=supported.packs_sequences(args),
        sequence_parallel=args.sequence_parallel,
        has_experts=bool(args.num_experts),
        virtual_stages=args.virtual_pipeline_model_parallel_size,
        microbatch_group=args.microbatch_group_size_per_vp_stage,
        microbatch_parts=samples_to_assign(vars(args)),
        batches_drawn_ahead=prefetched * args.num_workers,
        skipped_steps=frozenset(args.iterations_to_skip or ()),
        cuda_graphs=args.cuda_graph_impl if supported.has_cuda_graphs(args) else None,
        has_other_teams_in_graphs=supported.has_other_teams_in_graphs(args),
        plans_passes=supported.plans_passes(args),
        gathers_in_fp8=bool(args.fp8_param_gather),
        has_step_callbacks=has_step_callbacks,
    )


def _has_own_config(of_models: list[Any], module: Any) -> bool:
    """As a hybrid's layers have."""
    is_layer = isinstance(module, TransformerLayer | MambaLayer)
    return is_layer and all(module.config is not each for each in of_models)


class TrainerLoop:
    """A `Loop`, and the handler of patches that calls the engine's hooks."""

    def __init__(self, launch: Launch, generation: Generation) -> None:
        self.launch, self.generation = launch, generation
        self.args, self.cfg, self.script = launch.args, launch.cfg, launch.callbacks.script
        self.configs = run_config.configs(self.args, self.cfg)
        self.can_keep_model = not run_config.transforms_model(self.cfg)
        self.bind: Callable[[Any], ForwardStep] = lambda forward_step: forward_step
        """Gives the script's function any further arguments that the trainer would."""
        self.has_run_callbacks = launch.callbacks.have_begun_a_step
        self.stdout, cleanup = sys.stdout, generation.cleanup
        cleanup.enter_context(run_config.restored_afterwards(*self.configs.values()))
        if generation.is_degraded or generation.resume:  # start-up messages are shown once
            cleanup.enter_context(redirect_stdout(cleanup.enter_context(open(os.devnull, "w"))))  # noqa: SIM115
        self.args.rank, self.args.world_size = dist.get_rank(), dist.get_world_size()
        self.is_nominal = generation.layout.has_nominal_shape(generation.topology)
        if not self.is_nominal:
            build = generation.layout.healthy_build
            features.set_options(features.narrow_options(build), *self.configs.values())
            stages.set_up(build, self.args, self.configs.values())
        self.settings = _settings(self.args, launch.callbacks.run_between_steps)
        self.not_followed = set(run_config.LOOPS_OWN_OPTIONS)
        """Options that are not the script's to carry."""
        if generation.resume and not self.args.use_cpu_initialization:  # which marks split weights
            launch.set_model_options(perform_initialization=False)

    def run(self, hooks: Hooks) -> None:
        self.hooks, cleanup = hooks, self.generation.cleanup
        self.feed = DataFeed(hooks.assigner, self.generation.is_degraded, self.launch)
        cleanup.enter_context(closing(self.feed))
        for handler in (self.feed, *self.handlers(), self.launch.set_up(self)):
            cleanup.enter_context(handled_by(handler))
        self.launch.pretrain()

    def handlers(self) -> list[object]:
        """The innermost first."""
        return [self]

    # What the engine asks.

    def iteration(self) -> int:
        return self.launch.state.iteration()

    def samples(self) -> int:
        return self.launch.state.consumed_samples()

    def microbatches(self) -> int:
        return get_num_microbatches()

    def state(self) -> LoopState:
        last_step = run_config.last_step(self.args, self.cfg)
        return {
            "progress": self.launch.state.progress(),
            "last step": last_step,
            "script": self.script.changes(),
        }

    def load_state(self, states: Sequence[LoopState]) -> None:
        for state in states:
            self.script.apply(state["script"])
        self.launch.state.set_progress(states[-1]["progress"])

    def figures(self) -> list[Figure]:
        lengths = self.launch.state.packed_lengths()
        if lengths is None:
            return []
        return [Figure("packed lengths", lengths, Kind.WHOLE, is_in_each_stage=True)]

    def set_random_seed(self, seed: int) -> None:
        self.launch.state.set_random_seed(seed)

    def start_drawing_data(self) -> None:
        self.feed.start()

    def read_microbatch(self, first: int) -> Any:
        return self.feed.read_microbatch(first)

    def micro_batch_size(self, size: int) -> AbstractContextManager[None]:
        return run_config.with_micro_batch_size(self.args, self.cfg, size)

    def finish_saving(self) -> None:
        """Only a healthy rank saves, logs or ends the job."""

    def request_exit(self) -> None: ...

    def log_scalars(self, scalars: dict[str, float], iteration: int) -> None: ...

    def silence(self) -> None: ...

    # Set-up.

    @handles("set_jit_fusion_options", "warmup_training_kernels")
    def warm_up(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Warm-ups use the nominal shapes and have collectives, so they are for the first start.
        if not (self.generation.resume or self.generation.is_degraded):
            stock(*args, **kwargs)

    @handles("set_ideal_affinity_for_current_gpu")
    def stay_near_gpu(self, stock: Callable[[], None]) -> None:
        """It asks NVML for a GPU by UUID, which fails once any on the node has left the bus."""
        with suppress(pynvml.NVMLError):
            stock()

    @handles("initialize_tp_communicators")
    def set_up_tp_overlap(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.hooks.set_up_tp_overlap(partial(stock, *args, **kwargs))

    def model_is_ready(self, built: Built) -> None:
        """The trainer's own handler calls this, and the hook before it."""
        self.hooks.model_is_ready(built)
        self.script.attach(built, self.generation)
        self._built = built

    @handles("get_model", "build_virtual_pipeline_stages")
    def build_model(
        self, stock: Callable[..., Any], build: ModelBuilder, *args: Any, **kwargs: Any
    ) -> Any:
        return stock(self.hooks.model_builder(build), *args, **kwargs)

    @handles("get_megatron_optimizer")
    def build_optimizer(
        self, stock: Callable[..., Any], config: OptimizerConfig, *args: Any, **kwargs: Any
    ) -> MegatronOptimizer:
        return self.hooks.build_optimizer(config, partial(stock, config, *args, **kwargs))

    # Training.

    @handles("train")
    def train(
        self,
        stock: Callable[..., Any],
        forward_step: ForwardStep,
        model: Any,
        optimizer: Any,
        scheduler: Any,
        data: Data,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Bridge has one iterator, which it shares out among a model's chunks in each step.
        each = data if isinstance(data, list) or len(model) == 1 else [data] * len(model)
        with self.hooks.training(self.bind(forward_step), each):
            return stock(forward_step, model, optimizer, scheduler, data, *args, **kwargs)

    def _start_script(self, first_callbacks: Callable[[], None] = lambda: None) -> None:
        if not self.script.is_training:
            models = {
                f"chunk {n}": unwrap_model(c).config for n, c in enumerate(self._built.chunks)
            }
            layers = names.modules(self._built.chunks, partial(_has_own_config, [*models.values()]))
            models |= {f"{name}.config": layer.config for name, layer in layers.items()}
            configs = self.configs | models | {"optimizer's": self._built.optimizer.config}
            self.script.start_training(configs, self.not_followed, first_callbacks)

    @handles("CallbackManager.trigger", "CallbackManager.fire")
    def trigger(self, stock: Callable[..., None], manager: Any, event: str, *context: Any) -> None:
        def fire() -> None:
            if manager.has_callbacks(event):
                with self.hooks.running_callback(event, is_once=event == callbacks.ONCE):
                    stock(manager, event, *context)

        if event == callbacks.ONCE:
            return self._start_script(fire)
        if event == "on_train_step_start":
            self._start_script()
            self.hooks.begin_step()
            self.launch.callbacks.have_begun_a_step = True
        if not manager.has_callbacks(event):
            return
        if event == "on_setup_start":
            stock(manager, event, *context)
        elif event in callbacks.EACH_MODEL:
            with self.script.noting_edits(carries=False):
                stock(manager, event, *context)
        elif event in callbacks.EACH_STEP:
            with self.script.noting_edits(carries=True):
                fire()
        elif not self.generation.is_degraded:
            with self.script.noting_edits(carries=True):
                stock(manager, event, *context)

    @handles("train_step")
    def train_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        self._start_script()  # if the trainer has fired no callback
        result: list[Any] = []

        def step() -> StepOutcome:
            result.extend(stock(*args, **kwargs))
            is_skipped = bool(result[_IS_SKIPPED])
            return StepOutcome(
                result[_LOSSES], is_skipped, result[_GRAD_NORM], result[_ZERO_GRADIENTS]
            )

        result[_LOSSES] = self.hooks.run_step(step).losses
        return tuple(result)

    @handles("dummy_train_step")
    def skip_step(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Unless the layout is stock's, the sampler leaves the step out by itself."""
        if self.hooks.assigner.is_stock:
            stock(*args, **kwargs)
        # A degraded rank has the healthy ranks' progress, which is past this step already.
        self.launch.state.count_skipped_step_as(0 if self.generation.is_degraded else 1)

    @handles("get_forward_backward_func")
    def get_schedule(self, stock: Callable[..., Schedule], *args: Any, **kwargs: Any) -> Schedule:
        return partial(self.hooks.run_schedule, stock(*args, **kwargs))

    @handles("get_samples_seen_in_iteration")
    def count_samples(self, stock: Callable[..., int], *args: Any) -> int:
        seen, assigner = stock(*args), self.hooks.assigner
        if assigner.policy == "exact":
            return seen
        share = assigner.share(self.microbatches(), self.iteration() + 1)
        return share.total * self.settings.micro_batch_size
