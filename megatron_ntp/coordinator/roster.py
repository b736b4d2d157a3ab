"""The job's agents, and which of their ranks are up."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count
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

    def __post_init__(self) -> None:
        self.launched = self.size
        """`size` grows with each newcomer that takes no lost agent's number."""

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

    def machines(self) -> list[list[int]]:
        """The agents of each, live or not. Those that count the same GPUs only share a name."""
        hosts: dict[str | int, list[int]] = {}
        for agent in range(self.size):
            hosts.setdefault(self.host_of(self.ranks_of(agent)[0]) or agent, []).append(agent)
        machines = []
        for agents in hosts.values():
            firsts = {self.addresses[a].first_local_rank for a in agents if a in self.addresses}
            machines += [agents] if len(firsts) == len(agents) else [[a] for a in agents]
        return machines

    def machine_of(self, agent: int) -> list[int]:
        return next(machine for machine in self.machines() if agent in machine)

    def live_hosts(self) -> dict[int, str]:
        return {a: address.host for a, address in self.addresses.items() if a not in self.lost}

    def failure_domains(self, config: NtpConfig) -> dict[int, tuple[str, str, str]]:
        """For each live agent, what it may fail together with: by each source, and its host."""
        places, given = {}, config.domains(self.launched * self.ranks_per_agent)
        for agent in self.live_hosts():
            address, first_rank = self.addresses[agent], self.ranks_of(agent)[0]
            domain = str(given[first_rank]) if first_rank < len(given) else self.fabrics.get(agent)
            rack, switch = (address.rack, "") if address.rack else (domain, address.switch)
            places[agent] = rack or "", switch or "", address.host
        return places

    def whereabouts(self, ranks: Iterable[int]) -> dict[str, list[Any]]:
        ranks = sorted(ranks)
        hosts, gpus = [self.host_of(r) for r in ranks], [self.gpus.get(r) for r in ranks]
        return {"ranks": ranks, "hosts": hosts, "gpus": gpus}

    def _domain_name(self, agent: int) -> str | None:
        return self.fabrics.get(agent, self.host_of(self.ranks_of(agent)[0]))

    def topology(self, job: JobSpec, config: NtpConfig) -> Topology:
        """As launched."""
        ranks = range(self.launched * self.ranks_per_agent)
        if not (domains := config.domains(len(ranks))):
            numbers: dict[str | None, int] = {}
            names = (self._domain_name(self.agent_of(rank)) for rank in ranks)
            domains = [numbers.setdefault(name, len(numbers)) for name in names]
        return job.topology(config.spares, config.min_tp_size if config.enabled else 1, domains)

    def with_newcomers(self, topology: Topology, joined: set[int], config: NtpConfig) -> Topology:
        """Each lies in the domain of the nodes with its fabric or its host, or in a new one."""
        moved = {agent for agent in joined if agent >= self.launched or not config.domain_size}
        domains = dict(enumerate(topology.domains))
        used = {number for rank, number in domains.items() if self.agent_of(rank) not in moved}
        numbers: dict[str | None, int] = defaultdict(
            (number for number in count() if number not in used).__next__
        )
        for agent in self.live_hosts().keys() - moved:
            numbers[self._domain_name(agent)] = domains[self.ranks_of(agent)[0]]
        for agent in sorted(moved):
            domains |= dict.fromkeys(self.ranks_of(agent), numbers[self._domain_name(agent)])
        in_order = [domains[rank] for rank in range(self.world_size)]
        return replace(topology, spares=self.world_size - topology.nominal_size, domains=in_order)
