"""Blame under seeded schedules of noise. `SCHEDULES=10000` runs that many."""

import os

import pytest
from noisy_job import NoisyJob

from megatron_ntp.coordinator import machine
from megatron_ntp.coordinator.replays import Replays

SCHEDULES = int(os.environ.get("SCHEDULES", 200))


def is_unharmed(job):
    has_killed = any(type(order).__name__ in ("Evict", "Respawn", "Retire") for order in job.sent)
    return not (job.suspected() or has_killed or job.coordinator.has_ended)


def test_noise_alone_blames_nobody_and_ends_no_job():
    for seed in range(SCHEDULES):
        assert is_unharmed(job := NoisyJob(seed, has_fault=False).run()), (seed, job.events[-3:])


def test_one_faulty_gpu_among_the_noise_is_blamed_alone():
    for seed in range(SCHEDULES):
        job = NoisyJob(seed, has_fault=True).run()
        assert not job.coordinator.has_ended, (seed, job.fault, job.events[-3:])
        assert job.suspected() == {job.faulty}, (seed, job.fault)


@pytest.mark.parametrize(
    ("owner", "defence"),
    [(machine, "is_widespread"), (machine.Coordinator, "_on_awaits_storage"), (Replays, "_recurs")],
)
def test_the_schedules_catch_a_coordinator_without_one_of_its_defences(monkeypatch, owner, defence):
    monkeypatch.setattr(owner, defence, lambda *arguments: False)
    assert not all(is_unharmed(NoisyJob(seed, has_fault=False).run()) for seed in range(50))
