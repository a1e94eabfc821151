"""Dates that recur: which earlier days are like a given one, and how they stood out from the weeks around them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features.history import Lane, middle_of, value_at
from bptt_engine.intervals import BUSINESS_DAYS, DAY, DAYS, MICROSECONDS
from bptt_engine.jit import inlined, inner_per_row
from bptt_engine.timeline.clock import FIRST_MONDAY, month_of, month_start

DAY_OF_MONTH, DATE, NTH_WEEKDAY, NTH_LAST_WEEKDAY, SAME_HOLIDAY, ANY_HOLIDAY, KINDS = range(7)
"""Ways in which two days can be alike."""
MOST_DAYS = 10
"""Earlier days that are looked at, of each kind."""
MONTH_END_DAYS = 3
"""So many last days of a month are counted from its end."""
WEEKS_A_MONTH, WEEKS_A_YEAR = 4, 51
"""The least that lie between like days."""
HOLIDAY_YEARS = range(1970, 2100)
NO_HOLIDAYS = np.zeros(0, np.uint8)

_FIRST_MONDAY = FIRST_MONDAY // DAY


class Effect(NamedTuple):
    """How far some like days lay from their usual values."""

    size: float
    scatter: float
    days: int


@lru_cache(maxsize=64)
def holiday_table(region: str | None) -> np.ndarray:
    """`History.holidays` for a country or region, such as `US` or `DE-BY`."""
    if region is None:
        return NO_HOLIDAYS
    import holidays  # It takes a while, and few models need it.

    country, _, subdivision = region.partition("-")
    named = holidays.country_holidays(country, subdiv=subdivision or None, years=HOLIDAY_YEARS, language="en_US")
    numbers = {name: 1 + number % 255 for number, name in enumerate(sorted(set(named.values())))}
    table = np.zeros(366 * len(HOLIDAY_YEARS), np.uint8)
    table[np.array(list(named), "datetime64[D]").astype(np.int64)] = [numbers[name] for name in named.values()]
    return table


@inlined
def steps_a_day(lane: Lane) -> int:
    """Zero where steps have no date of their own."""
    if lane.unit == MICROSECONDS:
        return DAY // lane.size if DAY % lane.size == 0 else 0
    return int(lane.size == 1 and (lane.unit == DAYS or lane.unit == BUSINESS_DAYS))


@inlined
def steps_a_week(lane: Lane) -> int:
    return 5 if lane.unit == BUSINESS_DAYS else 7 * steps_a_day(lane)


@inlined
def day_of(lane: Lane, wall_step: int) -> int:
    """Days since 1970, of a step that has the zone's offset added."""
    days = (lane.phase + wall_step) // steps_a_day(lane)
    return _FIRST_MONDAY + (days // 5 * 7 + days % 5 if lane.unit == BUSINESS_DAYS else days)


@inlined
def holiday_on(holidays: np.ndarray, day: int) -> int:
    return int(holidays[day]) if 0 <= day < len(holidays) else 0


@inlined
def _steps_between(lane: Lane, earlier: int, day: int) -> int:
    """Zero if the earlier day has no step."""
    if lane.unit != BUSINESS_DAYS:
        return (day - earlier) * steps_a_day(lane)
    earlier, day = earlier - _FIRST_MONDAY, day - _FIRST_MONDAY
    return 5 * (day // 7 - earlier // 7) + day % 7 - earlier % 7 if earlier % 7 < 5 else 0


@inlined
def _like_day(kind: int, day: int, month: int, back: int) -> int:
    """The day of this kind `back` months or years earlier."""
    after_first, before_next = day - month_start(month), month_start(month + 1) - day
    then = month - (back if kind == DAY_OF_MONTH else 12 * back)
    first, following = month_start(then), month_start(then + 1)
    if kind == NTH_WEEKDAY:
        return first + after_first // 7 * 7 + (day - first) % 7
    if kind == NTH_LAST_WEEKDAY:
        return following - 1 - (before_next - 1) // 7 * 7 - (following - 1 - day) % 7
    if kind == DAY_OF_MONTH and before_next <= MONTH_END_DAYS:
        return following - before_next
    return first + after_first


@inner_per_row
def like_days(lane: Lane, holidays: np.ndarray, kind: int, day: int, reach: int, lags: np.ndarray) -> int:
    """Fill `lags` with the steps back, at most `reach`, to earlier days of one kind. Return how many there are."""
    count = 0
    if kind >= SAME_HOLIDAY:
        name = holiday_on(holidays, day)
        for earlier in range(day - 1, day - 7 * reach // steps_a_week(lane) if name else day, -1):
            other = holiday_on(holidays, earlier)
            if other and (other == name or kind == ANY_HOLIDAY) and count < MOST_DAYS:
                lags[count] = _steps_between(lane, earlier, day)
                count += lags[count] > 0
    elif reach >= (WEEKS_A_MONTH if kind == DAY_OF_MONTH else WEEKS_A_YEAR) * steps_a_week(lane):
        month = month_of(day)
        for back in range(1, MOST_DAYS + 1):
            lags[count] = _steps_between(lane, _like_day(kind, day, month, back), day)
            if lags[count] > reach:
                break
            count += lags[count] > 0
    return count


@inlined
def usual_value(values: np.ndarray, step: int, week: int, oldest: int, stop: int) -> float:
    """The median at the same time of the two weeks on either side."""
    count, total, lowest, highest = 0, 0.0, np.inf, -np.inf
    for weeks in (-2, -1, 1, 2):
        value = value_at(values, step + weeks * week, oldest, stop)
        if not np.isnan(value):
            count, total = count + 1, total + value
            lowest, highest = min(lowest, value), max(highest, value)
    return (total - lowest - highest) / (count - 2) if count > 2 else total / count


@inlined
def summarize(ordered: np.ndarray, count: int) -> Effect:
    size, scatter = middle_of(ordered, count), 0.0
    for index in range(count):
        scatter += abs(ordered[index] - size) / count
    return Effect(size, scatter, count)
