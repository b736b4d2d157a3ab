"""The cost model, `simulate` and `plan` with experts, latent attention or a split context."""

from dataclasses import replace

import pytest

from megatron_ntp.estimate.config.hardware import load_hardware
from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.estimate.config.job_config import load_config
from megatron_ntp.estimate.config.model import Model
from megatron_ntp.estimate.config.settings import Recovery
from megatron_ntp.estimate.cost import memory
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.loss import estimate_loss
from megatron_ntp.estimate.cost.planner import Planner
from megatron_ntp.estimate.cost.teams import counts_of, placed
from megatron_ntp.estimate.failures import strategies
from megatron_ntp.estimate.failures.damage import follow
from megatron_ntp.estimate.failures.outages import Outage
from megatron_ntp.estimate.failures.scenario import Saves, Scenario
from megatron_ntp.layout.placement import place

H100 = load_hardware("h100")
EXPERT = 3 * 4096 * 14336  # One of Mixtral's, in one layer.
TP2 = {"tensor_model_parallel_size": 2, "sequence_parallel": True}


@pytest.fixture
def mixtral(configs):
    return load_config(configs / "mixtral-8x7b.yaml").arguments


@pytest.fixture
def deepseek(configs):
    return load_config(configs / "deepseek-v3.yaml").arguments


def after_losing(job, *ranks):
    """In the launched stages."""
    return counts_of(job, place(job.topology(), ranks))


def test_published_parameter_counts(mixtral, deepseek):
    assert round(Model.from_flags(mixtral).parameters / 1e9, 1) == 46.7
    assert round(Model.from_flags(deepseek).parameters / 1e9, 1) == 671.0


@pytest.mark.parametrize(
    ("changes", "groups"),
    [
        ({}, 8),
        (TP2, 8),
        (TP2 | {"expert_tensor_parallel_size": 1}, 4),
        (TP2 | {"expert_model_parallel_size": 1}, 1),
        ({"context_parallel_size": 4, "expert_model_parallel_size": 2}, 4),
        ({"num_experts": None, "expert_model_parallel_size": 1, "context_parallel_size": 2}, 2),
    ],
)
def test_the_tp_groups_of_a_team(mixtral, changes, groups):
    assert Job.from_flags(mixtral | changes, 512).spec.team == groups


def test_at_ep7_each_rank_has_an_expert_and_a_copy_of_the_eighth(mixtral):
    job = Job.from_flags(mixtral, 512)
    (whole, healthy), (narrow, degraded) = after_losing(job, 5)
    assert (whole, healthy, narrow, degraded) == (job.whole, 15, TeamShape(True, 7, 1, 7), 1)
    assert job.expert_share(whole) == (8, 1, 1, 14336, 8 * 4096 * 2 / 8)
    assert job.expert_share(narrow) == pytest.approx((7, 1, 2, 14336, 4096))
    assert job.parameters(narrow, 1).experts == 8 * 2 * EXPERT
    assert 1 < CostModel(job, H100).slowdown(narrow) < 1.3


def test_a_degraded_team_holds_whole_experts_and_waits_for_its_narrowest_replica(mixtral):
    job = Job.from_flags(mixtral | TP2, 512)
    assert job.expert_share(job.whole)[:4] == (8, 2, 1, 7168)
    narrow = after_losing(job, 0)[1][0]
    assert (narrow, job.expert_share(narrow)[:4]) == (TeamShape(True, 15, 1, 8), (15, 1, 2, 14336))
    assert after_losing(replace(job, min_tp=2), 0)[1][0] == TeamShape(True, 14, 2, 7)


def test_a_lone_team_splits_into_a_healthy_and_a_degraded_one(mixtral):
    job = Job.from_flags(mixtral, 32)
    assert after_losing(job, 9) == ((TeamShape(False, 4, 1, 4), 1), (TeamShape(True, 3, 1, 3), 1))
    stock = estimate_loss(mixtral | {"expert_model_parallel_size": 4}, 16, "h100")
    assert CostModel(job, H100).gpu_bytes(TeamShape(False, 4, 1, 4)) == stock.gpu_memory_bytes


