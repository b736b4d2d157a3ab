"""What each layer is made of, and which pipeline stage holds it.

A layer's *kind* is its blocks, in the letters of `--hybrid-layer-pattern`. A hybrid's layer has
one block, and a GPT's two.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from math import prod
from typing import Any, NamedTuple

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.limits import at_most
from megatron_ntp.features.rows import DELTA_NET_VARIANTS

_LONGEST_PATTERN = 10_000


ATTENTION, MAMBA, DELTA_NET, MLP, EXPERTS = "*MG-E"
_LATENT_ATTENTION = "+"


class Stage(NamedTuple):
    kinds: tuple[tuple[str, int], ...]
    """Each with its number of layers."""

    @classmethod
    def of(cls, kinds: Iterable[str]) -> "Stage":
        return cls(tuple(sorted(Counter(kinds).items())))

    @property
    def layers(self) -> int:
        return sum(count for _, count in self.kinds)

    def blocks(self, block: str) -> int:
        return sum(count for kind, count in self.kinds if block in kind)


def _evaluate(node: ast.expr) -> Any:
    """Megatron runs `eval` on a pattern. A CONFIG is data, so only list arithmetic is done here."""
    match node:
        case ast.Constant(value=int(number)) if number <= _LONGEST_PATTERN:
            return number
        case ast.List(elts=items):
            return [_evaluate(item) for item in items]
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _evaluate(left) + _evaluate(right)
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            factors = _evaluate(left), _evaluate(right)
            if prod(len(f) if isinstance(f, list) else f for f in factors) <= _LONGEST_PATTERN:
                return prod(factors)
    raise ValueError


@cache
def read_frequency(text: str, flag: str = "moe-layer-freq") -> int | list[int]:
    """A value of `--moe-layer-freq`."""
    try:
        value = _evaluate(ast.parse(text, mode="eval").body)
        if value and set(value) <= {0, 1} if isinstance(value, list) else value > 0:
            return value
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        pass
    raise UserError(
        f"{flag} must be a positive number or a pattern like ([0]*3+[1]*58), not {text!r}"
    )


def _have_experts(flags: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    if not flags.get("num_experts"):
        return (False,) * layers
    frequency = read_frequency(str(flags.get("moe_layer_freq", 1)))
    if isinstance(frequency, int):
        return tuple(layer % frequency == 0 for layer in range(layers))
    if len(frequency) != layers:
        raise UserError(f"moe-layer-freq covers {len(frequency)} layers, but there are {layers}")
    return tuple(map(bool, frequency))


def _have_delta_nets(flags: Mapping[str, Any], layers: int) -> list[bool]:
    """`--linear-attention-freq N` gives every Nth layer attention; in a pattern, 0 does."""
    if flags.get("experimental_attention_variant") not in DELTA_NET_VARIANTS:
        return [False] * layers
    if not flags.get("linear_attention_freq"):
        raise UserError("linear-attention-freq is not set")
    frequency = read_frequency(str(flags["linear_attention_freq"]), "linear-attention-freq")
    if isinstance(frequency, int):
        return [(layer + 1) % frequency != 0 for layer in range(layers)]
    if len(frequency) != layers:
        raise UserError(
            f"linear-attention-freq covers {len(frequency)} layers, but there are {layers}"
        )
    return [*map(bool, frequency)]


def hybrid_pattern(flags: Mapping[str, Any]) -> str:
    """`|` ends a chunk, and `/` begins a further prediction. Empty for a GPT."""
    pattern = str(flags.get("hybrid_layer_pattern") or flags.get("hybrid_override_pattern") or "")
    if (old := flags.get("mtp_hybrid_override_pattern")) and pattern and "/" not in pattern:
        pattern += f"/{old}" * (flags.get("mtp_num_layers") or 0)
    at_most("the length of hybrid-layer-pattern", len(pattern), 1024)
    if stray := set(pattern) - set("*+MG-E|/"):
        raise UserError(f"hybrid-layer-pattern has {min(stray)!r}, a layer that NTP does not know")
    if pattern and not pattern.partition("/")[0].strip("|"):
        raise UserError("hybrid-layer-pattern has no layers")
    if EXPERTS in pattern and not flags.get("num_experts"):
        raise UserError("hybrid-layer-pattern has experts, but num-experts is not set")
    return pattern


def has_latent_attention(flags: Mapping[str, Any]) -> bool:
    return bool(flags.get("multi_latent_attention")) or _LATENT_ATTENTION in hybrid_pattern(flags)


def kinds_of_layers(flags: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """The decoder's, and then each further prediction's."""
    if pattern := hybrid_pattern(flags).replace(_LATENT_ATTENTION, ATTENTION):
        return [tuple(part) for part in pattern.replace("|", "").split("/") if part]
    if not (layers := flags.get("num_layers")):
        raise UserError("num-layers is not set")
    pairs = zip(_have_delta_nets(flags, layers), _have_experts(flags, layers), strict=True)
    kinds = tuple(
        (DELTA_NET if is_linear else ATTENTION) + (EXPERTS if is_sparse else MLP)
        for is_linear, is_sparse in pairs
    )
    return [kinds, *[kinds[-1:]] * (flags.get("mtp_num_layers") or 0)]


def attended_share(flags: Mapping[str, Any], layers: int, sequence: int) -> float:
    """`--window-attn-skip-freq N` gives every Nth layer full attention; in a pattern, 0 does."""
    if not (window := re.search(r"-?\d+", str(flags.get("window_size") or ""))):
        return 1.0
    reach = min(1.0, int(window[0]) / sequence) if int(window[0]) >= 0 else 1.0
    skips = read_frequency(str(flags.get("window_attn_skip_freq") or "[1]"))
    full = layers // skips / layers if isinstance(skips, int) else 1 - sum(skips) / len(skips)
    return full + (1 - full) * reach * (2 - reach)


def _laid_out(layout: str, layers: int, pp: int) -> list[int]:
    """`--pipeline-model-parallel-layout`: `t` is a layer, `|` ends a chunk, and `*N` repeats."""
    text = layout.replace(",", "")

    def repeat(match: re.Match[str]) -> str:
        at_most(
            "a repeat in pipeline-model-parallel-layout",
            len(match[1]) * int(match[2]),
            _LONGEST_PATTERN,
        )
        return match[1] * int(match[2])

    for repeated in (r"\((.+?)\)\*(\d{1,4})", r"(.)\*(\d{1,4})"):
        text = re.sub(repeated, repeat, text)
    chunks = [chunk.count("t") for chunk in text.split("|")]
    if stray := set(text) - set("EtmL|"):
        raise UserError(f"pipeline-model-parallel-layout has a stray {min(stray)!r}")
    if sum(chunks) != layers or len(chunks) % pp:
        raise UserError(
            f"pipeline-model-parallel-layout has {sum(chunks)} layers in {len(chunks)} chunks, "
            f"but needs {layers} in a multiple of {pp}"
        )
    return chunks


def _virtual_stages(flags: Mapping[str, Any], layers_in_stage: int) -> int:
    if chunk := flags.get("num_layers_per_virtual_pipeline_stage"):
        if layers_in_stage % chunk:
            raise UserError(
                f"num-layers-per-virtual-pipeline-stage {chunk} does not divide "
                f"a stage's {layers_in_stage} layers"
            )
        return layers_in_stage // chunk
    return flags.get("num_virtual_stages_per_pipeline_rank") or 1


def pipeline_chunks(flags: Mapping[str, Any], layers: int, pp: int) -> tuple[int, ...]:
    """The size of each run of layers, in the model's order. Stage `i % pp` holds run `i`."""
    if layout := flags.get("pipeline_model_parallel_layout"):
        return tuple(_laid_out(str(layout), layers, pp))
    if len(segments := hybrid_pattern(flags).partition("/")[0].split("|")) > 1:
        if len(segments) % pp:
            raise UserError(
                f"hybrid-layer-pattern has {len(segments)} chunks, but needs a multiple of {pp}"
            )
        return tuple(map(len, segments))
    first = flags.get("decoder_first_pipeline_num_layers") or 0
    last = flags.get("decoder_last_pipeline_num_layers") or 0
    embedding = bool(flags.get("account_for_embedding_in_pipeline_split"))
    loss = bool(flags.get("account_for_loss_in_pipeline_split"))
    even_stages = pp - bool(first) - bool(last)
    rest = layers + embedding + loss - first - last
    if even_stages < 0 or rest < even_stages or (rest % even_stages if even_stages else rest):
        raise UserError(f"{layers} layers do not divide over pipeline-model-parallel-size {pp}")
    sizes = [rest // even_stages for _ in range(even_stages)]
    sizes = [first] * bool(first) + sizes + [last] * bool(last)
    virtual = flags.get("virtual_pipeline_model_parallel_size")
    virtual = (virtual or _virtual_stages(flags, max(sizes))) if pp > 1 else 1
    if uneven := [size for size in sizes if size % virtual]:
        raise UserError(f"a stage's {uneven[0]} layers do not divide into {virtual} virtual stages")
    chunks = [size // virtual for size in sizes] * virtual
    chunks[0] -= embedding
    chunks[-1] -= loss
    return tuple(chunks)


@cache
def stages_of(chunks: tuple[int, ...], pp: int, kinds: tuple[str, ...]) -> tuple[Stage, ...]:
    held: list[list[str]] = [[] for _ in range(pp)]
    start = 0
    for index, size in enumerate(chunks):
        held[index % pp] += kinds[start : start + size]
        start += size
    return tuple(map(Stage.of, held))
