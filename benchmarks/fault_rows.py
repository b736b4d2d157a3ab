"""The table's rows for runs of the fault schedule."""

from dataclasses import replace
from statistics import mean

from benchmarks.figures import Row, ratios
from benchmarks.schedule import Run, describe
from benchmarks.timeline import best_interval

LOST_TARGET = 1 / 20
HOUR = 3600.0


def _seconds(ours: list[float], theirs: list[float]) -> str:
    return f"{mean(ours):.2f} s against {mean(theirs):.1f} s"


def _saving_share(run: Run) -> float:
    schedule = run.schedule
    cycle = schedule.save_interval * schedule.stock.wall + schedule.save_seconds
    return schedule.save_seconds / cycle


def _restart_loses(run: Run, mtbf: float) -> float:
    return run.stall + best_interval(run.schedule.save_seconds, mtbf) / 2


def time_lost(ntp: list[Run], restart: list[Run]) -> list[Row]:
    def row(what: str, ours: list[float], theirs: list[float], **options: object) -> Row:
        beside = _seconds(ours, theirs)
        return Row(f"NTP / restart: {what}", ratios(ours, theirs), beside=beside, **options)

    lost, theirs = ([run.outcome.lost_to_fault for run in runs] for runs in (ntp, restart))
    both = [run.outcome.lost_to_fault + run.outcome.lost_to_return for run in ntp]
    saves = [r.outcome.lost_to_fault + _saving_share(r) * _training(r) for r in restart]
    stalls = ([run.stall for run in runs] for runs in (ntp, restart))
    schedule = restart[0].schedule
    first = row("time lost to a fault, work redone included", lost, theirs, at_most=LOST_TARGET)
    interval = f"; a save of {schedule.save_seconds:.2f} s every {schedule.save_interval} steps"
    return [
        replace(first, beside=first.beside + interval),
        row("the stall alone", *stalls, at_most=LOST_TARGET),
        row("with NTP's regrowth, and restart's saves", both, saves, at_most=LOST_TARGET),
        row(
            "time lost, at a fault an hour",
            lost,
            [_restart_loses(run, HOUR) for run in restart],
            at_most=LOST_TARGET,
            kind="derived",
        ),
    ]


def _training(run: Run) -> float:
    return max(run.schedule.mtbf - run.stall, 0)


def goodput(runs: dict[str, list[Run]], gpus: int) -> list[Row]:
    def by_wall_clock(name: str, run: Run) -> float:
        return run.outcome.goodput(run.schedule.stock, gpus)

    def with_own_cores(name: str, run: Run) -> float:
        share = _saving_share(run) if name == "restart" else 0.0
        stock, mtbf = run.schedule.stock, run.schedule.mtbf
        return run.outcome.goodput_with_own_cores(stock, gpus, mtbf, share)

    def hourly(name: str, run: Run) -> float:
        outcome, share, save = run.outcome, 0.0, run.schedule.save_seconds
        if name == "restart":
            outcome = replace(outcome, lost_to_fault=_restart_loses(run, HOUR))
            share = save / (best_interval(save, HOUR) + save)
        return outcome.goodput_with_own_cores(run.schedule.stock, gpus, HOUR, share)

    share = runs["ntp"][0].schedule.product_share
    rows = [Row("stock: matrix products / ranks' CPU", [share])]
    rows += [
        Row(f"goodput: {name}", [by_wall_clock(name, run) for run in own], beside=describe(own))
        for name, own in runs.items()
    ]
    for what, kind, measure in (
        ("by wall clock", "measured", by_wall_clock),
        ("a core for each rank", "derived", with_own_cores),
        ("a core for each rank, a fault an hour", "derived", hourly),
    ):
        values = {name: [measure(name, run) for run in own] for name, own in runs.items()}
        ours = values.pop("ntp")
        for name, theirs in values.items():
            # This way up, as a baseline may get nothing done at all.
            rows.append(
                Row(
                    f"goodput, {name} / NTP: {what}",
                    ratios(theirs, ours),
                    at_most=1,
                    kind=kind,
                    beside=f"{mean(theirs):.3f} against {mean(ours):.3f}",
                )
            )
    return rows
