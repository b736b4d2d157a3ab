"""Process groups that can be aborted, and that can join the ranks of two worlds."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from megatron_ntp import device
from megatron_ntp.compat.comm import gloo, nccl, nccl2, ride_out
from megatron_ntp.compat.comm.abort import Aborter
from megatron_ntp.errors import GenerationAborted
from megatron_ntp.protocol import wire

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


def raise_if_cut() -> None:
    """Before reading what must not be garbage. This rank's team then cannot halt."""
    if is_cut():
        raise GenerationAborted


@contextmanager
def numbered_from(first: int) -> Iterator[None]:
    """In this block `torch.distributed.get_rank()` counts from `first`, except for torch itself."""

    def get_rank(group: dist.ProcessGroup | None = None) -> int:
        return stock(group) + (first if group in (None, dist.group.WORLD) else 0)

    stock = dist.get_rank
    with patch.object(dist, "get_rank", get_rank):
        yield


def without_barriers() -> AbstractContextManager[Any]:
    return patch.object(dist, "barrier", lambda *args, **kwargs: None)


@contextmanager
def before_any_training(hook: Callable[[], None]) -> Iterator[None]:
    """Call `hook` before a world is made, and before any optimizer takes a step."""

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        hook()
        stock(*args, **kwargs)

    stock = dist.init_process_group
    with (
        patch.object(dist, "init_process_group", init_process_group),
        register_optimizer_step_pre_hook(lambda *_: hook()),
    ):
        yield


def serve_store(address: str) -> dist.TCPStore:
    """Left to itself, it would listen on every interface, also in a job on loopback."""
    listener = wire.listen(wire.LOOPBACK if address == wire.LOOPBACK else "")
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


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
