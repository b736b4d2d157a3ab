"""A mixture of experts that loses a rank, and gets it back, stays on stock's curve."""

import re

import pytest

from features import FULL, GQA, INTERLEAVED, LLAMA, PER_TOKEN
from harness import (
    Spec,
    assert_same_curve,
    assert_same_state,
    assert_shrank_in_place,
    layouts,
    other_release,
    probed,
    quick,
    slow,
)
from jobs import OVERLAPPED
from test_features import largest_gap, shrink_and_regrow, survive

MOE = (
    f"{LLAMA} --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 48 "
    "--moe-aux-loss-coeff 0.05 --expert-model-parallel-size 4 --expert-tensor-parallel-size 1"
)
SHARED_AND_BIASED = (
    "--moe-shared-expert-intermediate-size 40 --moe-router-enable-expert-bias "
    "--moe-router-bias-update-rate 0.02 --moe-router-score-function sigmoid "
    "--moe-router-load-balancing-type seq_aux_loss --moe-z-loss-coeff 0.01"
)
LATENT = (
    "--multi-latent-attention --q-lora-rank 24 --kv-lora-rank 16 --qk-head-dim 8 "
    "--qk-pos-emb-head-dim 4 --v-head-dim 6 --qk-layernorm"
)
DEEPSEEK = (
    f"{SHARED_AND_BIASED} {LATENT} --moe-layer-freq [0,1,1] --num-layers 3 "
    "--moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-topk-scaling-factor 2.5 "
    "--moe-router-dtype fp32 --moe-shared-expert-overlap --moe-token-dispatcher-type alltoall "
    "--recompute-granularity selective "
    "--recompute-modules mla_up_proj"
)
SP = "--sequence-parallel"


def moe(tp, dp, flags="", pp=1):
    return Spec(tp, dp, 4, f"{MOE} --global-batch-size {max(2 * dp, 8)} {flags}", pp=pp)


def logged(job, name):
    """Each step's last value in Megatron's own log."""
    lines = re.findall(rf"iteration +(\d+)/.* {name}: (\S+)", job.stdout)
    return {int(step): float(value) for step, value in lines}


def assert_same_logged_losses(job, stock):
    names = re.findall(r"\| (\w+[_ ]loss): ", stock.stdout)
    assert names
    for name in set(names):
        assert logged(job, name) == pytest.approx(logged(stock, name), rel=1e-3)


@pytest.mark.parametrize(
    ("spec", "degraded"),
    [
        slow(moe(1, 8, OVERLAPPED), [1, 0, 1, 1, 1, 1, 1, 1], id="no TP"),
        quick(moe(2, 4, f"{OVERLAPPED} {SP} {GQA}"), [1, 2, 2, 2], id="TP2"),
        slow(moe(1, 8, OVERLAPPED, pp=2), [1, 0, *[1] * 14], id="PP"),
        slow(moe(2, 4, f"{OVERLAPPED} {SP}", pp=2), [1, 2, 2, 2, 2, 1, 2, 2], id="TP2, PP"),
        slow(moe(4, 2, f"{OVERLAPPED} {SP} {SHARED_AND_BIASED}"), [3, 4], id="shared, biased"),
        slow(moe(4, 2, f"{OVERLAPPED} {SP} {DEEPSEEK}"), [3, 4], id="DeepSeek"),
    ],
)
def test_ep4_to_3_and_back(jobs, text, spec, degraded):
    spec = spec.but("--exit-signal-handler", data=text, steps=1000, saves=True)
    job, same_steps = shrink_and_regrow(jobs, spec)
    whole, stock = [spec.tp] * spec.dp * spec.pp, jobs.stock(same_steps)
    assert layouts(job) == [whole, degraded, whole]
    assert_same_curve(job, stock)
    assert_same_state(job, stock)
    assert_same_logged_losses(job, stock)


