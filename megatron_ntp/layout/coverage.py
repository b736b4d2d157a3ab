"""Whether a degraded team's ranks hold, between them, all of each tensor and no other."""

from collections.abc import Iterator, Mapping, Sequence

from megatron_ntp.layout.shards import ParamInfo
from megatron_ntp.layout.split import Span

type Shares = Mapping[str, Sequence[Span] | None]
"""A degraded rank's parameters, with its spans of those that it holds a part of."""


def _first_gap(spans: list[Span], length: int) -> Span | None:
    reached = 0
    for start, stop in sorted(spans):
        if start > reached:
            return reached, start
        reached = max(reached, stop)
    return (reached, length) if reached < length else None


def _flaws(param: ParamInfo, groups: Sequence[Sequence[Shares]]) -> Iterator[str]:
    if param.is_expert:
        if not any(param.name in rank for group in groups for rank in group):
            yield "is on no rank"
        return
    for group in groups:
        if not all(param.name in rank for rank in group):
            yield "is missing on a rank"
        elif param.dim is not None:
            spans = [(start, stop) for rank in group for start, stop in rank[param.name] or ()]
            length, unit = param.shape[param.dim], ("rows", "columns")[param.dim]
            if gap := _first_gap(spans, length):
                yield f"lacks {unit} {gap[0]} to {gap[1] - 1} of its {length}"
            elif (end := max(stop for _, stop in spans)) > length:
                yield f"has {end} {unit}, and not {length}"


def first_flaw(params: Sequence[ParamInfo], groups: Sequence[Sequence[Shares]]) -> str | None:
    """`groups` are the team's TP groups in one stage, and `params` what that should hold."""
    for param in params:
        for flaw in _flaws(param, groups):
            return f"{param.name} {flaw}"
    surplus = {name for group in groups for rank in group for name in rank}
    for name in sorted(surplus - {param.name for param in params}):
        return f"{name} is not in a healthy team's model"
    return None
