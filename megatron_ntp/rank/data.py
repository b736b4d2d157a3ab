"""Gives each replica its share of every step's samples, in stock Megatron's order."""

import copy
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron.training import get_args

from megatron_ntp.compat import release
from megatron_ntp.compat.data import LoaderWorkers
from megatron_ntp.compat.patches import handles
from megatron_ntp.layout import batch
from megatron_ntp.rank.datasets import Datasets
from megatron_ntp.rank.generation import Generation

_WORTH_A_NEW_DEAL = 0.03
"""A smaller change in a measured speed is taken for noise."""


class Dealer:
    """Megatron's own batch arithmetic stays at the nominal DP; this shares out its result."""

    def __init__(self, generation: Generation, virtual_stages: int | None, policy: str) -> None:
        layout, topology = generation.layout, generation.topology
        self._quantum = topology.pp if virtual_stages else 1
        self._bubble = (topology.pp - 1) / (virtual_stages or 1)
        self.team, self.teams, self._healthy = (
            generation.team,
            len(layout.teams),
            len(layout.healthy_teams),
        )
        self._dp_rank, self._policy = generation.dp_rank, policy
        self._dp_sizes = [len(team) // topology.cp for team in layout.teams]
        self._dp, self._cp = topology.dp // topology.cp, topology.cp
        self._shares: dict[tuple[int, bool, int], batch.Share] = {}
        self._speeds: dict[int, list[float]] = {}
        """By the first step that they hold for."""
        # Until it is measured, a team is as slow as its narrowest TP group.
        self.revise(0, [1 / min(len(replica[0]) for replica in team) for team in layout.teams])
        self.is_stock = len(layout.healthy) == topology.dp

    def revise(self, first_step: int, seconds: Sequence[float]) -> None:
        """Take the time that each team needs for a microbatch. Healthy teams count as equals."""
        usual = statistics.median(seconds[: self._healthy])
        speeds = [1.0] * self._healthy + [usual / each for each in seconds[self._healthy :]]
        before = self._speeds[max(self._speeds)] if self._speeds else [0.0] * self.teams
        if any(abs(1 - a / b) > _WORTH_A_NEW_DEAL for a, b in zip(before, speeds, strict=True)):
            self._speeds[first_step] = speeds

    def share(self, nominal: int, step: int | None) -> batch.Share:
        """In a step in which stock gives `nominal` to each rank; in an evaluation, if `None`."""
        since = 0 if step is None else next(s for s in reversed(self._speeds) if s <= step)
        if (key := (nominal, step is None, since)) not in self._shares:
            speeds = [
                batch.pace(speed, nominal, self._bubble) * dp_size / self._dp_sizes[0]
                for speed, dp_size in zip(self._speeds[since], self._dp_sizes, strict=True)
            ][: self._healthy if step is None else None]
            unit = self._dp_sizes[0] * self._quantum
            if step is not None and self._policy == "shrink":
                counts = batch.shrink(nominal * self._dp_sizes[0], speeds, unit)
            else:
                counts = batch.deal(nominal * self._dp, speeds, unit)
            dp_size = self._dp_sizes[self.team]
            self._shares[key] = batch.share_of(
                counts, self.team, dp_size, self._dp_rank, self._quantum
            )
        return self._shares[key]

    def gradient_weight(self, share: batch.Share) -> float:
        """Makes a rank's mean over its own microbatches its part of the mean over the batch."""
        return share.rounds / share.total / self._cp


class DealtSampler:
    """Stands in for `MegatronPretrainingSampler`. Its microbatches are the same, dealt unevenly."""

    def __init__(
        self, total: int, consumed: int, size: int, share: Callable[[int, int], batch.Share]
    ) -> None:
        """`share` takes the samples consumed, and the steps that this sampler has dealt."""
        self._total, self._consumed, self._size, self._share = total, consumed, size, share

    def __len__(self) -> int:
        return self._total

    def __iter__(self) -> Iterator[list[int]]:
        consumed = self._consumed
        for steps in itertools.count():
            share = self._share(consumed, steps)
            for round_ in range(share.rounds):
                start = consumed + (share.first + round_ % share.real) * self._size
                if start + self._size > self._total:
                    return
                yield list(range(start, start + self._size))
            consumed += share.total * self._size


class DataFeed:
    """Has one generation's data loaders draw what the dealer gives this rank."""

    def __init__(self, dealer: Dealer, is_degraded: bool, datasets: Datasets) -> None:
        self._dealer, self._is_degraded, self._datasets = dealer, is_degraded, datasets
        self._workers = LoaderWorkers()
        self._is_training_loader = False

    @handles("build_pretraining_data_loader")
    def build_pretraining_data_loader(
        self, stock: Callable[..., Any], dataset: Any, consumed_samples: int
    ) -> Any:
        self._is_training_loader = dataset is self._datasets.training_set
        if self._is_degraded and not self._is_training_loader:
            return None
        loader = stock(dataset, consumed_samples)
        self._workers.track(loader)
        return loader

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
        if self._dealer.is_stock:
            return stock(total_samples, consumed_samples, micro_batch_size, **kwargs)
        args, dealer, first_step = get_args(), self._dealer, release.iteration() + 1
        # A copy, because the loader's workers run ahead of training.
        calculator = copy.copy(release.batch_calculator())

        def in_training(consumed: int, steps: int) -> batch.Share:
            calculator.update(consumed, consistency_check=False)
            return dealer.share(calculator.get(), first_step + steps)

        def in_evaluation(consumed: int, steps: int) -> batch.Share:
            nominal = args.eval_global_batch_size // (micro_batch_size * args.data_parallel_size)
            return dealer.share(nominal, None)

        share = in_training if self._is_training_loader else in_evaluation
        return DealtSampler(total_samples, consumed_samples, micro_batch_size, share)
