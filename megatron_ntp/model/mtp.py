"""A layer of multi-token prediction, at any TP degree.

Its projection's output is gathered, which needs equal parts. So that is padded as a vocabulary is,
and the padding is cut off before the transformer layer that follows.
"""

import dataclasses
from functools import partial
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer
from megatron.core.transformer.spec_utils import ModuleSpec

from megatron_ntp.layout import split
from megatron_ntp.model.fp8 import unquantize_unless_aligned
from megatron_ntp.model.linear import mark_share, uneven_columns


def _first_features(width: int, _: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    if args:
        return (args[0][..., :width].contiguous(), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": kwargs["hidden_states"][..., :width].contiguous()}


class UnevenPredictionLayer(MultiTokenPredictionLayer):
    def __init__(
        self,
        config: TransformerConfig,
        submodules: Any,
        *,
        pg_collection: ProcessGroupCollection,
        **kwargs: Any,
    ) -> None:
        width, degree = config.hidden_size, pg_collection.tp.size()
        size = split.vocab_slice_size(width, degree)
        builder = ModuleSpec(uneven_columns(submodules.eh_proj), params={"spans": [(0, size)]})
        submodules = dataclasses.replace(submodules, eh_proj=builder)
        super().__init__(config, submodules, pg_collection=pg_collection, **kwargs)

        start, stop = split.vocab_span(width, degree, pg_collection.tp.rank())
        mark_share(self.eh_proj.weight, [(start, stop)])
        self.eh_proj.weight.data[stop - start :].zero_()
        unquantize_unless_aligned(self.eh_proj, config, [size])
        if size * degree > width:
            hook = partial(_first_features, width)
            self.mtp_model_layer.register_forward_pre_hook(hook, with_kwargs=True)
