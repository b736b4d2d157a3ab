"""A job gives the same numbers in each of its forms, and one too large is refused at once."""

import shlex

import pytest

from megatron_ntp import console
from megatron_ntp.estimate.config.job_config import load_config, megatron_flags

QUICK = {
    "check": [],
    "simulate": ["--runs", 2],
    "plan": ["--top", 1, "--keep", "pp", "--keep", "ep"],
}


@pytest.fixture
def forms(configs, tmp_path):
    """The words that give `configs/mixtral-8x7b.yaml`, by form."""
    path = configs / "mixtral-8x7b.yaml"
    words, flags = megatron_flags(path), load_config(path).flags
    lines = shlex.join(words).replace(" --", " \\\r\n  --")
    (tmp_path / "job.txt").write_text(f"# Mixtral\n\n--num-layers=1 # overruled\n{lines}\n")
    arguments = "".join(f"  --{name}: {value}\n" for name, value in flags.items())
    unset = "  --fp16: false\n  --save-interval: 5\n  --save-interval: false\n"
    case = f"BASE: &a\n{arguments}  --save-interval: 1\nMODEL_ARGS:\n{unset}  <<: *a\n"
    case += "METRICS:\n  - {a: [b]}\n"
    (tmp_path / "model_config.yaml").write_text(case)
    size = ["--world-size", 512]
    return {
        "yaml": [path],
        "flags": [*size, *words],
        "flags file": [tmp_path / "job.txt", *size],
        "model_config.yaml": [tmp_path / "model_config.yaml", *size],
    }


@pytest.mark.parametrize("command", QUICK)
def test_each_form_gives_its_yaml_twins_numbers(cli, check, forms, command):
    run = check if command == "check" else lambda *words: cli(command, *words)
    results = [run(*words, *QUICK[command], "--json") for words in forms.values()]
    assert results[1:] == 3 * results[:1]


def test_check_and_simulate_agree_on_a_public_recipe(cli, check, configs):
    if not (recipes := configs.parents[1] / "shared/data/recipes").exists():
        pytest.skip("needs ../shared/data/recipes")
    for name, size in {"mlm-gpt3-175b": 1024, "zoo-deepseek-v3-h100": 1024}.items():
        job = recipes / f"{name}.flags", "--world-size", size, "--json"
        simulated = cli("simulate", *job, "--runs", 2)
        assert check(*job)["step_seconds"] == pytest.approx(simulated["step_seconds"])
        assert not simulated["refused"]


def test_a_forks_flags_are_named_and_passed_on(cli, configs, tmp_path):
    (path := tmp_path / "job").write_text(
        shlex.join(megatron_flags(configs / "tiny.yaml")) + " --use-mpi --optimizer ademamix"
    )
    plan = cli("plan", path, "--world-size", 4, "--json")
    assert plan["flags"][-3:] == ["--use-mpi", "--optimizer", "ademamix"]
    assert any(note.endswith(": --use-mpi, --optimizer ademamix.") for note in plan["notes"])


def test_check_judges_a_file_whose_seed_is_left_to_its_caller(check, configs, tmp_path):
    words = shlex.join(megatron_flags(configs / "tiny.yaml"))
    (path := tmp_path / "job").write_text(f"{words} --world-size 4 --use-mpi --seed $NO_SEED")
    result = check(path, "--json")
    assert result["ok"] and result["unknown"] == ["--seed", "--use-mpi"]


def test_variables_come_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERS", "6")
    (path := tmp_path / "job").write_text(
        "--num-layers $LAYERS --lr ${NO_LR:-0.5} --seed ${NO_SEED}"
    )
    config = load_config(path)
    assert config.flags == {"num-layers": 6, "lr": 0.5} and config.unknown == [
        ["--seed", "${NO_SEED}"]
    ]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("--wandb-exp-name run#3 --seed 2 # it's 2", {"wandb-exp-name": "run#3", "seed": 2}),
        ("--wandb-exp-name '# 3' --seed 2", {"wandb-exp-name": "# 3", "seed": 2}),
        ("--bf16 $SEVERAL $EMPTY", {"bf16": True, "seed": 2, "swiglu": True}),
        ("$SEVERAL", {"seed": 2, "swiglu": True}),
        ("--bf16 ${UNSET:---seed 3} ${UNSET:-}", {"bf16": True, "seed": 3}),
        ('--wandb-exp-name "$NAME"', {"wandb-exp-name": "a b"}),
        ("--mtp-num-layers 0", {"mtp-num-layers": 0}),
    ],
)
def test_a_file_of_flags_is_split_as_by_a_shell(tmp_path, monkeypatch, text, flags):
    for name, value in {"SEVERAL": "--seed 2\n --swiglu", "EMPTY": "", "NAME": "a b"}.items():
        monkeypatch.setenv(name, value)
    (path := tmp_path / "job").write_text(text)
    assert load_config(path).flags == flags


