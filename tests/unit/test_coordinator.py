"""The coordinator's decisions, with simulated agents and a simulated clock."""

import dataclasses
import signal

import pytest

from bench_control import SimulatedJob
from megatron_ntp.coordinator.signals import GRACE_SECONDS
from megatron_ntp.coordinator.states import Ended, Running
from megatron_ntp.coordinator.watchdog import RESPAWN_SECONDS, STRANDED_SECONDS
from megatron_ntp.layout.batch import TeamSamples
from megatron_ntp.layout.mirror import choose_buddies
from megatron_ntp.protocol import messages as m


@pytest.fixture
def job():
    job = SimulatedJob(agents=3, tp=4)
    job.gather()
    job.step(1)
    return job


def logged(job, event, field):
    return [record[field] for record in job.events if record["event"] == event]


def commands(job, kind):
    return [order.rank for order in job.sent if isinstance(order, kind)]


def report(job, rank, kind):
    job.tell(m.ErrorReport(rank, kind, f"a {kind} problem"))


def test_a_step_counts_only_when_every_shard_is_mirrored(job):
    job.end_step(2, generation=0)
    job.tell(m.Mirrored(0, iteration=2, count=8))
    job.kill(11)
    job.gather()
    assert logged(job, "step", "iteration") == [1]
    assert job.last_begin.resume.iteration == 1
    job.step(2)
    assert logged(job, "step", "tp_sizes") == [(4, 4, 4), (4, 4, 3)]


def test_errors_that_come_before_the_death_that_caused_them_blame_nobody_else(job):
    report(job, 0, "communication")
    report(job, 2, "error")
    job.kill(1)
    job.gather()
    assert logged(job, "fault", "ranks") == [[1]]
    assert job.coordinator.layout.tp_sizes == (3, 4, 4)


def test_a_step_that_ends_after_the_stop_may_hold_garbage_and_does_not_count(job):
    job.end_step(2, generation=0)
    job.kill(11)
    job.tell(m.Mirrored(0, iteration=2, count=12))
    job.gather()
    assert logged(job, "step", "iteration") == [1]
    assert job.last_begin.resume.iteration == 1


@pytest.mark.parametrize("kind", ["nan", "error"])
def test_what_a_peers_abort_leaves_neither_benches_a_replica_nor_ends_the_job(job, kind):
    job.coordinator.interrupt(job.now).planned = True
    report(job, 5, kind)
    job.gather()
    assert not job.coordinator.has_ended
    assert job.coordinator.layout.tp_sizes == (4, 4, 4)


def test_with_tp_overlap_only_the_damaged_teams_ranks_have_a_short_deadline(job):
    job.spec = dataclasses.replace(job.spec, strands_peers=True)
    job.coordinator.interrupt(job.now).planned = True
    job.gather()
    job.kill(1)
    for rank in range(4, 12):
        job.tell(m.Halting(rank, job.coordinator.generation, 0))
    job.ready(0)
    for _ in range(2):
        job.coordinator.tick()
        job.now += STRANDED_SECONDS + 1
    assert job.coordinator.state.waiting == set(range(4, 12))
    job.gather()
    assert commands(job, m.Respawn) == [2, 3] and logged(job, "fault", "ranks") == [[1]]


def test_a_rank_whose_abort_never_returns_is_respawned_without_blame(job):
    job.kill(1)
    job.gather(without=[6])
    for may_halt in (True, False):  # first its team is told to abort too
        assert [order for order in job.sent if isinstance(order, m.Stop)][-1].may_halt == may_halt
        assert not commands(job, m.Respawn)
        job.now += 200
        job.coordinator.tick()
    assert logged(job, "fault", "ranks") == [[1]]
    assert commands(job, m.Respawn) == [6]
    assert job.coordinator.layout.tp_sizes == (3, 3, 4)


def test_a_team_halts_where_its_foremost_rank_is_and_a_damaged_one_aborts(job):
    job.kill(1)
    assert job.sent[-1] == m.HaltAt(1, {0: None})
    for rank, passed in zip(range(4, 8), [6, 7, 6, 6], strict=True):
        assert job.sent[-1].safe_points == {0: None}
        job.tell(m.Halting(rank, 1, passed))
    assert job.sent[-1] == m.HaltAt(1, {1: 7})
    job.kill(5)
    assert job.sent[-1] == m.HaltAt(1, {1: None})


@pytest.mark.parametrize(("retained_by_9", "keeping"), [(0, [0, 1]), (None, [0]), (-1, [0])])
def test_a_team_keeps_its_state_only_if_each_rank_has_that_of_the_last_layout(
    job, retained_by_9, keeping
):
    job.kill(1)
    for rank in sorted(job.coordinator.state.waiting):
        job.tell(m.Ready(rank, 1, job.spec, 600, None, None, retained_by_9 if rank == 9 else 0))
    assert job.last_begin.keeping == keeping


