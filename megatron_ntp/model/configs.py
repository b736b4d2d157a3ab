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
_ORIGINAL_ID = "ntp_original_id"


def is_local_copy(config: TransformerConfig) -> bool:
    return getattr(config, _OWN_ID, None) == id(config)


def _original_id(config: TransformerConfig) -> int:
    return getattr(config, _ORIGINAL_ID) if is_local_copy(config) else id(config)


def local_copy(config: TransformerConfig, **changes: Any) -> TransformerConfig:
    """Made without Megatron's checks of divisibility."""
    local = copy.copy(config)
    set_attributes(local, **changes, **{_OWN_ID: id(local), _ORIGINAL_ID: _original_id(config)})
    return local


def linked_configs(original: TransformerConfig, model: torch.nn.Module) -> list["LinkedConfigs"]:
    """One for the model's config, and one for each that a hybrid's layer has of its own."""
    configs = [original, *(vars(module).get("config") for module in model.modules())]
    families: dict[int, list[Any]] = {}
    for config in {id(each): each for each in configs if each is not None}.values():
        families.setdefault(_original_id(config), []).append(config)
    return [LinkedConfigs(*family) for family in families.values() if len(family) > 1]


class LinkedConfigs:
    def __init__(self, original: TransformerConfig, *copies: TransformerConfig) -> None:
        self._fields = [vars(each) for each in (original, *copies)]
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
