"""One rank's place in one layout: its role, its world, and how it reaches the others."""

import json
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.compat.abort import Aborter
from megatron_ntp.compat.groups import standalone_group
from megatron_ntp.coordinator.commits import Mirror
from megatron_ntp.layout.placement import Layout, Topology, place, ranks_in_stage, world_of
from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.wire import Message
from megatron_ntp.snapshots.store import MirrorClient

# A guest waits for as long as the hosts evaluate or save. The coordinator has the deadlines.
_NO_TIMEOUT = timedelta(days=7)
_CONNECT_TIMEOUT = timedelta(seconds=60)


class Generation:
    def __init__(self, order: Message, link: Link, token: str, snapshot_interval: int) -> None:
        self.snapshot_interval = snapshot_interval
        self.number: int = order["generation"]
        self.has_trained: bool = order["has_trained"]
        self.topology = Topology(**order["topology"])
        self.mirror = Mirror(**order["mirror"])
        self.resume = order["resume"] and Mirror(**order["resume"])
        self.layout = self.layout_of(self.mirror)
        self.nodes: list[dict[str, Any]] = order["nodes"]
        self.link, self._token = link, token
        self.cleanup = ExitStack()

        teams = self.layout.teams
        places = [
            (number, member, stage, group.index(link.rank))
            for number, team in enumerate(teams)
            for member, replica in enumerate(team)
            for stage, group in enumerate(replica)
            if link.rank in group
        ]
        self.is_active = bool(places)
        self.team, member, self.stage, self.tp_rank = places[0] if places else (0, 0, 0, 0)
        self.dp_rank = member // self.topology.cp
        """This rank's data-parallel rank within its team."""
        self.team_degrees = [len(replica[0]) for replica in teams[self.team]]
        self.degree = self.team_degrees[member]
        self.is_degraded = self.team >= len(self.layout.healthy_teams)
        self.is_first_group = (self.team, member) == (0, 0)
        """Of the hosts' TP groups in this stage."""
        self.world = world_of(teams[self.team] if self.is_degraded else self.layout.healthy)
        self._reshard = ranks_in_stage(self.layout.healthy + self.layout.degraded, self.stage)

    @property
    def group_rank(self) -> int:
        return self._reshard.index(self.link.rank)

    def layout_of(self, mirror: Mirror) -> Layout:
        layout = place(self.topology, set(mirror.missing))
        assert layout
        return layout

    def node_of(self, rank: int) -> int:
        return rank * len(self.nodes) // self.topology.world_size

    def wait(self, condition: Callable[[], Any]) -> None:
        self.link.wait(lambda: condition() or self.link.is_over(self.number))
        if self.link.is_over(self.number):
            self.aborter.aborted = True
        self.aborter.check()

    def wait_for_commit(self, iteration: int) -> Message:
        def commit() -> Any:
            latest = self.link.latest("commit", self.number)
            return latest if latest and latest["iteration"] >= iteration else None

        self.wait(commit)
        return commit()

    def form_world(self, aborter: Aborter, timeout: timedelta) -> None:
        """The first host serves the epoch's store. If it dies, the epoch is over anyway."""
        self.aborter, leader = aborter, self.layout.healthy_ranks[0]
        address = self.nodes[self.node_of(leader)]["address"]
        if self.link.rank == leader:
            self._store = aborter.connect(
                lambda: dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
            )
            self.link.send("store", generation=self.number, port=self._store.port)
        else:
            self.wait(lambda: self.link.latest("store", self.number))
            port = (self.link.latest("store") or {})["port"]
            self._store = aborter.connect(
                lambda: dist.TCPStore(address, port, timeout=_CONNECT_TIMEOUT)
            )
        self._store.set_timeout(_NO_TIMEOUT)
        dist.init_process_group(
            device.backend(),
            store=dist.PrefixStore(f"world{self.world[0]}", self._store),
            rank=self.world.index(self.link.rank),
            world_size=len(self.world),
            timeout=timeout,
        )

    def form_reshard_group(self) -> Any:
        store = dist.PrefixStore(f"bridge{self.stage}", self._store)
        group = standalone_group(store, self.group_rank, len(self._reshard), _NO_TIMEOUT)
        self.aborter.adopt(group)
        return group

    def publish(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def fetch(self, key: str) -> Any:
        return json.loads(self.aborter.wait_for(lambda: self._store.get(key)))

    def connect_mirror(self, node: int) -> MirrorClient:
        client = self.aborter.connect(lambda: MirrorClient(self.nodes[node], self._token))
        return self.cleanup.enter_context(closing(client))
