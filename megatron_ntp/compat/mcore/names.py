"""Names for a model's parts that hold however it is cut into stages and chunks."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.utils import unwrap_model

_LAYER = re.compile(r"decoder\.layers\.(\d+)")
_IN_ONE_CHUNK = ("embedding", "decoder.final_", "mtp", "output_layer")


def in_whole_model(model: Any, chunk: int, name: str) -> str:
    """`name` is a path in `model`. What each chunk has one of is told apart by its number."""
    if layer := _LAYER.match(name):
        number = model.decoder.layers[int(layer[1])].layer_number - 1
        return f"decoder.layers.{number}{name[layer.end() :]}"
    if name.startswith("embedding") and not model.pre_process:
        return f"mtp.{name}"
    return name if name.startswith(_IN_ONE_CHUNK) else f"chunk {chunk}.{name}"


def modules(chunks: Sequence[Any], is_wanted: Callable[[torch.nn.Module], bool]) -> dict[str, Any]:
    return {
        in_whole_model(model, chunk, name): module
        for chunk, model in enumerate(map(unwrap_model, chunks))
        for name, module in model.named_modules()
        if is_wanted(module)
    }
