"""`--ntp-inject-fault`: real signals, sent by a rank to itself."""

import os
import signal
from collections.abc import Iterable
from typing import Any

import torch

from megatron_ntp.config import Drill
from megatron_ntp.device import DeviceError
from megatron_ntp.engine.trainer import Data, ForwardStep
from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import DrillFired


class Drills:
    def __init__(self, drills: Iterable[Drill], link: Link) -> None:
        self._pending, self._link = list(drills), link

    def due(self, phase: str, step: int) -> Drill | None:
        # Saves and recoveries do not happen in every step, so their drills wait for the next one.
        waits = phase in ("checkpoint", "recovery")
        for drill in self._pending:
            if drill.phase == phase and (drill.step == step or (waits and drill.step < step)):
                return drill
        return None

    def any_in(self, step: int) -> bool:
        return any(drill.step == step for drill in self._pending)

    def fire(self, phase: str, step: int) -> None:
        if drill := self.due(phase, step):
            self._pending.remove(drill)
            # Only this rank's agent hears of it, so that a new process does not repeat the drill.
            self._link.send(DrillFired(drill))
            if drill.kind == "error":
                raise DeviceError("device error raised by --ntp-inject-fault")
            os.kill(os.getpid(), signal.SIGKILL if drill.kind == "kill" else signal.SIGSTOP)

    def around(self, forward_step: ForwardStep, step: int) -> ForwardStep:
        """The user's forward step, with this step's forward and backward drills in it."""
        if not self.any_in(step):
            return forward_step

        def drilled(data: Data, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            self.fire("forward", step)
            output, loss_func = forward_step(data, model, *args, **kwargs)
            if self.due("backward", step):
                is_only_planned = kwargs.get("return_schedule_plan")
                for tensor in model.parameters() if is_only_planned else [output]:
                    tensor.register_hook(lambda _: self.fire("backward", step))
            return output, loss_func

        return drilled
