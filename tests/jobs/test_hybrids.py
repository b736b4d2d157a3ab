"""Hybrids, and GPTs with delta-nets, stay on stock's curve in every shape."""

import pytest

from features import LLAMA
from harness import Spec, assert_same_curve, assert_same_state, column, layouts, slow
from jobs import OVERLAPPED
from test_experts import SP, assert_same_logged_losses
from test_features import survive
from test_shapes import lose_and_regain, work_in
from test_transformer_engine import FP8, assert_near

MAMBA = "--mamba-num-heads 12 --mamba-head-dim 8 --mamba-state-dim 8"
DELTA_NET = "--linear-key-head-dim 8 --linear-value-head-dim 4 --linear-conv-kernel-dim 3"
EXPERTS = (
    "--num-experts 6 --moe-ffn-hidden-size 24 --moe-aux-loss-coeff 0.05 --moe-grouped-gemm "
    "--moe-token-dispatcher-type alltoall --expert-tensor-parallel-size 1"
)
SIZES = f"{LLAMA} {OVERLAPPED} {MAMBA} {DELTA_NET} --ffn-hidden-size 96"
# At TP2, Mamba's middle group lies on both ranks, and the first rank has two of three key heads.
IN_THIRDS = Spec(
    3,
    2,
    4,
    f"{SIZES} {EXPERTS} {SP} --hidden-size 48 --num-attention-heads 6 --seq-length 27 "
    "--mamba-num-groups 3 --linear-num-key-heads 3 --linear-num-value-heads 6 "
    "--expert-model-parallel-size 3",
    on_gpu=True,
)
IN_QUARTERS = f"{SIZES} --mamba-num-groups 4 --linear-num-key-heads 4 --linear-num-value-heads 8"
QWEN3_NEXT = (
    "--experimental-attention-variant gated_delta_net --linear-attention-freq 2 "
    "--attention-output-gate --qk-layernorm --moe-shared-expert-intermediate-size 24"
)


@pytest.mark.parametrize(("pattern", "pp"), [("M*G-E/ME", 1), slow("M*G|-ME/M*E", 2)])
def test_all_five_kinds_of_layer_shrink_and_regrow(jobs, pattern, pp):
    flags = f"--hybrid-layer-pattern {pattern} --moe-latent-size 16"
    spec = IN_THIRDS.but(flags, pp=pp, saves=True)
    job, _, spec = lose_and_regain(jobs, spec)
    assert min(layouts(job)[1]) == 2
    assert_same_curve(job, stock := jobs.stock(spec))
    assert_same_state(job, stock)
    assert_same_logged_losses(job, stock)


@pytest.mark.parametrize(
    "spec",
    [
        slow(IN_THIRDS.but(QWEN3_NEXT), id="delta-net in a GPT"),
        slow(
            Spec(4, 2, 4, f"{IN_QUARTERS} --hybrid-layer-pattern MG*-", on_gpu=True),
            id="no sequence parallelism",
        ),
        slow(
            Spec(2, 2, 4, f"{IN_QUARTERS} --hybrid-layer-pattern MG*- {SP}", on_gpu=True).but(
                "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
            ),
            id="whole groups, recomputed",
        ),
    ],
)
def test_a_narrower_replica_follows_stock(jobs, spec):
    assert_same_curve(survive(jobs, spec), jobs.stock(spec))


@pytest.mark.slow
def test_a_hybrid_in_fp8_stays_near_stock(jobs):
    sizes = "--mamba-num-heads 64 --linear-num-value-heads 32 --seq-length 64"
    flags = f"{IN_QUARTERS} {sizes} --max-position-embeddings 64 --ffn-hidden-size 128 {SP} {FP8}"
    spec = Spec(4, 2, 4, f"{flags} --hybrid-layer-pattern MG*-", on_gpu=True)
    assert_near(survive(jobs, spec), jobs.stock(spec), loss=0.02, norm=0.05)


@pytest.mark.slow
def test_the_only_replica_falls_back_to_a_lower_degree_and_regrows(jobs):
    flags = f"{IN_QUARTERS} {EXPERTS} {SP} --hybrid-layer-pattern M*G-ME"
    job, _, spec = lose_and_regain(jobs, Spec(4, 1, 0, flags, saves=True, on_gpu=True))
    assert layouts(job) == [[4], [2], [4]]
    assert_same_curve(job, stock := jobs.stock(spec))
    assert_same_state(job, stock)


@pytest.mark.parametrize("dp", [slow(2), slow(1)], ids=["beside a healthy one", "alone"])
def test_a_pipeline_is_cut_anew(jobs, dp):
    flags = f"{IN_QUARTERS} --hybrid-layer-pattern M-G-|M-*-|M-G-/*- --micro-batch-size 1"
    spec = Spec(1, dp, 0, flags, pp=3, saves=True, on_gpu=True)
    job, step, spec = lose_and_regain(jobs, spec, probe={"work": True})
    assert set(work_in(job, step)) == set(range(3 * dp)) - {1}
    assert column(job, "shapes", "shrunk") == ["TP1 x PP2 on 2 GPUs"]
    assert_same_curve(job, stock := jobs.stock(spec))
    assert_same_state(job, stock)
