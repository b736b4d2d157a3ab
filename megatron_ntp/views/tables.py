"""Tables and figures for the terminal."""

from collections.abc import Sequence

from megatron_ntp.units import DAY, HOUR

type Table = Sequence[Sequence[object]]
"""A row of headings, then the rows."""


def printable(text: object) -> str:
    """Text from a log must not drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def render(table: Table, text_columns: int = 1) -> str:
    """The first `text_columns` are aligned left and the rest, which are numbers, right."""
    rows = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i < text_columns else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def time_unit(seconds: float) -> tuple[str, float]:
    for unit, size in (("days", DAY), ("h", HOUR), ("min", 60)):
        if seconds >= 3 * size:
            return unit, size
    return "s", 1


def duration(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{round(seconds, 4):.3g} s" if seconds < 10 else f"{seconds / size:.1f} {unit}"
