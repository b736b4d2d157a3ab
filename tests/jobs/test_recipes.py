"""Megatron-LM's own script, with TE's layers and NCCL, goes from TP8 to TP7 and back."""

import statistics
from pathlib import Path

import pytest

from features import INTERLEAVED, LLAMA
from harness import Spec, assert_same_curve, column, slow
from jobs import OVERLAPPED
from prepare_text import TOKENIZER_FLAGS, write_dataset
from test_features import shrink_and_regrow

DATA = Path(__file__).parents[3] / "shared/data"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason="needs ../shared/data")

# Initialised on CPU and with a fixed vocabulary, the weights are the same at each degree.
LLAMA_3 = (
    f"{OVERLAPPED} {LLAMA} --sequence-parallel --hidden-size 128 --ffn-hidden-size 512 "
    "--num-attention-heads 32 --kv-channels 16 --group-query-attention --num-query-groups 8 "
    "--seq-length 128 --max-position-embeddings 128 --rotary-base 500000 --micro-batch-size 1 "
    "--use-cpu-initialization --padded-vocab-size 384 --ddp-bucket-size 30000 "
    "--exit-signal-handler --lr-decay-style constant"
)
SHAPES = {
    "Llama 3": Spec(8, 2, 1000, LLAMA_3),
    "Mixtral": Spec(
        8,
        2,
        1000,
        f"{LLAMA_3} --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 64 "
        "--moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 1e-2 "
        "--expert-model-parallel-size 8 --expert-tensor-parallel-size 1",
    ),
    "interleaved": Spec(8, 2, 1000, f"{LLAMA_3} {INTERLEAVED}", pp=2),
}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("shakespeare") / "plays"
    write_dataset((DATA / "shakespeare.txt").read_bytes(), prefix)

    def at(shape, dp, flags=""):
        return SHAPES[shape].but(
            f"{flags} --global-batch-size {2 * dp}",
            dp=dp,
            data=f"--data-path {prefix} --split 100,0,0 {TOKENIZER_FLAGS}",
            script=str(DATA / "megatron-lm/pretrain_gpt.py"),
            on_gpu=True,
        )

    return at


@pytest.mark.parametrize("shape", ["Llama 3", slow("Mixtral"), slow("interleaved")])
def test_fp32_is_on_stocks_curve(jobs, recipe, shape):
    is_flat = SHAPES[shape].pp == 1
    job, spec = shrink_and_regrow(jobs, recipe(shape, 2, "--num-layers 1" * is_flat))
    assert_same_curve(job, jobs.stock(spec))


def mean_gap(one, other):
    pairs = zip(column(one, "loss"), column(other, "loss"), strict=True)
    return statistics.mean(abs(a - b) for a, b in pairs)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["--bf16", "--bf16 --fp8-format hybrid"], ids=["bf16", "fp8"])
@pytest.mark.parametrize("shape", SHAPES)
def test_low_precision_is_about_as_near_to_stock_as_another_degree(jobs, recipe, shape, precision):
    job, spec = shrink_and_regrow(jobs, recipe(shape, 3, precision), step=3)
    # Experts stay at EP8, as their first weights depend on that degree.
    stock, at_tp4 = jobs.stock(spec), jobs.stock(spec.but(tp=4, dp=2 if shape == "Mixtral" else 3))
    assert column(at_tp4, "loss")[0] == pytest.approx(column(stock, "loss")[0], abs=5e-3)
    ours, another_degree = mean_gap(job, stock), mean_gap(at_tp4, stock)
    print(f"mean gap in loss: {ours:.2g}; stock at TP4: {another_degree:.2g}")
    assert ours <= 2 * another_degree  # each is a mean of only seven rounding errors
