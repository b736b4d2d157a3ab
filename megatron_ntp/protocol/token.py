"""The job's token, and the proof at the start of each connection that both ends know it."""

import asyncio
import hmac
import os
import secrets
import socket
from pathlib import Path

from megatron_ntp.errors import UserError
from megatron_ntp.protocol.wire import receive_exactly

HANDSHAKE_SECONDS = 10.0
_NONCE_BYTES = _PROOF_BYTES = 32


class WrongToken(ConnectionError):
    pass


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