def test_a_stall_has_every_rank_abort_at_once(job):
    job.now += 4000
    job.coordinator.tick()
    assert job.sent[-1] == m.Stop(1, may_halt=False)


def test_respawned_ranks_are_waited_for_only_until_a_deadline():
    job = SimulatedJob(agents=2, tp=2)
    job.gather()
    job.kill(0)
    report(job, 2, "device")
    job.gather()
    assert job.coordinator.state.waiting == {2}
    job.now += RESPAWN_SECONDS + 1
    job.coordinator.tick()
    assert logged(job, "failed", "cause") == ["no replica can run without ranks 0, 2"]


@pytest.mark.parametrize("how", ["crash", "device error"])
def test_a_step_that_breaks_each_gpu_it_runs_on_ends_the_job(job, how):
    for rank in (0, 1, 2):
        job.kill(rank, crashed=True) if how == "crash" else report(job, rank, "device")
        job.gather()
    assert job.coordinator.state == Ended(1)
    assert "one step failed on 3 GPUs" in logged(job, "failed", "cause")[0]


def test_a_node_on_which_no_communicator_starts_is_retried_respawned_and_given_up(job):
    for respawned in ([], [4, 5, 6, 7]):
        report(job, 5, "communication")
        job.gather()
        assert sorted(commands(job, m.Respawn)) == respawned
    assert not logged(job, "fault", "ranks")
    for rank in respawned:
        job.tell(m.Started(rank, pid=1))
        job.ready(rank)
    job.step(2)
    job.step(3)
    job.gather()
    assert job.coordinator.layout.tp_sizes == (4, 4, 4)
    report(job, 6, "communication")
    job.gather()
    assert logged(job, "fault", "ranks") == [[4], [5], [6], [7]]
    assert job.coordinator.layout.tp_sizes == (4, 0, 4)


def test_a_stall_with_no_culprit_is_retried_but_not_for_ever(job):
    for _ in range(3):
        assert not job.coordinator.has_ended
        job.now += 4000
        job.coordinator.tick()
        job.gather()
    assert logged(job, "failed", "cause") == ["no rank makes progress, and none is to blame"]


def test_a_group_that_sees_a_nan_gets_one_more_chance(job):
    for blamed in ([], [[4], [5]]):
        for rank in (4, 5):
            job.tell(m.ErrorReport(rank, "nan", "found NaN", in_step=(2, TeamSamples(0, 1))))
        job.gather()
        for rank in range(4):
            job.tell(m.Replayed(job.coordinator.generation, m.Reading(rank, 1.0)))
        assert logged(job, "fault", "ranks") == blamed
    job.gather()
    assert job.coordinator.layout.tp_sizes == (4, 2, 4)


def test_a_nan_on_several_teams_is_run_once_more_and_then_ends_the_job(job):
    for has_ended in (False, True):
        for rank in (0, 4):
            job.tell(m.ErrorReport(rank, "nan", "found NaN", in_step=(2, TeamSamples(0, 1))))
        job.gather()
        assert job.coordinator.has_ended == has_ended and not job.last_begin.replay
    assert not logged(job, "fault", "ranks")


@pytest.mark.parametrize(("steps", "limit"), [([28], 53), ([28, 1], 30), ([1, 28] + [1] * 20, 30)])
def test_a_slow_step_does_not_hide_a_later_hang(steps, limit):
    job = SimulatedJob(agents=2, tp=2, hang_timeout=10)
    job.gather()
    for iteration, seconds in enumerate(steps, 1):
        job.tell(m.StepStarted(0, iteration))
        job.now += seconds
        job.end_step(iteration, 0)
    job.tell(m.StepStarted(0, len(steps) + 1))
    for seconds, generation in ((limit, 0), (1, 1)):
        job.now += seconds
        job.coordinator.tick()
        assert job.coordinator.generation == generation


def test_a_recovery_gets_minutes(job):
    job.kill(1)
    job.gather()
    job.now += 601
    job.coordinator.tick()
    assert job.coordinator.generation == 2


def test_a_reader_that_waits_for_longer_than_stock_would_gets_a_new_process_and_no_blame(job):
    job.tell(m.StepStarted(0, 2))
    for seconds in range(30, 1000, 30):
        job.now += 30
        job.tell(m.AwaitsStorage(4, seconds))
        job.coordinator.tick()
        job.gather(without=[4])
        assert seconds > 600 or job.coordinator.generation == 0
    assert commands(job, m.Respawn) == [4] and not logged(job, "fault", "ranks")


