"""The event log as the coordinator writes it, with the live figures that follow from it."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_ntp import background
from megatron_ntp.console import say
from megatron_ntp.errors import UserError
from megatron_ntp.events.log import FILE_NAME, Event, EventLog, record, replay
from megatron_ntp.events.metrics import LiveGoodput

MOST_WAITING = 100_000
"""Steps. Other events have as much room again."""
_PROMETHEUS_SECONDS = 5.0
_RETRY_SECONDS = 1.0
_ANNOUNCEMENTS = {
    "fault": "lost ranks {ranks}: {cause}",
    "drained": "draining ranks {ranks}",
    "returned": "ranks {ranks} are ready to rejoin",
    "not_returned": "ranks {ranks} cannot start: {cause}",
    "node_requested": "asking for another node (request {request})",
    "request_closed": "request {request} is closed: {cause}",
    "joined": "a node has joined, with ranks {ranks}",
    "released": "giving back the node of ranks {ranks}",
    "replay": "replaying step {iteration}, as ranks {ranks} stand out: {cause}",
    "dropped": "dropping the degraded team of ranks {ranks}: {cause}",
    "retry": "trying again {how}, after {cause}",
    "slow": "ranks {ranks} have held the job up for {seconds:.1f} s",
    "power_capped": "power boost: {cause}; the batch policy takes up the slack",
    "shrunk": "going on as {shapes}, at an estimated {throughput:.1%} of the whole job's speed; "
    "{under_auto:.1%} with --ntp-batch-policy auto, {with_spare_node:.1%} with a spare node",
    "reconfigured": "step {iteration} starts with TP degrees {tp_sizes}, state from {source}, "
    "after {seconds:.2f} s",
}


def last_step_after(last_step: int, event: Event) -> int:
    """The last step that counts. Those that a return to a checkpoint has undone do not."""
    if event["event"] == "reconfigured" and event["source"] == "checkpoint":
        return event["iteration"] - 1
    counts = event["event"] in ("step", "job_started", "log_continued")
    return event.get("iteration", 0) if counts else last_step


class Journal:
    """Events wait in memory for another thread, so the log directory holds nobody up."""

    def __init__(
        self,
        log_dir: Path,
        may_write: Callable[[], bool] = lambda: True,
        launched: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """A successor gives the time of the launch whose log it continues."""
        self._launched, is_successor = launched, launched is not None
        self._log_dir, self._may_write, self._live = log_dir, may_write, LiveGoodput()
        self._labels = labels
        self._waiting: deque[Event] = deque()
        self._lost = self._lost_and_said = 0
        self._writing: Future[None] | None = None
        self._exported = self._failed = -math.inf
        self._scalars: dict[str, float] = {}
        self._continues, self._is_failing = is_successor, False
        self.has_caught_up = not is_successor
        self.last_iteration = 0
        """The last step that has a line."""
        self.has_ended = False
        """Whether a predecessor has logged the job's end."""

    def write(self, event: str, **fields: Any) -> None:
        if event in _ANNOUNCEMENTS:
            shown = {k: list(v) if isinstance(v, tuple) else v for k, v in fields.items()}
            say(_ANNOUNCEMENTS[event].format(**shown))
        if len(self._waiting) < MOST_WAITING * (1 if event == "step" else 2):
            self._waiting.append(record(event, **fields))
        else:
            self._lost += 1

    def flush(self, patience: float = 0.0) -> bool:
        """Whether all is written. Only a file system that has been keeping up is waited for."""
        if self._writing and self._writing.done():
            self._writing.result()
            self._writing = None
        is_due = self._waiting or not self.has_caught_up
        if is_due and not self._writing and time.monotonic() > self._failed + _RETRY_SECONDS:
            self._writing = background.start(self._work)
            with suppress(TimeoutError):
                self._writing.result(patience)
        return self.has_caught_up and not self._waiting

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def scalars(self) -> dict[str, float]:
        return self._scalars

    # On the other thread.

    def _work(self) -> None:
        try:
            if not self.has_caught_up:
                self._catch_up()
            if self._waiting and self._may_write():
                self._write_all()
        except OSError as error:
            if not self._is_failing:
                say(f"cannot use {self._log_dir} ({error.strerror}); training goes on")
            self._is_failing, self._failed = True, time.monotonic()
        self._scalars = self._live.scalars()

    def _catch_up(self) -> None:
        """A successor's figures cover what its predecessor logged, and it repeats no line."""
        self._live, self.last_iteration = LiveGoodput(), 0
        last: dict[str, Event] = {}

        def recall(event: Event) -> None:
            self._observe(event)
            if event["event"] == "job_started":
                last.clear()
            last["end" if event["event"] in ("finished", "failed") else event["event"]] = event

        try:
            replay(self._log_dir / FILE_NAME, recall)
        except UserError as error:
            if isinstance(cause := error.__context__, OSError) and not _is_gone(cause):
                raise cause from None
            say(f"{error}; training goes on, and the live figures start again")
            self._live, self.last_iteration, last = LiveGoodput(), 0, {}
        if last.get("job_started", {}).get("launched", self._launched) != self._launched:
            self.last_iteration = 0  # none of this launch's lines got written
        elif "end" in last:
            self.has_ended = True
            self._may_write = lambda: False
        self.has_caught_up = True

    def _observe(self, event: Event) -> None:
        self._live.observe(event)
        self.last_iteration = last_step_after(self.last_iteration, event)

    def _write_all(self) -> None:
        has_news = False
        with EventLog(self._log_dir) as log:
            lost = self._lost - self._lost_and_said
            if (lost or (self._continues and not log.size)) and self._may_write():
                log.append(record("log_continued", lost_events=lost, **self._live.standing()))
                self._lost_and_said += lost
            while self._waiting and self._may_write():
                event = self._waiting[0]
                if event["event"] != "step" or event["iteration"] > self.last_iteration:
                    log.append(event)
                    self._observe(event)
                self._continues, has_news = True, has_news or event["event"] != "step"
                self._waiting.popleft()
        self._is_failing = False
        if self._may_write() and (has_news or time.time() - self._exported > _PROMETHEUS_SECONDS):
            self._exported = time.time()
            self._live.write_prometheus(self._log_dir / "metrics.prom", self._labels)


def _is_gone(error: OSError) -> bool:
    return isinstance(error, FileNotFoundError | NotADirectoryError)
