"""Keeps a coordinator's lease current, and says when it has to wait or to resign."""

import asyncio
import math
import time
from concurrent.futures import Future
from pathlib import Path

from megatron_ntp import background
from megatron_ntp.coordinator import listener, terms
from megatron_ntp.coordinator.lease import Lease, Prospect
from megatron_ntp.protocol.messages import Seat, Term

TICK_SECONDS = 0.25
_LONGEST_GAP = 2.0
"""Between two ticks of a process that has not been suspended."""
_LOOK_SECONDS = 2.0
_LEAST_PATIENCE = 60.0
"""For the log directory to break a tie, or for the agents to answer again."""


class Resignation(Exception):
    """Says why this coordinator must stop."""


class Election:
    def __init__(self, lease: Lease, log_dir: Path, job_token: str, timeout: float) -> None:
        self.lease, self._log_dir, self._token = lease, log_dir, job_token
        self._timeout, self._ticked = timeout, time.monotonic()
        self._sure_until = -math.inf
        self._doubted_for = 0.0
        self._probes: dict[Seat, asyncio.Task[None]] = {}
        self._look: Future[Term | None] | None = None
        self._looked, self._must_look_by = -math.inf, -math.inf
        self._tie: tuple[Future[bool], Term, list[Seat]] | None = None
        self._obstacle = "its other nodes do not answer"

    def may_write(self) -> bool:
        """For any thread."""
        return time.monotonic() < self._sure_until

    def is_held(self) -> bool:
        now = time.monotonic()
        awake_until = self._ticked + _LONGEST_GAP
        is_held = self._must_look_by < now < awake_until and self.lease.holds(now)
        self._sure_until = min(awake_until, self.lease.sure_until) if is_held else -math.inf
        return is_held

    def wake(self) -> float:
        """Call this in each tick. Returns for how long the process was suspended, if it was."""
        now = time.monotonic()
        gap, self._ticked = now - self._ticked, now
        if gap < _LONGEST_GAP:
            return 0.0
        # The whole job may have been taken for dead, and launched again.
        self._look, self._looked, self._must_look_by = None, -math.inf, now + self._timeout
        return gap

    def probe(self, seat: Seat) -> None:
        async def find_out() -> None:
            if await listener.is_alive(seat, self._token, self._timeout) is False:
                self.lease.found_dead(seat, time.monotonic())
            await asyncio.sleep(TICK_SECONDS)
            del self._probes[seat]

        if seat not in self._probes:
            self._probes[seat] = asyncio.create_task(find_out())

    def close(self) -> None:
        self._sure_until = self._ticked = -math.inf
        for probe in self._probes.values():
            probe.cancel()

    def tick(self) -> None:
        """Once it is known which agents are in."""
        now = time.monotonic()
        self._look_at_terms(now)
        self.lease.recount()
        if self.is_held():
            self._doubted_for = 0.0
            return self.lease.settle(now)
        self._doubted_for += TICK_SECONDS
        prospect = self.lease.prospect(now)
        if prospect is Prospect.MINORITY:
            gone, everyone = len(self.lease.gone(now)), len(self.lease.members)
            raise Resignation(
                f"this node has lost touch with {gone} of the job's {everyone} nodes, which may "
                "have gone on without it"
            )
        if prospect is Prospect.TIE:
            self._break_tie(now)
        if self._doubted_for > max(_LEAST_PATIENCE, 3 * self._timeout):
            raise Resignation(f"cannot be sure that the job has one coordinator: {self._obstacle}")

    def _break_tie(self, now: float) -> None:
        if self._tie is None:
            term = self.lease.term
            self._obstacle = f"half its nodes are silent, and {self._log_dir} does not answer"
            outcome = background.start(lambda: terms.break_tie(self._log_dir, term, self._token))
            self._tie = outcome, term, self.lease.gone(now)
        outcome, term, against = self._tie
        if not outcome.done():
            return
        self._tie = None
        if error := outcome.exception():
            self._obstacle = f"half its nodes are silent, and {self._log_dir} cannot say which "
            self._obstacle += f"half goes on: {error}"
        elif outcome.result():
            self.lease.win_tie(term.next, against)
        else:
            raise Resignation("the job has given this node up")

    def _look_at_terms(self, now: float) -> None:
        term = self.lease.term

        def look() -> Term | None:
            last = terms.latest(self._log_dir)
            if (last is None or last.number <= term.number) and self.may_write():
                terms.keep(self._log_dir, term, self._token)
            return last

        if self._look is None and now > self._looked + _LOOK_SECONDS:
            self._look = background.start(look)
        if self._look is None or not self._look.done():
            return
        last = None if self._look.exception() else self._look.result()
        self._look, self._looked, self._must_look_by = None, now, -math.inf
        if last is None or last.number < term.number or last.seat == term.seat:
            return
        if last.launched != term.launched:
            raise Resignation(f"a later launch of the job has taken over {self._log_dir}")
        if self.is_held():  # that was a candidate who then lost its agents
            self.lease.enter(term._replace(number=last.number + 1))
