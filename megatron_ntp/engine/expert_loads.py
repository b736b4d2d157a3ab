"""Counts the tokens that go to each expert, by which a degraded team places its experts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from megatron_ntp.compat.mcore import routers
from megatron_ntp.compat.mcore.ddp import Chunks


@contextmanager
def measuring_loads(chunks: Chunks, loads: dict[int, list[float]]) -> Iterator[None]:
    """Note the tokens that this rank sends to each expert within the block, by layer number."""
    counts: dict[int, torch.Tensor] = {}

    def count(
        router: routers.TopKRouter, inputs: object, outputs: tuple[torch.Tensor, ...]
    ) -> None:
        chosen = outputs[0] != 0  # by weight: for DeepEP, the map may be a list of experts
        counts[router.layer_number] = chosen.sum(0) + counts.get(router.layer_number, 0)

    with ExitStack() as hooks:
        for router in routers.of(chunks).values():
            hooks.enter_context(router.register_forward_hook(count))
        yield
    loads.update({layer: tokens.tolist() for layer, tokens in counts.items()})
