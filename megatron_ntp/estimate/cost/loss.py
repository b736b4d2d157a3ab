"""What one lost GPU costs a job, and whether the job outlives it at all."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from megatron_ntp.estimate.config.hardware import Hardware, load_hardware
from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.estimate.cost import memory
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.planner import Planner
from megatron_ntp.estimate.cost.teams import Damage, placed
from megatron_ntp.estimate.cost.wording import shapes_in
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.layout.placement import Topology
from megatron_ntp.units import GIB

_ANY_GIB = 2.0**30


class LossEstimate(msgspec.Struct, frozen=True, kw_only=True):
    """A job, whole and after one lost GPU, as `check --json` gives it.

    Memory is that of the fullest rank, and 0 where there is no such rank. When the loss ends
    the job, `degraded_step_seconds` and `degraded_throughput` are None.
    """

    parameters: int
    team_gpus: int
    """Those that one lost GPU slows down."""
    step_seconds: float
    degraded_step_seconds: float | None
    """With the whole batch, whatever the policy."""
    degraded_throughput: float | None
    """Tokens a second under the job's batch policy, over the whole job's."""
    degraded_shape: str | None
    """What the planner makes of the damaged team under that policy."""
    dropped_throughput: float | None
    """The same figure, if the damaged team has no room in any shape, and so is dropped."""
    activation_bytes: int
    gpu_memory_bytes: int
    healthy_gpu_memory_bytes: int = msgspec.field(name="host_gpu_memory_bytes")
    degraded_gpu_memory_bytes: int = msgspec.field(name="guest_gpu_memory_bytes")
    gpu_capacity_bytes: int
    mirror_bytes_per_rank: int
    mirror_bytes_per_second_per_node: int
    """What a node must send, and receive, for no step to wait. 0 for a job on one node."""
    fused_attention: bool
    """Whether the estimate took attention to be fused, as Transformer Engine's is by default."""
    fits: bool
    """Whether each rank has room, before and after the loss, so that no team is dropped."""


def cost_model(flags: Mapping[str, Any], world_size: int, hardware: str | Hardware) -> CostModel:
    """Of the job with these Megatron flags, under the exact batch policy."""
    job = Job.from_flags({**flags, "ntp_batch_policy": "exact"}, world_size)
    gpu = load_hardware(hardware) if isinstance(hardware, str) else hardware
    return CostModel(job, gpu.with_domain(flags.get("ntp_domain_size")))


def _mirror_rate(cost: CostModel, snapshot_memory: int, step_seconds: float) -> int:
    job, gpus = cost.job, cost.hardware.gpus_per_node
    if job.world_size <= gpus:
        return 0
    node_bytes = gpus * snapshot_memory / memory.MIRROR_COPIES
    return int(node_bytes / (job.snapshot_interval * step_seconds))


