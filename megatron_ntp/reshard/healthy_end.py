"""A healthy rank's end of the reshard group: it sends parameters, and takes gradients in.

The degraded ranks' gradients arrive while DDP reduces the healthy ranks' own. Each rank receives
only the elements that its optimizer owns, and adds them to `main_grad` after that reduction.

A step's messages take turns in one ring of memory. Where it is too small for them all, the oldest
are finished early to make room.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.compat.mcore import ddp, te_state
from megatron_ntp.layout import staging
from megatron_ntp.layout.shards import ParamInfo
from megatron_ntp.layout.transfers import Box
from megatron_ntp.reshard.figures import Figure, Table, contents
from megatron_ntp.reshard.group import DegradedRank, ReshardGroup, routes, staging_memory
from megatron_ntp.reshard.shards import view_of
from megatron_ntp.reshard.stage_group import StageGroup


class HealthyEnd(ReshardGroup):
    _IS_HEALTHY = True

    def __init__(
        self, stage: StageGroup, chunks: ddp.Chunks, degraded: list[DegradedRank], may_hook: bool
    ) -> None:
        self._stage, self._group, self._shards = stage, stage.group, stage.shards
        self._degraded = degraded
        self._figures: list[Figure] = []
        super().__init__([stage], chunks, may_hook)
        self._rounds = self._parameter_rounds + self._gradient_rounds
        self._rounds_done = len(self._rounds)
        self._lay_out_ring()
        ddp.after_starting_each_reduction(chunks, self.gradients_ready)
        ddp.after_all_reductions(chunks, self._add_degraded_gradients)

    def _lay_out_ring(self) -> None:
        sizes = [round_.nbytes for round_ in self._rounds]
        memory = staging_memory(staging.ring_size(sizes, staging.HEALTHY_STAGING_BYTES))
        self._places = staging.ring(sizes, len(memory))
        for round_, place in zip(self._rounds, self._places, strict=True):
            round_.stage_in(memory[place.offset :])
        wraps = torch.tensor(self._places[-1].follows, device=device.current())
        dist.all_reduce(wraps, dist.ReduceOp.MAX)
        self._all_have_room = not wraps.item()

    def _pieces(
        self, stage: StageGroup, info: ParamInfo, gradients: bool
    ) -> Iterable[tuple[int, Box]]:
        me = info.grid.owner_at(self._group.rank())
        if me and me.replica in self._shards.owning_replicas(info):
            for peer, degraded in enumerate(self._degraded, self._shards.group_size):
                for route in routes(self._shards, info, gradients, degraded, me):
                    yield peer, route.healthy

    def _weights(self, info: ParamInfo, box: Box) -> torch.Tensor:
        """A weight that is stored in fp8 leaves as the bf16 from which it was quantized.

        So do all, where they are gathered in the gradients' buffer and are stale until then.
        """
        param, config = self._params[info.name], self._chunks[0].ddp_config
        is_stale = config.reuse_grad_buf_for_mxfp8_param_ag and hasattr(param, "main_param")
        if not (is_stale or te_state.is_quantized(param)):
            return super()._weights(info, box)
        me = info.grid.owner_at(self._group.rank())
        assert me
        start, _ = self._shards.window(info, me.replica)
        return view_of(param.main_param.data, box._replace(offset=box.offset - start))

    def _finish_rounds(self, count: int) -> None:
        """So many of the step's first, whose memory is then free."""
        for index in range(self._rounds_done, count):
            if (gradients := index - len(self._parameter_rounds)) < 0:
                self._rounds[index].wait()
            else:
                params = (self._params[name] for name in self._gradient_names[gradients])
                ddp.finish_reductions(self._chunks, params)
                self._rounds[index].unpack(torch._foreach_add_)
            self._rounds_done = index + 1

    def _restart_parameters(self) -> None:
        self._finish_rounds(len(self._parameter_rounds))
        self._parameters_posted = self._rounds_done = 0

    def _need_parameters(self, last_round: int, *hook_arguments: Any) -> None:
        # In step with this rank's own forward: a send that waits for its peer holds up the GPU.
        for index in range(self._parameters_posted, self._rounds_to_post(last_round)):
            self._finish_rounds(self._places[index].follows)
            self._rounds[index].send()
            self._parameters_posted += 1

    def _post_gradients(self, index: int) -> None:
        self._finish_rounds(self._places[len(self._parameter_rounds) + index].follows)
        self._gradient_rounds[index].receive()

    def finish_backward(self, figures: list[Figure], finalize: Callable[[], None]) -> None:
        if self._all_have_room:  # if not, each round waits for its own reduction to begin
            self.gradients_ready()
        self._figures = figures
        finalize()

    def _reduce_table(self, table: Table, reduce: Callable[[torch.Tensor], object]) -> None:
        reduce(table.values)
        if self._group.rank() < self._chunks[0].tp_group.size():
            table.add_to_figures(is_first_rank=self._group.rank() == 0)

    def _add_degraded_gradients(self) -> None:
        """Within `finalize`: after DDP's reduction, and before anything uses a figure."""
        self.gradients_ready()
        # A layer may log a new figure at any time, so each step has a list of its own.
        listed = [contents(self._figures, of_largest) for of_largest in (False, True)]
        self._stage.news.send(lambda: listed)
        self._finish_rounds(len(self._rounds))
        self._combine(self._stage, listed, self._figures)
        if not self._chunks[0].ddp_config.use_distributed_optimizer:
            self._share_owned_parts()

    def _share_owned_parts(self) -> None:
        """Under plain DDP every rank needs the whole sum, and each has received only its part."""
        for bucket, group in ddp.buckets(self._chunks):
            grads = bucket.grad_data
            even = grads.numel() - grads.numel() % group.size()
            if even:
                mine = grads[:even].view(group.size(), -1)[group.rank()]
                dist.all_gather_into_tensor(grads[:even], mine, group=group)
            if even < grads.numel():
                dist.broadcast(grads[even:], group=group, group_src=group.size() - 1)
