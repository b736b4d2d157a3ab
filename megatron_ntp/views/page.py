"""Self-contained HTML pages with SVG charts. They hold no script, and all text is escaped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from megatron_ntp.errors import UserError
from megatron_ntp.views.tables import Table, printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00")
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 130, 24, 14, 44
_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;color:#1c1c1c;max-width:920px;margin:2em auto}
body{padding:0 1em}
h1{font-size:1.5em}h2{font-size:1.1em;margin:1.8em 0 .4em}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}
td,th{padding:.25em .8em;border-bottom:1px solid #ddd;text-align:right}
td.number,td:first-child{white-space:nowrap}td.text{overflow-wrap:anywhere}
.text{text-align:left}svg{width:100%;height:auto}svg text{font-size:13px}
.key{margin-right:1.2em;white-space:nowrap}
"""


def _text(value: object) -> str:
    return escape(printable(value))


def paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def table(rows: Table, text_columns: int = 1) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return "".join(
            f'<{tag} class="{"text" if i < text_columns else "number"}">{_text(cell)}</{tag}>'
            for i, cell in enumerate(cells)
        )

    body = "".join(f"<tr>{row(cells, 'td')}</tr>" for cells in rows[1:])
    return f"<table><tr>{row(rows[0], 'th')}</tr>{body}</table>"


def legend(colours: Mapping[str, str]) -> str:
    keys = (
        f'<span class="key"><span style="color:{colour}">&#9632;</span> {_text(name)}</span>'
        for name, colour in colours.items()
    )
    return f"<p>{''.join(keys)}</p>"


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


class Chart:
    """Marks in the units of its axes. A y axis with no label gets no ticks."""

    def __init__(self, x: Axis, y: Axis, height: int = 240) -> None:
        self._x_axis, self._y_axis, self._height = x, y, height
        self._marks: list[str] = []
        for tick in x.ticks():
            self.line([(tick, y.low), (tick, y.high)], "#e6e6e6")
            self._label(self._x(tick), _TOP + height + 17, f"{tick:g}", "middle")
        for tick in y.ticks() if y.label else ():
            self.line([(x.low, tick), (x.high, tick)], "#e6e6e6")
            self.row_label(tick, f"{tick:g}")
        self._label((_LEFT + _WIDTH) / 2, _TOP + height + 37, x.label, "middle")
        self._label(0, _TOP + height / 2, y.label, "start")

    def _x(self, x: float) -> float:
        return round(_LEFT + self._x_axis.fraction(x) * (_WIDTH - _LEFT - _RIGHT), 1)

    def _y(self, y: float) -> float:
        return round(_TOP + (1 - self._y_axis.fraction(y)) * self._height, 1)

    def _label(self, x: float, y: float, text: str, anchor: str) -> None:
        self._marks.append(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{_text(text)}</text>')

    def row_label(self, y: float, text: str) -> None:
        self._label(_LEFT - 8, self._y(y) + 4, text, "end")

    def line(self, points: Iterable[tuple[float, float]], colour: str, tip: str = "") -> None:
        path = " ".join(f"{self._x(x)},{self._y(y)}" for x, y in points)
        self._marks.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5">'
            f"<title>{_text(tip)}</title></polyline>"
        )

    def box(self, x: Sequence[float], y: Sequence[float], colour: str, tip: str) -> None:
        left, top = self._x(x[0]), self._y(y[1])
        width, height = max(1, self._x(x[1]) - left), max(1, self._y(y[0]) - top)
        self._marks.append(
            f'<rect x="{left}" y="{top}" width="{width:.1f}" height="{height:.1f}" '
            f'fill="{colour}"><title>{_text(tip)}</title></rect>'
        )

    def svg(self) -> str:
        size = f"0 0 {_WIDTH} {_TOP + self._height + _BOTTOM}"
        return f'<svg viewBox="{size}" role="img">{"".join(self._marks)}</svg>'


def write_page(path: Path, title: str, intro: str, sections: Mapping[str, str]) -> None:
    """`sections` maps each heading to markup made by this module."""
    body = "\n".join(f"<h2>{_text(heading)}</h2>{markup}" for heading, markup in sections.items())
    page = (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>{_text(title)}</title><style>{_STYLE}</style>\n"
        f"<h1>{_text(title)}</h1>{paragraph(intro)}\n{body}\n</html>\n"
    )
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
