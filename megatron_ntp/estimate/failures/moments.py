"""The times in a trace: days from its start, Unix times, or dates."""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from dateutil.parser import parse

from megatron_ntp.estimate.config.inputs import Entry
from megatron_ntp.units import DAY

MOST_DAYS = 10_000
_UNIX_SECONDS = 1e8, 1e10
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d*([eE][-+]?\d+)?")
_IN_DAYS = "in days"


class Moment(NamedTuple):
    days: float
    scale: str
    """Moments on different scales cannot be compared."""


@lru_cache(maxsize=2**16)
def _readings(text: str) -> tuple[datetime, datetime]:
    """With opposite guesses. If they differ, the text leaves something open."""
    with warnings.catch_warnings(action="error"):  # for a time zone that it would drop
        return (
            parse(text, default=datetime(2001, 1, 1)),
            parse(text, default=datetime(2004, 3, 2), dayfirst=not text[:4].isdecimal()),
        )


def _read_date(entry: Entry) -> datetime:
    text = entry.text()
    try:
        date, other = _readings(text)
    except (ValueError, OverflowError):
        raise entry.error(f"{text!r} is not a date, nor a number of days") from None
    except Warning:
        raise entry.error(f"{text!r} needs its time zone as an offset, like +01:00") from None
    if date != other:
        raise entry.error(f"{text!r} is ambiguous; write it with the year first, like 2026-03-04")
    return date


def read_moment(entry: Entry) -> Moment:
    text = entry.text()
    if not _NUMBER.fullmatch(text):
        date = _read_date(entry)
        scale = "in a known time zone" if date.tzinfo else "without a time zone"
        return Moment(date.replace(tzinfo=date.tzinfo or UTC).timestamp() / DAY, scale)
    if 0 <= (number := entry.number()) <= MOST_DAYS:
        return Moment(number, _IN_DAYS)
    for seconds in (number, number / 1e3, number / 1e6, number / 1e9):
        if _UNIX_SECONDS[0] <= seconds < _UNIX_SECONDS[1]:
            return Moment(seconds / DAY, "in a known time zone")
    raise entry.error(f"must be in days from 0 to {MOST_DAYS:,}, or a Unix time, not {text}")


def days_from_start(entries: Sequence[Entry]) -> list[float]:
    """Dates count from the earliest, to a millisecond, so that their spelling changes nothing."""
    moments = list(map(read_moment, entries))
    if not moments:
        return []
    scale, start = moments[0].scale, min(moment.days for moment in moments)
    for entry, moment in zip(entries, moments, strict=True):
        if moment.scale != scale:
            raise entry.error(f"{entry.value} is {moment.scale}, but the first is {scale}")
        if moment.days - start > MOST_DAYS:
            raise entry.error(f"{entry.value} is over {MOST_DAYS:,} days after the earliest")
    if scale == _IN_DAYS:
        return [moment.days for moment in moments]
    return [round((moment.days - start) * DAY, 3) / DAY for moment in moments]
