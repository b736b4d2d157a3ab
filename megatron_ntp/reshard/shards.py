"""Reads the layout of a stage's parameters out of Megatron's DDP."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model

from megatron_ntp.compat.mcore import ddp, mixers, names, te_state
from megatron_ntp.compat.mcore.ddp import Chunks
from megatron_ntp.layout.shards import Grid, ParamInfo, StageShards
from megatron_ntp.layout.split import Span
from megatron_ntp.layout.transfers import Box

# Experts as separate modules, and as the numbered weights of a grouped GEMM.
_LOCAL_EXPERT = (
    re.compile(r"(?P<layer>.*)\.experts\.local_experts\.(?P<index>\d+)\.(?P<part>.*)"),
    re.compile(r"(?P<layer>.*)\.experts\.(?P<part>linear_fc\d\.(weight|bias))(?P<index>\d+)"),
)
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")


def _with_experts_number(model: torch.nn.Module, name: str) -> str:
    for pattern in _LOCAL_EXPERT:
        if match := pattern.fullmatch(name):
            layer: Any = model.get_submodule(match["layer"])
            expert = layer.local_expert_indices[int(match["index"])]
            return f"{match['layer']}.experts.{expert}.{match['part']}"
    return name


def named_parameters(chunks: Chunks) -> dict[str, Any]:
    """In forward order, under names that are the same on healthy and degraded ranks."""
    return {
        names.in_whole_model(model, index, _with_experts_number(model, name)): param
        for index, model in enumerate(map(unwrap_model, chunks))
        for name, param in model.named_parameters()
    }


def frozen_parameters(chunks: Chunks) -> dict[str, torch.nn.Parameter]:
    """Those that were frozen before the model was put in DDP. Any others still have gradients."""
    in_ddp = {param for bucket, _ in ddp.buckets(chunks) for param in bucket.params}
    return {name: param for name, param in named_parameters(chunks).items() if param not in in_ddp}


def stands_for(name: str) -> str:
    """A parameter that every rank has, and uses just before this one: for an expert, its router."""
    expert = _EXPERT.fullmatch(name)
    return expert[1].removesuffix("experts") + "router.weight" if expert else name


def view_of(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    size, strides = (box.rows, box.columns), (box.stride, 1)
    return tensor.as_strided(size, strides, tensor.storage_offset() + box.offset)


def bit_sum(tensor: torch.Tensor) -> torch.Tensor:
    """An exact checksum that adds up, modulo 2³², over the parts of a tensor however it is cut."""
    stored = te_state.stored_bytes(tensor) if te_state.is_quantized(tensor) else tensor.data
    words = {1: torch.uint8, 2: torch.int16}.get(stored.element_size(), torch.int32)
    return stored.view(words).sum(dtype=torch.int32).long()  # wider, it would copy the tensor


def _is_summed_over_tp(name: str, param: Any, config: TransformerConfig) -> bool:
    """Whether `finalize_model_grads` will add this gradient up over the TP group."""
    return bool(
        (config.sequence_parallel and getattr(param, "sequence_parallel", False))
        or (config.qk_layernorm and ("q_layernorm" in name or "k_layernorm" in name))
        or getattr(param, "sum_gradients_across_tp_domain", False)
    )


def _split(
    name: str, param: Any, config: TransformerConfig, unequal: Mapping[Any, Sequence[int]]
) -> tuple[int | None, Sequence[int]]:
    """The dimension that TP splits, and the blocks that it splits one by one."""
    if not _EXPERT.fullmatch(name):
        if getattr(param, "tensor_model_parallel", False):
            return param.partition_dim, unequal.get(param) or (1,) * param.partition_stride
        return None, (1,)
    # By name, as grouped GEMMs do not record that a gated matrix is two blocks.
    if ".linear_fc1." in name:
        return 0, (1, 1) if config.gated_linear_unit else (1,)
    return 1 if name.endswith("weight") else None, (1,)


def _holders(name: str, config: TransformerConfig, group_size: int) -> Iterator[tuple[str, Grid]]:
    """The parameters that lie where this rank has `name`: other ranks have other experts there."""
    if not (expert := _EXPERT.fullmatch(name)):
        tp_ranks = parallel_state.get_tensor_model_parallel_world_size()
        yield name, Grid(tp_ranks, group_size // tp_ranks, tp_ranks)
        return
    tp_ranks = parallel_state.get_expert_tensor_parallel_world_size()
    ranks = parallel_state.get_expert_model_parallel_world_size()
    each, step = config.num_moe_experts // ranks, tp_ranks * ranks
    for rank in range(ranks):
        number = rank * each + int(expert[2]) % each
        yield (
            f"{expert[1]}.{number}.{expert[3]}",
            Grid(tp_ranks, group_size // step, step, rank * tp_ranks),
        )


def _buckets_on_paper(chunks: Chunks) -> list[tuple[int, dict[Any, Span]]]:
    """For the frozen parameters, so that they too have owners among the healthy replicas."""
    places: dict[object, dict[Any, Span]] = defaultdict(dict)
    sizes: Counter[object] = Counter()
    for name, param in frozen_parameters(chunks).items():
        kind = param.dtype, bool(_EXPERT.fullmatch(name))
        places[kind][param] = sizes[kind], sizes[kind] + param.numel()
        sizes[kind] += param.numel()
    return [(sizes[kind], places[kind]) for kind in places]


def describe(chunks: Chunks, sole_owners: Mapping[Any, int]) -> StageShards:
    name_of = {param: name for name, param in named_parameters(chunks).items()}
    position = {param: index for index, param in enumerate(name_of)}
    group_size, config = chunks[0].tp_group.size() * chunks[0].dp_cp_group.size(), chunks[0].config
    in_backward_order = sorted(
        (bucket for bucket, _ in ddp.buckets(chunks)),
        key=lambda b: -min(position[p] for p in b.params),
    )
    trained = [(bucket.grad_data.numel(), bucket.param_to_index) for bucket in in_backward_order]
    buckets, params = trained + _buckets_on_paper(chunks), []
    unequal = mixers.unequal_blocks(chunks)
    for index, (_, places) in enumerate(buckets):
        for param, flat in sorted(places.items(), key=lambda item: item[1]):
            dim, blocks = _split(name_of[param], param, config, unequal)
            rows, columns = param.size(0), param.numel() // param.size(0)
            summed = _is_summed_over_tp(name_of[param], param, config)
            for name, grid in _holders(name_of[param], config, group_size):
                tp_ranks, is_expert = grid.tp_ranks, bool(_EXPERT.fullmatch(name))
                shape = (
                    rows * (tp_ranks if dim == 0 else 1),
                    columns * (tp_ranks if dim == 1 else 1),
                )
                kind = is_expert, index >= len(trained), sole_owners.get(param)
                params.append(ParamInfo(name, shape, dim, blocks, summed, index, flat, grid, *kind))
    return StageShards(group_size, [size for size, _ in buckets], params)
