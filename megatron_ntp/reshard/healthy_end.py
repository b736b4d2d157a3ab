"""A healthy rank's end of the reshard group: it sends parameters, and takes gradients in.

The degraded ranks' gradients arrive while DDP reduces the healthy ranks' own. Each rank receives
only the elements that its optimizer owns, and adds them to `main_grad` after that reduction.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from megatron_ntp.compat.mcore import ddp, te_state
from megatron_ntp.layout.shards import ParamInfo, StageShards
from megatron_ntp.layout.transfers import Box
from megatron_ntp.reshard.figures import Contents, Figure, Table, contents
from megatron_ntp.reshard.group import (
    ROUNDS_IN_FLIGHT,
    DegradedRank,
    ReshardGroup,
    staging_memory,
)
from megatron_ntp.reshard.shards import view_of


class HealthyEnd(ReshardGroup):
    _IS_HEALTHY = True

    def __init__(
        self,
        group: dist.ProcessGroup,
        chunks: ddp.Chunks,
        shards: StageShards,
        degraded: list[DegradedRank],
        may_hook: bool,
    ) -> None:
        self._degraded = degraded
        self._figures: tuple[list[Contents], list[Figure]] = [], []
        super().__init__(group, chunks, shards, may_hook)
        for round_ in self._parameter_rounds + self._gradient_rounds:
            round_.stage_in(staging_memory(round_.nbytes))
        ddp.after_starting_each_reduction(chunks, self.gradients_ready)
        ddp.after_all_reductions(chunks, self._add_degraded_gradients)

    def _pieces(self, info: ParamInfo, gradients: bool) -> Iterable[tuple[int, Box]]:
        me = info.grid.owner_at(self._group.rank())
        if me and me.replica in self._shards.owning_replicas(info):
            for peer, degraded in enumerate(self._degraded, self._shards.group_size):
                for route in self._routes(info, gradients, degraded, me):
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

    def _need_parameters(self, last_round: int, *hook_arguments: Any) -> None:
        # In step with this rank's own forward: a send that waits for its peer holds up the GPU.
        for round_ in self._parameter_rounds[
            self._parameters_posted : last_round + ROUNDS_IN_FLIGHT
        ]:
            round_.send()
            self._parameters_posted += 1

    def _post_gradients(self, index: int) -> None:
        self._gradient_rounds[index].receive()

    def finish_backward(self, figures: list[Figure], finalize: Callable[[], None]) -> None:
        self.gradients_ready()
        # A layer may log a new figure at any time, so each step has a list of its own.
        listed = [contents(figures, of_largest) for of_largest in (False, True)]
        self.news.send(lambda: listed)
        self._figures = listed, figures
        finalize()

    def _reduce_table(self, table: Table, reduce: Callable[[torch.Tensor], object]) -> None:
        reduce(table.values)
        if self._group.rank() < self._chunks[0].tp_group.size():
            table.add_to_figures(is_first_rank=self._group.rank() == 0)

    def _add_degraded_gradients(self) -> None:
        """Within `finalize`: after DDP's reduction, and before anything uses a figure."""
        for round_ in self._parameter_rounds:
            round_.wait()
        for round_ in self._gradient_rounds:
            round_.unpack(torch._foreach_add_)
        self._combine(*self._figures)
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
