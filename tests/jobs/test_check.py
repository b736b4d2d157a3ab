"""`megatron-ntp check`, the configs that ship, and the patch for forks."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import warm
from harness import other_release
from jobs import MOCK_DATA, TINY_GPT
from megatron_ntp.estimate.config.job_config import megatron_flags
from test_hybrids import IN_THIRDS, QWEN3_NEXT

ROOT = Path(__file__).parents[2]
RECIPES = ROOT.parent / "shared/data/recipes"
TINY = f"{TINY_GPT} {MOCK_DATA} --train-iters 9 --tensor-model-parallel-size 4".split()


@pytest.fixture
def check(tmp_path):
    def run(world_size, flags, *options):
        (tmp_path / "stdout").write_text("")
        arguments = ["check", "--world-size", str(world_size), *options, *flags]
        code = warm.Command(arguments, {}, tmp_path).wait(120)
        output = (tmp_path / "stdout").read_text()
        assert output, (tmp_path / "stderr").read_text()
        return code, json.loads(output) if "--json" in options else output

    return run


def test_each_flag_in_the_way_is_named(check):
    flags = [*TINY, "--use-sharp", "--use-mpi", "--ntp-min-tp-size", "5"]
    code, result = check(16, flags, "--json")
    assert (code, result["ok"]) == (1, False)
    assert result["refused"] == ["--use-sharp", "--ntp-min-tp-size"]
    assert result["unknown"] == ["--use-mpi"]


def test_a_forks_flags_and_values_are_listed_and_the_rest_is_judged(check):
    own = ["--goldfish-k", "50", "--optimizer=ademamix", "--xielu"]
    code, result = check(16, [*own, *TINY], "--json")
    assert (code, result["unknown"]) == (0, ["--goldfish-k", "--optimizer", "--xielu"])
    assert result | {"unknown": []} == check(16, TINY, "--json")[1]
    assert "--goldfish-k --optimizer --xielu" in check(16, [*own, *TINY])[1]
    assert check(16, [*TINY, "--ntp-spairs", "1"], "--json")[0] == 1


@pytest.mark.parametrize(
    "script", [[], ["shared/data/megatron-lm/pretrain_gpt.py"]], ids=["own", "Megatron-LM's"]
)
def test_a_real_tokenizer_needs_no_vocab_size(check, script):
    if not all((ROOT.parent / path).exists() for path in script):
        pytest.skip("needs ../shared")
    flags = f"{TINY_GPT} --train-iters 9 --mock-data --tokenizer-type HuggingFaceTokenizer"
    words = [*(str(ROOT.parent / path) for path in script), *flags.split()]
    code, result = check(4, [*words, "--tokenizer-model", "on/the/cluster"], "--json")
    assert code == 0 and any("vocabulary is guessed" in text for text in result["assumptions"])


def test_spares_in_each_rack_may_not_part_a_tp_group(check):
    flags = [*TINY, "--ntp-spread-spares", "--ntp-domain-size"]
    assert check(12, [*flags, "6", "--ntp-spares", "4"], "--json")[0] == 0
    code, result = check(12, [*flags, "3", "--ntp-spares", "4"], "--json")
    assert (code, result["refused"]) == (1, ["--ntp-spread-spares"])


def test_a_script_is_asked_for_its_flags_and_does_not_train(check, tmp_path):
    (script := tmp_path / "fork.py").write_text(
        "from megatron.training.arguments import parse_and_validate_args\n"
        "parse_and_validate_args(lambda p: p.add_argument('--use-mpi', nargs='?') and p)\n"
        f"open('{tmp_path}/trained', 'w')\n"
    )
    code, result = check(16, [str(script), *TINY, "--use-mpi"], "--json")
    assert (code, result["unknown"]) == (0, []) and not (tmp_path / "trained").exists()
    code, text = check(16, [str(script), *TINY, "--use-mpy"])
    assert code == 1 and "unrecognized arguments: --use-mpy" in text
    script.write_text("import mpi_of_this_site")
    assert check(16, [str(script), *TINY, "--use-mpi"], "--json")[1]["unknown"] == ["--use-mpi"]
    assert "No module named 'mpi_of_this_site'" in (tmp_path / "stderr").read_text()


def recipe(name):
    """Its world size and its flags."""
    text = (RECIPES / f"{name}.flags").read_text()
    return int(re.search(r"world-size: (\d+)", text)[1]), shlex.split(text, comments=True)


@pytest.mark.skipif(not RECIPES.exists(), reason="needs ../shared/data")
def test_megatron_lms_mamba_recipe_is_accepted_and_has_its_published_size(check):
    """8.66 billion, by Waleffe et al., arXiv:2406.07887."""
    code, result = check(*recipe("../more-recipes/mlm-mamba-8b"), "--json", "--vocab-size=256000")
    assert code == 0 and result["parameters"] == pytest.approx(8.66e9, rel=2e-3)
    assert 1 < result["degraded_step_seconds"] / result["step_seconds"] < 4 / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--hybrid-layer-pattern M*G-ME --moe-latent-size 16", QWEN3_NEXT]
)
def test_the_cost_model_counts_a_hybrids_parameters(jobs, check, text, flags):
    spec = IN_THIRDS.but(f"{flags} --expert-model-parallel-size 1", tp=1, dp=1, steps=1)
    built = re.search(r"number of parameters on .*: (\d+)", jobs.run(spec, ntp=False).stdout)[1]
    _, result = check(2, shlex.split(" ".join(spec.words("unused", text))), "--json")
    assert result["parameters"] == pytest.approx(int(built), rel=0.02)


@pytest.mark.skipif(not RECIPES.exists(), reason="needs ../shared/data")
@pytest.mark.parametrize(
    "name", ["llmjp-v4-32b", "mlm-release-gpt3-15b", "oellm-9b", "swiss-apertus-70b"]
)
def test_under_auto_a_loss_costs_a_large_dense_recipe_under_a_hundredth(check, name):
    # Apertus's fork saves asynchronously without that worker, which this Megatron rejects.
    more = ["--ntp-batch-policy", "auto", "--use-persistent-ckpt-worker"]
    code, result = check(*recipe(name), "--json", *more)
    assert code == 0 and 0.99 < result["degraded_throughput"] < 1
    assert result["degraded_step_seconds"] > 1.01 * result["step_seconds"]


@pytest.mark.skipif(not RECIPES.exists(), reason="needs ../shared/data")
@pytest.mark.parametrize(
    ("name", "auto", "exact"),
    [
        ("zoo-deepseek-v3-h100", 0.94, 0.94),
        ("mlm-mixtral-8x7b", 0.91, 0.88),
        ("swiss-apertus-70b", 0.997, 0.965),
        ("llmjp-v4-32b", 0.99, 0.865),
        ("mlm-gptoss", 0.74, 0.74),
    ],
)
def test_what_a_loss_leaves_of_a_recipe(check, name, auto, exact):
    for policy, least in (("auto", auto), ("exact", exact)):
        more = ["--ntp-batch-policy", policy, "--use-persistent-ckpt-worker"]
        assert check(*recipe(name), "--json", *more)[1]["degraded_throughput"] >= least


@pytest.mark.skipif(not RECIPES.exists(), reason="needs ../shared/data")
def test_a_recipe_that_needs_a_recent_te_is_accepted_on_a_machine_without_it(check):
    code, result = check(*recipe("zoo-deepseek-v3-h100"), "--json")
    assert (code, result["refused"], result["unknown"]) == (0, [], [])


def test_recomputed_expert_activations_need_grouped_gemms_as_in_megatron(check):
    experts = "--num-experts 4 --disable-bias-linear --sequence-parallel --bf16"
    flags = f"{experts} --recompute-granularity selective --recompute-modules moe_act".split()
    assert check(16, [*TINY, *flags, "--moe-grouped-gemm"])[0] == 0
    assert (
        "only supported with moe_grouped_gemm"
        in check(16, [*TINY, *flags, "--no-moe-grouped-gemm"])[1]
    )


def test_a_job_that_megatron_would_reject_is_a_no(check):
    code, text = check(6, TINY)
    assert code == 1 and "world size (6) is not divisible" in text


def sbatch_flags(path):
    """What the file gives to `ntp_launch`, which is replaced by an echo."""
    text = path.read_text().replace("source configs/launch.sh", 'ntp_launch() { echo "${@:3}"; }')
    return subprocess.check_output(["bash", "-c", text, "-", "run", "script"], text=True).split()


@pytest.mark.parametrize(
    "name", ["gpt3-175b", "llama3-8b", "llama3-70b", "mixtral-8x7b", "deepseek-v3"]
)
def test_a_config_and_its_sbatch_file_are_the_same_job_and_fit(check, name):
    sbatch = ROOT / f"configs/{name}.sbatch"
    world_size = 8 * int(re.search(r"--nodes=(\d+)", sbatch.read_text())[1])
    code, result = check(world_size, megatron_flags(sbatch.with_suffix(".yaml")), "--json")
    assert code == 0
    # A new cut may be more even than the job's own.
    assert 0.95 < result["degraded_step_seconds"] / result["step_seconds"] < 1.4
    assert result["guest_gpu_memory_bytes"] < result["gpu_capacity_bytes"]
    assert check(world_size, sbatch_flags(sbatch), "--json") == (0, result)


def test_the_answer_in_words(check):
    code, text = check(4, megatron_flags(ROOT / "configs/tiny.yaml"), "--hardware", "a100")
    assert code == 0
    rows = [
        "Yes",
        "step after one loss",
        "tokens a second",
        "GPU memory",
        "healthy rank",
        "memory for the mirror",
    ]
    assert sorted(rows, key=text.index) == rows


def test_the_network_that_the_mirror_needs(check):
    flags, key = megatron_flags(ROOT / "configs/llama3-8b.yaml"), "mirror_bytes_per_second_per_node"
    _, result = check(128, flags, "--json")
    state_of_a_node = 12 * result["parameters"] / 16  # fp32 weights and two moments, on 16 nodes
    assert result[key] == pytest.approx(state_of_a_node / result["step_seconds"], rel=0.05)
    _, text = check(128, flags, "--ntp-snapshot-interval", "4")
    assert f"{result[key] / 4e9:.2g} GB/s a node" in text
    assert check(4, megatron_flags(ROOT / "configs/tiny.yaml"), "--json")[1][key] == 0


def example_flags(path):
    """The arrays of Megatron flags in one of Megatron-LM's example scripts, expanded by bash."""
    text = path.read_text()
    settings = re.findall(r"^[A-Z_]+=(?:\d+|\"\w+\")", text, re.MULTILINE)
    arrays = re.findall(r"^ *(\w+_ARGS\w*)\+?=\(\n(.*?)^ *\)", text, re.MULTILINE | re.DOTALL)
    words = [body for name, body in arrays if "DISTRIBUTED" not in name and "DATA" not in name]
    paths = "CHECKPOINT_PATH=saved TENSORBOARD_LOGS_PATH=board"
    script = "\n".join([paths, *settings, f"all=({''.join(words)})", 'printf "%s\\n" "${all[@]}"'])
    lines = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    return [word for line in lines for word in (shlex.split(line) if line[0] == "-" else [line])]


