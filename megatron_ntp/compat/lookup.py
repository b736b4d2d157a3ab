"""Finds modules, classes and attributes by name, in packages whose releases differ."""

import dis
import importlib
import inspect
from collections.abc import Mapping
from typing import Any


def find(path: str) -> Any:
    """The module, or the module:class; `None` if this Megatron has none."""
    module, _, name = path.partition(":")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return None
    return getattr(found, name, None) if name else found


def _assigned_by_methods(cls: type, name: str) -> bool:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return any(
        step.opname == "STORE_ATTR" and step.argval == name
        for method in methods
        if name in method.__code__.co_names
        for step in dis.get_instructions(method)
    )


def class_has(cls: type, name: str) -> bool:
    """A field counts, and so does an attribute that its methods assign."""
    is_field = name in getattr(cls, "__dataclass_fields__", ())
    return hasattr(cls, name) or is_field or _assigned_by_methods(cls, name)


def has(path: str, name: str) -> bool:
    if (owner := find(path)) is None:
        return False
    return class_has(owner, name) if inspect.isclass(owner) else hasattr(owner, name)


def parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def dotted(path: str, name: str) -> str:
    return f"{path.replace(':', '.')}.{name}"


def missing(needed: Mapping[str, str]) -> list[str]:
    lacks = []
    for path, names in needed.items():
        if find(path) is None:
            lacks.append(path.replace(":", "."))
        else:
            lacks += [dotted(path, name) for name in names.split() if not has(path, name)]
    return lacks
