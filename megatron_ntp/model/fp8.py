"""Where a guest's layers leave the model's fp8 context for one of their own."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from megatron.core.fp8_utils import get_fp8_recipe

from megatron_ntp.layout.split import TENSOR_CORE_WIDTH


def has_delayed_scaling(config: Any) -> bool:
    return bool(config.fp8) and config.fp8_recipe == "delayed"


def _run_under(module: torch.nn.Module, **autocast: Any) -> None:
    from transformer_engine.pytorch import fp8_autocast

    forward: Callable[..., Any] = module.forward

    def in_own_context(*args: Any, **kwargs: Any) -> Any:
        with fp8_autocast(**autocast):
            return forward(*args, **kwargs)

    module.forward = in_own_context


def unquantize_unless_aligned(layer: torch.nn.Module, config: Any, widths: Iterable[int]) -> None:
    """`widths` are those of all ranks, which gather each other's inputs and so must agree."""
    if config.fp8 and any(width % TENSOR_CORE_WIDTH for width in widths):
        _run_under(layer, enabled=False)


def scale_apart(experts: torch.nn.Module, config: Any, alone: Any) -> None:
    """TE reduces all layers' amaxes as one buffer, but ranks have unequal numbers of experts."""
    if has_delayed_scaling(config):
        _run_under(experts, enabled=True, fp8_recipe=get_fp8_recipe(config), fp8_group=alone)
