"""The training state of a healthy rank: its optimizer's weights and entries, and a few numbers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_ntp import device
from megatron_ntp.compat.mcore import ddp, routers
from megatron_ntp.compat.mcore import optimizer as optimizers
from megatron_ntp.compat.mcore.ddp import Chunks
from megatron_ntp.layout.split import Span
from megatron_ntp.reshard.shards import bit_sum, frozen_parameters, named_parameters
from megatron_ntp.snapshots import manifest
from megatron_ntp.snapshots.settings import OptimizerSettings

_VETTINGS = 3
"""Snapshots before which all scalars are read: on a GPU each takes a synchronisation."""


class Held(NamedTuple):
    """A flat range of one parameter, with its elementwise entries."""

    window: Span
    tensors: dict[str, torch.Tensor]


class TrainingState:
    def __init__(
        self,
        chunks: Chunks,
        optimizer: MegatronOptimizer,
        scheduler: OptimizerParamScheduler,
        settings: OptimizerSettings,
    ) -> None:
        self._chunks, self._scheduler, self._settings = chunks, scheduler, settings
        self._optimizer, chain = optimizer, optimizers.parts(optimizer)
        self._optimizers = [each for each in chain if each.optimizer is not None]
        self._scalers = [s for each in chain if (s := getattr(each, "grad_scaler", None))]
        settings.follow_groups()
        self._is_sharded = chunks[0].ddp_config.use_distributed_optimizer
        self.slots: dict[str, optimizers.Slot] = {}
        for each in self._optimizers:
            optimizers.create_known_state(each)  # so that the first snapshot has its final size
            self.slots |= optimizers.slots(each, named_parameters(chunks))
        for name, param in frozen_parameters(chunks).items():
            self.slots[name] = optimizers.Slot((0, param.numel()), param, {})
        self._kinds = {optimizers.kind_of(each) for each in self._optimizers}
        self.buffers = routers.expert_biases(chunks)
        self.has_expert_biases = bool(self.buffers)
        self.held: dict[str, Held] = {}
        self._addresses: list[int] | None = None
        self._vettings = 0
        self.refresh()

    def _groups(self, kind: str) -> list[dict[str, Any]]:
        of_kind = (each for each in self._optimizers if optimizers.kind_of(each) == kind)
        return [group for each in of_kind for group in each.optimizer.param_groups]

    def refresh(self) -> None:
        """Make `held` a new object if the optimizer has made or replaced a tensor."""
        addresses = [
            value.data_ptr()
            for slot in self.slots.values()
            for value in slot.states.get(slot.weights, {}).values()
            if isinstance(value, torch.Tensor) and value.ndim
        ]
        if addresses != self._addresses:
            self._addresses = addresses
            self.held = {
                name: Held(
                    slot.window, {k: t.data.view(-1) for k, t in manifest.elementwise(slot).items()}
                )
                for name, slot in self.slots.items()
            }

    def numbers(self) -> dict[str, Any]:
        if self._vettings < _VETTINGS:
            manifest.require_shared_scalars(self.slots.values())
            self._vettings += 1
        scaler = self._scalers[0].state_dict() if self._scalers else None
        samples = {slot.kind: slot for slot in self.slots.values()}
        return {
            "updates": {
                kind: int(max((group.get("step", 0) for group in self._groups(kind)), default=0))
                for kind in self._kinds
            },
            "scalars": {kind: manifest.scalars(slot) for kind, slot in samples.items()},
            "scaler": scaler and scaler | {"scale": scaler["scale"].item()},
            "settings": self._settings.changes(),
            "scheduler": self._scheduler.state_dict(),
        }

    def load_numbers(self, of_ranks: Sequence[dict[str, Any]]) -> None:
        """Nothing is kept by a group's number, as experts change groups with the layout."""
        numbers = of_ranks[0]
        settings = (each["settings"] for each in reversed(of_ranks))
        self._settings.apply({name: changes for each in settings for name, changes in each.items()})
        for kind in self._kinds:
            # Fused Adam does not count steps in a group of which a rank has no parameters.
            updates = max(each["updates"].get(kind, 0) for each in of_ranks)
            scalars = {k: v for each in of_ranks for k, v in each["scalars"].get(kind, {}).items()}
            for slot in (slot for slot in self.slots.values() if slot.kind == kind):
                manifest.set_scalars(slot, scalars, updates)
            for group in self._groups(kind) if updates else ():
                group["step"] = updates
        self.refresh()
        for scaler in self._scalers:
            if saved := numbers["scaler"]:  # a constant scale has no state
                scale = torch.tensor([saved["scale"]], device=device.current())
                scaler.load_state_dict(saved | {"scale": scale})
        optimizers.restore_scheduler(self._scheduler, numbers["scheduler"])

    @torch.no_grad()
    def rebuild_parameters(self) -> None:
        """Derive the model's parameters from the fp32 weights, and check that replicas agree."""
        for each in self._optimizers:
            optimizers.copy_main_params_to_model(each)
        if self._is_sharded:
            for chunk in self._chunks:
                chunk.start_param_sync(force_sync=True)
            optimizers.gather_what_ddp_does_not(self._optimizer)
        sums: dict[Any, list[torch.Tensor]] = defaultdict(list)
        for bucket, group in ddp.buckets(self._chunks):
            sums[group] += [bit_sum(param) for param in bucket.params]
        for group, parts in sums.items():
            mine = torch.stack(parts).sum()
            extremes = torch.stack([mine, -mine])
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
            if extremes.sum().item():
                raise RuntimeError("the healthy replicas' parameters differ after a restore")
