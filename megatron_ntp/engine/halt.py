"""Brings all ranks of an undamaged team to a stop at one point, outside the team's own groups.

Every rank of a team passes the same *safe points* in the same order, and counts them. At a stop it
tells the coordinator its count, and passes no more until it has the highest count in its team. It
then runs on to that, and halts at the next one. A job without faults pays only for the counting.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megatron_ntp.compat.comm import ride_out
from megatron_ntp.compat.comm.abort import Aborter
from megatron_ntp.compat.patches import handles
from megatron_ntp.errors import GenerationAborted
from megatron_ntp.health.error_reports import error_report
from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import Exit, HaltAt, Halting, Stop

_NEWS_SECONDS = 1.0
"""Garbage from a peer's abort can come this long before the stop that explains it."""


class Halted(GenerationAborted):
    """Raised at the safe point at which the whole team stops."""


class Halt:
    def __init__(self, link: Link, aborter: Aborter, generation: int, team: int) -> None:
        self._link, self._aborter, self._generation, self._team = link, aborter, generation, team
        self._passed = 0
        self._has_answered = False
        self._lock = threading.Lock()
        self.silence: Callable[[], None] = lambda: None
        """Is called before training goes on with garbage."""

    def _answer(self) -> dict[int, int | None]:
        message = self._link.latest(HaltAt)
        return message.safe_points if message and message.generation == self._generation + 1 else {}

    def _must_abort(self) -> bool:
        stop, is_given_up = self._link.latest(Stop), self._answer().get(self._team, 0) is None
        may_halt = stop and stop.may_halt and stop.generation == self._generation + 1
        return bool(self._aborter.aborted or self._link.latest(Exit) or is_given_up or not may_halt)

    def hear_of_stop(self) -> None:
        """Call this on another thread than training's, with each piece of news of the stop."""
        with self._lock:
            is_first, self._has_answered = not self._has_answered, True
            aborts = self._must_abort() or (is_first and not self._aborter.rides_out)
            self._aborter.announce(aborts)
            if is_first and not aborts:
                self._link.send(Halting(self._link.rank, self._generation + 1, self._passed))
        self._link.wake()
        if aborts or is_first:
            self._aborter.cut()

    def safe_point(self) -> None:
        with self._lock:
            if not self._link.is_over(self._generation):
                self._passed += 1
                return
        self._link.wait(lambda: self._team in self._answer() or self._must_abort())
        if self._must_abort():
            raise GenerationAborted
        if self._passed == self._answer()[self._team]:
            raise Halted
        self._passed += 1
        self.silence()

    def _is_no_garbage(self) -> bool:
        """Whether a NaN that this rank has just seen is to be believed."""
        self._link.wait(lambda: self._link.is_over(self._generation), _NEWS_SECONDS)
        return not self._link.is_over(self._generation)

    def _await_cut(self, error: Exception) -> None:
        if not self._link.is_over(self._generation):
            self._link.send(error_report(error, self._link.rank))
        self._link.wait(lambda: self._aborter.is_cut)

    @contextmanager
    def riding_out(self, is_possible: bool) -> Iterator[None]:
        """In this block a stop cuts the shared groups, and the team runs on to its safe point."""
        if is_possible:
            ride_out.begin(self._aborter, self._await_cut)
        try:
            yield
        finally:
            with self._lock:
                self._aborter.rides_out = None

    @handles("RerunStateMachine.validate_result")
    def check_for_nan(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            stock(*args, **kwargs)
        except RuntimeError as error:
            is_verdict = error_report(error, self._link.rank).kind == "nan"
            if not (is_verdict and self._aborter.rides_out) or self._is_no_garbage():
                raise
