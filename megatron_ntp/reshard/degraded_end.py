"""A degraded rank's end of the reshard group: it takes parameters in, and sends gradients.

Its DDP only accumulates. Where that would reduce a finished gradient, the gradient is marked as
ready, and a round is weighed and sent once all its gradients are.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from megatron.core.utils import unwrap_model

from megatron_ntp.compat.mcore import ddp
from megatron_ntp.layout.shards import ParamInfo
from megatron_ntp.layout.transfers import Box
from megatron_ntp.reshard.figures import Figure, Table
from megatron_ntp.reshard.group import (
    ROUNDS_IN_FLIGHT,
    DegradedRank,
    ReshardGroup,
    routes,
    shares_of,
    staging_memory,
)
from megatron_ntp.reshard.stage_group import StageGroup


class DegradedEnd(ReshardGroup):
    _IS_HEALTHY = False

    def __init__(
        self,
        stages: Sequence[StageGroup],
        chunks: ddp.Chunks,
        tp_rank: int,
        degree: int,
        may_hook: bool,
    ) -> None:
        self._me = DegradedRank(tp_rank, degree, shares_of(chunks))
        super().__init__(stages, chunks, may_hook)
        self._parameters_unpacked = len(self._parameter_rounds)
        largest = max(r.nbytes for r in self._parameter_rounds + self._gradient_rounds)
        slots = [staging_memory(largest) for _ in self._parameter_rounds[:ROUNDS_IN_FLIGHT]]
        for rounds in (self._parameter_rounds, self._gradient_rounds):
            for index, round_ in enumerate(rounds):
                round_.stage_in(slots[index % ROUNDS_IN_FLIGHT])
        ddp.instead_of_reducing(chunks, self.gradients_ready)

    def _pieces(
        self, stage: StageGroup, info: ParamInfo, gradients: bool
    ) -> Iterable[tuple[int, Box]]:
        for route in routes(stage.shards, info, gradients, self._me):
            yield info.grid.group_rank(route.owner), route.degraded

    def _restart_parameters(self) -> None:
        self._parameters_posted = self._parameters_unpacked = 0

    def _need_parameters(self, last_round: int, *hook_arguments: Any) -> None:
        rounds = self._parameter_rounds
        while True:
            # No further than has been sent: a receive that waits would hold up the GPU.
            free = min(
                self._parameters_unpacked + ROUNDS_IN_FLIGHT, self._rounds_to_post(last_round)
            )
            for round_ in rounds[self._parameters_posted : free]:
                round_.receive()
                self._parameters_posted += 1
            if self._parameters_unpacked > last_round:
                return
            rounds[self._parameters_unpacked].unpack(torch._foreach_copy_)
            self._parameters_unpacked += 1

    def _post_gradients(self, index: int) -> None:
        if index >= ROUNDS_IN_FLIGHT:
            self._gradient_rounds[index - ROUNDS_IN_FLIGHT].wait()
        self._gradient_rounds[index].send(self.gradient_weight)

    def finish_backward(self, figures: list[Figure], finalize: Callable[[], None]) -> None:
        ddp.check_gradients(self._chunks)
        self.gradients_ready()
        for round_ in self._gradient_rounds:
            round_.wait()
        for stage in reversed(self.stages):
            listed = stage.news.receive()
            own = [each for each in figures if stage.speaks_for_team or not each.is_in_each_stage]
            self._combine(stage, listed, own)
            # Megatron adds up the stages' figures, so each goes only to the last that has it.
            given = {name for names in listed for name, _ in names}
            figures = [each for each in figures if each.is_in_each_stage or each.name not in given]

    def _reduce_table(self, table: Table, reduce: Callable[[torch.Tensor], object]) -> None:
        table.fill(unwrap_model(self._chunks[0]).padding.share_of_real_tokens(self._me.tp_rank))
        reduce(table.values)
