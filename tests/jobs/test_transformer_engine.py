"""Jobs on Transformer Engine's layers and fused Adam, which are Megatron's default on a GPU."""

import importlib.util

import pytest

import warm
from features import FULL, GQA, INTERLEAVED, LLAMA
from harness import Spec, assert_same_curve, assert_same_state, blamed, column, layouts, probed
from jobs import OVERLAPPED
from test_experts import DEEPSEEK, LATENT, MOE, assert_same_logged_losses, logged
from test_features import survive

pytestmark = pytest.mark.skipif(
    warm.has_real_gpu() and not importlib.util.find_spec("transformer_engine"),
    reason="this GPU has no Transformer Engine",
)
SPEC = Spec(4, 2, 5, f"{OVERLAPPED} {LLAMA} {GQA} --sequence-parallel", on_gpu=True)
GROUPED = f"{MOE} --moe-grouped-gemm --moe-permute-fusion"
FP8 = "--bf16 --fp8-format hybrid"
# The two healthy replicas that a fault leaves are assigned 3 and 2 of these 6 microbatches.
THREE_REPLICAS = Spec(
    2, 3, 5, f"{OVERLAPPED} {LLAMA} --sequence-parallel --global-batch-size 12", on_gpu=True
)


def assert_near(job, stock, loss, norm):
    assert column(job, "loss") == pytest.approx(column(stock, "loss"), abs=loss)
    assert column(job, "grad_norm") == pytest.approx(column(stock, "grad_norm"), rel=norm)


@pytest.mark.parametrize(
    "spec",
    [
        SPEC.but(
            f"{GROUPED} --expert-tensor-parallel-size 2 --expert-model-parallel-size 2 "
            "--num-layers 1",
            steps=4,
        ),
        Spec(
            4,
            2,
            4,
            f"{OVERLAPPED} {GROUPED} {DEEPSEEK} --sequence-parallel --no-rope-fusion "
            "--moe-layer-freq [0,1] --num-layers 2 --global-batch-size 4",
            on_gpu=True,
        ),
    ],
    ids=["grouped GEMM split by TP", "DeepSeek"],
)
def test_te_experts(jobs, text, spec):
    spec = spec.but(data=text)
    assert_same_curve(survive(jobs, spec), jobs.stock(spec))


@pytest.mark.parametrize(
    "spec",
    [
        SPEC.but(
            "--mtp-num-layers 2 --mtp-use-repeated-layer --mtp-loss-scaling-factor 0.5 "
            "--num-layers 1 --global-batch-size 4",
            steps=3,
        ),
        Spec(
            2,
            2,
            4,
            f"{OVERLAPPED} {GROUPED} --position-embedding-type rope --sequence-parallel "
            "--expert-model-parallel-size 2 --mtp-num-layers 1 --eod-mask-loss",
            pp=2,
            on_gpu=True,
        ),
    ],
    ids=["padded", "experts, pipeline, tied embeddings"],
)
def test_multi_token_prediction(jobs, spec):
    job, stock = survive(jobs, spec.but(saves=True)), jobs.stock(spec.but(saves=True))
    assert_same_curve(job, stock)
    assert_same_state(job, stock)
    assert logged(job, "mtp_1 loss")
    assert_same_logged_losses(job, stock)


def test_latent_attention_keeps_its_fused_rotary_kernel_only_for_whole_blocks_of_heads(jobs, text):
    flags = (
        f"{LLAMA} {LATENT} --v-head-dim 8 --num-attention-heads 6 --hidden-size 48 --num-layers 1 "
        "--ffn-hidden-size 48 --seq-length 6 --micro-batch-size 1 --global-batch-size 2 "
        "--sequence-parallel"
    )
    spec = Spec(3, 2, 4, flags, data=text, on_gpu=True)
    job = survive(jobs, spec, probe={"attention": True})
    fused_by_heads = {(record["heads"], record["fused"]) for record in probed(job, "attention")}
    assert fused_by_heads == {(2, True), (3, False)}
    assert_same_curve(job, jobs.stock(spec))


