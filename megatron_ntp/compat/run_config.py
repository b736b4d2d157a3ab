"""A job's options, read and set wherever it keeps them: in `args` and in its run config's sections.

Bridge's sections derive from Megatron-LM's. Its `args` are NTP's own flat copy of them.
"""

import dataclasses
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from megatron_ntp.compat.megatron_lm import offers

LOOPS_OWN_OPTIONS = (
    "iteration",
    "curr_iteration",
    "consumed_train_samples",
    "skipped_train_samples",
    "consumed_valid_samples",
    "num_floating_point_operations_so_far",
    "rank",
    "world_size",
)
"""Fields of `args` that change as any job trains."""
_SECTIONS = {
    "checkpoint": "async_ckpt_use_cpu_shm async_save ckpt_step dist_ckpt_optim_fully_reshardable "
    "finetune load load_optim load_rng override_ckpt_iteration pretrained_checkpoint",
    "train": "micro_batch_size train_iters",
    "validation": "eval_interval",
}
"""The options that NTP sets, by their section of the run config."""
_SECTION_OF = {name: section for section, names in _SECTIONS.items() for name in names.split()}
_NEGATED_IN_ARGS = ("load_optim", "load_rng")
_LATE_TO_LEAVE_ARGS = ("override_ckpt_iteration",)


def model_of(cfg: Any) -> Any:
    """The `TransformerConfig`. One of Bridge's providers is that itself."""
    return getattr(cfg.model, "transformer", cfg.model)


def configs(args: Namespace, cfg: Any) -> dict[str, Any]:
    """All that holds the job's options, by name."""
    sections = {name: each for name, each in vars(cfg).items() if dataclasses.is_dataclass(each)}
    sections = {f"{name} options": each for name, each in sections.items() if name != "model"}
    if cfg.model is not model_of(cfg):
        sections["builder options"] = cfg.model
    # Before 0.21, a script with its own model provider has no model config.
    return {"args": args, "model options": model_of(cfg) or args} | sections


def require_options(args: Namespace, cfg: Any) -> None:
    """An option that has been renamed would be set in vain."""
    lacks = [
        f"the option {section}.{name}"
        for name, section in _SECTION_OF.items()
        if not hasattr(getattr(cfg, section), name)
        and not (name in _LATE_TO_LEAVE_ARGS and name in args)
    ]
    offers.refuse(lacks)


def set_options(args: Namespace, cfg: Any, **options: Any) -> None:
    """In `args` and in the run config, as releases read either. Start-up has looked for each."""
    for name, value in options.items():
        if hasattr(section := getattr(cfg, _SECTION_OF[name]), name):
            setattr(section, name, value)
        if name in _NEGATED_IN_ARGS:
            setattr(args, f"no_{name}", not value)
        if name in args:
            setattr(args, name, value)


def set_model_options(args: Namespace, cfg: Any, **options: Any) -> None:
    for name, value in options.items():
        holders = [each for each in (args, model_of(cfg)) if hasattr(each, name)]
        offers.refuse([] if holders else [f"the option {name}"])
        for holder in holders:
            setattr(holder, name, value)


@contextmanager
def with_micro_batch_size(args: Namespace, cfg: Any, size: int) -> Iterator[None]:
    """A script reads it to learn the shape of what its TP group's first rank will send."""
    before = args.micro_batch_size
    set_options(args, cfg, micro_batch_size=size)
    try:
        yield
    finally:
        set_options(args, cfg, micro_batch_size=before)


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


def last_step(args: Namespace, cfg: Any) -> int:
    return cfg.train.train_iters or args.train_iters


def transforms_model(cfg: Any) -> bool:
    """Whether `pretrain` does more to what the builder returns than to wrap it."""
    names = "pre_wrap_hooks _pre_wrap_hooks post_wrap_hooks _post_wrap_hooks transformations"
    return any(getattr(cfg.model, name, None) for name in names.split())


def non_persistent_directory(args: Namespace, directory: str) -> str | None:
    """For a job that saves to, or loads from, `directory`."""
    if args.non_persistent_ckpt_type != "global":
        return None
    return args.non_persistent_global_ckpt_dir or os.path.join(directory, "non_persistent")
