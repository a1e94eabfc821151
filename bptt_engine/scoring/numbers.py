"""Judge one value of a numeric column: by its bars, its day and week, its slow climbs and its open incident."""

from typing import Any, NamedTuple

import numpy as np

from bptt_engine.intervals import DAY, WEEK
from bptt_engine.jit import inlined, inner_per_row
from bptt_engine.scoring import bars, incidents, leaks, rhythm, sawteeth, surprises
from bptt_engine.scoring.bars import ERROR, HIGH, LOW, Detector, Excesses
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
NOTABLE_EXCESS = 0.5
"""At a new time of day, a level with this excess must have come at once."""
UNKNOWN_DAYS = 2
"""A stream's day is known once it has come so often."""
FINEST_WEEKLY_INTERVAL = WEEK // 4096
"""At any longer one the forecaster has the week as a season, and so expects what is usual by itself."""
SLOW_RETURN = 0.5
"""A slow incident is over once it is within this share of how far it had gone when it alarmed."""
MOST_RESCALING, RESCALING_MARGIN = 4.0, 2.0
"""A new level takes the old bars, scaled as its errors are, unless those have grown so many times.
Scaling down leaves such a margin."""
RESUMED_EXCESS = 1.5
"""That of an incident that has outlasted a mute, as a multiple of what alarms."""


class Rules(NamedTuple):
    trigger: float
    """The excess that reaches the threshold."""
    crowd_nats: float
    accept_after_seconds: float


class Column(NamedTuple):
    """All that one stream's column is judged by."""

    past: Past
    detector: Detector
    incident: Incident
    leaks: np.ndarray
    cell: rhythm.OpenCell
    verdict: Any
    min_change: float
    is_outcome: bool
    rules: Rules
    scratch: np.ndarray
    """Room for medians, since these loops may not allocate."""


