"""The effect of columns that are known ahead, fitted to a lane's own past.

It is taken out of the context before anything else sees that, and put back into the forecast.
"""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features.history import SMALLEST, History, Origin, clipped, on_wall_clock, value_at
from bptt_engine.jit import inlined, inner, inner_per_row

KNOTS = (0.0, 1.2, -1.2)
"""Where a number's effect may bend, in mean deviations from its mean."""
JOINT_KNOTS = (0.5, 1.5, -1.0)
"""The same for the columns' joint effect, as a price bends with demand less supply."""
CATEGORIES = 8
"""Of a categorical column, so many first ones have an effect of their own."""
MOST_BENDING = 8
"""With more columns than this, effects are straight."""
FITTED_STEPS, HALF_LIFE = 2048, 700.0
STRAIGHT_PRIOR, BEND_PRIOR = 2.0, 12.0
"""Ridge penalties, in steps' worth of evidence."""
LEAST_EVIDENCE, STEPS_A_SEASONAL_ERROR = 4.0, 4
"""Errors of changes over a season are alike for a few steps, and count as fewer."""
CHANCE_GAIN = 0.7
"""What chance alone explains, for each coefficient over the steps of evidence. That much is given back."""
REWEIGHTINGS, OUTLIER_ERRORS = 2, 1.2
STANDARD_BOUND, LOG_EFFECT_BOUND = 8.0, 4.0
STANDARDIZING_ROUNDS, LEAST_REACH, REACH_A_STEP = 3, 27.0, 0.225
"""In mean deviations: how far from a column's mean a value is wild. One alone among n lies n / 2 away."""
FILLING_SEASONS, LEAST_SEASONS = 3, 4
"""So many seasons fill a column's holes, and so many are needed to regress on changes over a season."""
LEAST_POWER, LEAST_ERROR_SHARE = 0.1, 0.01
"""A penalty grows with its feature's power and with the error that is left, from these."""
DIAGONAL_GAIN = 1.0001
"""Beyond the rounding of float32, for columns that copy each other."""


class Known(NamedTuple):
    """The columns that are known ahead."""

    columns: np.ndarray
    """(columns,) int64: places in the ring."""
    categorical: np.ndarray
    """(columns,) bool"""
    first_label: int = 0
    """The id of a categorical column's first category."""


class Fit(NamedTuple):
    effect: np.ndarray
    """(context steps + steps ahead,): what the columns add to the value or, if `multiplies`, to its log."""
    multiplies: bool
    unexplained: float
    """The share of the error that is left."""
    support: float
    """Steps of evidence for each coefficient."""


NOTHING_KNOWN = Known(np.zeros(0, np.int64), np.zeros(0, np.bool_))


@inner
def read_known(history: History, origin: Origin, known: Known, past: int, ahead: int) -> np.ndarray:
    """(columns, past + ahead): categories as their ids, and numbers in mean deviations from their past mean."""
    lane, newest, era, oldest = origin
    table = np.empty((len(known.columns), past + ahead))
    for index, column in enumerate(known.columns):
        values, row = history.ring[lane.row, column], table[index]
        for place in range(past + ahead):
            row[place] = value_at(values, on_wall_clock(newest + 1 - past + place, era), oldest, lane.stop)
        if not known.categorical[index]:
            _standardize(row, past)
    return table


@inner_per_row
def _standardize(row: np.ndarray, past: int) -> None:
    """Each round leaves out what lay far from the last one's mean, so that a wild value does not flatten the rest."""
    mean, spread = 0.0, np.inf
    for _ in range(STANDARDIZING_ROUNDS):
        total = distance = 0.0
        count, last_mean, reach = 0, mean, max(REACH_A_STEP * past, LEAST_REACH) * spread
        for place in range(past):
            if abs(row[place] - last_mean) <= reach:
                total += row[place]
                count += 1
        mean = total / max(count, 1)
        for place in range(past):
            if abs(row[place] - last_mean) <= reach:
                distance += abs(row[place] - mean)
        if distance > 1e-12 * abs(total) or spread == np.inf:
            spread = distance / max(count, 1)
        else:
            mean = last_mean
    for place in range(len(row)):
        row[place] = clipped((row[place] - mean) / spread, STANDARD_BOUND) if spread > SMALLEST else 0.0


