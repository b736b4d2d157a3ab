"""With each Megatron feature on, a job that loses a rank in mid-run stays on stock's curve."""

import statistics

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from chaos import ask
from features import CASES, EVERYTHING, LLAMA, SELECTIVE, random_case
from harness import (
    Spec,
    assert_same_curve,
    assert_shrank_in_place,
    blamed,
    column,
    layouts,
    probed,
    slow,
)
from jobs import OVERLAPPED, state_gaps

SEEDS = [0, 1, *map(slow, range(2, 8))]


def survive(jobs, spec, victim=1, flags="", step=3, **options):
    job = jobs.run(spec, f"--ntp-inject-fault {victim}@{step} {flags}", **options)
    assert_shrank_in_place(job, [victim])
    assert column(job, "iteration", "reconfigured") == [step]
    assert min(layouts(job)[-1]) == spec.tp - 1
    return job


def shrink_and_regrow(jobs, spec, step=2, **options):
    """The job, and the spec with which stock stops at the same step."""
    job = jobs.start(spec, f"--ntp-inject-fault 1@{step}", **options)
    job.wait_for_step(step)
    assert ask(job, "restore", 1)
    job.wait_until(lambda: len(layouts(job)) == 3)
    job.signal_job()
    last = column(job.finish(), "iteration")[-1]
    assert [min(layout) for layout in layouts(job)] == [spec.tp, spec.tp - 1, spec.tp]
    assert blamed(job) == [1] and set(column(job, "source", "reconfigured")) == {"peers"}
    assert len(job.events("rank_started")) == spec.tp * spec.dp * spec.pp + 1
    return job, spec.but(f"--exit-interval {last}")


def regrow_and_resume(jobs, spec, compares=True, resumes=True, **options):
    """After a shrink and a regrowth, the state is stock's, and stock goes on from it as its own."""
    in_bf16 = "--bf16" in spec.flags
    spec = spec.but("--global-batch-size 12", dp=3, saves=True).open_ended()
    job, spec = shrink_and_regrow(jobs, spec, step=3, **options)
    if compares:
        gaps = state_gaps(job.log_dir / "saved", jobs.stock(spec, **options).log_dir / "saved")
        assert any(name.startswith(("optimizer.", "chained_")) for name in gaps)
        # A moment that was lost gives 0.3.
        assert max(gaps.values()) < (0.05 if in_bf16 else 1e-4), max(gaps, key=gaps.get)
    if resumes:
        longer = spec.but(f"--exit-interval {column(job, 'iteration')[-1] + 2}", saves=False)
        resumed = jobs.run(longer.cheapest(), f"--load {job.log_dir}/saved", ntp=False, **options)
        losses = column(job, "loss") + column(resumed, "loss")
        undisturbed = column(jobs.stock(longer, **options), "loss")
        assert losses == pytest.approx(undisturbed, abs=0.01 if in_bf16 else 1e-4)
    return job


@pytest.mark.parametrize("name", CASES)
def test_feature(jobs, text, name):
    spec = CASES[name].but(data=text)
    assert_same_curve(survive(jobs, spec), jobs.stock(spec))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_combination(jobs, text, seed):
    spec = random_case(seed).but(data=text)
    # Small rounds, so that a degraded replica reuses its staging memory many times in a step.
    job = survive(jobs, spec, victim=seed % (2 * spec.tp), probe={"round_elements": 2000})
    assert_same_curve(job, jobs.stock(spec))


def test_everything_together(jobs, blend, tmp_path):
    spec = EVERYTHING.but(data=blend)
    # The last rank is the one that writes the log and TensorBoard.
    job = survive(jobs, spec, victim=15, flags=f"--tensorboard-dir {tmp_path}/board")
    stock = jobs.stock(spec)
    assert layouts(job)[-1] == [4, 3, 4, 3]
    assert_same_curve(job, stock)
    expected = column(stock, "loss", "evaluation")
    assert column(job, "loss", "evaluation") == pytest.approx(expected, abs=1e-4)

    board = EventAccumulator(str(tmp_path / "board")).Reload()
    written = {point.step: point.value for point in board.Scalars("lm loss")}
    assert [written[step] for step in (3, 4, 5)] == pytest.approx(column(job, "loss")[2:])
    assert any("goodput" in tag for tag in board.Tags()["scalars"])


def largest_gap(one, other):
    pairs = zip(column(one, "loss"), column(other, "loss"), strict=True)
    return max(abs(a - b) for a, b in pairs)


