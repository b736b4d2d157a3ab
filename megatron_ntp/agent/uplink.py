"""An agent's connection to the coordinator, which it starts, finds, or replaces."""

import asyncio
import errno
import fcntl
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import batched, takewhile
from pathlib import Path

from megatron_ntp import background
from megatron_ntp.agent import command, interfaces, joining, node_request, slurm
from megatron_ntp.agent.flags import Launch, is_this_machine
from megatron_ntp.agent.node_request import NodeRequests
from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.coordinator import terms
from megatron_ntp.coordinator.election import Election, Resignation
from megatron_ntp.coordinator.lease import Lease
from megatron_ntp.coordinator.listener import Listener, is_alive
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.coordinator.server import GIVEN_UP, CoordinatorServer
from megatron_ntp.coordinator.watchdog import STARTUP_SECONDS
from megatron_ntp.errors import UserError
from megatron_ntp.events.journal import Journal
from megatron_ntp.loggers.relay import Relay
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import token, wire

_RETRY_SECONDS = 0.2
_PROBES_AT_ONCE = 64
"""More than a rack has agents, so that a silent rack takes one wait."""
_SEARCHES = 8


class Uplink:
    def __init__(
        self, launch: Launch, config: NtpConfig, log_dir: Path, job_token: str, launched: float
    ) -> None:
        self._launch, self._config, self._log_dir = launch, config, log_dir
        self._token, self._launched = job_token, launched
        self.agent, self._command = launch.node, command.digests(launch)
        if launch.node:
            ranks = launch.ranks_per_node
            self.agent = config.rank_at(launch.node * ranks, launch.nodes * ranks) // ranks
        self._first_local_rank = launch.first_local_rank
        self._whole_command = joining.command_of(launch)
        self._requests = (
            NodeRequests(launch.replace_node, log_dir)
            if launch.replace_node and config.enabled
            else None
        )
        self.bind_address = "127.0.0.1" if launch.master_address == "127.0.0.1" else ""
        self.mirror_port = 0
        self._address = launch.local_address
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[bytes] = []
        self._listener: Listener | None = None
        self.server: CoordinatorServer | None = None
        self._serving: asyncio.Task[None] | None = None
        self._members: m.Members | None = None
        self._leader: m.Seat | None = None
        self._stamp: float | None = None
        self._promised_until = -math.inf
        self._missed_at = -math.inf
        """The earliest that the job can have gone on without this agent."""

    @property
    def is_coordinator(self) -> bool:
        return self.server is not None

    def send(self, message: m.AgentToCoordinator) -> None:
        line = wire.AGENT_TO_COORDINATOR.encode(message)
        if self._writer is None:
            self._unsent.append(line)
        elif not self._writer.is_closing():
            self._writer.write(line)

    async def receive(self) -> m.Instruction | None:
        """The next message, or None if the coordinator is gone. Raises if this agent is out."""
        # This process's own coordinator is late only when the whole process was paused.
        timeout = self._config.hang_timeout
        patience = None if self.server else timeout
        while message := await wire.COORDINATOR_TO_AGENT.read(self._reader, patience):
            match message:
                case m.Pong():
                    self._stamp, self._promised_until = message.stamp, time.monotonic() + timeout
                    if message.answers is not None:
                        self._missed_at = message.answers + timeout
                    if message.is_urgent:
                        self._ping()
                case m.Members():
                    self._members, self._leader = message, message.leader
                case m.Dismissed(cause):
                    raise UserError(cause)
                case _:
                    return message
        if self._writer:
            self._writer.close()
            self._writer = None
        return None

    def _ping(self) -> None:
        if self._writer:
            members = self._members
            is_leaders = members and members.leader == self._leader
            revision = members.revision if members and is_leaders else 0
            self.send(m.Ping(time.monotonic(), self._stamp, revision))

    async def keep_alive(self) -> None:
        while True:
            self._ping()
            if self._serving and self._serving.done():
                try:
                    self._serving.result()
                except Resignation as cause:
                    raise UserError(str(cause)) from None
            await asyncio.sleep(min(self._config.hang_timeout / 5, 5))

    async def join(self) -> m.Welcome:
        """Enter the job at its start, or with `--rejoin`. Returns the coordinator's welcome."""
        launch = self._launch
        seat, listener = (launch.master_address, launch.master_port), None
        if not launch.rejoin and not self.agent:
            listener = self._listen_as_first(*seat)
        await self._listen(listener or wire.listen(self.bind_address))
        if listener:
            seat = self._found_job(launch.master_address, listener.getsockname()[1])
        timeout = self._config.hang_timeout
        patience = token.HANDSHAKE_SECONDS + 3 * timeout if launch.rejoin else STARTUP_SECONDS
        deadline = time.monotonic() + patience
        while True:
            try:
                seat = self._last_term().seat if launch.rejoin else seat
                return await self._connect(seat, memory=None)
            except token.WrongToken as error:
                raise UserError(
                    f"the job at {seat[0]}:{seat[1]} has another token: every node needs the same "
                    "--ntp-log-dir, on a file system that they share"
                ) from error
            except OSError as error:
                if launch.rejoin and isinstance(error, ConnectionRefusedError):
                    deadline = min(deadline, time.monotonic() + token.HANDSHAKE_SECONDS)
                if time.monotonic() > deadline:
                    where = f"the coordinator at {seat[0]}:{seat[1]}"
                    raise UserError(f"cannot reach {where}: {error}") from error
            await asyncio.sleep(_RETRY_SECONDS)

    def _last_term(self) -> m.Term:
        if (term := terms.latest(self._log_dir)) is None:
            raise UserError(f"--rejoin: no job has used {self._log_dir} as its --ntp-log-dir")
        return term

    def _listen_as_first(self, address: str, port: int) -> socket.socket | None:
        if self.agent is None and not is_this_machine(address):
            return None
        try:
            return wire.listen(self.bind_address, port)
        except (OSError, OverflowError) as error:
            if self.agent is None:
                return None  # another agent on this machine was first
            raise UserError(f"cannot listen on port {port}: {error}") from error

    async def _listen(self, port: socket.socket) -> None:
        await (listener := Listener(port, self._token, self._config.hang_timeout)).open()
        self._listener = listener

    def _found_job(self, address: str, port: int) -> m.Seat:
        if not self._lock_log_dir():
            raise UserError(f"another job is using {self._log_dir}; give this one an --ntp-log-dir")
        self.agent, previous = 0, terms.latest(self._log_dir)
        term = m.Term(previous.number + 1 if previous else 0, address, port, self._launched)
        with suppress(OSError):  # its election tries again
            terms.claim(self._log_dir, term)
        world_size = self._launch.nodes * self._launch.ranks_per_node
        job_id = os.environ.get("SLURM_JOB_ID")
        journal = self._coordinate(Lease(term, self._config.hang_timeout))
        journal.write("job_started", launched=self._launched, world_size=world_size, job_id=job_id)
        return term.seat

    def _lock_log_dir(self) -> bool:
        try:
            lock = os.open(self._log_dir / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno != errno.EWOULDBLOCK  # some parallel file systems have no locks
        return True

    def _coordinate(self, lease: Lease) -> Journal:
        assert self._listener
        roster = Roster(self._launch.nodes, self._launch.ranks_per_node)
        election = Election(lease, self._log_dir, self._token, self._config.hang_timeout)
        continued = self._launched if lease.members else None
        journal = Journal(self._log_dir, election.may_write, continued, self._config.labels)
        self.server = CoordinatorServer(
            self._config,
            roster,
            election,
            journal,
            self._listener.port,
            self._command,
            Relay(self._log_dir, self._launched),
            self._whole_command,
            self._requests.ask if self._requests else None,
        )
        self._listener.lead_to(self.server.greet)
        self._serving = asyncio.create_task(self.server.serve())
        return journal

    async def _connect(self, seat: m.Seat, memory: m.Memory | None) -> m.Welcome:
        assert self._listener
        began = time.monotonic()
        async with asyncio.timeout(self._config.hang_timeout):
            reader, writer = await asyncio.open_connection(*seat, limit=wire.LINE_LIMIT)
            try:
                await token.authenticate_stream(reader, writer, self._token, is_server=False)
                self._address = self._address or writer.get_extra_info("sockname")[0]
                where = self._whereabouts(self._address)
                shape = self._launch.nodes, self._launch.ranks_per_node
                join = m.Join(m.VERSION, self.agent, *shape, where, self._listener.port)
                join.members, join.memory, join.command = self._members, memory, self._command
                if self._launch.rejoin and not memory:
                    number = os.environ.get(node_request.NUMBER, "")
                    join.is_newcomer = True
                    join.request = int(number) if number.isdecimal() else None
                writer.write(wire.OPENING.encode(join))
                if (answer := await wire.REPLY.read(reader)) is None:
                    raise ConnectionResetError("the coordinator closed the connection")
            except BaseException:
                writer.close()
                raise
        if isinstance(answer, m.Answer):
            raise UserError(f"this node cannot join: {answer.refusal}")
        assert isinstance(answer, m.Welcome)
        self._first_local_rank = answer.first_local_rank
        self._reader, self._writer, self._stamp, self._leader = reader, writer, None, seat
        self.agent, self._launched = answer.agent, answer.launched
        if answer.members:
            self._members, self._leader = answer.members, answer.members.leader
            self._missed_at = began + self._config.hang_timeout
        writer.write(b"".join(self._unsent))
        self._unsent.clear()
        return answer

    def _whereabouts(self, address: str) -> m.AgentAddress:
        host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        rack, switch = os.environ.get("MEGATRON_NTP_RACK") or None, slurm.switch(os.environ)
        where = m.AgentAddress(host, address, self.mirror_port, rack, switch)
        where.first_local_rank = self._first_local_rank
        where.allocation = os.environ.get("SLURM_JOB_ID")
        may_choose = self._config.enabled and not (self._launch.local_address or self.bind_address)
        if may_choose and (fast := interfaces.faster_than(address)):
            where.fast_address = fast.address
            if self.agent == 0 and not self._members:
                say(f"the mirror uses {fast.name}, at {fast.megabits / 1000:g} Gb/s")
        return where

    async def fail_over(self, remember: Callable[[], m.Memory]) -> None:
        """Follow the most senior agent that answers, or else be the coordinator."""
        if self.server:
            raise UserError(GIVEN_UP)
        assert self._members and self._listener and self._address
        own, timeout = (self._address, self._listener.port), self._config.hang_timeout
        left = {self._leader or self._members.leader, self._members.leader}
        dead: set[m.Seat] = set()
        await self._outlast_promise(dead)
        members = [each.seat for each in self._members.members if not each.is_out]
        seniors = [seat for seat in takewhile(own.__ne__, members) if seat not in left]
        for _ in range(_SEARCHES):
            if not (senior := await self._first_alive(seniors, dead)) and not self.server:
                seniors = []
                self._stand(own, dead)
            with suppress(OSError):
                await self._connect(senior or own, remember())
                return
            await asyncio.sleep(min(timeout / 5, 5))
        raise UserError("this node has lost its coordinator, and no other takes it in")

    async def _outlast_promise(self, dead: set[m.Seat]) -> None:
        assert self._members
        leader = self._leader or self._members.leader
        while (seconds := self._promised_until - time.monotonic()) > 0:
            if leader and await self._probe(leader, seconds, dead) is False:
                return
            await asyncio.sleep(min(seconds, _RETRY_SECONDS))

    async def _probe(self, seat: m.Seat, patience: float, dead: set[m.Seat]) -> bool | None:
        answer = await is_alive(seat, self._token, patience)
        if answer is False and time.monotonic() < self._missed_at:
            dead.add(seat)
        return answer

    async def _first_alive(self, seats: list[m.Seat], dead: set[m.Seat]) -> m.Seat | None:
        patience = self._config.hang_timeout / 2
        # The first alone, as it is nearly always alive and all agents ask at once.
        for some in (seats[:1], *batched(seats[1:], _PROBES_AT_ONCE)):
            answers = await asyncio.gather(*(self._probe(seat, patience, dead) for seat in some))
            if any(answers):
                return some[answers.index(True)]
        return None

    def _stand(self, own: m.Seat, dead: set[m.Seat]) -> None:
        assert self._members
        lease = Lease(m.Term(0, *own, self._launched), self._config.hang_timeout, self._missed_at)
        lease.learn(self._members, time.monotonic())
        lease.own = own
        for seat in dead:
            lease.bury(seat)
        background.start(self._lock_log_dir)
        self._coordinate(lease)

    async def close(self, leaves_last: bool = False) -> None:
        if self._writer:
            self._writer.close()
        if self.server and self._serving and not self._serving.done():
            await self.server.close_log()
            # The server's own patience is short, and ranks may have much of their script left.
            while not await self.server.wait_for_agents_to_leave() and leaves_last:
                pass
        if self._serving:
            self._serving.cancel()
            await asyncio.gather(self._serving, return_exceptions=True)
        if self._listener:
            self._listener.close()
        if self._requests:
            await self._requests.wait_for_withdrawals()
        if self.server:
            await self.server.loggers.close()
