"""Recovery's time and memory as the demo's model grows."""

import time
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import counters
from benchmarks.figures import Result, Row, ratios
from benchmarks.timed_job import NTP, TimedJob
from jobs import MOCK_DATA, OVERLAPPED, TINY_GPT

TP, RANKS = 4, 8
# The demo's width, then about 10 and 100 times its parameters. At 10, fixed costs still dominate.
WIDTHS = (64, 224, 736)


def _training_pids(job: TimedJob) -> list[int]:
    return [*job.rank_pids().values(), *(agent.pid for agent in job.agents)]


def _recover(job: TimedJob, victim: int) -> dict[str, float]:
    """From `kill -9` to the start of the next step. The rank is then put back."""
    job.wait_for_step(job.wait_for_step(tp_sizes=[TP, TP]) + 2)
    pids = [pid for pid in _training_pids(job) if pid != job.pid(victim)]
    for pid in pids:
        counters.reset_peak_memory(pid)
    before = {pid: counters.memory_bytes(pid, "VmRSS") for pid in pids}
    layouts, killed = len(job.events("reconfigured")), time.time()
    job.signal_rank(victim)
    job.wait_until(lambda: len(job.events("reconfigured")) > layouts)
    event = job.events("reconfigured")[layouts]
    job.wait_for_step(event["iteration"] + 1)
    peaks = {pid: counters.memory_bytes(pid, "VmHWM") for pid in pids}
    job.command("restore", "--rank", victim).check_returncode()
    job.wait_for_step(tp_sizes=[TP, TP])
    return {
        "seconds": job.events("step")[event["iteration"] - 1]["started"] - killed,
        "peak_bytes": max(peaks.values()),
        "added_bytes": sum(peaks[pid] - before[pid] for pid in pids),
        "state_bytes": event["bytes_moved"],
    }


def run(directory: Path, options: Namespace) -> Result:
    widths, jobs = WIDTHS[:2] if options.quick else WIDTHS, {}
    found: dict[int, list[dict[str, float]]] = {width: [] for width in widths}
    with ExitStack() as stack:
        for width in widths:
            flags = (
                f"{TINY_GPT} {MOCK_DATA} {OVERLAPPED} {NTP} --hidden-size {width} "
                f"--tensor-model-parallel-size {TP} --train-iters 10000"
            )
            job = TimedJob(directory / str(width), flags, ranks=RANKS, nodes=2)
            jobs[width] = stack.enter_context(job)
            job.wait_for_step()
            job.freeze()
        for repeat in range(options.repeats + 1):
            for width, job in jobs.items():
                with job.thawed(same_processes=False):
                    found[width].append(_recover(job, (2 + 3 * repeat) % RANKS))

    def column(width: int, field: str) -> list[float]:
        return [recovery[field] for recovery in found[width]]

    rows, demo = [], widths[0]
    for width in widths[1:]:
        growth = median(column(width, "state_bytes")) / median(column(demo, "state_bytes"))
        for what, field, unit, scale in (
            ("time", "seconds", "s", 1),
            ("largest process's peak memory", "peak_bytes", "MB", 1e6),
            ("memory that all processes add", "added_bytes", "MB", 1e6),
        ):
            ours, theirs = column(width, field), column(demo, field)
            beside = f"{median(ours) / scale:.2f} against {median(theirs) / scale:.2f} {unit}"
            what = f"recovery at {growth:.1f} x the state / the demo's: {what}"
            rows.append(Row(what, ratios(ours, theirs), growth, beside=beside))
    return Result(f"Recovery as the state grows: TP{TP} x DP{RANKS // TP}", rows, found)
