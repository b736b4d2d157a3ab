"""Asks for this rank to be drained when its GPU is sick or slow."""

import threading
import time

from megatron_ntp import device
from megatron_ntp.device.health import GpuHealth, Straggling
from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import Sick

HEALTH_SECONDS = 5.0
PROBE_SECONDS = 60.0


class Vitals:
    def __init__(self, link: Link) -> None:
        """Raises if the GPU is unfit already, so that it never joins."""
        self._link, self._straggling, self._last_probe = link, Straggling(), time.monotonic()
        self.uuid, self.domain = device.uuid(), None
        if self.uuid:
            health = GpuHealth(self.uuid)
            if problem := health.problem():
                raise device.DeviceError(problem)
            self.domain = health.domain()
            threading.Thread(target=self._watch, args=(health,), daemon=True).start()

    def _watch(self, health: GpuHealth) -> None:
        while True:
            time.sleep(HEALTH_SECONDS)
            if problem := health.problem():
                self._link.send(Sick(self._link.rank, problem))

    def between_steps(self) -> None:
        if device.has_gpu() and time.monotonic() - self._last_probe > PROBE_SECONDS:
            self._last_probe = time.monotonic()
            if problem := self._straggling.problem():
                self._link.send(Sick(self._link.rank, problem))
