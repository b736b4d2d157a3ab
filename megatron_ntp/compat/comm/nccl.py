"""Makes up for what NCCL's abort lacks.

It cannot interrupt the making of a communicator, which PyTorch does at a group's first use: so a
helper thread makes that use. And it raises nothing: what was in flight ends with garbage. So
nothing starts after an abort, and a barrier, behind which Megatron publishes a save, counts heads.
"""

import random
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.compat.comm import nccl2
from megatron_ntp.compat.comm.abort import Aborter

COLLECTIVES = (
    "_allgather_base _reduce_scatter_base allgather allgather_coalesced "
    "allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall alltoall_base barrier "
    "broadcast gather recv_anysource reduce reduce_scatter reduce_scatter_tensor_coalesced scatter "
    # Only in newer releases of PyTorch:
    "all_gather_single all_gather_single_coalesced all_to_all_single gather_into_tensor "
    "gather_single reduce_scatter_single reduce_scatter_single_coalesced"
)

type _Method = Callable[..., Any]


@dataclass
class _Uses:
    """What has been done with one group."""

    is_nccl: bool
    is_connected: bool = False
    pairs: set[int] = field(default_factory=set)
    """Outside a batch, sends and receives have a communicator for each peer."""
    barriers: int = 0
    is_aborted: bool = False
    abort_lock: threading.Lock = field(default_factory=threading.Lock)


class _Guard:
    def __init__(self, groups: Any) -> None:
        self._allreduce, self._end_batch = groups.allreduce, groups._end_coalescing
        self._uses: WeakKeyDictionary[Any, _Uses] = WeakKeyDictionary()
        self._gloo_works: WeakSet[Any] = WeakSet()
        self._batches: dict[int, Callable[[], Any]] = {}
        """By thread: what ends the batch of operations that it has open."""

    def _uses_of(self, group: Any) -> _Uses:
        if (uses := self._uses.get(group)) is None:
            uses = self._uses.setdefault(group, _Uses(is_nccl=group.name() == "nccl"))
        return uses

    def _first_use(self, aborter: Aborter, group: Any, call: Callable[[], Any]) -> Any:
        stream = torch.cuda.current_stream()

        def use() -> Any:
            torch.cuda.set_stream(stream)  # and with it the device
            try:
                return call()
            finally:
                if aborter.has_ended(group):
                    group.abort()  # the fault's abort may have come before the communicator

        return aborter.wait_in_any_thread(use)

    def _prepare(self, aborter: Aborter, group: Any) -> _Uses:
        aborter.check()
        uses = self._uses_of(group)
        if uses.is_nccl and not uses.is_connected:
            # Not the caller's own operation, which may be part of a batch on the caller's thread.
            word = torch.zeros(1, device=device.current())
            self._first_use(aborter, group, lambda: self._allreduce(group, [word]).wait())
            uses.is_connected = True
        return uses

    def _in_batch(self, call: Callable[[], Any]) -> Any:
        """NCCL launches nothing from a thread that has left a batch open, in any later group."""
        try:
            return call()
        except BaseException:
            with suppress(Exception):
                self._batches.pop(threading.get_ident())()
            raise

    def collective(
        self, aborter: Aborter, stock: _Method, group: Any, *args: Any, **kw: Any
    ) -> Any:
        if self._batches and threading.get_ident() in self._batches:
            return self._in_batch(partial(stock, group, *args, **kw))
        uses, work = self._prepare(aborter, group), stock(group, *args, **kw)
        if not uses.is_nccl and work is not None:
            self._gloo_works.add(work)
        return work

    def transfer(
        self, aborter: Aborter, stock: _Method, group: Any, tensors: Any, peer: int, tag: int
    ) -> Any:
        call, uses = partial(stock, group, tensors, peer, tag), self._uses_of(group)
        if threading.get_ident() in self._batches:
            return self._in_batch(call)
        aborter.check()
        if not uses.is_nccl:
            self._gloo_works.add(work := call())
            return work
        if peer in uses.pairs:
            return call()
        uses.pairs.add(peer)
        # A helper that never returns must not keep the model alive, through autograd's graph.
        detached = [tensor.detach() for tensor in tensors]
        return self._first_use(aborter, group, partial(stock, group, detached, peer, tag))

    def start_batch(self, aborter: Aborter, stock: _Method, group: Any, where: Any) -> None:
        self._prepare(aborter, group)
        stock(group, where)
        self._batches[threading.get_ident()] = partial(self._end_batch, group, where)

    def end_batch(self, aborter: Aborter, stock: _Method, group: Any, where: Any) -> Any:
        self._batches.pop(threading.get_ident(), None)
        return stock(group, where)

    def barrier(self, aborter: Aborter, stock: _Method, group: Any, opts: Any = None) -> Any:
        uses = self._prepare(aborter, group)
        if not uses.is_nccl or getattr(opts, "asyncOp", True):
            return self.collective(aborter, stock, group, opts or dist.BarrierOptions())
        # A peer's abort can release this rank too, before it has heard of any fault. It then sums
        # what earlier operations left in NCCL's buffers, which must not add up to these tickets.
        uses.barriers += 1
        ticket = random.Random(uses.barriers).getrandbits(40)
        tickets = torch.full([1], ticket, device=device.current())
        self._allreduce(group, [tickets]).wait()
        is_whole = tickets.item() == ticket * group.size()
        aborter.check()
        if not is_whole:
            raise dist.DistBackendError("an NCCL barrier ended before all its ranks had come")
        return None

    def wait(self, aborter: Aborter, stock: _Method, work: Any, *args: Any, **kw: Any) -> Any:
        if self._gloo_works and work in self._gloo_works:
            return aborter.wait_for(partial(stock, work, *args, **kw))
        aborter.check()
        return stock(work, *args, **kw)  # which only orders the calling thread's stream

    def abort(self, stock: _Method, group: Any) -> None:
        uses = self._uses_of(group)
        with uses.abort_lock:  # or a helper's abort and the fault's may free one communicator twice
            uses.is_aborted = True
            if uses.is_nccl and nccl2.is_in_use():
                nccl2.revoke(group)
            stock(group)

    def shutdown(self, stock: _Method, group: Any) -> None:
        """It would wait for peers, on a communicator that was made too late for the abort."""
        if not ((uses := self._uses_of(group)).is_nccl and uses.is_aborted):
            stock(group)


def _route(owner: type, name: str, guarded: _Method) -> None:
    stock = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (aborter := Aborter.current) is None:
            return stock(*args, **kwargs)
        return guarded(aborter, stock, *args, **kwargs)

    setattr(owner, name, call)


def _route_always(owner: type, name: str, guarded: _Method) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, lambda group: guarded(stock, group))


def make_abortable() -> None:
    if nccl2.is_in_use():
        nccl2.make_groups_lazy()
    guard = _Guard(dist.ProcessGroup)
    collectives = [name for name in COLLECTIVES.split() if hasattr(dist.ProcessGroup, name)]
    methods: dict[str, _Method] = dict.fromkeys(collectives, guard.collective)
    methods |= {
        "send": guard.transfer,
        "recv": guard.transfer,
        "barrier": guard.barrier,
        "_start_coalescing": guard.start_batch,
        "_end_coalescing": guard.end_batch,
    }
    for name, guarded in methods.items():
        _route(dist.ProcessGroup, name, guarded)
    _route_always(dist.ProcessGroup, "abort", guard.abort)
    _route_always(dist.ProcessGroup, "shutdown", guard.shutdown)
    _route(dist.Work, "wait", guard.wait)
