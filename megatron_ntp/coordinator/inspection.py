"""Gathers each step's readings, and holds back what would make that step count until it has all."""

from collections import defaultdict

from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator.outliers import Outliers
from megatron_ntp.coordinator.stragglers import LONGEST_PATIENCE, Stragglers
from megatron_ntp.layout.placement import Layout
from megatron_ntp.protocol import messages as m

type Claim = m.Mirrored | m.MayPublish | m.Finished


class Inspection:
    """For one generation."""

    def __init__(self, config: NtpConfig, layout: Layout) -> None:
        self.outliers = Outliers(layout)
        patience = min(config.hang_timeout / 2, LONGEST_PATIENCE)
        self.stragglers = Stragglers(layout, patience)
        self._healthy, self._active = len(layout.healthy_ranks), len(layout.active_ranks)
        self._open: defaultdict[int, dict[int, m.Reading]] = defaultdict(dict)
        self._held: list[Claim] = []

    def add(self, report: m.Measured, with_degraded: bool) -> dict[int, m.Reading] | None:
        """All the step's readings, if these complete them."""
        readings = self._open[report.iteration]
        readings.update((each.rank, each) for each in report.readings)
        is_whole = len(readings) >= (self._active if with_degraded else self._healthy)
        return self._open.pop(report.iteration) if is_whole else None

    def holds(self, claim: Claim) -> bool:
        """A healthy rank sends a step's reading before any claim that rests on that step."""
        if is_held := any(iteration <= claim.iteration for iteration in self._open):
            self._held.append(claim)
        return is_held

    def release(self) -> list[Claim]:
        held, self._held = self._held, []
        return held
