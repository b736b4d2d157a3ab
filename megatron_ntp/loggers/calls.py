"""A call of a logger as a line of JSON, and back. Reading one runs only that logger's own code."""

import json
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from numbers import Integral, Real
from typing import Any, NamedTuple

_TAG = "megatron-ntp"


class Call(NamedTuple):
    name: str
    """Dotted, from the logger."""
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}

    def make(self, on: Any) -> Any:
        return reduce(getattr, self.name.split("."), on)(*self.args, **self.kwargs)

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


class Deferred:
    """Stands for an object such as an artifact, which is made where it is logged."""

    def __init__(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._calls = [Call(name, args, kwargs)]

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self._calls.append(Call(name, args, kwargs))


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | str():
            return value
        case Integral():
            return int(value)
        case Real():
            return float(value)
        case Deferred():
            return {_TAG: "object", "calls": _plain(value._calls)}
        case Namespace():
            return _plain(vars(value))
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset() | range():
            return [*map(_plain, value)]
        case _ if hasattr(value, "tolist") and not isinstance(value, type):
            items = value.tolist()
            return {_TAG: "array", "items": items} if isinstance(items, list) else items
    return str(value)


def dumps(call: Call) -> str:
    """With Python's `json`, as a loss may be NaN."""
    return json.dumps(_plain(call), default=str)


def loads(line: bytes, logger: Any) -> Call:
    import numpy

    def revive(fields: dict[str, Any]) -> Any:
        if fields.get(_TAG) == "array":
            return numpy.array(fields["items"])
        if fields.get(_TAG) != "object":
            return fields
        making, *changes = (Call(*each) for each in fields["calls"])
        made = making.make(logger)
        for change in changes:
            change.make(made)
        return made

    return Call(*json.loads(line, object_hook=revive))
