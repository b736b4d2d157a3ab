"""What the cost model needs to know of a job, taken from Megatron's flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.layers import EXPERTS, Stage, pipeline_chunks, stages_of
from megatron_ntp.estimate.config.limits import check_sizes
from megatron_ntp.estimate.config.model import Model, required
from megatron_ntp.layout import split
from megatron_ntp.layout.cuts import AS_LAUNCHED, PLAIN, Build
from megatron_ntp.layout.experts import held_by_each, stock_grid
from megatron_ntp.layout.granularity import Granularity
from megatron_ntp.layout.job import JobSpec, samples_to_assign
from megatron_ntp.layout.placement import Topology


class TeamShape(NamedTuple):
    """Data-parallel replicas that run in lockstep, because they share their experts."""

    is_degraded: bool
    ranks: int
    """In each pipeline stage."""
    degree: int
    """Of the narrowest replica, for which the others wait."""
    replicas: int
    build: Build = PLAIN


class ExpertShare(NamedTuple):
    """How a team holds a layer's routed experts, and the load of its busiest rank."""

    ep: int
    tp: int
    experts: int
    columns: int
    rows: float
    """The tokens of one microbatch that each of them gets there, if routing is even."""


class HeldParameters(NamedTuple):
    """Parameters on the fullest rank of a stage."""

    dense: float
    experts: float


def _keeps_vocab(flags: Mapping[str, Any]) -> bool:
    """What a rank reads off Megatron's model config, from the flags that the config is made of.

    A size that was given, or that the tokenizer pads once, stays. Any other is padded anew
    for each TP degree.
    """
    turned_off = flags.get("no_pad_vocab_size") or flags.get("disable_pad_vocab_size")
    tokenizer_pads = flags.get("pad_vocab_size", not turned_off)
    return bool(tokenizer_pads or flags.get("padded_vocab_size"))


def _check_parallelism(flags: Mapping[str, Any], model: Model, spec: JobSpec) -> None:
    tp, cp, expert_tp = spec.tp, spec.cp, spec.expert_tp
    ep = flags.get("expert_model_parallel_size") or 1  # A dense job's spec ignores it.
    if not model.divides_by(tp):
        raise UserError(
            f"tensor-model-parallel-size {tp} does not divide {model.heads} heads, "
            f"{model.kv_heads} query groups and {model.ffn} FFN columns"
            + f" ({model.shared_ffn} in the shared expert)" * bool(model.shared_ffn)
            + "".join(f", and a mixer's {mixer.groups} groups" for mixer in model.mixers)
        )
    if (min_tp := flags.get("ntp_min_tp_size") or 1) > tp:
        raise UserError(f"ntp-min-tp-size {min_tp} is above tensor-model-parallel-size {tp}")
    if cp > 1 and model.sequence % (2 * cp):
        raise UserError(f"seq-length {model.sequence} is not a multiple of 2 x CP {cp}")
    if ep > 1 and (not model.experts or model.experts % ep):
        raise UserError(f"expert-model-parallel-size {ep} does not divide {model.experts} experts")
    if model.expert_ffn % expert_tp:
        raise UserError(
            f"expert-tensor-parallel-size {expert_tp} does not divide "
            f"an expert's {model.expert_ffn} FFN columns"
        )
    if model.experts and tp > 1 and not flags.get("sequence_parallel"):
        raise UserError(f"experts at tensor-model-parallel-size {tp} need sequence-parallel")


def _group_size(flags: Mapping[str, Any]) -> int | None:
    """The flag's name is not that of Megatron's field."""
    spelt_out = flags.get("microbatch_group_size_per_virtual_pipeline_stage")
    return spelt_out or flags.get("microbatch_group_size_per_vp_stage")


def _state_bytes(flags: Mapping[str, Any]) -> int:
    """A master weight and Adam's two moments. A type is a flag's word, or else PyTorch's dtype."""
    if not flags.get("use_precision_aware_optimizer"):
        return 12
    names = (
        str(flags.get(f"{part}_dtype", "fp32")) for part in ("main_params", "exp_avg", "exp_avg_sq")
    )
    master, *moments = (4 if "32" in name else 2 if "16" in name else 1 for name in names)
    # Beside a bf16 weight, only the rest of its master's bits is kept.
    return (2 if flags.get("bf16") and not flags.get("fp8_param_gather") else master) + sum(moments)


