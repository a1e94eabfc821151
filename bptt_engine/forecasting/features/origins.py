"""All that the decoder is told about forecasts from some origins, each for a few horizons.

Paths are distances from the context's newest value, in its unit. They depend on the history alone.
"""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.arrays import Array
from bptt_engine.forecasting.features import candidates, date_effects, dates, lags, like_days, summary
from bptt_engine.forecasting.features.context import (
    VALUE_BOUND,
    Ahead,
    Context,
    fill,
    gather,
    last_break,
    limits,
    normalize,
)
from bptt_engine.forecasting.features.history import History, Origin, clipped, era_at, value_at
from bptt_engine.forecasting.features.levels import follow
from bptt_engine.forecasting.features.outages import bridge_outages, steps_in_outage
from bptt_engine.forecasting.features.profiles import adjust
from bptt_engine.forecasting.features.regression import (
    Fit,
    Known,
    factor_at,
    fit_known,
    read_known,
    take_out,
    without_effect,
)
from bptt_engine.forecasting.features.shapes import SHAPES
from bptt_engine.forecasting.features.wild import drop_wild, restore_explained
from bptt_engine.forecasting.knots import KNOTS
from bptt_engine.jit import inner, inner_per_row, kernel


class Origins(NamedTuple):
    """float32. Each array is led by (origins,) and, from `horizons` on, by (origins, horizons)."""

    summary: Array
    lag_features: Array
    offsets: Array
    shapes: Array
    """(SHAPES, KNOTS): quantiles of the past, as distances from their median that average one."""
    horizons: Array
    """In an outage they count from the last step with a value, which is then the origin."""
    features: Array
    scale: Array
    """How far simple forecasts have lately been off at this horizon."""
    levels: Array
    """Candidates for the value, of which the decoder takes a mean."""
    trends: Array
    """Candidates for a trend to add to it."""
    effects: Array
    """Of recurring dates, and last that of the columns known ahead, negated."""
    sources: Array
    marks: Array
    phases: Array
    """(2,): of the short and the long season, from 0 to 1; -1 without one."""
    plans: Array
    """(known columns, 2): a number's standard value, and its distance from its recent mean."""
    limits: Array
    """(2,): the floor and the ceiling."""
    truth: Array
    """NaN if it is not known, or if there is nothing to learn."""


class Frame(NamedTuple):
    """float64, to turn the decoder's answers into values: `centre + unit * answer`, within `limits`."""

    centre: np.ndarray
    """(origins, horizons); NaN without any value."""
    unit: np.ndarray
    """(origins, horizons)"""
    naive: np.ndarray
    """(origins, horizons): the last season, or the last value."""
    limits: np.ndarray
    """(origins, 2)"""


def shapes(horizons: int, known_columns: int) -> Origins:
    """Of one origin."""
    return Origins(
        summary=(summary.FEATURES,),
        lag_features=(lags.LAGS, lags.LAG_FEATURES),
        offsets=(lags.LAGS, lags.OFFSETS),
        shapes=(SHAPES, len(KNOTS)),
        horizons=(horizons,),
        features=(horizons, candidates.FEATURES),
        scale=(horizons,),
        levels=(horizons, candidates.LEVELS),
        trends=(horizons, candidates.TRENDS),
        effects=(horizons, like_days.KINDS + 1),
        sources=(horizons, lags.LAGS, lags.CHANNELS),
        marks=(horizons, lags.MARKS, lags.LAGS),
        phases=(horizons, 2),
        plans=(horizons, known_columns, 2),
        limits=(horizons, 2),
        truth=(horizons,),
    )


def describe(history: History, known: Known, steps: np.ndarray, horizons: np.ndarray) -> tuple[Origins, Frame]:
    """Forecasts from each lane's step `steps`, for (lanes, count) `horizons` in ascending order."""
    one = shapes(horizons.shape[1], len(known.columns))
    origins = Origins(*(np.zeros((len(steps), *shape), np.float32) for shape in one))
    origins.scale[:], origins.truth[:] = 1, np.nan
    frame = Frame(
        np.full(horizons.shape, np.nan), np.zeros(horizons.shape), np.zeros(horizons.shape), np.zeros((len(steps), 2))
    )
    _describe_all(history, known, steps, horizons, origins, frame)
    return origins, frame


class _Blank(NamedTuple):
    """One origin's place in what `describe` returns."""

    out: Origins
    frame: Frame
    at: int
    horizons: np.ndarray
    on_wall: np.ndarray
    """Seasons follow the wall clock, on which a step ahead may lie an hour nearer or further."""


@kernel
def _describe_all(
    history: History, known: Known, steps: np.ndarray, horizons: np.ndarray, out: Origins, frame: Frame
) -> None:
    for at in range(len(steps)):
        lane = history.lanes[at]
        oldest = max(lane.start, steps[at] + 1 - history.lookback)
        waited = steps_in_outage(history, lane, steps[at], oldest)
        step, ahead, on_wall = steps[at] - waited, horizons[at].copy(), horizons[at].copy()
        origin = Origin(lane, step, era_at(lane, history.zone, step), oldest)
        for index in range(len(ahead)):
            horizon = ahead[index] + waited
            ahead[index] = on_wall[index] = out.horizons[at, index] = horizon
            if lane.short:
                offset = era_at(lane, history.zone, step + horizon).offset
                on_wall[index] = max(horizon + offset - origin.era.offset, 1)
        _describe(history, origin, known, _Blank(out, frame, at, ahead, on_wall))


