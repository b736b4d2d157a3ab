"""Stands in for Megatron's samplers. A step has the same microbatches, assigned unevenly."""

import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache

import torch

from megatron_ntp.layout.batch import Share

type Order = Callable[[int, int], list[int] | None]
"""After so many consumed samples, gives the next so many, if the dataset has them."""


def in_one_pass(total: int) -> Order:
    return lambda start, size: list(range(start, start + size)) if start + size <= total else None


def wrapping_around(total: int) -> Order:
    """The last step of a job that makes up for smaller batches may end past its dataset."""
    return lambda start, size: [index % total for index in range(start, start + size)]


def in_shuffled_epochs(total: int, size: int, replicas: int) -> Order:
    """As `--dataloader-type cyclic`: each replica has a part, and all shuffle theirs alike."""
    turns = total // (size * replicas)

    @lru_cache(maxsize=2)
    def shuffled(epoch: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(epoch)
        return torch.randperm(turns * size, generator=generator).view(turns, size)

    def microbatch(start: int, size: int) -> list[int]:
        turn, replica = divmod(start // size, replicas)
        return (shuffled(turn // turns)[turn % turns] + replica * turns * size).tolist()

    return microbatch


class ShareSampler:
    def __init__(
        self, total: int, consumed: int, size: int, share: Callable[[int, int], Share], order: Order
    ) -> None:
        """`share` takes the samples consumed, and the steps that this sampler has been through."""
        self._total, self._consumed, self._size = total, consumed, size
        self._share, self._order = share, order

    def __len__(self) -> int:
        return self._total

    def __iter__(self) -> Iterator[list[int]]:
        consumed = self._consumed
        for steps in itertools.count():
            share = self._share(consumed, steps)
            for places, _ in share.microbatches:
                if not (samples := self._order(consumed + places.start, len(places))):
                    return
                yield samples
            consumed += share.total * self._size
