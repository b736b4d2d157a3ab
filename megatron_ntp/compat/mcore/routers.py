"""Reaches into MoE routers, for what they keep beside their parameters."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter

from megatron_ntp.compat.mcore import names
from megatron_ntp.compat.mcore.ddp import Chunks


def of(chunks: Chunks) -> dict[str, TopKRouter]:
    return names.modules(chunks, lambda module: isinstance(module, TopKRouter))


def _biased(chunks: Chunks) -> dict[str, TopKRouter]:
    return {name: router for name, router in of(chunks).items() if router.enable_expert_bias}


def expert_biases(chunks: Chunks) -> dict[str, torch.Tensor]:
    """Training state that no optimizer holds. Each rank of a stage has all of it."""
    biased = _biased(chunks)
    for router in biased.values():
        router._maintain_float32_expert_bias()  # or the first forward pass would replace it
    return {name: router.expert_bias for name, router in biased.items()}


def token_counts(chunks: Chunks) -> dict[str, torch.Tensor]:
    """Tokens for each expert in this step, from which the biases are updated."""
    return {name: router.local_tokens_per_expert for name, router in _biased(chunks).items()}


def balancing_globally(chunks: Chunks) -> dict[str, TopKRouter]:
    return names.modules(
        chunks, lambda module: getattr(module, "global_tokens_per_expert", None) is not None
    )


@contextmanager
def _wrapped(router: TopKRouter, method: str, around: Callable[..., Any]) -> Iterator[None]:
    """Not as a hook of the module, which a CUDA graph would refuse."""
    own = vars(router).get(method)
    setattr(router, method, partial(around, getattr(router, method)))
    try:
        yield
    finally:
        setattr(router, method, own) if own else delattr(router, method)


def before_global_loss(
    router: TopKRouter, hook: Callable[[], None]
) -> AbstractContextManager[None]:
    def apply(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hook()
        return stock(*args, **kwargs)

    return _wrapped(router, "_apply_global_aux_loss", apply)


def passing_logits_through(
    router: TopKRouter, hook: Callable[[torch.Tensor], torch.Tensor]
) -> AbstractContextManager[None]:
    """They are [token, sample, expert], for this rank's tokens."""
    return _wrapped(router, "gating", lambda stock, tokens: hook(stock(tokens)))


def weigh_z_loss(router: TopKRouter, weight: Callable[[], float]) -> None:
    stock = router.apply_z_loss

    def apply(*args: Any, **kwargs: Any) -> Any:
        config, coefficient = router.config, router.config.moe_z_loss_coeff
        if coefficient and not config.calculate_per_token_loss:
            config.moe_z_loss_coeff = coefficient * weight() or None
        try:
            return stock(*args, **kwargs)
        finally:
            config.moe_z_loss_coeff = coefficient

    router.apply_z_loss = apply


def forget_step(chunks: Chunks) -> None:
    """Drop what they have counted since the last step."""
    for counts in token_counts(chunks).values():
        counts.zero_()
    for router in balancing_globally(chunks).values():
        router.reset_global_aux_loss_tracker()
