"""Gives a node that joins a running job its number, and lets go of one that is not needed."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from megatron_ntp.protocol import messages as m

if TYPE_CHECKING:
    from megatron_ntp.coordinator.machine import Coordinator


def number_for(job: "Coordinator", address: m.AgentAddress) -> int:
    """A lost agent's if one suits, and else a new one, whose ranks are spares."""
    roster, marks = job.roster, job.marks
    places = {agent: roster.addresses.get(agent, address) for agent in roster.lost}
    live_hosts = set(roster.live_hosts().values())

    def suits(agent: int) -> bool:
        """Not if it would part a machine's TP group, nor if its host is to be restored."""
        drained = marks.drained.intersection(roster.ranks_of(agent)) - marks.sick
        host, is_awaited = places[agent].host, bool(drained) and agent not in marks.leaving
        return host == address.host or not (host in live_hosts or is_awaited)

    def distance(agent: int) -> tuple[bool, bool, bool, int]:
        place = places[agent]
        is_elsewhere = place.first_local_rank != address.first_local_rank
        return place.host != address.host, agent in marks.released, is_elsewhere, agent

    return min(filter(suits, places), key=distance, default=roster.size)


def seat(job: "Coordinator", agent: int, address: m.AgentAddress) -> None:
    """Notes where a newcomer is. On its predecessor's machine, it gets that one's GPUs."""
    roster = job.roster
    before = roster.addresses.get(agent)
    if before and before.host == address.host:
        address = replace(address, first_local_rank=before.first_local_rank)
    elif before:
        # The places of one machine go to one machine, whichever tasks come between.
        for other in roster.lost.intersection(roster.machine_of(agent)):
            roster.addresses[other] = replace(roster.addresses[other], host=address.host)
            _forget_faults(job, other)
    roster.addresses[agent] = address
    roster.fabrics.pop(agent, None)
    if agent >= roster.size:
        roster.size = agent + 1
        roster.down.update(roster.ranks_of(agent))
    roster.returning |= {*roster.ranks_of(agent)} & roster.down - {*job.config.failed_ranks}
    job.marks.joined.add(agent)
    job.marks.released.discard(agent)
    job.marks.borrowed.discard(agent)
    job.locate_newcomers()


def announce(job: "Coordinator", agent: int) -> None:
    """Only once it has been welcomed, as a line in the log goes with a message to all agents."""
    _log(job, "joined", [agent])


def _forget_faults(job: "Coordinator", agent: int) -> None:
    marks, ranks = job.marks, {*job.roster.ranks_of(agent)}
    marks.drained -= marks.sick & ranks
    marks.sick -= ranks
    for rank in ranks:
        marks.strikes.pop(rank, None)
        marks.retries.pop(rank, None)


def waiting_for_neighbours(job: "Coordinator") -> set[int]:
    """Idle ranks of a newcomer whose others are still starting, so that one stall takes all in."""
    roster = job.roster
    starting = job.marks.joined.intersection(map(roster.agent_of, roster.returning))
    if not (job.layout and starting):
        return set()
    agents = (agent for each in roster.machines() if starting.intersection(each) for agent in each)
    ranks = {rank for agent in agents for rank in roster.ranks_of(agent)}
    return ranks.difference(job.layout.active_ranks)


def release(job: "Coordinator", agents: list[int]) -> None:
    """Their ranks are idle. Each agent leaves once the mirror has its copies elsewhere."""
    ranks = [rank for agent in agents for rank in job.roster.ranks_of(agent)]
    job.marks.leaving.update(agents)
    job.marks.released.update(agents)
    job.marks.drained.update(ranks)
    for rank in ranks:
        job.retries.call_off(rank)
    _log(job, "released", agents)
    job.retire(ranks)


def _log(job: "Coordinator", event: str, agents: list[int]) -> None:
    roster = job.roster
    ranks = [rank for agent in agents for rank in roster.ranks_of(agent)]
    world_size = (roster.size - len(job.marks.released)) * roster.ranks_per_agent
    spares = job.config.spares + world_size - roster.launched * roster.ranks_per_agent
    hosts = [roster.host_of(rank) for rank in ranks]
    job.log(event, ranks=ranks, hosts=hosts, world_size=world_size, spares=spares)
