"""The benchmark's arithmetic, on timelines and traces whose answers are known."""

from importlib.util import find_spec

import pytest

from benchmarks import large_plan
from benchmarks.counters import traffic_in
from benchmarks.figures import Row
from benchmarks.overlap import Overlap
from benchmarks.sections.trace import SHARED_MODULES
from benchmarks.timeline import Outcome, Pace, Step, best_interval, steps_from
from benchmarks.workloads import Workload

STOCK = Pace(samples=8, wall=1.0, busiest=0.25)


def timeline(*segments):
    """Each is (first step, steps, seconds a step, samples, the stall before it)."""
    steps, now = [], 0.0
    for first, count, wall, samples, stall in segments:
        for number in range(first, first + count):
            took = wall + stall * (number == first)
            now += took
            steps.append(Step(number, now, took, samples, wall / 4, number == first, False))
    return steps


def test_a_restart_loses_its_stall_and_the_steps_that_it_repeats():
    steps = timeline((1, 8, 1.0, 8, 0), (6, 20, 1.0, 8, 10.5))
    outcome = Outcome.of(steps, began=5.0, killed=8.5, mtbf=20, gpus=9)
    assert outcome.lost_to_fault == pytest.approx(10.5 + 3)
    assert (outcome.seconds, outcome.samples, outcome.lost_to_return) == (20.5, 7 * 8, 0)
    assert outcome.goodput(STOCK, 8) == pytest.approx(7 / 20.5 * 8 / 9)


def test_a_degraded_job_is_charged_its_slower_steps_and_both_stalls():
    steps = timeline((1, 5, 1.0, 8, 0), (6, 5, 2.0, 8, 1.5), (11, 9, 1.0, 8, 0.5))
    outcome = Outcome.of(steps, began=3.0, killed=5.5, mtbf=20, gpus=8)
    assert (outcome.lost_to_fault, outcome.lost_to_return) == (1.5, 0.5)
    assert outcome.goodput(STOCK, 8) == pytest.approx(13 / 20)
    expected = ((50 - 1.5) / 2 + (50 - 0.5)) / 100
    assert outcome.goodput_with_own_cores(STOCK, 8, mtbf=100) == pytest.approx(expected)


def test_a_step_with_fewer_replicas_counts_fewer_samples():
    steps = timeline((1, 5, 1.0, 8, 0), (6, 10, 1.0, 4, 0), (16, 9, 1.0, 8, 0))
    assert Outcome.of(steps, 3.0, 5.5, 20, 8).goodput(STOCK, 8) == pytest.approx(0.75)


def test_a_steps_cpu_is_the_busiest_ranks_and_never_spans_a_rebuild():
    starts = [(1, 1, 2, 1.0), (1, 1, 2, 1.4), (1, 1, 3, 2.0), (2, 1, 2, 5.0), (2, 1, 3, 6.5)]
    starts += [(1, 2, 4, 9.0)]
    notes = {
        "microbatch": [dict(zip(("pid", "model", "step", "cpu"), s, strict=True)) for s in starts],
        "step": [{"step": n, "time": n, "samples": 8, "is_first": False} for n in (1, 2, 3)],
        "save": [],
    }
    assert [step.busiest for step in steps_from(notes.get)] == [1.5, None]


def test_the_checkpoint_interval_wastes_least():
    def waste(interval):
        return 2 / (interval + 2) + (interval + 2) / 2 / 3600

    best = best_interval(2, 3600)
    assert waste(best) < min(waste(best * 0.95), waste(best * 1.05))


def test_whole_heads_force_more_than_the_ideal_share_only_where_they_do_not_divide():
    workload = Workload(tp=8, dp=2, microbatches=1)
    assert workload.forced_share(4) == pytest.approx(2)
    assert 8 / 7 < workload.forced_share(7) < 5 / 4


def test_time_spent_waiting_for_a_transfer_does_not_count_as_overlap():
    ranges = [("bench/forward", 0, 4), ("bench/backward", 6, 4), ("wait", 3, 1)]
    ranges += [("copy", 2, 3), ("copy", 4, 3)]
    events = [{"ph": "X", "name": n, "ts": at * 1e6, "dur": dur * 1e6} for n, at, dur in ranges]
    assert Overlap.of(events, "copy", "wait") == (5, 2, 1, 10)
    with pytest.raises(ValueError, match="no snapshot range"):
        Overlap.of(events, "snapshot", "wait")


@pytest.mark.parametrize("name", SHARED_MODULES)
def test_the_modules_that_the_profile_leaves_out_exist(name):
    assert find_spec(f"megatron_ntp.{name}")


def test_one_lost_gpu_gives_both_roles_routes_to_plan(monkeypatch):
    for name, value in {"PP": 1, "DP": 2, "MISSING": 1}.items():
        monkeypatch.setattr(large_plan, name, value)
    healthy, degraded = (large_plan.plan(role, seed=0) for role in ("healthy", "degraded"))
    assert healthy["teams"] == degraded["teams"] == 1
    assert min(healthy["routes"], degraded["routes"]) > 0


def test_bytes_are_counted_once_and_only_inside_the_job():
    listing = (
        '0 0 127.0.0.1:1 127.0.0.1:2 users:(("a",pid=10,fd=3)) bytes_sent:7 bytes_received:5\n'
        '0 0 [::ffff:127.0.0.1]:2 [::ffff:127.0.0.1]:1 users:(("b",pid=11,fd=3)) bytes_received:7\n'
        '0 0 127.0.0.1:3 127.0.0.1:4 users:(("a",pid=10,fd=4)) bytes_received:9\n'
        '0 0 127.0.0.1:4 127.0.0.1:3 users:(("c",pid=12,fd=4)) bytes_sent:9\n'
    )
    assert traffic_in(listing, {10, 11}) == {(10, 11): 7, (11, 10): 5}


@pytest.mark.parametrize(
    ("values", "verdict"),
    [([0.9, 1.0], "met"), ([0.9, 1.0, 1.1], "met?"), ([1.0, 1.1, 1.2], "missed?"), ([2], "missed")],
)
def test_a_verdict_is_in_doubt_when_repeats_disagree(values, verdict):
    assert Row("", values, at_most=1.01).verdict == verdict
