"""Bridge's `GlobalState`, which lasts for the process, and its `pretrain()` on that."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from megatron.core import num_microbatches_calculator as calculator
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from megatron_ntp.compat import lookup, patches
from megatron_ntp.compat.bridge.needs import TRAINING
from megatron_ntp.compat.megatron_lm import async_saves


def training(module: str) -> Any:
    return lookup.find(f"{TRAINING}.{module}")


def _counted_by_loop(cfg: Any) -> int:
    """A step's samples, as the loop counts them: by the replicas of its own world."""
    replicas = parallel_state.get_data_parallel_world_size()
    return replicas * cfg.train.micro_batch_size * calculator.get_num_microbatches()


class BridgeState:
    """A `TrainerState`. As a handler of patches, it corrects the loop's counts."""

    def __init__(self, launched: float) -> None:
        self._launched = launched
        self._bridge: Any = None
        self._count_samples = patches.dispatcher(
            "get_samples_seen_in_iteration", calculator.get_current_running_global_batch_size
        )
        self._uncounted = 0
        """The samples of this step that the loop is going to miss."""
        self._logged_operations: float | None = None
        """Up to the last line of the log before a fault, until the loop has been given them."""

    @patches.handles("setup")
    def note_state(self, stock: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
        self._bridge, state.start_time = state, self._launched
        return stock(state, *args, **kwargs)

    def open(self, cfg: Any) -> None:
        self._bridge = training("state").GlobalState()
        self._bridge.cfg = cfg

    def pretrain(self, forward_step: Any, callbacks: Any) -> None:
        """As under NVRx's in-process restart, for which Bridge leaves the clean-up to us."""
        restarter = SimpleNamespace(iteration=0)
        training("pretrain")._pretrain(
            self._bridge, forward_step, callbacks, dist.HashStore(), restarter
        )

    def bind(self, forward_step: Any) -> Any:
        return training("train").prepare_forward_step_func(forward_step, self._bridge)

    def enter(self, args: Namespace, cfg: Any) -> None:
        """Bridge's set-up makes all that it needs."""

    def leave(self) -> None:
        bridge = self._bridge
        for name, close in _CLOSERS.items():
            if logger := getattr(bridge, name):
                getattr(logger, close)()
            setattr(bridge, name, None)
        training("initialize").destroy_global_state()
        # Without its handler, the exit signal would kill a rank that is between two generations.
        handler, bridge._signal_handler = bridge._signal_handler, None
        bridge.reset_for_restart()
        bridge._signal_handler, self._uncounted, self._logged_operations = handler, 0, None

    # Progress.

    def progress(self) -> dict[str, Any]:
        state = vars(self._bridge.train_state)
        numbers = {name: value for name, value in state.items() if not name.startswith("do_")}
        logged = self._logged_operations
        if logged is None:
            logged = getattr(self._bridge, "_flops_at_last_log", None)
        return numbers | {"iteration": numbers.pop("step"), "logged operations": logged}

    def set_progress(self, values: dict[str, Any]) -> None:
        numbers = values | {"step": values["iteration"]}
        self._logged_operations, _ = numbers.pop("logged operations"), numbers.pop("iteration")
        vars(self._bridge.train_state).update(numbers)
        calculator.update_num_microbatches(values["consumed_train_samples"])

    def iteration(self) -> int:
        return self._bridge.train_state.step

    def consumed_samples(self) -> int:
        return self._bridge.train_state.consumed_train_samples

    def samples_seen(self, step_result: tuple) -> int:
        return self._count_samples()

    def add_skipped_samples(self, count: int) -> None:
        state = self._bridge.train_state
        state.skipped_train_samples = max(state.skipped_train_samples + count, 0)

    def count_skipped_step_as(self, steps: int) -> None:
        state, samples = (
            self._bridge.train_state,
            calculator.get_current_running_global_batch_size(),
        )
        missed = steps * samples - _counted_by_loop(self._bridge.cfg)
        state.consumed_train_samples += missed
        state.skipped_train_samples += missed
        state.step += steps - 1

    @patches.handles("train_step")
    def train_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cfg, samples = self._bridge.cfg, self._count_samples()
        self._uncounted = samples - _counted_by_loop(cfg)
        if self._logged_operations is not None:
            self._bridge._flops_at_last_log, self._logged_operations = self._logged_operations, None
        result = stock(*args, **kwargs)
        surplus = samples - calculator.get_current_running_global_batch_size()
        if surplus and cfg.train.train_samples and not result[1]:
            args[4].step(increment=surplus)
        return result

    @patches.handles("num_floating_point_operations")
    def count_operations(
        self, stock: Callable[..., float], cfg: Any, batch_size: int = 1, *args: Any, **sums: Any
    ) -> float:
        """The first thing that the loop calls once it has counted a step."""
        self._bridge.train_state.consumed_train_samples += self._uncounted
        if self._uncounted and (tokens := sums.get("seqlen_sum")):
            factor = batch_size * cfg.model.seq_length / tokens
            sums |= {name: sums[name] * factor for name in ("seqlen_sum", "seqlen_squared_sum")}
        self._uncounted = 0
        return stock(cfg, batch_size, *args, **sums)

    def packed_lengths(self) -> None:
        """Bridge takes each rank's own for every replica's."""

    def set_random_seed(self, seed: int) -> None:
        cfg = self._bridge.cfg
        training("initialize")._set_random_seed(
            seed,
            te_rng_tracker=cfg.rng.te_rng_tracker,
            use_cudagraphable_rng=cfg.model.cuda_graph_impl != "none",
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )

    def request_exit(self) -> None:
        self._bridge.signal_handler._signal_received = True

    # The log.

    def timers(self) -> Any:
        return self._bridge.timers

    def writers(self) -> tuple[Any, Any]:
        return self._bridge.tensorboard_logger, self._bridge.wandb_logger

    # Saves.

    def tracker_in(self, directory: str) -> str:
        return training("checkpointing").get_checkpoint_tracker_filename(directory)

    def iteration_saved(self, *args: Any, **kwargs: Any) -> int:
        return self.iteration()

    def save_now(self, *args: Any, **kwargs: Any) -> None:
        loop = training("train")
        given = inspect.signature(loop.checkpoint_and_decide_exit).bind(*args, **kwargs).arguments
        loop.save_checkpoint_and_time(**given)

    def has_pending_save(self) -> bool:
        return not training("checkpointing").is_empty_async_queue(self._bridge)

    def finish_saves(self) -> None:
        bridge = self._bridge
        training("checkpointing").maybe_finalize_async_save(bridge, bridge.cfg.checkpoint, True)

    def abandon_saves(self) -> None:
        calls, self._bridge._async_calls_queue = self._bridge._async_calls_queue, None
        if calls is not None:
            async_saves.hurry(calls)
            calls.close(abort=True)
            async_saves.drop_results()


_CLOSERS = {"_mlflow_logger": "end_run", "_comet_logger": "end"}


def save_worker_on(gpu: int) -> AbstractContextManager[Any]:
    """Bridge gives its checkpoint worker the rank's number, which that takes for its device."""
    return patch.object(training("state"), "get_rank_safe", lambda: gpu)


def without_imported_weights(cfg: Any) -> None:
    """Drops the hook by which a provider reads a Hugging Face model's weights into a new model."""

    def is_kept(hook: Any) -> bool:
        return getattr(getattr(hook, "func", hook), "__name__", "") != "load_weights_hf_to_megatron"

    for name in ("_pre_wrap_hooks", "pre_wrap_hooks"):
        if hooks := vars(cfg.model).get(name):
            vars(cfg.model)[name] = [*filter(is_kept, hooks)]
