"""Check a sample of forecasts against what then happened.

Every few dozen steps a lane keeps its whole forecast, and those of its rivals. Once the horizon has passed, the audit
records skill and coverage, adjusts the lane's quantiles, and sets the blend of network, linear and naive forecasts.
"""

import numpy as np

from bptt_engine.jit import inlined, kernel
from bptt_engine.models.series.head import PATH_BOUND
from bptt_engine.models.series.rows import bounded, clipped
from bptt_engine.state.report import COUNT, COVERED, NAIVE_ERROR

# An audit's paths: the rival forecasts, and then what was issued.
NETWORK, LINEAR, LAST_VALUE, LAST_SEASON, TREND, USUAL_SEASON, USUAL_LEVEL, ZERO, ISSUED, WIDTH, AUDIT_PATHS = range(11)
RIVALS = ISSUED
# An audit's notes: the share of each rival, less the network's first share of one; then these.
DUE, AUDIT_LEVEL, AUDIT_UNIT, AUDITS, BEHIND, PRODUCTS = range(RIVALS, RIVALS + 6)
AUDIT_NOTES = PRODUCTS + RIVALS**2
"""While `BEHIND` is at least one, the blend has lost to the naive forecast, which is issued in its place.
`PRODUCTS` begins a matrix of the recent products of the rivals' errors."""

RECORD_AUDITS, BLEND_AUDITS = 64, 200
PRIOR_AUDITS = 0.5
_PRIOR_SHARES = np.array([0.7, 0.3] + [0.0] * (RIVALS - 2))
FIRST_CALIBRATION_RATE, CALIBRATION_RATE, OWN_SHARE = 0.3, 0.03, 0.3
FIRST_STRETCH_RATE = 1.2
FAR_BEHIND_TIMES, STILL_BEHIND_TIMES, STUCK_ERROR = 4.0, 1.5, 1e-4
MEAN_ERROR_IN_BAND = 0.31
"""The mean absolute error over the 80% band's width, for normal and Laplace errors alike."""


def audit_stride(horizon: int) -> int:
    """A prime, so that audits visit every phase of a season."""
    return next(n for n in range(max(horizon + 1, 29), 2 * horizon + 30) if all(n % d for d in range(2, n)))


def prior_quantiles(levels: np.ndarray) -> np.ndarray:
    """Those of a Laplace distribution whose 80% band has a half-width of one."""
    return np.sign(0.5 - levels) * np.log(2 * np.minimum(levels, 1 - levels)) / np.log(5)


