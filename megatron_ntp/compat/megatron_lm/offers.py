"""Whether the Megatron that is imported has what NTP needs, and the patching of one that does.

A fork keeps the version number of whatever it was forked from, so that number decides nothing.
"""

import argparse
import hashlib
import importlib
import importlib.metadata
import os
import sys
from functools import cache
from pathlib import Path

from megatron_ntp.compat import patches
from megatron_ntp.compat.lookup import find, has, missing
from megatron_ntp.compat.mcore import needs as core_needs
from megatron_ntp.compat.megatron_lm import needs
from megatron_ntp.compat.stdlib import actions_of
from megatron_ntp.errors import UserError

# See `fingerprint`.
TESTED = {
    "7848f9a7472b6d6c": "megatron-core 0.19.2",
    "0c4c49d2fbe3d166": "megatron-core 0.20.1",
    "92ef378f2e357cf3": "megatron-core 0.21.0",
    "0e009db40bc97ae8": "Megatron-LM d98e8a64dd",
}
_NVRX_READER = "nvidia_resiliency_ext.checkpointing.async_ckpt.cached_metadata_filesystem_reader"


def nvrx_saves_asynchronously() -> bool:
    """Megatron's own rule, which is by NVRx's version."""
    major, minor = importlib.metadata.version("nvidia-resiliency-ext").split(".")[:2]
    return (int(major), int(minor)) >= (0, 6)


def import_megatron() -> None:
    """Some commits cannot be imported beside an old NVRx, though they can do without any."""
    if "megatron.core" in sys.modules or nvrx_saves_asynchronously():
        return
    nvrx = importlib.import_module("nvidia_resiliency_ext")
    vars(nvrx).setdefault("__version__", importlib.metadata.version("nvidia-resiliency-ext"))
    sys.modules[_NVRX_READER] = None  # type: ignore[assignment]
    try:
        importlib.import_module("megatron.core")
    finally:
        del sys.modules[_NVRX_READER]


@cache
def megatron_parser() -> argparse.ArgumentParser:
    add_flags = find("megatron.training.arguments").add_megatron_arguments
    return add_flags(argparse.ArgumentParser(add_help=False))


def missing_flags() -> list[str]:
    if not has("megatron.training.arguments", "add_megatron_arguments"):
        return []  # which is named itself
    offered = {action.dest for action in actions_of(megatron_parser())}
    return [f"--{name.replace('_', '-')}" for name in needs.FLAGS.split() if name not in offered]


def location() -> Path:
    return Path(find("megatron.core").__file__).parents[1]


def refuse(lacks: list[str]) -> None:
    if lacks:
        raise UserError(
            f"the Megatron in {location()} lacks what megatron-ntp needs: {', '.join(lacks)}. "
            f"These have it: {', '.join(TESTED.values())}."
        )


def fingerprint() -> str:
    digest = hashlib.sha256()
    for path in sorted(
        p for part in ("core", "training") for p in location().glob(f"{part}/**/*.py")
    ):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def untested_notice() -> str | None:
    if os.environ.get("MEGATRON_NTP_ALLOW_UNTESTED") == "1" or fingerprint() in TESTED:
        return None
    return (
        f"the Megatron in {location()} has all that NTP uses, but its code is untested: "
        "compare a short run that has --ntp-inject-fault with one that has no --enable-ntp"
    )


def has_older_loop() -> bool:
    """Whether it has no `TrainState`. See `older_loop`."""
    return not has("megatron.training.global_vars", "get_train_state")


def places_to_patch() -> patches.Places:
    loop = needs.OLDER_LOOP_PATCHES if has_older_loop() else needs.NEWER_LOOP_PATCHES
    core = patches.places(core_needs.PATCHES, optional=core_needs.OPTIONAL_PATCHES)
    return core | patches.places(needs.PATCHES, loop, optional=needs.OPTIONAL_PATCHES)


def needed_to_start_again() -> dict[str, str]:
    """What `release` calls, which depends on who starts the timers, writers and tokenizer."""
    owner = "megatron.training.global_vars"
    if has("megatron.training.initialize", "initialize_runtime_services"):
        return {owner: "_GLOBAL_RUN_CONFIG set_run_config"}
    if has(owner, "initialize_runtime_services"):
        return {
            owner: "_GLOBAL_RUN_CONFIG set_run_config",
            "megatron.training.argument_utils": "resolve_tokenizer_vocab_size",
            needs.TRAINING: "update_train_iters",
        }
    return {owner: "set_global_variables", needs.TRAINING: "update_train_iters"}


@cache
def install() -> None:
    """Patches nothing unless Megatron has all that NTP needs; else it names all that is missing."""
    import_megatron()
    places = places_to_patch()
    tables = core_needs.NAMES, needs.NAMES, needed_to_start_again()
    lacks = [name for table in tables for name in missing(table)]
    refuse(patches.misfits(places) + lacks + missing_flags())

    importlib.import_module("megatron_ntp.compat.megatron_lm.script_names").install()
    patches.install(places)
    core_needs.let_models_choose_their_class()
    training = find(needs.TRAINING)
    find("megatron.training").pretrain = training.pretrain
    if has_older_loop():
        from megatron_ntp.compat.megatron_lm import older_loop

        count = patches.dispatcher("get_samples_seen_in_iteration", older_loop.nominal_samples)
        setattr(training, needs.COUNTS_SAMPLES, count)
        patches.handle_innermost(older_loop.LOOP)
