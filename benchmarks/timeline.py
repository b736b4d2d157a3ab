"""From the steps of a job that lost a GPU and got it back, to time lost and goodput."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from statistics import median
from typing import Any, NamedTuple, Self

DOWN_SHARE = 0.5
"""Of the time between two faults, that for which the GPU is gone."""


class Step(NamedTuple):
    number: int
    ended: float
    wall: float
    """Since the step before it ended."""
    samples: int
    busiest: float | None
    """The most CPU seconds that a rank spent from this step's start to the next one's."""
    is_first: bool
    """Of its layout, or of its processes."""
    touches_save: bool


def steps_from(notes: Any) -> list[Step]:
    starts: dict[tuple[int, int, int], float] = {}
    for note in notes("microbatch"):
        starts.setdefault((note["pid"], note["model"], note["step"]), note["cpu"])
    busiest: dict[int, float] = {}
    for (pid, model, step), cpu in starts.items():
        if (following := starts.get((pid, model, step + 1))) is not None:
            busiest[step] = max(busiest.get(step, 0), following - cpu)
    saved = {note["step"] for note in notes("save")}
    return [
        Step(
            now["step"],
            now["time"],
            now["time"] - before["time"],
            now["samples"],
            busiest.get(now["step"]),
            now["is_first"],
            bool(saved & {now["step"] - 1, now["step"]}),
        )
        for before, now in pairwise(notes("step"))
    ]


@dataclass(frozen=True)
class Pace:
    """An ordinary step of one layout."""

    samples: int
    wall: float
    busiest: float

    @classmethod
    def of(cls, steps: Sequence[Step]) -> Self:
        usual = [step for step in steps if step.busiest and not step.is_first]
        if not usual:
            raise ValueError("a layout lasted too few steps to be timed: raise --mtbf")
        usual = [step for step in usual if not step.touches_save] or usual
        walls, cpu = [step.wall for step in usual], [step.busiest for step in usual]
        return cls(usual[0].samples, median(walls), median(cpu))


@dataclass(frozen=True)
class Outcome:
    """Of one period of the schedule."""

    gpus: int
    seconds: float
    samples: int
    up: Pace
    down: Pace
    lost_to_fault: float
    """By how much the first new step after the kill was late: the stall, and all work redone."""
    lost_to_return: float

    @classmethod
    def of(cls, steps: Sequence[Step], began: float, killed: float, mtbf: float, gpus: int) -> Self:
        """The period runs from a step's end to the first end of a new step `mtbf` later."""
        start = [step for step in steps if step.ended <= began][-1]
        resumed = next(i for i, s in enumerate(steps) if s.is_first and s.ended > killed)
        before, after = steps[:resumed], steps[resumed:]
        new = [step for step in after if step.number > before[-1].number]
        end = next(step for step in new if step.ended >= began + mtbf)
        changes = [i for i, step in enumerate(after) if i and step.is_first]
        returned = changes[0] if changes else len(after)
        since_start = [step for step in before if step.ended >= start.ended]
        up, down = Pace.of([*since_start, *after[returned:]]), Pace.of(after[:returned])
        by_samples = {down.samples: down.wall, up.samples: up.wall}
        kept = {s.number: s.samples for s in steps if start.number < s.number <= end.number}
        return cls(
            gpus,
            end.ended - start.ended,
            sum(kept.values()),
            up,
            down,
            new[0].ended - before[-1].ended - down.wall,
            sum(after[i].wall - by_samples[after[i].samples] for i in changes),
        )

    def goodput(self, stock: Pace, stock_gpus: int) -> float:
        """Samples kept for each GPU-second held, over those of a stock job without faults."""
        return self.samples / self.seconds / self.gpus / (stock.samples / stock.wall / stock_gpus)

    def goodput_with_own_cores(
        self, stock: Pace, stock_gpus: int, mtbf: float, saving_share: float = 0.0
    ) -> float:
        """Derived: a step lasts its busiest rank's CPU seconds, and the stalls stay as they are."""
        down_seconds = max(DOWN_SHARE * mtbf - self.lost_to_fault, 0)
        up_seconds = max(mtbf - self.lost_to_fault - self.lost_to_return - down_seconds, 0)
        samples = sum(
            seconds * pace.samples / pace.busiest
            for seconds, pace in ((down_seconds, self.down), (up_seconds, self.up))
        )
        rate = samples * (1 - saving_share) / mtbf / self.gpus
        return rate / (stock.samples / stock.busiest / stock_gpus)


def best_interval(save_seconds: float, mtbf: float) -> float:
    """Seconds of training between checkpoints: Young's optimum, with Daly's correction."""
    return sqrt(2 * save_seconds * mtbf) - save_seconds if save_seconds < mtbf / 2 else mtbf
