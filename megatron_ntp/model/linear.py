"""Linear layers whose ranks hold different shares of the weight.

Megatron's layers, and Transformer Engine's, divide the width that they are given by the TP degree
and never compare it across ranks. Giving them local width x degree keeps all their fused paths.
The keyword `instead` has arguments that replace those of the stock module that builds the layer.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from megatron_ntp.layout.split import Span, length_of


def mark_share(parameter: torch.Tensor | None, spans: Sequence[Span]) -> None:
    """Record which indices of the unsharded tensor a parameter holds, for resharding."""
    if parameter is not None:
        parameter.ntp_spans = list(spans)  # type: ignore[attr-defined]


def _width_to_divide(spans: Sequence[Span], tp_group: Any) -> int:
    return length_of(spans) * tp_group.size()


class _UnevenColumns:
    """Holds the output features in `spans`."""

    def __init__(
        self: Any, input_size: int, output_size: int, *, spans: Sequence[Span], **kwargs: Any
    ) -> None:
        kwargs |= kwargs.pop("instead", {})
        width = _width_to_divide(spans, kwargs["tp_group"])
        super().__init__(input_size, width, **kwargs)  # type: ignore[call-arg]
        mark_share(self.weight, spans)
        mark_share(self.bias, spans)


class _UnevenRows:
    """Holds the input features in `spans`."""

    def __init__(
        self: Any, input_size: int, output_size: int, *, spans: Sequence[Span], **kwargs: Any
    ) -> None:
        kwargs |= kwargs.pop("instead", {})
        width = _width_to_divide(spans, kwargs["tp_group"])
        super().__init__(width, output_size, **kwargs)  # type: ignore[call-arg]
        mark_share(self.weight, spans)


class UnevenColumnParallelLinear(_UnevenColumns, ColumnParallelLinear):
    pass


class UnevenRowParallelLinear(_UnevenRows, RowParallelLinear):
    pass


@cache
def uneven_columns(layer: type) -> type:
    """The uneven subclass of a column-parallel layer: Megatron's, or one of TE's."""
    if layer is ColumnParallelLinear:
        return UnevenColumnParallelLinear
    return type(f"Uneven{layer.__name__}", (_UnevenColumns, layer), {})


@cache
def uneven_rows(layer: type) -> type:
    if layer is RowParallelLinear:
        return UnevenRowParallelLinear
    return type(f"Uneven{layer.__name__}", (_UnevenRows, layer), {})
