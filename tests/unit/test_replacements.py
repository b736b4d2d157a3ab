"""Nodes that come and go, with simulated agents and a queue that the tests play."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from bench_control import SimulatedJob
from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator import newcomers, replacements, requests
from megatron_ntp.errors import UserError
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.protocol import messages as m


class Site(SimulatedJob):
    """Machines of four GPUs, each one TP group, and with one task or four."""

    def __init__(self, machines=3, tasks=1):
        super().__init__(machines * tasks, 4 // tasks)
        self.spec = JobSpec(tp=4, pp=1, dp=machines, can_reshard=False)
        self.tasks, self.asked, self.iteration = tasks, {}, 0
        for agent in range(machines * tasks):
            self.roster.addresses[agent] = self.task(f"n{agent // tasks}", agent % tasks)
        self.replacements = replacements.Replacements(self.coordinator, self.ask)
        self.run(1)

    def task(self, host, number):
        return m.AgentAddress(host, "192.0.2.1", 1, first_local_rank=number)

    def ask(self, number, tasks, allocation):
        assert tasks == self.tasks
        request = self.asked[number] = SimpleNamespace(cause=None, is_withdrawn=False)
        request.failure = lambda: request.cause
        request.withdraw = lambda: setattr(request, "is_withdrawn", True)
        return request

    def run(self, steps=4, seconds=30):
        for _ in range(steps):
            self.gather()
            self.iteration, self.now = self.iteration + 1, self.now + seconds
            self.step(self.iteration)
            self.replacements.tick(own_agent=0)
            if any(isinstance(order, m.Leave) for order in self.sent[-8:]):
                for agent in self.coordinator.marks.leaving - self.roster.lost:
                    self.coordinator.lose_agent(agent, self.now)
        self.gather()

    def join(self, address, request=None):
        agent = newcomers.number_for(self.coordinator, address)
        newcomers.seat(self.coordinator, agent, address)
        self.coordinator.admit(agent)
        self.replacements.answer(agent, request)
        self.start(self.roster.ranks_of(agent))
        return agent

    def arrive(self, host, request=None):
        for number in range(self.tasks):
            self.join(self.task(host, number), request)

    def start(self, ranks):
        for rank in ranks:
            self.tell(m.Started(rank, 1))
            self.ready(rank)

    def lose(self, host):
        for agent, name in self.roster.live_hosts().items():
            if name == host:
                self.coordinator.lose_agent(agent, self.now)

    def groups(self):
        """The hosts of each healthy TP group."""
        groups = (replica[0] for replica in self.coordinator.layout.healthy)
        return sorted(" ".join({self.roster.host_of(rank) for rank in group}) for group in groups)

    def live(self):
        return sorted({*self.roster.live_hosts().values()})


@pytest.fixture(params=[1, 4], ids=["a task a node", "a task a GPU"])
def site(request):
    return Site(tasks=request.param)


def test_a_damaged_machine_is_replaced_and_given_back(site):
    site.kill(5)
    site.run()
    assert [*site.asked] == [1]
    site.arrive("new", request=1)
    site.run(12)
    assert site.groups() == site.live() == ["n0", "n2", "new"]
    assert [*site.asked] == [1] and not site.asked[1].is_withdrawn
    assert site.last_begin.topology.spares == 4

    site.lose("n2")
    site.run()
    site.arrive("newer")
    site.run(8)
    assert site.groups() == ["n0", "new", "newer"] and [*site.asked] == [1, 2]
    assert site.last_begin.topology.spares == 4, "a lost node's numbers are used again"


def test_a_newcomer_whose_ranks_are_ready_one_by_one_costs_one_stall():
    site = Site()
    site.kill(5)
    site.run()
    generation, ranks = site.coordinator.generation, []
    site.start = ranks.extend
    site.arrive("new")
    for rank in ranks:
        Site.start(site, [rank])
        site.run(2, seconds=1)
    assert site.groups() == ["n0", "n2", "new"] and site.coordinator.generation == generation + 1


def test_a_request_outlasts_a_failed_return_and_ends_with_a_good_one(site):
    site.kill(5)
    site.run()
    site.tell(m.Started(5, 1))
    site.run()
    site.kill(5)
    site.run()
    assert [*site.asked] == [1] and not site.asked[1].is_withdrawn
    site.start([5])
    site.run()
    assert site.asked[1].is_withdrawn
    site.arrive("late", request=1)
    site.arrive("spare")
    site.run(16)
    assert site.live() == ["n0", "n1", "n2", "spare"]


def test_a_host_under_maintenance_keeps_its_place(site):
    requests.obey(site.coordinator, m.Drain(m.VERSION, [], "n1"))
    site.run()
    site.arrive("new", request=1)
    site.run(12)
    assert "n1" in site.live()
    site.lose("n1")
    site.arrive("spare")
    site.arrive("n1")
    assert [site.roster.host_of(rank) for rank in range(4, 8)] == ["n1"] * 4


def test_a_sick_gpus_machine_is_given_back_but_never_the_first(site):
    for rank in (1, 5):
        site.coordinator.drain(rank, "it needs a reset")
    site.run()
    for request in (1, 2):
        site.arrive(f"new{request}", request)
    site.run(16)
    assert site.live() == ["n0", "n2", "new1", "new2"]


def test_requests_are_bounded():
    site = Site(machines=24)
    for number in range(1, 12):
        site.lose(f"n{number}")
    site.run(40)
    assert len(site.asked) == replacements.MOST_OPEN
    for _ in range(600):
        for request in site.asked.values():
            request.cause = "sbatch has failed"
        site.run(1, seconds=5)
    assert replacements.MOST_OPEN <= len(site.asked) <= replacements.MOST_OPEN + 1


def test_nodes_that_keep_failing_do_not_drain_the_cluster():
    site = Site()
    site.lose("n1")
    for number in range(100):
        site.run(3, seconds=2)
        if site.coordinator.marks.requests:
            site.arrive(f"bad{number}")
            site.lose(f"bad{number}")
    assert len(site.asked) == replacements.MOST_IN_AN_HOUR


def test_a_task_that_rejoins_alone_gets_the_lost_ones_gpu():
    site = Site(tasks=4)
    site.coordinator.lose_agent(6, site.now)
    assert site.join(site.task("elsewhere", 2)) == 12, "or its TP group would span two machines"
    assert site.join(site.task("n1", 0)) == 6
    assert site.roster.addresses[6].first_local_rank == 2


def test_two_machines_that_arrive_at_once_share_no_group():
    site = Site(tasks=4)
    site.lose("n1")
    site.lose("n2")
    for number, host in zip([0, 1, 1, 0, 2, 3, 3, 2], "abababab", strict=True):
        agent = site.join(site.task(host, number))
        assert site.roster.addresses[agent].first_local_rank == number
    site.run(8)
    assert site.groups() == ["a", "b", "n0"]


def test_a_signal_to_the_launchs_allocation_is_the_jobs_however_many_guests_it_has():
    site = Site()
    for number in (1, 2):
        site.lose(f"n{number}")
        site.join(replace(site.task(f"new{number}", 0), allocation=str(number)))
    site.run()
    site.tell(m.Signalled(0, 15, is_exit_signal=True))
    assert isinstance(site.sent[-1], m.ExitSignal)


def test_spares_lie_in_each_rack():
    config = NtpConfig(enabled=True, spares=4, domain_size=6, spread_spares=True)
    config.check_against(12, ranks_per_node=2)
    ranks = [config.rank_at(place, 12) for place in range(12)]
    assert ranks == [0, 1, 2, 3, 8, 9, 4, 5, 6, 7, 10, 11]
    assert [config.domains(12)[rank] for rank in ranks] == [0] * 6 + [1] * 6
    with pytest.raises(UserError, match="a multiple of 6 spares"):
        config.check_against(12, ranks_per_node=3)

    job = SimulatedJob(6, 2, spares=4, domain_size=6, spread_spares=True)
    job.gather()
    for rank in (1, 6):
        job.kill(rank)
        job.gather()
    groups = [replica[0] for replica in job.coordinator.layout.healthy]
    assert [len({config.domains(12)[rank] for rank in group}) for group in groups] == [1] * 4
