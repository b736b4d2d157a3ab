"""Has the trainer's dataloaders draw this rank's share of each step, in stock's order."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from megatron_ntp.compat.data import LoaderWorkers
from megatron_ntp.compat.mcore import trackers
from megatron_ntp.compat.patches import handles
from megatron_ntp.engine import samplers
from megatron_ntp.engine.assignment import Assigner
from megatron_ntp.layout import batch
from megatron_ntp.trainers.common.launch import Launch


class _HeldBack:
    """A training loader that draws nothing until it is known which teams take the next step."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._batches: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def start(self) -> None:
        self._batches = iter(self._build())


class DataFeed:
    """Has one generation's data loaders draw what the assigner gives this rank."""

    def __init__(self, assigner: Assigner, is_degraded: bool, launch: Launch) -> None:
        self.assigner, self._is_degraded, self._datasets = assigner, is_degraded, launch.datasets
        self._args, self._state = launch.args, launch.state
        self._held_back: list[_HeldBack] = []
        self._workers = LoaderWorkers()
        self._is_training_loader = False
        self._build_training_loader: Callable[[], Any] | None = None

    @handles("build_pretraining_data_loader")
    def build_pretraining_data_loader(
        self,
        stock: Callable[..., Any],
        dataset: Any,
        consumed_samples: int,
        *rest: Any,
        **kwargs: Any,
    ) -> Any:
        is_for_training = dataset is not None and dataset is self._datasets.training_set
        offset = consumed_samples - self._state.consumed_samples()

        def build() -> Any:
            self._is_training_loader = is_for_training
            loader = stock(dataset, self._state.consumed_samples() + offset, *rest, **kwargs)
            self._workers.track(loader)
            return loader

        if is_for_training and not self._build_training_loader:
            self._build_training_loader = build
        if is_for_training and self.assigner.has_degraded_teams:
            self._held_back.append(_HeldBack(build))
            return self._held_back[-1]
        return None if self._is_degraded else build()

    def read_microbatch(self, first: int) -> Any:
        if not self._build_training_loader:
            return None
        loader, order = self._direct_reader
        indices = order(first, self._args.micro_batch_size)
        return loader.collate_fn([loader.dataset[index] for index in indices or ()])

    @cached_property
    def _direct_reader(self) -> tuple[Any, samplers.Order]:
        """A loader that is never started, and the order in which the others draw."""
        assert self._build_training_loader
        args, total = self._args, len((loader := self._build_training_loader()).dataset)
        if args.dataloader_type != "cyclic":
            return loader, samplers.wrapping_around(total)
        replicas = args.data_parallel_size
        return loader, samplers.in_shuffled_epochs(total, args.micro_batch_size, replicas)

    def start(self) -> None:
        for loader in self._held_back:
            loader.start()

    def close(self) -> None:
        self._workers.shut_down()

    @handles("MegatronPretrainingSampler")
    def new_sampler(
        self,
        stock: Callable[..., Any],
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        **kwargs: Any,
    ) -> Any:
        makes_up = self._is_training_loader and self.assigner.policy == "auto"
        if self.assigner.is_stock and not makes_up:
            return stock(total_samples, consumed_samples, micro_batch_size, **kwargs)
        order = samplers.wrapping_around if makes_up else samplers.in_one_pass
        sizes = total_samples, consumed_samples, micro_batch_size
        return self._share_sampler(*sizes, order(total_samples))

    @handles("MegatronPretrainingRandomSampler")
    def new_cyclic_sampler(
        self,
        stock: Callable[..., Any],
        dataset: Any,
        total_samples: int,
        consumed_samples: int,
        micro_batch_size: int,
        **kwargs: Any,
    ) -> Any:
        sizes = total_samples, consumed_samples, micro_batch_size
        if self.assigner.is_stock:
            return stock(dataset, *sizes, **kwargs)
        replicas = self._args.data_parallel_size
        order = samplers.in_shuffled_epochs(total_samples, micro_batch_size, replicas)
        return self._share_sampler(*sizes, order)

    def _share_sampler(
        self, total: int, consumed: int, micro_batch_size: int, order: samplers.Order
    ) -> samplers.ShareSampler:
        args, assigner, first_step = self._args, self.assigner, self._state.iteration() + 1
        # A copy, because the loader's workers run ahead of training.
        calculator = copy.copy(trackers.batch_calculator())

        def in_training(consumed: int, steps: int) -> batch.Share:
            calculator.update(consumed, consistency_check=False)
            return assigner.share(calculator.get(), first_step + steps)

        def in_evaluation(consumed: int, steps: int) -> batch.Share:
            nominal = args.eval_global_batch_size // (micro_batch_size * args.data_parallel_size)
            return assigner.evaluation_share(nominal, micro_batch_size)

        share = in_training if self._is_training_loader else in_evaluation
        return samplers.ShareSampler(total, consumed, micro_batch_size, share, order)
