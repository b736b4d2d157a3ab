import shlex
import sys

import pytest

from megatron_ntp.estimate.config.hardware import load_hardware
from megatron_ntp.estimate.config.job_config import load_config
from megatron_ntp.estimate.search.ranking import Ranking, Space

# For tests that are not about the breadth of the search.
FEW_CHOICES = ["--keep", "recompute", "--keep", "microbatch", "--keep", "interleaving"]

# Stands in for a job. Its steps take longer the larger its microbatch, and it fails at 4.
FAKE_JOB = """
import json, pathlib, sys
def flag(name): return sys.argv[sys.argv.index(name) + 1]
assert "--save" not in sys.argv
size = int(flag("--micro-batch-size"))
if size == 4: sys.exit("out of memory")
with pathlib.Path(flag("--ntp-log-dir"), "events.jsonl").open("w") as log:
    for i in range(1, int(flag("--exit-interval")) + 1):
        step = dict(iteration=i, consumed_samples=i, seconds=99 if i == 1 else size, tp_sizes=[2])
        print(json.dumps(dict(v=1, time=100 * i, event="step", **step)), file=log)
"""


def test_175b_on_1024_gpus(cli, configs):
    result = cli("plan", configs / "gpt3-175b.yaml", "--set", "attention-backend=unfused", "--json")
    plans, best = result["plans"], result["plans"][0]
    assert (best["sequence_parallel"], best["recompute"]) == (True, "selective")
    assert all(plan["tp"] * plan["pp"] * plan["dp"] == 1024 for plan in plans)
    assert all(plan["memory_bytes"] <= load_hardware("a100").memory_bytes for plan in plans)
    assert best["days"] == pytest.approx(300e9 / best["tokens_per_second"] / 86400, rel=1e-3)
    # NVIDIA reports 24 days, with no failures.
    assert best["days"] * best["goodput"] == pytest.approx(24, rel=0.15)


def test_the_printed_flags_are_the_first_plans(cli, configs):
    command = ["plan", configs / "llama3-8b.yaml", *FEW_CHOICES]
    printed = shlex.split(cli(*command).splitlines()[-1])
    best = cli(*command, "--json")["plans"][0]
    assert printed == best["flags"]
    assert printed[printed.index("--pipeline-model-parallel-size") + 1] == str(best["pp"])


def test_pruning_finds_what_simulating_everything_finds(configs):
    config = load_config(
        configs / "llama3-8b.yaml", ["failures.per-gpu-day=0.002", "failures.days=10"]
    )
    candidates = [plan for plan in Space(config, ["recompute"]).candidates(128) if plan.fits]
    ranking = Ranking()
    everything = sorted(ranking.with_goodput(plan).tokens_per_second for plan in candidates)
    assert [plan.tokens_per_second for plan in ranking.best(candidates, 3)] == everything[:-4:-1]


def test_failures_change_the_winner(cli, configs, tmp_path):
    hardware = tmp_path / "gpu.yaml"
    hardware.write_text("{base: h100, memory-gib: 100}")  # so that TP4 has room to shrink

    def winner(rate):
        sets = ["--set", f"failures.per-gpu-day={rate}", "--top", 1, "--keep", "recompute"]
        sets += ["--set", f"hardware={hardware}", "--set", "ntp-batch-policy=exact"]
        return cli("plan", configs / "llama3-70b.yaml", *sets, "--keep", "cp", "--json")["plans"][0]

    calm, stormy = winner(0), winner(4.74e-4)
    assert calm["goodput"] == pytest.approx(1 / 1.01, abs=1e-4)
    assert calm["step_seconds"] < stormy["step_seconds"]


def test_a_plan_leaves_room_for_a_degraded_team(configs):
    config = load_config(configs / "llama3-70b.yaml")
    too_wide = [
        plan
        for plan in Space(config, ["interleaving", "recompute"]).candidates(1024)
        if plan.job.tp > 1
        and plan.cost.fits(plan.job.whole, plan.job.teams)
        and not plan.cost.fits(plan.job.degraded_at(plan.job.tp - 1))
    ]
    assert too_wide
    assert not any(plan.fits for plan in too_wide)


def test_layers_that_do_not_divide_are_split_unevenly(cli, configs):
    sets = ["--set", "num-layers=79", "--top", 1]
    flags = cli("plan", configs / "llama3-70b.yaml", *sets, "--json")["flags"]
    assert "--decoder-last-pipeline-num-layers" in flags


