"""LayerNorm and RMSNorm, which compute in fp32 whatever they are given."""

import torch

from . import fp8
from ._kernel import check, check_dense, kernel, matrix
from .enums import TORCH_DTYPES


def _gain(x, weight, zero_centered):
    check_dense(x, weight)
    check(x.dim() == 2, "x must be 2D tensor.")
    check(weight.shape == x.shape[1:], "Gamma must have the same hidden size.")
    return weight.float() + 1 if zero_centered else weight.float()


@kernel
def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, sm_margin, zero_centered):
    gain = _gain(matrix(x), weight, zero_centered)
    y, mean, rsigma = torch.native_layer_norm(x.float(), gain.shape, gain, bias.float(), eps)
    return [fp8.deliver(y, quantizer, TORCH_DTYPES[dtype], out), mean.view(-1), rsigma.view(-1)]


@kernel
def layernorm_bwd(dy, x, mean, rsigma, weight, sm_margin, zero_centered):
    rows = matrix(x.contiguous())
    gain = _gain(rows, weight, zero_centered)
    dx, dweight, dbias = torch.ops.aten.native_layer_norm_backward(
        dy.reshape(rows.shape).float(),
        rows.float(),
        gain.shape,
        mean,
        rsigma,
        gain,
        gain,
        [True] * 3,
    )
    return [dx.to(x.dtype).view(x.shape), dweight.to(weight.dtype), dbias.to(weight.dtype)]


@kernel
def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, sm_margin, zero_centered):
    gain, x = _gain(matrix(x), weight, zero_centered), x.float()
    rsigma = (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()
    y = fp8.deliver((x * rsigma).mul_(gain), quantizer, TORCH_DTYPES[dtype], out)
    return [y, None, rsigma.view(-1)]


@kernel
def rmsnorm_bwd(dy, x, rsigma, weight, sm_margin, zero_centered):
    return rmsnorm_bwd_add(dy, x, None, rsigma, weight, sm_margin, zero_centered)


@kernel
def rmsnorm_bwd_add(dy, x, addend, rsigma, weight, sm_margin, zero_centered):
    rows, rsigma = matrix(x.contiguous()), rsigma.view(-1, 1)
    dy, unit = dy.reshape(rows.shape).float(), rows * rsigma
    dunit = dy * _gain(rows, weight, zero_centered)
    dx = dunit.addcmul_(unit, (dunit * unit).mean(-1, keepdim=True), value=-1).mul_(rsigma)
    if addend is not None:
        dx.add_(matrix(addend))
    return [dx.to(x.dtype).view(x.shape), (dy * unit).sum(0).to(weight.dtype)]
