"""The training state of a healthy rank: fp32 weights, Adam's moments and a few numbers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.compat import ddp, routers
from megatron_ntp.compat.optimizer import copy_main_params_to_model, owned_shard, restore_scheduler
from megatron_ntp.errors import UserError
from megatron_ntp.layout.split import Span
from megatron_ntp.reshard.shards import bit_sum, named_parameters

MOMENTS = ("exp_avg", "exp_avg_sq")
TENSORS_PER_PARAMETER = 1 + len(MOMENTS)


class Held(NamedTuple):
    """A flat range of one parameter: its fp32 weights, then each moment."""

    window: Span
    tensors: list[torch.Tensor]


def _held(optimizer: Any, param: Any, is_sharded: bool) -> Held | None:
    adam = optimizer.optimizer
    if not is_sharded:
        window, master = (0, param.numel()), getattr(param, "main_param", param)
    elif shard := owned_shard(optimizer, param):
        window, master = shard
    else:
        return None
    if master not in adam.state:  # it is another optimizer's
        return None
    tensors = [master, *(adam.state[master][moment] for moment in MOMENTS)]
    return Held(window, [tensor.data.view(-1) for tensor in tensors])


class TrainingState:
    def __init__(self, chunks: Sequence[Any], optimizer: Any, scheduler: Any) -> None:
        self._chunks, self._scheduler = chunks, scheduler
        self._optimizers = getattr(optimizer, "chained_optimizers", [optimizer])
        self._scalers = [s for o in self._optimizers if (s := getattr(o, "grad_scaler", None))]
        self.is_sharded = chunks[0].ddp_config.use_distributed_optimizer
        # Adam creates its moments in its first step, and a fault may come before that.
        for each in self._optimizers:
            each.init_state_fn(each.optimizer, each.config)
        self.held = {
            name: held
            for name, param in named_parameters(chunks).items()
            for each in self._optimizers
            if (held := _held(each, param, self.is_sharded))
        }
        self.buffers = routers.expert_biases(chunks)
        self._vetted_after: set[int] = set()

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.optimizer.param_groups]

    def _refuse_unknown_state(self) -> None:
        for adam in (each.optimizer for each in self._optimizers):
            if unknown := {key for state in adam.state.values() for key in state} - {*MOMENTS}:
                raise UserError(
                    f"NTP cannot mirror the optimizer {type(adam).__name__}: it keeps "
                    f"{', '.join(sorted(unknown))} for each parameter, beside Adam's two moments"
                )

    def numbers(self) -> dict[str, Any]:
        updates = max((group.get("step", 0) for group in self._groups), default=0)
        if len(self._vetted_after) < 2:  # an optimizer makes all its state in its first update
            self._refuse_unknown_state()
            self._vetted_after.add(updates)
        scaler = self._scalers[0].state_dict() if self._scalers else None
        return {
            "updates": updates,
            "scaler": scaler and scaler | {"scale": scaler["scale"].item()},
            "scheduler": self._scheduler.state_dict(),
        }

    def load_numbers(self, numbers: dict[str, Any], updates: int) -> None:
        """Nothing is kept for each group, as experts change groups with the layout."""
        for group in self._groups:
            group["step"] = updates
        for scaler in self._scalers:
            if saved := numbers["scaler"]:  # a constant scale has no state
                scale = torch.tensor([saved["scale"]], device=device.current())
                scaler.load_state_dict(saved | {"scale": scale})
        restore_scheduler(self._scheduler, numbers["scheduler"])

    @torch.no_grad()
    def rebuild_parameters(self) -> None:
        """Derive the model's parameters from the fp32 weights, and check that replicas agree."""
        for each in self._optimizers:
            copy_main_params_to_model(each)
        if self.is_sharded:
            for chunk in self._chunks:
                chunk.start_param_sync(force_sync=True)
        sums: dict[Any, list[torch.Tensor]] = defaultdict(list)
        for bucket, group in ddp.buckets(self._chunks):
            sums[group] += [bit_sum(param.data) for param in bucket.params]
        for group, parts in sums.items():
            mine = torch.stack(parts).sum()
            extremes = torch.stack([mine, -mine])
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
            if extremes.sum().item():
                raise RuntimeError("the healthy replicas' parameters differ after a restore")
