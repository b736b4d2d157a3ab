"""A node's part of the mirror: snapshots in its agent's memory, where they outlive the ranks.

Each is an anonymous memory file, so it is private to the job's user, is not bound by the size of
/dev/shm, and is gone with the agent however that ends.
"""

import json
import mmap
import os
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from megatron_ntp.protocol import wire


class Key(NamedTuple):
    generation: int
    rank: int
    slot: int


class MirrorError(Exception):
    """A copy of a snapshot is missing or damaged."""


def _send(connection: socket.socket, **fields: Any) -> None:
    text = json.dumps(fields).encode()
    connection.sendall(struct.pack("<I", len(text)) + text)


def _receive(connection: socket.socket) -> dict[str, Any]:
    (size,) = struct.unpack("<I", wire.receive_exactly(connection, 4))
    return json.loads(wire.receive_exactly(connection, size))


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

    def keep_only(self, generation: int, also: Callable[[Key], bool]) -> None:
        """Free what is older than `epoch`, and refuse writes from ranks that still live in it."""
        with self._lock:
            self._generation = generation
            self._files = {
                k: f for k, f in self._files.items() if k.generation >= generation or also(k)
            }

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            wire.authenticate(connection, self._token, is_server=True)
            while True:
                self._answer(connection, _receive(connection))

    def _file(self, key: Key, create_size: int | None) -> _MemoryFile:
        with self._lock:
            if create_size is not None and key.generation < self._generation:
                raise MirrorError(f"epoch {key.generation} has ended")
            if create_size is not None and key not in self._files:
                self._files[key] = _MemoryFile(create_size)
            if key not in self._files:
                raise MirrorError(f"no snapshot of rank {key.rank} is here")
            return self._files[key]

    def _answer(self, connection: socket.socket, request: dict[str, Any]) -> None:
        operation, size = request["operation"], request["size"]
        try:
            file = self._file(Key(*request["key"]), None if operation == "read" else size)
            if request.get("offset", 0) + size > len(file.memory):
                raise MirrorError("the snapshot is shorter than its header says")
        except (MirrorError, OSError) as error:
            return _send(connection, error=str(error), is_full=isinstance(error, OSError))
        _send(connection, path=file.path)
        if operation == "read":
            connection.sendall(file.memory[request["offset"] :][:size])
        elif operation == "write":
            wire.receive_into(connection, file.memory)
            _send(connection)


class MirrorClient:
    """A connection to one node's store."""

    def __init__(self, node: dict[str, Any], token: str) -> None:
        address = node["address"], node["mirror_port"]
        self._connection = socket.create_connection(address, wire.HANDSHAKE_SECONDS)
        wire.authenticate(self._connection, token, is_server=False)

    def _request(self, operation: str, key: Key, size: int, **fields: Any) -> str:
        _send(self._connection, operation=operation, key=key, size=size, **fields)
        if "error" in (answer := _receive(self._connection)):
            if answer["is_full"]:
                raise MemoryError(f"no host memory for a {size}-byte snapshot: {answer['error']}")
            raise MirrorError(answer["error"])
        return answer["path"]

    def map(self, key: Key, size: int) -> mmap.mmap:
        """Create a snapshot in this node's own store, to be written in place."""
        with open(self._request("create", key, size), "r+b") as file:
            return mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def write(self, key: Key, data: mmap.mmap) -> None:
        self._request("write", key, len(data))
        self._connection.sendall(data)
        _receive(self._connection)

    def read(self, key: Key, offset: int, size: int) -> bytearray:
        self._request("read", key, size, offset=offset)
        return wire.receive_exactly(self._connection, size)

    def close(self) -> None:
        """Also wakes a thread that is blocked on this connection."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()
