"""Candidate forecasts for one step ahead, and what is known of their worth."""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features import date_effects, like_days
from bptt_engine.forecasting.features.context import (
    ERROR_BOUND,
    VALUE_BOUND,
    Ahead,
    Context,
    log_ratio,
    mean_error,
    mean_until,
    recent_median,
    squashed,
)
from bptt_engine.forecasting.features.history import (
    Lane,
    clipped,
    insert_in_order,
    median_of_three,
    middle_of,
)
from bptt_engine.forecasting.features.lags import LAGS, SHORT_LAGS, source_of
from bptt_engine.forecasting.features.levels import LINES, RATES, Levels
from bptt_engine.forecasting.features.profiles import Adjusted
from bptt_engine.forecasting.features.regression import Known
from bptt_engine.forecasting.features.shapes import describe_shapes
from bptt_engine.jit import inlined, inner, inner_per_row

# Candidate levels: of the series as it is; of the adjusted one, with its seasons put back; then from seasons and dates.
LAST, SEASON_MEAN, NEAR_MEDIAN, FAR_MEDIAN, LONG_MEAN, LONGEST_MEAN, ZERO, ADJUSTED_LAST, ADJUSTED_MEANS = range(9)
SLOWEST_MEAN = ADJUSTED_MEANS + len(RATES) - 1
MOVING_MEDIAN, ADJUSTED_MEDIAN, SAMPLE_MEDIAN, LINE_ENDS = range(SLOWEST_MEAN + 1, SLOWEST_MEAN + 5)
STEADY_LEVELS = LINE_ENDS + LINES
AUTOREGRESSION, BOTH_SEASONS, SHORT_MEDIAN, LONG_MEDIAN, LIKE_DAYS = range(STEADY_LEVELS, STEADY_LEVELS + 5)
LEVELS = LIKE_DAYS + like_days.KINDS
NO_TREND, DAMPED_TRENDS, STRAIGHT_TRENDS, DRIFT, GROWTHS, TRENDS = 0, 1, 3, 6, 7, 9

# What describes a horizon.
REACH, NEARNESS, SEASONS_AHEAD, SHARE_OF_PAST, SINE, COSINE, CYCLE, SCALE, DISSENT, AT_PHASE, UNPLANNED = range(11)
BACKTESTS = UNPLANNED + 1
LASTING = BACKTESTS + 10
DATES = LASTING + 4
FEATURES = DATES + 2 * like_days.KINDS

LONG_STEPS, LONGEST_STEPS, LASTING_STEPS, LEAST_SEASON_STEPS = 192, 1024, 768, 4
NEAR_MEDIAN_STEPS, ADJUSTED_MEDIAN_STEPS, FAR_MEDIAN_STEPS = 5, 7, 48
SHORT_MEDIAN_LAGS, LONG_MEDIAN_CYCLES, MOVED_CYCLES = 7, 5, 3
ADJUSTED_BACKTESTS, LONG_BACKTESTS = 6, 7
"""The first so many are of the adjusted series, and over all `BACKTEST_STEPS`."""
LEAST_SCALE, MOST_LOG_GROWTH = 1e-3, 2.5
BACKTEST_STEPS, RECENT_STEPS, BACKTEST_SEASONS = 320, 24, 12
DAMPING = 0.88
"""Of a damped trend, for each step of a series without a season."""


class View(NamedTuple):
    """What all horizons from one origin share."""

    context: Context
    adjusted: Adjusted
    levels: Levels
    steady: np.ndarray
    """(STEADY_LEVELS,): the candidates that do not depend on the horizon, before seasons are put back."""
    median_residual: float


@inner
def survey(context: Context, adjusted: Adjusted, levels: Levels, lane: Lane, shapes: np.ndarray) -> View:
    """Also fill in the `shapes`."""
    steady, scratch, newest = np.zeros(STEADY_LEVELS), np.empty(FAR_MEDIAN_STEPS), len(context.values) - 1
    steady[SEASON_MEAN] = mean_until(context.sums, newest, max(lane.short, LEAST_SEASON_STEPS))
    steady[NEAR_MEDIAN] = recent_median(context.values, NEAR_MEDIAN_STEPS, scratch)
    steady[FAR_MEDIAN] = recent_median(context.values, len(scratch), scratch)
    steady[LONG_MEAN] = mean_until(context.sums, newest, LONG_STEPS)
    steady[LONGEST_MEAN] = mean_until(context.sums, newest, LONGEST_STEPS)
    steady[SAMPLE_MEDIAN], median_residual = describe_shapes(adjusted.values, levels.means[1], shapes)
    steady[ZERO] = steady[FAR_MEDIAN] if np.isnan(context.zero) else max(context.zero, steady[FAR_MEDIAN] - ERROR_BOUND)
    steady[ADJUSTED_LAST] = adjusted.values[-1]
    steady[ADJUSTED_MEDIAN] = recent_median(adjusted.values, ADJUSTED_MEDIAN_STEPS, scratch)
    for rate in range(len(levels.means)):
        steady[ADJUSTED_MEANS + rate] = levels.means[rate, -1]
    for line in range(LINES):
        steady[LINE_ENDS + line] = levels.ends[line]
    return View(context, adjusted, levels, steady, median_residual)


