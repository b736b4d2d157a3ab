"""What NTP needs of `megatron.core`, whichever trainer runs it. Start-up looks for all of it."""

from megatron_ntp.compat import lookup, patches

PATCHES: patches.Table = {
    "megatron.core.parallel_state": {
        "initialize_model_parallel": "tensor_model_parallel_size",
        "RankGenerator": "tp ep dp pp cp",
    },
    "megatron.core.transformer.moe.router": {
        "sinkhorn": "cost",
        "apply_router_token_dropping": "routing_probs routing_map",
        "get_tokens_per_expert_and_token_count": "routing_map reduce_group",
    },
    "megatron.core.pipeline_parallel.schedules": {"create_cudagraphs": ""},
    "megatron.core.transformer.cuda_graphs": {"get_num_microbatches": ""},
    "megatron.core.transformer.cuda_graphs:CudaGraphManager": {
        "__call__": "self megatron_module args kwargs"
    },
    "megatron.core.transformer.cuda_graphs:TECudaGraphHelper": {"create_cudagraphs": "self"},
    "megatron.core.rerun_state_machine:RerunStateMachine": {
        "validate_result": "self result rejection_func message",
        "should_checkpoint_and_exit": "self",
    },
    "megatron.core.rerun_state_machine:RerunDataIterator": {"__next__": "self"},
    "megatron.core.models.gpt.gpt_layer_specs": {"get_gpt_layer_local_submodules": ""},
    "megatron.core.datasets.blended_megatron_dataset_builder:BlendedMegatronDatasetBuilder": {
        "build": "self"
    },
}
# Their handlers only skip or mend what these do, so a Megatron that lacks them needs no patch.
OPTIONAL_PATCHES: patches.Table = {
    "megatron.core.pipeline_parallel.utils": {"set_ideal_affinity_for_current_gpu": ""},
    "megatron.core.datasets.utils": {"compile_helpers": ""},
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer": {
        "_set_main_param_and_optimizer_states": "self"
    },
}
_MODEL = "megatron.core.models.common.language_module.language_module:LanguageModule"
# Module, or module:class -> its names. Many are first used in a recovery.
NAMES = {
    "megatron.core.datasets.gpt_dataset": "GPTDataset GPTDatasetConfig MockGPTDataset",
    "megatron.core.distributed:DistributedDataParallel": (
        "bucket_groups buffers ddp_config disable_forward_pre_hook dp_cp_group "
        "expert_parallel_bucket_groups expert_parallel_buffers finish_grad_sync grad_accs no_sync "
        "param_to_bucket_group remove_forward_pre_hook_handles start_param_sync tp_group "
        "zero_grad_buffer"
    ),
    "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucket": (
        "grad_data gradient_scaling_factor param_to_index params"
    ),
    "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup": (
        "buckets check_grads golden_per_param_grad_ready_counts grad_reduce_handle "
        "is_last_microbatch params "
        "per_param_grad_ready_counts register_grad_ready start_grad_sync start_param_sync"
    ),
    "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBuffer": (
        "buckets data_parallel_group"
    ),
    "megatron.core.fp8_utils": "get_fp8_recipe",
    "megatron.core.models.backends": "WrappedTorchNorm",
    "megatron.core.models.gpt:GPTModel": "build_schedule_plan output_layer tp_group",
    _MODEL: "shared_embedding_or_output_weight",
    "megatron.core.models.hybrid.hybrid_layer_specs": "hybrid_stack_spec",
    "megatron.core.models.hybrid.hybrid_model:HybridModel": "mtp_process output_layer tp_group",
    "megatron.core.ssm.gated_delta_net:GatedDeltaNet": (
        "A_log conv1d dt_bias in_proj in_proj_split_sections out_norm out_proj"
    ),
    "megatron.core.ssm.mamba_layer": "MambaLayer",
    "megatron.core.ssm.mamba_mixer:MambaMixer": (
        "A_log D _ssm_training conv1d_bias conv1d_weight cp dt_bias in_proj norm out_proj rmsnorm"
    ),
    "megatron.core.ssm.mamba_context_parallel:MambaContextParallel": (
        "A_log_cp1 D_cp1 conv1d_bias_cp1 conv1d_weight_cp1 dt_bias_cp1"
    ),
    "megatron.core.num_microbatches_calculator": (
        "_GLOBAL_NUM_MICROBATCHES_CALCULATOR get_current_global_batch_size "
        "get_current_running_global_batch_size get_num_microbatches update_num_microbatches"
    ),
    "megatron.core.optimizer": "MegatronOptimizer OptimizerConfig USING_PYTORCH_OPTIMIZER",
    "megatron.core.optimizer_param_scheduler": "OptimizerParamScheduler",
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer": (
        "_copy_main_params_to_model_params _get_model_param_range_map get_loss_scale "
        "init_state_fn model_param_gbuf_map model_param_group_index_map step_with_ready_grads"
    ),
    "megatron.core.optimizer.optimizer:Float16OptimizerWithFloat16Params": (
        "_copy_main_params_to_model_params"
    ),
    "megatron.core.parallel_state": (
        "get_amax_reduction_group get_context_parallel_group get_data_parallel_world_size "
        "get_expert_model_parallel_world_size get_expert_tensor_parallel_world_size "
        "get_pipeline_model_parallel_group get_pipeline_model_parallel_rank "
        "get_tensor_and_data_parallel_group get_tensor_model_parallel_group "
        "get_tensor_model_parallel_rank get_tensor_model_parallel_world_size "
        "get_pipeline_model_parallel_world_size get_virtual_pipeline_model_parallel_world_size "
        "is_pipeline_last_stage set_data_parallel_rank set_tensor_model_parallel_rank"
    ),
    "megatron.core.process_groups_config": "ProcessGroupCollection",
    "megatron.core.pipeline_parallel": "get_forward_backward_func",
    "megatron.core.tensor_parallel": (
        "ColumnParallelLinear RowParallelLinear gather_from_sequence_parallel_region "
        "copy_to_tensor_model_parallel_region get_cuda_rng_tracker "
        "reduce_from_tensor_model_parallel_region"
    ),
    "megatron.core.transformer.attention:SelfAttention": (
        "core_attention get_query_key_value_tensors hidden_size_per_attention_head k_layernorm "
        "linear_proj linear_qkv q_layernorm"
    ),
    "megatron.core.transformer.cuda_graphs": (
        "CudaGraphManager _CudagraphGlobalRecord _set_capture_end delete_cuda_graphs"
    ),
    "megatron.core.transformer.moe.moe_layer": "MoESubmodules",
    "megatron.core.transformer.moe.moe_layer:MoELayer": (
        "ep_group local_expert_indices num_local_experts route set_layer_number"
    ),
    "megatron.core.transformer.moe.moe_logging": (
        "destroy_moe_metrics_tracker get_moe_metrics_tracker"
    ),
    "megatron.core.transformer.moe.router:TopKRouter": (
        "_maintain_float32_expert_bias apply_z_loss enable_expert_bias gating"
    ),
    "megatron.core.transformer.multi_latent_attention": "MLASelfAttention",
    "megatron.core.transformer.multi_token_prediction": (
        "MTPLossLoggingHelper MultiTokenPredictionLayer"
    ),
    "megatron.core.transformer.moe.moe_utils": "compute_routing_scores_for_aux_loss",
    "megatron.core.transformer": "TransformerConfig TransformerLayer",
    "megatron.core.transformer.pipeline_parallel_layer_layout": "PipelineParallelLayerLayout",
    "megatron.core.transformer.spec_utils": "ModuleSpec",
    "megatron.core.utils": (
        "PkgVersion StragglerDetector _te_version get_model_config is_te_min_version unwrap_model"
    ),
    "megatron.core.rerun_state_machine": "EXIT_CODE_RESUME_TO_DISAMBIGUATE get_rerun_state_machine",
    "megatron.core.timers:Timer": "_elapsed _start_time _started",
}

patches.declare(PATCHES, OPTIONAL_PATCHES, {_MODEL: {"__new__": ""}})


def let_models_choose_their_class() -> None:
    """Scripts and builders import the stock classes, so those have to choose their subclasses."""
    new_model = patches.dispatcher("LanguageModule.__new__", object.__new__)
    lookup.find(_MODEL).__new__ = staticmethod(lambda cls, *args, **kwargs: new_model(cls))
