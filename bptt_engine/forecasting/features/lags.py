"""The seasonal lags that the decoder attends over: how each has done lately, and what it says of a step ahead."""

import numpy as np

from bptt_engine.forecasting.features.context import (
    ERROR_BOUND,
    MOST_GROWTH,
    Ahead,
    Context,
    growth_since,
    log_ratio,
    mean_around,
    mean_error,
    mean_until,
    squashed,
)
from bptt_engine.forecasting.features.history import Lane, insert_in_order, middle_of
from bptt_engine.intervals import DAYS
from bptt_engine.jit import inlined, inner, inner_per_row

SHORT_LAGS, LAGS = 10, 16
"""The first are multiples of the short season, and the rest of the longer ones."""
DAYS_A_YEAR = 365.2425
FAST_STEPS, MIDDLE_STEPS, MEDIAN_STEPS, LEAST_GAIN_STEPS = 3, 12, 5, 4
NEAR_STEPS, FAR_STEPS, FAR_SEASONS = (6, 128), (48, 512), 6
"""A lag is tried on the last season and on the last few, within these bounds."""
LAG_ERROR_BOUND = 4 * ERROR_BOUND
SMOOTHED_PHASES, COMPARED_PHASES = 40, 12
"""A source is smoothed, and compared with its like, over one part in so many of a season to either side."""
TRIALS, UNTRIED_DISSENTS, LEAST_DISSENT = 3, 1.5, 0.2
"""How often a lag is tried at one phase; its error without a trial; and the least usual dissent, in scales."""

# What describes a lag.
EXISTS, CYCLES, IN_LONG_SEASON, OFF_SHORT_SEASON, SUPPORT, MOVED, GAIN, ERRORS = range(8)
LAG_FEATURES = ERRORS + 6
# How far the series has moved since a lag, by the last value, three means and a median.
LAST_OFFSET, FAST_OFFSET, MIDDLE_OFFSET, SEASON_OFFSET, MEDIAN_OFFSET, OFFSETS = range(6)
# A lag's *source* for a step ahead: the value there, four corrections to it, and its distance from the other sources.
VALUE, SMOOTHING, GROWTH, SWELL, DRIFT, DISSENT, CHANNELS = range(7)
# What can count against a source: that it is the odd one out, and that its lag failed at this phase before.
ODD, UNLIKE, MARKS = range(3)


@inlined
def _period(lane: Lane, season: int) -> float:
    """A season that stands for the year is a fraction longer than its whole steps."""
    year = DAYS_A_YEAR / lane.size if lane.unit == DAYS else 0.0
    return year if int(year) == season else float(season)


