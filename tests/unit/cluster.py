"""Agents and ranks for the real coordinator, in one process. Orders arrive when a test says so."""

import copy
from collections import deque
from dataclasses import dataclass, field
from functools import reduce

from msgspec.structs import replace

from bench_control import SimulatedJob
from megatron_ntp.coordinator import succession
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.events.journal import last_step_after
from megatron_ntp.layout.mirror import Key
from megatron_ntp.protocol import messages as m

STARTING = -1


@dataclass
class Agent:
    processes: dict = field(default_factory=dict)
    """For each rank that has one, the last generation for which it was ready."""
    memory: m.Memory = field(default_factory=m.Memory)
    inbox: deque = field(default_factory=deque)
    store: dict = field(default_factory=dict)
    """The iteration of each snapshot."""
    progress: dict = field(default_factory=dict)
    """By generation, the iteration and the slot of its ranks' last snapshot."""


class Cluster(SimulatedJob):
    def __init__(self, agents, tp, **flags):
        self.agents, self.leader = {}, 0
        super().__init__(agents, tp, **flags)
        for number in range(agents):
            self.join(number)

    def send(self, agent, order):
        super().send(agent, order)
        for number in self.agents if agent is None else self.agents.keys() & {agent}:
            self.agents[number].inbox.append(copy.deepcopy(self.sent[-1]))

    def logged(self, event, name):
        return [record[name] for record in self.events if record["event"] == event]

    def join(self, number):
        self.agents[number] = Agent()
        self.roster.addresses[number] = self.address_of(number)
        for order in self.coordinator.admit(number):
            self.agents[number].inbox.append(copy.deepcopy(order))
        for rank in self.roster.ranks_of(number):
            self.start(rank)

    def processes_beside(self, rank):
        agent = self.agents.get(self.roster.agent_of(rank))
        return agent.processes if agent else {}

    def start(self, rank):
        self.processes_beside(rank)[rank] = STARTING
        self.tell(m.Started(rank, pid=1))

    def kill(self, rank, crashed=False):
        del self.processes_beside(rank)[rank]
        super().kill(rank, crashed)

    def lose(self, number):
        """With the coordinator's own agent goes every order that has not yet arrived."""
        del self.agents[number]
        if number != self.leader:
            return self.coordinator.lose_agent(number, self.now)
        memories = {}
        for number, agent in self.agents.items():
            agent.inbox.clear()
            ranks = self.roster.ranks_of(number)
            down = [rank for rank in ranks if agent.processes.get(rank, STARTING) == STARTING]
            returning = [rank for rank in down if rank in agent.processes]
            memories[number] = replace(copy.deepcopy(agent.memory), down=down, returning=returning)
        self.leader = min(self.agents)
        self.appoint_coordinator(Roster(self.roster.size, self.roster.ranks_per_agent), self.agents)
        succession.take_over(self.coordinator, memories, reduce(last_step_after, self.events, 0))

    def deliver(self, number):
        agent = self.agents[number]
        succession.witness(agent.memory, order := agent.inbox.popleft())
        match order:
            case m.Evict(rank) | m.Retire(rank):
                agent.processes.pop(rank, None)
            case m.Respawn(rank):
                self.start(rank)
            case m.Begin() | m.Commit() if agent.memory.order:
                is_needed = succession.needed_snapshots(agent.memory)
                agent.store = {key: at for key, at in agent.store.items() if is_needed(key)}

    def get_ready(self, number):
        agent = self.agents[number]
        for rank, ready_for in list(agent.processes.items()):
            if ready_for < (generation := agent.memory.generation):
                agent.processes[rank] = generation
                self.tell(m.Ready(rank, generation, self.spec, 600, None, None))

    def _can_train(self, rank, order):
        if self.processes_beside(rank).get(rank) != order.generation:
            return False
        memory = self.agents[self.roster.agent_of(rank)].memory
        return bool(memory.order) and memory.order.generation == order.generation

    def train(self, number):
        """The agent's healthy ranks end a step, if their world is whole, and mirror its state."""
        agent = self.agents[number]
        if not (order := agent.memory.order) or order.generation != agent.memory.generation:
            return
        layout, generation = order.mirror.layout, order.generation
        owners = [rank for rank in layout.healthy_ranks if self.roster.agent_of(rank) == number]
        if not (owners and all(self._can_train(rank, order) for rank in layout.active_ranks)):
            return
        if generation not in agent.progress:
            iteration, slot = order.resume.iteration if order.resume else 0, 0
            source = "peers" if order.resume else "checkpoint" if order.has_trained else None
            report = m.StepStarted(generation, iteration + 1, m.Restored(source, 0))
        else:
            last, committed = agent.progress[generation], agent.memory.committed
            if not committed or (committed.generation, committed.iteration) != (
                generation,
                last[0],
            ):
                return
            iteration, slot = last[0] + 1, 1 - last[1]
            report = m.StepEnded(generation, m.Step(iteration, 1.0, 1.0, iteration, 1, 0.0, 0.0))
        holders = [self.agents.get(holder) for holder in order.mirror.holders(number)]
        # A buddy that was replaced listens elsewhere.
        if not all(each and each.memory.order for each in holders):
            return
        if layout.healthy_ranks[-1] in owners:
            self.tell(report)
        agent.progress[generation] = iteration, slot
        for holder in holders:
            if holder.memory.order.generation <= generation:
                holder.store |= {Key(generation, rank, slot): iteration for rank in owners}
        self.tell(m.Mirrored(generation, iteration, len(owners)))

    def deliver_all(self):
        while behind := [number for number, agent in self.agents.items() if agent.inbox]:
            self.deliver(behind[0])

    def settle(self):
        """Let everyone hear all, and get ready, until nothing changes."""
        while True:
            self.deliver_all()
            for number in self.agents:
                self.get_ready(number)
            if not any(agent.inbox for agent in self.agents.values()):
                return

    def run(self, rounds):
        for _ in range(rounds):
            self.settle()
            for number in self.agents:
                self.train(number)
        self.settle()
