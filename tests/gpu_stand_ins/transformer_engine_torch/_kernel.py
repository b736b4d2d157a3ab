"""What all the kernels share."""

import functools

import torch

from stand_in import device_queue

KERNELS = {}


def kernel(function):
    """Exports a function that, like compiled code, is one operation that autograd does not see."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        with torch.set_grad_enabled(False), device_queue.OneComputation():
            return function(*args, **kwargs)

    KERNELS[function.__name__] = call
    return call


def lacking(what):
    return NotImplementedError(f"the stand-in for transformer_engine_torch lacks {what}")


def refuse(**options):
    for name, is_used in options.items():
        if is_used:
            raise lacking(name)


def check(condition, message):
    if not condition:
        raise RuntimeError(message)


def check_dense(*tensors):
    """The real kernel would read the wrong elements, and say nothing."""
    for tensor in tensors:
        check(tensor.is_contiguous(), "the kernel takes its tensors' memory to be contiguous")


def write(target, values):
    """Through a pointer: the version that autograd checks stays as it is."""
    check_dense(target)
    target.data.copy_(values if values.shape == target.shape else values.reshape(target.shape))
    return target


def matrix(tensor):
    if tensor.dim() == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor.view(1, -1)
