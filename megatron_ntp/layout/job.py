"""The shape of a job, as `run`, `check`, `simulate` and `plan` all take it from its flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from math import lcm
from typing import Any, Self

from megatron_ntp.layout.placement import Topology
from megatron_ntp.layout.split import fp8_alignment


def uses_flex_dispatcher(flags: Mapping[str, Any]) -> bool:
    """Which is DeepEP or HybridEP."""
    return bool(flags.get("num_experts")) and flags.get("moe_token_dispatcher_type") == "flex"


_NEED_WHOLE_MICROBATCHES = (
    "num_experts mtp_num_layers sft dataloader_inter_document_masking enable_cuda_graph "
    "external_cuda_graph fine_grained_activation_offloading cpu_offloading_num_layers"
)


def _one_sample_fills_tiles(flags: Mapping[str, Any]) -> bool:
    """fp8 needs whole tiles of tokens on each rank, and a healthy rank pads nothing."""
    if not (flags.get("fp8") or flags.get("fp8_format")):
        return True
    ranks = flags.get("context_parallel_size") or 1
    ranks *= (flags.get("sequence_parallel") and flags.get("tensor_model_parallel_size")) or 1
    return flags["seq_length"] % (ranks * fp8_alignment(flags.get("fp8_recipe", "")).needed) == 0


def samples_to_assign(flags: Mapping[str, Any]) -> int:
    """The parts into which a microbatch may be cut.

    Not where its samples share a loss that is no plain mean, or where memory is laid out for it.
    """
    is_whole = (
        any(flags.get(name) for name in _NEED_WHOLE_MICROBATCHES.split())
        or (flags.get("eod_mask_loss") and not flags.get("calculate_per_token_loss"))
        or (flags.get("pipeline_model_parallel_size") or 1) > 1
        or flags.get("cuda_graph_impl") not in (None, "none")
        or flags.get("dataloader_type") == "cyclic"
        or not _one_sample_fills_tiles(flags)
    )
    return 1 if is_whole else flags.get("micro_batch_size") or 1


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    tp: int
    pp: int
    dp: int
    """Megatron's data-parallel size."""
    cp: int = 1
    ep: int = 1
    expert_tp: int = 1
    kv_heads: int = 1
    seq_length: int = 0
    can_reshard: bool = True
    """Whether a save at another degree would still be a checkpoint of this job."""
    keeps_vocab: bool = True
    """Whether the vocabulary would keep its padding at another TP degree."""
    keeps_update: bool = True
    """Whether the optimizer would take the same steps at another TP degree."""
    strands_peers: bool = False
    """Whether a rank may wait for a lost teammate in a kernel that no abort ends."""
    pipelines_first: bool = False
    has_fused_dispatcher: bool = False

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], ranks: int, keeps_vocab: bool = True) -> Self:
        """`flags` has argparse's names, from before or after validation. `ranks` has no spares."""
        tp, pp, cp, ep = (
            flags.get(f"{kind}_parallel_size") or 1
            for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
        )
        has_experts = bool(flags.get("num_experts"))
        grouped = flags.get("group_query_attention")
        return cls(
            tp=tp,
            pp=pp,
            dp=ranks // (tp * cp * pp),
            cp=cp,
            ep=ep if has_experts else 1,
            expert_tp=(has_experts and flags.get("expert_tensor_parallel_size")) or tp,
            kv_heads=flags.get("num_query_groups" if grouped else "num_attention_heads") or 1,
            seq_length=flags.get("seq_length") or 0,
            can_reshard=not flags.get("save") or flags.get("ckpt_format") in (None, "torch_dist"),
            keeps_vocab=keeps_vocab,
            keeps_update=flags.get("muon_tp_mode") != "blockwise",
            strands_peers=bool(flags.get("tp_comm_overlap") or uses_flex_dispatcher(flags)),
            pipelines_first=bool(flags.get("use_tp_pp_dp_mapping")),
            has_fused_dispatcher=uses_flex_dispatcher(flags),
        )

    @property
    def team(self) -> int:
        """The TP groups of a stage that run in lockstep, as they share experts or a context."""
        return lcm(self.tp * self.cp, self.expert_tp * self.ep) // self.tp

    @property
    def fallback_degrees(self) -> tuple[int, ...]:
        """The lower TP degrees at which stock Megatron can go on, once no replica is whole."""
        if not (self.can_reshard and self.keeps_vocab and self.keeps_update):
            return ()
        divisors = (degree for degree in range(1, self.tp) if self.tp % degree == 0)
        return tuple(d for d in divisors if self.kv_heads % d == 0 or d % self.kv_heads == 0)

    @property
    def fallback_teams(self) -> tuple[int, ...]:
        """Likewise, the smaller sizes of a team."""
        sizes = range(self.cp, self.team, self.cp) if self.can_reshard else ()
        return tuple(size for size in sizes if self.team % size == 0)

    def _block(self, domains: Sequence[int]) -> int:
        """The longest runs of an expert group that each lie in one domain at launch."""
        ranks = self.ep * self.expert_tp * self.has_fused_dispatcher
        launched = domains[: self.tp * self.cp * self.dp * self.pp]
        sizes = (size for size in range(ranks, 0, -1) if ranks % size == size % self.tp == 0)
        together = (n for n in sizes if all(len(set(run)) == 1 for run in batched(launched, n)))
        return next(together, self.tp) // self.tp

    def topology(self, spares: int = 0, min_tp: int = 1, domains: Sequence[int] = ()) -> Topology:
        return Topology(
            tp=self.tp,
            pp=self.pp,
            dp=self.dp * self.cp,
            cp=self.cp,
            team=self.team,
            spares=spares,
            min_tp=min_tp,
            fallback_degrees=self.fallback_degrees,
            fallback_teams=self.fallback_teams,
            domains=domains,
            pipelines_first=self.pipelines_first,
            block=self._block(domains),
        )
