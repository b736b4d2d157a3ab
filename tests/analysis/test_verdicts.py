"""`check` as a gate: a job that only just runs does not get a plain yes."""

import re

import pytest
from msgspec.structs import replace

import warm
from megatron_ntp.estimate.config.hardware import hardware_like, load_hardware
from megatron_ntp.estimate.config.job_config import load_config, megatron_flags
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


@pytest.mark.parametrize(
    "flags",
    [
        "--fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather",
        "--num-experts 8 --expert-model-parallel-size 2 --moe-grouped-gemm --delay-wgrad-compute "
        "--moe-token-dispatcher-type alltoall --overlap-moe-expert-parallel-comm --te-rng-tracker "
        "--cuda-graph-impl transformer_engine --cuda-graph-modules attn moe_router",
    ],
    ids=["mxfp8", "delayed gradients in graphs"],
)
def test_what_needs_te_is_judged_without_it(check, configs, flags):
    assert check(configs / "llama3-8b.yaml", *flags.split(), "--json")["ok"]


def test_a_forks_own_kind_of_attention_is_refused(check, configs):
    flag = "--experimental-attention-variant"
    result = check(configs / "llama3-8b.yaml", flag, "kda", "--json", status=1)
    assert (result["refused"], result["unknown"]) == ([flag], [])


def test_a_mirror_above_its_allowance_is_refused_as_run_would(check, configs):
    job = configs / "llama3-8b.yaml", "--json"
    gib = 8 * check(*job)["mirror_bytes_per_rank"] / 2**30
    assert check(*job, "--ntp-mirror-memory", 1.01 * gib)["ok"]
    result = check(*job, "--ntp-mirror-memory", 0.99 * gib, status=1)
    assert result["refused"] == ["--ntp-mirror-memory"]


def test_a_mirror_that_asks_too_much_of_a_node_fails_a_strict_check(check, configs, tmp_path):
    job = configs / "llama3-8b.yaml", "--strict"
    (small := tmp_path / "gpu.yaml").write_text("base: h100\nhost-memory-gib: 32\n")
    words = check(*job, "--hardware", small, status=1)
    assert words.startswith("Runs, but its mirror") and "over half of its 32" in words
    slow = *job, "--set", "recovery.mirror-bandwidth=0.5", "--json"
    (doubt,) = check(*slow, status=1)["doubts"]
    assert check(*slow, *re.search(r"(--ntp-snapshot-interval) (\d+)", doubt).groups())["ok"]


def test_a_dry_run_answers_as_check_and_starts_nothing(check, configs, tmp_path):
    flags = [*megatron_flags(configs / "llama3-8b.yaml"), "--ntp-log-dir", f"{tmp_path}/logs"]
    expected = check("--world-size", 128, *flags)

    def dry_run(*more):
        (tmp_path / "stdout").write_text("")
        words = ["run", "--dry-run", "--nnodes", "16", "--nproc-per-node", "8", *flags, *more]
        return warm.Command(words, {}, tmp_path).wait(120), (tmp_path / "stdout").read_text()

    assert dry_run("--enable-ntp") == (0, expected)
    code, text = dry_run("--use-sharp")
    assert code == 1 and "--use-sharp" in text
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("name", ["B200", "GB200", "B300 SXM6 AC", "GB300", "GH200 120GB", "H200"])
def test_a_gpu_is_known_by_its_name(name):
    known = load_hardware(name.split()[0])
    assert hardware_like((f"NVIDIA {name}", 2**30)) == replace(known, memory_gib=1)
