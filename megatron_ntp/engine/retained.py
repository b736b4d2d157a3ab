"""What a team has built for itself, and can keep through another team's fault."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from megatron_ntp.compat import patches
from megatron_ntp.compat.comm.abort import Aborter
from megatron_ntp.compat.comm.team_groups import GroupMaker, TeamGroups
from megatron_ntp.compat.mcore import ddp
from megatron_ntp.compat.mcore.cuda_graphs import CudaGraphs
from megatron_ntp.compat.mcore.kept_modules import KeptModules
from megatron_ntp.engine.generation import Generation
from megatron_ntp.features import table as features


class RetainedState:
    """One rank's modules, its groups of TP, PP, CP and EP, and TE's buffers for TP overlap."""

    def __init__(self) -> None:
        self.groups = TeamGroups()
        self.modules = KeptModules()
        self._chunks: ddp.Chunks = []
        self.graphs: CudaGraphs | None = None
        self.parked_in: int | None = None
        """The generation that left it fit for another."""

    def enter(self, generation: Generation, has_cuda_graphs: bool) -> None:
        """Call this once the generation has its world."""
        self.groups.store = self.groups.store or generation.form_team_store()
        self._generation = generation
        self._maker = GroupMaker(
            generation.aborter, self.groups, generation.world, generation.team_ranks
        )
        generation.cleanup.enter_context(patches.handled_by(self._maker))
        if has_cuda_graphs and not generation.is_degraded:
            self.graphs = CudaGraphs()
            generation.cleanup.enter_context(patches.handled_by(self.graphs))

    def abort(self, aborter: Aborter) -> None:
        with ThreadPoolExecutor(1) as beside:  # each of the two waits for the other
            aborting = beside.submit(aborter.abort)
            self._delete_graphs()
        aborting.result()

    def _delete_graphs(self) -> None:
        if graphs := self.graphs:
            self.graphs = None
            graphs.delete()

    def begin_model(self) -> None:
        self.modules.attach(self._maker.made)

    def model_is_ready(self, chunks: ddp.Chunks) -> None:
        self._chunks = chunks

    def set_up_tp_overlap(self, set_up: Callable[[], None]) -> None:
        """Teams that rebuild do it together: TE names its sockets by a group's number in that."""
        if not self._generation.has_retained:
            with self._maker.as_world(self._generation.ranks_that_rebuild):
                set_up()

    def park(self, generation: int) -> None:
        """Call this where the whole team has halted."""
        self._delete_graphs()
        if self.modules.detach(self._chunks, self._maker.made):
            self.parked_in = generation

    def leave(self) -> None:
        """Let go of all that is the generation's."""
        ddp.dismantle(self._chunks)
        self._chunks = []
        for name in ("_maker", "_generation"):
            vars(self).pop(name, None)
        self.groups.leave_world()

    def release(self) -> list[dist.ProcessGroup]:
        """Let go of the rest. Returns groups, whose destructors may block."""
        groups = self.groups.release()
        features.reset_retained_state()
        self.groups, self.modules, self.parked_in = TeamGroups(), KeptModules(), None
        return groups
