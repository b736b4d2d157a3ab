"""What the coordinator makes of each step's readings."""

import pytest

from bench_control import SimulatedJob
from megatron_ntp.coordinator.replays import MEMORY_SECONDS
from megatron_ntp.layout.batch import TeamSamples
from megatron_ntp.layout.placement import world_of
from megatron_ntp.protocol import messages as m

TEAMS, TP = 4, 2


class Job(SimulatedJob):
    def __init__(self):
        super().__init__(TEAMS, TP, hang_timeout=4)
        self.begin(1)

    def begin(self, iteration):
        self.gather()
        self.tell(m.StepStarted(self.coordinator.generation, iteration, m.Restored("peers", 0)))

    def measure(self, iteration, norms=(), busy=(), without=()):
        generation, norms, busy = self.coordinator.generation, dict(norms), dict(busy)
        seconds = max([1.0, *busy.values()])
        self.tell(m.StepEnded(generation, m.Step(iteration, 1.0, 1.0, iteration, 1, 0, seconds)))
        ranks = self.coordinator.layout.active_ranks
        readings = [m.Reading(r, norms.get(r, 1.0), None, None, busy.get(r, 1.0)) for r in ranks]
        for each in readings:
            each.samples = TeamSamples(each.rank // TP, each.rank // TP + 1)
        for each in (each for each in readings if each.rank not in without):
            self.tell(m.Measured(generation, iteration, False, 1, [each]))
        self.tell(m.Mirrored(generation, iteration, len(self.coordinator.layout.healthy_ranks)))

    def replay(self, iteration, norm):
        """The job goes back, and the witness's ranks compute this."""
        self.begin(iteration)
        for rank in world_of(self.coordinator.layout.teams[self.last_begin.replay.witness]):
            self.tell(m.Replayed(self.coordinator.generation, m.Reading(rank, norm)))

    def logged(self, event, field="ranks"):
        return [each[field] for each in self.events if each["event"] == event]


@pytest.fixture
def job():
    return Job()


@pytest.mark.parametrize(("norm", "counts"), [(9.0, True), (11.0, False)])
def test_no_step_counts_and_no_save_is_published_before_the_last_reading(job, norm, counts):
    job.measure(1, without=[5])
    job.tell(request := m.MayPublish(0, 1, 0))
    assert not job.logged("step", "iteration") and request not in job.sent
    job.tell(m.Measured(0, 1, False, 1, [m.Reading(5, norm)]))
    assert bool(job.logged("step", "iteration")) == (request in job.sent) == counts


@pytest.mark.parametrize(("norm", "blamed"), [(1.0, [[5]]), (30.0, [])])
def test_an_outlier_is_blamed_only_if_another_team_lacks_it_on_the_same_samples(job, norm, blamed):
    job.measure(1, {5: 100.0})
    job.replay(1, norm)
    assert job.last_begin.replay == m.Replay(1, TeamSamples(2, 3), witness=0)
    assert job.coordinator.layout.tp_sizes == (2, 2, 2, 2)
    job.measure(1, {5: 100.0})
    assert job.logged("fault") == blamed
    assert job.logged("step", "iteration") == ([] if blamed else [1])


@pytest.mark.parametrize(("pause", "blamed"), [(0, [[5]]), (MEMORY_SECONDS, [])])
def test_a_group_is_blamed_at_its_second_strike_unless_the_first_has_expired(job, pause, blamed):
    for _ in range(2):
        job.measure(1, {4: 50.0, 5: 100.0})
        job.replay(1, 1.0)
        job.now += pause
    assert job.logged("fault") == blamed


def test_after_a_spike_in_the_data_one_as_large_is_replayed_only_if_it_lasts(job):
    job.measure(1, {5: 100.0})
    job.replay(1, 100.0)
    job.measure(1, {5: 100.0})
    job.measure(2)
    job.measure(3, {3: 100.0})
    job.measure(4, {7: 100.0})
    assert job.logged("replay", "iteration") == [1]
    job.measure(5, {7: 100.0})
    assert job.logged("replay", "iteration") == [1, 5]


@pytest.mark.parametrize("is_called_off", [False, True])
def test_a_slow_rank_is_tried_again_unless_an_operator_drains_it(job, is_called_off):
    for step in range(1, 20):
        job.measure(step, busy={3: 2.0})
    job.begin(10)
    assert job.coordinator.layout.tp_sizes == (2, 1, 2, 2)
    if is_called_off:
        assert job.coordinator.drain(3) is None
    for seconds, is_due in ((39, False), (2, not is_called_off)):
        job.now += seconds
        job.coordinator.tick()
        assert (m.Respawn(3) in job.sent) == is_due


@pytest.mark.parametrize(
    ("busy", "drained"),
    [
        (lambda step: {3: 2.0}, [[3]]),
        (lambda step: {3: 1.4}, []),
        (lambda step: {3: 2.0} if step % 7 else {}, []),
        (lambda step: dict.fromkeys(range(0, 8, TP), 2.0), []),
        (lambda step: {2: 3.0, 3: 3.0}, [[2], [3]]),
    ],
    ids=["slow", "a little", "now and then", "every data reader", "a whole node"],
)
def test_only_a_rank_that_stays_slower_than_its_peers_is_drained(job, busy, drained):
    for step in range(1, 20):
        if job.coordinator.generation == 0:
            job.measure(step, busy=busy(step))
    assert job.logged("drained") == drained
    excess = max(busy(1).values()) - 1
    assert job.logged("slow", "seconds") == ([9 * excess] if drained else [])