class Step(NamedTuple):
    number: int
    value: float
    expected: float
    deviation: float
    day: int
    """The stream's, from zero."""
    is_new_time: bool
    """At a time of day that its rhythm has not seen, a morning cannot be told from a slide, nor from unrest."""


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
def turn_cell(column: Column, ring: rhythm.Ring, clock: Any, zone: Zone, step: int) -> Slow:
    """Close a fine-grained column's cell, and open that of this step."""
    cell, noise = column.cell, column.detector.usual[ERROR]
    least = max(rhythm.USUAL_ERRORS * noise, column.min_change)
    found = Slow(rhythm.close(cell, ring, least, column.scratch), DEPARTURE)
    if cell.stop and cell.number % (rhythm.DAY // leaks.HOPS_A_PERIOD) == 0:
        level = rhythm.day_level(ring.cells, cell.number)
        excess = leaks.follow(column.leaks[leaks.LAST], level, noise, column.min_change)
        found = _worse(found, excess, LEAK + leaks.LAST)
    time = clock.origin + (step - clock.shift) * clock.size
    number, into = divmod(time + offset_at(zone, time), CELL_TIME)
    if cell.stop and abs(number - cell.number - 1 - (step - cell.stop) * clock.size // CELL_TIME) > 1:
        cell.quiet_until = number + rhythm.DAY + 1  # The wall clock has jumped, and the series may not have.
    is_young = step * clock.size < UNKNOWN_DAYS * DAY
    rhythm.begin(cell, ring.cells, number, step - (into - CELL_TIME) // clock.size, is_young)
    if clock.size > FINEST_WEEKLY_INTERVAL:
        rhythm.excuse_nothing(cell)
    return found


@inlined
def is_hop(past: Past, step: int) -> bool:
    first, _, last = leaks.periods(past)
    return step % (first // leaks.HOPS_A_PERIOD) == 0 or (last > 0 and step % (last // leaks.HOPS_A_PERIOD) == 0)


@inner_per_row
def follow_leaks(column: Column, step: int, is_fine: bool, found: Slow) -> Slow:
    """A fine-grained column's last period is the day, which its cells give."""
    first, second, last = leaks.periods(column.past)
    hop = first // leaks.HOPS_A_PERIOD
    for index, period in enumerate((first, second, 0 if is_fine else last)):
        own_hop = period // leaks.HOPS_A_PERIOD if index == leaks.LAST else period // first * hop
        if period and step % own_hop == 0:
            level = leaks.level_of(column.past, step, period)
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
def _compare_with_before(column: Column, step: Step) -> tuple[Band, bool]:
    """The band of an incident, and whether this step is back in it."""
    incident = column.incident
    if column.is_outcome and incident.cause < STUCK:  # It follows its inputs, and its prediction never reads it.
        band = incidents.band_around(step.expected, column.detector.usual[ERROR], column.min_change)
        return band, band.lower <= step.value <= band.upper
    if incident.cause < DEPARTURE:
        band = incidents.reference_band(incident, column.past, step.number, column.cell, column.min_change)
        if step.day < UNKNOWN_DAYS:
            band = incidents.widened_for_unknown_day(incident, band)
        return band, incidents.is_back(incident, column.detector, step.value, band)
    offset = _slow_offset(column)
    band = incidents.band_around(step.expected - offset, incident.noise, column.min_change)
    return band, offset * np.sign(incident.reach) < SLOW_RETURN * abs(incident.reach)


@inner_per_row
def _begin_incident(column: Column, step: Step, cause: int, noise: float) -> None:
    incident = column.incident
    incidents.begin(incident, cause)
    incidents.take_reference(incident, column.detector, column.past, step.number, noise, column.scratch)
    incident.fits_rhythm = rhythm.is_usual(column.cell, incident.anchor + incident.seasonal)
    if cause >= LEAK:
        incident.anchor = column.leaks[cause - LEAK].origin
    if cause >= DEPARTURE:
        incident.reach = median(-LARGEST, _slow_offset(column), LARGEST)


@inlined
def _set_bars(column: Column, step: Step) -> None:
    bars.set_bars(column.detector, step.number < bars.EARLY_SEASONS * column.past.short, column.rules.crowd_nats)


@inlined
def _accept(column: Column, step: Step, expected: float) -> None:
    """Take an incident's level as the normal one. Bars that span the way to it would hide the next slide."""
    incident, detector = column.incident, column.detector
    growth = detector.unrest**2 / incident.usual[bars.UNREST]
    is_new = not -incident.record[LOW] <= (step.value - incident.centre) / bars.MARGIN <= incident.record[HIGH]
    if incident.has_bars and incident.cause == JUMP and is_new and growth < MOST_RESCALING:
        factor = median(growth, 1.0, RESCALING_MARGIN * growth)
        incidents.restore_bars(incident, detector)
        bars.scale(detector, factor)
        detector.centre = step.value - factor * (expected - detector.centre)
    else:
        bars.move_to(detector, step.value)
    column.cell.quiet_until = column.cell.number + rhythm.DAY
    for index in range(len(column.leaks)):
        leaks.accept(column.leaks[index])


@inner_per_row
def _go_on(column: Column, step: Step, is_calm: bool, old_band: Band) -> None:
    """Take in a step that raises no alarm."""
    incident, detector, before = column.incident, column.detector, column.incident.state
    if before == MUTED:
        incident.state = RECOVERED
    else:
        incidents.go_on(incident, is_calm, column.rules.accept_after_seconds)
    if before not in (OPEN, MUTED) or incident.state == OPEN:
        return
    incidents.restore_tails(incident, detector)
    if incident.state == ACCEPTED:
        _accept(column, step, old_band.expected)
    elif incident.has_bars:
        incidents.restore_bars(incident, detector)
    _set_bars(column, step)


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
def _noise(column: Column, step: Step) -> float:
    usual_error = column.detector.usual[ERROR]
    if column.is_outcome or not step.deviation:  # An outcome's deviation is in units of its spread, not of a band.
        return usual_error
    noise = abs(step.value - step.expected) / abs(step.deviation) / ERRORS_A_HALF_BAND
    return min(noise, MOST_NOISE * usual_error) if usual_error and not step.is_new_time else noise


@inlined
def _excused(column: Column, step: Step, found: Excesses, noise: float, is_known: bool) -> Excesses:
    """Without what is usual for the time of day, part of an incident, or no surprise to the forecaster."""
    detector, cell = column.detector, column.cell
    is_usual = rhythm.is_usual(cell, step.value)
    least_step = ORDINARY_ERRORS * max(detector.usual[ERROR], noise)
    may_be_morning = (
        step.is_new_time and found.level > NOTABLE_EXCESS and not has_stepped(column.past, step.number, least_step)
    )
    if not step.deviation:  # The forecast was as good as exact.
        found = Excesses(0.0, 0.0, found.level, found.stuck)
    return Excesses(
        min(found.error, abs(step.value - step.expected) / (LEAST_NOISES * noise + SMALLEST)),
        0.0 if is_known or step.is_new_time or LEAP_ERRORS * detector.unrest**2 < cell.usual_leap else found.unrest,
        0.0 if is_known or is_usual or may_be_morning else found.level,
        0.0 if is_known or (is_usual and cell.usually_still) else found.stuck,
    )


@inlined
def _watch(column: Column, step: Step, fits_reference: bool) -> tuple[Excesses, bool]:
    """Show a step to the bars, with as much of its error as has no excuse. Also say whether that is a jump."""
    detector, cell = column.detector, column.cell
    ordinary = ORDINARY_ERRORS * detector.usual[ERROR]
    error = full_error = abs(step.value - step.expected)
    if error > ordinary and not column.is_outcome:  # A step that moves as usual is no anomaly: the forecast echoes one.
        error = median(ordinary, abs(step.value - detector.previous - usual_change(column.past, step.number)), error)
    if cell.stop:
        rhythm.add(cell, step.value, error, column.incident.state == OPEN)
    if error <= cell.usual_leap or fits_reference:
        error = min(error, ordinary)
    deviation = step.deviation if error > WILD_FORECAST_SHARE * full_error else 0.0
    found = bars.watch(detector, step.value, error, deviation, column.min_change)
    return found, error > incidents.BAND_ERRORS * detector.usual[ERROR]


@inlined
def _close_full_block(column: Column, step: Step, is_alarming: bool, was_open: bool) -> None:
    """The bars go on learning in an incident, so that a second fault shows. Those of its first block are put by."""
    detector, incident = column.detector, column.incident
    if not bars.is_block_full(detector, is_alarming and not (was_open and incident.age > bars.QUIET_STEPS)):
        return
    spread = bars.spread(detector)
    bars.close_block(detector)
    is_starting = step.number < bars.START_STEPS and incident.state == CALM
    if is_starting and max(detector.record[HIGH], detector.record[LOW]) > bars.WILD_START * spread:
        bars.start_again(detector)  # As after a program's start, or sentinels: they would hide all that follows.
    _set_bars(column, step)
    if was_open and incident.state == OPEN and not incident.has_bars:
        incidents.keep_bars(incident, detector)


@inlined
def _follow_stair(column: Column, value: float) -> None:
    """Each stair, as of a disk at its nightly backup, leads to a new level, so what is ordinary must move with it."""
    detector, incident = column.detector, column.incident
    jump = value - detector.previous
    is_large = abs(jump) > bars.USUAL_TIMES[ERROR] * detector.usual[ERROR]
    if is_large and rhythm.is_like_stair(jump, column.cell.usual_stair):
        detector.centre += jump
        incident.centre += jump
        incident.anchor += 0.0 if incident.season else jump
        incidents.settle(incident)


@inlined
def _is_same_incident(incident: Incident, is_back: bool, is_sudden: bool) -> bool:
    """Of an alarming step. A sudden one overtakes a slow incident, which has no reference for it."""
    if is_sudden and incident.cause >= DEPARTURE:
        return False
    return incident.state == OPEN or (incident.state in (RECOVERED, MUTED) and not is_back)


@inlined
def _weigh(column: Column, step: Step, slow: Slow) -> tuple[float, float]:
    """Take in a value that had a forecast. Return its excess, and that of its error alone."""
    incident, trigger, usual_error = column.incident, column.rules.trigger, column.detector.usual[ERROR]
    noise = _noise(column, step)
    band = old_band = incidents.band_around(step.expected, noise, column.min_change)
    if column.detector.seen <= bars.SETTLING:
        _note(column, band)
        return 0.0, 0.0

    _follow_stair(column, step.value)
    is_tooth = not column.is_outcome and sawteeth.take_tooth(incident, column.detector.previous, step.value)
    state = incident.state
    is_back = fits_reference = False
    if state in (OPEN, RECOVERED, MUTED):
        old_band, is_back = _compare_with_before(column, step)
        fits_reference = incidents.is_within(incident, step.value, old_band)
    found, has_jumped = _watch(column, step, fits_reference)
    found = _excused(column, step, found, noise, is_back or (state == OPEN and not has_jumped))
    if is_tooth:
        found = Excesses(0.0, 0.0, 0.0, 0.0)
    excess, cause = _cause(found, Slow(0.0, 0) if state == OPEN or step.is_new_time else slow, has_jumped)
    if state == MUTED and not is_back:
        excess = max(excess, RESUMED_EXCESS * trigger)
    is_alarming, is_sudden = excess >= trigger, found.error >= trigger
    if is_sudden and incident.cause == STUCK:  # It has moved, but not back.
        incident.cause = JUMP
    if state == ACCEPTED and not is_sudden:  # The bars are still getting used to the new level.
        excess = found.error

    if excess >= trigger and _is_same_incident(incident, is_back, is_sudden):
        incidents.reopen(incident)
    elif excess >= trigger:
        _begin_incident(column, step, cause, max(noise, usual_error))
        old_band, _ = _compare_with_before(column, step)
    elif state != CALM:
        _go_on(column, step, (is_back or state != OPEN) and not is_alarming, old_band)
    _note(column, old_band if incident.state == OPEN else band)
    _close_full_block(column, step, is_alarming, state == OPEN)
    return excess, found.error


@inlined
def judge(column: Column, step: Step, slow: Slow) -> Finding:
    """Take in a step, whose value or forecast may be missing."""
    detector = column.detector
    if np.isnan(step.value):
        detector.missed += 1
        return Finding(np.nan, 0.0, 0.0)
    detector.has_negative |= step.value < 0
    nats = excess = sudden = 0.0
    if not np.isnan(step.deviation):
        nats = surprises.number_surprise(detector, min(abs(step.deviation), LARGEST))
        detector.seen += 1
        excess, sudden = _weigh(column, step, slow)
    if detector.seen <= bars.SETTLING:
        detector.centre = median(detector.centre, detector.previous, step.value)
    detector.previous, detector.missed = step.value, 0
    return Finding(nats, excess, sudden)
