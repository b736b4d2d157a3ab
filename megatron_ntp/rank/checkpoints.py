"""Which checkpoint, if any, a generation's healthy ranks load."""

import os
from contextlib import suppress
from typing import Any

from megatron.training import get_args
from megatron.training.checkpointing import get_checkpoint_tracker_filename

from megatron_ntp.compat.release import set_options
from megatron_ntp.errors import UserError


def saved_since(launched: float) -> int:
    """The last iteration that this launch has saved in full, or 0."""
    if get_args().save:
        with suppress(OSError, ValueError):
            tracker = get_checkpoint_tracker_filename(get_args().save)
            if os.path.getmtime(tracker) >= launched:
                with open(tracker) as file:
                    return int(file.read())
    return 0


def load_nothing(args: Any, cfg: Any) -> None:
    set_options(args, cfg.checkpoint, load=None, pretrained_checkpoint=None)


def load_latest(args: Any, cfg: Any, launched: float) -> None:
    """For a job that has trained and then lost both copies of a shard."""
    if saved_since(launched):
        # Flags meant for the first load must not apply to the job's own checkpoint.
        first_load_only = {"ckpt_step": None, "override_ckpt_iteration": None, "finetune": False}
        everything = {"no_load_optim": False, "load_optim": True}
        everything |= {"no_load_rng": False, "load_rng": True}
        set_options(args, cfg.checkpoint, load=args.save, **first_load_only, **everything)
    elif not any(
        directory and os.path.exists(get_checkpoint_tracker_filename(directory))
        for directory in (args.load, args.pretrained_checkpoint)
    ):
        raise UserError(
            "both copies of a shard of the training state are lost, and there is no checkpoint "
            "to resume from"
        )
