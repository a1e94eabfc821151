"""From the network's outputs to a forecast, and the gradient of its loss.

A forecast is the change from the lane's level, in the lane's unit. Candidate *paths* lead back to a moving mean, on
with the drift, or along a trace. The *linear* forecast weighs them by horizon, and learns from its own error. The
network corrects it, with a direct output for each horizon and gates on the paths, and sets the 80% band's width.
"""

from typing import Any

import numpy as np

from bptt_engine.jit import inlined, inlined_exactly, kernel
from bptt_engine.models.series.rows import (
    CHANGE,
    DRIFT,
    FAST,
    LEVEL,
    PERIOD,
    SCALE,
    SEASON_WIDTH,
    SEASONS,
    SLOW,
    TRACES_A_SEASON,
    VALUE,
    bounded,
    first_trace,
    trace_columns,
    trace_in_force,
    unit_of,
)

FAST_PATH, SLOW_PATH, BACK_PATH, DRIFT_PATH, BASE_PATHS = range(5)
"""Then two for each trace: the trace as it is, and shifted to start from the level."""
PATH_BOUND = 30.0
BAND_SHARE = 0.8
BAND_WEIGHT = 0.5
GATE_GAIN, LINEAR_GAIN = 0.3, 2.0
"""Gates learn slower, and the linear weights faster, than the rest of the network."""


def path_count(season_slots: int) -> int:
    return BASE_PATHS + 2 * TRACES_A_SEASON * season_slots


def output_count(season_slots: int, horizon: int) -> int:
    """A direct output and a width for each horizon; for each path a gate, and past one step a second for near ones."""
    return 2 * horizon + min(horizon, 2) * path_count(season_slots)


@inlined
def lay_out(rows: np.ndarray, lane: int, count: int, slots: int, traces: np.ndarray) -> None:
    """Copy a lane's traces, and last its values, so that each runs along memory."""
    for trace in range(len(traces) - 1):
        column = first_trace(slots) + trace
        for step in range(count):
            traces[trace, step] = rows[lane, step, column]
    for step in range(count):
        traces[-1, step] = rows[lane, step, VALUE]


