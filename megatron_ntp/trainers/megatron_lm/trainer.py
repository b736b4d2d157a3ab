"""Takes over the script's call of `pretrain()`, and has the engine run it for each generation."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.training import get_args
from megatron.training.config import PretrainConfigContainer

from megatron_ntp import device
from megatron_ntp.compat import lookup, patches
from megatron_ntp.compat.megatron_lm import async_saves, parsed_flags, release
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.states import RankState
from megatron_ntp.engine.supervisor import Supervisor
from megatron_ntp.engine.trainer import Loop
from megatron_ntp.errors import UnknownLoop, UserError
from megatron_ntp.estimate.cost import running
from megatron_ntp.features import table as features
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.trainers.megatron_lm.arguments import ArgumentChecks, rejections
from megatron_ntp.trainers.megatron_lm.callbacks import Callbacks
from megatron_ntp.trainers.megatron_lm.datasets import Datasets
from megatron_ntp.trainers.megatron_lm.degraded_loop import DegradedLoop
from megatron_ntp.trainers.megatron_lm.healthy_loop import HealthyLoop
from megatron_ntp.trainers.megatron_lm.loop import Launch
from megatron_ntp.trainers.megatron_lm.observer import Observer

# Parameters of `pretrain()` by which a script takes a part of the loop into its own hands.
_OWN_LOOP = (
    "next_train_iterator",
    "run_train_loop_without_updates",
    "p2p_communicator",
    "pg_collection",
    "skip_model_parallel_init",
)


def _keeps_vocab(cfg: PretrainConfigContainer) -> bool:
    """Whether the model would have the same padded vocabulary at another TP degree."""
    return hasattr(cfg.model, "should_pad_vocab") and (
        cfg.model.vocab_size is None or not cfg.model.should_pad_vocab
    )


class MegatronLm:
    """A `Trainer`, and a handler of patches for the life of the process."""

    def __init__(self, supervisor: Supervisor, checks: ArgumentChecks, launched: float) -> None:
        self._supervisor, self._checks, self._launched = supervisor, checks, launched
        self._world_size = int(os.environ["WORLD_SIZE"])
        self._tokenizer: Any = None
        self._has_run = False
        self.description: str | None = None
        self.iteration = 0
        """At which a stock job ended."""

    def refuse_other_loops(self) -> None:
        """Call this before anything that only a script's training does."""
        if self._supervisor.life.state is RankState.STARTING:
            raise UnknownLoop("it sets up torch.distributed, or trains, before calling pretrain()")

    @patches.handles("pretrain")
    def pretrain(
        self, stock: Callable[..., None], cfg: PretrainConfigContainer, *rest: Any, **kwargs: Any
    ) -> None:
        supervisor = self._supervisor
        if supervisor.life.state is not RankState.STARTING:
            raise UserError("the script calls pretrain() twice; NTP runs one job for each launch")
        release.register_config(cfg)
        release.count_duration_from(self._launched)
        self._args = args = get_args()
        self.job = JobSpec.from_flags(vars(args), self._world_size, _keeps_vocab(cfg))
        self.collective_timeout = 60.0 * args.distributed_timeout_minutes
        self.saves_at_a_nan = bool(args.save) and self._checks.stock_reruns
        if not supervisor.config.enabled:
            supervisor.join_stock_job(self)
            with patches.handled_by(Observer(supervisor.link, 0, supervisor.drills)):
                try:
                    return stock(cfg, *rest, **kwargs)
                finally:
                    self.iteration = release.iteration()
        given = release.arguments_of_pretrain(cfg, *rest, **kwargs)
        for name in (name for name in _OWN_LOOP if given.get(name)):
            raise UnknownLoop(f"it gives pretrain() its own {name}")
        release.require_options(args, cfg)
        with rejections():
            self._tokenizer = release.nominal_tokenizer(cfg)
        self._provider = given["train_valid_test_dataset_provider"]
        flags = vars(args) | {"global_batch_size": parsed_flags.last_batch_size(args)}
        can_interleave = "vp_stage" in lookup.parameters(self._provider)
        self.description = running.describe(
            flags, self.job, supervisor.config, device.kind(), can_interleave
        )
        callbacks = Callbacks(release.share_callback_manager(given))
        run = partial(stock, given.pop("cfg_container"), **given)
        self._launch = Launch(supervisor, args, cfg, run, Datasets(), callbacks, self._launched)
        with patches.handled_by(self._launch.datasets):
            supervisor.run(self)

    def keeps_stages(self) -> bool:
        return self._supervisor.config.enabled and self._launch.callbacks.may_have_hooked_layers

    def build_datasets(self) -> None:
        self._launch.datasets.build_ahead(self._provider)

    def open(self, generation: Generation) -> Loop:
        self._has_run = True
        return (DegradedLoop if generation.is_degraded else HealthyLoop)(self._launch, generation)

    def reset(self) -> None:
        if self._has_run:
            if self._args.async_save:
                async_saves.abandon()
            features.reset_global_state(self._args)
        self._launch.callbacks.forget_generation()
        release.leave()

    @patches.handles("PretrainConfigContainer.get_model_world_size")
    def get_model_world_size(self, stock: Callable[..., int], cfg: PretrainConfigContainer) -> int:
        """The job's own, whatever the size of this rank's world. Throughput is logged by it."""
        return self._world_size if self._supervisor.config.enabled else stock(cfg)

    @patches.handles("PretrainConfigContainer.get_parallel_layout")
    def get_parallel_layout(
        self, stock: Callable[..., Any], cfg: PretrainConfigContainer, model_world_size: int
    ) -> Any:
        """Megatron's batch arithmetic stays at the nominal DP, also on another grid."""
        if self._tokenizer is not None and model_world_size == self._world_size:
            model = cfg.model.transformer
            model_world_size //= self.job.tp * self.job.pp
            model_world_size *= (
                model.tensor_model_parallel_size * model.pipeline_model_parallel_size
            )
        return stock(cfg, model_world_size)

    @patches.handles("PretrainConfigContainer.validate")
    def validate(self, stock: Callable[..., None], cfg: PretrainConfigContainer) -> None:
        """Only before the first generation: a config that has been finalized no longer passes."""
        if self._tokenizer is None:
            stock(cfg)

    @patches.handles("build_tokenizer")
    def build_tokenizer(self, stock: Callable[..., Any], *args: Any) -> Any:
        return stock(*args) if self._tokenizer is None else release.reuse_tokenizer(self._tokenizer)
