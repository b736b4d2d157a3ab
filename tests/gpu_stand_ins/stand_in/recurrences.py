"""What the kernels of `mamba_ssm` and `fla` compute, in plain PyTorch and in fp32."""

import torch.nn.functional as F


def causal_convolution(inputs, weight, bias):
    """Depthwise, and then SiLU. `inputs` are [batch, time, channels]."""
    earlier = F.pad(inputs.float(), (0, 0, weight.size(1) - 1, 0))
    outputs = (earlier.unfold(1, weight.size(1), 1) * weight.float()).sum(-1)
    return F.silu(outputs if bias is None else outputs + bias.float()).to(inputs.dtype)


def decay_between(log_decays):
    """From [batch, time, heads]: what is left at one time of an earlier one's, [b, h, to, from]."""
    length = log_decays.size(1)
    steps = log_decays.float().transpose(1, 2)[..., None].expand(-1, -1, -1, length)
    return steps.tril(-1).cumsum(-2).exp().tril()


def products(first, second):
    """Of each pair of times, from two of [batch, time, heads, width]."""
    return first.float().transpose(1, 2) @ second.float().permute(0, 2, 3, 1)
