import numpy as np
import pytest
from event_samples import eventful_run, launch, step
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from megatron_ntp.estimate.config.job_config import load_config
from megatron_ntp.estimate.config.settings import Failures, Recovery
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.teams import placed
from megatron_ntp.estimate.failures import damage, simulator, strategies
from megatron_ntp.estimate.failures.damage import Cluster, follow
from megatron_ntp.estimate.failures.outages import Blocks, Outage, draw
from megatron_ntp.estimate.failures.restarts import launches
from megatron_ntp.estimate.failures.scenario import Saves, Scenario
from megatron_ntp.estimate.failures.spares import Pool
from megatron_ntp.estimate.failures.strategies import pool_of
from megatron_ntp.layout.placement import Topology

RECOVERY = Recovery(
    detection_seconds=4,
    reconfigure_seconds=10,
    restart_seconds=100,
    checkpoint_seconds=5,
    ntp_overhead=0,
)


@pytest.fixture
def scenario(configs):
    """TP2 x DP2 with 2 s steps, at 80% when one GPU is down and 50% without its replica."""
    config = load_config(configs / "tiny.yaml")
    job = config.job()
    measured = {((job.whole, 1), (job.degraded_at(1), 1)): 0.8, ((job.whole, 1),): 0.5}
    return Scenario(CostModel(job, config.hardware), RECOVERY, Saves(), 2.0, measured)


@pytest.fixture
def history(scenario):
    return follow(scenario.cluster(), [Outage(1000, 3000, range(3, 4))], 4000)


def test_each_strategy_on_one_fault_by_hand(scenario, history):
    # Start-up takes 100 s, the fault 4 + 10 s and half a step, and regrowth 10 s.
    ntp, drop = (strategies.shrink_in_place(scenario, history, s) for s in ("ntp", "drop-replicas"))
    assert ntp.work == pytest.approx(900 + 0.8 * 1985 + 990)
    assert drop.work == pytest.approx(900 + 0.5 * 1985 + 990)
    spares = strategies.hot_spares(scenario, history, pool=1)
    assert simulator.goodput(scenario, history, spares) == pytest.approx(3885 / 4000 * 4 / 6)
    # Saves come every 200 s and take 5. The fault loses the last 80 s, and all until the repair.
    restart = strategies.restart(
        scenario, history, pool_of(scenario, history), spares=0, is_async=False
    )
    assert restart.work == pytest.approx(800 + (900 - 4 * 5))
    busy, up = 4 * 900 + 3 * 1985 + 4 * 990, 4 * 4000 - 2000
    assert ntp.joules == pytest.approx(700 * (busy + 0.15 * (up - busy)))


def test_both_sides_wait_for_the_queue_by_hand(scenario, history):
    scenario.recovery = replace(RECOVERY, queue_hours=0.1)
    restart = strategies.restart(
        scenario, history, pool_of(scenario, history), spares=0, is_async=False
    )
    assert restart.work == pytest.approx(800 + (3000 - 360 - 100 - 12 * 5))
    # The newcomer queues and starts. One stall takes it in, and one lets the damaged node go.
    ntp = strategies.ntp_from_queue(scenario, history)
    assert ntp.work == pytest.approx(900 + 0.8 * (460 - 15) + (2540 - 20))


@pytest.mark.parametrize(
    ("spares", "wait", "starts", "ends"),
    [
        (0, 1e9, [0, 500, 700], [100, 600, 1000]),
        (1, 1e9, [0, 100, 300, 600], [100, 200, 600, 1000]),
        (1, 30, [0, 100, 230, 250, 600], [100, 200, 250, 600, 1000]),
        (0, 120, [0, 220, 260, 700], [100, 250, 600, 1000]),
    ],
)
def test_a_restart_needs_all_its_nodes(scenario, spares, wait, starts, ends):
    faults = [(100, 500, 0), (200, 300, 1), (250, 260, 0), (600, 700, 2)]
    history = follow(
        scenario.cluster(), [Outage(a, b, range(g, g + 1)) for a, b, g in faults], 1000
    )
    found = launches(Pool(history, unit=1, gpus=4), spares, wait)
    assert (found.starts.tolist(), found.ends.tolist()) == (starts, ends)


def test_a_restart_knows_nothing_of_ntps_batch_policy(cli, configs):
    job = "simulate", configs / "llama3-70b.yaml", "--json", "--runs", 2, "--ntp-batch-policy"
    exact, shrink = (cli(*job, policy)["strategies"] for policy in ("exact", "shrink"))
    assert exact["ntp"]["goodput"] < shrink["ntp"]["goodput"]
    assert all(exact[name]["goodput"] == shrink[name]["goodput"] for name in strategies.RESTARTING)


def test_a_fault_that_ends_the_job_loses_what_was_not_saved(scenario):
    history = follow(scenario.cluster(), [Outage(1000, 3000, range(4))], 4000)
    scenario.saves = Saves(100)
    ntp = strategies.shrink_in_place(scenario, history, "ntp")
    assert ntp.work == pytest.approx((900 - 200 / 2 + 900) * 200 / 205)


