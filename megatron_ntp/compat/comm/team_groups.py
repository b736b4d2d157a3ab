"""Makes Megatron's process groups by their members alone, and keeps those that lie in one team.

Stock Megatron calls `new_group` on every rank for every group of the world, as PyTorch names groups
by counting those calls. Here a group is named for its members, so a rank makes only its own.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from megatron_ntp.compat.comm.abort import Aborter, TeamConnections, sever
from megatron_ntp.compat.patches import handles
from megatron_ntp.layout.groups import OwnGroups

type Purpose = tuple[str | None, int]
"""A group's description, and how many of this rank's groups had that before it."""

_c10d: Any = dist.distributed_c10d
_TABLES = ("pg_map", "pg_names", "pg_backend_config", "pg_to_tag")


def let_go(groups: list[Any]) -> None:
    """A gloo group's destructor waits for operations in flight, perhaps until their timeout."""
    threading.Thread(target=groups.clear, name="ntp-reaper", daemon=True).start()


class TeamGroups:
    """They meet through a store of their own, as NCCL may connect one generations later."""

    def __init__(self) -> None:
        self.connections = TeamConnections()
        self.store: Any = None
        self.by_key: dict[tuple[Purpose, tuple[int, ...]], Any] = {}
        self.worlds_entered = 0
        self._entries: dict[Any, dict[str, Any]] = {}

    def leave_world(self) -> None:
        """Hide them from `torch.distributed`, which shuts down all that it knows with its world."""
        tables = {name: getattr(_c10d._world, name) for name in _TABLES}
        for group in self.connections.groups & tables["pg_map"].keys():
            self._entries[group] = {name: table.pop(group) for name, table in tables.items()}

    def enter_world(self, group: Any, ranks: Sequence[int]) -> None:
        """`ranks` are the members' numbers in the new world."""
        world, entry = _c10d._world, self._entries.pop(group)
        for name, value in entry.items():
            getattr(world, name)[group] = value
        world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
        for tag in ("", entry["pg_to_tag"]):
            world.tags_to_pg.setdefault(tag, []).append(group)
        _c10d._register_process_group(entry["pg_names"], group)

    def drop(self, purpose: Purpose) -> None:
        """While a team is the only healthy one, its data-parallel groups too are its own."""
        groups = [self.by_key.pop(key) for key in list(self.by_key) if key[0] == purpose]
        if groups:
            self.connections.groups.difference_update(groups)
            self._entries = {g: entry for g, entry in self._entries.items() if g not in groups}
            sever(groups, set())
            let_go(groups)

    def release(self) -> list[Any]:
        """Once they have left the world. Returns what is for `let_go`."""
        sever(groups := [*self.connections.groups], self.connections.sockets)
        self.connections.groups.clear()
        self.by_key.clear()
        self._entries.clear()
        return groups


class GroupMaker:
    def __init__(
        self, aborter: Aborter, kept: TeamGroups, world: Sequence[int], team: Collection[int]
    ) -> None:
        """`world` has the launch rank for each rank of this world, and `team` has launch ranks."""
        self._aborter, self._kept, self._world, self._team = aborter, kept, world, set(team)
        kept.worlds_entered += 1
        self._descriptions: Counter[str | None] = Counter()
        self._is_initializing = False
        self.made: dict[Purpose, Any] = {("world", 0): dist.group.WORLD}

    @handles("initialize_model_parallel")
    def initialize(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_initializing = True
        try:
            with patch.object(dist, "new_group", partial(self._new_group, dist.new_group)):
                return stock(*args, **kwargs)
        finally:
            self._is_initializing = False

    @contextmanager
    def as_world(self, ranks: Sequence[int]) -> Iterator[None]:
        """In this block, groups of "all ranks" and of equal parts of them are of `ranks` alone."""

        def new_group(backend: str) -> Any:
            return self._new_group(stock, ranks, backend=backend, group_desc="SOME")

        def own_part(parts: list[list[int]], backend: str) -> tuple[Any, None]:
            size = len(parts[0])
            part = ranks[ranks.index(dist.get_rank()) // size * size :][:size]
            return self._new_group(stock, part, backend=backend, group_desc="PART"), None

        stock = dist.new_group
        with patch.multiple(dist, new_group=new_group, new_subgroups_by_enumeration=own_part):
            yield

    @handles("RankGenerator")
    def list_own_groups(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        grid = stock(*args, **kwargs)
        if not self._is_initializing or grid.rank_offset or len(self._world) == len(self._team):
            return grid
        sizes = dict(zip(grid.order.split("-"), grid.ordered_size, strict=True))
        return OwnGroups(sizes, dist.get_rank())

    def _new_group(self, stock: Callable[..., Any], ranks: Any = None, **options: Any) -> Any:
        ranks = range(len(self._world)) if ranks is None else sorted(ranks)
        if dist.get_rank() not in ranks:
            return dist.GroupMember.NON_GROUP_MEMBER
        description, members = options.get("group_desc"), tuple(self._world[r] for r in ranks)
        purpose = description, self._descriptions[description]
        self._descriptions[description] += 1
        name = f"{description}-{purpose[1]}-{hash(members):x}"
        if is_own := self._team.issuperset(members):
            name += f"-{self._kept.worlds_entered}"  # the store may have a dropped group's keys
        with patch.object(_c10d, "_process_group_name", lambda *args, **kwargs: name):
            if not is_own:
                self._kept.drop(purpose)
                group = stock(list(ranks), **options)
            elif group := self._kept.by_key.get((purpose, members)):
                self._kept.enter_world(group, ranks)
            else:
                group = self._new_team_group(partial(stock, list(ranks), **options))
                self._kept.by_key[purpose, members] = group
        self.made[purpose] = group
        return group

    def _new_team_group(self, make: Callable[[], Any]) -> Any:
        stores, world = _c10d._world.pg_map, dist.group.WORLD
        backend, worlds_store = stores[world]
        stores[world] = backend, self._kept.store  # from which a new group takes its own
        try:
            with self._aborter.connecting_team():
                self._kept.connections.groups.add(group := make())
        finally:
            stores[world] = backend, worlds_store
        return group
