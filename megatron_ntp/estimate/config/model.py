"""A model's shape, taken from Megatron's flags, and each rank's share of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config import layers as blocks
from megatron_ntp.estimate.config.layers import Stage
from megatron_ntp.estimate.config.limits import check_sizes
from megatron_ntp.estimate.config.mixers import Mixer, mixers_in, widest_share
from megatron_ntp.layout import split

# For a job whose vocabulary is known only once its tokenizer loads: GPT-2's, padded.
DEFAULT_VOCAB = 50304


class RankShare(NamedTuple):
    """The most that any rank of a TP group holds. Ranks wait for each other after each block."""

    heads: int
    kv_heads: int
    ffn: int
    shared_ffn: int
    vocab: int
    attended_kv_heads: int = 0
    """Attention needs as many query heads for each, so an uneven share repeats its KV heads."""


class Latents(NamedTuple):
    """The widths of multi-latent attention. `query` is 0 if queries are not compressed."""

    query: int
    key_value: int
    rotary: int


class Matrix(NamedTuple):
    inputs: int
    outputs: int
    replicated: bool = False
    """Whole on every rank of a TP group."""


@cache
def _widest_share(whole: RankShare, degree: int) -> RankShare:
    heads = [split.head_share(whole.heads, whole.kv_heads, degree, r) for r in range(degree)]

    def columns(width: int) -> int:
        spans = (split.ffn_span(width, degree, rank) for rank in range(degree))
        return width and max(stop - start for start, stop in spans)

    return RankShare(
        max(share.num_queries for share in heads),
        max(len(share.groups) for share in heads),
        columns(whole.ffn),
        columns(whole.shared_ffn),
        split.vocab_slice_size(whole.vocab, degree),
        max(len(share.kv_index()) for share in heads),
    )


def required(flags: Mapping[str, Any], name: str) -> int:
    if not flags.get(name):
        raise UserError(f"{name.replace('_', '-')} is not set")
    return flags[name]


def _attention(flags: Mapping[str, Any], hidden: int, heads: int) -> dict[str, Any]:
    if blocks.has_latent_attention(flags):
        if flags.get("group_query_attention"):
            raise UserError("multi-latent-attention excludes group-query-attention")
        rotary = flags.get("qk_pos_emb_head_dim", 64)
        return {
            "kv_heads": heads,
            "key_size": flags.get("qk_head_dim", 128) + rotary,
            "value_size": flags.get("v_head_dim", 128),
            "latents": Latents(
                flags.get("q_lora_rank") or 0, flags.get("kv_lora_rank", 32), rotary
            ),
        }
    kv_heads = (flags.get("num_query_groups") or 1) if flags.get("group_query_attention") else heads
    if heads % kv_heads:
        raise UserError(f"num-query-groups {kv_heads} does not divide {heads} attention heads")
    size = flags.get("kv_channels") or hidden // heads
    return {"kv_heads": kv_heads, "key_size": size, "value_size": size, "latents": None}


@dataclass(frozen=True, kw_only=True)
class Model:
    kinds: tuple[str, ...]
    """Of each layer, as `layers` has them."""
    predicting: tuple[str, ...]
    """Those of all further predictions' layers."""
    mixers: tuple[Mixer, ...]
    hidden: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    latents: Latents | None
    ffn: int
    gated: bool
    vocab: int
    tied_embeddings: bool
    experts: int
    """0 in a dense model."""
    active_experts: int
    expert_ffn: int
    expert_width: int
    """Of their inputs, which for latent experts is less than `hidden`."""
    shared_ffn: int
    sequence: int
    hidden_dropout: bool
    attention_dropout: bool
    fused_attention: bool
    flash_attention: bool
    attended: float
    """The share of a causal mask's scores that sliding windows leave, over all layers."""
    gates_attention: bool
    mtp_layers: int
    value_bytes: int
    gradient_bytes: int
    fp8: bool
    fp8_weights: bool

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        check_sizes(flags)
        hidden, heads = required(flags, "hidden_size"), required(flags, "num_attention_heads")
        kinds, *predictions = blocks.kinds_of_layers(flags)
        predicting, length = sum(predictions, ()), required(flags, "seq_length")
        swiglu = bool(flags.get("swiglu"))
        ffn = flags.get("ffn_hidden_size") or (hidden * 8 // 3 // 64 * 64 if swiglu else 4 * hidden)
        experts = flags.get("num_experts") or 0
        active = experts and flags.get("moe_router_topk", 2)
        if active > experts:
            raise UserError(f"moe-router-topk {active} is above num-experts {experts}")
        half = bool(flags.get("fp16") or flags.get("bf16"))
        backend = str(flags.get("attention_backend")).rpartition(".")[2]
        unfused = backend in ("unfused", "local") or flags.get("transformer_impl") == "local"
        # Megatron accumulates bf16 gradients in fp32 unless told not to, and fp16 ones if told to.
        wide_gradients = flags.get("accumulate_allreduce_grads_in_fp32") or not (
            flags.get("fp16") or flags.get("grad_reduce_in_bf16")
        )
        return cls(
            kinds=kinds,
            predicting=predicting,
            mixers=mixers_in("".join(kinds + predicting), flags, hidden),
            hidden=hidden,
            heads=heads,
            **_attention(flags, hidden, heads),
            ffn=ffn,
            gated=swiglu or bool(flags.get("quick_geglu")),
            vocab=flags.get("padded_vocab_size") or flags.get("vocab_size") or DEFAULT_VOCAB,
            tied_embeddings=not flags.get("untie_embeddings_and_output_weights"),
            experts=experts,
            active_experts=active,
            expert_ffn=experts and (flags.get("moe_ffn_hidden_size") or ffn),
            expert_width=flags.get("moe_latent_size") or hidden,
            shared_ffn=experts and (flags.get("moe_shared_expert_intermediate_size") or 0),
            sequence=length,
            hidden_dropout=flags.get("hidden_dropout", 0.1) > 0,
            attention_dropout=flags.get("attention_dropout", 0.1) > 0,
            fused_attention=half and not unfused,
            flash_attention=backend == "flash",
            attended=blocks.attended_share(flags, len(kinds), length),
            gates_attention=bool(flags.get("attention_output_gate")),
            mtp_layers=len(predictions),
            value_bytes=2 if half else 4,
            gradient_bytes=4 if wide_gradients else 2,
            fp8=bool(flags.get("fp8") or flags.get("fp8_format")),
            fp8_weights=bool(flags.get("fp8_param_gather")),
        )

    @property
    def layers(self) -> int:
        return len(self.kinds)

    def share(self, degree: int) -> RankShare:
        whole = RankShare(self.heads, self.kv_heads, self.ffn, self.shared_ffn, self.vocab)
        return _widest_share(whole, degree)

    def divides_by(self, degree: int) -> bool:
        """Whether stock Megatron can run the model at this TP degree."""
        groups_fit = self.kv_heads % degree == 0 or degree % self.kv_heads == 0
        sizes = self.heads, self.ffn, self.shared_ffn, *(mixer.groups for mixer in self.mixers)
        return groups_fit and not any(size % degree for size in sizes)

    def mixer(self, block: str, degree: int) -> Mixer:
        is_delta_net = block == blocks.DELTA_NET
        return widest_share(next(m for m in self.mixers if m.is_delta_net == is_delta_net), degree)

    def head_width(self, heads: int) -> int:
        """Of keys and values together; or of queries and attention's output."""
        return heads * (self.key_size + self.value_size)

    def _attention_matrices(self, degree: int) -> list[Matrix]:
        share = self.share(degree)
        queries = share.heads * self.key_size * (1 + self.gates_attention)
        output = Matrix(share.heads * self.value_size, self.hidden)
        if not self.latents:
            return [Matrix(self.hidden, queries + self.head_width(share.kv_heads)), output]
        query, key_value, rotary = self.latents
        return [
            Matrix(self.hidden, query + key_value + rotary, replicated=True),
            Matrix(query or self.hidden, queries),
            Matrix(key_value, self.head_width(share.heads) - share.heads * rotary),
            output,
        ]

    def matrices(self, block: str, degree: int) -> list[Matrix]:
        """Beside any MLPs."""
        if block == blocks.ATTENTION:
            return self._attention_matrices(degree)
        if block in (blocks.MAMBA, blocks.DELTA_NET):
            mixer = self.mixer(block, degree)
            return [Matrix(self.hidden, mixer.projected), Matrix(mixer.inner, self.hidden)]
        if block == blocks.EXPERTS and self.expert_width != self.hidden:
            down = Matrix(self.hidden, self.expert_width, replicated=True)
            return [down, Matrix(self.expert_width, self.hidden, replicated=True)]
        return []

    def expert_parameters(self, columns: float) -> float:
        return (2 + self.gated) * columns * self.expert_width

    def _block_parameters(self, block: str, degree: int) -> int:
        share, router = self.share(degree), self.experts * (block == blocks.EXPERTS)
        columns = {blocks.MLP: share.ffn, blocks.EXPERTS: share.shared_ffn}.get(block, 0)
        beside = sum(each.inputs * each.outputs for each in self.matrices(block, degree))
        if block in (blocks.MAMBA, blocks.DELTA_NET):
            beside += (mixer := self.mixer(block, degree)).convolved * mixer.taps
        return beside + ((2 + self.gated) * columns + router) * self.hidden

    @cached_property
    def _parameters_of(self) -> Callable[[str, int], int]:
        return cache(self._block_parameters)

    def layer_parameters(self, degree: int, stage: Stage) -> float:
        """What one rank holds of these layers, routed experts aside."""
        return sum(
            count * self._parameters_of(block, degree)
            for kind, count in stage.kinds
            for block in kind
        )

    def weights(self, experts: int, degree: int = 1) -> float:
        """A rank's share of all layers, counting this many routed experts in each."""
        whole = Stage.of(self.kinds)
        routed = whole.blocks(blocks.EXPERTS) * experts
        return self.layer_parameters(degree, whole) + routed * self.expert_parameters(
            self.expert_ffn / degree
        )

    @property
    def parameters(self) -> int:
        """Norms and biases aside."""
        tables = (2 - self.tied_embeddings) * self.vocab * self.hidden
        return int(self.weights(self.experts)) + tables
