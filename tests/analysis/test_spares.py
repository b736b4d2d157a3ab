"""Strategies with real spares, and the recommendation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ntp.config import NtpConfig
from megatron_ntp.estimate.config.job_config import load_config
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.teams import placed
from megatron_ntp.estimate.failures import simulator, strategies
from megatron_ntp.estimate.failures.damage import follow, placed_briefly
from megatron_ntp.estimate.failures.outages import Outage
from megatron_ntp.estimate.failures.scenario import Saves, Scenario
from megatron_ntp.estimate.failures.spares import Pool, best_size
from megatron_ntp.layout.placement import Topology

TIMES = {"detection": 4, "reconfigure": 10, "restart": 100, "checkpoint": 20, "async-save": 5}
NO_QUEUE = "--set", "recovery.queue-hours=1000"


def scenario_of(path, *overrides):
    config = load_config(path, overrides)
    return config, Scenario(CostModel(config.job(), config.hardware), config.recovery, Saves())


def simulate(cli, path, *words):
    return cli("simulate", path, "--json", "--runs", 3, *words)


def test_one_fault_and_one_spare_node_by_hand(configs):
    times = [f"recovery.{name}-seconds={seconds}" for name, seconds in TIMES.items()]
    _, scenario = scenario_of(configs / "tiny.yaml", "world-size=16", *times)
    scenario.step_seconds = 2.0
    history = follow(scenario.cluster(), [Outage(1000, 3000, range(11, 12))], 4000)
    pool = Pool(history, scenario.spare_gpus, 16)
    ntp = strategies.ntp_with_spares(scenario, history, pool)(1)
    assert (ntp.gpus, ntp.work) == (24, pytest.approx((4000 - 100 - 4 - 10 - 1) / 1.01))
    # Saves come every 200 s, stall for 5, and count 15 s later. The fault loses 80 s.
    restart = strategies.restart(scenario, history, pool, spares=1, is_async=True)
    assert (restart.gpus, restart.work) == (24, pytest.approx(800 + 2896 - 14 * 5))


def test_spares_are_down_as_often_as_the_jobs_own_nodes(configs):
    config, scenario = scenario_of(configs / "llama3-70b.yaml", "failures.per-gpu-day=0.005")
    history = simulator.model_history(scenario, config.failures, 365, np.random.default_rng(0))
    pool = Pool(history, 8, 1024)
    own, spare = (
        np.average(n, weights=history.durations) for n in (pool.damaged, 64 - pool.live(64))
    )
    assert own > 10 and spare / 64 == pytest.approx(own / 128, rel=0.15)


@pytest.mark.parametrize(
    ("name", "overrides", "gpus"),
    [
        ("llama3-8b", [], 8),
        ("ntp-paper", [], 32),
        ("mixtral-8x7b", ["hardware=gb200"], 8),
        ("deepseek-v3", ["hardware=gb200"], 32),
    ],
)
def test_a_spare_is_whole_nodes_and_all_that_needs_one_domain(configs, name, overrides, gpus):
    assert scenario_of(configs / f"{name}.yaml", *overrides)[1].spare_gpus == gpus


@pytest.mark.parametrize("best", [0, 1, 37, 200])
def test_the_best_size_is_found(best):
    assert best_size(lambda size: -abs(size - best), 200) == best


def test_the_estimate_for_spares_agrees_with_real_placement(cli, configs):
    path, policy = configs / "mixtral-8x7b.yaml", ("--set", "failures.days=120")
    policy += ("--set", "ntp-batch-policy=exact", *NO_QUEUE)
    advised = simulate(cli, path, *policy, "--runs", 6)
    advice = advised["recommendation"]
    assert advice["strategy"] == "ntp-with-spares"
    size = 512 + NtpConfig.split_from(advice["flags"])[0].spares
    placed = simulate(cli, path, *policy, *advice["flags"], "--world-size", size, "--runs", 6)
    assert placed["strategies"]["ntp"]["goodput"] == pytest.approx(
        advised["strategies"]["ntp-with-spares"]["goodput"], abs=0.003
    )


def test_savings_are_against_the_best_strategy_that_one_can_have(cli, configs):
    result = simulate(cli, configs / "llama3-70b.yaml", *NO_QUEUE)
    rows, advice = result["strategies"], result["recommendation"]
    assert (advice["use_ntp"], advice["against"]) == (True, "restart-with-spares")
    assert rows["restart-with-spares"]["goodput"] > rows["checkpoint-restart"]["goodput"]
    assert 0 < advice["gpu_hours_saved"] < rows["ntp"]["gpu_hours_saved"]
    assert rows["restart-with-spares"]["best_other"] == "ntp"
    assert rows["restart-with-spares"]["gpu_hours_saved_vs_best_other"] < 0


def test_with_a_queue_the_command_asks_it_for_nodes_unless_one_is_no_use(cli, configs):
    advice = simulate(cli, configs / "llama3-70b.yaml")["recommendation"]
    assert (advice["strategy"], advice["spare_gpus"]) == ("ntp-from-queue", 0)
    assert advice["launcher"][-2:] == ["--replace-node", str(configs / "replace_node.sh")]
    rows = simulate(cli, configs / "llama3-70b.yaml", "--hardware", "gb200")["strategies"]
    assert rows["ntp-from-queue"]["goodput"] == rows["ntp"]["goodput"]


def test_a_job_that_seldom_fails_is_told_not_to_use_ntp(cli, configs):
    *_, verdict, command = cli("simulate", configs / "tiny.yaml").splitlines()
    assert verdict.startswith("Recommendation: do not use NTP here.")
    assert command.startswith("ft_launcher --nnodes 1:1 ") and "--save-interval" in command


def test_a_refused_job_has_no_ntp_row(cli, configs, tmp_path):
    page = ("--html", tmp_path / "page.html")
    result = simulate(cli, configs / "llama3-70b.yaml", "--use-torch-fsdp2", *page)
    assert list(result["strategies"]) == ["checkpoint-restart", "restart-with-spares"]
    assert list(result["refused"]) == ["--use-torch-fsdp2"]
    assert not result["recommendation"]["use_ntp"] and not result["snapshots"]
    defaults = ("--transformer-impl", "transformer_engine", "--cp-comm-type", "p2p")
    assert not simulate(cli, configs / "tiny.yaml", *defaults)["refused"]


def test_ntp_pays_for_a_slow_mirror_or_takes_it_less_often(cli, configs):
    slow = configs / "llama3-8b.yaml", "--set", "recovery.mirror-bandwidth=0.2"
    paced, forced = simulate(cli, *slow), simulate(cli, *slow, "--ntp-snapshot-interval", 1)
    assert (
        forced["strategies"]["ntp"]["goodput"] < 0.5 < 0.98 < paced["strategies"]["ntp"]["goodput"]
    )
    assert any("The mirror is taken every" in note for note in paced["notes"])
    assert any("Try --ntp-snapshot-interval" in note for note in forced["notes"])


def test_a_reconfiguration_grows_with_the_job_unless_it_is_given(configs):
    path, big = configs / "llama3-70b.yaml", ["world-size=131072", "global-batch-size=4096"]
    cases = [], big, [*big, "recovery.reconfigure-seconds=7"]
    small, large, given = (scenario_of(path, *case)[1].reconfigure_seconds for case in cases)
    assert 30 < small < large - 3 and given == 7


@given(st.data())
def test_leaving_whole_teams_out_changes_no_placement(data):
    tp, pp, teams = (data.draw(st.integers(1, most)) for most in (3, 3, 5))
    block, blocks = (data.draw(st.integers(1, 2)) for _ in range(2))
    spares, domain = data.draw(st.integers(0, 7)), tp * block * data.draw(st.integers(1, 3))
    world = tp * pp * teams * block * blocks + spares
    topology = Topology(
        tp=tp,
        pp=pp,
        dp=teams * block * blocks,
        team=block * blocks,
        block=block,
        spares=spares,
        domains=[rank // domain for rank in range(world)],
        pipelines_first=data.draw(st.booleans()),
    )
    missing = data.draw(st.sets(st.integers(0, world - 1), max_size=6))
    assert placed_briefly(topology, missing) == placed(topology, missing)
