"""Copies a healthy rank's shard of the training state to the mirror, beside the next step.

A snapshot is a header, a checksum for each block of the body, and the body. The header is plain
values, after their size and CRC. The body is the stage's layout and an index in JSON, then the
buffers and the owned tensors. It never leaves memory, so the format may change between releases.

The body moves in chunks. One thread copies them from the device, and never waits for the network.
Another sums each chunk that has arrived and sends it to the buddy. In both copies the header is
blank until the body is whole.
"""

import json
import mmap
import struct
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch

from megatron_ntp import device, values
from megatron_ntp.layout.shards import StageShards
from megatron_ntp.snapshots.manifest import dtype_name
from megatron_ntp.snapshots.state import TrainingState
from megatron_ntp.snapshots.store import Key, MirrorClient

PREFIX = struct.Struct("<II")
OFFSETS = struct.Struct("<5Q")
BLOCK_BYTES = 4096
USUAL_HEADER_BYTES = 16 * BLOCK_BYTES
"""A larger header gets twice the room that it needs, as it may be growing."""
CHECKSUM_BYTES = 8
MIN_CHUNK_BYTES = 4 * 2**20
MAX_CHUNKS = 64
"""Each chunk costs the training thread a few calls."""


class Offsets(NamedTuple):
    """Where each part of a snapshot begins, after its header."""

    checksums: int
    body: int
    index_: int
    buffers: int
    tensors: int


class Stored(NamedTuple):
    """A parameter's part in a snapshot. Its entries follow one another, in this order."""

    offset: int
    """From `Offsets.tensors`."""
    length: int
    dtypes: dict[str, str]


