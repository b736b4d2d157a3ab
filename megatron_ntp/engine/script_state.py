"""Carries what a script changes as it trains to every later model, and to ranks that join.

That is its own variables, the options in Megatron's configs, which parameters are frozen, and what
its callbacks have done to the model's modules. Each is followed as a difference from how it began.
"""

import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from megatron.core.utils import unwrap_model

from megatron_ntp import values
from megatron_ntp.compat.mcore import hooks, names
from megatron_ntp.compat.stdlib import UNSET, set_attributes
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.references import References
from megatron_ntp.engine.trainer import Built
from megatron_ntp.errors import UserError
from megatron_ntp.snapshots.variables import Variables

type Changes = dict[str, dict[str, Any]]
"""By what they are changes to."""

MOST_ITEMS = 1000
"""In one variable. A larger one would slow each step, and stays in its own process."""
_EXPERT_NUMBER = re.compile(r"(?<=\.local_experts\.)\d+|(?:(?<=\.weight)|(?<=\.bias))\d+$")
_LAYERS_OWN = ("_", "fp8", "is_first")
"""Attributes that a layer sets itself, if a callback runs it."""


def _differing(now: Mapping[str, Any], before: Mapping[str, Any]) -> list[str]:
    if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
        return []
    return [name for name, value in now.items() if before.get(name, UNSET) is not value]


def _any_expert(name: str) -> str:
    return _EXPERT_NUMBER.sub("*", name)  # a rank's experts change with the layout


class _Options:
    """One config's fields. One that has changed stays among the changes, if it changes back."""

    def __init__(self, config: object, not_followed: Collection[str]) -> None:
        self._fields, self._not_followed = vars(config), not_followed
        self._at_first, self._changed = dict(self._fields), set[str]()

    def changes(self) -> dict[str, bytes]:
        self._changed.update(_differing(self._fields, self._at_first))
        written = {}
        for name in self._changed:
            if name not in self._not_followed and not name.endswith("_func"):
                with suppress(values.NotPlain):
                    written[name] = values.dumps(self._fields[name], MOST_ITEMS)
        return written

    def apply(self, changes: Mapping[str, bytes]) -> None:
        for name in changes.keys() - self._not_followed:
            self._fields[name] = values.loads(changes[name])
            self._changed.add(name)


class _Model:
    """One generation's modules and parameters, by names that hold in any layout."""

    def __init__(self, built: Built) -> None:
        self.modules: list[tuple[str, torch.nn.Module]] = []
        self.params: list[tuple[str, torch.nn.Parameter]] = []
        self.owners: list[tuple[str, hooks.Owner]] = []
        """By their places in a stage, which any other stage has too."""
        for chunk, model in enumerate(map(unwrap_model, built.chunks)):
            modules, params = [*model.named_modules()], [*model.named_parameters()]
            self.modules += [(self._name(model, chunk, n), each) for n, each in modules]
            self.params += [(self._name(model, chunk, n), each) for n, each in params]
            self.owners += [(f"{chunk}.{_any_expert(n)}", each) for n, each in modules + params]
        self._is_trainable = [param.requires_grad for _, param in self.params]
        self.trainable: dict[str, bool] = {}
        self.edits: dict[str, dict[str, Any]] = {}
        self._originals: dict[tuple[torch.nn.Module, str], Any] = {}

    @staticmethod
    def _name(model: torch.nn.Module, chunk: int, name: str) -> str:
        return _any_expert(names.in_whole_model(model, chunk, name))

    def changes(self) -> dict[str, Any]:
        for (name, param), at_first in zip(self.params, self._is_trainable, strict=True):
            if param.requires_grad != at_first or name in self.trainable:
                self.trainable[name] = param.requires_grad
        return {
            "trainable": dict(self.trainable),
            "edits": {n: dict(e) for n, e in self.edits.items()},
        }

    def apply(self, changes: Mapping[str, Any]) -> None:
        for name, param in self.params if changes["trainable"] else ():
            if name in changes["trainable"]:
                self.trainable[name] = param.requires_grad = changes["trainable"][name]
        for name, module in self.modules if changes["edits"] else ():
            for key, value in changes["edits"].get(name, {}).items():
                self._originals.setdefault((module, key), vars(module).get(key, UNSET))
                self.edits.setdefault(name, {})[key] = value
                set_attributes(module, **{key: value})

    @contextmanager
    def noting_edits(self, carries: bool) -> Iterator[list[str]]:
        """Gives a list, which afterwards names the functions that were replaced."""
        before, replaced = [dict(vars(module)) for _, module in self.modules], list[str]()
        yield replaced
        for (name, module), attributes in zip(self.modules, before, strict=True):
            for key in _differing(vars(module), attributes):
                if key.startswith(_LAYERS_OWN):
                    continue
                self._originals.setdefault((module, key), attributes.get(key, UNSET))
                if callable(value := vars(module)[key]):
                    replaced.append(re.sub(r"^chunk \d+\.+", "", f"{name}.{key}"))
                elif carries and type(value) in values.SCALARS:
                    self.edits.setdefault(name, {})[key] = value

    def undo_edits(self) -> None:
        """The next generation may get these very modules."""
        for (module, key), value in self._originals.items():
            set_attributes(module, **{key: value})


