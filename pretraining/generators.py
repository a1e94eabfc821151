"""Generated series: sums of a few random processes, through a random link, with the faults of real data.

The mixture was adjusted by hand while watching the errors on public data. No such data is read here.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bptt_engine.intervals import BUSINESS_DAYS, DAY, DAYS, HOUR, MICROSECONDS, MINUTE, MONTHS, UNKNOWN, Interval
from pretraining import calendars, processes
from pretraining.calendars import DAYS_A_YEAR, Days
from pretraining.processes import between, chance, shocks, smoothed, standard, wander

KNOWN_COLUMNS = 3
TURNS = 0.08
"""The share of series that have a `Turn`."""


class Kind(NamedTuple):
    share: float
    interval: Interval
    seasons: tuple[int, int]
    steps: tuple[int, int]
    horizon: int

    @property
    def slow(self) -> bool:
        """Whether a step is a week or more, so that a series spans years."""
        return self.interval.unit == MONTHS or self.interval == (DAYS, 7)


KINDS = (
    Kind(0.6, Interval(MONTHS, 12), (0, 0), (14, 70), 8),
    Kind(0.7, Interval(MONTHS, 3), (4, 0), (20, 160), 10),
    Kind(2.0, Interval(MONTHS, 1), (12, 0), (36, 400), 24),
    Kind(1.2, Interval(DAYS, 7), (52, 0), (60, 1200), 20),
    Kind(2.6, Interval(DAYS, 1), (7, 365), (60, 4200), 40),
    Kind(0.3, Interval(BUSINESS_DAYS, 1), (5, 0), (60, 2500), 24),
    Kind(2.4, Interval(MICROSECONDS, HOUR), (24, 168), (150, 4200), 48),
    Kind(0.7, Interval(MICROSECONDS, 30 * MINUTE), (48, 336), (300, 4200), 72),
    Kind(0.3, Interval(MICROSECONDS, 15 * MINUTE), (96, 672), (300, 4200), 96),
    Kind(0.8, Interval(MICROSECONDS, 5 * MINUTE), (288, 2016), (400, 4200), 72),
    Kind(0.3, Interval(MICROSECONDS, MINUTE), (60, 1440), (200, 4200), 60),
    Kind(1.1, Interval(UNKNOWN, 0), (0, 0), (40, 2000), 32),
    Kind(0.7, Interval(UNKNOWN, 0), (-1, 0), (0, 0), 48),  # A season of any length, as if found in the data.
)
_SHARES = np.cumsum([kind.share for kind in KINDS])
LONGEST = 5200
STEPS_A_YEAR = {Interval(DAYS, 1): DAYS_A_YEAR, Interval(DAYS, 7): DAYS_A_YEAR / 7, Interval(MONTHS, 1): 12}


class Turn(NamedTuple):
    """Where a series moves to another level, and for how long."""

    step: int
    length: int


NO_TURN = Turn(0, 0)


class Series(NamedTuple):
    values: np.ndarray
    known: np.ndarray
    """(KNOWN_COLUMNS or none, steps): columns that are known ahead."""
    kind: Kind
    phase: int
    """Whole intervals from the first Monday of 1970 to the first step."""
    turn: Turn


def _draw_kind(random: Generator) -> Kind:
    kind = KINDS[int(np.searchsorted(_SHARES, random.random() * _SHARES[-1]))]
    if kind.seasons[0] < 0:
        period = int(between(random, 2, 500))
        longer = period * int(random.integers(2, 25)) * chance(random, 0.3)
        kind = kind._replace(seasons=(period, longer), steps=(3 * period + 30, min(30 * period + 200, 4200)))
    stretch = between(random, 2, 16) if chance(random, 0.08) else between(random, 0.5, 1.3)
    return kind._replace(horizon=min(max(round(kind.horizon * stretch), 6), LONGEST - kind.steps[1]))


def _days(kind: Kind, first_day: int, steps: int, holidays: np.ndarray) -> tuple[Days | None, int]:
    """The date of each step, if it has one, and the series' phase. `first_day` is a Monday."""
    (unit, size), places, weeks = kind.interval, np.arange(steps), (first_day - 4) // 7
    if unit == BUSINESS_DAYS:
        numbers, phase = first_day + places // 5 * 7 + places % 5, 5 * weeks
    elif unit == MICROSECONDS or kind.interval == (DAYS, 1):
        a_day = DAY // size if unit == MICROSECONDS else 1
        numbers, phase = first_day + places // a_day, 7 * weeks * a_day
    else:
        return None, weeks
    return Days(numbers, holidays[numbers]), phase


