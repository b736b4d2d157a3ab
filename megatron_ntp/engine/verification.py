"""Checks that a degraded team computes what a healthy one does, before its gradients count.

Both run one same microbatch on the same weights. They compare each layer's output, the loss and
each gradient, by sketches. A healthy team also runs it with each layer's input nudged, which shows
how far rounding alone moves each tensor of this model. A degraded team that is further off raises
`Mismatch`, and is dropped.
"""

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model

from megatron_ntp import device
from megatron_ntp.compat.mcore import names, routers, te_state
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.sketches import SIDE, Sketcher, noise
from megatron_ntp.engine.trainer import Data, ForwardStep, Report
from megatron_ntp.engine.trial import Trials
from megatron_ntp.layout.cuts import original_of
from megatron_ntp.layout.shards import ParamInfo, StageShards
from megatron_ntp.model.fp8 import has_delayed_scaling
from megatron_ntp.protocol.messages import Checked
from megatron_ntp.reshard.group import ReshardGroup
from megatron_ntp.reshard.shards import named_parameters, stands_for
from megatron_ntp.snapshots.scales import Fp8Scales

_FEWEST_STEPS_BETWEEN = 200
_MICROBATCHES_BETWEEN = 600
"""For each microbatch's time that a check takes, so that checks cost a job well under 0.5%."""
_NUDGES_APART = 3
"""Two honest teams may be this many times as far apart as the nudge has moved a tensor."""
_FOR_MERE_ROUNDING = 16
"""And this many times more for a tensor that the nudge upsets, such as a gradient that cancels."""
_BEYOND_DOUBT = 0.25
"""A team that uses no more of the tolerance needs no allowance for the nudge."""
_FOR_CUDA_GRAPHS = 10
"""They are captured anew after a check, so checks are this many times rarer."""
_PARTS = "self_attention", "mixer", "mlp"
_PART_OF_A_LAYER = re.compile(rf".*?\.({'|'.join(_PARTS)})(?=\.)")


class Mismatch(Exception):
    """A degraded team does not compute what a healthy one does."""


class Tolerance(NamedTuple):
    """All relative to a tensor's size. The last two are allowed on top of what the nudge does."""

    nudge: float
    distance: float
    scale: float
    """The part of the distance that lies along the tensor, where rounding errors cancel."""


def tolerance_for(config: TransformerConfig) -> Tolerance:
    """See docs/verification.md for what honest teams have shown."""
    if config.fp8:
        return Tolerance(2**-4, 0.25, 0.08)
    if config.bf16:
        return Tolerance(2**-7, 0.05, 0.02)
    if config.fp16 or (device.has_gpu() and torch.get_float32_matmul_precision() != "highest"):
        return Tolerance(2**-10, 0.02, 0.01)
    return Tolerance(2**-22, 1e-3, 1e-3)


def steps_between_checks(check: float, step: float, has_cuda_graphs: bool) -> int:
    """`check` and `step` are their times, in microbatches."""
    steps = max(_FEWEST_STEPS_BETWEEN, math.ceil(_MICROBATCHES_BETWEEN * check / step))
    return steps * (_FOR_CUDA_GRAPHS if has_cuda_graphs else 1)


def _rows_of(shards: StageShards) -> list[str]:
    """What a healthy stage sketches."""
    parts = (_PART_OF_A_LAYER.match(info.name) for info in shards.params)
    outputs = dict.fromkeys(part[0] for part in parts if part)
    return [*outputs, "loss", *(info.name for info in shards.params if not info.is_frozen)]


