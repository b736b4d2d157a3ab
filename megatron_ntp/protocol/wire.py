"""Messages as lines of JSON over sockets and pipes. Nothing that arrives is ever unpickled."""

import asyncio
import socket
from typing import Any

import msgspec

from megatron_ntp.protocol import messages as m

LOOPBACK = "127.0.0.1"
LINE_LIMIT = 2**24
BACKLOG = 4096
"""All of a job's agents may connect at once."""


class Channel[M: m.Message]:
    """One direction between two kinds of process, and the messages that it carries."""

    def __init__(self, messages: Any) -> None:
        self._decoder: msgspec.json.Decoder[M] = msgspec.json.Decoder(messages)

    def encode(self, message: M) -> bytes:
        return msgspec.json.encode(message) + b"\n"

    def decode(self, line: bytes | bytearray) -> M:
        """Raises `ValueError` for a line that is none of this channel's messages."""
        return self._decoder.decode(line)

    async def read(self, reader: asyncio.StreamReader, patience: float | None = None) -> M | None:
        line = await read_line(reader, patience)
        return self.decode(line) if line else None


RANK_TO_AGENT = Channel[m.RankToAgent](m.RankToAgent)
AGENT_TO_RANK = Channel[m.AgentToRank](m.AgentToRank)
AGENT_TO_COORDINATOR = Channel[m.AgentToCoordinator](m.AgentToCoordinator)
COORDINATOR_TO_AGENT = Channel[m.CoordinatorToAgent](m.CoordinatorToAgent)
OPENING = Channel[m.Opening](m.Opening)
REPLY = Channel[m.Reply](m.Reply)
AGENT_TO_ZYGOTE = Channel[m.AgentToZygote](m.AgentToZygote)
ZYGOTE_TO_AGENT = Channel[m.ZygoteToAgent](m.ZygoteToAgent)
AGENT_TO_GUARDIAN = Channel[m.AgentToGuardian](m.AgentToGuardian)
GUARDIAN_TO_AGENT = Channel[m.GuardianToAgent](m.GuardianToAgent)
RANK_TO_STORE = Channel[m.Access](m.Access)
STORE_TO_RANK = Channel[m.StoreToRank](m.StoreToRank)


async def read_line(reader: asyncio.StreamReader, patience: float | None = None) -> bytes | None:
    """None once the other end is gone, or has been silent for too long."""
    # In two halves: after a suspended job resumes, the first runs out before anyone can speak.
    for _ in range(2):
        try:
            async with asyncio.timeout(patience and patience / 2):
                line = await reader.readline()
        except TimeoutError:
            continue
        except OSError:
            break
        return line if line.endswith(b"\n") else None
    return None


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := connection.recv_into(buffer, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError("the connection closed in mid-message")
        buffer = buffer[count:]


def receive_exactly(connection: socket.socket, size: int) -> bytearray:
    receive_into(connection, memoryview(data := bytearray(size)))
    return data


def listen(address: str, port: int = 0) -> socket.socket:
    """A listening socket; an empty address means every interface."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=BACKLOG
        )
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=BACKLOG)


def free_port() -> int:
    """For a listener that starts later. For a minute, Linux gives it to nobody who asks for any."""
    with listen(LOOPBACK) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()  # the end that closes first is left in TIME_WAIT
        return probe.getsockname()[1]
