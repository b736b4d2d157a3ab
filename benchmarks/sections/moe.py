"""A mixture of experts: NTP against dropping the replica."""

from argparse import Namespace
from pathlib import Path

from benchmarks import fault_rows, schedule
from benchmarks.figures import Result
from benchmarks.workloads import under_faults


def run(directory: Path, options: Namespace) -> Result:
    workload = under_faults(options, is_moe=True)
    runs = schedule.compare(directory, workload, ["ntp", "drop"], options.mtbf, options.side_rounds)
    rows = fault_rows.goodput(runs, workload.ranks)
    return Result(f"MoE, a fault every {options.mtbf:g} s: {workload}", rows, runs)
