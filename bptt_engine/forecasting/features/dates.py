"""The dates of steps, and holidays."""

from functools import lru_cache

import numpy as np

from bptt_engine.forecasting.features.history import Lane
from bptt_engine.intervals import BUSINESS_DAYS, DAY, DAYS, MICROSECONDS
from bptt_engine.jit import inlined
from bptt_engine.timeline.clock import FIRST_MONDAY

MONDAY, FRIDAY = 0, 4
HOLIDAY_YEARS = range(1970, 2100)
NO_HOLIDAYS = np.zeros(0, np.uint8)

_FIRST_MONDAY = FIRST_MONDAY // DAY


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
def weekday_of(day: int) -> int:
    return (day - _FIRST_MONDAY) % 7


@inlined
def holiday_on(holidays: np.ndarray, day: int) -> int:
    return int(holidays[day]) if 0 <= day < len(holidays) else 0


@inlined
def steps_between(lane: Lane, earlier: int, day: int) -> int:
    """Zero if the earlier day has no step."""
    if lane.unit != BUSINESS_DAYS:
        return (day - earlier) * steps_a_day(lane)
    earlier, day = earlier - _FIRST_MONDAY, day - _FIRST_MONDAY
    return 5 * (day // 7 - earlier // 7) + day % 7 - earlier % 7 if earlier % 7 < 5 else 0
