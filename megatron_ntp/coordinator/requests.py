"""An operator's `drain` or `restore`, of several ranks or of a host."""

from megatron_ntp.coordinator.machine import Coordinator
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.protocol import messages as m


def _ranks_on(roster: Roster, host: str) -> list[int]:
    """A name may have its domain or not, unless that leaves two machines."""
    names, host = {address.host for address in roster.addresses.values()}, host.lower()
    meant = {name for name in names if name.lower() == host} or {
        name
        for name in names
        if host.startswith(f"{name.lower()}.") or name.lower().startswith(f"{host}.")
    }
    agents = [agent for agent, address in roster.addresses.items() if {address.host} == meant]
    return [rank for agent in sorted(agents) for rank in roster.ranks_of(agent)]


def obey(job: Coordinator, request: m.Drain | m.Restore) -> str | None:
    """Returns the reason for a refusal. Ranks that are as they should be are passed over."""
    ranks, last = request.ranks, job.roster.world_size - 1
    if request.host is not None and not (ranks := _ranks_on(job.roster, request.host)):
        return f"the job has no node on {request.host}"
    if wrong := [rank for rank in ranks if not 0 <= rank <= last]:
        return f"there is no rank {wrong[0]}: the last is {last}"
    if isinstance(request, m.Restore):
        refusals = [job.restore(rank) for rank in ranks]
    elif job.layout is None:
        return "the job is still starting"
    elif (live := {*ranks} - job.roster.down) and not job.can_run_without(live):
        named = request.host or f"rank {', '.join(map(str, sorted(live)))}"
        return f"the model cannot run without {named}"
    else:
        job.marks.sick.difference_update(ranks)
        refusals = [job.drain(rank) for rank in ranks]
        if request.host:
            job.keep_out(ranks)
    return refusals[0] if refusals and all(refusals) and not request.host else None
