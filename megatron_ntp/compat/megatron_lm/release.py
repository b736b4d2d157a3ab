"""Megatron's global state, read and written alike wherever a release or a checkout keeps it.

Options and progress have been moving from `args` to the run config and `TrainState`, and the start
of timers, writers and the tokenizer from the parser, by way of the script, into `pretrain`.
"""

import dataclasses
import inspect
import io
import os
import sys
import time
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
LOOPS_OWN_OPTIONS = (*_PROGRESS, "curr_iteration", "rank", "world_size")
"""Fields of `args` that change as any job trains."""
_SECTIONS = {
    "checkpoint": "async_ckpt_use_cpu_shm ckpt_step dist_ckpt_optim_fully_reshardable finetune "
    "load load_optim load_rng override_ckpt_iteration pretrained_checkpoint",
    "train": "micro_batch_size train_iters",
    "validation": "eval_interval",
}
"""The options that NTP sets, by their section of the run config."""
_SECTION_OF = {name: section for section, names in _SECTIONS.items() for name in names.split()}
_NEGATED_IN_ARGS = ("load_optim", "load_rng")
_ONLY_IN_ARGS = () if _PRETRAIN_STARTS_SERVICES else ("override_ckpt_iteration",)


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
    """Call this before the loop counts it, which that does by the replicas of its own world.

    A loop that starts from `args` counts a skipped step only there.
    """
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
    """In the step for which `train_step` has just returned this."""
    return step_result[8] if _HAS_TRAIN_STATE else LOOP.samples


def last_step(args: Namespace, cfg: PretrainConfigContainer) -> int:
    return cfg.train.train_iters or args.train_iters


def set_progress(values: dict[str, Any]) -> None:
    _state().update(values)
    LOOP.progress.clear()
    if "resume_iteration" not in values:  # the loop starts from `args`
        vars(get_args()).update({name: values[name] for name in _PROGRESS})
        get_args().curr_iteration = values["iteration"]
    num_microbatches_calculator.update_num_microbatches(values["consumed_train_samples"])


def packed_lengths() -> torch.Tensor | None:
    """The sums of this step's sequence lengths and their squares, for the count of operations."""
    return getattr(training, "_seqlen_stats_in_iteration", None)


def _interval_timer() -> Any:
    return get_timers()("interval-time", log_level=0)


def seconds_in_log_interval() -> float:
    """Without the synchronisation that the timer's own methods make."""
    timer = _interval_timer()
    return timer._elapsed + (time.time() - timer._start_time) * timer._started


def add_to_log_interval(seconds: float) -> None:
    _interval_timer()._elapsed += seconds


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


def batch_calculator() -> Any:
    return num_microbatches_calculator._GLOBAL_NUM_MICROBATCHES_CALCULATOR


def count_duration_from(launched: float) -> None:
    training._TRAIN_START_TIME = launched
    # `pretrain` has a collective that only ranks with this set take part in, and it sets it.
    if training._STARTUP_TIMESTAMPS["program_start"] is None:
        training.set_startup_timestamps(program_start=launched)


def set_random_seed(seed: int) -> None:
    """As at start-up: each rank derives its generators' seeds from this one."""
    initialize._set_random_seed(seed, te_rng_tracker=get_args().te_rng_tracker)


def request_exit() -> None:
    """As if this rank had received the exit signal."""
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
    """Make `pretrain` callable again after `leave`."""
    if _PARSER_STARTS_SERVICES:
        global_vars.set_global_variables(args)
    else:
        global_vars.set_args(args)
    register_config(cfg)


def transforms_model(cfg: PretrainConfigContainer) -> bool:
    """Whether `pretrain` does more to what the builder returns than to wrap it."""
    names = "pre_wrap_hooks", "post_wrap_hooks", "transformations"
    return any(getattr(cfg.model, name, None) for name in names)


