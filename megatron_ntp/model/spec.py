"""Swaps the uneven layers into a Megatron layer spec."""

import dataclasses
from functools import partial
from typing import Any

from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_ntp.layout.split import ffn_span
from megatron_ntp.model.attention import UnevenLatentAttention, UnevenSelfAttention
from megatron_ntp.model.linear import uneven_columns, uneven_rows
from megatron_ntp.model.moe import Loads, UnevenMoELayer
from megatron_ntp.model.padding import Padding


def _submodules(builder: Any) -> Any:
    return builder.submodules if isinstance(builder, ModuleSpec) else builder.keywords["submodules"]


def _uneven_mlp(mlp: Any, width: int, config: Any, tp_group: Any) -> Any:
    start, stop = ffn_span(width, tp_group.size(), tp_group.rank(), is_fp8=bool(config.fp8))
    # A gated MLP's first matrix is the gate's rows, then the up projection's.
    blocks = (0, width) if config.gated_linear_unit else (0,)
    stock = _submodules(mlp)
    submodules = dataclasses.replace(
        stock,
        linear_fc1=partial(
            uneven_columns(stock.linear_fc1), spans=[(b + start, b + stop) for b in blocks]
        ),
        linear_fc2=partial(uneven_rows(stock.linear_fc2), spans=[(start, stop)]),
    )
    replace: Any = dataclasses.replace if isinstance(mlp, ModuleSpec) else partial
    return replace(mlp, submodules=submodules)


def uneven_spec(spec: Any, config: Any, tp_group: Any, padding: Padding, loads: Loads) -> Any:
    """A copy of a layer's or a block's spec, for this rank of `tp_group`."""
    if isinstance(spec, TransformerBlockSubmodules):
        layers = [uneven_spec(each, config, tp_group, padding, loads) for each in spec.layer_specs]
        return dataclasses.replace(spec, layer_specs=layers)
    stock = spec.submodules
    attention = dataclasses.replace(
        stock.self_attention,
        module=UnevenLatentAttention if config.multi_latent_attention else UnevenSelfAttention,
        params=stock.self_attention.params | {"padding": padding},
    )
    if isinstance(moe := _submodules(stock.mlp), MoESubmodules):
        if width := config.moe_shared_expert_intermediate_size:
            shared = _uneven_mlp(moe.shared_experts, width, config, tp_group)
            moe = dataclasses.replace(moe, shared_experts=shared)
        mlp = partial(UnevenMoELayer, submodules=moe, padding=padding, loads=loads)
    else:
        mlp = _uneven_mlp(stock.mlp, config.ffn_hidden_size, config, tp_group)
    submodules = dataclasses.replace(stock, self_attention=attention, mlp=mlp)
    return dataclasses.replace(spec, submodules=submodules)