class ScriptState:
    """For the life of the process."""

    def __init__(self, namespaces: Mapping[str, dict[str, Any]]) -> None:
        """`namespaces` hold the script's own variables, under names that all ranks agree on."""
        self._namespaces = namespaces
        self._references = References()
        self._variables: dict[str, Variables] = {}
        self._from_start: Changes | None = None
        """What the script did when this process began to train."""
        self._hooks: list[tuple[str, hooks.Hook]] = []
        self._options: dict[str, _Options] | None = None
        self._waiting: list[Changes] = []

    def attach(self, built: Built, generation: Generation) -> None:
        """Call this for each generation's model, before the script sees it."""
        self._model = _Model(built)
        self._references.point_to(built)

        def detach() -> None:
            if not generation.has_finished:
                self._model.undo_edits()
                functions = [hook.table.get(hook.number) for _, hook in self._hooks]
                self._references.take_from(built, [*self._namespaces.values(), functions])
                hooks.forget_all_but([hook for _, hook in self._hooks])
            self._options, self._waiting = None, []
            del self._model

        generation.cleanup.callback(detach)

    @property
    def is_training(self) -> bool:
        return self._options is not None

    @property
    def has_started_without_hooks(self) -> bool:
        return self._from_start is not None and not self._hooks

    def start_training(
        self,
        configs: Mapping[str, object],
        not_followed: Collection[str],
        first_callbacks: Callable[[], None],
    ) -> None:
        """`first_callbacks` run once in a process. For a later model, their work is repeated."""
        self._options = {name: _Options(each, not_followed) for name, each in configs.items()}
        if self._from_start is None:
            self._start_process(first_callbacks)
        else:
            self.apply(self._from_start)
            for name, owner in self._model.owners if self._hooks else ():
                for hook in (hook for place, hook in self._hooks if place == name):
                    hook.add_to(owner)
        for changes in self._waiting:
            self.apply(changes)

    def _start_process(self, first_callbacks: Callable[[], None]) -> None:
        owners = self._model.owners
        before = {hook.number for _, owner in owners for hook in hooks.hooks_of(owner)}
        with self._model.noting_edits(carries=True) as replaced:
            first_callbacks()
        if replaced:
            raise UserError(
                f"the script replaces {replaced[0]} in on_train_start, which runs once, but a "
                "fault brings a new model. Do that in on_data_init_start, which runs for each"
            )
        by_name = dict(reversed(owners))  # one expert stands for all
        found = ((name, hook) for name, owner in by_name.items() for hook in hooks.hooks_of(owner))
        self._hooks = [(name, hook) for name, hook in found if hook.number not in before]
        self._from_start = self.changes()
        self._variables = {n: Variables(each, MOST_ITEMS) for n, each in self._namespaces.items()}

    def noting_edits(self, carries: bool) -> AbstractContextManager[object]:
        """Around callbacks. Those that run for each model need nothing carried."""
        return self._model.noting_edits(carries)

    def changes(self) -> Changes:
        if self._options is None:
            return self._waiting[-1] if self._waiting else {}
        changes = {name: found for name, each in self._options.items() if (found := each.changes())}
        changes |= {name: each.changes() for name, each in self._variables.items()}
        return changes | {"model": self._model.changes()}

    def apply(self, changes: Changes) -> None:
        """One stage's, at once or when training starts."""
        if self._options is None:
            self._waiting.append(changes)
        elif changes:
            self._model.apply(changes["model"])
            for name, options in self._options.items():
                options.apply(changes.get(name, {}))
            for name in self._variables.keys() & changes.keys():
                self._variables[name].apply(changes[name])
