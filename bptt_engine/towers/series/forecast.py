"""Issue forecasts, and check a sample of them against what then happened.

Every few dozen steps a lane keeps its whole forecast for an *audit*. Once the horizon has passed, the audit adjusts
the lane's quantiles, records skill and coverage, and sets the blend of network, linear and naive forecasts.
"""

import numpy as np

from bptt_engine.data.report import COUNT, COVERED, NAIVE_ERROR
from bptt_engine.jit import inlined, kernel
from bptt_engine.towers.series.head import BASE_PATHS, PATH_BOUND, band_width, fill_paths, lay_out, mix, nearness
from bptt_engine.towers.series.rows import DRIFT, LEVEL, SCALE, TRACES_A_SEASON, VALUE, bounded, trace_columns, unit_of

# An audit's paths: the rival forecasts, and then what was issued.
NETWORK, LINEAR, LAST_VALUE, LAST_SEASON, TREND, ISSUED, WIDTH, AUDIT_PATHS = range(8)
RIVALS = ISSUED
# An audit's notes: the share of each rival, less the network's first share of one; then these.
DUE, AUDIT_LEVEL, AUDIT_UNIT, AUDITS, PRODUCTS = range(RIVALS, RIVALS + 5)
AUDIT_NOTES = PRODUCTS + RIVALS**2
"""`PRODUCTS` begins a matrix of the recent products of the rivals' errors."""

NEVER_NEGATIVE_AFTER = 100
RECORD_AUDITS, BLEND_AUDITS = 64, 200
PRIOR_AUDITS = 0.5
_PRIOR_SHARES = np.array([0.7, 0.3, 0.0, 0.0, 0.0])
CALIBRATION_RATE = 0.03


def audit_stride(horizon: int) -> int:
    """A prime, so that audits visit every phase of a season."""
    return next(n for n in range(max(horizon + 1, 11), 4 * horizon + 12) if all(n % d for d in range(2, n)))


