"""What the detectors read of one column's recent values."""

from typing import NamedTuple

import numpy as np

from bptt_engine.jit import inlined, inner_per_row

SMALLEST, LARGEST = 1e-30, 1e30  # Sums and inverses must fit float32.
STEP_SIDE = 6
"""A step in the level lies between two means of so many values."""
STEP_SEARCH = 48
STEP_SHARE = 0.7
"""It makes up this share of the whole change in the last `STEP_SEARCH` values."""


class Past(NamedTuple):
    values: np.ndarray
    """A ring."""
    oldest: int
    """The first step that may be read."""
    short: int
    long: int
    """The shortest and the longest season, or zero."""


@inlined
def median(first: float, second: float, third: float) -> float:
    return max(min(first, second), min(max(first, second), third))


@inlined
def value_at(past: Past, step: int) -> float:
    value = past.values[step & (len(past.values) - 1)]
    return np.nan if step < past.oldest or np.isnan(value) else median(-LARGEST, value, LARGEST)


@inlined
def _change(past: Past, step: int) -> float:
    change = value_at(past, step) - value_at(past, step - 1)
    return 0.0 if np.isnan(change) else change


@inlined
def _seasonal_changes(past: Past, step: int, season: int) -> tuple[float, float, float]:
    return _change(past, step - season), _change(past, step - 2 * season), _change(past, step - 3 * season)


@inlined
def usual_change(past: Past, step: int) -> float:
    """The median change at this phase in the last three short seasons, held within those of three long ones."""
    if not past.short:
        return 0.0
    first, second, third = _seasonal_changes(past, step, past.short)
    usual = median(first, second, third)
    if not 0 < 3 * past.long < step - past.oldest:
        return usual
    first, second, third = _seasonal_changes(past, step, past.long)  # Or a weekend would speak for a Tuesday.
    return median(min(first, second, third), usual, max(first, second, third))


@inner_per_row
def mean_before(past: Past, stop: int, steps: int, least_values: int) -> float:
    """Of so many steps. NaN if too few of them have a value."""
    total, count = 0.0, 0
    for step in range(stop - steps, stop):
        value = value_at(past, step)
        if not np.isnan(value):
            total += value
            count += 1
    return total / count if count >= least_values else np.nan


@inlined
def _short_mean(past: Past, stop: int) -> float:
    return mean_before(past, stop, STEP_SIDE, STEP_SIDE // 2)


@inner_per_row
def has_stepped(past: Past, step: int, least: float) -> bool:
    """Whether the level has lately moved by at least so much, and at once rather than along a slope."""
    whole = abs(_short_mean(past, step + 1) - _short_mean(past, step + 1 - STEP_SEARCH))
    for stop in range(step + 1, step + 1 - STEP_SEARCH, -1):
        if abs(_short_mean(past, stop) - _short_mean(past, stop - STEP_SIDE)) >= max(STEP_SHARE * whole, least):
            return whole >= least
    return False


@inlined
def sorted_median(values: np.ndarray, count: int) -> float:
    """Of the first so many, which are left in order. NaN if there are none."""
    for unsorted in range(1, count):
        value, place = values[unsorted], unsorted
        while place and values[place - 1] > value:
            values[place] = values[place - 1]
            place -= 1
        values[place] = value
    return (values[(count - 1) // 2] + values[count // 2]) / 2 if count else np.nan
