"""A healthy rank's use of the mirror: a snapshot before each step, and a restore after a stop."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_ntp import device
from megatron_ntp.config import NtpConfig
from megatron_ntp.engine import generators
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.trainer import Loop
from megatron_ntp.layout.mirror import Key, Mirror
from megatron_ntp.layout.shards import StageShards
from megatron_ntp.protocol.messages import Commit, Mirrored, MirrorLags, Restored
from megatron_ntp.snapshots import budget
from megatron_ntp.snapshots.lag import MirrorLag
from megatron_ntp.snapshots.restore import SnapshotReader
from megatron_ntp.snapshots.scales import Fp8Scales
from megatron_ntp.snapshots.snapshot import Snapshots
from megatron_ntp.snapshots.state import TrainingState


class Mirroring:
    def __init__(
        self,
        generation: Generation,
        loop: Loop,
        state: TrainingState,
        shards: StageShards,
        scales: Fp8Scales | None,
        config: NtpConfig,
        report_error: Callable[[BaseException], None],
    ) -> None:
        self._generation, self._loop, self._report_error = generation, loop, report_error
        self._state, self._shards, self._scales = state, shards, scales
        self._last: int | None = None
        """The iteration of this generation's last snapshot."""
        self._generators: generators.State | None = None
        if scales:
            scales.capture()  # a checkpoint's, if one was loaded
            state.buffers.update(scales.entries())
        agent = generation.agent_of(generation.link.rank)
        stores = [generation.connect_mirror(holder) for holder in generation.mirror.holders(agent)]
        key = Key(generation.number, generation.link.rank, 0)
        self._snapshots = Snapshots(state, shards, generation.group_rank, key, stores)
        generation.cleanup.callback(self._snapshots.close)
        self.wait_until_copied = self._snapshots.wait_until_copied
        self._owners_in_agent = [generation.agent_of(rank) for rank in generation.world].count(
            agent
        )
        if generation.resume:
            self._snapshots.hold_sending()  # the job waits for a recovery's transfers
        else:
            ranks, teams = generation.healthy_ranks_on_machine, len(generation.layout.healthy_teams)
            needed = budget.peak_bytes(self._snapshots.nbytes, teams, ranks, len(stores))
            budget.require(needed, config.mirror_memory)
            dist.barrier()  # a slower rank would count the others' slots as memory in use
        self._snapshots.prepare()
        sent = self._snapshots.nbytes * self._owners_in_agent if stores[1:] else None
        self._interval = generation.snapshot_interval
        """All healthy ranks change it at the same snapshot."""
        lengthen = None if config.snapshot_interval else self._ask_for_interval
        self._lag = MirrorLag(self._interval, sent, dist.get_rank() > 0, lengthen=lengthen)

    def _ask_for_interval(self, steps: int) -> None:
        self._generation.link.send(MirrorLags(steps))

    def restore(self, mirror: Mirror, after_loop_state: Callable[[], None]) -> Restored:
        generation, old, new = self._generation, mirror.layout, self._generation.layout
        stages = generation.stages_met_in(old)
        place, connect = (
            (generation.link.rank, generation.group_rank),
            cache(generation.connect_mirror),
        )
        reader = SnapshotReader(mirror, stages, place, generation.agent_of, connect)
        self._loop.load_state([numbers["loop"] for numbers in reader.numbers()])
        after_loop_state()
        shapes = {(each.healthy_degree, each.team, each.healthy_build) for each in (old, new)}
        if len(shapes) == 1 and not new.degraded:
            self._generators = reader.numbers_in_its_place()["generators"]
        reader.restore(self._state, self._shards)
        if self._loop.settings.gathers_in_fp8:
            self.share_scales()  # the weights are quantized with them
        self._state.rebuild_parameters()
        if not self._lag.is_silent:  # the last first rank may have spoken, and a job says it once
            self._lag.is_silent = reader.first_writers_numbers()["lag_is_silent"]
        dist.all_reduce(bytes_moved := torch.tensor(reader.bytes_read, device=device.current()))
        return Restored("peers", int(bytes_moved))

    def restore_generators(self) -> None:
        """Where a snapshot is taken, as the set-up before that draws from them too."""
        if state := self._generators:
            generators.restore(state)
            self._generators = None

    def share_scales(self) -> None:
        """Give all of a stage's healthy ranks the same fp8 scales, if the model has any."""
        if self._scales:
            stage = parallel_state.get_amax_reduction_group(with_context_parallel=True)
            dist.all_reduce(self._scales.table, dist.ReduceOp.MAX, stage)
            self._scales.apply()

    def is_due(self, iteration: int) -> bool:
        return self._last is None or iteration // self._interval > self._last // self._interval

    def await_last_commit(self) -> Commit | None:
        """The next snapshot overwrites the one before the last, which is needed until then.

        None before a generation's first snapshot, and once the generation is over.
        """
        if self._last is None:
            return None
        with self._lag.waiting():
            return self._generation.wait_for_commit(self._last)

    def start_snapshot(self, iteration: int) -> None:
        self._last, self._interval = iteration, self._generation.snapshot_interval
        if self._scales:
            self._scales.capture()
        self._state.refresh()
        numbers = self._state.numbers() | {"iteration": iteration, "loop": self._loop.state()}
        numbers |= {"generators": generators.capture(), "lag_is_silent": self._lag.is_silent}
        self._snapshots.start(numbers, partial(self._snapshot_done, iteration))

    def go_on(self) -> None:
        """With what the step hides: the sending of a snapshot, and the next one's memory."""
        self._snapshots.resume_sending()
        self._snapshots.prepare()

    def _snapshot_done(self, iteration: int, error: BaseException | None) -> None:
        generation = self._generation
        if generation.aborter.is_cut:
            return  # the GPU's state cannot be trusted after an abort
        if error:
            self._report_error(error)
        else:
            generation.link.send(Mirrored(generation.number, iteration, self._owners_in_agent))
