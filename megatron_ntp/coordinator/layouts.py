"""Chooses each generation's layout: the planner's, or failing that one in the launched stages."""

from collections.abc import Callable, Collection
from dataclasses import replace

from megatron_ntp.console import say
from megatron_ntp.estimate.cost import running
from megatron_ntp.estimate.cost.planner import Planner
from megatron_ntp.layout import batch
from megatron_ntp.layout.placement import Layout, Topology, place
from megatron_ntp.protocol.messages import Marks


class Layouts:
    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._planners: dict[bool, Planner] = {}
        self._is_broken = False
        self.keeps_stages = False
        """Whether a rank has asked for that, since the last stop."""

    def _ask[T](self, topology: Topology, question: Callable[[Planner], T]) -> T | None:
        """A job that its cost model cannot take goes on all the same."""
        if self._is_broken or not (description := self._marks.description):
            return None
        try:
            if (keeps := self.keeps_stages) not in self._planners:
                self._planners[keeps] = running.planner_for(description, topology, keeps)
            return question(self._planners[keeps])
        except Exception as error:
            say(f"damaged teams will keep their stages, as the planner has failed: {error!r}")
            self._is_broken = True
            return None

    def with_chunks(self, topology: Topology) -> Topology:
        return replace(topology, chunks=self._ask(topology, lambda p: p.cost.job.chunks) or ())

    def best(
        self, topology: Topology, missing: Collection[int], previous: Layout | None = None
    ) -> Layout | None:
        """After an error that a new shape may have caused, that is the last resort."""

        def planned() -> Layout | None:
            return self._ask(topology, lambda each: each.layout(topology, missing, previous))

        if not topology.chunks:
            return place(topology, missing, previous)
        if self._marks.ladder or self._marks.has_failed_shape:
            return place(topology, missing, previous) or planned()
        return planned() or place(topology, missing, previous)

    def outlook(
        self, topology: Topology, missing: Collection[int], layout: Layout
    ) -> running.Outlook | None:
        return self._ask(topology, lambda each: running.outlook(each, topology, missing, layout))

    def cost_of_a_loss(self, topology: Topology) -> str | None:
        """For a job at its launch, which does not count on its spares."""
        missing = {0, *range(topology.nominal_size, topology.world_size)}

        def in_words(planner: Planner) -> str | None:
            planners = planner, running.under_auto(planner, topology)
            given, auto = (1 - running.throughput_without(p, topology, missing) for p in planners)
            line = f"one lost GPU would cost about {given:.1%} of this job's tokens a second"
            line += f", and {auto:.1%} with --ntp-batch-policy auto" * (given - auto > batch.CHEAP)
            return line if given < 1 else None

        return self._ask(topology, in_words)
