"""Mamba-2 split by heads, and the gated delta-net by key heads.

Padding comes last in a sequence, and both look only backwards, so it may run through them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.ssm.mamba_mixer import MambaMixer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec

from megatron_ntp.compat.mcore.mixers import ScanInParts
from megatron_ntp.layout.split import Block, Span, even_span, fused_spans, head_share, length_of
from megatron_ntp.model.configs import local_copy
from megatron_ntp.model.fp8 import unquantize_unless_aligned
from megatron_ntp.model.linear import mark_share, uneven_columns, uneven_rows


class Share(NamedTuple):
    """A rank's spans of a mixer's tensors."""

    projected: list[Span]
    convolved: list[Span]
    heads: Span
    outputs: Span


def _build(
    construct: Callable[..., None],
    mixer: Any,
    config: TransformerConfig,
    submodules: Any,
    shares: Sequence[Share],
    rank: int,
    **sizes: int,
) -> None:
    """`sizes` give the stock constructor this rank's heads, once it has divided by the degree."""
    own = shares[rank]

    def projection(layer: type, spans: list[Span]) -> ModuleSpec:
        return ModuleSpec(layer, params={"spans": spans, "instead": {"config": config}})

    parts = dataclasses.replace(
        submodules,
        in_proj=projection(uneven_columns(submodules.in_proj), own.projected),
        out_proj=projection(uneven_rows(submodules.out_proj), [own.outputs]),
    )
    construct(local_copy(config, fp8=None, **sizes), parts)  # or it checks those sizes' alignment
    mixer.config = config
    unquantize_unless_aligned(mixer.in_proj, config, (length_of(s.projected) for s in shares))
    unquantize_unless_aligned(mixer.out_proj, config, (length_of([s.outputs]) for s in shares))
    for weight in (mixer.dt_bias, mixer.A_log):
        mark_share(weight, [own.heads])


def _mamba_heads(config: TransformerConfig) -> int:
    return config.mamba_num_heads or 2 * config.hidden_size // config.mamba_head_dim


def _mamba_share(config: TransformerConfig, groups: Span, heads: Span) -> Share:
    inner = Block(_mamba_heads(config), heads, config.mamba_head_dim)
    state = Block(config.mamba_num_groups, groups, config.mamba_state_dim)
    projected = fused_spans([inner, inner, state, state, inner._replace(width=1)])
    return Share(projected, fused_spans([inner, state, state]), heads, projected[0])


def _mark_mamba(mixer: Any, share: Share) -> None:
    for weight in (mixer.conv1d_weight, mixer.conv1d_bias):
        mark_share(weight, share.convolved)
    mark_share(mixer.D, [share.heads])
    mark_share(mixer.norm.weight, [share.outputs])


