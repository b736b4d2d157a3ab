"""A damaged team: it pulls parameters, runs Megatron's schedule, and pushes gradients."""

import gc
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config, unwrap_model
from megatron.training import get_args

from megatron_ntp.integration import losses, release
from megatron_ntp.integration.arguments import packs_sequences
from megatron_ntp.integration.pace import Pace
from megatron_ntp.integration.role import Role
from megatron_ntp.integration.routing import RouterTally
from megatron_ntp.model.gpt import UnevenGPTModel
from megatron_ntp.plan.groups import RaggedRanks
from megatron_ntp.plan.shards import StageShards
from megatron_ntp.sync import ddp
from megatron_ntp.sync.bridge import GuestBridge, shares_of


def _count_for_nothing(loss_func: Callable[..., Any], output: torch.Tensor) -> Any:
    *terms, report = loss_func(output)
    return *(term * 0 for term in terms), {name: pair * 0 for name, pair in report.items()}


def _with_fillers(forward_step: Callable[..., Any], real: int) -> Callable[..., Any]:
    """A rank with fewer microbatches than its team still has to serve its experts in each round."""
    rounds: Counter[Any] = Counter()

    def step(data: Any, chunk: Any, *args: Any, **kwargs: Any) -> Any:
        is_filler = unwrap_model(chunk).is_filler = rounds[chunk] >= real
        rounds[chunk] += 1
        output, loss_func = forward_step(data, chunk, *args, **kwargs)
        return output, partial(_count_for_nothing, loss_func) if is_filler else loss_func

    return step


class Guest(Role):
    def initialize_model_parallel(
        self, stock: Callable[..., Any], nominal_degree: int, *args: Any, **kwargs: Any
    ) -> Any:
        degrees = self.epoch.team_degrees
        if get_args().num_experts:
            kwargs.update(expert_tensor_parallel_size=1, expert_model_parallel_size=sum(degrees))
        else:
            kwargs.update(expert_tensor_parallel_size=degrees[0])
        return stock(degrees[0] if len(set(degrees)) == 1 else 1, *args, **kwargs)

    def RankGenerator(self, stock: Callable[..., Any], **sizes: Any) -> Any:
        if len(set(self.epoch.team_degrees)) == 1 or sizes["ep"] > 1:
            return stock(**sizes)
        return RaggedRanks(self.epoch.team_degrees, sizes["cp"], sizes["pp"])

    def new_model(self, stock: Callable[[type], Any], requested: type) -> Any:
        args, model = get_args(), stock(UnevenGPTModel)
        model.tokens = args.seq_length // args.context_parallel_size
        model.tokens *= args.micro_batch_size if packs_sequences(args) else 1
        loads = self.epoch.fetch(f"loads{self.epoch.stage}")
        model.expert_loads = {int(layer): tokens for layer, tokens in loads.items()}
        return model

    def get_megatron_optimizer(self, *args: Any, **kwargs: Any) -> None:
        return None

    get_optimizer_param_scheduler = get_megatron_optimizer

    def setup_model_and_optimizer(
        self, stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        built, epoch = stock(*args, **kwargs), self.epoch
        self.free_after_abort(built[0])
        self.fire_recovery_drill()
        epoch.publish(f"shares{epoch.link.rank}", shares_of(built[0]))
        release.set_progress(progress := epoch.fetch("progress"))
        self.reseed(progress["iteration"])
        return built

    def train(
        self,
        stock: Callable[..., Any],
        forward_step: Any,
        model: Any,
        optimizer: None,
        scheduler: None,
        data: Any,
        *args: Any,
        **kwargs: Any,
    ) -> NoReturn:
        """Runs until the epoch is aborted, which is also how a job's end reaches a guest."""
        epoch, config = self.epoch, get_model_config(model[0])
        shards = StageShards.from_json(epoch.fetch(f"shards{epoch.stage}"))
        self._bridge = GuestBridge(epoch.form_bridge(), model, shards, epoch.lane, epoch.degree)
        if scales := self.fp8_scales(model, shards):
            self._bridge.largest(scales.table)
            scales.apply(self.rounds_in_next_step())
        ddp.attach_guest(model, self._bridge)
        self._pace, self._padding = Pace(self.dealer, self._bridge), unwrap_model(model[0]).padding
        self._tally = RouterTally(model, self._bridge) if config.num_moe_experts else None
        config.finalize_model_grads_func = self._finish_backward
        if model[0].ddp_config.overlap_grad_reduce:
            no_sync = [chunk.no_sync for chunk in model]
            config.no_sync_func = no_sync if len(model) > 1 else no_sync[0]
        if get_args().manual_gc:
            gc.disable()
        while True:
            self.vitals.between_steps()
            self._run_step(forward_step, model, data, config)

    def _run_step(self, forward_step: Any, model: Any, data: Any, config: Any) -> None:
        epoch, args = self.epoch, get_args()
        iteration, nominal_microbatches, loss_scale = self._bridge.await_step()
        epoch.aborter.check()
        self._step = iteration + 1
        release.note_iteration(iteration)
        if self.drills.any_in(self._step):
            epoch.wait_for_commit(iteration - iteration % epoch.snapshot_interval)
        self.drills.fire("param-sync", self._step)
        share, cp = self.dealer.share(nominal_microbatches, self._step), epoch.topology.cp
        if not config.calculate_per_token_loss:
            self._bridge.gradient_scale = share.rounds / share.total / cp
        if config.num_moe_experts:
            forward_step = _with_fillers(forward_step, share.real)
        config.grad_scale_func = lambda loss: loss * loss_scale
        for chunk in model:
            chunk.zero_grad_buffer()
        reports = get_forward_backward_func()(
            forward_step_func=self.drills.around(self._pace.timed(forward_step), self._step),
            data_iterator=data,
            model=model,
            num_microbatches=share.rounds,
            seq_length=self._padding.padded * cp,
            micro_batch_size=1 if packs_sequences(args) else args.micro_batch_size,
            forward_only=False,
        )
        if reports:
            losses.to_hosts(self._bridge, reports, speaks_for_group=epoch.lane == 0)
        self._pace.step_ended(self._step)
        self.drills.fire("optimizer", self._step)
        if args.save and args.save_interval and self._step % args.save_interval == 0:
            self.drills.fire("checkpoint", self._step)
        if args.manual_gc and args.manual_gc_interval and self._step % args.manual_gc_interval == 0:
            gc.collect()

    def _finish_backward(self, model: Any, num_tokens: Any = None, **kwargs: Any) -> None:
        """In place of `finalize_model_grads`: the hosts do its sums, on everyone's gradients."""
        self.drills.fire("grad-sync", self._step)
        ddp.finish_guest_gradients(model, self._bridge)
        if self._tally:
            share = self._padding.share_of_real_tokens(self.epoch.lane)
            self._tally.send(share / self.epoch.topology.cp)
        if num_tokens is not None and parallel_state.is_pipeline_last_stage():
            self._bridge.total(num_tokens if self.epoch.lane == 0 else torch.zeros_like(num_tokens))
