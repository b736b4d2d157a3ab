"""The features of Megatron that NTP runs, and what a degraded replica does with each."""

from typing import Any

from megatron_ntp.compat.mcore import expert_buffers, te_state, trackers
from megatron_ntp.features.rows import (
    DELTA_NET_VARIANTS,
    Equivalent,
    Off,
    Reset,
    Restriction,
    Same,
    Supported,
    Tested,
)


def packs_sequences(args: Any) -> bool:
    """Whether a microbatch reaches the model as one row of tokens, with its documents' bounds."""
    return bool(args.sft or args.dataloader_inter_document_masking)


def plans_passes(args: Any) -> bool:
    """Whether the script only plans a forward pass, which then runs within another's backward."""
    return bool(args.overlap_moe_expert_parallel_comm)


def has_cuda_graphs(args: Any) -> bool:
    return args.cuda_graph_impl != "none"


def has_other_teams_in_graphs(args: Any) -> bool:
    """A replay cannot leave out an operation on a group that has been cut."""
    return has_cuda_graphs(args) and "global_aux_loss" in args.moe_router_load_balancing_type


def _pads_cut_sequences(args: Any) -> bool:
    is_cut = packs_sequences(args) or args.context_parallel_size > 1
    return is_cut and args.tensor_model_parallel_size > 2


def _pattern(args: Any) -> str:
    """Of a hybrid's layers, those of its further predictions too."""
    main = args.hybrid_layer_pattern or args.hybrid_override_pattern or ""
    return main + (args.mtp_hybrid_override_pattern or "")


def _has_delta_net(args: Any) -> bool:
    return "G" in _pattern(args) or args.experimental_attention_variant in DELTA_NET_VARIANTS


def _has_gpu() -> bool:
    from megatron_ntp import device

    return device.has_gpu()


