"""What like days brought, at today's level, and how much of that is beyond doubt."""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features import dates, lags, like_days
from bptt_engine.forecasting.features.context import ERROR_BOUND, VALUE_BOUND, Ahead, Context, mean_until, squashed
from bptt_engine.forecasting.features.history import Origin, clipped, insert_in_order, median_of_three, middle_of
from bptt_engine.forecasting.features.like_days import EFFECTS, LAGS, ORDERED, Diary, Effect, Sought
from bptt_engine.jit import inlined, inner, inner_per_row

LEVEL_WEEKS = 4
"""A level is the median of so many weeks' means, so that the week of a special day does not sway it."""
CHANCE_RUNS, CHANCE_RANGES, LEAST_CHANCE = 9, 1.5, 1e-3
"""Levels differ by chance by so many ranges of their weeks, as the last runs of weeks show; at least so many units."""
MOST_GROWTH = 10.0
"""An effect is scaled up by no more than this."""
DOUBTED_CLARITY, SURE_CLARITY, SURE_DAYS = 2.4, 3.0, 3
"""Between these squashed clarities a date's effect becomes sure, if it rests on at least so many days."""
LIKELY_CLARITY = 3.0
"""An effect that is so clear is believed once the day itself bears it out."""


class Today(NamedTuple):
    """The level that effects are brought to, in the context's units."""

    week: int
    """In steps."""
    level: float
    chance: float
    """How far another level may lie from it without any growth."""
    ongoing: float
    """The effect that the origin lies in, or zero."""


@inlined
def _order_weeks(context: Context, last: int, week: int, ordered: np.ndarray) -> int:
    """Put in order the means of the weeks up to the place `last`, or of the first weeks, and count them."""
    last, count = min(max(last, LEVEL_WEEKS * week - 1), len(context.values) - 1), 0
    for back in range(min(LEVEL_WEEKS, last // week + 1)):
        count = insert_in_order(ordered, count, mean_until(context.sums, last - back * week, week))
    return count


@inner_per_row
def measure_today(context: Context, week: int, ongoing: float, room: np.ndarray) -> Today:
    newest, run = len(context.values) - 1, LEVEL_WEEKS * week
    weeks, ranges, runs = room[ORDERED], room[EFFECTS], 0
    for back in range(min(CHANCE_RUNS, len(context.values) // run)):
        count = _order_weeks(context, newest - back * run, week, weeks)
        runs = insert_in_order(ranges, runs, weeks[count - 2] - weeks[0])  # The highest may hold a special day.
    level = middle_of(weeks, _order_weeks(context, newest, week, weeks))
    return Today(week, level, max(CHANCE_RANGES * middle_of(ranges, runs), LEAST_CHANCE), ongoing)


@inlined
def _growth_since(context: Context, today: Today, then: float) -> float:
    """Shrunk by how much of it chance explains: a few more orders of a slow seller do not double its big day."""
    rise, height = today.level - then, then - context.zero
    if not (height > LEAST_CHANCE and abs(rise) > today.chance):
        return 1.0
    return min(1 + rise / height * (1 - (today.chance / rise) ** 2), MOST_GROWTH)


@inner_per_row
def recall_at_level(
    context: Context, today: Today, sought: Sought, kind: int, room: np.ndarray
) -> tuple[Effect, float]:
    """What earlier days of one kind added to their usual values, and where they stood, both in the context's units."""
    origin, effects = sought.diary.origin, room[EFFECTS]
    count, levels = like_days.recall(sought, kind, room).days, room[LAGS]
    for index in range(count):
        place = max(min(sought.step - int(room[LAGS, index]), origin.step) - origin.oldest, 0)
        # From the like of this origin, so that a closure of weeks is not measured against itself.
        last = place - (sought.step - origin.step) if kind < like_days.SAME_HOLIDAY else place
        then = middle_of(room[ORDERED], _order_weeks(context, last, today.week, room[ORDERED]))
        growth = _growth_since(context, today, then)
        effects[index] = growth * clipped(effects[index] / context.unit, VALUE_BOUND)
        # The levels take the place of the lags that have been read.
        insert_in_order(levels, index, today.level + growth * (context.values[place] - then))
    return like_days.summarize(effects, count, room[ORDERED]), middle_of(levels, count)


@inlined
def _is_likely(effect: Effect) -> bool:
    is_large = effect.days >= like_days.LEAST_DAYS and abs(effect.size) > like_days.NOTABLE_ERRORS
    return is_large and like_days.clarity(effect, 1.0) > LIKELY_CLARITY


@inlined
def sure_part(effect: Effect, error: float, today: Today) -> float:
    """The part of an effect that is beyond doubt."""
    if today.ongoing * effect.size > 0 and _is_likely(effect):
        return effect.size
    share = (squashed(like_days.clarity(effect, error)) - DOUBTED_CLARITY) / (SURE_CLARITY - DOUBTED_CLARITY)
    return min(max(share, 0.0), 1.0) * effect.size if effect.days >= SURE_DAYS else 0.0


@inlined
def _held_part(sure: float, excess: float) -> float:
    held = median_of_three(0.0, sure, excess)
    return held if abs(held) > like_days.SHOWN_SHARE * abs(sure) else 0.0


@inner_per_row
def take_out_copied(sure: float, ordinary: float, levels: np.ndarray, ahead: Ahead) -> None:
    """Levels and sources that are copied from a year ago have that year's effect in them, which would count twice."""
    for index in range(len(levels)):
        levels[index] -= _held_part(sure, levels[index] - ordinary)
    for source in ahead.sources:
        held = _held_part(sure, source[lags.VALUE] - ordinary)
        if held:
            source[lags.VALUE] -= held
            for correction in range(lags.SMOOTHING, lags.DISSENT):
                source[correction] = 0.0
        for correction in (lags.SMOOTHING, lags.DRIFT):  # These means may hold the effect of a day nearby.
            source[correction] = clipped(source[correction], ERROR_BOUND * ahead.scale)


@inner_per_row
def _likely_effect(context: Context, today: Today, sought: Sought, room: np.ndarray) -> float:
    largest = 0.0
    for kind in range(like_days.KINDS):
        effect = recall_at_level(context, today, sought, kind, room)[0]
        if _is_likely(effect) and abs(effect.size) > abs(largest):
            largest = effect.size
    return largest


@inner
def take_out_ongoing(past: np.ndarray, context: Context, diary: Diary) -> float:
    """Take a date's effect that the origin lies in out of the last week at most, and return its newest size.

    Candidates that follow the last values would else carry it on: twice while it lasts, and then past its end.
    """
    lane, newest, era, oldest = diary.origin
    room = np.empty((like_days.ROWS, like_days.COLUMNS))
    today, reach, ongoing = measure_today(context, dates.steps_a_week(lane), 0.0, room), 0, 0.0
    for back in range(min(today.week, len(past) - 1)):
        if back > reach:
            break
        step, place = newest - back, len(past) - 1 - back
        before = Diary(diary.values, diary.holidays, Origin(lane, step - 1, era, oldest))
        sought = Sought(before, step, context.unit, like_days.usual_at(before, step, room[ORDERED]), True)
        likely = context.unit * _likely_effect(context, today, sought, room)
        shown = like_days.shown_part(sought, likely, past[place])
        if abs(shown) > like_days.SHOWN_SHARE * abs(likely):
            past[place] -= shown
            ongoing = ongoing or shown
            reach = back + dates.steps_a_day(lane)  # Some hours of a special day may be in doubt.
    return ongoing
