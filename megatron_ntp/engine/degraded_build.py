"""Has the trainer's own set-up make a degraded team's process groups and its uneven model."""

from collections.abc import Callable
from typing import Any

from megatron_ntp.compat.patches import handles
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.trainer import Settings
from megatron_ntp.layout.groups import RaggedRanks
from megatron_ntp.model.language_model import UNEVEN_MODELS, UnevenModel


class DegradedBuild:
    def __init__(self, generation: Generation, settings: Settings) -> None:
        self._generation, self._settings = generation, settings

    @handles("initialize_model_parallel")
    def initialize_model_parallel(
        self, stock: Callable[..., Any], tensor_model_parallel_size: int, *args: Any, **kwargs: Any
    ) -> Any:
        degrees = self._generation.team_degrees
        if self._settings.has_experts:
            kwargs.update(expert_tensor_parallel_size=1, expert_model_parallel_size=sum(degrees))
        else:
            kwargs.update(expert_tensor_parallel_size=degrees[0])
        return stock(degrees[0] if len(set(degrees)) == 1 else 1, *args, **kwargs)

    @handles("RankGenerator")
    def new_rank_generator(self, stock: Callable[..., Any], **sizes: Any) -> Any:
        if len(set(self._generation.team_degrees)) == 1 or sizes["ep"] > 1:
            return stock(**sizes)
        return RaggedRanks(self._generation.team_degrees, sizes["cp"], sizes["pp"])

    @handles("LanguageModule.__new__")
    def new_model(self, stock: Callable[[type], UnevenModel], requested: type) -> UnevenModel:
        generation, settings = self._generation, self._settings
        model = stock(UNEVEN_MODELS[requested])
        model.tokens = settings.seq_length // generation.topology.cp
        model.tokens *= settings.micro_batch_size if settings.packs_sequences else 1
        loads = (generation.fetch(f"loads{stage}") for stage in generation.healthy_stages)
        model.expert_loads = {layer: tokens for each in loads for layer, tokens in each.items()}
        model.build = generation.build
        return model
