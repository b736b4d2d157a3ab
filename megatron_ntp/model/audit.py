"""Refuses, at start-up, a model that a degraded replica could not split with certainty."""

import re
from collections.abc import Iterator

import torch
from megatron.core.ssm.gated_delta_net import GatedDeltaNet

from megatron_ntp.compat.mcore.te_state import is_quantized
from megatron_ntp.errors import UserError
from megatron_ntp.model.language_model import UNEVEN_MODELS
from megatron_ntp.model.spec import SPLITTERS, Unsplittable, behaviour_of

_KNOWN_PACKAGES = ("apex", "megatron", "megatron_ntp", "torch", "transformer_engine")
# `UnevenModel` sees to these itself.
_OUTER_WEIGHTS = r"embedding\.(word|position)_embeddings|output_layer|decoder\.final_(layer)?norm"
_PARAMETER = r"(layer_norm_|gate_)?(weight|bias)\d*|softmax_offset"


def _allowed_types(path: str) -> set[str]:
    """Empty for a place that no splitter has a rule for."""
    allowed = set()
    for name, splitter in SPLITTERS.items():
        if re.fullmatch(splitter.place, path):
            allowed.add(name)
        for part, types in splitter.parts.items():
            if re.fullmatch(rf"{splitter.place}\.({part})", path):
                allowed |= types
    return allowed


def _is_known_layer(path: str, kind: type) -> bool:
    allowed, package = _allowed_types(path), kind.__module__.partition(".")[0]
    return package in _KNOWN_PACKAGES and (not allowed or kind.__name__ in allowed)


def _is_known_tensor(name: str) -> bool:
    owners = _OUTER_WEIGHTS, *(rf"{row.place}\.({row.weights})" for row in SPLITTERS.values())
    patterns = [rf"({owner})\.({_PARAMETER})" for owner in owners]
    patterns += [rf"{row.place}\.({row.own})" for row in SPLITTERS.values() if row.own]
    return any(re.fullmatch(pattern, name) for pattern in patterns)


def _unknown_parts(model: torch.nn.Module) -> Iterator[str]:
    if type(model) not in UNEVEN_MODELS:
        yield f"the model class {type(model).__name__}"
    if getattr(model, "hybrid_layer_config_list", None):
        yield "a hybrid_layer_config_list, whose layers may each have other sizes,"
    for path, module in model.named_modules():
        if not _is_known_layer(path, kind := behaviour_of(type(module))):
            yield f"the layer {path} ({kind.__module__}.{kind.__name__})"
    for name, value in model.state_dict(keep_vars=True).items():
        if name.endswith(("_extra_state", ".router.expert_bias")):
            continue
        if not _is_known_tensor(name):
            yield f"the tensor {name}"
        elif is_quantized(value) and not value.requires_grad:
            yield f"the frozen parameter {name}, which is stored in fp8,"


def _norms_drift_apart(net: GatedDeltaNet) -> bool:
    """Before 0.21, Megatron sums the gradient of that norm only under sequence parallelism."""
    is_summed = getattr(net.out_norm.weight, "sum_gradients_across_tp_domain", False)
    return net.tp_size > 1 and not (is_summed or net.config.sequence_parallel)


def audit(model: torch.nn.Module) -> None:
    if any(
        isinstance(each, GatedDeltaNet) and _norms_drift_apart(each) for each in model.modules()
    ):
        raise UserError(
            "with TP, this Megatron's gated delta-net needs sequence parallelism, or the output "
            "norms of its ranks drift apart"
        )
    if part := next(_unknown_parts(model), None):
        raise Unsplittable(part)
