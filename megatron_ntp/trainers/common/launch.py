"""A script's one call of `pretrain()`, which the engine repeats for each generation."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_ntp.compat import run_config
from megatron_ntp.compat.trainer_state import TrainerState
from megatron_ntp.engine.supervisor import Supervisor
from megatron_ntp.trainers.common.callbacks import Callbacks
from megatron_ntp.trainers.common.datasets import Datasets


@dataclass(frozen=True, kw_only=True)
class Launch:
    supervisor: Supervisor
    launched: float
    args: Namespace
    """The job's options, under the names of Megatron-LM's flags."""
    cfg: Any
    """The trainer's run config."""
    state: TrainerState
    pretrain: Callable[[], None]
    datasets: Datasets
    callbacks: Callbacks
    set_up: Callable[[Any], object]
    """Given a generation's loop, the handler of the patches that only this trainer has."""

    def set_options(self, **options: Any) -> None:
        run_config.set_options(self.args, self.cfg, **options)

    def set_model_options(self, **options: Any) -> None:
        run_config.set_model_options(self.args, self.cfg, **options)
