"""Decides, once every rank has stopped or been given up on, whose fault an interruption was.

Waiting until then is what keeps blame off healthy ranks: they stop when told to, and the errors
that they saw are explained by the culprit.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_ntp.coordinator import ladder
from megatron_ntp.layout.placement import Layout, Team, world_of
from megatron_ntp.protocol.messages import ErrorKind, ErrorReport, Marks, Rung

RETRIES = 3
"""Interruptions of one step that look like the job's own doing, before the job is ended."""


@dataclass
class Incident:
    """What is known about one interruption."""

    began: float
    planned: bool = False
    step: int = 0
    """The first that has not counted."""
    in_recovery: bool = False
    """The generation followed another, and no step of it has counted."""
    has_culprit: bool = False
    """A rank has died or been evicted, which accounts for the errors of the others."""
    crashes: list[str] = field(default_factory=list)
    """Deaths that a bug could cause as well as a GPU: any but by SIGKILL or SIGTERM."""
    errors: list[ErrorReport] = field(default_factory=list)
    stuck: set[int] = field(default_factory=set)

    def of_kind(self, kind: ErrorKind) -> list[ErrorReport]:
        return [report for report in self.errors if report.kind == kind]

    def could_have_caused(self, kind: ErrorKind) -> bool:
        """A rank can get garbage from a peer's abort before it hears of the stop itself."""
        return kind == "error" or (kind == "nan" and not self.of_kind("nan"))


class Fatal(NamedTuple):
    text: str
    details: str = ""


@dataclass
class Verdict:
    blamed: dict[int, str] = field(default_factory=dict)
    respawned: set[int] = field(default_factory=set)
    """Blameless, but their processes are of no more use."""
    dropped: dict[Team, str] = field(default_factory=dict)
    """Degraded teams that are to sit out, with the cause."""
    retry: tuple[Rung, str] | None = None
    """What is tried next against an error, and the error."""
    fatal: ErrorReport | Fatal | None = None


def _teams_of(ranks: set[int], layout: Layout) -> set[int]:
    teams = [set(world_of(team)) for team in layout.teams]
    return {rank for team in teams if team & ranks for rank in team}


class Judge:
    """All that it remembers is in `marks`, so a successor's judge goes on where this one was."""

    def __init__(self, marks: Marks, neighbours: Callable[[int], set[int]]) -> None:
        """`neighbours(rank)` gives the live ranks that one bad GPU could keep from connecting."""
        self._marks, self._neighbours = marks, neighbours

    def decide(self, incident: Incident, layout: Layout | None) -> Verdict:
        poisoned = {report.rank: report.text for report in incident.of_kind("device")}
        useless = poisoned | dict.fromkeys(sorted(incident.stuck), "stopped making progress")
        verdict = Verdict(respawned=set(useless))
        if incident.crashes or (poisoned and not incident.has_culprit):
            self._marks.attempts += 1
            if self._marks.attempts >= RETRIES:
                cause = [*incident.crashes, *poisoned.values()][0]
                return Verdict(fatal=Fatal(f"one step failed on {RETRIES} GPUs: {cause}"))
        if incident.has_culprit:
            return verdict
        if useless:
            # A GPU that dies takes its neighbours' contexts with it, but it reports first.
            culprits = list(poisoned)[:1] or list(useless)
            verdict.blamed = {rank: useless[rank] for rank in culprits}
            verdict.respawned -= set(culprits)
        elif layout is not None:
            self._explain_errors(incident, layout, verdict)
        return verdict

    def _explain_errors(self, incident: Incident, layout: Layout, verdict: Verdict) -> None:
        marks = self._marks
        not_finite = incident.of_kind("nan")
        if errors := incident.of_kind("error") + incident.of_kind("memory"):
            self._survive(errors, incident, layout, verdict)
        elif not_finite and marks.suspects:
            verdict.fatal = not_finite[0]
        elif not_finite:
            marks.suspects = {report.rank for report in not_finite}
            marks.benched = _teams_of(marks.suspects, layout)
        elif not (incident.planned or incident.of_kind("mirror") or incident.of_kind("repeat")):
            # In a planned stop, a rank may see its peers hang up before it hears of the stop.
            self._explain_lost_contact(incident.errors, layout, verdict)

    def _survive(
        self, errors: list[ErrorReport], incident: Incident, layout: Layout, verdict: Verdict
    ) -> None:
        """A degraded team's error drops it. A healthy one's may take the ladder's next rung."""
        for team in layout.degraded_teams:
            if own := [error for error in errors if error.rank in world_of(team)]:
                verdict.dropped[team] = own[0].text
        if verdict.dropped:
            return
        error = errors[0]
        rung = ladder.next_rung(self._marks, error, layout, incident.step, incident.in_recovery)
        if rung is None:
            verdict.fatal = error
            return
        verdict.retry = rung, error.text
        if rung == "drop":
            verdict.dropped = dict.fromkeys(layout.degraded_teams, error.text)
        elif rung == "respawn":
            verdict.respawned = {each.rank for each in errors}

    def _explain_lost_contact(
        self, errors: list[ErrorReport], layout: Layout, verdict: Verdict
    ) -> None:
        """Try again; then with new processes where it failed first; then without degraded teams."""
        marks = self._marks
        first_to_fail = self._neighbours(errors[0].rank) if errors else set()
        marks.attempts += 1
        untried = marks.newcomers & set(layout.active_ranks)
        if culprits := untried & first_to_fail or untried:
            verdict.blamed = dict.fromkeys(sorted(culprits), "could not rejoin its peers")
            marks.newcomers, marks.attempts = marks.newcomers - culprits, 0
        elif marks.attempts >= RETRIES:
            cause = errors[0] if errors else Fatal("no rank makes progress, and none is to blame")
            verdict.dropped = dict.fromkeys(layout.degraded_teams, cause.text)
            verdict.fatal = None if verdict.dropped else cause
        elif marks.attempts > 1:
            verdict.respawned = first_to_fail

    def rank_returned(self, rank: int) -> None:
        self._marks.newcomers.add(rank)
        self._marks.dropped.clear()

    def step_counted(self, missing: Collection[int]) -> dict[int, str]:
        """Clear suspicions. Returns the ranks to blame for a NaN that the replay did not have."""
        marks = self._marks
        suspects = marks.suspects if marks.benched else set()
        marks.attempts, marks.suspects, marks.benched = 0, set(), set()
        marks.newcomers.intersection_update(missing)
        # A whole TP group sees one GPU's NaN, so a group gets a second chance.
        for rank in suspects:
            marks.strikes[rank] = marks.strikes.get(rank, 0) + 1
        return {
            rank: "computed a NaN in a step that was finite on other GPUs"
            for rank in sorted(suspects)
            if len(suspects) == 1 or marks.strikes[rank] > 1
        }
