"""Idle NTP against stock, on steps so short that its fixed costs show."""

from argparse import Namespace
from pathlib import Path

from benchmarks.figures import Result
from benchmarks.sections.idle import compare
from benchmarks.workloads import Workload


def run(directory: Path, options: Namespace) -> Result:
    workload = Workload(tp=2, dp=2, microbatches=2 if options.quick else 16, width_per_rank=192)
    return compare(directory, workload, options.repeats)
