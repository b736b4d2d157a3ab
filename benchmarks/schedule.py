"""One fault schedule, with real signals, that every strategy goes through."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from statistics import mean

import psutil

from benchmarks import strategies
from benchmarks.strategies import Launched, Strategy, saving
from benchmarks.timeline import DOWN_SHARE, Outcome, Pace, Step, best_interval, steps_from
from benchmarks.workloads import Workload

_WARM_UP_STEPS = 2
_PATIENCE_SECONDS = 300
_schedules: dict[tuple[Workload, float, bool], "Schedule"] = {}


@dataclass(frozen=True)
class Schedule:
    mtbf: float
    stock: Pace
    product_share: float
    """Of the stock ranks' CPU, that which matrix products take."""
    save_seconds: float

    @property
    def save_interval(self) -> int:
        return max(1, round(best_interval(self.save_seconds, self.mtbf) / self.stock.wall))

    def kill_after(self, phase: float) -> float:
        """`phase` of the way through the middle step between two checkpoints: the average case."""
        return ((self.save_interval - 1) // 2 + phase) * self.stock.wall


@dataclass(frozen=True)
class Run:
    schedule: Schedule
    victim: int
    outcome: Outcome
    stall: float | None
    """From the kill to the first microbatch of a rebuilt model, if the strategy rebuilds it."""
    bytes_a_step: float
    steps: list[Step]


def _wait(job: Strategy, condition: Callable[[], object]) -> None:
    deadline = time.time() + _PATIENCE_SECONDS
    while not condition():
        if (words := job.failure()) is not None or time.time() > deadline:
            raise RuntimeError(f"{job.directory.name} ended or stalled:\n{(words or '')[-4000:]}")
        time.sleep(0.1)


def _time_stock(directory: Path, workload: Workload) -> tuple[Pace, float]:
    with Launched(directory, workload, "", instruments={2: "products"}) as job:
        _wait(job, lambda: len(job.notes("step")) > 4)
    starts = {step: {} for step in (3, 4)}
    for note in (note for note in job.notes("microbatch") if note["step"] in starts):
        starts[note["step"]].setdefault(note["rank"], note["cpu"])
    cpu = sum(starts[4].values()) - sum(starts[3].values())
    return Pace.of(steps_from(job.notes)[2:]), sum(
        n["seconds"] for n in job.notes("products")
    ) / cpu


def _time_save(directory: Path, workload: Workload) -> float:
    with Launched(directory, replace(workload, microbatches=1), saving(directory, 1)) as job:
        _wait(job, lambda: len(job.notes("save")) > 2)
    return mean(note["seconds"] for note in job.notes("save")[1:])  # the first one also plans


def _calibrate(directory: Path, workload: Workload, mtbf: float, saves: bool) -> Schedule:
    """Once for each model: the data files change neither the step nor the save."""
    if (key := (replace(workload, data=""), mtbf, saves)) not in _schedules:
        save = _time_save(directory / "saves", workload) if saves else 0.0
        _schedules[key] = Schedule(mtbf, *_time_stock(directory / "stock", workload), save)
    return _schedules[key]


def _is_warm(job: Strategy, name: str) -> bool:
    """Also just after a save, and for torchft, with all of its replicas."""
    last = job.notes("step")[-_WARM_UP_STEPS:]
    usual = [note for note in last if note["samples"] == job.workload.samples]
    if sum(not note["is_first"] for note in usual) < _WARM_UP_STEPS:
        return False
    return name != "restart" or any(note["step"] == last[-1]["step"] for note in job.notes("save"))


def _loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def _one_period(job: Strategy, name: str, schedule: Schedule, victim: int, phase: float) -> Run:
    _wait(job, lambda: _is_warm(job, name))
    began, sent = time.time(), _loopback_bytes()
    time.sleep(schedule.kill_after(phase))
    killed = time.time()
    job.kill(victim)
    time.sleep(DOWN_SHARE * schedule.mtbf)

    def changes() -> list[int]:
        return [i for i, n in enumerate(job.notes("step")) if n["is_first"] and n["time"] > killed]

    if name != "restart":  # on a slow machine, the degraded layout still has to be timed
        _wait(job, lambda: changes() and len(job.notes("step")) - changes()[0] > 1)
    job.repair(victim)

    def is_over() -> bool:
        firsts, steps = changes(), job.notes("step")
        return (
            len(firsts)
            >= (1 if name in ("restart", "spare") else 2)  # these have nothing to regrow
            and len(steps) - firsts[0] > 2
            and steps[-1]["samples"] == job.workload.samples
            and steps[-1]["step"] > steps[firsts[0] - 1]["step"]
            and steps[-1]["time"] >= began + schedule.mtbf
        )

    _wait(job, is_over)
    steps, sent = steps_from(job.notes), _loopback_bytes() - sent
    outcome = Outcome.of(steps, began, killed, schedule.mtbf, job.gpus)
    stall = None if name == "torchft" else _stall(job, killed)
    return Run(schedule, victim, outcome, stall, sent / sum(s.ended > began for s in steps), steps)


def _stall(job: Strategy, killed: float) -> float:
    notes = [note for note in job.notes("microbatch") if note["rank"] == 0]
    old = {(note["pid"], note["model"]) for note in notes if note["time"] < killed}
    return next(n["time"] for n in notes if (n["pid"], n["model"]) not in old) - killed


def compare(
    directory: Path, workload: Workload, names: Sequence[str], mtbf: float, rounds: int
) -> dict[str, list[Run]]:
    """In each round, every strategy loses the same rank at the same time, and for as long.

    Rounds run in opposite orders, so that drift cancels, and neighbours share a launch.
    """
    schedule = _calibrate(directory, workload, mtbf, saves="restart" in names)
    names = sorted(names, key=lambda name: name == "restart")  # whose launch is the slowest
    order = [(name, i) for i in range(rounds) for name in (names[::-1] if i % 2 else names)]
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for name, periods in groupby(order, key=lambda pair: pair[0]):
        here = directory / f"{name}{len(runs[name])}"
        with strategies.start(name, here, workload, schedule.save_interval) as job:
            for _, index in periods:
                # The first victim reads its replica's data, so another rank must take that over.
                victim = (workload.tp + index * (workload.tp + 1)) % workload.ranks
                runs[name].append(_one_period(job, name, schedule, victim, (index + 0.5) / rounds))
    return runs


def describe(runs: Sequence[Run]) -> str:
    outcomes = [run.outcome for run in runs]
    paces = {"whole": [o.up for o in outcomes], "after the fault": [o.down for o in outcomes]}
    steps = "; ".join(
        f"{name} {pace[0].samples} samples in {mean(p.wall for p in pace):.2f} s, "
        f"busiest {mean(p.busiest for p in pace):.3f} CPU s"
        for name, pace in paces.items()
    )
    return f"{outcomes[0].gpus} GPUs; {steps}; {mean(r.bytes_a_step for r in runs) / 1e6:.0f} MB"
