"""What a node trains, in a form that another node can compare with its own."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from megatron_ntp.agent.flags import Launch

_MAY_DIFFER = (
    "--local-rank --ntp-log-dir --ntp-label --ntp-inject-fault --ntp-failed-ranks "
    "--ntp-health-check* --ntp-mirror-memory --data-cache-path --tensorboard-dir --wandb-* "
    "--one-logger-* --app-tag-*"
)
"""They name a node's own things, or a run by its time, and change no result."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _plain(value: str) -> str:
    with suppress(ValueError):
        return value if value.isdecimal() else repr(float(value)).removesuffix(".0")
    return value


def _values_by_flag(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Of a flag that is given twice, the last counts."""
    values: list[str] = []
    flags = {"the script's own arguments": values}
    for word in arguments:
        if word.startswith("--"):
            flag, *values = word.split("=", 1)
            flags[os.fsencode(flag).decode(errors="replace").replace("_", "-")] = values
        else:
            values.append(word)
    return flags


def digests(launch: Launch) -> dict[str, str]:
    """By what a message would call each part."""
    script = os.fsencode(launch.script or "")
    if launch.script and not launch.is_module:
        script = Path(launch.script).read_bytes()
    return {"the training script": _digest(script)} | {
        flag: _digest(os.fsencode("\0".join(map(_plain, values))))
        for flag, values in _values_by_flag(launch.arguments).items()
        if not any(fnmatchcase(flag, pattern) for pattern in _MAY_DIFFER.split())
    }
