"""A column's incident: open for as long as its values are away from what was expected before it began.

The forecast soon follows an outage, so an incident has a *reference* of its own, fitted to the steps before it.
"""

from typing import Any, NamedTuple

import numpy as np

from bptt_engine.jit import inlined, inner_per_row
from bptt_engine.scoring import bars, rhythm
from bptt_engine.scoring.bars import ERROR, HIGH, LOW, QUIET_STEPS, Detector
from bptt_engine.scoring.past import LARGEST, Past, median, sorted_median, value_at
from bptt_engine.state.watching import ACCEPTED, CALM, MUTED, OPEN, RECOVERED, SIGNALS

JUMP, SLIDE, UNREST, STUCK, DEPARTURE, LEAK = range(6)
"""An incident's causes. A leak's is `LEAK` plus the index of its period."""

BAND_ERRORS = 4.0
"""A band reaches so many usual errors to either side, which holds all but one in 700 of Gaussian ones."""
RECOVERY_STEPS = 10
"""So many steps in a row within the band end an incident."""
LEAST_AGE = 12
"""Steps before which no new level is accepted, however long they are."""
LEAD_STEPS = 64
"""An incident that began without a jump is taken to have been under way for so long."""
LONGEST_ECHO = 2 * LEAD_STEPS
"""After a recovery's quiet time, a reference serves for as long as its incident lasted, up to so many steps.
A new one would be fitted to that incident."""
UNKNOWN_DAY_SECONDS, UNKNOWN_DAY_TIMES = 3600, 2.0
"""While a column's day is unknown, it may have risen or fallen so many times over after such a time."""
ANCHOR_STEPS = 5
"""A jump's reference starts from the median of so many steps."""
FIT_SAMPLES, FITTED_STEPS = 31, 2560
"""A reference's shape rests on so many samples of so many steps."""
STRAYING_STEPS, STRAYING_SHARE = 256, 0.25
"""Each is a change over up to so many steps, and up to this share of all."""
SEASONAL_GAIN = 0.8
"""A season becomes part of the reference if it leaves at most this share of the straying."""
CLEAR_DRIFT = 1.5
"""A drift does if it is so many times the straying."""
SLIDE_RATE, SLIDE_SHARE = 1 / 8, 0.25
"""A slide may lie within the band. It is over once its smoothed distance is within this share of that."""
RESTLESS_ERRORS = 2.0
"""Unrest is over once errors are within so many times the old ones."""

Incident = Any
"""One record of an array of `INCIDENT`."""


class Band(NamedTuple):
    lower: float
    expected: float
    upper: float


class _Shape(NamedTuple):
    """Of a reference."""

    season: int
    drift: float


