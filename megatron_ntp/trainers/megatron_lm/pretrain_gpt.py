"""The training script that `megatron-ntp run` uses when it is given none.

It is an ordinary Megatron script, of the same shape as Megatron-LM's, and knows nothing of NTP.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import StragglerDetector, get_attr_wrapped_model, get_batch_on_this_cp_rank
from megatron.training import get_args, get_tokenizer, pretrain
from megatron.training.argument_utils import (
    gpt_config_from_args,
    hybrid_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import parse_and_validate_args
from megatron.training.training import update_seqlen_stats_from_cu_seqlens
from megatron.training.utils import get_blend_and_blend_per_split, is_first_or_last_pipeline_stage

from megatron_ntp.errors import UserError
from megatron_ntp.features.supported import packs_sequences
from megatron_ntp.trainers.common.refusals import rejections

_STRAGGLERS = StragglerDetector()
_TOKEN_FIELDS = ("tokens", "labels", "position_ids", "loss_mask")
_DATASET_OPTIONS = {
    "random_seed": "seed",
    "sequence_length": "seq_length",
    "path_to_cache": "data_cache_path",
    "create_attention_mask": "create_attention_mask_in_dataloader",
    "inter_document_masking": "dataloader_inter_document_masking",
    "fast_cache_load": "dataloader_fast_cache_load",
    "defer_npy_index_mmap": "dataloader_defer_npy_index_mmap",
    **{
        name: name
        for name in (
            "allow_ambiguous_pad_tokens",
            "eod_mask_loss",
            "full_validation",
            "mid_level_dataset_surplus",
            "mmap_bin_files",
            "multiple_validation_sets",
            "num_dataset_builder_threads",
            "object_storage_cache_path",
            "reset_attention_mask",
            "reset_position_ids",
            "split",
        )
    },
}


def _next_batch(data_iterator: Any, is_training: bool) -> dict[str, torch.Tensor]:
    """The first rank of the TP group reads a microbatch, and shares it."""
    args, group = get_args(), parallel_state.get_tensor_model_parallel_group()
    size = args.micro_batch_size if is_training else args.eval_micro_batch_size
    length, gpu = args.seq_length, torch.cuda.current_device()
    shared = [torch.empty(len(_TOKEN_FIELDS), size, length, dtype=torch.long, device=gpu)]
    if args.reset_attention_mask:  # any other mask is the plain causal one, which is the default
        shared.append(torch.empty(size, 1, length, length, dtype=torch.bool, device=gpu))
    if group.rank() == 0:
        sample = next(data_iterator)
        shared[0].copy_(torch.stack([sample[name].long() for name in _TOKEN_FIELDS]))
        if args.reset_attention_mask:
            shared[1].copy_(sample["attention_mask"])
    for tensor in shared:
        dist.broadcast(tensor, group=group, group_src=0)
    return dict(zip((*_TOKEN_FIELDS, "attention_mask"), (*shared[0], *shared[1:]), strict=False))


def loss_func(loss_mask: torch.Tensor, losses: torch.Tensor) -> Any:
    total, tokens = (losses.float() * loss_mask).sum(), loss_mask.sum().int()
    if get_args().check_for_nan_in_loss_and_grad and not get_args().fp16:
        get_rerun_state_machine().validate_result(
            result=total,
            rejection_func=lambda value: not torch.isfinite(value),
            message="found NaN or Inf in the loss",
            tolerance=0.0,
            fatal=True,
        )
    if get_args().check_for_spiky_loss:
        machine, factor = get_rerun_state_machine(), getattr(get_args(), "spiky_loss_factor", 10)
        machine.validate_result(
            result=total,
            rejection_func=partial(machine.is_unexpectedly_large, threshold=factor, context="loss"),
            message="Spiky loss",
            tolerance=0.0,
            fatal=False,
        )
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens.float()])}


def _pack(batch: dict[str, torch.Tensor]) -> PackedSeqParams:
    """Make the microbatch one row, in which each document's positions start from 0."""
    batch.update({name: rows.view(1, -1) for name, rows in batch.items()})
    starts = (batch["position_ids"][0] == 0).nonzero().flatten()
    bounds = F.pad(starts, (0, 1), value=batch["tokens"].size(1)).int()
    update_seqlen_stats_from_cu_seqlens(bounds)
    longest = int(bounds.diff().max())
    return PackedSeqParams("thd", bounds, bounds, max_seqlen_q=longest, max_seqlen_kv=longest)


def _needs_batch(vp_stage: int | None) -> bool:
    args = get_args()
    if args.mtp_num_layers and args.pipeline_model_parallel_layout:
        return True  # which may put the further predictions on any stage
    return packs_sequences(args) or is_first_or_last_pipeline_stage(vp_stage)


def forward_step(data_iterator: Any, model: Any, return_schedule_plan: bool = False) -> Any:
    batch: Any = {}
    if _needs_batch(get_attr_wrapped_model(model, "vp_stage")):
        with _STRAGGLERS(bdata=True):
            batch = _next_batch(data_iterator, model.training)
    packing = _pack(batch) if packs_sequences(get_args()) else None
    if batch and (peers := parallel_state.get_context_parallel_group()).size() > 1:
        batch = get_batch_on_this_cp_rank(batch, False, peers)
    inputs = [batch.get(name) for name in ("tokens", "position_ids", "attention_mask")]
    labels, loss_mask = batch.get("labels"), batch.get("loss_mask")
    run = model.build_schedule_plan if return_schedule_plan else model
    with _STRAGGLERS:
        losses = run(*inputs, labels=labels, loss_mask=loss_mask, packed_seq_params=packing)
    return losses, partial(loss_func, loss_mask)


def build_datasets(sizes: Any, vp_stage: int | None = None) -> Any:
    args = get_args()
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    if not (args.mock_data or blend or blend_per_split):
        raise UserError("there is no data to train on: give --data-path or --mock-data")
    offered = GPTDatasetConfig.__dataclass_fields__
    options = {f: getattr(args, flag) for f, flag in _DATASET_OPTIONS.items() if f in offered}
    config = GPTDatasetConfig(
        blend=blend, blend_per_split=blend_per_split, tokenizer=get_tokenizer(), **options
    )

    def reads_data() -> bool:
        is_first_of_group = parallel_state.get_tensor_model_parallel_rank() == 0
        return is_first_of_group and _needs_batch(vp_stage)

    dataset = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(dataset, sizes, reads_data, config).build()


build_datasets.is_distributed = True  # type: ignore[attr-defined]


def main(forward: Any = forward_step) -> None:
    args = parse_and_validate_args(
        lambda parser: parser.set_defaults(tokenizer_type="GPT2BPETokenizer") or parser
    )
    beyond_this_script = {
        "--sft": args.sft,
        "--fim-data": args.fim_data,
        "--use-varlen-dataset": args.use_varlen_dataset,
        "--context-parallel-size": args.context_parallel_size > 1 and packs_sequences(args),
    }
    for flag in (flag for flag, is_given in beyond_this_script.items() if is_given):
        raise UserError(f"{flag} needs Megatron-LM's own pretrain_gpt.py as this job's script")
    with rejections():
        describe_model = (
            hybrid_config_from_args if args.hybrid_layer_pattern else gpt_config_from_args
        )
        config = pretrain_cfg_container_from_args(args, describe_model(args))
        if hasattr(config, "validate"):
            config.validate()
    pretrain(config, build_datasets, ModelType.encoder_or_decoder, forward)


if __name__ == "__main__":
    main()
