"""Process groups that can be aborted, and that can join the ranks of two worlds."""

from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.compat import gloo, nccl, nccl2, ride_out
from megatron_ntp.compat.abort import Aborter

type Messages = Mapping[int, torch.Tensor]
"""By peer."""


def make_abortable() -> None:
    """Route this process's communication through the current `Aborter`."""
    gloo.make_set_up_abortable()
    nccl.make_abortable() if device.has_gpu() else gloo.make_waits_abortable()
    ride_out.install()


def is_cut() -> bool:
    """If so, what has come through a group that joins teams is garbage."""
    return Aborter.current is not None and Aborter.current.is_cut


def standalone_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """A group of which `torch.distributed` knows nothing."""
    c10d: Any = dist.distributed_c10d
    if device.has_gpu():
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = timeout
        make = nccl2.lazy_backend if nccl2.is_in_use() else c10d.ProcessGroupNCCL
        kind, backend = "NCCL", make(store, rank, size, options)
    else:
        kind, backend = "GLOO", c10d.ProcessGroupGloo(store, rank, size, timeout)
    group = c10d.ProcessGroup(store, rank, size)
    group._set_default_backend(backend_type := getattr(group.BackendType, kind))
    group._register_backend(device.current(), backend_type, backend)
    return group


def post(group: Any, sends: Messages, receives: Messages) -> list[Any]:
    """Start transfers that involve only these peers. Returns what to wait for."""
    # In a batch, NCCL uses the group's own communicator, and one kernel for all peers.
    if is_batched := device.has_gpu() and bool(sends or receives):
        group._start_coalescing(device.current())
    works = [group.recv([message], peer, 0) for peer, message in receives.items()]
    works += [group.send([message], peer, 0) for peer, message in sends.items()]
    return [group._end_coalescing(device.current())] if is_batched else works


def connect(group: Any, peers: Collection[int]) -> None:
    """All members call this. NCCL would else block the CPU at each pair's first transfer."""
    words = torch.zeros(len(peers) + 1, 1, device=device.current())
    group.allreduce([words[-1]]).wait()  # a member without peers has to make the communicator too
    arrivals = dict(zip(sorted(peers), words, strict=False))
    for work in post(group, dict.fromkeys(arrivals, words[-1]), arrivals):
        work.wait()