def test_experts_are_sharded_over_teams_and_the_rest_over_all_replicas(mixtral):
    job = Job.from_flags(mixtral, 512)
    dense = 8 * (2 * (32 + 8) * 128 * 4096 + 8 * 4096) + 32000 * 4096
    shard = 8 * EXPERT / 15 + dense / 120
    assert estimate_loss(mixtral, 512, "h100").mirror_bytes_per_rank == pytest.approx(48 * shard)
    assert memory.shard_parameters(job, job.whole, 0, 15) == pytest.approx(shard)


def test_an_all_to_all_across_domains_takes_the_networks_time(mixtral):
    def each(**changes):
        job = Job.from_flags(mixtral | changes, 512)
        return CostModel(job, H100.with_domain(changes.get("domain"))).timing(job.whole).pipeline[0]

    # Eight layers move each of 4,096 tokens to two experts and back, in both passes.
    sent = 8 * 4 * 4096 * 2 * 4096 * 2
    assert each(domain=4) - each() == pytest.approx(sent / 0.7 * (4 / 8 / 50e9 - 7 / 8 / 450e9))
    assert each(moe_token_dispatcher_type="allgather") > each()


def counts(job):
    """Each stage's layers, and those of them that have experts."""
    return tuple((stage.layers, stage.blocks("E")) for stage in job.stages)


def test_layers_with_and_without_experts_land_on_their_stages(deepseek, mixtral):
    assert counts(Job.from_flags(deepseek, 2048)) == ((3, 0), *[(4, 4)] * 14, (2, 2))
    layout = {"pipeline_model_parallel_layout": "Et*3|(tt|)*29,|L"}
    job = Job.from_flags(deepseek | layout, 2048)
    assert (job.virtual_stages, counts(job)) == (2, ((5, 2), *[(4, 4)] * 13, (2, 2), (2, 2)))
    alternate = {"moe_layer_freq": 2, "num_layers_per_virtual_pipeline_stage": 1}
    assert counts(Job.from_flags(mixtral | alternate, 512)) == ((8, 8), (8, 0)) * 2


def test_context_peers_share_one_degree_and_divide_the_activations(configs):
    llama = load_config(configs / "llama3-70b.yaml").arguments
    split = llama | {"context_parallel_size": 2}
    assert after_losing(Job.from_flags(split, 1024), 8)[1] == (TeamShape(True, 14, 7, 1), 1)
    one, two = (estimate_loss(flags, 1024, "h100") for flags in (llama, split))
    assert (two.activation_bytes, two.team_gpus) == (one.activation_bytes / 2, 2 * one.team_gpus)


def test_a_ring_that_attention_cannot_hide_costs_time(configs):
    def each(domain, length):
        flags = load_config(configs / "llama3-8b.yaml").arguments
        job = Job.from_flags(flags | {"context_parallel_size": 4, "seq_length": length}, 128)
        return CostModel(job, H100.with_domain(domain)).timing(job.whole).pipeline[0]

    assert each(8, 8192) > 1.05 * each(16, 8192)
    assert each(8, 2**18) == each(16, 2**18)


def test_one_fault_drops_a_whole_team_unless_it_may_shrink(mixtral):
    job = Job.from_flags(mixtral, 64)
    recovery = Recovery(detection_seconds=0, reconfigure_seconds=0, restart_seconds=0)
    scenario = Scenario(CostModel(job, load_hardware("h200")), recovery, Saves())
    history = follow(scenario.cluster(), [Outage(0, 1e6, range(3, 4))], 1e6)
    drop, ntp = (strategies.shrink_in_place(scenario, history, s) for s in ("drop-replicas", "ntp"))
    assert drop.throughput_lost == pytest.approx(0.5, abs=0.01)
    left = scenario.cost.throughput(Planner(scenario.cost).teams(placed(job.topology(), [3])))
    assert ntp.throughput_lost == pytest.approx(1 - left, abs=0.01) and left > 0.85


