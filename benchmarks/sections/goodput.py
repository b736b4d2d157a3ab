"""Time lost to a fault, and goodput, for NTP and each baseline on one schedule."""

from argparse import Namespace
from pathlib import Path

from benchmarks import fault_rows, schedule, strategies
from benchmarks.figures import Result, Row
from benchmarks.workloads import blend, under_faults


def run(directory: Path, options: Namespace) -> Result:
    workload = under_faults(options, data=blend(directory / "data", files=1))
    names, rows = ["ntp", *options.baselines], []
    if "torchft" in names and (reason := strategies.why_not_torchft()):
        names.remove("torchft")
        rows.append(Row("torchft", [], kind="not run", beside=reason))
    runs = schedule.compare(directory, workload, names, options.mtbf, options.repeats)
    if "restart" in runs:
        rows += fault_rows.time_lost(runs["ntp"], runs["restart"])
    rows += fault_rows.goodput(runs, workload.ranks)
    return Result(f"A fault every {options.mtbf:g} s: {workload}", rows, runs)
