"""What healthy and degraded ranks do alike, which is the order of a step. These are the `Hooks`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig

from megatron_ntp import device
from megatron_ntp.compat import patches
from megatron_ntp.compat.comm import groups
from megatron_ntp.config import NtpConfig
from megatron_ntp.engine import scheduling
from megatron_ntp.engine.assignment import Assigner
from megatron_ntp.engine.divergence import Divergence
from megatron_ntp.engine.drills import Drills
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.lockstep import LockstepGuard
from megatron_ntp.engine.readings import Readings, reading_of
from megatron_ntp.engine.retained import RetainedState
from megatron_ntp.engine.runner import Learnt, Runner
from megatron_ntp.engine.trainer import (
    Built,
    Data,
    ForwardStep,
    Loop,
    LoopState,
    ModelBuilder,
    Report,
    Schedule,
    StepOutcome,
)
from megatron_ntp.engine.trial import Trials
from megatron_ntp.engine.verification import Verifier, steps_between_checks
from megatron_ntp.health.gpu_watch import GpuWatch
from megatron_ntp.health.pauses import Pauses
from megatron_ntp.health.storage_waits import StorageWaits
from megatron_ntp.model.fp8 import has_delayed_scaling
from megatron_ntp.protocol.messages import Replay, Replayed
from megatron_ntp.reshard.group import ReshardGroup
from megatron_ntp.snapshots.scales import Fp8Scales

# Megatron adds up to a few thousand to a seed, for the stage and the TP rank.
_SEEDS_PER_STEP = 10_007
_SEED_LIMIT = 2**31 - 2**20


@dataclass(frozen=True)
class Process:
    """What a rank has for as long as it lives."""

    config: NtpConfig
    drills: Drills
    gpu_watch: GpuWatch
    storage_waits: StorageWaits
    pauses: Pauses
    retained: RetainedState
    learnt: Learnt
    report_error: Callable[[BaseException], None]


class StepNews(NamedTuple):
    """What the healthy ranks have at a step's start, and a degraded rank takes over."""

    loop: LoopState
    optimizer: dict[str, Any]
    scheduler: dict[str, Any]
    expert_biases: dict[str, Any]


