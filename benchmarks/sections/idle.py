"""Idle NTP, mirror included, against stock."""

from argparse import Namespace
from pathlib import Path
from statistics import median

from benchmarks.figures import Result, Row, ratios
from benchmarks.timed_job import NTP
from benchmarks.turns import GatedJob, Rota, product_share
from benchmarks.workloads import Workload

TARGET = 1.01
_MEASURES = {
    "wall time": lambda turn: turn.wall,
    "busiest rank's CPU": lambda turn: turn.busiest,
    "busiest training thread's CPU": lambda turn: max(turn.training_thread.values()),
    "all CPU, agents too": lambda turn: turn.total,
}


def _against(name: str, job: GatedJob, stock: GatedJob, target: float | None) -> list[Row]:
    rows = []
    for what, measure in _MEASURES.items():
        ours, theirs = ([measure(turn) for turn in side.turns] for side in (job, stock))
        added = median(a - b for a, b in zip(ours, theirs, strict=True))
        beside = f"{added * 1e3:+.0f} ms" + ("" if rows else f"; {job.summary()}")
        rows.append(Row(f"{name} / stock: {what}", ratios(ours, theirs), target, beside=beside))
    return rows


def run(directory: Path, options: Namespace) -> Result:
    # 32 microbatches are as many tokens as one of Llama 3's sequences, the least a replica gets.
    workload = Workload(tp=2, dp=2, microbatches=4 if options.quick else 32)
    return compare(directory, workload, options.repeats)


def compare(directory: Path, workload: Workload, repeats: int) -> Result:
    steps = 8 * repeats - 1  # a step's noise is twice the target
    with Rota(directory, workload) as rota:
        stock, twin = rota.add_stock(), rota.add("twin")
        idle = rota.add("ntp", NTP, nodes=2)  # so that the mirror's second copy is sent
        rota.run(steps)
        rows = [
            product_share(stock),
            *_against("noise floor, stock", twin, stock, None),
            *_against("NTP", idle, stock, TARGET),
        ]
        return Result(f"Idle NTP: {workload}", rows, rota.raw())
