"""The one process of an agent that changes power limits. It puts them back if the agent goes.

It is apart from the agent so that it outlives a SIGKILL, and so that neither a slow driver nor a
site's code can hold up the agent's event loop.
"""

import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache
from typing import assert_never

from megatron_ntp.console import say
from megatron_ntp.errors import UserError
from megatron_ntp.power import records, service
from megatron_ntp.power.limit import Limit, explain
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import wire


def _put_back_leftovers(connect: Callable[[], service.PowerService]) -> None:
    """What an earlier guardian raised on this machine, if it was killed along with its agent."""
    with suppress(OSError):  # each GPU meets the same error later, and reports it
        for gpu in records.recorded_gpus():
            with suppress(records.GpuIsTaken), closing(records.Record(gpu)) as record:
                try:
                    if watts := record.put_back(connect()):
                        say(f"{gpu} was left boosted; its power limit is {watts:g} W again")
                except Exception as error:  # a site's service can raise anything
                    say(f"{gpu} may be left boosted, says {record.path}: {explain(error)}")


class Guardian:
    def __init__(self, agent: socket.socket, service_name: str) -> None:
        self._agent, self._needs_gpus = agent, service_name == "nvml"
        self._connect = cache(service.find(service_name))
        self._limits: dict[int, Limit] = {}
        self._without_gpu: set[int] = set()
        self._reported: list[m.GpuPower] = []

    def serve(self, look_seconds: float) -> None:
        _put_back_leftovers(self._connect)
        try:
            with suppress(ConnectionError):
                self._follow_agent(look_seconds)
        finally:
            self._put_back()

    def _follow_agent(self, look_seconds: float) -> None:
        unread, next_look = b"", time.monotonic() + look_seconds
        while True:
            if select.select([self._agent], [], [], max(next_look - time.monotonic(), 0))[0]:
                if not (data := self._agent.recv(2**16)):
                    return
                *lines, unread = (unread + data).split(b"\n")
                for order in map(wire.AGENT_TO_GUARDIAN.decode, lines):
                    self._obey(order)
            else:
                for limit in self._limits.values():
                    limit.look()
            next_look = time.monotonic() + look_seconds
            self._report()

    def _obey(self, order: m.AgentToGuardian) -> None:
        match order:
            case m.Limits(watts):
                for rank, limit in self._limits.items():
                    limit.move_to(watts.get(rank, 0))
            case m.GuardGpu(rank, None) if self._needs_gpus:
                self._without_gpu.add(rank)
            case m.GuardGpu(rank, gpu):
                if rank not in self._limits:
                    self._limits[rank] = Limit(gpu or f"cpu-{rank}", self._connect)
                self._limits[rank].start_afresh()
            case _:
                assert_never(order)

    def _report(self) -> None:
        gpus = [limit.report(rank) for rank, limit in self._limits.items()]
        gpus += [m.GpuPower(rank, "there is no GPU") for rank in self._without_gpu]
        if gpus != self._reported:
            self._reported = gpus
            self._agent.sendall(wire.GUARDIAN_TO_AGENT.encode(m.PowerReport(gpus)))

    def _put_back(self) -> None:
        for limit in self._limits.values():
            limit.move_to(0)
        # Only now: the terminal may have gone with the agent.
        for rank, limit in self._limits.items():
            if limit.is_raised:
                say(f"{limit.gpu} is left boosted: {limit.report(rank).cause}")


def main(descriptor: str, service_name: str, look_seconds: str, *job_signals: str) -> None:
    # Slurm signals every process of a job. This one has to be the last to go.
    for number in job_signals:
        signal.signal(int(number), lambda *_: None)
    with socket.socket(fileno=int(descriptor)) as agent:
        agent.set_inheritable(False)
        try:
            guardian = Guardian(agent, service_name)
        except UserError as error:
            agent.sendall(wire.GUARDIAN_TO_AGENT.encode(m.Terminate(str(error), code=2)))
            with suppress(ConnectionError):
                while agent.recv(2**16):  # an exit would look like a crash
                    pass
        else:
            guardian.serve(float(look_seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
