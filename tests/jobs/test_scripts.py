"""A script's own additions hold through faults, or are refused in its first step."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from chaos import ask
from harness import (
    Spec,
    assert_same_curve,
    assert_same_state,
    blamed,
    column,
    layouts,
    quick,
    slow,
    stop,
)
from jobs import OVERLAPPED
from test_experts import MOE, SP, assert_same_logged_losses, logged

SCRIPT = str(Path(__file__).with_name("extended_gpt.py"))
SPEC = Spec(2, 2, 8, "--micro-batch-size 1 --global-batch-size 6", script=SCRIPT)
# At TP3, the vocabulary and the sequence both need padding.
PADDED = Spec(4, 2, 6, "--sequence-parallel --num-layers 1 --global-batch-size 4", script=SCRIPT)
EXPERTS = SPEC.but(f"{MOE} --sequence-parallel --moe-aux-loss-coeff 0.5")


class Extended:
    def __init__(self, jobs, directory):
        self._jobs, self._directory = jobs, directory

    def _env(self, additions, name):
        return {"ADDITIONS": additions, "NOTES": str(self._directory / name)}

    def start(self, additions, spec, flags="", **options):
        return self._jobs.start(spec, flags, env=self._env(additions, "ntp"), **options)

    def stock(self, additions, spec):
        return self._jobs.run(spec, ntp=False, env=self._env(additions, "stock"))

    def compare(self, additions, spec, flags, expected_layouts):
        job, stock = self.start(additions, spec, flags).finish(), self.stock(additions, spec)
        assert layouts(job) == expected_layouts
        assert_same_curve(job, stock)
        return job, stock

    def notes(self, name, kind):
        path = self._directory / name
        notes = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        return [note for note in notes if note["kind"] == kind]


@pytest.fixture
def extended(jobs, tmp_path):
    return Extended(jobs, tmp_path)


@pytest.mark.parametrize(
    "additions", [quick("mask by callback,freeze"), "mask by samples,more figures"]
)
def test_a_degraded_replica_runs_the_scripts_own_step(extended, additions):
    job, stock = extended.compare(additions, SPEC, "--ntp-inject-fault 1@3", [[2, 2], [1, 2]])
    assert_same_logged_losses(job, stock)


def test_callbacks_see_stocks_figures_on_every_rank_and_have_their_effects_once(extended):
    spec = SPEC.open_ended()
    job = extended.start("average,counters,barriers", spec, "--ntp-inject-fault 0@3")
    job.wait_for_step(4, [1, 2])
    assert ask(job, "restore", 0)
    job.wait_for_step(job.wait_for_step(tp_sizes=[2, 2]) + 1)
    stock = extended.stock("average,counters,barriers", stop(job, spec))
    assert layouts(job) == [[2, 2], [1, 2], [2, 2]]
    assert_same_curve(job, stock)
    starts = Counter(note["pid"] for note in extended.notes("ntp", "train start"))
    assert starts == Counter(column(job, "pid", "rank_started"))
    expected = {note["step"]: note for note in extended.notes("stock", "first rank")}
    for kind in ("first rank", "first replica"):
        assert [note["step"] for note in extended.notes("ntp", kind)] == list(expected)
    notes = extended.notes("ntp", "any rank")
    assert sum(note["step"] == 4 for note in notes) == 3
    for note in notes:
        for name in ("mean", "loss", "norm", "rate"):
            assert note[name] == pytest.approx(expected[note["step"]][name], rel=1e-3), note


def test_a_scripts_counters_go_back_with_a_repeated_step_and_reach_a_spare(extended):
    flags = "--ntp-snapshot-interval 3 --ntp-inject-fault 1@3 --ntp-inject-fault 2@6:optimizer"
    job = extended.start("counters", SPEC, flags, spares=1).finish()
    assert column(job, "iteration", "reconfigured") == [1, 4]
    assert_same_curve(job, extended.stock("counters", SPEC))


@pytest.mark.parametrize("additions", ["logits", "gathered logits", "growing sequences"])
def test_a_degraded_replica_hides_its_padding(extended, additions):
    extended.compare(additions, PADDED, "--ntp-inject-fault 1@2", [[4, 4], [3, 4]])


def test_changes_to_the_config_and_a_new_figure_reach_a_degraded_replica(extended):
    additions = "balance off once,balance off,router entropy"
    job, stock = extended.compare(additions, EXPERTS, "--ntp-inject-fault 1@3", [[2, 2], [1, 2]])
    assert_same_logged_losses(job, stock)
    assert logged(job, "load_balancing_loss")[8] == 0 < logged(job, "entropy_loss")[8]


def test_all_of_an_optimizers_state_outlasts_a_fault(extended):
    extended.compare(
        "history", SPEC.but("--clip-grad 0", steps=12), "--ntp-inject-fault 1@4", [[2, 2], [1, 2]]
    )
    ours, stock = (
        {n["step"] for n in extended.notes(name, "skipped")} for name in ("ntp", "stock")
    )
    assert ours == stock and max(stock) >= 4


@pytest.mark.parametrize(
    "flags",
    [
        OVERLAPPED,
        slow(f"{MOE} {SP} --expert-model-parallel-size 2 --expert-tensor-parallel-size 1"),
    ],
)
def test_weights_that_were_built_frozen_are_mirrored_and_sent(extended, flags):
    spec, faults = (
        SPEC.but(flags, dp=3, saves=True),
        "--ntp-inject-fault 1@3 --ntp-inject-fault 3@5",
    )
    job, stock = extended.compare(
        "frozen when built", spec, faults, [[2, 2, 2], [1, 2, 2], [1, 1, 2]]
    )
    assert_same_state(job, stock)


def test_a_hook_and_a_reference_to_the_model_follow_it_into_each_layout(extended):
    extended.compare("hook", SPEC, "--ntp-inject-fault 1@4", [[2, 2], [1, 2]])


def test_a_script_that_has_hooked_its_stage_is_not_cut_anew(extended):
    spec = SPEC.but(tp=1, pp=2)
    extended.compare("hook", spec, "--ntp-inject-fault 1@4", [[1, 1, 1, 1], [1, 0, 1, 0]])


IN_FOURS = Spec(2, 4, 7, "--micro-batch-size 4 --global-batch-size 32", script=SCRIPT)


@pytest.mark.parametrize(("additions", "stalls"), [("prompts", 1), ("late prompts", 2)])
def test_masked_tokens_keep_microbatches_whole_whenever_they_appear(extended, additions, stalls):
    flags = "--ntp-failed-ranks 1 --ntp-inject-fault 3@3"
    job, _ = extended.compare(additions, IN_FOURS, flags, [[1, 2, 2, 2], [1, 1, 2, 2]])
    assert len(job.events("reconfigured")) == stalls and blamed(job) == [3]


@pytest.mark.parametrize(
    ("additions", "message"),
    [
        quick("sum over replicas", r"extended_gpt.py:\d+, in its forward .* \[sum, count\] pair"),
        ("broadcast in a callback", "in on_train_step_start, .* communicate in on_log"),
        ("sum at the start", "in on_train_start, .* Do that in on_data_init_start"),
        ("wrapped forward", "replaces decoder.forward in on_train_start"),
        ("own step", "does not know this script's training loop: its optimizer steps without"),
        ("own loop", "does not know this script's training loop: it sets up torch.distributed"),
        ("plain loop", "does not know this script's training loop"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_a_step_counts(extended, additions, message):
    job = extended.start(additions, SPEC)
    assert job.wait() == [2]
    assert re.search(message, job.stderr.splitlines()[-1]), job.stderr
    assert "Traceback" not in job.stderr
    assert not job.events("step") and not extended.notes("ntp", "trained")
