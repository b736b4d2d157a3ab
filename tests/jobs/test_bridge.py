"""An unchanged script for Megatron-Bridge follows its own curve through faults."""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import warm
from harness import (
    Spec,
    assert_same_curve,
    assert_same_state,
    assert_shrank_in_place,
    blamed,
    column,
    layouts,
    other_release,
    slow,
)
from test_experts import assert_same_logged_losses
from test_features import survive
from test_shapes import lose_and_regain

ROOT = Path(__file__).parents[2]
SCRIPT = str(Path(__file__).with_name("bridge_gpt.py"))


def libraries():
    """Bridge saves asynchronously only with the newer NVRx. The hub has two models, both tiny."""
    imports = "megatron.bridge.recipes megatron.bridge.training.pretrain"
    hub = {"HF_HUB_CACHE": str(Path(__file__).with_name("hub")), "HF_HUB_OFFLINE": "1"}
    return other_release("nvrx-0.7") | hub | {warm.MORE_IMPORTS: imports}


def fields(**sections):
    """The script's arguments."""
    pairs = ((f"{name}.{key}", each[key]) for name, each in sections.items() for key in each)
    return shlex.join(f"{path}={value!r}" for path, value in pairs)


@dataclass(frozen=True)
class BridgeSpec(Spec):
    model: str = "builder"
    script: str = SCRIPT
    on_gpu: bool = True

    def words(self, directory, data):
        saves = {"save": f"{directory}/saved", "dist_ckpt_optim_fully_reshardable": True}
        given = fields(
            model={
                "tensor_model_parallel_size": self.tp,
                "pipeline_model_parallel_size": self.pp,
                "sequence_parallel": self.tp > 1,
            },
            dataset={"blend": ([data.split()[1]], None)},
            train={"train_iters": self.steps},
            checkpoint=saves if self.saves else {},
        )
        return [self.model, given, self.flags]

    def environment(self):
        return libraries()

    def open_ended(self):
        return self.but("train.exit_signal_handler=True", steps=2000)

    def until(self, step):
        return self.but(f"train.exit_interval={step}")

    def cheapest(self):
        """Its evaluation shuffles by the number of replicas."""
        return self if "eval_iters" in self.flags else replace(self, dp=1)


DENSE = BridgeSpec(3, 2, 5)
EVALUATES = fields(validation={"eval_iters": 1, "eval_interval": 2})
EXPERTS = fields(
    model={
        "num_moe_experts": 6,
        "moe_ffn_hidden_size": 24,
        "moe_aux_loss_coeff": 0.05,
        "moe_grouped_gemm": True,
        "moe_token_dispatcher_type": "alltoall",
        "expert_tensor_parallel_size": 1,
        "expert_model_parallel_size": 2,
        "seq_length": 28,
    },
    dataset={"seq_length": 28},
)
RECIPE = "nemotron_3_nano_4b_pretrain_8gpu_h100_bf16_config"
NEMOTRON = BridgeSpec(3, 2, 0, "optimizer.use_precision_aware_optimizer=False", model=RECIPE)
# Megatron's graphs take their inputs in bf16, whatever the model's type.
QWEN = BridgeSpec(
    3,
    2,
    0,
    fields(model={"cuda_graph_impl": "none", "cuda_graph_modules": []}),
    model="qwen35_text_9b_pretrain_8gpu_gb200_bf16_config",
)


def test_a_dense_job_with_callbacks_evaluation_and_logs_shrinks_and_regrows(jobs, tmp_path):
    spec = DENSE.but(f"{EVALUATES} callback=True checkpoint.save_interval=3", saves=True)
    logged = spec.but(fields(logger={"tensorboard_dir": str(tmp_path), "log_throughput": True}))
    job, _, logged = lose_and_regain(jobs, logged)
    stock = jobs.stock(spec.open_ended().until(steps := column(job, "iteration")[-1]))
    assert layouts(job) == [[3, 3], [2, 3], [3, 3]]
    assert_same_curve(job, stock)
    assert_same_state(job, stock)
    expected = column(stock, "loss", "evaluation")
    assert expected and column(job, "loss", "evaluation") == pytest.approx(expected, abs=1e-4)
    seen = re.compile(r"the callback has seen save (\d+)")
    assert seen.findall(job.stdout) == seen.findall(stock.stdout) != []
    board = EventAccumulator(str(tmp_path)).Reload()
    written = {point.step: point.value for point in board.Scalars("lm loss")}
    assert [written[n + 1] for n in range(steps)] == pytest.approx(column(job, "loss"))


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(BridgeSpec(2, 2, 0, EXPERTS, pp=2, model="provider"), id="experts, pipeline"),
        slow(NEMOTRON, id="a hybrid recipe"),
        slow(
            BridgeSpec(
                1, 2, 0, "model.num_layers=6 model.virtual_pipeline_model_parallel_size=2", pp=3
            ),
            id="an interleaved pipeline that is cut anew",
        ),
        slow(QWEN, id="Qwen3.5"),
        slow(BridgeSpec(3, 1, 0, model="provider"), id="the only replica"),
    ],
)
def test_a_job_shrinks_and_regrows(jobs, spec):
    job, _, spec = lose_and_regain(jobs, spec.but(saves=True))
    assert_same_curve(job, stock := jobs.stock(spec))
    assert_same_state(job, stock)
    assert_same_logged_losses(job, stock)


