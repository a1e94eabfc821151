"""The path that every step takes: a lane's tracker, a first guess at its next value, and the core's inputs.

The tracker follows a few *predictors* of the next value, and their recent errors. Their mean, weighted by those errors,
is the *guess*, and its usual error is the *unit*. The network sees everything as a distance from the guess in that
unit, and corrects the guess. All rates here were chosen on generated series.
"""

from typing import Any, NamedTuple

import numpy as np

from bptt_engine.forecasting.features import dates, like_days
from bptt_engine.forecasting.features.history import (
    SMALLEST,
    History,
    Lane,
    Origin,
    Passage,
    bounded,
    clipped,
    era_at,
    median_of_three,
    on_wall_clock,
    value_at,
)
from bptt_engine.jit import exact, inlined_exactly
from bptt_engine.state.trackers import PREDICTORS

LAST, FAST, SLOW, DRIFTING, SHORT_CHANGE, SHORT_LEVEL, LAST_CHANGE, LONG_CHANGE, LONG_LEVEL = range(PREDICTORS)

# The core's inputs. The first are *paths*, which the head can follow: the predictors, and then these.
USUAL, ZERO, DATE, PATHS = range(PREDICTORS, PREDICTORS + 4)
SURPRISE, SEASONAL, STEADY, UNREST, MISSING, IS_ZERO, YOUTH, POSITION, PHASES = range(PATHS, PATHS + 9)
SIDE_INPUTS = 8
"""The last inputs: the phases of two seasons, and spare ones. A model's other columns are added to these."""
INPUTS = PHASES + SIDE_INPUTS

FAST_RATE, SLOW_RATE, SEASONAL_LEVEL_RATE, DRIFT_RATE = 1 / 4, 1 / 48, 1 / 7, 1 / 32
ERROR_RATE, RECENT_ERROR_RATE, JITTER_RATE, POSITION_RATE = 1 / 48, 1 / 6, 1 / 512, 1 / 1024
WILD_UNITS = 20.0
"""A value this far from the guess and from the last value is wild. A second one in a row is a new level."""
TRUSTED_AFTER = 8
"""Values seen before the unit is trusted to call another one wild."""
NEGLIGIBLE, CALM_STEPS = 0.003, 24
"""So many changes in a row, each under this share of the usual one, show that a tracker's scale is out of date."""
SHORT_SEASONS, LONG_SEASONS = 8, 4
"""How many past seasons give the usual change."""
FINEST_DATED = 96
"""Steps a day beyond which recurring dates are left to the decoder."""
SEASON_ERRORS, CHANCE_ERRORS = 3, 2.5
"""In usual errors: how far one season's change may lie from the others', and what chance makes of a date's effect."""
OVERLOOKED_SHARE = 0.2
"""Of a regular change, the error that a predictor is charged for overlooking it."""
JITTER_SHARE = 0.02
"""Of the usual change, what the unit keeps when the guess is perfect."""
YOUNG_STEPS = 6
DOUBTED_DATE = 3.0
"""So many units of a date's effect may be chance, and are left to the network. The rest goes into the guess."""
PATH_BOUND, DATE_BOUND, SURE_BOUND, TRUTH_BOUND = 12.0, 1e3, 1e9, 50.0
ZERO_BOUND, SURPRISE_BOUND, POSITION_BOUND = 2.0, 5.0, 5.0

Tracker = Any
"""One record of an array of `TRACKER`."""

