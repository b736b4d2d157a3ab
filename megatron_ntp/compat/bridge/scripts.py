"""Tells a script for Megatron-Bridge from one for Megatron-LM, before either has run."""

import importlib.util
from contextlib import suppress
from pathlib import Path


def is_for_bridge(script: str | None, is_module: bool = False) -> bool:
    """Whether its text names the package. A rank goes by which `pretrain()` is called."""
    with suppress(OSError, ImportError, ValueError):
        if script and is_module and "." not in script:  # finding any other would import its package
            script = getattr(importlib.util.find_spec(script), "origin", None)
        return bool(script) and b"megatron.bridge" in Path(script or "").read_bytes()
    return False
