"""The effect of columns that are known ahead, fitted to a lane's own past.

It is taken out of the context before anything else sees that, and put back into the forecast.
"""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features.history import (
    LARGEST,
    SMALLEST,
    History,
    Origin,
    clipped,
    on_wall_clock,
    value_at,
)
from bptt_engine.forecasting.features.ridge import regress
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
STANDARD_BOUND, LOG_EFFECT_BOUND = 8.0, 4.0
STANDARDIZING_ROUNDS, LEAST_REACH, REACH_A_STEP = 3, 27.0, 0.225
"""In mean deviations: how far from a column's mean a value is wild. One alone among n lies n / 2 away."""
FILLING_SEASONS, LEAST_SEASONS = 3, 4
"""So many seasons fill a column's holes, and so many are needed to regress on changes over a season."""
MOST_DELAY, LEAST_DELAY_EVIDENCE = 6, 16.0
"""An effect may also come up to so many steps late. Its evidence is its size in standard errors, squared."""
RESTING_SHARE = 0.02
"""A season that falls to this share of its mean rests at zero. In logs, its nights would outweigh its days."""
ADDED, IN_LOGS, BY_PHASE, FORMS = range(4)
"""The forms that the effects can take."""


class Known(NamedTuple):
    """The columns that are known ahead."""

    columns: np.ndarray
    """(columns,) int64: places in the ring."""
    categorical: np.ndarray
    """(columns,) bool"""
    first_label: int = 0
    """The id of a categorical column's first category."""


class Basis(NamedTuple):
    features: np.ndarray
    """(features, context steps + steps ahead) float32"""
    priors: np.ndarray
    """(features,): their penalties."""
    straight: np.ndarray
    """(features,) bool: a number or a category itself, and no bend."""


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
def _basis(table: np.ndarray, known: Known, season: int) -> Basis:
    """Where a column is missing, its features are as in the last few seasons.

    With several columns, the last features are left for `_bend`.
    """
    bends, size = len(KNOTS) if len(table) <= MOST_BENDING else 0, 0
    for categorical in known.categorical:
        size += CATEGORIES if categorical else 1 + bends
    size += len(JOINT_KNOTS) if len(table) > 1 else 0
    basis, priors, feature = np.zeros((size, table.shape[1]), np.float32), np.full(size, BEND_PRIOR), 0
    straight = np.zeros(size, np.bool_)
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
            straight[feature] = part == 0 or known.categorical[index]
            priors[feature] = STRAIGHT_PRIOR if straight[feature] else BEND_PRIOR
            feature += 1
    return Basis(basis, priors, straight)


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
def _fit(basis: Basis, changes: Changes, past: int, multiplies: bool) -> Fit:
    size, steps, evidence = len(basis.features), len(changes.values), 0.0
    moves = np.empty((size, steps), np.float32)
    for row in range(size):
        later, earlier = basis.features[row, past - steps :], basis.features[row, past - steps - changes.lag :]
        for step in range(steps):
            moves[row, step] = later[step] - earlier[step]
    for weight in changes.recency:
        evidence += weight
    coefficients, before, after = regress(changes.values, moves, basis.priors, changes.recency)
    support = evidence / size / min(changes.lag, STEPS_A_SEASONAL_ERROR)
    gain = max((before / (after + 1e-20)) ** 2 - 1, 1e-20)
    trust = max(0.0, 1 - CHANCE_GAIN / (support * gain))
    return Fit(_effect(basis.features, coefficients, trust * changes.unit, past), multiplies, after / before, support)


@inner_per_row
def _bend(features: np.ndarray, effect: np.ndarray, past: int) -> None:
    """Fill in the last features from the joint effect."""
    spread = SMALLEST
    for place in range(past):
        spread += abs(effect[place]) / past
    for index, knot in enumerate(JOINT_KNOTS):
        for place in range(len(effect)):
            features[len(features) - 1 - index, place] = _hinge(clipped(effect[place] / spread, STANDARD_BOUND), knot)


@inner_per_row
def _best_delay(feature: np.ndarray, residuals: np.ndarray, changes: Changes, past: int) -> int:
    """After how many steps a feature clearly explains some of what a fit has left; zero if it never does."""
    first, best, most = past - len(residuals), 0, LEAST_DELAY_EVIDENCE
    for delay in range(1, MOST_DELAY + 1):
        product = power = 0.0
        for step in range(delay, len(residuals)):
            change = feature[first + step - delay] - feature[first + step - delay - changes.lag]
            product += change * residuals[step]
            power += (change * residuals[step]) ** 2
        evidence = product**2 / (power + SMALLEST)
        if evidence > most:
            best, most = delay, evidence
    return best