class Verifier:
    def __init__(self, generation: Generation, trials: Trials, reshard: ReshardGroup) -> None:
        self._generation, self._trials, self._reshard = generation, trials, reshard
        self._chunks = trials.chunks
        self._tolerance = tolerance_for(self._chunks[0].config)
        self._outputs = dict(self._parts_of_layers())
        own = named_parameters(self._chunks)
        listed = (info for stage in reversed(reshard.stages) for info in stage.shards.params)
        self._gradients = [i for i in listed if not i.is_frozen and stands_for(i.name) in own]
        self._rows = [*self._outputs, "loss", *(info.name for info in self._gradients)]

    def _parts_of_layers(self) -> Iterator[tuple[str, tuple[int, torch.nn.Module]]]:
        layers = names.modules(self._chunks, lambda each: hasattr(each, "layer_number"))
        for name, layer in layers.items():
            for kind, part in layer.named_children():
                if kind in _PARTS and any(True for _ in part.parameters()):
                    yield f"{name}.{kind}", (layer.layer_number, part)

    def check(self, forward_step: ForwardStep, data: Data) -> None:
        """All ranks of both kinds of team call this, just before a step."""
        generation, reshard = self._generation, self._reshard
        has_same_weights = reshard.pass_and_compare_parameters()
        if generation.is_degraded and not has_same_weights:
            raise Mismatch("its parameters are not the healthy ranks'")
        read = [stage.news.broadcast(self._trials.sample_microbatch) for stage in reshard.stages]
        # A stage in the middle may read what no healthy one there does.
        microbatch = next(filter(None, read), None) or self._trials.sample_microbatch()
        with te_state.scales_unchanged(self._chunks):
            # Or the teams would clip differently.
            for stage in reshard.stages if has_delayed_scaling(self._chunks[0].config) else ():
                scales = Fp8Scales(self._chunks, stage.shards)
                scales.capture()
                stage.largest(scales.table)
                scales.apply()
            self._compare(forward_step, data, microbatch)

    def _compare(self, forward_step: ForwardStep, data: Data, microbatch: object) -> None:
        generation = self._generation
        own, healthy, nudged = tables = torch.zeros(
            3, len(self._rows), SIDE * SIDE, device=device.current()
        )
        sketch = partial(self._sketch, forward_step, data, microbatch)
        has_second_team = len(generation.layout.healthy_teams) > 1
        if generation.is_degraded or generation.team == 0:
            sketch(own if generation.is_degraded else healthy, nudge=0)
        elif generation.team == 1:
            sketch(nudged, self._tolerance.nudge)
        self._pass_on(tables[1:])
        if generation.is_degraded:
            stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
            dist.all_reduce(own, group=stage)
        if not has_second_team:
            if self._is_in_doubt(own, healthy):
                if not generation.is_degraded:
                    sketch(nudged, self._tolerance.nudge)
                self._pass_on(tables[2:])
            else:
                nudged = healthy
        if generation.is_degraded:
            self._judge(own, healthy, nudged)

    def _pass_on(self, tables: torch.Tensor) -> None:
        """From the healthy ranks, which have parts of sketches, to the degraded ones."""
        generation, row_of = self._generation, {name: n for n, name in enumerate(self._rows)}
        if generation.stage < generation.cut.depth - 1:
            del row_of["loss"]
        for stage in self._reshard.stages:
            listed = _rows_of(stage.shards)
            if generation.cut.depth == 1:  # a copy's gradient then goes to its original
                listed = [name if name in row_of else original_of(name) for name in listed]
            pairs = [(place, row_of[name]) for place, name in enumerate(listed) if name in row_of]
            places, rows = torch.tensor(pairs, device=tables.device).long().view(-1, 2).unbind(1)
            shared = tables.new_zeros(len(tables), len(listed), tables.size(2))
            if generation.is_degraded:
                tables.index_add_(1, rows, stage.total(shared)[:, places])
            else:
                stage.total(shared.index_copy_(1, places, tables[:, rows]))

    def _is_in_doubt(self, own: torch.Tensor, healthy: torch.Tensor) -> bool:
        """Whether any degraded team is, in any stage."""
        most = torch.zeros(1, device=device.current())
        if self._generation.is_degraded:
            most += self._tolerance_used(own, healthy, healthy).max().clamp(max=1)
            dist.all_reduce(most, dist.ReduceOp.MAX)
        return self._reshard.largest(most).item() > _BEYOND_DOUBT

    def _sketch(
        self, step: ForwardStep, data: Data, microbatch: object, table: torch.Tensor, nudge: float
    ) -> None:
        """Summed over a team's ranks in this stage, `table` has the sketches of one replica."""
        sketch, rows, seen = Sketcher(), dict(zip(self._rows, table, strict=True)), set()
        is_split = unwrap_model(self._chunks[0]).config.sequence_parallel
        degree = self._generation.degree

        def nudge_input(layer: int, module: torch.nn.Module, inputs: tuple) -> tuple:
            first = self._trials.first_position(len(inputs[0]))
            return _nudged(inputs[0], nudge, layer, first), *inputs[1:]

        def note_output(name: str, module: torch.nn.Module, inputs: object, outputs: tuple) -> None:
            if name not in seen:  # recomputation runs a layer twice
                seen.add(name)
                first = self._trials.first_position(len(outputs[0]))
                span = first, first + self._trials.real_tokens(len(outputs[0]))
                rows[name] += sketch(outputs[0], [span], 0) / (1 if is_split else degree)

        with ExitStack() as stack:
            for name, (layer, module) in self._outputs.items():
                if nudge:
                    stack.enter_context(
                        module.register_forward_pre_hook(partial(nudge_input, layer))
                    )
                stack.enter_context(module.register_forward_hook(partial(note_output, name)))
            for name, router in routers.of(self._chunks).items():
                route = partial(self._route, zlib.crc32(name.encode()))
                stack.enter_context(routers.passing_logits_through(router, route))
            reports = stack.enter_context(self._trials.one_microbatch(step, data, microbatch))
            rows["loss"] += _main_loss(reports) / degree
            params = named_parameters(self._chunks)
            for info in (info for info in self._gradients if info.name in params):
                gradient = self._sketch_gradient(sketch, info, params[info.name])
                rows[info.name] += gradient / self._trials.repeats
        table /= len(self._generation.team_degrees) // self._generation.topology.cp

    def _route(self, number: int, logits: torch.Tensor) -> torch.Tensor:
        """Made-up logits with the real ones' gradient. Rounding would send tokens elsewhere."""
        tokens, samples, experts = (torch.arange(n, device=logits.device) for n in logits.shape)
        tokens = tokens + self._trials.first_position(len(tokens))
        made_up = 4 * noise(number, tokens.view(-1, 1, 1), samples.view(-1, 1), experts) - 2
        return made_up.to(logits.dtype) + (logits - logits.detach())

    def _sketch_gradient(
        self, sketch: Sketcher, info: ParamInfo, param: torch.nn.Parameter
    ) -> torch.Tensor:
        generation = self._generation
        if generation.is_degraded:
            spans = getattr(param, "ntp_spans", None)
            holders = 1 if info.is_expert else generation.degree
        else:
            owner = info.grid.owner_at(generation.group_rank)
            assert owner
            shards = self._reshard.stages[0].shards
            spans, holders = shards.holding(info, owner.tp_rank).spans, info.grid.tp_ranks
        gradient: torch.Tensor = vars(param)["main_grad"]
        is_repeated = info.dim is None and not info.is_summed_over_tp
        return sketch(gradient, spans, info.dim or 0) / (holders if is_repeated else 1)

    def _tolerance_used(
        self, own: torch.Tensor, healthy: torch.Tensor, nudged: torch.Tensor
    ) -> torch.Tensor:
        """By each tensor, from the sketches of this team, a healthy one, and a nudged one."""
        own, healthy, nudged = own.double(), healthy.double(), nudged.double()
        size, moved = healthy.norm(dim=1), (nudged - healthy).norm(dim=1)
        distance = (own - healthy).norm(dim=1).nan_to_num(math.inf)
        along = ((own - healthy) * healthy).sum(1).abs() / size
        moved *= torch.where(moved > size / 4, _FOR_MERE_ROUNDING, 1)
        used = torch.fmax(
            distance / (self._tolerance.distance * size + _NUDGES_APART * moved),
            along / (self._tolerance.scale * size + moved),
        )
        # A healthy team may overflow, or may run a layer in parts and so show no output.
        is_output = torch.arange(len(size), device=size.device) < len(self._outputs)
        counts = (size + moved).isfinite() & (distance > 0) & ~(is_output & (size == 0))
        return used.where(counts, 0)

    def _judge(self, own: torch.Tensor, healthy: torch.Tensor, nudged: torch.Tensor) -> None:
        used = self._tolerance_used(own, healthy, nudged)
        distance = (own - healthy).double().norm(dim=1).nan_to_num(math.inf)
        distance /= healthy.double().norm(dim=1)
        self._agree_on_first((used > 1).nonzero().flatten().tolist(), distance.tolist())
        most, generation = used.max(), self._generation
        dist.all_reduce(most, dist.ReduceOp.MAX)
        if generation.link.rank == generation.team_ranks[0]:
            generation.link.send(Checked(generation.team_ranks, float(most)))

    def _agree_on_first(self, rows: list[int], distances: list[float]) -> None:
        """Of all stages, the one with the first tensor that differs speaks for the team."""
        generation, outputs = self._generation, list(self._outputs.values())
        order = math.inf
        if rows and rows[0] < len(outputs):
            order = outputs[rows[0]][0]
        elif rows:
            order = self._chunks[0].config.num_layers + 1 + generation.cut.depth - generation.stage
        mine = order * dist.get_world_size() + dist.get_rank()
        first = torch.tensor(mine, dtype=torch.float64, device=device.current())
        dist.all_reduce(first, dist.ReduceOp.MIN)
        if first.isinf():
            return
        if first != mine:
            generation.wait(lambda: None)
        gradients = [row for row in rows if row > len(outputs)]
        named = dict.fromkeys([rows[0], max(gradients or rows, key=distances.__getitem__)])
        found = (f"{self._describe(row)} is off by {distances[row]:.1%}" for row in named)
        raise Mismatch(f"on one same microbatch as a healthy team, {', and '.join(found)}")

    def _describe(self, row: int) -> str:
        if row == len(self._outputs):
            return "the loss"
        kind = "output" if row < len(self._outputs) else "gradient"
        return f"the {kind} of {self._rows[row]}"


def _nudged(hidden: torch.Tensor, by: float, layer: int, first_position: int) -> torch.Tensor:
    """Each element up or down, alike on all ranks that have it."""
    tokens, _, channels = (torch.arange(size, device=hidden.device) for size in hidden.shape)
    rows, columns = noise(0, layer, tokens + first_position), noise(1, layer, channels)
    is_up = (rows < 0.5).view(-1, 1, 1) == (columns < 0.5)
    return hidden + torch.where(is_up, hidden, -hidden) * by


def _main_loss(reports: list[Report]) -> torch.Tensor | float:
    if not (reports and reports[0]):
        return 0.0
    return reports[0].get("lm loss", next(iter(reports[0].values()))).flatten()[0].float()
