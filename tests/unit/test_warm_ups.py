"""What the coordinator does about ranks that are slow to get ready."""

import pytest
from cluster import Cluster

from bench_control import SimulatedJob
from megatron_ntp.protocol import messages as m


def start_training(job, without_degraded=False):
    restored = m.Restored("peers", 0)
    job.tell(m.StepStarted(job.coordinator.generation, 1, restored, without_degraded))


def warm_up(job, *ranks):
    for rank in ranks:
        job.tell(m.Warm(rank, job.coordinator.generation))


def wait(job, seconds):
    job.now += seconds
    job.coordinator.tick()


def logged(job, event, field):
    return [each[field] for each in job.events if each["event"] == event]


@pytest.fixture
def job():
    """Rank 3 is lost, and the others train without ranks 0 to 2, which are still warming up."""
    job = SimulatedJob(agents=3, tp=4)
    job.gather()
    job.step(1)
    job.kill(3)
    job.gather()
    start_training(job, without_degraded=True)
    job.step(2)
    return job


def test_a_team_is_admitted_once_its_last_rank_is_warm(job):
    warm_up(job, 0, 2)
    job.step(3)
    assert not job.sent[-1].admits
    warm_up(job, 1)
    job.step(4)
    assert job.sent[-1].admits
    job.tell(m.StepStarted(job.coordinator.generation, 5, joining_seconds=0.5))
    job.step(5)
    assert logged(job, "step", "tp_sizes")[-2:] == [(0, 4, 4), (3, 4, 4)]
    assert logged(job, "reconfigured", "tp_sizes") == [(0, 4, 4), (3, 4, 4)]


def test_a_job_that_has_waited_in_vain_does_not_wait_again(job):
    assert job.last_begin.warm_up_wait == 5
    job.kill(7)
    job.gather()
    assert job.last_begin.warm_up_wait == 0


def test_a_rank_that_is_too_busy_to_stop_sits_out_without_blame(job):
    job.kill(7)
    job.gather(without=[0])
    wait(job, 4)
    assert job.last_begin.generation < job.coordinator.generation
    wait(job, 2)
    assert 0 not in job.last_begin.mirror.layout.active_ranks
    job.ready(0)
    job.step(3)
    job.step(4)
    job.gather()
    assert 0 in job.last_begin.mirror.layout.active_ranks
    assert logged(job, "fault", "ranks") == [[3], [7]]


def test_a_rank_that_never_gets_warm_is_blamed(job):
    warm_up(job, 1, 2)
    wait(job, 601)
    job.gather(without=[0])
    for _ in range(2):
        wait(job, 200)
    assert logged(job, "fault", "ranks") == [[3], [0]]


def test_a_returning_team_warms_up_apart_and_then_becomes_healthy(job):
    job.tell(m.Started(3, pid=1))
    job.ready(3)
    for healthy in (2, 3):
        job.step(3 * healthy)
        job.step(3 * healthy + 1)
        job.gather()
        layout = job.last_begin.mirror.layout
        assert (layout.tp_sizes, len(layout.healthy)) == ((4, 4, 4), healthy)
        warm_up(job, 0, 1, 2, 3)


@pytest.mark.parametrize(("first_step", "healthy"), [(6.0, 3), (60.0, 2)])
def test_a_spare_warms_up_apart_if_the_first_step_of_the_job_was_slow(first_step, healthy):
    job = SimulatedJob(agents=4, tp=4, spares=4, domain_size=16)
    job.gather()
    for iteration, seconds in enumerate([first_step, 2.0], 1):
        job.tell(m.StepEnded(0, m.Step(iteration, 1.0, 1.0, iteration, 1, 0.0, seconds)))
    job.kill(3)
    job.gather()
    layout = job.last_begin.mirror.layout
    assert (layout.tp_sizes, len(layout.healthy)) == ((4, 4, 4), healthy)


def test_a_successor_does_not_blame_a_rank_for_warming_up():
    job = Cluster(agents=4, tp=2)
    job.run(2)
    job.kill(7)
    job.settle()
    job.lose(0)
    job.deliver_all()
    for agent in (1, 2):
        job.get_ready(agent)
    wait(job, 200)
    assert logged(job, "fault", "ranks") == [[7], [0, 1]]
    assert job.last_begin.mirror.layout.tp_sizes == (0, 2, 2, 0)
