"""One GPU's power limit: raised on request, lowered when the GPU objects, and put back."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megatron_ntp.power.records import Record
from megatron_ntp.power.service import PowerService, Reading, read
from megatron_ntp.protocol.messages import GpuPower

BACK_OFF = 0.05
"""The share of the normal limit that each look at a throttled GPU takes away."""
COOL_LOOKS = 60
"""Looks without throttling, after which one such step is given back."""
_LOCK_SECONDS = 2.0  # another guardian may be putting back what an earlier launch left

NO_HEADROOM = "no headroom, as a GPU's limit is its maximum already"
NOT_ENFORCED = "a GPU enforces a lower limit than the one set"
THROTTLED = "backing off, as a GPU is thermally throttled"
OVERRULED = "someone else has changed a GPU's limit"


def explain(error: Exception) -> str:
    what = "no permission to set" if isinstance(error, PermissionError) else "cannot manage"
    return f"{what} power limits ({str(error) or type(error).__name__})"


class Limit:
    """No method raises: a failure ends the boost, and becomes the `cause` in `report`."""

    def __init__(self, gpu: str, connect: Callable[[], PowerService]) -> None:
        self.gpu, self._connect = gpu, connect
        self._record: Record | None = None
        self._reading: Reading | None = None
        self._normal = self._ceiling = 0.0
        self._cause: str | None = None
        self._cool_looks = 0
        self._has_permission = False
        self.is_raised = False

    def report(self, rank: int) -> GpuPower:
        if not (now := self._reading):
            return GpuPower(rank, self._cause)
        return GpuPower(rank, self._cause, now.limit, now.enforced, self._normal, self._ceiling)

    def start_afresh(self) -> None:
        """Before each layout: take the limit as it is now for normal, and forget back-offs."""
        with self._guarded():
            self._record = self._record or Record(self.gpu, _LOCK_SECONDS)
            now = self._put_back()
            self._normal, self._ceiling, self._cause = now.limit, now.maximum, None
            if now.maximum <= now.limit:
                self._cap(now.limit, NO_HEADROOM)
            elif now.enforced < now.limit:
                self._cap(now.limit, NOT_ENFORCED)
            elif not self._has_permission:
                # Changes nothing, but a refusal comes at launch and not at the first fault.
                self._connect().set_limit(self.gpu, now.limit)
                self._has_permission = True

    def move_to(self, watts: float) -> None:
        """As near to `watts` as the GPU's range allows. Zero means its normal limit."""
        with self._guarded():
            # Whole watts, rounded down so that the budget holds.
            watts = math.floor(min(watts, self._ceiling) + 1e-6)
            if watts <= self._normal:
                if self.is_raised:
                    self._put_back()
            elif self._reading and watts != self._reading.limit and self._is_undisturbed():
                self._raise(watts)

    def look(self) -> None:
        """Call this at intervals, each long enough for the last change to have taken effect."""
        if not (self.is_raised or self._cause == THROTTLED):
            return
        with self._guarded():
            if self._ceiling <= self._normal and self.is_raised:
                self._put_back()  # an earlier attempt failed
            elif self._is_undisturbed():
                self._heed_gpu()

    def _heed_gpu(self) -> None:
        now = self._reading
        assert now
        step = BACK_OFF * self._normal
        self._cool_looks = 0 if now.throttled else self._cool_looks + 1
        if now.enforced < now.limit:
            self._cap(now.enforced, NOT_ENFORCED)
        elif now.throttled:
            self._cap(now.limit - step, THROTTLED)
        elif self._cause == THROTTLED and self._cool_looks >= COOL_LOOKS:
            self._cool_looks, self._ceiling = 0, min(self._ceiling + step, now.maximum)
            self._cause = THROTTLED if self._ceiling < now.maximum else None
        if now.limit > self._ceiling:
            self.move_to(self._ceiling)

    def _cap(self, watts: float, cause: str) -> None:
        self._ceiling, self._cause = max(watts, self._normal), cause

    def _read(self) -> Reading:
        self._reading = read(self._connect(), self.gpu)
        return self._reading

    def _is_undisturbed(self) -> bool:
        """A limit that the site sets while the job runs stands, and is the new normal."""
        before = self._reading
        assert before
        if self._read().limit == before.limit:
            return True
        self._normal = self._put_back().limit
        self._cap(self._normal, OVERRULED)
        return False

    def _raise(self, watts: float) -> None:
        assert self._record and self._reading
        # The note comes first, and covers a death on either side of the change.
        self._record.write(self._normal, [self._reading.limit, watts])
        self.is_raised = True
        self._connect().set_limit(self.gpu, watts)
        self._record.write(self._normal, [self._read().limit])  # a service may have rounded it

    def _put_back(self) -> Reading:
        assert self._record
        self._record.put_back(self._connect())
        self.is_raised = False
        return self._read()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a site's service can raise anything
            self._cap(self._normal, explain(error))
