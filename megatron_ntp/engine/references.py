"""Keeps a script's references to its model and optimizer current, as each generation has new ones.

A stale reference would give the script old weights, and would keep their memory in use.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType

from megatron.core.utils import unwrap_model

from megatron_ntp.engine.trainer import Built

_DEEPEST = 5

type _Setter = Callable[[object], None]


def _by_name(built: Built) -> dict[str, object]:
    named: dict[str, object] = built._asdict()
    for index, chunk in enumerate(built.chunks):
        named[f"config {index}"] = unwrap_model(chunk).config
        for name, part in (*chunk.named_modules(), *chunk.named_parameters()):
            named[f"{index}.{name}"] = part
    return named


def _places(holder: object) -> Iterator[tuple[object, _Setter]]:
    """What a container or a closure holds, each with a function that replaces it."""
    if isinstance(holder, dict):
        yield from ((value, partial(holder.__setitem__, key)) for key, value in holder.items())
    elif isinstance(holder, list):
        yield from ((item, partial(holder.__setitem__, i)) for i, item in enumerate(holder))
    elif isinstance(holder, FunctionType):
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # its variable has no value yet
                yield cell.cell_contents, partial(setattr, cell, "cell_contents")


class References:
    def __init__(self) -> None:
        self._taken: list[tuple[str, _Setter]] = []

    def take_from(self, built: Built, holders: object) -> None:
        """Put None in the place of each, within `holders`."""
        names = {id(part): name for name, part in _by_name(built).items()}
        level = [holders]
        for _ in range(_DEEPEST):
            places, level = [place for holder in level for place in _places(holder)], []
            for value, replace in places:
                if id(value) in names:
                    self._taken.append((names[id(value)], replace))
                    replace(None)
                else:
                    level.append(value)

    def point_to(self, built: Built) -> None:
        """A part that this rank's new model lacks stays None, until a later one has it."""
        named = _by_name(built) if self._taken else {}
        for name, replace in self._taken:
            replace(named.get(name))
        self._taken = [(name, replace) for name, replace in self._taken if name not in named]
