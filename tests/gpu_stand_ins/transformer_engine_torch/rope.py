"""Rotary position embeddings."""

import torch

from ._kernel import check, check_dense, kernel, refuse
from .enums import Format
from .packed import locate, place_in_whole


def _angles(x, freqs, layout, bounds, ranks, rank):
    if layout == Format.NVTE_THD:
        check(x.dim() == 3 and bounds is not None, "expected 3D tensor, and cu_seqlens")
        _, place, length = locate(len(x), bounds // ranks)
        inside = place < length
        place = place_in_whole(place, length, ranks, rank) if ranks > 1 else place
        # The kernel leaves tokens past the last sequence as it found that memory.
        return torch.where(inside[:, None, None], freqs[place * inside, 0], torch.nan)
    check(x.dim() == 4, "expected 4D tensor")
    length = x.size(0 if layout == Format.NVTE_SBHD else 1)
    check(length * ranks <= len(freqs), "expected freqs tensor has a longer sequence length")
    if ranks == 1:
        angles = freqs[:length]
    else:
        check(length % 2 == 0, "each rank holds two pieces of a sequence")
        angles = freqs[place_in_whole(torch.arange(length), length, ranks, rank)]
    return angles if layout == Format.NVTE_SBHD else angles.transpose(0, 1)


def _quarter_turn(x, interleaved):
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _rotate(backward, x, freqs, starts, layout, interleaved, bounds, ranks, rank):
    refuse(start_positions=starts is not None)
    check_dense(freqs)
    check(freqs.dim() == 4 and freqs.shape[1:3] == (1, 1), "expected freqs of shape [s, 1, 1, d]")
    check(freqs.dtype == torch.float32, "Dtype of the freqs tensor must be float")
    width = freqs.size(-1)
    check(width <= x.size(-1), "expected the input's last dim to be at least that of freqs")
    angles, head = _angles(x, freqs, layout, bounds, ranks, rank), x[..., :width]
    if backward:
        turned = (head * angles.cos()).sub_(_quarter_turn(head * angles.sin(), interleaved))
    else:
        turned = (head * angles.cos()).addcmul_(_quarter_turn(head, interleaved), angles.sin())
    turned = turned.to(x.dtype)
    return (turned if width == x.size(-1) else torch.cat([turned, x[..., width:]], -1)).contiguous()


@kernel
def fused_rope_forward(*args):
    return _rotate(False, *args)


@kernel
def fused_rope_backward(*args):
    return _rotate(True, *args)
