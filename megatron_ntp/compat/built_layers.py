"""Changes to single layers, after Megatron or Transformer Engine has built them."""

from collections.abc import Callable
from typing import Any

import torch


def run_in_own_fp8_context(layer: torch.nn.Module, **autocast: Any) -> None:
    from transformer_engine.pytorch import fp8_autocast

    forward: Callable[..., Any] = layer.forward

    def in_own_context(*args: Any, **kwargs: Any) -> Any:
        with fp8_autocast(**autocast):
            return forward(*args, **kwargs)

    layer.forward = in_own_context


def limit_rotary_length(embedding: Any, positions: int) -> None:
    stock = embedding.get_rotary_seq_len
    embedding.get_rotary_seq_len = lambda *args: min(stock(*args), positions)


def leave_communication_to_dispatcher(experts: Any) -> None:
    """Megatron does so itself, unless the team is a single rank."""
    for layer in experts.modules():
        if hasattr(layer, "explicit_expert_comm"):
            layer.explicit_expert_comm = True
