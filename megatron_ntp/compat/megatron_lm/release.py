"""Megatron's global state, read and written alike wherever a release or a checkout keeps it.

It is a `TrainerState`, whose protocol says what each function is for.

Options and progress have been moving from `args` to the run config and `TrainState`, and the start
of timers, writers and the tokenizer from the parser, by way of the script, into `pretrain`.
"""

import inspect
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core import num_microbatches_calculator, parallel_state, utils
from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker
from megatron.training import (
    argument_utils,
    async_utils,
    checkpointing,
    get_args,
    get_timers,
    global_vars,
    initialize,
    training,
)
from megatron.training.config import PretrainConfigContainer

from megatron_ntp.compat import lookup
from megatron_ntp.compat.megatron_lm import async_saves, offers
from megatron_ntp.compat.megatron_lm.older_loop import LOOP

_HAS_TRAIN_STATE = not offers.has_older_loop()
_PARSER_STARTS_SERVICES = not hasattr(global_vars, "initialize_runtime_services")
_PRETRAIN_STARTS_SERVICES = hasattr(initialize, "initialize_runtime_services")
_PROGRESS = (
    "iteration",
    "consumed_train_samples",
    "skipped_train_samples",
    "consumed_valid_samples",
    "num_floating_point_operations_so_far",
)


def _state() -> dict[str, Any]:
    if _HAS_TRAIN_STATE:
        state = global_vars.get_train_state()
        return vars(state) if state else {}
    return {name: getattr(global_vars._GLOBAL_ARGS, name, 0) for name in _PROGRESS} | LOOP.progress


def progress() -> dict[str, Any]:
    """With whatever plain fields a fork has added to `TrainState`."""
    return {name: value for name, value in _state().items() if type(value) in (int, float, bool)}


def iteration() -> int:
    return _state().get("iteration", 0)


def consumed_samples() -> int:
    return _state()["consumed_train_samples"]


def count_skipped_step_as(steps: int) -> None:
    """A loop that starts from `args` counts a skipped step only there."""
    calculator, state, args = num_microbatches_calculator, _state(), vars(get_args())
    counted = parallel_state.get_data_parallel_world_size() * args["micro_batch_size"]
    counted *= calculator.get_num_microbatches()
    samples = steps * calculator.get_current_running_global_batch_size()
    counts_in_state = "resume_iteration" in state
    for name in ("consumed_train_samples", "skipped_train_samples"):
        state[name] += samples - counted * counts_in_state
        if not counts_in_state:
            args[name] += samples - counted
    (state if _HAS_TRAIN_STATE else LOOP.progress)["iteration"] = (
        iteration() + steps - counts_in_state
    )


def samples_seen(step_result: tuple) -> int:
    return step_result[8] if _HAS_TRAIN_STATE else LOOP.samples


def set_progress(values: dict[str, Any]) -> None:
    _state().update(values)
    LOOP.progress.clear()
    if "resume_iteration" not in values:  # the loop starts from `args`
        vars(get_args()).update({name: values[name] for name in _PROGRESS})
        get_args().curr_iteration = values["iteration"]
    num_microbatches_calculator.update_num_microbatches(values["consumed_train_samples"])


def packed_lengths() -> torch.Tensor | None:
    return getattr(training, "_seqlen_stats_in_iteration", None)


def timers() -> Any:
    return get_timers()


def writers() -> tuple[Any, Any]:
    return global_vars.get_tensorboard_writer(), global_vars.get_wandb_writer()


