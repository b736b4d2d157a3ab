"""How long the job may go without progress. Every state has a deadline."""

from collections import deque
from collections.abc import Callable

STARTUP_SECONDS = 1800.0
RESPAWN_SECONDS = 300.0
BETWEEN_STEPS_SECONDS = 3600.0
"""For dataset set-up, an evaluation or a save, which can be slow without being stuck."""
SLOW_STEP_FACTOR = 5
_STEPS_REMEMBERED = 20
STRANDED_SECONDS = 3.0
"""For a rank to leave a damaged team, in a job whose kernels may wait for a lost teammate."""


def stop_seconds(hang_timeout: float) -> float:
    """Longer than the rank monitor takes, so that a frozen rank is blamed and not respawned."""
    return 2 * hang_timeout + 5


class Watchdog:
    def __init__(self, hang_timeout: float, clock: Callable[[], float]) -> None:
        self._hang_timeout, self._clock = hang_timeout, clock
        self.collective_timeout = 0.0
        self._first_step: float | None = None
        self._later_steps: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._least_for_a_step = 0.0
        self._allow(STARTUP_SECONDS)

    def _allow(self, seconds: float) -> None:
        self.last_progress, self._allowance = self._clock(), seconds

    def expired(self) -> bool:
        return self._clock() - self.last_progress > self._allowance

    def launching(self) -> None:
        self._allow(STARTUP_SECONDS)

    def starting_processes(self) -> None:
        self._allow(RESPAWN_SECONDS)

    def stopping(self, may_halt: bool) -> None:
        """A team that halts may first have to end its step."""
        slowest = max(self._later_steps, default=self._first_step or 0.0)
        self._allow(stop_seconds(self._hang_timeout) + 2 * may_halt * slowest)

    def generation_began(self, collective_timeout: float, is_recovery: bool) -> None:
        self.collective_timeout, self._first_step = collective_timeout, None
        self._later_steps.clear()
        self._allow(collective_timeout if is_recovery else self._between_steps())

    def _between_steps(self) -> float:
        return max(BETWEEN_STEPS_SECONDS, self.collective_timeout)

    def _for_a_step(self) -> float:
        """The first step of a layout may compile kernels, so it says little of the later ones."""
        if self._first_step is None:
            return self.collective_timeout
        usual = SLOW_STEP_FACTOR * max(self._later_steps) if self._later_steps else self._first_step
        return max(stop_seconds(self._hang_timeout) + usual, self._least_for_a_step)

    def step_started(self) -> None:
        self._allow(self._for_a_step())

    def step_ended(self) -> None:
        if self._first_step is None:
            self._first_step = self._clock() - self.last_progress
        else:
            self._later_steps.append(self._clock() - self.last_progress)
        self._allow(self._between_steps())

    def renew(self) -> None:
        self.last_progress = self._clock()

    def rank_answered(self) -> None:
        """Ranks that one stall has held up do not all wake in the same moment."""
        waited = self._clock() - self.last_progress
        self._allowance = max(self._allowance, waited + 2 * self._hang_timeout)

    def false_alarm(self, seconds: float) -> None:
        """A step has stood still for so long, with no rank at fault. It may do so each time."""
        self._least_for_a_step = min(max(self._least_for_a_step, seconds), self.collective_timeout)
