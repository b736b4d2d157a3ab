"""Fills a healthy rank's training state from the snapshots of an earlier layout."""

import json
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from megatron_ntp import values
from megatron_ntp.layout.mirror import Mirror
from megatron_ntp.layout.shards import StageShards
from megatron_ntp.reshard.shards import view_of
from megatron_ntp.snapshots import manifest, snapshot
from megatron_ntp.snapshots.snapshot import BLOCK_BYTES, CHECKSUM_BYTES, OFFSETS, PREFIX
from megatron_ntp.snapshots.state import TrainingState
from megatron_ntp.snapshots.store import Key, MirrorClient, MirrorError


def _as(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_aligned = data.storage_offset() % dtype.itemsize == 0
    return (data if is_aligned else data.clone()).view(dtype)


class _Copy:
    """One agent's copy of one rank's snapshot."""

    def __init__(self, store: MirrorClient, key: Key, iteration: int, is_local: bool) -> None:
        self._store, self._key = store, key
        self._view = torch.frombuffer(store.view(key), dtype=torch.uint8) if is_local else None
        size, crc = PREFIX.unpack(self._fetch(0, PREFIX.size).numpy().tobytes())
        if not size or zlib.crc32(text := self._fetch(PREFIX.size, size).numpy().tobytes()) != crc:
            raise MirrorError("its header is damaged")
        self._offsets = snapshot.Offsets(*OFFSETS.unpack_from(text))
        self.numbers = values.loads(text[OFFSETS.size :])
        if self.numbers["iteration"] != iteration:
            raise MirrorError("it is of another step")

    def _fetch(self, offset: int, size: int) -> torch.Tensor:
        if self._view is None:
            return torch.frombuffer(self._store.read(self._key, offset, size), dtype=torch.uint8)
        if offset + size > len(self._view):
            raise MirrorError("the snapshot is shorter than its header says")
        return self._view[offset : offset + size]

    def _checked(self, offset: int, size: int) -> torch.Tensor:
        first, skipped = divmod(offset - self._offsets.body, BLOCK_BYTES)
        count = -(-(skipped + size) // BLOCK_BYTES)
        blocks = self._fetch(offset - skipped, BLOCK_BYTES * count)
        sums = self._fetch(self._offsets.checksums + CHECKSUM_BYTES * first, CHECKSUM_BYTES * count)
        if not torch.equal(snapshot.checksums(blocks), sums.view(torch.int64)):
            raise MirrorError("a checksum does not match")
        return blocks[skipped : skipped + size]

    def _json(self, start: int, stop: int) -> Any:
        return json.loads(self._checked(start, stop - start).numpy().tobytes())

    def shards(self) -> StageShards:
        return StageShards.from_json(self._json(self._offsets.body, self._offsets.index_))

    @cached_property
    def _index(self) -> dict[str, Any]:
        return self._json(self._offsets.index_, self._offsets.buffers)

    def buffers(self) -> torch.Tensor:
        size = self._offsets.tensors - self._offsets.buffers
        return _as(self._checked(self._offsets.buffers, size), torch.float32)

    def tensors(self, name: str) -> dict[str, torch.Tensor]:
        """The elementwise entries of this rank's part of a parameter."""
        stored = snapshot.Stored(*self._index[name])
        dtypes = {key: getattr(torch, dtype) for key, dtype in stored.dtypes.items()}
        sizes = [stored.length * dtype.itemsize for dtype in dtypes.values()]
        parts = self._checked(self._offsets.tensors + stored.offset, sum(sizes)).split(sizes)
        return {key: _as(part, dtypes[key]) for key, part in zip(dtypes, parts, strict=True)}


class SnapshotReader:
    """Reads one pipeline stage's snapshots, each from whichever copy is sound."""

    def __init__(
        self,
        mirror: Mirror,
        writers: Sequence[int],
        agent_of: Callable[[int], int],
        connect: Callable[[int], MirrorClient],
        own_agent: int,
    ) -> None:
        """`writers` are the ranks that took the snapshots, in the order of their group ranks."""
        self._mirror, self._writers = mirror, writers
        self._agent_of, self._connect, self._own_agent = agent_of, connect, own_agent
        self._copies: dict[tuple[int, int], _Copy] = {}
        self.bytes_read = 0

    def _read[T](self, group_rank: int, read: Callable[[_Copy], T]) -> T:
        rank, mirror = self._writers[group_rank], self._mirror
        problems = []
        holders = mirror.holders(self._agent_of(rank))
        for agent in sorted(holders, key=lambda agent: agent != self._own_agent):
            try:
                if (agent, rank) not in self._copies:
                    key = Key(mirror.generation, rank, mirror.slot)
                    store, is_local = self._connect(agent), agent == self._own_agent
                    self._copies[agent, rank] = _Copy(store, key, mirror.iteration, is_local)
                return read(self._copies[agent, rank])
            except MirrorError as error:
                problems.append(f"on node {agent}, {error}")
        raise MirrorError(f"no copy of rank {rank}'s snapshot is sound: {'; '.join(problems)}")

    def first_writers_numbers(self) -> dict[str, Any]:
        return self._read(0, lambda copy: copy.numbers)

    def _nearest(self, rank: int, group_rank: int) -> int:
        """This rank's own snapshot if it took one, and else that of a rank in its place."""
        is_writer = rank in self._writers
        return self._writers.index(rank) if is_writer else group_rank % len(self._writers)

    def numbers(self, rank: int, group_rank: int) -> dict[str, Any]:
        return self._read(self._nearest(rank, group_rank), lambda copy: copy.numbers)

    def numbers_in_place_of(self, group_rank: int) -> dict[str, Any]:
        """For teams of the same shape. All of one team get those of one team."""
        return self._read(group_rank % len(self._writers), lambda copy: copy.numbers)

    def restore(
        self, state: TrainingState, shards: StageShards, rank: int, group_rank: int
    ) -> None:
        """Loads the tensors, and those numbers that belong to the optimizer."""
        nearest = self._nearest(rank, group_rank)
        old, numbers = self._read(nearest, lambda copy: (copy.shards(), copy.numbers))
        if state.buffers:
            saved = self._read(nearest, _Copy.buffers).split([len(b) for b in state.buffers])
            torch._foreach_copy_(state.buffers, saved)
        old_params = {p.name: p for p in old.params}
        for param in (p for p in shards.params if p.name in state.slots):
            slot, before, me = (
                state.slots[param.name],
                old_params[param.name],
                param.grid.owner_at(group_rank),
            )
            assert me
            mine = shards.holding(param, me.tp_rank, slot.window)
            for owner, boxes in old.overlaps(
                before, mine, old.parameter_tp_ranks(before, me.tp_rank)
            ):
                writer = before.grid.group_rank(owner)
                tensors = self._read(writer, partial(_Copy.tensors, name=param.name))
                for key, source in tensors.items():
                    target = manifest.entry(slot, key, source.dtype)
                    self.bytes_read += source.nbytes
                    for theirs, ours in boxes:
                        view_of(target, ours).copy_(view_of(source, theirs))
        state.load_numbers([numbers, *(copy.numbers for copy in self._copies.values())])
