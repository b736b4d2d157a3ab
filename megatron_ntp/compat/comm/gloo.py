"""Makes gloo abortable.

It has no abort call, so the training thread never blocks in it for long: it hands over a wait that
lasts, or that gloo cannot time. Shutting the groups' sockets then lets the helpers and peers fail.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist

from megatron_ntp.compat.comm.abort import Aborter

_SHORT_WAIT, _NO_TIMEOUT = timedelta(seconds=0.5), timedelta(0)
# A timeout closes the connection of a send or a receive, and a reduce-scatter ignores it.
_CANNOT_TIME_OUT = (
    "send",
    "recv",
    "recv_anysource",
    "reduce_scatter",
    "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor_coalesced",
)


_stock_allreduce = dist.ProcessGroup.allreduce


class _ReduceScatter:
    """The same all-reduce as gloo's own makes, but one whose wait can time out."""

    def __init__(self, group: Any, output: torch.Tensor, whole: torch.Tensor, options: Any) -> None:
        if torch.is_grad_enabled():
            output, whole = output.detach(), whole.detach()
        summed, how = whole.clone(), dist.AllreduceOptions()
        how.reduceOp = options.reduceOp
        self._work = _stock_allreduce(group, [summed], how)
        self._output, self._mine = output, summed.view(-1, *output.shape)[group.rank()]

    def wait(self) -> None:
        self._work.wait()
        self._output.copy_(self._mine)

    def is_completed(self) -> bool:
        return False  # its output is written only by `wait`


def make_waits_abortable() -> None:
    """For a job on CPU. This runs for each collective, so its usual path makes just one call."""
    c10d: Any = dist.distributed_c10d
    stock, groups = c10d.Work.wait, c10d.ProcessGroup
    untimed: set[ref[Any]] = set()  # a WeakSet would cost each wait a call in Python

    def noting(start: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            untimed.add(ref(work := start(*args, **kwargs), untimed.discard))
            return work

        return call

    def wait(work: Any, timeout: timedelta = _NO_TIMEOUT) -> Any:
        if (aborter := Aborter.current) is None:
            return stock(work, timeout)
        if timeout is _NO_TIMEOUT and not (aborter.is_cut or (untimed and ref(work) in untimed)):
            try:
                return stock(work, _SHORT_WAIT)
            except RuntimeError:
                pass  # an error of the work's own is raised again below
        return aborter.wait_for(partial(stock, work, timeout))

    for name in _CANNOT_TIME_OUT:
        if hasattr(groups, name):
            setattr(groups, name, noting(getattr(groups, name)))
    for name in ("_reduce_scatter_base", "reduce_scatter_single"):
        if hasattr(groups, name):
            setattr(groups, name, lambda *args: _ReduceScatter(*args))
    c10d.Work.wait = wait


def make_set_up_abortable() -> None:
    """Also for a job on GPUs, in which Megatron makes gloo groups for checkpoints."""
    c10d: Any = dist.distributed_c10d
    gloo_group = c10d.ProcessGroupGloo

    class AbortableGloo(type):
        """Of a class that passes for `ProcessGroupGloo`, whose constructor waits for peers."""

        def __call__(cls, store: Any, rank: int, size: int, *args: Any, **kwargs: Any) -> Any:
            create = partial(gloo_group, store, rank, size, *args, **kwargs)
            if (aborter := Aborter.current) is None:
                return create()
            # Looking for new sockets is slow, and a group of one opens none.
            return aborter.connect(create) if size > 1 else aborter.wait_for(create)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, gloo_group)

        def __getattr__(cls, name: str) -> Any:
            return getattr(gloo_group, name)

    c10d.ProcessGroupGloo = AbortableGloo("ProcessGroupGloo", (), {})
