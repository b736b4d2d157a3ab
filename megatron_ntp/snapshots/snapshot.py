"""Copies a healthy rank's shard of the training state to the mirror, beside the next step.

A snapshot is a header, a checksum for each block of the body, and the body. The header is JSON,
after its size and CRC. The body is the stage's layout in JSON, the buffers, and the owned tensors.
It never leaves memory, so the format may change between releases.

The body moves in chunks. One thread copies them from the device, and never waits for the network.
Another sums each chunk that has arrived and sends it to the buddy. In both copies the header is
blank until the body is whole.
"""

import json
import mmap
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch

from megatron_ntp import device
from megatron_ntp.layout.shards import StageShards
from megatron_ntp.snapshots.state import TrainingState
from megatron_ntp.snapshots.store import Key, MirrorClient

PREFIX = struct.Struct("<II")
HEADER_BYTES = 4096
BLOCK_BYTES = 4096
CHECKSUM_BYTES = 8
MIN_CHUNK_BYTES = 4 * 2**20
MAX_CHUNKS = 64
"""Each chunk costs the training thread a few calls."""


class Offsets(NamedTuple):
    """Where each part of a snapshot begins. The checksums begin at `HEADER_BYTES`."""

    body: int
    buffers: int
    tensors: int


def checksums(blocks: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """Each block's words, summed with wrap-around."""
    return torch.sum(blocks.view(torch.int64).view(-1, BLOCK_BYTES // CHECKSUM_BYTES), 1, out=out)


def _blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)


def _owned_tensors(
    state: TrainingState, shards: StageShards, group_rank: int
) -> list[torch.Tensor]:
    tensors = []
    for param, (start, stop) in shards.owned_by(group_rank):
        held = state.held[param.name]
        assert not state.is_sharded or held.window == (start, stop), param.name
        tensors += [t[start - held.window[0] : stop - held.window[0]] for t in held.tensors]
    return tensors


def _chunks(buffers: list[torch.Tensor], owned: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Small tensors are put together, and large ones are cut. There is at least one chunk."""
    size = max(MIN_CHUNK_BYTES, sum(tensor.nbytes for tensor in owned) // MAX_CHUNKS)
    pieces = (piece for tensor in owned for piece in tensor.split(-(-size // tensor.itemsize)))
    chunks, filled = [list(buffers)], 0
    for piece in pieces:
        if filled >= size:
            chunks.append([])
            filled = 0
        chunks[-1].append(piece)
        filled += piece.nbytes
    return chunks


class _Slot:
    def __init__(
        self, memory: mmap.mmap, offsets: Offsets, sources: Sequence[Sequence[torch.Tensor]]
    ) -> None:
        self._memory, self._offsets = memoryview(memory), offsets
        self.pinned = torch.frombuffer(memory, dtype=torch.uint8)
        sizes = [[source.numel() for source in chunk] for chunk in sources]
        floats = self.pinned[offsets.buffers :].view(torch.float32)
        chunks = floats.split(list(map(sum, sizes)))
        self.targets = [chunk.split(each) for chunk, each in zip(chunks, sizes, strict=True)]
        self._chunk_bytes = [chunk.nbytes for chunk in chunks]

    def blank_header(self) -> None:
        self._memory[: PREFIX.size] = bytes(PREFIX.size)

    def seal(self, copies: Sequence[Future[None]], header: bytes) -> Iterator[memoryview]:
        """Yields each run of blocks once it is copied and summed, and then all before the body."""
        body, end = self._offsets.body, self._offsets.buffers
        blocks = self.pinned[body:].view(-1, BLOCK_BYTES)
        sums = self.pinned[HEADER_BYTES:body].view(torch.int64)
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
        owned = _owned_tensors(state, shards, group_rank)
        self._sources = _chunks(state.buffers, owned)
        self._layout = json.dumps(shards.to_json()).encode()
        owned_bytes = sum(tensor.nbytes for tensor in owned)
        all_bytes = owned_bytes + sum(tensor.nbytes for tensor in state.buffers)
        blocks = _blocks(len(self._layout) + all_bytes)
        body = HEADER_BYTES + BLOCK_BYTES * _blocks(CHECKSUM_BYTES * blocks)
        self.nbytes = body + BLOCK_BYTES * blocks
        self._offsets = Offsets(body, self.nbytes - all_bytes, self.nbytes - owned_bytes)
        self._key, self._device = key, device.current()
        self._store, self._buddy = stores[0], stores[1] if stores[1:] else None
        self._slots: dict[int, Future[_Slot]] = {}
        # Only the copier uses the connection to this agent's store, and only the sender the other.
        self._copier = ThreadPoolExecutor(1, "ntp-mirror-copy")
        self._sender = ThreadPoolExecutor(1, "ntp-mirror-send")
        self._stream = device.SideStream(self._copier)
        self._copies: list[Future[None]] = []

    def prepare(self) -> None:
        """Have the next snapshot's memory allocated and pinned, here and at the buddy's.

        It returns at once. Any error is that snapshot's.
        """
        if (key := self._key).slot not in self._slots:
            self._slots[key.slot] = self._copier.submit(self._new_slot, key)
            if self._buddy:  # if this fails, the write tries again
                self._sender.submit(self._buddy.reserve, key, self.nbytes)

    def start(self, numbers: dict[str, Any], done: Callable[[BaseException | None], None]) -> None:
        """Begin a snapshot. `done` is called once both copies exist, or with the error."""
        header = json.dumps({"numbers": numbers, "offsets": self._offsets}).encode()
        assert PREFIX.size + len(header) <= HEADER_BYTES
        self.prepare()
        key, self._key = self._key, self._key._replace(slot=1 - self._key.slot)
        chunks = range(len(self._sources))
        self._copies = [self._stream.run(partial(self._copy, key, chunk)) for chunk in chunks]
        sent = self._sender.submit(self._seal_and_send, key, header, self._copies)
        sent.add_done_callback(lambda future: done(future.exception()))
        self.prepare()

    def wait_until_copied(self) -> None:
        """Call this before anything changes the state."""
        for copy in self._copies:
            copy.result()

    def _new_slot(self, key: Key) -> _Slot:
        memory, offsets = self._store.map(key, self.nbytes), self._offsets
        memory[offsets.body : offsets.buffers] = self._layout.ljust(offsets.buffers - offsets.body)
        slot = _Slot(memory, offsets, self._sources)
        device.pin(slot.pinned, self._device)
        return slot

    def _copy(self, key: Key, chunk: int) -> None:
        slot = self._slots[key.slot].result()
        if chunk == 0:
            slot.blank_header()
        if self._sources[chunk]:
            torch._foreach_copy_(slot.targets[chunk], self._sources[chunk], True)

    def _seal_and_send(self, key: Key, header: bytes, copies: Sequence[Future[None]]) -> None:
        parts = self._slots[key.slot].result().seal(copies, header)
        if self._buddy:
            self._buddy.write(key, self.nbytes, parts, front=self._offsets.body)
        else:
            deque(parts, maxlen=0)

    def close(self) -> None:
        # First, as a thread may be waiting for an agent that was lost, or for room in a store.
        for store in filter(None, [self._buddy, self._store]):
            store.close()
        self._copier.shutdown()
        self._sender.shutdown()
        while self._slots:
            _, slot = self._slots.popitem()
            if not slot.exception():
                device.unpin(slot.result().pinned)
