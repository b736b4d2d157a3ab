"""The charts of a finished or running job."""

import numpy as np

from megatron_ntp.events.run_log import RunLog
from megatron_ntp.views.chart import COLOURS, Axis, Chart, envelope
from megatron_ntp.views.tables import time_unit

_LABELLED_ROWS = 32
_WHOLE, _DROPPED, _FAULT = "#cfe5d9", "#444444", "#d55e00"


class RunCharts:
    def __init__(self, log: RunLog) -> None:
        self._log, self._start = log, log.ledger.started or 0.0
        unit, self._unit = time_unit(log.ledger.wall_seconds)
        self._axis = Axis(f"time since launch ({unit})", 0, log.ledger.wall_seconds / self._unit)

    def _x(self, time: float) -> float:
        return (time - self._start) / self._unit

    def loss(self) -> Chart | None:
        """By step. Of one that has been run again, the last loss counts."""
        steps, last = np.unique(np.array(self._log.iterations)[::-1], return_index=True)
        losses = np.array(self._log.losses)[::-1][last]
        finite = np.isfinite(losses)
        if not finite.any():
            return None
        low, high = losses[finite].min(), losses[finite].max()
        chart = Chart(Axis("step", steps[0] - 1, steps[-1] + 1), Axis("loss", low, high))
        for fault in self._log.faults:
            x = min(max(fault.iteration, steps[0]), steps[-1] + 1)
            chart.line([(x, low), (x, high)], _FAULT, f"ranks {fault.ranks}: {fault.cause}")
        curve = envelope(steps[finite], losses[finite])
        chart.line(curve, COLOURS[0], "loss")
        chart.legend = {"loss": COLOURS[0], "fault": _FAULT}
        return chart

    def _spans(self) -> list[tuple[int, int, float, float]]:
        """Group, degree, start and end of each stretch that a group spent below full degree."""
        tp, spans = self._log.ledger.tp, []
        since: dict[tuple[int, int], float] = {}
        for change in self._log.layouts:
            degraded = {(group, size) for group, size in enumerate(change.tp_sizes) if size < tp}
            spans += [(*key, since.pop(key), change.time) for key in sorted(set(since) - degraded)]
            since |= dict.fromkeys(degraded - set(since), change.time)
        return spans + [(*key, start, self._log.ledger.latest) for key, start in since.items()]

    def degrees(self) -> Chart | None:
        tp, groups = self._log.ledger.tp, max(len(c.tp_sizes) for c in self._log.layouts)
        if not groups:
            return None
        chart = Chart(self._axis, Axis("", -groups, 0), min(24 * groups, 640))
        gap = 0.06 if groups <= _LABELLED_ROWS else 0
        for group in range(0, groups, -(-groups // _LABELLED_ROWS)):
            chart.row_label(-group - 0.5, f"group {group}")
        rows = [(-g - 1 + gap, -g - gap) for g in range(groups)] if gap else [(-groups, 0)]
        for row in rows:
            chart.box((0, self._axis.high), row, _WHOLE, f"TP{tp}")
        spans, colours = self._spans(), {f"TP{tp}": _WHOLE}
        for size in sorted({span[1] for span in spans}, reverse=True):
            shade = f"hsl({45 - 9 * min(tp - size - 1, 5)},90%,{58 - 5 * min(tp - size - 1, 5)}%)"
            colours[f"TP{size}" if size else "dropped"] = shade if size else _DROPPED
        for group, size, start, end in spans:
            name = f"TP{size}" if size else "dropped"
            row = (-group - 1 + gap, -group - gap)
            chart.box((self._x(start), self._x(end)), row, colours[name], f"group {group}: {name}")
        chart.legend = colours
        return chart
