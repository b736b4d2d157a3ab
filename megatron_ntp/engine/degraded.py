"""A rank of a degraded team. It runs the trainer's own loop, in the healthy ranks' state."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
from megatron.core.utils import unwrap_model

from megatron_ntp import device
from megatron_ntp.compat import patches
from megatron_ntp.compat.comm import groups
from megatron_ntp.compat.mcore import ddp, routers
from megatron_ntp.compat.mcore.optimizer import restore_scheduler
from megatron_ntp.engine.degraded_build import DegradedBuild
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.remote_optimizer import RemoteOptimizer
from megatron_ntp.engine.role import Process, Role, StepNews
from megatron_ntp.engine.trainer import Built, Loop, Report, Schedule, StepOutcome
from megatron_ntp.engine.verification import Mismatch
from megatron_ntp.errors import GenerationAborted
from megatron_ntp.layout import coverage
from megatron_ntp.layout.cuts import original_of, part_of
from megatron_ntp.layout.shards import StageShards
from megatron_ntp.model.token_groups import TokenGroups
from megatron_ntp.protocol.messages import Warm
from megatron_ntp.reshard.degraded_end import DegradedEnd
from megatron_ntp.reshard.group import ReshardGroup, shares_of
from megatron_ntp.reshard.stage_group import StageGroup

_MADE_UP_WEIGHTS = 0.02


class DegradedRole(Role):
    def __init__(self, generation: Generation, loop: Loop, process: Process) -> None:
        super().__init__(generation, loop, process)
        generation.cleanup.enter_context(
            patches.handled_by(DegradedBuild(generation, loop.settings))
        )
        self._outcome: StepOutcome | None = None

    # Set-up.

    def build_optimizer(
        self, config: OptimizerConfig, build: Callable[[], MegatronOptimizer]
    ) -> MegatronOptimizer:
        return RemoteOptimizer(config, self._await_outcome)

    def model_is_ready(self, built: Built) -> None:
        super().model_is_ready(built)
        generation = self.generation
        self.fire_recovery_drill()
        ddp.stop_gathering_parameters(built.chunks)
        generation.publish(f"shares{generation.link.rank}", shares := shares_of(built.chunks))
        stages = generation.stages_met_in(generation.layout)
        shards, states = zip(*(generation.fetch(f"stage{stage}") for stage in stages), strict=True)
        self._shards = dict(zip(stages, map(StageShards.from_json, shards), strict=True))
        self.loop.load_state(states)
        self._require_whole_tensors(shares)
        self.keep_amaxes_in_team()
        parts = generation.layout.healthy_degree if self.loop.settings.sequence_parallel else 1
        token_groups = TokenGroups(unwrap_model(built.chunks[0]).padding, parts)
        generation.cleanup.enter_context(patches.handled_by(token_groups))

    def _require_whole_tensors(self, own: coverage.Shares) -> None:
        generation = self.generation
        tp_groups = [
            replica[generation.stage] for replica in generation.layout.teams[generation.team]
        ]
        if generation.link.rank != tp_groups[0][0]:
            return
        params = [param for shards in self._shards.values() for param in shards.params]
        if generation.build.chunks:
            parts = set(map(part_of, own))
            params = [param for param in params if part_of(param.name) in parts]
        if generation.cut.depth == 1:
            params = [p for p in params if p.name in own or original_of(p.name) == p.name]
        shares = [[generation.fetch(f"shares{rank}") for rank in group] for group in tp_groups]
        if flaw := coverage.first_flaw(params, shares):
            raise Mismatch(f"its ranks do not hold the whole model: {flaw}")

    @contextmanager
    def joining(self) -> Iterator[None]:
        generation = self.generation
        if generation.follows_another and self._can_rehearse():  # at a launch, all start cold
            self._rehearse()
        generation.link.send(Warm(generation.link.rank, generation.number))
        self.assigner.refine(generation.fetch("growth"))
        stages = [
            StageGroup(
                generation.form_group_of(n), self._shards[n], generation.speaks_for_team_in(n)
            )
            for n in generation.healthy_stages
        ]
        place, may_hook = (
            (generation.tp_rank, generation.degree),
            not self.loop.settings.cuda_graphs,
        )
        self.connect(DegradedEnd(stages, self.built.chunks, *place, may_hook))
        self.begin_step()
        self.reseed()
        self.assigner.admit(self.loop.iteration() + 1)
        self.loop.start_drawing_data()
        yield
        raise RuntimeError("a degraded team's loop has ended before the healthy teams' has")

    def _can_rehearse(self) -> bool:
        """The forward step may need what the script's callbacks have set."""
        if not self.loop.settings.has_step_callbacks:
            return True
        vote = torch.tensor(int(self.loop.has_run_callbacks), device=device.current())
        dist.all_reduce(vote, dist.ReduceOp.MIN)
        return bool(vote)

    def _rehearse(self) -> None:
        """A pass on made-up weights, which compiles the kernels and connects the team's groups."""
        for param in (param for chunk in self.built.chunks for param in chunk.parameters()):
            if self.loop.settings.has_experts:  # zeros would send all tokens to one of them
                param.data.normal_(std=_MADE_UP_WEIGHTS)
            else:
                param.data.zero_()
        microbatch = self.trials.sample_microbatch()
        with self.trials.one_microbatch(
            self.forward_step, self.data, microbatch, is_rehearsal=True
        ):
            device.synchronize()

    # A step.

    def exchange_news(self, reshard: ReshardGroup) -> None:
        """It waits here while the healthy ranks evaluate or save, and when they have finished."""
        chunks, optimizer, scheduler = self.built
        news = [*map(StepNews._make, self._hear_from_all(reshard))]
        self.loop.load_state([each.loop for each in news])
        restore_scheduler(scheduler, news[-1].scheduler)
        optimizer.follow(news[-1].optimizer)
        if theirs := {name: bias for each in news for name, bias in each.expert_biases.items()}:
            for name, bias in routers.expert_biases(chunks).items():
                bias.copy_(theirs[name])

    def _hear_from_all(self, reshard: ReshardGroup) -> list[Any]:
        """Each healthy stage's news, the nearest's last."""
        generation = self.generation
        news = [stage.news.receive() for stage in reshard.stages]
        news.append(news.pop(generation.healthy_stages.index(generation.nearest_stage)))
        return news

    def take_step(self, step: Callable[[], StepOutcome]) -> StepOutcome:
        drills, iteration = self.process.drills, self.loop.iteration()
        if drills.any_in(iteration + 1):
            self.await_commit_before_drill()
            if self.generation.is_over:
                raise GenerationAborted
        drills.fire("param-sync", iteration + 1)
        self._outcome = None
        step()
        return self._await_outcome()

    def run_schedule(self, schedule: Schedule, **options: Any) -> list[Report]:
        step = self.loop.iteration() + 1
        options["forward_step_func"] = self.process.drills.around(
            options["forward_step_func"], step
        )
        reports = super().run_schedule(schedule, **options)
        self.readings.take_final_norms(self.built.chunks)
        return reports

    def after_backward(self) -> None:
        self.process.drills.fire("grad-sync", self.loop.iteration() + 1)

    def _await_outcome(self) -> StepOutcome:
        assert self.reshard
        if self._outcome is None:
            self.process.drills.fire("optimizer", self.loop.iteration() + 1)
            self._outcome = StepOutcome(*self._hear_from_all(self.reshard)[-1])
        return self._outcome

    @contextmanager
    def running_callback(self, name: str, is_once: bool) -> Iterator[None]:
        """This rank is numbered after the healthy ones, so that it does no first rank's work."""
        generation, healthy = self.generation, self.generation.layout.healthy
        with super().running_callback(name, is_once), ExitStack() as stack:
            stack.enter_context(groups.numbered_from(len(generation.layout.healthy_ranks)))
            stack.callback(parallel_state.set_data_parallel_rank, None)
            dp_rank = len(healthy) // generation.topology.cp + generation.dp_rank
            parallel_state.set_data_parallel_rank(dp_rank)
            yield

    @contextmanager
    def saving(self, iteration: int) -> Iterator[None]:
        self.process.drills.fire("checkpoint", iteration)
        yield
