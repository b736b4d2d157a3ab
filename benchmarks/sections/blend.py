"""Time lost to a fault when the data is a blend of many files."""

from argparse import Namespace
from pathlib import Path

from benchmarks import fault_rows, schedule
from benchmarks.figures import Result
from benchmarks.workloads import blend, under_faults

FILES = 100


def run(directory: Path, options: Namespace) -> Result:
    workload = under_faults(options, data=blend(directory / "data", FILES))
    runs = schedule.compare(
        directory, workload, ["ntp", "restart"], options.mtbf, options.side_rounds
    )
    rows = fault_rows.time_lost(runs["ntp"], runs["restart"])
    return Result(f"A blend of {FILES} data files: {workload}", rows, runs)
