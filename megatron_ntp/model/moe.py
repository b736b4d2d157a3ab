"""A mixture of experts over any number of ranks.

Megatron's dispatcher needs as many experts on each rank, in order. So it is shown *slots*: the
router's choices are moved to the slots of their experts, and the slots left over get no tokens.
The copies of an expert each take their part of every rank's tokens for it, in the tokens' order.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer

from megatron_ntp import device
from megatron_ntp.compat.mcore.built_layers import leave_communication_to_dispatcher
from megatron_ntp.compat.mcore.routers import weigh_z_loss
from megatron_ntp.layout import experts
from megatron_ntp.model.configs import local_copy
from megatron_ntp.model.fp8 import scale_apart
from megatron_ntp.model.padding import Padding

type Loads = Mapping[int, Sequence[float]]
"""Tokens for each expert, by layer number."""


def _build_experts(build: Callable[..., Any], count: int, *args: Any, **kwargs: Any) -> Any:
    def without_empty_slots(_: torch.nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """DeepEP may fill up a masked token's choices with any slot, at a weight of zero."""
        tokens, counts, *rest = given
        if len(counts) > count:
            counts = torch.cat([counts[: count - 1], counts[count - 1 :].sum(0, keepdim=True)])
        return tokens, counts, *rest

    module = build(count, *args, **kwargs)
    leave_communication_to_dispatcher(module)
    module.register_forward_pre_hook(without_empty_slots)
    return module


def _as_map(chosen: torch.Tensor, experts: int) -> torch.Tensor:
    """A fused router lists each token's experts, with -1 for none."""
    if chosen.dtype == torch.bool:
        return chosen
    with_none = chosen.new_zeros(len(chosen), experts + 1, dtype=torch.bool)
    return with_none.scatter_(1, chosen.long() + 1, True)[:, 1:]


class UnevenMoELayer(MoELayer):
    def __init__(
        self,
        config: TransformerConfig,
        submodules: Any,
        *,
        pg_collection: ProcessGroupCollection,
        padding: Padding,
        loads: Loads,
        **kwargs: Any,
    ) -> None:
        total, ranks = config.num_moe_experts, pg_collection.ep.size()
        held = experts.held_by_each(total, ranks)
        mine = held[pg_collection.ep.rank()]
        in_slots = local_copy(config)
        in_slots.num_moe_experts = max(held) * ranks
        in_slots.moe_pad_expert_input_to_capacity = False  # which takes as many from each rank
        stock = submodules
        submodules = dataclasses.replace(
            stock,
            router=lambda **options: stock.router(**options | {"config": config}),
            experts=lambda _, *rest, **options: _build_experts(
                stock.experts, mine, *rest, **options
            ),
        )
        super().__init__(in_slots, submodules, pg_collection=pg_collection, **kwargs)
        self._loads, self._padding, rank = loads, padding, pg_collection.tp.rank()
        if padding.parts > 1:
            # Megatron averages it over ranks as equals, but here some have fewer real tokens.
            weigh_z_loss(self.router, lambda: padding.share_of_real_tokens(rank) * padding.parts)
        scale_apart(self.experts, config, alone=pg_collection.expt_tp)

    def set_layer_number(self, layer_number: int) -> None:
        super().set_layer_number(layer_number)
        total = self.router.num_experts
        hands = experts.assign(self._loads.get(layer_number, [1] * total), self.ep_group.size())
        self.local_expert_indices = [piece.expert for piece in hands[self.ep_group.rank()]]
        empty = [experts.Piece(0, 0.0, 0.0)] * self.num_local_experts
        slots = [piece for hand in hands for piece in (hand + empty)[: self.num_local_experts]]
        self._expert_in_slot, self._starts, self._stops = (
            torch.tensor(column, device=device.current()) for column in zip(*slots, strict=True)
        )

    def route(
        self, hidden_states: torch.Tensor, padding_mask: Any = None, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, ...]:
        if self._padding.covers_all:
            padding_mask = torch.ones_like(hidden_states[..., 0].T, dtype=torch.bool)
        weights, chosen = super().route(hidden_states, padding_mask, *args, **kwargs)
        chosen = _as_map(chosen, self.router.num_experts)
        counts = chosen.cumsum(0)
        # Each rank rounds at another point, so that no copy gets all the odd tokens.
        phase = (self.ep_group.rank() + 0.5) / self.ep_group.size()
        places = ((counts - phase) / counts[-1].clamp(min=1))[:, self._expert_in_slot]
        is_taken = (self._starts <= places) & (places < self._stops)
        weights, chosen = (each.index_select(1, self._expert_in_slot) for each in (weights, chosen))
        return weights * (is_taken & chosen), chosen & is_taken
