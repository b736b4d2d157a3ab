"""Has Megatron build a team's planned stages and recomputation, as if its flags had said so."""

from argparse import Namespace
from collections.abc import Iterable
from itertools import islice
from typing import Any

from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

from megatron_ntp.features import table as features
from megatron_ntp.layout.cuts import Build

_LAYOUT = "pipeline_model_parallel_layout"
_OTHER_WAYS_TO_CUT = dict.fromkeys(
    [
        "decoder_first_pipeline_num_layers",
        "decoder_last_pipeline_num_layers",
        "num_layers_in_first_pipeline_stage",
        "num_layers_in_last_pipeline_stage",
        "num_layers_per_virtual_pipeline_stage",
        "num_virtual_stages_per_pipeline_rank",
    ]
) | {"account_for_embedding_in_pipeline_split": False, "account_for_loss_in_pipeline_split": False}
_NOT_INTERLEAVED = {
    "overlap_p2p_comm": False,
    "overlap_p2p_comm_warmup_flush": False,
    "batch_p2p_comm": True,
    "align_param_gather": False,
}
_IN_ONE_STAGE = {_LAYOUT: None, "defer_embedding_wgrad_compute": False, "wgrad_deferral_limit": 0}


def _layers_in_chunks(build: Build, args: Namespace) -> dict[str, str]:
    if not args.hybrid_layer_pattern:
        layers = "|".join("t" * size for size in build.chunks)
        return {_LAYOUT: f"E{layers}{'m' * (args.mtp_num_layers or 0)}L"}
    decoder, *predictions = args.hybrid_layer_pattern.split("/")
    kinds = iter(decoder.replace("|", ""))
    layers = "|".join("".join(islice(kinds, size)) for size in build.chunks)
    return {"hybrid_layer_pattern": "/".join([layers, *predictions])}


def _cut(build: Build, args: Namespace) -> dict[str, Any]:
    virtual = build.virtual_stages
    options = _OTHER_WAYS_TO_CUT | {
        "pipeline_model_parallel_size": build.depth,
        "transformer_pipeline_model_parallel_size": build.depth,
        "virtual_pipeline_model_parallel_size": virtual if virtual > 1 else None,
        "microbatch_group_size_per_vp_stage": build.depth,
        **_layers_in_chunks(build, args),
    }
    if virtual == 1:
        options |= _NOT_INTERLEAVED
    elif not args.virtual_pipeline_model_parallel_size:  # Megatron's default, which it had changed
        options |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    return options | ({} if build.depth > 1 else _IN_ONE_STAGE)


def _recomputing(layers: int) -> dict[str, Any]:
    return {
        "recompute_granularity": "full",
        "recompute_method": "block",
        "recompute_num_layers": layers,
        "recompute_modules": [],
        "moe_layer_recompute": False,
    }


def set_up(build: Build, args: Namespace, configs: Iterable[Any]) -> set[str]:
    """`configs` are all that hold options, `args` among them. Returns those that it has set."""
    options = _cut(build, args) if build.chunks else {}
    options |= _recomputing(build.recomputed) if build.recomputed else {}
    text = options.get(_LAYOUT)
    parsed = {_LAYOUT: PipelineParallelLayerLayout(text, build.depth)} if text else {}
    for config in configs:
        features.set_options(options if config is args else options | parsed, config)
    return set(options)
