"""What a step sums across teams beside its gradients: one list, which both ends walk.

Megatron goes on to reduce each figure over the healthy ranks, so the degraded ranks' part is added
on just as many of those as make that come out right.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Literal, NamedTuple

import torch
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

from megatron_ntp import device
from megatron_ntp.compat.mcore import names, routers, te_state, trackers
from megatron_ntp.compat.mcore.ddp import Chunks
from megatron_ntp.layout.split import head_share


class Kind(Enum):
    PART = auto()
    """The ranks of a TP group each have a part of its sum."""
    WHOLE = auto()
    """Each has a figure for its whole group: the same, or a mean over its own tokens."""
    LARGEST = auto()


class Figure(NamedTuple):
    name: str
    values: torch.Tensor
    kind: Kind
    mean_over: Literal["replicas", "microbatches"] | None = None
    """If Megatron divides it by a replica's microbatches: whether it also averages replicas."""
    place: tuple[int, int] | None = None
    """If a rank has only some of its values: the first's index, and how many there are in all."""
    is_in_each_stage: bool = False
    """Whether all stages count the same, and Megatron divides by their number."""


type Contents = list[tuple[str, int]]
"""Each figure's name and length, as the healthy ranks have them."""


def of_model(chunks: Chunks, tp_rank: int, degree: int) -> Iterator[Figure]:
    """All that Megatron's layers, or a fork's, have counted or logged in this step so far."""
    for name, counts in routers.token_counts(chunks).items():
        yield Figure(f"tokens of {name}", counts, Kind.PART)
    for name, entry in get_moe_metrics_tracker().metrics.items():
        kind = Kind.WHOLE if entry.reduce_group is None else Kind.PART
        is_summed = kind is Kind.PART and not entry.needs_dp_avg
        yield Figure(name, entry.values, kind, "microbatches" if is_summed else "replicas")
    for name, values in trackers.mtp_figures().items():
        if isinstance(values, torch.Tensor):
            is_mean = name.endswith("loss_values")
            yield Figure(f"mtp {name}", values, Kind.WHOLE, "replicas" if is_mean else None)
    config = chunks[0].config
    for name, core in names.modules(chunks, te_state.tracks_logits).items():
        if core.current_max_attn_logits is not None:
            heads = config.num_attention_heads
            groups = heads if config.multi_latent_attention else config.num_query_groups
            place = head_share(heads, groups, degree, tp_rank).queries[0], heads
            yield Figure(
                f"logits of {name}", core.current_max_attn_logits, Kind.LARGEST, None, place
            )


def contents(figures: Sequence[Figure], of_largest: bool) -> Contents:
    chosen = (each for each in figures if (each.kind is Kind.LARGEST) == of_largest)
    return sorted((f.name, f.place[1] if f.place else f.values.numel()) for f in chosen)


class Table:
    """The figures of one reduction in one tensor. Those that a rank lacks change nothing."""

    def __init__(self, listed: Contents, figures: Sequence[Figure], of_largest: bool) -> None:
        lengths, neutral = [length for _, length in listed], -math.inf if of_largest else 0.0
        self.values = torch.full(
            [sum(lengths)], neutral, dtype=torch.float64, device=device.current()
        )
        rows = dict(zip((name for name, _ in listed), self.values.split(lengths), strict=True))
        self._rows = [
            (each, rows[each.name][each.place[0] if each.place else 0 :][: each.values.numel()])
            for each in figures
            if each.name in rows
        ]

    def fill(self, share_of_tokens: float) -> None:
        """On a degraded rank, which has this share of its TP group's tokens."""
        for figure, row in self._rows:
            row.copy_(figure.values.flatten())
            if figure.kind is Kind.WHOLE:
                row *= share_of_tokens

    def add_to_figures(self, is_first_rank: bool) -> None:
        """On each rank of the first healthy TP group."""
        for (_, own, kind, *_), row in self._rows:
            theirs = (row if own.is_floating_point() else row.round()).to(own).view_as(own)
            if kind is Kind.LARGEST:
                torch.maximum(own, theirs, out=own)
            elif kind is Kind.WHOLE or is_first_rank:
                own += theirs


def correct_means(
    figures: Sequence[Figure], rounds_over_total: float, healthy: int, replicas: int
) -> None:
    """Megatron divides by stock's count of microbatches, and averages over its own world.

    That has `healthy` of the job's `replicas`. `rounds_over_total` is that count over the step's.
    """
    for figure in figures:
        if figure.mean_over:
            divided_by = healthy if figure.mean_over == "replicas" else replicas
            figure.values.mul_(rounds_over_total * divided_by)


@contextmanager
def unchanged(figures: Callable[[], Sequence[Figure]]) -> Iterator[None]:
    """What runs in this block counts for nothing."""
    before = {figure.name: figure.values.clone() for figure in figures()}
    yield
    for name, values, kind, *_ in figures():
        if name in before:
            values.data.copy_(before[name])
        else:
            values.data.fill_(-math.inf if kind is Kind.LARGEST else 0)
