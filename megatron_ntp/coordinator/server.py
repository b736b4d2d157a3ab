"""Puts the coordinator on the network: admits agents and operators, and notices lost agents."""

import asyncio
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.coordinator import newcomers, requests, succession
from megatron_ntp.coordinator.election import TICK_SECONDS, Election, Resignation
from megatron_ntp.coordinator.machine import Coordinator
from megatron_ntp.coordinator.replacements import Ask, Replacements
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.events.journal import Journal
from megatron_ntp.loggers.relay import Relay
from megatron_ntp.power.controller import PowerController
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import token, wire

GIVEN_UP = "the job has given this node up"
_CHANGING = "the job is changing its coordinator; try again"
_LOG_SECONDS = 0.2
"""How long an order waits for the lines before it, which would be lost with this node."""
_LAST_LOG_SECONDS = 10.0


@dataclass
class _Follower:
    agent: int
    seat: m.Seat
    writer: asyncio.StreamWriter
    memory: m.Memory | None
    revision: int = 0
    """Of the last list of members that it was sent."""
    is_dismissed: bool = False

    def send(self, line: bytes) -> None:
        if not self.writer.is_closing():
            self.writer.write(line)

    def dismiss(self, cause: str) -> None:
        """A frozen agent finds this when it wakes."""
        self.send(wire.COORDINATOR_TO_AGENT.encode(m.Dismissed(cause)))
        self.is_dismissed = True
        self.writer.close()


@dataclass
class _TakingOver:
    """A successor's state until the agents have found it."""

    deadline: float
    has_roll_call_ended: bool = False
    reads_until: float | None = None


