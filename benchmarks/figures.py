"""Ratios with their spread, and the table that shows them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any


def ratios(ours: Iterable[float], theirs: Iterable[float]) -> list[float]:
    """Pair by pair: the two of a pair ran next to each other, so drift cancels."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


@dataclass(frozen=True)
class Row:
    what: str
    values: Sequence[float]
    at_most: float | None = None
    kind: str = "measured"
    beside: str = ""
    at_least: float | None = None

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f">= {self.at_least:.4g}"
        return "" if self.at_most is None else f"<= {self.at_most:.4g}"

    def _meets(self, value: float) -> bool:
        return value <= self.at_most if self.at_least is None else value >= self.at_least

    @property
    def verdict(self) -> str:
        """By the median, and in doubt if some repeat fell on the other side."""
        if not self.target:
            return ""
        is_met = self._meets(median(self.values))
        agree = all(self._meets(value) == is_met for value in self.values)
        return ("met" if is_met else "missed") + ("" if agree else "?")

    def cells(self) -> list[str]:
        values = self.values
        spread = f"{min(values):.3f} to {max(values):.3f} ({len(values)})" if values[1:] else ""
        middle = f"{median(values):.3f}" if values else ""
        return [self.what, middle, spread, self.target, self.verdict, self.kind, self.beside]


@dataclass
class Result:
    """What a section found."""

    title: str
    rows: list[Row] = field(default_factory=list)
    raw: dict[str, Any] = field(default_factory=dict)


def table(results: Iterable[Result]) -> str:
    """In Markdown, aligned so that it also reads in a terminal."""
    header = ["what", "median", "range (n)", "target", "verdict", "kind", "beside it"]
    results = list(results)
    cells = [header, *(row.cells() for result in results for row in result.rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header) - 1)] + [0]

    def line(row: Sequence[str]) -> str:
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        return f"| {' | '.join(padded)} |"

    lines = [line(header), line(["-" * max(width, 3) for width in widths])]
    for result in results:
        lines += [f"| **{result.title}** |", *(line(row.cells()) for row in result.rows)]
    return "\n".join(lines)
