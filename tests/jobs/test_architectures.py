"""Today's models end with stock's state after a shrink and a regrowth, and resume in stock."""

import pytest

from features import GQA, LLAMA
from harness import Spec, assert_same_curve, column, slow
from jobs import OVERLAPPED
from test_experts import LATENT, SP, assert_same_logged_losses, moe
from test_features import regrow_and_resume, survive

ONE_LAYER = Spec(2, 3, 0, f"{LLAMA} {SP} --num-layers 1", on_gpu=True)
CLIPPED = "--bf16 --qk-clip --qk-clip-threshold 0.3 --qk-clip-alpha 0.4 --log-max-attention-logit"
EXPERTS = moe(4, 2, f"{OVERLAPPED} {SP} --num-layers 1 --moe-token-dispatcher-type alltoall")
SINKHORN = "--moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 0"
CAPACITY = "--moe-expert-capacity-factor 1"
# Tokens tie for an expert's last place in a run of one character under RoPE, and where two samples
# begin alike. Rounding then decides which is dropped.
NO_TIES = "--position-embedding-type learned_absolute --micro-batch-size 1"


@pytest.mark.parametrize(
    "spec",
    [
        slow(ONE_LAYER.but(f"{OVERLAPPED} --mtp-num-layers 1"), id="multi-token prediction"),
        slow(
            ONE_LAYER.but(f"{OVERLAPPED} {GQA} --attention-output-gate --softmax-type learnable"),
            id="gates and sinks",
        ),
        # Megatron's clipping of ordinary attention fails above TP1.
        pytest.param(ONE_LAYER.but(f"{LATENT} --no-rope-fusion {CLIPPED}"), id="QK-clip"),
        slow(
            EXPERTS.but(f"{CAPACITY} {NO_TIES} --expert-model-parallel-size 2", tp=2), id="capacity"
        ),
    ],
)
def test_an_architecture_ends_with_stocks_state(jobs, spec):
    job = regrow_and_resume(jobs, spec)
    if CLIPPED in spec.flags:
        unclipped = jobs.stock(spec.but("--qk-clip-threshold 100 --global-batch-size 12", steps=2))
        assert column(job, "loss")[1] != pytest.approx(column(unclipped, "loss")[1], abs=5e-3)


@pytest.mark.parametrize(
    "flags",
    [
        SINKHORN,
        f"{CAPACITY} --moe-pad-expert-input-to-capacity --moe-token-drop-policy position",
        slow(f"{CAPACITY} --moe-router-enable-expert-bias --moe-router-score-function sigmoid"),
    ],
    ids=["sinkhorn", "padded capacity", "capacity and biases"],
)
def test_routing_that_depends_on_a_ranks_tokens_is_stocks_at_tp3(jobs, flags):
    spec = EXPERTS.but(flags)
    assert_same_curve(survive(jobs, spec), jobs.stock(spec))


GLOBALLY = "--moe-router-load-balancing-type global_aux_loss"
BALANCED = EXPERTS.but(
    "--expert-model-parallel-size 2 --global-batch-size 24 --moe-aux-loss-coeff 1", tp=2, dp=3
)


@pytest.mark.parametrize(
    "spec",
    [
        BALANCED,
        slow(BALANCED.but("--num-layers 2 --calculate-per-token-loss", pp=2)),
        slow(EXPERTS.but("--moe-aux-loss-coeff 1 --global-batch-size 12")),
    ],
    ids=["three replicas", "pipelines", "padded"],
)
def test_global_balancing_is_stocks(jobs, spec):
    spec = spec.but(GLOBALLY)
    job, stock = survive(jobs, spec), jobs.stock(spec, probe={})
    assert_same_curve(job, stock)
    assert_same_logged_losses(job, stock)


@pytest.mark.slow
def test_with_other_batches_than_stocks_global_balancing_is_estimated(jobs):
    """Stock runs the smaller batch on as many replicas, so that each weighs its loss alike."""
    spec = BALANCED.but(f"{GLOBALLY} --micro-batch-size 1 --lr-decay-style constant", steps=8)
    flags = "--global-batch-size 18 --ntp-failed-ranks 1 --ntp-batch-policy shrink"
    job = jobs.run(spec, flags)
    assert set(column(job, "samples")) == {15}
    stock = jobs.stock(
        spec.but("--global-batch-size 15 --train-iters 10 --exit-interval 8"), probe={}
    )
    assert column(job, "loss") == pytest.approx(column(stock, "loss"), abs=0.1)
