"""Where a degraded replica's layers leave the model's fp8 context for one of their own."""

from collections.abc import Iterable
from typing import Any

import torch
from megatron.core.fp8_utils import get_fp8_recipe
from megatron.core.transformer import TransformerConfig

from megatron_ntp.compat.mcore.built_layers import run_in_own_fp8_context
from megatron_ntp.layout import split


def has_delayed_scaling(config: TransformerConfig) -> bool:
    return bool(config.fp8) and config.fp8_recipe == "delayed"


def alignment(config: TransformerConfig) -> split.Alignment:
    return split.fp8_alignment(config.fp8_recipe) if config.fp8 else split.UNQUANTIZED


def unquantize_unless_aligned(
    layer: torch.nn.Module, config: TransformerConfig, widths: Iterable[int]
) -> None:
    """`widths` are those of all ranks, which gather each other's inputs and so must agree."""
    if any(width % alignment(config).needed for width in widths):
        run_in_own_fp8_context(layer, enabled=False)


def scale_apart(experts: torch.nn.Module, config: TransformerConfig, alone: Any) -> None:
    """TE reduces all layers' amaxes as one buffer, but ranks have unequal numbers of experts."""
    if has_delayed_scaling(config):
        run_in_own_fp8_context(
            experts, enabled=True, fp8_recipe=get_fp8_recipe(config), fp8_group=alone
        )
