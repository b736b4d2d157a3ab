"""Calls one of Megatron's schedules with another number of microbatches than stock's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_model_config, unwrap_model

from megatron_ntp.compat.mcore.ddp import Chunks
from megatron_ntp.engine.trainer import Data, Settings
from megatron_ntp.layout.granularity import Granularity
from megatron_ntp.model.configs import is_local_copy
from megatron_ntp.model.language_model import UnevenModel


def configs_of(chunks: Chunks) -> list[TransformerConfig]:
    """Each once. The schedule reads the wrapper's, and the layers the model's."""
    configs = (c for chunk in chunks for c in (get_model_config(chunk), unwrap_model(chunk).config))
    return list({id(config): config for config in configs}.values())


def configs_of_layers(chunks: Chunks) -> list[TransformerConfig]:
    """Those too, as each layer of a hybrid has its own. A degraded model's copies follow them."""
    configs = (vars(module).get("config") for chunk in chunks for module in chunk.modules())
    own = (c for c in configs if isinstance(c, TransformerConfig) and not is_local_copy(c))
    return list({id(each): each for each in (*configs_of(chunks), *own)}.values())


@contextmanager
def overriding(configs: Iterable[TransformerConfig], **options: Any) -> Iterator[None]:
    """An option that this release of Megatron lacks is a feature that it lacks."""
    with ExitStack() as undo:
        for config in configs:
            fields = vars(config)
            undo.callback(fields.update, {n: fields[n] for n in options.keys() & fields.keys()})
            fields.update({name: options[name] for name in options.keys() & fields.keys()})
        yield


def options_for(rounds: int, granularity: Granularity) -> dict[str, Any]:
    """What the config needs for a pass of so many microbatches."""
    options: dict[str, Any] = {}
    if granularity.least > 1:
        options["microbatch_group_size_per_vp_stage"] = granularity.group_for(rounds)
    if rounds == 1:  # Megatron fails on a single deferred gradient
        options["defer_embedding_wgrad_compute"] = False
    return options


def scaling_like_stock(
    scale_loss: Callable[[torch.Tensor], torch.Tensor] | None, factor: float
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Megatron divides each loss by its own rank's microbatches, which `factor` makes stock's.

    The gradients of a microbatch then overflow in fp16, and round in fp8, just as they do there.
    """
    return lambda loss: (scale_loss(loss) if scale_loss else loss) * factor


def shapes_between_stages(chunks: Chunks, settings: Settings) -> dict[str, Any]:
    """As a schedule takes them. A degraded team's have its padding."""
    size, length = settings.micro_batch_size, settings.seq_length
    if isinstance(model := unwrap_model(chunks[0]), UnevenModel):
        size = 1 if settings.packs_sequences else size
        length = model.padding.padded * model.config.context_parallel_size
    return {"micro_batch_size": size, "seq_length": length, "decoder_seq_length": None}


def map_data(function: Callable[[Iterator[Any]], Iterator[Any]], data: Data) -> Data:
    if isinstance(data, list):
        return [None if each is None else function(each) for each in data]
    return None if data is None else function(data)
