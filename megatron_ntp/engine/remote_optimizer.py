"""A degraded rank's optimizer. It holds nothing: the healthy ranks take the step, and say how."""

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig

from megatron_ntp import device, values
from megatron_ntp.compat.mcore import optimizer as optimizers
from megatron_ntp.engine.trainer import StepOutcome

_MOST_ITEMS = 1000
"""In a setting that a degraded rank is shown."""


def describe(optimizer: MegatronOptimizer) -> dict[str, Any]:
    """What a script or a scheduler can read of a healthy rank's optimizer."""
    groups: list[dict[str, Any]] = []
    for part in optimizers.parts(optimizer):
        for group in part.optimizer.param_groups if part.optimizer else ():
            groups.append({})
            for name in group.keys() - {"params"}:
                with suppress(values.NotPlain):
                    if type(group[name]) not in values.SCALARS:
                        values.dumps(group[name], _MOST_ITEMS)
                    groups[-1][name] = group[name]
    return {"groups": groups, "loss_scale": optimizer.get_loss_scale()}


class _NoParameters:
    def __init__(self) -> None:
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[torch.Tensor, dict[str, Any]] = {}


class RemoteOptimizer(MegatronOptimizer):
    is_stub_optimizer = False

    def __init__(self, config: OptimizerConfig, await_outcome: Callable[[], StepOutcome]) -> None:
        self.config, self._await_outcome = config, await_outcome
        self.optimizer = _NoParameters()
        self._loss_scale = torch.ones(1, device=device.current())

    @property
    def chained_optimizers(self) -> list[SimpleNamespace]:
        """Not itself, as callers walk the chain to its leaves."""
        return [SimpleNamespace(**vars(self), param_groups=self.param_groups)]

    def follow(self, description: dict[str, Any]) -> None:
        self.optimizer.param_groups = [group | {"params": []} for group in description["groups"]]
        self._loss_scale = description["loss_scale"]

    def get_loss_scale(self) -> torch.Tensor:
        return self._loss_scale

    def step(self) -> tuple[bool, Any, Any]:
        outcome = self._await_outcome()
        return not outcome.is_skipped, outcome.grad_norm, outcome.zero_gradients

    def zero_grad(self, set_to_none: bool = True) -> None:
        """DDP clears the gradients."""

    def reload_model_params(self, *args: Any, **kwargs: Any) -> None:
        """The next step brings the healthy ranks' parameters."""

    def _lacks_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("a degraded rank has none of the optimizer's state")

    prepare_grads = step_with_ready_grads = _lacks_state
    state_dict = load_state_dict = sharded_state_dict = _lacks_state
