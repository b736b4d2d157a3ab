"""Takes over a script's call of Bridge's `pretrain()`, and has the engine run that."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from megatron_ntp.compat import lookup, patches
from megatron_ntp.compat.bridge import needs, offers
from megatron_ntp.compat.bridge.state import BridgeState, training
from megatron_ntp.compat.mcore import dataset_helpers
from megatron_ntp.compat.megatron_lm import offers as megatron
from megatron_ntp.compat.stdlib import set_attributes
from megatron_ntp.console import say
from megatron_ntp.engine.supervisor import Supervisor
from megatron_ntp.protocol.messages import ExitsOn
from megatron_ntp.trainers.bridge.set_up import BridgeSetUp
from megatron_ntp.trainers.bridge.settings import Settings
from megatron_ntp.trainers.bridge.verdict import accept, require_known_kinds
from megatron_ntp.trainers.common.callbacks import Callbacks
from megatron_ntp.trainers.common.datasets import Datasets
from megatron_ntp.trainers.common.launch import Launch
from megatron_ntp.trainers.common.refusals import rejections
from megatron_ntp.trainers.common.trainer import ScriptTrainer


class _WholeJob:
    """What every generation has as the launch had it. A handler of patches."""

    def __init__(self, cfg: Any) -> None:
        self._world_size = int(os.environ["WORLD_SIZE"])
        self.tokenizer = training("setup").build_tokenizer(cfg.tokenizer)

    @patches.handles("build_tokenizer")
    def reuse_tokenizer(self, stock: Callable[..., Any], *args: Any) -> Any:
        return self.tokenizer

    @patches.handles("get_world_size_safe")
    def get_world_size(self, stock: Callable[[], int]) -> int:
        """Throughput is logged by it."""
        return self._world_size


class _AlreadyUpdated:
    @patches.handles("runtime_config_update")
    def skip(self, stock: Callable[[Any], None], cfg: Any) -> None:
        """Bridge does that once to a config."""


def _build_datasets(cfg: Any) -> Any:
    provider = training("pretrain").get_dataset_provider(cfg.dataset)
    loaders = lookup.find("megatron.bridge.data.loaders")
    return loaders.build_train_valid_test_datasets(cfg, provider)


class Bridge:
    """A handler of patches, for the life of the process."""

    def __init__(
        self, supervisor: Supervisor, launched: float, start_device: Callable[[], None]
    ) -> None:
        self._supervisor, self._launched, self._start_device = supervisor, launched, start_device

    @patches.handles(needs.ENTRY)
    def pretrain(
        self, stock: Callable[..., None], config: Any, forward_step_func: Any, callbacks: Any = None
    ) -> None:
        supervisor, state = self._supervisor, BridgeState(self._launched)
        offers.require_all()
        training("config").apply_environment_variables(config)
        self._start_device()
        if supervisor.config.enabled:
            require_known_kinds(config)
        with rejections():
            training("pretrain").runtime_config_update(config)
        dataset_helpers.ensure_compiled(megatron.location() / "core/datasets")
        settings = Settings(config)
        args, reruns = settings.args, settings.args.rerun_mode == "validate_results"
        trainer = ScriptTrainer(supervisor, args, keeps_vocab=True, stock_reruns=reruns)
        if config.train.exit_signal_handler:
            supervisor.link.send(ExitsOn(int(config.train.exit_signal)))
        with patches.handled_by(state):
            if supervisor.config.enabled:
                self._protect(trainer, state, settings, forward_step_func, callbacks)
            else:
                with patches.handled_by(_AlreadyUpdated()):
                    trainer.watch_stock_job(
                        state, partial(stock, config, forward_step_func, callbacks)
                    )

    def _protect(
        self,
        trainer: ScriptTrainer,
        state: BridgeState,
        settings: Settings,
        forward_step: Any,
        callbacks: Any,
    ) -> None:
        cfg, notices = settings.cfg, accept(settings, self._supervisor.config)
        trainer.collective_timeout = 60.0 * settings.args.distributed_timeout_minutes
        for notice in notices if os.environ["RANK"] == "0" else ():
            say(notice)
        whole_job, manager = _WholeJob(cfg), training("pretrain").normalize_callbacks(callbacks)
        set_attributes(cfg.dataset, tokenizer=whole_job.tokenizer)
        settings.note_vocabulary(whole_job.tokenizer.vocab_size)
        state.open(cfg)
        launch = Launch(
            supervisor=self._supervisor,
            launched=self._launched,
            args=settings.args,
            cfg=cfg,
            state=state,
            pretrain=partial(state.pretrain, forward_step, manager),
            # Every rank builds the same ones, and meets the others in barriers.
            datasets=Datasets(partial(_build_datasets, cfg), lambda *args, **kwargs: (None, True)),
            callbacks=Callbacks(manager),
            set_up=partial(BridgeSetUp, state),
        )
        with patches.handled_by(whole_job):
            trainer.run(launch, can_interleave=True)
        training("initialize").destroy_global_state()
