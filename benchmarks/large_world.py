"""What a healthy rank does to its process groups after a fault, on PyTorch's fake backend.

It runs as a process of its own, for one size of world.
"""

import json
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from megatron_ntp.agent.worker import import_everything
from megatron_ntp.layout.mirror import Mirror
from megatron_ntp.layout.placement import Topology, place
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.messages import AgentAddress, Begin

TP, PP = 8, 16
LOST, HEALTHY = 0, 100 * TP + 3


def _orders(ranks: int) -> list[bytes]:
    """The announcements of the first generation and of the one after a loss."""
    domains = [rank // TP for rank in range(ranks)]
    topology = Topology(tp=TP, pp=PP, dp=ranks // (TP * PP), domains=domains)
    agents = [AgentAddress(f"node{agent}", "192.0.2.1", 1) for agent in range(ranks // TP)]
    buddies = [(agent + 1) % len(agents) for agent in range(len(agents))]
    first = Mirror(0, place(topology, []), buddies)
    second = Mirror(1, place(topology, [LOST], first.layout), buddies)
    orders = (
        Begin(0, topology, agents, first, None, False),
        Begin(1, topology, agents, second, first, True),
    )
    return [wire.AGENT_TO_RANK.encode(order) for order in orders]


def measure(ranks: int, repeats: int) -> dict[str, list[dict[str, float]]]:
    import_everything()
    import torch.distributed as dist
    from megatron.core import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from megatron_ntp.compat import patches
    from megatron_ntp.compat.comm.abort import Aborter
    from megatron_ntp.compat.comm.team_groups import GroupMaker, TeamGroups
    from megatron_ntp.engine.generation import Generation

    def enter(order: bytes, kept: TeamGroups | None) -> None:
        begin, link = wire.AGENT_TO_RANK.decode(order), SimpleNamespace(rank=HEALTHY)
        world = (generation := Generation(begin, link, "", 1)).world
        dist.init_process_group(
            "fake", store=FakeStore(), rank=world.index(HEALTHY), world_size=len(world)
        )
        if kept is None:
            parallel_state.initialize_model_parallel(TP, PP, create_gloo_process_groups=False)
            return
        maker = GroupMaker(Aborter(kept.connections), kept, world, generation.team_ranks)
        with patches.handled_by(maker):
            parallel_state.initialize_model_parallel(TP, PP, create_gloo_process_groups=False)

    def leave(kept: TeamGroups | None) -> None:
        if kept:
            kept.leave_world()
        dist.destroy_process_group()
        parallel_state.destroy_model_parallel()

    def reconfigure(kept: TeamGroups | None) -> dict[str, float]:
        enter(first, kept)
        calls, stock = [], dist.new_group

        def counted(*args: Any, **kwargs: Any) -> Any:
            calls.append(None)
            return stock(*args, **kwargs)

        with patch.object(dist, "new_group", counted):
            started = time.process_time()
            leave(kept)
            enter(second, kept)
            seconds = time.process_time() - started
        leave(kept)
        return {"seconds": seconds, "new_groups": len(calls)}

    def with_store() -> TeamGroups:
        (kept := TeamGroups()).store = FakeStore()
        return kept

    first, second = _orders(ranks)
    ways: dict[str, Callable[[], TeamGroups | None]] = {"ntp": with_store, "stock": lambda: None}
    rounds = [{name: reconfigure(kept()) for name, kept in ways.items()} for _ in range(repeats)]
    return {name: [each[name] for each in rounds] for name in ways}


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]), int(sys.argv[2]))))
