"""Stands in for apex's extension, with which Megatron's own layers add to `main_grad`."""

import torch


def _accumulate(inputs, grad_output, main_grad, dtype):
    if inputs.dtype != grad_output.dtype or main_grad.dtype != dtype:
        raise RuntimeError(f"cannot add {inputs.dtype} x {grad_output.dtype} to {main_grad.dtype}")
    if not (inputs.is_contiguous() and grad_output.is_contiguous() and main_grad.is_contiguous()):
        raise RuntimeError("the kernel takes its tensors' memory to be contiguous")
    with torch.no_grad():
        main_grad.data.add_(grad_output.flatten(0, -2).float().T @ inputs.flatten(0, -2).float())


def wgrad_gemm_accum_fp32(inputs, grad_output, main_grad):
    _accumulate(inputs, grad_output, main_grad, torch.float32)


def wgrad_gemm_accum_fp16(inputs, grad_output, main_grad):
    _accumulate(inputs, grad_output, main_grad, inputs.dtype)
