"""`drain` and `restore` of a host, with simulated agents."""

import pytest

from bench_control import SimulatedJob
from megatron_ntp.coordinator import requests
from megatron_ntp.protocol import messages as m


@pytest.fixture
def job():
    job = SimulatedJob(agents=3, tp=4)
    for agent, address in job.coordinator.roster.addresses.items():
        address.host = f"n{agent}.site"
    job.gather()
    job.step(1)
    return job


def ask(job, kind, host=None, ranks=()):
    return requests.obey(job.coordinator, kind(m.VERSION, list(ranks), host))


def settle(job):
    """The TP degrees, once all that is pending has taken effect."""
    job.coordinator.interrupt(job.now).planned = True
    job.gather()
    return job.coordinator.layout.tp_sizes


def start_again(job, ranks):
    for rank in ranks:
        job.tell(m.Started(rank, 1000 + rank))
        job.ready(rank)


@pytest.mark.parametrize("name", ["n1.site", "N1", "n1.site.org"])
def test_a_host_leaves_at_once(job, name):
    assert ask(job, m.Drain, name) is None
    assert settle(job) == (4, 0, 4)


@pytest.mark.parametrize("restores_first", [True, False])
def test_a_rebooted_host_returns_in_either_order(job, restores_first):
    job.kill(5)
    assert ask(job, m.Drain, "n1") is None
    assert settle(job) == (4, 0, 4)
    job.coordinator.lose_agent(1, job.now)
    assert settle(job) == (4, 0, 4)
    assert not restores_first or ask(job, m.Restore, "n1") is None
    job.coordinator.admit(1)
    start_again(job, range(4, 8))
    if not restores_first:
        assert settle(job) == (4, 0, 4)
        assert ask(job, m.Restore, "n1") is None
        start_again(job, sorted(job.coordinator.roster.down))
    settle(job)
    assert not job.coordinator.roster.down | job.coordinator.marks.drained


def test_a_drain_that_the_model_cannot_bear_takes_no_rank(job):
    assert "cannot run without rank 0, 1, 2" in ask(job, m.Drain, ranks=range(12))
    assert "no rank 12" in ask(job, m.Drain, ranks=[0, 12])
    assert ask(job, m.Drain, "n1.other") == "the job has no node on n1.other"
    assert not job.coordinator.marks.drained
