"""Tokens that are added so that sequence parallelism can split a sequence over any degree.

They run through the layers that work token by token, and are kept out of attention, so masks,
rotary embeddings, packed sequences and context parallelism see only the real ones.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from megatron_ntp.layout import split
from megatron_ntp.model.fp8 import alignment


@dataclass
class Padding:
    tokens: int
    """Along the sequence, as the script last gave them to one context-parallel rank."""
    parts: int = 1
    """The number of ranks that the sequence is split over."""
    tile: int = 1
    """Each rank's number of tokens is a multiple of this."""
    covers_all: bool = False
    """Whether routers are to take every token for padding, though they are given no mask."""

    @classmethod
    def of(cls, config: TransformerConfig, tokens: int) -> Self:
        if not config.sequence_parallel:
            return cls(tokens)
        return cls(tokens, config.tensor_model_parallel_size, alignment(config).needed)

    @property
    def padded(self) -> int:
        return split.padded_length(self.tokens, self.parts * self.tile)

    @property
    def extra(self) -> int:
        return self.padded - self.tokens

    def held_by(self, rank: int) -> slice:
        size = self.padded // self.parts
        return slice(rank * size, (rank + 1) * size)

    def real_tokens(self, rank: int) -> range:
        """Those that a rank answers for. Without sequence parallelism the first has them all."""
        return range(self.tokens)[self.held_by(rank)]

    def share_of_real_tokens(self, rank: int) -> float:
        return len(self.real_tokens(rank)) / self.tokens

    def add_to(self, batch: torch.Tensor | None) -> torch.Tensor | None:
        return None if batch is None else F.pad(batch, (0, self.extra))

    def remove(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[: self.tokens] if self.extra else tensor

    def restore_before(self, layer: torch.nn.Module) -> None:
        def restore(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
            return F.pad(inputs[0], (0, 0, 0, 0, 0, self.extra)) if self.extra else None

        if self.parts > 1:
            layer.register_forward_pre_hook(restore)
