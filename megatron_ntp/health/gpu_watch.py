"""Asks for this rank to be drained when its GPU is sick or slow."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from megatron_ntp import background, device
from megatron_ntp.config import NtpConfig
from megatron_ntp.device.health import GpuHealth, Straggling
from megatron_ntp.health.site_check import SiteCheck
from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import Sick, Trouble

HEALTH_SECONDS = 5.0
PROBE_SECONDS = 60.0
_NVML_SECONDS = 2.0


class GpuWatch:
    def __init__(self, link: Link, config: NtpConfig) -> None:
        """Raises if the GPU is unfit already, so that it never joins."""
        self._link, self._straggling, self._last_probe = link, Straggling(), time.monotonic()
        self.uuid, self.domain = device.uuid(), None
        self._health = health = GpuHealth(self.uuid) if self.uuid else None
        if health:
            self._keep_checking(health.problem, HEALTH_SECONDS)
            self.domain = health.domain()
        if config.health_check:
            check = SiteCheck(config.health_check, self.uuid)
            self._keep_checking(check.problem, config.health_check_interval)

    def _keep_checking(self, check: Callable[[], str | None], seconds: float) -> None:
        def watch() -> None:
            while True:
                time.sleep(seconds)
                if problem := check():
                    needs_reboot = bool(self._health and self._health.needs_reboot())
                    self._link.send(Sick(self._link.rank, problem, needs_reboot=needs_reboot))

        if problem := check():
            raise device.DeviceError(problem)
        threading.Thread(target=watch, daemon=True).start()

    def trouble(self) -> Trouble | None:
        """What NVML has to say, if it answers in time."""
        if not (health := self._health):
            return None

        def ask() -> Trouble | None:
            cause = health.evidence()
            return Trouble(cause, health.needs_reboot()) if cause else None

        with suppress(Exception):
            return background.start(ask).result(_NVML_SECONDS)
        return None

    def between_steps(self) -> None:
        if device.has_gpu() and time.monotonic() - self._last_probe > PROBE_SECONDS:
            self._last_probe = time.monotonic()
            if problem := self._straggling.problem():
                self._link.send(Sick(self._link.rank, problem, is_slow=True))
