"""What Megatron's Mamba-2 mixer and gated delta-net keep to themselves."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.ssm.mamba_mixer import MambaMixer


def unequal_blocks(chunks: Sequence[torch.nn.Module]) -> dict[Any, Sequence[int]]:
    """For each of a stock model's weights that fuses tensors of several sizes, a rank's sizes."""
    blocks: dict[Any, Sequence[int]] = {}
    modules: list[Any] = [module for chunk in chunks for module in chunk.modules()]
    for mixer in modules:
        if isinstance(mixer, MambaMixer):
            inner, state = mixer.d_inner_local_tp, mixer.ngroups_local_tp * mixer.d_state
            projected = inner, inner, state, state, mixer.nheads_local_tp
            convolved, kernels = projected[1:4], [mixer.conv1d_weight, mixer.conv1d_bias]
        elif isinstance(mixer, GatedDeltaNet):
            projected = tuple(mixer.in_proj_split_sections)
            convolved, kernels = projected[:3], [*mixer.conv1d.parameters()]
        else:
            continue
        blocks |= dict.fromkeys(kernels, convolved)
        blocks |= dict.fromkeys([mixer.in_proj.weight, mixer.in_proj.bias], projected)
    return blocks


class ScanInParts(MambaMixer):
    """A mixer whose subclass runs Megatron's convolution and scan on one group at a time."""

    cp: Any

    def scan(self, projected: torch.Tensor) -> torch.Tensor:
        """All that lies between the two projections."""
        raise NotImplementedError

    def scan_group(self, projected: torch.Tensor, channels: slice, heads: slice) -> torch.Tensor:
        """Gated, and not normalised. The slices say where this rank has the group's parameters."""
        whole, part = self.cp, copy.copy(self.cp)
        part.conv1d_weight_cp1 = self.conv1d_weight[channels]
        part.conv1d_bias_cp1 = self.conv1d_bias[channels]
        part.dt_bias_cp1, part.A_log_cp1 = self.dt_bias[heads], self.A_log[heads]
        part.D_cp1, part.ngroups_local_tpcp = self.D[heads], 1
        self.cp, self.rmsnorm = part, False
        try:
            return super()._ssm_training(projected)
        finally:
            self.cp, self.rmsnorm = whole, True

    def _ssm_training(self, projected: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.scan(projected)

    def _use_batch_first_ssm(self, *args: Any, **kwargs: Any) -> bool:
        """Megatron decides by a rank's own widths, and the ranks that it sums over must agree."""
        return False