class WholeGroupsMixer(MambaMixer):
    """At a degree that divides the groups, it computes just as Megatron's does."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: Any,
        *,
        pg_collection: ProcessGroupCollection,
        **kwargs: Any,
    ) -> None:
        degree, counts = pg_collection.tp.size(), (config.mamba_num_groups, _mamba_heads(config))
        shares = [
            _mamba_share(config, *(even_span(count, degree, rank) for count in counts))
            for rank in range(degree)
        ]
        construct = partial(super().__init__, pg_collection=pg_collection, **kwargs)
        _build(construct, self, config, submodules, shares, pg_collection.tp.rank())
        _mark_mamba(self, shares[pg_collection.tp.rank()])


def _group_shares(config: TransformerConfig, degree: int, rank: int) -> dict[int, Share]:
    """For each group of which the rank has any heads."""
    share = head_share(_mamba_heads(config), config.mamba_num_groups, degree, rank)
    heads = {group: share.queries_in(group) for group in share.groups}
    return {g: _mamba_share(config, (g, g + 1), (h.start, h.stop)) for g, h in heads.items()}


def _joined(shares: Sequence[Share]) -> Share:
    first, last = shares[0], shares[-1]
    return Share(
        [span for share in shares for span in share.projected],
        [span for share in shares for span in share.convolved],
        (first.heads[0], last.heads[1]),
        (first.outputs[0], last.outputs[1]),
    )


class StraddlingGroupsMixer(ScanInParts):
    """A group's B and C are on each rank that has any of its heads, as a KV head is."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: Any,
        *,
        pg_collection: ProcessGroupCollection,
        **kwargs: Any,
    ) -> None:
        degree, rank = pg_collection.tp.size(), pg_collection.tp.rank()
        by_group = [_group_shares(config, degree, each) for each in range(degree)]
        shares = [_joined([*each.values()]) for each in by_group]
        own, construct = (
            shares[rank],
            partial(super().__init__, pg_collection=pg_collection, **kwargs),
        )
        sizes = {"mamba_num_heads": length_of([own.heads]) * degree, "mamba_num_groups": degree}
        _build(construct, self, config, submodules, shares, rank, **sizes)
        for weight in (self.conv1d_weight, self.conv1d_bias):  # made for a single group
            weight.data = weight.new_zeros(length_of(own.convolved), *weight.shape[1:])
        _mark_mamba(self, own)
        self._groups = by_group[rank]

    def scan(self, projected: torch.Tensor) -> torch.Tensor:
        shares, outputs, channel, head = self._groups.values(), [], 0, 0
        parts = projected.split([length_of(share.projected) for share in shares], dim=-1)
        for part, share in zip(parts, shares, strict=True):
            channels = slice(channel, channel := channel + length_of(share.convolved))
            heads = slice(head, head := head + length_of([share.heads]))
            outputs.append(self.scan_group(part, channels, heads))
        return self._normalised(outputs)

    def _normalised(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        """Over each whole group, so one sum of squares for each token and group goes round."""
        config, first = self.config, min(self._groups)
        size = _mamba_heads(config) // config.mamba_num_groups * self.headdim
        norms = [torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32) for each in outputs]
        others = first, config.mamba_num_groups - first - len(outputs)
        squares = torch.nn.functional.pad(torch.stack(norms, -1).square(), others)
        # The first sums forwards, and the second backwards.
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares, self.tp_group)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares, self.tp_group)
        scales = (squares / size + self.norm.eps).rsqrt().split(1, dim=-1)[first:]
        scaled = torch.cat([each * scale for each, scale in zip(outputs, scales, strict=False)], -1)
        return (scaled * self.norm.weight).to(outputs[0].dtype)


def _delta_share(config: TransformerConfig, degree: int, rank: int) -> Share:
    keys, each = config.linear_num_key_heads, config.linear_num_value_heads
    gates = Block(keys, even_span(keys, degree, rank), each // keys)
    key = gates._replace(width=config.linear_key_head_dim)
    value = gates._replace(width=gates.width * config.linear_value_head_dim)
    projected = fused_spans([key, key, value, value, gates, gates])
    return Share(projected, projected[:3], *fused_spans([gates]), *fused_spans([value]))


class UnevenGatedDeltaNet(GatedDeltaNet):
    def __init__(
        self,
        config: TransformerConfig,
        submodules: Any,
        *,
        pg_collection: ProcessGroupCollection,
        **kwargs: Any,
    ) -> None:
        degree, rank = pg_collection.tp.size(), pg_collection.tp.rank()
        shares = [_delta_share(config, degree, each) for each in range(degree)]
        own, construct = (
            shares[rank],
            partial(super().__init__, pg_collection=pg_collection, **kwargs),
        )
        sizes = {
            "linear_num_key_heads": length_of(own.projected[:1]) // config.linear_key_head_dim,
            "linear_num_value_heads": length_of([own.heads]),
        }
        sizes = {name: heads * degree for name, heads in sizes.items()}
        _build(construct, self, config, submodules, shares, rank, **sizes)
        for weight in self.conv1d.parameters():
            mark_share(weight, own.convolved)
