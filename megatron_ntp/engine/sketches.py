"""Small random projections of tensors, by which two teams compare what they split differently.

A matrix's *sketch* is S @ matrix @ T, where S and T are made of signs that depend only on an
element's index in the whole tensor. So the sketches of its parts add up to the whole one's, however
it is cut. The distance between two sketches, over the size of either, estimates the tensors'.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch

from megatron_ntp import device
from megatron_ntp.layout.split import Span

SIDE = 32
"""With 32, an estimate is within a factor of about two even for a tensor of rank one."""
_ODD = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def noise(*indices: torch.Tensor | int) -> torch.Tensor:
    """Uniform in [0, 1), and a function of the indices alone, which broadcast."""
    mixed = torch.zeros((), dtype=torch.int64, device=device.current())
    for index in indices:
        mixed = mixed + index + 1
        for odd in _ODD:
            mixed = mixed * odd
            mixed = mixed ^ (mixed >> 32 & 0xFFFFFFFF)
    return (mixed & 0xFFFFFF).float() / 2**24


class Sketcher:
    """It keeps the signs that it has made, so let go of it after use."""

    def __init__(self) -> None:
        self._signs = lru_cache(maxsize=16)(_signs)

    def __call__(self, part: torch.Tensor, spans: Sequence[Span] | None, dim: int) -> torch.Tensor:
        """`part` has those `spans` of the whole along `dim`, and then perhaps some padding."""
        matrix = part.detach().reshape(len(part), -1).float()
        sides: list[tuple[Span, ...]] = [((0, size),) for size in matrix.shape]
        if spans is not None:
            sides[dim] = tuple((start, stop) for start, stop in spans)
        left, right = (self._signs(side, salt) for salt, side in enumerate(sides))
        return (left.T @ (matrix[: len(left), : len(right)] @ right)).flatten()


def _signs(spans: tuple[Span, ...], salt: int) -> torch.Tensor:
    indices = torch.cat([torch.arange(*span, device=device.current()) for span in spans])
    columns = torch.arange(SIDE, device=device.current())
    return (noise(salt, indices.unsqueeze(1), columns) < 0.5) * 2.0 - 1.0
