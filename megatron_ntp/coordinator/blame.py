"""Decides, once every rank has stopped or been given up on, whose fault an interruption was.

Waiting until then is what keeps blame off healthy ranks: they stop when told to, and the errors
that they saw are explained by the culprit.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_ntp.coordinator import ladder
from megatron_ntp.layout.placement import Layout, Team, world_of
from megatron_ntp.protocol.messages import ErrorKind, ErrorReport, Marks, Rung, Trouble

RETRIES = 3
"""Interruptions of one step that look like the job's own doing, before the job is ended."""
_ABOUT_A_PEER = re.compile("peer GPU|NVLink")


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
    excused: set[int] = field(default_factory=set)
    """Ranks that were held up by storage, or together with most teams."""
    unwound: set[int] = field(default_factory=set)
    troubles: dict[int, Trouble] = field(default_factory=dict)
    is_overrun: bool = False
    """It began with a deadline that passed."""

    def of_kind(self, kind: ErrorKind) -> list[ErrorReport]:
        return [report for report in self.errors if report.kind == kind]

    def forget(self, ranks: set[int]) -> None:
        """They have been dealt with."""
        self.stuck -= ranks
        self.errors = [report for report in self.errors if report.rank not in ranks]
        self.troubles = {rank: each for rank, each in self.troubles.items() if rank not in ranks}

    def may_be_a_links_doing(self) -> bool:
        if self.has_culprit or self.stuck or self.excused or self.planned:
            return False
        kinds = {report.kind for report in self.errors}
        return kinds <= {"communication", "link"} and (bool(kinds) or self.is_overrun)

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
    not_finite: list[ErrorReport] = field(default_factory=list)
    """What nothing else explains."""
    fatal: ErrorReport | Fatal | None = None


def is_widespread(ranks: set[int], layout: Layout) -> bool:
    """What strikes most teams at once, or most of the only one, is no GPU's fault."""
    units = [world_of(team) for team in layout.teams]
    units = units if len(units) > 1 else [[rank] for rank in units[0]]
    struck = sum(not ranks.isdisjoint(unit) for unit in units)
    return struck > max(1, len(units) / 2)


def _culprits(incident: Incident, poisoned: dict[int, str], strands_peers: bool) -> list[int]:
    """Where NVML has nothing against any GPU."""
    stuck = incident.stuck - incident.excused - poisoned.keys()
    in_their_step = stuck - incident.unwound  # an abort may wait for such a rank on its node
    if poisoned and not (strands_peers and len(in_their_step) == 1):
        return [min(poisoned, key=lambda rank: bool(_ABOUT_A_PEER.search(poisoned[rank])))]
    return sorted(in_their_step or stuck)


class Judge:
    """All that it remembers is in `marks`, so a successor's judge goes on where this one was."""

    def __init__(self, marks: Marks, neighbours: Callable[[int], set[int]]) -> None:
        """`neighbours(rank)` gives the live ranks that one bad GPU could keep from connecting."""
        self._marks, self._neighbours = marks, neighbours

    def decide(self, incident: Incident, layout: Layout | None, strands_peers: bool) -> Verdict:
        """`strands_peers` is for a job whose kernels trap when a peer keeps them waiting."""
        poisoned = {report.rank: report.text for report in incident.of_kind("device")}
        useless = poisoned | dict.fromkeys(sorted(incident.stuck), "stopped making progress")
        verdict = Verdict(respawned=set(useless))
        if incident.crashes or (poisoned and not incident.has_culprit):
            self._marks.attempts += 1
            if self._marks.attempts >= RETRIES:
                cause = [*incident.crashes, *poisoned.values()][0]
                return Verdict(fatal=Fatal(f"one step failed on {RETRIES} GPUs: {cause}"))
        # Sticky errors surface at each process's next CUDA call, so their order says little.
        verdict.blamed = {r: each.cause for r, each in incident.troubles.items() if poisoned}
        if not (verdict.blamed or incident.has_culprit):
            verdict.blamed = {r: useless[r] for r in _culprits(incident, poisoned, strands_peers)}
        if verdict.blamed or incident.has_culprit:
            verdict.respawned -= verdict.blamed.keys()
        elif useless:
            self._marks.attempts += 1
            if self._marks.attempts >= RETRIES:
                return Verdict(fatal=Fatal("the job keeps waiting, probably for a file system"))
        elif layout is not None:
            self._explain_errors(incident, layout, verdict)
        return verdict

    def _explain_errors(self, incident: Incident, layout: Layout, verdict: Verdict) -> None:
        if errors := incident.of_kind("error") + incident.of_kind("memory"):
            self._survive(errors, incident, layout, verdict)
        elif not_finite := incident.of_kind("nan"):
            verdict.not_finite = not_finite
        elif incident.excused and not incident.errors:
            pass  # they have all come back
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

    def step_counted(self, missing: Collection[int]) -> None:
        self._marks.attempts = 0
        self._marks.newcomers.intersection_update(missing)
