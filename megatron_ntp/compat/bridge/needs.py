"""What NTP needs of Megatron-Bridge. It looks for all of it when a script imports `pretrain`."""

from megatron_ntp.compat import patches

TRAINING = "megatron.bridge.training"
PRETRAIN = f"{TRAINING}.pretrain"
ENTRY = "Bridge.pretrain"
"""The patch of `pretrain` itself, which Megatron-LM's has the plain name of."""

PATCHES: patches.Table = {
    PRETRAIN: {
        "runtime_config_update": "cfg",
        "setup": "state",
        "train": "forward_step_func model optimizer scheduler train_data_iterator",
    },
    f"{TRAINING}.setup": {
        "_build_distributed_model": "cfg",
        "setup_optimizer": "",
        "_update_model_config_funcs": "model",
        "build_tokenizer": "",
        "finalize_model_grads": "model num_tokens",
        "set_jit_fusion_options": "",
        "append_to_progress_log": "",
    },
    f"{TRAINING}.optim": {"get_megatron_optimizer": "config"},
    f"{TRAINING}.initialize": {"_initialize_tp_communicators": ""},
    f"{TRAINING}.train": {
        "train_step": "forward_step_func data_iterator model optimizer scheduler",
        "_dummy_train_step": "",
        "get_forward_backward_func": "",
        "evaluate_and_print_results": "",
        "training_log": "loss_dict total_loss_dict",
        "should_disable_forward_pre_hook": "",
        "clip_qk": "",
        "checkpoint_and_decide_exit": "state",
        "save_checkpoint_and_time": "state",
        "destroy_global_state": "",
        "get_world_size_safe": "",
    },
    f"{TRAINING}.eval": {"evaluate": "", "get_forward_backward_func": ""},
    f"{TRAINING}.checkpointing": {
        "save_checkpoint": "state",
        "schedule_async_save": "global_state async_request",
        "maybe_finalize_async_save": "global_state ckpt_cfg blocking",
        "cleanup_old_non_persistent_checkpoint": "",
        "get_checkpoint_name": "checkpoints_path iteration",
        "get_checkpoint_tracker_filename": "checkpoints_path",
        "get_checkpoint_train_state_filename": "checkpoints_path",
    },
    f"{TRAINING}.callbacks:CallbackManager": {"fire": "self event_name context"},
    f"{TRAINING}.state": {"build_tokenizer": ""},
    f"{TRAINING}.state:GlobalState": {"initialize_async_checkpoint_worker": "self"},
    f"{TRAINING}.utils.flop_utils": {"num_floating_point_operations": "cfg batch_size"},
    f"{TRAINING}.utils.train_utils": {"get_world_size_safe": ""},
    f"{TRAINING}.utils.sig_utils:DistributedSignalHandler": {"__enter__": "self"},
    **{
        f"{TRAINING}.utils.{logger}_utils": {"on_save_checkpoint_success": "checkpoint_path"}
        for logger in ("wandb", "mlflow", "comet")
    },
    "megatron.bridge.models.model_provider": {"_create_model": "model_provider"},
    "megatron.bridge.data.loaders": {
        "build_train_valid_test_datasets": "cfg",
        "build_pretraining_data_loader": "dataset consumed_samples",
    },
    "megatron.bridge.data.samplers": {
        "MegatronPretrainingSampler": "total_samples consumed_samples micro_batch_size",
        "MegatronPretrainingRandomSampler": (
            "dataset total_samples consumed_samples micro_batch_size"
        ),
    },
}
OPTIONAL_PATCHES: patches.Table = {
    f"{TRAINING}.config": {"validate_flex_dispatcher_backend": "", "validate_cudnn_gdn_stack": ""},
}
NAMES = {
    PRETRAIN: "_pretrain get_dataset_provider normalize_callbacks pretrain",
    f"{TRAINING}.checkpointing": "is_empty_async_queue",
    f"{TRAINING}.config": "GPTDatasetConfig apply_environment_variables",
    f"{TRAINING}.initialize": "_set_random_seed destroy_global_state",
    f"{TRAINING}.state": "get_rank_safe",
    f"{TRAINING}.state:GlobalState": (
        "_async_calls_queue _comet_logger _mlflow_logger _signal_handler "
        "reset_for_restart start_time timers train_state"
    ),
    f"{TRAINING}.train": "prepare_forward_step_func",
}

patches.declare(PATCHES, OPTIONAL_PATCHES, {":Bridge": {"pretrain": ""}})
