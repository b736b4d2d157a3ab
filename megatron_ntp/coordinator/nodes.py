"""Faults that cost a whole node whose agent lives: a driver that needs a reboot, a failed link."""

from typing import TYPE_CHECKING

from megatron_ntp.coordinator import links
from megatron_ntp.coordinator.blame import Incident
from megatron_ntp.coordinator.states import Gathering
from megatron_ntp.protocol import messages as m

if TYPE_CHECKING:
    from megatron_ntp.coordinator.machine import Coordinator

_TIMEOUTS_OUT_IF_UNLINKED = 3
"""Hang timeouts, until such a node is first tried again."""


def hear_of_sickness(job: "Coordinator", report: m.Sick) -> None:
    if not report.needs_reboot and _are_most_groups_sick(job, report.rank):
        while job.drained_as_sick:
            job.restore(job.drained_as_sick.pop())
        return
    if report.rank in job.marks.drained | job.roster.down:
        return
    if report.needs_reboot and job.can_run_without(job.roster.ranks_beside(report.rank)):
        job.interrupt(job.clock()).troubles[report.rank] = m.Trouble(report.cause, True)
    elif job.drain(report.rank, report.cause, report.is_slow) is None:
        job.drained_as_sick.add(report.rank)


def _are_most_groups_sick(job: "Coordinator", rank: int) -> bool:
    """Lately, and with this rank. That is the site's doing, as a power cap or a broken check is."""
    job.last_sick[rank] = now = job.clock()
    lately = now - 2 * job.config.health_check_interval
    job.last_sick = {other: at for other, at in job.last_sick.items() if at > lately}
    job.drained_as_sick &= job.last_sick.keys()
    tp = job.topology.tp if job.topology else 1
    return len({other // tp for other in job.last_sick}) > max(1, job.roster.world_size / tp / 2)


def hear_of_links(job: "Coordinator", report: m.LinksTested) -> None:
    state = job.state
    if isinstance(state, Gathering) and state.link_test and report.generation == job.generation:
        state.link_test.reached[report.rank] = report.reached
        state.waiting.discard(report.rank)
        job.begin_when_gathered()


def examine(job: "Coordinator", state: Gathering) -> bool:
    """Once all ranks have stopped. False if they first have to test their links."""
    incident = state.incident
    for rank, trouble in list(incident.troubles.items()):
        # No new CUDA process starts there, and no new communicator.
        if trouble.needs_reboot and rank in incident.troubles:
            ranks = job.roster.ranks_beside(rank)
            if job.can_run_without(ranks):
                _leave_out(job, ranks, f"its node needs a reboot: {trouble.cause}", incident)
    if state.link_test:
        _leave_out_unlinked(job, state.link_test, incident)
    elif job.layout and (incident.may_be_a_links_doing() or job.marks.unlinked - job.roster.down):
        _begin_link_test(job, state)
    return not state.waiting


def _leave_out(job: "Coordinator", ranks: set[int], cause: str, incident: Incident) -> None:
    """In one event. Its agents start no process by themselves."""
    job.log_fault(ranks, cause, incident.began)
    job.retire(ranks)
    incident.has_culprit = True
    incident.forget(ranks)


def _begin_link_test(job: "Coordinator", state: Gathering) -> None:
    roster = job.roster
    hosts = [[rank for rank in host if rank in state.retained] for host in roster.ranks_by_host()]
    if len(hosts := list(filter(None, hosts))) < 2:
        return
    state.link_test, state.halts = (test := links.LinkTest(hosts)), None
    state.waiting, seconds = set(test.pairs), links.round_seconds(job.config.hang_timeout)
    job.watchdog.stopping(may_halt=False)
    for agent in set(map(roster.agent_of, test.pairs)):
        pairs = {rank: test.pairs[rank] for rank in roster.ranks_of(agent) if rank in test.pairs}
        job.send(
            agent, m.TestLinks(job.generation, roster.addresses[agent].address, seconds, pairs)
        )


def _leave_out_unlinked(job: "Coordinator", test: links.LinkTest, incident: Incident) -> None:
    hosts = test.unlinked(job.marks.unlinked)
    job.marks.unlinked -= test.reached.keys()
    test.reached.clear()
    for ranks in filter(None, (set(host) - job.roster.down for host in hosts)):
        job.marks.unlinked |= ranks
        for rank in ranks:
            job.retries.schedule(rank, _TIMEOUTS_OUT_IF_UNLINKED * job.config.hang_timeout)
        _leave_out(job, ranks, "its node cannot reach the others", incident)
