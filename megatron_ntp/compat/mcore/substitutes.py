"""Hands Megatron substitutes for what it would take from Transformer Engine or apex."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


def supply_adam(adam: type) -> None:
    """Have Megatron treat `adam` as it treats apex's, if it found no fused Adam."""
    optimizers: Any = importlib.import_module("megatron.core.optimizer")
    sharded: Any = importlib.import_module("megatron.core.optimizer.distrib_optimizer")
    if optimizers.USING_PYTORCH_OPTIMIZER:
        optimizers.Adam = sharded.Adam = adam
        optimizers.USING_PYTORCH_OPTIMIZER = False
        sharded.HAVE_APEX_OR_TE = sharded.USING_APEX_OPTIMIZER = True


def supply_down_projection(layer: type) -> None:
    """Have latent attention accept `layer`, in the place of one that needs Transformer Engine."""
    attention: Any = importlib.import_module("megatron.core.transformer.multi_latent_attention")
    attention.Linear = getattr(attention, "Linear", None) or layer
    attention.QuantizedTensor = getattr(attention, "QuantizedTensor", None) or ()  # for isinstance


def supply_norm(build: Callable[..., Any]) -> None:
    """Have `build(stock, config, ...)` make the norms for which Megatron found no fused kernel."""
    wrapper = importlib.import_module("megatron.core.models.backends").WrappedTorchNorm
    stock = functools.partial(wrapper.__new__, wrapper)
    wrapper.__new__ = staticmethod(lambda cls, *args, **kwargs: build(stock, *args, **kwargs))
