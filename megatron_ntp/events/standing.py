"""What someone on call needs to know of a job's last launch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_ntp.events.log import Event


class Absence(NamedTuple):
    since: float
    event: str
    host: str | None
    gpu: str | None
    cause: str | None
    """None after an operator's drain."""


class Save(NamedTuple):
    iteration: int
    time: float


@dataclass
class Standing:
    job_id: str | None = None
    launched: float | None = None
    world_size: int = 0
    spares: int = 0
    absences: dict[int, Absence] = field(default_factory=dict)
    """By rank."""
    requests: set[int] = field(default_factory=set)
    """For nodes that have yet to come."""
    checkpoint: Save | None = None
    end: str | None = None
    """The `reason` for which it finished, or the `cause` of its failure."""

    def observe(self, event: Event) -> None:
        kind, now = event["event"], event["time"]
        if kind == "job_started":
            self.job_id, self.launched = event.get("job_id"), float(event.get("launched") or now)
            self.world_size, self.absences, self.end = int(event.get("world_size") or 0), {}, None
            self.requests = set()
        elif kind == "configured":
            self.spares = int(event.get("spares") or 0)
        elif kind in ("fault", "drained", "dropped", "not_returned"):
            hosts, gpus = (dict(enumerate(event.get(name) or ())) for name in ("hosts", "gpus"))
            for n, rank in enumerate(event["ranks"]):
                if kind != "fault" or not self._was_drained(rank):  # and now its node reboots
                    self.absences[rank] = Absence(
                        now, kind, hosts.get(n), gpus.get(n), event.get("cause")
                    )
        elif kind in ("returned", "joined", "released"):
            self.world_size = int(event.get("world_size", self.world_size))
            self.spares = int(event.get("spares", self.spares))
            for rank in event["ranks"] if kind != "joined" else ():
                self.absences.pop(rank, None)
        elif kind == "node_requested":
            self.requests.add(int(event["request"]))
        elif kind == "request_closed":
            self.requests.discard(int(event["request"]))
        elif kind == "checkpoint":
            self.checkpoint = Save(int(event["iteration"]), now)
        elif kind in ("finished", "failed"):
            self.end = event.get("reason") or event.get("cause")
            self.requests = set()

    def _was_drained(self, rank: int) -> bool:
        return rank in self.absences and self.absences[rank].event == "drained"

    def spares_left(self, training: int, missing: int) -> int:
        return max(0, min(self.spares, self.world_size - training - missing))
