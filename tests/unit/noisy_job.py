"""Simulated ranks with unlucky data and storage, and perhaps one faulty GPU."""

import math
import random
from dataclasses import dataclass

from bench_control import SimulatedJob
from megatron_ntp.coordinator.states import Gathering, Running
from megatron_ntp.layout.batch import TeamSamples
from megatron_ntp.layout.placement import world_of
from megatron_ntp.protocol import messages as m

TIMEOUT, STEPS = 10.0, 45
FAULTS = ("wrong", "nan", "raises at a nan", "slow", "hang", "crash")


@dataclass
class Wait:
    since: float
    until: float
    is_for_storage: bool


class NoisyJob(SimulatedJob):
    def __init__(self, seed, has_fault):
        self.chance = chance = random.Random(seed)
        super().__init__(chance.randint(2, 4), chance.choice([1, 2]), hang_timeout=TIMEOUT)
        self.fault = chance.choice(FAULTS) if has_fault else None
        self.faulty, self.onset = chance.randrange(self.roster.world_size), chance.randint(1, 12)
        self.pace = chance.choice([0.5, 2, 20])
        self._waits, self._spikes, self._generation = {}, {}, -1
        self._slow_reader, self._slow_steps = 0, range(0)

    def run(self):
        """A slow GPU shows only in a run of quiet steps, so such a job goes on till then."""
        for _ in range(5000):
            is_long_enough = self.coordinator.commits.logged_iteration >= STEPS
            if self.coordinator.has_ended or (
                is_long_enough and (not self.fault or self.suspected())
            ):
                return self
            if isinstance(self.coordinator.state, Running):
                self._take_step()
            else:
                self._pass(TIMEOUT / 2)
        raise AssertionError("the job makes no progress, or never finds its faulty GPU")

    def suspected(self):
        events = (each for each in self.events if each["event"] in ("fault", "drained", "dropped"))
        return {rank for event in events for rank in event["ranks"]}

    def send(self, agent, order):
        super().send(agent, order)
        if isinstance(order, m.Evict | m.Retire | m.Respawn):
            self._waits.pop(order.rank, None)

    def _pass(self, seconds):
        """Whether the generation has lasted."""
        generation, until = self.coordinator.generation, self.now + seconds
        while self.now < until and generation == self.coordinator.generation:
            self.now = min(until, self.now + TIMEOUT / 2)
            self._waits = {
                rank: each for rank, each in self._waits.items() if each.until > self.now
            }
            for rank, wait in self._waits.items():
                if wait.is_for_storage and self.now - wait.since > TIMEOUT / 4:
                    self.tell(m.AwaitsStorage(rank, self.now - wait.since))
            self.coordinator.tick()
            if isinstance(self.coordinator.state, Gathering):
                self.gather(without=self._waits)
        return generation == self.coordinator.generation

    def _hold_up(self, ranks, seconds, is_for_storage):
        for rank in ranks:
            until = self.now + seconds + self.chance.random() * TIMEOUT
            self._waits[rank] = Wait(self.now, until, is_for_storage)

    def _outlast_waits(self):
        while self._waits:
            if not self._pass(TIMEOUT / 2):
                return False
        return True

    def _spike(self, samples):
        """Whoever computes these samples gets it."""
        sizes = [1] * 60 + [4, 12, 100, 1e6, math.inf]
        return self._spikes.setdefault(samples.first, self.chance.choice(sizes))

    def _is(self, fault, rank, step):
        return (self.fault, self.faulty) == (fault, rank) and step >= self.onset

    def _reading(self, rank, team, step, samples):
        norm = self._spike(samples) * self.chance.uniform(0.8, 1.25)
        if self._is("wrong", rank, step):
            norm *= 1000
        elif any(self._is("wrong", peer, step) for peer in team):
            norm *= 200
        if (
            norm == math.inf
            or self._is("nan", rank, step)
            or self._is("raises at a nan", rank, step)
        ):
            return m.Reading(rank, None, rejected="own NaN")
        return m.Reading(rank, norm)

    def _make_noise(self, step, readers):
        chance = self.chance
        if (draw := chance.random()) < 0.04:
            some = chance.sample(readers, chance.randint(1, len(readers)))
            self._hold_up(some, chance.uniform(5, 500), is_for_storage=True)
        elif draw < 0.06 and len(readers) > 1:  # as a cache of kernels on a shared disk would
            self._hold_up(readers, chance.uniform(5, 300), is_for_storage=False)
        elif draw < 0.09:
            self._slow_reader, self._slow_steps = chance.choice(readers), range(step, step + 20)
        if step in self._slow_steps and self._slow_reader in readers and not self._waits:
            self._hold_up([self._slow_reader], 4 * self.pace, is_for_storage=True)

    def _take_step(self):
        order, restored = self.last_begin, None
        generation, layout = order.generation, order.mirror.layout
        if generation != self._generation:
            self._generation, self._done = generation, order.resume.iteration if order.resume else 0
            restored = m.Restored("peers", 0)
            self.tell(m.Mirrored(generation, self._done, len(layout.healthy_ranks)))
        step, teams, began = self._done + 1, list(map(world_of, layout.teams)), self.now
        self.tell(m.StepStarted(generation, step, restored))
        if (replay := order.replay) and replay.iteration == step:
            for rank in (team := teams[replay.witness]):
                self.tell(m.Replayed(generation, self._reading(rank, team, step, replay.samples)))
        if generation != self.coordinator.generation:
            return
        self._make_noise(step, [team[0] for team in teams])
        is_slow = self._is("slow", self.faulty, step) and self.faulty in layout.active_ranks
        if not (self._outlast_waits() and self._pass(self.pace * (3 if is_slow else 1))):
            return
        samples = [TeamSamples(first := 10 * step + n, first + 1) for n in range(len(teams))]
        readings = []
        for team, own in zip(teams, samples, strict=True):
            for rank in team:
                if self._is("crash", rank, step):
                    return self.kill(rank, crashed=True)
                if self._is("hang", rank, step):
                    self._hold_up([rank], math.inf, is_for_storage=False)
                    return self._outlast_waits()
                if self._is("raises at a nan", rank, step):
                    self._spikes[own.first] = 1  # with that check, such data would end stock too
                    return self.tell(m.ErrorReport(rank, "nan", "found NaN", in_step=(step, own)))
                readings.append(reading := self._reading(rank, team, step, own))
                reading.samples = own
                reading.busy_seconds = self.pace * (3 if self._is("slow", rank, step) else 1)
        self._end_step(step, generation, self.now - began, readings)

    def _end_step(self, step, generation, seconds, readings):
        healthy, self._done = self.coordinator.layout.healthy_ranks, step
        self.tell(m.StepEnded(generation, m.Step(step, 1.0, 1.0, step, 1, self.now, seconds)))
        if self.chance.random() < 0.05:  # a save, which a replay may find under way
            savers = self.chance.sample(healthy, self.chance.randint(1, len(healthy)))
            self._hold_up(savers, self.chance.uniform(5, 500), is_for_storage=True)
        self.tell(m.Measured(generation, step, False, len(readings), readings))
        if generation == self.coordinator.generation and self._outlast_waits():
            self.tell(m.Mirrored(generation, step, len(healthy)))
