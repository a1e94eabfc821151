"""Settle a clock on a stream's first times: how far apart its steps are, and where they fall."""

import numpy as np

from bptt_engine.intervals import (
    BUSINESS_DAYS,
    DAY,
    DAYS,
    HOUR,
    MICROSECONDS,
    MILLISECOND,
    MINUTE,
    MONTHS,
    SECOND,
)
from bptt_engine.jit import exact
from bptt_engine.timeline.clock import FIRST_MONDAY, MONTH_END, Clock, Zone, month_of, month_start, offset_at

_MEAN_MONTH = 30.436875 * DAY
_ROUND_LENGTHS = np.array(
    [
        *(count * MILLISECOND for count in (1, 2, 5, 10, 20, 25, 40, 50, 100, 200, 250, 500)),
        *(count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30)),
        *(count * HOUR for count in (1, 2, 3, 4, 6, 8, 12)),
    ]
)
_ROUNDING = 0.09
"""How far a measured interval may lie from a round one, as a share of it."""
_LONGEST_SCRAPE = 2 * MINUTE
_PAIR_ROWS, _PAIR_JITTER, _PAIR_UNLIKENESS = 8, 0.01, 0.04
"""Over so many gaps, a pair's repeat within the first share of their period, and differ by more than the second."""
GAP_JITTER = 0.15
"""How far a gap may lie from another, or from a multiple of it, and still count as that."""
_MOST_GAPS = 0.8
_LEAST_SHORTER_GAPS, _LEAST_SHORTER_TIMES, _MOST_SHORTER_TIMES = 3, 1.4, 16
"""The gaps that can show a median one to span missing steps."""
_LEAST_GRAINS = 5
"""A length that is near no round one is rounded to the largest unit of which it has so many."""
_MOST_MONTHS = 1200
_WEEKDAYS_SPAN = 12 * DAY
"""Daily times show that they skip weekends once they span two."""
_LONE_STRAY_PARTS, _MOST_LONE_STRAY, _STRAY_PARTS = 10, 5 * MINUTE, 4
"""A lone time, or jittery ones, are moved to a round boundary within one in so many parts of the interval."""


@exact
def _median(numbers: np.ndarray) -> int:
    """The lower median. Counting beats sorting for so few numbers, above all in compile time."""
    best = numbers[0]
    for number in numbers:
        smaller = equal = 0
        for other in numbers:
            smaller += other < number
            equal += other == number
        if smaller <= (len(numbers) - 1) // 2 < smaller + equal:
            best = number
    return best


@exact
def _typical_gap(gaps: np.ndarray) -> int:
    """The median gap, unless that spans missing steps: then several are shorter, and most are their multiples."""
    typical = _median(gaps)
    for _ in range(2):
        shorter, count = np.empty_like(gaps), 0
        for gap in gaps:
            if typical / _MOST_SHORTER_TIMES <= gap <= typical / _LEAST_SHORTER_TIMES:
                shorter[count] = gap
                count += 1
        if count < _LEAST_SHORTER_GAPS:
            break
        candidate, multiples = _median(shorter[:count]), 0
        for gap in gaps:
            multiples += abs(gap / candidate - round(gap / candidate)) <= GAP_JITTER
        if multiples < _MOST_GAPS * len(gaps):
            break
        typical = candidate
    return typical


@exact
def _period_of_a_pair(gaps: np.ndarray) -> int:
    """The interval of two scrapers that take turns with unlike gaps, as a redundant pair does; else zero."""
    if len(gaps) < _PAIR_ROWS or gaps[0] + gaps[1] > _LONGEST_SCRAPE:
        return 0
    period = gaps[0] + gaps[1]
    for position in range(2, _PAIR_ROWS):  # The newest samples of one may still be on their way.
        if abs(gaps[position] - gaps[position % 2]) > _PAIR_JITTER * period:
            return 0
    return period if abs(gaps[0] - gaps[1]) > _PAIR_UNLIKENESS * period else 0


@exact
def _day_of_month(wall: int) -> tuple[int, bool]:
    """The day's number in its month, and whether it is the last."""
    day = wall // DAY
    month = month_of(day)
    return day - month_start(month) + 1, day + 1 == month_start(month + 1)


@exact
def _round_length(measured: float) -> int:
    for length in _ROUND_LENGTHS:
        if abs(measured - length) <= _ROUNDING * length:
            return length
    grain = 1
    for unit in (10, 100, MILLISECOND, 10 * MILLISECOND, 100 * MILLISECOND, SECOND, MINUTE, HOUR):
        if measured >= _LEAST_GRAINS * unit:
            grain = unit
    return max(1, round(measured / grain) * grain)