@pytest.mark.parametrize("changes", [[], ["ntp-batch-policy=exact"]])
def test_a_long_history_is_skimmed_to_nearly_the_same_result(configs, monkeypatch, changes):
    job = "failures.per-gpu-day=0.002", *changes
    config = load_config(configs / "llama3-70b.yaml", job)
    scenario = Scenario(CostModel(config.job(), config.hardware), config.recovery, Saves())

    def simulated(looks):
        monkeypatch.setattr(damage, "_LOOKS_AT_A_FAULT_A_DAY", looks)
        history = simulator.model_history(scenario, config.failures, 200, np.random.default_rng(0))
        return history.is_skimmed.mean(), [
            strategies.shrink_in_place(scenario, history, "ntp"),
            strategies.ntp_with_spares(scenario, history, pool_of(scenario, history))(6),
            strategies.shrink_in_place(scenario, history, "drop-replicas"),
        ]

    (none, whole), (most, skimmed) = simulated(10**6), simulated(200)
    assert none == 0 and most > 0.5
    for ours, exact in zip(skimmed[:2], whole, strict=False):
        assert ours.work == pytest.approx(exact.work, rel=0.003)
    assert skimmed[2].spares_needed == whole[2].spares_needed


def test_stalls_that_overlap_are_paid_once_and_a_dead_gpu_cannot_fail_again(scenario):
    def work(*outages):
        history = follow(
            scenario.cluster(), [Outage(t, 5000, range(g, g + 1)) for t, g in outages], 4000
        )
        return strategies.shrink_in_place(scenario, history, "drop-replicas").work

    assert work((1000, 3), (1002, 2)) == pytest.approx(work((1000, 3)) - 0.5 * 2)
    assert work((1000, 3), (2000, 3)) == pytest.approx(work((1000, 3)))