def domains_of(cost: CostModel) -> list[int]:
    """Each rank's. GPUs of a domain that do not make up a whole TP group are not in the job."""
    job = cost.job
    size = max(1, cost.hardware.domain_size // job.tp) * job.tp
    return [rank // size for rank in range(job.world_size)]


def _without_room(planner: Planner, damage: Damage) -> list[TeamShape]:
    """Damaged teams that could run in the launched stages, but for their memory."""
    job = planner.cost.job
    remains = (each for each, _ in damage.remains if not planner.has_room(each))
    return [team for each in remains if (team := job.team_of(each.degrees, True)).ranks]


def estimate_loss(
    flags: Mapping[str, Any], world_size: int, hardware: str | Hardware
) -> LossEstimate:
    exact = cost_model(flags, world_size, hardware)
    job = replace(exact.job, batch_policy=flags.get("ntp_batch_policy") or "exact")
    cost = exact if job == exact.job else CostModel(job, exact.hardware)
    topology = job.topology(domains_of(cost))
    # Spares are not counted on.
    damage = placed(topology, {0, *range(topology.nominal_size, job.world_size)})
    planner = Planner(cost, topology.block)
    layout = in_full = planner.teams(damage)
    if cost is not exact:
        in_full = Planner(exact, topology.block).teams(damage)
    degraded_seconds = exact.step(in_full).seconds if exact.can_run(in_full) else None
    throughput = cost.throughput(layout) if degraded_seconds else None
    crowded = _without_room(planner, damage)
    degraded = [team for team, _ in layout[1:]] + crowded
    mirror_bytes = memory.mirror_bytes(job, *layout[0]) if layout else 0
    rates = [_mirror_rate(cost, memory.mirror_bytes(job, job.whole, job.teams), cost.step_seconds)]
    rates += [_mirror_rate(cost, mirror_bytes, degraded_seconds)] if degraded_seconds else []
    whole_bytes = cost.gpu_bytes(job.whole, job.teams)
    healthy_bytes = cost.healthy_bytes(layout) if layout else 0
    degraded_bytes = max(map(cost.gpu_bytes, degraded), default=0)
    capacity = cost.hardware.memory_bytes
    return LossEstimate(
        parameters=job.model.parameters,
        team_gpus=job.team_gpus,
        step_seconds=cost.step_seconds,
        degraded_step_seconds=degraded_seconds,
        degraded_throughput=throughput,
        degraded_shape=shapes_in(job, layout) if throughput else None,
        dropped_throughput=throughput if crowded else None,
        activation_bytes=int(memory.activation_bytes(job, job.whole)),
        gpu_memory_bytes=whole_bytes,
        healthy_gpu_memory_bytes=healthy_bytes,
        degraded_gpu_memory_bytes=degraded_bytes,
        gpu_capacity_bytes=capacity,
        mirror_bytes_per_rank=mirror_bytes,
        mirror_bytes_per_second_per_node=max(rates),
        fused_attention=job.model.fused_attention,
        fits=bool(layout) and max(whole_bytes, healthy_bytes, degraded_bytes) <= capacity,
    )


def _single_losses(planner: Planner, topology: Topology, failed: Collection[int]) -> list[set[int]]:
    """The missing ranks after each loss that could be the worst. Idle spares count as missing."""
    start = planner.layout(topology, failed)
    assert start, "a job that cannot start has no loss to estimate"
    spares = set(range(topology.nominal_size, topology.world_size))
    missing = {*failed} | (spares - {*start.active_ranks})
    groups = [group for pipeline in start.healthy_teams[0] for group in pipeline]
    # In a whole job, every loss is alike.
    return [missing | {group[0]} for group in (groups if failed else groups[:1])]


def _why_no_layout(cost: CostModel, missing: Collection[int], domains: Sequence[int]) -> str:
    """Tries each limit alone, on a job that is otherwise free to take a smaller shape."""
    job = cost.job
    roomy = msgspec.structs.replace(cost.hardware, memory_gib=_ANY_GIB)

    def stops(spec: JobSpec, min_tp: int = 1) -> bool:
        other = CostModel(replace(job, spec=spec, min_tp=min_tp), roomy)
        topology = other.job.topology(domains)
        return not Planner(other, topology.block).teams(placed(topology, missing))

    if not stops(job.spec, job.min_tp):
        return "the model does not fit in fewer stages"

    free = replace(job.spec, can_reshard=True, keeps_vocab=True)
    if stops(free):
        return "at TP1 there is no lower degree"
    causes = []
    if stops(replace(free, can_reshard=job.spec.can_reshard)):
        causes.append("saving from a smaller shape needs --ckpt-format torch_dist")
    if stops(replace(free, keeps_vocab=job.spec.keeps_vocab)):
        causes.append("under --no-pad-vocab-size a lower TP degree needs --padded-vocab-size")
    if stops(free, job.min_tp):
        causes.append(f"--ntp-min-tp-size {job.min_tp} rules out each lower divisor of TP")
    return ", and ".join(causes)


def fatal_loss_warning(
    cost: CostModel, failed: Collection[int] = (), domains: Sequence[int] = ()
) -> str | None:
    """Says that one lost GPU ends a job that starts without the `failed` ranks, and why.

    A coordinator ends the job when the planner finds no layout, or when a healthy rank runs out of
    memory. None if neither would happen.
    """
    job = cost.job
    topology = job.topology(domains)
    ends = f"{'Once its spares are used up, one' if job.spares else 'One'} lost GPU ends this job"
    planner = Planner(cost, topology.block)
    for missing in _single_losses(planner, topology, failed):
        layout = planner.teams(placed(topology, missing))
        if not layout:
            unit = "replica" if job.whole.replicas == 1 else "team of replicas"
            unit += " that --ntp-failed-ranks leaves healthy" * bool(failed)
            return f"{ends}: it has only one {unit}, and {_why_no_layout(cost, missing, domains)}."
        if not cost.can_run(layout):
            size = f"{cost.healthy_bytes(layout) / GIB:.1f} of {cost.hardware.memory_gib:g} GiB"
            return f"{ends}: a healthy rank would need an estimated {size}."
    return None
