"""Which earlier days are like a step's, and how they stood out from the weeks around them."""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features import dates
from bptt_engine.forecasting.features.dates import FRIDAY, MONDAY, weekday_of
from bptt_engine.forecasting.features.history import (
    Origin,
    insert_in_order,
    median_of_three,
    middle_of,
    on_wall_clock,
    value_at,
)
from bptt_engine.jit import inlined, inner_per_row
from bptt_engine.timeline.clock import month_of, month_start

DAY_OF_MONTH, DATE, NTH_WEEKDAY, NTH_LAST_WEEKDAY, SAME_HOLIDAY, ANY_HOLIDAY, KINDS = range(7)
"""Ways in which two days can be alike. The first recurs each month, and the next three each year."""
ON_DATE, ON_NTH_WEEKDAY, ON_NTH_LAST_WEEKDAY, ON_FRIDAY_BEFORE, ON_MONDAY_AFTER = range(5)
"""How a day is found in another month. The last two move a date that falls on a weekend, as a payday is moved."""
LAGS, EFFECTS, ORDERED, _TRIAL = range(4)
ROWS = 3 * _TRIAL
"""Of the room that `recall` works in, each of more than `MOST_DAYS` floats. Trials, two deep, use the later rows."""
MOST_DAYS = 10
"""Earlier days that are looked at, of each kind."""
MONTH_END_DAYS, MONTH_END_WEEK = 3, 3
"""So many last days of a month are counted from its end, and so are weekdays from this week on."""
WEEKS_A_MONTH, WEEKS_A_YEAR = 4, 51
"""The least that lie between like days."""
GLANCED_DAYS, NOTABLE_ERRORS = 2, 2.5
"""A further pattern is tried only if one of its last so many days stood out by so many usual errors."""
CLEARER = 1.5
"""It must be so many times as clear as the plain day of the month."""
UNLIKE_TIMES = 4.0
"""Days are not alike if one is usually so many times as busy: a sale on the first brings nothing on a closed Sunday."""
UNEXPLAINED_SHARE = 0.5
"""A yearly effect is a monthly one if that leaves less than this share of it."""
DOUBTED_DAYS = 0.9
"""One like day alone is next to no evidence."""


class Diary(NamedTuple):
    """Where like days are looked up."""

    values: np.ndarray
    """One column of a ring."""
    holidays: np.ndarray
    origin: Origin


class Sought(NamedTuple):
    """The step whose like days are wanted."""

    diary: Diary
    step: int
    error: float
    """The usual error of a forecast for it."""
    usual: float
    """As `usual_at` gives it."""


class Pattern(NamedTuple):
    day: int
    """Since 1970."""
    rule: int
    months: int
    """From one like day to the next."""


class Effect(NamedTuple):
    """How far some like days lay from their usual values."""

    size: float
    scatter: float
    days: int


@inlined
def _value(diary: Diary, step: int) -> float:
    _, newest, era, oldest = diary.origin
    return value_at(diary.values, on_wall_clock(step, era), oldest, newest + 1)


@inlined
def usual_at(diary: Diary, step: int) -> float:
    """The median of the last three weeks at this step's time."""
    newest, week = diary.origin.step, dates.steps_a_week(diary.origin.lane)
    latest = newest - (newest - step) % week
    return median_of_three(_value(diary, latest), _value(diary, latest - week), _value(diary, latest - 2 * week))


@inlined
def _day_of(sought: Sought) -> int:
    return dates.day_of(sought.diary.origin.lane, sought.step + sought.diary.origin.era.offset)


@inlined
def _is_unlike(sought: Sought, usual: float) -> bool:
    quiet, busy = min(sought.usual, usual), max(sought.usual, usual)
    return quiet >= 0 and abs(sought.usual - usual) > NOTABLE_ERRORS * sought.error and busy > UNLIKE_TIMES * quiet


