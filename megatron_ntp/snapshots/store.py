"""An agent's part of the mirror: snapshots in its memory, where they outlive the ranks.

Each is an anonymous memory file, so it is private to the job's user, is not bound by the size of
/dev/shm, and is gone with the agent however that ends.
"""

import mmap
import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

from megatron_ntp.layout.mirror import Key
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.messages import Access, AgentAddress, Denied, Granted
from megatron_ntp.protocol.token import HANDSHAKE_SECONDS, authenticate


class MirrorError(Exception):
    """A copy of a snapshot is missing or damaged."""


def _send(connection: socket.socket, line: bytes) -> None:
    """With its length first, as a buffered read of a line could eat into a snapshot's bytes."""
    connection.sendall(struct.pack("<I", len(line)) + line)


def _receive(connection: socket.socket) -> bytearray:
    (size,) = struct.unpack("<I", wire.receive_exactly(connection, 4))
    return wire.receive_exactly(connection, size)


class _MemoryFile:
    def __init__(self, size: int) -> None:
        descriptor = os.memfd_create("megatron-ntp-mirror")
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115 - closed with the object
        os.fchmod(descriptor, 0o600)
        # Without this, a lack of memory would show only as SIGBUS at some later write.
        os.posix_fallocate(descriptor, 0, size)
        self.memory = memoryview(mmap.mmap(descriptor, size))
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"


class MirrorStore:
    def __init__(self, listener: socket.socket, token: str) -> None:
        self._listener, self._token = listener, token
        self._files: dict[Key, _MemoryFile] = {}
        self._generation = 0
        self._lock = threading.Lock()
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def keep_only(self, is_needed: Callable[[Key], bool], generation: int) -> None:
        """Free the rest, and refuse writes from ranks that are still in an older generation."""
        with self._lock:
            self._generation = generation
            self._files = {key: file for key, file in self._files.items() if is_needed(key)}

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            authenticate(connection, self._token, is_server=True)
            while True:
                self._answer(connection, wire.RANK_TO_STORE.decode(_receive(connection)))

    def _file(self, key: Key, create_size: int | None) -> _MemoryFile:
        with self._lock:
            if create_size is not None and key.generation < self._generation:
                raise MirrorError(f"generation {key.generation} has ended")
            if create_size is not None and key not in self._files:
                self._files[key] = _MemoryFile(create_size)
            if key not in self._files:
                raise MirrorError(f"no snapshot of rank {key.rank} is here")
            return self._files[key]

    def _answer(self, connection: socket.socket, request: Access) -> None:
        size, is_read = request.size, request.operation == "read"
        try:
            file = self._file(request.key, None if is_read else size)
            if request.offset + size > len(file.memory):
                raise MirrorError("the snapshot is shorter than its header says")
        except (MirrorError, OSError) as error:
            denied = Denied(str(error), is_full=isinstance(error, OSError))
            return _send(connection, wire.STORE_TO_RANK.encode(denied))
        _send(connection, granted := wire.STORE_TO_RANK.encode(Granted(file.path)))
        if is_read:
            connection.sendall(file.memory[request.offset :][:size])
        elif request.operation == "write":
            wire.receive_into(connection, file.memory)
            _send(connection, granted)  # again, as the receipt


class MirrorClient:
    """A connection to one agent's store."""

    def __init__(self, agent: AgentAddress, token: str) -> None:
        address = agent.address, agent.mirror_port
        self._connection = socket.create_connection(address, HANDSHAKE_SECONDS)
        authenticate(self._connection, token, is_server=False)

    def _request(self, request: Access) -> str:
        _send(self._connection, wire.RANK_TO_STORE.encode(request))
        answer = wire.STORE_TO_RANK.decode(_receive(self._connection))
        if isinstance(answer, Granted):
            return answer.path
        if answer.is_full:
            raise MemoryError(f"no host memory for a {request.size}-byte snapshot: {answer.cause}")
        raise MirrorError(answer.cause)

    def map(self, key: Key, size: int) -> mmap.mmap:
        """Create a snapshot in this agent's own store, to be written in place."""
        with open(self._request(Access("create", key, size)), "r+b") as file:
            return mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def write(self, key: Key, data: mmap.mmap) -> None:
        self._request(Access("write", key, len(data)))
        self._connection.sendall(data)
        _receive(self._connection)

    def read(self, key: Key, offset: int, size: int) -> bytearray:
        self._request(Access("read", key, size, offset))
        return wire.receive_exactly(self._connection, size)

    def close(self) -> None:
        """Also wakes a thread that is blocked on this connection."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()
