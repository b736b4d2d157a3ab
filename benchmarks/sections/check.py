"""What the check of a degraded team costs: one check's time, over that of the steps between two."""

from argparse import Namespace
from pathlib import Path
from statistics import median

from benchmarks.figures import Result, Row
from benchmarks.timed_job import NTP
from benchmarks.turns import Rota
from benchmarks.workloads import Workload

TARGET = 0.005
_MEASURES = {"wall time": lambda turn: turn.wall, "busiest rank's CPU": lambda turn: turn.busiest}


def _compare(directory: Path, workload: Workload, steps: int) -> tuple[list[Row], dict]:
    flags = f"{NTP} --ntp-failed-ranks {workload.ranks - 1}"
    with Rota(directory, workload, has_light_steps=False) as rota:
        usual, checked = rota.add("usual", flags), rota.add("checked", flags, always_checks=True)
        rota.run(steps)
        if len(checked.events("checked")) <= steps or len(usual.events("checked")) != 1:
            raise RuntimeError("the two jobs were not checked in every step and in the first alone")
        interval, rows = checked.notes("check_interval")[0]["steps"], []
        for what, measure in _MEASURES.items():
            pairs = zip(map(measure, checked.turns), map(measure, usual.turns), strict=True)
            in_steps = [ours / theirs - 1 for ours, theirs in pairs]
            rows.append(
                Row(
                    f"checks / steps: {what}, {workload.microbatches} microbatches, in %",
                    [100 * each / interval for each in in_steps],
                    100 * TARGET,
                    beside=f"{median(in_steps):.2f} of a step, every {interval}; {workload}",
                )
            )
        return rows, rota.raw()


def run(directory: Path, options: Namespace) -> Result:
    """With one healthy team, which has to run both of the check's passes itself."""
    result = Result("The check of a degraded team")
    for microbatches in (2,) if options.quick else (2, 16):
        workload = Workload(tp=2, dp=2, microbatches=microbatches)
        rows, raw = _compare(directory / str(microbatches), workload, 3 * options.repeats - 1)
        result.rows += rows
        result.raw[str(microbatches)] = raw
    return result
