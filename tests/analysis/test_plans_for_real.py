"""Plans against Megatron itself."""

import pytest


@pytest.mark.parametrize(
    ("name", "hardware", "changes"),
    [
        ("gpt3-175b", "a100", []),
        ("llama3-70b", "h100", ["--set", "num-layers=79", "--set", "seq-length=32768"]),
        ("deepseek-v3", "h100", ["--keep", "microbatch"]),
    ],
    ids=["interleaved", "uneven-with-cp", "experts"],
)
def test_planned_flags_pass_check_at_the_same_cost(cli, check, configs, name, hardware, changes):
    result = cli("plan", configs / f"{name}.yaml", *changes, "--top", 1, "--json")
    options = ["--json", "--hardware", hardware, "--world-size", result["world_size"]]
    checked = check(*options, *result["flags"])
    assert checked["step_seconds"] == pytest.approx(result["plans"][0]["step_seconds"])
    assert checked["degraded_step_seconds"] > checked["step_seconds"]
    assert checked["guest_gpu_memory_bytes"] <= checked["gpu_capacity_bytes"]


def test_a_small_plan_trains_in_its_trial(cli, configs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = ["--world-size", 2, "--set", "save=checkpoints", "--set", "save-interval=2"]
    plans = cli("plan", configs / "tiny.yaml", *changes, "--trial", 1, "--top", 2, "--json")[
        "plans"
    ]
    assert [plan["measured"] for plan in plans] == [True, False]
    assert not list(tmp_path.iterdir())
