"""Which heads, FFN columns and vocabulary rows each rank of a TP group holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

type Span = tuple[int, int]
"""A half-open range of indices into a dimension of the unsharded tensor."""

TENSOR_CORE_WIDTH = 16


def even_span(total: int, parts: int, index: int) -> Span:
    """Part `index` of `total` items, with the surplus on the first parts."""
    size, surplus = divmod(total, parts)
    start = index * size + min(index, surplus)
    return start, start + size + (index < surplus)


class Block(NamedTuple):
    """One of several tensors that lie end to end in a weight, and the part of it that is held."""

    units: int
    """Such as heads."""
    held: Span
    width: int = 1
    """Of a unit."""


def fused_spans(blocks: Iterable[Block]) -> list[Span]:
    spans, offset = [], 0
    for units, (start, stop), width in blocks:
        spans.append((offset + start * width, offset + stop * width))
        offset += units * width
    return spans


def length_of(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


class Alignment(NamedTuple):
    """Of the sides of a matrix product."""

    needed: int = 1
    wanted: int = TENSOR_CORE_WIDTH


UNQUANTIZED = Alignment()


def fp8_alignment(recipe: str) -> Alignment:
    """Whole blocks of 128 give a weight the scales that it has on a healthy rank."""
    needed = 32 if recipe == "mxfp8" else TENSOR_CORE_WIDTH
    return Alignment(needed, 128 if recipe == "blockwise" else needed)


def _alignment(total: int, degree: int, alignment: Alignment = UNQUANTIZED) -> int:
    """The widest multiple that leaves each rank several units to balance with."""
    unit = gcd(total, alignment.wanted)
    while unit > alignment.needed and total // unit < 8 * degree:
        unit //= 2
    return unit


def ffn_span(width: int, degree: int, rank: int, alignment: Alignment = UNQUANTIZED) -> Span:
    """A rank's FFN columns. The surplus goes to the last ranks, as the first have more heads."""
    if degree > width:
        raise ValueError(f"cannot split {width} FFN columns over {degree} ranks")
    # Healthy ranks have the alignment that is needed, so each of fewer ranks gets a unit.
    unit = _alignment(width, degree, alignment)
    start, stop = even_span(width // unit, degree, degree - 1 - rank)
    return width - stop * unit, width - start * unit


def vocab_slice_size(vocab: int, degree: int) -> int:
    """Rows on each rank. Slices are equal, so the last ones may end in padding."""
    unit = _alignment(vocab, degree)
    return -(-vocab // (unit * degree)) * unit


def vocab_span(vocab: int, degree: int, rank: int) -> Span:
    """The real rows of a rank's slice."""
    size = vocab_slice_size(vocab, degree)
    return min(rank * size, vocab), min((rank + 1) * size, vocab)


def padded_length(sequence: int, degree: int) -> int:
    """The sequence length that sequence parallelism can split over `degree` ranks."""
    return -(-sequence // degree) * degree


@dataclass(frozen=True)
class HeadShare:
    """A rank's query heads, and every KV head that they attend with."""

    queries: Span
    queries_per_group: int

    @property
    def num_queries(self) -> int:
        return self.queries[1] - self.queries[0]

    @property
    def groups(self) -> range:
        start, stop = self.queries
        return range(start // self.queries_per_group, (stop - 1) // self.queries_per_group + 1)

    def queries_in(self, group: int) -> range:
        first = group * self.queries_per_group
        return range(
            max(first, self.queries[0]), min(first + self.queries_per_group, self.queries[1])
        )

    def kv_index(self) -> list[int]:
        """The shortest repetition of the local KV heads that gives each as many query heads."""
        counts = [len(self.queries_in(group)) for group in self.groups]
        common = gcd(*counts)
        return [local for local, count in enumerate(counts) for _ in range(count // common)]

    def qkv_rows(self, head_size: int, is_gated: bool = False) -> list[Span]:
        """Rows of Megatron's fused QKV weight, in the local order: all Q, all K, all V, all gates.

        Megatron stores one group after another, each as its query heads, their gates, K and V.
        """
        per_group = self.queries_per_group
        others = 2 + per_group * is_gated
        queries = [
            (heads.start + others * group, heads.stop + others * group)
            for group in self.groups
            for heads in [self.queries_in(group)]
        ]
        keys = [(group + 1) * (per_group + others) - 2 for group in self.groups]
        heads = queries + [(k, k + 1) for k in keys] + [(k + 1, k + 2) for k in keys]
        heads += [(start + per_group, stop + per_group) for start, stop in queries if is_gated]
        return [(start * head_size, stop * head_size) for start, stop in heads]


def head_share(heads: int, kv_heads: int, degree: int, rank: int) -> HeadShare:
    if degree > heads:
        raise ValueError(f"cannot split {heads} attention heads over {degree} ranks")
    return HeadShare(even_span(heads, degree, rank), heads // kv_heads)
