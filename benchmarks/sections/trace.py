"""Explains the other sections: what overlaps the step, and which functions idle NTP adds."""

import json
import shutil
from argparse import Namespace
from collections import Counter
from pathlib import Path
from statistics import mean

from benchmarks.figures import Result, Row
from benchmarks.overlap import Overlap
from benchmarks.timed_job import NTP
from benchmarks.turns import WARM_UP_STEPS, GatedJob, Rota
from benchmarks.workloads import Workload

_FUNCTIONS_SHOWN = 10
# Without a pipeline, only the reshard group sends and receives.
_RESHARD = ("gloo:send", "gloo:recv"), "ntp/wait/reshard"
_SNAPSHOT = "ntp/snapshot", "ntp/wait/snapshot"
# The script, and what lets Megatron run on CPU, are in stock jobs too.
SHARED_MODULES = (
    "trainers.megatron_lm.pretrain_gpt",
    "trainers.megatron_lm.fallbacks",
    "compat.cpu",
    "compat.mcore.substitutes",
)
_SHARED = tuple(f"megatron_ntp.{name}." for name in SHARED_MODULES)


def _during(first: int, steps: int, instrument: str) -> dict[int, str]:
    return dict.fromkeys(range(first, first + steps), instrument)


def _overlap(directory: Path, options: Namespace) -> tuple[list[Row], dict]:
    workload = Workload(tp=4, dp=2, microbatches=4, layers=2, sequence=128)
    # A trace begins and ends in a forward pass, so it needs more than one step to hold a whole one.
    steps, rows, raw = 3, [], {}
    with Rota(directory, workload) as rota:
        flags = f"{NTP} --ntp-failed-ranks {workload.ranks - 1}"
        instruments = _during(WARM_UP_STEPS + 1, steps, "chrome_trace")
        job = rota.add("degraded", flags, nodes=2, instruments=instruments)
        rota.run(steps + 1)
    for role, rank, transfers in (
        ("healthy", 0, {"reshard": _RESHARD, "snapshot": _SNAPSHOT}),
        ("degraded", workload.tp, {"reshard": _RESHARD}),
    ):
        path = options.output / f"{role}.trace.json"
        shutil.copy(job.log_dir / f"rank{rank}.trace.json", path)
        events = json.loads(path.read_text())["traceEvents"]
        for name, labels in transfers.items():
            raw[f"{role} {name}"] = (found := Overlap.of(events, *labels))._asdict()
            rows += [
                Row(
                    f"{role} rank's {name}: share beside forward and backward",
                    [found.hidden / found.in_flight],
                    beside=f"{found.in_flight / steps * 1e3:.0f} ms in flight a step; {workload}",
                ),
                Row(f"{role} rank's {name}: waits / wall time", [found.waited / found.traced]),
            ]
    return rows, raw


def _by_function(job: GatedJob, field: str, divisor: int) -> Counter[str]:
    total: Counter[str] = Counter()
    for note in job.notes("functions"):
        total.update({name: value / divisor for name, value in note[field].items()})
    return total


def _profile(directory: Path, options: Namespace) -> tuple[list[Row], dict]:
    workload = Workload(tp=2, dp=2, microbatches=4 if options.quick else 32)
    steps = options.side_rounds
    # One plain step, to which the functions' times are compared; then the profiled ones.
    instruments = _during(WARM_UP_STEPS + 2, steps, "functions")
    with Rota(directory, workload) as rota:
        job = rota.add("idle", NTP, nodes=2, instruments=instruments)
        rota.run(steps + 2)
    plain = job.turns[0]
    step = mean(plain.cpu.values())
    seconds, calls = (_by_function(job, f, steps * workload.ranks) for f in ("seconds", "calls"))
    ours = Counter(
        {
            name: value
            for full, value in seconds.items()
            if (name := full.removeprefix("megatron_ntp.")) != full and not full.startswith(_SHARED)
        }
    )
    rows = [
        Row(
            "idle: NTP's functions / a rank's CPU",
            [ours.total() / step],
            beside=f"{ours.total() * 1e3:.1f} of {step * 1e3:.0f} ms; {workload}",
        ),
        Row("idle: agents, for each rank / a rank's CPU", [plain.agents / workload.ranks / step]),
    ]
    for name, value in ours.most_common(_FUNCTIONS_SHOWN):
        beside = f"{value * 1e3:.2f} ms, {calls['megatron_ntp.' + name]:.0f} calls a step"
        rows.append(Row(f"`{name}`", [value / step], beside=beside))
    return rows, {"seconds_a_step": dict(seconds.most_common()), "calls_a_step": dict(calls)}


def run(directory: Path, options: Namespace) -> Result:
    overlap_rows, overlap = _overlap(directory, options)
    profile_rows, profile = _profile(directory, options)
    raw = {"overlap": overlap, "profile": profile}
    return Result("Trace and profile", overlap_rows + profile_rows, raw)
