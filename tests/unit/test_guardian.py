"""The guardian as a real process, driven as an agent drives it."""

import asyncio
import signal
from contextlib import asynccontextmanager

import pynvml
import pytest

from megatron_ntp.agent import power
from megatron_ntp.protocol.messages import Limits
from nvml_stand_in import HOOK, Machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    machine.add("GPU-a", "GPU-b")
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(power, "LOOK_SECONDS", 0.02)
    return machine


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def agent(gpus=("GPU-a", "GPU-b"), service=HOOK):
    heard = []
    link = power.GuardianLink(service, heard.append, [signal.SIGTERM], None)
    task = asyncio.create_task(link.follow())
    for rank, gpu in enumerate(gpus):
        link.rank_is_ready(rank, gpu)
    try:
        await until(lambda: heard)
        yield link, heard
    finally:
        task.cancel()
        await link.close()


async def boost_first(link, machine):
    link.set_limits(Limits({0: 600}))
    await until(lambda: machine.watts()[0] == 600)


def test_it_outlasts_the_jobs_signals_and_reports_a_back_off(machine):
    async def run():
        async with agent() as (link, heard):
            await boost_first(link, machine)
            (guardian := link._process).send_signal(signal.SIGTERM)
            machine.change("GPU-a", reasons=pynvml.nvmlClocksEventReasonHwThermalSlowdown)
            await until(lambda: heard[-1].gpus[0].ceiling == 500)
        assert guardian.returncode == 0

    asyncio.run(run())
    assert [mw // 1000 for mw in machine.state("GPU-a")["history"][1:]] == [600, 575, 550, 525, 500]


def test_a_killed_guardians_successor_knows_the_normal_limit(machine):
    async def run():
        async with agent() as (link, _):
            await boost_first(link, machine)
            link._process.kill()
            await until(lambda: machine.state("GPU-a")["history"].count(600_000) == 2)

    asyncio.run(run())
    assert (machine.watts(), machine.records()) == ([500, 500], [])


def test_a_guardian_that_keeps_dying_leaves_no_limit_raised(machine, capfd):
    async def run():
        async with agent() as (link, _):
            link.set_limits(Limits({0: 600}))
            for n in range(1, 4):
                await until(lambda n=n: machine.state("GPU-a")["history"].count(600_000) == n)
                link._process.kill()
            await until(lambda: not machine.records())

    asyncio.run(run())
    assert machine.watts() == [500, 500]
    assert "keeps dying" in capfd.readouterr().err


def test_a_launch_leaves_a_live_jobs_boost_alone(machine):
    async def run():
        async with agent(["GPU-a"]) as (link, _):
            await boost_first(link, machine)
            async with agent(["GPU-b"]):
                assert machine.watts() == [600, 500]

    asyncio.run(run())


@pytest.mark.parametrize(
    ("service", "text"),
    [
        ("nvml", "there is no GPU"),
        ("no_such_module:Service", "cannot be loaded: No module named 'no_such_module'"),
        ("nvml_stand_in:HOOK", "is not a class or a function"),
    ],
)
def test_what_cannot_work_is_named(machine, service, text):
    async def run():
        async with agent([None], service) as (_, heard):
            assert text in str(heard)

    asyncio.run(run())
