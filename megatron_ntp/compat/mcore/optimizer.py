"""Reaches into Megatron's optimizers and their scheduler."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_ntp.layout.split import Span

_PACKAGES_OF_ADAM = ("transformer_engine.", "apex.", "megatron_ntp.")


def _after(hook: Callable[[], None], stock: Callable[[], Any]) -> Callable[[], Any]:
    def call() -> Any:
        hook()
        return stock()

    return call


def before_step(optimizer: MegatronOptimizer, hook: Callable[[], None]) -> None:
    """Call `hook` before a step changes anything, the loss scale included."""
    optimizer.step = _after(hook, optimizer.step)


def before_update(optimizer: MegatronOptimizer, hook: Callable[[], None]) -> None:
    """Call `hook` within a step, once the gradients have been checked and clipped."""
    optimizer.step_with_ready_grads = _after(hook, optimizer.step_with_ready_grads)


def parts(optimizer: MegatronOptimizer) -> list[MegatronOptimizer]:
    """Those of a chain. With Muon, one of them is a chain too."""
    if not hasattr(optimizer, "chained_optimizers"):
        return [optimizer]
    return [part for link in optimizer.chained_optimizers for part in parts(link)]


def _layer_wise(optimizer: MegatronOptimizer) -> list[Any]:
    links = [optimizer, *getattr(optimizer, "chained_optimizers", ())]
    return [link for link in links if hasattr(link, "dp_cp_params_list")]


def sole_owners(optimizer: MegatronOptimizer) -> dict[torch.Tensor, int]:
    """For each parameter that is updated whole on one replica, as with Muon, that replica."""
    return {
        param: replica
        for link in _layer_wise(optimizer)
        for replicas in (link.dp_cp_params_list, link.expt_dp_params_list)
        for replica, params in enumerate(replicas or ())
        for param in params
    }


def gather_what_ddp_does_not(optimizer: MegatronOptimizer) -> None:
    """The compact layout's parameters, unless their gather is overlapped."""
    for link in _layer_wise(optimizer):
        if not getattr(link, "layerwise_param_sync_via_bucket_group", True):
            link.allgather_params()


def _is_sharded(optimizer: MegatronOptimizer) -> bool:
    return hasattr(optimizer, "model_param_gbuf_map")


def _owned_shard(optimizer: MegatronOptimizer, param: torch.Tensor) -> tuple[Span, Any] | None:
    """The flat range of `param` that a distributed optimizer owns here, and its fp32 weights."""
    if param not in optimizer.model_param_gbuf_map:
        return None
    owned = optimizer._get_model_param_range_map(param)["param"]
    group, position = optimizer.model_param_group_index_map[param]
    return (owned.start, owned.end), optimizer.optimizer.param_groups[group]["params"][position]


def copy_main_params_to_model(optimizer: MegatronOptimizer) -> None:
    """An optimizer that updates the model's own fp32 parameters has nothing to copy."""
    if _is_hybrid(inner := optimizer.optimizer):
        for param, copy in inner.param_to_inner_param.items():
            param.data.copy_(copy)
        inner._sync_sub_optimizers_state_to_hdo()
    if optimizer.config.reuse_grad_buf_for_mxfp8_param_ag and _is_sharded(optimizer):
        optimizer._copy_main_params_to_param_buffer()  # they are quantized once gathered
    elif hasattr(optimizer, "_copy_main_params_to_model_params"):
        optimizer._copy_main_params_to_model_params()


def restore_scheduler(scheduler: OptimizerParamScheduler, state: dict[str, Any]) -> None:
    """Not `load_state_dict`, whose rules are for a checkpoint that may be another job's."""
    vars(scheduler).update(state)
    scheduler.step(increment=0)


class Slot(NamedTuple):
    """Where one parameter's weights and optimizer state are, on one rank."""

    window: Span
    """The flat range of the parameter that the rank updates."""
    weights: Any
    states: Any
    """The optimizer's `state`, whose key is `weights`."""
    kind: str = ""
    """The optimizer's. A job with Muon has two."""
    counts_steps: bool = False
    """Whether its `step` is one that other parameters lack, and that the groups have too."""


def _is_hybrid(inner: torch.optim.Optimizer) -> bool:
    """Such is the optimizer of `--optimizer-cpu-offload`. Its parts do the work, on fp32 copies."""
    return hasattr(inner, "sub_optimizers")


def _placed(optimizer: MegatronOptimizer, param: torch.Tensor) -> tuple[Span, Any]:
    if not _is_sharded(optimizer):
        return (0, param.numel()), getattr(param, "main_param", param)
    return _owned_shard(optimizer, param) or ((0, 0), None)


def is_well_known(inner: torch.optim.Optimizer) -> bool:
    """Whether it is known to keep nothing outside its groups and its parameters' state."""
    return type(inner).__module__.startswith((*_PACKAGES_OF_ADAM, "torch.")) or _is_hybrid(inner)


def kind_of(optimizer: MegatronOptimizer) -> str:
    return type(optimizer.optimizer).__name__


def slots(optimizer: MegatronOptimizer, params: Mapping[str, Any]) -> dict[str, Slot]:
    """By name, for those of `params` of which this one of Megatron's optimizers updates a part."""
    inner, found = optimizer.optimizer, {}
    workers = inner.sub_optimizers if _is_hybrid(inner) else [inner]
    part_of = {p: part for part in workers for group in part.param_groups for p in group["params"]}
    for name, param in params.items():
        window, weights = _placed(optimizer, param)
        if _is_hybrid(inner):
            weights = inner.param_to_inner_param.get(weights)
        if (part := part_of.get(weights)) is not None:
            is_offloaded = _is_hybrid(inner) and part is not inner.gpu_optimizer
            found[name] = Slot(window, weights, part.state, kind_of(optimizer), is_offloaded)
    return found


def create_known_state(optimizer: MegatronOptimizer) -> None:
    """Adam's moments, ahead of its first step. Another optimizer may start from other values."""
    inner, config = optimizer.optimizer, optimizer.config
    if not type(inner).__module__.startswith(_PACKAGES_OF_ADAM) or config.optimizer != "adam":
        return
    if not config.use_precision_aware_optimizer:
        return optimizer.init_state_fn(inner, config)
    for param in (p for group in inner.param_groups for p in group["params"]):
        if not inner.state[param]:
            inner.initialize_state(
                param, inner.store_param_remainders and param.dtype == torch.bfloat16
            )
