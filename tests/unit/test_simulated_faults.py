"""The control plane under seeded schedules of faults. `SCHEDULES=10000` runs that many."""

import asyncio
import os
import shutil

import pytest
from simulated_job import TIMEOUT, Job, Node

from megatron_ntp.coordinator.lease import Lease

SCHEDULES = int(os.environ.get("SCHEDULES", 300))
BATCH = 50


class Faults:
    """Each of its methods does harm, and returns when that is over."""

    def __init__(self, job):
        self.job, self.chance = job, job.chance

    def alive(self):
        return [node for node in self.job.nodes if not node.is_dead]

    def victims(self, most):
        """The coordinator's node more often than the others."""
        nodes = sorted(
            self.alive(), key=lambda node: self.chance.random() - 0.3 * bool(node.server)
        )
        victims = nodes[: self.chance.randint(1, most)]
        self.job.story.append(f"  strikes {[node.name for node in victims]}")
        return victims

    async def a_while(self):
        await asyncio.sleep(self.chance.choice([0.5, 1.5, 6]) * TIMEOUT * self.chance.random())

    async def kill(self, most):
        for node in self.victims(most):
            node.kill()

    async def kill_a_rank(self, most):
        for node in self.victims(most):
            node.later(0, node.lose_rank)

    async def freeze(self, most):
        await self._freeze(self.victims(most))

    async def suspend(self, most):
        await self._freeze(self.alive())

    async def _freeze(self, nodes):
        for node in nodes:
            node.is_frozen = True
        await self.a_while()
        for node in nodes:
            node.wake()

    async def partition(self, most):
        side = self.chance.random()
        for node in (nodes := self.victims(most)):
            node.side = side
        await self.a_while()
        self.job.network.heal(nodes)

    async def delay(self, most):
        self.job.network.longest_delay = TIMEOUT * (0.03 if most == 1 else 0.6)
        await self.a_while()
        self.job.network.longest_delay = 0.01

    async def spoil_the_disk(self, most):
        state = self.chance.choice(["stale", "full", "hung", "slow"])
        for node in (nodes := self.victims(self.job.size)):
            node.disk = state
        await self.a_while()
        for node in nodes:
            node.disk = "fine"

    async def remove_the_log(self, most):
        self.job.has_lost_lines = True
        if self.chance.random() < 0.5:
            shutil.rmtree(self.job.log_dir, ignore_errors=True)
        else:
            (self.job.log_dir / "events.jsonl").unlink(missing_ok=True)

    async def replace_lost_nodes(self, most):
        if all(node.disk == "fine" for node in self.alive()):
            for number in set(range(self.job.size)) - {node.number for node in self.alive()}:
                Node(self.job, number, rejoin=True)

    def draw(self, kinds, most):
        kind = self.chance.choice(kinds)
        self.job.story.append(f"{self.job.network.loop.time():.2f}: {kind.__name__}")
        return asyncio.create_task(kind(self, most))


OF_NODES = [Faults.kill, Faults.freeze, Faults.partition]
OF_FILES = [Faults.spoil_the_disk, Faults.remove_the_log]
OTHERS = [Faults.kill_a_rank, Faults.suspend, Faults.delay]


async def trains(job, steps=2):
    goal = job.steps + steps
    for _ in range(400):
        await asyncio.sleep(0.25)
        if job.steps >= goal:
            return
    job.check(False, "the job does not train")


async def one_node_at_a_time(job, faults):
    """The job has to outlive these. Only a tie, between two nodes, needs the log directory."""
    await trains(job, 1)
    for _ in range(2):
        fault = faults.draw(OF_NODES * 2 + OTHERS, most=1)
        await asyncio.sleep(0)
        if job.size > 2 or any(line.endswith("kill") for line in job.story[-2:]):
            await faults.draw(OF_FILES, most=1)
        await fault
        await asyncio.sleep(3 * TIMEOUT)
        await trains(job)
        await faults.replace_lost_nodes(1)
        await asyncio.sleep(TIMEOUT)


async def anything_at_any_time(job, faults):
    """The job may end, also amid these. But then it says why, and nothing hangs."""
    running, kinds = [], OF_NODES + OF_FILES + OTHERS + [Faults.replace_lost_nodes]
    await asyncio.sleep(job.chance.choice([0.3, 3, 3, 3]))
    for _ in range(job.chance.randint(2, 6)):
        await asyncio.sleep(job.chance.expovariate(1 / TIMEOUT))
        running.append(faults.draw(kinds, most=2))
        if job.chance.random() < 0.1:
            job.last_step = min(job.last_step, job.steps + 2)
    await asyncio.gather(*running)


async def schedule(job, must_finish):
    faults = Faults(job)
    await (one_node_at_a_time if must_finish else anything_at_any_time)(job, faults)
    job.last_step = min(job.last_step, job.steps + 3)
    for _ in range(2000):
        await asyncio.sleep(1)
        if not faults.alive():
            break
    job.check(not faults.alive(), "some nodes neither train nor exit")
    job.check(not must_finish or job.lines[-1]["event"] == "finished", "the job did not finish")


def run(seed, log_dir):
    with Job(seed, log_dir) as job:
        job.network.loop.run_until_complete(schedule(job, must_finish=seed % 2 == 0))
        job.story += [f"{node.name} ended with: {node.outcome}" for node in job.nodes]
    shutil.rmtree(log_dir, ignore_errors=True)
    return job


@pytest.mark.parametrize("first", range(0, SCHEDULES, BATCH))
def test_one_coordinator_each_step_once_no_late_write_and_progress(tmp_path, first):
    for seed in range(first, first + BATCH):
        job = run(seed, tmp_path / "log")
        assert not job.violations, "\n".join([f"seed {seed}", *job.violations[:3], *job.story])


def test_the_schedules_catch_a_coordinator_that_needs_no_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(Lease, "recount", lambda self: setattr(self, "sure_until", float("inf")))
    violations = (each for seed in range(BATCH) for each in run(seed, tmp_path / "log").violations)
    assert any("is replaced, but" in each for each in violations)
