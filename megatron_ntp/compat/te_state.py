"""Clears what Transformer Engine keeps in globals about an epoch's layers and process groups."""

import sys
from typing import Any


def _loaded(name: str) -> Any:
    return sys.modules.get(f"transformer_engine.pytorch.{name}")


def reset() -> None:
    if (distributed := _loaded("distributed")) is None:
        return
    (_loaded("quantization") or _loaded("fp8")).FP8GlobalStateManager.reset()
    for cached in (distributed.get_distributed_world_size, distributed.get_distributed_rank):
        cached.cache_clear()
    # Forward passes queue here which layer will reduce the amaxes. Left over from an aborted step,
    # the queue would have survivors reduce at other points than a rank that has just started.
    getattr(distributed.activation_recompute_forward, "_is_first_fp8_module", []).clear()
    getattr(_loaded("module.base"), "_dummy_wgrads", {}).clear()  # a tensor for each weight's shape
