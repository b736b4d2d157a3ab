"""Notices that this process has stood still for so long that the job may have given it up."""

import threading
import time

from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import Awake


class Pauses:
    def __init__(self, link: Link, hang_timeout: float) -> None:
        self._link, self._longest = link, hang_timeout / 2
        self._ticked, self._has_paused = time.monotonic(), False
        threading.Thread(target=self._keep_ticking, name="ntp-pauses", daemon=True).start()

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self._ticked > self._longest:
            self._has_paused = True
        self._ticked = now

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(self._longest / 2)
            self._tick()

    def await_word(self, generation: int) -> None:
        """After a pause, until the coordinator has answered. What came meanwhile may be garbage."""
        self._tick()
        if self._has_paused:
            link, self._has_paused = self._link, False
            link.send(question := Awake(link.rank, generation, self._ticked))
            link.wait(lambda: link.latest(Awake) == question or link.is_over(generation))
