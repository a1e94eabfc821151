"""Generated seasons, weekends, holidays and other dates that recur."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pretraining.processes import between, chance, level_shifts, profile, smoothed, standard, wander

DAYS = np.arange(365 * 60)
"""Since 1970. Every generated series lies within them."""
_MONTHS = DAYS.astype("datetime64[D]").astype("datetime64[M]")
MONTH = _MONTHS.astype(np.int64) % 12
DAY_OF_MONTH = DAYS - _MONTHS.astype("datetime64[D]").astype(np.int64)
DAYS_LEFT = (_MONTHS + 1).astype("datetime64[D]").astype(np.int64) - DAYS - 1
WEEKDAY = (DAYS + 3) % 7
DAYS_A_YEAR = 365.2425


def made_up_holidays(random: Generator) -> np.ndarray:
    """For each of `DAYS`, the number of its holiday or zero: fixed dates, weekdays of a month, and feasts that move."""
    table, years = np.zeros(len(DAYS), np.uint8), np.arange(len(DAYS) // 366)
    feast = (years * DAYS_A_YEAR).astype(np.int64) + 80 + random.integers(0, 35, len(years))
    for number in range(1, random.integers(6, 15)):
        kind, in_month = random.random(), random.integers(12) == MONTH
        if kind < 0.55:
            table[in_month & (random.integers(28) == DAY_OF_MONTH)] = number
        elif kind < 0.85:
            week = DAYS_LEFT < 7 if chance(random, 0.25) else random.integers(4) == DAY_OF_MONTH // 7
            table[in_month & week & (random.choice([0, 0, 0, 3, 4]) == WEEKDAY)] = number
        else:
            table[feast - WEEKDAY[feast] + random.choice([-3, 0, 38, 49])] = number
    return table


class Days(NamedTuple):
    """Of each step."""

    number: np.ndarray
    holiday: np.ndarray


def by_cycle(random: Generator, cycles: np.ndarray, memory: float, heavy: float = 0.0) -> np.ndarray:
    """A process that takes one step a cycle, at fractional `cycles`."""
    values = wander(random, int(cycles[-1]) + 2, memory, heavy)
    return np.interp(cycles, np.arange(len(values)), values)


def season(random: Generator, steps: int, period: int, resting: np.ndarray | None = None) -> np.ndarray:
    """A shape that may drift and swell. `resting` is how far each step lies on a day off, which has its own shape."""
    places = np.arange(steps) + random.integers(period) * (resting is None)
    cycles, phases, shape = places / period, places % period, profile(random, period)
    values = shape[phases]
    if resting is not None:
        day_off = shape * random.uniform(0, 1) + profile(random, period) * between(random, 0.05, 0.6)
        values += resting * (day_off - random.uniform(-0.3, 1.3) - shape)[phases]
    if chance(random, 0.65):
        drift = by_cycle(random, cycles, between(random, 2, 100)) * between(random, 0.02, 0.6)
        values += drift * profile(random, period)[phases]
    if chance(random, 0.65):
        low = shape.min() if chance(random, 0.6) else 0.0
        swell = by_cycle(random, cycles, between(random, 0.5, 40), 0.03) * between(random, 0.02, 0.4)
        swell += level_shifts(random, steps) * between(random, 0.1, 0.6) if chance(random, 0.2) else 0
        values = low + (values - low) * np.exp(swell)
    return values


def days_off(random: Generator, days: Days) -> np.ndarray:
    """One on Sundays, and near that on Saturdays and holidays."""
    week = random.standard_normal(7) * between(random, 0.01, 0.2)
    week[6] = 1
    week[5] = random.uniform(0.4, 1.1) if chance(random, 0.85) else week[5]
    resting = np.roll(week, 0 if chance(random, 0.7) else random.integers(7))[WEEKDAY[days.number]]
    if chance(random, 0.75):
        depth = np.clip(random.uniform(0.8, 1.3) + random.standard_normal(16) * between(random, 0.05, 0.5), 0, 2)
        resting = np.where(days.holiday > 0, np.maximum(depth[days.holiday], resting), resting)
    return resting


def daily_season(random: Generator, days: Days, a_day: int) -> np.ndarray:
    """Days off begin in the evening or at night, and each weekday may have a shape of its own."""
    steps = len(days.number)
    if chance(random, 0.25):
        return season(random, steps, a_day)
    resting = np.roll(days_off(random, days), round(a_day * random.uniform(-0.2, 0.25)))
    values = season(random, steps, a_day, smoothed(resting, a_day * between(random, 0.005, 0.15)))
    if chance(random, 0.6):
        week = wander(random, 7 * a_day, a_day * between(random, 0.05, 0.5)) * between(random, 0.02, 0.3)
        values += np.resize(smoothed(week, a_day / 24), steps)
    return values


def yearly_shape(random: Generator, years: np.ndarray) -> np.ndarray:
    """At fractional `years`: a smooth shape, and perhaps vacations or peaks of a few weeks."""
    shape = profile(random, 73) if chance(random, 0.3) else np.cos(2 * np.pi * (np.arange(73) / 73 + random.random()))
    shape = np.interp(np.arange(365) / 5, np.arange(73), shape, period=73)
    for _ in range(random.integers(1, 5) * chance(random, 0.6)):
        distances = (np.arange(365) - random.integers(365)) % 365 - 182
        shape += random.uniform(-2.5, 1.2) * np.exp(
            -(np.abs(distances / between(random, 3, 25)) ** random.choice([2, 6]))
        )
    if chance(random, 0.12):  # Goods that sell for one occasion.
        distances = (np.arange(365) - random.integers(365)) % 365 - 182
        shape += between(random, 3, 40) * np.exp(-np.square(distances / between(random, 2, 15)))
    values = standard(shape)[(years % 1 * 365).astype(np.int64)]
    return values * np.exp(by_cycle(random, years - int(years[0]), 3) * between(random, 0.03, 0.3))


def special_days(random: Generator, days: Days) -> np.ndarray:
    """What holidays and the days around them add, and certain days of each month or year."""
    values, number = np.zeros(len(days.number)), days.number
    if chance(random, 0.6):
        sizes = random.uniform(-1.5, 0.7) + random.standard_normal(16) * between(random, 0.1, 1)
        sizes[0] = 0
        values += sizes[days.holiday]
        a_day = max(1, len(number) // (number[-1] - number[0] + 1))
        for distance in (-a_day, a_day):
            values += np.roll(sizes[days.holiday], distance) * random.uniform(-0.2, 0.5) * chance(random, 0.5)
    if chance(random, 0.45):
        for _ in range(random.integers(1, 4)):
            values += _each_month(random, number) * random.uniform(-0.7, 1.5)
    if chance(random, 0.25):
        for _ in range(random.integers(1, 4)):
            values += _each_year(random, number) * between(random, 0.5, 5) * random.choice([-1, 1])
    if chance(random, 0.2):
        values += profile(random, 31)[DAY_OF_MONTH[number]] * between(random, 0.05, 0.5)
    elif chance(random, 0.08):  # A total for the month so far, or a budget that runs down.
        values += DAY_OF_MONTH[number] / 30 * between(random, 1, 30) * random.choice([-1, 1])
    return values


def _nth_weekday(random: Generator, number: np.ndarray) -> np.ndarray:
    week = DAYS_LEFT[number] < 7 if chance(random, 0.3) else DAY_OF_MONTH[number] // 7 == random.integers(4)
    return week & (WEEKDAY[number] == random.integers(7))


def _each_month(random: Generator, number: np.ndarray) -> np.ndarray:
    """Whether each of these days is a month's special one, which may keep off weekends or come once a quarter."""
    if chance(random, 0.15):
        return _nth_weekday(random, number)
    is_last, date = chance(random, 0.3), random.integers(-8, 28).clip(0)

    def is_date(days: np.ndarray) -> np.ndarray:
        return DAYS_LEFT[days] == 0 if is_last else DAY_OF_MONTH[days] == date

    if chance(random, 0.3):
        way, weekday = (1, 4) if chance(random, 0.5) else (-1, 0)
        is_moved_here = (WEEKDAY[number] == weekday) & (is_date(number + way) | is_date(number + 2 * way))
        return is_date(number) & (WEEKDAY[number] < 5) | is_moved_here
    return is_date(number) & (MONTH[number] % 3 == random.integers(3) if chance(random, 0.2) else True)


def _each_year(random: Generator, number: np.ndarray) -> np.ndarray:
    """One on a day of each year that no calendar names, as for a sale, or for weeks on end, as for a closure."""
    if chance(random, 0.25):
        return _nth_weekday(random, number) & (MONTH[number] == random.integers(12))
    days_into = (31 * MONTH[number] + DAY_OF_MONTH[number] - random.integers(372)) % 372
    length = 1 if chance(random, 0.2) else random.integers(3, 45)
    return (days_into < length) * ((days_into + 1) / length if chance(random, 0.3) else 1)
