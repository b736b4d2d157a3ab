"""Fills a healthy rank's training state from the snapshots of an earlier layout."""

import json
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from megatron_ntp import values
from megatron_ntp.compat.mcore.optimizer import Slot
from megatron_ntp.layout.cuts import original_of
from megatron_ntp.layout.mirror import Mirror
from megatron_ntp.layout.placement import ranks_in_stage
from megatron_ntp.layout.shards import ParamInfo, StageShards
from megatron_ntp.layout.transfers import Holding
from megatron_ntp.reshard.shards import view_of
from megatron_ntp.snapshots import manifest, snapshot
from megatron_ntp.snapshots.snapshot import BLOCK_BYTES, CHECKSUM_BYTES, OFFSETS, PREFIX
from megatron_ntp.snapshots.state import TrainingState
from megatron_ntp.snapshots.store import Key, MirrorClient, MirrorError


def _as(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_aligned = data.storage_offset() % dtype.itemsize == 0
    return (data if is_aligned else data.clone()).view(dtype)


class _Source(NamedTuple):
    """Where a parameter was."""

    writers: Sequence[int]
    shards: StageShards
    param: ParamInfo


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

    def buffers(self) -> dict[str, torch.Tensor]:
        if not (lengths := self._index["buffers"]):
            return {}
        size = self._offsets.tensors - self._offsets.buffers
        flat = _as(self._checked(self._offsets.buffers, size), torch.float32)
        return dict(zip(lengths, flat.split([*lengths.values()]), strict=True))

    def tensors(self, name: str) -> dict[str, torch.Tensor]:
        """The elementwise entries of this rank's part of a parameter."""
        stored = snapshot.Stored(*self._index["tensors"][name])
        dtypes = {key: getattr(torch, dtype) for key, dtype in stored.dtypes.items()}
        sizes = [stored.length * dtype.itemsize for dtype in dtypes.values()]
        parts = self._checked(self._offsets.tensors + stored.offset, sum(sizes)).split(sizes)
        return {key: _as(part, dtypes[key]) for key, part in zip(dtypes, parts, strict=True)}


class SnapshotReader:
    """Reads what one healthy rank needs, each snapshot from whichever copy is sound."""

    def __init__(
        self,
        mirror: Mirror,
        stages: Sequence[int],
        place: tuple[int, int],
        agent_of: Callable[[int], int],
        connect: Callable[[int], MirrorClient],
    ) -> None:
        """`stages` are the old ones that had its layers, with the one that it takes after last.

        `place` is its launch rank and its group rank.
        """
        self._mirror, self._agent_of, self._connect = mirror, agent_of, connect
        self._writers = [ranks_in_stage(mirror.layout.healthy, stage) for stage in stages]
        self._rank, self._group_rank = place
        self._copies: dict[tuple[int, int], _Copy] = {}
        self.bytes_read = 0

    def _read[T](self, rank: int, read: Callable[[_Copy], T]) -> T:
        mirror, own_agent = self._mirror, self._agent_of(self._rank)
        problems = []
        for agent in sorted(mirror.holders(self._agent_of(rank)), key=own_agent.__ne__):
            try:
                if (agent, rank) not in self._copies:
                    key = Key(mirror.generation, rank, mirror.slot)
                    store, is_local = self._connect(agent), agent == own_agent
                    self._copies[agent, rank] = _Copy(store, key, mirror.iteration, is_local)
                return read(self._copies[agent, rank])
            except MirrorError as error:
                problems.append(f"on node {agent}, {error}")
        raise MirrorError(f"no copy of rank {rank}'s snapshot is sound: {'; '.join(problems)}")

    def _numbers_of(self, rank: int) -> dict[str, Any]:
        return self._read(rank, lambda copy: copy.numbers)

    def _in_place(self, writers: Sequence[int]) -> int:
        return writers[self._group_rank % len(writers)]

    def _nearest(self, writers: Sequence[int]) -> int:
        """This rank if it took a snapshot in that stage, and else a rank in its place."""
        return self._rank if self._rank in writers else self._in_place(writers)

    def numbers(self) -> list[dict[str, Any]]:
        """From each of the stages."""
        return [self._numbers_of(self._nearest(writers)) for writers in self._writers]

    def first_writers_numbers(self) -> dict[str, Any]:
        return self._numbers_of(self._writers[-1][0])

    def numbers_in_its_place(self) -> dict[str, Any]:
        """For teams of the same shape. All of one team get those of one team."""
        return self._numbers_of(self._in_place(self._writers[-1]))

    def restore(self, state: TrainingState, shards: StageShards) -> None:
        """Loads the tensors, and those numbers that belong to the optimizer."""
        sources: dict[str, _Source] = {}
        for writers in self._writers:
            old = self._read(nearest := self._nearest(writers), _Copy.shards)
            sources |= {param.name: _Source(writers, old, param) for param in old.params}
            saved = self._read(nearest, _Copy.buffers)
            if names := [name for name in saved if name in state.buffers]:
                torch._foreach_copy_([state.buffers[n] for n in names], [saved[n] for n in names])
        for param in (param for param in shards.params if param.name in state.slots):
            slot, me = state.slots[param.name], param.grid.owner_at(self._group_rank)
            assert me
            source = sources.get(param.name) or sources[original_of(param.name)]
            self._fill(slot, shards.holding(param, me.tp_rank, slot.window), me.tp_rank, source)
        state.load_numbers([self.numbers()[-1], *(copy.numbers for copy in self._copies.values())])

    def _fill(self, slot: Slot, mine: Holding, tp_rank: int, source: _Source) -> None:
        writers, old, param = source
        for owner, boxes in old.overlaps(param, mine, old.parameter_tp_ranks(param, tp_rank)):
            writer = writers[param.grid.group_rank(owner)]
            for key, saved in self._read(writer, partial(_Copy.tensors, name=param.name)).items():
                target = manifest.entry(slot, key, saved.dtype)
                self.bytes_read += saved.nbytes
                for theirs, ours in boxes:
                    view_of(target, ours).copy_(view_of(saved, theirs))
