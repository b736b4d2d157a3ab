"""A degraded team that is wrong is dropped before its gradients count, and the log says why."""

import re

import pytest

from features import INTERLEAVED, LLAMA
from harness import Spec, assert_same_curve, blamed, column, layouts, quick, slow
from jobs import OVERLAPPED
from test_experts import MOE
from test_transformer_engine import FP8, assert_near

SPEC = Spec(2, 2, 5, f"{OVERLAPPED} {LLAMA} --sequence-parallel")
FAULT = "--ntp-inject-fault 1@3"
BIASED = (
    "--moe-router-enable-expert-bias --moe-router-score-function sigmoid --moe-input-jitter-eps 0.1"
)
MLP = "decoder.layers.1.mlp"


def flawed(jobs, spec, flaw, flags=FAULT, **more):
    """The job, and why its degraded team was dropped."""
    job = jobs.run(spec, flags, probe={"flaw": flaw, **more})
    (cause,) = column(job, "cause", "dropped")
    assert (
        f"dropping the degraded team of ranks {job.events('dropped')[0]['ranks']}: {cause}"
        in job.stderr
    )
    assert blamed(job) == [1] and job.events()[-1]["event"] == "finished"
    return job, cause


@pytest.mark.parametrize(
    ("spec", "factor"),
    [quick(SPEC, 1.01), (SPEC.but("--bf16"), 1.1), (SPEC.but(FP8, on_gpu=True), 1.25)],
    ids=["fp32", "bf16", "fp8"],
)
def test_a_wrong_layer_is_caught_in_each_precision(jobs, spec, factor):
    job, cause = flawed(jobs, spec, {"output": f"{MLP}.linear_fc2", "factor": factor})
    assert f"the output of {MLP} is off by" in cause
    assert layouts(job) == [[2, 2], [0, 2]]
    if "--bf16" in spec.flags:
        assert_near(job, jobs.stock(spec), loss=0.01, norm=0.03)
    else:
        assert_same_curve(job, jobs.stock(spec))


@pytest.mark.parametrize(
    ("spec", "flaw", "message"),
    [
        (
            SPEC.but(INTERLEAVED, pp=2),
            {"gradient": "decoder.layers.0.self_attention.linear_qkv.weight", "factor": -1},
            "the gradient of decoder.layers.0.self_attention.linear_qkv.weight is off by 200.0%",
        ),
        (
            SPEC.but(f"{MOE} --bf16"),
            {"gradient": f"{MLP}.experts.local_experts.0.linear_fc1.weight", "factor": 1.5},
            rf"the gradient of {MLP}.experts.\d+.linear_fc1.weight",
        ),
        (
            SPEC,
            {"output": MLP + ".linear_fc2", "factor": "nan"},
            f"the output of {MLP} is off by inf",
        ),
        (
            SPEC.but(tp=4),
            {"rows_missing": 5},
            r"(word_embeddings|output_layer).weight lacks rows \d+ to \d+ of its",
        ),
        (SPEC, {"raises": "in the build"}, "ZeroDivisionError"),
    ],
    ids=["a sign, in a pipeline", "one expert", "NaN", "rows missing", "an exception"],
)
def test_any_flaw_is_named_and_changes_nothing(jobs, spec, flaw, message):
    job, cause = flawed(jobs, spec, flaw)
    assert re.search(message, cause), cause
    assert [layout[0] for layout in layouts(job)] == [spec.tp, 0]
    if "--bf16" in spec.flags:
        assert_near(job, jobs.stock(spec), loss=0.01, norm=0.05)
    else:
        assert_same_curve(job, jobs.stock(spec))


@pytest.mark.parametrize(
    "spec",
    [
        Spec(2, 2, 4, "--qk-layernorm --num-layers 1"),
        slow(SPEC.but("--bf16 --num-layers 48 --init-method-std 0.1", steps=4)),
        slow(SPEC.but(f"{FP8} --num-layers 24 --init-method-std 0.1", steps=4, on_gpu=True)),
    ],
    ids=["a gradient that is all rounding", "deep in bf16", "deep in fp8"],
)
def test_what_rounding_does_to_a_model_is_not_held_against_a_team(jobs, spec):
    """Softmax is blind to a bias on the keys. Large weights magnify errors from layer to layer."""
    job = jobs.run(spec, FAULT)
    assert layouts(job) == [[2, 2], [1, 2]]
    assert 0 < max(column(job, "tolerance_used", "checked")) < 0.8


def test_a_team_that_goes_wrong_later_is_caught_by_the_next_check(jobs):
    spec, flaw = SPEC.but(steps=9), {"output": f"{MLP}.linear_fc2", "factor": 1.01, "from": 7}
    job, _ = flawed(jobs, spec, flaw, check_interval=2)
    assert column(job, "tp_sizes") == [[2, 2]] * 2 + [[1, 2]] * 4 + [[0, 2]] * 3
    assert_same_curve(job, jobs.stock(spec))


@pytest.mark.parametrize(
    "spec",
    [
        SPEC.but("--hidden-dropout 0.1 --attention-dropout 0.1"),
        SPEC.but(f"{FP8} --fp8-amax-history-len 4 {MOE} {BIASED}", on_gpu=True),
    ],
    ids=["dropout", "fp8 and experts"],
)
def test_a_check_leaves_no_trace(jobs, spec):
    spec = spec.but(steps=7)
    rarely, often = (jobs.run(spec, FAULT, probe={"check_interval": n}) for n in (100, 1))
    assert layouts(often) == [[2, 2], [1, 2]]
    for field in ("loss", "grad_norm"):
        assert column(often, field) == column(rarely, field)