@inlined
def _seasonal(past: Past, step: int, shape: _Shape, before: int) -> float:
    """The value at this phase in the seasons before a step, moved on by the drift: the median of three, or the last."""
    season, drift = shape
    if not season:
        return 0.0
    back = season * (max(step - before, 0) // season + 1)
    last = value_at(past, step - back) + drift * back
    second = value_at(past, step - back - season) + drift * (back + season)
    third = value_at(past, step - back - 2 * season) + drift * (back + 2 * season)
    if np.isnan(last + second + third):
        return second if np.isnan(last) else last
    return median(last, second, third)


@inlined
def _drifted(shape: _Shape, steps: int) -> float:
    """What the drift adds, where no season carries it."""
    return 0.0 if shape.season else shape.drift * steps


@inlined
def _residual(past: Past, step: int, shape: _Shape) -> float:
    return value_at(past, step) - _seasonal(past, step, shape, step)


@inner_per_row
def _changes(past: Past, stop: int, shape: _Shape, lag: int, scratch: np.ndarray) -> tuple[float, float]:
    """How the residuals before `stop` change in `lag` steps, or without one in some hundred: the median change a step,
    and the median distance from that. NaN if they are too few.
    """
    first = max(past.oldest + shape.season, stop - lag - FITTED_STEPS)
    longest, count = lag or min(STRAYING_STEPS, int(STRAYING_SHARE * (stop - first))), 0
    if stop - first - longest < LEAD_STEPS:
        return np.nan, np.nan
    for sample in range(FIT_SAMPLES):
        later = stop - 1 - sample * (stop - 1 - first - longest) // FIT_SAMPLES
        steps = lag or longest - sample * longest // (2 * FIT_SAMPLES)  # Of many lengths, so that none is a season.
        change = _residual(past, later, shape) - _residual(past, later - steps, shape)
        if not np.isnan(change):
            scratch[count] = change / steps
            count += 1
    middle = sorted_median(scratch, count)
    for sample in range(count):
        scratch[sample] = abs(scratch[sample] - middle)
    return middle, sorted_median(scratch, count) * np.sqrt(longest / STRAYING_STEPS) ** (lag == 0)


@inner_per_row
def _try_season(past: Past, stop: int, season: int, scratch: np.ndarray) -> tuple[_Shape, float]:
    """The shape that has this season, and how far the series strays from it, over the root of the steps."""
    drift, scatter = _changes(past, stop, _Shape(0, 0.0), season, scratch)
    shape = _Shape(season, drift if abs(drift) > CLEAR_DRIFT * scatter else 0.0)
    if season:
        drift, scatter = _changes(past, stop, shape, 0, scratch)
    return shape, max(scatter, 0.0 if shape.drift else abs(drift)) * np.sqrt(STRAYING_STEPS)


@inner_per_row
def _fit(incident: Incident, past: Past, step: int, stop: int, scratch: np.ndarray) -> None:
    """Fit the reference to the steps before `stop`."""
    shape, wander = _try_season(past, stop, 0, scratch)
    for season in (past.short, past.long):
        seasonal_shape, seasonal_wander = _try_season(past, stop, season, scratch)
        if seasonal_wander < SEASONAL_GAIN * wander:
            shape, wander = seasonal_shape, seasonal_wander
    incident.season, incident.drift = shape
    incident.wander = 0.0 if np.isnan(wander) else min(wander, LARGEST)
    count, earlier = 0, stop
    while count < (ANCHOR_STEPS if stop == step else FIT_SAMPLES) and earlier > past.oldest:
        earlier -= 1
        residual = _residual(past, earlier, shape)
        if not np.isnan(residual):
            scratch[count] = residual + _drifted(shape, step - earlier)
            count += 1
    incident.anchor = sorted_median(scratch, count)
    incident.seasonal = _seasonal(past, step, shape, stop)


@inlined
def reopen(incident: Incident) -> None:
    incident.state, incident.calm_steps = OPEN, 0


@inlined
def settle(incident: Incident) -> None:
    """After an expected jump, which lingers in the averages as a new level does. An open incident goes on."""
    if incident.state not in (OPEN, MUTED):
        incident.state, incident.calm_steps = ACCEPTED, 0


@inlined
def begin(incident: Incident, cause: int) -> None:
    reopen(incident)
    incident.cause, incident.seconds, incident.age, incident.has_bars = cause, 0.0, 0, False


@inner_per_row
def take_reference(
    incident: Incident, detector: Detector, past: Past, step: int, noise: float, scratch: np.ndarray
) -> None:
    """For a numeric column's incident that begins at this step."""
    for edge in range(len(incident.edges)):
        incident.edges[edge] = detector.edges[edge]
    _fit(incident, past, step, step if incident.cause == JUMP else step - LEAD_STEPS, scratch)
    if np.isnan(incident.anchor + incident.seasonal):  # As after a long gap.
        incident.anchor, incident.seasonal, incident.drift, incident.season = detector.centre, 0.0, 0.0, 0
    incident.first_value = value_at(past, step)
    reach = value_at(past, step) - incident.anchor - incident.seasonal
    incident.noise = min(noise, LARGEST)
    incident.reach = median(-LARGEST, reach, LARGEST)
    incident.residual = median(-BAND_ERRORS * incident.noise, incident.reach, BAND_ERRORS * incident.noise)
    incident.unusual_past = detector.centre + (-detector.record[LOW] if reach > 0 else detector.record[HIGH])


@inlined
def band_around(expected: float, noise: float, min_change: float) -> Band:
    width = max(BAND_ERRORS * noise, min_change, bars.ROUNDING * abs(expected))
    return Band(expected - width, expected, expected + width)


@inner_per_row
def reference_band(incident: Incident, past: Past, step: int, cell: rhythm.OpenCell, min_change: float) -> Band:
    """It widens as the series may have strayed, but never to halfway to where the incident took it."""
    before = step - incident.age - (0 if incident.cause == JUMP else LEAD_STEPS)
    shape = _Shape(incident.season, incident.drift)
    seasonal = _seasonal(past, step, shape, before)
    if not np.isnan(seasonal):
        incident.seasonal = seasonal
    expected = incident.anchor + incident.seasonal + _drifted(shape, incident.age)
    if incident.fits_rhythm and rhythm.knows_day(cell) and not rhythm.is_usual(cell, expected):  # The day has gone on.
        return Band(cell.usual_low - min_change, (cell.usual_low + cell.usual_high) / 2, cell.usual_high + min_change)
    # Noise alone seems like straying, as the difference of two values.
    strayed = max(incident.wander**2 - 2 * incident.noise**2 / (STRAYING_STEPS / 2), 0.0) * incident.age
    least = band_around(expected, incident.noise, min_change).upper - expected
    far = max(BAND_ERRORS * np.sqrt(incident.noise**2 + strayed), least)
    near = median(least, abs(incident.reach) / 2, far)
    below, above = (far, near) if incident.reach > 0 else (near, far)
    return Band(expected - below, expected, expected + above)


@inlined
def widened_for_unknown_day(incident: Incident, band: Band) -> Band:
    """Only on the side away from the incident, and by no more than its size."""
    lower, expected, upper = band
    times = UNKNOWN_DAY_TIMES ** min(incident.seconds / UNKNOWN_DAY_SECONDS, 1.0)
    if incident.reach > 0:
        return Band(min(lower, expected - min(incident.reach, abs(expected) * (1 - 1 / times))), expected, upper)
    return Band(lower, expected, max(upper, expected + min(-incident.reach, abs(expected) * (times - 1))))


@inlined
def is_within(incident: Incident, value: float, band: Band) -> bool:
    """A value that overshoots the band only to ordinary ones counts too."""
    side = np.sign(incident.reach)
    return band.lower <= value <= band.upper or side * incident.unusual_past <= side * value <= side * band.expected


@inlined
def is_back(incident: Incident, detector: Detector, value: float, band: Band) -> bool:
    """Whether a step is as expected before the incident."""
    if incident.cause == STUCK:  # Counts and coarse gauges often repeat themselves for a while.
        record = incident.record if incident.has_bars else detector.record
        return value != detector.previous or np.sqrt(detector.repeats + 1) <= record[bars.STUCK]
    is_calm = True
    if incident.cause == SLIDE:
        side = np.sign(incident.reach)
        residual = median(band.lower, value, band.upper) - band.expected
        incident.residual += SLIDE_RATE * (residual - incident.residual)
        width = band.upper - band.expected if side > 0 else band.expected - band.lower
        is_calm = side * incident.residual <= SLIDE_SHARE * width
    if incident.cause == UNREST:
        is_calm = detector.unrest**2 <= RESTLESS_ERRORS * incident.noise
    return is_calm and is_within(incident, value, band)


@inlined
def grow_older(incident: Incident, seconds: float, is_muted: bool) -> None:
    """By a step, with or without a value. A mute ends an incident, but its reference outlasts that."""
    incident.age += 1
    incident.seconds += seconds
    if is_muted and incident.state == OPEN:
        incident.state, incident.calm_steps = MUTED, 0


@inlined
def go_on(incident: Incident, is_calm: bool, accept_after_seconds: float) -> None:
    """Take in a step that has a value. An incident that has ended is forgotten after a quiet while."""
    incident.calm_steps = incident.calm_steps + 1 if is_calm else 0
    if incident.state != OPEN:
        echo = min(incident.age - incident.calm_steps, LONGEST_ECHO) if incident.state == RECOVERED else 0
        if incident.calm_steps >= QUIET_STEPS + echo:
            incident.state = CALM
    elif incident.calm_steps >= RECOVERY_STEPS:
        incident.state = RECOVERED
    elif not is_calm and incident.age >= LEAST_AGE and incident.seconds >= accept_after_seconds:
        incident.state = ACCEPTED


@inlined
def keep_bars(incident: Incident, detector: Detector) -> None:
    for signal in range(SIGNALS):
        incident.highest[signal], incident.record[signal] = detector.highest[signal], detector.record[signal]
        incident.usual[signal] = detector.usual[signal]
    incident.centre, incident.has_bars = detector.centre, True


@inlined
def restore_bars(incident: Incident, detector: Detector) -> None:
    """However long an incident was, it counts once."""
    for signal in range(SIGNALS):
        detector.highest[signal], detector.record[signal] = incident.highest[signal], incident.record[signal]
        detector.usual[signal] = incident.usual[signal]
    detector.centre = incident.centre + incident.drift * incident.age
    detector.shift = detector.bias = 0.0
    detector.unrest = np.sqrt(detector.usual[ERROR])
    bars.clear_block(detector)
    incident.has_bars = False


@inlined
def restore_tails(incident: Incident, detector: Detector) -> None:
    """Or an outage would make the column seem heavy-tailed."""
    for edge in range(len(incident.edges)):
        detector.edges[edge] = incident.edges[edge]
