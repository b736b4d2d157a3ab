"""Tells the coordinator when a rank is held up by its data or a save, which is no hang."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megatron_ntp.compat.patches import handles
from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import AwaitsStorage

_LOOKS_IN_A_TIMEOUT = 2


class StorageWaits:
    """A handler of patches, for the life of the process."""

    def __init__(self, link: Link, hang_timeout: float) -> None:
        self._link, self._period = link, hang_timeout / _LOOKS_IN_A_TIMEOUT
        self._ended_seconds = 0.0
        self._since: float | None = None
        threading.Thread(target=self._report, name="ntp-storage", daemon=True).start()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        outer = self._since
        self._since = began = outer or time.monotonic()
        try:
            yield
        finally:
            self._since = outer
            self._ended_seconds += 0 if outer else time.monotonic() - began

    @handles("RerunDataIterator.__next__")
    def read(self, stock: Callable[[Any], Any], batches: Any) -> Any:
        with self.waiting():
            return stock(batches)

    def _report(self) -> None:
        before = 0.0
        while True:
            time.sleep(self._period)
            running = time.monotonic() - since if (since := self._since) else 0.0
            if (total := self._ended_seconds + running) - before > self._period / 2:
                self._link.send(AwaitsStorage(self._link.rank, running))
            before = total
