"""The job's agents, and which of their ranks are up."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from megatron_ntp.config import NtpConfig
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.layout.placement import Topology
from megatron_ntp.protocol.messages import AgentAddress


@dataclass
class Roster:
    """An agent is one `run` command with its ranks. Several can share a machine."""

    size: int
    ranks_per_agent: int
    addresses: dict[int, AgentAddress] = field(default_factory=dict)
    lost: set[int] = field(default_factory=set)
    """Agents."""
    down: set[int] = field(default_factory=set)
    """Ranks that have no process fit to train."""
    returning: set[int] = field(default_factory=set)
    """Those of `down` whose new process is starting."""
    gpus: dict[int, str | None] = field(default_factory=dict)
    fabrics: dict[int, str] = field(default_factory=dict)
    """The multi-node NVLink domain of each agent that is in one."""

    @property
    def world_size(self) -> int:
        return self.size * self.ranks_per_agent

    @property
    def up(self) -> set[int]:
        return set(range(self.world_size)) - self.down

    def agent_of(self, rank: int) -> int:
        return rank // self.ranks_per_agent

    def ranks_of(self, agent: int) -> range:
        return range(agent * self.ranks_per_agent, (agent + 1) * self.ranks_per_agent)

    def host_of(self, rank: int) -> str | None:
        return address.host if (address := self.addresses.get(self.agent_of(rank))) else None

    def neighbours(self, rank: int) -> set[int]:
        """The live ranks on its machine; in a job on one machine, only the rank itself."""
        if len(set(self.live_hosts().values())) == 1:
            return {rank}
        return self.ranks_beside(rank) - self.down

    def ranks_by_host(self) -> list[list[int]]:
        """The live ones."""
        hosts: dict[str | None, list[int]] = {}
        for rank in sorted(self.up):
            hosts.setdefault(self.host_of(rank), []).append(rank)
        return list(hosts.values())

    def ranks_beside(self, rank: int) -> set[int]:
        """All on its machine, live or not."""
        agents = [a for a, host in self.live_hosts().items() if host == self.host_of(rank)]
        return {other for agent in agents for other in self.ranks_of(agent)}

    def live_hosts(self) -> dict[int, str]:
        return {a: address.host for a, address in self.addresses.items() if a not in self.lost}

    def failure_domains(self, config: NtpConfig) -> dict[int, tuple[str, str, str]]:
        """For each live agent, what it may fail together with: by each source, and its host."""
        size = config.domain_size or 0
        places = {}
        for agent in self.live_hosts():
            address, first_rank = self.addresses[agent], self.ranks_of(agent)[0]
            domain = str(first_rank // size) if size else self.fabrics.get(agent)
            rack, switch = (address.rack, "") if address.rack else (domain, address.switch)
            places[agent] = rack or "", switch or "", address.host
        return places

    def whereabouts(self, ranks: Iterable[int]) -> dict[str, list[Any]]:
        ranks = sorted(ranks)
        hosts, gpus = [self.host_of(r) for r in ranks], [self.gpus.get(r) for r in ranks]
        return {"ranks": ranks, "hosts": hosts, "gpus": gpus}

    def topology(self, job: JobSpec, config: NtpConfig) -> Topology:
        ranks = range(self.world_size)
        if config.domain_size:
            domains = [rank // config.domain_size for rank in ranks]
        else:
            numbers: dict[str | None, int] = {}
            names = (self.fabrics.get(self.agent_of(rank), self.host_of(rank)) for rank in ranks)
            domains = [numbers.setdefault(name, len(numbers)) for name in names]
        return job.topology(config.spares, config.min_tp_size if config.enabled else 1, domains)
