"""Reports steps, saves and evaluations, and runs drills. It changes nothing that is computed."""

import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from megatron_ntp.compat.mcore.optimizer import before_update
from megatron_ntp.compat.patches import handles
from megatron_ntp.compat.trainer_state import TrainerState
from megatron_ntp.engine.supervisor import Supervisor
from megatron_ntp.protocol.messages import Evaluated, Saved, Step, StepEnded


def _main_loss(losses: dict[str, Any] | None) -> float | None:
    return float(losses.get("lm loss", next(iter(losses.values())))) if losses else None


class Observer:
    """A handler of patches, on healthy ranks and in a stock job."""

    def __init__(self, supervisor: Supervisor, generation: int, state: TrainerState) -> None:
        self._link, self._drills = supervisor.link, supervisor.drills
        self._generation, self._state, self._step = generation, state, 0

    def _report(self, report: StepEnded | Saved | Evaluated) -> None:
        # The last rank is in the last pipeline stage, which has the loss.
        if dist.get_rank() == dist.get_world_size() - 1 and not self._link.is_over(
            self._generation
        ):
            self._link.send(report)

    @handles("train_step")
    def train_step(
        self, stock: Callable[..., Any], forward_step: Any, *args: Any, **kwargs: Any
    ) -> Any:
        before, started = self._state.progress(), time.time()
        self._step = before["iteration"] + 1
        result = stock(self._drills.around(forward_step, self._step), *args, **kwargs)
        self._drills.fire("param-sync", self._step)
        losses, _, _, is_exiting, _, norm, *_ = result
        if is_exiting:
            return result
        samples = self._state.samples_seen(result)
        norm = None if norm is None else float(norm)
        step = Step(
            iteration=self._step,
            loss=_main_loss(losses),
            grad_norm=norm,
            consumed_samples=before["consumed_train_samples"] + samples,
            samples=samples,
            started=started,
            seconds=time.time() - started,
        )
        self._report(StepEnded(self._generation, step))
        return result

    @handles("finalize_model_grads")
    def finalize_model_grads(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._drills.fire("grad-sync", self._step)
        stock(*args, **kwargs)

    @handles("get_megatron_optimizer")
    def get_megatron_optimizer(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        optimizer = stock(*args, **kwargs)
        before_update(optimizer, lambda: self._drills.fire("optimizer", self._step))
        return optimizer

    @handles("save_checkpoint_and_time")
    def save_checkpoint_and_time(
        self, stock: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        iteration, started = self._state.iteration_saved(*args, **kwargs), time.time()
        self._drills.fire("checkpoint", iteration)
        stock(*args, **kwargs)
        self._report(Saved(iteration, time.time() - started))

    @handles("evaluate")
    def evaluate(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        started = time.time()
        result = stock(*args, **kwargs)
        self._report(
            Evaluated(self._state.iteration(), _main_loss(result[0]), time.time() - started)
        )
        return result
