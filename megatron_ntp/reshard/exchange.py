"""Packs views of many tensors into one message for each peer, and unpacks them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import Work

from megatron_ntp.compat.comm import groups
from megatron_ntp.reshard.shards import bit_sum
from megatron_ntp.reshard.stage_group import StageGroup


class Exchange:
    """One rank's side of one round, in which it only sends or only receives."""

    def __init__(
        self, stage: StageGroup, views: dict[int, list[torch.Tensor]], dtype: torch.dtype
    ) -> None:
        """`dtype` is the messages'."""
        self.stage, self._group = stage, stage.group
        self.peers = sorted(views)
        self._views = [views[peer] for peer in self.peers]
        self._counts = [sum(part.numel() for part in parts) for parts in self._views]
        self._dtype = dtype
        self._works: list[Work] = []
        self.nbytes = sum(self._counts) * dtype.itemsize

    def stage_in(self, memory: torch.Tensor) -> None:
        self._staging = memory[: self.nbytes].view(self._dtype)
        messages = self._staging.split(self._counts or [0])
        self._messages = dict(zip(self.peers, messages, strict=False))
        pieces = iter(self._staging.split([v.numel() for part in self._views for v in part] or [0]))
        # One strided view would take a whole call off PyTorch's fused path, so those go apart.
        # So does each peer: two may send to the same elements, which one kernel would race on.
        calls: dict[tuple[int, bool], tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        for peer, views in enumerate(self._views):
            for view, piece in zip(views, pieces, strict=False):
                own, staged = calls[peer, view.is_contiguous()]
                own.append(view.flatten() if view.is_contiguous() else view)
                staged.append(piece.view(own[-1].shape))
        self._calls = list(calls.values())

    def send(self, scale: float = 1.0) -> None:
        self.wait()
        for own, staged in self._calls:
            torch._foreach_copy_(staged, own)
        if scale != 1.0:
            self._staging.mul_(scale)
        self._works = groups.post(self._group, sends=self._messages, receives={})

    def receive(self) -> None:
        self._works = groups.post(self._group, sends={}, receives=self._messages)

    def checksum(self) -> torch.Tensor | int:
        return sum(bit_sum(view.to(self._dtype)) for views in self._views for view in views)

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()

    def unpack(self, operation: Callable[[list[torch.Tensor], list[torch.Tensor]], object]) -> None:
        self.wait()
        for own, staged in self._calls:
            operation(own, staged)
