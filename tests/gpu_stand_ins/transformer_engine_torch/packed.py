"""Packed sequences (thd), and the halves of them that context parallelism works on.

`bounds` is TE's cu_seqlens. It lives on the GPU, so nothing here reads it into Python.
"""

import torch

from ._kernel import check, check_dense, kernel, refuse, write


def locate(tokens, bounds):
    """For each token: its sequence, its place there, and that sequence's length.

    A token outside the bounds has a place that is negative, or not less than the length.
    """
    check(bounds.dtype == torch.int32 and bounds.dim() == 1, "cu_seqlens must be 1D, of int32")
    index = torch.arange(tokens)
    sequence = torch.bucketize(index, bounds[1:-1], right=True)
    return sequence, index - bounds[sequence], bounds.diff()[sequence]


def place_in_whole(place, length, ranks, rank):
    """Each rank holds two of a sequence's 2 x `ranks` pieces: one from each end."""
    half = length // 2
    return place + half * torch.where(place < half, rank, 2 * ranks - 2 - rank)


def _where(tokens, chosen, other, dim=0):
    """`torch.where`, with a condition for each index of `dim`."""
    return torch.where(tokens.view(-1, *[1] * (chosen.dim() - dim - 1)), chosen, other)


def _from_halves(tokens, bounds, half):
    """For each token: whether it is in that half of its sequence, and its index among such."""
    sequence, place, length = locate(tokens, bounds)
    place = place - half * (length // 2)
    inside = (place >= 0) & (place < length // 2)
    return inside, (bounds[sequence] // 2 + place) * inside


def _to_halves(count, bounds, half):
    """For each of `count` tokens of the halves: whether it exists, and its index in the whole."""
    sequence, place, length = locate(count, bounds // 2)
    inside = place < length
    return inside, (bounds[sequence] + half * length + place) * inside


@kernel
def convert_thd_to_bshd(tensor, bounds, batch, longest):
    check_dense(tensor)
    index = bounds[:batch, None] + torch.arange(longest)
    inside = index < bounds[1 : batch + 1, None]
    return torch.where(inside[..., None, None], tensor[index * inside], 0)


@kernel
def convert_bshd_to_thd(tensor, bounds, tokens):
    check_dense(tensor)
    sequence, place, length = locate(tokens, bounds)
    inside = place < length
    return _where(inside, tensor[sequence, place * inside], 0)


@kernel
def thd_get_partitioned_indices(bounds, tokens, ranks, rank):
    check(tokens > 0 and tokens % (2 * ranks) == 0, f"{tokens} tokens for {ranks} ranks")
    torch._assert_async((bounds % (2 * ranks) == 0).all(), "sequences must split into 2 x CP")
    sequence, place, length = locate(tokens // ranks, bounds // ranks)
    return (bounds[sequence] + place_in_whole(place, length, ranks, rank)).int()


def _rank_order(bounds, ranks, tokens):
    return torch.cat([thd_get_partitioned_indices(bounds, tokens, ranks, r) for r in range(ranks)])


@kernel
def thd_sequence_order_to_cp_rank_order(tensor, bounds, ranks, tokens):
    return tensor[_rank_order(bounds, ranks, tokens)]


@kernel
def thd_cp_rank_order_to_sequence_order(tensor, bounds, ranks, tokens):
    return tensor[_rank_order(bounds, ranks, tokens).argsort()]


@kernel
def thd_copy_valid_tokens_from_per_split_to_rank_local(out, tensor, padded_bounds, bounds):
    sequence, place, _ = locate(len(tensor), padded_bounds)
    write(out, _where((place >= 0) & (place < bounds.diff()[sequence]), tensor, out))


@kernel
def thd_read_half_tensor(tensor, bounds, half):
    check_dense(tensor)
    dim = tensor.dim() - 3  # keys and values may come stacked
    return tensor.index_select(dim, _to_halves(tensor.size(dim) // 2, bounds, half)[1])


@kernel
def thd_read_second_half_lse(lse, bounds, lse_packed, count):
    refuse(padded_softmax_statistics=not lse_packed)
    inside, index = _to_halves(count, bounds, 1)
    return torch.where(inside, lse[:, index], 0)


@kernel
def thd_second_half_lse_correction(lse, step_lse, bounds, lse_packed):
    refuse(padded_softmax_statistics=not lse_packed)
    inside, index = _from_halves(lse.size(1), bounds, 1)
    write(lse, torch.where(inside, torch.logaddexp(lse, step_lse[:, index]), lse))


@kernel
def thd_out_correction(out, step_out, lse, step_lse, bounds, only_second_half, lse_packed):
    refuse(padded_softmax_statistics=not lse_packed)
    if only_second_half:
        inside, index = _from_halves(len(out), bounds, 1)
        step_out, step_lse = step_out[index], step_lse[:, index]
    else:
        inside = torch.arange(len(out)) < bounds[-1]
    share = (step_out * (step_lse - lse).exp().T[..., None]).masked_fill_(step_out == 0, 0)
    write(out, _where(inside, out + share.to(out.dtype), out))


@kernel
def thd_grad_correction(grad, step_grad, bounds, first_half, second_half):
    actions = (first_half, second_half)
    check(first_half != second_half and {*actions} < {"add", "copy", "none"}, "Unsupported Functor")
    dim = grad.dim() - 3
    for half, action in enumerate(actions):
        if action != "none":
            inside, index = _from_halves(grad.size(dim), bounds, half)
            new = step_grad.index_select(dim, index) if "none" in actions else step_grad
            write(grad, _where(inside, grad + new if action == "add" else new, grad, dim))
