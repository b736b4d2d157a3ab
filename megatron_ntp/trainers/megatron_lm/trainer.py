"""Takes over the script's call of `pretrain()`, and has the engine run it for each generation."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core import parallel_state
from megatron.training import get_args, training
from megatron.training.config import PretrainConfigContainer

from megatron_ntp import device
from megatron_ntp.compat import lookup, patches
from megatron_ntp.compat.megatron_lm import release
from megatron_ntp.engine.supervisor import Supervisor
from megatron_ntp.engine.trainer import Built
from megatron_ntp.errors import UnknownLoop
from megatron_ntp.trainers.common.callbacks import Callbacks
from megatron_ntp.trainers.common.datasets import Datasets
from megatron_ntp.trainers.common.launch import Launch
from megatron_ntp.trainers.common.loop import TrainerLoop
from megatron_ntp.trainers.common.refusals import rejections
from megatron_ntp.trainers.common.trainer import ScriptTrainer
from megatron_ntp.trainers.megatron_lm.arguments import ArgumentChecks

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


def _place_of_datasets(provider: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    place = (
        parallel_state.get_tensor_model_parallel_rank() == 0,
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_pipeline_model_parallel_world_size(),
        parallel_state.get_virtual_pipeline_model_parallel_world_size(),
        getattr(provider, "keywords", {}).get("vp_stage"),
    )
    return place, getattr(provider, "is_distributed", False)


class _SetUp:
    def __init__(self, loop: TrainerLoop) -> None:
        self._loop = loop
        if loop.args.async_save and device.has_lost_a_neighbour():
            # The checkpoint worker could not open tensors by their GPU's number, so it gets copies.
            loop.launch.set_options(async_ckpt_use_cpu_shm=True)

    @patches.handles("setup_model_and_optimizer")
    def set_up_model(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Built:
        self._loop.hooks.begin_model()
        self._loop.model_is_ready(built := Built(*stock(*args, **kwargs)))
        return built

    @patches.handles("init_persistent_async_worker")
    def start_save_worker(self, stock: Callable[..., None], rank: int, *args: Any) -> None:
        # The worker takes this number, modulo the GPUs, for its device.
        stock(device.current().index or 0, *args)


class MegatronLm:
    """A handler of patches, for the life of the process."""

    def __init__(
        self,
        supervisor: Supervisor,
        checks: ArgumentChecks,
        launched: float,
        start_device: Callable[[], None],
    ) -> None:
        self._start_device = start_device
        self._supervisor, self._checks, self._launched = supervisor, checks, launched
        self._world_size = int(os.environ["WORLD_SIZE"])
        self._tokenizer: Any = None

    @patches.handles("pretrain")
    def pretrain(
        self, stock: Callable[..., None], cfg: PretrainConfigContainer, *rest: Any, **kwargs: Any
    ) -> None:
        self._start_device()
        supervisor, args = self._supervisor, get_args()
        trainer = ScriptTrainer(supervisor, args, _keeps_vocab(cfg), self._checks.stock_reruns)
        self._job = trainer.job
        release.register_config(cfg)
        release.count_duration_from(self._launched)
        if not supervisor.config.enabled:
            return trainer.watch_stock_job(release, partial(stock, cfg, *rest, **kwargs))
        given = release.arguments_of_pretrain(cfg, *rest, **kwargs)
        for name in (name for name in _OWN_LOOP if given.get(name)):
            raise UnknownLoop(f"it gives pretrain() its own {name}")
        with rejections():
            self._tokenizer = release.nominal_tokenizer(cfg)
        provider = given["train_valid_test_dataset_provider"]
        build_datasets = partial(training.build_train_valid_test_datasets, provider)
        callbacks = Callbacks(release.share_callback_manager(given))
        launch = Launch(
            supervisor=supervisor,
            launched=self._launched,
            args=args,
            cfg=cfg,
            state=release,
            pretrain=partial(stock, given.pop("cfg_container"), **given),
            datasets=Datasets(build_datasets, _place_of_datasets),
            callbacks=callbacks,
            set_up=_SetUp,
        )
        trainer.run(launch, can_interleave="vp_stage" in lookup.parameters(provider))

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
            model_world_size //= self._job.tp * self._job.pp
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
