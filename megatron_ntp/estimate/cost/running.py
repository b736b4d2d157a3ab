"""The planner of a running job. Its ranks describe the job, and its coordinator plans for it."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from megatron_ntp.config import NtpConfig
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.hardware import Hardware, hardware_like
from megatron_ntp.estimate.config.job import Job
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.planner import Planner
from megatron_ntp.estimate.cost.teams import counts_of, placed
from megatron_ntp.estimate.cost.wording import shapes_in
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.layout.placement import Layout, Topology

_TRIAL_STEP_SECONDS = 0.1
"""A job with shorter steps is there to try things out. Its estimate is all assumed overheads."""


class Outlook(NamedTuple):
    """The fields of the `shrunk` event. Each figure is of a whole job's tokens a second."""

    shapes: str
    throughput: float
    under_auto: float
    with_spare_node: float


def describe(
    flags: Mapping[str, Any],
    spec: JobSpec,
    config: NtpConfig,
    gpu: tuple[str, int] | None,
    can_interleave: bool,
) -> str | None:
    """None for a job that the cost model cannot take. `gpu` is its name and its memory."""
    own = {
        "ntp_spares": config.spares,
        "ntp_min_tp_size": config.min_tp_size,
        "ntp_keep_stages": config.keep_stages,
        "ntp_power_boost": config.power_boost,
        "ntp_batch_policy": config.batch_policy,
    }
    try:
        job = Job.from_flags({**flags, **own}, spec.topology(config.spares).world_size)
    except UserError:
        return None
    job = replace(
        job, spec=spec, least_interleaved_depth=job.least_interleaved_depth * can_interleave
    )
    return msgspec.json.encode([job, hardware_like(gpu)]).decode()


def planner_for(description: str, topology: Topology, keeps_stages: bool) -> Planner:
    job, hardware = msgspec.json.decode(description, type=tuple[Job, Hardware])
    job = replace(job, least_depth=0) if keeps_stages else job
    domain = max(Counter(topology.domains).values(), default=None)
    cost = CostModel(job, hardware.with_domain(domain))
    return Planner(cost, topology.block, job.is_boosted or cost.step_seconds < _TRIAL_STEP_SECONDS)


def throughput_without(planner: Planner, topology: Topology, missing: Collection[int]) -> float:
    teams = planner.teams(placed(topology, missing))
    return planner.cost.throughput(teams) if teams else 0.0


def under_auto(planner: Planner, topology: Topology) -> Planner:
    job = replace(planner.cost.job, batch_policy="auto")
    if job == planner.cost.job:
        return planner
    return Planner(CostModel(job, planner.cost.hardware), topology.block, planner.keeps_teams)


def outlook(
    planner: Planner, topology: Topology, missing: Collection[int], layout: Layout
) -> Outlook:
    cost, teams = planner.cost, counts_of(planner.cost.job, layout)
    node = min(cost.hardware.gpus_per_node, cost.hardware.domain_size)
    domains = [*topology.domains, *[len(topology.domains)] * node] if topology.domains else ()
    larger = replace(topology, spares=topology.spares + node, domains=domains)
    return Outlook(
        shapes_in(cost.job, teams),
        cost.throughput(teams),
        throughput_without(under_auto(planner, topology), topology, missing),
        throughput_without(planner, larger, missing),
    )
