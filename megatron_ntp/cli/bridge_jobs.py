"""How `check`, `simulate` and `plan` take a Bridge script, or the name of one of its recipes."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace

from megatron_ntp.compat.bridge.scripts import is_for_bridge
from megatron_ntp.compat.megatron_lm import offers
from megatron_ntp.compat.quiet import quietly
from megatron_ntp.config import NtpConfig
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.hardware import built_in_hardware
from megatron_ntp.estimate.config.job_config import Config, config_from, load_config

_RECIPE = re.compile(r"\w+_pretrain_\w+")
_MADE_FOR = re.compile(r"_(\d+)gpu_([a-z]+\d+)_")
"""In the name of a recipe's function."""


def names_one(words: Sequence[str]) -> bool:
    first = words[0] if words else ""
    return is_for_bridge(first) if os.path.exists(first) else bool(_RECIPE.fullmatch(first))


def pretend_to_be_a_rank(world_size: int) -> None:
    os.environ.update(CUDA_VISIBLE_DEVICES="", RANK="0", WORLD_SIZE=str(world_size))
    os.environ.pop("MASTER_ADDR", None)  # so that a script cannot wait for a world
    offers.install()


def _count(text: str | None) -> int | None:
    return load_config(None, [f"world-size={text}"]).world_size if text else None


def load(options: argparse.Namespace, words: Sequence[str]) -> Config:
    """Raises `Refused` if NTP cannot run it."""
    job, *rest = words
    ntp, arguments = NtpConfig.split_from([*rest, "--enable-ntp"])
    gpus, hardware = _count(options.world_size), options.hardware
    with quietly(), redirect_stdout(io.StringIO()):
        pretend_to_be_a_rank((gpus or 1 + ntp.spares) - ntp.spares)
        from megatron_ntp.trainers.bridge import dry_run

        if os.path.exists(job):
            sys.path.insert(0, os.path.dirname(os.path.realpath(job)))
            cfg = dry_run.config_of_script(job, arguments) if gpus else None
        elif arguments:
            raise UserError(f"a recipe takes only NTP's own flags, and not {arguments[0]}")
        else:
            recipe = dry_run.find_recipe(job)
            if made_for := _MADE_FOR.search(recipe.__name__):
                gpus = gpus or int(made_for[1]) + ntp.spares
                hardware = hardware or (made_for[2] if made_for[2] in built_in_hardware() else None)
            cfg = dry_run.config_of_recipe(recipe)
        if not gpus:
            raise UserError("the number of GPUs is not known; pass --world-size")
        ntp.check_against(gpus)
        pretend_to_be_a_rank(gpus - ntp.spares)
        flags = dry_run.accepted_flags(cfg, ntp)
    own = [word for word in _without(rest, arguments) if word != "--enable-ntp"]
    config = load_config(None, [f"world-size={gpus}", *options.set], hardware, [*flags, *own])
    return replace(config, unknown=[])


def _without(words: Sequence[str], part: Sequence[str]) -> list[str]:
    """`part` are some of the words, in their order."""
    left = list(part)
    return [word for word in words if not (left and word == left[0] and left.pop(0) is not None)]


def job_from(options: argparse.Namespace, words: Sequence[str]) -> Config:
    """For either trainer."""
    return load(options, words) if names_one(words) else config_from(options, words)
