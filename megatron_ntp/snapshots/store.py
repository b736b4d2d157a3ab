"""An agent's part of the mirror: snapshots in its memory, where they outlive the ranks.

Each is an anonymous memory file, so it is private to the job's user, is not bound by the size of
/dev/shm, and is gone with the agent however that ends.
"""

import errno
import mmap
import os
import socket
import struct
import threading
import time
from collections.abc import Buffer, Callable, Iterable
from contextlib import suppress

from megatron_ntp import background
from megatron_ntp.layout.mirror import Key
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.messages import Access, AgentAddress, Denied, Granted
from megatron_ntp.protocol.token import HANDSHAKE_SECONDS, authenticate

_MOST_STRANGERS = 256
_RETRY_SECONDS, _TRIAL_SECONDS = 0.1, 1.5
_ZEROS = bytes(2**20)
_MAPPED_BY_A_READ = 2**16
"""Linux maps this many bytes around a read's fault, and only one page for a write's."""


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
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.memory = memoryview(b"")
        self.is_being_written = False
        self.resize(size)

    def resize(self, size: int) -> None:
        """All its pages are then there, and mapped."""
        descriptor, present = self._file.fileno(), len(self.memory)
        self.memory = memoryview(b"")  # until it is whole
        os.ftruncate(descriptor, size)
        memory = memoryview(mmap.mmap(descriptor, size))
        # In pieces, as MAP_POPULATE would hold up every other thread that allocates.
        for start in range(0, size, len(_ZEROS)):
            piece = memory[start:][: len(_ZEROS)]
            # Through the mapping, a lack of memory would show only as SIGBUS.
            is_new = start + len(piece) > present
            if is_new and os.pwrite(descriptor, _ZEROS[: len(piece)], start) < len(piece):
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            bytes(piece[::_MAPPED_BY_A_READ])
        self.memory = memory

    def blank_front(self, size: int) -> None:
        front = self.memory[:size]
        front[:] = bytes(len(front))


class MirrorStore:
    def __init__(self, listener: socket.socket, token: str) -> None:
        self._listener, self._token = listener, token
        self._files: dict[Key, _MemoryFile] = {}
        self._generation = 0
        self._strangers: list[socket.socket] = []
        """Connections that have yet to prove themselves. The oldest makes room for a new one."""
        self._changed = threading.Condition()
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def keep_only(
        self, is_needed: Callable[[Key], bool], generation: int, goes_on: Callable[[int], bool]
    ) -> None:
        """Free the rest, and refuse writes from ranks that are still in an older generation.

        A rank that `goes_on` with snapshots here has left its old ones, and gets their memory.
        """
        with self._changed:
            self._generation = generation
            old = {key: self._files.pop(key) for key in list(self._files) if not is_needed(key)}
            for key in (key for key, file in old.items() if not file.is_being_written):
                for heir in (Key(generation, key.rank, slot) for slot in (0, 1)):
                    is_vacant = heir not in self._files and not self._must_wait_for_room(heir)
                    if is_vacant and goes_on(key.rank):
                        self._files[heir] = old[key]
                        old[key].blank_front(mmap.PAGESIZE)
                        break
            self._changed.notify_all()
        if old:
            background.start(old.clear)  # a gigabyte takes a quarter of a second

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
                self._strangers.append(connection)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):  # no descriptor or no thread is left, for now
                time.sleep(_RETRY_SECONDS)
            with suppress(OSError, IndexError):
                if len(self._strangers) > _MOST_STRANGERS:
                    self._strangers.pop(0).shutdown(socket.SHUT_RDWR)

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            try:
                authenticate(connection, self._token, is_server=True)
            finally:
                with suppress(ValueError):
                    self._strangers.remove(connection)
            while True:
                self._answer(connection, wire.RANK_TO_STORE.decode(_receive(connection)))

    def _existing(self, key: Key) -> _MemoryFile:
        if not (file := self._files.get(key)):
            raise MirrorError(f"no snapshot of rank {key.rank} is here")
        return file

    def _refuse_if_ended(self, key: Key) -> None:
        if key.generation < self._generation:
            raise MirrorError(f"generation {key.generation} has ended")

    def _must_wait_for_room(self, key: Key) -> bool:
        """The budget is two slots a rank. Until a generation commits, one is the last one's."""
        is_second = key.slot == 1 and key.generation >= self._generation
        return is_second and any(held.generation < key.generation for held in self._files)

    def _claim(self, key: Key, size: int) -> _MemoryFile:
        """A file of that size, marked as being written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._must_wait_for_room(key))
            self._refuse_if_ended(key)
            if file := self._files.get(key):
                file.is_being_written = True
        # These are too slow to hold the lock for: the agent's loop takes it.
        if not file:
            file = _MemoryFile(size)
        elif len(file.memory) != size:
            file.resize(size)
        with self._changed:
            self._refuse_if_ended(key)
            self._files[key], file.is_being_written = file, True
            return file

    def _answer(self, connection: socket.socket, request: Access) -> None:
        key, size, offset = request.key, request.size, request.offset
        is_read = request.operation == "read"
        try:
            file = self._existing(key) if is_read else self._claim(key, size)
            if offset + size > len(file.memory):
                raise MirrorError("the snapshot is shorter than its header says")
        except (MirrorError, OSError) as error:
            denied = Denied(str(error), is_full=isinstance(error, OSError))
            return _send(connection, wire.STORE_TO_RANK.encode(denied))
        granted = wire.STORE_TO_RANK.encode(Granted(file.path))
        if is_read:
            _send(connection, granted)
            return connection.sendall(file.memory[offset:][:size])
        try:
            if request.operation == "write":
                _send(connection, granted)
                file.blank_front(request.front)
                wire.receive_into(connection, file.memory[request.front :])
                wire.receive_into(connection, file.memory[: request.front])
        finally:
            file.is_being_written = False
        _send(connection, granted)  # after a write, as the receipt


class MirrorClient:
    """A connection to one agent's store."""

    def __init__(self, agent: AgentAddress, token: str) -> None:
        with suppress(OSError):  # the fast network may have no route there, or have failed
            if agent.fast_address:
                self._connect((agent.fast_address, agent.mirror_port), token, _TRIAL_SECONDS)
                return
        self._connect((agent.address, agent.mirror_port), token, HANDSHAKE_SECONDS)

    def _connect(self, address: tuple[str, int], token: str, patience: float) -> None:
        self._connection = socket.create_connection(address, patience)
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

    def reserve(self, key: Key, size: int) -> None:
        """Create a snapshot ahead of its first `write`."""
        self._request(Access("create", key, size))

    def write(self, key: Key, size: int, parts: Iterable[Buffer], front: int = 0) -> None:
        """`parts` are the bytes from `front` on, and then those before it."""
        self._request(Access("write", key, size, front=front))
        try:
            for part in parts:
                self._connection.sendall(part)
        except BaseException:
            self.close()  # the store would take the next request for the rest of this snapshot
            raise
        _receive(self._connection)

    def read(self, key: Key, offset: int, size: int) -> bytearray:
        self._request(Access("read", key, size, offset))
        return wire.receive_exactly(self._connection, size)

    def view(self, key: Key) -> mmap.mmap:
        """A snapshot in this agent's own store, without a copy."""
        with open(self._request(Access("read", key, 0)), "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def close(self) -> None:
        """Also wakes a thread that is blocked on this connection."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()
