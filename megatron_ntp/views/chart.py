"""The geometry of a chart, in pixels. `templates/parts.html` draws it as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

type Point = tuple[float, float]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7a5195", "#666666")
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 130, 24, 14, 44
_POINTS = 800


def envelope(x: np.ndarray, y: np.ndarray) -> list[Point]:
    """Each pixel's lowest and highest point, so that a long curve keeps its spikes."""
    pieces = np.array_split(np.arange(len(y)), min(_POINTS, len(y)))
    kept = sorted({i for piece in pieces for i in piece[[y[piece].argmin(), y[piece].argmax()]]})
    return list(zip(x[kept].tolist(), y[kept].tolist(), strict=True))


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float

    def fraction(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5

    def ticks(self) -> list[float]:
        if self.high <= self.low:
            return [self.low]
        rough = (self.high - self.low) / 6
        magnitude = 10 ** math.floor(math.log10(rough))
        step = next(m * magnitude for m in (1, 2, 5, 10) if m * magnitude >= rough)
        first, last = math.ceil(self.low / step), math.floor(self.high / step)
        return [i * step for i in range(first, last + 1)]


class Line(NamedTuple):
    points: list[Point]
    colour: str
    tip: str


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str
    tip: str


class Label(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str


class Chart:
    """Takes marks in the units of its axes. A y axis with no label gets no ticks."""

    def __init__(self, x: Axis, y: Axis, height: int = 240) -> None:
        self._x_axis, self._y_axis, self._height = x, y, height
        self.size = _WIDTH, _TOP + height + _BOTTOM
        self.grid: list[list[Point]] = []
        self.boxes: list[Rectangle] = []
        self.lines: list[Line] = []
        self.labels = [
            Label((_LEFT + _WIDTH) / 2, _TOP + height + 37, x.label, "middle"),
            Label(0, _TOP + height / 2, y.label, "start"),
        ]
        self.legend: dict[str, str] = {}
        """From name to colour."""
        for tick in x.ticks():
            self.grid.append(self._pixels([(tick, y.low), (tick, y.high)]))
            self.labels.append(Label(self._x(tick), _TOP + height + 17, f"{tick:g}", "middle"))
        for tick in y.ticks() if y.label else ():
            self.grid.append(self._pixels([(x.low, tick), (x.high, tick)]))
            self.row_label(tick, f"{tick:g}")

    def _x(self, x: float) -> float:
        return round(_LEFT + self._x_axis.fraction(x) * (_WIDTH - _LEFT - _RIGHT), 1)

    def _y(self, y: float) -> float:
        return round(_TOP + (1 - self._y_axis.fraction(y)) * self._height, 1)

    def _pixels(self, points: Iterable[Point]) -> list[Point]:
        return [(self._x(x), self._y(y)) for x, y in points]

    def row_label(self, y: float, text: str) -> None:
        self.labels.append(Label(_LEFT - 8, self._y(y) + 4, text, "end"))

    def line(self, points: Iterable[Point], colour: str, tip: str) -> None:
        self.lines.append(Line(self._pixels(points), colour, tip))

    def box(self, x: Sequence[float], y: Sequence[float], colour: str, tip: str) -> None:
        left, top = self._x(x[0]), self._y(y[1])
        width, height = max(1, self._x(x[1]) - left), max(1, self._y(y[0]) - top)
        self.boxes.append(Rectangle(left, top, round(width, 1), round(height, 1), colour, tip))
