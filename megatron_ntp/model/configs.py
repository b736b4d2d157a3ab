"""A degraded model's layers are built from altered copies of one config, which must act as one.

A script may change the config as it trains, through any of its modules or through the run config.
"""

import copy
import operator
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from megatron_ntp.compat.stdlib import set_attributes

_OWN_ID = "ntp_copy_id"
"""Tells these copies from those that Megatron makes of them, which follow no change in stock."""


def local_copy(config: TransformerConfig, **changes: Any) -> TransformerConfig:
    """Made without Megatron's checks of divisibility."""
    local = copy.copy(config)
    set_attributes(local, **changes, **{_OWN_ID: id(local)})
    return local


class LinkedConfigs:
    def __init__(self, original: TransformerConfig, model: torch.nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        copies = {id(each): each for each in configs if getattr(each, _OWN_ID, 0) == id(each)}
        self._fields = [vars(each) for each in (original, *copies.values())]
        self._seen = [dict(fields) for fields in self._fields]
        self._own = [
            {name for name, value in fields.items() if vars(original).get(name, ...) is not value}
            for fields in self._fields
        ]
        """The fields in which each differs on purpose."""

    def spread_changes(self) -> None:
        changes: dict[str, Any] = {}
        for fields, seen, own in zip(self._fields, self._seen, self._own, strict=True):
            if len(fields) != len(seen) or not all(
                map(operator.is_, fields.values(), seen.values())
            ):
                changed = (name for name in fields if seen.get(name, ...) is not fields[name])
                changes |= {name: fields[name] for name in changed if name not in own}
        if changes:
            for fields, own in zip(self._fields, self._own, strict=True):
                fields.update({name: changes[name] for name in changes.keys() - own})
            self._seen = [dict(fields) for fields in self._fields]
