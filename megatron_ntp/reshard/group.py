"""The reshard group: one process group that joins a pipeline stage's healthy and degraded ranks.

A gradient leaves in `degraded_end.py`, travels in one of the rounds that this file plans, and is
added to the optimizer's input in `healthy_end.py`. Parameters take the same routes backwards.

In each step, every member issues the same operations in the same order: the healthy ranks' news,
parameter rounds in forward order, gradient rounds in backward order, the sum of the step's figures,
and news of its outcome. A round is a message between each pair that shares elements. All views are
made once, so a step only packs, posts and unpacks.

A degraded rank that waits for a round may hold up its whole team, so all of them must post each
round at the same point of the model. That is why rounds follow parameters and not that rank's
buckets, which end elsewhere on each rank, and why experts go with their layer's router.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model

from megatron_ntp import device
from megatron_ntp.compat.comm import groups
from megatron_ntp.compat.mcore.ddp import Chunks
from megatron_ntp.layout.coverage import Shares
from megatron_ntp.layout.shards import Owner, ParamInfo, Route, StageShards
from megatron_ntp.layout.transfers import Box
from megatron_ntp.reshard.exchange import Exchange
from megatron_ntp.reshard.figures import Contents, Figure, Table
from megatron_ntp.reshard.news import News
from megatron_ntp.reshard.shards import named_parameters, stands_for, view_of

ROUND_ELEMENTS = 32 * 2**20
ROUNDS_IN_FLIGHT = 3
"""A degraded rank stages only this many rounds at a time, which bounds its extra memory."""


class DegradedRank(NamedTuple):
    tp_rank: int
    degree: int
    shares: Shares


def shares_of(chunks: Chunks) -> Shares:
    params = named_parameters(chunks).items()
    return {name: getattr(param, "ntp_spans", None) for name, param in params}


def staging_memory(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device.current())


class ReshardGroup:
    """What both ends share. The healthy ranks have the first group ranks."""

    _IS_HEALTHY: bool
    gradient_weight = 1.0
    """By which a degraded rank multiplies what it sends."""

    def __init__(
        self, group: dist.ProcessGroup, chunks: Chunks, shards: StageShards, may_hook: bool
    ) -> None:
        """`may_hook` is false if the healthy ranks' layers run as CUDA graphs."""
        self._group, self._chunks, self._shards = group, chunks, shards
        self._params = named_parameters(chunks)
        self._names = {param: name for name, param in self._params.items()}
        runs = shards.rounds(ROUND_ELEMENTS)
        trained = [run for run in runs if not run[0].is_frozen]  # the frozen ones come last
        self._gradient_rounds = [self._plan_round(run, gradients=True) for run in trained]
        self._parameter_rounds = [self._plan_round(run, gradients=False) for run in runs[::-1]]
        rounds = self._gradient_rounds + self._parameter_rounds
        self.news = News(group, shards.group_size)
        groups.connect(group, {peer for each in rounds for peer in each.peers} | {*self.news.peers})
        self._round_of: dict[str, int] = {}
        """For each parameter, the first gradient round that has it, or that it stands for."""
        self._round_names = []
        for index, run in enumerate(runs):
            names = {name for info in run for name in (info.name, stands_for(info.name))}
            with_gradients = {
                name for name in names if hasattr(self._params.get(name), "main_grad")
            }
            self._round_names.append(with_gradients)
            self._round_of.update(dict.fromkeys(names - self._round_of.keys(), index))
        self._overlaps_forward = may_hook and chunks[0].ddp_config.overlap_param_gather
        self._parameters_are_current = False
        self._ready: set[str] = set()
        self._parameters_posted = self._gradients_posted = len(runs)
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        if self._overlaps_forward:
            self._follow_forward(chunks)

    def _pieces(self, info: ParamInfo, gradients: bool) -> Iterable[tuple[int, Box]]:
        """The boxes of this rank's parameter that travel, each with its peer."""
        raise NotImplementedError

    def _need_parameters(self, last_round: int, *hook_arguments: Any) -> None:
        raise NotImplementedError

    def _post_gradients(self, index: int) -> None:
        raise NotImplementedError

    def _reduce_table(self, table: Table, reduce: Callable[[torch.Tensor], object]) -> None:
        raise NotImplementedError

    def _restart_parameters(self) -> None:
        self._parameters_posted = 0

    def finish_backward(self, figures: list[Figure], finalize: Callable[[], None]) -> None:
        """Leaves the healthy ranks with the whole job's gradients and figures.

        `finalize` is Megatron's reduction among the healthy ranks, which only they call.
        """
        raise NotImplementedError

    def _routes(
        self, info: ParamInfo, gradients: bool, degraded: DegradedRank, only: Owner | None = None
    ) -> Iterable[Route]:
        if info.is_expert and info.name not in degraded.shares:
            return ()
        if gradients:
            tp_ranks = self._shards.gradient_tp_ranks(info, degraded.tp_rank, degraded.degree)
        else:
            tp_ranks = self._shards.parameter_tp_ranks(info, degraded.tp_rank)
        return self._shards.routes(info, degraded.shares[info.name], tp_ranks, only)

    def _plan_round(self, run: list[ParamInfo], gradients: bool) -> Exchange:
        views, dtype = defaultdict(list), torch.float32  # a round may have only others' experts
        for info in (info for info in run if info.name in self._params):
            param = self._params[info.name]
            dtype = (param.main_grad if gradients else param).dtype
            for peer, box in self._pieces(info, gradients):
                view = view_of(param.main_grad, box) if gradients else self._weights(info, box)
                views[peer].append(view)
        return Exchange(self._group, views, dtype)

    def _weights(self, info: ParamInfo, box: Box) -> torch.Tensor:
        return view_of(self._params[info.name].data, box)

    def _follow_forward(self, chunks: Chunks) -> None:
        last = len(self._parameter_rounds) - 1
        hooked = set()
        for module in (module for chunk in chunks for module in unwrap_model(chunk).modules()):
            own = [self._round_of[self._names[p]] for p in module.parameters(recurse=False)]
            # A healthy rank only paces its sends by these hooks, so one for each round will do.
            if own and not (self._IS_HEALTHY and min(own) in hooked):
                hook = partial(self._need_parameters, last - min(own))
                self._hooks.append(module.register_forward_pre_hook(hook))
                hooked.add(min(own))

    def close(self) -> None:
        """The modules may outlive this group."""
        for hook in self._hooks:
            hook.remove()

    def begin_step(self) -> None:
        """Start the parameters on their way, unless they have just gone."""
        self._ready.clear()
        self._gradients_posted = 0
        if not self._parameters_are_current:
            self._restart_parameters()
            self._need_parameters(-1 if self._overlaps_forward else len(self._parameter_rounds) - 1)
        self._parameters_are_current = False

    def end_step(self) -> None:
        """A gloo transfer that outlasts PyTorch's profiler would write to its freed memory."""
        self.news.wait()
        for round_ in self._parameter_rounds:
            round_.wait()

    def finish_parameters(self) -> None:
        self._need_parameters(len(self._parameter_rounds) - 1)

    def pass_parameters(self) -> None:
        """All at once, outside a step."""
        self._restart_parameters()
        self.finish_parameters()

    def pass_and_compare_parameters(self) -> bool:
        """Just before a step. Returns whether the degraded ranks have what was sent."""
        self.pass_parameters()
        self._parameters_are_current = True
        checksum = torch.zeros(1, dtype=torch.int64, device=device.current())
        checksum += sum(round_.checksum() for round_ in self._parameter_rounds)
        return self.total(-checksum if self._IS_HEALTHY else checksum).item() % 2**32 == 0

    def gradients_ready(self, params: Iterable[torch.Tensor] | None = None) -> None:
        """Post every round that these gradients complete; with none given, all that are left."""
        self.finish_parameters()
        self._ready.update(self._params if params is None else (self._names[p] for p in params))
        # The last is kept back, so that no update uses gradients that their sender finds NaN in.
        for index in range(
            self._gradients_posted, len(self._gradient_rounds) - (params is not None)
        ):
            if not self._round_names[index] <= self._ready:
                break
            self._post_gradients(index)
            self._gradients_posted = index + 1

    def _combine(self, listed: list[Contents], figures: list[Figure]) -> None:
        for names, of_largest in zip(listed, (False, True), strict=True):
            if names:
                table = Table(names, figures, of_largest)
                self._reduce_table(table, self.largest if of_largest else self.total)

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the group of a small tensor, in place."""
        self._group.allreduce([tensor]).wait()
        return tensor

    def largest(self, tensor: torch.Tensor) -> torch.Tensor:
        self._group.allreduce([tensor], dist.ReduceOp.MAX).wait()
        return tensor
