"""Which elements two holders of one parameter have in common, and where each keeps them.

One planner serves resharding (healthy <-> degraded rank) and recovery (old -> new shard).
Every parameter is seen as a matrix, split along one dimension.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatron_ntp.layout.split import Block, Span, fused_spans, length_of


class Box(NamedTuple):
    """`rows` runs of `columns` elements in a flat tensor, `stride` apart."""

    offset: int
    rows: int
    columns: int
    stride: int

    @property
    def numel(self) -> int:
        return self.rows * self.columns


class _Tile(NamedTuple):
    """A rectangle of the unsharded matrix, whose first element is at `offset` locally."""

    rows: Span
    columns: Span
    offset: int
    stride: int

    def box(self, rows: Span, columns: Span) -> Box:
        skipped = (rows[0] - self.rows[0]) * self.stride + columns[0] - self.columns[0]
        return Box(self.offset + skipped, rows[1] - rows[0], columns[1] - columns[0], self.stride)


def _common(a: Span, b: Span) -> Span | None:
    start, stop = max(a[0], b[0]), min(a[1], b[1])
    return (start, stop) if start < stop else None


def _rectangles(window: Span, width: int) -> Iterator[tuple[Span, Span]]:
    """A flat range of a matrix as a partial row, whole rows and a partial row."""
    position, stop = window
    while position < stop:
        row, column = divmod(position, width)
        whole_rows = 0 if column else (stop - position) // width
        columns = width if whole_rows else min(width - column, stop - position)
        yield (row, row + max(whole_rows, 1)), (column, column + columns)
        position += max(whole_rows, 1) * columns


@dataclass(frozen=True)
class Holding:
    """What one rank holds of a parameter.

    Its local matrix is the `spans` of dimension `dim`, side by side. With a `window`, it holds
    only that flat range of the local matrix, and offsets count from the window's start.
    """

    shape: tuple[int, int]
    dim: int
    spans: Sequence[Span]
    window: Span | None = None

    def _tiles(self) -> Iterator[_Tile]:
        local_shape = list(self.shape)
        local_shape[self.dim] = length_of(self.spans)
        width = local_shape[1]
        window = self.window or (0, local_shape[0] * width)
        for rectangle in _rectangles(window, width):
            position = 0
            for start, stop in self.spans:
                if part := _common(rectangle[self.dim], (position, position + stop - start)):
                    local, whole = list(rectangle), list(rectangle)
                    local[self.dim] = part
                    whole[self.dim] = (part[0] + start - position, part[1] + start - position)
                    offset = local[0][0] * width + local[1][0] - window[0]
                    yield _Tile(whole[0], whole[1], offset, width)
                position += stop - start


def shared_boxes(a: Holding, b: Holding) -> list[tuple[Box, Box]]:
    """Each element that both hold, once: a box of `a` and the box of `b` that matches it."""
    tiles_of_b = list(b._tiles())
    return [
        (mine.box(rows, columns), theirs.box(rows, columns))
        for mine in a._tiles()
        for theirs in tiles_of_b
        if (rows := _common(mine.rows, theirs.rows))
        and (columns := _common(mine.columns, theirs.columns))
    ]


def tp_rank_spans(size: int, blocks: Sequence[int], degree: int, tp_rank: int) -> list[Span]:
    """Stock Megatron's even split of each block. They share `size` in the given proportions."""
    widths = (block * size // (sum(blocks) * degree) for block in blocks)
    return fused_spans(Block(degree, (tp_rank, tp_rank + 1), width) for width in widths)
