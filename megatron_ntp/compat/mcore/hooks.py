"""The hooks that a training script has put on a model's modules and parameters."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

type Owner = torch.nn.Module | torch.Tensor

_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Hook(NamedTuple):
    kind: str
    number: int
    """Its handle's."""
    table: dict[int, Callable[..., Any]]
    """Its first owner's hooks of that kind, from which the script's handle removes it."""
    takes_keywords: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.table[self.number](*args, **kwargs) if self.number in self.table else None

    def add_to(self, owner: Owner) -> None:
        if isinstance(owner, torch.Tensor):
            if owner.requires_grad:
                owner.register_hook(lambda gradient: self(gradient))
        elif self.kind.startswith("_forward"):
            register = getattr(owner, f"register{self.kind.removesuffix('s')}")
            register(self, with_kwargs=self.takes_keywords)
        else:
            getattr(owner, f"register_full{self.kind.removesuffix('s')}")(self)


def _is_the_scripts(hook: Callable[..., Any]) -> bool:
    module = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    return module == __name__ or not module.startswith("megatron")


def hooks_of(owner: Owner) -> Iterator[Hook]:
    """Those that are neither Megatron's nor this package's."""
    for kind in _KINDS:
        for number, hook in (table := getattr(owner, kind, None) or {}).items():
            if _is_the_scripts(hook):
                yield Hook(kind, number, table, number in getattr(owner, f"{kind}_with_kwargs", ()))


def forget_all_but(hooks: list[Hook]) -> None:
    """The other hooks in their tables would keep an old model alive."""
    numbers = {hook.number for hook in hooks}
    for hook in hooks:
        for number in hook.table.keys() - numbers:
            del hook.table[number]


def scripts_hooks(models: Iterable[torch.nn.Module]) -> set[int]:
    """The numbers of their handles."""
    owners: list[Any] = [each for m in models for each in (*m.modules(), *m.parameters())]
    return {hook.number for owner in owners for hook in hooks_of(owner)}
