"""A rank's dealings with the other kind of team, through the groups of the healthy stages.

A gradient leaves in `degraded_end.py`, travels in one of the rounds that this file plans, and is
added to the optimizer's input in `healthy_end.py`. Parameters take the same routes backwards.

In each step, every member issues the same operations in the same order: the healthy ranks' news,
parameter rounds in forward order, gradient rounds in backward order, the sum of the step's figures,
and news of its outcome. A round is a message between each pair that shares elements. All views are
made once, so a step only packs, posts and unpacks.

A degraded rank that waits for a round may hold up its whole team, so all of them must post each
round at the same point of the model. That is why rounds follow parameters and not that rank's
buckets, which end elsewhere on each rank, and why experts go with their layer's router. Every rank
takes its rounds in the model's order, so teams that are cut differently never wait in a circle.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core.utils import unwrap_model

from megatron_ntp import device
from megatron_ntp.compat.comm import groups
from megatron_ntp.compat.mcore.ddp import Chunks
from megatron_ntp.layout.coverage import Shares
from megatron_ntp.layout.cuts import part_of
from megatron_ntp.layout.shards import Owner, ParamInfo, Route, StageShards
from megatron_ntp.layout.transfers import Box
from megatron_ntp.reshard.exchange import Exchange
from megatron_ntp.reshard.figures import Contents, Figure, Table
from megatron_ntp.reshard.shards import named_parameters, stands_for, view_of
from megatron_ntp.reshard.stage_group import StageGroup

ROUND_ELEMENTS = 32 * 2**20
ROUNDS_IN_FLIGHT = 3
"""A degraded rank stages only this many rounds at a time, which bounds its extra memory."""


class DegradedRank(NamedTuple):
    tp_rank: int
    degree: int
    shares: Shares


class _Run(NamedTuple):
    """The parameters of one round."""

    stage: StageGroup
    params: list[ParamInfo]
    own_names: set[str]
    """Those of them that this rank has, and any that stand for them."""


def shares_of(chunks: Chunks) -> Shares:
    params = named_parameters(chunks).items()
    return {name: getattr(param, "ntp_spans", None) for name, param in params}


def staging_memory(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device.current())


def routes(
    shards: StageShards,
    info: ParamInfo,
    gradients: bool,
    degraded: DegradedRank,
    only: Owner | None = None,
) -> Iterable[Route]:
    if info.name not in degraded.shares:
        return ()
    if gradients:
        tp_ranks = shards.gradient_tp_ranks(info, degraded.tp_rank, degraded.degree)
    else:
        tp_ranks = shards.parameter_tp_ranks(info, degraded.tp_rank)
    return shards.routes(info, degraded.shares[info.name], tp_ranks, only)


class ReshardGroup:
    """What both ends share."""

    _IS_HEALTHY: bool
    gradient_weight = 1.0
    """By which a degraded rank multiplies what it sends."""

    def __init__(self, stages: Sequence[StageGroup], chunks: Chunks, may_hook: bool) -> None:
        """`may_hook` is false if the healthy ranks' layers run as CUDA graphs."""
        self.stages, self._chunks = stages, chunks
        self._params = named_parameters(chunks)
        self._names = {param: name for name, param in self._params.items()}
        backward = self._runs()
        forward, trained = backward[::-1], [r for r in backward if not r.params[0].is_frozen]
        self._gradient_rounds = [self._plan_round(run, gradients=True) for run in trained]
        self._parameter_rounds = [self._plan_round(run, gradients=False) for run in forward]
        for stage in stages:
            own = (r for r in self._gradient_rounds + self._parameter_rounds if r.stage is stage)
            groups.connect(
                stage.group, {p for each in own for p in each.peers} | {*stage.news.peers}
            )
        self._gradient_names = [
            {name for name in run.own_names if hasattr(self._params[name], "main_grad")}
            for run in trained
        ]
        self._chunk_ends = self._ends_of_chunks(forward)
        self._overlaps_forward = may_hook and chunks[0].ddp_config.overlap_param_gather
        self._parameters_are_current = False
        self._ready: set[str] = set()
        self._parameters_posted = self._gradients_posted = len(forward)
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        if self._overlaps_forward:
            self._follow_forward(forward)

    def _pieces(
        self, stage: StageGroup, info: ParamInfo, gradients: bool
    ) -> Iterable[tuple[int, Box]]:
        """The boxes of this rank's parameter that travel, each with its peer."""
        raise NotImplementedError

    def _need_parameters(self, last_round: int, *hook_arguments: Any) -> None:
        raise NotImplementedError

    def _restart_parameters(self) -> None:
        raise NotImplementedError

    def _post_gradients(self, index: int) -> None:
        raise NotImplementedError

    def _reduce_table(self, table: Table, reduce: Callable[[torch.Tensor], object]) -> None:
        raise NotImplementedError

    def finish_backward(self, figures: list[Figure], finalize: Callable[[], None]) -> None:
        """Leaves the healthy ranks with the whole job's gradients and figures.

        `finalize` is Megatron's reduction among the healthy ranks, which only they call.
        """
        raise NotImplementedError

    # Planning.

    def _runs(self) -> list[_Run]:
        """Of this rank's layers, in backward order."""
        runs = []
        for stage in self.stages:
            for params in stage.shards.rounds(ROUND_ELEMENTS):
                names = {name for info in params for name in (info.name, stands_for(info.name))}
                if own := names & self._params.keys():
                    runs.append(_Run(stage, params, own))
        return sorted(runs, key=lambda run: -part_of(run.params[0].name))

    def _plan_round(self, run: _Run, gradients: bool) -> Exchange:
        views, dtype = defaultdict(list), torch.float32  # a round may have only others' experts
        for info in (info for info in run.params if info.name in self._params):
            param = self._params[info.name]
            dtype = (param.main_grad if gradients else param).dtype
            for peer, box in self._pieces(run.stage, info, gradients):
                view = view_of(param.main_grad, box) if gradients else self._weights(info, box)
                views[peer].append(view)
        return Exchange(run.stage, views, dtype)

    def _weights(self, info: ParamInfo, box: Box) -> torch.Tensor:
        return view_of(self._params[info.name].data, box)

    def _ends_of_chunks(self, forward: list[_Run]) -> list[int]:
        """For each parameter round, the first that belongs to a later chunk."""
        chunk_of = {p: n for n, chunk in enumerate(self._chunks) for p in chunk.parameters()}
        chunks = [chunk_of[self._params[min(run.own_names)]] for run in forward]
        ends = {chunk: index + 1 for index, chunk in enumerate(chunks)}
        return [ends[chunk] for chunk in chunks]

    def _follow_forward(self, forward: list[_Run]) -> None:
        last_round = {name: index for index, run in enumerate(forward) for name in run.own_names}
        hooked = set()
        for module in (each for chunk in self._chunks for each in unwrap_model(chunk).modules()):
            own = [last_round[self._names[p]] for p in module.parameters(recurse=False)]
            # A healthy rank only paces its sends by these hooks, so one for each round will do.
            if own and not (self._IS_HEALTHY and max(own) in hooked):
                hook = partial(self._need_parameters, max(own))
                self._hooks.append(module.register_forward_pre_hook(hook))
                hooked.add(max(own))

    def _rounds_to_post(self, needed: int) -> int:
        """A little ahead, but not into the next chunk: other stages have to run before that."""
        return min(needed + ROUNDS_IN_FLIGHT, self._chunk_ends[max(needed, 0)])

    def close(self) -> None:
        """The modules may outlive this group."""
        for hook in self._hooks:
            hook.remove()

    # A step.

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
        for stage in self.stages:
            stage.news.wait()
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
        sums = torch.zeros(len(self.stages), 1, dtype=torch.int64, device=device.current())
        for stage, checksum in zip(self.stages, sums, strict=True):
            checksum += sum(
                each.checksum() for each in self._parameter_rounds if each.stage is stage
            )
            stage.total(checksum.neg_() if self._IS_HEALTHY else checksum)
        return not (sums % 2**32).any().item()

    def time_transfers(self, forward_seconds: float) -> float:
        """What a step's would add to this rank's time, if they have so much forward to hide in."""
        self.largest(torch.zeros(1, device=device.current())).item()  # so that all begin together
        with device.Lap() as lap:
            self.pass_parameters()
        if self._IS_HEALTHY:
            return 0.0
        sent, received = (
            sum(each.nbytes for each in rounds)
            for rounds in (self._gradient_rounds, self._parameter_rounds)
        )
        parameters = lap.seconds()
        gradients = parameters * sent / received
        parameters -= forward_seconds * self._overlaps_forward
        gradients -= 2 * forward_seconds * self._chunks[0].ddp_config.overlap_grad_reduce
        return max(parameters, 0) + max(gradients, 0)

    def gradients_ready(self, params: Iterable[torch.Tensor] | None = None) -> None:
        """Post every round that these gradients complete; with none given, all that are left."""
        self.finish_parameters()
        self._ready.update(self._params if params is None else (self._names[p] for p in params))
        # A sender keeps its last back, so that no update uses gradients that it finds NaN in.
        kept_back = params is not None and not self._IS_HEALTHY
        for index in range(self._gradients_posted, len(self._gradient_rounds) - kept_back):
            if not self._gradient_names[index] <= self._ready:
                break
            self._post_gradients(index)
            self._gradients_posted = index + 1

    def _combine(self, stage: StageGroup, listed: list[Contents], figures: list[Figure]) -> None:
        for names, of_largest in zip(listed, (False, True), strict=True):
            if names:
                table = Table(names, figures, of_largest)
                self._reduce_table(table, stage.largest if of_largest else stage.total)

    def add_up(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Each in place, over all ranks of any team that have one of that name."""
        self.finish_parameters()
        for stage in self.stages:
            sizes = stage.news.share({name: each.numel() for name, each in tensors.items()})
            flat = torch.zeros(sum(sizes.values()), device=device.current())
            parts = dict(zip(sizes, flat.split([*sizes.values()] or [0]), strict=False))
            own = [(tensors[name], parts[name]) for name in sizes if name in tensors]
            for tensor, part in own:
                part.copy_(tensor.flatten())
            if sizes:
                stage.total(flat)
            for tensor, part in own:
                tensor.copy_(part.view_as(tensor))

    def largest(self, tensor: torch.Tensor) -> torch.Tensor:
        """Over all teams, of a small tensor that the stages of each pipeline agree on."""
        for stage in self.stages:
            stage.largest(tensor)
        return tensor