def non_persistent_directory(args: Namespace, directory: str) -> str | None:
    """For a job that saves to, or loads from, `directory`."""
    if args.non_persistent_ckpt_type != "global":
        return None
    beside = os.path.join(directory, checkpointing._NON_PERSISTENT_CKPT_SUBDIR)
    return args.non_persistent_global_ckpt_dir or beside


def save_now(*args: Any, **kwargs: Any) -> None:
    """The arguments are those of `checkpoint_and_decide_exit`."""
    given = inspect.signature(training.checkpoint_and_decide_exit).bind(*args, **kwargs).arguments
    training.save_checkpoint_and_time(given.pop("iteration"), **given)


def has_pending_save() -> bool:
    return bool(get_args().async_save) and not async_utils.is_empty_async_queue()


def _close_writers() -> None:
    if writer := global_vars.get_tensorboard_writer():
        writer.close()
    if wandb := global_vars.get_wandb_writer():
        wandb.finish()
    global_vars._GLOBAL_TENSORBOARD_WRITER = global_vars._GLOBAL_WANDB_WRITER = None


def silence() -> None:
    """Log nothing more until Megatron's loop is left."""
    _close_writers()
    sys.stdout = io.StringIO()


def leave() -> None:
    """Drop Megatron's global state, with the parts that its own clean-up misses."""
    _close_writers()
    training.destroy_global_state()
    destroy_moe_metrics_tracker()
    if (lengths := packed_lengths()) is not None:
        lengths.zero_()  # of a step that was cut short
    LOOP.progress.clear()


@contextmanager
def restored_afterwards(*objects: Any) -> Iterator[None]:
    """Whatever is assigned to the objects' attributes inside the block is undone."""

    def restore(target: Any, attributes: dict[str, Any]) -> None:
        vars(target).clear()
        vars(target).update(attributes)

    with ExitStack() as stack:
        for target in objects:
            stack.callback(restore, target, dict(vars(target)))
        yield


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


def configs(args: Namespace, cfg: PretrainConfigContainer) -> dict[str, Any]:
    """All that holds the job's options, by name."""
    sections = {name: each for name, each in vars(cfg).items() if dataclasses.is_dataclass(each)}
    sections = {f"{name} options": each for name, each in sections.items() if name != "model"}
    # On 0.20, a script with its own model provider has no model config.
    models = {"model options": cfg.model.transformer, "builder options": cfg.model} if cfg.model else {}
    return {"args": args, "model options": args} | models | sections


def require_options(args: Namespace, cfg: PretrainConfigContainer) -> None:
    """An option that has been renamed would be set in vain."""
    lacks = [
        f"{section}.{name}"
        for name, section in _SECTION_OF.items()
        if not hasattr(args if name in _ONLY_IN_ARGS else getattr(cfg, section), name)
    ]
    offers.refuse([f"the option {name}" for name in lacks])


def set_options(args: Namespace, cfg: PretrainConfigContainer, **options: Any) -> None:
    """In `args` and in the run config, as releases read either. Start-up has looked for each."""
    for name, value in options.items():
        if name not in _ONLY_IN_ARGS:
            setattr(getattr(cfg, _SECTION_OF[name]), name, value)
        if name in _NEGATED_IN_ARGS:
            setattr(args, f"no_{name}", not value)
        if name in args:
            setattr(args, name, value)


def set_model_options(args: Namespace, cfg: PretrainConfigContainer, **options: Any) -> None:
    for name, value in options.items():
        holders = [
            each for each in (args, configs(args, cfg)["model options"]) if hasattr(each, name)
        ]
        offers.refuse([] if holders else [f"the option {name}"])
        for holder in holders:
            setattr(holder, name, value)


@contextmanager
def with_micro_batch_size(cfg: PretrainConfigContainer, size: int) -> Iterator[None]:
    """A script reads it to learn the shape of what its TP group's first rank will send."""
    args, before = get_args(), get_args().micro_batch_size
    set_options(args, cfg, micro_batch_size=size)
    try:
        yield
    finally:
        set_options(args, cfg, micro_batch_size=before)
