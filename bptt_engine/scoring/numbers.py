"""Judge one value of a numeric column: by its bars, its day and week, its slow climbs and its open incident."""

from typing import Any, NamedTuple

import numpy as np

from bptt_engine.jit import inlined, inner_per_row
from bptt_engine.scoring import bars, incidents, leaks, rhythm, surprises
from bptt_engine.scoring.bars import ERROR, Detector, Excesses
from bptt_engine.scoring.incidents import DEPARTURE, JUMP, LEAK, SLIDE, STUCK, UNREST, Band, Incident
from bptt_engine.scoring.past import LARGEST, SMALLEST, Past, has_stepped, median, usual_change
from bptt_engine.state.rhythms import CELL_TIME
from bptt_engine.state.watching import ACCEPTED, CALM, MUTED, OPEN, RECOVERED
from bptt_engine.timeline.clock import Zone, offset_at

ORDINARY_ERRORS = 2.5
"""An error of up to so many usual ones needs no excuse, and one that has an excuse counts as this."""
ERRORS_A_HALF_BAND = 1.6
"""Half of the forecast's 80% band, in mean errors."""
MOST_NOISE = 2.0
"""The *noise* is the mean error that the forecaster now expects, up to so many usual ones: faults inflate its band."""
LEAST_NOISES = 5.6
"""An error alarms only from so many times that."""
LEAP_ERRORS = 3.0
"""The largest error of a quarter of an hour, in mean errors."""
WILD_FORECAST_SHARE = 0.01
"""If no more of an error is left without an excuse, the forecast is at fault, and its side counts for nothing."""
NOTABLE_EXCESS, FIRST_DAY_CAUTION = 0.5, 2.0
RESUMED_EXCESS = 1.5
"""That of an incident that has outlasted a mute, as a multiple of what alarms."""


class Column(NamedTuple):
    """One stream's records for it."""

    detector: Detector
    incident: Incident
    leaks: np.ndarray
    cell: rhythm.OpenCell
    verdict: Any
    min_change: float


class Step(NamedTuple):
    number: int
    value: float
    expected: float
    deviation: float
    is_first_day: bool
    """Then a morning cannot be told from a slide."""


class Rules(NamedTuple):
    trigger: float
    """The excess that reaches the threshold."""
    crowd_nats: float
    accept_after_seconds: float


class Finding(NamedTuple):
    """Of one column at one step."""

    surprise: float
    """NaN without a value."""
    excess: float
    sudden: float
    """The excess of the error alone."""


class Slow(NamedTuple):
    """What a look at a longer stretch has found."""

    excess: float
    cause: int


@inlined
def _worse(found: Slow, excess: float, cause: int) -> Slow:
    return Slow(excess, cause) if excess > found.excess else found


