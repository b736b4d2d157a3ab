"""Each agent's port. It shows that the agent lives, and leads to its coordinator if it has one."""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from megatron_ntp.protocol import token, wire
from megatron_ntp.protocol.messages import Seat

type Host = Callable[[bytes, asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
"""Is given a connection, with its first line."""


class Listener:
    def __init__(self, listener: socket.socket, job_token: str, patience: float) -> None:
        """A caller waits `patience` for this agent to find out that it is to coordinate."""
        self._listener, self._token, self._patience = listener, job_token, patience
        self.port: int = listener.getsockname()[1]
        self._host: Host | None = None
        self._has_host = asyncio.Event()

    async def open(self) -> None:
        self._server = await asyncio.start_server(
            self._accept, sock=self._listener, limit=wire.LINE_LIMIT, backlog=wire.BACKLOG
        )

    def lead_to(self, host: Host) -> None:
        self._host = host
        self._has_host.set()

    def close(self) -> None:
        self._server.close()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, asyncio.CancelledError):
                await token.authenticate_stream(reader, writer, self._token, is_server=True)
                if line := await wire.read_line(reader, token.HANDSHAKE_SECONDS):
                    async with asyncio.timeout(self._patience):
                        await self._has_host.wait()
                    assert self._host
                    await self._host(line, reader, writer)
        finally:
            writer.close()


async def is_alive(seat: Seat, job_token: str, patience: float) -> bool | None:
    """None if that is not known. Only a machine that says that the port is closed proves death."""
    try:
        async with asyncio.timeout(patience):
            while True:
                reader, writer = await asyncio.open_connection(*seat)
                try:
                    # A process that is exiting may still accept.
                    with suppress(ConnectionResetError, BrokenPipeError):
                        await token.authenticate_stream(reader, writer, job_token, is_server=False)
                        return True
                finally:
                    writer.close()
                await asyncio.sleep(0.02)
    except OSError as error:
        return False if error.errno == errno.ECONNREFUSED else None
