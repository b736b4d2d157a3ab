"""Gives every second of a job's wall time one cause, in one pass over its events."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from megatron_ntp.events.log import Event

CAUSES = (
    "productive",
    "startup",
    "detection",
    "reconfiguration",
    "repeated_steps",
    "degraded",
    "stragglers",
    "checkpoints",
    "evaluation",
    "between_launches",
    "other",
)
# Where claims on a moment between steps overlap, the first of these has it.
_PRECEDENCE = (
    "checkpoints",
    "evaluation",
    "detection",
    "repeated_steps",
    "reconfiguration",
    "startup",
    "other",
)


class _Claim(NamedTuple):
    start: float
    end: float
    """Infinity for a claim that lasts until the next step."""
    cause: str


@dataclass(slots=True)
class _Steps:
    seconds: float = 0.0
    samples: int = 0
    gpu_share_seconds: float = 0.0
    """The time, weighted by the share of GPUs that trained."""


class TimeLedger:
    """Steps carve up the clock, and other events claim the gaps between them.

    A step's line is written only once it commits, so claims may arrive before earlier steps do.
    """

    def __init__(self) -> None:
        self.started: float | None = None
        self.latest = 0.0
        self.state = "starting"
        self.iteration = 0
        self.step_samples = 0
        self.tp = 0
        self.tp_sizes: list[int] = []
        self.missing_ranks: set[int] = set()
        self.seq_length: int | None = None
        self.faults = 0
        self.reconfigurations = 0
        self._cursor = 0.0
        self._claims: list[_Claim] = []
        self._seconds = dict.fromkeys(CAUSES, 0.0)
        # Keyed by the cause that is charged for what they take beyond the healthy pace.
        self._steps = {
            c: _Steps() for c in ("productive", "degraded", "startup", "reconfiguration")
        }
        self._warming_up: str | None = "startup"
        self._layout_since = -math.inf
        self._furthest = 0
        self._consumed: int | None = None
        self._gpu_share = 1.0

    def observe(self, event: Event) -> None:
        kind, now = event["event"], event["time"]
        if self.started is None:
            began = event.get("started") or now - (event.get("seconds") or 0)
            self.started = self._cursor = self.latest = event.get("launched") or began
            self._claims.append(_Claim(-math.inf, math.inf, "startup"))
        if kind == "step":
            self._step(event, now)
        elif kind == "job_started":
            self._launch(event.get("launched") or now)
        elif kind == "configured":
            self.tp, self.seq_length = event["tp"], event.get("seq_length")
            self._layout(event)
        elif kind == "log_continued":
            self._go_on(event)
        elif kind == "slow":
            self._charge_stragglers(event["seconds"])
        elif kind in ("checkpoint", "evaluation"):
            cause = "checkpoints" if kind == "checkpoint" else kind
            self._claims.append(_Claim(now - event["seconds"], now, cause))
        elif kind == "fault":
            self._fault(event, now)
        elif kind == "reconfigured":
            self.reconfigurations += 1
            self._claims.append(_Claim(now - event["seconds"], now, "reconfiguration"))
            self._warming_up = self._warming_up or "reconfiguration"
            self.state, self._layout_since = "running", now
            self._layout(event)
        elif kind == "drained":
            self.missing_ranks.update(event["ranks"])
        elif kind in ("returned", "released"):  # which need not change the layout
            self.missing_ranks.difference_update(event["ranks"])
        elif kind in ("finished", "failed"):
            self.state = kind
        if now > self.latest:
            self.latest = now

    def _layout(self, event: Event) -> None:
        self.tp_sizes = sizes = event["tp_sizes"]
        self.tp = max(self.tp, *sizes, 1)
        self._gpu_share = sum(sizes) / (self.tp * len(sizes)) if sizes else 1.0
        if "missing_ranks" in event:
            self.missing_ranks = set(event["missing_ranks"])
        elif self._gpu_share == 1:
            self.missing_ranks = set()

    def _go_on(self, event: Event) -> None:
        if not self.tp and event["state"] != "starting":  # this file has not the job's start
            self._claims, self._warming_up, self.state = [], None, event["state"]
            self.iteration = self._furthest = event["iteration"]
        self.tp, self.seq_length = event["tp"], event["seq_length"]
        self._layout(event)

    def _charge_stragglers(self, seconds: float) -> None:
        """That time is in steps that have been counted."""
        for steps in (self._steps["productive"], self._steps["degraded"]):
            part = min(seconds, steps.seconds)
            steps.gpu_share_seconds *= 1 - part / (steps.seconds or 1)
            steps.seconds, seconds = steps.seconds - part, seconds - part
            self._seconds["stragglers"] += part

    def _launch(self, launched: float) -> None:
        self._close_gap(self.latest)
        self._seconds["between_launches"] += max(0, launched - self._cursor)
        self._cursor = max(self._cursor, launched)
        self._claims = [_Claim(-math.inf, math.inf, "startup")]
        self.state = "starting"
        self._warming_up = "startup"

    def _fault(self, event: Event, now: float) -> None:
        self.faults += 1
        self.missing_ranks.update(event["ranks"])
        struck = now - (event.get("detection_seconds") or 0)
        self._claims.append(_Claim(struck, now, "detection"))
        if self.state == "running":
            undone_since = max(self._cursor, self._layout_since)
            self._claims.append(_Claim(undone_since, struck, "repeated_steps"))
            self.state = "recovering"
        self._claims.append(_Claim(now, math.inf, "reconfiguration"))

    def _step(self, event: Event, now: float) -> None:
        start = event.get("started") or now - event["seconds"]
        end = start + event["seconds"]
        if self._claims:
            self._close_gap(start)
        if start > self._cursor:
            self._seconds["other"] += start - self._cursor
            self._cursor = start
        seconds = 0.0
        if end > self._cursor:
            seconds, self._cursor = end - self._cursor, end

        iteration, consumed = event["iteration"], event["consumed_samples"]
        samples = event.get("samples")
        if samples is None:
            follows = self._consumed is not None and iteration == self.iteration + 1
            samples = consumed - self._consumed if follows else consumed // max(iteration, 1)
        self.iteration, self.step_samples, self._consumed = iteration, samples, consumed
        if event["tp_sizes"] != self.tp_sizes:
            self._layout(event)
        if self.state == "starting" or not self._claims:
            self.state = "running"

        if iteration <= self._furthest:
            self._seconds["repeated_steps"] += seconds
        else:
            self._furthest = iteration
            cause = "degraded" if self._gpu_share < 1 else self._warming_up or "productive"
            steps = self._steps[cause]
            steps.seconds += seconds
            steps.samples += samples
            steps.gpu_share_seconds += seconds * self._gpu_share
        self._warming_up = None

    def _divide_gap(self, until: float, seconds: dict[str, float]) -> None:
        edges = {edge for claim in self._claims for edge in claim[:2]}
        inside = sorted(edge for edge in edges if self._cursor < edge < until)
        for start, end in pairwise([self._cursor, *inside, max(until, self._cursor)]):
            causes = [c.cause for c in self._claims if c.start <= start and end <= c.end]
            seconds[min(causes, key=_PRECEDENCE.index, default="other")] += end - start

    def _close_gap(self, until: float) -> None:
        self._divide_gap(until, self._seconds)
        self._cursor = max(self._cursor, until)
        self._claims = [
            c for c in self._claims if (c.start if c.end == math.inf else c.end) > until
        ]

    @property
    def wall_seconds(self) -> float:
        return 0.0 if self.started is None else max(self.latest, self._cursor) - self.started

    @property
    def stepping_share(self) -> float:
        """Of undisturbed running, the part inside steps. The rest is logging between them."""
        stepping = sum(steps.seconds for steps in self._steps.values())
        return stepping / (stepping + self._seconds["other"]) if stepping else 1.0

    @property
    def committed_samples(self) -> int:
        return sum(steps.samples for steps in self._steps.values())

    def seconds(self) -> dict[str, float]:
        """The wall time so far, by cause."""
        seconds = dict(self._seconds)
        self._divide_gap(self.latest, seconds)
        healthy = self._steps["productive"]
        for cause, steps in self._steps.items():
            # Until a healthy step has set the pace, the share of GPUs at work stands in for it.
            useful = steps.gpu_share_seconds
            if healthy.samples:
                useful = min(steps.seconds, steps.samples * healthy.seconds / healthy.samples)
            seconds["productive"] += useful
            seconds[cause] += steps.seconds - useful
        return seconds

    def summary(self) -> dict[str, Any]:
        seconds, wall = self.seconds(), self.wall_seconds
        stepping = seconds["productive"] + seconds["degraded"] + seconds["stragglers"]
        return {
            "state": self.state,
            "goodput": min(1.0, seconds["productive"] / wall) if wall else 0.0,
            "time_goodput": min(1.0, stepping / wall) if wall else 0.0,
            "wall_seconds": wall,
            "seconds": seconds,
            "iteration": self.iteration,
            "committed_samples": self.committed_samples,
            "committed_tokens": self.seq_length and self.committed_samples * self.seq_length,
            "faults": self.faults,
            "reconfigurations": self.reconfigurations,
        }