@kernel
def judge(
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
    """Judge the lane's audit, whose last step is `step` of the ring `values`."""
    horizon = audit.shape[1]
    errors = np.empty((WIDTH, horizon))  # Of each rival and of what was issued; NaN where the step was missing.
    present, typical = 0, 0.0
    for h in range(horizon):
        value = values[(step - horizon + 1 + h) & (len(values) - 1)]
        for path in range(WIDTH):
            errors[path, h] = clipped((value - notes[AUDIT_LEVEL]) / notes[AUDIT_UNIT] - audit[path, h], PATH_BOUND)
        present += not np.isnan(value)
        typical += abs(bounded(errors[ISSUED, h], PATH_BOUND))
    notes[DUE] = 0
    if not present:
        return
    notes[AUDITS] += 1

    for index in range(len(record)):
        record[index] *= 1 - 1 / min(RECORD_AUDITS, 1 + notes[AUDITS] / 4)  # The warm-up soon fades.
    for h in range(horizon):
        error = errors[ISSUED, h]
        if not np.isnan(error):
            covered = calibration[band[0], h] * audit[WIDTH, h] <= error <= calibration[band[1], h] * audit[WIDTH, h]
            _count(record, tally, h, abs(error))
            _count(record, tally, NAIVE_ERROR, abs(errors[LAST_SEASON, h]) / horizon)
            _count(record, tally, COVERED, covered / horizon)
            _count(record, tally, COUNT, 1 / horizon)

    _note_lag(notes, errors, present)
    _stretch(calibration, band, errors, audit, FIRST_STRETCH_RATE / (notes[AUDITS] + 2))
    pace = max(FIRST_CALIBRATION_RATE / np.sqrt(notes[AUDITS]), CALIBRATION_RATE)
    for index, level in enumerate(levels):
        if level != 0.5:
            _calibrate(calibration, index, level, errors, audit, present, pace)
    _note_products(notes, errors, typical / present + 1e-6)
    _reweigh(notes)


@inlined
def _count(record: np.ndarray, tally: np.ndarray, index: int, amount: float) -> None:
    record[index] += amount
    tally[index] += amount


@inlined
def _note_lag(notes: np.ndarray, errors: np.ndarray, present: int) -> None:
    """The shares follow hundreds of audits, too slowly for a series that changed at once. This follows the last few."""
    blended = naive = 0.0
    for h in range(errors.shape[1]):
        error = errors[NETWORK, h]
        for rival in range(RIVALS):
            error += notes[rival] * errors[rival, h]
        blended += abs(bounded(error, PATH_BOUND))
        naive += abs(bounded(errors[LAST_SEASON, h], PATH_BOUND))
    tolerated = STILL_BEHIND_TIMES if notes[BEHIND] >= 1 else FAR_BEHIND_TIMES
    evidence = min(np.sqrt(present) / 9, 0.34)  # Three audits in a row, or more of a short horizon.
    # A stuck sensor is repeated without error, which says nothing of how it will go on.
    notes[BEHIND] = notes[BEHIND] + evidence if blended > tolerated * naive > STUCK_ERROR * blended else 0


@inlined
def _stretch(quantiles: np.ndarray, band: np.ndarray, errors: np.ndarray, audit: np.ndarray, rate: float) -> None:
    """Scale all quantiles to the size of the errors. While audits are few, that learns faster than counting misses."""
    seen = foreseen = 0.0
    for h in range(errors.shape[1]):
        if not np.isnan(errors[ISSUED, h]):
            seen += abs(errors[ISSUED, h])
            foreseen += MEAN_ERROR_IN_BAND * (quantiles[band[1], h] - quantiles[band[0], h]) * audit[WIDTH, h]
    factor = 1 + rate * (min(seen / foreseen, 4) - 1)
    for index in range(len(quantiles)):
        for h in range(errors.shape[1]):
            quantiles[index, h] *= factor


@inlined
def _calibrate(
    quantiles: np.ndarray, index: int, level: float, errors: np.ndarray, audit: np.ndarray, present: int, pace: float
) -> None:
    """Widen a quantile that too many outcomes passed. Each horizon learns from its own outcome and from all."""
    side, tail, passed = np.sign(level - 0.5), min(level, 1 - level), 0
    for h in range(errors.shape[1]):
        passed += side * errors[ISSUED, h] > side * quantiles[index, h] * audit[WIDTH, h]
    gain, pooled = pace / np.sqrt(tail), (1 - OWN_SHARE) * passed / present - tail
    wider, narrower = np.exp(min(gain * (pooled + OWN_SHARE), 0.7)), np.exp(min(gain * pooled, 0.7))
    for h in range(errors.shape[1]):
        if not np.isnan(errors[ISSUED, h]):
            factor = wider if side * errors[ISSUED, h] > side * quantiles[index, h] * audit[WIDTH, h] else narrower
            quantiles[index, h] = side * min(max(abs(quantiles[index, h]) * factor, 1e-3), 1e4)


@inlined
def _note_products(notes: np.ndarray, errors: np.ndarray, typical: float) -> None:
    """Squares over the size of the error stand in for absolute errors, which the blend is judged by."""
    horizon, rate = errors.shape[1], max(2 / (notes[AUDITS] + 1), 1 / BLEND_AUDITS)
    for index in range(PRODUCTS, AUDIT_NOTES):
        notes[index] *= 1 - rate
    for h in range(horizon):
        if not np.isnan(errors[ISSUED, h]):
            weight = rate / horizon / (abs(errors[ISSUED, h]) + typical)
            for one in range(RIVALS):
                for other in range(RIVALS):
                    notes[PRODUCTS + RIVALS * one + other] += weight * errors[one, h] * errors[other, h]


@inlined
def _reweigh(notes: np.ndarray) -> None:
    """Least squares over the rivals' shares, a pair at a time, drawn towards the prior while the evidence is thin."""
    least = notes[PRODUCTS] / 2  # The prior yields to a rival that is far better than the network.
    for rival in range(RIVALS):
        least = min(least, notes[PRODUCTS + (RIVALS + 1) * rival])
    prior = PRIOR_AUDITS * 2 * least / min(notes[AUDITS], BLEND_AUDITS) + 1e-12
    # Between bursts, an intermittent series' last value is zero. Zero must win that tie, for the steps of a burst.
    zero, last = notes[PRODUCTS + (RIVALS + 1) * ZERO], notes[PRODUCTS + (RIVALS + 1) * LAST_VALUE]
    tied = abs(zero - last) <= 1e-9 * last
    notes[NETWORK] += 1
    for _ in range(2):
        for one in range(RIVALS):
            for other in range(one):
                ones, others = PRODUCTS + RIVALS * one, PRODUCTS + RIVALS * other
                slope = prior * (notes[one] - notes[other] - _PRIOR_SHARES[one] + _PRIOR_SHARES[other])
                slope -= prior * (tied and one == ZERO)
                for rival in range(RIVALS):
                    slope += (notes[ones + rival] - notes[others + rival]) * notes[rival]
                curve = max(notes[ones + one] - 2 * notes[ones + other] + notes[others + other], 0) + 2 * prior
                moved = min(max(-slope / curve, -notes[one]), notes[other])
                notes[one] += moved
                notes[other] -= moved
    notes[NETWORK] -= 1