@pytest.mark.parametrize(("agents", "is_the_jobs"), [([1], False), ([1, 2], True)])
def test_a_signal_is_the_jobs_if_most_agents_have_it(job, agents, is_the_jobs):
    for agent in agents:
        job.tell(m.Signalled(agent, signal.SIGTERM, is_exit_signal=True))
        job.now += GRACE_SECONDS * 0.9
        job.coordinator.tick()
    job.now += GRACE_SECONDS
    job.coordinator.tick()
    assert (m.ExitSignal() in job.sent) == is_the_jobs
    assert logged(job, "drained", "ranks") == ([] if is_the_jobs else [[4, 5, 6, 7]])


def test_a_signalled_agent_stays_until_the_mirror_needs_it_no_more(job):
    job.tell(m.Signalled(1, signal.SIGINT, is_exit_signal=False))
    job.now += GRACE_SECONDS + 1
    job.coordinator.tick()
    job.gather()
    assert job.last_begin.mirror.buddies == [2, None, 0] and m.Leave() not in job.sent
    job.step(2)
    assert m.Leave() in job.sent
    job.coordinator.lose_agent(1, job.now)
    assert isinstance(job.coordinator.state, Running) and not logged(job, "fault", "ranks")


def test_a_signal_to_a_node_that_the_model_needs_saves_and_ends_the_job():
    job = SimulatedJob(agents=2, tp=2, pp=2)
    job.gather()
    job.tell(m.Signalled(1, signal.SIGTERM, is_exit_signal=True))
    job.now += GRACE_SECONDS + 1
    job.coordinator.tick()
    assert job.sent[-1] == m.ExitSignal()


ECC, PEER = "uncorrectable ECC error", "Invalid access of peer GPU memory over nvlink"


@pytest.mark.parametrize(
    ("errors", "trouble_of", "culprit"),
    [({0: PEER, 1: ECC}, None, 1), ({0: ECC, 1: PEER}, 1, 1), ({0: PEER}, 2, 2)],
    ids=["not about a peer", "NVML's word first", "before its own error"],
)
def test_the_first_to_report_a_device_error_need_not_be_at_fault(job, errors, trouble_of, culprit):
    trouble = {trouble_of: m.Trouble("its GPU has had Xid 48")}
    for rank, text in errors.items():
        job.tell(m.ErrorReport(rank, "device", text, trouble=trouble.get(rank)))
    job.tell(m.Ready(2, 1, job.spec, 600, None, None, trouble=trouble.get(2)))
    job.gather()
    assert logged(job, "fault", "ranks") == [[culprit]]
    assert set(commands(job, m.Respawn)) == errors.keys() - {culprit}


@pytest.mark.parametrize("is_seen_first", [False, True], ids=["a device error", "a health check"])
def test_a_node_that_needs_a_reboot_is_one_event_and_one_stall(job, is_seen_first):
    if is_seen_first:
        job.tell(m.Sick(6, "its GPU fails NVRx's health check", needs_reboot=True))
    job.tell(m.ErrorReport(5, "device", "launch failure", trouble=m.Trouble("off the bus", True)))
    job.gather()
    assert logged(job, "fault", "ranks") == [[4, 5, 6, 7]]
    assert sorted(commands(job, m.Retire)) == [4, 5, 6, 7]
    assert not commands(job, m.Respawn) + commands(job, m.Evict)
    assert (job.coordinator.generation, job.coordinator.layout.tp_sizes) == (1, (4, 0, 4))


def test_ranks_whose_abort_waits_for_a_hung_neighbour_are_not_blamed(job):
    job.now += 4000
    job.coordinator.tick()
    for rank in (4, 6, 7):
        job.tell(m.Unwound(rank))
    job.gather(without=range(4, 8))
    job.now += 200
    job.coordinator.tick()
    assert logged(job, "fault", "ranks") == [[5]]
    assert sorted(commands(job, m.Respawn)) == [4, 6, 7]


@pytest.fixture
def stranding_job():
    job = SimulatedJob(agents=3, tp=4)
    job.spec = dataclasses.replace(job.spec, strands_peers=True)
    job.gather()
    job.step(1)
    return job


def test_kernels_that_trap_while_they_wait_for_a_hung_rank_get_that_one_blamed(stranding_job):
    for rank in (4, 6, 7):
        report(job := stranding_job, rank, "device")
    job.gather(without=[5])
    for _ in range(2):
        job.coordinator.tick()
        job.now += STRANDED_SECONDS + 1
    assert logged(job, "fault", "ranks") == [[5]]


@pytest.mark.parametrize("is_late", [False, True])
def test_no_rank_is_left_to_free_buffers_that_it_shares_with_a_drained_one(stranding_job, is_late):
    job = stranding_job
    assert is_late or job.coordinator.drain(5) is None
    job.coordinator.interrupt(job.now).planned = True
    assert (m.HaltAt(1, {1: None}) in job.sent) != is_late
    assert not is_late or job.coordinator.drain(5) is None
    for rank in range(12):
        has_halted = is_late or rank // 4 != 1
        job.tell(m.Ready(rank, 1, job.spec, 600, None, None, 0 if has_halted else None))
    assert sorted(commands(job, m.Respawn)) == ([4, 6, 7] if is_late else [])


