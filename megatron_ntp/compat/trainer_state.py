"""Where a trainer keeps its progress, its timers and its writers."""

from argparse import Namespace
from typing import Any, Protocol

import torch


class TrainerState(Protocol):
    """`megatron_lm.release` is one, and `bridge.state.BridgeState` another."""

    def enter(self, args: Namespace, cfg: Any) -> None:
        """Make `pretrain` callable again after `leave`."""

    def leave(self) -> None:
        """Drop all that a call of `pretrain` has left."""

    def progress(self) -> dict[str, Any]:
        """Plain numbers, `iteration`, `consumed_train_samples` and `skipped_train_samples` too."""

    def set_progress(self, values: dict[str, Any]) -> None: ...

    def iteration(self) -> int: ...

    def consumed_samples(self) -> int: ...

    def samples_seen(self, step_result: tuple) -> int:
        """In the step for which `train_step` has just returned this."""

    def add_skipped_samples(self, count: int) -> None: ...

    def count_skipped_step_as(self, steps: int) -> None:
        """Call this before the loop counts it, which that does by the replicas of its own world."""

    def packed_lengths(self) -> torch.Tensor | None:
        """The sums of this step's sequence lengths and their squares, if the loop adds them up."""

    def set_random_seed(self, seed: int) -> None:
        """As at start-up: each rank derives its generators' seeds from this one."""

    def request_exit(self) -> None:
        """As if this rank had received the exit signal."""

    def timers(self) -> Any: ...

    def writers(self) -> tuple[Any, Any]:
        """This rank's for TensorBoard and for W&B, or None for each that it lacks."""

    def tracker_in(self, directory: str) -> str:
        """The file that names its last checkpoint."""

    def iteration_saved(self, *args: Any, **kwargs: Any) -> int:
        """By a call of `save_checkpoint`, or of `save_checkpoint_and_time`."""

    def save_now(self, *args: Any, **kwargs: Any) -> None:
        """The arguments are those of `checkpoint_and_decide_exit`."""

    def has_pending_save(self) -> bool: ...

    def finish_saves(self) -> None: ...

    def abandon_saves(self) -> None:
        """End the worker that writes them in the background."""