def test_checkpoints_that_the_job_asks_for_are_paid(scenario, history):
    free = strategies.shrink_in_place(scenario, history, "ntp").work
    scenario.saves = Saves(10)
    assert strategies.shrink_in_place(scenario, history, "ntp").work == pytest.approx(0.8 * free)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from([(4, 1, 1), (1, 4, 1), (2, 2, 1), (2, 2, 2), (2, 4, 2), (2, 8, 1), (4, 2, 1)]),
    st.sampled_from([0, 0, 3, 9]),
    st.sampled_from([4, 8, 12, 64]),
    st.lists(st.integers(0, 40), max_size=16),
)
def test_the_quick_path_agrees_with_placement_after_each_change(shape, spares, domain, flips):
    tp, team, cp = shape
    topology = Topology(
        tp=tp,
        pp=2,
        dp=16 // tp,
        cp=cp,
        team=team,
        spares=spares,
        fallback_teams=[size for size in (1, 2, 4) if cp <= size < team],
        domains=[rank // domain for rank in range(32 + spares)],
    )
    cluster = Cluster(topology, repack=False)
    for gpu in (gpu for gpu in flips if gpu < topology.world_size):
        cluster.change(range(gpu, gpu + 1), -1 if gpu in cluster.down else 1)
        assert cluster.damage() == placed(topology, cluster.down)


def test_a_blast_stays_inside_its_domain():
    assert Blocks(144, 72).around(70, 32) == range(64, 72)
    assert Blocks(144, 72).around(73, 100) == range(72, 144)


def test_the_failure_model_keeps_as_many_gpus_down_as_littles_law_says(configs):
    config = load_config(configs / "ntp-paper.yaml")
    scenario = Scenario(CostModel(config.job(), config.hardware), config.recovery, Saves())
    failures = replace(config.failures, blast_radius=2, node_share=0)
    history = simulator.model_history(scenario, failures, 365, np.random.default_rng(1))
    expected = 2 * 4.74e-4 * 32768 * (0.78 * 5 + 0.22 * 3 / 24)
    down = np.average(history.gpus_down, weights=history.durations)
    assert down == pytest.approx(expected, rel=0.05)


def test_the_interval_is_students():
    assert simulator.confidence_interval([0.4, 0.5, 0.6]) == pytest.approx(
        [0.2516, 0.7484], abs=1e-4
    )
    # t(9) is 2.262, and these have a standard error of 1/30.
    assert simulator.confidence_interval([0.4, 0.6] * 5)[1] == pytest.approx(0.5754, abs=2e-4)


def test_the_papers_figures(cli, configs, tmp_path):
    result = cli("simulate", configs / "ntp-paper.yaml", "--json", "--html", tmp_path / "page.html")
    down = {row["share_down"]: row for row in result["snapshots"]}
    paper = {"drop-replicas": 0.12, "ntp": 0.03, "ntp-boost": 0.01}
    assert down[0.004]["throughput_lost"] == pytest.approx(paper, abs=0.02)
    assert down[0.001]["usable_by_tp"]["64"] == pytest.approx(0.94, abs=0.005)
    spares = [result["strategies"][name]["spare_groups_needed"] for name in paper]
    assert spares == pytest.approx([90, 16, 0], abs=8)
    assert (tmp_path / "page.html").read_text().count("<svg") == 3


@pytest.mark.parametrize(("domain", "tp"), [(8, 8), (32, 32), (72, 64)])
def test_a_wider_blast_takes_ntps_gain_away_but_for_new_cuts(cli, configs, domain, tp):
    def gain(radius, keeps_stages="true"):
        keys = {"ntp-domain-size": domain, "tensor-model-parallel-size": tp, "ntp-min-tp-size": 1}
        keys |= {"world-size": 128 * tp, "global-batch-size": 256, "failures.blast-radius": radius}
        keys |= {"hidden-size": 8192, "failures.days": 60, "ntp-keep-stages": keeps_stages}
        sets = [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
        rows = cli("simulate", configs / "ntp-paper.yaml", "--json", "--runs", 2, *sets)[
            "strategies"
        ]
        return rows["ntp"]["goodput"] - rows["drop-replicas"]["goodput"]

    assert gain(1) > 0.01
    assert gain(domain) == 0
    assert gain(domain, keeps_stages="false") > 0.01, "its other stages go on, cut anew"


def test_a_seed_fixes_the_result(cli, configs):
    first, again, other = (cli("simulate", configs / "tiny.yaml", "--seed", s) for s in (1, 1, 2))
    assert first == again != other


def test_the_public_trace_is_replayed_whole(cli, configs, public_trace):
    sets = ["--set", "global-batch-size=3200", "--set", "failures.trace-servers=400"]
    command = ["simulate", configs / "llama3-70b.yaml", "--world-size", 3200, *sets]
    result = cli(*command, "--trace", public_trace, "--json", "--runs", 2)
    assert result["strategies"]["hot-spares"]["spare_groups_needed"] == 35
    assert 582 <= result["faults"] <= 584
    ntp = [case["ntp"] for case in result["sensitivity"].values()]
    assert ntp == sorted(set(ntp), reverse=True)
    typo = cli(*command, "--trace", public_trace, "--set", "failures.gpus-lost.GPUs=1", status=2)
    assert "did you mean 'gpu'" in typo


def test_calibration_takes_its_times_from_a_log(cli, configs, write_log):
    command = ["simulate", configs / "tiny.yaml", "--calibrate", write_log(eventful_run())]
    assert "2 groups of TP4, but CONFIG has 2 of TP2" in cli(*command, status=2)
    sets = ["--set", "tensor-model-parallel-size=4", "--set", "global-batch-size=8"]
    result = cli(*command, *sets, "--world-size", 8, "--json")
    assert result["step_seconds"] == 1
    assert "Detection 1 s, reconfiguration 3.5 s, restart 12 s, checkpoint 2 s." in result["notes"]


def test_calibration_counts_time_between_steps_and_no_gain_from_a_fault(cli, configs, write_log):
    whole = [step(i + 1, 10 + 1.25 * i, tp_sizes=(2, 2)) for i in range(5)]
    shrunk = [step(i + 6, 16.25 + 0.75 * i, seconds=0.5, tp_sizes=(2, 1)) for i in range(4)]
    log = write_log([launch()[0], *whole, *shrunk])
    sets = ["--set", "failures.per-gpu-day=0.002", "--set", "ntp-min-tp-size=1", "--runs", 2]
    result = cli("simulate", configs / "tiny.yaml", "--calibrate", log, *sets, "--json")
    # Seven seconds of steps had eight gaps of a quarter between them.
    assert result["strategies"]["ntp"]["goodput"] == pytest.approx(7 / 9, abs=0.002)


def test_by_default_a_fifth_of_the_faults_take_their_node():
    outages = draw(Failures(), Blocks(16384, 8), 365, np.random.default_rng(0))
    nodes = [outage.gpus for outage in outages if len(outage.gpus) > 1]
    assert len(nodes) / len(outages) == pytest.approx(88 / 419, abs=0.02)
    assert {(gpus.start % 8, len(gpus)) for gpus in nodes} == {(0, 8)}


def test_the_range_goes_from_single_gpus_to_whole_nodes(cli, configs):
    job = "simulate", configs / "llama3-70b.yaml", "--json"
    cases = cli(*job, "--runs", 8)["sensitivity"]
    assert cases["one GPU"]["ntp"] > cases["as assumed"]["ntp"] > cases["its server"]["ntp"]
    worst = cli(*job, "--runs", 2, "--set", "failures.node-share=1")["strategies"]
    assert cases["its server"] == {name: row["goodput"] for name, row in worst.items()}


def test_a_job_that_is_far_too_large_gets_no_recommendation(cli, configs):
    job = "simulate", configs / "llama3-8b.yaml", "--runs", 2, "--hidden-size", 65536
    assert cli(*job, "--json")["recommendation"] is None
    assert "No recommendation: the job does not fit" in cli(*job)