@pytest.mark.skipif("MEGATRON_LM" not in os.environ, reason="set MEGATRON_LM to a checkout")
def test_megatron_lms_examples(check):
    examples = Path(os.environ["MEGATRON_LM"], "examples")
    gpt3 = example_flags(examples / "gpt3/train_gpt3_175b_distributed.sh")
    assert "--step-batch-size-schedule" in gpt3
    assert check(1024, gpt3, "--json")[0] == 0
    llama = example_flags(examples / "llama/train_llama3_8b_h100_fp8.sh")
    assert check(8, llama, "--json")[0] == 0
    mixtral = example_flags(examples / "mixtral/train_mixtral_8x7b_distributed.sh")
    code, result = check(64, mixtral, "--json")
    assert (code, result["team_gpus"]) == (0, 32)


@pytest.mark.parametrize("release", ["installed", "megatron-0.20"])
def test_the_patch_gives_a_fork_the_flags(release, tmp_path):
    path = sys.path if release == "installed" else [other_release(release)["PYTHONPATH"]]
    source = next(Path(entry, "megatron") for entry in path if Path(entry, "megatron").is_dir())
    shutil.copytree(source, tmp_path / "megatron")
    patch = ROOT / "patches/megatron-lm-ntp-flags.patch"
    subprocess.run(["patch", "-p1", "--fuzz=0", "-i", patch], cwd=tmp_path, check=True)
    parse = "from megatron.training.arguments import parse_args; print(parse_args().ntp_spares)"
    command = [sys.executable, "-c", parse, "--ntp-spares", "3"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split()[-1] == "3"
