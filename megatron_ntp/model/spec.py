"""Which layer splits how: one row for each type of module that a degraded replica can build."""

import dataclasses
from abc import ABC
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from torch.distributed import ProcessGroup

from megatron_ntp.errors import UserError
from megatron_ntp.layout.split import ffn_span
from megatron_ntp.model.attention import UnevenLatentAttention, UnevenSelfAttention
from megatron_ntp.model.fp8 import alignment
from megatron_ntp.model.linear import uneven_columns, uneven_rows
from megatron_ntp.model.mixers import StraddlingGroupsMixer, UnevenGatedDeltaNet, WholeGroupsMixer
from megatron_ntp.model.moe import Loads, UnevenMoELayer
from megatron_ntp.model.mtp import UnevenPredictionLayer
from megatron_ntp.model.padding import Padding

_OF_ANY_CLASS = vars(ABC).keys() - {"__slots__"}


@dataclass(frozen=True)
class Target:
    """The rank that a spec is split for."""

    config: TransformerConfig
    tp_group: ProcessGroup
    padding: Padding
    loads: Loads


@dataclass(frozen=True, kw_only=True)
class Splitter:
    """`audit` accepts what the patterns here describe, so they must name only what `split` does."""

    split: Callable[[Any, Target], Any]
    """From the module's spec to a copy that builds this rank's share of it."""
    place: str
    """A pattern for the module's path in the model."""
    weights: str
    """A pattern for the paths, below the module, of the layers whose parameters it knows."""
    own: str = ""
    """A pattern for the names of the parameters that it has beside those."""
    parts: Mapping[str, set[str]] = field(default_factory=dict)
    """Patterns for paths below the module, with the types that may stand there."""


class Unsplittable(UserError):
    def __init__(self, part: str) -> None:
        super().__init__(
            f"NTP cannot split {part} over a smaller TP group: it knows only the layers of "
            "Megatron's GPTModel and HybridModel. Run this model without --enable-ntp."
        )


# A spec is a `ModuleSpec`, or a `partial` of a class or of one of its class methods.
def _is_megatrons(kind: type) -> bool:
    return kind.__module__.startswith("megatron.core.")


def behaviour_of(kind: Any) -> Any:
    """The class itself, or its base if it only renames that, as Bridge's Qwen3.5 layers do."""
    is_empty = isinstance(kind, type) and vars(kind).keys() <= _OF_ANY_CLASS
    if is_empty and not _is_megatrons(kind) and [*map(_is_megatrons, kind.__bases__)] == [True]:
        return kind.__base__
    return kind


def _type_name(spec: Any) -> str:
    build = spec.module if isinstance(spec, ModuleSpec) else getattr(spec, "func", spec)
    return behaviour_of(getattr(build, "__self__", build)).__name__


def _submodules(spec: Any) -> Any:
    return spec.submodules if isinstance(spec, ModuleSpec) else spec.keywords["submodules"]


def _with_submodules(spec: Any, **changes: Any) -> Any:
    replace: Any = dataclasses.replace if isinstance(spec, ModuleSpec) else partial
    return replace(spec, submodules=dataclasses.replace(_submodules(spec), **changes))


def _split_parts(names: str, spec: Any, target: Target) -> Any:
    stock = _submodules(spec)
    parts = {name: uneven_spec(getattr(stock, name), target) for name in names.split()}
    return _with_submodules(spec, **parts)


def _split_stack(spec: Any, target: Target) -> Any:
    """It has a spec for each kind of layer. The audit has seen those that the pattern uses."""

    def split_all(kinds: Any) -> Any:
        uneven = {}
        for name, each in vars(kinds).items():
            with suppress(Unsplittable):
                if name == "mtp_stack_submodules":
                    uneven[name] = each and split_all(each)
                elif name == "mtp_block_spec":
                    uneven[name] = each and dataclasses.replace(
                        each, submodules=uneven_spec(each.submodules, target)
                    )
                elif name.endswith("_layer"):
                    uneven[name] = None
                    uneven[name] = uneven_spec(each, target)
        return dataclasses.replace(kinds, **uneven)

    return dataclasses.replace(spec, submodules=split_all(spec.submodules))


def _split_mamba(spec: Any, target: Target) -> Any:
    straddles = target.config.mamba_num_groups % target.tp_group.size()
    return dataclasses.replace(
        spec, module=StraddlingGroupsMixer if straddles else WholeGroupsMixer
    )


def _split_attention(uneven: type, spec: Any, target: Target) -> Any:
    params = spec.params | {"padding": target.padding}
    return dataclasses.replace(spec, module=uneven, params=params)


def _split_mlp(spec: Any, target: Target, width: int | None = None) -> Any:
    config, group, stock = target.config, target.tp_group, _submodules(spec)
    width = width or config.ffn_hidden_size
    start, stop = ffn_span(width, group.size(), group.rank(), alignment(config))
    # A gated MLP's first matrix is the gate's rows, then the up projection's.
    blocks = (0, width) if config.gated_linear_unit else (0,)
    columns = [(block + start, block + stop) for block in blocks]
    return _with_submodules(
        spec,
        linear_fc1=partial(uneven_columns(stock.linear_fc1), spans=columns),
        linear_fc2=partial(uneven_rows(stock.linear_fc2), spans=[(start, stop)]),
    )


