"""A mixture of experts over any number of ranks.

Megatron's dispatcher needs as many experts on each rank, in order. So it is shown *slots*: the
router's choices are moved to the slots of their experts, and the slots left over get no tokens.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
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


class _NoExperts(torch.nn.Module):
    """For a rank that has none. It gets no tokens, but takes part in backward's exchanges."""

    def forward(self, tokens: torch.Tensor, counts: Any, probs: torch.Tensor) -> tuple[Any, None]:
        return (tokens * probs.unsqueeze(-1)).to(tokens.dtype), None


def _build_experts(build: Callable[..., Any], count: int, *args: Any, **kwargs: Any) -> Any:
    if not count:
        return _NoExperts()
    module = build(count, *args, **kwargs)
    leave_communication_to_dispatcher(module)
    module.register_forward_pre_hook(lambda _, given: (given[0], given[1][:count], *given[2:]))
    return module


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
        mine = experts.experts_on(total, ranks, pg_collection.ep.rank())
        in_slots = local_copy(config)
        in_slots.num_moe_experts = experts.experts_on(total, ranks, 0) * ranks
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
        self._loads, rank = loads, pg_collection.tp.rank()
        if padding.parts > 1:
            # Megatron averages it over ranks as equals, but here some have fewer real tokens.
            weigh_z_loss(self.router, lambda: padding.share_of_real_tokens(rank) * padding.parts)
        scale_apart(self.experts, config, alone=pg_collection.expt_tp)

    def set_layer_number(self, layer_number: int) -> None:
        super().set_layer_number(layer_number)
        total = self.router.num_experts
        hands = experts.assign(self._loads.get(layer_number, [1] * total), self.ep_group.size())
        self.local_expert_indices = hands[self.ep_group.rank()]
        slots = [hand + [total] * (self.num_local_experts - len(hand)) for hand in hands]
        self._expert_in_slot = torch.tensor(slots, device=device.current()).flatten()

    def route(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        chosen = super().route(*args, **kwargs)
        return tuple(F.pad(each, (0, 1)).index_select(1, self._expert_in_slot) for each in chosen)