@inner_per_row
def turn_cell(
    column: Column,
    cells: np.ndarray,
    changed: np.ndarray,
    clock: Any,
    zone: Zone,
    step: int,
    replaces: bool,
    scratch: np.ndarray,
) -> Slow:
    """Close a fine-grained column's cell, and open that of this step."""
    cell, noise = column.cell, column.detector.usual[ERROR]
    least = max(rhythm.USUAL_ERRORS * noise, column.min_change)
    found = Slow(rhythm.close(cell, cells, changed, replaces, least, scratch), DEPARTURE)
    if cell.stop and cell.number % (rhythm.DAY // leaks.HOPS_A_PERIOD) == 0:
        level = rhythm.day_level(cells, cell.number)
        excess = leaks.follow(column.leaks[leaks.LAST], level, noise, column.min_change)
        found = _worse(found, excess, LEAK + leaks.LAST)
    time = clock.origin + (step - clock.shift) * clock.size
    number, into = divmod(time + offset_at(zone, time), CELL_TIME)
    if cell.stop and abs(number - cell.number - 1 - (step - cell.stop) * clock.size // CELL_TIME) > 1:
        cell.quiet_until = number + rhythm.DAY + 1  # The wall clock has jumped, and the series may not have.
    rhythm.begin(cell, cells, number, step - (into - CELL_TIME) // clock.size)
    return found


@inlined
def is_hop(past: Past, step: int) -> bool:
    first, _, last = leaks.periods(past.short, past.long)
    return step % (first // leaks.HOPS_A_PERIOD) == 0 or (last > 0 and step % (last // leaks.HOPS_A_PERIOD) == 0)


@inner_per_row
def follow_leaks(column: Column, past: Past, step: int, is_fine: bool, found: Slow) -> Slow:
    """A fine-grained column's last period is the day, which its cells give."""
    first, second, last = leaks.periods(past.short, past.long)
    hop = first // leaks.HOPS_A_PERIOD
    for index, period in enumerate((first, second, 0 if is_fine else last)):
        own_hop = period // leaks.HOPS_A_PERIOD if index == leaks.LAST else period // first * hop
        if period and step % own_hop == 0:
            level = leaks.level_of(past, step, period)
            excess = leaks.follow(column.leaks[index], level, column.detector.usual[ERROR], column.min_change)
            if not rhythm.is_usual(column.cell, column.detector.previous):
                found = _worse(found, excess, LEAK + index)
    return found


@inlined
def _slow_offset(column: Column) -> float:
    """How far a slow incident has taken the column by now."""
    incident = column.incident
    if incident.cause == DEPARTURE:
        return column.cell.departure
    return column.leaks[incident.cause - LEAK].level - incident.anchor


@inner_per_row
def _compare_with_before(column: Column, past: Past, step: Step) -> tuple[Band, bool]:
    """The band of an incident, and whether this step is back in it."""
    incident = column.incident
    if incident.cause < DEPARTURE:
        band = incidents.reference_band(incident, past, step.number, column.cell, column.min_change)
        return band, incidents.is_back(incident, column.detector, step.value, band)
    offset = _slow_offset(column)
    band = incidents.band_around(step.expected - offset, incident.noise, column.min_change)
    return band, offset * np.sign(incident.reach) < abs(incident.reach) / 2


@inner_per_row
def _begin_incident(column: Column, past: Past, step: Step, cause: int, noise: float, scratch: np.ndarray) -> None:
    incident = column.incident
    incidents.begin(incident, cause)
    incidents.take_reference(incident, column.detector, past, step.number, noise, scratch)
    incident.fits_rhythm = rhythm.is_usual(column.cell, incident.anchor + incident.seasonal)
    if cause >= LEAK:
        incident.anchor = column.leaks[cause - LEAK].origin
    if cause >= DEPARTURE:
        incident.reach = median(-LARGEST, _slow_offset(column), LARGEST)


@inner_per_row
def _go_on(column: Column, past: Past, step: Step, is_calm: bool, rules: Rules) -> None:
    incident, was_open = column.incident, column.incident.state == OPEN
    incidents.go_on(incident, is_calm, rules.accept_after_seconds)
    if was_open and incident.state == RECOVERED:
        incidents.restore_tails(incident, column.detector)
        if incident.has_bars:
            incidents.restore_bars(incident, column.detector)
        bars.set_bars(column.detector, step.number < 2 * past.short, rules.crowd_nats)
    if was_open and incident.state == ACCEPTED:
        incidents.restore_tails(incident, column.detector)
        bars.move_to(column.detector, step.value)
        column.cell.quiet_until = column.cell.number + rhythm.DAY
        for index in range(len(column.leaks)):
            leaks.accept(column.leaks[index])


@inlined
def _cause(found: Excesses, slow: Slow, has_jumped: bool) -> Slow:
    """The largest excess of all, and what an incident that began with it would be put down to."""
    worst = _worse(slow, found.stuck, STUCK)
    worst = _worse(worst, found.unrest, UNREST)
    worst = _worse(worst, found.level, JUMP if has_jumped else SLIDE)
    return _worse(worst, found.error, JUMP)


@inlined
def _note(column: Column, band: Band) -> None:
    verdict = column.verdict
    verdict.lower = band.lower if column.detector.has_negative else max(band.lower, min(band.expected, 0.0))
    verdict.expected, verdict.upper, verdict.has_band = band.expected, band.upper, True


@inlined
def _excused(column: Column, past: Past, step: Step, found: Excesses, noise: float, is_known: bool) -> Excesses:
    """Without what is usual for the time of day, part of an incident, or no surprise to the forecaster."""
    detector, cell = column.detector, column.cell
    is_usual, least_step = rhythm.is_usual(cell, step.value), ORDINARY_ERRORS * detector.usual[ERROR]
    is_notable_on_first_day = step.is_first_day and found.level > NOTABLE_EXCESS
    may_be_morning = is_notable_on_first_day and not has_stepped(past, step.number, least_step)
    unrest = found.unrest / FIRST_DAY_CAUTION if step.is_first_day else found.unrest
    return Excesses(
        min(found.error, abs(step.value - step.expected) / (LEAST_NOISES * noise + SMALLEST)),
        0.0 if is_known or LEAP_ERRORS * detector.unrest**2 < cell.usual_leap else unrest,
        0.0 if is_known or is_usual or may_be_morning else found.level,
        0.0 if is_known or (is_usual and cell.usually_still) else found.stuck,
    )


@inlined
def _close_full_block(column: Column, past: Past, step: Step, is_alarming: bool, was_open: bool, rules: Rules) -> None:
    """The bars go on learning in an incident, so that a second fault shows. Those of its first block are put by."""
    detector, incident = column.detector, column.incident
    if bars.is_block_full(detector, is_alarming and not (was_open and incident.age > bars.QUIET_STEPS)):
        bars.close_block(detector)
        bars.set_bars(detector, step.number < 2 * past.short, rules.crowd_nats)
        if was_open and incident.state == OPEN and not incident.has_bars:
            incidents.keep_bars(incident, detector)


@inlined
def _weigh(
    column: Column, past: Past, step: Step, slow: Slow, rules: Rules, scratch: np.ndarray
) -> tuple[float, float]:
    """Take in a value that had a forecast. Return its excess, and that of its error alone."""
    detector, incident, cell, value = column.detector, column.incident, column.cell, step.value
    error, usual_error = abs(value - step.expected), detector.usual[ERROR]
    noise = error / abs(step.deviation) / ERRORS_A_HALF_BAND if step.deviation else usual_error
    noise = min(noise, MOST_NOISE * usual_error) if usual_error else noise
    band = old_band = incidents.band_around(step.expected, noise, column.min_change)
    if detector.seen <= bars.SETTLING:
        _note(column, band)
        return 0.0, 0.0

    ordinary, state, is_back = ORDINARY_ERRORS * usual_error, incident.state, False
    full_error = error
    if error > ordinary:  # A step that moves as usual is no anomaly: the forecast echoes one.
        error = median(ordinary, abs(value - detector.previous - usual_change(past, step.number)), error)
    if cell.stop:
        rhythm.add(cell, value, error, state == OPEN)
    has_reference = state in (OPEN, RECOVERED, MUTED)
    if has_reference:
        old_band, is_back = _compare_with_before(column, past, step)
    if error <= cell.usual_leap or (has_reference and incidents.is_within(incident, value, old_band)):
        error = min(error, ordinary)

    deviation = step.deviation if error > WILD_FORECAST_SHARE * full_error else 0.0
    found = bars.watch(detector, value, error, deviation, column.min_change)
    has_jumped = error > incidents.BAND_ERRORS * usual_error
    found = _excused(column, past, step, found, noise, is_back or (state == OPEN and not has_jumped))
    slow = Slow(0.0, 0) if state == OPEN or step.is_first_day else slow
    excess, cause = _cause(found, slow, has_jumped)
    if state == MUTED and not is_back:
        excess = max(excess, RESUMED_EXCESS * rules.trigger)
    is_alarming, is_sudden = excess >= rules.trigger, found.error >= rules.trigger
    if is_sudden and incident.cause == STUCK:  # It has moved, but not back.
        incident.cause = JUMP
    overtakes_slow_one = is_sudden and incident.cause >= DEPARTURE

    if state in (RECOVERED, MUTED) and is_alarming and not is_back:
        incidents.reopen(incident)
    elif overtakes_slow_one or (is_alarming and state != OPEN and (state != ACCEPTED or is_sudden)):
        _begin_incident(column, past, step, cause, max(noise, usual_error), scratch)
        old_band, _ = _compare_with_before(column, past, step)
    elif state == MUTED:
        incident.state = RECOVERED
    elif state != CALM:
        _go_on(column, past, step, (is_back or state != OPEN) and not is_alarming, rules)
    _note(column, old_band if incident.state == OPEN else band)
    _close_full_block(column, past, step, is_alarming, state == OPEN, rules)
    return excess, found.error


@inlined
def judge(column: Column, past: Past, step: Step, slow: Slow, rules: Rules, scratch: np.ndarray) -> Finding:
    """Take in a step, whose value or forecast may be missing."""
    detector, nats, excess, sudden = column.detector, 0.0, 0.0, 0.0
    if np.isnan(step.value):
        detector.missed += 1
        return Finding(np.nan, 0.0, 0.0)
    detector.has_negative |= step.value < 0
    if not np.isnan(step.deviation):
        nats = surprises.number_surprise(detector, min(abs(step.deviation), LARGEST))
        detector.seen += 1
        excess, sudden = _weigh(column, past, step, slow, rules, scratch)
    if detector.seen <= bars.SETTLING:
        detector.centre = median(detector.centre, detector.previous, step.value)
    detector.previous, detector.missed = step.value, 0
    return Finding(nats, excess, sudden)
