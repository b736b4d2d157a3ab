"""What an optimizer keeps for a parameter, as found by looking and not by knowing its kind.

An *elementwise* entry has a value for each weight, so it can be cut anew for any layout. A *scalar*
is one number that all parameters share, such as a count of steps. Anything else is refused.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from megatron_ntp.compat.mcore.optimizer import Slot
from megatron_ntp.errors import UserError

WEIGHTS = ""
"""The key of the weights themselves, among the elementwise entries."""


class Scalar(NamedTuple):
    value: Any
    dtype: str | None
    """If it is a tensor."""
    shape: list[int]
    is_beside_weights: bool


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _refuse(key: str, why: str) -> UserError:
    return UserError(
        f"NTP cannot mirror the optimizer's {key!r}: {why}. It can split anew only state that has "
        "a value for each weight, or one number for all parameters"
    )


def elementwise(slot: Slot) -> dict[str, torch.Tensor]:
    weights = slot.weights
    entries = slot.states.get(weights, {}).items()
    return {WEIGHTS: weights} | {
        key: value
        for key, value in entries
        if isinstance(value, torch.Tensor) and value.shape == weights.shape and value is not weights
    }


def scalars(slot: Slot) -> dict[str, Scalar]:
    found, shape = {}, slot.weights.shape
    for key, value in slot.states.get(slot.weights, {}).items():
        is_tensor = isinstance(value, torch.Tensor)
        if (is_tensor and value.shape == shape) or (key == "step" and slot.counts_steps):
            continue
        if is_tensor and value.numel() == 1:
            is_beside = value.device == slot.weights.device
            found[key] = Scalar(value.item(), dtype_name(value), list(value.shape), is_beside)
        elif isinstance(value, int | float | None):
            found[key] = Scalar(value, None, [], False)
        else:
            kind = f"has the shape {list(value.shape)}" if is_tensor else "is no tensor or number"
            raise _refuse(key, f"it {kind}, beside weights of {list(shape)}")
    return found


def require_shared_scalars(slots: Iterable[Slot]) -> None:
    shared: dict[tuple[str, str], Scalar] = {}
    for slot in slots:
        for key, scalar in scalars(slot).items():
            if shared.setdefault((slot.kind, key), scalar).value != scalar.value:
                raise _refuse(key, "it differs from one parameter to the next")


def entry(slot: Slot, key: str, dtype: torch.dtype) -> torch.Tensor:
    """Flat, and made if the optimizer would make it only in its first step."""
    if key == WEIGHTS:
        return slot.weights.data.view(-1)
    if key not in (state := slot.states[slot.weights]):
        state[key] = torch.empty_like(slot.weights.data, dtype=dtype)
    return state[key].data.view(-1)


def set_scalars(slot: Slot, saved: Mapping[str, Any], updates: int) -> None:
    for key, (value, dtype, shape, is_beside_weights) in saved.items():
        if dtype:
            place = slot.weights.device if is_beside_weights else "cpu"
            value = torch.full(shape, value, dtype=getattr(torch, dtype), device=place)
        slot.states[slot.weights][key] = value
    if slot.counts_steps and updates:
        slot.states[slot.weights]["step"] = torch.tensor(float(updates))