@inner
def _describe(history: History, origin: Origin, known: Known, blank: _Blank) -> None:
    out, frame, at, horizons, on_wall = blank
    lane, past = origin.lane, gather(history, origin)
    if not len(past):
        return
    whole = past.copy() if len(known.columns) else past
    drop_wild(past, lane)
    past = past[last_break(past, lane) :]

    steps, farthest = len(past), max(horizons.max(), on_wall.max())
    table = read_known(history, origin, known, steps, farthest)
    if len(table):
        restore_explained(past, whole[len(whole) - steps :], table, known)
    floor, ceiling = limits(past)
    frame.limits[at, 0], frame.limits[at, 1] = floor, ceiling
    filled = past.copy()
    bridge_outages(filled, lane.short, floor)
    summary.describe_values(filled, floor, ceiling, out.summary[at])
    fill(filled, lane.short, floor)
    for index, horizon in enumerate(on_wall):
        frame.naive[at, index] = filled[lags.source_of(steps, lane.short if 0 < lane.short <= steps else 1, horizon)]

    fit = fit_known(past, table, known, lane.short)
    shifted = fit.support > 0 and not fit.multiplies
    if fit.support:
        take_out(past, fit)
        drop_wild(past, lane)
        lowest = -np.inf if shifted else 0.0
        bridge_outages(past, lane.short, lowest)
        fill(past, lane.short, lowest)
        filled = past
    never_negative = floor >= 0 and not shifted
    context = normalize(filled, never_negative)
    read = Origin(lane, origin.step, origin.era, origin.step + 1 - steps)
    diary = like_days.Diary(without_effect(history.ring[lane.row, lane.column], read, fit), history.holidays, read)
    # From day to day the network itself tells a special day from a new level. After hours of one it cannot.
    is_within_days = context.unit > 0 and dates.steps_a_day(lane) > 1
    ongoing = date_effects.take_out_ongoing(filled, context, diary) if is_within_days else 0.0
    if ongoing:
        context = normalize(filled, never_negative)
    _set_frame(history, origin, context, fit, blank)
    if context.unit:
        adjusted = adjust(context, lane)
        levels = follow(adjusted.values, max(lane.short, 1), farthest)
        _describe_paths(diary, candidates.survey(context, adjusted, levels, lane, out.shapes[at]), fit, ongoing, blank)
        for index, horizon in enumerate(horizons):
            place = steps - 1 + horizon
            candidates.describe_plans(table, known, steps, place, out.plans[at, index], out.features[at, index])


@inner_per_row
def _set_frame(history: History, origin: Origin, context: Context, fit: Fit, blank: _Blank) -> None:
    """Put the effect of the known columns back, and give the limits and the truth in the frame that results."""
    out, frame, at, lane = blank.out, blank.frame, blank.at, origin.lane
    for index, horizon in enumerate(blank.horizons):
        place = len(context.values) - 1 + horizon
        factor, shift = factor_at(fit, place), fit.effect[place] if fit.support and not fit.multiplies else 0.0
        centre, unit = context.anchor * factor + shift, context.unit * factor
        frame.centre[at, index], frame.unit[at, index] = centre, unit
        if context.unit:
            out.effects[at, index, like_days.KINDS] = clipped((context.anchor - centre) / unit, VALUE_BOUND)
            for side in range(2):
                out.limits[at, index, side] = clipped((frame.limits[at, side] - centre) / unit, VALUE_BOUND)
            actual = value_at(history.ring[lane.row, lane.column], origin.step + horizon, lane.start, lane.stop)
            out.truth[at, index] = clipped((actual - centre) / unit, VALUE_BOUND)


@inner
def _describe_paths(diary: like_days.Diary, past: candidates.View, fit: Fit, ongoing: float, blank: _Blank) -> None:
    origin = diary.origin
    out, at, lane, context = blank.out, blank.at, origin.lane, past.context
    reference = candidates.backtest(past, 1, out.features[at, 0])
    summary.describe_context(past, lane, fit, reference, out.summary[at])
    chosen = lags.choose_lags(lane, len(context.values))
    lags.describe_lags(context, lane, chosen, reference, out.lag_features[at], out.offsets[at])

    ordered, room = np.empty(lags.LAGS), np.empty((like_days.ROWS, like_days.COLUMNS))
    today = date_effects.measure_today(context, max(dates.steps_a_week(lane), 1), ongoing, room)
    for index, horizon in enumerate(blank.on_wall):
        here = at, index
        scale = out.scale[here] = candidates.backtest(past, horizon, out.features[here])
        ahead = Ahead(
            horizon, scale, out.features[here], out.levels[here], out.effects[here], out.sources[here], out.marks[here]
        )
        lags.read_sources(context, lane, chosen, out.lag_features[at], horizon, ahead.sources)
        dissent = lags.mark_sources(context, lane, chosen, out.offsets[at], ahead, ordered)
        candidates.describe_horizon(past, lane, ahead, reference, dissent)
        candidates.fill_levels(past, lane, chosen, horizon, ahead.levels, ordered)
        candidates.fill_trends(past, lane, horizon, out.trends[here])
        if dates.steps_a_day(lane):
            sure = candidates.fill_dates(diary, context, today, ahead, room)
            candidates.take_sure_date(sure, ahead, out.trends[here])
        for slot, period in enumerate((lane.short, lane.long)):
            wall_step = lane.phase + origin.step + origin.era.offset + horizon
            out.phases[at, index, slot] = wall_step % period / period if period else -1
