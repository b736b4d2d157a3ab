"""Kernels that only move rows."""

from ._kernel import check, check_dense, kernel, write


def _copy_groups(source, target, source_rows, target_rows):
    check_dense(source, target)
    check(source.dim() == target.dim() == 2, "Dimension of input and output must equal 2.")
    sources = source[: sum(source_rows)].split(source_rows)
    targets = target.data[: sum(target_rows)].zero_().split(target_rows)
    for old, new in zip(sources, targets, strict=True):
        new[: len(old)] = old[: len(new)]


@kernel
def fused_multi_row_padding(source, target, rows, padded_rows):
    _copy_groups(source, target, rows, padded_rows)


@kernel
def fused_multi_row_unpadding(source, target, padded_rows, rows):
    _copy_groups(source, target, padded_rows, rows)


@kernel
def swap_first_dims(tensor, out=None):
    swapped = tensor.transpose(0, 1)
    return write(swapped.new_empty(swapped.shape) if out is None else out, swapped)
