"""Rebuilds a coordinator that is gone from what the surviving agents remember."""

from megatron_ntp.coordinator.commits import Mirror
from megatron_ntp.coordinator.machine import Coordinator
from megatron_ntp.layout.placement import Topology, place
from megatron_ntp.protocol.wire import Message


def take_over(successor: Coordinator, memories: dict[int, Message], logged_iteration: int) -> None:
    roster, ledger, everyone = successor.roster, successor.ledger, memories.values()
    successor.generation = max(memory["generation"] for memory in everyone)
    successor.has_trained, ledger.logged_iteration = logged_iteration > 0, logged_iteration
    roster.down = {rank for memory in everyone for rank in memory["down"]}
    roster.returning = {rank for memory in everyone for rank in memory["returning"]}
    # A snapshot is overwritten only after a later commit is seen, so the latest seen is whole.
    if commits := [Mirror(**memory["committed"]) for memory in everyone if memory["committed"]]:
        ledger.committed = max(commits, key=lambda mirror: (mirror.generation, mirror.iteration))
    absent = set(range(roster.size)) - set(memories)
    if orders := [memory["order"] for memory in everyone if memory["order"]]:
        order = max(orders, key=lambda order: order["generation"])
        successor.topology = Topology(**order["topology"])
        successor.layout = place(successor.topology, set(order["mirror"]["missing"]))
        roster.nodes = dict(enumerate(order["nodes"])) | roster.nodes
        # A node with no buddy was lost before, and has had its `fault` event.
        roster.lost = {node for node in absent if order["mirror"]["buddies"][node] is None}
        for node in roster.lost:
            ledger.lose_node(node)
            roster.down.update(roster.ranks_of(node))
    successor.incident = None
    successor.interrupt(successor.clock()).planned = True
    for node in absent:
        successor.lose_node(node, "its node was lost", successor.clock())
