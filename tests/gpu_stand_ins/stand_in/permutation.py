"""TE's Triton kernels that sort tokens by expert. The interpreter takes seconds for each call.

A token's line of the map begins with its row for each expert, or -1. Only these functions read it.
"""

import torch
import torch.nn.functional as F


def make_row_id_map(routing_map, tokens, experts):
    routed = routing_map.T != 0
    rows = (routed.flatten().cumsum(0).view(experts, tokens) * routed).T - 1
    return F.pad(rows, (0, experts + 1)).int().contiguous()


def _rows(row_map, experts, pad_offsets, spare):
    """Where a token does not go to an expert, it goes to the row `spare`, past the last."""
    rows = row_map[:, :experts].long()
    return torch.where(
        rows < 0, spare, rows if pad_offsets is None else rows + pad_offsets[:experts]
    )


def _spread(values, rows, count):
    target = values.new_zeros(count + 1, *values.shape[2:])
    return target.index_put_((rows,), values)[:count].clone()


def _collect(values, rows):
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[rows]


def permute_with_mask_map(x, row_map, probs, scale, pad_offsets, tokens, experts, count, *sizes):
    if scale is not None:
        raise NotImplementedError("the stand-in lacks the permutation of block-scaled fp8")
    rows = _rows(row_map, experts, pad_offsets, count)
    out = _spread(x[:, None], rows, count)
    if probs is None:
        return out, None, None
    probs = _spread(probs, rows, count)
    return out.masked_fill_(probs[:, None] == 0, 0), None, probs


def unpermute_with_mask_map(x, row_map, weights, probs, pad_offsets, tokens, experts, width):
    rows = _rows(row_map, experts, pad_offsets, len(x))
    parts = _collect(x.float(), rows)
    parts = parts if weights is None else parts * weights.float()[..., None]
    return parts.sum(1).to(x.dtype), None if probs is None else _collect(probs, rows)


def unpermute_with_mask_map_bwd_with_merging_probs(
    grad, row_map, x, weights, pad_offsets, tokens, experts, count, width
):
    rows, each = _rows(row_map, experts, pad_offsets, count), grad.float()[:, None]
    dx = _spread(each * weights.float()[..., None], rows, count)
    return dx.to(grad.dtype), (_collect(x, rows) * each).sum(-1).to(weights.dtype)


def make_chunk_sort_map(sizes, order, tokens, chunks):
    place = F.pad(order.argsort(), (0, 1), value=chunks)  # tokens past the last chunk stay last
    chunk = torch.bucketize(torch.arange(tokens), sizes.cumsum(0), right=True)
    return place[chunk].argsort(stable=True).argsort().int()


def sort_chunks_by_map(x, row_map, probs, tokens, width, is_forward):
    sources = row_map.argsort() if is_forward else row_map
    return x[sources], None if probs is None else probs[sources]


KERNELS = (
    make_row_id_map,
    permute_with_mask_map,
    unpermute_with_mask_map,
    unpermute_with_mask_map_bwd_with_merging_probs,
    make_chunk_sort_map,
    sort_chunks_by_map,
)
