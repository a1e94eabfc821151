"""Where a seasonally adjusted series stands and where it is heading: moving means, slopes and an autoregression."""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features.history import clipped
from bptt_engine.jit import inner, inner_per_row

RATES = (0.5, 0.2, 0.06, 0.015)
MEDIAN_RATE, MEDIAN_STEP, MEDIAN_SETTLES = 0.2, 0.5, 8
"""The moving median is a mean that, after its first steps, takes no distance as more than this many units."""
LINES, LINE_SEASONS, LINE_STEPS = 4, (1, 3, 8), (3, 6, 16)
"""Straight lines are fitted over so many seasons and further steps, and the last over everything."""
CHANGE_BOUND = 12.0
"""In units. A larger change is a break, which says nothing of the slope."""
ORDER, STEPS_A_COEFFICIENT, AUTOREGRESSION_STEPS = 16, 8, 512


class Levels(NamedTuple):
    means: np.ndarray
    """(rates + 1, steps) float32: exponential moving means at each step, and last a moving median."""
    slopes: np.ndarray
    """(LINES,)"""
    ends: np.ndarray
    """(LINES,): where each line stands now."""
    middles: np.ndarray
    """(LINES,): and its mean."""
    drift: float
    """The mean change."""
    autoregression: np.ndarray
    """(steps ahead,)"""
    unexplained: float
    """The share of the variance that the autoregression leaves."""


@inner
def _moving_means(values: np.ndarray) -> np.ndarray:
    means = np.empty((len(RATES) + 1, len(values)), np.float32)
    first = second = third = fourth = median = 0.0
    for index, value in enumerate(values):
        young = 1 / (index + 1)
        first += max(young, RATES[0]) * (value - first)
        second += max(young, RATES[1]) * (value - second)
        third += max(young, RATES[2]) * (value - third)
        fourth += max(young, RATES[3]) * (value - fourth)
        median += max(young, MEDIAN_RATE) * clipped(value - median, MEDIAN_STEP if index > MEDIAN_SETTLES else np.inf)
        means[len(RATES), index] = median
        means[0, index], means[1, index], means[2, index], means[3, index] = first, second, third, fourth
    return means


@inner_per_row
def _line(values: np.ndarray) -> tuple[float, float, float]:
    """The least-squares slope, which is a parabolic mean of the changes; the mean value; and the mean change."""
    steps, slope, total, drift = len(values), 0.0, np.float64(values[0]), 0.0
    later = values[1:]
    for index in range(steps - 1):
        change = clipped(later[index] - values[index], CHANGE_BOUND)
        slope += (index + 1.0) * (steps - 1.0 - index) * change
        total += later[index]
        drift += change
    return 6 * slope / max(steps**3 - steps, 1), total / steps, drift / max(steps - 1, 1)


@inner
def _autoregression(values: np.ndarray, ahead: int) -> tuple[np.ndarray, float]:
    """Fit by Burg's method, which keeps a pure cycle alive, and run on. Each reflection is shrunk by its evidence."""
    steps, mean = len(values), 0.0
    order = min(ORDER, steps // STEPS_A_COEFFICIENT)
    for value in values:
        mean += value / steps
    forward, backward = np.empty_like(values), np.empty_like(values)
    for index in range(steps):
        forward[index] = backward[index] = values[index] - mean
    coefficients, previous, unexplained = np.zeros(order), np.zeros(order), 1.0
    for depth in range(order):
        later, product, power = forward[depth + 1 :], np.float32(0), np.float32(1e-12)
        for index in range(len(later)):
            product += later[index] * backward[index]
            power += later[index] * later[index] + backward[index] * backward[index]
        reflection = np.float32(2 * product / power)
        reflection *= np.float32(reflection**2 / (reflection**2 + 2 * (1.000001 - reflection**2) / steps))
        for index in range(len(later)):
            ahead_error, behind_error = later[index], backward[index]
            later[index] = ahead_error - reflection * behind_error
            backward[index] = behind_error - reflection * ahead_error
        for lag in range(depth):
            previous[lag] = coefficients[lag]
        for lag in range(depth):
            coefficients[lag] -= reflection * previous[depth - 1 - lag]
        coefficients[depth] = reflection
        unexplained *= max(1 - float(reflection) ** 2, 0.0)
    path = np.zeros(order + ahead)
    for lag in range(order):
        path[lag] = values[steps - order + lag] - mean
    for index in range(order, order + ahead):
        for lag in range(order):
            path[index] += coefficients[lag] * path[index - 1 - lag]
    for index in range(order, order + ahead):
        path[index] += mean
    return path[order:], unexplained


@inner
def follow(values: np.ndarray, season: int, ahead: int) -> Levels:
    slopes, ends, middles, drift = np.empty(LINES), np.empty(LINES), np.empty(LINES), 0.0
    for line in range(LINES):
        wanted = LINE_SEASONS[line] * season + LINE_STEPS[line] if line < len(LINE_SEASONS) else len(values)
        steps = min(wanted, len(values))
        slopes[line], middles[line], drift = _line(values[len(values) - steps :])
        ends[line] = middles[line] + slopes[line] * (steps - 1) / 2
    path, unexplained = _autoregression(values[max(len(values) - AUTOREGRESSION_STEPS, 0) :], ahead)
    return Levels(_moving_means(values), slopes, ends, middles, drift, path, unexplained)
