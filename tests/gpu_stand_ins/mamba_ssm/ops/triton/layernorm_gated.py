"""The norm over each of Mamba's groups."""

import torch
import torch.nn.functional as F


class RMSNorm(torch.nn.Module):
    def __init__(
        self, hidden_size, eps=1e-5, group_size=None, norm_before_gate=True, device=None, dtype=None
    ):
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def forward(self, x, z=None):
        if z is not None:
            raise NotImplementedError("the stand-in's scan applies the gate")
        size = self.group_size or x.size(-1)
        assert self.weight.shape == x.shape[-1:] and x.size(-1) % size == 0
        groups = F.rms_norm(x.float().unflatten(-1, (-1, size)), [size], eps=self.eps)
        return (groups.flatten(-2) * self.weight.float()).to(x.dtype)