def _seasons(random: Generator, kind: Kind, steps: int, days: Days | None) -> np.ndarray:
    (short, long), values = kind.seasons, np.zeros(steps)
    if kind.interval == (DAYS, 7):
        years = (np.arange(steps) + random.integers(52)) * 7 / DAYS_A_YEAR
        if chance(random, 0.8):
            values += calendars.yearly_shape(random, years) * between(random, 0.2, 4)
    elif days is None:
        values += (
            calendars.season(random, steps, short) * between(random, 0.1, 5) if short and chance(random, 0.8) else 0
        )
        values += calendars.season(random, steps, long) * between(random, 0.1, 2) if long and chance(random, 0.7) else 0
    elif kind.interval.unit == MICROSECONDS:
        a_day, size = DAY // kind.interval.size, between(random, 0.15, 8)
        if chance(random, 0.85):
            values += calendars.daily_season(random, days, a_day) * size
        for period in {short, long, a_day // 24} - {a_day, 1}:
            values += calendars.season(random, steps, period) * between(random, 0.05, 8) if chance(random, 0.15) else 0
        if chance(random, 0.15):  # All day long, or as a job that runs for a few hours.
            hours = np.arange(steps) + random.integers(a_day)
            felt = (hours % a_day < a_day * between(random, 0.05, 0.5)) * 5.0 if chance(random, 0.4) else 1.0
            values += calendars.special_days(random, days) * felt * size * between(random, 0.2, 2)
    else:
        size = between(random, 0.15, 6)
        if chance(random, 0.5):
            swell = np.exp(wander(random, steps, between(random, 20, 2000)) * between(random, 0.02, 0.3))
            values += 2 * calendars.days_off(random, days) * swell * size * (-1 if chance(random, 0.75) else 1)
        elif chance(random, 0.75):
            values += calendars.season(random, steps, short) * size
        if chance(random, 0.7):
            strength = between(random, 0.1, 3) if chance(random, 0.85) else between(random, 3, 40)
            values += calendars.yearly_shape(random, days.number / DAYS_A_YEAR) * strength
        if chance(random, 0.65):
            varying = 1 + shocks(random, steps) * between(random, 0.02, 0.4)
            values += calendars.special_days(random, days) * varying * between(random, 0.7, 20)
    return values


def _noise(random: Generator, steps: int, pace: int, heavy: float) -> np.ndarray:
    values = shocks(random, steps, heavy) * between(random, 0.01, 1.2) if chance(random, 0.85) else np.zeros(steps)
    if chance(random, 0.7):
        swaying = wander(random, steps, between(random, 1, 2 * pace), heavy) * between(random, 0.05, 1.5)
        values += smoothed(swaying, between(random, 0.3, max(1, pace / 8))) if chance(random, 0.4) else swaying
    if chance(random, 0.2):  # Dips or peaks, and little on the other side.
        size = values.std() + 1e-9
        values = (
            size * standard(np.exp(np.clip(values / size, -4, 4) * random.uniform(0.3, 1))) * random.choice([-1, 1])
        )
    if chance(random, 0.15):  # What was early or late is made up for a step later.
        values[1:] -= random.uniform(0.1, 0.7) * values[:-1].copy()
    if chance(random, 0.2):  # A surprise that the next season repeats in part.
        values[pace:] += random.uniform(0.2, 0.8) * values[:-pace].copy()
    if chance(random, 0.35):
        values *= np.exp(wander(random, steps, between(random, 5, 20 * pace)) * random.uniform(0.1, 0.7))
    if pace > 12 and chance(random, 0.3):
        values *= np.exp(np.resize(processes.profile(random, pace), steps) * random.uniform(0.1, 0.6))
    return values


def _independent(random: Generator, steps: int) -> np.ndarray:
    """Steps that have nothing to do with each other, of any shape. Otherwise some memory would always be expected."""
    kind = random.random()
    if kind < 0.45:
        values = random.gamma(between(random, 0.3, 10), size=steps) * (1 if chance(random, 0.75) else -1)
    elif kind < 0.6:
        values = random.beta(between(random, 0.3, 3), between(random, 0.3, 3), steps)
    else:
        values = random.standard_t(between(random, 2.5, 100), steps)
    return standard(values)


def _trend(random: Generator, kind: Kind, steps: int, pace: int, heavy: float) -> np.ndarray:
    values = np.zeros(steps)
    if chance(random, 0.75):
        drifting = wander(random, steps, between(random, 2 * pace, 200 * pace), heavy) * between(random, 0.1, 5)
        values += smoothed(drifting, between(random, 0.3, pace)) if chance(random, 0.3) else drifting
    if chance(random, 0.75 if kind.slow else 0.2):
        slope = wander(random, steps, between(random, pace, 100 * pace), heavy) * random.uniform(0, 1.2)
        slope += 0.5 + 0.7 * random.standard_normal()
        size = between(random, 0.02, 2) / max(kind.seasons[0], 1) if kind.slow else between(random, 0.005, 0.3) / pace
        values += slope.cumsum() * size
    if chance(random, 0.04):  # Steady enough to be followed far ahead.
        values += np.arange(steps) * between(random, 0.01, 10) * (1 if chance(random, 0.75) else -1)
    return values


def _upsets(random: Generator, steps: int, pace: int) -> np.ndarray:
    values = np.zeros(steps)
    if chance(random, 0.25):
        values += processes.level_shifts(random, steps) * between(random, 0.5, 5 if chance(random, 0.9) else 500)
    if chance(random, 0.1):
        values += processes.oscillation(random, steps) * between(random, 0.3, 5)
    if chance(random, 0.2):
        values += processes.bursts(random, steps) * between(random, 1, 10)
    if chance(random, 0.12):
        values += processes.episodes(random, steps, between(random, 1, 3 * pace)) * between(random, 1, 10)
    if chance(random, 0.05):
        values += processes.regimes(random, steps) * between(random, 1, 15)
    if chance(random, 0.03):
        values += processes.saw_teeth(random, steps) * between(random, 2, 300)
    if chance(random, 0.03):  # A job that runs once a season.
        values[random.integers(pace) :: pace] += between(random, 5, 2000)
    return values


def _known_columns(random: Generator, steps: int, pace: int) -> tuple[np.ndarray, np.ndarray]:
    """Columns such as weather, prices and promotions, and what they add."""
    columns, effect = np.empty((KNOWN_COLUMNS, steps)), np.zeros(steps)
    for column in columns:
        column[:] = wander(random, steps, between(random, 0.5, 5 * pace))
        if chance(random, 0.35):
            column[:] = column > random.uniform(0, 2)
        elif chance(random, 0.5):
            column += calendars.season(random, steps, pace) * between(random, 0.3, 3)
        felt = standard(column)
        if chance(random, 0.4):
            felt = standard(np.maximum(felt - random.uniform(-1, 1), 0) + random.uniform(-0.5, 0.5) * felt)
        if chance(random, 0.3):
            felt = smoothed(felt, between(random, 0.2, 3))
        elif chance(random, 0.2):
            felt = np.roll(felt, random.integers(1, 5)) + felt * random.uniform(-1, 2) * chance(random, 0.6)
        if chance(random, 0.5):
            felt *= np.exp(wander(random, steps, between(random, pace, 50 * pace)) * between(random, 0.1, 0.6))
        effect += felt * random.standard_normal() * chance(random, 0.7)
    if chance(random, 0.3):  # Steep where the columns are extreme together.
        effect = standard(effect)
        effect += np.maximum(np.abs(effect) - random.uniform(0.5, 1.5), 0) * (effect > 0) * between(random, 0.5, 4)
    return columns, effect


def _counts(random: Generator, values: np.ndarray, rate: float) -> np.ndarray:
    means, shape = np.exp(np.minimum(values * between(random, 0.05, 1), 5)) * rate, between(random, 0.5, 200)
    counts = random.poisson(means * random.gamma(shape, 1 / shape, len(values))).astype(float)
    if rate < 1 and chance(random, 0.25):  # Rare orders, each of many units.
        sizes = between(random, 1, 50)
        counts = np.ceil(random.gamma(counts * sizes) * between(random, 2, 100) / sizes)
    if chance(random, 0.2):  # Out of stock.
        counts[wander(random, len(values), between(random, 0.3, 100)) > random.uniform(0, 1.5)] = 0
    return counts


def _link(random: Generator, values: np.ndarray, kind: Kind) -> np.ndarray:
    """From a standard series to one that is positive, counted, capped or none of those."""
    choice = random.random()
    if choice < 0.04:  # Steady growth or decay, perhaps over orders of magnitude.
        rate = min(between(random, 0.003, 0.12), 16 / len(values)) * (1 if chance(random, 0.6) else -1)
        return np.exp(rate * np.arange(len(values)) + values * between(random, 0.005, 0.3))
    if choice < 0.055 and kind.interval.unit != MONTHS:
        return processes.life_cycle(random, len(values)) * np.exp(values * between(random, 0.005, 0.3))
    if choice < 0.42:
        return np.exp(np.minimum(values * between(random, 0.04, 1.2 if chance(random, 0.9) else 2.5), 8))
    if choice < 0.57 or choice > 0.97:
        return _counts(random, values, between(random, 0.03, 200) if choice < 0.57 else between(random, 0.015, 0.5))
    if choice < 0.63 and not kind.slow:
        return np.maximum(values + random.uniform(-0.8, 1.5), 0)
    if choice < 0.67 and not kind.slow:
        return np.minimum(values, random.uniform(-0.3, 1.5)) + between(random, 3, 20)
    if choice < 0.71 and not kind.slow:  # Mostly near a ceiling, with deep dips.
        return between(random, 2, 10) - np.logaddexp(0, 3 * (values - random.uniform(0, 1.5))) / 3 + 0.1 * values
    if choice < 0.88:
        return values - values.min() + between(random, 0.3, 30)
    return values + 2 * random.standard_normal()


def _in_season(random: Generator, values: np.ndarray, steps_a_year: float) -> np.ndarray:
    """Nothing for part of each year, as with ice cream or heating."""
    height = np.cos(2 * np.pi * (np.arange(len(values)) / steps_a_year + random.random())) - random.uniform(-0.5, 0.8)
    scaled = values * (np.maximum(height, 0) / max(height.max(), 1e-9)) ** between(random, 0.05, 1.5)
    return np.rint(scaled) if (values == np.rint(values)).all() else scaled


def _turn(random: Generator, values: np.ndarray, kind: Kind, pace: int) -> Turn:
    """Move a series for one step, as an unfinished period does; for a while, as a snow day does; or for good."""
    last = max(len(values) - kind.horizon, len(values) // 2 + 1)
    step, length = int(random.integers(last // 3, last)), len(values)
    if chance(random, 0.2):
        length = 1
    elif chance(random, 0.5 if kind.slow else 0.68):
        length = 2 + int((2 if kind.slow else pace) * random.uniform(0, 1))
    moved = values[step : step + length]
    are_counts, side = (values == np.rint(values)).all(), random.choice([-1, 1])
    if values.min() < 0:
        moved += side * values.std() * between(random, 1, 10)
    elif chance(random, 0.1):
        moved[:] = 0
    elif side > 0 and chance(random, 0.3):
        moved += values.std() * between(random, 1, 10)
    else:
        moved *= (1 + between(random, 0.2, 3)) ** side
    if are_counts:
        moved[:] = np.floor(moved + random.random(len(moved)))
    return Turn(step, length)


def _spoil(random: Generator, values: np.ndarray) -> None:
    steps = len(values)
    if chance(random, 0.06):
        grain = (values.std() + 1e-9) * between(random, 0.05, 1)
        values[:] = np.rint(values / grain) * grain
    if chance(random, 0.02):  # Read more often than it is measured.
        held = random.integers(2, 8)
        values[:] = values[np.arange(steps) // held * held]
    if chance(random, 0.02):
        for start in random.integers(steps, size=1 + steps // 600):
            values[start:] *= between(random, 0.003, 300)
    if chance(random, 0.05):  # For a while the unit is wrong, demand is wild, or nothing is counted.
        factor = between(random, 1.5, 60) * chance(random, 0.55)
        for start in random.integers(steps, size=1 + steps // 300):
            values[start : start + int(between(random, 2, 20))] *= factor * between(random, 0.7, 1.4)
    if chance(random, 0.02):
        values[: random.integers(steps)] = 0
    if chance(random, 0.04):
        values[random.integers(steps, size=random.integers(1, 3 + steps // 150))] *= between(random, 2, 1000) * chance(
            random, 0.6
        )
    if chance(random, 0.08):
        for start in random.integers(1, steps, random.integers(1, 6)):
            values[start : start + int(between(random, 1, max(2, steps / 30)))] = np.nan
    if chance(random, 0.04):
        values[1:][random.random(steps - 1) < between(random, 0.01, 0.4)] = np.nan


def generate(random: Generator, holidays: np.ndarray) -> Series:
    kind = _draw_kind(random)
    steps = int(kind.steps[0] + (kind.steps[1] - kind.steps[0]) * random.random() ** 1.3) + kind.horizon
    pace, heavy = min(max(kind.seasons[0], 4), steps // 2), between(random, 0.005, 0.1) * chance(random, 0.6)
    days, phase = _days(kind, 4 + 7 * int(random.integers(1800)), steps, holidays)

    irregular = (
        _noise(random, steps, pace, heavy) + _trend(random, kind, steps, pace, heavy) + _upsets(random, steps, pace)
    )
    irregular *= between(random, 0.05, 0.6) if chance(random, 0.2) else 1
    values = _seasons(random, kind, steps, days)
    if chance(random, 0.07):
        values = values * chance(random, 0.5) + _independent(random, steps) * between(random, 0.3, 3)
    elif chance(random, 0.015):  # As steady as an uptime or a meter.
        values = np.arange(steps) * random.choice([1, 1, -1]) + irregular * between(random, 1e-5, 1)
    else:
        values += irregular
    known = np.empty((0, steps))
    if kind.interval.unit != UNKNOWN and chance(random, 0.1):
        known, effect = _known_columns(random, steps, pace)
        values += effect * between(random, 0.2, 4)
        known[:, processes.events(random, steps, 0.02 * chance(random, 0.3))] = np.nan
    values = _link(random, standard(values), kind)
    if kind.interval in STEPS_A_YEAR and values.min() >= 0 and chance(random, 0.04):
        values = _in_season(random, values, STEPS_A_YEAR[kind.interval])
    turn = _turn(random, values, kind, pace) if chance(random, TURNS) else NO_TURN
    _spoil(random, values)
    return Series(values, known, kind, phase, turn)
