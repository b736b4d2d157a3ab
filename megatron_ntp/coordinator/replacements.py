"""When a job asks for another machine, and when it gives one back. It does no I/O of its own."""

import math
from collections import deque
from collections.abc import Callable
from typing import Protocol

from megatron_ntp.coordinator import newcomers
from megatron_ntp.coordinator.machine import Coordinator
from megatron_ntp.coordinator.states import Running
from megatron_ntp.units import HOUR

MOST_OPEN = 8
MOST_IN_AN_HOUR = 24
_LOOK_SECONDS = 1.0
_FIRST_PAUSE = 10.0


class Request(Protocol):
    def failure(self) -> str | None:
        """Why no node is going to come, if that is known."""

    def withdraw(self) -> None: ...


type Ask = Callable[[int, int, str | None], Request]
"""Takes the request's number, the tasks that a machine runs, and the launch's Slurm job."""


class Replacements:
    def __init__(self, job: Coordinator, ask: Ask) -> None:
        self._job, self._ask = job, ask
        self._running: dict[int, Request] = {}
        """A predecessor's requests are open too, but out of reach."""
        self._asked_at: deque[float] = deque([-math.inf], MOST_IN_AN_HOUR)
        self._pause, self._paused_until, self._looked = _FIRST_PAUSE, -math.inf, -math.inf
        self._needless_since: dict[tuple[int, ...], float] = {}

    def answer(self, agent: int, number: int | None) -> None:
        """A newcomer that names no request answers the oldest, once for its machine."""
        job = self._job
        if number is not None:
            job.marks.borrowed.add(agent)
        elif job.marks.requests and not job.roster.addresses[agent].first_local_rank:
            number = job.marks.requests[0]
        if number is not None and number in job.marks.requests:
            self._pause = _FIRST_PAUSE
            self._close(number, "a node has joined")

    def tick(self, own_agent: int | None) -> None:
        job, now = self._job, self._job.clock()
        if not isinstance(job.state, Running) or now < self._looked + _LOOK_SECONDS:
            return
        self._looked, roster, marks = now, job.roster, job.marks
        machines = roster.machines()
        marks.machines = marks.machines or sum(each[0] < roster.launched for each in machines)
        self._hear_of_failures(now)
        # A rank that is starting is no reason to ask, and not yet one to give up a place in line.
        failed = (roster.down - roster.returning) | marks.drained
        lacking = marks.machines - len(self._without(machines, failed))
        surplus = len(self._without(machines, roster.down | marks.drained)) - marks.machines
        if len(marks.requests) < min(lacking, MOST_OPEN) and self._may_ask(now):
            self._open(tasks=max(map(len, machines)))
        while len(marks.requests) > max(-surplus, 0):
            self._withdraw(marks.requests[-1])
        needless = self._needless(machines, failed, surplus, own_agent)
        self._needless_since = {each: self._needless_since.get(each, now) for each in needless}
        for machine, since in self._needless_since.items():
            if now - since >= job.config.hang_timeout:
                return newcomers.release(job, list(machine))

    def withdraw_all(self) -> None:
        """At the job's end, which stays the last line of its log."""
        while self._running:
            self._running.popitem()[1].withdraw()

    def _without(self, machines: list[list[int]], ranks: set[int]) -> list[list[int]]:
        agents = set(map(self._job.roster.agent_of, ranks))
        return [machine for machine in machines if agents.isdisjoint(machine)]

    def _may_ask(self, now: float) -> bool:
        is_at_limit = len(self._asked_at) == MOST_IN_AN_HOUR and self._asked_at[0] > now - HOUR
        return now >= self._paused_until and not is_at_limit

    def _open(self, tasks: int) -> None:
        marks = self._job.marks
        marks.requests_made = number = marks.requests_made + 1
        marks.requests.append(number)
        self._asked_at.append(self._job.clock())
        self._job.log("node_requested", request=number)
        self._running[number] = self._ask(number, tasks, marks.allocation)

    def _hear_of_failures(self, now: float) -> None:
        for number, request in list(self._running.items()):
            if cause := request.failure():
                self._close(number, cause)
                self._paused_until, self._pause = now + self._pause, min(2 * self._pause, HOUR)

    def _withdraw(self, number: int) -> None:
        if request := self._running.get(number):
            request.withdraw()
        self._close(number, "it is no longer needed")

    def _close(self, number: int, cause: str) -> None:
        self._running.pop(number, None)
        self._job.marks.requests.remove(number)
        self._job.log("request_closed", request=number, cause=cause)

    def _needless(
        self, machines: list[list[int]], failed: set[int], surplus: int, own_agent: int | None
    ) -> list[tuple[int, ...]]:
        """Idle in a whole job, and damaged or borrowed. The first has the batch script."""
        job, layout = self._job, self._job.layout
        roster, marks = job.roster, job.marks
        assert layout and job.topology
        if surplus < 0 or len(layout.healthy_ranks) < job.topology.nominal_size:
            return []
        staying = ({0} - marks.joined) | {own_agent} | marks.leaving
        idle = self._without(machines, {*layout.active_ranks} | (marks.drained - marks.sick))
        damaged = set(map(roster.agent_of, failed))
        return [
            tuple(machine)
            for machine in idle
            if staying.isdisjoint(machine) and not roster.lost.issuperset(machine)
            if damaged.intersection(machine) or (surplus and marks.borrowed.issuperset(machine))
        ]