def _split_experts(spec: Any, target: Target) -> Any:
    parts = _submodules(spec)
    if width := target.config.moe_shared_expert_intermediate_size:
        shared = _split_mlp(parts.shared_experts, target, width)
        parts = dataclasses.replace(parts, shared_experts=shared)
    return partial(UnevenMoELayer, submodules=parts, padding=target.padding, loads=target.loads)


def _split_prediction_layer(spec: Any, target: Target) -> Any:
    spec = _split_parts("mtp_model_layer", spec, target)
    return dataclasses.replace(spec, module=UnevenPredictionLayer)


_PREDICTION = r"mtp\.layers\.\d+"
_STACK = rf"(decoder|{_PREDICTION}\.mtp_model_layer)"
_LAYER = rf"({_STACK}\.layers\.\d+|{_PREDICTION}\.mtp_model_layer)"
_COLUMNS = {"ColumnParallelLinear", "TEColumnParallelLinear", "TELayerNormColumnParallelLinear"}
_ROWS = {"RowParallelLinear", "TERowParallelLinear"}
_CORES = {"DotProductAttention", "TEDotProductAttention", "PortableAttention"}

# By name, as Transformer Engine's types exist only where it is installed.
SPLITTERS = {
    **dict.fromkeys(
        ["TransformerLayer", "MLPLayer", "MoETransformerLayer"],
        Splitter(
            split=partial(_split_parts, "self_attention mlp"),
            place=_LAYER,
            weights="(input|pre_mlp)_layernorm",
        ),
    ),
    "HybridStack": Splitter(
        split=_split_stack, place=rf"{_PREDICTION}\.mtp_model_layer", weights="final_norm"
    ),
    "MambaLayer": Splitter(split=partial(_split_parts, "mixer"), place=_LAYER, weights="norm"),
    "MambaMixer": Splitter(
        split=_split_mamba,
        place=rf"{_LAYER}\.mixer",
        weights="(in|out)_proj|norm",
        own="conv1d_(weight|bias)|dt_bias|A_log|D",
        parts={"in_proj": _COLUMNS, "out_proj": _ROWS},
    ),
    "GatedDeltaNet": Splitter(
        split=lambda spec, _: dataclasses.replace(spec, module=UnevenGatedDeltaNet),
        place=rf"{_LAYER}\.self_attention",
        weights="(in|out)_proj|out_norm|conv1d",
        own="dt_bias|A_log",
        parts={"in_proj": _COLUMNS, "out_proj": _ROWS},
    ),
    "IdentityOp": Splitter(
        split=lambda spec, _: spec, place=rf"{_LAYER}\.(self_attention|mlp)", weights=""
    ),
    "MultiTokenPredictionLayer": Splitter(
        split=_split_prediction_layer,
        place=_PREDICTION,
        weights="(e|h)norm|eh_proj|final_layernorm",
        parts={"eh_proj": _COLUMNS},
    ),
    "SelfAttention": Splitter(
        split=partial(_split_attention, UnevenSelfAttention),
        place=rf"{_LAYER}\.self_attention",
        weights="linear_(qkv|proj)|(q|k)_layernorm|core_attention",
        parts={"linear_qkv": _COLUMNS, "core_attention": _CORES, "linear_proj": _ROWS},
    ),
    "MLASelfAttention": Splitter(
        split=partial(_split_attention, UnevenLatentAttention),
        place=rf"{_LAYER}\.self_attention",
        weights="linear_(proj|q_proj|(q|kv)_(up|down)_proj)|(q|kv)_layernorm|core_attention",
        parts={
            "linear_(q|kv)_down_proj": {"TELinear", "DuplicatedLinear"},
            "linear_(q|q_up|kv_up)_proj": _COLUMNS,
            "core_attention": _CORES,
            "linear_proj": _ROWS,
        },
    ),
    "MLP": Splitter(
        split=_split_mlp,
        place=rf"{_LAYER}\.mlp",
        weights="linear_fc[12]",
        parts={"linear_fc1": _COLUMNS, "linear_fc2": _ROWS},
    ),
    "MoELayer": Splitter(
        split=_split_experts,
        place=rf"{_LAYER}\.mlp",
        weights=r"router|fc[12]_latent_proj|shared_experts"
        r"|(shared_)?experts\.(local_experts\.\d+\.)?linear_fc[12]",
        parts={
            "fc[12]_latent_proj": {"TELinear"},
            "router": {"TopKRouter"},
            "experts": {"SequentialMLP", "TEGroupedMLP"},
            "shared_experts": {"SharedExpertMLP"},
            r".*\.linear_fc1": _COLUMNS | {"TEColumnParallelGroupedLinear"},
            r".*\.linear_fc2": _ROWS | {"TERowParallelGroupedLinear"},
        },
    ),
}


def uneven_spec(spec: Any, target: Target) -> Any:
    """A copy of the spec of a block, a layer or a part of one, for the target's share of it."""
    if spec is None:
        return None
    if hasattr(spec, "layer_specs"):
        layers = [uneven_spec(layer, target) for layer in spec.layer_specs]
        return dataclasses.replace(spec, layer_specs=layers)
    if (name := _type_name(spec)) not in SPLITTERS:
        raise Unsplittable(f"the layer {name}")
    return SPLITTERS[name].split(spec, target)