_TURN = 1024
_SINES = np.sin(np.arange(_TURN + _TURN // 4) * 2 * np.pi / _TURN)


class Steps(NamedTuple):
    """Row `i` of each array describes a lane after `i` of its new steps, and so looks ahead to the next."""

    inputs: np.ndarray
    """(steps + 1, lanes, INPUTS) float32"""
    guess: np.ndarray
    """(steps + 1, lanes) float64; NaN before a lane's first value."""
    unit: np.ndarray
    """(steps + 1, lanes) float64; zero while it has never moved."""
    floor: np.ndarray
    """(steps + 1, lanes) float64: zero, or minus infinity once a value was negative."""
    jitter: np.ndarray
    """(steps + 1, lanes) float32: the mean absolute change, in units."""
    truth: np.ndarray
    """(steps + 1, lanes) float32: the next value's distance from the guess, in units. NaN if it is not known."""


class Season(NamedTuple):
    """What past seasons say of the next step."""

    change: float
    last_change: float
    value: float
    cycles: int


@inlined_exactly
def _look_back(values: np.ndarray, at: Origin, period: int, most: int, tracker: Tracker, changes: np.ndarray) -> Season:
    """The usual change is a mean over past seasons, each clipped to lie near the median of the last three."""
    step, era, oldest = at.step + 1, at.era, at.oldest
    count, newest, second, third = 0, np.nan, np.nan, np.nan
    for cycle in range(1, most + 1 if period else 0):
        source = on_wall_clock(step - cycle * period, era)
        if source <= oldest:
            break
        value = value_at(values, source, oldest, step)
        changes[count] = value - value_at(values, source - 1, oldest, step)
        if not np.isnan(changes[count]):
            newest = value if count == 0 else newest
            second = value if count == 1 else second
            third = value if count == 2 else third
            count += 1
    if not count:
        return Season(0.0, 0.0, np.nan, 0)
    middle = median_of_three(changes[0], changes[1], changes[2] if count > 2 else 0.0) if count > 1 else 0.0
    reach = SEASON_ERRORS * tracker.error if count > 2 else WILD_UNITS * tracker.jitter
    total = 0.0
    for index in range(count):
        total += clipped(changes[index] - middle, reach)
    usual = median_of_three(newest, second, third) if count > 2 else newest
    return Season(middle + total / count, middle + clipped(changes[0] - middle, 2 * reach), usual, count)


@inlined_exactly
def _date_effect(sought: like_days.Sought, scratch: np.ndarray) -> float:
    """The largest effect that the step's date has had, each shrunk by how much of it chance explains."""
    largest = 0.0
    for kind in range(like_days.KINDS):
        effect = like_days.recall(sought, kind, scratch)
        if effect.size != 0 and (effect.days >= like_days.LEAST_DAYS or kind >= like_days.SAME_HOLIDAY):
            chance = CHANCE_ERRORS * max(effect.scatter, sought.error) / abs(effect.size)
            shrunk = effect.size * max(0.0, 1 - chance * chance / effect.days)
            largest = shrunk if abs(shrunk) > abs(largest) else largest
    return largest


@inlined_exactly
def _predict(tracker: Tracker, short: Season, long: Season, predicted: np.ndarray) -> None:
    """Each predictor's next value, as a change from the last. A long season that is not there yet is the short one."""
    long_change = long.change if long.cycles else short.change
    predicted[LAST] = 0.0
    predicted[FAST] = tracker.fast - tracker.last
    predicted[SLOW] = tracker.slow - tracker.last
    predicted[DRIFTING] = tracker.drift
    predicted[SHORT_CHANGE] = tracker.short_last - tracker.last + short.change
    predicted[SHORT_LEVEL] = tracker.short_level - tracker.last + short.change
    predicted[LAST_CHANGE] = tracker.short_last - tracker.last + short.last_change
    predicted[LONG_CHANGE] = tracker.long_last - tracker.last + long_change
    predicted[LONG_LEVEL] = tracker.long_level - tracker.last + long_change


@inlined_exactly
def _weigh(tracker: Tracker, short: Season, long: Season, predicted: np.ndarray, doubts: np.ndarray) -> float:
    """The guess, as a change. A predictor that overlooks a large, regular change is doubted however it has done."""
    short_miss = OVERLOOKED_SHARE * abs(short.change) if short.cycles > 2 else 0.0
    long_miss = OVERLOOKED_SHARE * abs(long.change - short.change) if long.cycles > 2 else 0.0
    least = np.inf
    for index in range(PREDICTORS):
        overlooked = max(short_miss, long_miss) if index < SHORT_CHANGE else long_miss if index < LONG_CHANGE else 0.0
        doubts[index] = max(tracker.errors[index], overlooked, SMALLEST)
        least = min(least, doubts[index])
    total = weights = 0.0
    for index in range(PREDICTORS):
        share = (least / doubts[index]) * (least / doubts[index])
        weight = (share * share) * (share * share)
        total += weight * predicted[index]
        weights += weight
    return total / weights


@inlined_exactly
def _contrast(first: float, second: float) -> float:
    """Like the log of a ratio near one, but bounded, and cheaper."""
    return 2 * (first - second) / (first + second + SMALLEST)


@inlined_exactly
def _describe(tracker: Tracker, predicted: np.ndarray, change: float, unit: float, inputs: np.ndarray) -> None:
    errors = tracker.errors
    for index in range(PREDICTORS):
        inputs[index] = clipped((predicted[index] - change) / unit, PATH_BOUND)
    inputs[ZERO] = 0.0 if tracker.negative else clipped(-(tracker.last + change) / unit, ZERO_BOUND)
    inputs[SURPRISE] = tracker.surprise / (1 + abs(tracker.surprise) / SURPRISE_BOUND)
    inputs[SEASONAL] = _contrast(min(errors[LAST], errors[FAST]), min(errors[SHORT_CHANGE], errors[SHORT_LEVEL]))
    inputs[STEADY] = _contrast(min(errors[LAST], errors[SHORT_CHANGE]), min(errors[SLOW], errors[SHORT_LEVEL]))
    inputs[UNREST] = _contrast(tracker.recent_error, tracker.error)
    inputs[MISSING] = tracker.missing or tracker.wild
    inputs[IS_ZERO] = tracker.last == 0
    inputs[YOUTH] = 2 * YOUNG_STEPS / (tracker.seen + YOUNG_STEPS)
    inputs[POSITION] = clipped((tracker.last - tracker.centre) / (tracker.spread + SMALLEST), POSITION_BOUND)


@inlined_exactly
def _describe_date(effect: float, inputs: np.ndarray) -> float:
    """Return the part of an effect that is sure. The core sees only its log, since more would saturate it."""
    doubted = clipped(effect, DOUBTED_DATE)
    sure = clipped(effect, SURE_BOUND) - doubted
    inputs[DATE] = doubted + np.sign(sure) * np.log1p(min(abs(sure), DATE_BOUND)) if sure else doubted
    return sure


@inlined_exactly
def _describe_phase(wall_step: int, period: int, inputs: np.ndarray, place: int) -> None:
    if period:
        angle = wall_step % period * _TURN // period
        inputs[place] = _SINES[angle]
        inputs[place + 1] = _SINES[angle + _TURN // 4]


@inlined_exactly
def _begin(tracker: Tracker, value: float) -> None:
    tracker.seen, tracker.calm, tracker.wild = 1, 0, False
    tracker.drift = tracker.spread = tracker.jitter = tracker.error = tracker.recent_error = 0.0
    for index in range(PREDICTORS):
        tracker.errors[index] = 0.0
    tracker.last = tracker.fast = tracker.slow = tracker.centre = value
    tracker.short_last = tracker.long_last = tracker.short_level = tracker.long_level = value


@inlined_exactly
def _note_errors(
    tracker: Tracker, lane: Lane, change: float, guessed: float, predicted: np.ndarray, limit: float
) -> None:
    """Clipped errors still compound, so a new scale is reached in a few dozen steps."""
    young = 1 / tracker.seen
    for index in range(PREDICTORS):
        # A seasonal predictor is judged afresh once its season has come round.
        period = 0 if index < SHORT_CHANGE else lane.long if index >= LONG_CHANGE and lane.long else lane.short
        rate = max(young, ERROR_RATE, 1 / (tracker.seen - period + 2) if tracker.seen > period else 0.0)
        tracker.errors[index] += rate * (min(abs(change - predicted[index]), limit) - tracker.errors[index])
    error = min(abs(change - guessed), limit)
    tracker.error += max(2 / (tracker.seen + 1), ERROR_RATE) * (error - tracker.error)
    tracker.recent_error += max(young, RECENT_ERROR_RATE) * (error - tracker.recent_error)
    tracker.jitter += max(young, JITTER_RATE) * (min(abs(change), limit) - tracker.jitter)


@inlined_exactly
def _note_date(tracker: Tracker, lane: Lane, effect: float) -> None:
    """A date's effect counts as one error a day. Else a series that moves on no other day would lose its unit."""
    error = min(abs(effect) / dates.steps_a_day(lane), WILD_UNITS * max(tracker.error, tracker.jitter))
    tracker.error += ERROR_RATE * error
    tracker.jitter += JITTER_RATE * error


@inlined_exactly
def _shift(tracker: Tracker, change: float) -> None:
    tracker.last += change
    tracker.fast += change
    tracker.slow += change
    tracker.centre += change
    tracker.short_level += change
    tracker.long_level += change


@inlined_exactly
def _absorb(tracker: Tracker, lane: Lane, value: float, guessed: float, predicted: np.ndarray) -> None:
    """Take a step's value, which may be missing, into a tracker that has begun."""
    tracker.short_last = tracker.last + predicted[SHORT_CHANGE]
    tracker.long_last = tracker.last + predicted[LONG_CHANGE]
    tracker.short_level = tracker.last + predicted[SHORT_LEVEL]
    tracker.long_level = tracker.last + predicted[LONG_LEVEL]
    if np.isnan(value):
        return
    change = value - tracker.last
    if change:
        tracker.calm = tracker.calm + 1 if abs(change) < NEGLIGIBLE * tracker.jitter else 0
    if tracker.calm >= CALM_STEPS:
        _begin(tracker, value)
        return
    limit = WILD_UNITS * (max(tracker.error, tracker.jitter) or abs(tracker.last))
    if tracker.seen < TRUSTED_AFTER or not limit:
        limit = np.inf
    _note_errors(tracker, lane, change, guessed, predicted, limit)
    tracker.seen += 1
    wild = min(abs(change), abs(change - guessed)) > limit
    held, tracker.wild = wild and not tracker.wild, wild and not tracker.wild
    if held:
        return
    if wild:
        _shift(tracker, change)
    young = 1 / tracker.seen
    tracker.drift += max(1 / (tracker.seen - 1), DRIFT_RATE) * (clipped(value - tracker.last, limit) - tracker.drift)
    tracker.fast += max(young, FAST_RATE) * clipped(value - tracker.fast, limit)
    tracker.slow += max(young, SLOW_RATE) * (value - tracker.slow)
    tracker.short_level += max(young, SEASONAL_LEVEL_RATE) * (value - tracker.short_level)
    tracker.long_level += max(young, SEASONAL_LEVEL_RATE) * (value - tracker.long_level)
    tracker.centre += max(young, POSITION_RATE) * (value - tracker.centre)
    tracker.spread += max(young, POSITION_RATE) * (abs(value - tracker.centre) - tracker.spread)
    tracker.last = tracker.short_last = tracker.long_last = value
    tracker.negative |= value < 0


@exact
def _track(history: History, passage: Passage, trackers: np.ndarray, out: Steps) -> None:
    first, lengths, keep = passage
    working, predicted = np.empty_like(trackers[:1]), np.zeros(PREDICTORS)
    scratch = np.empty((like_days.ROWS, max(like_days.COLUMNS, SHORT_SEASONS, PREDICTORS)))
    for index, lane in enumerate(history.lanes):
        working[0] = trackers[index]
        tracker, values = working[0], history.ring[lane.row, lane.column]
        dated = 0 < dates.steps_a_day(lane) <= FINEST_DATED
        for row in range(lengths[index] + 1):
            step, inputs = first[index] + row, out.inputs[row, index]
            value = value_at(values, step, lane.start, lane.stop)
            if row == keep[index]:
                trackers[index] = tracker
            if not tracker.seen:
                if not np.isnan(value):
                    _begin(tracker, value)
                    tracker.negative = value < 0
                continue

            era = era_at(lane, history.zone, step)
            at = Origin(lane, step - 1, era, max(lane.start, step - history.lookback))
            short = _look_back(values, at, lane.short, SHORT_SEASONS, tracker, scratch[0])
            long = _look_back(values, at, lane.long, LONG_SEASONS, tracker, scratch[0])
            _predict(tracker, short, long, predicted)
            change = _weigh(tracker, short, long, predicted, scratch[0])
            guess, unit = tracker.last + change, tracker.error + JITTER_SHARE * tracker.jitter
            out.floor[row, index] = -np.inf if tracker.negative else 0.0
            surprise = effect = owed_to_date = 0.0
            if unit > SMALLEST:
                _describe(tracker, predicted, change, unit, inputs)
                inputs[USUAL] = bounded(((long.value if long.cycles > 2 else short.value) - guess) / unit, PATH_BOUND)
                if dated:
                    diary = like_days.Diary(values, history.holidays, at)
                    usual = like_days.usual_at(diary, step, scratch[like_days.ORDERED])
                    sought = like_days.Sought(diary, step, unit, usual, False)
                    effect = _date_effect(sought, scratch)
                    # Nothing is left to doubt in an effect that the step before has borne out.
                    sure = effect / unit if tracker.special * effect > 0 else _describe_date(effect / unit, inputs)
                    guess += unit * sure
                    # Predictors that followed it would count it again at the next step, and miss its end.
                    owed_to_date = like_days.shown_part(sought, effect, value) if sure else 0.0
                _describe_phase(lane.phase + step + era.offset, lane.short, inputs, PHASES)
                _describe_phase(lane.phase + step + era.offset, lane.long, inputs, PHASES + 2)
                out.unit[row, index] = unit
                out.jitter[row, index] = tracker.jitter / unit
                out.truth[row, index] = clipped((value - guess) / unit, TRUTH_BOUND)
                surprise = bounded((value - guess) / unit, TRUTH_BOUND)
            out.guess[row, index] = guess
            tracker.surprise, tracker.missing = surprise, np.isnan(value)
            _absorb(tracker, lane, value - owed_to_date, change, predicted)
            if not np.isnan(value):
                tracker.special = np.sign(effect) if abs(owed_to_date) > like_days.SHOWN_SHARE * abs(effect) else 0
            if owed_to_date:
                _note_date(tracker, lane, owed_to_date)


def track(history: History, passage: Passage, trackers: np.ndarray) -> Steps:
    shape = int(passage.lengths.max(initial=0)) + 1, len(passage.lengths)
    steps = Steps(
        inputs=np.zeros((*shape, INPUTS), np.float32),
        guess=np.full(shape, np.nan),
        unit=np.zeros(shape),
        floor=np.zeros(shape),
        jitter=np.zeros(shape, np.float32),
        truth=np.full(shape, np.nan, np.float32),
    )
    _track(history, passage, trackers, steps)
    return steps
