"""The event log as the coordinator writes it, with the live figures that follow from it."""

import time
from pathlib import Path
from typing import Any

from megatron_ntp.console import say
from megatron_ntp.errors import UserError
from megatron_ntp.events.log import Event, EventLog, replay
from megatron_ntp.events.metrics import LiveGoodput

_PROMETHEUS_SECONDS = 5.0
_ANNOUNCEMENTS = {
    "fault": "lost ranks {ranks}: {cause}",
    "drained": "draining ranks {ranks}",
    "returned": "ranks {ranks} are ready to rejoin",
    "power_capped": "power boost: {cause}; the batch policy takes up the slack",
    "reconfigured": "step {iteration} starts with TP degrees {tp_sizes}, state from {source}, "
    "after {seconds:.2f} s",
}


def last_step_after(last_step: int, event: Event) -> int:
    """The last step that counts. Those that a return to a checkpoint has undone do not."""
    if event["event"] == "reconfigured" and event["source"] == "checkpoint":
        return event["iteration"] - 1
    return event.get("iteration", 0) if event["event"] in ("step", "job_started") else last_step


class Journal:
    """A log that cannot be written or read never ends the job."""

    def __init__(self, log_dir: Path) -> None:
        self._log_dir, self._live = log_dir, LiveGoodput()
        self._log = EventLog(log_dir)
        self._exported = 0.0
        self.last_iteration = 0
        """The last step that a predecessor logged."""
        self._is_failing = False

    def catch_up(self) -> None:
        """For a successor, whose figures must cover what its predecessor logged."""
        try:
            replay(self._log.path, self._recall)
        except UserError as error:
            say(f"{error}; training goes on, and the live figures start again")
            self._live, self.last_iteration = LiveGoodput(), 0

    def _recall(self, event: Event) -> None:
        self._live.observe(event)
        self.last_iteration = last_step_after(self.last_iteration, event)

    def write(self, event: str, **fields: Any) -> None:
        if event in _ANNOUNCEMENTS:
            shown = {k: list(v) if isinstance(v, tuple) else v for k, v in fields.items()}
            say(_ANNOUNCEMENTS[event].format(**shown))
        try:
            self._live.observe(self._log.write(event, **fields))
            if event != "step" or time.time() - self._exported > _PROMETHEUS_SECONDS:
                self._exported = time.time()
                self._live.write_prometheus(self._log_dir / "metrics.prom")
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                say(f"cannot write to {self._log_dir} ({error.strerror}); training goes on")
            self._is_failing = True

    def scalars(self) -> dict[str, float]:
        return self._live.scalars()
