"""Plain values as bytes: numbers, text, tensors, arrays, and the built-in containers of them.

Unlike a pickle's, reading them runs no code. Unlike JSON, they come back with their types.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy
import torch
from msgspec import msgpack

from megatron_ntp import device

SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, list)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_NUMBERS_IN_ITEM = 16
"""A tensor's elements, and a text's letters, cost far less than a list's items."""


class NotPlain(TypeError):
    """Says what a value has that cannot be written."""


class _Writer:
    """Turns all but scalars into lists that begin with the name of their type."""

    def __init__(self, most_items: float) -> None:
        self._room, self._is_strict = most_items, math.isfinite(most_items)

    def _take(self, items: int) -> None:
        self._room -= items
        if self._room < 0:
            raise NotPlain("it is too large")

    def write(self, value: Any) -> Any:
        kind = type(value)
        self._take(1 + len(value) // _NUMBERS_IN_ITEM if kind in (str, bytes) else 1)
        if kind is int and value.bit_length() > 63:
            return ["int", str(value)]
        if kind in SCALARS or kind is bytes:
            return value
        if kind is torch.Tensor and value.layout is torch.strided:
            self._take(value.numel() // _NUMBERS_IN_ITEM)
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            dtype = str(value.dtype).removeprefix("torch.")
            return ["tensor", dtype, list(value.shape), value.device.type != "cpu", data]
        if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
            self._take(value.size // _NUMBERS_IN_ITEM)
            shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
            return ["array", value.dtype.str, shape, value.tobytes()]
        if kind is deque:
            return ["deque", value.maxlen, *map(self.write, value)]
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return ["defaultdict", value.default_factory.__name__, self.write(dict(value))]
        if kind in _MAPPINGS.values():
            return [kind.__name__, *([self.write(k), self.write(v)] for k, v in value.items())]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *map(self.write, value)]
        if isinstance(value, tuple) and not self._is_strict:
            return self.write(tuple(value))
        raise NotPlain(f"it has a {kind.__name__}")


def _read(written: Any) -> Any:
    match written:
        case ["int", digits]:
            return int(digits)
        case ["tensor", dtype, shape, is_on_device, data]:
            octets = torch.from_numpy(numpy.frombuffer(data, numpy.uint8).copy())
            dtype = getattr(torch, dtype)
            tensor = octets.view(dtype).view(shape) if data else torch.empty(shape, dtype=dtype)
            return tensor.to(device.current()) if is_on_device else tensor
        case ["array", dtype, shape, data]:
            array = numpy.frombuffer(data, dtype).copy()
            return array[0] if shape is None else array.reshape(shape)
        case ["deque", longest, *items]:
            return deque(map(_read, items), longest)
        case ["defaultdict", factory, entries]:
            return defaultdict(_FACTORIES[factory], _read(entries))
        case [name, *pairs] if name in _MAPPINGS:
            return _MAPPINGS[name]({_read(key): _read(value) for key, value in pairs})
        case [name, *items]:
            return _COLLECTIONS[name](map(_read, items))
    return written


def dumps(value: object, most_items: float = math.inf) -> bytes:
    """Give `most_items` for a user's value. Without it, a named tuple is written as a tuple."""
    try:
        return msgpack.encode(_Writer(most_items).write(value))
    except (RecursionError, UnicodeEncodeError) as error:
        raise NotPlain("it contains itself, or text that is not Unicode") from error


def loads(data: bytes | bytearray) -> Any:
    return _read(msgpack.decode(data))
