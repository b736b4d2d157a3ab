"""Copies a healthy rank's shard of the training state to the mirror, beside the next step.

A snapshot is a header, a checksum for each block of the body, and the body. The header is JSON,
after its size and CRC. The body is the stage's layout in JSON, the buffers, and the owned tensors.
It never leaves memory, so the format may change between releases.
"""

import json
import mmap
import struct
import zlib
from collections.abc import Callable, Sequence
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


class _Slot:
    def __init__(self, memory: mmap.mmap, offsets: Offsets, sizes: Sequence[int]) -> None:
        self.memory = memory
        self.pinned = torch.frombuffer(memory, dtype=torch.uint8)
        device.pin(self.pinned)
        self.tensors = self.pinned[offsets.buffers :].view(torch.float32).split(list(sizes))
        self._body = self.pinned[offsets.body :]
        words = self.pinned[HEADER_BYTES:].view(torch.int64)
        self._checksums = words[: len(self._body) // BLOCK_BYTES]

    def seal(self, header: bytes) -> None:
        checksums(self._body, out=self._checksums)
        prefix = PREFIX.pack(len(header), zlib.crc32(header))
        self.memory[: PREFIX.size + len(header)] = prefix + header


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
        self._sources = state.buffers + owned
        self._layout = json.dumps(shards.to_json()).encode()
        owned_bytes, all_bytes = (sum(t.nbytes for t in part) for part in (owned, self._sources))
        blocks = _blocks(len(self._layout) + all_bytes)
        body = HEADER_BYTES + BLOCK_BYTES * _blocks(CHECKSUM_BYTES * blocks)
        self.nbytes = body + BLOCK_BYTES * blocks
        self._offsets = Offsets(body, self.nbytes - all_bytes, self.nbytes - owned_bytes)
        self._key, self._stores = key, stores
        self._slots: dict[int, _Slot] = {}
        self._thread = ThreadPoolExecutor(1, "ntp-mirror")
        self._stream = device.SideStream(self._thread)
        self._copied: Future[None] | None = None

    def start(self, numbers: dict[str, Any], done: Callable[[BaseException | None], None]) -> None:
        """Begin a snapshot. `done` is called once both copies exist, or with the error."""
        header = json.dumps({"numbers": numbers, "offsets": self._offsets}).encode()
        assert PREFIX.size + len(header) <= HEADER_BYTES
        key, self._key = self._key, self._key._replace(slot=1 - self._key.slot)
        self._copied = self._stream.run(partial(self._copy, key))
        sent = self._thread.submit(self._seal_and_send, key, header, self._copied)
        sent.add_done_callback(lambda future: done(future.exception()))

    def wait_until_copied(self) -> None:
        """Call this before anything changes the state."""
        if self._copied:
            self._copied.result()

    def _new_slot(self, key: Key) -> _Slot:
        memory, offsets = self._stores[0].map(key, self.nbytes), self._offsets
        memory[offsets.body : offsets.buffers] = self._layout.ljust(offsets.buffers - offsets.body)
        return _Slot(memory, offsets, [source.numel() for source in self._sources])

    def _copy(self, key: Key) -> None:
        if key.slot not in self._slots:
            self._slots[key.slot] = self._new_slot(key)
        if self._sources:
            torch._foreach_copy_(self._slots[key.slot].tensors, self._sources, True)

    def _seal_and_send(self, key: Key, header: bytes, copied: Future[None]) -> None:
        copied.result()
        slot = self._slots[key.slot]
        slot.seal(header)
        for buddy in self._stores[1:]:
            buddy.write(key, slot.memory)

    def close(self) -> None:
        for buddy in self._stores[1:]:
            buddy.close()  # it may be the agent that was lost
        self._thread.shutdown()
        self._stores[0].close()
        for slot in self._slots.values():
            device.unpin(slot.pinned)
