"""A damaged team takes the shape that the planner chooses, and the job stays on stock's curve."""

from collections import Counter

import pytest

from chaos import ask
from features import LLAMA
from harness import (
    Spec,
    assert_same_curve,
    assert_same_state,
    blamed,
    column,
    layouts,
    probed,
    quick,
    slow,
    stop,
)
from jobs import OVERLAPPED
from test_experts import MOE, SHARED_AND_BIASED, assert_same_logged_losses
from test_transformer_engine import FP8, assert_near

TWELVE = "--num-layers 12 --micro-batch-size 1 --global-batch-size 16"
PIPELINES = Spec(1, 2, 0, f"{OVERLAPPED} {TWELVE}", pp=4, saves=True)
SMALL_RING = {"work": True, "round_elements": 4000, "staging_bytes": 20000}


def work_in(job, step, kind="work"):
    """By rank."""
    work = Counter()
    for record in probed(job, kind):
        if record["step"] == step:
            work[record["rank"]] += record["amount"]
    return work


def lose_and_regain(jobs, spec, **options):
    """The job, a step without rank 1, and the spec with which stock ends alike."""
    spec = spec.open_ended()
    job = jobs.start(spec, "--ntp-inject-fault 1@2", **options)
    job.wait_for_step(step := 3)
    assert ask(job, "restore", 1)
    job.wait_until(lambda: is_whole(job))
    spec = stop(job, spec)
    assert blamed(job) == [1]
    assert set(column(job, "source", "reconfigured")) == {"peers"}
    return job, step, spec


def is_whole(job):
    return len(layouts(job)) > 2 and layouts(job)[-1] == layouts(job)[0]


@pytest.mark.parametrize(
    "flags",
    [
        quick("", id="tied embeddings"),
        slow(f"{LLAMA} --num-layers-per-virtual-pipeline-stage 1", id="interleaved"),
        slow("--num-layers-per-virtual-pipeline-stage 1", id="interleaved and tied"),
        slow(
            f"{MOE} {SHARED_AND_BIASED} --num-experts 4 --expert-model-parallel-size 1 "
            "--moe-layer-freq [0]*4+[1]*8 --calculate-per-token-loss",
            id="experts",
        ),
    ],
)
def test_seven_of_eight_ranks_work_in_two_pipelines_of_four(jobs, flags):
    job, step, spec = lose_and_regain(jobs, PIPELINES.but(flags), probe=SMALL_RING)
    assert set(work_in(job, step)) == set(range(8)) - {1}
    assert column(job, "shapes", "shrunk") == [f"TP1 x PP3{' x EP1' * ('moe' in flags)} on 3 GPUs"]
    assert "going on as TP1 x PP3" in job.stderr and "with a spare node" in job.stderr
    assert_same_curve(job, stock := jobs.stock(spec))
    assert_same_state(job, stock)
    assert_same_logged_losses(job, stock)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        slow(
            f"{MOE} --num-experts 4 --expert-model-parallel-size 1 --moe-layer-freq [0]*2+[1]*2 "
            "--moe-router-load-balancing-type global_aux_loss"
        ),
    ],
    ids=["plain DDP", "a stage without routers"],
)
def test_two_stages_become_one(jobs, flags):
    spec = Spec(1, 2, 4, f"--num-layers 4 --eval-iters 1 --eval-interval 3 {flags}", pp=2)
    job = jobs.run(spec, "--ntp-inject-fault 1@2", probe=SMALL_RING)
    assert set(work_in(job, 4)) == {0, 2, 3}
    assert_same_curve(job, jobs.stock(spec, probe={}))


@pytest.mark.parametrize(
    ("pp", "flags"),
    [(4, ""), (2, ""), slow(4, f"{LLAMA} --num-layers-per-virtual-pipeline-stage 1")],
    ids=["to three", "to one", "interleaved"],
)
def test_the_only_pipeline_goes_on_with_fewer_stages_and_regrows(jobs, pp, flags):
    spec = PIPELINES.but(f"--global-batch-size 8 {flags}", dp=1, pp=pp)
    job, step, spec = lose_and_regain(jobs, spec, probe={"work": True})
    assert set(work_in(job, step)) == set(range(pp)) - {1}
    assert_same_curve(job, stock := jobs.stock(spec))
    assert_same_state(job, stock)


def test_stock_resumes_at_the_first_depth_from_a_save_in_fewer_stages(jobs):
    spec = PIPELINES.but("--global-batch-size 4", dp=1, steps=6)
    job = jobs.run(spec, "--ntp-inject-fault 1@2 --exit-interval 4")
    assert layouts(job)[-1] == [1, 0, 1, 1]
    resumed = jobs.run(spec.but(saves=False), f"--load {job.log_dir}/saved", ntp=False)
    assert_same_curve(resumed, jobs.stock(spec), first=4)


def test_left_over_experts_are_copied_so_that_loads_are_even(jobs):
    flags = f"{MOE} --num-experts 4 --moe-router-topk 1 --moe-router-pre-softmax"
    spec, probe = (
        Spec(1, 8, 0, f"{OVERLAPPED} {flags} --global-batch-size 32"),
        {"even_routing": True},
    )
    job, step, spec = lose_and_regain(jobs, spec, probe=probe | {"work": True})
    rows = [work_in(job, step, "rows")[rank] for rank in (0, 2, 3)]
    assert 0 < max(rows) <= 1.1 * sum(rows) / 3
    assert_same_curve(job, jobs.stock(spec, probe=probe))


