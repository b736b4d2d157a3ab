"""The buffers of DeepEP and HybridEP, which Megatron keeps in a module's globals."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron_ntp.compat import lookup

_NAMES = ("_buffer", "_hybrid_ep_buffer")


def _globals() -> dict[str, Any]:
    return vars(lookup.find("megatron.core.transformer.moe.fused_a2a"))


def free() -> None:
    """DeepEP's waits for all of its ranks, so a rank that has lost a teammate stays in here."""
    _globals().update(dict.fromkeys(_NAMES))


@contextmanager
def kept() -> Iterator[None]:
    """Through Megatron's clean-up. They belong to a team's own group, and are slow to set up."""
    buffers = {name: _globals().get(name) for name in _NAMES}
    yield
    _globals().update(buffers)
