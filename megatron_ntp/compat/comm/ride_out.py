"""Lets a team run on past a cut, so that none of its ranks is left inside the team's own groups.

An operation on a shared group then returns at once, and leaves its output as it is. All that is
computed from there on is thrown away: no step counts after a stop, and none is saved.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from megatron_ntp.compat.comm.abort import Aborter
from megatron_ntp.compat.comm.nccl import COLLECTIVES
from megatron_ntp.device import failures
from megatron_ntp.errors import GenerationAborted

type _Method = Callable[..., Any]

_SKIPPED = object()


def _attempt(aborter: Aborter, call: Callable[[], Any]) -> Any:
    if not (await_cut := aborter.rides_out):
        aborter.check()
        return call()
    if not aborter.is_cut:
        aborter.thread.is_in_shared_group = True
        try:
            return call()
        except GenerationAborted:
            pass
        except RuntimeError as error:
            if not failures.is_communication_error(error):
                raise
            await_cut(error)
        finally:
            aborter.thread.is_in_shared_group = False
    aborter.check()
    return _SKIPPED


class _SharedWork:
    def __init__(self, aborter: Aborter, work: Any) -> None:
        self._aborter, self._work = aborter, work

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        return _attempt(self._aborter, lambda: self._work.wait(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _as_work(aborter: Aborter, work: Any) -> Any:
    return None if work is None else _SharedWork(aborter, work)


class _Batch(threading.local):
    """NCCL's operations between `_start_coalescing` and `_end_coalescing`."""

    is_open = False


_batch = _Batch()


def _operation(aborter: Aborter, call: Callable[[], Any]) -> Any:
    def closing_batch_on_error() -> Any:
        was_open, _batch.is_open = _batch.is_open, False  # as `nccl.py` does close it
        work = call()
        _batch.is_open = was_open
        return work

    return _as_work(aborter, _attempt(aborter, closing_batch_on_error))


def _start_batch(aborter: Aborter, call: Callable[[], Any]) -> None:
    _batch.is_open = False
    _batch.is_open = _attempt(aborter, call) is not _SKIPPED


def _end_batch(aborter: Aborter, call: Callable[[], Any]) -> Any:
    def end() -> Any:
        _batch.is_open = False
        return call()

    work = _attempt(aborter, end)
    if _batch.is_open:  # left so, it would hold up every later launch of this thread
        with suppress(RuntimeError):
            end()
    return _as_work(aborter, work)


def _route(name: str, guarded: _Method) -> None:
    stock = getattr(dist.ProcessGroup, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        aborter, group = Aborter.current, args[0]
        if aborter is None or group in aborter.unwatched:
            return stock(*args, **kwargs)
        if aborter.watcher:
            aborter.watcher(group, name)
        if group in aborter.team.groups:
            return stock(*args, **kwargs)
        aborter.shared_operations += 1
        if not aborter.rides_out:
            return stock(*args, **kwargs)
        return guarded(aborter, partial(stock, *args, **kwargs))

    setattr(dist.ProcessGroup, name, call)


def install() -> None:
    """After `gloo.py` or `nccl.py`, whose checks this relies on."""
    for name in (*COLLECTIVES.split(), "send", "recv"):
        if hasattr(dist.ProcessGroup, name):
            _route(name, _operation)
    _route("_start_coalescing", _start_batch)
    _route("_end_coalescing", _end_batch)


def begin(aborter: Aborter, await_cut: Callable[[Exception], None]) -> None:
    aborter.check()
    aborter.rides_out = await_cut


@contextmanager
def suspended(aborter: Aborter) -> Iterator[None]:
    """For what must not go on with garbage, as a save. A cut then ends it as an abort would."""
    await_cut, aborter.rides_out = aborter.rides_out, None
    aborter.check()
    yield
    aborter.rides_out = await_cut
