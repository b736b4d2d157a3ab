"""Fills a healthy rank's training state from the snapshots of an earlier layout."""

import json
import zlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from megatron_ntp.layout.mirror import Mirror
from megatron_ntp.layout.shards import StageShards
from megatron_ntp.reshard.shards import view_of
from megatron_ntp.snapshots import snapshot
from megatron_ntp.snapshots.snapshot import BLOCK_BYTES, CHECKSUM_BYTES, PREFIX
from megatron_ntp.snapshots.state import TENSORS_PER_PARAMETER, TrainingState
from megatron_ntp.snapshots.store import Key, MirrorClient, MirrorError

_FLOAT_BYTES = 4


class _Copy:
    """One agent's copy of one rank's snapshot."""

    def __init__(self, store: MirrorClient, key: Key, iteration: int) -> None:
        self._store, self._key = store, key
        size, crc = PREFIX.unpack(store.read(key, 0, PREFIX.size))
        if zlib.crc32(text := store.read(key, PREFIX.size, size)) != crc or not size:
            raise MirrorError("its header is damaged")
        header = json.loads(text)
        self.numbers, self._offsets = header["numbers"], snapshot.Offsets(*header["offsets"])
        if self.numbers["progress"]["iteration"] != iteration:
            raise MirrorError("it is of another step")

    def _fetch(self, offset: int, size: int) -> torch.Tensor:
        return torch.frombuffer(self._store.read(self._key, offset, size), dtype=torch.uint8)

    def _checked(self, offset: int, size: int) -> torch.Tensor:
        first, skipped = divmod(offset - self._offsets.body, BLOCK_BYTES)
        count = -(-(skipped + size) // BLOCK_BYTES)
        blocks = self._fetch(offset - skipped, BLOCK_BYTES * count)
        sums = self._fetch(snapshot.HEADER_BYTES + CHECKSUM_BYTES * first, CHECKSUM_BYTES * count)
        if not torch.equal(snapshot.checksums(blocks), sums.view(torch.int64)):
            raise MirrorError("a checksum does not match")
        return blocks[skipped : skipped + size]

    def shards(self) -> StageShards:
        text = self._checked(self._offsets.body, self._offsets.buffers - self._offsets.body)
        return StageShards.from_json(json.loads(text.numpy().tobytes()))

    def buffers(self) -> torch.Tensor:
        size = self._offsets.tensors - self._offsets.buffers
        return self._checked(self._offsets.buffers, size).view(torch.float32)

    def tensors(self, position: int, length: int) -> Sequence[torch.Tensor]:
        """A parameter's weights and moments, which follow `position` elements of others."""
        each = _FLOAT_BYTES * TENSORS_PER_PARAMETER
        data = self._checked(self._offsets.tensors + each * position, each * length)
        return data.view(torch.float32).split(length)


def _places(shards: StageShards, group_rank: int) -> dict[str, dict[str, Any]]:
    position, places = 0, {}
    for param, (start, stop) in shards.owned_by(group_rank):
        places[param.name] = {"position": position, "length": stop - start}
        position += stop - start
    return places


class SnapshotReader:
    """Reads one pipeline stage's snapshots, each from whichever copy is sound."""

    def __init__(
        self,
        mirror: Mirror,
        writers: Sequence[int],
        agent_of: Callable[[int], int],
        connect: Callable[[int], MirrorClient],
    ) -> None:
        """`writers` are the ranks that took the snapshots, in the order of their group ranks."""
        self._mirror, self._writers = mirror, writers
        self._agent_of, self._connect = agent_of, connect
        self._copies: dict[tuple[int, int], _Copy] = {}
        self.bytes_read = 0

    def _read[T](self, group_rank: int, read: Callable[[_Copy], T]) -> T:
        rank, mirror = self._writers[group_rank], self._mirror
        problems = []
        for agent in mirror.holders(self._agent_of(rank)):
            try:
                if (agent, rank) not in self._copies:
                    key = Key(mirror.generation, rank, mirror.slot)
                    self._copies[agent, rank] = _Copy(self._connect(agent), key, mirror.iteration)
                return read(self._copies[agent, rank])
            except MirrorError as error:
                problems.append(f"on node {agent}, {error}")
        raise MirrorError(f"no copy of rank {rank}'s snapshot is sound: {'; '.join(problems)}")

    def restore(self, state: TrainingState, shards: StageShards, group_rank: int) -> dict[str, Any]:
        """Returns the snapshot's numbers, having loaded those that belong to the optimizer."""
        nearest = group_rank % len(self._writers)
        old, numbers = self._read(nearest, lambda copy: (copy.shards(), copy.numbers))
        if state.buffers:
            saved = self._read(nearest, _Copy.buffers).split([len(b) for b in state.buffers])
            torch._foreach_copy_(state.buffers, saved)
        old_params, places = {p.name: p for p in old.params}, cache(partial(_places, old))
        for param in (p for p in shards.params if p.name in state.held):
            held, before, me = (
                state.held[param.name],
                old_params[param.name],
                param.grid.owner_at(group_rank),
            )
            assert me
            mine = shards.holding(param, me.tp_rank, held.window)
            for owner, boxes in old.overlaps(
                before, mine, old.parameter_tp_ranks(before, me.tp_rank)
            ):
                writer = before.grid.group_rank(owner)
                tensors = self._read(writer, partial(_Copy.tensors, **places(writer)[param.name]))
                for source, target in zip(tensors, held.tensors, strict=True):
                    self.bytes_read += source.nbytes
                    for theirs, ours in boxes:
                        view_of(target, ours).copy_(view_of(source, theirs))
        # Fused Adam does not count steps in a group of which a rank has no parameters.
        state.load_numbers(numbers, max(c.numbers["updates"] for c in self._copies.values()))
        return numbers
