"""Lets a step's messages take turns in one bounded piece of memory."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

HEALTHY_STAGING_BYTES = 2 * 2**30
"""What a healthy rank sets aside for degraded ones, unless a single message is larger."""
_ALIGNMENT = 256


class Place(NamedTuple):
    offset: int
    follows: int
    """So many of the first messages must be done with, before this one can use the memory."""


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def ring_size(sizes: Sequence[int], budget: int) -> int:
    return min(sum(map(_aligned, sizes)), max([budget, *sizes]))


def ring(sizes: Sequence[int], capacity: int) -> list[Place]:
    places, offset, follows = [], 0, 0
    in_use: deque[tuple[int, int, int]] = deque()
    for index, size in enumerate(sizes):
        offset = offset if offset + size <= capacity else 0
        while size and any(start < offset + size and offset < stop for _, start, stop in in_use):
            follows = in_use.popleft()[0] + 1
        places.append(Place(offset, follows))
        if size:
            in_use.append((index, offset, offset + size))
        offset += _aligned(size)
    return places