@inner
def choose_lags(lane: Lane, steps: int) -> np.ndarray:
    """Zero where the context is too short for one."""
    lags, short, long = np.zeros(LAGS, np.int64), lane.short, lane.long
    for index in range(LAGS if short else 0):
        number = index - SHORT_LAGS
        if number < 0 or not long:
            lag = round((index + 1) * _period(lane, short))
        elif lane.longest and number >= LAGS - SHORT_LAGS - 2:
            lag = (LAGS - index) * lane.longest
        elif long % short == 0:
            lag = (SHORT_LAGS * short // long + 1 + number) * long
        else:  # In turn, the same phase of the long season and the nearest same phase of the short one.
            exact = (1 + number // 2) * _period(lane, long)
            lag = round(exact) if number % 2 else round(exact / short) * short
        lags[index] = lag if lag <= steps else 0
    return lags


@inlined
def _offset(context: Context, lag: int, steps: int) -> float:
    newest = len(context.values) - 1
    steps = min(steps, newest + 1 - lag)
    return mean_until(context.sums, newest, steps) - mean_until(context.sums, newest - lag, steps) if steps else 0.0


@inner_per_row
def _gain(context: Context, lag: int, steps: int) -> float:
    """By what share the last `steps` swing more than those a lag before, shrunk by how little that explains."""
    values, newest = context.values, len(context.values) - 1
    steps = min(steps, newest + 1 - lag)
    if steps < LEAST_GAIN_STEPS:
        return 0.0
    later, earlier = values[newest + 1 - steps :], values[newest + 1 - steps - lag :]
    then, moved = np.float32(mean_until(context.sums, newest - lag, steps)), np.float32(_offset(context, lag, steps))
    product = swing = change = np.float32(0)
    for index in range(steps):
        difference = later[index] - earlier[index] - moved
        product += difference * (earlier[index] - then)
        swing += (earlier[index] - then) ** 2
        change += difference**2
    gain = min(max(float(product / (swing + 1e-9)), -1.0), MOST_GROWTH)
    return gain * abs(product) / np.sqrt(np.float64(swing) * change + 1e-18)


@inner
def describe_lags(
    context: Context, lane: Lane, lags: np.ndarray, reference: float, features: np.ndarray, offsets: np.ndarray
) -> None:
    """Fill in (LAGS, LAG_FEATURES) and (LAGS, OFFSETS). Errors are given relative to `reference`."""
    values, season = context.values, max(lane.short, 1)
    steps, ordered = len(values), np.empty(MEDIAN_STEPS)
    changes = np.zeros(steps, np.float32)
    for index in range(1, steps):
        changes[index] = values[index] - values[index - 1]
    near = min(max(season, NEAR_STEPS[0]), NEAR_STEPS[1])
    far = min(max(FAR_SEASONS * season, FAR_STEPS[0]), FAR_STEPS[1])
    for index, lag in enumerate(lags):
        if not lag:
            continue
        described, moved, count = features[index], offsets[index], 0
        for place, width in enumerate((1, FAST_STEPS, MIDDLE_STEPS, season)):
            moved[place] = _offset(context, lag, width)
        for place in range(max(steps - len(ordered), lag), steps):
            count = insert_in_order(ordered, count, values[place] - values[place - lag])
        moved[MEDIAN_OFFSET] = middle_of(ordered, count)

        described[EXISTS] = 1
        described[CYCLES] = 0.5 * np.log(lag / season)
        described[IN_LONG_SEASON] = lane.long > 0 and (lag % lane.long == 0 or index >= SHORT_LAGS)
        described[OFF_SHORT_SEASON] = lane.long > 0 and lag % season != 0
        described[SUPPORT] = 0.5 * np.log(min(steps - lag + 1, far) / far)
        described[MOVED] = squashed(abs(moved[SEASON_OFFSET]) / reference)
        described[GAIN] = _gain(context, lag, near)
        errors = (
            mean_error(values, values, lag, FAST_STEPS, 0.0, LAG_ERROR_BOUND),
            mean_error(values, values, lag, near, 0.0, LAG_ERROR_BOUND),
            mean_error(values, values, lag, far, 0.0, LAG_ERROR_BOUND),
            mean_error(values, values, lag, near, _offset(context, lag, near), LAG_ERROR_BOUND),
            mean_error(values, values, lag, far, _offset(context, lag, far), LAG_ERROR_BOUND),
            mean_error(changes, changes, lag, far, 0.0, LAG_ERROR_BOUND),
        )
        for place, error in enumerate(errors):
            described[ERRORS + place] = 0.7 * log_ratio(error, reference) if steps > lag else 0.0


@inlined
def source_of(steps: int, lag: int, horizon: int) -> int:
    """The newest place in the context that lies whole lags before a step ahead."""
    return steps - lag + (horizon - 1) % lag


@inner_per_row
def read_sources(
    context: Context, lane: Lane, lags: np.ndarray, features: np.ndarray, horizon: int, sources: np.ndarray
) -> None:
    """Fill in (LAGS, CHANNELS), but for the dissent."""
    values, sums, season = context.values, context.sums, max(lane.short, 1)
    newest = len(values) - 1
    level = mean_until(sums, newest, season)
    for index, lag in enumerate(lags):
        if lag:
            source, then = source_of(len(values), lag, horizon), mean_until(sums, max(newest - lag, season - 1), season)
            slow_shape = index >= SHORT_LAGS and lane.long % season != 0
            reach = season // 2 if slow_shape else max(1, season // SMOOTHED_PHASES)
            growth = growth_since(context, then, level) - 1
            sources[index, VALUE] = values[source]
            sources[index, SMOOTHING] = mean_around(sums, source, reach) - values[source]
            sources[index, GROWTH] = (values[source] - then) * growth
            swing = values[source] - mean_until(sums, max(newest - lag, 0), FAST_STEPS)
            sources[index, SWELL] = swing * features[index, GAIN]
            sources[index, DRIFT] = mean_until(sums, max(source, season - 1), season) - then


@inner_per_row
def mark_sources(
    context: Context, lane: Lane, lags: np.ndarray, moved: np.ndarray, ahead: Ahead, ordered: np.ndarray
) -> float:
    """Fill in the sources' dissent and their marks. Return the median dissent."""
    horizon, scale, sources, marks = ahead.horizon, ahead.scale, ahead.sources, ahead.marks
    steps, count = len(context.values), 0
    for index in range(LAGS):
        sources[index, DISSENT] = sources[index, VALUE] + moved[index, SEASON_OFFSET] if lags[index] else np.nan
        count = insert_in_order(ordered, count, sources[index, DISSENT])
    middle, count = middle_of(ordered, count), 0
    for index in range(LAGS):
        sources[index, DISSENT] = abs(sources[index, DISSENT] - middle) if lags[index] else 0.0
        count = insert_in_order(ordered, count, sources[index, DISSENT] if lags[index] else np.nan)
    usual = middle_of(ordered, count)

    season = max(lane.short, 1)
    cycle = lane.long if 0 < lane.long < steps // 2 and lane.long % season == 0 else season
    for index, lag in enumerate(lags):
        if lag:
            back, unlike, trials = steps - 1 + horizon - source_of(steps, lag, horizon), 0.0, 0
            target = source_of(steps, cycle, horizon)
            while trials < TRIALS and target >= back:
                then = mean_around(context.sums, target - back, season // COMPARED_PHASES)
                unlike += abs(mean_around(context.sums, target, season // COMPARED_PHASES) - then)
                target, trials = target - cycle, trials + 1
            marks[ODD, index] = np.log1p(sources[index, DISSENT] / (usual + LEAST_DISSENT * scale))
            marks[UNLIKE, index] = np.log1p((unlike / trials if trials else UNTRIED_DISSENTS * usual) / scale)
    return usual
