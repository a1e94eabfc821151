"""Issue forecasts: one step ahead at every step, and the whole horizon at the newest step and for audits."""

import numpy as np

from bptt_engine.jit import inlined, inlined_exactly, kernel
from bptt_engine.models.series import audit as audits
from bptt_engine.models.series.audit import (
    BEHIND,
    DUE,
    ISSUED,
    LAST_SEASON,
    LINEAR,
    NETWORK,
    RIVALS,
    TREND,
    USUAL_LEVEL,
    USUAL_SEASON,
    WIDTH,
    ZERO,
)
from bptt_engine.models.series.features import TRUSTED_AFTER
from bptt_engine.models.series.head import (
    BASE_PATHS,
    PATH_BOUND,
    SLOW_PATH,
    band_width,
    fill_paths,
    lay_out,
    mix,
    nearness,
)
from bptt_engine.models.series.rows import (
    DRIFT,
    LAST,
    LEVEL,
    MANY,
    PERIOD,
    SCALE,
    SEASONS,
    TRACES_A_SEASON,
    VALUE,
    bounded,
    trace_columns,
    unit_of,
)

# A lane's `origin`, which with its `forecast` is all that a reader needs.
BASE, UNIT, FLOOR, NEVER_NEGATIVE = range(4)
NEVER_NEGATIVE_AFTER = 100
"""Values, none below zero, after which forecasts stay above it too."""
SPIKE_UNITS, MOST_UNITS = 10.0, 1e6


