"""Finds a script's own communication between replicas, which leave lockstep after a loss.

They then have different numbers of microbatches, and a degraded team has a world of its own.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

import torch.distributed as dist

from megatron_ntp.console import say
from megatron_ntp.engine.generation import Generation
from megatron_ntp.errors import UserError

_ONLY_PASS_ON = (
    __name__,
    "torch.",
    "megatron_ntp.compat.",
    "megatron.core.tensor_parallel.mappings",
    "megatron.core.transformer.moe.moe_utils",
    "megatron.core.utils",
    "contextlib",
)
_PROVIDED_FOR = (
    "megatron_ntp.reshard.",
    "megatron.core.distributed.",
    "megatron.core.pipeline_parallel.",
    "megatron.core.optimizer.",
    "megatron.core.timers",
    "megatron.core.fp8_utils",
    "megatron.core.transformer.cuda_graphs",
    "transformer_engine.",
)
_IN_STEP = (
    "in its forward or backward pass, where replicas with different shares of the batch would wait "
    "for each other for ever. Report a [sum, count] pair from the loss function, which Megatron "
    "sums over the replicas"
)
_IN_CALLBACK = (
    "in {}, which a degraded team runs in a world of its own. Report a [sum, count] pair from the "
    "loss function, or communicate in on_log, which only healthy ranks run"
)
_IN_FIRST_CALLBACK = (
    "in {}, which a rank that returns after a fault runs alone. Do that in on_data_init_start, "
    "which all ranks run for each new model"
)


def _scripts_frame() -> FrameType | None:
    """The caller of the present operation, unless that is code which NTP provides for."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_ONLY_PASS_ON):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__", "").startswith(_PROVIDED_FOR):
        return None
    return None if frame.f_code.co_name == "_apply_global_aux_loss" else frame


class LockstepGuard:
    has_warned = False

    def __init__(self, generation: Generation, is_stock: bool) -> None:
        self._generation, self._aborter = generation, generation.aborter
        self._has_replicas = generation.topology.dp > generation.topology.cp
        self._is_stock, self._steps = is_stock, 0

    @property
    def _refuses(self) -> bool:
        """Else it only warns: a job that has got past its first step may never have a fault."""
        return not self._is_stock or (self._steps <= 1 and not self._generation.has_trained)

    def step_begins(self) -> None:
        self._steps += 1

    def in_schedule(self) -> AbstractContextManager[None]:
        return self._watching(_IN_STEP, self._joins_replicas, allows_barriers=False)

    def stop_watching(self) -> None:
        self._aborter.watch(None, self._aborter.team.groups)

    def in_callback(self, name: str, is_once: bool) -> AbstractContextManager[None]:
        if is_once:
            return self._watching(_IN_FIRST_CALLBACK.format(name), lambda g: g.size() > 1, True)
        return self._watching(_IN_CALLBACK.format(name), self._joins_replicas, True)

    def _joins_replicas(self, group: dist.ProcessGroup) -> bool:
        if not self._has_replicas:
            return False
        if group in self._aborter.team.groups:
            return "DATA" in group.group_desc and group.size() > self._generation.topology.cp
        return True

    @contextmanager
    def _watching(
        self, where: str, matters: Callable[[dist.ProcessGroup], bool], allows_barriers: bool
    ) -> Iterator[None]:
        def look(group: dist.ProcessGroup, operation: str) -> None:
            if (allows_barriers and operation == "barrier") or not (frame := _scripts_frame()):
                return
            if matters(group):
                place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                self._object(f"the script communicates between ranks at {place}, {where}")

        own = self._aborter.team.groups
        self._aborter.watch(look, {g for g in own if not matters(g)} if self._refuses else own)
        try:
            yield
        finally:
            self.stop_watching()

    def _object(self, text: str) -> None:
        if self._refuses:
            raise UserError(text)
        if not LockstepGuard.has_warned and dist.get_rank() == 0:
            LockstepGuard.has_warned = True
            say(f"this job will not survive a lost GPU: {text}")
