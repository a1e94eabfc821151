"""A numeric lane's rows, and the network's inputs. All that a lane carries is its *tracker*, a few moving averages."""

import numpy as np

from bptt_engine.jit import inlined, kernel
from bptt_engine.models.columns import INPUT_BOUND
from bptt_engine.models.series.rows import (
    CHANGE,
    DRIFT,
    FAST,
    JITTER,
    LARGEST,
    LEVEL,
    PHASE,
    SCALE,
    SEASON_WIDTH,
    SEASONS,
    SLOW,
    TRACES_A_SEASON,
    VALUE,
    bounded,
    clipped,
    first_trace,
    trace_columns,
    trace_in_force,
    unit_of,
)
from bptt_engine.models.series.traces import SCRATCH_ROWS, fill_seasons

# A tracker: the row's own fields, with a count in place of the value, then these, then each covariate's.
COUNT = VALUE
SEEN, WILD, CALM, TRACKER = range(CHANGE, CHANGE + 4)
COVARIATE_TRACKER = 3

BASE_INPUTS, SEASON_INPUTS, COVARIATE_INPUTS = 6, 2 + 2 * TRACES_A_SEASON, 2
FAST_RATE, SLOW_RATE, SCALE_RATE = 1 / 24, 1 / 300, 1 / 1000
WILD_SCALES = 20.0
TRUSTED_AFTER = 8
"""Values seen before the scale is trusted to call another one wild."""
RESCALE_AFTER = 32
"""Changes in a row, all negligible beside the usual one, that show the scale to be out of date."""