@exact
def infer_interval(times: np.ndarray, zone: Zone) -> tuple[int, int]:
    """The unit and size of the interval of two or more ascending, distinct times."""
    gaps = np.empty(len(times) - 1, np.int64)
    for position in range(len(gaps)):
        gaps[position] = times[position + 1] - times[position]
    period = _period_of_a_pair(gaps)
    if period > 0:
        return MICROSECONDS, _round_length(period)
    typical = _typical_gap(gaps)

    # Neighbouring gaps share their jitter with opposite signs, so their sum measures better than any one.
    span = steps = single = equal = 0
    for gap in gaps:
        if 1 <= round(gap / typical) <= 2:
            span += int(gap)
            steps += round(gap / typical)
        single += round(gap / typical) == 1
        equal += gap == typical
    steady = equal >= _MOST_GAPS * single
    measured = float(typical) if 2 * equal > single else span / steps

    weekend, same_day, month_ends = False, True, True
    for time in times:
        wall = time + offset_at(zone, time)
        weekend |= (wall - FIRST_MONDAY) // DAY % 7 >= 5
        same_day &= _day_of_month(wall)[0] == _day_of_month(times[0] + offset_at(zone, times[0]))[0]
        month_ends &= _day_of_month(wall)[1]

    months, days = round(measured / _MEAN_MONTH), round(measured / DAY)
    if months and abs(measured / _MEAN_MONTH - months) <= _ROUNDING * months and (same_day or month_ends or not steady):
        return MONTHS, min(months, _MOST_MONTHS)
    if days and abs(measured / DAY - days) <= _ROUNDING * days:
        skips_weekends = days == 1 and not weekend and times[-1] - times[0] >= _WEEKDAYS_SPAN
        return (BUSINESS_DAYS if skips_weekends else DAYS), days
    return MICROSECONDS, typical if steady and equal > 1 else _round_length(measured)


@exact
def _usual_phase(times: np.ndarray, length: int, boundary: int) -> int:
    """The time nearest to the first that lies where most do within `length`; on `boundary` if only jitter hides it."""
    deviations = np.empty_like(times)
    reference = times[len(times) // 2]
    for position in range(len(times)):
        deviations[position] = (times[position] - reference + length // 2) % length - length // 2
    usual, agreeing, spread = _median(deviations), 0, 0
    for deviation in deviations:
        agreeing += deviation == usual
        spread = max(spread, abs(deviation - usual))
    phase = reference + usual
    stray = (phase - boundary + length // 2) % length - length // 2
    is_jitter = 2 * agreeing <= len(times) and abs(stray) <= min(spread, length // _STRAY_PARTS)
    if is_jitter or (len(times) == 1 and abs(stray) <= min(length // _LONE_STRAY_PARTS, _MOST_LONE_STRAY)):
        phase -= stray
    return phase + (times[0] - phase + length // 2) // length * length


@exact
def lay_grid(clock: Clock, zone: Zone, times: np.ndarray, unit: int, size: int, floor: bool) -> None:
    """Lay the grid through `times`, with index 0 at the first; with `floor`, on round local boundaries."""
    clock.unit, clock.size = unit, size
    walls = np.empty_like(times)
    for position in range(len(times)):
        walls[position] = times[position] + offset_at(zone, times[position])
    if unit == MICROSECONDS:
        boundary = FIRST_MONDAY - offset_at(zone, times[0])
        clock.origin = times[0] - (times[0] - boundary) % size if floor else _usual_phase(times, size, boundary)
    elif unit != MONTHS:
        length = size * DAY
        clock.origin = walls[0] - (walls[0] - FIRST_MONDAY) % length if floor else _usual_phase(walls, DAY, 0)
    elif floor:
        clock.origin, clock.month_day = month_start(month_of(walls[0] // DAY) // size * size) * DAY, 1
    else:
        days = np.empty_like(walls)
        for position in range(len(walls)):
            day, last = _day_of_month(walls[position])
            days[position] = MONTH_END if last else day
        clock.month_day = _median(days)
        # The first time may lie just across a month's edge from the usual day.
        month = month_of(walls[0] // DAY) + round((days[0] - clock.month_day) / MONTH_END)
        clock.origin = month_start(month) * DAY + _usual_phase(walls, DAY, 0) % DAY
