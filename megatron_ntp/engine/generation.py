"""One rank's place in one layout: its role, its world, and how it reaches the others."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch.distributed as dist

from megatron_ntp import device, values
from megatron_ntp.compat.comm.abort import Aborter
from megatron_ntp.compat.comm.groups import serve_store, standalone_group
from megatron_ntp.errors import GenerationAborted
from megatron_ntp.layout.cuts import nearest_stage, stages_met
from megatron_ntp.layout.placement import Layout, ranks_in_stage, world_of
from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import AgentAddress, Begin, Commit, StoreOpened
from megatron_ntp.snapshots.store import MirrorClient

# Degraded ranks wait while the healthy ones evaluate or save. The coordinator has the deadlines.
_NO_TIMEOUT = timedelta(days=7)
_CONNECT_TIMEOUT = timedelta(seconds=60)


class Generation:
    def __init__(self, order: Begin, link: Link, token: str) -> None:
        self._first_interval, self._phase_began = order.snapshot_interval, time.monotonic()
        self.phases: dict[str, float] = {}
        """The seconds that it took to get to the first step."""
        self.number, self.has_trained = order.generation, order.has_trained
        self.topology, self.mirror, self.resume = order.topology, order.mirror, order.resume
        self.layout = order.mirror.layout
        self._agents, self.warm_up_wait = order.agents, order.warm_up_wait
        self.link, self._token = link, token
        self.cleanup = ExitStack()
        self.has_finished = False
        """Whether training has ended in it. Then `cleanup` leaves the script what it has."""
        self.follows_another = order.follows_another
        """Whether an earlier generation of this launch has had a layout."""
        self.has_masked_tokens = order.has_masked_tokens
        self.replay, self.diverges_in = order.replay, order.diverges_in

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
        self.team_ranks = world_of(teams[self.team])
        self._keeping, self.any_team_has_retained = order.keeping, bool(order.keeping)
        self.has_retained = self.is_active and self.team in order.keeping
        self.world = self.team_ranks if self.is_degraded else self.layout.healthy_ranks
        is_stock = not self.is_degraded and self.layout.has_nominal_shape(self.topology)
        if self.topology.pipelines_first and is_stock:
            self.world = [rank for team in self.layout.healthy_teams for rank in world_of(team)]
        self.build = self.layout.builds[self.team]
        self.cut = self.topology.cut_of(self.build)
        self._healthy_cut = self.topology.cut_of(self.layout.healthy_build)
        self.healthy_stages = stages_met(self.cut, self._healthy_cut)[self.stage]
        """Those that have any of this rank's layers."""
        self.nearest_stage = nearest_stage(self.cut, self._healthy_cut, self.stage)

    @property
    def is_over(self) -> bool:
        return self.link.is_over(self.number)

    @property
    def snapshot_interval(self) -> int:
        commit = self.link.latest_in(self.number, Commit)
        return commit.snapshot_interval if commit else self._first_interval

    @cached_property
    def group_rank(self) -> int:
        """A healthy rank's number in its stage."""
        return ranks_in_stage(self.layout.healthy, self.stage).index(self.link.rank)

    def stages_met_in(self, layout: Layout) -> list[int]:
        """Its healthy stages that have any of this rank's layers, with the nearest last."""
        theirs = self.topology.cut_of(layout.healthy_build)
        nearest = nearest_stage(self.cut, theirs, self.stage)
        return sorted(stages_met(self.cut, theirs)[self.stage], key=nearest.__eq__)

    def speaks_for_team_in(self, healthy_stage: int) -> bool:
        return nearest_stage(self._healthy_cut, self.cut, healthy_stage) == self.stage

    def degraded_groups_in(self, healthy_stage: int) -> list[tuple[int, ...]]:
        """The TP groups that have any of its layers."""
        layout, cut_of = self.layout, self.topology.cut_of
        return [
            replica[stage]
            for team, build in zip(layout.degraded_teams, layout.degraded_builds, strict=True)
            for stage in stages_met(self._healthy_cut, cut_of(build))[healthy_stage]
            for replica in team
        ]

    @property
    def ranks_that_rebuild(self) -> list[int]:
        """The healthy ones that have retained nothing, by their numbers in this world."""
        teams = self.layout.healthy_teams
        kept = {rank for team in self._keeping for rank in world_of(teams[team])}
        return [number for number, rank in enumerate(self.world) if rank not in kept]

    def end_phase(self, name: str) -> None:
        began, self._phase_began = self._phase_began, time.monotonic()
        self.phases[name] = self._phase_began - began

    def agent_of(self, rank: int) -> int:
        return rank * len(self._agents) // self.topology.world_size

    @cached_property
    def healthy_ranks_on_machine(self) -> int:
        hosts = [self.address_of(self.agent_of(rank)).host for rank in self.layout.healthy_ranks]
        return hosts.count(self.address_of(self.agent_of(self.link.rank)).host)

    def address_of(self, agent: int) -> AgentAddress:
        address = self._agents[agent]
        assert address
        return address

    def wait[T](self, condition: Callable[[], T | None]) -> T:
        """The condition's first true value, unless the generation ends before."""
        found = None

        def is_due() -> bool:
            nonlocal found
            return bool(found := condition()) or self.is_over

        self.link.wait(is_due)
        if self.is_over:
            raise GenerationAborted
        assert found
        return found

    def wait_for_commit(self, iteration: int) -> Commit | None:
        """None if the generation ends before."""

        def commit() -> Commit | None:
            latest = self.link.latest_in(self.number, Commit)
            return latest if latest and latest.iteration >= iteration else None

        self.link.wait(lambda: commit() or self.is_over)
        return None if self.is_over else commit()

    def form_world(self, aborter: Aborter, timeout: timedelta) -> None:
        """The first healthy rank serves the store. If it dies, the generation is over anyway."""
        self.aborter, leader = aborter, self.layout.healthy_ranks[0]
        address = self.address_of(self.agent_of(leader)).address
        if self.link.rank == leader:
            self._store = aborter.connect(partial(serve_store, address))
            self.link.send(StoreOpened(self.number, self._store.port))
        else:
            port = self.wait(lambda: self.link.latest_in(self.number, StoreOpened)).port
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

    def form_team_store(self) -> dist.Store:
        """Served by the team's first rank, so that it lasts as long as the team does."""
        leader, name = self.team_ranks[0], f"team{self.team}"
        address = self.address_of(self.agent_of(leader)).address

        def serve() -> dist.Store:
            store = serve_store(address)
            self.publish(name, store.port)
            # Accepted later, a teammate's connection could be taken for a shared group's.
            store.wait([f"came{rank}" for rank in self.team_ranks[1:]], _NO_TIMEOUT)
            return store

        def join(port: int) -> dist.Store:
            store = dist.TCPStore(address, port, timeout=_CONNECT_TIMEOUT)
            store.set(f"came{self.link.rank}", "")
            return store

        meet = serve if self.link.rank == leader else partial(join, self.fetch(name))
        with self.aborter.connecting_team():
            store = self.aborter.connect(meet)
        store.set_timeout(_NO_TIMEOUT)
        return store

    def form_group_of(self, healthy_stage: int) -> dist.ProcessGroup:
        """Form them in the order of the stages."""
        ranks = ranks_in_stage(self.layout.healthy, healthy_stage)
        ranks += [rank for group in self.degraded_groups_in(healthy_stage) for rank in group]
        store = dist.PrefixStore(f"reshard{healthy_stage}", self._store)
        group = standalone_group(store, ranks.index(self.link.rank), len(ranks), _NO_TIMEOUT)
        self.aborter.adopt(group)
        return group

    def publish(self, key: str, value: object) -> None:
        self._store.set(key, values.dumps(value))  # type: ignore[arg-type]

    def fetch(self, key: str) -> Any:
        return values.loads(self.aborter.wait_for(lambda: self._store.get(key)))

    def connect_mirror(self, agent: int) -> MirrorClient:
        client = self.aborter.connect(lambda: MirrorClient(self.address_of(agent), self._token))
        return self.cleanup.enter_context(closing(client))
