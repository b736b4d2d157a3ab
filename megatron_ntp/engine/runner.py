"""Takes a rank's share of a step through Megatron's schedule, on a healthy or a degraded team."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.utils import get_model_config, unwrap_model

from megatron_ntp.compat.mcore import ddp, routers, te_state
from megatron_ntp.engine import scheduling
from megatron_ntp.engine.assignment import Assigner
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.speed import SpeedMeter
from megatron_ntp.engine.trainer import Data, ForwardStep, Loop, LossFunction, Report, Schedule
from megatron_ntp.engine.trial import Trials
from megatron_ntp.errors import RepeatStep, UserError
from megatron_ntp.layout.batch import Microbatch, Share, TeamSamples
from megatron_ntp.reshard import figures
from megatron_ntp.reshard.balance import GlobalBalance, balances_globally
from megatron_ntp.reshard.figures import Figure, Kind
from megatron_ntp.reshard.group import ReshardGroup

_STEPS_BETWEEN_LOOKS = 100


@dataclass
class Learnt:
    """What a process has learnt of the job, in any generation."""

    expert_loads: dict[int, list[float]]
    has_masked_tokens: bool = False
    in_step: tuple[int, TeamSamples] | None = None
    """The one that it is in, with its team's samples."""


class _Microbatches:
    """The script's forward step for one share: each microbatch with its size and its weight."""

    def __init__(
        self,
        runner: "Runner",
        share: Share,
        whole: ForwardStep,
        short: ForwardStep,
        undo: ExitStack,
    ) -> None:
        """Only `whole` microbatches are timed. `undo` is closed after the last backward pass."""
        self._runner, self._share, self._undo = runner, share, undo
        self._whole, self._short = whole, short
        self._rounds: Counter[int] = Counter()
        self.reports: list[Report] = []
        self.token_counts: list[torch.Tensor | None] = []

    def __call__(self, data: Data, chunk: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        runner, forward_step = self._runner, self._whole
        microbatch = self._share.microbatches[self._rounds[id(chunk)]]
        self._rounds[id(chunk)] += 1
        if runner.generation.is_degraded:
            unwrap_model(chunk).is_filler = not microbatch.weight
        if not microbatch.weight:
            forward_step = figures.unchanged(runner.trials.figures)(forward_step)
        elif microbatch.weight < 1:  # only a share's last one is short
            self._undo.enter_context(runner.loop.micro_batch_size(len(microbatch.samples)))
            self._undo.enter_context(te_state.without_tp_overlap(runner.chunks))
            forward_step = self._short
        output, loss_function = forward_step(data, chunk, *args, **kwargs)
        return output, partial(self._weigh, microbatch, loss_function)

    def _weigh(self, microbatch: Microbatch, loss_function: LossFunction, *args: Any) -> Any:
        loss, *tokens, report = loss_function(*args)
        if not microbatch.weight:
            loss, tokens, report = loss * 0, [each * 0 for each in tokens], _times(report, 0)
        elif microbatch.weight < 1 and not self._runner.is_per_token:
            loss = loss * microbatch.weight
        self.reports.append(report)
        self.token_counts.append(tokens[0] if tokens else None)
        return loss, *tokens, report


def _times(report: Report, factor: int) -> Report:
    return {name: value * factor for name, value in report.items()}


def _reported_sums(reports: list[Report]) -> Report:
    """Of the [sum, count] pairs. A single number is one rank's own, in stock too."""
    names = [name for name, value in reports[0].items() if value.numel() == 2] if reports else []
    return {n: torch.stack([each[n].view(2) for each in reports]).float().sum(0) for n in names}


def _require_pairs(report: Report) -> None:
    main = report.get("lm loss", next(iter(report.values()), None))
    if (main is not None and main.numel() != 2) or "_samples_seen" in report:
        raise UserError(
            "NTP needs the loss function to report its loss as a [sum, count] pair, as "
            "pretrain_gpt.py's does, and to leave the count of samples to Megatron: replicas with "
            "different shares of the batch cannot average for themselves"
        )


class Runner:
    def __init__(
        self, generation: Generation, loop: Loop, assigner: Assigner, trials: Trials, learnt: Learnt
    ) -> None:
        self.generation, self.loop, self.trials = generation, loop, trials
        self._assigner, self._learnt, self.chunks = assigner, learnt, trials.chunks
        self._configs = scheduling.configs_of(self.chunks)
        self.is_per_token: bool = self._configs[0].calculate_per_token_loss
        self._replicas = generation.topology.dp // generation.topology.cp
        self._reshard: ReshardGroup | None = None
        self._speed: SpeedMeter | None = None
        self._balance: GlobalBalance | None = None
        if not assigner.is_stock and balances_globally(self._configs[0]):
            is_exact = assigner.policy == "exact"
            self._balance = GlobalBalance(self.chunks, self._replicas, is_exact, generation.cleanup)
            trials.balance = self._balance
        self._steps = 0

    def connect(self, reshard: ReshardGroup) -> None:
        """From the next step on, the degraded teams take part."""
        self._reshard = reshard
        self._speed = SpeedMeter(self._assigner, reshard, self.loop.settings.plans_passes)

    def train(
        self, schedule: Schedule, share: Share, after_backward: Callable[[], None], **options: Any
    ) -> list[Report]:
        """`options` are the schedule's, as stock gives them."""
        nominal, rounds = options["num_microbatches"], len(share.microbatches)
        config, forward_step = get_model_config(self.chunks[0]), options["forward_step_func"]
        changes: dict[str, Any] = {}
        if not self._assigner.is_stock or self.generation.build.chunks:
            changes = scheduling.options_for(rounds, self._assigner.granularity)
        if not (self._assigner.is_stock or self.is_per_token):
            scale = scheduling.scaling_like_stock(config.grad_scale_func, rounds / nominal)
            changes["grad_scale_func"] = scale
            self._weigh_gradients(self._assigner.gradient_weight(nominal, share))
        if self._reshard and self.generation.layout.has_two_cuts:
            changes["grad_sync_func"] = None  # it would put off a stage's turn in the model's order
        if self.generation.is_degraded:
            options |= scheduling.shapes_between_stages(self.chunks, self.loop.settings)
        if self._reshard:
            self._reshard.begin_step()
        if self._balance and self._balance.is_exact:
            options["data_iterator"] = self._count_tokens(
                share, forward_step, options["data_iterator"]
            )
        finalize, theirs = config.finalize_model_grads_func, dict[str, torch.Tensor]()

        def finish_backward(model: Any, tokens: torch.Tensor | None = None, **rest: Any) -> None:
            after_backward()
            self._look_at_losses(share, microbatches)
            if not self._reshard:
                return finalize(model, tokens, **rest)
            sums = _reported_sums(microbatches.reports)
            theirs.update(sums if self.generation.is_degraded else _times(sums, 0))
            listed = [Figure(f"reported {name}", theirs[name], Kind.WHOLE) for name in theirs]
            listed += [] if tokens is None else [Figure("tokens", tokens, Kind.WHOLE)]
            listed += self.trials.figures()
            self._reshard.finish_backward(listed, partial(finalize, model, tokens, **rest))

        with ExitStack() as undo:
            changes["finalize_model_grads_func"] = finish_backward
            undo.enter_context(scheduling.overriding(self._configs, **changes))
            timed = self._speed.timed(forward_step) if self._speed else forward_step
            microbatches = _Microbatches(self, share, timed, forward_step, undo)
            options |= {"forward_step_func": microbatches, "num_microbatches": rounds}
            reports = schedule(**options)
        self._end_step(nominal, share)
        if theirs and not self.generation.is_degraded:
            # One more microbatch, which leaves the mean of each single number as it is.
            singles = reports[0].keys() - theirs.keys()
            means = {n: torch.stack([each[n].view(1) for each in reports]).mean(0) for n in singles}
            reports.append(means | theirs)
        return reports

    def evaluate(self, schedule: Schedule, **options: Any) -> list[Report]:
        share = self._assigner.evaluation_share(options["num_microbatches"], size=1)
        rounds = len(share.microbatches)
        changes = scheduling.options_for(rounds, self._assigner.granularity)
        with scheduling.overriding(self._configs, **changes):
            return schedule(**options | {"num_microbatches": rounds})

    def _weigh_gradients(self, weight: float) -> None:
        if self._reshard and self.generation.is_degraded:
            self._reshard.gradient_weight = weight
        else:
            ddp.weigh_gradients(self.chunks, weight)

    def _count_tokens(self, share: Share, forward_step: ForwardStep, data: Data) -> Data:
        """For global load balancing. Returns the step's data, with what this has drawn put back."""
        assert self._balance
        drawn: dict[int, list[Any]] = {}

        def noting(batches: Iterator[Any]) -> Iterator[Any]:
            for batch in iter(partial(next, batches), None):
                drawn.setdefault(id(batches), []).append(batch)
                yield copy.deepcopy(batch)

        def again(batches: Iterator[Any]) -> Iterator[Any]:
            yield from drawn.pop(id(batches), [])
            yield from iter(partial(next, batches), None)

        with self._balance.counting(share, self.trials.real_tokens, self._reshard):
            rounds = len(share.microbatches)
            self.trials.forward(forward_step, scheduling.map_data(noting, data), rounds)
        return scheduling.map_data(again, data)

    def _look_at_losses(self, share: Share, microbatches: _Microbatches) -> None:
        """A step that is regrouped has stock's gradient only if no token is masked."""
        is_due, self._steps = self._steps % _STEPS_BETWEEN_LOOKS == 0, self._steps + 1
        if is_due and microbatches.reports:
            _require_pairs(microbatches.reports[0])
        settings = self.loop.settings
        if (
            settings.microbatch_parts == 1
            or self.is_per_token
            or not (is_due or share.is_regrouped)
        ):
            return
        length = settings.seq_length // self.generation.topology.cp
        full = [len(each.samples) * length for each in share.microbatches if each.weight]
        counts = [count for count in microbatches.token_counts if count is not None]
        if not counts or torch.stack(counts).flatten().tolist()[: len(full)] != full:
            self._learnt.has_masked_tokens = True
            if share.is_regrouped:
                raise RepeatStep("some tokens are masked, so microbatches must stay whole")

    def _end_step(self, nominal: int, share: Share) -> None:
        if self._assigner.is_stock:
            return
        if self._balance:
            self._balance.end_step(self._reshard)
        if self.generation.is_degraded:  # the healthy ranks have its figures now
            for figure in self.trials.figures():
                figure.values.data.zero_()
            routers.forget_step(self.chunks)
            te_state.forget_logits(self.chunks)
        else:
            healthy = len(self.generation.layout.healthy) // self.generation.topology.cp
            figures.correct_means(
                self.trials.figures(), nominal / share.total, healthy, self._replicas
            )
        if self._speed:
            self._speed.step_ended(self.loop.iteration() + 1)
