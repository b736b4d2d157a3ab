"""The Adam of a job that has neither Transformer Engine nor apex."""

from typing import Any

import torch
from torch.optim.adam import adam


class GroupStepAdam(torch.optim.Optimizer):
    """PyTorch's fused Adam with one step count for each group, as TE's and apex's have.

    With a count for each parameter, Megatron resumes the distributed optimizer wrongly.
    """

    def __init__(
        self, params: Any, *, adam_w_mode: bool, capturable: bool = False, **defaults: Any
    ) -> None:
        super().__init__(params, defaults)
        self._decoupled = adam_w_mode

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            steps_before = group.get("step", 0)
            group["step"] = steps_before + 1
            if not (params := [param for param in group["params"] if param.grad is not None]):
                continue
            for param in (param for param in params if not self.state[param]):
                self.state[param].update(
                    exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param)
                )
            adam(
                params,
                [param.grad for param in params],
                [self.state[param]["exp_avg"] for param in params],
                [self.state[param]["exp_avg_sq"] for param in params],
                [],
                list(torch.full([len(params)], float(steps_before), device=params[0].device)),
                fused=True,
                decoupled_weight_decay=self._decoupled,
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=False,
            )
