"""The package's training script, which also notes when its microbatches and steps happen.

$BENCH holds its options in JSON. Stock and NTP jobs run this same script.
"""

import json
import os
import socket
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core.utils import unwrap_model
from megatron.training import get_args

from benchmarks.ranks import instruments
from megatron_ntp.compat import patches
from megatron_ntp.compat.megatron_lm import release
from megatron_ntp.engine import role, verification
from megatron_ntp.engine.trial import Trials
from megatron_ntp.model.language_model import UnevenModel
from megatron_ntp.trainers.megatron_lm import pretrain_gpt


class Recorder:
    """It handles patches before NTP does, so NTP's handlers run around it."""

    def __init__(self) -> None:
        self.options = json.loads(os.environ["BENCH"])
        self.directory = Path(self.options["directory"])
        self.rank = int(os.environ.get("MEGATRON_NTP_RANK", os.environ["RANK"]))
        self._file = open(self.directory / f"notes-{os.getpid()}.jsonl", "a", buffering=1)  # noqa: SIM115
        self._models = self._last_model = 0
        self._gate: socket.socket | None = None
        self._instrument = ExitStack()
        self._instrument_name: str | None = None
        self._step, self._is_degraded = 0, False
        if self.options.get("always_checks"):
            role.steps_between_checks = self._note_check_interval

    def _note_check_interval(self, *times: Any) -> int:
        self.note("check_interval", steps=verification.steps_between_checks(*times))
        return 1

    def note(self, kind: str, **fields: Any) -> None:
        origin = {"kind": kind, "rank": self.rank, "pid": os.getpid(), "time": time.time()}
        self._file.write(json.dumps(origin | fields) + "\n")

    def current_step(self) -> int:
        return release.iteration() + 1

    def forward_step(self, data: Any, model: Any) -> Any:
        if Trials.is_running:  # a rehearsal or a check is part of the stall, and trains nothing
            return pretrain_gpt.forward_step(data, model)
        if not hasattr(model, "is_recorded"):  # each layout wraps the model anew
            model.is_recorded = True
            self._models += 1
            self._is_degraded = isinstance(unwrap_model(model), UnevenModel)
        if (step := self.current_step()) != self._step:
            self._step = step
            self._switch_instrument(self.options.get("instruments", {}).get(str(step)))
        self.note("microbatch", step=step, model=self._models, cpu=time.process_time())
        return pretrain_gpt.forward_step(data, model)

    def _switch_instrument(self, name: str | None) -> None:
        if name != self._instrument_name:
            self._instrument.close()
            self._instrument_name = name
            if name:
                self._instrument.enter_context(getattr(instruments, name)(self))

    @patches.handles("train_step")
    def train_step(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if not self._is_degraded:
            self.note_step()
            if self.options.get("gate"):
                self._wait_for_turn()
        return result

    def note_step(self) -> None:
        if dist.get_rank() == 0:
            is_first, self._last_model = self._models != self._last_model, self._models
            samples = get_args().global_batch_size
            self.note("step", step=self._step, samples=samples, is_first=is_first)

    @patches.handles("save_checkpoint_and_time")
    def save_checkpoint_and_time(self, stock: Any, step: int, *args: Any, **kwargs: Any) -> None:
        started = time.time()
        stock(step, *args, **kwargs)
        if dist.get_rank() == 0:
            self.note("save", step=step, seconds=time.time() - started)

    def _wait_for_turn(self) -> None:
        """At a step's end, so that a turn holds one whole snapshot and one whole step."""
        if self._gate is None:
            self._gate = socket.socket(socket.AF_UNIX)
            self._gate.connect(self.options["gate"])
        self._gate.sendall(dist.get_world_size().to_bytes())
        if not self._gate.recv(1):
            raise ConnectionError("the benchmark has ended")


def main(recorder: Recorder) -> None:
    with patches.handled_by(recorder):
        pretrain_gpt.main(recorder.forward_step)


if __name__ == "__main__":
    main(Recorder())
