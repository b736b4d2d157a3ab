"""Rewrites the tables in docs/features.md from the table of features."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from megatron_ntp.features.rows import Equivalent, Off, Same, Supported, Unsupported
from megatron_ntp.features.supported import SUPPORTED
from megatron_ntp.features.unsupported import UNSUPPORTED

PAGE = Path(__file__).parents[1] / "docs/features.md"


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |\n" for cells in (heads, *rows))
    return "".join([head, "|---" * len(heads) + "|\n", *body])


def _flags(row: Supported) -> str:
    return ", ".join(f"`--{pattern}`" for pattern in row.flags.split()) or "the default on a GPU"


def _degraded(row: Supported) -> str:
    if row.is_done_by_ntp:
        return f"NTP turns these off, as it {row.is_done_by_ntp}"
    match row.degraded:
        case Same():
            return "does the same"
        case Off():
            return "turns it off"
        case Equivalent(how):
            return how


def _refused_flags(row: Unsupported) -> str:
    def shown(pattern: str) -> str:
        if refused := row.only.get(pattern):
            return f"`--{pattern}` ({', '.join(f'`{value}`' for value in refused)})"
        allowed = " or ".join(f"`{value}`" for value in row.unless.get(pattern, ()))
        return f"`--{pattern}`" + (f" (unless {allowed})" if allowed else "")

    return ", ".join([*map(shown, row.flags.split()), *(f"`{f}`" for f in row.fields.split())])


def tables() -> dict[str, str]:
    return {
        "supported": _table(
            ["feature", "flags", "a degraded replica", "tested"],
            ([row.name, _flags(row), _degraded(row), row.tested] for row in SUPPORTED),
        ),
        "resets": _table(
            ["feature", "what is cleared"],
            ([row.name, row.reset.what] for row in SUPPORTED if row.reset),
        ),
        "refused": _table(
            ["feature", "why", "flags"],
            ([row.name, row.reason, _refused_flags(row)] for row in UNSUPPORTED),
        ),
        "limits": _table(
            ["case", "flag that is named", "why"],
            ([it.when, f"`{it.flag}`", it.reason] for row in SUPPORTED for it in row.limits),
        ),
    }


def refreshed(page: str) -> str:
    for name, table in tables().items():
        start, end = f"<!-- generated: {name} -->\n", "<!-- end -->"
        if not (old := re.search(f"{start}(.*?){end}", page, re.DOTALL)):
            raise ValueError(f"the page has no {start.strip()} followed by {end}")
        page = f"{page[: old.start(1)]}\n{table}\n{page[old.end(1) :]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
