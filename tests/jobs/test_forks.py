"""A checkout or a fork runs in place, or is told at start-up all that it lacks."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import pytest

from harness import (
    Spec,
    assert_same_curve,
    assert_same_state,
    assert_shrank_in_place,
    column,
    layouts,
    other_release,
)
from jobs import MOCK_DATA, OVERLAPPED, TINY_GPT
from megatron_ntp.compat import lookup
from megatron_ntp.compat.mcore import dataset_helpers
from megatron_ntp.compat.mcore import needs as core_needs
from megatron_ntp.compat.megatron_lm import needs, offers
from megatron_ntp.errors import UserError
from test_experts import DEEPSEEK, moe
from test_features import survive
from test_hybrids import IN_THIRDS
from test_shapes import lose_and_regain

PACKAGE = Path(lookup.__file__).parents[1]
INSTALLED = Path(sysconfig.get_path("purelib"), "megatron")
SMALL = Spec(tp=2, dp=2, steps=8, flags=OVERLAPPED)


def fork(directory, additions):
    """The script of a copy of the installed Megatron, with lines added to some of its files."""
    shutil.copytree(INSTALLED, directory / "megatron")
    for name, lines in additions.items():
        with open(directory / "megatron" / name, "a") as file:
            file.write(f"\n{lines}\n")
    script = directory / "train.py"
    script.write_text("from megatron_ntp.trainers.megatron_lm.pretrain_gpt import main\nmain()\n")
    return str(script)


def notices(text):
    return [line for line in text.splitlines() if "untested" in line]


def test_a_fork_with_another_number_and_no_warm_up_trains_through_a_fault(jobs, tmp_path):
    script = fork(tmp_path, {"core/package_info.py": '__version__ = "0.20.7"'})
    training = tmp_path / "megatron/training/training.py"
    without = training.read_text().replace("warmup_training_kernels(", "(lambda *a, **k: None)(")
    training.write_text(f"{without}\ndel warmup_training_kernels\n")
    job = jobs.run(SMALL.but(script=script), "--ntp-inject-fault 1@3")
    assert_shrank_in_place(job, [1])
    assert_same_curve(job, stock := jobs.stock(SMALL))
    [notice] = notices(job.stderr)
    assert str(tmp_path / "megatron") in notice
    assert not notices(stock.stderr)


def test_all_that_a_fork_lacks_is_named_at_start_up(jobs, tmp_path):
    additions = {
        "training/training.py": "del destroy_global_state\ndef train_step(batch): pass",
        "core/optimizer/distrib_optimizer.py": (
            "del DistributedOptimizer._get_model_param_range_map"
        ),
        "training/arguments.py": (
            "def add_megatron_arguments(parser, stock=add_megatron_arguments):\n"
            "    stock(parser)._remove_action(parser._option_string_actions['--ckpt-format'])\n"
            "    return parser"
        ),
    }
    job = jobs.start(SMALL.but(script=fork(tmp_path, additions)))
    assert job.wait() == [2]
    message = job.stderr.splitlines()[-1]
    for name in (
        "training.train_step(forward_step_func, ",
        "training.destroy_global_state",
        "DistributedOptimizer._get_model_param_range_map",
        "--ckpt-format",
    ):
        assert name in message
    assert "Traceback" not in job.stderr and not job.events("step")


def test_an_option_that_a_fork_has_renamed_is_named_at_start_up(jobs, tmp_path):
    script = fork(tmp_path, {})
    config = tmp_path / "megatron/training/config/training_config.py"
    config.write_text(config.read_text().replace("async_ckpt_use_cpu_shm", "async_ckpt_in_shm"))
    job = jobs.start(SMALL.but(script=script))
    assert job.wait() == [2]
    assert "the option checkpoint.async_ckpt_use_cpu_shm" in job.stderr.splitlines()[-1]


def test_a_tested_number_on_other_code_is_untested(tmp_path, monkeypatch):
    assert offers.untested_notice() is None
    fork(tmp_path, {"training/training.py": "# a change"})
    monkeypatch.setattr(offers, "location", lambda: tmp_path / "megatron")
    assert "untested" in offers.untested_notice()
    monkeypatch.setenv("MEGATRON_NTP_ALLOW_UNTESTED", "1")
    assert offers.untested_notice() is None


def imported_from_megatron(path):
    """Each name that the file imports from a module of Megatron, or takes from one by a dot."""
    nodes, modules = list(ast.walk(ast.parse(path.read_text()))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "megatron":
            for alias in node.names:
                if isinstance(getattr(lookup.find(node.module), alias.name, os), type(os)):
                    modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    yield node.module, alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr


def test_start_up_looks_for_every_name_that_the_package_takes_from_megatron():
    checked = set(offers.places_to_patch())
    for table in (needs.NAMES, core_needs.NAMES, offers.needed_to_start_again()):
        checked |= {(path, name) for path, names in table.items() for name in names.split()}
    checked |= {tuple(path.split(":")) for path, _ in checked if ":" in path}
    # These two are for scripts, and the names below are used only where they have been found.
    files = [p for p in PACKAGE.rglob("*.py") if p.stem not in ("pretrain_gpt", "script_names")]
    conditional = {
        "StepBatchsizeNumMicroBatchesCalculator",
        "get_train_state",
        "initialize_runtime_services",
        "normalize_callbacks",
        "resolve_tokenizer_vocab_size",
        "set_global_variables",
        "update_train_iters",
        "with_norm_backend",
    }
    used = {place for path in files for place in imported_from_megatron(path)}
    assert ("megatron.training.initialize", "_set_random_seed") in used
    unchecked = {place for place in used - checked if place[1] not in conditional}
    assert not unchecked, f"add these to NAMES in a needs.py: {sorted(unchecked)}"


@pytest.fixture
def uncompiled(tmp_path):
    """Helpers that build as Megatron's do, but in no time."""
    (tmp_path / "helpers.cpp").write_text("#include <pybind11/detail/common.h>\n")
    (tmp_path / "Makefile").write_text(
        "CPPFLAGS += $(shell python3 -m no_such_pybind11 --includes)\n"
        "OUT = helpers_cpp.so\n"
        "$(OUT): helpers.cpp\n\techo >> builds; $(CXX) -E $(CPPFLAGS) $< -o $@\n"
    )
    if not (shutil.which("make") and shutil.which("g++")):
        pytest.skip("needs make and g++")
    return tmp_path


