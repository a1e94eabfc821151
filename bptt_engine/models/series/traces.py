"""Guesses at each step from whole seasons before it, looked up in the ring of recent values."""

import numpy as np

from bptt_engine.jit import inlined, kernel
from bptt_engine.models.series.rows import (
    ANALOG,
    ANALOGS,
    CLOSE,
    LAST,
    MANY,
    PERIOD,
    PHASE,
    SEASON_WIDTH,
    SEASONS,
    SMALLEST,
    TRACES_A_SEASON,
    analog_trace,
    first_trace,
)

MANY_SHORT_SEASONS, FEW_LONG_SEASONS, MANY_LONG_SEASONS = 24, 4, 16
CANDIDATE_SEASONS, CONTEXT_STEPS = 56, 32
"""Analogs are those of so many past seasons whose steps up to this phase were most like the latest ones."""
LEAST_ANALOG_HORIZON = 4
SAME_LONG_PHASE_BONUS, AGE_PENALTY = 0.6, 0.01

_CONTEXT_WEIGHTS = np.exp(np.linspace(-2, 0, CONTEXT_STEPS))
_LOW, _HIGH, _MIDDLE, _FOUND, SCRATCH_ROWS = range(5)
_NEVER = -(2**62)


@inlined
def _era(calendar: np.ndarray, zone: np.ndarray, step: int) -> tuple[int, int, int, int]:
    """The offset from UTC at a step, how it last jumped, and the steps at which it did and next will; all in steps."""
    first_time, interval = calendar[1], calendar[2]
    if not interval or zone.shape[1] == 1:
        return zone[1, 0] // interval if interval else 0, 0, _NEVER, -_NEVER
    era = np.searchsorted(zone[0], first_time + step * interval, side="right") - 1
    offset = zone[1, era] // interval
    jump = offset - zone[1, era - 1] // interval if era else 0
    began = -((first_time - zone[0, era]) // interval) if era else _NEVER
    ends = -((first_time - zone[0, era + 1]) // interval) if era + 1 < zone.shape[1] else -_NEVER
    return offset, jump, began, ends


@inlined
def _a_season_or_more(lag: int, period: int) -> int:
    """Where clocks went forward, the same time of day lies nearer than a season, and so could be the future."""
    return lag if lag >= period else period + lag % period


@kernel
def fill_seasons(
    rows: np.ndarray,
    values: np.ndarray,
    begin: int,
    length: int,
    horizon: int,
    periods: np.ndarray,
    start: int,
    lookback: int,
    calendar: np.ndarray,
    zone: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Phases and traces for `length` steps from `begin`, and the traces that forecasts from them reach."""
    for slot, period in enumerate(periods):
        if not period:
            continue
        at, trace = SEASONS + SEASON_WIDTH * slot, first_trace(len(periods)) + TRACES_A_SEASON * slot
        count, done = length + min(horizon, period), 0
        while done < count:  # Seasons follow the wall clock, so each offset from UTC is a stretch of its own.
            offset, jump, jumped_at, ends = _era(calendar, zone, begin + done)
            stop, phase = min(count, ends - begin), (calendar[0] + begin + done + offset) % period
            for index in range(done, stop):
                rows[index, at + PERIOD], rows[index, at + PHASE] = period, phase / period
                phase = phase + 1 if phase + 1 < period else 0
            for echo in range(2 if slot else 1):  # The echo stands one shorter season further back.
                _clear(sums, done, stop)
                for back in range(1, (MANY_LONG_SEASONS if slot else MANY_SHORT_SEASONS) + 1):
                    lag = back * period + echo * periods[slot - 1]
                    earlier = _a_season_or_more(lag - jump, period)
                    if lag <= lookback and begin + stop - lag > start:
                        crossing = min(max(jumped_at + lag - begin, done), stop)
                        if earlier <= lookback:
                            _gather(values, begin - earlier, max(done, start + earlier - begin), crossing, sums)
                        _gather(values, begin - lag, max(crossing, start + lag - begin), stop, sums)
                    if not echo and back == (FEW_LONG_SEASONS if slot else 1):
                        _write_means(sums, done, stop, rows, trace + (CLOSE if slot else LAST))
                _write_means(sums, done, stop, rows, trace + (LAST if echo else MANY))
            done = stop
    if len(periods) and periods[0] and horizon >= LEAST_ANALOG_HORIZON:
        _fill_analogs(rows, values, begin, length, horizon, periods, start, lookback, calendar, zone, sums)


@inlined
def _clear(sums: np.ndarray, first: int, stop: int) -> None:
    for index in range(first, stop):
        sums[_LOW, index], sums[_HIGH, index] = np.inf, -np.inf
        sums[_MIDDLE, index] = sums[_FOUND, index] = 0


@inlined
def _gather(values: np.ndarray, origin: int, index: int, stop: int, sums: np.ndarray) -> None:
    """Add the values of steps `origin + index` and on to trimmed means. The extremes stay out: one may be wild."""
    while index < stop:
        place = (origin + index) & (len(values) - 1)
        run = min(stop - index, len(values) - place)
        for offset in range(run):  # Unsigned indices, loads first and plain choices, so that this vectorizes.
            value, at = values[np.uint64(place + offset)], np.uint64(index + offset)
            low, high, middle, found = sums[_LOW, at], sums[_HIGH, at], sums[_MIDDLE, at], sums[_FOUND, at]
            inner = value if value < high else high
            inner = inner if inner > low else low
            inner = inner if found >= 2 else 0.0
            sums[_MIDDLE, at] = middle + (inner if value == value else 0.0)
            sums[_LOW, at] = value if value < low else low
            sums[_HIGH, at] = value if value > high else high
            sums[_FOUND, at] = found + (1.0 if value == value else 0.0)
        index += run


@inlined
def _write_means(sums: np.ndarray, first: int, stop: int, rows: np.ndarray, column: int) -> None:
    for index in range(first, stop):
        found, ends = sums[_FOUND, index], (sums[_LOW, index] + sums[_HIGH, index]) / 2
        rows[index, column] = sums[_MIDDLE, index] / (found - 2) if found > 2 else ends


@kernel
def _fill_analogs(
    rows: np.ndarray,
    values: np.ndarray,
    begin: int,
    length: int,
    horizon: int,
    periods: np.ndarray,
    start: int,
    lookback: int,
    calendar: np.ndarray,
    zone: np.ndarray,
    sums: np.ndarray,
) -> None:
    period, size = periods[0], len(values)
    ahead = min(horizon, period)
    stride = max(8, -(-ahead // (ANALOGS - 1)))
    context, lags, distances = (
        np.empty(CONTEXT_STEPS),
        np.empty(CANDIDATE_SEASONS, np.int64),
        np.empty(CANDIDATE_SEASONS),
    )
    for anchor in range(begin - begin % stride, begin + length, stride):
        _, jump, jumped_at, next_jump_at = _era(calendar, zone, anchor)
        next_jump = _era(calendar, zone, next_jump_at)[1] if next_jump_at < anchor + stride + ahead else 0
        opening, found = anchor - CONTEXT_STEPS + 1, 0
        for index in range(CONTEXT_STEPS):
            context[index] = values[(opening + index) & (size - 1)]
        for back in range(1, CANDIDATE_SEASONS + 1):
            lag = _a_season_or_more(back * period - jump * (anchor - back * period < jumped_at), period)
            reach = max(lag, _a_season_or_more(lag - next_jump, period))
            if reach + CONTEXT_STEPS + stride > lookback or opening - reach < start:
                break
            distance = _distance(context, values, (opening - lag) & (size - 1)) * (1 + AGE_PENALTY * back)
            if len(periods) > 1 and periods[1] and back * period % periods[1] == 0:
                distance *= SAME_LONG_PHASE_BONUS
            if distance < np.inf:
                lags[found], distances[found] = lag, distance + SMALLEST
                found += 1
        if not found:
            continue

        first, stop = max(anchor - begin, 0), min(anchor + stride - begin, length)
        _clear(sums, first, stop + ahead)
        nearest, crossing = distances[:found].min(), min(max(next_jump_at - begin, first), stop + ahead)
        for candidate in range(found):
            weight = (nearest / distances[candidate]) ** 4
            if weight > 0.05:
                lag, later = lags[candidate], _a_season_or_more(lags[candidate] - next_jump, period)
                _weigh_in(values, begin - lag, first, crossing, weight, sums)
                _weigh_in(values, begin - later, crossing, stop + ahead, weight, sums)
        trace = analog_trace(len(periods), anchor // stride % ANALOGS)
        for index in range(first, stop + ahead):
            rows[index, first_trace(len(periods)) + trace] = sums[_MIDDLE, index] / sums[_FOUND, index]
        for index in range(first, stop):
            rows[index, ANALOG] = trace


@inlined
def _weigh_in(values: np.ndarray, origin: int, index: int, stop: int, weight: float, sums: np.ndarray) -> None:
    while index < stop:
        place = (origin + index) & (len(values) - 1)
        run = min(stop - index, len(values) - place)
        for offset in range(run):
            value, at = values[np.uint64(place + offset)], np.uint64(index + offset)
            total, found = sums[_MIDDLE, at], sums[_FOUND, at]
            sums[_MIDDLE, at] = total + weight * (value if value == value else 0.0)
            sums[_FOUND, at] = found + (weight if value == value else 0.0)
        index += run


@inlined
def _distance(context: np.ndarray, values: np.ndarray, place: int) -> float:
    """Mean absolute difference, with half of a difference in level forgiven."""
    if place + CONTEXT_STEPS > len(values):
        return np.inf  # Where the ring wraps, one candidate is given up for a loop that vectorizes.
    absolute = signed = present = 0.0
    for index in range(CONTEXT_STEPS):
        difference = context[np.uint64(index)] - values[np.uint64(place + index)]
        weight = _CONTEXT_WEIGHTS[np.uint64(index)] * (1.0 if difference == difference else 0.0)
        difference = difference if difference == difference else 0.0
        absolute += weight * abs(difference)
        signed += weight * difference
        present += weight
    return (absolute - abs(signed) / 2) / present
