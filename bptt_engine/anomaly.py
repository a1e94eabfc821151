"""How surprising each step was, and whether it begins an incident."""

import numpy as np

from bptt_engine.jit import inlined, kernel

# A column's detector.
SEEN, RUNG, PEAK, SMOOTH, SMOOTH_PEAK, LOW, HIGH, DETECTOR = 0, 1, 4, 5, 6, 7, 8, 9
# A stream's alarm.
LAST_SCORE, QUIET_STEPS, ALARM = range(3)

TAILS = (0.5, 0.1, 0.01)
"""A number's error is ranked against running estimates of the sizes that these shares of its errors exceed."""
WARM_UP = 200


@inlined
def _surprise(detector: np.ndarray, size: float) -> float:
    """Minus the log of the share of errors at least this large. Then learn from this one."""
    below, below_nats, nats = 0.0, 0.0, np.nan
    pace = max(1 / np.sqrt(detector[SEEN] + 4), 0.02)
    for rung in range(len(TAILS)):
        rung_nats = -np.log(TAILS[rung])
        edge = max(detector[RUNG + rung] or 0.6 * rung_nats, 1.05 * below)
        if size <= edge and np.isnan(nats):
            nats = below_nats + (rung_nats - below_nats) * (size - below) / (edge - below)
        detector[RUNG + rung] = max(edge * (1 + pace * ((size > edge) - TAILS[rung]) * (1 + rung)), 1e-3)
        below, below_nats = edge, rung_nats
    return below_nats + 4 * np.log(size / below) if np.isnan(nats) else nats


@inlined
def _excess(detector: np.ndarray, value: float, error: float) -> float:
    """How far the error, raw or smoothed, or the value, lies beyond the column's earlier extremes."""
    if detector[SEEN] == 0:
        detector[LOW] = detector[HIGH] = value
    detector[SMOOTH] += 0.1 * (error - detector[SMOOTH])
    span = detector[HIGH] - detector[LOW] + 1e-100
    ratio = max(
        error / (detector[PEAK] + 1e-100),
        detector[SMOOTH] / (detector[SMOOTH_PEAK] + 1e-100),
        (1 + 2 * max(value - detector[HIGH], detector[LOW] - value) / span),
    )
    young = detector[SEEN] < WARM_UP
    detector[PEAK] = max(detector[PEAK] * 0.9995, error if young else min(error, 1.3 * detector[PEAK] + 1e-3 * error))
    detector[SMOOTH_PEAK] = max(detector[SMOOTH_PEAK] * 0.9995, detector[SMOOTH])
    detector[LOW], detector[HIGH] = min(detector[LOW], value), max(detector[HIGH], value)
    return 0.0 if young else ratio


@kernel
def score_steps(
    ring: np.ndarray,
    rows: np.ndarray,
    first: np.ndarray,
    counts: np.ndarray,
    columns: np.ndarray,
    is_category: np.ndarray,
    expected: np.ndarray,
    deviation: np.ndarray,
    detectors: np.ndarray,
    alarms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each new step of each stream in turn: its values, surprise, anomaly score and the column most at fault."""
    total, mask = len(expected), ring.shape[2] - 1
    actual = np.empty((total, ring.shape[1]))
    surprises, scores, culprits = np.full(total, np.nan), np.zeros(total), np.zeros(total, np.uint8)
    at = 0
    for stream, row in enumerate(rows):
        for step in range(first[stream], first[stream] + counts[stream]):
            for column in range(ring.shape[1]):
                actual[at, column] = ring[row, column, step & mask]
            worst = 0.0
            for index, column in enumerate(columns):
                value, size = actual[at, column], min(abs(deviation[at, index]), 1e30)
                if np.isnan(value):
                    continue
                surprise = 0.0
                if not np.isnan(deviation[at, index]):
                    detector = detectors[row, index]
                    if is_category[index]:
                        surprise, excess = size, _excess(detector, 0.0, size) if size > 3 else 0.0
                    else:
                        surprise, excess = (
                            _surprise(detector, size),
                            _excess(detector, value, abs(value - expected[at, index])),
                        )
                    detector[SEEN] += 1
                    if excess > worst:
                        worst, culprits[at] = min(excess, 1e6), index
                if not surprise <= surprises[at]:
                    surprises[at] = surprise
            score = worst**4 / (worst**4 + 1.5**4)
            alarms[row, QUIET_STEPS] = max(alarms[row, QUIET_STEPS] - 1, 0)
            if score >= 0.4:
                score, alarms[row, QUIET_STEPS] = score * (0.3 if alarms[row, QUIET_STEPS] else 1), 50
            scores[at] = score
            at += 1
    return actual, surprises, scores, culprits