@inlined_exactly
def fill_paths(rows: np.ndarray, lane: int, step: int, traces: np.ndarray, ahead: int, paths: np.ndarray) -> None:
    level = rows[lane, step, LEVEL]
    inverse = 1 / unit_of(level, rows[lane, step, SCALE])
    fast = bounded((rows[lane, step, FAST] - level) * inverse, PATH_BOUND)
    slow = bounded((rows[lane, step, SLOW] - level) * inverse, PATH_BOUND)
    back = bounded(-rows[lane, step, CHANGE] * inverse, PATH_BOUND)
    drift = bounded(rows[lane, step, DRIFT] * inverse, 1.0)
    for h in range(ahead):
        paths[FAST_PATH, h], paths[SLOW_PATH, h] = fast, slow
        paths[BACK_PATH, h], paths[DRIFT_PATH, h] = back, drift * (h + 1)
    for trace in range((len(paths) - BASE_PATHS) // 2):
        source = trace_in_force(rows, lane, step, trace)
        period = rows[lane, step, SEASONS + SEASON_WIDTH * (trace // TRACES_A_SEASON) + PERIOD]
        known = int(period) if ahead > 1 and period < ahead else ahead
        path, now, coming = BASE_PATHS + 2 * trace, traces[source, step], np.uint64(step + 1)
        for h in range(known):
            value = traces[source, coming + np.uint64(h)]
            paths[path, h] = bounded((value - level) * inverse, PATH_BOUND)
            paths[path + 1, h] = bounded((value - now) * inverse, PATH_BOUND)
        for h in range(known, ahead):  # Beyond one season the trace would hold the future, so it repeats.
            paths[path, h], paths[path + 1, h] = paths[path, h - known], paths[path + 1, h - known]


@kernel
def nearness(horizon: int) -> np.ndarray:
    return np.exp(-np.arange(horizon) * (4 / horizon)).astype(np.float32)


@inlined_exactly
def mix(
    outputs: np.ndarray, step: int, lane: int, weights: np.ndarray, near: np.ndarray, paths: np.ndarray, ahead: int,
    linear: np.ndarray, median: np.ndarray,
) -> None:  # fmt: skip
    count, horizon = weights.shape
    for h in range(ahead):
        linear[h], median[h] = 0, outputs[step, lane, h]
    for path in range(count):
        gate = np.float32(GATE_GAIN) * outputs[step, lane, 2 * horizon + path]
        near_gate = np.float32(0)
        if horizon > 1:
            near_gate = np.float32(GATE_GAIN) * outputs[step, lane, 2 * horizon + count + path]
        for h in range(ahead):
            linear[h] += np.float32(LINEAR_GAIN) * weights[path, h] * paths[path, h]
            median[h] += (gate + near_gate * near[h]) * paths[path, h]
    for h in range(ahead):
        median[h] += linear[h]


@inlined_exactly
def band_width(output: Any) -> Any:
    """Positive and smooth, like softplus, but without an exponential."""
    return np.float32(0.5) * (output + np.sqrt(output * output + np.float32(1)))


@kernel
def loss_and_gradients(
    outputs: np.ndarray, weights: np.ndarray, rows: np.ndarray, lengths: np.ndarray, skips: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """By lane, the pinball loss of the median and the band, and its count of targets. Then the gradients."""
    count, horizon = weights.shape
    losses, targets = np.zeros(len(rows)), np.zeros(len(rows))
    d_outputs, d_weights = np.zeros_like(outputs), np.zeros_like(weights)
    slots = (count - BASE_PATHS) // (2 * TRACES_A_SEASON)
    traces, near = np.empty((trace_columns(slots) + 1, rows.shape[1])), nearness(horizon)
    paths, linear, median = np.empty_like(weights), np.empty_like(weights[0]), np.empty_like(weights[0])
    arrays = outputs, weights, rows, traces, near, paths, linear, median, d_outputs, d_weights
    for lane in range(len(rows)):
        lay_out(rows, lane, lengths[lane] + horizon, slots, traces)
        if horizon == 1:  # A constant lets the compiler drop the loops over the horizon, which would cost fourfold.
            losses[lane], targets[lane] = _lane_loss(lane, skips[lane], lengths[lane], 1, *arrays)
        else:
            losses[lane], targets[lane] = _lane_loss(lane, skips[lane], lengths[lane], horizon, *arrays)
    return losses, targets, d_outputs, d_weights


@inlined
def _lane_loss(
    lane: int, first: int, stop: int, horizon: int, outputs: np.ndarray, weights: np.ndarray, rows: np.ndarray,
    traces: np.ndarray, near: np.ndarray, paths: np.ndarray, linear: np.ndarray, median: np.ndarray,
    d_outputs: np.ndarray, d_weights: np.ndarray,
) -> tuple[float, float]:  # fmt: skip
    count, share, loss, known = len(weights), np.float32(1 / horizon), 0.0, 0.0
    for step in range(first, stop):
        level, scale = rows[lane, step, LEVEL], rows[lane, step, SCALE]
        if not scale > 0:
            continue
        fill_paths(rows, lane, step, traces, horizon, paths)
        mix(outputs, step, lane, weights, near, paths, horizon, linear, median)
        inverse, coming = 1 / unit_of(level, scale), np.uint64(step + 1)
        for h in range(horizon):
            value, raw = traces[-1, coming + np.uint64(h)], outputs[step, lane, horizon + h]
            present = np.float32(0) if np.isnan(value) else share
            truth = bounded((value - level) * inverse, 2 * PATH_BOUND)
            error, width = median[h] - truth, band_width(raw)
            pull = BAND_WEIGHT * present * ((abs(error) <= width) - BAND_SHARE)
            loss += present * abs(error) + pull * (width - abs(error))
            known += float(present)
            d_outputs[step, lane, horizon + h] = pull * width / (2 * width - raw)
            # From here on, each forecast's array holds its gradient.
            linear[h] = present * _sign(linear[h] - truth)
            median[h] = d_outputs[step, lane, h] = present * _sign(error)
        for path in range(count):
            total, near_total = np.float32(0), np.float32(0)
            for h in range(horizon):
                d_weights[path, h] += np.float32(LINEAR_GAIN) * linear[h] * paths[path, h]
                total += median[h] * paths[path, h]
                near_total += median[h] * paths[path, h] * near[h]
            d_outputs[step, lane, 2 * horizon + path] = np.float32(GATE_GAIN) * total
            if horizon > 1:
                d_outputs[step, lane, 2 * horizon + count + path] = np.float32(GATE_GAIN) * near_total
    return loss, known


@inlined
def _sign(value: float) -> np.int32:
    return np.int32(value > 0) - np.int32(value < 0)
