"""Reaches into Megatron's optimizers and their scheduler."""

from collections.abc import Callable
from typing import Any

from megatron_ntp.layout.split import Span


def _after(hook: Callable[[], None], stock: Callable[[], Any]) -> Callable[[], Any]:
    def call() -> Any:
        hook()
        return stock()

    return call


def before_step(optimizer: Any, hook: Callable[[], None]) -> None:
    """Call `hook` before a step changes anything, the loss scale included."""
    optimizer.step = _after(hook, optimizer.step)


def before_update(optimizer: Any, hook: Callable[[], None]) -> None:
    """Call `hook` within a step, once the gradients have been checked and clipped."""
    optimizer.step_with_ready_grads = _after(hook, optimizer.step_with_ready_grads)


def owned_shard(optimizer: Any, param: Any) -> tuple[Span, Any] | None:
    """The flat range of `param` that a distributed optimizer owns here, and its fp32 weights."""
    if param not in optimizer.model_param_gbuf_map:
        return None
    owned = optimizer._get_model_param_range_map(param)["param"]
    group, position = optimizer.model_param_group_index_map[param]
    return (owned.start, owned.end), optimizer.optimizer.param_groups[group]["params"][position]


def copy_main_params_to_model(optimizer: Any) -> None:
    """An optimizer that updates the model's own fp32 parameters has nothing to copy."""
    if hasattr(optimizer, "_copy_main_params_to_model_params"):
        optimizer._copy_main_params_to_model_params()


def restore_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    """Not `load_state_dict`, whose rules are for a checkpoint that may be another job's."""
    vars(scheduler).update(state)
    scheduler.step(increment=0)