def prior_quantiles(levels: np.ndarray) -> np.ndarray:
    """Those of a Laplace distribution whose 80% band has a half-width of one."""
    return np.sign(0.5 - levels) * np.log(2 * np.minimum(levels, 1 - levels)) / np.log(5)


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
    steps: np.ndarray,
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
    traces = np.empty((trace_columns(season_slots) + 1, rows.shape[1]))
    paths, near, median = np.empty_like(weights), nearness(horizon), np.empty_like(weights[0])
    linear = np.empty_like(median)
    rivals, base = np.zeros((RIVALS, horizon)), 0
    for index, lane in enumerate(lanes):
        row, target = divmod(lane, len(targets))
        length = lengths[index]
        if steps[row] == sequence_start[row]:
            origin[lane, 0], notes[lane, DUE] = np.nan, 0
        lay_out(rows, index, length + horizon, season_slots, traces)
        until_audit = (stride // 2 + slots[row] + sequence_start[row] - steps[row]) % stride  # Streams take turns.
        for at in range(length):
            step, value = steps[row] + at, rows[index, at, VALUE]
            guess = max(origin[lane, 0] + origin[lane, 1] * forecast[lane, 0, 0], origin[lane, 2])
            expected[base + at, target] = guess + 0 * value + 0 * origin[lane, 0]
            deviation[base + at, target] = (value - expected[base + at, target]) / (
                origin[lane, 1] * forecast[lane, 1, 0]
            )

            if step == notes[lane, DUE] and step:
                _settle(
                    ring[row, targets[target]],
                    step,
                    audit[lane],
                    notes[lane],
                    levels,
                    band,
                    calibration[lane],
                    record[lane],
                    tally,
                )
                audited[index] = True
            if not np.isnan(value):
                origin[lane, 3] = origin[lane, 3] + 1 if value >= 0 else -np.inf
            level, scale = rows[index, at, LEVEL], rows[index, at, SCALE]
            auditing, until_audit = until_audit == 0, until_audit - 1 if until_audit else stride - 1
            if np.isnan(level):
                continue
            unit, ahead = unit_of(level, scale), horizon if auditing or at == length - 1 else 1
            fill_paths(rows, index, at, traces, ahead, paths)
            mix(outputs, at, index, weights, near, paths, ahead, linear, median)
            trend = bounded(rows[index, at, DRIFT] / unit, PATH_BOUND)
            for h in range(ahead):
                rivals[NETWORK, h], rivals[TREND, h] = bounded(median[h], 1e6), trend * (h + 1)
                rivals[LAST_SEASON, h] = paths[BASE_PATHS, h] if count > BASE_PATHS else 0
                rivals[LINEAR, h] = bounded(linear[h], 1e6)
                blend = rivals[NETWORK, h]
                for rival in range(RIVALS):
                    blend += notes[lane, rival] * rivals[rival, h]
                forecast[lane, 0, h] = blend
                forecast[lane, 1, h] = band_width(bounded(outputs[at, index, horizon + h], 1e3))
            floor = 0.0 if origin[lane, 3] >= NEVER_NEGATIVE_AFTER else -np.inf
            origin[lane, 0], origin[lane, 1], origin[lane, 2] = level, unit, floor

            if auditing and scale > 0:
                for h in range(horizon):
                    for rival in range(RIVALS):
                        audit[lane, rival, h] = max(rivals[rival, h], (floor - level) / unit)
                    audit[lane, ISSUED, h], audit[lane, WIDTH, h] = forecast[lane, 0, h], forecast[lane, 1, h]
                notes[lane, DUE], notes[lane, AUDIT_LEVEL], notes[lane, AUDIT_UNIT] = step + horizon, level, unit
                audited[index] = True
        if target == len(targets) - 1:
            base += length
    return tally, audited


@kernel
def _settle(
    values: np.ndarray,
    step: int,
    audit: np.ndarray,
    notes: np.ndarray,
    levels: np.ndarray,
    band: np.ndarray,
    calibration: np.ndarray,
    record: np.ndarray,
    tally: np.ndarray,
) -> None:
    horizon = audit.shape[1]
    truth, present = np.empty(horizon), 0
    for h in range(horizon):
        value = values[(step - horizon + 1 + h) & (len(values) - 1)]
        truth[h] = bounded((value - notes[AUDIT_LEVEL]) / notes[AUDIT_UNIT], 2 * PATH_BOUND) + 0 * value
        present += not np.isnan(value)
    notes[DUE] = 0
    if not present:
        return
    notes[AUDITS] += 1

    for index in range(len(record)):
        record[index] *= 1 - 1 / RECORD_AUDITS
    for h in range(horizon):
        if not np.isnan(truth[h]):
            error = truth[h] - audit[ISSUED, h]
            covered = calibration[band[0], h] <= error / audit[WIDTH, h] <= calibration[band[1], h]
            _count(record, tally, h, abs(error))
            _count(record, tally, NAIVE_ERROR, abs(truth[h] - audit[LAST_SEASON, h]) / horizon)
            _count(record, tally, COVERED, covered / horizon)
            _count(record, tally, COUNT, 1 / horizon)

    _reweigh(notes, truth, audit)

    pace = max(0.4 / np.sqrt(notes[AUDITS]), CALIBRATION_RATE)
    for index, level in enumerate(levels):
        if level != 0.5:
            _calibrate(calibration[index], level, truth, audit, present, pace)


@inlined
def _count(record: np.ndarray, tally: np.ndarray, index: int, amount: float) -> None:
    record[index] += amount
    tally[index] += amount


@inlined
def _calibrate(
    quantile: np.ndarray, level: float, truth: np.ndarray, audit: np.ndarray, present: int, pace: float
) -> None:
    """Widen a quantile that too many outcomes passed. Each horizon learns from its own outcome and from all."""
    side, tail = np.sign(level - 0.5), min(level, 1 - level)
    passed = 0.0
    for h in range(len(truth)):
        passed += side * (truth[h] - audit[ISSUED, h]) > side * quantile[h] * audit[WIDTH, h]
    for h in range(len(truth)):
        own = (
            tail if np.isnan(truth[h]) else side * (truth[h] - audit[ISSUED, h]) > side * quantile[h] * audit[WIDTH, h]
        )
        surplus = 0.7 * passed / present + 0.3 * own - tail
        quantile[h] = side * min(max(abs(quantile[h]) * np.exp(min(pace * surplus / np.sqrt(tail), 0.7)), 1e-4), 1e4)


@kernel
def _reweigh(notes: np.ndarray, truth: np.ndarray, audit: np.ndarray) -> None:
    """Find the shares of the rivals that would have done best lately."""
    products = notes[PRODUCTS : PRODUCTS + RIVALS**2].reshape(RIVALS, RIVALS)
    horizon, typical = len(truth), 1e-6
    for h in range(horizon):
        typical += abs(bounded(truth[h] - audit[ISSUED, h], PATH_BOUND)) / horizon
    rate = max(2 / (notes[AUDITS] + 1), 1 / BLEND_AUDITS)
    for one in range(RIVALS):
        for other in range(RIVALS):
            total = 0.0
            for h in range(horizon):
                # Squares over the size of the error stand in for absolute errors.
                weight = 1 / (abs(bounded(truth[h] - audit[ISSUED, h], PATH_BOUND)) + typical)
                total += (
                    weight
                    * bounded(truth[h] - audit[one, h], PATH_BOUND)
                    * bounded(truth[h] - audit[other, h], PATH_BOUND)
                )
            products[one, other] += rate * (total / horizon - products[one, other])

    # Least squares over the shares, drawn towards the network while the evidence is thin.
    prior = PRIOR_AUDITS * products[NETWORK, NETWORK] / min(notes[AUDITS], BLEND_AUDITS) + 1e-12
    shares = notes[:RIVALS]
    shares[NETWORK] += 1
    for _ in range(4):
        for one in range(RIVALS):
            for other in range(one):
                slope = prior * (shares[one] - shares[other] - _PRIOR_SHARES[one] + _PRIOR_SHARES[other])
                for rival in range(RIVALS):
                    slope += (products[one, rival] - products[other, rival]) * shares[rival]
                curve = products[one, one] - 2 * products[one, other] + products[other, other] + 2 * prior
                moved = min(max(-slope / curve, -shares[one]), shares[other])
                shares[one] += moved
                shares[other] -= moved
    shares[NETWORK] -= 1