def _least_depth(flags: Mapping[str, Any], pp: int, predicts: int) -> int:
    """A script that was launched in one stage has never been tried in several."""
    layout = flags.get("pipeline_model_parallel_layout")
    predicts_apart = predicts and layout and "m" not in str(layout).rpartition("|")[2]
    if pp == 1 or predicts_apart or flags.get("ntp_keep_stages"):
        return 0
    # A last stage that predicts further tokens learns positions of its own.
    positions = flags.get("position_embedding_type") or "learned_absolute"
    return 2 if predicts and positions == "learned_absolute" else 1


def _stages(model: Model, chunks: tuple[int, ...], pp: int) -> tuple[Stage, ...]:
    """Multi-token prediction is on the last stage."""
    last = chunks[-1] + len(model.predicting)
    return stages_of((*chunks[:-1], last), pp, model.kinds + model.predicting)


def _check_world_size(spec: JobSpec, world_size: int, spares: int) -> None:
    gpus = spec.team * spec.tp * spec.pp
    if world_size <= spares or (world_size - spares) % gpus:
        unit = f"replica's {gpus} GPUs"
        if spec.team > spec.cp:
            unit = f"team's {gpus} GPUs (PP {spec.pp} x EP {spec.ep} x expert TP {spec.expert_tp})"
        raise UserError(
            f"world size {world_size}, less {spares} spares, is not a multiple of a {unit}"
        )