class Role:
    built: Built
    trials: Trials

    def __init__(self, generation: Generation, loop: Loop, process: Process) -> None:
        self.generation, self.loop, self.process = generation, loop, process
        self.assigner = Assigner(generation, loop.settings, process.config.batch_policy)
        self.readings = Readings(generation)
        generation.cleanup.enter_context(patches.handled_by(self.readings))
        self._guard = LockstepGuard(generation, self.assigner.is_stock)
        self.scales: Fp8Scales | None = None
        """A healthy rank's, under delayed scaling."""
        self.reshard: ReshardGroup | None = None
        self._has_begun_step = self.is_in_step = False
        self._steps_together = 0
        """That healthy and degraded teams have taken in this generation."""

    # Set-up.

    def set_up_tp_overlap(self, set_up: Callable[[], None]) -> None:
        self.process.retained.set_up_tp_overlap(set_up)

    def begin_model(self) -> None:
        self.process.retained.begin_model()

    def model_builder(self, build: ModelBuilder) -> ModelBuilder:
        return self.process.retained.modules.builder(build)

    def build_optimizer(
        self, config: OptimizerConfig, build: Callable[[], MegatronOptimizer]
    ) -> MegatronOptimizer:
        return build()

    def model_is_ready(self, built: Built) -> None:
        generation, retained = self.generation, self.process.retained
        self.built = built
        retained.model_is_ready(built.chunks)
        self.trials = Trials(generation, self.loop, self.assigner, self.built, retained.graphs)
        self._runner = Runner(
            generation, self.loop, self.assigner, self.trials, self.process.learnt
        )

    def fire_recovery_drill(self) -> None:
        resume = self.generation.resume
        self.process.drills.fire("recovery", resume.iteration + 1 if resume else 0)

    def keep_amaxes_in_team(self) -> None:
        """TE reduces them in each microbatch, of which replicas now have unequal numbers."""
        if has_delayed_scaling(self.built.chunks[0].config) and not self.assigner.is_stock:
            for config in scheduling.configs_of_layers(self.built.chunks):
                config.tp_only_amax_red = True

    def reseed(self) -> None:
        """Fresh dropout masks, which differ between ranks just where stock's do."""
        seed = self.loop.settings.seed + _SEEDS_PER_STEP * (self.loop.iteration() + 1)
        self.loop.set_random_seed(1 + seed % _SEED_LIMIT)

    @contextmanager
    def training(self, forward_step: ForwardStep, data: Data) -> Iterator[None]:
        self.forward_step, self.data = forward_step, data
        with self.joining():
            yield

    def joining(self) -> AbstractContextManager[None]:
        """Around the loop over steps. Degraded teams join before it, or in `prepare_step`."""
        raise NotImplementedError

    def connect(self, reshard: ReshardGroup) -> None:
        self.reshard = reshard
        self.generation.cleanup.callback(reshard.close)
        self._runner.connect(reshard)
        self._verifier = Verifier(self.generation, self.trials, reshard)
        for stage in reshard.stages if has_delayed_scaling(self.built.chunks[0].config) else ():
            scales = self.scales or Fp8Scales(self.built.chunks, stage.shards)
            stage.largest(scales.table)
            scales.apply()

    # A step.

    def begin_step(self) -> None:
        if self._has_begun_step:
            return
        self._has_begun_step = True
        self._guard.step_begins()
        self.process.gpu_watch.between_steps()
        self.prepare_step()
        if self.reshard:
            self.exchange_news(self.reshard)
            if not self._steps_together and self.loop.settings.has_step_callbacks:
                self.reshard.pass_parameters()

    def prepare_step(self) -> None:
        """Before any dealings with the other kind of team."""

    def exchange_news(self, reshard: ReshardGroup) -> None:
        raise NotImplementedError

    def run_step(self, step: Callable[[], StepOutcome]) -> StepOutcome:
        self.begin_step()
        generation, number = self.generation, self.loop.iteration() + 1
        replay = generation.replay
        replay = replay if replay and replay.iteration == number else None
        if self.is_check_due() or replay:
            self.before_trial()
            if self.reshard:
                self._verifier.check(self.forward_step, self.data)
        if replay:
            self._replay(replay)
        samples = self.assigner.share(self.loop.microbatches(), number).of_team
        self.process.learnt.in_step = number, (samples := samples.after(self.loop.samples()))
        self.is_in_step = True
        with ExitStack() as stack:
            if number == generation.diverges_in:
                stack.enter_context(patches.handled_by(Divergence(not generation.is_degraded)))
            outcome = self.readings.measure(partial(self.take_step, step), number, samples)
        self.is_in_step, self.process.learnt.in_step = False, None
        if self.reshard:
            self._steps_together += 1
            # With an overlapped gather, no rank has the new weights before its next forward pass.
            is_gathered = not self.built.chunks[0].ddp_config.overlap_param_gather
            if self.loop.settings.has_step_callbacks and is_gathered:
                self.reshard.pass_parameters()
            self.reshard.end_step()
        self._has_begun_step = False
        return outcome

    def is_check_due(self) -> bool:
        if not self.reshard:
            return False
        if not self._steps_together:
            check = self.assigner.rounds_of_a_trial()
            check *= 1 if len(self.generation.layout.healthy_teams) > 1 else 2  # with the nudge
            step = self.loop.microbatches() + self.assigner.healthy_bubble
            has_graphs = bool(self.loop.settings.cuda_graphs)
            self._check_interval = steps_between_checks(check, step, has_graphs)
        return self._steps_together % self._check_interval == 0

    def before_trial(self) -> None:
        """Before a check or a replay."""

    def _replay(self, replay: Replay) -> None:
        """All teams take part, as a stock job's forward pass may communicate between them."""
        generation, aborter = self.generation, self.generation.aborter
        device.synchronize()
        has_weights, shared = not aborter.is_cut, aborter.shared_operations
        norm = self.trials.replay(self.forward_step, self.data, replay.samples)
        is_sound = not aborter.is_cut or (has_weights and aborter.shared_operations == shared)
        if generation.team == replay.witness and is_sound and not aborter.aborted:
            reading = reading_of(generation.link.rank, norm, self.trials.losses)
            generation.link.send(Replayed(generation.number, reading))

    def await_commit_before_drill(self) -> None:
        """So that a drill always costs the same."""
        iteration = self.loop.iteration()
        self.generation.wait_for_commit(iteration - iteration % self.generation.snapshot_interval)

    def take_step(self, step: Callable[[], StepOutcome]) -> StepOutcome:
        raise NotImplementedError

    def run_schedule(self, schedule: Schedule, **options: Any) -> list[Report]:
        if options["forward_only"]:
            return self._runner.evaluate(schedule, **options)
        nominal = options["num_microbatches"]
        share = self.assigner.share(nominal, self.loop.iteration() + 1)
        self.readings.weight = share.weight / nominal

        def after_backward() -> None:
            self._guard.stop_watching()
            self.after_backward()

        with self._guard.in_schedule():
            return self._runner.train(schedule, share, after_backward, **options)

    def after_backward(self) -> None:
        """Before the gradients are finalized."""

    @contextmanager
    def running_callback(self, name: str, is_once: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._guard.in_callback(name, is_once))
            if is_once and self.generation.follows_another:
                stack.enter_context(groups.without_barriers())  # the others will not come
            yield
