"""The planner's choices, for jobs and losses of many kinds."""

from dataclasses import replace
from functools import cache
from itertools import batched
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from megatron_ntp.config import NtpConfig
from megatron_ntp.estimate.config.hardware import hardware_like
from megatron_ntp.estimate.config.job import Job
from megatron_ntp.estimate.config.job_config import load_config
from megatron_ntp.estimate.cost import running
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.loss import domains_of
from megatron_ntp.estimate.cost.planner import Planner
from megatron_ntp.estimate.cost.shapes import DEEPEP_RANKS
from megatron_ntp.estimate.cost.teams import counts_of
from megatron_ntp.layout.placement import place, ranks_in_stage, world_of
from megatron_ntp.layout.staging import HEALTHY_STAGING_BYTES
from megatron_ntp.units import GIB

CONFIGS = Path(__file__).parents[2] / "configs"
FLEX = {"moe_token_dispatcher_type": "flex", "overlap_moe_expert_parallel_comm": True}
JOBS = {
    "dense": ("llama3-70b", 128, {"global_batch_size": 64}),
    "dense, with spares": ("llama3-8b", 24, {"global_batch_size": 32, "ntp_spares": 8}),
    "one pipeline": ("llama3-70b", 32, {"global_batch_size": 16}),
    "experts": ("mixtral-8x7b", 96, {"global_batch_size": 192}),
    "DeepEP": ("mixtral-8x7b", 104, FLEX | {"global_batch_size": 192, "ntp_spares": 8}),
}


@cache
def planner_of(name, policy="exact"):
    config, gpus, changes = JOBS[name]
    flags = load_config(CONFIGS / f"{config}.yaml").arguments | changes
    job = Job.from_flags(flags | {"ntp_batch_policy": policy}, gpus)
    cost = CostModel(job, hardware_like(("NVIDIA H200", 140 * GIB)))
    topology = job.topology(domains_of(cost))
    return Planner(cost, topology.block), topology


@st.composite
def losses(draw):
    name = draw(st.sampled_from(sorted(JOBS)))
    return name, draw(st.sets(st.integers(0, JOBS[name][1] - 1), min_size=1, max_size=3))


def throughput(planner, layout):
    return planner.cost.throughput(counts_of(planner.cost.job, layout))


@settings(max_examples=60)
@given(losses())
def test_a_layout_can_be_run_on_the_live_gpus(loss):
    (planner, topology), missing = planner_of(loss[0]), loss[1]
    layout, job = planner.layout(topology, missing), planner.cost.job
    assert len(layout.active_ranks) == len(set(layout.active_ranks) - missing)
    for team, build in zip(layout.teams, layout.builds, strict=True):
        chunks, depth = topology.cut_of(build)
        assert sum(chunks) == job.model.layers and len(chunks) % depth == 0
        assert {len(pipeline) for pipeline in team} == {depth}
        together = [group for pipeline in team for group in pipeline]
        if job.dispatcher == "flex" and build.keeps_dispatcher:
            assert len(ranks_in_stage(team, 0)) in DEEPEP_RANKS
            together += [run for s in range(depth) for run in batched(ranks_in_stage(team, s), 8)]
        assert all(len(set(map(topology.domain_of, ranks))) == 1 for ranks in together)


@settings(max_examples=60)
@given(losses())
def test_it_is_never_slower_than_dropping_nor_auto_than_exact(loss):
    name, missing = loss
    (exact, topology), (auto, _) = planner_of(name), planner_of(name, "auto")
    chosen = exact.layout(topology, missing)
    assert throughput(auto, auto.layout(topology, missing)) >= throughput(exact, chosen) - 1e-3
    if plain := place(topology, missing):
        dropped = counts_of(exact.cost.job, plain)[:1]
        if exact.cost.can_run(dropped):
            assert throughput(exact, chosen) >= exact.cost.throughput(dropped) - 1e-3


def test_under_deepep_a_spare_node_replaces_the_whole_damaged_one():
    planner, topology = planner_of("DeepEP")
    layout = planner.layout(topology, {3}, planner.layout(topology, ()))
    assert set(layout.active_ranks) == set(range(8, 104)) and not layout.degraded


def test_spares_add_a_team_when_two_replicas_are_damaged():
    planner, topology = planner_of("dense, with spares")
    layout = planner.layout(replace(topology, spares=4, domains=topology.domains[:20]), {0, 8})
    assert len(world_of(layout.healthy)) + len(layout.degraded_ranks) == 18
    assert throughput(planner, layout) > 0.97


def test_a_healthy_team_that_has_lost_its_grid_is_charged_for_plain_exchanges():
    cost = planner_of("DeepEP")[0].cost
    own = cost.job.run_by(cost.job.team_of([1] * 4, is_degraded=False))
    assert (own.dispatcher, own.overlap_experts) == ("alltoall", False)


def test_a_degraded_ranks_network_card_is_charged():
    cost = planner_of("experts")[0].cost
    team, slower = cost.job.degraded_at(0), structs.replace(cost.hardware, network_bandwidth=25)
    assert (
        CostModel(cost.job, slower).pace(team).fixed_seconds > cost.pace(team).fixed_seconds + 0.3
    )


def test_staging_on_healthy_ranks_is_counted_and_bounded():
    cost = planner_of("experts")[0].cost
    alone, few, many = (cost.gpu_bytes(cost.job.whole, 2, (n, n)) for n in (0, 0.01, 100))
    assert alone < few < many == pytest.approx(alone + HEALTHY_STAGING_BYTES, abs=1)


def test_a_running_job_plans_as_check_does():
    planner, topology = planner_of("experts")
    config, _, changes = JOBS["experts"]
    flags, gpu = load_config(CONFIGS / f"{config}.yaml").arguments | changes, ("H200", 140 * GIB)
    described = running.describe(flags, planner.cost.job.spec, NtpConfig(), gpu, True)
    own, keeping = (running.planner_for(described, topology, keeps) for keeps in (False, True))
    assert own.layout(topology, {5}) == planner.layout(topology, {5})
    assert own.layout(topology, {5}).has_two_cuts and not keeping.layout(topology, {5}).has_two_cuts
