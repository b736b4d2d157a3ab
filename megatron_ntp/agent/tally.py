"""Keeps the coordinator's load per step at one message from each agent, whatever its ranks."""

from collections import Counter

from megatron_ntp.protocol.messages import Mirrored


class SnapshotTally:
    def __init__(self) -> None:
        self._reports: Counter[tuple[int, int]] = Counter()

    def completes(self, report: Mirrored) -> bool:
        """Count a rank's report. True for the last of the agent's, which is the one to forward."""
        self._reports[key := (report.generation, report.iteration)] += 1
        if self._reports[key] < report.count:
            return False
        del self._reports[key]
        return True
