"""All that the decoder is told about forecasts from some origins, each for a few horizons.

Paths are distances from the context's newest value, in its unit. They depend on the history alone.
"""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.arrays import Array
from bptt_engine.forecasting.features import candidates, dates, lags, summary
from bptt_engine.forecasting.features.context import VALUE_BOUND, fill, gather, last_break, limits, normalize
from bptt_engine.forecasting.features.history import History, Lane, clipped, era_at, value_at
from bptt_engine.forecasting.features.levels import follow
from bptt_engine.forecasting.features.profiles import adjust
from bptt_engine.forecasting.features.regression import Known, factor_at, fit_known, read_known, take_out
from bptt_engine.forecasting.features.shapes import SHAPES
from bptt_engine.forecasting.features.wild import drop_wild, restore_explained
from bptt_engine.forecasting.knots import KNOTS
from bptt_engine.jit import inner, kernel


class Origins(NamedTuple):
    """float32. Each array is led by (origins,) and, from `horizons` on, by (origins, horizons)."""

    summary: Array
    lag_features: Array
    offsets: Array
    shapes: Array
    """(SHAPES, KNOTS): quantiles of the past, as distances from their median that average one."""
    horizons: Array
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
        effects=(horizons, dates.KINDS + 1),
        sources=(horizons, lags.LAGS, lags.CHANNELS),
        marks=(horizons, lags.MARKS, lags.LAGS),
        phases=(horizons, 2),
        plans=(horizons, known_columns, 2),
        limits=(horizons, 2),
        truth=(horizons,),
    )


def describe(history: History, known: Known, steps: np.ndarray, horizons: np.ndarray) -> tuple[Origins, Frame]:
    """Forecasts from each lane's step `steps`, for (lanes, count) `horizons` in ascending order."""
    origins = Origins(
        *(np.zeros((len(steps), *shape), np.float32) for shape in shapes(horizons.shape[1], len(known[0])))
    )
    origins.horizons[:], origins.scale[:], origins.truth[:] = horizons, 1, np.nan
    frame = Frame(
        np.full(horizons.shape, np.nan), np.zeros(horizons.shape), np.zeros(horizons.shape), np.zeros((len(steps), 2))
    )
    _describe_all(history, known, steps, horizons, origins, frame)
    return origins, frame


@kernel
def _describe_all(
    history: History, known: Known, steps: np.ndarray, horizons: np.ndarray, out: Origins, frame: Frame
) -> None:
    for index in range(len(steps)):
        _describe(history, history.lanes[index], known, steps[index], horizons[index], index, out, frame)


@inner
def _describe(
    history: History, lane: Lane, known: Known, origin: int, horizons: np.ndarray, at: int, out: Origins, frame: Frame
) -> None:
    era = era_at(lane, history.zone, origin)
    past = gather(history, lane, origin, era)
    if not len(past):
        return
    whole = past.copy() if len(known.columns) else past
    drop_wild(past, lane)
    past = past[last_break(past, lane) :]

    # Seasons follow the wall clock, on which a step ahead may lie an hour nearer or further.
    on_wall = horizons.copy()
    for index, horizon in enumerate(horizons):
        if lane.short:
            on_wall[index] = max(horizon + era_at(lane, history.zone, origin + horizon).offset - era.offset, 1)
    steps, ahead = len(past), max(horizons.max(), on_wall.max())
    table = read_known(history, lane, known, origin, era, steps, ahead)
    if len(table):
        restore_explained(past, whole[len(whole) - steps :], table, known)
    floor, ceiling = limits(past)
    frame.limits[at, 0], frame.limits[at, 1] = floor, ceiling
    summary.describe_values(past, floor, ceiling, out.summary[at])
    filled = past.copy()
    fill(filled, lane.short, floor)
    for index, horizon in enumerate(on_wall):
        frame.naive[at, index] = filled[lags.source_of(steps, lane.short if 0 < lane.short <= steps else 1, horizon)]

    fit = fit_known(past, table, known, lane.short)
    shifted = fit.support > 0 and not fit.multiplies
    if fit.support:
        take_out(past, fit)
        drop_wild(past, lane)
        fill(past, lane.short, -np.inf if shifted else 0.0)
        filled = past
    context = normalize(filled, floor >= 0 and not shifted)
    if not context.unit:
        for index, horizon in enumerate(horizons):
            frame.centre[at, index] = context.anchor * factor_at(fit, steps - 1 + horizon)
            frame.centre[at, index] += fit.effect[steps - 1 + horizon] if shifted else 0.0
        return

    adjusted = adjust(context, lane)
    levels = follow(adjusted.values, max(lane.short, 1), ahead)
    past_view = candidates.survey(context, adjusted, levels, lane, out.shapes[at])
    reference = candidates.backtest(past_view, 1, out.features[at, 0])
    summary.describe_context(past_view, lane, fit, reference, out.summary[at])
    chosen = lags.choose_lags(lane, steps)
    lags.describe_lags(context, lane, chosen, reference, out.lag_features[at], out.offsets[at])

    scratch, values = np.empty((3, lags.LAGS)), history.ring[lane.row, lane.column]
    for index, horizon in enumerate(on_wall):
        features, sources, place = out.features[at, index], out.sources[at, index], steps - 1 + horizons[index]
        scale = out.scale[at, index] = candidates.backtest(past_view, horizon, features)
        lags.read_sources(context, lane, chosen, out.lag_features[at], horizon, sources)
        dissent = lags.mark_sources(
            context, lane, chosen, horizon, scale, out.offsets[at], sources, out.marks[at, index], scratch[0]
        )
        candidates.describe_horizon(past_view, lane, horizon, scale, reference, dissent, features)
        candidates.fill_levels(past_view, lane, chosen, horizon, out.levels[at, index], scratch[0])
        candidates.fill_trends(past_view, lane, horizon, out.trends[at, index])
        if dates.steps_a_day(lane):
            candidates.fill_dates(
                history, lane, context, origin, era, horizon, scale, out.levels[at, index], out.effects[at, index],
                features, scratch,
            )  # fmt: skip
        for slot, period in enumerate((lane.short, lane.long)):
            wall_step = lane.phase + origin + era.offset + horizon
            out.phases[at, index, slot] = wall_step % period / period if period else -1

        factor = factor_at(fit, place)
        centre, unit = context.anchor * factor + (fit.effect[place] if shifted else 0.0), context.unit * factor
        frame.centre[at, index], frame.unit[at, index] = centre, unit
        out.effects[at, index, dates.KINDS] = clipped((context.anchor - centre) / unit, VALUE_BOUND)
        candidates.describe_plans(table, known, steps, place, out.plans[at, index], features)
        out.limits[at, index, 0] = clipped((floor - centre) / unit, VALUE_BOUND)
        out.limits[at, index, 1] = clipped((ceiling - centre) / unit, VALUE_BOUND)
        actual = value_at(values, origin + horizons[index], lane.start, lane.stop)
        out.truth[at, index] = clipped((actual - centre) / unit, VALUE_BOUND)
