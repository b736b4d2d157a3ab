"""Takes a rank's model out of one generation's DDP and groups, and hands it to the next."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model

from megatron_ntp.compat.comm.abort import Aborter
from megatron_ntp.compat.comm.team_groups import Purpose
from megatron_ntp.compat.mcore import ddp, routers, te_state
from megatron_ntp.compat.mcore.hooks import scripts_hooks

_PACKAGES_WITH_GROUPS = ("megatron", "transformer_engine")
# The first optimizer has taken these from a weight in fp8, and the next would find them empty.
_FIRST_WEIGHTS = ("get_high_precision_init_val", "clear_high_precision_init_val")


def _places_of_groups(holder: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Each container below `holder` that has a process group, with its key."""
    if id(holder) in seen:
        return
    seen.add(id(holder))
    if isinstance(holder, dict | list | tuple):
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, dist.ProcessGroup):
                yield holder, key
            else:
                yield from _places_of_groups(value, seen)
    elif isinstance(holder, torch.nn.Module) or (
        type(holder).__module__.startswith(_PACKAGES_WITH_GROUPS) and hasattr(holder, "__dict__")
    ):
        yield from _places_of_groups(vars(holder), seen)


def _dealings_with_other_teams() -> tuple[int, int]:
    operations = Aborter.current.shared_operations if Aborter.current else 0
    return operations, dist.distributed_c10d._world.group_count


def _without_storage(attributes: dict[str, Any]) -> dict[str, Any]:
    """A weight in fp8 has its bytes and scales in private attributes, which must stay current."""
    is_quantized = "_quantizer" in attributes
    return {k: v for k, v in attributes.items() if not (is_quantized and k.startswith("_"))}


class KeptModules:
    """Remembers what the script's builder returned, and as what.

    A script may count on a new model in each generation. So none is kept if skipping the builder,
    or doing again what follows it, could make a difference.
    """

    def __init__(self) -> None:
        self._models: list[torch.nn.Module] = []
        self._as_built: list[tuple[Any, dict[str, Any]]] = []
        """Objects that training adds attributes to, each with a copy of those that it had."""
        self._group_places: list[tuple[Any, Any, Purpose]] = []
        self._waiting: list[torch.nn.Module] = []
        self._hooks_as_built: set[int] = set()
        self._was_built_alone = True
        self._trainable: list[torch.nn.Parameter] = []

    def builder(self, build: Callable[..., torch.nn.Module]) -> Callable[..., torch.nn.Module]:
        """In place of the script's builder of one model chunk."""

        @functools.wraps(build)
        def build_or_reuse(*args: Any, **kwargs: Any) -> Any:
            if self._waiting:
                return self._waiting.pop(0)
            before = _dealings_with_other_teams()
            self._note(model := build(*args, **kwargs))
            self._was_built_alone &= before == _dealings_with_other_teams()
            return model

        self._put_back_attributes()
        return build_or_reuse

    def _note(self, model: torch.nn.Module) -> None:
        self._models.append(model)
        self._hooks_as_built |= scripts_hooks([model])
        self._trainable += [param for param in model.parameters() if param.requires_grad]
        owners = model.config, *model.parameters()
        self._as_built += [(owner, _without_storage(vars(owner))) for owner in owners]

    def _put_back_attributes(self) -> None:
        for owner, as_built in self._as_built:
            attributes = vars(owner)
            for name in _without_storage(attributes):
                del attributes[name]
            attributes.update(as_built)
            for name in _FIRST_WEIGHTS:
                attributes.pop(name, None)
        for param in self._trainable:  # the script may have frozen it, once it was in DDP
            param.requires_grad_()

    def detach(self, chunks: ddp.Chunks, groups: Mapping[Purpose, dist.ProcessGroup]) -> bool:
        """Whether the next generation can use the model. `chunks` are its parts, in DDP."""
        if list(map(unwrap_model, chunks)) != self._models or not self._was_built_alone:
            return False
        if scripts_hooks(self._models) != self._hooks_as_built:
            return False
        ddp.remove_hooks(chunks)
        self._put_back_attributes()
        for model in self._models:
            model.zero_grad()
            te_state.forget_scales(model)
        routers.forget_step(self._models)
        te_state.forget_logits(self._models)
        purposes = {group: purpose for purpose, group in groups.items()}
        places = list(_places_of_groups(self._models, set()))
        if any(isinstance(at, tuple) or at[key] not in purposes for at, key in places):
            return False  # the script has made a group, which only its builder can make again
        self._group_places = [(at, key, purposes[at[key]]) for at, key in places]
        for at, key in places:
            at[key] = None
        return True

    def attach(self, groups: Mapping[Purpose, dist.ProcessGroup]) -> None:
        for at, key, purpose in self._group_places:
            at[key] = groups[purpose]
        modules: list[Any] = [module for model in self._models for module in model.modules()]
        for module in modules:
            if getattr(module, "cp_global_ranks", None):  # TE's attention; ranks are renumbered
                module.cp_global_ranks = dist.get_process_group_ranks(module.cp_group)
        self._group_places, self._waiting = [], list(self._models)