@kernel
def issue(
    outputs: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    lengths: np.ndarray,
    lanes: np.ndarray,
    ring: np.ndarray,
    targets: np.ndarray,
    slots: np.ndarray,
    first_steps: np.ndarray,
    sequence_start: np.ndarray,
    stride: int,
    levels: np.ndarray,
    band: np.ndarray,
    origin: np.ndarray,
    forecast: np.ndarray,
    audit: np.ndarray,
    notes: np.ndarray,
    calibration: np.ndarray,
    record: np.ndarray,
    expected: np.ndarray,
    deviation: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Walk each lane through its new steps. Return a tally of the audits, and which lanes had one begin or end."""
    count, horizon = weights.shape
    tally, audited = np.zeros(horizon + 3), np.zeros(len(lanes), np.bool_)
    season_slots = (count - BASE_PATHS) // (2 * TRACES_A_SEASON)
    traces, near = np.empty((trace_columns(season_slots) + 1, rows.shape[1])), nearness(horizon)
    paths, linear, median = np.empty_like(weights), np.empty_like(weights[0]), np.empty_like(weights[0])
    rivals, scored = np.zeros((RIVALS, horizon)), 0
    arrays = outputs, weights, rows, traces, near, paths, linear, median, rivals, notes, forecast
    for index, lane in enumerate(lanes):
        row, target = divmod(lane, len(targets))
        first, length = first_steps[index // len(targets)], lengths[index]
        if first == sequence_start[row]:
            origin[lane, BASE], notes[lane, DUE] = np.nan, 0
        lay_out(rows, index, length + horizon, season_slots, traces)
        until_audit = (stride // 2 + slots[row] + sequence_start[row] - first) % stride  # Streams take turns.
        for at in range(length):
            value, level, scale = rows[index, at, VALUE], rows[index, at, LEVEL], rows[index, at, SCALE]
            age = first + at - sequence_start[row]
            if not np.isnan(value):
                if not np.isnan(origin[lane, BASE]):
                    guess = max(origin[lane, BASE] + origin[lane, UNIT] * forecast[lane, 0, 0], origin[lane, FLOOR])
                    expected[scored + at, target] = guess
                    if origin[lane, UNIT] or age >= TRUSTED_AFTER:  # A first change has nothing to be measured by.
                        width = unit_of(origin[lane, BASE], origin[lane, UNIT]) * forecast[lane, 1, 0]
                        deviation[scored + at, target] = (value - guess) / width
                origin[lane, NEVER_NEGATIVE] = origin[lane, NEVER_NEGATIVE] + 1 if value >= 0 else -np.inf
            if first + at == notes[lane, DUE] > 0:
                audits.judge(
                    ring[row, targets[target]], first + at, audit[lane], notes[lane], levels, band, calibration[lane],
                    record[lane], tally,
                )  # fmt: skip
                audited[index] = True
            auditing, until_audit = until_audit == 0, until_audit - 1 if until_audit else stride - 1
            if np.isnan(level):
                continue

            ahead = horizon if auditing or at == length - 1 else 1
            if ahead > 1:
                _blend(index, at, lane, horizon, *arrays)
            else:
                _blend(index, at, lane, 1, *arrays)  # A constant lets the compiler drop the loops over the horizon.
            if season_slots and age >= 3 * rows[index, at, SEASONS + PERIOD]:
                _restore_spikes(index, at, lane, ahead, rows, traces, paths, forecast)
            unit = unit_of(level, scale) if scale > 0 else 0.0  # What never moved is forecast exactly.
            floor = 0.0 if origin[lane, NEVER_NEGATIVE] >= NEVER_NEGATIVE_AFTER else -np.inf
            origin[lane, BASE], origin[lane, UNIT], origin[lane, FLOOR] = level, unit, floor
            if auditing and scale > 0:
                for h in range(horizon):
                    for rival in range(RIVALS):
                        audit[lane, rival, h] = max(rivals[rival, h], (floor - level) / unit)
                    audit[lane, ISSUED, h] = max(forecast[lane, 0, h], (floor - level) / unit)
                    audit[lane, WIDTH, h] = forecast[lane, 1, h]
                notes[lane, audits.AUDIT_LEVEL], notes[lane, audits.AUDIT_UNIT] = level, unit
                notes[lane, DUE], audited[index] = first + at + horizon, True
        if target == len(targets) - 1:
            scored += length
    return tally, audited


@inlined
def _drop_spikes(paths: np.ndarray, ahead: int) -> None:
    """A spike that the mean of many seasons does not share was a one-off, and must not be forecast to recur."""
    for season in range(BASE_PATHS, len(paths), 2 * TRACES_A_SEASON):
        for path in range(season, season + 2 * MANY):
            usual = season + 2 * MANY + (path - season) % 2
            for h in range(ahead):
                if abs(paths[path, h]) > max(SPIKE_UNITS, 4 * abs(paths[usual, h])):
                    paths[path, h] = paths[usual, h]


@inlined
def _restore_spikes(
    index: int, at: int, lane: int, ahead: int, rows: np.ndarray, traces: np.ndarray, paths: np.ndarray,
    forecast: np.ndarray,
) -> None:  # fmt: skip
    """Paths are bounded, but a spike that comes every season is forecast at its full height."""
    last, many, level = BASE_PATHS + 2 * LAST, BASE_PATHS + 2 * MANY, rows[index, at, LEVEL]
    for h in range(ahead):
        if abs(paths[last, h] + paths[last + 1, h] + paths[many, h] + paths[many + 1, h]) == 4 * PATH_BOUND:
            height = traces[MANY, at + 1 + h % int(rows[index, at, SEASONS + PERIOD])] - level
            forecast[lane, 0, h] = bounded(height / unit_of(level, rows[index, at, SCALE]), MOST_UNITS)


@inlined_exactly
def _blend(
    index: int, at: int, lane: int, ahead: int, outputs: np.ndarray, weights: np.ndarray, rows: np.ndarray,
    traces: np.ndarray, near: np.ndarray, paths: np.ndarray, linear: np.ndarray, median: np.ndarray,
    rivals: np.ndarray, notes: np.ndarray, forecast: np.ndarray,
) -> None:  # fmt: skip
    """Fill in the rivals and the lane's forecast, for `ahead` steps."""
    fill_paths(rows, index, at, traces, ahead, paths)
    _drop_spikes(paths, ahead)
    mix(outputs, at, index, weights, near, paths, ahead, linear, median)
    inverse = 1 / unit_of(rows[index, at, LEVEL], rows[index, at, SCALE])
    trend = bounded(rows[index, at, DRIFT] * inverse, PATH_BOUND)
    zero = bounded(-rows[index, at, LEVEL] * inverse, PATH_BOUND)  # The median of an intermittent series.
    for h in range(ahead):
        rivals[NETWORK, h], rivals[LINEAR, h] = bounded(median[h], MOST_UNITS), bounded(linear[h], MOST_UNITS)
        rivals[TREND, h], rivals[USUAL_LEVEL, h], rivals[ZERO, h] = trend * (h + 1), paths[SLOW_PATH, h], zero
        if len(paths) > BASE_PATHS:
            rivals[LAST_SEASON, h] = paths[BASE_PATHS + 2 * LAST, h]
            rivals[USUAL_SEASON, h] = paths[BASE_PATHS + 2 * MANY + 1, h]
        blend = rivals[NETWORK, h]
        for rival in range(RIVALS):
            blend += notes[lane, rival] * rivals[rival, h]
        forecast[lane, 0, h] = blend if notes[lane, BEHIND] < 1 else rivals[LAST_SEASON, h]
        forecast[lane, 1, h] = band_width(bounded(outputs[at, index, weights.shape[1] + h], 1e3))
