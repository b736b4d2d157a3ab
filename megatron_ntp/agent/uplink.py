"""An agent's connection to the coordinator, which it starts, finds, or replaces."""

import asyncio
import errno
import fcntl
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from megatron_ntp.agent.flags import Launch, is_this_machine
from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator import terms
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.coordinator.server import CoordinatorServer
from megatron_ntp.coordinator.watchdog import STARTUP_SECONDS
from megatron_ntp.errors import UserError
from megatron_ntp.events.journal import Journal
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import token, wire

_RETRY_SECONDS = 0.2


class Uplink:
    def __init__(
        self, launch: Launch, config: NtpConfig, log_dir: Path, job_token: str, launched: float
    ) -> None:
        self._launch, self._config, self._log_dir = launch, config, log_dir
        self._token, self._launched = job_token, launched
        self.agent = launch.node
        self.bind_address = "127.0.0.1" if launch.master_address == "127.0.0.1" else ""
        self.mirror_port = 0
        self._address = launch.local_address
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[bytes] = []
        self._serving: list[asyncio.Task[None]] = []
        self._server: CoordinatorServer | None = None

    @property
    def is_coordinator(self) -> bool:
        return self._server is not None

    def send(self, message: m.AgentToCoordinator) -> None:
        line = wire.AGENT_TO_COORDINATOR.encode(message)
        if self._writer is None:
            self._unsent.append(line)
        elif not self._writer.is_closing():
            self._writer.write(line)

    async def receive(self) -> m.CoordinatorToAgent | None:
        """The next message, or None if the coordinator is gone."""
        # This process's own coordinator is late only when the whole process was paused.
        patience = None if self._server else self._config.hang_timeout
        message = await wire.COORDINATOR_TO_AGENT.read(self._reader, patience)
        if message is None and self._writer:
            self._writer.close()
            self._writer = None
        return message

    async def keep_alive(self) -> None:
        while True:
            if self._writer:
                self.send(m.Ping())
            await asyncio.sleep(min(self._config.hang_timeout / 5, 5))

    async def join(self) -> m.Welcome:
        """Enter the job at its start, or with `--rejoin`. Returns the coordinator's welcome."""
        launch = self._launch
        address, port = launch.master_address, launch.master_port
        if launch.rejoin:
            if (term := terms.latest(self._log_dir)) is None:
                raise UserError(f"--rejoin: no job has used {self._log_dir} as its --ntp-log-dir")
            address, port = term.address, term.port
        elif self.agent == 0 or (self.agent is None and is_this_machine(address)):
            port = self._found_job(address, port)
        deadline = time.time() + (token.HANDSHAKE_SECONDS if launch.rejoin else STARTUP_SECONDS)
        while True:
            try:
                return await self._connect(address, port, memory=None)
            except token.WrongToken as error:
                raise UserError(
                    f"the job at {address}:{port} has another token: every node needs the same "
                    "--ntp-log-dir, on a file system that they share"
                ) from error
            except OSError as error:
                if time.time() > deadline:
                    raise UserError(f"cannot reach node 0 at {address}:{port}: {error}") from error
            await asyncio.sleep(_RETRY_SECONDS)

    def _found_job(self, address: str, port: int) -> int:
        try:
            listener = wire.listen(self.bind_address, port)
        except (OSError, OverflowError) as error:
            if self.agent is None:
                return port  # another agent on this machine was first
            raise UserError(f"cannot listen on port {port}: {error}") from error
        if not self._lock_log_dir():
            raise UserError(f"another job is using {self._log_dir}; give this one an --ntp-log-dir")
        self.agent, previous = 0, terms.latest(self._log_dir)
        term = m.Term(previous.number + 1 if previous else 0, address, listener.getsockname()[1])
        terms.claim(self._log_dir, term)
        journal = Journal(self._log_dir)
        world_size = self._launch.nodes * self._launch.ranks_per_node
        job_id = os.environ.get("SLURM_JOB_ID")
        journal.write("job_started", launched=self._launched, world_size=world_size, job_id=job_id)
        self._coordinate(listener, term, journal, is_successor=False)
        return term.port

    def _lock_log_dir(self) -> bool:
        try:
            lock = os.open(self._log_dir / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno != errno.EWOULDBLOCK  # some parallel file systems have no locks
        return True

    def _coordinate(
        self, listener: socket.socket, term: m.Term, journal: Journal, is_successor: bool
    ) -> None:
        roster = Roster(self._launch.nodes, self._launch.ranks_per_node)
        self._server = CoordinatorServer(
            self._config,
            roster,
            self._log_dir,
            term,
            self._token,
            journal,
            self._launched,
            is_successor,
        )
        self._serving.append(asyncio.create_task(self._server.serve(listener)))

    async def _connect(self, address: str, port: int, memory: m.Memory | None) -> m.Welcome:
        async with asyncio.timeout(self._config.hang_timeout):
            reader, writer = await asyncio.open_connection(address, port, limit=wire.LINE_LIMIT)
            try:
                await token.authenticate_stream(reader, writer, self._token, is_server=False)
                self._address = self._address or writer.get_extra_info("sockname")[0]
                host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
                where = m.AgentAddress(host, self._address, self.mirror_port)
                shape = self._launch.nodes, self._launch.ranks_per_node
                join = m.Join(m.VERSION, self.agent, *shape, where, memory)
                writer.write(wire.OPENING.encode(join))
                if (answer := await wire.REPLY.read(reader)) is None:
                    raise ConnectionResetError("the coordinator closed the connection")
            except BaseException:
                writer.close()
                raise
        if isinstance(answer, m.Answer):
            raise UserError(f"this node cannot join: {answer.refusal}")
        self._reader, self._writer = reader, writer
        self.agent, self._term = answer.agent, answer.term
        self._launched = answer.launched
        writer.write(b"".join(self._unsent))
        self._unsent.clear()
        return answer

    async def fail_over(self, remember: Callable[[], m.Memory]) -> None:
        """Find the coordinator again, or become it. Raises if the job has given this agent up."""
        suspect = self._term
        while True:
            term = terms.latest(self._log_dir) or suspect
            if self._server and term != self._server.term:
                raise UserError("the job has given this node up")
            with suppress(OSError):
                await self._connect(term.address, term.port, remember())
                return
            if term == suspect:
                listener = wire.listen(self.bind_address)
                mine = m.Term(term.number + 1, self._address or "", listener.getsockname()[1])
                if terms.claim(self._log_dir, mine):
                    self._lock_log_dir()
                    (journal := Journal(self._log_dir)).catch_up()
                    self._coordinate(listener, mine, journal, is_successor=True)
                else:
                    listener.close()
            suspect = term

    async def close(self, leaves_last: bool = False) -> None:
        if self._writer:
            self._writer.close()
        while self._server:
            # The server's own patience is short, and ranks may have much of their script left.
            with suppress(TimeoutError):
                async with asyncio.timeout(token.HANDSHAKE_SECONDS / 2 if leaves_last else None):
                    await self._server.wait_for_agents_to_leave()
                break
        for task in self._serving:
            task.cancel()
