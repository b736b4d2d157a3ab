"""`check` as a gate: a job that only just runs does not get a plain yes."""

import pytest
from msgspec.structs import replace

from megatron_ntp.estimate.config.job_config import load_config
from megatron_ntp.estimate.cost.loss import estimate_loss


@pytest.mark.parametrize(
    ("below", "heading", "survives"),
    [
        (None, "Yes: this job can run with NTP.", True),
        ("degraded_gpu_memory_bytes", "Runs, but has no room to shrink", True),
        ("healthy_gpu_memory_bytes", "Runs, but will not survive a loss.", False),
        ("gpu_memory_bytes", "Doubtful:", True),
    ],
)
def test_each_lack_of_memory_has_its_verdict(check, configs, tmp_path, below, heading, survives):
    recomputes = "recompute-granularity: full\nrecompute-method: uniform\nrecompute-num-layers: 1\n"
    text = (configs / "llama3-8b.yaml").read_text() + recomputes  # which leaves no way to save more
    (path := tmp_path / "job.yaml").write_text(text)
    config = load_config(path)
    loss = estimate_loss(
        config.arguments, config.world_size, replace(config.hardware, memory_gib=999)
    )
    gib = (getattr(loss, below) - 1000) / 2**30 if below else 999
    if below == "healthy_gpu_memory_bytes":  # too little for them even without any staging
        gib = (loss.gpu_memory_bytes + 1000) / 2**30
    (gpu := tmp_path / "gpu.yaml").write_text(f"base: h100\nmemory-gib: {gib}\n")
    assert check(path, "--hardware", gpu).startswith(heading)
    result = check(path, "--hardware", gpu, "--strict", "--json", status=int(bool(below)))
    assert (result["ok"], result["fits"], result["survives"]) == (True, not below, survives)
    if below == "degraded_gpu_memory_bytes":
        assert result["dropped_throughput"] == pytest.approx(31 / 32, abs=0.005)


def test_a_dropped_replica_and_a_guessed_vocabulary_are_named(check, configs):
    words = check(
        configs / "tiny.yaml",
        "--set",
        "vocab-size=",
        "--tensor-model-parallel-size",
        1,
        "--tokenizer-type",
        "HuggingFaceTokenizer",
        "--tokenizer-model",
        "some/model",
    )
    assert "none: the replica's other GPUs wait" in words and " 0.0 of" not in words
    assert "The vocabulary is guessed at 50,304 tokens" in words
