"""Makes the NCCL backend that replaces PyTorch's old one in 2.16 as abortable as that was."""

import ctypes
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from megatron_ntp import device


def is_in_use() -> bool:
    c10d: Any = dist.distributed_c10d
    return c10d.ProcessGroupNCCL is getattr(c10d, "ProcessGroupNCCL2", None)


def make_groups_lazy() -> None:
    """Else each is split from the world as it is made, in a wait for all ranks that nothing ends.

    Split groups also share one lock, so their aborts could not run together.
    """
    c10d: Any = dist.distributed_c10d
    stock = c10d._new_process_group_helper

    def new_group(size: int, rank: int, ranks: Any, backend: str, *args: Any, **kw: Any) -> Any:
        if "nccl" in backend:
            kw["backend_options"] = kw.get("backend_options") or c10d.ProcessGroupNCCL.Options()
            kw["backend_options"].lazy_init = True
            kw["device_id"] = device.current()  # which PyTorch would guess from LOCAL_RANK
        return stock(size, rank, ranks, backend, *args, **kw)

    c10d._new_process_group_helper = new_group


def lazy_backend(store: dist.Store, rank: int, size: int, options: Any) -> Any:
    c10d: Any = dist.distributed_c10d
    options.lazy_init = True
    return c10d.ProcessGroupNCCL(store, rank, size, options, device.current())


@cache
def _nccl_revoke() -> Any:
    """From the library that PyTorch calls: a preloaded one, or else its own."""
    preloaded = getattr(ctypes.CDLL(None), "ncclCommRevoke", None)
    return preloaded or ctypes.CDLL(torch._C.__file__).ncclCommRevoke


def revoke(group: Any) -> None:
    """End a launch that waits to connect to a peer, with a lock that the abort needs."""
    backend = group._get_backend(torch.device("cuda"))
    _nccl_revoke()(ctypes.c_void_p(backend._comm_ptr()), 0)