def test_simulate_names_the_team(cli, configs):
    text = cli("simulate", configs / "mixtral-8x7b.yaml", "--runs", 2)
    assert "(TP1 PP4 DP128 EP8)" in text and "A team of 32 GPUs" in text


def test_a_job_waits_while_its_healthy_teams_cannot_hold_the_optimizer(configs):
    config = load_config(configs / "deepseek-v3.yaml")
    scenario = Scenario(CostModel(config.job(), config.hardware), config.recovery, Saves())
    assert [scenario.running(scenario.without(n)).throughput > 0 for n in (1, 3)] == [True, False]


def test_plan_searches_ep(cli, configs):
    keep = ["--keep", "interleaving", "--keep", "microbatch", "--keep", "pp", "--top", 1]
    command = ["plan", configs / "mixtral-8x7b.yaml", *keep]
    command += ["--set", "expert-model-parallel-size=2"]
    best = cli(*command, "--json")["plans"][0]
    assert best["flags"][best["flags"].index("--expert-model-parallel-size") + 1] == str(best["ep"])
    kept = cli(*command, "--keep", "ep", "--json")["plans"][0]
    assert kept["ep"] == 2 < best["ep"]
    assert kept["tokens_per_second"] < best["tokens_per_second"]
    assert "EP  ETP" in cli(*command, "--keep", "tp")


def test_plan_splits_a_context_that_does_not_fit(cli, configs):
    sets = ["--set", "seq-length=524288", "--set", "global-batch-size=8", "--keep", "recompute"]
    command = ["plan", configs / "llama3-8b.yaml", *sets, "--top", 1]
    assert "--context-parallel-size" in cli(*command, "--json")["flags"]
    assert "nothing fits" in cli(*command, "--keep", "cp", status=2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("expert-model-parallel-size=3", "expert-model-parallel-size 3 does not divide 256"),
        ("expert-tensor-parallel-size=3", "does not divide an expert's 2048 FFN columns"),
        ("world-size=256", "a team's 512 GPUs (PP 16 x EP 32 x expert TP 1)"),
        ("sequence-parallel=", "need sequence-parallel"),
        ("moe-router-topk=300", "moe-router-topk 300 is above num-experts 256"),
        ("moe-router-topk=0", "must be at least 1"),
        ("moe-layer-freq=[0]*3+[1]*57", "covers 60 layers, but there are 61"),
        ("moe-layer-freq=[2]*61", "--set moe-layer-freq=[2]*61: moe-layer-freq must be"),
        ("moe-layer-freq=print(1)", "a pattern like"),
        ("moe-layer-freq=0", "a positive number"),
        ("context-parallel-size=3", "seq-length 4096 is not a multiple of 2 x CP 3"),
        ("group-query-attention=true", "multi-latent-attention excludes"),
        ("pipeline-model-parallel-layout=Et*61|L", "61 layers in 2 chunks"),
        ("pipeline-model-parallel-layout=E(t|", "stray '('"),
        ("num-virtual-stages-per-pipeline-rank=2", "3 layers do not divide into 2 virtual"),
    ],
)
def test_a_job_that_cannot_be_is_named(cli, configs, override, message):
    assert message in cli("simulate", configs / "deepseek-v3.yaml", "--set", override, status=2)


@pytest.mark.parametrize(("policy", "factor"), [("exact", 4 / 3), ("shrink", 1)])
def test_exact_global_balancing_costs_a_damaged_job_a_forward_pass(mixtral, policy, factor):
    def seconds(balancing, *lost):
        flags = {"moe_router_load_balancing_type": [balancing], "ntp_batch_policy": policy}
        job = Job.from_flags(mixtral | flags, 512)
        return CostModel(job, H100).step(after_losing(job, *lost)).seconds

    assert seconds("global_aux_loss") == seconds("aux_loss")
    assert seconds("global_aux_loss", 0) / seconds("aux_loss", 0) == pytest.approx(factor, rel=0.03)