@inlined
def _testable(past: View, horizon: int) -> int:
    return max(min(horizon, len(past.adjusted.values) // 2), 1)


@inner_per_row
def backtest(past: View, horizon: int, features: np.ndarray) -> float:
    """Describe how simple forecasts have done at this horizon, and return the error of the best."""
    values, means, raw = past.adjusted.values, past.levels.means, past.context.values
    lag = _testable(past, horizon)
    bound = ERROR_BOUND * np.sqrt(lag)
    errors = (
        mean_error(values, values, lag, BACKTEST_STEPS, 0.0, bound),
        mean_error(values, means[1], lag, BACKTEST_STEPS, 0.0, bound),
        mean_error(values, means[2], lag, BACKTEST_STEPS, 0.0, bound),
        mean_error(values, means[3], lag, BACKTEST_STEPS, 0.0, bound),
        mean_error(values, values, lag, BACKTEST_STEPS, past.levels.slopes[-1] * lag, bound),
        mean_error(values, means[4], lag, BACKTEST_STEPS, 0.0, bound),
        mean_error(raw, raw, lag, BACKTEST_STEPS, 0.0, bound),
        mean_error(values, values, lag, RECENT_STEPS, 0.0, bound),
        mean_error(values, means[2], lag, RECENT_STEPS, 0.0, bound),
        mean_error(values, means[1], lag, 4 * RECENT_STEPS, 0.0, bound),
    )
    # A few steps can be fitted by chance, so the scale keeps a share of the unit that falls as they grow.
    scale = min(errors[:LONG_BACKTESTS]) + 1 / len(raw) + LEAST_SCALE
    for index, error in enumerate(errors):
        features[BACKTESTS + index] = log_ratio(error, scale) * (2 if index < ADJUSTED_BACKTESTS else 1)
    return scale * np.sqrt(horizon / lag)


@inner_per_row
def _describe_lasting(values: np.ndarray, near: np.ndarray, far: np.ndarray, lag: int, features: np.ndarray) -> None:
    """How much of the distance from a slow mean to a fast one has lasted `lag` steps, and how unusual it is now.

    Least squares listen to the large departures, so this tells a series that shifts from one that has episodes.
    """
    count = min(LASTING_STEPS, len(values) - lag)
    later, first = values[len(values) - count :], len(values) - count - lag
    fast, slow, product, power = near[first:], far[first:], np.float32(0), np.float32(1e-3)
    for index in range(count):
        product += (later[index] - slow[index]) * (fast[index] - slow[index])
        power += (fast[index] - slow[index]) * (fast[index] - slow[index])
    features[0] = 2 * clipped(float(product / power) - 0.5, 1.5)
    features[1] = 0.5 * np.log1p((near[-1] - far[-1]) ** 2 * count / power)


@inner_per_row
def describe_horizon(past: View, lane: Lane, ahead: Ahead, reference: float, dissent: float) -> None:
    horizon, scale, features = ahead.horizon, ahead.scale, ahead.features
    season, values, lag = max(lane.short, 1), past.adjusted.values, _testable(past, horizon)
    features[REACH] = np.log(horizon) / 2 - 1
    features[NEARNESS] = 1 / horizon
    features[SEASONS_AHEAD] = np.log(horizon / season) / 3
    features[SHARE_OF_PAST] = log_ratio(horizon, len(past.context.values)) / 2
    features[SCALE] = np.log(scale / reference)
    _describe_lasting(values, values, past.levels.means[1], lag, features[LASTING:])
    _describe_lasting(values, past.levels.means[1], past.levels.means[3], lag, features[LASTING + 2 :])
    if lane.short:
        features[SINE] = np.sin(2 * np.pi * horizon / season)
        features[COSINE] = np.cos(2 * np.pi * horizon / season)
        features[CYCLE] = np.log((horizon - 1) // season + 1)
        features[DISSENT] = log_ratio(dissent, scale)
        place, error, count = source_of(len(values), season, horizon), scale, 1
        while place >= lag and count <= BACKTEST_SEASONS:
            error += min(abs(values[place] - past.levels.means[1, place - lag]), ERROR_BOUND * scale)
            place, count = place - season, count + 1
        features[AT_PHASE] = log_ratio(error / count, scale)


@inlined
def _median_source(values: np.ndarray, lags: np.ndarray, horizon: int, ordered: np.ndarray, otherwise: float) -> float:
    count = 0
    for lag in lags:
        if lag:
            count = insert_in_order(ordered, count, values[source_of(len(values), lag, horizon)])
    return middle_of(ordered, count) if count else otherwise


@inner_per_row
def fill_levels(
    past: View, lane: Lane, lags: np.ndarray, horizon: int, levels: np.ndarray, ordered: np.ndarray
) -> None:
    """A candidate that does not exist repeats a sound one."""
    values, short, long = past.context.values, past.adjusted.short, past.adjusted.long
    seasons = short[(horizon - 1) % len(short)] + long[(horizon - 1) % len(long)]
    for index in range(STEADY_LEVELS):
        levels[index] = past.steady[index] + (seasons if index >= ADJUSTED_LAST else 0.0)
    for index in range(BOTH_SEASONS, LEVELS):
        levels[index] = levels[ADJUSTED_MEANS + 1]
    levels[AUTOREGRESSION] = past.levels.autoregression[horizon - 1] + seasons
    levels[SHORT_MEDIAN] = _median_source(values, lags[:SHORT_MEDIAN_LAGS], horizon, ordered, levels[SHORT_MEDIAN])

    cycle = lane.long // lane.short * lane.short if lane.short else 0
    if 0 < cycle < len(values) - lane.short:
        # The last short season, moved as it was moved in each of the last few long ones.
        last, count = source_of(len(values), lane.short, horizon), 0
        then = source_of(len(values), cycle, horizon)
        for back in range(min(last // cycle, MOVED_CYCLES)):
            count = insert_in_order(ordered, count, values[then - back * cycle] - values[last - (back + 1) * cycle])
        levels[BOTH_SEASONS] = values[last] + middle_of(ordered, count)
        levels[LONG_MEDIAN] = _median_source(values, lags[SHORT_LAGS : LAGS - 2], horizon, ordered, values[then])
        if lane.long == cycle:
            count = 0
            for back in range(min(then // cycle + 1, LONG_MEDIAN_CYCLES)):
                count = insert_in_order(ordered, count, values[then - back * cycle])
            levels[LONG_MEDIAN] = middle_of(ordered, count)


@inner_per_row
def fill_trends(past: View, lane: Lane, horizon: int, trends: np.ndarray) -> None:
    slopes, zero, pace = past.levels.slopes, past.context.zero, np.sqrt(max(lane.short, 1))
    damped = (1 - DAMPING ** (horizon / pace)) / (1 - DAMPING) * pace
    trends[DAMPED_TRENDS] = slopes[0] * damped
    trends[DAMPED_TRENDS + 1] = slopes[1] * damped
    for line in range(1, LINES):
        trends[STRAIGHT_TRENDS + line - 1] = slopes[line] * horizon
    trends[DRIFT] = past.levels.drift * horizon
    for line in (1, 2):
        level, now = past.levels.middles[line] - zero, past.levels.means[0, -1] - zero
        growth = trends[STRAIGHT_TRENDS + line - 1]
        if level > 0 and now > 0:
            growth = now * np.expm1(min(slopes[line] / level * horizon, MOST_LOG_GROWTH))
        trends[GROWTHS + line - 1] = clipped(growth, VALUE_BOUND)


@inner_per_row
def fill_dates(
    diary: like_days.Diary, context: Context, today: date_effects.Today, ahead: Ahead, room: np.ndarray
) -> float:
    """Describe the like days of each kind, and return the effect that is beyond doubt."""
    step, sure = diary.origin.step + ahead.horizon, 0.0
    usual = like_days.usual_at(diary, step, room[like_days.ORDERED])
    sought = like_days.Sought(diary, step, ahead.scale * context.unit, usual, True)
    for kind in range(like_days.KINDS):
        found, level = date_effects.recall_at_level(context, today, sought, kind, room)
        if found.days:
            ahead.levels[LIKE_DAYS + kind] = level
            ahead.effects[kind] = found.size
            ahead.features[DATES + 2 * kind] = 0.5 * np.log1p(found.days)
            ahead.features[DATES + 2 * kind + 1] = squashed(like_days.clarity(found, ahead.scale))
            part = date_effects.sure_part(found, ahead.scale, today)
            sure = part if abs(part) > abs(sure) else sure
    return sure


@inner_per_row
def take_sure_date(sure: float, ahead: Ahead, trends: np.ndarray) -> None:
    """Move an effect that is beyond doubt into every trend. Such days are too rare to learn to trust them."""
    for index in range(TRENDS):
        trends[index] += sure
    if sure:
        date_effects.take_out_copied(sure, ahead.levels[SHORT_MEDIAN], ahead.levels[:LIKE_DAYS], ahead)
    for kind in range(like_days.KINDS):
        taken = median_of_three(0.0, ahead.effects[kind], sure)
        ahead.levels[LIKE_DAYS + kind] -= taken
        ahead.effects[kind] -= taken


@inner_per_row
def describe_plans(
    table: np.ndarray, known: Known, steps: int, place: int, plans: np.ndarray, features: np.ndarray
) -> None:
    for column, row in enumerate(table):
        if np.isnan(row[place]):
            features[UNPLANNED] += 1 / len(table)
        elif not known.categorical[column]:
            total, count = 0.0, 0
            for value in row[max(steps - RECENT_STEPS, 0) : steps]:
                total += value if value == value else 0.0
                count += value == value
            plans[column, 0] = row[place]
            plans[column, 1] = row[place] - total / max(count, 1)
