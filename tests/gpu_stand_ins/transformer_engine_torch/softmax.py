"""The fused softmax of TE's unfused attention."""

import torch

from ._kernel import check, kernel


def _scaled(scores, scale):
    check(scores.dim() == 4, "expected 4D tensor")
    check(scores.dtype in (torch.float16, torch.bfloat16), "Only fp16 and bf16 are supported")
    queries, keys = scores.shape[2:]
    check(keys <= 16384 and keys % 8 == 0, "Key sequence length must be divisible by 8")
    check(queries > 1, "Query sequence length must be greater than 1")
    return scores.float() * scale


@kernel
def scaled_softmax_forward(scores, scale):
    return _scaled(scores, scale).softmax(-1).to(scores.dtype)


@kernel
def scaled_masked_softmax_forward(scores, mask, scale):
    check(mask.shape[1:] == (1, *scores.shape[2:]), f"a mask of {mask.shape} for {scores.shape}")
    mask = mask.bool()
    weights = _scaled(scores, scale).masked_fill_(mask, -10000.0).softmax(-1)
    return weights.masked_fill_(mask.all(-1, keepdim=True), 0).to(scores.dtype)


@kernel
def scaled_softmax_backward(grad, weights, scale):
    product = grad.float() * weights
    return ((product - weights * product.sum(-1, keepdim=True)) * scale).to(grad.dtype)


@kernel
def scaled_masked_softmax_backward(grad, weights, scale):
    return scaled_softmax_backward(grad, weights, scale)
