"""Classical decomposition of a context: the usual shape of each season, and the series without them."""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features.context import Context
from bptt_engine.forecasting.features.history import Lane, insert_in_order, middle_of
from bptt_engine.jit import inner, inner_per_row

LEAST_STEPS, LONG_CYCLES = 768, 6
"""The decomposition covers at least so many steps, and so many of the long season."""
SHORT_FADE, LONG_FADE = 0.94, 0.85
"""Each cycle counts this much of the one after it."""
RECENT_CYCLES = 9
OUTLIER_ERRORS = 2.0
USUAL_SWINGS, SWING_POWER = 2, 3
"""A cycle that swings more than so many times the recent ones counts less, by this power."""
LEAST_GAIN, MOST_GAIN = np.float32(0.1), np.float32(10)
"""Of a season's size, as the level moves."""
LEAST_WEIGHT, LEAST_MASS = 1e-6, 1e-4
SMOOTHED_PHASES = 96
"""A season of more steps is smoothed to about this many phases."""


class Adjusted(NamedTuple):
    values: np.ndarray
    """(steps,) float32: the end of the context, less its seasons. Each step is adjusted by other cycles alone."""
    short: np.ndarray
    """(period,) float32: what the short season adds to each of the next steps."""
    long: np.ndarray
    short_trust: float
    """How well other cycles foretell one: from 0 to 1."""
    long_trust: float


@inner
def _moving_mean(values: np.ndarray, width: int) -> np.ndarray:
    """Centred. Near either end it goes on along its slope over the nearest `width` steps."""
    steps, half = len(values), width // 2
    sums, means = np.zeros(steps + 1), np.empty(steps, np.float32)
    for index in range(steps):
        sums[index + 1] = sums[index] + values[index]
    inner, count = means[half:], steps - 2 * half
    outer_ends, inner_ends, inner_starts = sums[2 * half + 1 :], sums[width:], sums[2 * half + 1 - width :]
    for index in range(count):
        inner[index] = (outer_ends[index] + inner_ends[index] - inner_starts[index] - sums[index]) * (0.5 / width)
    reach = min(width, count - 1)
    first_slope = (inner[reach] - inner[0]) / max(reach, half)
    last_slope = (inner[count - 1] - inner[count - 1 - reach]) / max(reach, half)
    for distance in range(1, half + 1):
        means[half - distance] = inner[0] - distance * first_slope
        inner[count - 1 + distance] = inner[count - 1] + distance * last_slope
    return means


@inner
def _cycle_weights(deviations: np.ndarray, period: int, fade: float) -> np.ndarray:
    """Older cycles count less, and so do those that swing far more than the recent ones, as around a break."""
    steps = len(deviations)
    swings, ordered, count = np.empty(-(-steps // period)), np.empty(RECENT_CYCLES), 0
    for cycle in range(len(swings)):
        part, total = deviations[max(steps - (cycle + 1) * period, 0) : steps - cycle * period], np.float32(0)
        for index in range(len(part)):
            total += abs(part[index])
        swings[cycle] = total / len(part)
        if cycle < RECENT_CYCLES:
            count = insert_in_order(ordered, count, swings[cycle])
    weights, usual, weight = np.empty(steps, np.float32), USUAL_SWINGS * middle_of(ordered, count) + 1.0, 1.0
    for cycle in range(len(swings)):
        part = weights[max(steps - (cycle + 1) * period, 0) : steps - cycle * period]
        share = weight * min(1.0, usual / (swings[cycle] + 1e-20)) ** SWING_POWER
        for index in range(len(part)):
            part[index] = share
        weight = max(weight * fade, LEAST_WEIGHT)
    return weights


@inner_per_row
def _average_cycles(
    deviations: np.ndarray, weights: np.ndarray, totals: np.ndarray, masses: np.ndarray, others: np.ndarray
) -> None:
    """Sum by phase, where phase 0 is the next step's, and fill `others` with each step's mean over other cycles."""
    steps, period = len(deviations), len(totals)
    for phase in range(period):
        totals[phase] = masses[phase] = 0.0
    for leaving_out in (False, True):
        for stop in range(steps, 0, -period):
            first = max(stop - period, 0)
            part, shares, means = deviations[first:stop], weights[first:stop], others[first:stop]
            sums, counts = totals[period - len(part) :], masses[period - len(part) :]
            if leaving_out:
                for index in range(len(part)):
                    rest = counts[index] - shares[index]
                    means[index] = (sums[index] - np.float64(shares[index]) * part[index]) / (rest + LEAST_MASS)
            else:
                for index in range(len(part)):
                    sums[index] += np.float64(shares[index]) * part[index]
                    counts[index] += shares[index]


@inner
def _remove_season(values: np.ndarray, period: int, width: int, fade: float, zero: float) -> tuple[np.ndarray, float]:
    """Take a season, smoothed over `width`, out of `values`. Return its next cycle, and how far it is trusted.

    In a series that is never negative, the season grows with the level.
    """
    steps = len(values)
    if not 0 < period <= 2 * steps // 3:
        return np.zeros(1, np.float32), 0.0
    gains, deviations = _moving_mean(values, period), np.empty_like(values)
    level = np.float32(gains[steps - 1 - period // 4] - zero)
    for index in range(steps):
        gain = min(max((gains[index] - np.float32(zero)) / level, LEAST_GAIN), MOST_GAIN) if level > 0 else 1
        deviations[index], gains[index] = (values[index] - gains[index]) / np.float32(gain), gain
    smooth = _moving_mean(deviations, width) if width > 1 else deviations
    weights, others = _cycle_weights(deviations, period, fade), np.empty_like(values)
    totals, masses = np.empty(period), np.empty(period)
    _average_cycles(smooth, weights, totals, masses, others)

    error = mass = np.float32(0)
    for index in range(steps):
        error += weights[index] * abs(smooth[index] - others[index])
        mass += weights[index]
    tolerated = np.float32(OUTLIER_ERRORS * error / mass + 1e-6)
    for index in range(steps):
        weights[index] *= tolerated / max(abs(smooth[index] - others[index]), tolerated)
    _average_cycles(smooth, weights, totals, masses, others)

    agreement = power = np.float32(0)
    for index in range(steps):
        agreement += weights[index] * others[index] * deviations[index]
        power += weights[index] * others[index] * others[index]
    trust = np.float32(min(max(float(agreement / (power + 1e-20)), 0.0), 1.0))
    for index in range(steps):
        values[index] -= trust * gains[index] * others[index]
    profile = np.empty(period, np.float32)
    for phase in range(period):
        profile[phase] = trust * totals[phase] / (masses[phase] + LEAST_MASS)
    return profile, float(trust)


@inner
def adjust(context: Context, lane: Lane) -> Adjusted:
    steps = min(len(context.values), max(LEAST_STEPS, LONG_CYCLES * max(lane.short, lane.long)))
    values = context.values[len(context.values) - steps :].copy()
    width = 1 + lane.short // SMOOTHED_PHASES // 2 * 2
    short, short_trust = _remove_season(values, lane.short, width, SHORT_FADE, context.zero)
    # Where the short season does not divide the long one, as with weeks and years, only the slow shape recurs.
    nested = lane.short == 0 or lane.long % lane.short == 0
    long, long_trust = _remove_season(values, lane.long, width if nested else lane.short, LONG_FADE, context.zero)
    return Adjusted(values, short, long, short_trust, long_trust)
