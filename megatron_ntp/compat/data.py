"""Reaches into PyTorch's data loaders and Megatron's dataset builder."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any


class LoaderWorkers:
    """Left to the garbage collector, each loader waits 5 s on queues that it has closed."""

    def __init__(self) -> None:
        self._iterators: list[Any] = []

    def track(self, loader: Any) -> None:
        if getattr(loader, "num_workers", 0):
            loader._get_iterator = partial(self._start, loader._get_iterator)

    def _start(self, stock: Callable[[], Any]) -> Any:
        self._iterators.append(stock())
        return self._iterators[-1]

    def shut_down(self) -> None:
        for iterator in self._iterators:
            iterator._shutdown_workers()


def building_if(builder: Any, builds_here: bool) -> Any:
    """A copy of a dataset builder, with this in place of the script's choice of ranks."""
    builder = copy.copy(builder)
    builder.is_built_on_rank = lambda: builds_here
    return builder
