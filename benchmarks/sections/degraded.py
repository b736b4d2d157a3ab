"""The degraded replica's busiest rank at TP7, against a stock rank at TP8."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from benchmarks.figures import Result, Row, ratios
from benchmarks.timed_job import NTP
from benchmarks.turns import GatedJob, Rota, product_share
from benchmarks.workloads import Workload

TP, TOLERANCE = 8, 1.05
SURVIVORS = range(TP, 2 * TP - 1)


def _inner_microbatch(job: GatedJob, ranks: Collection[int]) -> list[float]:
    """In each step, the busiest rank's CPU for a microbatch that is neither first nor last.

    Those two also move the parameters and the gradients, which happens once in a step.
    """
    starts = defaultdict(list)
    for note in job.notes("microbatch"):
        starts[note["step"], note["rank"]].append(note["cpu"])
    return [
        max((cpu[-1] - cpu[1]) / (len(cpu) - 2) for r in ranks for cpu in [starts[turn.step, r]])
        for turn in job.turns
    ]


def _whole_step(job: GatedJob, ranks: Collection[int]) -> list[float]:
    return [
        max(turn.cpu[rank] for rank in ranks) / job.microbatches(turn.step)[SURVIVORS[0]]
        for turn in job.turns
    ]


def run(directory: Path, options: Namespace) -> Result:
    workload = Workload(tp=TP, dp=2, microbatches=4, sequence=64 if options.quick else 256)
    forced = workload.forced_share(TP - 1)
    with Rota(directory, workload) as rota:
        stock = rota.add_stock()
        degraded = rota.add("degraded", f"{NTP} --ntp-failed-ranks {2 * TP - 1}")
        rota.run(2 * options.repeats - 1)
        rows = [
            product_share(stock),
            Row("8/7 plus what whole heads force", [forced], kind="derived", beside="in FLOPs"),
        ]
        for what, measure, beside in (
            ("an inner microbatch", _inner_microbatch, degraded.summary()),
            ("whole step, a microbatch", _whole_step, "with resharding, and stock's optimizer"),
        ):
            values = ratios(measure(degraded, SURVIVORS), measure(stock, SURVIVORS))
            what = f"busiest degraded rank's CPU / stock's: {what}"
            rows.append(Row(what, values, forced * TOLERANCE, beside=beside))
        return Result(f"TP8 to TP7: {workload}", rows, rota.raw())
