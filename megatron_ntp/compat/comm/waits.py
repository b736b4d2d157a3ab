"""Measures how long a rank works in a step, as against waiting in collectives or for data.

The wrappers are in place only during such a step, so that the others pay nothing.
"""

import threading
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from megatron.core.rerun_state_machine import RerunDataIterator

from megatron_ntp import device
from megatron_ntp.compat.comm.nccl import COLLECTIVES

_MAY_WAIT = [
    *((dist.ProcessGroup, name) for name in f"{COLLECTIVES} send recv _end_coalescing".split()),
    (dist.Work, "wait"),
    (RerunDataIterator, "__next__"),
]


class _Depth(threading.local):
    is_inside = False


class BusyTime:
    def __enter__(self) -> Self:
        self._waits: list[device.Lap] = []
        self._depth, self._stream = _Depth(), torch.cuda.current_stream()
        self._stock = {place: getattr(*place) for place in _MAY_WAIT if hasattr(*place)}
        for place, stock in self._stock.items():
            setattr(*place, self._timed(stock))
        self._whole = device.Lap(with_pauses=True).__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        for place, stock in self._stock.items():
            setattr(*place, stock)
        if kind is None:
            self._whole.__exit__()

    def _timed(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            # What another stream waits for does not hold the step up.
            is_aside = torch.cuda.current_stream() != self._stream
            if self._depth.is_inside or is_aside or torch.cuda.is_current_stream_capturing():
                return stock(*args, **kwargs)
            self._depth.is_inside = True
            try:
                with device.Lap(with_pauses=True) as lap:
                    result = stock(*args, **kwargs)
            finally:
                self._depth.is_inside = False
            self._waits.append(lap)
            return result

        return call

    def seconds(self) -> float:
        return self._whole.seconds() - sum(lap.seconds() for lap in self._waits)