@pytest.mark.parametrize("name", ["llama3-8b.sbatch", "launch.sh"])
def test_a_launch_script_is_told_to_use_a_dry_run(cli, configs, name):
    assert "run --dry-run" in cli("simulate", configs / name, status=2)


@pytest.mark.parametrize(
    ("flag", "status"), [("--mtp-num-layers", 0), ("--num-experts", 0), ("--kv-channels", 2)]
)
def test_a_zero_means_the_same_in_a_file_and_on_the_command_line(
    check, configs, tmp_path, flag, status
):
    words = [*megatron_flags(configs / "tiny.yaml"), flag, "0"]
    (path := tmp_path / "job.flags").write_text(shlex.join(words))
    assert check(path, "--world-size", 8, status=status) == check(
        *words, "--world-size", 8, status=status
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--bf16\n--num-layers many", "job:2: num-layers must be a number, not 'many'"),
        ("--num-layers $NO_LAYERS", "job:1: num-layers must be a number, not '$NO_LAYERS'"),
        ("--num-layers 2 4", "job:1: num-layers takes one value"),
        ("--bf16 --num-layers", "job:1: num-layers has no value"),
        ("--bf16 false", "job:1: bf16 takes no value, but 'false' follows it"),
        ("--bf16\n--save 'a b", "job:2: no closing quotation"),
        ("--ntp-spare 1", "job:1: unknown key 'ntp-spare'; did you mean 'ntp-spares'?"),
        ("MODEL_ARGS: none", "job:1: MODEL_ARGS has no flags under it"),
        ("MODEL_ARGS:\n  --lr: {a: b}", "job:2: --lr may hold only plain values"),
        ("a: " + "[" * 5000, "job: is nested too deeply"),
        ("b: " + "[" * 100 + "]" * 100, "job: is nested too deeply; the limit is 100 levels"),
        ("#" * (2**20 + 1), "job: is larger than the limit of 1 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_named_with_its_cause(cli, tmp_path, text, message):
    (tmp_path / "job").write_text(text)
    assert message in cli("simulate", tmp_path / "job", "--world-size", 4, status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("simulate --world-size 1000000", "world-size is 1,000,000, and the limit is 262,144"),
        ("plan --world-size 1000000", "world-size is 1,000,000, and the limit is 262,144"),
        ("simulate --runs 100000000", "--runs is 100,000,000, and the limit is 1,000"),
        ("simulate --set failures.days=1e9", "faults, and the limit is 2,000,000"),
        ("plan --set failures.days=1e12", "faults to simulate is"),
        ("plan --num-layers 80000000", "num-layers is 80,000,000, and the limit is 1,024"),
        ("plan --global-batch-size 1e12", "global-batch-size is 1,000,000,000,000, and"),
        ("plan --top 1000", "--top is 1,000, and the limit is 100"),
        ("plan --moe-layer-freq [1]*9999*9999*9999", "moe-layer-freq must be"),
        ("simulate --pipeline-model-parallel-layout (t*99)*9999", "a repeat in pipeline-model"),
        ("simulate --htm page.html", "unrecognized arguments: --htm page.html"),
    ],
)
def test_what_would_take_minutes_is_refused(cli, configs, words, message):
    command, *rest = words.split()
    assert message in cli(command, configs / "tiny.yaml", *rest, status=2)


def test_only_long_work_shows_progress(monkeypatch, capsys):
    clock = iter([0, 1, 2, 4, 4, 5])
    monkeypatch.setattr(console.time, "monotonic", clock.__next__)
    assert list(console.with_progress("abcd", "letters")) == list("abcd")
    monkeypatch.undo()
    assert capsys.readouterr().err == "megatron-ntp: letters: 2 of 4\n"
