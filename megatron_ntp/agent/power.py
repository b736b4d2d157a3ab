"""An agent's line to its guardian, which it starts, and replaces if it dies."""

import asyncio
import socket
import subprocess
from collections.abc import Callable, Collection
from contextlib import suppress

from megatron_ntp import helper_processes
from megatron_ntp.console import say
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import wire

LOOK_SECONDS = 5.0
"""Between looks at a boosted GPU."""
_ATTEMPTS = 3
_PUT_BACK_SECONDS = 10.0


class GuardianLink:
    """Does nothing unless `follow` runs. No method waits for the guardian, except `close`."""

    def __init__(
        self,
        service_name: str,
        report: Callable[[m.GuardianToAgent], None],
        job_signals: Collection[int],
        import_path: str | None,
    ) -> None:
        self._report, self._import_path = report, import_path
        self._arguments = [service_name, str(LOOK_SECONDS), *(str(int(n)) for n in job_signals)]
        self._gpus: dict[int, str | None] = {}
        self._limits = m.Limits({})
        self._latest: m.PowerReport | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._writer: asyncio.StreamWriter | None = None

    def rank_is_ready(self, rank: int, gpu: str | None) -> None:
        self._gpus[rank] = gpu
        self._send(m.GuardGpu(rank, gpu))

    def set_limits(self, limits: m.Limits) -> None:
        self._limits = limits
        self._send(limits)

    def report_again(self) -> None:
        """For a new coordinator."""
        if self._latest:
            self._report(self._latest)

    async def follow(self) -> None:
        """Never returns, as training goes on without a boost."""
        for attempt in range(1, _ATTEMPTS + 2):
            if attempt > _ATTEMPTS:
                say("the power guardian keeps dying; this node's limits are no longer raised")
            try:
                reader = await self._start(only_puts_back=attempt > _ATTEMPTS)
            except OSError as error:
                say(f"cannot start the power guardian: {error}")
                break
            while message := await wire.GUARDIAN_TO_AGENT.read(reader):
                if isinstance(message, m.PowerReport):
                    self._latest = message
                self._report(message)
            await self.close()
        await asyncio.Future()

    async def _start(self, only_puts_back: bool) -> asyncio.StreamReader:
        """A new guardian begins by putting back what its predecessor raised."""
        ours, theirs = socket.socketpair()
        with theirs:
            reader, self._writer = await asyncio.open_unix_connection(sock=ours)
            self._process = helper_processes.start(
                "megatron_ntp.power.guardian", theirs.fileno(), self._arguments, self._import_path
            )
        if only_puts_back:
            self._writer.close()
        for rank, gpu in self._gpus.items():
            self._send(m.GuardGpu(rank, gpu))
        self._send(self._limits)
        return reader

    def _send(self, order: m.AgentToGuardian) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(wire.AGENT_TO_GUARDIAN.encode(order))

    async def close(self) -> None:
        """Returns once the limits are back. A guardian that is late is left to finish."""
        if self._writer:
            self._writer.transport.abort()
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, _PUT_BACK_SECONDS)
            if self._process.poll() is None:
                say(f"process {self._process.pid} has not yet put this node's power limits back")