def arguments_of_pretrain(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Those that a script has given, by name."""
    return inspect.signature(training.pretrain).bind(*args, **kwargs).arguments


def share_callback_manager(arguments: dict[str, Any]) -> Any:
    """Have all calls of `pretrain` share one manager. Returns it, if Megatron has callbacks."""
    if not hasattr(training, "normalize_callbacks"):
        return None
    arguments["callbacks"] = training.normalize_callbacks(arguments.get("callbacks"))
    return arguments["callbacks"]


def add_skipped_samples(count: int) -> None:
    state = _state() if _HAS_TRAIN_STATE else vars(get_args())
    state["skipped_train_samples"] = max(state["skipped_train_samples"] + count, 0)


def count_duration_from(launched: float) -> None:
    training._TRAIN_START_TIME = launched
    # `pretrain` has a collective that only ranks with this set take part in, and it sets it.
    if training._STARTUP_TIMESTAMPS["program_start"] is None:
        training.set_startup_timestamps(program_start=launched)


def set_random_seed(seed: int) -> None:
    initialize._set_random_seed(seed, te_rng_tracker=get_args().te_rng_tracker)


def request_exit() -> None:
    global_vars.get_signal_handler()._signal_received = True


def register_config(cfg: PretrainConfigContainer) -> None:
    """Do what a release expects of the script, for a script that is older than the release."""
    async_saves.renew_own_results(get_args())
    if _PARSER_STARTS_SERVICES:
        return
    if global_vars._GLOBAL_RUN_CONFIG is None:
        global_vars.set_run_config(cfg)
    if not _PRETRAIN_STARTS_SERVICES and global_vars._GLOBAL_TIMERS is None:
        global_vars.initialize_runtime_services(get_args(), training=True)
        argument_utils.resolve_tokenizer_vocab_size(cfg, get_args().padded_vocab_size)


def finalize(cfg: PretrainConfigContainer) -> None:
    """As much checking and completing as this Megatron's run config has."""
    if complete := getattr(cfg, "finalize", None) or getattr(cfg, "validate", None):
        complete()


def nominal_tokenizer(cfg: PretrainConfigContainer) -> Any:
    """Built before any layout is chosen, as the vocabulary's padding depends on the TP degree."""
    finalize(cfg)
    if global_vars._GLOBAL_TOKENIZER is None:
        takes_config = lookup.parameters(global_vars._build_tokenizer)[0] != "args"
        global_vars._build_tokenizer(*[cfg] * takes_config, get_args())
    return global_vars.get_tokenizer()


def reuse_tokenizer(tokenizer: Any) -> Any:
    global_vars._GLOBAL_TOKENIZER = tokenizer
    return tokenizer


def enter(args: Namespace, cfg: PretrainConfigContainer) -> None:
    if _PARSER_STARTS_SERVICES:
        global_vars.set_global_variables(args)
    else:
        global_vars.set_args(args)
    register_config(cfg)


def tracker_in(directory: str) -> str:
    return checkpointing.get_checkpoint_tracker_filename(directory)


def iteration_saved(iteration: int, *args: Any, **kwargs: Any) -> int:
    return iteration


def finish_saves() -> None:
    training.maybe_finalize_async_save(blocking=True)


def abandon_saves() -> None:
    async_saves.abandon()


def save_now(*args: Any, **kwargs: Any) -> None:
    given = inspect.signature(training.checkpoint_and_decide_exit).bind(*args, **kwargs).arguments
    training.save_checkpoint_and_time(given.pop("iteration"), **given)


def has_pending_save() -> bool:
    return bool(get_args().async_save) and not async_utils.is_empty_async_queue()


def leave() -> None:
    """With the parts that Megatron's own clean-up misses."""
    global_vars._GLOBAL_TENSORBOARD_WRITER = global_vars._GLOBAL_WANDB_WRITER = None
    training.destroy_global_state()
    destroy_moe_metrics_tracker()
    if (lengths := packed_lengths()) is not None:
        lengths.zero_()  # of a step that was cut short
    LOOP.progress.clear()


@contextmanager
def assuming_te(version: str) -> Iterator[None]:
    """Where Transformer Engine is missing, Megatron takes this for its version."""
    with ExitStack() as stack:
        if not utils.is_te_min_version("0.1"):
            stack.callback(setattr, utils, "_te_version", None)
            utils._te_version = utils.PkgVersion(version)
        yield


def model_config(args: Namespace) -> Any:
    """A hybrid's if the flags have a pattern of layers, and else a GPT's."""
    if args.hybrid_layer_pattern:
        return argument_utils.hybrid_config_from_args(args)
    return argument_utils.gpt_config_from_args(args)