SUPPORTED = [
    Supported(
        name="Plain DDP or the distributed optimizer, with or without either overlap",
        flags="use-distributed-optimizer overlap-grad-reduce overlap-param-gather",
        degraded=Equivalent(
            "exchanges gradients and parameters with the healthy replicas",
            {"align_grad_reduce": False, "align_param_gather": False},
        ),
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
        "decoder-*-pipeline-num-layers pipeline-model-parallel-layout "
        "microbatch-group-size-*",
        degraded=Equivalent("keeps its stages, or cuts the layers anew where that is faster"),
    ),
    Supported(
        name="Ranks numbered pipeline by pipeline",
        flags="use-tp-pp-dp-mapping",
        degraded=Equivalent(
            "keeps its GPUs, and numbers them anew", {"use_tp_pp_dp_mapping": False}
        ),
        needs_nominal_shape=True,
    ),
    Supported(
        name="Context parallelism (`p2p`, `allgather`)",
        flags="context-parallel-size",
        degraded=Equivalent("lowers all its context peers to one TP degree"),
    ),
    Supported(
        name="Selective and full recomputation",
        flags="recompute-granularity",
        degraded=Equivalent("keeps it, or recomputes whole layers if it is short of memory"),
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
        name="`HybridModel`, with Mamba-2, gated delta-net, attention, MLP and MoE layers",
        flags="hybrid-layer-pattern mamba-num-* mamba-head-dim mamba-state-dim",
        degraded=Equivalent("splits Mamba by heads, and keeps a group on each rank that needs it"),
        tested=Tested.ON_STAND_INS,
        limits=[
            Restriction(
                flag="--hybrid-layer-pattern",
                when="Other layers than `M`, `G`, `*`, `+`, `-` and `E`",
                applies=lambda args: set(_pattern(args)) - set("MG*+-E|/"),
                reason="a degraded replica can split only the layers M, G, *, +, - and E",
            ),
            Restriction(
                flag="--hybrid-layer-pattern",
                when="Mamba above TP2, with packed sequences or context parallelism",
                applies=lambda args: "M" in _pattern(args) and _pads_cut_sequences(args),
                reason="above TP2, a degraded replica cannot pad its packed or split sequences",
            ),
            Restriction(
                flag="--disable-mamba-mem-eff-path",
                when="Mamba above TP2, without its fused kernel",
                applies=lambda args: (
                    "M" in _pattern(args)
                    and args.tensor_model_parallel_size > 2
                    and not args.use_mamba_mem_eff_path
                ),
                reason="above TP2, a degraded replica runs the fused kernel for each group",
            ),
        ],
    ),
    Supported(
        name="The gated delta-net, also among a GPT's layers",
        flags="linear-attention-freq linear-num-* linear-*-dim",
        degraded=Equivalent("splits it by key heads"),
        tested=Tested.ON_STAND_INS,
        limits=[
            Restriction(
                flag="--linear-num-key-heads",
                when="The delta-net above TP2, with packed sequences or context parallelism",
                applies=lambda args: _has_delta_net(args) and _pads_cut_sequences(args),
                reason="above TP2, a degraded replica cannot pad its packed or split sequences",
            )
        ],
    ),
    Supported(
        name="Latent experts", flags="moe-latent-size", degraded=Same(), tested=Tested.ON_STAND_INS
    ),
    Supported(
        name="Mixture of experts: any EP and expert TP, both dispatchers, dense layers among them",
        flags="num-experts expert-*-parallel-size moe-layer-freq",
        degraded=Equivalent(
            "spreads whole experts over its ranks and copies those left over, with the one "
            "dispatcher that takes a different number of tokens from each",
            {"moe_token_dispatcher_type": "alltoall"},
        ),
        unless=lambda build: build.keeps_dispatcher,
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
    Supported(
        name="Sinkhorn routing, and experts that drop tokens beyond their capacity",
        flags="moe-expert-capacity-factor moe-token-drop-policy moe-pad-expert-input-to-capacity",
        degraded=Equivalent("decides for each healthy rank's part of the sequence, as that would"),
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
    Supported(
        name="Muon and Lion",
        flags="muon-* lion-* layer-wise-param-layout",
        degraded=Equivalent("leaves them to the healthy replicas"),
        tested=Tested.ON_STAND_INS,
        limits=[
            Restriction(
                flag="--no-use-layer-wise-param-layout",
                when="Megatron 0.19's layer-wise optimizer, without a layout",
                applies=lambda args: (
                    getattr(args, "use_layer_wise_distributed_optimizer", False)
                    and not getattr(args, "use_layer_wise_param_layout", True)
                    and not hasattr(args, "layer_wise_param_layout")
                ),
                reason="it shards the optimizer under a DDP that takes it for whole",
            )
        ],
    ),
    Supported(
        name="QK-clip",
        flags="qk-clip log-max-attention-logit",
        degraded=Equivalent("sends on its largest logits, and leaves the clipping to the others"),
        tested=Tested.ON_STAND_INS,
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
    Supported(name="Skipped steps", flags="iterations-to-skip", degraded=Same()),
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
        degraded=Off({"log_straggler": False}),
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
        name="fp8 with delayed, per-tensor, block or MX scaling",
        flags="fp8-format",
        degraded=Equivalent(
            "keeps a projection out of fp8 if its width is no multiple of 16, or of 32 in MXFP8",
            {"moe_router_padding_for_quantization": False, "moe_router_padding_for_fp8": False},
        ),
        tested=Tested.ON_STAND_INS,
    ),
    Supported(
        name="Weights stored and gathered in fp8",
        flags="fp8-param-gather reuse-grad-buf-for-mxfp8-param-ag",
        degraded=Equivalent(
            "is sent them in bf16, and quantizes them itself",
            {
                "fp8_param_gather": False,
                "fp8_param": False,
                "reuse_grad_buf_for_mxfp8_param_ag": False,
            },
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
                "keeps only with another --fp8-recipe than delayed, and without CPU offload",
            )
        ],
    ),
    Supported(
        name="Overlap of TP's communication with matrix products",
        flags="tp-comm-overlap",
        degraded=Off({"tp_comm_overlap": False}),
        needs_nominal_shape=True,
        tested=Tested.ON_STAND_INS,
        reset=Reset("TE's userbuffers", te_state.free_userbuffers, is_retained=True),
    ),
    Supported(
        name="DeepEP and HybridEP",
        flags="moe-flex-dispatcher-num-sms moe-*deepep* moe-hybridep-num-sms-preprocessing",
        degraded=Equivalent(
            "keeps them on whole nodes, or else exchanges tokens by all-to-all",
            {"moe_token_dispatcher_type": "alltoall", "moe_enable_deepep": False},
        ),
        unless=lambda build: build.keeps_dispatcher,
        needs_nominal_shape=True,
        tested=Tested.ON_STAND_INS,
        reset=Reset("their buffers", expert_buffers.free, is_retained=True),
    ),
    Supported(
        name="Experts' exchanges beside other work, and delayed weight gradients",
        flags="overlap-moe-* ep-overlap-* high-priority-a2a-* overlap-dispatch-* "
        "delay-wgrad-compute",
        degraded=Equivalent(
            "keeps them where its shape allows, or else does without",
            {
                "overlap_moe_expert_parallel_comm": False,
                "ep_overlap_early_attn_memory_release": False,
                "overlap_dispatch_backward_with_experts_wgrad": False,
                "delay_wgrad_compute": False,
            },
        ),
        unless=lambda build: build.keeps_overlaps,
        needs_nominal_shape=True,
        tested=Tested.ON_STAND_INS,
    ),
    Supported(
        name="CUDA graphs for each layer, which healthy replicas capture anew in each layout",
        flags="cuda-graph-modules cuda-graph-warmup-steps",
        degraded=Off({"cuda_graph_impl": "none", "cuda_graph_modules": []}),
        tested=Tested.ON_STAND_INS,
    ),
    Supported(
        name="Activations offloaded to the CPU",
        flags="cpu-offloading-num-layers fine-grained-activation-offloading offload-modules",
        degraded=Same(),
        tested=Tested.ON_STAND_INS,
        reset=Reset(
            "its pinned memory and its plan",
            trackers.reset_offloading,
            "fine_grained_activation_offloading",
        ),
    ),
    Supported(
        name="A model built on the meta device, for a job that loads its weights",
        flags="init-model-with-meta-device",
        degraded=Off({"init_model_with_meta_device": False}),
        tested=Tested.ON_STAND_INS,
        limits=[
            Restriction(
                flag="--init-model-with-meta-device",
                when="The meta device, with TP or experts",
                applies=lambda args: (
                    args.init_model_with_meta_device
                    and (args.tensor_model_parallel_size > 1 or args.num_experts)
                ),
                reason="without FSDP, Megatron then forgets which weights are split, and its "
                "gradients are wrong; --no-initialization works",
            )
        ],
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
        degraded=Equivalent("pads its projection, and sends on its logged losses"),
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
    Supported(
        name="Checks for a spiky loss and large gradients, whose finds NTP replays on other GPUs",
        flags="check-for-spiky-loss check-for-large-grads",
        degraded=Same(),
    ),
    Supported(
        name="Profilers",
        flags="profile use-pytorch-profiler",
        degraded=Off(
            dict.fromkeys(
                ["use_nsys_profiler", "use_pytorch_profiler", "record_memory_history"], False
            )
            | {"profile": False}
        ),
    ),
    Supported(
        name="Logs and dumps of norms, energy, hashes and tensors, by the healthy ranks",
        flags="",
        degraded=Off(
            dict.fromkeys(["log_params_norm", "log_energy", "run_workload_inspector_server"], False)
            | dict.fromkeys(
                [
                    "check_weight_hash_across_dp_replicas_interval",
                    "gpu_sniff_test_interval",
                    "save_activations_interval",
                    "save_dgrads_interval",
                    "save_params_interval",
                    "save_tokens_per_expert_interval",
                ]
            )
        ),
    ),
    Supported(
        name="Muon's other settings",
        flags="muon-no-split-qkv muon-split-* muon-scale-mode muon-coefficient-type muon-tp-mode "
        "muon-num-ns-steps muon-ns-batch-size muon-use-syrk muon-no-concurrent-groups",
        degraded=Same(),
        tested=Tested.NOT_YET,
    ),
    Supported(name="Packed fine-tuning data", flags="sft", degraded=Same(), tested=Tested.NOT_YET),
    Supported(
        name="Weights & Biases, and the progress log",
        flags="wandb-* log-progress",
        degraded=Off({"wandb_project": None, "log_progress": False}),
        tested=Tested.ON_CPU,
    ),
    Supported(
        name="One Logger, and Bridge's MLflow and Comet",
        flags="one-logger-*",
        degraded=Off(
            dict.fromkeys(["mlflow_experiment", "comet_project", "save_config_filepath"])
            | {"enable_one_logger": False}
        ),
        tested=Tested.NOT_YET,
    ),
]
