"""Puts the coordinator on the network: admits agents and operators, and notices lost nodes."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator import terms
from megatron_ntp.coordinator.machine import Coordinator
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.coordinator.succession import take_over
from megatron_ntp.power.desk import PowerDesk
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.wire import Message

TICK_SECONDS = 0.25


class CoordinatorServer:
    def __init__(
        self,
        config: NtpConfig,
        roster: Roster,
        log_dir: Path,
        term: terms.Term,
        token: str,
        journal: Any,
        launched: float,
        is_successor: bool,
    ) -> None:
        """`journal` is a `launch.journal.Journal`."""
        self._config, self._roster, self.term, self._token = config, roster, term, token
        self._log_dir, self._journal = log_dir, journal
        self._agents: dict[int, asyncio.StreamWriter] = {}
        self._memories: dict[int, Message] | None = {} if is_successor else None
        """What agents remember, while a successor is waiting for them to find it."""
        self._backlog: list[Callable[[], None]] = []
        self._launched, self._began = launched, time.time()
        self._torch_port = wire.free_port()
        self.coordinator = Coordinator(config, roster, self._log, self._send)
        self._power = PowerDesk(config.power_budget, roster.node_of, self._log, self._send)

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._accept, sock=listener, limit=wire.LINE_LIMIT)
        try:
            while not self._is_replaced():
                await asyncio.sleep(TICK_SECONDS)
                if self._memories is None:
                    self.coordinator.tick()
                    self._power.tick()
                elif time.time() - self._began > 2 * self._config.hang_timeout:
                    self._take_over()
        finally:
            server.close()
            for writer in self._agents.values():
                writer.close()

    async def wait_for_agents_to_leave(self) -> None:
        """An agent that missed the job's end would take this coordinator's exit for a fault."""
        deadline = time.time() + wire.HANDSHAKE_SECONDS
        while self._agents and self.coordinator.exit_code is not None and time.time() < deadline:
            await asyncio.sleep(0.02)

    def _is_replaced(self) -> bool:
        return self._roster.size > 1 and terms.is_replaced(self._log_dir, self.term)

    def _log(self, event: str, **fields: Any) -> None:
        if not self._is_replaced():
            self._journal.write(event, **fields)

    def _send(self, node: int | None, message: Message) -> None:
        if self._is_replaced():
            return
        if message["type"] == "commit":
            message = message | {"scalars": self._journal.scalars()}
        line = wire.encode_message(message)
        for writer in self._agents.values() if node is None else [self._agents.get(node)]:
            if writer and not writer.is_closing():
                writer.write(line)
        if message["type"] == "begin":
            assert self.coordinator.topology and self.coordinator.layout
            self._power.begin(self.coordinator.topology, self.coordinator.layout)
        elif message["type"] in ("stop", "exit"):
            self._power.stop()

    def _when_in_charge(self, action: Callable[[], None]) -> None:
        if self._memories is None:
            action()
        else:
            self._backlog.append(action)

    def _take_over(self) -> None:
        memories, self._memories = self._memories, None
        if memories:
            take_over(self.coordinator, memories, self._journal.last_iteration)
        while self._backlog:
            self._backlog.pop(0)()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, asyncio.CancelledError):
                await wire.authenticate_stream(reader, writer, self._token, is_server=True)
                hello = await wire.read_message(reader, wire.HANDSHAKE_SECONDS)
                if hello is None or self._is_replaced():
                    return
                is_agent = hello["type"] == "join"
                refusal = self._admit(hello) if is_agent else self._obey(hello)
                if refusal or not is_agent:
                    writer.write(wire.encode("answer", refusal=refusal))
                else:
                    await self._follow(hello, reader, writer)
        finally:
            writer.close()

    def _obey(self, request: Message) -> str | None:
        rank, last = request["rank"], self._roster.world_size - 1
        if not self._config.enabled:
            return "the job runs without --enable-ntp"
        if not 0 <= rank <= last:
            return f"there is no rank {rank}: the last is {last}"
        if self._memories is not None:
            return "the job is changing its coordinator; try again"
        action = self.coordinator.drain if request["type"] == "drain" else self.coordinator.restore
        return action(rank)

    def _admit(self, hello: Message) -> str | None:
        roster = self._roster
        if self.coordinator.exit_code is not None:
            return "the job has ended"
        if hello["shape"] != [roster.size, roster.ranks_per_node]:
            return (
                f"the job has --nnodes {roster.size} and --nproc-per-node {roster.ranks_per_node}"
            )
        if hello["node"] is None:
            free = [n for n in range(roster.size) if n not in roster.nodes or n in roster.lost]
            hello["node"] = min(free, default=0)
        if hello["node"] in self._agents:
            return f"node rank {hello['node']} is taken"
        if hello["memory"] and self._memories is None:
            return "the job has given this node up"
        if not hello["memory"] and self._memories is not None:
            return "the job is changing its coordinator; try again"
        return None

    async def _follow(
        self, hello: Message, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        node, coordinator = hello["node"], self.coordinator
        self._agents[node], self._roster.nodes[node] = writer, hello["info"]
        self._roster.lost.discard(node)
        job = {"torch_store": [self.term.address, self._torch_port], "launched": self._launched}
        writer.write(wire.encode("welcome", node=node, term=self.term, **job))
        if self._memories is None:
            writer.write(wire.encode("stop", generation=coordinator.generation))
        else:
            self._memories[node] = hello["memory"]
            if len(self._memories) >= hello["memory"]["live_nodes"] - 1:
                self._take_over()
        heard = time.time()
        while message := await wire.read_message(reader, self._config.hang_timeout):
            heard = time.time()
            if message["type"] == "ping":
                writer.write(wire.encode("ping"))
            elif message["type"] == "power":
                if coordinator.exit_code is None:  # the job's end stays the last line of its log
                    self._power.hear(message["gpus"])
            else:
                self._when_in_charge(lambda m=message: coordinator.handle(m))  # type: ignore[misc]
        del self._agents[node]
        began = time.time() if reader.at_eof() else heard
        self._when_in_charge(lambda: coordinator.lose_node(node, "its node was lost", began))
