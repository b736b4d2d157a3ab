"""The scales that fp8's delayed recipe has learnt, in a form that fits any layout.

Without them a new layout would start at a scale of 1, at which small gradients round to zero.
Each linear layer has one entry, whatever its split; a layer's experts share theirs.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.fp8_utils import get_fp8_recipe

from megatron_ntp import device
from megatron_ntp.compat.mcore import names, te_state
from megatron_ntp.compat.mcore.ddp import Chunks
from megatron_ntp.layout.shards import StageShards

# What TE quantizes for each matrix product: input, weight and output; then their two gradients.
_TENSORS = {"scaling_fwd": 3, "scaling_bwd": 2}
_EXPERT_NUMBER = re.compile(r"(?<=\.experts)(\.local_experts)?\.\d+")
_BITS_OF_INFINITY = 0x7F800000


def _entry(name: str) -> str:
    return _EXPERT_NUMBER.sub("", name)


def _mirrored(scales: torch.Tensor) -> torch.Tensor:
    """Like an inverse, it turns the order round, and infinity to zero. But twice is exact."""
    return (_BITS_OF_INFINITY - scales.view(torch.int32)).view(torch.float32)


class Fp8Scales:
    """In `table`, the larger of two values is the safe one. Zero means that nothing is known."""

    def __init__(self, chunks: Chunks, shards: StageShards) -> None:
        self._config = chunks[0].config
        weights = (p.name for p in shards.params if re.search(r"\.linear_\w+\.weight$", p.name))
        self._names = sorted({_entry(name).removesuffix(".weight") for name in weights})
        self._layers: dict[str, list[Any]] = defaultdict(list)
        for name, module in names.modules(chunks, lambda each: hasattr(each, "fp8_meta")).items():
            self._layers[_entry(name)].append(module)
        history, entries = self._config.fp8_amax_history_len, len(self._names)
        sizes = [entries * tensors * (history + 1) for tensors in _TENSORS.values()]
        self.table = torch.zeros(sum(sizes), device=device.current())
        self._parts = dict(zip(_TENSORS, self.table.split(sizes), strict=True))

    def _rows(self, direction: str) -> torch.Tensor:
        """For each entry: its history of amaxes, then its scale, mirrored."""
        length = self._config.fp8_amax_history_len + 1
        return self._parts[direction].view(len(self._names), length, _TENSORS[direction])

    def entries(self) -> dict[str, torch.Tensor]:
        """The table's parts, by names that hold in any layout."""
        return {
            f"{name} {direction}": rows.view(-1)
            for direction in _TENSORS
            for name, rows in zip(self._names, self._rows(direction), strict=True)
        }

    def _states(self, name: str, direction: str) -> list[Any]:
        """Until its first forward pass, a layer has none, or a checkpoint's of another recipe."""
        states = (layer.fp8_meta.get(direction) for layer in self._layers[name])
        history = self._config.fp8_amax_history_len
        return [state for state in states if len(getattr(state, "amax_history", ())) == history]

    def _each_known(self, direction: str) -> Iterator[tuple[torch.Tensor, list[Any]]]:
        for name, rows in zip(self._names, self._rows(direction), strict=True):
            if states := self._states(name, direction):
                yield rows, states

    def capture(self) -> None:
        """Fill the table from the layers."""
        for direction, tensors in _TENSORS.items():
            rows = self._rows(direction)
            rows[:, :-1], rows[:, -1] = 0, torch.inf
            targets, sources = [], []
            for entry, states in self._each_known(direction):
                history, scale = states[0].amax_history, states[0].scale
                if len(states) > 1 or len(scale) > tensors:
                    history = torch.cat([state.amax_history for state in states], dim=1)
                    history = history.view(len(history), -1, tensors).amax(1)
                    scale = torch.cat([state.scale for state in states]).view(-1, tensors).amin(0)
                targets += [entry[:-1], entry[-1]]
                sources += [history, scale]
            if targets:
                torch._foreach_copy_(targets, sources)
            rows[:, -1] = _mirrored(rows[:, -1])

    def apply(self) -> None:
        """Give the table's scales to the layers."""
        if self.table.any():
            recipe = get_fp8_recipe(self._config)
            for layer in (layer for name in self._names for layer in self._layers[name]):
                te_state.prepare_scales(layer, recipe)
        for direction, tensors in _TENSORS.items():
            for entry, states in self._each_known(direction):
                for state in states:
                    rows = entry.repeat(1, len(state.scale) // tensors)
                    state.amax_history.copy_(rows[:-1])
                    state.scale.copy_(torch.where(rows[-1] > 0, _mirrored(rows[-1]), 1.0))
