"""Healthy replicas replay CUDA graphs after a fault, for the microbatches that they then run."""

import pytest

from harness import blamed, column, probed, slow, stop
from test_features import survive
from test_speed_flags import EXPERTS
from test_transformer_engine import THREE_REPLICAS, assert_near, pytestmark  # noqa: F401

BY_TE = "--cuda-graph-impl transformer_engine --cuda-graph-warmup-steps 1"
BY_MEGATRON = "--cuda-graph-impl local --cuda-graph-warmup-steps 1"
ENV = {"NCCL_GRAPH_REGISTER": "0"}


def graphs_and_microbatches(job, rank, step):
    records = [
        each for each in probed(job, "graphs") if (each["rank"], each["step"]) == (rank, step)
    ]
    return records[-1]["count"], len(records)


@pytest.mark.parametrize(
    ("flags", "pp"),
    [slow(BY_TE, 2), (BY_MEGATRON, 1), (BY_TE, 1), slow(BY_MEGATRON, 2)],
    ids=["TE's, PP2", "Megatron's", "TE's", "Megatron's, PP2"],
)
def test_graphs_are_captured_anew_for_each_assignment(jobs, flags, pp):
    """The degraded replica joins late, so the healthy ones are assigned 3, then 3 or 2 of 6."""
    # In a pipeline, Megatron's own graphs fail on rotary angles that microbatches share.
    positions = "--position-embedding-type learned_absolute" * (BY_MEGATRON in flags and pp > 1)
    eager = THREE_REPLICAS.but(f"--bf16 --te-rng-tracker {positions}", pp=pp).open_ended()
    spec = eager.but(flags)
    job = jobs.start(
        spec,
        "--ntp-inject-fault 1@3:backward --ntp-warm-up-wait 0",
        probe={"graphs": True, "compile_seconds": 2, "unplanned": True},
        env=ENV,
    )
    job.wait_until(lambda: sum(sizes[0] == 1 for sizes in column(job, "tp_sizes")) > 2)
    stock = jobs.stock(stop(job, eager))
    assert_near(job, stock, loss=0.005, norm=0.03)
    assert blamed(job) == [1] and len(job.events("rank_started")) == 6 * pp
    assert column(job, "rung", "reconfigured")[0] == "local"
    last = column(job, "iteration")[-1]
    assert graphs_and_microbatches(job, 0, last)[0] == 0
    for rank in (2, 4):
        graphs, microbatches = graphs_and_microbatches(job, rank, last)
        assert graphs == (microbatches if pp > 1 else 1)


@pytest.mark.slow
def test_graphs_that_wait_for_all_replicas_are_aborted(jobs):
    flags = (
        f"{BY_TE} --cuda-graph-modules attn moe_router moe_preprocess "
        "--moe-token-dispatcher-type alltoall --moe-router-load-balancing-type global_aux_loss"
    )
    job = survive(jobs, EXPERTS.but(flags), probe={"graphs": True}, env=ENV)
    assert graphs_and_microbatches(job, 2, 5)[0] == 1
    assert_near(job, jobs.stock(EXPERTS.but(flags), env=ENV), loss=0.01, norm=0.05)
