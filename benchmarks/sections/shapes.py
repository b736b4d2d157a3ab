"""The busiest rank's CPU time in three of the planner's shapes, against the cost model's."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from benchmarks.figures import Result, Row, ratios
from benchmarks.timed_job import NTP
from benchmarks.turns import GatedJob, Rota
from benchmarks.workloads import VOCABULARY, Workload
from megatron_ntp.estimate.config.hardware import hardware_like
from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.estimate.config.job_config import load_config
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.kernels import FP32_SLOWDOWN
from megatron_ntp.estimate.cost.planner import Planner
from megatron_ntp.estimate.cost.teams import counts_of
from megatron_ntp.estimate.cost.wording import shapes_in
from megatron_ntp.layout.placement import world_of

LOST, TOLERANCE = 1, 0.1
ONE_CORE = structs.replace(
    hardware_like(None), tflops=0.1 * FP32_SLOWDOWN, matmul_efficiency=1.0, memory_bandwidth=10
)
"""Round figures. Only their proportion matters, as both sides are ratios."""
_EXPERTS = (
    "--num-experts 4 --moe-router-topk 2 --expert-model-parallel-size 4 --moe-aux-loss-coeff 1e-2 "
    "--moe-token-dispatcher-type alltoall --moe-router-force-load-balancing"
)
WORKLOADS = [
    Workload(tp=1, pp=4, dp=2, layers=12, microbatches=8, width_per_rank=512),
    Workload(tp=1, pp=4, dp=1, layers=12, microbatches=8, width_per_rank=512),
    Workload(tp=1, dp=8, microbatches=8, width_per_rank=512, more_flags=_EXPERTS),
]


def _job(directory: Path, workload: Workload) -> Job:
    directory.mkdir()
    (path := directory / "job.flags").write_text(workload.flags())
    flags = load_config(path, [f"world-size={workload.ranks}"]).arguments
    return Job.from_flags(flags | {"padded_vocab_size": VOCABULARY}, workload.ranks)


def _round_seconds(run: GatedJob, ranks: list[int], chunks: int) -> list[float]:
    """In each step, the busiest rank's CPU time over the microbatches that it has run."""
    return [
        max(turn.training_thread[r] * chunks / run.microbatches(turn.step)[r] for r in ranks)
        for turn in run.turns
    ]


def _compare(directory: Path, workload: Workload, repeats: int) -> list[Row]:
    job = _job(directory, workload)
    layout = Planner(CostModel(job, hardware_like(None).with_domain(workload.ranks))).layout(
        job.topology(), {LOST}
    )
    teams, cost = counts_of(job, layout), CostModel(job, ONE_CORE)
    shape: TeamShape = teams[-1][0]
    predicted = cost.pace(shape).round_seconds / cost.pace(job.whole).round_seconds
    with Rota(directory, workload, has_light_steps=False) as rota:
        stock, damaged = rota.add("stock"), rota.add("damaged", f"{NTP} --ntp-failed-ranks {LOST}")
        rota.run(repeats)
        if (taken := damaged.events("shrunk")[0]["shapes"]) != shapes_in(job, teams):
            raise RuntimeError(f"the job has taken another shape: {taken}")
        ours = _round_seconds(damaged, world_of(layout.teams[-1]), job.run_by(shape).virtual_stages)
        measured = ratios(ours, _round_seconds(stock, [*range(workload.ranks)], 1))
    errors = [abs(each / predicted - 1) for each in measured]
    what = f"PP{job.pp} x DP{job.dp} x EP{job.spec.ep} to {taken}"
    return [
        Row(f"{what}: busiest rank / stock's", measured, beside=f"the model has {predicted:.3f}"),
        Row(f"{what}: the model's error", errors, TOLERANCE),
    ]


def run(directory: Path, options: Namespace) -> Result:
    rows = []
    for number, workload in enumerate(WORKLOADS):
        workload = replace(workload, sequence=32) if options.quick else workload
        rows += _compare(directory / str(number), workload, options.repeats)
    return Result("A microbatch's CPU time in the planner's shapes", rows)
