"""A job's history, from an event log that may still be growing."""

from array import array
from pathlib import Path
from typing import NamedTuple

from megatron_ntp.events.goodput import TimeLedger
from megatron_ntp.events.log import Event, locate, replay
from megatron_ntp.events.standing import Standing


class LayoutChange(NamedTuple):
    time: float
    tp_sizes: list[int]
    first_step: int
    """An index into the log's steps."""


class Fault(NamedTuple):
    time: float
    iteration: int
    ranks: list[int]
    hosts: list[str]
    cause: str
    gpus: list[str]


class Reconfiguration(NamedTuple):
    time: float
    iteration: int
    rung: str
    seconds: float
    phases: dict[str, float]


class RunLog:
    """Where the time went, and the series that charts and calibration need."""

    def __init__(self, location: Path) -> None:
        self.path = locate(location)
        self.ledger, self.standing = TimeLedger(), Standing()
        self.step_seconds = array("d")
        self.step_samples = array("d")
        self.iterations, self.losses = array("d"), array("d")
        self.layouts: list[LayoutChange] = []
        self.faults: list[Fault] = []
        self.recoveries: list[Reconfiguration] = []
        """The first release's logs say nothing of them but their seconds, and have none here."""
        self.launches = 0
        self.checkpoints = 0
        replay(self.path, self._record)

    def _record(self, event: Event) -> None:
        ledger, kind = self.ledger, event["event"]
        ledger.observe(event)
        self.standing.observe(event)
        if not self.layouts or ledger.tp_sizes is not self.layouts[-1].tp_sizes:
            self.layouts.append(LayoutChange(event["time"], ledger.tp_sizes, len(self.losses)))
        if kind == "step":
            loss = event.get("loss")
            self.losses.append(float("nan") if loss is None else loss)
            self.iterations.append(ledger.iteration)
            self.step_seconds.append(event["seconds"])
            self.step_samples.append(ledger.step_samples)
        elif kind == "fault":
            hosts = [str(host) for host in event.get("hosts") or ()]
            ranks = [int(rank) for rank in event["ranks"]]
            gpus, cause = [str(gpu) for gpu in event.get("gpus") or () if gpu], str(event["cause"])
            self.faults.append(
                Fault(event["time"], ledger.iteration + 1, ranks, hosts, cause, gpus)
            )
        elif kind == "reconfigured" and "rung" in event:
            phases = {str(name): float(seconds) for name, seconds in dict(event["phases"]).items()}
            step, rung = int(event["iteration"]), str(event["rung"])
            self.recoveries.append(
                Reconfiguration(event["time"], step, rung, event["seconds"], phases)
            )
        elif kind == "job_started":
            self.launches += 1
        elif kind == "checkpoint":
            self.checkpoints += 1