def test_helpers_are_compiled_once_whoever_asks_and_again_after_a_change(uncompiled):
    def is_there_afterwards(_):
        dataset_helpers.ensure_compiled(uncompiled)
        return (uncompiled / f"helpers_cpp{sysconfig.get_config_var('EXT_SUFFIX')}").exists()

    with ThreadPoolExecutor(4) as ranks:
        assert all(ranks.map(is_there_afterwards, range(4)))
    assert (uncompiled / "builds").read_text() == "\n"
    os.utime(next(uncompiled.glob("helpers_cpp*")), (0, 0))
    dataset_helpers.ensure_compiled(uncompiled)
    assert (uncompiled / "builds").read_text() == "\n\n"


def test_helpers_that_do_not_compile_get_a_message(uncompiled):
    (uncompiled / "helpers.cpp").write_text("#error no luck\n")
    with pytest.raises(UserError, match=rf"(?s)make -C {uncompiled}.*no luck"):
        dataset_helpers.ensure_compiled(uncompiled)


@pytest.fixture
def checkout():
    if not Path(root := os.environ.get("MEGATRON_LM", "/nowhere"), "megatron").is_dir():
        pytest.skip("needs a whole checkout: run scripts/check_checkout.sh")
    return f"{root}/pretrain_gpt.py"


def test_a_checkout_trains_in_place_through_a_kill_saves_and_a_return(jobs, checkout, text):
    flags = "--global-batch-size 12 --eval-iters 1 --eval-interval 5"
    spec = Spec(2, 3, 40, f"{OVERLAPPED} {flags}", data=text, saves=True, script=checkout)
    job = jobs.start(spec, "--save-interval 4 --ntp-inject-fault 1@3", launch="--respawn-after 0")
    job.finish()
    assert layouts(job) == [[2, 2, 2], [1, 2, 2], [2, 2, 2]]
    assert_same_curve(job, stock := jobs.stock(spec))
    assert_same_state(job, stock)
    assert column(job, "iteration", "evaluation") == column(stock, "iteration", "evaluation")
    assert column(job, "iteration", "finished") == [40]


def test_a_checkout_trains_experts_in_place(jobs, checkout, text):
    spec = moe(2, 4, f"--sequence-parallel {DEEPSEEK}").but(OVERLAPPED, data=text, script=checkout)
    assert_same_curve(survive(jobs, spec, victim=0), jobs.stock(spec))


def test_a_checkout_trains_a_hybrid_with_its_own_script(jobs, checkout, text):
    stack = "--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec"
    script = checkout.replace("pretrain_gpt.py", "pretrain_hybrid.py")
    spec = IN_THIRDS.but(f"--hybrid-layer-pattern M*G-ME {stack}", data=text, script=script)
    job, _, spec = lose_and_regain(jobs, spec)
    assert_same_curve(job, jobs.stock(spec))


def test_a_checkout_saves_asynchronously_and_resumes(jobs, checkout, tmp_path):
    spec, env = SMALL.but(script=checkout), other_release("nvrx-0.7")
    where = f"--save {tmp_path}/saved --load {tmp_path}/saved --save-interval 3"
    flags = f"{where} --async-save --use-persistent-ckpt-worker --exit-interval 6"
    assert_shrank_in_place(jobs.run(spec, f"{flags} --ntp-inject-fault 0@4", env=env), [0])
    resumed = jobs.run(spec, f"{where} --ntp-failed-ranks 3")
    assert_same_curve(resumed, jobs.stock(spec), first=6)


def test_a_checkout_counts_a_batch_that_shrinks(jobs, checkout):
    spec = Spec(2, 2, 0, "--train-samples 160 --global-batch-size 16", script=checkout)
    flags = "--ntp-batch-policy shrink --ntp-inject-fault 1@3 --exit-interval 7"
    job = jobs.run(spec, flags)
    samples, consumed = column(job, "samples"), column(job, "consumed_samples")
    assert samples == [16] * 2 + [12] * 5
    assert consumed == list(accumulate(samples))
    # The schedule goes by samples, and four steps of 12 are three of stock's.
    step = samples.count(16) + 3
    rates = [
        [line.split("learning rate:")[1].split()[0] for line in lines if "learning rate:" in line]
        for lines in (job.stdout.splitlines(), jobs.stock(spec).stdout.splitlines())
    ]
    assert rates[0][step] == rates[1][step - 1]


def test_a_checkout_is_checked_in_place(checkout):
    flags = f"{TINY_GPT} {MOCK_DATA} --train-iters 9 --tensor-model-parallel-size 2".split()
    check = [sys.executable, "-m", "megatron_ntp", "check", "--world-size", "4", checkout]
    assert subprocess.check_output([*check, *flags], text=True).startswith("Yes")
