"""Plain PyTorch stand-ins for the layers that Megatron has only from Transformer Engine.

They let latent attention, context parallelism and packed sequences run without it, in stock jobs
as well. They are meant for trying a job out, and not for speed.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from megatron_ntp import device


class DuplicatedLinear(torch.nn.Linear):
    """Each TP rank has the whole weight, and applies it to its own tokens."""

    def __init__(
        self, inputs: int, outputs: int, *, config: TransformerConfig, init_method: Any, **_: Any
    ) -> None:
        super().__init__(inputs, outputs, False, device.current(), config.params_dtype)
        if config.perform_initialization:
            init_method(self.weight)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, tokens: torch.Tensor) -> Any:
        return super().forward(tokens), None


def _positions(tokens: int, ranks: int) -> torch.Tensor:
    """Of each context-parallel rank's tokens: it has a piece from each end of the sequence."""
    if ranks == 1:
        return torch.arange(tokens, device=device.current()).unsqueeze(0)
    pieces = torch.arange(tokens * ranks, device=device.current()).view(2 * ranks, -1)
    return torch.cat([pieces[:ranks], pieces[ranks:].flip(0)], dim=1)


class PortableAttention(torch.nn.Module):
    """Causal attention."""

    def __init__(
        self,
        config: TransformerConfig,
        *,
        pg_collection: ProcessGroupCollection,
        softmax_scale: float | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self._config, self._cp_group, self._scale = config, pg_collection.cp, softmax_scale

    def forward(
        self, query: Any, key: Any, value: Any, mask: Any, *, packed_seq_params: Any, **_: Any
    ) -> torch.Tensor:
        group, config = self._cp_group, self._config
        positions = _positions(len(query), group.size())
        mine, everyone = positions[group.rank()], positions.flatten()
        visible = everyone <= mine.unsqueeze(1)
        if group.size() > 1:
            gather = tensor_parallel.gather_from_sequence_parallel_region
            key, value = (gather(each.contiguous(), group=group) for each in (key, value))
        if packed_seq_params is not None:
            document = torch.bucketize(mine, packed_seq_params.cu_seqlens_q, right=True)
            visible &= document == document.unsqueeze(1)
            query, key, value = (each.unsqueeze(1) for each in (query, key, value))
        tracker = tensor_parallel.get_cuda_rng_tracker()
        with nullcontext() if config.sequence_parallel else tracker.fork():
            context = F.scaled_dot_product_attention(
                query.permute(1, 2, 0, 3),
                key.permute(1, 2, 0, 3),
                value.permute(1, 2, 0, 3),
                visible,
                dropout_p=config.attention_dropout if self.training else 0.0,
                scale=self._scale,
                enable_gqa=True,
            )
        context = context.permute(2, 0, 1, 3)
        return context.flatten(2) if packed_seq_params is None else context.squeeze(1)
