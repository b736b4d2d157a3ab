"""Carries degraded ranks' losses to healthy ones, which log them. Each is a [sum, count] pair."""

import torch

from megatron_ntp.reshard.group import ReshardGroup

type Report = dict[str, torch.Tensor]


def _summed(reports: list[Report]) -> torch.Tensor:
    rows = [torch.stack([report[key].view(2) for key in sorted(report)]) for report in reports]
    return torch.stack(rows).float().sum(dim=0)


def to_healthy(reshard: ReshardGroup, reports: list[Report], speaks_for_group: bool) -> None:
    reshard.total(_summed(reports) if speaks_for_group else torch.zeros_like(_summed(reports[:1])))


def from_degraded(reshard: ReshardGroup, own: list[Report]) -> Report:
    total = reshard.total(torch.zeros_like(_summed(own[:1])))
    return dict(zip(sorted(own[0]), total, strict=True))