@pytest.mark.slow
def test_stock_resumes_after_a_kill_in_an_asynchronous_save(jobs):
    saves = fields(checkpoint={"async_save": True, "save_interval": 2, "most_recent_k": 2})
    spec = BridgeSpec(1, 2, 9, saves=True)
    job = jobs.run(spec.but(saves).until(6), env={"DIES_IN_A_SAVE": "1"})
    assert_shrank_in_place(job, [1])
    saved = job.log_dir / "saved"
    assert sorted(path.name for path in saved.iterdir() if path.is_dir()) == [
        "iter_0000004",
        "iter_0000006",
    ]
    resumed = jobs.run(spec.but(fields(checkpoint={"load": str(saved)})), ntp=False)
    losses = column(job, "loss") + column(resumed, "loss")
    assert losses == pytest.approx(column(jobs.stock(spec), "loss"), abs=1e-4)


@pytest.mark.slow
def test_a_spare_takes_over_and_skipped_steps_and_workers_change_nothing(jobs):
    spec = DENSE.but("train.iterations_to_skip=[4] dataset.num_workers=1", steps=7)
    job = jobs.run(spec, "--ntp-inject-fault 1@2 --ntp-inject-fault 4@3", spares=1)
    assert blamed(job) == [1, 4] and layouts(job) == [[3, 3], [3, 2]]
    assert_same_curve(job, jobs.stock(spec))
    assert "the script has reached its end" in job.stdout


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["shrink", "auto"])
def test_a_smaller_batch_is_counted(jobs, policy):
    spec = DENSE.but("train.global_batch_size=12", steps=6)
    job = survive(jobs, spec, flags=f"--ntp-batch-policy {policy}")
    samples, consumed = column(job, "samples"), column(job, "consumed_samples")
    assert consumed == [sum(samples[: n + 1]) for n in range(len(samples))]
    assert [*map(int, re.findall(r"consumed samples: +(\d+)", job.stdout))][-1] == consumed[-1]
    assert consumed[-1] < 72 if policy == "shrink" else 72 <= consumed[-1] < 84


@pytest.mark.slow
def test_a_job_that_loses_a_shard_goes_back_to_its_checkpoint(jobs):
    spec = BridgeSpec(1, 3, 6, "checkpoint.save_interval=2", saves=True)
    job = jobs.start(spec, "--ntp-inject-fault 0@4 --ntp-inject-fault 1@4", nodes=3)
    job.finish()
    assert set(blamed(job)) == {0, 1}
    assert column(job, "loss")[-1] == pytest.approx(column(jobs.stock(spec), "loss")[-1], abs=1e-4)


def test_a_refusal_names_the_fields(jobs):
    refused = fields(dist={"use_sharp": True}, checkpoint={"custom_manager_class": "my.Manager"})
    job = jobs.start(BridgeSpec(1, 2, 2, refused))
    assert job.wait() == [2]
    message = job.stderr.splitlines()[-1]
    assert "dist.use_sharp (" in message and "checkpoint.custom_manager_class (" in message
    assert "sharding_strategy" not in message  # which is set, and idle without FSDP


@pytest.fixture
def command(tmp_path):
    def run(*words):
        for name in ("stdout", "stderr"):
            (tmp_path / name).write_text("")
        code = warm.Command(list(words), libraries(), tmp_path, on_gpu=True).wait(120)
        return code, (tmp_path / "stdout").read_text() + (tmp_path / "stderr").read_text()

    return run


def test_a_script_is_checked_with_its_own_arguments(command):
    words = "check", "--world-size", "6", SCRIPT, "provider", "model.tensor_model_parallel_size=3"
    code, output = command(*words, "--ntp-batch-policy", "auto")
    assert code == 0 and "TP2" in output, output
    code, output = command(*words, "dataset.data_sharding=False")
    assert code == 1 and "dataset.data_sharding" in output


@pytest.mark.parametrize(
    ("name", "expected"),
    [("check", "GPU"), ("simulate", "goodput"), slow("plan", "--hybrid-layer-pattern")],
)
def test_a_recipe_is_taken_by_its_name(command, name, expected):
    code, output = command(name, RECIPE, "--world-size", "32")
    assert code == 0 and expected in output, output


def test_a_misspelt_recipe_gets_the_nearest_name(command):
    code, output = command("check", RECIPE.replace("nano_4b", "nano4b"))
    assert code == 2 and f"did you mean '{RECIPE}'" in output


@pytest.mark.slow
def test_the_docs_have_the_count_of_recipes_that_are_accepted():
    counter = [ROOT / "scripts/as_on_gpu", sys.executable, ROOT / "scripts/count_bridge_recipes.py"]
    output = subprocess.run([*counter, "--at-least", "170"], capture_output=True, text=True)
    assert output.returncode == 0, output.stdout + output.stderr
    total, accepted = re.search(r"(\d+) recipes\n.*?(\d+) accepted", output.stdout, re.S).groups()
    assert f"{accepted} of its {total}" in (ROOT / "docs/features.md").read_text()
