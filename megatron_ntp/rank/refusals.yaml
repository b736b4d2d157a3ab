# Megatron flags that NTP cannot honour. A job that moves one of them from its default is refused.
# `flags` are patterns; a flag listed under `unless` passes with the values given there.
- feature: Experts that drop tokens, or balance over more than a microbatch
  reason: the result depends on which tokens a rank, or all replicas at once, hold
  flags: >-
    moe-*capacity* moe-token-drop-policy moe-router-load-balancing-type moe-router-quantile-*
    moe-router-qb-*
  unless: {moe-router-load-balancing-type: [aux_loss, seq_aux_loss, none]}
- feature: DeepEP, HybridEP and overlapped expert exchanges
  reason: their buffers and schedules outlive the communicators that a fault aborts
  flags: >-
    moe-token-dispatcher-type moe-*deepep* moe-*hybridep* moe-flex-* moe-ncclep-* moe-*wd-dtype
    moe-virtual-* moe-megakernel-* moe-paged-* overlap-moe-* ep-overlap-* overlap-dispatch-*
    high-priority-a2a-*
  unless: {moe-token-dispatcher-type: [alltoall, allgather]}
- feature: Other layouts of experts
  reason: the bridge knows a weight for each expert, with its gate and up projection as two blocks
  flags: >-
    moe-single-grouped-* moe-use-grouped-tensor moe-*glu-interleave-size moe-latent-size
    moe-use-norm-before-up-proj moe-shortcut-* moe-num-hash-layers use-grouped-gemm-for-shared-expert
- feature: Upcycling, and replayed or traced routing
  reason: they expect one model, built once, for the whole job
  flags: >-
    moe-*upcycling* moe-enable-routing-replay moe-routing-trace-* moe-training-matches-inference
    moe-ep-invariant-combine
- feature: Context parallelism by heads, or of varying size
  reason: a guest's heads do not divide over its context peers, and its groups are fixed
  flags: >-
    hierarchical-context-parallel-sizes *dynamic-context-parallel* cp-comm-type
    max-seqlen-per-dp-cp-rank linear-cp-* attention-cp-layout
  unless: {cp-comm-type: [p2p, allgather]}
- feature: Packing across replicas, and samples of varying length
  reason: a guest pads and deals only microbatches of one fixed length
  flags: >-
    *varlen* sequence-packing-scheduler pad-packed-seq-alignment max-seq-length-per-sample
    decoder-seq-length sft-loss-log-mode
- feature: Other architectures
  reason: a guest can split only GPT layers with ordinary or latent attention
  flags: >-
    *mtp* experimental-attention-variant *hybrid-model hybrid-* heterogeneous-* wide-residual*
    enable-mhc-connections attention-output-gate softmax-type qk-clip log-max-attention-logit
    mla-down-proj-fusion mrope-section
- feature: Fused layers that hide their weights
  reason: they assume an even split
  flags: >-
    use-transformer-engine-op-fuser use-grouped-gemm-for-dense-mlp mlp-chunks-for-training
    distribute-saved-activations symmetric-ar-type batch-invariant-mode test-mode
    te-precision-config-file use-kitchen-attention kitchen-* transformer-impl
  unless: {transformer-impl: [local]}
- feature: Sharded weights and hybrid sharding
  reason: the bridge and the mirror know only DDP's buckets, with one optimizer shard a replica
  flags: >-
    *fsdp* *sharding-strategy enable-full-sharding-in-hsdp overlap-outer-communication
    suggested-communication-unit-size keep-fp8-transpose-cache no-gradient-reduce-div-fusion
    *tensor-parallel-num-* gtp-* *num-distributed-optimizer-instances
- feature: Other gradient reductions
  reason: the guests' gradients are added to a plain sum, bucket by bucket
  flags: >-
    ddp-average-in-collective ddp-reduce-scatter-with-fp32-accumulation ddp-param-name-patterns-*
    defer-embedding-wgrad-compute wgrad-deferral-limit delay-wgrad-compute save-wgrads-interval
- feature: Other optimizers
  reason: the mirror holds fp32 weights, Adam's two moments and a plain schedule
  flags: >-
    optimizer muon-* lion-* sgd-momentum layer-wise-* use-precision-aware-optimizer main-*-dtype
    exp-avg-* optimizer-cpu-offload optimizer-offload-fraction *-for-cpu-offload
    overlap-cpu-optimizer-* no-pin-cpu-* embedding-min-norm freeze-all-layers step-lr-rescale-* max-steps
- feature: Weights stored in fp8 or fp4, and block scaling
  reason: their scales belong to shards or blocks that a guest cuts differently
  flags: >-
    fp8-param-gather fp4-* fp8-recipe fp8-output-proj reuse-grad-buf-for-mxfp8-param-ag
    cross-entropy-mxfp8-grad
  unless: {fp8-recipe: [tensorwise]}
- feature: CUDA graphs and registered buffers
  reason: they outlive the communicators that a fault aborts
  flags: >-
    cuda-graph-impl cuda-graph-scope cuda-graph-modules enable-cuda-graph external-cuda-graph
    optimizer-cuda-graph use-nccl-ub disable-symmetric-registration use-sharp sharp-enabled-group
    tp-comm-* no-tp-comm-* pipeline-model-parallel-comm-backend use-ring-exchange-p2p
- feature: Activation offloading
  reason: its global state outlives the model that a fault replaces
  flags: cpu-offloading-* fine-grained-activation-offloading
- feature: Checkpoints that cannot be resumed as they are
  reason: a job that loses both copies of a shard resumes from its own last save
  flags: no-save-optim use-mp-args-from-checkpoint-args non-persistent-* replication*
- feature: Other orders of samples
  reason: NTP deals runs of microbatches from Megatron's single-pass sampler
  flags: >-
    dataloader-type no-data-sharding full-validation multiple-validation-sets iterations-to-skip
    phase-transition-iterations train-full-dataset result-rejected-tracker-filename
    rampup-batch-size microbatch-group-size-per-virtual-pipeline-stage
  unless: {dataloader-type: [single]}
- feature: Other ways to start or restart ranks
  reason: NTP numbers the ranks, and decides which of them train
  flags: >-
    use-tp-pp-dp-mapping lazy-mpu-init fake-process-group inprocess-restart enable-ft-package
    calc-ft-timeouts adlr-autoresume exit-signal-handler-for-training fault-injector-* yaml-cfg
    data-parallel-random-init ckpt-assume-constant-structure
    ckpt-pg-tensors-cache-* create-separate-param-all-gather-groups log-straggler
    init-model-with-meta-device
- feature: Megatron's reruns
  reason: they assume one world; NTP replays a step with a NaN on other GPUs instead
  flags: rerun-mode error-injection-* check-for-spiky-loss check-for-large-grads
  unless: {rerun-mode: [disabled]}
- feature: Jobs other than pre-training
  reason: guests only train
  flags: >-
    skip-train perform-rl-step ckpt-convert-format logits-save-dir logits-load-dir
    vision-pretraining
