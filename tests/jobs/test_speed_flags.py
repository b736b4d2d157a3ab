"""Healthy replicas keep their speed flags through a fault, and a degraded one does without."""

import pytest

from chaos import ask
from features import LLAMA
from harness import Spec, assert_same_curve, blamed, column, layouts, probed, stop
from test_features import survive
from test_transformer_engine import FP8, THREE_REPLICAS, assert_near, pytestmark  # noqa: F401

WATCHED = {"features": True}


def after_the_fault(job, field):
    """The values that ranks had in the last layout, by whether they were degraded."""
    last = {record["rank"]: record for record in probed(job, "features")}
    last.pop(1)
    return {(record["degraded"], record[field]) for record in last.values()}


def test_tp_overlap_stays_on_and_a_stranded_teammate_gets_a_new_process(jobs):
    spec = THREE_REPLICAS.but("--bf16 --tp-comm-overlap").open_ended()
    job = jobs.start(spec, probe=WATCHED | {"dies_before_mlp": [1, 3]})
    job.wait_until(lambda: [1, 2, 2] in layouts(job))
    assert after_the_fault(job, "overlapped") == {(False, True), (True, False)}
    assert ask(job, "restore", 1)
    job.wait_until(lambda: layouts(job)[-1] == [2, 2, 2])
    stock = jobs.stock(stop(job, spec))
    assert blamed(job) == [1] and column(job, "rank", "rank_started")[6:] == [0, 1]
    assert after_the_fault(job, "overlapped") == {(False, True)}
    of_healthy_rank = [each["buffers"] for each in probed(job, "features") if each["rank"] == 2]
    assert len(of_healthy_rank) > 2 and len(set(of_healthy_rank)) == 1
    assert_near(job, stock, loss=0.005, norm=0.03)


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
def test_weights_stay_in_fp8(jobs, recipe):
    spec = THREE_REPLICAS.but(f"{FP8} --fp8-param-gather --fp8-recipe {recipe}")
    job = survive(jobs, spec, probe=WATCHED)
    assert after_the_fault(job, "fp8_weights") == {(False, True), (True, False)}
    assert column(job, "rung", "reconfigured") == ["local"]
    assert_near(job, jobs.stock(spec), loss=0.01, norm=0.03)


def test_averaged_and_deferred_gradients(jobs):
    flags = (
        f"--use-distributed-optimizer {LLAMA} --ddp-average-in-collective --global-batch-size 12 "
        "--defer-embedding-wgrad-compute --wgrad-deferral-limit 2"
    )
    spec = Spec(2, 3, 3, flags, pp=2, on_gpu=True)
    job = survive(jobs, spec, probe=WATCHED)
    assert (True, True) not in after_the_fault(job, "defers")
    assert (False, True) in after_the_fault(job, "defers")
    assert_same_curve(job, jobs.stock(spec))


def test_bf16_gradients_summed_in_fp32(jobs):
    flags = "--bf16 --grad-reduce-in-bf16 --ddp-reduce-scatter-with-fp32-accumulation"
    spec = THREE_REPLICAS.but(flags)
    assert_near(survive(jobs, spec), jobs.stock(spec), loss=0.005, norm=0.03)
