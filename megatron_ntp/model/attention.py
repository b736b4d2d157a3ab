"""Self-attention split by query heads."""

import dataclasses
from functools import partial
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention

from megatron_ntp import device
from megatron_ntp.layout.split import Span, head_share, length_of
from megatron_ntp.model.configs import local_copy
from megatron_ntp.model.fp8 import unquantize_unless_aligned
from megatron_ntp.model.linear import mark_share, uneven_columns, uneven_rows
from megatron_ntp.model.padding import Padding


def _repeat_kv_heads(index: torch.Tensor, _: torch.nn.Module, inputs: tuple) -> tuple:
    query, key, value, *rest = inputs
    # From the end, as packed sequences have no batch dimension.
    return query, key.index_select(-2, index), value.index_select(-2, index), *rest


def _mark_sinks(core: torch.nn.Module, heads: Span) -> None:
    """With `--softmax-type learnable`, each head has a logit of its own."""
    mark_share(dict(core.named_parameters()).get("softmax_offset"), [heads])


class UnevenSelfAttention(SelfAttention):
    """A KV head is held by every rank that needs it."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: Any,
        *,
        pg_collection: ProcessGroupCollection,
        padding: Padding,
        **kwargs: Any,
    ) -> None:
        degree, head_size = pg_collection.tp.size(), config.kv_channels
        heads = config.num_attention_heads, config.num_query_groups
        shares = [head_share(*heads, degree, rank) for rank in range(degree)]
        share = shares[pg_collection.tp.rank()]
        kv_index = share.kv_index()
        local = local_copy(config)
        local.num_attention_heads = share.num_queries * degree
        local.num_query_groups = len(kv_index) * degree
        outputs = [(share.queries[0] * head_size, share.queries[1] * head_size)]
        is_gated = getattr(config, "attention_output_gate", False)
        inputs = [each.qkv_rows(head_size, is_gated) for each in shares]
        submodules = dataclasses.replace(
            submodules,
            linear_qkv=partial(
                uneven_columns(submodules.linear_qkv), spans=inputs[pg_collection.tp.rank()]
            ),
            linear_proj=partial(uneven_rows(submodules.linear_proj), spans=outputs),
        )
        super().__init__(local, submodules, pg_collection=pg_collection, **kwargs)

        for layer, widths in (
            (self.linear_qkv, [*map(length_of, inputs)]),
            (self.linear_proj, [each.num_queries * head_size for each in shares]),
        ):
            unquantize_unless_aligned(layer, config, widths)
        _mark_sinks(self.core_attention, share.queries)
        self._padding = padding
        padding.restore_before(self.linear_proj)
        self._local_heads = [share.num_queries, len(share.groups), len(share.groups)]
        self._local_heads += [share.num_queries] * is_gated
        if len(kv_index) > len(share.groups):
            # Inside core attention, so that selective recomputation does not store the copies.
            index = torch.tensor(kv_index, device=device.current())
            self.core_attention.register_forward_pre_hook(partial(_repeat_kv_heads, index))

    def get_query_key_value_tensors(
        self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, ...]:
        mixed, _ = self.linear_qkv(hidden_states)
        heads = self._padding.remove(mixed).unflatten(-1, (-1, self.hidden_size_per_attention_head))
        parts = heads.split(self._local_heads, dim=2)
        query, key, value, *gate = (part.contiguous() for part in parts)
        if self.q_layernorm is not None:
            query = self.q_layernorm(query)
        if self.k_layernorm is not None:
            key = self.k_layernorm(key)
        return query, key, value, *gate


class UnevenLatentAttention(MLASelfAttention):
    """The projections down to the latents are whole on each rank, as on a healthy replica."""

    def __init__(
        self,
        config: TransformerConfig,
        *,
        pg_collection: ProcessGroupCollection,
        padding: Padding,
        **kwargs: Any,
    ) -> None:
        degree, heads = pg_collection.tp.size(), config.num_attention_heads
        shares = [head_share(heads, heads, degree, rank) for rank in range(degree)]
        share = shares[pg_collection.tp.rank()]
        local = local_copy(config)
        local.num_attention_heads = local.num_query_groups = share.num_queries * degree
        # Before 0.20.1, Megatron's kernel writes past the last head unless that ends a whole block.
        local.apply_rope_fusion = config.apply_rope_fusion and share.num_queries.bit_count() == 1
        super().__init__(local, pg_collection=pg_collection, **kwargs)

        self._padding = padding
        padding.restore_before(self.linear_proj)
        to_queries = self.linear_q_up_proj if config.q_lora_rank else self.linear_q_proj
        start, stop = share.queries
        _mark_sinks(self.core_attention, share.queries)
        for layer, head_size in (
            (to_queries, self.q_head_dim),
            (self.linear_kv_up_proj, config.qk_head_dim + config.v_head_dim),
            (self.linear_proj, config.v_head_dim),
        ):
            mark_share(layer.weight, [(start * head_size, stop * head_size)])
            widths = (each.num_queries * head_size for each in shares)
            unquantize_unless_aligned(layer, config, widths)

    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        tensors = super().get_query_key_value_tensors(*args, **kwargs)
        return *map(self._padding.remove, tensors[:3]), *tensors[3:]
