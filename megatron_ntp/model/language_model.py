"""GPT and hybrids at any TP degree: uneven layers, and a padded vocabulary and sequence."""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer import TransformerConfig

from megatron_ntp import device
from megatron_ntp.compat.mcore.built_layers import default_hybrid_stack, limit_rotary_length
from megatron_ntp.features import table as features
from megatron_ntp.layout import split
from megatron_ntp.layout.cuts import PLAIN, Build
from megatron_ntp.model.configs import linked_configs, local_copy
from megatron_ntp.model.linear import mark_share
from megatron_ntp.model.moe import Loads
from megatron_ntp.model.padding import Padding
from megatron_ntp.model.spec import Target, uneven_spec


def config_at_degree(config: TransformerConfig, degree: int, expert_degree: int, ep: int) -> Any:
    """A copy of the config for a smaller team."""
    local = local_copy(config)
    local.tensor_model_parallel_size = degree
    local.expert_tensor_parallel_size, local.expert_model_parallel_size = expert_degree, ep
    local.sequence_parallel = config.sequence_parallel and degree > 1
    # Left unset, these follow the degree.
    local.tensor_parallel_num_weight_shards = local.tensor_parallel_num_sequence_shards = None
    local.expert_tensor_parallel_num_weight_shards = None
    return local


class UnevenModel(LanguageModule):
    """Its weights start undefined: they come from the healthy replicas."""

    tokens: int
    """See `Padding`. This and the next two are set before `__init__`, which scripts call."""
    expert_loads: Loads
    build: Build = PLAIN
    is_filler = False
    """Whether the next microbatch runs only to keep in lockstep, and must count for nothing."""

    def __init__(
        self, config: TransformerConfig, layers: Any, vocab_size: int, *args: Any, **kwargs: Any
    ) -> None:
        tp_group = parallel_state.get_tensor_model_parallel_group()
        degree = tp_group.size()
        original, config = (
            config,
            config_at_degree(
                config,
                degree,
                parallel_state.get_expert_tensor_parallel_world_size(),
                parallel_state.get_expert_model_parallel_world_size(),
            ),
        )
        config.perform_initialization = False
        features.set_options(features.degraded_options(self.build), config)
        self.padding = Padding.of(config, self.tokens)
        target = Target(config, tp_group, self.padding, self.expert_loads)
        spec = uneven_spec(layers, target)
        if predictions := kwargs.get("mtp_block_spec"):
            kwargs["mtp_block_spec"] = uneven_spec(predictions, target)
        padded_vocab = split.vocab_slice_size(vocab_size, degree) * degree
        super().__init__(config, spec, padded_vocab, *args, **kwargs)

        rows = split.vocab_span(vocab_size, degree, tp_group.rank())
        self._real_vocab_rows = rows[1] - rows[0]
        tables = [self.embedding.word_embeddings] if hasattr(self, "embedding") else []
        tables += [self.output_layer] if self.post_process else []
        for weight in (table.weight for table in tables if table.weight is not None):
            mark_share(weight, [rows])
            weight.data[self._real_vocab_rows :].zero_()
        if self.post_process:
            self.output_layer.register_forward_hook(partial(self._hide_padding, vocab_size))
        if self.padding.parts > 1 and hasattr(self, "rotary_pos_emb"):
            peers = config.context_parallel_size
            limit_rotary_length(self.rotary_pos_emb, lambda: self.padding.tokens * peers)
        if config.num_moe_experts:
            self.decoder.register_forward_pre_hook(self._hide_from_routers, with_kwargs=True)
            for layer in self.mtp.layers if self.mtp_process else ():
                hook = partial(self._hide_from_routers, is_given=True)
                layer.mtp_model_layer.register_forward_pre_hook(hook, with_kwargs=True)
        self._configs = linked_configs(original, self)

    def _hide_padding(
        self, vocab_size: int, layer: torch.nn.Module, inputs: object, outputs: tuple
    ) -> tuple | None:
        """Gathered logits lose their padding. A rank's own must stay as wide as its peers'."""
        logits, *rest = outputs
        if logits.size(-1) > layer.output_size_per_partition:
            return logits[..., :vocab_size].contiguous(), *rest
        # Its softmax is then zero, as is its gradient, so autograd need not know.
        logits.data[..., self._real_vocab_rows :] = torch.finfo(logits.dtype).min
        return None

    def _hide_from_routers(
        self, module: Any, args: Any, kwargs: dict[str, Any], is_given: bool = False
    ) -> None:
        """Masked tokens add nothing to the auxiliary losses, nor to the experts' token counts."""
        if self.padding.extra or self.is_filler:
            if is_given or self.pre_process:
                hidden = args[0] if args else kwargs["hidden_states"]
            else:
                hidden = module.input_tensor
            mine = self.padding.held_by(self.tp_group.rank() % self.padding.parts)
            positions = torch.arange(mine.start, mine.stop, device=device.current())
            is_hidden = positions >= (0 if self.is_filler else self.padding.tokens)
            kwargs["padding_mask"] = is_hidden.repeat(hidden.size(1), 1)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        *args: Any,
        labels: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        self._prepare(input_ids, labels, kwargs, is_plan=False)
        if not self.padding.extra:
            return super().forward(input_ids, position_ids, *args, labels=labels, **kwargs)
        input_ids, position_ids, labels = map(
            self.padding.add_to, (input_ids, position_ids, labels)
        )
        output = super().forward(input_ids, position_ids, *args, labels=labels, **kwargs)
        return output[:, : self.padding.tokens].clone() if self.post_process else output

    def build_schedule_plan(self, input_ids: torch.Tensor | None, *args: Any, **kwargs: Any) -> Any:
        """A plan runs the layers' parts by itself, past this model's `forward` and its hooks."""
        self._prepare(input_ids, kwargs.get("labels"), kwargs, is_plan=True)
        if self.padding.extra:
            raise RuntimeError("a team that overlaps its experts' exchanges cannot pad its tokens")
        return super().build_schedule_plan(input_ids, *args, **kwargs)

    def _prepare(
        self, tokens: Any, labels: torch.Tensor | None, kwargs: dict[str, Any], is_plan: bool
    ) -> None:
        for configs in self._configs:
            configs.spread_changes()
        self.padding.covers_all = is_plan and self.is_filler
        if tokens is not None and self.pre_process:
            self.padding.tokens = tokens.size(-1)
        if self.config.mtp_num_layers and labels is not None:
            kwargs["loss_mask"] = self._prediction_mask(kwargs.get("loss_mask"), labels)

    def _prediction_mask(self, mask: torch.Tensor | None, labels: torch.Tensor) -> Any:
        """The further predictions' losses go into backward inside the model, past the script."""
        mask = torch.ones_like(labels) if mask is None else mask
        return self.padding.add_to(mask * 0 if self.is_filler else mask)


class UnevenGPTModel(UnevenModel, GPTModel):
    def __init__(
        self, config: TransformerConfig, transformer_layer_spec: Any, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(config, transformer_layer_spec, *args, **kwargs)


class UnevenHybridModel(UnevenModel, HybridModel):
    def __init__(
        self, config: TransformerConfig, hybrid_stack_spec: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        stack = hybrid_stack_spec or default_hybrid_stack(config)
        super().__init__(config, stack, *args, **kwargs)


UNEVEN_MODELS: dict[type, type[UnevenModel]] = {
    GPTModel: UnevenGPTModel,
    HybridModel: UnevenHybridModel,
}
