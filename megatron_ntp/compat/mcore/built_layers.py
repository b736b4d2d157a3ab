"""Changes to single layers, after Megatron or Transformer Engine has built them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_DROPOUT_RATES = ["hidden_dropout", "attention_dropout"]


def default_hybrid_stack(config: Any) -> Any:
    """The spec that `HybridModel` takes if it is given none."""
    from megatron.core.models.hybrid import hybrid_layer_specs as specs

    if not hasattr(specs, "with_norm_backend"):
        return specs.hybrid_stack_spec
    return specs.with_norm_backend(specs.hybrid_stack_spec, config.rmsnorm_impl)


def run_in_own_fp8_context(layer: torch.nn.Module, **autocast: Any) -> None:
    from transformer_engine.pytorch import fp8_autocast

    forward: Callable[..., Any] = layer.forward

    def in_own_context(*args: Any, **kwargs: Any) -> Any:
        with fp8_autocast(**autocast):
            return forward(*args, **kwargs)

    layer.forward = in_own_context


def limit_rotary_length(embedding: Any, positions: Callable[[], int]) -> None:
    stock = embedding.get_rotary_seq_len
    embedding.get_rotary_seq_len = lambda *args: min(stock(*args), positions())


@contextmanager
def without_dropout(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Not by `eval()`, which would also turn off recomputation and the auxiliary losses."""
    with ExitStack() as undo:
        for module in modules:
            names = ["p"] if isinstance(module, torch.nn.Dropout) else _DROPOUT_RATES
            for name in (name for name in names if isinstance(vars(module).get(name), float)):
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, 0.0)
        yield


def leave_communication_to_dispatcher(experts: Any) -> None:
    """Megatron does so itself, unless the team is a single rank."""
    for layer in experts.modules():
        if hasattr(layer, "explicit_expert_comm"):
            layer.explicit_expert_comm = True