def test_a_sick_gpu_is_drained_at_a_step_boundary(job):
    job.tell(m.Sick(9, "its GPU's NVLink 3 is down"))
    job.step(2)
    assert isinstance(job.coordinator.state, Running)
    job.step(3)
    report(job, 0, "communication")
    job.gather()
    assert logged(job, "drained", "cause") == ["its GPU's NVLink 3 is down"]
    assert commands(job, m.Retire) == [9]
    assert job.last_begin.resume.iteration == 3
    assert job.coordinator.layout.tp_sizes == (4, 4, 3)


@pytest.mark.parametrize(("pause", "drained"), [(1, set()), (700, {1, 5, 9})])
def test_what_makes_most_groups_sick_at_once_drains_none(pause, drained):
    job = SimulatedJob(agents=4, tp=4)
    job.gather()
    for rank in (1, 5, 9):
        job.tell(m.Sick(rank, "its GPU is a straggler", is_slow=True))
        job.now += pause
    assert job.coordinator.marks.drained == drained


def test_the_last_rank_that_the_model_needs_is_not_drained():
    job = SimulatedJob(agents=1, tp=2)
    job.gather()
    assert job.coordinator.drain(0) == "the model cannot run without rank 0"


@pytest.mark.parametrize(("racks", "tp_sizes"), [("aaa", (4, 2)), ("abc", None)])
def test_ranks_change_groups_only_within_a_discovered_domain(racks, tp_sizes):
    job = SimulatedJob(agents=2, tp=4)
    for rank in range(8):
        job.ready(rank, domain=racks[rank // 4])
    job.kill(0)
    job.kill(4)
    job.gather()
    assert (None if job.coordinator.has_ended else job.coordinator.layout.tp_sizes) == tp_sizes


@pytest.mark.parametrize(("agents", "tp"), [(16, 2), (16, 8), (256, 8)])
def test_each_agent_passes_on_one_report_a_step_and_gets_one_answer(agents, tp):
    job = SimulatedJob(agents, tp, pp=2)
    job.gather()
    job.step(1)
    heard, handle = [], job.coordinator.handle
    job.coordinator.handle = lambda report: (heard.append(report), handle(report))
    job.sent.clear()
    job.step(2)  # every rank reports to the real tally of its agent
    assert logged(job, "step", "iteration") == [1, 2]
    assert sum(isinstance(report, m.Mirrored) for report in heard) == agents
    assert [type(order) for order in job.sent] == [m.Commit]


def test_a_buddy_is_on_another_machine():
    hosts = dict(enumerate("aabbbcc"))
    buddies = choose_buddies({agent: [host] for agent, host in hosts.items()}, 8)
    assert sorted(buddies[:7]) == list(range(7)) and buddies[7] is None
    assert all(hosts[agent] != hosts[buddies[agent]] for agent in hosts)
    assert choose_buddies({0: ["a"]}, 1) == [None]


@pytest.mark.parametrize("source", ["NVLink", "Slurm", "a label", "--ntp-domain-size"])
def test_a_buddy_is_in_another_rack(source):
    job = SimulatedJob(144, tp=4, domain_size=72 if source == "--ntp-domain-size" else None)
    # Only a size says that a rack's nodes have successive numbers.
    racks = [f"r{a // 18 if job.config.domain_size else a * 5 % 8}" for a in range(144)]
    for agent, address in job.roster.addresses.items():
        address.rack = racks[agent] if source == "a label" else None
        address.switch = racks[agent] if source == "Slurm" else "spine"
    for rank in range(job.roster.world_size):
        job.ready(rank, racks[rank // 4] if source == "NVLink" else None)
    buddies = job.last_begin.mirror.buddies
    assert sorted(buddies) == list(range(144))
    assert all(racks[agent] != racks[buddy] for agent, buddy in enumerate(buddies))


def test_the_time_for_which_a_job_is_suspended_counts_against_no_deadline():
    job = SimulatedJob(2, tp=2)
    job.gather()
    job.step(1)
    job.kill(3)
    job.now += 3600
    job.coordinator.excuse(3600)
    job.coordinator.tick()
    job.coordinator.tick()
    job.gather()
    assert job.last_begin.mirror.layout.tp_sizes == (2, 1)
    assert not [order for order in job.sent if isinstance(order, m.Respawn)]


def test_once_most_ranks_are_ready_the_last_has_five_minutes():
    job = SimulatedJob(2, tp=2)
    job.now += 1000
    job.gather(without=[3])
    job.now += 301
    job.coordinator.tick()
    assert job.last_begin.mirror.layout.tp_sizes == (2, 1)
    assert logged(job, "fault", "ranks") == [[3]]