class CoordinatorServer:
    """Acts only while it has a lease. What agents report meanwhile waits."""

    def __init__(
        self,
        config: NtpConfig,
        roster: Roster,
        election: Election,
        journal: Journal,
        own_port: int,
        command: dict[str, str],
        loggers: Relay,
        whole_command: m.Command | None = None,
        ask_for_node: Ask | None = None,
    ) -> None:
        """`command` is this agent's, as a `Join` has it."""
        self._command, self._whole_command, self.loggers = command, whole_command, loggers
        self._config, self._roster, self._journal = config, roster, journal
        self._election, self._lease, self._own_port = election, election.lease, own_port
        self._followers: dict[int, _Follower] = {}
        self._backlog: deque[tuple[_Follower, Callable[[], None]]] = deque()
        deadline = time.monotonic() + 2 * config.hang_timeout
        self._taking_over = _TakingOver(deadline) if self._lease.members else None
        self._announced = 0, b""
        self._torch_port = wire.free_port()
        self.coordinator = Coordinator(config, roster, journal.write, self._send)
        self._replacements = Replacements(self.coordinator, ask_for_node) if ask_for_node else None
        self._power = PowerController(
            config.power_budget, roster.agent_of, journal.write, self._send
        )

    @property
    def is_in_charge(self) -> bool:
        return not self._taking_over and self._election.is_held()

    @property
    def _own_agent(self) -> int | None:
        return next((f.agent for f in self._followers.values() if f.seat == self._lease.own), None)

    async def serve(self) -> None:
        """Ends with a `Resignation`, or not at all."""
        try:
            while True:
                self._tick()
                await asyncio.sleep(TICK_SECONDS)
        except Resignation as cause:
            for follower in self._followers.values():
                follower.dismiss(str(cause))
            raise
        finally:
            self._election.close()
            for follower in self._followers.values():
                follower.writer.close()
            self._followers.clear()

    def _tick(self) -> None:
        if suspended := self._election.wake():
            self.coordinator.excuse(suspended)
            if self._taking_over:
                self._taking_over.deadline += suspended
        if self._config.enabled:
            here = {follower.seat for follower in self._followers.values()}
            for seat in self._lease.members.keys() - here:
                self._election.probe(seat)
        if self._journal.has_ended:
            raise Resignation("the job has ended")
        self._advance_take_over()
        if not self._taking_over or self._taking_over.has_roll_call_ended:
            self._election.tick()
        self._catch_up()
        if self.is_in_charge:
            self.coordinator.tick()
            self._power.tick()
            if self._replacements:
                self._replacements.tick(self._own_agent)
            # While a large job's agents arrive, their pings fetch the list often enough.
            is_full = len(self._followers) == self._roster.size
            for follower in self._followers.values() if is_full else ():
                if follower.revision != self._lease.revision:
                    self._pong(follower, None)
            self._journal.flush()

    async def wait_for_agents_to_leave(self) -> bool:
        """An agent that missed the job's end would take this coordinator's exit for a fault."""
        deadline = time.monotonic() + token.HANDSHAKE_SECONDS
        while self._followers and self.coordinator.has_ended and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        return not (self._followers and self.coordinator.has_ended)

    async def close_log(self) -> None:
        deadline = time.monotonic() + _LAST_LOG_SECONDS
        while not self._taking_over and not self._journal.flush() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if self.coordinator.has_ended and self._journal.waiting:
            say(f"the event log lacks its last {self._journal.waiting} lines")

    def _send(self, agent: int | None, message: m.Instruction) -> None:
        self.loggers.follow(message)
        if isinstance(message, m.Exit) and self._replacements:
            self._replacements.withdraw_all()
        if isinstance(message, m.Commit | m.Begin | m.Exit):
            self._journal.flush(_LOG_SECONDS)
        if isinstance(message, m.Commit):
            message.scalars = self._journal.scalars()
        line = wire.COORDINATOR_TO_AGENT.encode(message)
        for follower in self._followers.values() if agent is None else [self._followers.get(agent)]:
            if follower:
                follower.send(line)
        if isinstance(message, m.Begin):
            assert self.coordinator.layout
            self._power.begin(message.topology, self.coordinator.layout)
        elif isinstance(message, m.Stop | m.Exit):
            self._power.stop()

    def _when_in_charge(self, follower: _Follower, action: Callable[[], None]) -> None:
        self._backlog.append((follower, action))
        self._catch_up()

    def _catch_up(self) -> None:
        """An action that fails costs the agent that it came from, and no other's actions."""
        while self._backlog and self.is_in_charge:
            follower, action = self._backlog.popleft()
            try:
                if not follower.is_dismissed:
                    action()
            except Exception:
                _drop(follower)

    # Succession.

    def _advance_take_over(self) -> None:
        if not (state := self._taking_over):
            return
        lease, now = self._lease, time.monotonic()
        if not state.has_roll_call_ended:
            here = {follower.seat for follower in self._followers.values()}
            awaited = [seat for seat in lease.members if lease.is_in(seat) and seat not in here]
            if awaited and now < state.deadline:
                return
            lease.give_up(awaited, now)
            state.has_roll_call_ended = True
        if lease.own is None or not lease.is_in(lease.own):
            raise Resignation(GIVEN_UP)
        if not self._election.is_held():
            return
        # The log says whether the job has ended. One that cannot be read is not waited for long.
        state.reads_until = state.reads_until or now + self._config.hang_timeout / 2
        self._journal.flush(_LOG_SECONDS)
        if not self._journal.has_ended and (self._journal.has_caught_up or now > state.reads_until):
            self._taking_over = None
            memories = {f.agent: f.memory for f in self._followers.values() if f.memory}
            succession.take_over(self.coordinator, memories, self._journal.last_iteration)
            for follower in self._followers.values():
                self._pong(follower, None)

    def _learn_from(self, members: m.Members) -> None:
        self._lease.learn(members, time.monotonic())
        for follower in list(self._followers.values()):
            if not self._lease.is_in(follower.seat):
                del self._followers[follower.agent]
                follower.dismiss(GIVEN_UP)

    # Connections.

    async def greet(
        self, line: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        refusal: str | None
        if (version := msgspec.json.decode(line, type=m.Greeting).version) != m.VERSION:
            refusal = (
                f"the job runs another release of megatron-ntp: its protocol is version "
                f"{m.VERSION}, and this one's is {version}"
            )
        elif isinstance(opening := wire.OPENING.decode(line), m.Enquire):
            if not (refusal := self._refuse_newcomer()) and self._whole_command:
                return writer.write(wire.REPLY.encode(self._whole_command))
        elif not isinstance(opening, m.Join):
            refusal = self._obey(opening)
        else:
            state = self._taking_over
            if opening.members and state and not state.has_roll_call_ended:
                self._learn_from(opening.members)
            elif not self.is_in_charge or self._backlog:
                return  # the agent tries again
            if not (refusal := self._refuse(opening, agent := self._number_for(opening))):
                return await self._follow(self._admit(agent, opening, writer), reader)
        writer.write(wire.REPLY.encode(m.Answer(refusal)))

    def _refuse_newcomer(self) -> str | None:
        if not self._config.enabled:
            return "the job runs without --enable-ntp"
        return "the job has ended" if self.coordinator.has_ended else None

    def _obey(self, request: m.Drain | m.Restore) -> str | None:
        if refusal := self._refuse_newcomer() or (not self.is_in_charge and _CHANGING):
            return refusal
        return requests.obey(self.coordinator, request)

    def _number_for(self, join: m.Join) -> int:
        if join.agent is not None:
            return join.agent
        if join.is_newcomer:
            return newcomers.number_for(self.coordinator, join.address)
        roster = self._roster
        return min(set(range(roster.size)) - (roster.addresses.keys() - roster.lost), default=0)

    def _refuse(self, join: m.Join, agent: int) -> str | None:
        size, ranks = self._roster.launched, self._roster.ranks_per_agent
        if self.coordinator.has_ended:
            return "the job has ended"
        if join.is_newcomer and (refusal := self._refuse_newcomer()):
            return refusal
        if (join.agents, join.ranks_per_agent) != (size, ranks):
            return f"the job has --nnodes {size} and --nproc-per-node {ranks}"
        differing = sorted({part for part, _ in join.command.items() ^ self._command.items()})
        if differing and self._config.enabled:
            say(f"turning {join.address.host} away, as it differs in {', '.join(differing)}")
            return f"it differs from the job in {', '.join(differing)}"
        if join.memory and not (self._taking_over and self._lease.is_in(_seat_of(join))):
            return GIVEN_UP
        if agent in self._followers:
            return f"node rank {agent} is taken"
        return None

    def _admit(self, agent: int, join: m.Join, writer: asyncio.StreamWriter) -> _Follower:
        lease, members = self._lease, None
        follower = self._followers[agent] = _Follower(agent, _seat_of(join), writer, join.memory)
        marks = self.coordinator.marks
        if join.is_newcomer:
            newcomers.seat(self.coordinator, agent, join.address)
        else:
            self._roster.addresses[agent] = join.address
        if not (join.is_newcomer or join.memory):
            marks.allocation = join.address.allocation
        if not self._taking_over:
            is_own = lease.own is None and (agent, join.port) == (0, self._own_port)
            if self._config.enabled:
                lease.admit(follower.seat, is_own)
            members, follower.revision = lease.announcement(), lease.revision
        torch_store = lease.term.address, self._torch_port
        welcome = m.Welcome(agent, members, torch_store, lease.term.launched)
        welcome.first_local_rank = self._roster.addresses[agent].first_local_rank
        welcome.is_guest = join.address.allocation != marks.allocation
        follower.send(wire.REPLY.encode(welcome))
        self._pong(follower, None)
        for order in [] if self._taking_over else self.coordinator.admit(agent):
            follower.send(wire.COORDINATOR_TO_AGENT.encode(order))
        if join.is_newcomer:
            newcomers.announce(self.coordinator, agent)
        if join.is_newcomer and self._replacements:
            self._replacements.answer(agent, join.request)
        return follower

    def _pong(self, follower: _Follower, ping: m.Ping | None) -> None:
        now, revision, is_in_charge = time.monotonic(), self._lease.revision, self.is_in_charge
        is_stale = not ping or (ping.stamp or 0) < now - self._config.hang_timeout / 2
        if has_news := is_in_charge and follower.revision != revision:
            if self._announced[0] != revision:
                line = wire.COORDINATOR_TO_AGENT.encode(self._lease.announcement())
                self._announced = revision, line
            follower.send(self._announced[1])
            follower.revision = revision
        answers = ping.sent if ping and is_in_charge else None
        follower.send(wire.COORDINATOR_TO_AGENT.encode(m.Pong(now, answers, is_stale or has_news)))

    async def _follow(self, follower: _Follower, reader: asyncio.StreamReader) -> None:
        heard = time.time()
        try:
            while not follower.writer.is_closing() and (
                message := await wire.AGENT_TO_COORDINATOR.read(reader, self._config.hang_timeout)
            ):
                heard = time.time()
                if isinstance(message, m.Ping):
                    self._lease.hear(follower.seat, message)
                    self._pong(follower, message)
                    self._catch_up()
                else:
                    self._when_in_charge(follower, partial(self._handle, message))
        except Exception:
            _drop(follower)
        if follower.is_dismissed:
            return
        self._followers.pop(follower.agent, None)
        self._lease.give_up([follower.seat], time.monotonic())
        if self._config.enabled:
            self._election.probe(follower.seat)
        lost = asyncio.Event()

        def lose(began: float = time.time() if reader.at_eof() else heard) -> None:
            lost.set()
            follower.dismiss(GIVEN_UP)
            self.coordinator.lose_agent(follower.agent, began)

        self._when_in_charge(follower, lose)
        await lost.wait()

    def _handle(self, message: m.Report | m.PowerReport | m.Logged) -> None:
        if isinstance(message, m.Logged):
            self.loggers.hear(message)
        elif not isinstance(message, m.PowerReport):
            self.coordinator.handle(message)
        elif not self.coordinator.has_ended:  # the job's end stays the last line of its log
            self._power.hear(message.gpus)


def _seat_of(join: m.Join) -> m.Seat:
    return join.address.address, join.port


def _drop(follower: _Follower) -> None:
    """The job goes on as it would had the agent died, so that the agent can be replaced."""
    say(f"dropping an agent whose message could not be handled:\n{traceback.format_exc()}")
    follower.send(wire.COORDINATOR_TO_AGENT.encode(m.Dismissed(GIVEN_UP)))
    follower.writer.close()
