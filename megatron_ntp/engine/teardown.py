"""Frees what a generation held, before the next one builds its own."""

import gc
import traceback

import torch
from torch.distributed import ProcessGroup

from megatron_ntp import device
from megatron_ntp.compat.comm.abort import Aborter
from megatron_ntp.compat.comm.team_groups import let_go
from megatron_ntp.compat.mcore import expert_buffers
from megatron_ntp.engine.retained import RetainedState
from megatron_ntp.engine.trainer import Trainer

_MOST_COLLECTIONS = 5


def release_frames(error: BaseException | None) -> None:
    """Free what an error's frames hold now, by reference count, and not in a later collection.

    Early releases of Python 3.12 crash on collecting a cycle with a memoryview, as a save has.
    """
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def tear_down(aborter: Aborter, retained: RetainedState, trainer: Trainer) -> None:
    """The retained state goes too, unless it has been parked and its groups are sound."""
    retained.leave()
    groups: list[ProcessGroup] = aborter.close()
    Aborter.current = None
    if aborter.aborted:
        groups += retained.release()
    with expert_buffers.kept():
        trainer.reset()
    # A backward pass that was cut short leaves tasks queued, which hold the model until the next.
    torch.zeros((), requires_grad=True).clone().backward()
    _free(groups)


def discard(retained: RetainedState) -> None:
    if retained.parked_in is not None:
        _free(retained.release())


def _free(groups: list[ProcessGroup]) -> None:
    gc.enable()
    # Cycles that pass through autograd's C++ nodes come loose one collection after another.
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            break
    device.release_cached_memory()
    let_go(groups)
