"""What describes an origin as a whole. Every feature is free of the series' scale."""

import numpy as np

from bptt_engine.forecasting.features.candidates import FAR_MEDIAN, View
from bptt_engine.forecasting.features.context import ERROR_BOUND, log_ratio, mean_error, squashed
from bptt_engine.forecasting.features.history import Lane, clipped
from bptt_engine.forecasting.features.levels import LINES, RATES
from bptt_engine.forecasting.features.regression import Fit
from bptt_engine.jit import inner_per_row

RECENT_STEPS, PERSISTENCE_STEPS = 128, 768
MOST_STEPS, MOST_CYCLES, MOST_LONG_CYCLES, MOST_HEIGHT = 2000, 30, 8, 1e3
"""Beyond these, more makes no difference to the decoder."""
CHANGE_LAGS, VOLATILITY_STEPS, LAST_CHANGES = (1, 2, 4, 12, 36), (3, 12, 48), 4

MISSING, SINCE_VALUE, AT_FLOOR, AT_CEILING, REPEATS, LAST_AT_FLOOR, NEVER_NEGATIVE = range(7)
LENGTH, SEASON, CYCLES, LONG_CYCLES, NESTED, SHORT_TRUST, LONG_TRUST, UNEXPLAINED, REFERENCE = range(7, 16)
HEIGHT, SKEW, TAILS, RISES, FIT_ERROR, FIT_SUPPORT, FIT_MULTIPLIES, MEDIAN_RESIDUAL, PERSISTENCE = range(16, 25)
SLOPES = PERSISTENCE + len(RATES)
VARIOGRAM = SLOPES + LINES
VOLATILITY = VARIOGRAM + len(CHANGE_LAGS)
CHANGES = VOLATILITY + len(VOLATILITY_STEPS)
FEATURES = CHANGES + LAST_CHANGES


@inner_per_row
def describe_values(past: np.ndarray, floor: float, ceiling: float, features: np.ndarray) -> None:
    """What filling the holes and changing the unit would hide."""
    recent, since = past[max(len(past) - RECENT_STEPS, 0) :], 0
    missing = at_floor = at_ceiling = repeats = 0
    for index, value in enumerate(recent):
        missing += np.isnan(value)
        at_floor += value == floor
        at_ceiling += value == ceiling
        repeats += index > 0 and value == recent[index - 1]
        since = since + 1 if np.isnan(value) else 0
    features[MISSING] = np.sqrt(missing / len(recent))
    features[SINCE_VALUE] = np.log1p(since)
    features[AT_FLOOR] = 2 * at_floor / len(recent)
    features[AT_CEILING] = 2 * at_ceiling / len(recent)
    features[REPEATS] = 2 * repeats / len(recent)
    features[LAST_AT_FLOOR] = past[-1] == floor
    features[NEVER_NEGATIVE] = floor >= 0


@inner_per_row
def _describe_residuals(values: np.ndarray, means: np.ndarray, features: np.ndarray) -> None:
    first = max(len(values) - 2 * RECENT_STEPS, 1)
    size = square = signed_square = rises = 0.0
    for index in range(first, len(values)):
        residual = clipped(values[index] - means[index - 1], ERROR_BOUND)
        size += abs(residual)
        square += residual * residual
        signed_square += residual * abs(residual)
        rises += np.sign(values[index] - values[index - 1])
    features[SKEW] = 2 * signed_square / (square + 1e-12)
    features[TAILS] = np.log(square * (len(values) - first) / (size * size + 1e-12) + 0.1)
    features[RISES] = 2 * rises / (len(values) - first + 2)


@inner_per_row
def _variance(values: np.ndarray) -> float:
    """Of the last steps, but never of the first quarter, over which moving means are still settling."""
    recent, mean, total = values[max(len(values) // 4, len(values) - PERSISTENCE_STEPS) :], 0.0, 0.0
    for index in range(len(recent)):
        mean += recent[index] / len(recent)
    for index in range(len(recent)):
        total += (recent[index] - mean) ** 2
    return total / len(recent) + 1e-9


@inner_per_row
def describe_context(past: View, lane: Lane, fit: Fit, reference: float, features: np.ndarray) -> None:
    """`reference` is the usual error one step ahead."""
    values, steps, zero = past.adjusted.values, len(past.context.values), past.context.zero
    features[LENGTH] = np.log(min(steps, MOST_STEPS)) / 2 - 2.5
    features[SEASON] = np.log(max(lane.short, 1)) / 2
    features[CYCLES] = np.log1p(min(steps / lane.short, MOST_CYCLES)) / 2 if lane.short else 0.0
    features[LONG_CYCLES] = np.log1p(min(steps / lane.long, MOST_LONG_CYCLES)) if lane.long else 0.0
    features[NESTED] = lane.short > 0 and lane.long > 0 and lane.long % lane.short == 0
    features[SHORT_TRUST] = 2 * past.adjusted.short_trust
    features[LONG_TRUST] = 2 * past.adjusted.long_trust
    features[UNEXPLAINED] = 0.5 * np.log(past.levels.unexplained + 1e-3)
    features[REFERENCE] = np.log(reference)
    if not np.isnan(zero):
        features[HEIGHT] = 0.5 * squashed(min((past.steady[FAR_MEDIAN] - zero) / reference, MOST_HEIGHT))
    features[FIT_ERROR] = 2 * np.log(fit.unexplained + 0.02)
    features[FIT_SUPPORT] = 0.4 * np.log1p(fit.support)
    features[FIT_MULTIPLIES] = fit.multiplies
    _describe_residuals(values, past.levels.means[1], features)
    features[MEDIAN_RESIDUAL] = 2 * squashed(past.median_residual / reference)
    variance = _variance(values)
    for index, rate in enumerate(RATES):
        if_independent = variance * rate / (2 - rate)
        features[PERSISTENCE + index] = 0.7 * log_ratio(_variance(past.levels.means[index]), if_independent)
    for line, slope in enumerate(past.levels.slopes):
        features[SLOPES + line] = squashed(slope / reference * 3 * (line + 1))
    for index, lag in enumerate(CHANGE_LAGS):
        error = mean_error(values, values, max(min(lag, len(values) // 2), 1), 2 * RECENT_STEPS, 0.0, ERROR_BOUND * lag)
        features[VARIOGRAM + index] = log_ratio(error, reference)
    for index, recent in enumerate(VOLATILITY_STEPS):
        features[VOLATILITY + index] = log_ratio(mean_error(values, values, 1, recent, 0.0, np.inf), reference)
    for back in range(min(LAST_CHANGES, len(values) - 1)):
        features[CHANGES + back] = squashed((values[-1 - back] - values[-2 - back]) / reference)