_TURN = 1024
_SINES = np.sin(np.arange(_TURN + _TURN // 4) * 2 * np.pi / _TURN)


@inlined
def _track_wild(state: np.ndarray, value: float) -> None:
    """One wild value only widens the scale a little. A second in a row is a new level, and many are a new scale."""
    if state[WILD] >= 1:
        state[FAST] += value - state[LEVEL]
        state[SLOW] += value - state[LEVEL]
        state[LEVEL] = value
    growth = max(1 / state[COUNT], SCALE_RATE) * WILD_SCALES
    state[SCALE] *= 1 + growth
    state[JITTER] *= 1 + growth
    state[WILD] += 1.25
    state[COUNT] = 1 if state[WILD] > 6 else state[COUNT] + 1


@inlined
def _track(state: np.ndarray, value: float) -> float:
    """Take a value into the tracker, and return how far the level moved."""
    if state[SEEN] == 0:
        state[LEVEL] = state[FAST] = state[SLOW] = value
    state[SEEN] = 1
    change, limit = value - state[LEVEL], WILD_SCALES * max(state[SCALE], state[JITTER])
    if state[COUNT] >= TRUSTED_AFTER and abs(change) > limit > 0:
        _track_wild(state, value)
        return 0.0
    state[WILD] *= 0.5
    state[LEVEL] = value

    if change != 0:
        state[CALM] = state[CALM] + 1 if abs(change) < 1e-3 * state[JITTER] else 0
    if state[CALM] >= RESCALE_AFTER:
        state[CALM], state[COUNT], state[FAST], state[SLOW] = 0, 1, value, value
    young = 1 / max(state[COUNT], 1)
    state[COUNT] += 1
    state[JITTER] += max(young, SCALE_RATE) * (abs(change) - state[JITTER])
    state[SCALE] += max(young, SCALE_RATE) * (abs(value - state[FAST]) - state[SCALE])
    state[DRIFT] += max(young, FAST_RATE) * (bounded(change, WILD_SCALES * state[JITTER]) - state[DRIFT])
    state[FAST] += max(1 / state[COUNT], FAST_RATE) * (value - state[FAST])
    state[SLOW] += max(1 / state[COUNT], SLOW_RATE) * (value - state[SLOW])
    return change


@inlined
def _standardize(state: np.ndarray, at: int, value: float) -> float:
    count, mean, spread = state[at] + 1, state[at + 1], state[at + 2]
    distance = value - mean
    if count > TRUSTED_AFTER and spread > 0:
        distance = bounded(distance, WILD_SCALES * spread)
    rate = max(1 / count, SCALE_RATE)
    state[at], state[at + 1] = count, mean + rate * distance
    state[at + 2] = spread + rate * (abs(distance) - spread) if count > 1 else 0.0
    return distance / unit_of(mean, state[at + 2]) if count > 1 else 0.0


@kernel
def encode(
    ring: np.ndarray,
    stream_rows: np.ndarray,
    first: np.ndarray,
    lengths: np.ndarray,
    keep: np.ndarray,
    margin: int,
    known_until: np.ndarray,
    sequence_start: np.ndarray,
    seasons: np.ndarray,
    calendar: np.ndarray,
    zone: np.ndarray,
    lookback: int,
    trackers: np.ndarray,
    targets: np.ndarray,
    numeric_covariates: np.ndarray,
    categorical_covariates: np.ndarray,
) -> np.ndarray:
    """Rows for each target of each stream. Past a lane's length only values and traces are filled in."""
    covariates = first_trace(seasons.shape[1]) + trace_columns(seasons.shape[1])
    width = covariates + len(numeric_covariates) + len(categorical_covariates)
    out = np.full((len(stream_rows) * len(targets), lengths.max() + margin, width), np.nan)
    state, sums, mask = np.empty(trackers.shape[2]), np.empty((SCRATCH_ROWS, out.shape[1])), ring.shape[2] - 1
    for stream, row in enumerate(stream_rows):
        for target, column in enumerate(targets):
            rows, values = out[stream * len(targets) + target], ring[row, column]
            begin, length = first[stream], lengths[stream]
            for index in range(min(length + margin, known_until[stream] - begin)):
                rows[index, VALUE] = clipped(values[(begin + index) & mask], LARGEST)

            for field in range(len(state)):
                state[field] = trackers[row, target, field]
            if begin == sequence_start[row]:
                state[SEEN] = 0  # The level starts afresh; the scale is a fair first guess.
            for index in range(length):
                value = rows[index, VALUE]
                rows[index, CHANGE] = 0.0 if np.isnan(value) else _track(state, value)
                if state[SEEN]:
                    for field in range(LEVEL, CHANGE):
                        rows[index, field] = state[field]
                for number, source in enumerate(numeric_covariates):
                    value = ring[row, source, (begin + index) & mask]
                    if not np.isnan(value):
                        at = TRACKER + COVARIATE_TRACKER * number
                        rows[index, covariates + number] = _standardize(state, at, bounded(value, LARGEST))
                for number, source in enumerate(categorical_covariates):
                    rows[index, covariates + len(numeric_covariates) + number] = ring[
                        row, source, (begin + index) & mask
                    ]
                if index + 1 == keep[stream]:
                    for field in range(len(state)):
                        trackers[row, target, field] = state[field]

            fill_seasons(
                rows,
                values,
                begin,
                length,
                margin,
                seasons[row],
                sequence_start[row],
                lookback,
                calendar[row],
                zone,
                sums,
            )
    return out


@kernel
def network_inputs(rows: np.ndarray, steps: int, season_slots: int, covariates: int) -> np.ndarray:
    """(steps, lanes, features): distances in each lane's own units, bounded."""
    size = BASE_INPUTS + SEASON_INPUTS * season_slots + COVARIATE_INPUTS * covariates
    out = np.zeros((steps, len(rows), size), np.float32)
    for lane in range(len(rows)):
        for step in range(steps):
            level = rows[lane, step, LEVEL]
            out[step, lane, 0] = np.isnan(rows[lane, step, VALUE])
            if np.isnan(level):
                continue
            inverse = 1 / unit_of(level, rows[lane, step, SCALE])
            change, jitter = rows[lane, step, CHANGE], unit_of(level, rows[lane, step, JITTER])
            out[step, lane, 1] = bounded(0.5 * change / jitter, INPUT_BOUND)
            out[step, lane, 2] = bounded(jitter * inverse, INPUT_BOUND) - 0.5
            out[step, lane, 3] = bounded((rows[lane, step, FAST] - level) * inverse, INPUT_BOUND)
            out[step, lane, 4] = bounded((rows[lane, step, SLOW] - level) * inverse, INPUT_BOUND)
            out[step, lane, 5] = bounded(rows[lane, step, DRIFT] / jitter, INPUT_BOUND)
            for slot in range(season_slots):
                at, feature = SEASONS + SEASON_WIDTH * slot, BASE_INPUTS + SEASON_INPUTS * slot
                if np.isnan(rows[lane, step, at + PHASE]):
                    continue
                angle = int(rows[lane, step, at + PHASE] * _TURN)
                out[step, lane, feature], out[step, lane, feature + 1] = _SINES[angle], _SINES[angle + _TURN // 4]
                for trace in range(TRACES_A_SEASON):
                    column = first_trace(season_slots) + trace_in_force(
                        rows, lane, step, TRACES_A_SEASON * slot + trace
                    )
                    now, following = rows[lane, step, column], rows[lane, step + 1, column]
                    out[step, lane, feature + 2 + 2 * trace] = bounded((now - level) * inverse, INPUT_BOUND)
                    out[step, lane, feature + 3 + 2 * trace] = bounded((following - now) * inverse, INPUT_BOUND)
            for number in range(covariates):
                value = rows[lane, step, first_trace(season_slots) + trace_columns(season_slots) + number]
                feature = size - COVARIATE_INPUTS * (number + 1)
                out[step, lane, feature], out[step, lane, feature + 1] = bounded(value, INPUT_BOUND), np.isnan(value)
    return out
