"""Finds a team whose numbers stand out from the other teams', in one step's readings."""

import statistics
from collections.abc import Mapping

from megatron_ntp.layout.placement import Layout, ranks_in_stage, world_of
from megatron_ntp.protocol.messages import Outlier, Reading

FAR_OUT = 10.0
"""Times the usual replica's gradient norm. Megatron's own check has the same factor."""
NAN = "they computed a NaN"

type Readings = Mapping[int, Reading]


def has_nan(readings: Readings) -> bool:
    return any(each.rejected in ("own NaN", "shared NaN") for each in readings.values())


class Outliers:
    """For one layout."""

    def __init__(self, layout: Layout) -> None:
        self._teams = [world_of(team) for team in layout.teams]
        self._stages = [[ranks_in_stage(t, s) for s in range(len(t[0]))] for t in layout.teams]
        is_alike = [build.chunks == layout.healthy_build.chunks for build in layout.builds]
        self._groups: dict[int | None, list[list[int]]] = {
            stage: [
                own[stage] if alike else []
                for own, alike in zip(self._stages, is_alike, strict=True)
            ]
            for stage in reversed(range(len(layout.healthy[0])))
        }
        """Each team's ranks in a stage, from the last. Teams of two cuts are compared whole."""
        self._groups |= {} if all(is_alike) else {None: self._teams}
        self._last: tuple[int, int] | None = None
        """A step whose outlier was let pass, and its team."""

    def _peaks(self, stage: int | None, readings: Readings) -> dict[int, float]:
        """The largest norm in each team that has one."""
        peaks = {}
        for team, ranks in enumerate(self._groups[stage]):
            norms = [readings[rank].norm or 0.0 for rank in ranks if rank in readings]
            if peak := max(norms, default=0.0):
                peaks[team] = peak
        return peaks

    def _in_team(self, team: int, outlier: Outlier, readings: Readings) -> Outlier:
        outlier.team, outlier.samples = (
            set(self._teams[team]),
            readings[self._teams[team][0]].samples,
        )
        return outlier

    def find_nan(self, iteration: int, readings: Readings) -> Outlier:
        """In readings that have one."""
        own = {rank for rank, each in readings.items() if each.rejected == "own NaN"}
        teams = [team for team, ranks in enumerate(self._teams) if own.intersection(ranks)]
        if len(teams) != 1 or readings.keys() <= set(self._teams[teams[0]]):
            return Outlier(iteration, sorted(own), NAN)
        # From the last stage, as wrong gradients flow back into the earlier ones.
        stages = map(own.intersection, reversed(self._stages[teams[0]]))
        ranks = sorted(next(filter(None, stages)))
        return self._in_team(teams[0], Outlier(iteration, ranks, NAN), readings)

    def find_spike(self, iteration: int, readings: Readings, innocent: float) -> Outlier | None:
        """`innocent` is how far out the data alone is known to take a team."""
        for stage in self._groups:
            if len(peaks := self._peaks(stage, readings)) < 2:
                continue
            usual, groups = statistics.median_low(peaks.values()), self._groups[stage]
            team = max(peaks, key=peaks.__getitem__)
            ranks = [r for r in groups[team] if (readings[r].norm or 0.0) > FAR_OUT * usual]
            if ranks and not self._is_worth_a_replay(
                iteration, team, peaks[team] / usual, innocent
            ):
                return None
            if not ranks:
                rejected = {t: [r for r in groups[t] if readings[r].rejected] for t in peaks}
                if len(teams := [t for t in rejected if rejected[t]]) != 1:
                    continue  # what several replicas see is no one GPU's doing
                ranks = rejected[team := teams[0]]
            ranks.sort(key=lambda rank: -(readings[rank].norm or 0.0))
            cause = f"their gradients are {peaks[team] / usual:.3g} times the other replicas'"
            outlier = Outlier(iteration, ranks, cause, stage=stage, norm=peaks[team])
            outlier.usual_norm = usual
            if readings[ranks[0]].rejected == "loss":
                outlier.loss, outlier.cause = readings[ranks[0]].loss, "their loss is spiky"
            return self._in_team(team, outlier, readings)
        return None

    def _is_worth_a_replay(self, iteration: int, team: int, ratio: float, innocent: float) -> bool:
        """Spiky data would cost a stall each time. A GPU that is wrong stays wrong."""
        last, self._last = self._last, (iteration, team)
        return ratio > 2 * innocent or last == (iteration - 1, team)
