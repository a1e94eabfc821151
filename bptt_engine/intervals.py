"""The time between steps, as people write it and as clocks hold it."""

import re
from functools import lru_cache
from typing import NamedTuple

MILLISECOND = 1_000
SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY

# How an interval is counted. Clocks store these numbers, so they never change.
UNKNOWN, MICROSECONDS, DAYS, BUSINESS_DAYS, MONTHS = range(5)


class Interval(NamedTuple):
    unit: int
    size: int

    def __str__(self) -> str:
        for spellings, (unit, size) in reversed(_UNITS.items()):
            if unit == self.unit and self.size % size == 0:
                return f"{self.size // size}{spellings[0]}"
        return "unknown"


_UNITS = {
    ("us",): Interval(MICROSECONDS, 1),
    ("ms",): Interval(MICROSECONDS, MILLISECOND),
    ("s", "sec", "second"): Interval(MICROSECONDS, SECOND),
    ("m", "min", "minute"): Interval(MICROSECONDS, MINUTE),
    ("h", "hr", "hour"): Interval(MICROSECONDS, HOUR),
    ("d", "day"): Interval(DAYS, 1),
    ("w", "week"): Interval(DAYS, 7),
    ("bd", "b", "business day"): Interval(BUSINESS_DAYS, 1),
    ("mo", "month"): Interval(MONTHS, 1),
    ("q", "quarter"): Interval(MONTHS, 3),
    ("y", "year"): Interval(MONTHS, 12),
}
_BY_SPELLING = {spelling: interval for spellings, interval in _UNITS.items() for spelling in spellings}
_LONGEST = {MICROSECONDS: 3660 * DAY, DAYS: 3660, BUSINESS_DAYS: 1, MONTHS: 120}


@lru_cache(maxsize=1024)
def parse_interval(text: str) -> Interval:
    """Read a spelling such as `15m`, `2 hours` or `1mo`."""
    match = re.fullmatch(r"([0-9]{0,12}) *([A-Za-z ]+)", text.strip())
    count, word = match.groups() if match else ("", "")
    if word in ("M", "MS"):
        raise ValueError(f"{text!r} means months to some and less to others: write 'mo', 'm' or 'ms'")
    base = _BY_SPELLING.get(word.lower()) or _BY_SPELLING.get(word.lower().removesuffix("s"))
    if base is None:
        raise ValueError(f"{text!r} is not an interval: write one such as 30s, 15m, 1h, 1d, 1bd, 1w, 1mo, or 'event'")
    size = base.size * int(count or 1)
    if not 0 < size <= _LONGEST[base.unit]:
        raise ValueError(f"{text!r} is out of range: use more than zero, and at most ten years or one business day")
    return Interval(base.unit, size)