CASES = {
    "all-gather, unequal TP groups, plain DDP, per-token loss": (
        moe(
            2,
            4,
            f"{SP} {SHARED_AND_BIASED} {PER_TOKEN} {FULL} --moe-token-dispatcher-type allgather "
            "--moe-shared-expert-gate --no-moe-grouped-gemm --eval-iters 1 --eval-interval 4",
        ),
        [1, 2, 2, 2],
    ),
    "no other replica has the experts": (
        moe(1, 4, f"{OVERLAPPED} {SHARED_AND_BIASED}"),
        [1, 0, 1, 1],
    ),
    "experts split by TP, fewer than the ranks": (
        moe(
            2,
            4,
            f"{OVERLAPPED} {SP} --expert-tensor-parallel-size 2 --expert-model-parallel-size 2 "
            "--num-experts 2 --moe-router-topk 1 --moe-router-pre-softmax "
            "--moe-apply-probs-on-input --moe-layer-recompute --moe-per-layer-logging",
        ),
        [1, 2, 2, 2],
    ),
    "interleaved, with fillers": (
        moe(2, 4, f"{OVERLAPPED} {SP} {INTERLEAVED} {SHARED_AND_BIASED} --micro-batch-size 1", 2),
        [1, 2, 2, 2, 2, 1, 2, 2],
    ),
    "no expert parallelism": (
        moe(
            4,
            2,
            f"{SP} --expert-model-parallel-size 1 --expert-tensor-parallel-size 4 --num-experts 2",
        ),
        [3, 4],
    ),
    "biases": (
        Spec(1, 4, 4, "--num-experts 4 --expert-model-parallel-size 2 --moe-aux-loss-coeff 0.05"),
        [1, 0, 1, 1],
    ),
    "the only replica, with TP": (moe(4, 1, f"{OVERLAPPED} {SP} {LATENT}"), [2]),
    "with context parallelism": (
        moe(2, 4, f"{OVERLAPPED} {SP} {SHARED_AND_BIASED} --context-parallel-size 2"),
        [1, 1, 2, 2],
    ),
}
QUICK = [*list(CASES)[:2], "the only replica, with TP"]


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in CASES])
def test_experts(jobs, text, name):
    spec, degraded = CASES[name]
    spec = spec.but(data=text)
    job = jobs.run(spec, "--ntp-inject-fault 1@3", probe={"round_elements": 4000})
    assert_shrank_in_place(job, [1])
    assert layouts(job)[-1] == degraded
    assert_same_curve(job, jobs.stock(spec))
    assert_same_logged_losses(job, jobs.stock(spec))


def test_a_fault_after_finished_microbatches_leaves_the_logged_losses_stocks(jobs):
    spec = moe(2, 2, f"{SP} --expert-model-parallel-size 1 --micro-batch-size 1")
    job, stock = jobs.run(spec, "--ntp-inject-fault 1@3:grad-sync"), jobs.stock(spec, probe={})
    assert layouts(job) == [[2, 2], [1, 2]]
    assert_same_curve(job, stock)
    assert_same_logged_losses(job, stock)


@pytest.mark.slow
def test_a_save_by_healthy_replicas_at_a_lower_ep_is_stocks(jobs, text):
    spec = moe(1, 4, f"{OVERLAPPED} {SHARED_AND_BIASED}").but(data=text, saves=True)
    assert_same_state(jobs.run(spec, "--ntp-inject-fault 0@3"), jobs.stock(spec))


@pytest.mark.slow
def test_bf16_is_as_close_as_another_tp_degree(jobs, text):
    flags = f"{OVERLAPPED} {SP} {DEEPSEEK} --bf16 --use-cpu-initialization --padded-vocab-size 288"
    spec = moe(4, 2, flags).but(data=text, steps=6)
    rounding = largest_gap(jobs.stock(spec), jobs.stock(spec.but(tp=2)))
    assert 0 < rounding < 0.05
    assert largest_gap(survive(jobs, spec), jobs.stock(spec)) <= 2 * rounding


def test_a_degraded_replica_places_experts_by_the_load_that_healthy_ones_measured(jobs, text):
    spec = moe(1, 8, "--train-iters 3").but(data=text)
    job = jobs.run(spec, "--ntp-inject-fault 1@3", probe={"experts": True})
    records = [record for record in probed(job, "experts") if record["layer"] == 1]
    loads, hands = records[0]["loads"], [record["hand"] for record in records]
    copied = {expert for hand in hands for expert in hand if sum(expert in h for h in hands) > 1}
    assert {expert for hand in hands for expert in hand} == set(range(8))
    assert sum(loads) == 2 * 32 * 2, "each token of one rank's step goes to two experts"
    assert sorted(loads[expert] for expert in copied) == sorted(loads)[-2:]


@pytest.mark.slow
def test_experts_on_the_older_release(jobs, text):
    spec, env = (
        moe(4, 2, f"{OVERLAPPED} {SP} {DEEPSEEK}").but(data=text),
        other_release("megatron-0.20"),
    )
    assert_same_curve(jobs.run(spec, "--ntp-inject-fault 1@3", env=env), jobs.stock(spec, env=env))
