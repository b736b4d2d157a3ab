"""Decides, once every rank has stopped or been given up on, whose fault an interruption was.

Waiting until then is what keeps blame off healthy ranks: they stop when told to, and the errors
that they saw are explained by the culprit.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from megatron_ntp.layout.placement import Layout, world_of
from megatron_ntp.protocol.wire import Message

RETRIES = 3
"""Interruptions of one step that look like the job's own doing, before the job is ended."""


@dataclass
class Incident:
    """What is known about one interruption."""

    began: float
    planned: bool = False
    has_culprit: bool = False
    """A rank has died or been evicted, which accounts for the errors of the others."""
    crashes: list[str] = field(default_factory=list)
    """Deaths that a bug could cause as well as a GPU: any but by SIGKILL or SIGTERM."""
    troubles: list[Message] = field(default_factory=list)
    stuck: set[int] = field(default_factory=set)

    def of_kind(self, kind: str) -> list[Message]:
        return [trouble for trouble in self.troubles if trouble["kind"] == kind]

    def could_have_caused(self, kind: str) -> bool:
        """A rank can get garbage from a peer's abort before it hears of the stop itself."""
        return kind == "error" or (kind == "nan" and not self.of_kind("nan"))


@dataclass
class Verdict:
    blamed: dict[int, str] = field(default_factory=dict)
    respawned: set[int] = field(default_factory=set)
    """Blameless, but their processes are of no more use."""
    fatal: Message | None = None


def _teams_of(ranks: set[int], layout: Layout) -> set[int]:
    teams = [set(world_of(team)) for team in layout.teams]
    return {rank for team in teams if team & ranks for rank in team}


class Judge:
    def __init__(self, neighbours: Callable[[int], set[int]]) -> None:
        """`neighbours(rank)` gives the live ranks that one bad GPU could keep from connecting."""
        self._neighbours = neighbours
        self.newcomers: set[int] = set()
        """Ranks that have returned, until a step counts that they took part in."""
        self.too_big: set[int] = set()
        """Ranks of guests that ran out of memory. They sit out until some rank returns."""
        self.benched: set[int] = set()
        """Replicas that computed a NaN, while the others replay that step."""
        self._suspects: set[int] = set()
        self._nan_strikes: Counter[int] = Counter()
        self._attempts = 0

    def decide(self, incident: Incident, layout: Layout | None) -> Verdict:
        poisoned = {t["rank"]: t["text"] for t in incident.of_kind("device")}
        useless = poisoned | dict.fromkeys(sorted(incident.stuck), "stopped making progress")
        verdict = Verdict(respawned=set(useless))
        if incident.crashes or (poisoned and not incident.has_culprit):
            self._attempts += 1
            if self._attempts >= RETRIES:
                cause = [*incident.crashes, *poisoned.values()][0]
                return Verdict(fatal={"text": f"one step failed on {RETRIES} GPUs: {cause}"})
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
        out_of_memory, not_finite = incident.of_kind("memory"), incident.of_kind("nan")
        short_of_memory = {trouble["rank"] for trouble in out_of_memory}
        if errors := incident.of_kind("error"):
            verdict.fatal = errors[0]
        elif short_of_memory & set(layout.healthy_ranks):
            verdict.fatal = out_of_memory[0]
        elif out_of_memory:
            self.too_big |= _teams_of(short_of_memory, layout)
        elif not_finite and self._suspects:
            verdict.fatal = not_finite[0]
        elif not_finite:
            self._suspects = {trouble["rank"] for trouble in not_finite}
            self.benched = _teams_of(self._suspects, layout)
        elif not (incident.planned or incident.of_kind("mirror")):
            # In a planned stop, a rank may see its peers hang up before it hears of the stop.
            self._explain_lost_contact(incident.troubles, set(layout.active_ranks), verdict)

    def _explain_lost_contact(
        self, troubles: list[Message], active: set[int], verdict: Verdict
    ) -> None:
        """Try again; then with new processes where it failed first; then without those."""
        first_to_fail = self._neighbours(troubles[0]["rank"]) if troubles else set()
        self._attempts += 1
        untried = self.newcomers & active
        if culprits := untried & first_to_fail or untried:
            verdict.blamed = dict.fromkeys(sorted(culprits), "could not rejoin its peers")
            self.newcomers, self._attempts = self.newcomers - culprits, 0
        elif self._attempts >= RETRIES:
            stalled = {"text": "no rank makes progress, and none is to blame"}
            verdict.fatal = troubles[0] if troubles else stalled
        elif self._attempts > 1:
            verdict.respawned = first_to_fail

    def step_counted(self, missing: Collection[int]) -> dict[int, str]:
        """Clear suspicions. Returns the ranks to blame for a NaN that the replay did not have."""
        suspects = self._suspects if self.benched else set()
        self._attempts, self._suspects, self.benched = 0, set(), set()
        self.newcomers.intersection_update(missing)
        # A whole TP group sees one GPU's NaN, so a group gets a second chance.
        self._nan_strikes.update(suspects)
        return {
            rank: "computed a NaN in a step that was finite on other GPUs"
            for rank in sorted(suspects)
            if len(suspects) == 1 or self._nan_strikes[rank] > 1
        }