@inlined
def _hinge(value: float, knot: float) -> float:
    return max(value - knot if knot >= 0 else knot - value, 0.0)


@inner
def _basis(table: np.ndarray, known: Known, season: int) -> tuple[np.ndarray, np.ndarray]:
    """Features of each step, and their penalties. Where a column is missing they are as in the last few seasons.

    The last features are left for `_bend`.
    """
    bends, size = len(KNOTS) if len(table) <= MOST_BENDING else 0, 0
    for categorical in known.categorical:
        size += CATEGORIES if categorical else 1 + bends
    size += len(JOINT_KNOTS)
    basis, priors, feature = np.zeros((size, table.shape[1]), np.float32), np.full(size, BEND_PRIOR), 0
    for index, row in enumerate(table):
        for part in range(CATEGORIES if known.categorical[index] else 1 + bends):
            features, knot = basis[feature], KNOTS[max(part - 1, 0) % len(KNOTS)]
            for place, value in enumerate(row):
                if np.isnan(value):
                    seasons = min(FILLING_SEASONS, place // season)
                    for back in range(1, seasons + 1):
                        features[place] += features[place - back * season] / seasons
                elif known.categorical[index]:
                    features[place] = value == known.first_label + part
                else:
                    features[place] = _hinge(value, knot) if part else value
            priors[feature] = BEND_PRIOR if part and not known.categorical[index] else STRAIGHT_PRIOR
            feature += 1
    return basis, priors


@inlined
def _weighted_product(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(weights)):
        total += first[index] * second[index] * weights[index]
    return float(total)


@inner_per_row
def _solve(system: np.ndarray) -> None:
    """Gauss-Jordan on a positive definite matrix with one more column, which becomes the solution."""
    size = len(system)
    for pivot in range(size):
        for column in range(size, pivot - 1, -1):
            system[pivot, column] /= system[pivot, pivot]
        for row in range(size):
            for column in range(size if row != pivot else -1, pivot - 1, -1):
                system[row, column] -= system[row, pivot] * system[pivot, column]


@inner
def _regress(
    changes: np.ndarray, features: np.ndarray, priors: np.ndarray, recency: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """Robust ridge regression. Return the coefficients, and the mean absolute error before and after."""
    size, steps = features.shape
    system, weights, residuals = np.zeros((size, size + 1)), np.empty(steps, np.float32), changes.copy()
    evidence = before = after = 0.0
    for attempt in range(REWEIGHTINGS + 2):
        evidence = after = 0.0
        for step in range(steps):
            evidence += recency[step]
            after += recency[step] * abs(residuals[step])
        after /= evidence
        before = before if attempt else after
        if attempt > REWEIGHTINGS:
            break
        for step in range(steps):
            weights[step] = recency[step] / max(1.0, abs(residuals[step]) / (OUTLIER_ERRORS * after + 1e-20))
        for row in range(size):
            for column in range(row + 1):
                system[row, column] = system[column, row] = _weighted_product(features[row], features[column], weights)
            power = LEAST_POWER + system[row, row] / evidence
            system[row, row] += priors[row] * power * (after / before + LEAST_ERROR_SHARE)
            system[row, row] *= DIAGONAL_GAIN
            system[row, size] = _weighted_product(features[row], changes, weights)
        _solve(system)
        for step in range(steps):
            residuals[step] = changes[step]
        for row in range(size):
            for step in range(steps):
                residuals[step] -= np.float32(system[row, size]) * features[row, step]
    return system[:, size].copy(), before, after


class Changes(NamedTuple):
    """Of the last steps of a context, each over `lag` steps."""

    values: np.ndarray
    recency: np.ndarray
    """Zero where the change is missing."""
    lag: int
    unit: float
    log_level: float
    """The mean log of the values; minus infinity unless all are positive."""


@inner
def _changes(past: np.ndarray, lag: int, in_logs: bool) -> Changes:
    steps = max(min(FITTED_STEPS, len(past) - lag), 0)
    changes, recency = np.zeros(steps), np.zeros(steps, np.float32)
    weight, evidence, scale, log_level = 1.0, 1e-20, 0.0, 0.0
    for step in range(steps - 1, -1, -1):
        value, earlier = past[len(past) - steps + step], past[len(past) - steps + step - lag]
        if not np.isnan(value - earlier):
            log_value = np.log(value) if min(value, earlier) > 0 else -np.inf
            changes[step], recency[step] = log_value - np.log(earlier) if in_logs else value - earlier, weight
            evidence += weight
            scale += weight * abs(changes[step])
            log_level += weight * log_value
        weight *= 0.5 ** (1 / HALF_LIFE)
    values, unit = np.empty(steps, np.float32), scale / evidence if evidence > LEAST_EVIDENCE else 0.0
    for step in range(steps):
        values[step] = changes[step] / unit
    return Changes(values, recency, lag, unit, log_level / evidence)


@inner
def _fit(basis: np.ndarray, priors: np.ndarray, changes: Changes, past: int, multiplies: bool) -> Fit:
    steps, evidence = len(changes.values), 0.0
    features = np.empty((len(basis), steps), np.float32)
    for row in range(len(basis)):
        later, earlier = basis[row, past - steps :], basis[row, past - steps - changes.lag :]
        for step in range(steps):
            features[row, step] = later[step] - earlier[step]
    for weight in changes.recency:
        evidence += weight
    coefficients, before, after = _regress(changes.values, features, priors, changes.recency)
    support = evidence / len(basis) / min(changes.lag, STEPS_A_SEASONAL_ERROR)
    gain = max((before / (after + 1e-20)) ** 2 - 1, 1e-20)
    trust = max(0.0, 1 - CHANCE_GAIN / (support * gain))
    return Fit(_effect(basis, coefficients, trust * changes.unit, past), multiplies, after / before, support)


@inner_per_row
def _bend(basis: np.ndarray, effect: np.ndarray, past: int) -> None:
    """Fill in the last features from the joint effect."""
    spread = SMALLEST
    for place in range(past):
        spread += abs(effect[place]) / past
    for index, knot in enumerate(JOINT_KNOTS):
        for place in range(len(effect)):
            basis[len(basis) - 1 - index, place] = _hinge(clipped(effect[place] / spread, STANDARD_BOUND), knot)


@inner
def fit_known(past: np.ndarray, table: np.ndarray, known: Known, season: int) -> Fit:
    """Regress the changes over a season, or over a step, on those of the columns. `past` may have holes.

    A positive series is also fitted in logs, and the likelier fit is taken.
    """
    best, least = Fit(np.zeros(table.shape[1] if len(table) else 0), False, 1.0, 0.0), np.inf
    lag = season if 0 < LEAST_SEASONS * season <= len(past) else 1
    for attempt in range(2 if len(table) else 0):
        multiplies = attempt > 0
        changes = _changes(past, lag, multiplies)
        if not changes.unit > SMALLEST:
            break
        basis, priors = _basis(table, known, lag)
        fit = _fit(basis, priors, changes, len(past), multiplies)
        if len(table) > 1:
            _bend(basis, fit.effect, len(past))
            fit = _fit(basis, priors, changes, len(past), multiplies)
        misfit = np.log(fit.unexplained * changes.unit + SMALLEST) + (changes.log_level if multiplies else 0.0)
        if misfit < least:
            best, least = fit, misfit
        if changes.log_level == -np.inf:
            break
    return best


@inner
def _effect(basis: np.ndarray, coefficients: np.ndarray, factor: float, past: int) -> np.ndarray:
    """Measured from its mean over the past."""
    effect, mean = np.zeros(basis.shape[1]), 0.0
    for row in range(len(basis)):
        for place in range(len(effect)):
            effect[place] += coefficients[row] * basis[row, place]
    for place in range(past):
        mean += effect[place] / past
    for place in range(len(effect)):
        effect[place] = factor * (effect[place] - mean)
    return effect


@inlined
def factor_at(fit: Fit, place: int) -> float:
    return np.exp(clipped(fit.effect[place], LOG_EFFECT_BOUND)) if fit.multiplies else 1.0


@inner_per_row
def take_out(past: np.ndarray, fit: Fit) -> None:
    for place in range(len(past)):
        past[place] = past[place] / factor_at(fit, place) if fit.multiplies else past[place] - fit.effect[place]
