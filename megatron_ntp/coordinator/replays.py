"""Tells a wrong GPU from hard data, by having a *witness* team compute the suspect's samples.

The job goes back to before the step, in the same layout. The witness's pass counts for nothing, and
the step then runs just as it did the first time, so a false alarm leaves no trace in the result.
"""

from collections.abc import Callable

from megatron_ntp.coordinator.outliers import NAN, Outliers, Readings, has_nan
from megatron_ntp.layout.placement import Layout, ranks_in_stage, world_of
from megatron_ntp.protocol.messages import Divergence, ErrorReport, Marks, Outlier, Reading, Replay

MEMORY_SECONDS = 24 * 3600.0
"""For so long a strike counts, and so does a spike that was the data's."""
_SLACK = 5.0
"""A witness of another shape has other shards of the gradient, and repeats some microbatches."""


class Replays:
    """All that outlasts a generation is in `marks`."""

    def __init__(self, marks: Marks, clock: Callable[[], float]) -> None:
        self._marks, self._clock = marks, clock
        self._awaited: set[int] = set()
        self._in_stage: set[int] = set()

    def is_recent(self, moment: float | None) -> bool:
        return moment is not None and self._clock() - moment < MEMORY_SECONDS

    def inspect(self, outliers: Outliers, iteration: int, readings: Readings) -> Outlier | None:
        """A new outlier, if the step has one."""
        marks = self._marks
        if marks.outlier and iteration < marks.outlier.iteration:
            return None
        if marks.outlier:  # it had no witness, so what the step gives this time stands
            marks.cleared, marks.outlier = marks.outlier.iteration, None
        is_nan = has_nan(readings)
        if iteration == marks.cleared:
            pass
        elif is_nan:
            found = outliers.find_nan(iteration, readings)
            marks.outlier = found if found.samples or not marks.is_nan else None
        else:
            ratio, seen_at = marks.innocent_ratio
            marks.outlier = outliers.find_spike(
                iteration, readings, ratio * self.is_recent(seen_at)
            )
        marks.is_nan = is_nan and not marks.outlier
        return marks.outlier

    def suspect(self, errors: list[ErrorReport], step: int, layout: Layout) -> Outlier | Divergence:
        """For ranks that have raised an error at a NaN."""
        marks, first = self._marks, errors[0]
        iteration, samples = first.in_step or (step, None)
        if iteration == marks.cleared or (marks.outlier and marks.outlier.iteration == iteration):
            marks.outlier = None
            return Divergence(iteration, first.text, first.details)
        marks.outlier = outlier = Outlier(iteration, sorted({each.rank for each in errors}), NAN)
        for team in map(set, map(world_of, layout.teams)):
            if team.issuperset(outlier.ranks):
                outlier.team, outlier.samples = team, samples
        return outlier

    def plan(self, layout: Layout) -> Replay | None:
        """For a generation that begins."""
        outlier, self._awaited = self._marks.outlier, set()
        if not (outlier and outlier.samples):
            return None
        for number, team in enumerate(layout.teams):
            if outlier.team.isdisjoint(world_of(team)):
                self._awaited, self._in_stage = set(world_of(team)), set(world_of(team))
                if outlier.stage is not None and not layout.builds[number].chunks:
                    self._in_stage = set(ranks_in_stage(team, min(outlier.stage, len(team[0]) - 1)))
                return Replay(outlier.iteration, outlier.samples, number)
        return None

    def hear(self, reading: Reading) -> dict[int, str]:
        """From a witness. Returns the ranks to blame."""
        marks = self._marks
        if not (outlier := marks.outlier) or reading.rank not in self._awaited:
            return {}
        self._awaited.remove(reading.rank)
        if self._recurs(outlier, reading):
            marks.cleared, marks.outlier = outlier.iteration, None
            if outlier.norm and outlier.loss is None:
                marks.innocent_ratio = outlier.norm / outlier.usual_norm, self._clock()
        elif not self._awaited:
            marks.outlier = None
            return self._strike(outlier)
        return {}

    def _recurs(self, outlier: Outlier, reading: Reading) -> bool:
        if reading.rejected == "own NaN":
            return True
        if outlier.norm is None or reading.rank not in self._in_stage:
            return False
        if outlier.loss is not None:
            return (reading.loss or 0.0) > outlier.loss / 2
        return (reading.norm or 0.0) > outlier.norm / _SLACK

    def _strike(self, outlier: Outlier) -> dict[int, str]:
        """One GPU's error can reach its whole TP group, so a group gets a second chance."""
        before = {rank: at for rank, at in self._marks.strikes.items() if self.is_recent(at)}
        self._marks.strikes = before | dict.fromkeys(outlier.ranks, self._clock())
        if outlier.norm is None:
            suspects, cause = (
                outlier.ranks,
                "computed a NaN in a step that was finite on other GPUs",
            )
        else:
            suspects, cause = outlier.ranks[:1], "computed other numbers than other GPUs did"
        return {rank: cause for rank in suspects if len(outlier.ranks) == 1 or rank in before}