@inlined
def _like_day(pattern: Pattern, month: int, back: int) -> int:
    day, rule, months = pattern
    after_first, before_next = day - month_start(month), month_start(month + 1) - day
    first, following = month_start(month - back * months), month_start(month - back * months + 1)
    if rule == ON_NTH_WEEKDAY:
        return first + after_first // 7 * 7 + (day - first) % 7
    if rule == ON_NTH_LAST_WEEKDAY:
        return following - 1 - (before_next - 1) // 7 * 7 - (following - 1 - day) % 7
    date = following - before_next if months < 12 and before_next <= MONTH_END_DAYS else first + after_first
    if rule == ON_DATE or weekday_of(date) <= FRIDAY:
        return date
    return date + (FRIDAY if rule == ON_FRIDAY_BEFORE else MONDAY + 7) - weekday_of(date)


@inlined
def _effect(sought: Sought, lag: int, ordered: np.ndarray) -> float:
    """A value's distance from the middle two at the same time of the two weeks on either side.

    Their mean would make an effect of the days next to a long closure. NaN if the day says nothing of the sought one.
    """
    diary, step = sought.diary, sought.step - lag
    count, value, week = 0, _value(diary, step), dates.steps_a_week(diary.origin.lane)
    for weeks in (-2, -1, 1, 2):
        count = insert_in_order(ordered, count, _value(diary, step + weeks * week))
    if not count or _is_unlike(sought, middle_of(ordered, count)):
        return np.nan
    return value - median_of_three(ordered[(count - 1) // 2], value, ordered[count // 2])


@inner_per_row
def _read_pattern(sought: Sought, day: int, pattern: Pattern, room: np.ndarray, most: int) -> int:
    """Fill `LAGS` and `EFFECTS` from the last `most` like days that have passed, and count those that have a value."""
    lane, newest, _, oldest = sought.diary.origin
    holidays, month, count, passed, back = sought.diary.holidays, month_of(pattern.day), 0, 0, 0
    while passed < most:
        back += 1
        earlier = _like_day(pattern, month, back)
        lag = dates.steps_between(lane, earlier, day)
        if lag > sought.step - oldest:
            break
        has_passed = lag >= max(sought.step - newest, 1)
        passed += lag == 0 or has_passed
        was_only_holiday = dates.holiday_on(holidays, earlier) > 0 and dates.holiday_on(holidays, day) == 0
        if has_passed and not was_only_holiday:
            room[LAGS, count], room[EFFECTS, count] = lag, _effect(sought, lag, room[ORDERED])
            count += not np.isnan(room[EFFECTS, count])
    return count


@inner_per_row
def _read_holidays(sought: Sought, day: int, is_any_alike: bool, room: np.ndarray) -> int:
    lane, _, _, oldest = sought.diary.origin
    holidays, count = sought.diary.holidays, 0
    name, days = dates.holiday_on(holidays, day), 7 * (sought.step - oldest) // dates.steps_a_week(lane)
    for earlier in range(day - 1, day - days if name else day, -1):
        other = dates.holiday_on(holidays, earlier)
        if other and (other == name or is_any_alike) and count < MOST_DAYS:
            lag = dates.steps_between(lane, earlier, day)
            room[LAGS, count], room[EFFECTS, count] = lag, _effect(sought, lag, room[ORDERED])
            count += lag > 0 and not np.isnan(room[EFFECTS, count])
    return count


@inner_per_row
def summarize(effects: np.ndarray, count: int, ordered: np.ndarray) -> Effect:
    for index in range(count):
        insert_in_order(ordered, index, effects[index])
    size, scatter = middle_of(ordered, count), 0.0
    for index in range(count):
        scatter += abs(ordered[index] - size) / count
    return Effect(size, scatter, count)


@inner_per_row
def _effect_of(sought: Sought, day: int, pattern: Pattern, room: np.ndarray) -> Effect:
    return summarize(room[EFFECTS], _read_pattern(sought, day, pattern, room, MOST_DAYS), room[ORDERED])


@inlined
def clarity(effect: Effect, error: float) -> float:
    if not effect.days:
        return 0.0
    return abs(effect.size) * np.sqrt(effect.days - DOUBTED_DAYS) / (effect.scatter + error / effect.days)


@inner_per_row
def _clearer(sought: Sought, day: int, pattern: Pattern, best: Effect, room: np.ndarray) -> Effect:
    """The pattern's effect, with its days put into `room`, if that is clearer than the best so far."""
    trial, is_notable = room[_TRIAL:], False
    for index in range(_read_pattern(sought, day, pattern, trial, GLANCED_DAYS)):
        is_notable |= abs(trial[EFFECTS, index]) > NOTABLE_ERRORS * sought.error
    if not is_notable:
        return best
    bar = clarity(best, sought.error)
    if pattern.day != day:  # A weekend's date counts here only if it does move.
        unmoved = _effect_of(sought, day, Pattern(pattern.day, ON_DATE, 1), trial)
        bar = max(bar, clarity(unmoved, sought.error))
    found = _effect_of(sought, day, pattern, trial)
    if clarity(found, sought.error) <= CLEARER * bar:
        return best
    for index in range(found.days):
        room[LAGS, index], room[EFFECTS, index] = trial[LAGS, index], trial[EFFECTS, index]
    return found


@inner_per_row
def _clearest_in_months(sought: Sought, day: int, room: np.ndarray) -> Effect:
    """Of the plain day of the month, that date moved off weekends, that of each quarter, and the nth weekday."""
    best = plain = _effect_of(sought, day, Pattern(day, ON_DATE, 1), room)
    if plain.days < 2:
        return plain
    weekday = weekday_of(day)
    if abs(plain.size) + plain.scatter > NOTABLE_ERRORS * sought.error:
        for rule in (ON_FRIDAY_BEFORE, ON_MONDAY_AFTER):
            best = _clearer(sought, day, Pattern(day, rule, 1), best, room)
        if weekday > FRIDAY and best != plain:  # What this date brings has moved to a weekday.
            best = Effect(0.0, 0.0, 0)
    for days in (1, 2):
        if weekday == FRIDAY:
            best = _clearer(sought, day, Pattern(day + days, ON_FRIDAY_BEFORE, 1), best, room)
        if weekday == MONDAY:
            best = _clearer(sought, day, Pattern(day - days, ON_MONDAY_AFTER, 1), best, room)
    best = _clearer(sought, day, Pattern(day, ON_DATE, 3), best, room)
    is_late = (day - month_start(month_of(day))) // 7 >= MONTH_END_WEEK
    return _clearer(sought, day, Pattern(day, ON_NTH_LAST_WEEKDAY if is_late else ON_NTH_WEEKDAY, 1), best, room)


@inner_per_row
def _is_owed_to_months(sought: Sought, yearly: Effect, room: np.ndarray) -> bool:
    """Whether earlier years' days stood out only as each month's do. The first of April may be a Saturday this year."""
    if abs(yearly.size) <= NOTABLE_ERRORS * sought.error:
        return False
    typical = 0
    for index in range(yearly.days):
        if abs(room[EFFECTS, index] - yearly.size) < abs(room[EFFECTS, typical] - yearly.size):
            typical = index
    diary, step = sought.diary, sought.step - int(room[LAGS, typical])
    then = Sought(diary, step, sought.error, usual_at(diary, step))
    monthly = _clearest_in_months(then, _day_of(then), room[_TRIAL:])
    return abs(monthly.size - yearly.size) + monthly.scatter < UNEXPLAINED_SHARE * abs(yearly.size)


@inner_per_row
def recall(sought: Sought, kind: int, room: np.ndarray) -> Effect:
    """The effect of the like days of one kind. Each one's lag in steps, and its own effect, are left in `room`."""
    lane, _, _, oldest = sought.diary.origin
    day, weeks = _day_of(sought), (sought.step - oldest) // dates.steps_a_week(lane)
    if kind >= SAME_HOLIDAY:
        return summarize(room[EFFECTS], _read_holidays(sought, day, kind == ANY_HOLIDAY, room), room[ORDERED])
    if weeks < (WEEKS_A_MONTH if kind == DAY_OF_MONTH else WEEKS_A_YEAR):
        return Effect(0.0, 0.0, 0)
    if kind == DAY_OF_MONTH:
        return _clearest_in_months(sought, day, room)
    rule = ON_NTH_WEEKDAY if kind == NTH_WEEKDAY else ON_NTH_LAST_WEEKDAY if kind == NTH_LAST_WEEKDAY else ON_DATE
    yearly = _effect_of(sought, day, Pattern(day, rule, 12), room)
    return Effect(0.0, 0.0, 0) if _is_owed_to_months(sought, yearly, room) else yearly
