"""The job's nodes, and what each of its ranks is doing."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from megatron_ntp.config import NtpConfig
from megatron_ntp.layout.placement import Topology


@dataclass
class Roster:
    """A node is one agent with its ranks. Several can share a machine."""

    size: int
    ranks_per_node: int
    nodes: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Each node's `host`, `address` and `mirror_port`."""
    lost: set[int] = field(default_factory=set)
    down: set[int] = field(default_factory=set)
    """Ranks that have no process fit to train."""
    returning: set[int] = field(default_factory=set)
    """Those of `down` whose new process is starting."""
    drained: set[int] = field(default_factory=set)
    gpus: dict[int, str | None] = field(default_factory=dict)
    fabrics: dict[int, str] = field(default_factory=dict)
    """The multi-node NVLink domain of each node that is in one."""

    @property
    def world_size(self) -> int:
        return self.size * self.ranks_per_node

    def node_of(self, rank: int) -> int:
        return rank // self.ranks_per_node

    def ranks_of(self, node: int) -> range:
        return range(node * self.ranks_per_node, (node + 1) * self.ranks_per_node)

    def host_of(self, rank: int) -> str | None:
        return self.nodes.get(self.node_of(rank), {}).get("host")

    def neighbours(self, rank: int) -> set[int]:
        """The live ranks on its machine; in a job on one machine, only the rank itself."""
        nodes = [n for n, host in self.live_hosts().items() if host == self.host_of(rank)]
        if len(nodes) == len(self.live_hosts()):
            return {rank}
        return {other for node in nodes for other in self.ranks_of(node)} - self.down

    def live_hosts(self) -> dict[int, str]:
        return {node: info["host"] for node, info in self.nodes.items() if node not in self.lost}

    def whereabouts(self, ranks: Iterable[int]) -> dict[str, list[Any]]:
        ranks = sorted(ranks)
        hosts, gpus = [self.host_of(r) for r in ranks], [self.gpus.get(r) for r in ranks]
        return {"ranks": ranks, "hosts": hosts, "gpus": gpus}

    def topology(self, job: dict[str, Any], config: NtpConfig) -> Topology:
        ranks = range(self.world_size)
        if config.domain_size:
            domains = [rank // config.domain_size for rank in ranks]
        else:
            numbers: dict[str | None, int] = {}
            names = (self.fabrics.get(self.node_of(rank), self.host_of(rank)) for rank in ranks)
            domains = [numbers.setdefault(name, len(numbers)) for name in names]
        return Topology(
            tp=job["tp"],
            pp=job["pp"],
            dp=job["dp"],
            cp=job["cp"],
            team=job["team"],
            spares=config.spares,
            min_tp=config.min_tp_size if config.enabled else 1,
            fallback_degrees=job["fallback_degrees"],
            fallback_teams=job["fallback_teams"],
            domains=domains,
        )
