"""The coordinator's side. A step's calls pass once it counts, so one that runs twice logs once."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from megatron_ntp.console import say
from megatron_ntp.loggers.spool import Spool
from megatron_ntp.protocol import messages as m

_LAST_UPLOAD_SECONDS = 600.0


class Relay:
    def __init__(self, log_dir: Path, launched: float) -> None:
        self._log_dir, self._launched = log_dir, launched
        self._spools: dict[m.Logger, Spool] = {}
        self._held: list[m.Logged] = []
        self._generation: int | None = None
        self._exit_code: int | None = None

    def hear(self, report: m.Logged) -> None:
        if report.generation == self._generation:
            self._held.append(report)

    def follow(self, order: m.Instruction) -> None:
        match order:
            case m.Begin(generation):
                self._generation, self._held = generation, []
            case m.Stop():
                self._generation = None
            case m.Commit(_, iteration):
                self._pass_on([each for each in self._held if each.iteration <= iteration])
                self._held = [each for each in self._held if each.iteration > iteration]
            case m.Exit(code):
                self._exit_code = code
                self._pass_on(self._held)
                self._held = []

    def _pass_on(self, reports: list[m.Logged]) -> None:
        lines = defaultdict(list)
        for report in reports:
            lines[report.logger].append(f"{report.call}\n")
        for logger in lines:
            if logger not in self._spools:
                self._spools[logger] = Spool(logger, self._log_dir, self._launched)
            self._spools[logger].add("".join(lines[logger]).encode())

    async def close(self) -> None:
        """If the job goes on, its next coordinator has all that it needs."""
        if self._exit_code is not None:
            self._pass_on(self._held)  # from what was left of the script
        ends = {name: spool.end(self._exit_code) for name, spool in self._spools.items()}
        seconds = 1.0 if self._exit_code is None else _LAST_UPLOAD_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not all(end.done() for end in ends.values()):
                    await asyncio.sleep(0.02)
        for name, end in ends.items() if self._exit_code is not None else ():
            if not end.done() or end.exception() or not end.result():
                say(f"{name} may lack its last steps; its calls are in {self._spools[name].shared}")
