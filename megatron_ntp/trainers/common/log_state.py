"""What Megatron's loop keeps between steps for its log and its profiler, carried over a fault."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from megatron.core.rerun_state_machine import get_rerun_state_machine

from megatron_ntp.compat.mcore import trackers
from megatron_ntp.compat.patches import handles
from megatron_ntp.compat.trainer_state import TrainerState


class LogState:
    """A handler of patches, on healthy ranks."""

    def __init__(self, cleanup: ExitStack, trainer: TrainerState) -> None:
        self._cleanup, self._trainer = cleanup, trainer
        self._first_iteration: int | None = None
        """The launch's."""
        self._sums: dict[str, Any] = {}
        self._seconds: float | None = None
        """Of the log's interval before the fault, until Megatron's timer has been given them."""
        self._profiler: Any = None
        self._awaits_profiler = False

    def state(self) -> dict[str, Any]:
        machine = get_rerun_state_machine()
        return {
            "first_iteration": self._first_iteration,
            "sums": self._sums,
            "seconds": trackers.seconds_in_log_interval(self._trainer.timers())
            + (self._seconds or 0.0),
            "largest": [machine.max_values, machine.large_value_counts],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._first_iteration, self._sums = state["first_iteration"], dict(state["sums"])
        self._seconds = state["seconds"] if self._sums else None
        machine = get_rerun_state_machine()
        machine.max_values, machine.large_value_counts = state["largest"]

    @handles("training_log")
    def log(
        self,
        stock: Callable[..., Any],
        losses: Any,
        sums: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._seconds is not None:
            sums.update(self._sums)
            trackers.add_to_log_interval(self._trainer.timers(), self._seconds)
            kwargs |= {"is_first_iteration": False} if "is_first_iteration" in kwargs else {}
        self._sums, self._seconds = sums, None
        return stock(losses, sums, *args, **kwargs)

    @handles("train")
    def train(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._first_iteration is None:
            self._first_iteration = self._trainer.iteration()
        self._awaits_profiler = True
        try:
            return stock(*args, **kwargs)
        except SystemExit:
            raise
        except BaseException:
            self._cleanup.callback(self._stop_profilers)  # after the abort, as it synchronises
            raise

    @handles("train_step")
    def train_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._awaits_profiler = False
        return stock(*args, **kwargs)

    @handles("profile.start")
    def start_profiler(self, stock: Callable[[Any], None], profiler: Any) -> None:
        """Its schedule counts from the launch's first step, and not from this generation's."""
        if self._awaits_profiler:
            self._profiler = profiler
            if steps := self._trainer.iteration() - (self._first_iteration or 0):
                profiler.step_num = steps
                profiler.current_action = torch.profiler.ProfilerAction.NONE
        stock(profiler)

    @handles("profile.stop")
    def stop_profiler(self, stock: Callable[[Any], None], profiler: Any) -> None:
        self._profiler = None if profiler is self._profiler else self._profiler
        stock(profiler)

    def _stop_profilers(self) -> None:
        """One that outlives its generation crashes the process when the next one starts."""
        profiler, self._profiler = self._profiler, None
        with suppress(Exception):
            if profiler:
                profiler.on_trace_ready = None  # the next generation's trace has the same name
                profiler.stop()
                if profiler.execution_trace_observer:
                    profiler.execution_trace_observer.unregister_callback()
        trackers.stop_profiling()
