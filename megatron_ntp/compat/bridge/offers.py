"""Whether the Megatron-Bridge that a script imports has what NTP needs, and its patching."""

from functools import cache
from types import ModuleType

import wrapt

from megatron_ntp.compat import lookup, patches
from megatron_ntp.compat.bridge import needs
from megatron_ntp.errors import UserError

TESTED = "megatron-bridge 0.8.0"


def _install(module: ModuleType) -> None:
    if not lacks():
        patches.install(patches.places(needs.PATCHES, optional=needs.OPTIONAL_PATCHES))
    vars(module)["pretrain"] = patches.dispatcher(needs.ENTRY, module.pretrain)


@cache
def install_once_imported() -> None:
    """A job for Megatron-LM does not pay for that import, which takes seconds."""
    wrapt.register_post_import_hook(_install, needs.PRETRAIN)


@cache
def lacks() -> list[str]:
    return patches.misfits(patches.places(needs.PATCHES, optional={})) + lookup.missing(needs.NAMES)


def require_all() -> None:
    if lacks():
        raise UserError(
            f"this Megatron-Bridge lacks what megatron-ntp needs: {', '.join(lacks())}. "
            f"{TESTED} has it."
        )
