"""What Megatron logs while a replica is degraded is the whole job's."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from features import LLAMA
from harness import Spec, layouts, other_release
from test_long_context import PACKED

LOGGED = "--log-throughput --log-timers-to-tensorboard --tensorboard-dir"


def operations_for_each_gpu(directory):
    """In each step but the first, whose time Megatron leaves out."""
    board = EventAccumulator(str(directory)).Reload()
    rates, times = (
        {event.step: event.value for event in board.Scalars(name)}
        for name in ("throughput", "iteration-time")
    )
    return {step: rates[step] * times[step] for step in times}


@pytest.mark.parametrize(
    ("flags", "release"), [(PACKED, None), (LLAMA, "megatron-0.20")], ids=["packed", "0.20"]
)
def test_throughput_has_all_samples_and_all_gpus(jobs, tmp_path, flags, release):
    spec, env = Spec(2, 2, 5, flags), other_release(release) if release else None
    job = jobs.run(spec, f"{LOGGED} {tmp_path}/ntp --ntp-inject-fault 1@3", env=env)
    jobs.run(spec, f"{LOGGED} {tmp_path}/stock", ntp=False, env=env)
    assert layouts(job) == [[2, 2], [1, 2]]
    ours, stock = (operations_for_each_gpu(tmp_path / name) for name in ("ntp", "stock"))
    assert {3, 4, 5} <= stock.keys()
    assert (max(stock.values()) > 1.001 * min(stock.values())) == (flags == PACKED)
    assert ours == pytest.approx(stock, rel=1e-4)