def checksums(blocks: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """Each block's words, summed with wrap-around."""
    return torch.sum(blocks.view(torch.int64).view(-1, BLOCK_BYTES // CHECKSUM_BYTES), 1, out=out)


def _blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)


def _owned_tensors(
    state: TrainingState, shards: StageShards, group_rank: int
) -> tuple[list[torch.Tensor], dict[str, Stored]]:
    tensors, index, offset = [], {}, 0
    for param, (start, stop) in shards.owned_by(group_rank):
        held = state.held[param.name]
        assert held.window[0] <= start and stop <= held.window[1], param.name
        parts = [t[start - held.window[0] : stop - held.window[0]] for t in held.tensors.values()]
        dtypes = {key: dtype_name(tensor) for key, tensor in held.tensors.items()}
        index[param.name] = Stored(offset, stop - start, dtypes)
        tensors += [part.view(torch.uint8) for part in parts]
        offset += sum(part.nbytes for part in parts)
    return tensors, index


def _chunks(buffers: list[torch.Tensor], owned: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Small tensors are put together, and large ones are cut. There is at least one chunk."""
    size = max(MIN_CHUNK_BYTES, sum(tensor.nbytes for tensor in owned) // MAX_CHUNKS)
    pieces = (piece for tensor in owned for piece in tensor.split(size))
    chunks, filled = [[buffer.view(torch.uint8) for buffer in buffers]], 0
    for piece in pieces:
        if filled >= size:
            chunks.append([])
            filled = 0
        chunks[-1].append(piece)
        filled += piece.nbytes
    return chunks


class _Contents:
    """What a snapshot of the state has, for as long as the optimizer keeps its tensors."""

    def __init__(
        self, state: TrainingState, shards: StageShards, group_rank: int, header_bytes: int
    ) -> None:
        self.held = state.held
        owned, stored = _owned_tensors(state, shards, group_rank)
        self.sources = _chunks([*state.buffers.values()], owned)
        listed = {"buffers": {name: len(b) for name, b in state.buffers.items()}, "tensors": stored}
        layout, index = (json.dumps(each).encode() for each in (shards.to_json(), listed))
        owned_bytes = sum(tensor.nbytes for tensor in owned)
        all_bytes = owned_bytes + sum(tensor.nbytes for tensor in state.buffers.values())
        blocks = _blocks(len(layout) + len(index) + all_bytes)
        body = header_bytes + BLOCK_BYTES * _blocks(CHECKSUM_BYTES * blocks)
        self.nbytes = end = body + BLOCK_BYTES * blocks
        self.offsets = Offsets(
            header_bytes, body, body + len(layout), end - all_bytes, end - owned_bytes
        )
        self.text = (layout + index).ljust(self.offsets.buffers - body)


class _Slot:
    def __init__(self, memory: mmap.mmap, contents: _Contents) -> None:
        offsets = contents.offsets
        memory[offsets.body : offsets.buffers] = contents.text
        self._memory, self.offsets = memoryview(memory), offsets
        self.pinned = torch.frombuffer(memory, dtype=torch.uint8)
        sizes = [[source.numel() for source in chunk] for chunk in contents.sources]
        chunks = self.pinned[offsets.buffers :].split(list(map(sum, sizes)))
        self.targets = [chunk.split(each) for chunk, each in zip(chunks, sizes, strict=True)]
        self._chunk_bytes = [chunk.nbytes for chunk in chunks]

    def blank_header(self) -> None:
        self._memory[: PREFIX.size] = bytes(PREFIX.size)

    def seal(self, copies: Sequence[Future[None]], header: bytes) -> Iterator[memoryview]:
        """Yields each run of blocks once it is copied and summed, and then all before the body."""
        body, end = self.offsets.body, self.offsets.buffers
        blocks = self.pinned[body:].view(-1, BLOCK_BYTES)
        sums = self.pinned[self.offsets.checksums : body].view(torch.int64)
        first = 0
        for copy, nbytes in zip(copies, self._chunk_bytes, strict=True):
            copy.result()
            end += nbytes
            last = (end - body) // BLOCK_BYTES  # a block that two chunks share goes with the later
            checksums(blocks[first:last], out=sums[first:last])
            yield self._memory[body + BLOCK_BYTES * first : body + BLOCK_BYTES * last]
            first = last
        prefix = PREFIX.pack(len(header), zlib.crc32(header))
        self._memory[: PREFIX.size + len(header)] = prefix + header
        yield self._memory[:body]


def _copy(slot: Future[_Slot], number: int, chunk: list[torch.Tensor]) -> None:
    if number == 0:
        slot.result().blank_header()
    if chunk:
        torch._foreach_copy_(slot.result().targets[number], chunk, True)


def _unpin(slot: Future[_Slot]) -> None:
    if not slot.exception():
        device.unpin(slot.result().pinned)


class Snapshots:
    def __init__(
        self,
        state: TrainingState,
        shards: StageShards,
        group_rank: int,
        key: Key,
        stores: Sequence[MirrorClient],
    ) -> None:
        """`stores` are this agent's store, then the buddy's if there is one."""
        self._state, self._describe = state, partial(_Contents, state, shards, group_rank)
        self._contents = self._describe(USUAL_HEADER_BYTES)
        self._key, self._device = key, device.current()
        self._store, self._buddy = stores[0], stores[1] if stores[1:] else None
        self._slots: dict[int, Future[_Slot]] = {}
        self._shapes: dict[int, tuple[Offsets, bytes]] = {}
        # Only the copier uses the connection to this agent's store, and only the sender the other.
        self._copier = ThreadPoolExecutor(1, "ntp-mirror-copy")
        self._sender = ThreadPoolExecutor(1, "ntp-mirror-send")
        self._stream = device.SideStream(self._copier)
        self._copies: list[Future[None]] = []
        self._may_send = threading.Event()

    @property
    def nbytes(self) -> int:
        return self._contents.nbytes

    def hold_sending(self) -> None:
        """Ask nothing of the buddy until `resume_sending`. It can be done once."""
        self._sender.submit(self._may_send.wait)

    def resume_sending(self) -> None:
        self._may_send.set()

    def prepare(self) -> None:
        """Have the next snapshot's memory allocated and pinned, here and at the buddy's.

        It returns at once. Any error is that snapshot's.
        """
        if self._key.slot not in self._slots:
            self._allocate(self._key)

    def _allocate(self, key: Key) -> None:
        contents, old = self._contents, self._slots.get(key.slot)
        self._slots[key.slot] = self._copier.submit(self._new_slot, key, contents, old)
        self._shapes[key.slot] = contents.offsets, contents.text
        if self._buddy:  # if this fails, the write tries again
            self._sender.submit(self._buddy.reserve, key, contents.nbytes)

    def start(self, numbers: dict[str, Any], done: Callable[[BaseException | None], None]) -> None:
        """Begin a snapshot. `done` is called once both copies exist, or with the error."""
        written, room = values.dumps(numbers), self._contents.offsets.checksums
        needed = PREFIX.size + OFFSETS.size + len(written)
        if needed > room or self._state.held is not self._contents.held:
            room = room if needed <= room else BLOCK_BYTES * _blocks(2 * needed)
            self._contents = self._describe(room)
        contents = self._contents
        header = OFFSETS.pack(*contents.offsets) + written
        key, self._key = self._key, self._key._replace(slot=1 - self._key.slot)
        # Only now is a slot of another shape given up: until now it had a snapshot in use.
        if self._shapes.get(key.slot) != (contents.offsets, contents.text):
            self._allocate(key)
        slot = self._slots[key.slot]
        self._copies = [
            self._stream.run(partial(_copy, slot, number, chunk))
            for number, chunk in enumerate(contents.sources)
        ]
        sent = self._sender.submit(self._seal_and_send, key, slot, header, self._copies)
        sent.add_done_callback(lambda future: done(future.exception()))

    def wait_until_copied(self) -> None:
        """Call this before anything changes the state."""
        for copy in self._copies:
            copy.result()

    def _new_slot(self, key: Key, contents: _Contents, old: Future[_Slot] | None) -> _Slot:
        if old:
            _unpin(old)
        slot = _Slot(self._store.map(key, contents.nbytes), contents)
        device.pin(slot.pinned, self._device)
        return slot

    def _seal_and_send(
        self, key: Key, slot: Future[_Slot], header: bytes, copies: Sequence[Future[None]]
    ) -> None:
        parts, size = slot.result().seal(copies, header), slot.result().pinned.nbytes
        if self._buddy:
            self._buddy.write(key, size, parts, front=slot.result().offsets.body)
        else:
            deque(parts, maxlen=0)

    def close(self) -> None:
        # First, as a thread may be waiting for an agent that was lost, or for room in a store.
        for store in filter(None, [self._buddy, self._store]):
            store.close()
        self.resume_sending()
        self._copier.shutdown()
        self._sender.shutdown()
        while self._slots:
            _unpin(self._slots.popitem()[1])