def test_nodes_that_no_layout_fills_are_spares(cli, configs):
    command = "plan", configs / "llama3-70b.yaml", *FEW_CHOICES, "--keep", "pp", "--top", 1
    bare, spare = (cli(*command, "--world-size", n, "--json")["plans"][0] for n in (1024, 1040))
    assert (bare["spares"], spare["spares"]) == (0, 16) and spare["goodput"] > bare["goodput"]
    assert spare["flags"][spare["flags"].index("--ntp-spares") + 1] == "16"


def test_spares_are_set_aside_where_a_loss_costs_more_than_they_do(cli, configs):
    keep = [
        *FEW_CHOICES,
        "--keep",
        "pp",
        "--keep",
        "tp",
        "--keep",
        "cp",
        "--keep",
        "sequence-parallel",
    ]
    job = ["--set", "tensor-model-parallel-size=1", "--set", "pipeline-model-parallel-size=8"]
    job += [
        "--set",
        "context-parallel-size=1",
        "--set",
        "ntp-keep-stages=true",
        "--world-size",
        128,
    ]
    job += ["--set", "global-batch-size=240", "--set", "ntp-batch-policy=exact", "--top", 1]

    def best(rate):
        rate = "--set", f"failures.per-gpu-day={rate}"
        return cli("plan", configs / "llama3-8b.yaml", *keep, *job, *rate, "--json")["plans"][0]

    assert (best(0)["spares"], best(0.003)["spares"]) == (0, 8)


@pytest.mark.parametrize(("hardware", "backend"), [("h100", "deepep"), ("gb200", "hybridep")])
def test_dispatchers_are_searched(cli, configs, hardware, backend):
    command = "plan", configs / "deepseek-v3.yaml", *FEW_CHOICES, "--hardware", hardware, "--json"
    command += "--keep", "pp", "--keep", "ep", "--keep", "tp", "--top", 1
    free, kept = (cli(*command, *more)["plans"][0] for more in ([], ["--keep", "dispatcher"]))
    assert (free["dispatcher"], kept["dispatcher"]) == ("flex", "alltoall")
    assert backend in free["flags"] and free["step_seconds"] < kept["step_seconds"]


def test_targets(cli, configs):
    command = ["plan", configs / "llama3-8b.yaml", *FEW_CHOICES, "--json", "--top", 1]
    free = cli(*command)["plans"][0]
    quick = cli(*command, "--max-latency-ms", 0.9 * free["latency_ms"])["plans"][0]
    assert quick["tp"] > free["tp"]
    missed = cli(*command, "--min-tokens-per-second", 1.01 * free["tokens_per_second"], status=1)
    assert not missed["plans"][0]["meets_targets"]
    fewest = cli(*command, "--set", "world-size=", "--max-days", 1.01 * free["days"])
    assert 120 <= fewest["world_size"] <= 128
    assert fewest["plans"][0]["days"] <= 1.01 * free["days"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--world-size", 8], "nothing fits on 8 GPUs"),
        (["--world-size", 1021], "the nearest sizes are"),
        (["--set", "world-size="], "world-size is not set"),
        (["--set", "global-batch-size="], "global-batch-size is not set"),
        (["--set", "train-iters=", "--max-days", 9], "--max-days needs train-iters"),
        (["--trial", "--keep", "pp", "--keep", "tp"], "needs --launcher"),
    ],
)
def test_what_cannot_be_planned_is_named(cli, configs, words, message):
    assert message in cli("plan", configs / "llama3-70b.yaml", *words, status=2)


def test_trials_reorder_the_plans_and_scale_the_rest(cli, configs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text(FAKE_JOB)
    keep = [
        word for name in ("tp", "pp", "sequence-parallel", "recompute") for word in ("--keep", name)
    ]
    command = ["plan", configs / "tiny.yaml", *keep, "--set", "save=real", "--json"]
    estimates = {plan["micro_batch"]: plan["step_seconds"] for plan in cli(*command)["plans"]}
    assert list(estimates) == [8, 4, 2, 1]

    plans = cli(*command, "--trial", 3, "--launcher", shlex.join([sys.executable, "job.py"]))[
        "plans"
    ]
    scale = (8 / estimates[8] * 2 / estimates[2]) ** 0.5
    assert [(plan["micro_batch"], plan["step_seconds"], plan["measured"]) for plan in plans] == [
        (2, 2, True),
        (8, 8, True),
        (1, pytest.approx(estimates[1] * scale), False),
    ]
    assert "every trial failed" in cli(*command, "--trial", 1, "--launcher", "false", status=2)
