"""Context parallelism and packed sequences, on a degraded replica whose degree divides nothing."""

import pytest

from features import GQA, LLAMA, PER_TOKEN, SELECTIVE
from harness import Spec, assert_same_curve, column, layouts, slow
from jobs import OVERLAPPED
from test_features import survive

SPLIT = f"{LLAMA} {GQA} --sequence-parallel --context-parallel-size 2 --cp-comm-type p2p"
PACKED = f"{LLAMA} --sequence-parallel --dataloader-inter-document-masking"
CASES = [
    pytest.param(Spec(4, 4, 4, f"{SPLIT} {OVERLAPPED} {SELECTIVE}"), [3, 3, 4, 4], id="split"),
    slow(Spec(2, 4, 4, f"{SPLIT} {PER_TOKEN}", pp=2), [1, 1, 2, 2, 1, 1, 2, 2], id="split, PP"),
    pytest.param(Spec(4, 2, 4, f"{PACKED} {OVERLAPPED}"), [3, 4], id="packed"),
    slow(Spec(4, 2, 4, f"{PACKED} --micro-batch-size 1", pp=2), [3, 4, 3, 4], id="packed, PP"),
]


@pytest.mark.parametrize(("spec", "degraded"), CASES)
def test_long_context(jobs, text, spec, degraded):
    spec = spec.but(data=text)
    job = survive(jobs, spec)
    assert layouts(job)[-1] == degraded
    assert_same_curve(job, jobs.stock(spec))


@pytest.mark.parametrize(
    ("portable", "megatrons_own"),
    [
        ("--context-parallel-size 2", ""),
        ("--dataloader-inter-document-masking", "--reset-attention-mask --reset-position-ids"),
    ],
    ids=["split", "packed"],
)
def test_attention_without_te_computes_what_megatrons_own_does(jobs, text, portable, megatrons_own):
    spec = Spec(1, 2, 3, f"{LLAMA} {GQA}", data=text)
    ours, theirs = jobs.stock(spec.but(portable)), jobs.stock(spec.but(megatrons_own))
    assert_same_curve(ours, theirs)
    if megatrons_own:
        assert column(ours, "loss") != pytest.approx(column(jobs.stock(spec), "loss"), abs=1e-4)
