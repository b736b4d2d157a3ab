"""JSON lines over sockets, behind a proof that both ends know the job's token.

Nothing that arrives from the network is ever unpickled.
"""

import asyncio
import hmac
import json
import os
import secrets
import socket
from pathlib import Path
from typing import Any

from megatron_ntp.errors import UserError

type Message = dict[str, Any]

LINE_LIMIT = 2**24
HANDSHAKE_SECONDS = 10.0
_NONCE_BYTES = _PROOF_BYTES = 32


class WrongToken(ConnectionError):
    pass


def encode(kind: str, **fields: Any) -> bytes:
    return encode_message({"type": kind, **fields})


def encode_message(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def publish(path: Path, text: str) -> bool:
    """Create a private file with all its text at once. False if another process got there first."""
    draft = path.with_name(f".{secrets.token_hex(8)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
        os.link(draft, path)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def job_token(log_dir: Path, create: bool = False) -> str:
    """Whoever can read this file in the log directory is a member of the job."""
    path = log_dir / "token"
    try:
        if create and not path.exists():
            log_dir.mkdir(parents=True, exist_ok=True)
            publish(path, secrets.token_hex(32))
        return path.read_text()
    except OSError as error:
        raise UserError(f"cannot use {log_dir} as a job's log directory: {error}") from error


class _Handshake:
    """Each end sends a nonce, then a proof. The role in a proof keeps it from being echoed."""

    def __init__(self, token: str, is_server: bool) -> None:
        self._token, self._is_server = token.encode(), is_server
        self.nonce = secrets.token_bytes(_NONCE_BYTES)

    def prove(self, their_nonce: bytes) -> bytes:
        return hmac.digest(self._token, bytes([self._is_server]) + their_nonce, "sha256")

    def verify(self, proof: bytes) -> None:
        expected = hmac.digest(self._token, bytes([not self._is_server]) + self.nonce, "sha256")
        if not hmac.compare_digest(proof, expected):
            raise WrongToken("the other end does not have this job's token")


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := connection.recv_into(buffer)):
            raise ConnectionResetError("the connection closed in mid-message")
        buffer = buffer[count:]


def receive_exactly(connection: socket.socket, size: int) -> bytearray:
    receive_into(connection, memoryview(data := bytearray(size)))
    return data


def authenticate(connection: socket.socket, token: str, is_server: bool) -> None:
    handshake = _Handshake(token, is_server)
    connection.settimeout(HANDSHAKE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(handshake.nonce)
    connection.sendall(handshake.prove(bytes(receive_exactly(connection, _NONCE_BYTES))))
    handshake.verify(bytes(receive_exactly(connection, _PROOF_BYTES)))
    connection.settimeout(None)


async def authenticate_stream(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, token: str, is_server: bool
) -> None:
    handshake = _Handshake(token, is_server)
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            writer.write(handshake.nonce)
            writer.write(handshake.prove(await reader.readexactly(_NONCE_BYTES)))
            handshake.verify(await reader.readexactly(_PROOF_BYTES))
    except asyncio.IncompleteReadError as error:
        raise ConnectionResetError("the connection closed during the handshake") from error


async def read_message(
    reader: asyncio.StreamReader, patience: float | None = None
) -> Message | None:
    """The next message; None once the other end is gone, or has been silent for too long."""
    # In two halves: after a suspended job resumes, the first runs out before anyone can speak.
    for _ in range(2):
        try:
            async with asyncio.timeout(patience and patience / 2):
                line = await reader.readline()
        except TimeoutError:
            continue
        except OSError:
            break
        return json.loads(line) if line.endswith(b"\n") else None
    return None


def listen(address: str, port: int = 0) -> socket.socket:
    """A listening socket; an empty address means every interface."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
        )
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=4096)


def free_port() -> int:
    with listen("127.0.0.1") as probe:
        return probe.getsockname()[1]
