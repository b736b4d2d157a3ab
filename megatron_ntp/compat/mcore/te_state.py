"""Reaches into the state that Transformer Engine keeps, in globals and in its layers."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any


def _loaded(name: str) -> Any:
    return sys.modules.get(f"transformer_engine.pytorch.{name}")


def is_quantized(tensor: Any) -> bool:
    """As a weight is under `--fp8-param-gather`."""
    return hasattr(tensor, "_quantizer")


def stored_bytes(tensor: Any) -> Any:
    return tensor._rowwise_data if hasattr(tensor, "_rowwise_data") else tensor._data


def prepare_scales(layer: Any, recipe: Any) -> None:
    """Make a layer's fp8 scales now, as TE does for a checkpoint, and not in its first forward."""
    gemms = getattr(layer, "num_gemms", 1)
    layer.fp8_meta.update(recipe=recipe, num_gemms=gemms, fp8_checkpoint=True)
    layer.init_fp8_meta_tensors(recipe)


def forget_scales(model: Any) -> None:
    """Make layers start fp8 anew, as they have places in the global buffers that `reset` drops."""
    for layer in (module for module in model.modules() if hasattr(module, "fp8_meta")):
        for key in list(layer.fp8_meta):
            if key.startswith(("scaling_", "buffer_index", "global_fp8_buffer")):
                del layer.fp8_meta[key]
        getattr(layer, "_fp8_workspaces", {}).clear()  # cached weights, with the old quantizers
        layer.fp8_meta.update(fp8_group=None, fp8_checkpoint=False)
        layer.fp8 = layer.fp8_calibration = False
        layer.fp8_initialized = layer.fp8_meta_tensors_initialized = False


def _delayed_scales(chunks: Sequence[Any]) -> list[Any]:
    metas = (getattr(module, "fp8_meta", {}) for chunk in chunks for module in chunk.modules())
    states = (meta.get(key) for meta in metas for key in ("scaling_fwd", "scaling_bwd"))
    return [state for state in states if hasattr(state, "amax_history")]


@contextmanager
def scales_unchanged(chunks: Sequence[Any]) -> Iterator[None]:
    """Delayed scaling learns nothing from the passes in this block."""
    before = {id(s): (s, s.amax_history.clone(), s.scale.clone()) for s in _delayed_scales(chunks)}
    yield
    for state in _delayed_scales(chunks):
        _, history, state.scale.data[:] = before.get(id(state), (None, state.amax_history[:0], 1))
        # In a first pass TE cuts a checkpoint's history to the recipe's length, or pads it.
        kept = min(len(history), len(state.amax_history))
        state.amax_history.data[:kept], state.amax_history.data[kept:] = history[:kept], 0


def tracks_logits(module: Any) -> bool:
    return hasattr(module, "current_max_attn_logits")


def forget_logits(chunks: Sequence[Any]) -> None:
    for core in filter(tracks_logits, (module for chunk in chunks for module in chunk.modules())):
        core.current_max_attn_logits = None


@contextmanager
def without_tp_overlap(chunks: Sequence[Any]) -> Iterator[None]:
    """For a microbatch of another size than the userbuffers'."""
    switches = [
        (vars(layer), name)
        for layer in (module for chunk in chunks for module in chunk.modules())
        for name, value in vars(layer).items()
        if name.startswith(("ub_overlap_", "ub_bulk_")) and value is True
    ]
    try:
        for attributes, name in switches:
            attributes[name] = False
        yield
    finally:
        for attributes, name in switches:
            attributes[name] = True


def end_capture() -> None:
    if graph := _loaded("graph"):
        graph.set_capture_end()


def free_userbuffers() -> None:
    """Not `destroy_ub`, which also throws away every kernel that `torch.compile` has made."""
    if base := _loaded("module.base"):
        base._ub_communicators, base._ub_initialized = None, False


def reset() -> None:
    """Forget a generation's layers and process groups."""
    if (distributed := _loaded("distributed")) is None:
        return
    (_loaded("quantization") or _loaded("fp8")).FP8GlobalStateManager.reset()
    for cached in (distributed.get_distributed_world_size, distributed.get_distributed_rank):
        cached.cache_clear()
    # Forward passes queue here which layer will reduce the amaxes. Left over from an aborted step,
    # the queue would have survivors reduce at other points than a rank that has just started.
    getattr(distributed.activation_recompute_forward, "_is_first_fp8_module", []).clear()
    getattr(_loaded("module.base"), "_dummy_wgrads", {}).clear()  # a tensor for each weight's shape


@contextmanager
def trusting_checkpoint() -> Iterator[None]:
    """TE pickles the state of delayed scaling, and loads that only from a trusted source."""
    name = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"
    with ExitStack() as undo:
        if name not in os.environ:
            undo.callback(os.environ.pop, name)
            os.environ[name] = "1"
        yield
