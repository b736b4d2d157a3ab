"""The coordinator and its successors, under any order of faults, commands and late messages."""

import pytest
from cluster import Cluster
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from megatron_ntp.layout.batch import TeamSamples
from megatron_ntp.layout.mirror import Key
from megatron_ntp.layout.placement import world_of
from megatron_ntp.protocol import messages as m

AGENTS, TP = 4, 2
agents, ranks = st.integers(0, AGENTS - 1), st.integers(0, AGENTS * TP - 1)


@pytest.fixture
def job():
    job = Cluster(agents=4, tp=4)
    job.run(2)
    return job


def test_a_successor_carries_out_a_pending_drain(job):
    assert job.coordinator.drain(9) is None
    job.deliver_all()
    job.lose(0)
    job.run(2)
    assert job.logged("step", "tp_sizes")[-1] == (0, 4, 3, 4)
    assert 9 not in job.agents[2].processes


def test_a_successor_does_not_try_a_degree_that_ran_out_of_memory(job):
    job.kill(9)
    job.run(1)
    job.tell(m.ErrorReport(8, "memory", "out of memory"))
    job.run(2)
    assert job.logged("step", "tp_sizes")[-1] == (4, 4, 0, 4)
    job.lose(0)
    job.run(2)
    assert job.logged("step", "tp_sizes")[-1] == (0, 4, 0, 4)


@pytest.mark.parametrize("in_mid_replay", [False, True])
def test_a_successor_counts_its_predecessors_nan_strikes(job, in_mid_replay):
    def see_nan():
        for rank in (8, 9):
            job.tell(m.ErrorReport(rank, "nan", "found NaN", in_step=(50, TeamSamples(0, 1))))
        job.settle()

    def replay():
        for rank in world_of(job.coordinator.layout.teams[job.last_begin.replay.witness]):
            job.tell(m.Replayed(job.coordinator.generation, m.Reading(rank, 1.0)))
        job.deliver_all()

    see_nan()
    if not in_mid_replay:
        replay()
    job.lose(0)
    job.settle()
    if in_mid_replay:
        replay()
    assert job.logged("fault", "ranks") == [[0, 1, 2, 3]]
    see_nan()
    replay()
    assert sorted(job.logged("fault", "ranks")[1:]) == [[8], [9]]


def test_a_successor_knows_that_a_replaced_agent_holds_no_snapshot(job):
    job.lose(2)
    job.join(2)
    job.deliver_all()
    job.lose(0)
    job.settle()
    assert sorted(job.last_begin.resume.wiped) == [0, 2]


def test_a_successor_logs_the_steps_that_follow_a_return_to_the_checkpoint(job):
    job.run(3)
    job.lose(1)
    job.lose(2)  # which had the second copies of agent 1's snapshots
    job.run(1)
    job.lose(0)
    job.run(3)
    assert job.logged("reconfigured", "source") == ["checkpoint", "peers"]
    assert job.logged("step", "iteration") == [1, 2, 3, 4, 1, 2]


def test_a_successor_does_not_log_a_lost_agent_again(job):
    job.lose(2)
    job.deliver_all()
    job.lose(0)
    assert job.logged("fault", "ranks") == [[8, 9, 10, 11], [0, 1, 2, 3]]


class CheckedCluster(Cluster):
    """Checks each order against the truth, at the moment when it is given."""

    def __init__(self):
        self.harmed, self.to_drain = set(), set()
        super().__init__(AGENTS, TP)

    def send(self, agent, order):
        if isinstance(order, m.Begin):
            self._check_begin(order)
        super().send(agent, order)

    def _check_begin(self, order):
        earlier = [each.memory.order for each in self.agents.values() if each.memory.order]
        assert all(each.generation < order.generation for each in earlier)
        active = order.mirror.layout.active_ranks
        assert all(self.processes_beside(rank).get(rank) == order.generation for rank in active)
        assert not self.to_drain & set(active)
        if resume := order.resume:
            for rank in resume.layout.healthy_ranks:
                holders = resume.holders(self.roster.agent_of(rank))
                key = Key(resume.generation, rank, resume.slot)
                assert {self.agents[each].store.get(key) for each in holders} == {resume.iteration}


class Schedules(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.job = CheckedCluster()

    def is_running(self):
        return not self.job.coordinator.has_ended

    @initialize(rounds=st.integers(0, 3))
    def start(self, rounds):
        self.job.run(rounds)

    @rule(agent=agents, count=st.integers(1, 4))
    def some_orders_arrive(self, agent, count):
        for _ in range(count):
            if agent in self.job.agents and self.job.agents[agent].inbox:
                self.job.deliver(agent)

    @rule(some=st.sets(agents, min_size=1), act=st.sampled_from([Cluster.get_ready, Cluster.train]))
    def some_agents_go_on(self, some, act):
        for agent in sorted(some & self.job.agents.keys()):
            act(self.job, agent)

    @rule(rounds=st.integers(0, 2))
    def all_go_on(self, rounds):
        self.job.run(rounds)

    @precondition(is_running)
    @rule(rank=ranks)
    def a_rank_dies_or_returns(self, rank):
        job = self.job
        if rank in job.processes_beside(rank):
            job.harmed.add(rank)
            job.kill(rank)
        elif job.roster.agent_of(rank) in job.agents:
            job.start(rank)

    @precondition(is_running)
    @rule(agent=st.none() | agents)
    def an_agent_is_lost_or_replaced(self, agent):
        job = self.job
        agent = job.leader if agent is None else agent
        if agent not in job.agents:
            job.join(agent)
        elif len(job.agents) > 1:
            job.harmed.update(job.roster.ranks_of(agent))
            if agent == job.leader:  # a drain is safe once some survivor has heard of it
                marks = [each.memory.marks for n, each in job.agents.items() if n != agent]
                latest = max(filter(None, marks), key=lambda m: m.revision, default=m.Marks())
                job.to_drain &= latest.drained
            job.lose(agent)

    @precondition(is_running)
    @rule(rank=ranks)
    def an_operator_drains_or_restores(self, rank):
        job = self.job
        if rank in job.to_drain:
            job.to_drain.remove(rank)
            job.coordinator.restore(rank)
        elif job.coordinator.drain(rank) is None:
            job.to_drain.add(rank)

    @invariant()
    def only_ranks_that_were_harmed_are_blamed(self):
        assert {r for each in self.job.logged("fault", "ranks") for r in each} <= self.job.harmed

    @invariant()
    def each_step_counts_once_unless_the_job_went_back_to_a_checkpoint(self):
        due = 1
        for event in self.job.events:
            if event["event"] == "step":
                assert event["iteration"] == due
                due += 1
            elif event["event"] == "reconfigured" and event["source"] == "checkpoint":
                due = event["iteration"]

    def teardown(self):
        """Once the faults stop, the job trains, unless no TP group is whole."""
        job = self.job
        before = len(job.logged("step", "iteration"))
        job.run(6)
        if self.is_running():
            assert len(job.logged("step", "iteration")) > before
        else:
            assert job.logged("failed", "cause")[0].startswith("no r")


Schedules.TestCase.settings = settings(
    max_examples=200, stateful_step_count=30, report_multiple_bugs=False
)
TestSchedules = Schedules.TestCase
