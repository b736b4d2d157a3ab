"""How the rest of the package takes over calls of another package's functions.

A patch changes nothing until it has a *handler*, an object with a method that is declared for it:

    class Timer:
        @handles("train_step")
        def time_step(self, stock, *args, **kwargs): ...

    with handled_by(Timer()): ...

`stock` is the previous handler's method, or the package's own function. A patch has the name that
its table gives it, without a leading underscore, and after its class if it is a method. The tables
are in `mcore/needs.py` and `megatron_lm/needs.py`.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from megatron_ntp.compat import lookup

type Table = Mapping[str, Mapping[str, str]]
"""Module, or module:class -> function -> the leading parameters that handlers rely on."""
type Places = dict[tuple[str, str], list[str]]
"""The same by (owner, function), for the functions that are to be patched."""

_handlers: dict[str, list[Callable[..., Any]]] = {}
"""For each patch, the methods that handle it now, the innermost first."""


def _name(owner: str, function: str) -> str:
    bare = function if function.endswith("__") else function.lstrip("_")
    return f"{owner.partition(':')[2]}.{bare}".lstrip(".")


def declare(*tables: Table) -> None:
    """Make these patches' names known to `handles`."""
    for table in tables:
        for owner, functions in table.items():
            for function in functions:
                _handlers.setdefault(_name(owner, function), [])


def handles[F: Callable[..., Any]](*patches: str) -> Callable[[F], F]:
    """Declares a method as its object's handler of these patches. An override inherits that."""
    for patch in patches:
        if patch not in _handlers:
            raise LookupError(f"there is no patch {patch!r}, only {', '.join(sorted(_handlers))}")

    def mark(method: F) -> F:
        vars(method)["patches"] = patches
        return method

    return mark


def _takes_stock(member: Any) -> bool:
    code = inspect.isfunction(member) and inspect.unwrap(member).__code__
    return bool(code and code.co_varnames[: code.co_argcount][1:2] == ("stock",))


def _declared_methods(handler: object) -> dict[str, Callable[..., Any]]:
    """By patch. Refuses a method that was evidently meant for a patch and would never be called."""
    classes = reversed(type(handler).__mro__)
    members = [(name, member) for cls in classes for name, member in vars(cls).items()]
    title, names = type(handler).__name__, dict[str, str]()
    for name, member in members:
        for patch in getattr(member, "patches", ()):
            if names.setdefault(patch, name) != name:
                raise TypeError(f"{title}: both {names[patch]} and {name} handle {patch!r}")
    for name, member in members:
        if _takes_stock(member) and not name.startswith("_") and name not in names.values():
            raise TypeError(f"{title}.{name} takes `stock`, but has no @handles")
    if not names:
        raise TypeError(f"{title} has no method with @handles")
    return {patch: getattr(handler, name) for patch, name in names.items()}


@contextmanager
def handled_by(handler: object) -> Iterator[None]:
    """Later handlers wrap earlier ones."""
    methods = _declared_methods(handler)
    for patch, method in methods.items():
        _handlers[patch].append(method)
    try:
        yield
    finally:
        for patch, method in methods.items():
            _handlers[patch].remove(method)


def dispatcher(patch: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `stock` through the patch's handlers."""
    methods = _handlers[patch]

    @functools.wraps(stock, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        function = stock
        for method in methods:
            function = functools.partial(method, function)
        return function(*args, **kwargs)

    return call


def places(*required: Table, optional: Table) -> Places:
    """A function of `optional` is left out where this release of its package lacks it."""
    return {
        (owner, name): parameters.split()
        for table in (*required, optional)
        for owner, functions in table.items()
        for name, parameters in functions.items()
        if table is not optional or hasattr(lookup.find(owner), name)
    }


def misfits(wanted: Places) -> list[str]:
    """The functions that are missing, or whose leading parameters differ."""

    def fits(owner: str, name: str, parameters: list[str]) -> bool:
        stock = getattr(lookup.find(owner), name, None)
        return callable(stock) and lookup.parameters(stock)[: len(parameters)] == parameters

    return [
        f"{lookup.dotted(*place)}({', '.join([*parameters, '...'])})"
        for place, parameters in wanted.items()
        if not fits(*place, parameters)
    ]


def install(wanted: Places) -> None:
    for path, name in wanted:
        owner = lookup.find(path)
        setattr(owner, name, dispatcher(_name(path, name), getattr(owner, name)))


def handle_innermost(handler: object) -> None:
    """For the life of the process."""
    for patch, method in _declared_methods(handler).items():
        _handlers[patch].insert(0, method)
