"""GPU and host memory. Activations generalise Korthikanti et al. (arXiv 2205.05198)."""

from collections.abc import Sequence

from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.estimate.config.layers import ATTENTION, EXPERTS, MLP
from megatron_ntp.layout.staging import HEALTHY_STAGING_BYTES
from megatron_ntp.units import GIB

RUNTIME_BYTES = 3 * GIB  # The CUDA context, NCCL's buffers and the allocator's slack.
DEGRADED_STAGING_BYTES = GIB // 2
MIRROR_COPIES = 4  # Two snapshots of the rank's own shard, and two of its buddy's.


def _block_bytes(job: Job, team: TeamShape, block: str) -> float:
    """What one block of a layer keeps of one microbatch for backward."""
    model, share, size = job.model, job.model.share(team.degree), job.model.value_bytes
    operand = 1 if model.fp8 else size  # A GEMM keeps its input as it used it.

    def kept(*modules: str) -> bool:
        return job.recomputed_modules.isdisjoint(modules)

    # The inputs of its norm and its own, and a dropout mask.
    own, routed = (size + operand * kept("layernorm") + model.hidden_dropout) * model.hidden, 0.0
    if block == ATTENTION:
        own += (size + operand) * sum(model.latents or ())  # before and after a norm
        # KV heads are repeated inside the part that selective recomputation runs again.
        kv_heads = share.attended_kv_heads if kept("core_attn") else share.kv_heads
        inputs = share.heads * model.key_size + model.head_width(kv_heads)
        inputs *= not model.latents or kept("mla_up_proj")
        split = size * inputs + (size + model.fp8) * share.heads * model.value_size
        if not model.fused_attention and kept("core_attn"):
            split += (size + (1 + size) * model.attention_dropout) * share.heads * model.sequence
    elif block == MLP:
        split = (size * (1 + model.gated) + operand) * share.ffn * kept("mlp")
    elif block == EXPERTS:
        columns = share.shared_ffn * kept("moe", "shared_experts")
        split, experts = (size * (1 + model.gated) + operand) * columns, job.expert_share(team)
        inner = (size * (1 + model.gated) + operand * kept("moe_act")) * experts.columns
        routed = (
            experts.experts * experts.rows * (operand * model.expert_width + inner) * kept("moe")
        )
    else:
        mixer = model.mixer(block, team.degree)
        split = size * (mixer.projected + 2 * mixer.inner) + operand * mixer.inner
        if mixer.is_delta_net:  # whose kernels are not fused, and have a key for each value head
            split += size * (mixer.convolved + 2 * mixer.heads * mixer.state_size)
            split *= kept("gdn")
    return own * job.own_tokens(team.degree) + split * job.tokens(team.degree) + routed


def activation_bytes(job: Job, team: TeamShape, stage: int = 0) -> float:
    """The peak of the layers' activations on a rank of `stage`."""
    chunks, layers = job.virtual_stages, job.stages[stage]
    ahead, group = job.pp - 1 - stage, job.granularity.group
    in_flight = ahead + 1 if chunks == 1 else (2 * ahead + (chunks - 1) * group + 1) / chunks
    kinds = [
        (count, sum(_block_bytes(job, team, block) for block in kind))
        for kind, count in layers.kinds
    ]
    recomputed = job.recomputed_share(layers)
    layer_input = job.model.value_bytes * job.model.hidden * job.own_tokens(team.degree)
    kept = sum(n * (recomputed * layer_input + (1 - recomputed) * size) for n, size in kinds)
    in_backward = max(size for _, size in kinds) if recomputed else 0
    if team.replicas >= job.whole.replicas:  # fewer replicas run more microbatches each
        in_flight = min(in_flight, job.microbatches)
    return in_flight * kept + in_backward


def shard_parameters(job: Job, team: TeamShape, stage: int, healthy: int) -> float:
    """The parameters whose optimizer state one rank holds, among `healthy` such teams."""
    held = job.parameters(team, stage)
    if not job.distributed_optimizer:
        return sum(held)
    return sum(size / (healthy * n) for size, n in zip(held, job.copies(team), strict=True))


def _staging_bytes(
    job: Job, team: TeamShape, stage: int, healthy: int, degraded_copies: Sequence[float]
) -> float:
    """A healthy rank receives its own shard of each copy's gradients."""
    kinds = zip(job.parameters(team, stage), job.copies(team), degraded_copies, strict=True)
    arriving = sum(size / (healthy * own) * degraded for size, own, degraded in kinds)
    return min(HEALTHY_STAGING_BYTES, arriving * job.model.gradient_bytes)


def _rank_bytes(
    job: Job, team: TeamShape, stage: int, healthy: int, degraded_copies: Sequence[float]
) -> float:
    model, held = job.model, sum(job.parameters(team, stage))
    total = RUNTIME_BYTES + held * (model.value_bytes + model.gradient_bytes)
    if model.fp8_weights and not team.is_degraded:
        total -= (model.value_bytes - 1) * (held - job.table_parameters(team, stage))
    passing = activation_bytes(job, team, stage)
    if stage == job.pp - 1:
        logits = job.tokens(team.degree) * model.share(team.degree).vocab
        passing += (model.value_bytes + 4 * (1 + model.mtp_layers)) * logits
    if team.is_degraded:
        return total + passing + DEGRADED_STAGING_BYTES
    if any(degraded_copies):
        total += _staging_bytes(job, team, stage, healthy, degraded_copies)
    shard = shard_parameters(job, team, stage, healthy)
    state = (job.state_bytes - 4 * (model.value_bytes == 4)) * (1 - job.offloaded_state)
    # 16-bit gradients are widened for the optimizer's step, when the activations are gone.
    return total + state * shard + max(passing, 4 * (model.gradient_bytes == 2) * shard)


def gpu_bytes(job: Job, team: TeamShape, count: int, degraded_copies: Sequence[float]) -> int:
    """On the fullest GPU of `count` such teams. Only healthy teams hold optimizer state."""
    stages = job.telling_stages
    return int(max(_rank_bytes(job, team, stage, count, degraded_copies) for stage in stages))


def mirror_bytes(job: Job, team: TeamShape, healthy: int) -> int:
    job = job.run_by(team)
    shard = max(shard_parameters(job, team, stage, healthy) for stage in job.telling_stages)
    return int(MIRROR_COPIES * job.state_bytes * shard)