@inner
def _with_delays(basis: Basis, fit: Fit, changes: Changes, past: int) -> Basis:
    """With a feature in front for each effect that comes late, as that of an advertisement does."""
    features, priors, straight = basis
    residuals, first = np.empty_like(changes.values), past - len(changes.values)
    for step in range(len(residuals)):
        explained = (fit.effect[first + step] - fit.effect[first + step - changes.lag]) / changes.unit
        residuals[step] = changes.recency[step] * (changes.values[step] - explained)
    delays, added = np.zeros(len(features), np.int64), 0
    for row in range(len(features)):
        if straight[row]:
            delays[row] = _best_delay(features[row], residuals, changes, past)
            added += delays[row] > 0
    size = added + len(features)
    wider = Basis(
        np.empty((size, features.shape[1]), np.float32), np.full(size, STRAIGHT_PRIOR), np.ones(size, np.bool_)
    )
    delayed = 0
    for row in range(len(features)):
        wider.priors[added + row] = priors[row]
        wider.straight[added + row] = straight[row]
        for place in range(features.shape[1]):
            wider.features[added + row, place] = features[row, place]
            if delays[row]:
                wider.features[delayed, place] = features[row, max(place - delays[row], 0)]
        delayed += delays[row] > 0
    return wider


@inner
def _phase_shares(past: np.ndarray, season: int) -> np.ndarray:
    """The series' mean at each point of its season, as a share of their mean. All zero if none is positive."""
    means, counts, mean = np.zeros(season), np.zeros(season), 0.0
    for place, value in enumerate(past):
        if not np.isnan(value):
            counts[place % season] += 1
            means[place % season] += (value - means[place % season]) / counts[place % season]
    for phase in range(season):
        means[phase] = max(means[phase], 0.0)
        mean += means[phase] / season
    for phase in range(season):
        means[phase] /= max(mean, SMALLEST)
    return means


@inner_per_row
def _scale_by_phase(features: np.ndarray, shares: np.ndarray) -> None:
    """As clouds matter only by day."""
    for row in range(len(features)):
        for place in range(features.shape[1]):
            features[row, place] *= shares[place % len(shares)]


@inner
def _fit_form(past: np.ndarray, table: np.ndarray, known: Known, changes: Changes, form: int) -> Fit:
    basis = _basis(table, known, changes.lag)
    if form == BY_PHASE:
        _scale_by_phase(basis.features, _phase_shares(past, changes.lag))
    fit = _fit(basis, changes, len(past), form == IN_LOGS)
    wider = _with_delays(basis, fit, changes, len(past))
    if len(table) > 1:
        _bend(wider.features, fit.effect, len(past))
    if len(table) > 1 or len(wider.priors) > len(basis.priors):
        return _fit(wider, changes, len(past), form == IN_LOGS)
    return fit


@inner
def fit_known(past: np.ndarray, table: np.ndarray, known: Known, season: int) -> Fit:
    """Regress the changes over a season, or over a step, on those of the columns. `past` may have holes.

    Effects that add are compared with ones that multiply, and the likelier fit is taken. They multiply the
    season's shape or, in logs, a positive series itself.
    """
    best, least = Fit(np.zeros(table.shape[1] if len(table) else 0), False, 1.0, 0.0), np.inf
    if not len(table):
        return best
    lag, lowest = season if 0 < LEAST_SEASONS * season <= len(past) else 1, np.inf
    for value in past:
        lowest = value if value < lowest else lowest
    shares = _phase_shares(past, lag)
    has_logs, has_shape = lowest > 0 and shares.min() > RESTING_SHARE, shares.max() > shares.min()
    for form in range(FORMS):
        if (form == IN_LOGS and not has_logs) or (form == BY_PHASE and not has_shape):
            continue
        changes = _changes(past, lag, form == IN_LOGS)
        if not changes.unit > SMALLEST:
            break
        fit = _fit_form(past, table, known, changes, form)
        misfit = np.log(fit.unexplained * changes.unit + SMALLEST) + (changes.log_level if form == IN_LOGS else 0.0)
        if misfit < least:
            best, least = fit, misfit
    return best


@inner
def _effect(features: np.ndarray, coefficients: np.ndarray, factor: float, past: int) -> np.ndarray:
    """Measured from its mean over the past."""
    effect, mean = np.zeros(features.shape[1]), 0.0
    for row in range(len(features)):
        for place in range(len(effect)):
            effect[place] += coefficients[row] * features[row, place]
    for place in range(past):
        mean += effect[place] / past
    for place in range(len(effect)):
        effect[place] = factor * (effect[place] - mean)
    return effect


@inlined
def factor_at(fit: Fit, place: int) -> float:
    return np.exp(clipped(fit.effect[place], LOG_EFFECT_BOUND)) if fit.multiplies else 1.0


@inlined
def _less_effect(value: float, fit: Fit, place: int) -> float:
    return value / factor_at(fit, place) if fit.multiplies else value - fit.effect[place]


@inner_per_row
def take_out(past: np.ndarray, fit: Fit) -> None:
    for place in range(len(past)):
        past[place] = _less_effect(past[place], fit, place)


@inner
def without_effect(values: np.ndarray, origin: Origin, fit: Fit) -> np.ndarray:
    """A column of a ring, so that a date which a plan already explains does not count twice."""
    if not fit.support:
        return values
    rest = values.copy()
    for place in range(origin.step + 1 - origin.oldest):
        at = on_wall_clock(origin.oldest + place, origin.era) & (len(values) - 1)
        rest[at] = _less_effect(clipped(values[at], LARGEST), fit, place)
    return rest
