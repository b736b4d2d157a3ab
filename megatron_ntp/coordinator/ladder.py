"""What to try when healthy ranks raise an error that may be NTP's own, and not the script's.

That is an error in a recovery, or beside degraded teams. Any other ends the job, as in stock.
"""

from megatron_ntp.layout.placement import Layout
from megatron_ntp.protocol.messages import ErrorReport, Ladder, Marks, Rung

EXPLANATIONS: dict[Rung, str] = {
    "rebuild": "with all teams built anew",
    "drop": "without the degraded teams",
    "respawn": "with a new process for the rank that failed",
    "checkpoint": "from the last checkpoint",
}
"""In the order in which they are tried."""


def next_rung(
    marks: Marks, error: ErrorReport, layout: Layout, step: int, in_recovery: bool
) -> Rung | None:
    """None once all that could help has been tried. Each rung is taken at most once for a step."""
    if marks.ladder is None:
        rungs: list[Rung] = list(EXPLANATIONS) if in_recovery else ["drop"]
        marks.ladder = Ladder(step, rungs, error.text, error.details)
    while marks.ladder.rungs:
        rung = marks.ladder.rungs.pop(0)
        if rung == "drop" and not layout.degraded:
            continue
        if rung == "checkpoint" and not marks.has_trained:
            continue
        return rung
    return None


def step_counted(marks: Marks, step: int) -> None:
    if marks.ladder and step >= marks.ladder.step:
        marks.ladder = None
