"""The notice of a slow mirror, for jobs that run on a made-up clock."""

import re

import pytest

from megatron_ntp.snapshots.lag import MirrorLag


@pytest.fixture
def notices(capsys):
    def run(steps, snapshots, interval=1, node_bytes=6 * 10**9, is_silent=False):
        """Each snapshot takes its seconds beside `interval` steps, which take theirs each."""
        now = 0.0
        lag = MirrorLag(interval, node_bytes, is_silent, lambda: now)
        for step, snapshot in zip(steps, snapshots, strict=True):
            committed = now + snapshot
            now += interval * step
            with lag.waiting():
                now = max(now, committed)
        return capsys.readouterr().err.splitlines()

    return run


def test_a_slow_network_is_named_once_with_its_rates(notices):
    (notice,) = notices([4] * 50, [10] * 50)
    assert "60% of the time" in notice and "--ntp-snapshot-interval 3 " in notice
    assert "move at 0.6 GB/s, and need 1.5" in notice


@pytest.mark.parametrize(
    ("step", "snapshot", "interval"), [(4, 4.5, 1), (4, 10, 2), (0.1, 30, 1), (1, 100, 20)]
)
def test_the_interval_that_it_names_ends_the_waiting(notices, step, snapshot, interval):
    (notice,) = notices([step] * 20, [snapshot] * 20, interval)
    advised = int(re.search(r"--ntp-snapshot-interval (\d+)", notice)[1])
    assert snapshot <= advised * step < 1.25 * snapshot + step
    assert not notices([step] * 20, [snapshot] * 20, advised)


def test_one_stall_does_not_move_the_advice(notices):
    assert notices([4] * 20, [10] * 5 + [600] + [10] * 14) == notices([4] * 20, [10] * 20)


@pytest.mark.parametrize(
    ("steps", "snapshots"),
    [
        ([4] * 40, [3] * 20 + [600] + [3] * 19),
        ([4] * 20 + [600] + [4] * 19, [3] * 40),
        ([4] * 40, [30] * 5 + [3] * 35),
        ([4] * 40, [3, 3, 9] * 13 + [3]),
        ([4] * 40, [4.2] * 40),
        ([0.02] * 40, [0.08] * 40),
    ],
    ids=["one stall", "one slow step", "slow start", "now and then", "slight", "tiny steps"],
)
def test_a_healthy_job_hears_nothing(notices, steps, snapshots):
    assert not notices(steps, snapshots)


def test_a_job_on_one_node_is_not_told_of_a_network(notices):
    (notice,) = notices([4] * 20, [10] * 20, node_bytes=None)
    assert "--ntp-snapshot-interval 3 " in notice and "network" not in notice


def test_a_job_that_was_told_in_an_earlier_generation_is_not_told_again(notices):
    assert not notices([4] * 20, [10] * 20, is_silent=True)