@pytest.mark.parametrize(
    "precision",
    [
        f"--bf16 {OVERLAPPED}",
        slow("--bf16 --grad-reduce-in-bf16"),
        "--fp16 --use-distributed-optimizer --initial-loss-scale 1048576 --hysteresis 1 "
        "--loss-scale-window 4 --min-loss-scale 2 --accumulate-allreduce-grads-in-fp32",
    ],
    ids=["bf16", "bf16 gradients", "fp16"],
)
def test_half_precision_is_as_close_as_another_tp_degree(jobs, text, precision):
    # Initialised on CPU, the weights are the same at each degree.
    flags = f"{precision} --use-cpu-initialization --padded-vocab-size 288"
    spec = Spec(4, 2, 12, f"{flags} --micro-batch-size 4", data=text)
    job, stock = survive(jobs, spec), jobs.stock(spec)
    rounding = largest_gap(stock, jobs.stock(spec.but(tp=2)))
    assert 0 < rounding < 0.02
    assert largest_gap(job, stock) <= 2 * rounding
    if "--fp16" in precision:
        skipped = [norm is None for norm in column(stock, "grad_norm")]
        assert any(skipped[2:]) and not all(skipped)
        assert [norm is None for norm in column(job, "grad_norm")] == skipped


def test_fp16_overflows_in_the_same_steps_whatever_a_replicas_share(jobs):
    scaling = "--initial-loss-scale 65536 --hysteresis 1 --loss-scale-window 1"
    flags = f"--fp16 --accumulate-allreduce-grads-in-fp32 {scaling} --micro-batch-size 1"
    spec = Spec(2, 2, 14, flags)
    job, stock = survive(jobs, spec, step=2), jobs.stock(spec)
    skipped = [norm is None for norm in column(stock, "grad_norm")]
    assert 3 < sum(skipped[1:]) < 9
    assert [norm is None for norm in column(job, "grad_norm")] == skipped
    assert largest_gap(job, stock) < 2e-3


def mask_pattern(job, site, ranks, step):
    """Whether the ranks' first masks in that step are all the same."""
    first = {}
    for record in probed(job, "dropout"):
        if (record["site"], record["step"]) == (site, step) and record["rank"] in ranks:
            first.setdefault(record["rank"], record["mask"])
    assert len(first) == len(ranks)
    return {1: "agree", len(ranks): "differ"}[len(set(first.values()))]


@pytest.mark.parametrize("flag", [slow(""), "--sequence-parallel"])
def test_dropout_matches_in_distribution(jobs, text, flag):
    spec = Spec(4, 2, 6, f"--hidden-dropout 0.2 --attention-dropout 0.2 {flag}", data=text)
    probe = {"dropout": True}
    job, stock = survive(jobs, spec, probe=probe), jobs.stock(spec, probe=probe)
    for site in ("embedding", "attention"):
        expected = mask_pattern(stock, site, [0, 1, 2, 3], 5)
        assert mask_pattern(job, site, [0, 2, 3], 5) == expected
        assert mask_pattern(job, site, [4, 5, 6, 7], 5) == expected
    on_degraded = [record for record in probed(job, "dropout") if record["degraded"]]
    assert statistics.mean(record["rate"] for record in on_degraded) == pytest.approx(0.2, abs=0.01)
    of_one_rank = [record["mask"] for record in probed(job, "dropout") if record["rank"] == 4]
    assert len(set(of_one_rank)) > 0.9 * len(of_one_rank), "masks repeat after the recovery"
    assert column(job, "loss")[:2] == column(stock, "loss")[:2]
    assert 0 < largest_gap(job, stock) < 0.1


@pytest.mark.slow
def test_llama_shape_from_tp8_to_tp7_within_its_activation_memory(jobs):
    shape = (
        "--hidden-size 256 --ffn-hidden-size 896 --num-attention-heads 32 --group-query-attention "
        "--num-query-groups 8 --seq-length 128 --max-position-embeddings 128 --vocab-size 2048 "
        "--micro-batch-size 1 --global-batch-size 2"
    )
    spec = Spec(8, 2, 4, f"{OVERLAPPED} {LLAMA} {SELECTIVE} --sequence-parallel {shape}")
    job = survive(jobs, spec, probe={"activations": True})
    assert_same_curve(job, jobs.stock(spec))
    degraded, healthy = (
        max(record["bytes"] for record in probed(job, "activations") if record["degraded"] == role)
        for role in (True, False)
    )
    print(f"activation bytes: {degraded} degraded, {healthy} healthy, {degraded / healthy:.3f}x")
    assert 1 < degraded / healthy <= 1.25
