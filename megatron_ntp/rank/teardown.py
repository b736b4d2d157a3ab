"""Frees everything of a generation before the next one builds its own."""

import gc
import threading
import traceback
from typing import Any

import torch

from megatron_ntp import device
from megatron_ntp.compat import features, release
from megatron_ntp.compat.abort import Aborter

_MOST_COLLECTIONS = 5


def release_frames(error: BaseException | None) -> None:
    """Free what an error's frames hold now, by reference count, and not in a later collection.

    Early releases of Python 3.12 crash on collecting a cycle with a memoryview, as a save has.
    """
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def tear_down(aborter: Aborter, args: Any) -> None:
    groups: list[Any] = aborter.close()
    Aborter.current = None
    features.reset_global_state(args)
    release.leave()
    # A backward pass that was cut short leaves tasks queued, which hold the model until the next.
    torch.zeros((), requires_grad=True).clone().backward()
    gc.enable()
    # Cycles that pass through autograd's C++ nodes come loose one collection after another.
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            break
    device.release_cached_memory()
    # A gloo group's destructor waits for operations in flight, which may take until their timeout.
    threading.Thread(target=groups.clear, name="ntp-reaper", daemon=True).start()
