"""What NTP needs of `megatron.training`. Start-up looks for all of it."""

from megatron_ntp.compat import patches

TRAINING = "megatron.training.training"
COUNTS_SAMPLES = "_get_samples_seen_in_iteration"

PATCHES: patches.Table = {
    TRAINING: {
        "pretrain": "cfg_container",
        "setup_model_and_optimizer": "",
        "get_megatron_optimizer": "",
        "get_optimizer_param_scheduler": "",
        "build_train_valid_test_datasets": "build_train_valid_test_datasets_provider",
        "build_pretraining_data_loader": "dataset consumed_samples",
        "train": "forward_step_func model optimizer opt_param_scheduler train_data_iterator",
        "train_step": "forward_step_func data_iterator model optimizer",
        "get_forward_backward_func": "",
        "finalize_model_grads": "model num_tokens",
        "evaluate": "",
        "evaluate_and_print_results": "",
        "checkpoint_and_decide_exit": "",
        "should_disable_forward_pre_hook": "",
        "num_floating_point_operations": "",
        "training_log": "loss_dict total_loss_dict",
        "save_checkpoint_and_time": "iteration",
        "save_checkpoint": "iteration",
        "maybe_finalize_async_save": "",
        "get_model": "model_provider_func",
    },
    "megatron.training.arguments": {"validate_args": "args defaults"},
    "megatron.training.global_vars": {"_build_tokenizer": ""},
    "megatron.training.initialize": {
        "init_persistent_async_worker": "rank",
        "_initialize_tp_communicators": "",
    },
    "megatron.training.checkpointing": {
        "schedule_async_save": "async_request",
        "get_checkpoint_name": "checkpoints_path iteration",
        "get_checkpoint_tracker_filename": "checkpoints_path",
    },
    "megatron.training.dist_signal_handler:DistributedSignalHandler": {"__enter__": "self"},
    "torch.profiler:profile": {"start": "self", "stop": "self"},
    "megatron.training.datasets.data_samplers": {
        "MegatronPretrainingSampler": "total_samples consumed_samples micro_batch_size",
        "MegatronPretrainingRandomSampler": (
            "dataset total_samples consumed_samples micro_batch_size"
        ),
    },
}
# Their handlers only skip or mend what these do, so a Megatron that lacks them needs no patch.
OPTIONAL_PATCHES: patches.Table = {
    TRAINING: {
        "set_jit_fusion_options": "",
        "warmup_training_kernels": "",
        "clip_qk": "",
        "dummy_train_step": "",
        "compute_throughputs_and_append_to_progress_log": "",
        "append_to_progress_log": "",
        "_get_start_time_from_progress_log": "save_dir world_size",
    },
    "megatron.training.utils.log_utils": {"safe_get_world_size": ""},
    "megatron.training.callbacks:CallbackManager": {"trigger": "self event_name"},
    "megatron.training.checkpointing": {"get_checkpoint_train_state_filename": ""},
    "megatron.training.wandb_utils": {"on_save_checkpoint_success": "checkpoint_path"},
    "megatron.training.models.dist_utils": {"build_virtual_pipeline_stages": "build_model_func"},
    "megatron.training.config.container": {"update_train_iters": "train"},
    "megatron.training.inprocess_restart": {"maybe_wrap_for_inprocess_restart": "pretrain"},
    "megatron.training.config:PretrainConfigContainer": {
        "validate": "self",
        "get_model_world_size": "self",
        "get_parallel_layout": "self model_world_size",
    },
}
NEWER_LOOP_PATCHES: patches.Table = {TRAINING: {COUNTS_SAMPLES: "losses_reduced"}}
OLDER_LOOP_PATCHES: patches.Table = {
    TRAINING: {
        "train_step": "forward_step_func data_iterator model optimizer opt_param_scheduler",
        "training_log": "loss_dict total_loss_dict learning_rate iteration",
        "checkpoint_and_decide_exit": (
            "model optimizer opt_param_scheduler iteration num_floating_point_operations_so_far"
        ),
    }
}
# Module, or module:class -> its names. Many are first used in a recovery.
NAMES = {
    "megatron.training": "get_args get_timers",
    "megatron.training.argument_utils": (
        "gpt_config_from_args hybrid_config_from_args pretrain_cfg_container_from_args"
    ),
    "megatron.training.arguments": "add_megatron_arguments parse_args",
    "megatron.training.async_utils": (
        "_async_calls_queue is_empty_async_queue maybe_finalize_async_save "
        "reset_persistent_async_worker"
    ),
    "megatron.training.checkpointing": "get_checkpoint_tracker_filename",
    "megatron.training.config:PretrainConfigContainer": (
        "checkpoint ddp logger model optimizer scheduler train validation"
    ),
    "megatron.training.dist_signal_handler:DistributedSignalHandler": "_signal_received",
    "megatron.training.global_vars": (
        "_GLOBAL_ARGS _GLOBAL_TENSORBOARD_WRITER _GLOBAL_TIMERS _GLOBAL_TOKENIZER "
        "_GLOBAL_WANDB_WRITER get_signal_handler get_tensorboard_writer "
        "get_tokenizer get_wandb_writer set_args"
    ),
    "megatron.training.initialize": "_set_random_seed",
    "megatron.training.training": (
        "_STARTUP_TIMESTAMPS _TRAIN_START_TIME destroy_global_state set_startup_timestamps"
    ),
    "megatron.training.utils": "get_blend_and_blend_per_split",
}
FLAGS = (
    "async_save calculate_per_token_loss ckpt_format context_parallel_size "
    "dist_ckpt_optim_fully_reshardable distributed_backend distributed_timeout_minutes "
    "expert_model_parallel_size expert_tensor_parallel_size global_batch_size "
    "group_query_attention load micro_batch_size num_attention_heads num_experts num_query_groups "
    "pipeline_model_parallel_size save save_interval seed seq_length sequence_parallel "
    "tensor_model_parallel_size tensorboard_log_interval train_samples use_cpu_initialization"
)
# A Megatron that lacks one of these lacks its feature, which is then off.
OPTIONAL_FLAGS = (
    "dataloader_inter_document_masking defer_embedding_wgrad_compute "
    "distributed_timeout_seconds_after_init experimental_attention_variant fim_data fp8 "
    "fp8_param_gather hybrid_layer_pattern hybrid_override_pattern mtp_hybrid_override_pattern "
    "iterations_to_skip log_straggler manual_gc manual_gc_interval mock_data mtp_num_layers "
    "multi_latent_attention no_save_optim non_persistent_ckpt_type pretrained_checkpoint sft "
    "step_batch_size_schedule te_rng_tracker tp_comm_overlap use_precision_aware_optimizer "
    "use_varlen_dataset window_size"
)

patches.declare(PATCHES, OPTIONAL_PATCHES, NEWER_LOOP_PATCHES, OLDER_LOOP_PATCHES)
