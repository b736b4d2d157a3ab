"""Puts the coordinator on the network: admits agents and operators, and notices lost agents."""

import asyncio
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.coordinator import succession, terms
from megatron_ntp.coordinator.machine import Coordinator
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.events.journal import Journal
from megatron_ntp.power.desk import PowerDesk
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import token, wire

TICK_SECONDS = 0.25
_CHANGING = "the job is changing its coordinator; try again"


@dataclass
class _TakingOver:
    """A successor's state until the agents have found it. What they report meanwhile waits."""

    deadline: float
    memories: dict[int, m.Memory] = field(default_factory=dict)
    backlog: list[Callable[[], None]] = field(default_factory=list)


class CoordinatorServer:
    def __init__(
        self,
        config: NtpConfig,
        roster: Roster,
        log_dir: Path,
        term: m.Term,
        job_token: str,
        journal: Journal,
        launched: float,
        is_successor: bool,
    ) -> None:
        self._config, self._roster, self.term, self._token = config, roster, term, job_token
        self._log_dir, self._journal, self._launched = log_dir, journal, launched
        self._agents: dict[int, asyncio.StreamWriter] = {}
        deadline = time.time() + 2 * config.hang_timeout
        self._taking_over = _TakingOver(deadline) if is_successor else None
        self._torch_port = wire.free_port()
        self.coordinator = Coordinator(config, roster, self._log, self._send)
        self._power = PowerDesk(config.power_budget, roster.agent_of, self._log, self._send)

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._accept, sock=listener, limit=wire.LINE_LIMIT)
        try:
            while not self._is_replaced():
                await asyncio.sleep(TICK_SECONDS)
                if not self._taking_over:
                    self.coordinator.tick()
                    self._power.tick()
                elif time.time() > self._taking_over.deadline:
                    self._take_over(self._taking_over)
        finally:
            server.close()
            for writer in self._agents.values():
                writer.close()

    async def wait_for_agents_to_leave(self) -> None:
        """An agent that missed the job's end would take this coordinator's exit for a fault."""
        deadline = time.time() + token.HANDSHAKE_SECONDS
        while self._agents and self.coordinator.has_ended and time.time() < deadline:
            await asyncio.sleep(0.02)

    def _is_replaced(self) -> bool:
        return self._roster.size > 1 and terms.is_replaced(self._log_dir, self.term)

    def _log(self, event: str, **fields: Any) -> None:
        if not self._is_replaced():
            self._journal.write(event, **fields)

    def _send(self, agent: int | None, message: m.CoordinatorToAgent) -> None:
        if self._is_replaced():
            return
        if isinstance(message, m.Commit):
            message.scalars = self._journal.scalars()
        line = wire.COORDINATOR_TO_AGENT.encode(message)
        for writer in self._agents.values() if agent is None else [self._agents.get(agent)]:
            if writer and not writer.is_closing():
                writer.write(line)
        if isinstance(message, m.Begin):
            assert self.coordinator.layout
            self._power.begin(message.topology, self.coordinator.layout)
        elif isinstance(message, m.Stop | m.Exit):
            self._power.stop()

    def _when_in_charge(self, writer: asyncio.StreamWriter, action: Callable[[], None]) -> None:
        """An action that fails costs the agent that it came from, and no other's actions."""
        if self._taking_over:
            return self._taking_over.backlog.append(partial(self._when_in_charge, writer, action))
        try:
            action()
        except Exception:
            _drop(writer)

    def _take_over(self, state: _TakingOver) -> None:
        self._taking_over = None
        if state.memories:
            succession.take_over(self.coordinator, state.memories, self._journal.last_iteration)
        for action in state.backlog:
            action()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, asyncio.CancelledError):
                await token.authenticate_stream(reader, writer, self._token, is_server=True)
                line = await wire.read_line(reader, token.HANDSHAKE_SECONDS)
                if line and not self._is_replaced():
                    await self._greet(line, reader, writer)
        finally:
            writer.close()

    async def _greet(
        self, line: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        refusal: str | None
        if (version := msgspec.json.decode(line, type=m.Greeting).version) != m.VERSION:
            refusal = (
                f"the job runs another release of megatron-ntp: its protocol is version "
                f"{m.VERSION}, and this one's is {version}"
            )
        elif not isinstance(opening := wire.OPENING.decode(line), m.Join):
            refusal = self._obey(opening)
        elif not (refusal := self._refuse(opening, agent := self._number_for(opening))):
            return await self._follow(agent, opening, reader, writer)
        writer.write(wire.REPLY.encode(m.Answer(refusal)))

    def _obey(self, request: m.Drain | m.Restore) -> str | None:
        rank, last = request.rank, self._roster.world_size - 1
        if not self._config.enabled:
            return "the job runs without --enable-ntp"
        if not 0 <= rank <= last:
            return f"there is no rank {rank}: the last is {last}"
        if self._taking_over:
            return _CHANGING
        if self.coordinator.has_ended:
            return "the job has ended"
        if isinstance(request, m.Drain):
            return self.coordinator.drain(rank)
        return self.coordinator.restore(rank)

    def _number_for(self, join: m.Join) -> int:
        if join.agent is not None:
            return join.agent
        roster = self._roster
        return min(set(range(roster.size)) - (roster.addresses.keys() - roster.lost), default=0)

    def _refuse(self, join: m.Join, agent: int) -> str | None:
        size, ranks = self._roster.size, self._roster.ranks_per_agent
        if self.coordinator.has_ended:
            return "the job has ended"
        if (join.agents, join.ranks_per_agent) != (size, ranks):
            return f"the job has --nnodes {size} and --nproc-per-node {ranks}"
        if agent in self._agents:
            return f"node rank {agent} is taken"
        if join.memory and not self._taking_over:
            return "the job has given this node up"
        if not join.memory and self._taking_over:
            return _CHANGING
        return None

    async def _follow(
        self, agent: int, join: m.Join, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        coordinator, heard = self.coordinator, time.time()
        try:
            self._admit(agent, join, writer)
            while not writer.is_closing() and (
                message := await wire.AGENT_TO_COORDINATOR.read(reader, self._config.hang_timeout)
            ):
                heard = time.time()
                if isinstance(message, m.Ping):
                    writer.write(wire.COORDINATOR_TO_AGENT.encode(message))
                elif not isinstance(message, m.PowerReport):
                    self._when_in_charge(writer, partial(coordinator.handle, message))
                elif not coordinator.has_ended:  # the job's end stays the last line of its log
                    self._power.hear(message.gpus)
        except Exception:
            _drop(writer)
        del self._agents[agent]
        began = time.time() if reader.at_eof() else heard
        self._when_in_charge(writer, partial(coordinator.lose_agent, agent, began))

    def _admit(self, agent: int, join: m.Join, writer: asyncio.StreamWriter) -> None:
        self._agents[agent], self._roster.addresses[agent] = writer, join.address
        torch_store = self.term.address, self._torch_port
        writer.write(wire.REPLY.encode(m.Welcome(agent, self.term, torch_store, self._launched)))
        if (state := self._taking_over) and join.memory:
            state.memories[agent] = join.memory
            if succession.has_heard_from_all(state.memories, self._roster.size):
                self._take_over(state)
        else:
            for order in self.coordinator.admit(agent):
                writer.write(wire.COORDINATOR_TO_AGENT.encode(order))


def _drop(writer: asyncio.StreamWriter) -> None:
    """The job goes on as it would had the agent died, so that the agent can be replaced."""
    say(f"dropping an agent whose message could not be handled:\n{traceback.format_exc()}")
    writer.close()
