#!/usr/bin/env python
"""Drives the real coordinator with simulated ranks, every message passing through its codec."""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from megatron_ntp.agent.tally import SnapshotTally
from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator.machine import Coordinator
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.coordinator.states import Gathering
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import wire


class SimulatedJob:
    """Plays the part of every rank, one TP group to an agent. Time passes only with `now`."""

    def __init__(self, agents: int, tp: int, pp: int = 1, **flags: Any) -> None:
        self.config = NtpConfig(enabled=True, **flags)
        self.spec = JobSpec(
            tp=tp, pp=pp, dp=(agents * tp - self.config.spares) // (tp * pp), can_reshard=False
        )
        self.now, self.messages = 0.0, 0
        self.events: list[dict[str, Any]] = []
        self.sent: list[m.CoordinatorToAgent] = []
        self._tallies: defaultdict[int, SnapshotTally] = defaultdict(SnapshotTally)
        self.appoint_coordinator(Roster(agents, tp), range(agents))

    def appoint_coordinator(self, roster: Roster, agents: Collection[int]) -> None:
        roster.addresses = {agent: self.address_of(agent) for agent in agents}
        self.roster = roster
        self.coordinator = Coordinator(self.config, roster, self.log, self.send, lambda: self.now)

    def address_of(self, agent: int) -> m.AgentAddress:
        return m.AgentAddress(f"node{agent}", "192.0.2.1", 1)

    def log(self, event: str, **fields: Any) -> None:
        self.events.append({"event": event, **fields})

    def send(self, agent: int | None, order: m.Order) -> None:
        self.messages += self.roster.size if agent is None else 1
        self.sent.append(wire.COORDINATOR_TO_AGENT.decode(wire.COORDINATOR_TO_AGENT.encode(order)))

    def tell(self, report: m.Report) -> None:
        self.messages += 1
        channel = wire.AGENT_TO_COORDINATOR
        self.coordinator.handle(channel.decode(channel.encode(report)))

    def ready(self, rank: int, domain: str | None = None) -> None:
        self.tell(m.Ready(rank, self.coordinator.generation, self.spec, 600, None, domain))

    def gather(self, without: Collection[int] = (), cut_off: Collection[int] = ()) -> None:
        """The ranks get ready, and test their links if they are then asked to."""
        if not isinstance(state := self.coordinator.state, Gathering):
            return
        for rank in sorted(state.waiting - set(without)):
            if not (state.link_test and rank in state.link_test.pairs):
                self.ready(rank)
        for rank, rounds in state.link_test.pairs.items() if state.link_test else ():
            if rank in state.waiting and rank not in without:
                pairs = [pair for pair in rounds if pair]
                reached = {sum(pair) - rank: not set(pair) & set(cut_off) for pair in pairs}
                self.tell(m.LinksTested(rank, self.coordinator.generation, reached))

    def kill(self, rank: int, crashed: bool = False) -> None:
        self.tell(m.Died(rank, "killed", self.now, crashed))

    @property
    def last_begin(self) -> m.Begin:
        return next(order for order in reversed(self.sent) if isinstance(order, m.Begin))

    def end_step(self, iteration: int, generation: int) -> None:
        self.tell(m.StepEnded(generation, m.Step(iteration, 1.0, 1.0, iteration, 1, self.now, 0.0)))

    def step(self, iteration: int) -> None:
        assert self.coordinator.layout
        generation = self.coordinator.generation
        self.tell(m.StepStarted(generation, iteration))
        self.end_step(iteration, generation)
        owners = Counter(map(self.roster.agent_of, self.coordinator.layout.healthy_ranks))
        for agent in owners.elements():
            report = m.Mirrored(generation, iteration, owners[agent])
            if self._tallies[agent].completes(report):
                self.tell(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, nargs="+", default=[128, 512, 2048])
    print(" ranks agents  new layout, CPU s  messages a step, per agent")
    for agents in parser.parse_args().agents:
        job = SimulatedJob(agents, tp=8, pp=16)
        job.gather()
        before = job.messages
        job.step(1)
        per_step, started = job.messages - before, time.process_time()
        job.kill(5)
        job.gather()
        seconds = time.process_time() - started
        assert job.last_begin.mirror.layout == job.coordinator.layout
        print(f"{8 * agents:6} {agents:6} {seconds:18.3f} {per_step:16}, {per_step / agents:.2f}")


if __name__ == "__main__":
    main()
