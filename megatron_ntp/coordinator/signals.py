"""Tells a signal that is meant for the job from one that is meant for some of its nodes."""

import math
import signal
from typing import TYPE_CHECKING

from megatron_ntp.protocol import messages as m

if TYPE_CHECKING:
    from megatron_ntp.coordinator.machine import Coordinator

GRACE_SECONDS = 3.0
"""For a signal to the job to reach most of its agents."""


class Signals:
    def __init__(self, coordinator: "Coordinator") -> None:
        self._job, self._deadline, self.is_ending = coordinator, math.inf, False
        self.heard: dict[int, m.Signalled] = {}
        """By live agent."""

    def hear(self, report: m.Signalled) -> None:
        if report.agent not in self.heard:
            self._deadline = min(self._deadline, self._job.clock() + GRACE_SECONDS)
        self.heard[report.agent] = report
        self.act()

    def act(self) -> None:
        """It is the job's if most agents have had it, or some that the model cannot do without."""
        job, roster = self._job, self._job.roster
        fatal = next((each for each in self.heard.values() if not each.is_exit_signal), None)
        if job.has_ended or not self.heard or (self.is_ending and not fatal):
            return
        own = self._own_agents()
        if job.config.enabled and 2 * len(own & self.heard.keys()) <= len(own):
            if job.clock() <= self._deadline:
                return
            self._deadline = math.inf
            if job.can_run_without({r for agent in self.heard for r in roster.ranks_of(agent)}):
                return self._let_leave(self.heard.keys() - job.marks.leaving)
        if fatal:
            job.fail(f"ended by {signal.Signals(fatal.number).name}", code=128 + fatal.number)
        else:
            self.save_and_exit()

    def _own_agents(self) -> set[int]:
        """Slurm signals one of its jobs at a time, and a node from the queue is in another."""
        roster, marks = self._job.roster, self._job.marks
        live = set(range(roster.size)) - roster.lost
        known = marks.joined & roster.addresses.keys()
        guests = {a for a in known if roster.addresses[a].allocation != marks.allocation}
        return live - guests or live

    def save_and_exit(self) -> None:
        self.is_ending = True
        self._job.send(None, m.ExitSignal())

    def _let_leave(self, agents: set[int]) -> None:
        """At once, as a kill may follow. The agents stay until the mirror has done without them."""
        job = self._job
        for agent in sorted(agents):
            job.marks.leaving.add(agent)
            job.marks.drained.update(ranks := job.roster.ranks_of(agent))
            job.log("drained", **job.roster.whereabouts(ranks), cause=None)
            job.interrupt(job.clock()).has_culprit = True
            job.retire(ranks)
        job.begin_when_gathered()