@dataclass(frozen=True, kw_only=True)
class Job:
    spec: JobSpec
    model: Model
    dispatcher: str
    """Of healthy ranks: `allgather`, `alltoall`, or `flex` for DeepEP and HybridEP."""
    chunks: tuple[int, ...]
    least_depth: int
    """The fewest stages into which the layers may be cut anew, or 0 if they may not be."""
    stages: tuple[Stage, ...]
    virtual_stages: int
    granularity: Granularity
    micro_batch: int
    samples_to_assign: int
    global_batch: int
    sequence_parallel: bool
    recompute: str | None
    recomputed_layers: int | None
    """How many of a stage's layers full recomputation covers; None for all."""
    recomputed_modules: frozenset[str]
    """Under selective recomputation, by the names of `--recompute-modules`."""
    may_recompute_more: bool
    distributed_optimizer: bool
    state_bytes: int
    """The optimizer's, for each parameter."""
    offloaded_state: float
    """The share of that which is in host memory."""
    has_graphs: bool
    balances_globally: bool
    overlap_experts: bool
    overlap_tp: bool
    overlap_gradients: bool
    overlap_parameters: bool
    least_interleaved_depth: int
    """0 if the script cannot run an interleaved pipeline."""
    spares: int
    min_tp: int
    is_boosted: bool
    batch_policy: str
    snapshot_interval: int

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], world_size: int) -> Self:
        """`flags` has argparse's names, from before or after Megatron's validation."""
        check_sizes({"world_size": world_size})
        model, spares = Model.from_flags(flags), flags.get("ntp_spares") or 0
        spec = JobSpec.from_flags(flags, world_size - spares, _keeps_vocab(flags))
        _check_parallelism(flags, model, spec)
        _check_world_size(spec, world_size, spares)
        tp, pp, dp = spec.tp, spec.pp, spec.dp
        chunks = pipeline_chunks(flags, model.layers, pp)
        virtual = len(chunks) // pp
        micro_batch = flags.get("micro_batch_size") or 1
        global_batch = flags.get("global_batch_size") or micro_batch * dp
        if flags.get("decrease_batch_size_if_needed"):
            global_batch -= global_batch % (micro_batch * dp)
        recompute = flags.get("recompute_granularity")
        recompute = "selective" if flags.get("recompute_activations") else recompute
        modules = flags.get("recompute_modules") or ["core_attn"]
        offloads = bool(flags.get("optimizer_cpu_offload"))
        graphs = flags.get("enable_cuda_graph") or flags.get("external_cuda_graph")
        offloading = "cpu_offloading_num_layers", "fine_grained_activation_offloading"
        batches_sends = flags.get("no_overlap_p2p_communication") or not flags.get(
            "overlap_p2p_comm", True
        )
        by_block = flags.get("recompute_method") == "block"
        job = cls(
            spec=spec,
            model=model,
            dispatcher=flags.get("moe_token_dispatcher_type") or "allgather",
            chunks=chunks,
            least_depth=_least_depth(flags, pp, model.mtp_layers),
            stages=_stages(model, chunks, pp),
            virtual_stages=virtual,
            granularity=Granularity.of(pp, virtual > 1, _group_size(flags)),
            micro_batch=micro_batch,
            samples_to_assign=samples_to_assign(flags),
            global_batch=global_batch,
            sequence_parallel=bool(flags.get("sequence_parallel")) and tp > 1,
            recompute=recompute,
            recomputed_modules=frozenset(modules if recompute == "selective" else ()),
            recomputed_layers=virtual * required(flags, "recompute_num_layers")
            if by_block
            else None,
            may_recompute_more=(by_block or recompute != "full")
            and not any(map(flags.get, offloading)),
            distributed_optimizer=bool(flags.get("use_distributed_optimizer")),
            state_bytes=_state_bytes(flags),
            offloaded_state=offloads * flags.get("optimizer_offload_fraction", 1.0),
            has_graphs=bool(graphs) or (flags.get("cuda_graph_impl") or "none") != "none",
            balances_globally="global_aux_loss" in str(flags.get("moe_router_load_balancing_type")),
            overlap_experts=bool(flags.get("overlap_moe_expert_parallel_comm")),
            overlap_tp=bool(flags.get("tp_comm_overlap")),
            overlap_gradients=bool(flags.get("overlap_grad_reduce")),
            overlap_parameters=bool(flags.get("overlap_param_gather")),
            least_interleaved_depth=3 if virtual > 1 and batches_sends else 2,
            spares=spares,
            min_tp=flags.get("ntp_min_tp_size") or 1,
            is_boosted=flags.get("ntp_power_boost") not in (None, False, "off"),
            batch_policy=flags.get("ntp_batch_policy") or "exact",
            snapshot_interval=flags.get("ntp_snapshot_interval") or 1,
        )
        if global_batch % (micro_batch * dp) or not job.granularity.allows(job.microbatches):
            raise UserError(
                f"global-batch-size {global_batch} is not a multiple of micro-batch-size "
                f"{micro_batch} x DP {dp}" + f" x PP {pp}, as interleaving needs" * (virtual > 1)
            )
        return job

    @property
    def tp(self) -> int:
        return self.spec.tp

    @property
    def pp(self) -> int:
        return self.spec.pp

    @property
    def dp(self) -> int:
        return self.spec.dp

    @property
    def cp(self) -> int:
        return self.spec.cp

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.pp * self.dp + self.spares

    @cached_property
    def whole(self) -> TeamShape:
        """A team as launched. In a dense job it is one replica."""
        groups = self.spec.team
        return TeamShape(False, groups * self.tp, self.tp, groups // self.cp, AS_LAUNCHED)

    @property
    def teams(self) -> int:
        return self.dp // self.whole.replicas

    @property
    def team_gpus(self) -> int:
        return self.whole.ranks * self.pp

    def gpus_of(self, team: TeamShape) -> int:
        return team.ranks * (team.build.depth or self.pp)

    def run_by(self, team: TeamShape) -> Self:
        """With this team's stages, its recomputation, and the flags for speed that it keeps."""
        build = team.build
        job = replace(
            self,
            dispatcher=self.dispatcher if build.keeps_dispatcher else "alltoall",
            overlap_experts=self.overlap_experts and build.keeps_overlaps,
            overlap_tp=self.overlap_tp and team == self.whole,
            has_graphs=self.has_graphs and not team.is_degraded,
        )
        if build.chunks:
            virtual = build.virtual_stages
            job = replace(
                job,
                spec=replace(self.spec, pp=build.depth),
                chunks=build.chunks,
                stages=_stages(self.model, build.chunks, build.depth),
                virtual_stages=virtual,
                granularity=Granularity.of(build.depth, virtual > 1),
                recomputed_layers=self.recomputed_layers
                and self.recomputed_layers // self.virtual_stages * virtual,
            )
        if build.recomputed:
            layers = build.recomputed * job.virtual_stages
            job = replace(
                job, recompute="full", recomputed_layers=layers, recomputed_modules=frozenset()
            )
        return job

    def team_of(self, degrees: Sequence[int], is_degraded: bool, min_tp: int = 1) -> TeamShape:
        """The team of replicas at these degrees. Those below `min_tp` drop out."""
        live = [degree for degree in degrees if degree >= min_tp]
        return TeamShape(is_degraded, self.cp * sum(live), min(live, default=0), len(live))

    def degraded_at(self, degree: int) -> TeamShape:
        """What a team becomes when one of its replicas falls to this degree."""
        return self.team_of([degree] + [self.tp] * (self.whole.replicas - 1), True, self.min_tp)

    def topology(self, domains: Sequence[int] = ()) -> Topology:
        return replace(self.spec.topology(self.spares, self.min_tp, domains), chunks=self.chunks)

    @property
    def microbatches(self) -> int:
        """For each replica of a healthy job."""
        return self.global_batch // (self.micro_batch * self.dp)

    def tokens(self, degree: int) -> int:
        """In one TP group's microbatch, padding included."""
        length = self.model.sequence // self.cp
        padded = split.padded_length(length, degree) if self.sequence_parallel else length
        return padded * self.micro_batch

    def own_tokens(self, degree: int) -> float:
        """Those that one rank has between a layer's blocks."""
        return self.tokens(degree) / (degree if self.sequence_parallel else 1)

    def expert_share(self, team: TeamShape) -> ExpertShare:
        """A degraded team spreads whole experts over its ranks; a healthy one keeps its grid."""
        model, nominal = self.model, (self.spec.expert_tp, self.spec.ep)
        tp, ep = (1, team.ranks) if team.is_degraded else stock_grid(team.ranks, *nominal)
        tokens = self.tokens(team.degree) * self.cp * team.replicas * ep * tp / team.ranks
        rows = tokens * model.active_experts / (model.experts or 1)
        held = max(held_by_each(model.experts, ep))
        rows *= model.experts / ep / (held or 1)  # copies share an expert's tokens
        return ExpertShare(ep, tp, held, model.expert_ffn // tp, rows)

    def recomputed_share(self, stage: Stage) -> float:
        """Of a stage's layers, under full recomputation."""
        if self.recompute != "full" or not stage.layers:
            return 0
        return min(1, (self.recomputed_layers or stage.layers) / stage.layers)

    def table_parameters(self, team: TeamShape, stage: int) -> int:
        """Of the embeddings and the output layer, on the fullest rank of a stage."""
        model, tables = self.model, (stage == 0) + (stage == self.pp - 1)
        tables = min(tables, 1) if model.tied_embeddings else tables
        return tables * model.share(team.degree).vocab * model.hidden

    def parameters(self, team: TeamShape, stage: int) -> HeldParameters:
        model, layers, experts = self.model, self.stages[stage], self.expert_share(team)
        return HeldParameters(
            model.layer_parameters(team.degree, layers) + self.table_parameters(team, stage),
            layers.blocks(EXPERTS) * experts.experts * model.expert_parameters(experts.columns),
        )

    def copies(self, team: TeamShape) -> tuple[int, float]:
        """How many times a team holds each dense parameter, and each expert's."""
        experts = self.expert_share(team)
        copied = sum(held_by_each(self.model.experts, experts.ep)) / (self.model.experts or 1) or 1
        return team.replicas * self.cp, team.ranks // (experts.ep * experts.tp) * copied

    @cached_property
    def telling_stages(self) -> set[int]:
        """Those that can be the fullest: the ends, and the first of each kind between them."""
        return {0, self.pp - 1, *(self.stages.index(stage, 1) for stage in set(self.stages[1:]))}
