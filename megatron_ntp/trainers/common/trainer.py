"""A `Trainer` for a script's call of `pretrain()`, whichever of the two that is."""

import os
from argparse import Namespace
from collections.abc import Callable

from megatron_ntp import device
from megatron_ntp.compat import patches, run_config
from megatron_ntp.compat.megatron_lm import parsed_flags
from megatron_ntp.compat.trainer_state import TrainerState
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.states import RankState
from megatron_ntp.engine.supervisor import Supervisor
from megatron_ntp.engine.trainer import Loop
from megatron_ntp.errors import UnknownLoop, UserError
from megatron_ntp.estimate.cost import running
from megatron_ntp.features import table as features
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.trainers.common.degraded_loop import DegradedLoop
from megatron_ntp.trainers.common.healthy_loop import HealthyLoop
from megatron_ntp.trainers.common.launch import Launch
from megatron_ntp.trainers.common.observer import Observer


def refuse_other_loops(supervisor: Supervisor) -> None:
    """Call this before anything that only a script's training does."""
    if supervisor.life.state is RankState.STARTING:
        raise UnknownLoop("it sets up torch.distributed, or trains, before calling pretrain()")


class ScriptTrainer:
    def __init__(
        self, supervisor: Supervisor, args: Namespace, keeps_vocab: bool, stock_reruns: bool
    ) -> None:
        """`stock_reruns` if stock would run a step that has a NaN again, and then save."""
        if supervisor.life.state is not RankState.STARTING:
            raise UserError("the script calls pretrain() twice; NTP runs one job for each launch")
        self._supervisor, self._has_run = supervisor, False
        self.job = JobSpec.from_flags(vars(args), int(os.environ["WORLD_SIZE"]), keeps_vocab)
        self.collective_timeout = 60.0 * args.distributed_timeout_minutes
        self.saves_at_a_nan = bool(args.save) and stock_reruns
        self.description: str | None = None

    def watch_stock_job(self, state: TrainerState, pretrain: Callable[[], None]) -> None:
        supervisor = self._supervisor
        supervisor.join_stock_job(self)
        with patches.handled_by(Observer(supervisor, 0, state)):
            try:
                pretrain()
            finally:
                supervisor.last_stock_step = state.iteration()

    def run(self, launch: Launch, can_interleave: bool) -> None:
        self._launch, args, config = launch, launch.args, self._supervisor.config
        run_config.require_options(args, launch.cfg)
        flags = vars(args) | {"global_batch_size": parsed_flags.last_batch_size(args)}
        self.description = running.describe(flags, self.job, config, device.kind(), can_interleave)
        if args.cuda_graph_impl == "transformer_engine":
            device.leave_default_stream()  # as both trainers do, if they make the world themselves
        with patches.handled_by(launch.datasets):
            self._supervisor.run(self)

    def keeps_stages(self) -> bool:
        return self._supervisor.config.enabled and self._launch.callbacks.may_have_hooked_layers

    def build_datasets(self) -> None:
        self._launch.datasets.build_ahead()

    def open(self, generation: Generation) -> Loop:
        self._has_run = True
        return (DegradedLoop if generation.is_degraded else HealthyLoop)(self._launch, generation)

    def reset(self) -> None:
        launch = self._launch
        if self._has_run:
            if launch.args.async_save:
                launch.state.abandon_saves()
            features.reset_global_state(launch.args)
        launch.callbacks.forget_generation()
        launch.state.leave()
