"""A stream's clock: its grid of times, and the arithmetic between a time and its index on that grid."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from bptt_engine.intervals import BUSINESS_DAYS, DAY, DAYS, MICROSECONDS, MONTHS, SECOND, WEEK
from bptt_engine.jit import kernel, per_row

FIRST_MONDAY = 4 * DAY
MONTH_END = 31
_ZONE_WEEKS = range(-3653, 6783)
"""From 1900 to 2100."""

Clock = Any
"""One record of an array of `CLOCK`."""
Zone = np.ndarray
"""(2, changes) int64 microseconds: when each offset from UTC begins, and that offset."""


@lru_cache(maxsize=128)
def zone_table(timezone: str) -> Zone:
    zone, epoch, week = ZoneInfo(timezone), datetime(1970, 1, 1, tzinfo=UTC), WEEK // SECOND

    def offset(second: int) -> int:
        return ((epoch + timedelta(seconds=second)).astimezone(zone).utcoffset() or timedelta()) // timedelta.resolution

    # zoneinfo does not list its transitions, so look at each week and bisect.
    weeks = [number * week for number in _ZONE_WEEKS]
    changes = [(np.iinfo(np.int64).min, offset(weeks[0]))]
    for after in weeks if zone.utcoffset(None) is None else ():
        if offset(after) != changes[-1][1]:
            before = after - week
            while after - before > 1:
                middle = (before + after) // 2
                before, after = (middle, after) if offset(middle) == changes[-1][1] else (before, middle)
            changes.append((after * SECOND, offset(after)))
    return np.array(changes, dtype=np.int64).T.copy()


@per_row
def offset_at(zone: Zone, time: int) -> int:
    low, high = 0, zone.shape[1]
    while high - low > 1:
        middle = (low + high) // 2
        if zone[0, middle] <= time:
            low = middle
        else:
            high = middle
    return zone[1, low]


@kernel
def month_start(month: int) -> int:
    """The first day of a month, both counted from January 1970."""
    # Years that begin in March keep the leap day at their end.
    year, since_march = divmod(month - 2 + 1970 * 12, 12)
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * since_march + 2) // 5 - 719_468


@kernel
def month_of(day: int) -> int:
    month = day * 4800 // 146_097 + 1
    while month_start(month) > day:
        month -= 1
    return month


@kernel
def business_day_of(day: int) -> int:
    """Weekdays since the first Monday of 1970. A weekend belongs to its Friday."""
    week, weekday = divmod(day - FIRST_MONDAY // DAY, 7)
    return 5 * week + min(weekday, 4)


@per_row
def is_day_off(clock: Clock, zone: Zone, time: int) -> bool:
    """Whether a time lies in a weekend, on a grid of weekdays."""
    return clock.unit == BUSINESS_DAYS and (time + offset_at(zone, time) - FIRST_MONDAY) // DAY % 7 >= 5


@per_row
def _wall_time(clock: Clock, index: int) -> int:
    day, time_of_day = divmod(clock.origin, DAY)
    if clock.unit == DAYS:
        day += index * clock.size
    elif clock.unit == BUSINESS_DAYS:
        week, weekday = divmod(business_day_of(day) + index, 5)
        day = FIRST_MONDAY // DAY + 7 * week + weekday
    elif clock.unit == MONTHS:
        month = month_of(day) + index * clock.size
        day = min(month_start(month) + clock.month_day, month_start(month + 1)) - 1
    return day * DAY + time_of_day


@kernel
def time_at(clock: Clock, zone: Zone, index: int) -> int:
    if clock.unit == MICROSECONDS:
        return clock.origin + index * clock.size
    wall = _wall_time(clock, index)
    before, after = wall - offset_at(zone, wall - DAY), wall - offset_at(zone, wall + DAY)
    # Where clocks skip this wall time, neither reading is right, and the old offset gives the first that exists.
    return after if before + offset_at(zone, before) != wall and after + offset_at(zone, after) == wall else before


@per_row
def index_at(clock: Clock, zone: Zone, time: int, floor: bool) -> int:
    """The index nearest to a time or, with `floor`, the last one not after it."""
    if clock.unit == MICROSECONDS:
        return (time - clock.origin + (0 if floor else clock.size // 2)) // clock.size
    wall = time + offset_at(zone, time)
    if clock.unit == MONTHS:
        index = (month_of(wall // DAY) - month_of(clock.origin // DAY)) // clock.size
        if _wall_time(clock, index) > wall:
            index -= 1
        if not floor and _wall_time(clock, index + 1) - wall <= wall - _wall_time(clock, index):
            index += 1
        return index
    length = clock.size * DAY
    index = (wall - clock.origin + (0 if floor else length // 2)) // length
    if clock.unit == BUSINESS_DAYS:
        return business_day_of(clock.origin // DAY + index) - business_day_of(clock.origin // DAY)
    return index


@kernel
def times_at(clock: Clock, zone: Zone, indexes: np.ndarray) -> np.ndarray:
    times = np.empty_like(indexes)
    for position in range(len(indexes)):
        times[position] = time_at(clock, zone, indexes[position])
    return times
