"""A rank of a healthy team: stock training, plus snapshots and its end of any reshard group."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
from megatron.core.utils import unwrap_model

from megatron_ntp.compat import patches
from megatron_ntp.compat.comm import ride_out
from megatron_ntp.compat.mcore import ddp, routers
from megatron_ntp.compat.mcore.optimizer import before_step, sole_owners
from megatron_ntp.engine import remote_optimizer, scheduling
from megatron_ntp.engine.expert_loads import measuring_loads
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.halt import Halt
from megatron_ntp.engine.mirroring import Mirroring
from megatron_ntp.engine.role import Process, Role, StepNews
from megatron_ntp.engine.trainer import Built, Loop, Report, Schedule, StepOutcome
from megatron_ntp.errors import UnknownLoop
from megatron_ntp.model.audit import audit
from megatron_ntp.model.fp8 import has_delayed_scaling
from megatron_ntp.protocol.messages import ExitSignal, Restored, StepStarted, Warm
from megatron_ntp.reshard import shards
from megatron_ntp.reshard.group import DegradedRank, ReshardGroup
from megatron_ntp.reshard.healthy_end import HealthyEnd
from megatron_ntp.reshard.stage_group import StageGroup
from megatron_ntp.snapshots.scales import Fp8Scales
from megatron_ntp.snapshots.settings import OptimizerSettings
from megatron_ntp.snapshots.state import TrainingState

_STEPS_BETWEEN_LOADS = 100


class HealthyRole(Role):
    def __init__(self, generation: Generation, loop: Loop, process: Process, halt: Halt) -> None:
        super().__init__(generation, loop, process)
        self._halt, halt.silence = halt, loop.silence
        generation.cleanup.enter_context(patches.handled_by(halt))
        self._restored: Restored | None = None
        self._joining_step: int | None = None
        self._began_joining: float | None = None
        self._has_gradients = False
        self._has_microbatches_in_flight = generation.cut.depth > 1 or loop.settings.plans_passes

    # Set-up.

    def build_optimizer(
        self, config: OptimizerConfig, build: Callable[[], MegatronOptimizer]
    ) -> MegatronOptimizer:
        self._optimizer_settings = OptimizerSettings(optimizer := build())
        return optimizer

    def begin_model(self) -> None:
        generation = self.generation
        generation.end_phase("groups")
        if generation.group_rank == 0:
            generation.publish(f"loads{generation.stage}", self.process.learnt.expert_loads)
        super().begin_model()

    def model_is_ready(self, built: Built) -> None:
        super().model_is_ready(built)
        generation, process = self.generation, self.process
        for chunk in built.chunks:
            audit(unwrap_model(chunk))
        self._state = TrainingState(*built, self._optimizer_settings)
        self.readings.watch_reductions(built.chunks)
        self.shards = shards.describe(built.chunks, sole_owners(built.optimizer))
        self.keep_amaxes_in_team()
        if has_delayed_scaling(built.chunks[0].config):
            self.scales = Fp8Scales(built.chunks, self.shards)
        self._mirroring = Mirroring(
            generation,
            self.loop,
            self._state,
            self.shards,
            self.scales,
            process.config,
            process.report_error,
        )
        before_step(built.optimizer, self._before_update)
        generation.end_phase("model")
        self.fire_recovery_drill()
        self._restore()
        generation.end_phase("restore")

    def _restore(self) -> None:
        generation = self.generation
        if generation.resume:
            self._restored = self._mirroring.restore(generation.resume, self._brief_degraded_teams)
            self.reseed()
        else:
            self._restored = Restored("checkpoint" if self.loop.iteration() else None, 0)
        if generation.any_team_has_retained and not self.assigner.is_stock:
            self.assigner.refine_if_all_agree()
        if generation.resume or not self.assigner.is_stock:
            self._mirroring.share_scales()
        if graphs := self.process.retained.graphs:
            graphs.plan_with(self._planning_capture)

    @contextmanager
    def _planning_capture(self) -> Iterator[int]:
        """CUDA graphs are captured for the microbatches of this rank's next step."""
        share = self.assigner.share(self.loop.microbatches(), self.loop.iteration() + 1)
        options = scheduling.options_for(len(share.microbatches), self.assigner.granularity)
        with scheduling.overriding(scheduling.configs_of(self.built.chunks), **options):
            yield len(share.microbatches)

    # The degraded teams' joining.

    @contextmanager
    def joining(self) -> Iterator[None]:
        self.generation.end_phase("data")
        are_warm = self.assigner.has_degraded_teams and self._await_degraded_teams()
        if are_warm:
            self._admit_in(self.loop.iteration() + 1)
        self.loop.start_drawing_data()
        if are_warm:
            self._open_reshard_group()
        with self._halt.riding_out(not self.loop.settings.has_other_teams_in_graphs):
            yield

    def _brief_degraded_teams(self) -> None:
        """They wait for this, so they find the datasets' index files already written.

        A job that resumes has those, and lets them warm up while it restores its tensors.
        """
        generation = self.generation
        if generation.group_rank == 0 and self.assigner.has_degraded_teams:
            briefing = self.shards.to_json(), self.loop.state()
            generation.publish(f"stage{generation.stage}", briefing)

    def _await_degraded_teams(self) -> bool:
        """Whether they are warm in time. If not, they join when a commit says that they are."""
        generation, link = self.generation, self.generation.link
        if not generation.resume:
            self._brief_degraded_teams()
        if dist.get_rank() == 0:
            warm = partial(link.latest_in, generation.number, Warm)
            link.wait(lambda: warm() or generation.is_over, generation.warm_up_wait)
            generation.publish("warm in time", warm() is not None)
        return generation.fetch("warm in time")

    def _admit_in(self, step: int) -> None:
        self._joining_step = step
        self.assigner.admit(step)

    def _join_late(self) -> None:
        self._began_joining = time.monotonic()
        if self.scales:
            self._mirroring.wait_until_copied()
            self.scales.capture()
        with ride_out.suspended(self.generation.aborter):
            self._open_reshard_group()

    def _open_reshard_group(self) -> None:
        generation = self.generation
        if dist.get_rank() == 0:
            generation.publish("growth", self.assigner.growth)
        degraded = [
            DegradedRank(tp_rank, len(group), generation.fetch(f"shares{rank}"))
            for group in generation.degraded_groups_in(generation.stage)
            for tp_rank, rank in enumerate(group)
        ]
        self._stage = StageGroup(generation.form_group_of(generation.stage), self.shards)
        may_hook = not self.loop.settings.cuda_graphs
        self.connect(HealthyEnd(self._stage, self.built.chunks, degraded, may_hook))

    # A step.

    def prepare_step(self) -> None:
        iteration = self.loop.iteration()
        self._mirroring.restore_generators()
        if self._mirroring.is_due(iteration):
            self._snapshot(iteration)
        self._halt.safe_point()
        if not self.reshard and self._joining_step == iteration + 1:
            self._join_late()

    def _snapshot(self, iteration: int) -> None:
        generation, commit = self.generation, self._mirroring.await_last_commit()
        if generation.is_over:
            return
        if commit:
            self.loop.log_scalars(commit.scalars, iteration)
            if commit.admits and self.assigner.has_degraded_teams and not self._joining_step:
                self._admit_in(self.assigner.first_undrawn_step(iteration))
            if commit.pause_next:
                self.loop.finish_saving()
        self._mirroring.start_snapshot(iteration)
        if commit and commit.pause_next:
            generation.link.wait(lambda: generation.is_over)

    def exchange_news(self, reshard: ReshardGroup) -> None:
        chunks, optimizer, scheduler = self.built
        self._stage.news.send(
            lambda: StepNews(
                self.loop.state(),
                remote_optimizer.describe(optimizer),
                scheduler.state_dict(),
                routers.expert_biases(chunks),
            )
        )

    def before_trial(self) -> None:
        self._tell_coordinator(StepStarted(self.generation.number, self.loop.iteration() + 1))
        ddp.gather_parameters(self.built.chunks, self.built.optimizer)

    def _tell_coordinator(self, report: StepStarted) -> None:
        if dist.get_rank() == len(self.generation.world) - 1:
            self.generation.link.send(report)

    def _report_start(self) -> None:
        generation = self.generation
        report = StepStarted(generation.number, self.loop.iteration() + 1, self._restored)
        report.without_degraded = self.assigner.has_degraded_teams and not self.reshard
        if self._restored:
            generation.end_phase("join")
            self._restored.phases = generation.phases
        if self._began_joining:
            report.joining_seconds = time.monotonic() - self._began_joining
        self._restored = self._began_joining = None
        self._tell_coordinator(report)

    def take_step(self, step: Callable[[], StepOutcome]) -> StepOutcome:
        if graphs := self.process.retained.graphs:
            graphs.before_step(self.built.chunks, self._has_microbatches_in_flight)
        self._report_start()
        self._mirroring.go_on()
        if self.process.drills.any_in(self.loop.iteration() + 1):
            self.await_commit_before_drill()
        with self._measuring_loads():
            outcome = step()
            self.process.pauses.await_word(self.generation.number)  # before the step is logged
            self._halt.safe_point()
        self._has_gradients = False
        if self.reshard:
            self._stage.news.send(lambda: outcome)
        if self.generation.link.latest(ExitSignal):
            self.loop.request_exit()
        return outcome

    def _measuring_loads(self) -> AbstractContextManager[None]:
        loads, settings = self.process.learnt.expert_loads, self.loop.settings
        is_due = not loads or self.loop.iteration() % _STEPS_BETWEEN_LOADS == 0
        # Megatron's own graphs are captured within a step, and would keep the counting.
        if is_due and settings.has_experts and settings.cuda_graphs != "local":
            return measuring_loads(self.built.chunks, loads)
        return nullcontext()

    def run_schedule(self, schedule: Schedule, **options: Any) -> list[Report]:
        halt, forward_step = self._halt, options["forward_step_func"]
        if options["forward_only"]:
            halt.safe_point()
        elif not self.is_in_step:
            raise UnknownLoop("it runs backward passes outside Megatron's train_step")

        def after_safe_point(*args: Any, **kwargs: Any) -> Any:
            halt.safe_point()
            return forward_step(*args, **kwargs)

        if not self._has_microbatches_in_flight:
            options["forward_step_func"] = after_safe_point
        reports = super().run_schedule(schedule, **options)
        if not options["forward_only"]:
            halt.safe_point()
        return reports

    def after_backward(self) -> None:
        self._halt.safe_point()
        self._has_gradients = True
        if self._state.has_expert_biases:
            self._mirroring.wait_until_copied()  # they change as the gradients are finalized

    def _before_update(self) -> None:
        if not self._has_gradients:
            raise UnknownLoop("its optimizer steps without Megatron's train_step and schedule")
        self._mirroring.wait_until_copied()

    @contextmanager
    def saving(self, iteration: int) -> Iterator[None]:
        self._mirroring.go_on()  # a save may wait for a commit
        with ride_out.suspended(self.generation.aborter), self.process.storage_waits.waiting():
            yield
