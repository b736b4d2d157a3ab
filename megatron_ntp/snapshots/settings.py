"""What an optimizer keeps beside its state for each parameter: its groups' settings, and more."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from megatron.core.optimizer import MegatronOptimizer

from megatron_ntp.compat.mcore import optimizer as optimizers
from megatron_ntp.errors import UserError
from megatron_ntp.snapshots.variables import Changes, Variables

# The scheduler sets the rates from the others. Experts change groups with the layout.
_NOT_SETTINGS = ("params", "step", "lr", "weight_decay", "is_expert_parallel")
_NOT_ATTRIBUTES = ("state", "param_groups", "defaults")
_MOST_ITEMS = 2**22


def _name(group: Mapping[str, Any]) -> str:
    plain = bool | int | float | str | tuple | None
    settings = {k: v for k, v in group.items() if k not in _NOT_SETTINGS and isinstance(v, plain)}
    text = json.dumps(settings, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _refuse(key: str, why: Exception) -> NoReturn:
    raise UserError(
        f"NTP cannot mirror the optimizer's {key!r}: {why}. Keep it in numbers, tensors, and lists "
        "or dicts of those"
    )


class OptimizerSettings:
    """A group is known by the settings that the flags gave it, which no layout changes."""

    def __init__(self, optimizer: MegatronOptimizer) -> None:
        """Call this before a checkpoint is loaded, and `follow_groups` afterwards."""
        parts = (each.optimizer for each in optimizers.parts(optimizer))
        self._parts = [each for each in parts if each is not None]
        self._as_built = [(_name(group), dict(group)) for group in self._groups()]
        self._followed: list[tuple[str, Variables]] = []
        for part in (part for part in self._parts if not optimizers.is_well_known(part)):
            attributes = Variables(vars(part), _MOST_ITEMS, _NOT_ATTRIBUTES)
            self._followed.append((type(part).__name__, attributes))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self._parts for group in part.param_groups]

    def follow_groups(self) -> None:
        """Loading a checkpoint replaces the dictionaries, and its settings count as changes."""
        for (name, as_built), group in zip(self._as_built, self._groups(), strict=False):
            loaded = dict(group)
            group.clear()
            group.update(as_built)
            self._followed.append((name, Variables(group, _MOST_ITEMS, _NOT_SETTINGS, _refuse)))
            group.update(loaded)
        for part in (part for part in self._parts if not optimizers.is_well_known(part)):
            # Some keep a count of steps there, under a name and not under a parameter.
            named = Variables(part.state, _MOST_ITEMS, if_not_plain=_refuse)
            self._followed.append((f"{type(part).__name__}.state", named))

    def changes(self) -> dict[str, Changes]:
        return {name: found for name, each in self._followed if (found := each.changes())}

    def apply(self, changes: Mapping[str, Changes]) -> None:
        for name, each in self._followed:
            each.apply(changes.get(name, {}))