def test_a_team_that_is_short_of_memory_recomputes(jobs):
    spec = Spec(2, 2, 3, f"{OVERLAPPED} --num-layers 4 --micro-batch-size 1 --global-batch-size 12")
    job = jobs.run(spec, "--ntp-inject-fault 1@2", probe={"work": True, "room_if_recomputing": 2})
    assert column(job, "shapes", "shrunk") == ["TP1 on 1 GPU, recomputing"]
    work = work_in(job, 3)
    assert work[0] == (12 - work[2] / 2) * (4 + 2), "the healthy ranks have half of four layers"
    assert_same_curve(job, jobs.stock(spec))


def on_hosts(count):
    names = {node: {"SLURMD_NODENAME": f"host{node}"} for node in range(count)}
    return {"nodes": count, "env_by_node": names}


DEEPEP = (
    f"{OVERLAPPED} {MOE} --bf16 --expert-model-parallel-size 2 --moe-grouped-gemm "
    "--moe-router-dtype fp32 --moe-token-dispatcher-type flex --moe-enable-deepep "
    "--overlap-moe-expert-parallel-comm --delay-wgrad-compute --micro-batch-size 1"
)


ON_FOUR_NODES = Spec(2, 2, 0, DEEPEP, pp=2, on_gpu=True).but(
    "--sequence-parallel --num-layers 4 --num-layers-per-virtual-pipeline-stage 1 "
    "--ntp-min-tp-size 2 --global-batch-size 4"
)


def kept_in_degraded_team(job):
    records = (each for each in probed(job, "features") if each["degraded"])
    return {(each["rank"], each["dispatcher"], each["planned"]) for each in records}


def test_under_deepep_a_spare_node_takes_the_place_of_a_whole_node(jobs):
    spec = Spec(1, 4, 4, DEEPEP, on_gpu=True).open_ended()
    job = jobs.start(spec, "--ntp-inject-fault 1@2", spares=2, probe={"work": True}, **on_hosts(3))
    job.wait_for_step(3)
    assert ask(job, "restore", 1)
    job.wait_until(lambda: [1] in column(job, "ranks", "returned"))
    stock = jobs.stock(stop(job, spec))
    assert blamed(job) == [1] and len(layouts(job)) == 1 and set(work_in(job, 3)) == {2, 3, 4, 5}
    assert_near(job, stock, loss=0.01, norm=0.05)


def test_a_team_that_parks_a_node_keeps_deepep_and_its_overlap(jobs):
    job, _, spec = lose_and_regain(jobs, ON_FOUR_NODES, probe={"features": True}, **on_hosts(4))
    assert column(job, "shapes", "shrunk") == ["TP2 x PP1 x EP2 on 2 GPUs, with its dispatcher"]
    assert {each[1:] for each in kept_in_degraded_team(job)} == {("MoEFlexTokenDispatcher", True)}
    assert_near(job, jobs.stock(spec), loss=0.01, norm=0.05)


@pytest.mark.slow
def test_a_second_loss_leaves_nobody_in_a_degraded_teams_deepep(jobs):
    spec = ON_FOUR_NODES.open_ended()
    faults = "--ntp-inject-fault 1@2 --ntp-inject-fault 4@4:backward"
    job = jobs.start(spec, faults, **on_hosts(4))
    job.wait_for_step(5)
    stock = jobs.stock(stop(job, spec))
    assert blamed(job) == [1, 4] and 5 in column(job, "rank", "rank_started")[8:]
    assert_near(job, stock, loss=0.01, norm=0.05)


def test_spares_add_a_team_that_takes_the_left_over_samples_of_two(jobs):
    spec = Spec(2, 3, 0, f"{OVERLAPPED} --micro-batch-size 1 --global-batch-size 12").open_ended()
    job = jobs.start(spec, spares=2, probe={"work": True}, **on_hosts(4))
    job.wait_for_step(1)
    for count, rank in enumerate([1, 3], 1):
        job.signal_rank(rank)
        job.wait_until(lambda count=count: len(job.events("reconfigured")) == count)
    job.wait_for_step(step := job.events("reconfigured")[-1]["iteration"] + 1)
    before, after = work_in(job, 1), work_in(job, step)
    assert ask(job, "restore", 1) and ask(job, "restore", 3)
    job.wait_for_step(step + 1, [2, 2, 2])
    assert set(after) == {0, 2, 4, 5, 6, 7} and max(after.values()) <= min(before.values())
    assert_same_curve(job, jobs.stock(stop(job, spec)))


@pytest.mark.parametrize("dp", [2, slow(1)])
def test_scales_and_further_predictions_follow_their_layers(jobs, dp):
    flags = f"{OVERLAPPED} {LLAMA} {FP8} --fp8-recipe delayed --num-layers 5 --mtp-num-layers 1"
    layout = "--pipeline-model-parallel-layout Ett|tt|tmL"
    spec = Spec(1, dp, 5, f"{flags} {layout}", pp=3, on_gpu=True)
    job = jobs.run(spec, "--ntp-inject-fault 1@3")
    assert column(job, "shapes", "shrunk") == ["TP1 x PP2 on 2 GPUs"]
    assert_near(job, jobs.stock(spec), loss=0.01, norm=0.03)


def test_a_shape_that_fails_gives_way_to_the_launched_stages(jobs):
    spec = Spec(1, 2, 4, "--num-layers 4", pp=2)
    job = jobs.run(spec, "--ntp-inject-fault 1@2", probe={"flaw": {"raises": "a bug"}})
    assert column(job, "how", "retry") == ["with damaged teams in the launched stages"]
    assert sum(layouts(job)[-1]) == 2
    assert_same_curve(job, jobs.stock(spec))
