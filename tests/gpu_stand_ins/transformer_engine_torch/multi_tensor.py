"""Optimizers, norms and scaling over lists of tensors."""

import torch

from ._kernel import check, check_dense, kernel, refuse


def _flat(lists):
    """A kernel takes each list's type from its first tensor, and all sizes from the first list."""
    sizes = [tensor.numel() for tensor in lists[0]]
    check(sizes, "the kernel reads the first tensor of an empty list")
    for tensors in lists:
        check_dense(*tensors)
        check([tensor.numel() for tensor in tensors] == sizes, "the lists' sizes differ")
        check(len({tensor.dtype for tensor in tensors}) == 1, "a list's dtypes differ")
        refuse(lists_of_quantized_tensors=hasattr(tensors[0], "_quantizer"))
    return [[t.data if t.dim() == 1 else t.data.view(-1) for t in tensors] for tensors in lists]


def _joined(tensors):
    """One tensor for the lot keeps the number of operations small."""
    return torch.cat(tensors).float()


def _scatter(tensors, values):
    torch._foreach_copy_(tensors, values.split([len(tensor) for tensor in tensors]))


def _flag_overflow(flag, values):
    flag.data.masked_fill_(~values.isfinite().all(), 1)


@kernel
def multi_tensor_l2norm(chunk_size, flag, lists, per_tensor=False):
    [tensors] = _flat(lists)
    norms = torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32))
    total = torch.linalg.vector_norm(norms, dim=0, keepdim=True)
    _flag_overflow(flag, total)
    return total, norms if per_tensor else norms[:0]


@kernel
def multi_tensor_scale(chunk_size, flag, lists, scale):
    sources, targets = _flat(lists)
    values = _joined(sources)
    _flag_overflow(flag, values)
    _scatter(targets, values.mul_(scale))


@kernel
def multi_tensor_scale_tensor(chunk_size, flag, lists, scale):
    check(scale.dtype == torch.float32 and scale.numel() == 1, "the scale is one fp32 number")
    multi_tensor_scale(chunk_size, flag, lists, scale.view(1))


def _adam(weights, grads, means, squares, lr, beta1, beta2, eps, step, decoupled, corrects, decay):
    """Steps the joined fp32 `weights`, and stores the moments."""
    check(
        means[0].dtype == squares[0].dtype and means[0].dtype in (torch.float32, torch.bfloat16),
        "First and second moment tensors must both be Float32 or both be BFloat16",
    )
    grad = _joined(grads) if decoupled else _joined(grads).add_(weights, alpha=decay)
    mean = _joined(means).mul_(beta1).add_(grad, alpha=1 - beta1)
    square = _joined(squares).mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    _scatter(means, mean)
    _scatter(squares, square)
    if corrects:
        mean.div_(1 - beta1**step)
        square.div_(1 - beta2**step)
    update = mean.div_(square.sqrt_().add_(eps))
    return weights.sub_(update.add_(weights, alpha=decay) if decoupled else update, alpha=lr)


@kernel
def multi_tensor_adam(chunk_size, flag, lists, *settings):
    check(len(lists) in (4, 5), f"Expected 4 or 5 tensor lists, but found {len(lists)}")
    grads, params, means, squares, *masters = _flat(lists)
    check(not masters or masters[0][0].dtype == torch.float32, "Master params must be Float32")
    weights = _adam(_joined(masters[0] if masters else params), grads, means, squares, *settings)
    for tensors in (params, *masters):
        _scatter(tensors, weights)


@kernel
def multi_tensor_adam_param_remainder(chunk_size, flag, lists, *settings):
    """A master weight is the bits of its rounded bf16 weight, plus a signed remainder."""
    grads, params, means, squares, remainders = _flat(lists)
    check(params[0].dtype == torch.bfloat16, "Params must be BFloat16")
    check(remainders[0].dtype == torch.int16, "Param remainders must be Int16")
    bits = _joined(params).view(torch.int32) + torch.cat(remainders)
    _adam(bits.view(torch.float32), grads, means, squares, *settings)
    low = bits.to(torch.int16)
    _scatter(remainders, low)
    _scatter(params, (bits - low).view(torch.float32))


@kernel
def multi_tensor_sgd(
    chunk_size, flag, lists, decay, momentum, dampening, lr, nesterov, first_run, decays_last, scale
):
    refuse(sgd_with_a_second_copy_of_the_weights=len(lists) != 3, wd_after_momentum=decays_last)
    grads, params, velocities = _flat(lists)
    weights = _joined(params)
    update = _joined(grads).mul_(scale).add_(weights, alpha=decay)
    if momentum:
        velocity = update
        if not first_run:
            velocity = _joined(velocities).mul_(momentum).add_(update, alpha=1 - dampening)
        _scatter(velocities, torch.where(flag == 0, velocity, _joined(velocities)))
        update = update.add(velocity, alpha=momentum) if nesterov else velocity
    _scatter(params, torch.where(flag == 0, weights.sub(update, alpha=lr), weights))
