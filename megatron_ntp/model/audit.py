"""Refuses, at start-up, a model that a degraded replica could not split with certainty."""

import re
from collections.abc import Iterator

import torch
from megatron.core.models.gpt import GPTModel

from megatron_ntp.compat.mcore.te_state import is_quantized
from megatron_ntp.model.spec import SPLITTERS, Unsplittable

_KNOWN_PACKAGES = ("apex", "megatron", "megatron_ntp", "torch", "transformer_engine")
# `UnevenGPTModel` sees to these itself.
_OUTER_WEIGHTS = r"embedding\.(word|position)_embeddings|output_layer|decoder\.final_layernorm"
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
    return any(re.fullmatch(rf"({owner})\.({_PARAMETER})", name) for owner in owners)


def _unknown_parts(model: torch.nn.Module) -> Iterator[str]:
    if type(model) is not GPTModel:
        yield f"the model class {type(model).__name__}"
    for path, module in model.named_modules():
        if not _is_known_layer(path, kind := type(module)):
            yield f"the layer {path} ({kind.__module__}.{kind.__name__})"
    for name, value in model.state_dict(keep_vars=True).items():
        if name.endswith(("_extra_state", ".router.expert_bias")):
            continue
        if not _is_known_tensor(name):
            yield f"the tensor {name}"
        elif is_quantized(value) and not value.requires_grad:
            yield f"the frozen parameter {name}, which is stored in fp8,"


def audit(model: torch.nn.Module) -> None:
    if part := next(_unknown_parts(model), None):
        raise Unsplittable(part)
