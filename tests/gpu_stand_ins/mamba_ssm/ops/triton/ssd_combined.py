"""Mamba-2's convolution, scan and gate, as one matrix over all pairs of times."""

import torch.nn.functional as F

from stand_in.recurrences import causal_convolution, decay_between, products


def mamba_split_conv1d_scan_combined(
    zxbcdt,
    conv1d_weight,
    conv1d_bias,
    dt_bias,
    A,
    D,
    chunk_size,
    seq_idx=None,
    activation="silu",
    headdim=None,
    ngroups=1,
    norm_before_gate=True,
):
    if seq_idx is not None or activation != "silu":
        raise NotImplementedError("the stand-in has no packed sequences, and only SiLU")
    (heads,), (channels, width) = D.shape, conv1d_weight.shape
    inner = heads * headdim
    assert heads % ngroups == 0 and dt_bias.shape == A.shape == (heads,)
    assert channels % 8 == 0, "causal_conv1d needs a multiple of 8 channels"
    assert 2 <= width <= 4, "causal_conv1d has widths from 2 to 4"
    gate, convolved, steps = zxbcdt.split([inner, channels, heads], -1)
    state = (channels - inner) // 2
    x, *both = causal_convolution(convolved, conv1d_weight, conv1d_bias).split(
        [inner, state, state], -1
    )
    writes, reads = (each.unflatten(-1, (ngroups, -1)) for each in both)
    x, steps = x.float().unflatten(-1, (heads, headdim)), F.softplus(steps.float() + dt_bias)
    mixing = products(reads, writes).repeat_interleave(heads // ngroups, 1)
    scanned = mixing * decay_between(steps * A) @ (x * steps[..., None]).transpose(1, 2)
    outputs = scanned.transpose(1, 2) + x * D.float()[:, None]
    return (outputs.flatten(2) * F.silu(gate.float())).to(zxbcdt.dtype)


def mamba_chunk_scan_combined(*args, **kwargs):
    raise NotImplementedError("the stand-in has only the fused kernel")
