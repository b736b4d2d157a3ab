"""What one degraded replica costs each healthy rank, in work and in bytes, as DP grows."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from statistics import mean

from benchmarks.figures import Result, Row, ratios
from benchmarks.timed_job import NTP
from benchmarks.turns import GatedJob, Rota, bytes_between, product_share
from benchmarks.workloads import Workload

TP = 2
TARGET = 1.01


def _add_degraded(rota: Rota, workload: Workload) -> GatedJob:
    return rota.add("degraded", f"{NTP} --ntp-failed-ranks {workload.ranks - 1}", nodes=2)


def _healthy_ranks(workload: Workload) -> range:
    return range(workload.ranks - TP)


def _per_sample(job: GatedJob, ranks: range, clock: str, pick: Callable) -> list[float]:
    return [
        pick(getattr(turn, clock)[rank] / samples[rank] for rank in ranks)
        for turn in job.turns
        for samples in [job.microbatches(turn.step)]
    ]


def _work(stock: GatedJob, degraded: GatedJob, workload: Workload) -> list[Row]:
    healthy, rows = _healthy_ranks(workload), []
    for what, clock, pick in (
        ("busiest healthy rank's CPU", "cpu", max),
        ("mean healthy rank's CPU", "cpu", mean),
        ("mean training thread's CPU", "training_thread", mean),
    ):
        ours, theirs = (_per_sample(job, healthy, clock, pick) for job in (degraded, stock))
        beside = "" if rows else degraded.summary()
        rows.append(Row(f"{what} a sample / stock's", ratios(ours, theirs), TARGET, beside=beside))
    walls = ([turn.wall for turn in job.turns] for job in (degraded, stock))
    assigned = list(degraded.microbatches(degraded.turns[0].step).items())
    shares = [count for rank, count in sorted(assigned) if rank % TP == 0]
    return [*rows, Row("wall time / stock's", ratios(*walls), beside=f"microbatches {shares}")]


def _extra_bytes(job: GatedJob, workload: Workload) -> dict[str, float]:
    """In a step, for the healthy rank that has the most."""
    sent, healthy = job.bytes_a_step(), _healthy_ranks(workload)
    peers = {"reshard": range(len(healthy), workload.ranks), "mirror": [None]}
    return {name: max(bytes_between(sent, r, peers[name]) for r in healthy) for name in peers}


def run(directory: Path, options: Namespace) -> Result:
    largest = 4 if options.quick else options.largest_dp
    extra = {}
    for dp in (dp for dp in (2, 4, 8, 16, 32) if dp < largest):
        workload = Workload(tp=TP, dp=dp, microbatches=2)  # these bytes do not depend on the batch
        with Rota(directory / f"dp{dp}", workload) as rota:
            job = _add_degraded(rota, workload)
            rota.run(2)
            extra[dp] = _extra_bytes(job, workload)
    workload = Workload(tp=TP, dp=largest, microbatches=2 if options.quick else 16)
    with Rota(directory / "largest", workload) as rota:
        stock, degraded = rota.add_stock(), _add_degraded(rota, workload)
        rota.run(2 * options.repeats - 1)
        extra[largest] = _extra_bytes(degraded, workload)
        rows, raw = [product_share(stock), *_work(stock, degraded, workload)], rota.raw()
    for dp, counts in extra.items():
        rows.append(
            Row(
                f"a healthy rank's extra bytes at DP{dp} / at DP2",
                [sum(counts.values()) / sum(extra[2].values())],
                at_most=2 / dp if dp > 2 else None,
                beside=", ".join(f"{name} {count / 1e6:.2f} MB" for name, count in counts.items()),
            )
        )
    return Result(f"One replica degraded: {workload}", rows, raw | {"extra_bytes": extra})
