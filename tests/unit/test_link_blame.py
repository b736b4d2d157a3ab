"""Which node a test of links finds, and what the coordinator makes of it."""

from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench_control import SimulatedJob
from megatron_ntp.agent import interfaces
from megatron_ntp.coordinator.links import ROUNDS, LinkTest
from megatron_ntp.protocol import messages as m


def results(rank, rounds, cut_off):
    return {sum(pair) - rank: cut_off.isdisjoint(pair) for pair in rounds if pair}


@given(st.integers(3, 9), st.integers(1, 4), st.data())
def test_one_failed_card_names_its_host_alone(count, width, data):
    hosts = [list(range(width * host, width * (host + 1))) for host in range(count)]
    test, victim = LinkTest(hosts), data.draw(st.integers(0, count * width - 1))
    for rank, rounds in test.pairs.items():
        assert all(test.pairs[r][n] == rounds[n] for n in range(ROUNDS) for r in rounds[n] or ())
        test.reached[rank] = results(rank, rounds, {victim})
    assert test.unlinked(set()) == [hosts[victim // width]]


@pytest.mark.parametrize(
    ("count", "cut_off", "suspects", "expected"),
    [
        (4, {0, 1, 2, 3}, set(), []),
        (6, {2, 3}, set(), [[2], [3]]),
        (2, {0}, set(), [[1]]),
        (2, {0}, {0}, [[0]]),
        (2, set(), {0}, []),
    ],
    ids=["the whole network", "two neighbours", "two hosts", "one a suspect", "mended"],
)
def test_other_failures(count, cut_off, suspects, expected):
    test = LinkTest([[host] for host in range(count)])
    test.reached = {rank: results(rank, rounds, cut_off) for rank, rounds in test.pairs.items()}
    assert test.unlinked(suspects) == expected


def test_a_node_is_tested_each_time_before_it_comes_back():
    job = SimulatedJob(agents=3, tp=2, hang_timeout=10)
    job.gather()
    job.step(1)
    job.tell(m.ErrorReport(0, "communication", "a link to another rank has failed"))
    for step, wait in ((2, 30), (4, 60)):
        job.gather(cut_off={2})
        assert job.coordinator.layout.tp_sizes == (2, 0, 2)
        job.sent.clear()
        for seconds, is_due in ((wait - 1, False), (2, True)):
            job.now += seconds
            job.coordinator.tick()
            assert (m.Respawn(2) in job.sent) == is_due
        for rank in (2, 3):
            job.tell(m.Started(rank, pid=1))
            job.ready(rank)
        job.step(step)
        job.step(step + 1)
    job.gather()
    assert job.coordinator.layout.tp_sizes == (2, 2, 2) and not job.coordinator.marks.unlinked


@pytest.mark.parametrize(("address", "expected"), [("a.eth0", "ib0"), ("a.ib1", None)])
def test_the_mirror_takes_the_fastest_card(monkeypatch, address, expected):
    speeds = {"lo": 0, "eth0": 25_000, "ib1": 400_000, "ib0": 400_000, "docker0": 800_000}
    entries = {name: [SimpleNamespace(family=2, address=f"a.{name}")] for name in speeds}
    states = {name: SimpleNamespace(isup=True, speed=speed) for name, speed in speeds.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
    monkeypatch.setattr(interfaces, "_is_physical", lambda name: name != "docker0")
    assert getattr(interfaces.faster_than(address), "name", None) == expected