@pytest.mark.parametrize("on_gpu", [False, True], ids=["portable", "TE"])
def test_packed_sequences_on_a_degraded_replica_that_repeats_kv_heads(jobs, text, on_gpu):
    heads = "--num-attention-heads 12 --hidden-size 96 --group-query-attention --num-query-groups 3"
    flags = (
        f"{LLAMA} {heads} --seq-length 30 --ffn-hidden-size 96 --dataloader-inter-document-masking"
    )
    spec = Spec(3, 2, 4, flags, data=text, on_gpu=on_gpu)
    assert_same_curve(survive(jobs, spec), jobs.stock(spec))


def test_fp8_goes_on_with_unequal_shares_and_the_scales_that_it_had(jobs, text):
    # Gradients as small as a large batch's, which vanish at fp8's first scale of 1.
    spec = THREE_REPLICAS.but(f"{FP8} --loss-scale 1e-4", data=text)
    job, stock = survive(jobs, spec), jobs.stock(spec)
    warm_norm = column(stock, "grad_norm")[2]
    assert column(stock, "grad_norm")[0] < 0.8 * warm_norm
    assert_near(job, stock, loss=0.01, norm=0.03)


def test_fp8_resumes_degraded_from_a_degraded_save_with_a_longer_history(jobs, text, tmp_path):
    spec = Spec(2, 2, 4, f"{FP8} {LLAMA} --fp8-amax-history-len 2", data=text, on_gpu=True)
    survive(
        jobs, spec, step=2, flags=f"--save {tmp_path}/saved --save-interval 2 --exit-interval 2"
    )
    resumed = jobs.run(
        spec,
        f"--load {tmp_path}/saved --fp8-amax-history-len 8 --ntp-failed-ranks 3",
        env={"NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"},  # without which TE loads no scales
    )
    expected = column(jobs.stock(spec), "loss")[2:]
    assert column(resumed, "loss") == pytest.approx(expected, abs=0.01)


def test_fp8_on_a_degraded_replica_with_odd_widths_and_unequal_experts(jobs, text):
    """At TP2, heads make 216 columns and an even split of the FFN 72; 3 experts go 2 and 1."""
    flags = (
        f"{FP8} {OVERLAPPED} {LLAMA} --sequence-parallel --num-attention-heads 6 --kv-channels 72 "
        "--ffn-hidden-size 144 --seq-length 48 --max-position-embeddings 48 --num-experts 3 "
        "--moe-layer-freq [0,1] --moe-ffn-hidden-size 32 --moe-router-topk 2 --moe-grouped-gemm "
        "--expert-model-parallel-size 3 --expert-tensor-parallel-size 1 "
        "--moe-token-dispatcher-type alltoall"
    )
    spec = Spec(3, 2, 5, flags, data=text, on_gpu=True)
    assert_near(survive(jobs, spec), jobs.stock(spec), loss=0.02, norm=0.05)


def test_te_keeps_nothing_of_an_aborted_layout(jobs, text):
    """A fault between a forward pass and its recomputation; then new ranks beside old ones."""
    spec = THREE_REPLICAS.but(f"{FP8} {FULL}", steps=7, data=text)
    drills = [f"--ntp-inject-fault 1@{step}:backward" for step in (2, 5)]
    job = jobs.run(spec, " ".join(drills), launch="--respawn-after 0", probe={"leftovers": True})
    assert blamed(job) == [1, 1] and layouts(job)[-1] == [2, 2, 2]
    assert len(job.events("rank_started")) == 6 + 2
    _, *later = (record for record in probed(job, "leftovers") if record["rank"] == 0)
    assert len(later) >= 2  # more if the rank was not back in time for the first new layout
    assert {record["dummy_gradients"] for record in later} == {0}
    assert_near(job, jobs.stock(spec), loss=0.02, norm=0.1)


def test_an_interleaved_degraded_replica_expects_no_more_than_has_been_sent(jobs, text):
    spec = Spec(2, 2, 4, f"{OVERLAPPED} {LLAMA} {INTERLEAVED}", pp=2, data=text, on_gpu=True)
    assert_same_curve(survive(jobs, spec, probe={"round_elements": 2000}), jobs.stock(spec))
