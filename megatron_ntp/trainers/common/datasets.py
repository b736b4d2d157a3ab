"""Keeps datasets from one generation to the next, so that no recovery waits for their set-up.

Where only a TP group's first rank reads data, its second, which takes over from it, has the
datasets too. A process that joins later builds them while the others train.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_ntp import device
from megatron_ntp.compat.data import building_if
from megatron_ntp.compat.patches import handles

_TP_RANKS_WITH_DATA = 2


def _anyone(is_true: bool) -> bool:
    count = torch.tensor([is_true], dtype=torch.int, device=device.current())
    dist.all_reduce(count)
    return bool(count.item())


def _would_read_as_first_tp_rank(builder: Any) -> bool:
    parallel_state.set_tensor_model_parallel_rank(0)
    try:
        return builder.is_built_on_rank()
    finally:
        parallel_state.set_tensor_model_parallel_rank(None)


class Datasets:
    """Remembers what the script's provider and Megatron's builder have made, for the process."""

    def __init__(self, build: Callable[[], Any], place_of: Callable[..., tuple[Any, bool]]) -> None:
        """`place_of` takes the arguments of `build_train_valid_test_datasets`, which `build` calls.

        It returns all that the provider's answer depends on, and whether that has barriers.
        """
        self._build, self._place_of = build, place_of
        self._provided: dict[Any, Any] = {}
        self._built: dict[str, Any] = {}
        self._all_take_part = False
        self.training_set: Any = None

    def build_ahead(self) -> None:
        """Outside any world, once the job has written its index files."""
        # A provider that cannot do without a world is called again when there is one.
        with suppress(Exception):
            self._build()

    @handles("build_train_valid_test_datasets")
    def build_train_valid_test_datasets(
        self, stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not dist.is_initialized():
            return stock(*args, **kwargs)
        place, self._all_take_part = self._place_of(*args, **kwargs)
        lacks = place not in self._provided
        if _anyone(lacks) if self._all_take_part else lacks:
            self._provided[place] = stock(*args, **kwargs)
        self.training_set = self._provided[place][0]
        return self._provided[place]

    @handles("BlendedMegatronDatasetBuilder.build")
    def build(self, stock: Callable[[Any], Any], builder: Any) -> Any:
        """This is where a provider spends its time."""
        config = builder.config
        recipe = config.blend, config.blend_per_split, config.split, config.sequence_length
        key = repr((builder.cls, list(builder.sizes), *recipe))
        if not dist.is_initialized():
            return self._built.setdefault(key, stock(builder))
        if not self._all_take_part:
            return stock(builder)
        reads, lacks = builder.is_built_on_rank(), key not in self._built
        if _anyone(reads and lacks):
            is_next = parallel_state.get_tensor_model_parallel_rank() < _TP_RANKS_WITH_DATA
            builds = lacks and (reads or (is_next and _would_read_as_first_tp_rank(builder)))
            datasets = stock(building_if(builder, builds))
            if builds:
                self._built[key] = datasets
        return self._built[key] if reads else [None] * len(builder.sizes)
