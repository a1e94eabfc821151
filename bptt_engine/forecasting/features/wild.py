"""Values that say nothing of what comes next: a wild one, or a wild stretch that is over."""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features.history import Lane, insert_in_order
from bptt_engine.forecasting.features.regression import Known
from bptt_engine.jit import inlined, inner, inner_per_row

SAMPLE, LEAST_SAMPLE = 48, 6
"""The usual range is that of so many values, less their extremes."""
WILD_RANGES, STRETCH_RANGES, EDGE_RANGES = 8.0, 4.0, 1.5
"""How far beyond that range a wild value lies, or a wild stretch goes; and how far it stays while it lasts."""
WILD_SHARE, STRETCH_SHARE = 1 / 24, 1 / 6
"""Of the sample, what counts as extreme on either side. A stretch can be a good part of a short series."""
USUAL_STRETCHES = 3
"""So many stretches are a trait of the series."""
PLAUSIBLE_RANGES, FEW_CYCLES = 60.0, 3
"""A peak within so many ranges may be the season's, until there are enough cycles to tell."""
SMALL_SAMPLE = 12
"""The range of so many values is doubled."""
SEASONAL_SHARE = 0.25
"""An excursion recurs if another season has this share of it."""
DRIFTING_SEASON = 30
"""In a longer season a peak may come a step early or late, as a date does among weeks."""
UNUSUAL_NUMBER, UNUSUAL_SHARE = 2.0, 0.25
"""Of a column that is known ahead: in mean deviations, and as a category's share of the steps."""
MOST_EFFECT = 100.0
"""No such column is taken to explain more than this many times the largest other value."""
_GOLDEN = (5**0.5 - 1) / 2


class Usual(NamedTuple):
    low: float
    high: float
    width: float
    """Widened for a small sample. Zero if there is no telling."""


class Excursion(NamedTuple):
    first: int
    stop: int
    values: int
    """Zero if there is none."""
    peak: float
    """In ranges, and negative below."""


@inlined
def _usual(ordered: np.ndarray, count: int, extreme_share: float) -> Usual:
    extremes = 1 + int(count * extreme_share)
    low, high = ordered[extremes], ordered[count - 1 - extremes]
    return Usual(low, high, (1 + SMALL_SAMPLE / count) * (high - low or abs(high)))


@inlined
def _beyond(value: float, usual: Usual, side: float) -> float:
    """In ranges, on the side that has this sign."""
    return (value - usual.high if side > 0 else usual.low - value) / usual.width


@inner_per_row
def _next_excursion(past: np.ndarray, start: int, usual: Usual, ranges: float) -> Excursion:
    """The next run of values that goes so many ranges out. A hole does not end it."""
    low, high, first = usual.low - ranges * usual.width, usual.high + ranges * usual.width, start
    while first < len(past) and not (past[first] < low or past[first] > high):
        first += 1
    side = 1.0 if first < len(past) and past[first] > usual.high else -1.0
    while start < first < len(past) and _beyond(past[first - 1], usual, side) > EDGE_RANGES:
        first -= 1
    stop, values, peak = first, 0, 0.0
    while stop < len(past) and not _beyond(past[stop], usual, side) <= EDGE_RANGES:
        if not np.isnan(past[stop]):
            values, peak = values + 1, max(peak, _beyond(past[stop], usual, side))
        stop += 1
    return Excursion(first, stop, values, side * peak)


@inner_per_row
def _is_seasonal(past: np.ndarray, excursion: Excursion, usual: Usual, season: int) -> bool:
    """Whether the series went well out on the same side, a season before or after."""
    slack, least = int(season > DRIFTING_SEASON), min(SEASONAL_SHARE * abs(excursion.peak), WILD_RANGES)
    for lag in (-season, season):
        for place in range(max(excursion.first + lag - slack, 0), min(excursion.stop + lag + slack, len(past))):
            is_own = excursion.first <= place < excursion.stop
            if not is_own and _beyond(past[place], usual, excursion.peak) > least:
                return True
    return False


@inlined
def _may_recur(steps: int, excursion: Excursion, season: int) -> bool:
    """Whether its next turn is nearer than its last, in a season that is hardly known yet."""
    is_near = season / 2 < steps - excursion.stop < season
    return is_near and steps < FEW_CYCLES * season and abs(excursion.peak) < PLAUSIBLE_RANGES


@inner_per_row
def _drop(past: np.ndarray, excursion: Excursion, usual: Usual, lane: Lane) -> None:
    for season in (lane.short, lane.long):
        if season and _is_seasonal(past, excursion, usual, season):
            return
    if not _may_recur(len(past), excursion, max(lane.short, lane.long)):
        for place in range(excursion.first, excursion.stop):
            past[place] = np.nan


@inner_per_row
def _drop_stretches(past: np.ndarray, usual: Usual, lane: Lane) -> None:
    """One that has not ended may be a new level."""
    found, stretches = _next_excursion(past, 0, usual, STRETCH_RANGES), 0
    while found.values and stretches < USUAL_STRETCHES:
        stretches += found.values > 1
        found = _next_excursion(past, found.stop, usual, STRETCH_RANGES)
    if 0 < stretches < USUAL_STRETCHES:
        found = _next_excursion(past, 0, usual, STRETCH_RANGES)
        while found.values and found.stop < len(past):
            if found.values > 1:
                _drop(past, found, usual, lane)
            found = _next_excursion(past, found.stop, usual, STRETCH_RANGES)


@inner
def drop_wild(past: np.ndarray, lane: Lane) -> None:
    """Make them missing, unless they recur with a season."""
    ordered, count = np.empty(SAMPLE), 0
    for draw in range(min(SAMPLE, len(past))):
        place = draw if len(past) <= SAMPLE else int(draw * _GOLDEN % 1 * len(past))
        count = insert_in_order(ordered, count, past[place])
    if count < LEAST_SAMPLE:
        return
    usual = _usual(ordered, count, STRETCH_SHARE)
    if usual.high > usual.low and count >= 2 * LEAST_SAMPLE:
        _drop_stretches(past, usual, lane)
    usual = _usual(ordered, count, WILD_SHARE)
    found = _next_excursion(past, 0 if usual.width else len(past), usual, WILD_RANGES)
    while found.values:
        if found.values == 1:
            _drop(past, found, usual, lane)
        found = _next_excursion(past, found.stop, usual, WILD_RANGES)


@inner_per_row
def restore_explained(past: np.ndarray, whole: np.ndarray, table: np.ndarray, known: Known) -> None:
    """Put back from `whole` what was dropped where a column that is known ahead was unusual too, as in a rare sale."""
    largest = 0.0
    for value in past:
        largest = abs(value) if abs(value) > largest else largest
    for place in range(len(past)):
        if np.isnan(past[place]) and abs(whole[place]) <= MOST_EFFECT * largest:
            for column, row in enumerate(table):
                alike = 0
                for other in range(len(past) if known.categorical[column] else 0):
                    alike += row[other] == row[place]
                if 0 < alike < UNUSUAL_SHARE * len(past) or (not alike and abs(row[place]) > UNUSUAL_NUMBER):
                    past[place] = whole[place]
