"""The features of Megatron that NTP refuses, and why."""

from typing import Any

from megatron_ntp.features.rows import DELTA_NET_VARIANTS, Unsupported
from megatron_ntp.layout.job import uses_flex_dispatcher


def _is_dense(args: Any) -> bool:
    return not args.num_experts


def _has_one_context(args: Any) -> bool:
    return args.context_parallel_size == 1


def _shards_no_weights(args: Any) -> bool:
    return not (args.use_megatron_fsdp or args.use_torch_fsdp2)


def _has_a_shard_for_each_tp_rank(args: Any) -> bool:
    """Megatron's default, which a finished config spells out."""
    tp, flags = args.tensor_model_parallel_size, vars(args)
    degrees = {
        "tensor_parallel_num_weight_shards": tp,
        "tensor_parallel_num_sequence_shards": tp if args.sequence_parallel else 1,
        "expert_tensor_parallel_num_weight_shards": args.expert_tensor_parallel_size or tp,
    }
    return all(flags.get(name) in (None, degree) for name, degree in degrees.items())


def _has_one_optimizer(args: Any) -> bool:
    names = "num_distributed_optimizer_instances", "expert_num_distributed_optimizer_instances"
    return all(vars(args).get(name) in (None, 1) for name in names)


UNSUPPORTED = [
    Unsupported(
        name="Quantile balancing, and a budget of tokens for each rank",
        flags="moe-router-load-balancing-type moe-router-quantile-* moe-router-qb-* "
        "moe-expert-rank-capacity-factor moe-paged-*",
        reason="a degraded replica's ranks hold other tokens and experts than these are sized for; "
        "--moe-router-enable-expert-bias and --moe-expert-capacity-factor work",
        only={"moe-router-load-balancing-type": ["quantile_balancing"]},
        idle={"*": _is_dense},
    ),
    Unsupported(
        name="Experts' exchanges through NCCL's own windows, or in one kernel",
        flags="moe-flex-dispatcher-backend moe-ncclep-* moe-*wd-dtype moe-virtual-* "
        "moe-megakernel-*",
        reason="their memory is registered with communicators that a fault aborts; "
        "--moe-flex-dispatcher-backend deepep and hybridep work",
        unless={"moe-flex-dispatcher-backend": ["deepep", "hybridep"]},
        idle={"*": lambda args: not uses_flex_dispatcher(vars(args))},
    ),
    Unsupported(
        name="Other layouts of experts",
        flags="moe-single-grouped-* moe-use-grouped-tensor moe-*glu-interleave-size "
        "moe-use-norm-before-up-proj moe-shortcut-* moe-num-hash-layers "
        "use-grouped-gemm-for-shared-expert",
        reason="resharding knows a weight for each expert, with its gate and up projection as two "
        "blocks",
        idle={"*": _is_dense},
    ),
    Unsupported(
        name="Upcycling, replayed or traced routing, and Bridge's inspection of tensors",
        flags="moe-*upcycling* moe-enable-routing-replay moe-routing-trace-* "
        "moe-training-matches-inference moe-ep-invariant-combine",
        reason="they expect one model, built once, for the whole job",
        fields="tensor_inspect.enabled",
    ),
    Unsupported(
        name="Context parallelism by heads, or of varying size",
        flags="hierarchical-context-parallel-sizes *dynamic-context-parallel* cp-comm-type "
        "max-seqlen-per-dp-cp-rank linear-cp-* attention-cp-layout",
        reason="a degraded replica's heads do not divide over its context peers, and its groups "
        "are fixed",
        unless={"cp-comm-type": ["p2p", "allgather"]},
        idle=dict.fromkeys(["cp-comm-type", "*-cp-layout", "linear-cp-*"], _has_one_context),
    ),
    Unsupported(
        name="Packing across replicas, and samples of varying length",
        flags="*varlen* sequence-packing-scheduler pad-packed-seq-alignment "
        "max-seq-length-per-sample decoder-seq-length sft-loss-log-mode",
        reason="a degraded replica pads and assigns only microbatches of one fixed length",
    ),
    Unsupported(
        name="Other architectures",
        flags="experimental-attention-variant heterogeneous-* "
        "wide-residual* enable-mhc-connections mla-down-proj-fusion mrope-section",
        reason="a degraded replica can split only ordinary and latent attention, Mamba-2, the "
        "gated delta-net, MLPs and experts",
        fields="model.hybrid_layer_config_list model.use_transformer_engine_full_layer_spec",
        unless={"experimental-attention-variant": DELTA_NET_VARIANTS},
    ),
    Unsupported(
        name="Variants of multi-token prediction",
        flags="*-mtp keep-mtp-* mtp-ce-* mtp-detach-* mtp-hsm mtp-k[dl]-* "
        "mtp-loss-early-* mtp-normalize-* mtp-standalone",
        reason="a degraded replica's padding has been checked only with plain --mtp-num-layers",
    ),
    Unsupported(
        name="Fused layers that hide their weights",
        flags="use-transformer-engine-op-fuser use-grouped-gemm-for-dense-mlp "
        "mlp-chunks-for-training distribute-saved-activations symmetric-ar-type "
        "batch-invariant-mode test-mode te-precision-config-file use-kitchen-attention "
        "kitchen-* transformer-impl",
        reason="they assume an even split",
        unless={"transformer-impl": ["local"]},
    ),
    Unsupported(
        name="Sharded weights and hybrid sharding",
        flags="*fsdp* *sharding-strategy enable-full-sharding-in-hsdp overlap-outer-communication "
        "suggested-communication-unit-size keep-fp8-transpose-cache "
        "no-gradient-reduce-div-fusion *tensor-parallel-num-* gtp-* "
        "*num-distributed-optimizer-instances",
        reason="resharding and the mirror know only DDP's buckets, with one optimizer shard a "
        "replica",
        idle={
            "*sharding-strategy": _shards_no_weights,
            "keep-fp8-transpose-cache": _shards_no_weights,
            "*-fsdp-*": _shards_no_weights,
            "fsdp-*": _shards_no_weights,
            "*tensor-parallel-num-*": _has_a_shard_for_each_tp_rank,
            "*num-distributed-optimizer-instances": _has_one_optimizer,
        },
    ),
    Unsupported(
        name="Other gradient reductions",
        flags="ddp-param-name-patterns-* save-wgrads-interval",
        reason="a degraded replica's gradients reach only the bucket's shard that a rank owns",
    ),
    Unsupported(
        name="Optimizers with state for whole rows or matrices",
        flags="optimizer",
        reason="the mirror has a value for each weight; adam, sgd, muon and lion work",
        only={"optimizer": ["adaptive_muon", "soap"]},
    ),
    Unsupported(
        name="Other schedules and updates",
        flags="embedding-min-norm freeze-all-layers step-lr-rescale-* max-steps",
        reason="a fault restores only Megatron's plain schedule, and trained weights",
    ),
    Unsupported(
        name="Optimizer state in fp16 or fp8",
        flags="main-params-dtype exp-avg-dtype exp-avg-sq-dtype",
        reason="it has a scale for each shard, and a fault cuts the shards anew; bf16 works",
        unless={"exp-avg-dtype": ["bf16"], "exp-avg-sq-dtype": ["bf16"]},
    ),
    Unsupported(
        name="fp4, a script's own quantizers, and an output layer in fp8",
        flags="fp4-* fp8-recipe fp8-output-proj cross-entropy-mxfp8-grad",
        reason="a degraded replica's widths and vocabulary are not aligned to their blocks; "
        "Megatron's other --fp8-recipe values work",
        only={"fp8-recipe": ["custom"]},
    ),
    Unsupported(
        name="CUDA graphs of a whole step",
        flags="cuda-graph-impl optimizer-cuda-graph",
        reason="they have the reduction over replicas, which a degraded one must join between "
        "kernels; --cuda-graph-impl local and transformer_engine work",
        only={"cuda-graph-impl": ["full_iteration"]},
    ),
    Unsupported(
        name="Registered buffers, and other transports",
        flags="use-nccl-ub disable-symmetric-registration use-sharp sharp-enabled-group "
        "tp-comm-bootstrap-backend pipeline-model-parallel-comm-backend use-ring-exchange-p2p",
        reason="they outlive the communicators that a fault aborts",
        unless={"tp-comm-bootstrap-backend": ["gloo"]},
    ),
    Unsupported(
        name="Checkpoints that cannot be resumed as they are",
        flags="use-mp-args-from-checkpoint-args non-persistent-ckpt-type non-persistent-local-* "
        "replication*",
        reason="they tie a checkpoint to one layout of ranks; "
        "--non-persistent-ckpt-type global works",
        unless={"non-persistent-ckpt-type": ["global"]},
    ),
    Unsupported(
        name="Bridge's parts that a script replaces",
        flags="",
        fields="checkpoint.custom_manager_class optimizer.provide",
        reason="NTP fences Bridge's own saves, and mirrors Megatron's own optimizers",
    ),
    Unsupported(
        name="Other orders of samples",
        flags="dataloader-type no-data-sharding full-validation multiple-validation-sets "
        "phase-transition-iterations train-full-dataset "
        "result-rejected-tracker-filename",
        reason="NTP assigns runs of microbatches from Megatron's single-pass and cyclic samplers",
        unless={"dataloader-type": ["single", "cyclic"]},
    ),
    Unsupported(
        name="Other ways to start or restart ranks",
        flags="lazy-mpu-init fake-process-group "
        "adlr-autoresume exit-signal-handler-for-training "
        "fault-injector-* yaml-cfg data-parallel-random-init "
        "ckpt-pg-tensors-cache-* create-*all-gather-group*",
        reason="NTP numbers the ranks, and decides which of them train",
        fields="dist.use_decentralized_pg dist.eval_context_parallel_size nvrx_straggler.enabled",
    ),
    Unsupported(
        name="Megatron's reruns",
        flags="rerun-mode error-injection-*",
        reason="they assume one world; NTP replays a suspect step on other GPUs instead",
        unless={"rerun-mode": ["disabled"]},
        turns_off={"rerun-mode": "disabled"},
    ),
    Unsupported(
        name="Jobs other than pre-training",
        flags="skip-train perform-rl-step ckpt-convert-format logits-save-dir logits-load-dir "
        "vision-pretraining",
        reason="degraded replicas only train",
        fields="peft dpo model.restore_modelopt_state",
    ),
]
