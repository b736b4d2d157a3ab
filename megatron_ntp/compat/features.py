"""The table of Megatron's features: what NTP does with each, or why it is refused.

`check` and `run` take their verdicts from it, and `scripts/feature_tables.py` writes it into the
docs. It imports neither torch nor Megatron.
"""

from typing import Any

from megatron_ntp.compat import async_saves, te_state, trackers
from megatron_ntp.compat.feature_rows import (
    Equivalent,
    Feature,
    Off,
    Reset,
    Restriction,
    Same,
    Supported,
    Tested,
    Unsupported,
)


def packs_sequences(args: Any) -> bool:
    """Whether a microbatch reaches the model as one row of tokens, with its documents' bounds."""
    return bool(args.sft or args.dataloader_inter_document_masking)


def _pads_cut_sequences(args: Any) -> bool:
    is_cut = packs_sequences(args) or args.context_parallel_size > 1
    return is_cut and args.tensor_model_parallel_size > 2


def _has_gpu() -> bool:
    from megatron_ntp import device

    return device.has_gpu()


FEATURES: tuple[Feature, ...] = (
    Supported(
        name="Plain DDP or the distributed optimizer, with or without either overlap",
        flags="use-distributed-optimizer overlap-grad-reduce overlap-param-gather",
        degraded=Equivalent("exchanges gradients and parameters with the healthy replicas"),
        limits=[
            Restriction(
                flag="--distributed-backend",
                when="A backend other than NCCL, on GPUs",
                applies=lambda args: args.distributed_backend != "nccl" and _has_gpu(),
                reason="on GPUs, only NCCL can be aborted",
            )
        ],
    ),
    Supported(
        name="Tensor parallelism, and sequence parallelism at any length",
        flags="tensor-model-parallel-size sequence-parallel",
        degraded=Equivalent("splits layers unevenly, and pads the vocabulary and the sequence"),
    ),
    Supported(
        name="Pipeline parallelism: interleaved, uneven stages, custom layouts",
        flags="pipeline-model-parallel-size num-layers-per-virtual-pipeline-stage "
        "decoder-*-pipeline-num-layers pipeline-model-parallel-layout",
        degraded=Same(),
    ),
    Supported(
        name="Context parallelism (`p2p`, `allgather`)",
        flags="context-parallel-size",
        degraded=Equivalent("lowers all its context peers to one TP degree"),
    ),
    Supported(
        name="Selective and full recomputation", flags="recompute-granularity", degraded=Same()
    ),
    Supported(
        name="GQA and MQA, also with fewer KV heads than ranks",
        flags="group-query-attention",
        degraded=Equivalent("keeps a KV head on each rank that needs it"),
    ),
    Supported(
        name="SwiGLU, RMSNorm, RoPE, QK-norm, sliding windows, muP, biases, tied embeddings or not",
        flags="swiglu normalization position-embedding-type qk-layernorm window-size use-mup "
        "disable-bias-linear untie-embeddings-and-output-weights",
        degraded=Same(),
    ),
    Supported(
        name="Attention's output gates and sinks",
        flags="attention-output-gate softmax-type",
        degraded=Equivalent("splits them by heads"),
    ),
    Supported(
        name="Multi-latent attention",
        flags="multi-latent-attention",
        degraded=Equivalent("splits the up projections by heads"),
        limits=[
            Restriction(
                flag="--multi-latent-attention",
                when="Latent attention with TP, without sequence parallelism",
                applies=lambda args: (
                    args.multi_latent_attention
                    and args.tensor_model_parallel_size > 1
                    and not args.sequence_parallel
                ),
                reason="with TP it needs --sequence-parallel, "
                "or the down projections of its ranks drift apart",
            ),
            Restriction(
                flag="--multi-latent-attention",
                when="Latent attention above TP2, with packed sequences or context parallelism",
                applies=lambda args: args.multi_latent_attention and _pads_cut_sequences(args),
                reason="above TP2, a degraded replica cannot pad its packed or split sequences",
            ),
        ],
    ),
    Supported(
        name="Mixture of experts: any EP and expert TP, both dispatchers, dense layers among them",
        flags="num-experts expert-*-parallel-size moe-layer-freq",
        degraded=Equivalent(
            "deals whole experts over its ranks, with the one dispatcher that takes a different "
            "number of tokens from each",
            {"moe_token_dispatcher_type": "alltoall"},
        ),
        limits=[
            Restriction(
                flag="--micro-batch-size",
                when="Experts on packed sequences, with microbatches of more than one sample",
                applies=lambda args: (
                    args.num_experts and packs_sequences(args) and (args.micro_batch_size or 1) > 1
                ),
                reason="a degraded replica's routers cannot tell packed samples apart",
            )
        ],
    ),
    Supported(
        name="Top-k and group-limited routing, expert bias, and auxiliary, sequence and z losses",
        flags="moe-router-topk moe-router-num-groups moe-router-enable-expert-bias "
        "moe-aux-loss-coeff moe-z-loss-coeff",
        degraded=Equivalent("hides padding from its routers, and sends on their counts and losses"),
    ),
    Supported(name="Shared experts", flags="moe-shared-expert-intermediate-size", degraded=Same()),
    Supported(name="Packed sequences", flags="dataloader-inter-document-masking", degraded=Same()),
    Supported(
        name="Gradient accumulation, batch-size schedules, per-token loss",
        flags="global-batch-size step-batch-size-schedule rampup-batch-size "
        "calculate-per-token-loss",
        degraded=Equivalent("gets microbatches by its speed, and weighs its gradient by its share"),
    ),
    Supported(
        name="Adam, SGD or a fork's own optimizer; clipping; schedules of rate and decay",
        flags="adam-* sgd-momentum clip-grad lr-decay-style weight-decay-incr-style",
        degraded=Equivalent("leaves them to the healthy replicas"),
    ),
    Supported(name="bf16, and fp16 with its loss scaler", flags="bf16 fp16", degraded=Same()),
    Supported(
        name="Dropout",
        flags="hidden-dropout attention-dropout",
        degraded=Equivalent("draws other masks, at the same rate"),
    ),
    Supported(
        name="Indexed datasets, blends, dataloader workers, the cyclic loader",
        flags="data-path num-workers",
        degraded=Same(),
    ),
    Supported(
        name="Evaluation, and exit by duration, interval or signal",
        flags="eval-iters exit-duration-in-mins exit-interval exit-signal-handler",
        degraded=Equivalent("leaves them to the healthy replicas"),
    ),
    Supported(
        name="Checkpoints: `torch_dist` and `torch`, non-persistent, with a cached structure",
        flags="save load ckpt-format ckpt-assume-constant-structure no-save-optim "
        "non-persistent-save-interval non-persistent-global-ckpt-dir",
        degraded=Equivalent("leaves them to the healthy replicas"),
    ),
    Supported(
        name="Asynchronous checkpoints",
        flags="async-save",
        degraded=Off({"async_save": False}),
        reset=Reset("the checkpoint worker and its save", async_saves.abandon, "async_save"),
        limits=[
            Restriction(
                flag="--async-strategy",
                when="Asynchronous checkpoints with a checkout's `mcore` strategy",
                applies=lambda args: (
                    args.async_save and getattr(args, "async_strategy", "nvrx") != "nvrx"
                ),
                reason="only NVRx's checkpoint worker can be ended in a fault",
            )
        ],
    ),
    Supported(
        name="The straggler log, which numbers the healthy ranks anew in each layout",
        flags="log-straggler",
        degraded=Equivalent("is left out of it"),
        reset=Reset("its ranks and its port", trackers.reset_straggler_detector, "log_straggler"),
    ),
    Supported(
        name="NVRx's heartbeats and in-process restart",
        flags="enable-ft-package calc-ft-timeouts inprocess-restart",
        degraded=Same(),
        is_done_by_ntp="watches the ranks itself, and goes on in place after a fault",
    ),
    Supported(name="TensorBoard", flags="tensorboard-dir", degraded=Off({"tensorboard_dir": None})),
    Supported(
        name="Transformer Engine's layers, and its fused Adam, RoPE and gradient accumulation",
        flags="",
        # That kernel expects Megatron's order of heads.
        degraded=Equivalent(
            "splits Q, K and V before their rotation", {"fused_single_qkv_rope": False}
        ),
        tested=Tested.ON_STAND_INS,
        reset=Reset("TE's fp8 state, cached ranks and dummy gradients", te_state.reset),
    ),
    Supported(
        name="TE's grouped GEMM for experts, with or without its fused permutation",
        flags="moe-permute-fusion",
        degraded=Same(),
        tested=Tested.ON_STAND_INS,
    ),
    Supported(
        name="fp8 with delayed or per-tensor scaling",
        flags="fp8-format",
        degraded=Equivalent("keeps a projection out of fp8 if its width is no multiple of 16"),
        tested=Tested.ON_STAND_INS,
    ),
    Supported(
        name="Weights stored and gathered in fp8",
        flags="fp8-param-gather",
        degraded=Equivalent(
            "is sent them in bf16, and quantizes them itself",
            {"fp8_param_gather": False, "fp8_param": False},
        ),
        tested=Tested.ON_STAND_INS,
        limits=[
            Restriction(
                flag="--fp8-param-gather",
                when="Weights in fp8 that only the precision-aware optimizer has in full",
                applies=lambda args: (
                    args.fp8_param_gather
                    and args.use_precision_aware_optimizer
                    and (args.fp8_recipe == "delayed" or args.optimizer_cpu_offload)
                ),
                reason="a degraded replica is sent Megatron's fp32 weights, which this optimizer "
                "keeps only with --fp8-recipe tensorwise and without CPU offload",
            )
        ],
    ),
    Supported(
        name="Overlap of TP's communication with matrix products",
        flags="tp-comm-overlap",
        degraded=Off({"tp_comm_overlap": False}),
        tested=Tested.ON_STAND_INS,
        reset=Reset("TE's userbuffers", te_state.free_userbuffers, is_in_kit=True),
    ),
    Supported(
        name="Averaging in the collective, and reduction with fp32 accumulation",
        flags="ddp-average-in-collective ddp-reduce-scatter-with-fp32-accumulation",
        degraded=Equivalent("has its gradients added after the reduction"),
        tested=Tested.ON_STAND_INS,
    ),
    Supported(
        name="Deferred weight gradients of the output layer",
        flags="defer-embedding-wgrad-compute wgrad-deferral-limit",
        degraded=Off({"defer_embedding_wgrad_compute": False, "wgrad_deferral_limit": 0}),
        tested=Tested.ON_STAND_INS,
        limits=[
            Restriction(
                flag="--defer-embedding-wgrad-compute",
                when="Deferred weight gradients with an overlapped reduction",
                applies=lambda args: (
                    args.defer_embedding_wgrad_compute and args.overlap_grad_reduce
                ),
                reason="with --overlap-grad-reduce Megatron reduces them before it has computed "
                "them, so its result depends on the layout",
            )
        ],
    ),
    Supported(
        name="The precision-aware optimizer, and its offloading to the CPU",
        flags="use-precision-aware-optimizer main-grads-dtype optimizer-cpu-offload "
        "optimizer-offload-fraction",
        degraded=Equivalent("leaves them to the healthy replicas"),
        tested=Tested.ON_STAND_INS,
    ),
    Supported(
        name="Multi-token prediction",
        flags="mtp-num-layers mtp-loss-scaling-factor mtp-use-repeated-layer",
        degraded=Equivalent("pads its projection, and adds nothing to the logged MTP losses"),
        tested=Tested.ON_STAND_INS,
        reset=Reset("its logged figures", trackers.reset_mtp_figures, "mtp_num_layers"),
        limits=[
            Restriction(
                flag="--mtp-num-layers",
                when="Multi-token prediction above TP2, with packed sequences or context "
                "parallelism",
                applies=lambda args: args.mtp_num_layers and _pads_cut_sequences(args),
                reason="above TP2, a degraded replica cannot pad its packed or split sequences",
            )
        ],
    ),
    Supported(name="Packed fine-tuning data", flags="sft", degraded=Same(), tested=Tested.NOT_YET),
    Supported(
        name="Weights & Biases, One Logger and the progress log",
        flags="wandb-* one-logger-* log-progress",
        degraded=Off({"wandb_project": None, "enable_one_logger": False, "log_progress": False}),
        tested=Tested.NOT_YET,
    ),
    Unsupported(
        name="Experts that drop tokens, or balance over more than a microbatch",
        flags="moe-*capacity* moe-token-drop-policy moe-router-load-balancing-type "
        "moe-router-quantile-* moe-router-qb-*",
        reason="the result depends on which tokens a rank, or all replicas at once, hold",
        unless={"moe-router-load-balancing-type": ["aux_loss", "seq_aux_loss", "none"]},
    ),
    Unsupported(
        name="DeepEP, HybridEP and overlapped expert exchanges",
        flags="moe-token-dispatcher-type moe-*deepep* moe-*hybridep* moe-flex-* moe-ncclep-* "
        "moe-*wd-dtype moe-virtual-* moe-megakernel-* moe-paged-* overlap-moe-* ep-overlap-* "
        "overlap-dispatch-* high-priority-a2a-* delay-wgrad-compute",
        reason="their buffers and schedules are not reset after a fault; "
        "--moe-token-dispatcher-type alltoall works",
        unless={"moe-token-dispatcher-type": ["alltoall", "allgather"]},
    ),
    Unsupported(
        name="Other layouts of experts",
        flags="moe-single-grouped-* moe-use-grouped-tensor moe-*glu-interleave-size "
        "moe-latent-size moe-use-norm-before-up-proj moe-shortcut-* moe-num-hash-layers "
        "use-grouped-gemm-for-shared-expert",
        reason="resharding knows a weight for each expert, with its gate and up projection as two "
        "blocks",
    ),
    Unsupported(
        name="Upcycling, and replayed or traced routing",
        flags="moe-*upcycling* moe-enable-routing-replay moe-routing-trace-* "
        "moe-training-matches-inference moe-ep-invariant-combine",
        reason="they expect one model, built once, for the whole job",
    ),
    Unsupported(
        name="Context parallelism by heads, or of varying size",
        flags="hierarchical-context-parallel-sizes *dynamic-context-parallel* cp-comm-type "
        "max-seqlen-per-dp-cp-rank linear-cp-* attention-cp-layout",
        reason="a degraded replica's heads do not divide over its context peers, and its groups "
        "are fixed",
        unless={"cp-comm-type": ["p2p", "allgather"]},
    ),
    Unsupported(
        name="Packing across replicas, and samples of varying length",
        flags="*varlen* sequence-packing-scheduler pad-packed-seq-alignment "
        "max-seq-length-per-sample decoder-seq-length sft-loss-log-mode",
        reason="a degraded replica pads and deals only microbatches of one fixed length",
    ),
    Unsupported(
        name="Other architectures",
        flags="experimental-attention-variant *hybrid-model hybrid-* heterogeneous-* "
        "wide-residual* enable-mhc-connections mla-down-proj-fusion mrope-section",
        reason="a degraded replica can split only GPT layers with ordinary or latent attention",
    ),
    Unsupported(
        name="Variants of multi-token prediction",
        flags="*-mtp keep-mtp-* mtp-ce-* mtp-detach-* mtp-hsm mtp-hybrid-* mtp-k[dl]-* "
        "mtp-loss-early-* mtp-normalize-* mtp-standalone",
        reason="a degraded replica's padding has been checked only with plain --mtp-num-layers",
    ),
    Unsupported(
        name="QK-clip",
        flags="qk-clip log-max-attention-logit",
        reason="the largest logits would leave out the degraded replicas'; --qk-layernorm works",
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
    ),
    Unsupported(
        name="Other gradient reductions",
        flags="ddp-param-name-patterns-* save-wgrads-interval",
        reason="a degraded replica's gradients reach only the bucket's shard that a rank owns",
    ),
    Unsupported(
        name="Other optimizers",
        flags="optimizer muon-* lion-* layer-wise-* embedding-min-norm freeze-all-layers "
        "step-lr-rescale-* max-steps",
        reason="the mirror holds flat shards of one optimizer, and a plain schedule; "
        "Adam and SGD work",
        only={"optimizer": ["muon", "dist_muon", "adaptive_muon", "soap", "lion"]},
    ),
    Unsupported(
        name="Optimizer state in fp16 or fp8",
        flags="main-params-dtype exp-avg-dtype exp-avg-sq-dtype",
        reason="it has a scale for each shard, and a fault cuts the shards anew; bf16 works",
        unless={"exp-avg-dtype": ["bf16"], "exp-avg-sq-dtype": ["bf16"]},
    ),
    Unsupported(
        name="fp4, and fp8 with block scaling",
        flags="fp4-* fp8-recipe fp8-output-proj reuse-grad-buf-for-mxfp8-param-ag "
        "cross-entropy-mxfp8-grad",
        reason="a degraded replica's widths are not aligned to their blocks; "
        "--fp8-recipe tensorwise works",
        unless={"fp8-recipe": ["tensorwise"]},
    ),
    Unsupported(
        name="CUDA graphs and registered buffers",
        flags="cuda-graph-impl cuda-graph-scope cuda-graph-modules enable-cuda-graph "
        "external-cuda-graph optimizer-cuda-graph use-nccl-ub disable-symmetric-registration "
        "use-sharp sharp-enabled-group tp-comm-bootstrap-backend "
        "pipeline-model-parallel-comm-backend use-ring-exchange-p2p",
        reason="they outlive the communicators that a fault aborts",
        unless={"tp-comm-bootstrap-backend": ["gloo"]},
    ),
    Unsupported(
        name="Activation offloading",
        flags="cpu-offloading-* fine-grained-activation-offloading",
        reason="its global state outlives the model that a fault replaces",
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
        name="Other orders of samples",
        flags="dataloader-type no-data-sharding full-validation multiple-validation-sets "
        "iterations-to-skip phase-transition-iterations train-full-dataset "
        "result-rejected-tracker-filename "
        "microbatch-group-size-per-virtual-pipeline-stage",
        reason="NTP deals runs of microbatches from Megatron's single-pass and cyclic samplers",
        unless={"dataloader-type": ["single", "cyclic"]},
    ),
    Unsupported(
        name="Other ways to start or restart ranks",
        flags="use-tp-pp-dp-mapping lazy-mpu-init fake-process-group "
        "adlr-autoresume exit-signal-handler-for-training "
        "fault-injector-* yaml-cfg data-parallel-random-init "
        "ckpt-pg-tensors-cache-* create-*all-gather-group* "
        "init-model-with-meta-device",
        reason="NTP numbers the ranks, and decides which of them train",
    ),
    Unsupported(
        name="Megatron's reruns",
        flags="rerun-mode error-injection-* check-for-spiky-loss check-for-large-grads",
        reason="they assume one world; NTP replays a step with a NaN on other GPUs instead",
        unless={"rerun-mode": ["disabled"]},
        turns_off={"rerun-mode": "disabled"},
    ),
    Unsupported(
        name="Jobs other than pre-training",
        flags="skip-train perform-rl-step ckpt-convert-format logits-save-dir logits-load-dir "
        "vision-pretraining",
        reason="degraded replicas only train",
    ),
)

SUPPORTED = [row for row in FEATURES if isinstance(row, Supported)]
UNSUPPORTED = [row for row in FEATURES if isinstance(row, Unsupported)]


def unsupported(flag: str) -> Unsupported | None:
    return next((row for row in UNSUPPORTED if row.has(flag)), None)


def degraded_options() -> dict[str, Any]:
    changes = (row.degraded for row in SUPPORTED if not isinstance(row.degraded, Same))
    return {name: value for change in changes for name, value in change.options.items()}


def set_degraded_options(*configs: Any) -> None:
    """Sets each option in whichever of Megatron's configs has a field of that name."""
    for name, value in degraded_options().items():
        for config in configs:
            if hasattr(config, name):
                setattr(config, name, value)


def reset_global_state(args: Any) -> None:
    for reset in (row.reset for row in SUPPORTED if row.reset):
        if not reset.is_in_kit and (reset.only_with is None or getattr(args, reset.only_with)):
            reset.clear()


def reset_state_in_kit() -> None:
    for reset in (row.reset for row in SUPPORTED if row.reset):
        if reset.is_in_kit:
            reset.clear()
