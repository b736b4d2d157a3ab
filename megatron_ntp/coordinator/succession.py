"""Rebuilds a coordinator that is gone from what the surviving agents remember."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from megatron_ntp.coordinator.blame import Incident
from megatron_ntp.coordinator.machine import Coordinator
from megatron_ntp.layout.mirror import Key
from megatron_ntp.protocol import messages as m


def witness(memory: m.Memory, order: m.Instruction) -> None:
    """An agent's side: note in `memory` what a successor will need of this order."""
    match order:
        case m.Stop(generation):
            memory.generation = generation
            if memory.joined_in is None:
                memory.joined_in = generation
        case m.Remember(marks):
            memory.marks = marks
        case m.Begin():
            memory.order, memory.committed = order, order.resume
        # An agent that joined while a generation was running holds none of its snapshots.
        case m.Commit(generation, iteration, slot) if (
            memory.order and memory.order.generation == generation
        ):
            memory.committed = replace(memory.order.mirror, iteration=iteration, slot=slot)


def needed_snapshots(memory: m.Memory) -> Callable[[Key], bool]:
    """An agent's side: those of the running generation, and those that the job would go back to."""
    running = memory.order.generation if memory.order else 0
    kept = memory.committed and (memory.committed.generation, memory.committed.slot)
    return lambda key: key.generation >= running or (key.generation, key.slot) == kept


def _latest_marks(memories: Iterable[m.Memory]) -> m.Marks:
    known = (memory.marks for memory in memories if memory.marks)
    return max(known, key=lambda marks: marks.revision, default=m.Marks())


def take_over(
    successor: Coordinator, memories: Mapping[int, m.Memory], logged_iteration: int
) -> None:
    roster, commits, everyone = successor.roster, successor.commits, memories.values()
    successor.generation = max(memory.generation for memory in everyone)
    marks = _latest_marks(everyone)
    marks.joined |= set(range(roster.launched, max(memories) + 1))
    successor.adopt(marks)
    roster.lost.difference_update(memories)
    roster.down = {rank for agent in roster.lost for rank in roster.ranks_of(agent)}
    roster.down |= {rank for memory in everyone for rank in memory.down}
    roster.returning = {rank for memory in everyone for rank in memory.returning}
    if not (orders := [memory.order for memory in everyone if memory.order]):
        roster.down, roster.returning = roster.down - roster.returning, set()  # still starting
    else:
        order = max(orders, key=lambda each: each.generation)
        successor.topology = order.topology
        successor.layout, successor.layout_generation = order.mirror.layout, order.generation
        successor.warm_ups.warming = set(successor.layout.degraded_ranks)  # for all it knows
        known = {agent: address for agent, address in enumerate(order.agents) if address}
        roster.addresses = known | roster.addresses
        successor.locate_newcomers()
    # A snapshot is overwritten only after a later commit is seen, so the latest seen is whole.
    if mirrors := [memory.committed for memory in everyone if memory.committed]:
        commits.committed = max(mirrors, key=lambda mirror: (mirror.generation, mirror.iteration))
        logged_iteration = max(logged_iteration, commits.committed.iteration)
        for agent in range(roster.size):
            joined_in = memories[agent].joined_in if agent in memories else None
            if joined_in is None or joined_in > commits.committed.generation:
                commits.lose_agent(agent)
    commits.logged_iteration = logged_iteration
    successor.marks.has_trained |= logged_iteration > 0
    successor.gather(Incident(successor.clock(), planned=True), may_halt=True)
    for agent in set(range(roster.size)) - memories.keys():
        successor.lose_agent(agent, successor.clock())
