"""Which earlier days are like a step's, and how they stood out from the weeks around them.

The trackers' kernel calls this, and must round alike on every machine.
"""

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
from bptt_engine.intervals import BUSINESS_DAYS
from bptt_engine.jit import inlined_exactly, inner_exactly
from bptt_engine.timeline.clock import month_of, month_start

DAY_OF_MONTH, DATE, NTH_WEEKDAY, NTH_LAST_WEEKDAY, SAME_HOLIDAY, ANY_HOLIDAY, KINDS = range(7)
"""Ways in which two days can be alike. The first recurs each month, and the next three each year."""
ON_DATE, ON_NTH_WEEKDAY, ON_NTH_LAST_WEEKDAY, ON_FRIDAY_BEFORE, ON_MONDAY_AFTER = range(5)
"""How a day is found in another month. The last two move a date that falls on a weekend, as a payday is moved."""
LAGS, EFFECTS, ORDERED, _TRIAL = range(4)
MOST_DAYS = 10
"""Earlier days that are looked at, of each kind."""
ROWS, COLUMNS = 3 * _TRIAL, MOST_DAYS + 1
"""Of the room that `recall` works in. Trials, two deep, use the later rows."""
LEAST_DAYS = 2
"""Fewer like days cannot show whether they agree."""
MONTH, QUARTER, YEAR = 1, 3, 12
FROM_END, SHORT_MONTH_DAYS, LONG_MONTH_DAYS = 0, 30, 31
WEEKEND_DAYS = 2
MONTH_END_DAYS, MONTH_END_WEEK = 3, 3
"""So many last days of a month may be counted from its end, and weekdays from this week on are."""
MIXED_SHARE = 0.2
"""Like days that scatter by this share of their effect may be a mix of days that have it and days that do not."""
USUAL_WEEKS, SEARCHED_WEEKS = 3, 8
"""A usual value is the median of so many weeks that have one, among the last so many."""
WEEKS_A_MONTH, WEEKS_A_YEAR = 4, 51
"""The least that lie between like days."""
GLANCED_DAYS, NOTABLE_ERRORS = 2, 2.5
"""A further pattern is tried only if one of its last so many days stood out by so many usual errors."""
CLEARER = 1.5
"""It must be so many times as clear as the plain day of the month."""
UNLIKE_TIMES = 4.0
"""Days are not alike if one is usually so many times as busy: a sale on the first brings nothing on a closed Sunday."""
BELOW_ZERO_SHARE = 0.05
"""A closed day may lie below zero by this share of a busy one, as after refunds."""
OVERRULING_CLARITY = 6.0
"""A date or a holiday that is so clear can rule out what its day would bring otherwise."""
UNEXPLAINED_SHARE = 0.5
"""A yearly effect is a monthly one if that leaves less than this share of it."""
SHOWN_SHARE = 0.5
"""A value bears out an effect if it lies out by more than this share of it."""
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
    is_rescaled: bool
    """Whether the caller brings effects to today's level, and so can use days from a very different one."""


class Pattern(NamedTuple):
    day: int
    """Since 1970."""
    rule: int
    months: int
    """From one like day to the next."""
    month_days: int
    """The date keeps the number that it would have in a month of so many days, unless this is `FROM_END`."""


class Effect(NamedTuple):
    """How far some like days lay from their usual values."""

    size: float
    scatter: float
    days: int


@inlined_exactly
def _value(diary: Diary, step: int) -> float:
    _, newest, era, oldest = diary.origin
    return value_at(diary.values, on_wall_clock(step, era), oldest, newest + 1)


@inlined_exactly
def _latest_at(diary: Diary, step: int) -> int:
    """The newest step at this one's time of the week."""
    newest = diary.origin.step
    return newest - (newest - step) % dates.steps_a_week(diary.origin.lane)


@inner_exactly
def usual_at(diary: Diary, step: int, ordered: np.ndarray) -> float:
    """The median of the last few weeks at this step's time. NaN if none has a value."""
    latest, week, count = _latest_at(diary, step), dates.steps_a_week(diary.origin.lane), 0
    for back in range(SEARCHED_WEEKS):
        count = insert_in_order(ordered, count, _value(diary, latest - back * week))
        if count == USUAL_WEEKS:
            break
    return middle_of(ordered, count) if count else np.nan


@inlined_exactly
def shown_part(sought: Sought, effect: float, value: float) -> float:
    """How much of an effect the step's value shows. A sale that did not take place must not be taken out of it."""
    excess = value - sought.usual
    return 0.0 if np.isnan(excess) else median_of_three(0.0, effect, excess)


@inlined_exactly
def _is_notable(sought: Sought, size: float) -> bool:
    return abs(size) > NOTABLE_ERRORS * sought.error


@inlined_exactly
def _day_of(sought: Sought) -> int:
    return dates.day_of(sought.diary.origin.lane, sought.step + sought.diary.origin.era.offset)


@inlined_exactly
def _is_unlike(sought: Sought, usual: float) -> bool:
    quiet, busy = min(sought.usual, usual), max(sought.usual, usual)
    is_apart = _is_notable(sought, sought.usual - usual) and busy > UNLIKE_TIMES * quiet
    return is_apart and quiet >= -BELOW_ZERO_SHARE * busy


@inlined_exactly
def _level_around(diary: Diary, step: int, ordered: np.ndarray) -> float:
    """The median of a week's days at this step's time."""
    day, count = dates.steps_a_day(diary.origin.lane), 0
    days = dates.steps_a_week(diary.origin.lane) // day
    for offset in range(days):
        count = insert_in_order(ordered, count, _value(diary, step + (offset - days // 2) * day))
    return middle_of(ordered, count)


@inner_exactly
def _differs_by_level_alone(sought: Sought, step: int, usual: float, ordered: np.ndarray) -> bool:
    """Whether an earlier step is unlike the sought one only as the whole series has since risen or fallen."""
    diary = sought.diary
    middle_week = _latest_at(diary, sought.step) - USUAL_WEEKS // 2 * dates.steps_a_week(diary.origin.lane)
    now, then = _level_around(diary, middle_week, ordered), _level_around(diary, step, ordered)
    return min(now, then) > 0 and not _is_unlike(sought, usual * (now / then))


@inlined_exactly
def _like_day(pattern: Pattern, month: int, back: int) -> int:
    day, rule, months, month_days = pattern
    after_first, before_next = day - month_start(month), month_start(month + 1) - day
    first, following = month_start(month - back * months), month_start(month - back * months + 1)
    if rule == ON_NTH_WEEKDAY:
        return first + after_first // 7 * 7 + (day - first) % 7
    if rule == ON_NTH_LAST_WEEKDAY:
        return following - 1 - (before_next - 1) // 7 * 7 - (following - 1 - day) % 7
    if month_days != FROM_END:
        date = min(first + month_days - before_next, following - 1)
    elif months < YEAR and before_next <= MONTH_END_DAYS:
        date = following - before_next
    else:
        date = first + after_first
    if rule == ON_DATE or weekday_of(date) <= FRIDAY:
        return date
    return date + (FRIDAY if rule == ON_FRIDAY_BEFORE else MONDAY + 7) - weekday_of(date)


@inlined_exactly
def _effect(sought: Sought, lag: int, ordered: np.ndarray) -> float:
    """A value's distance from the middle two at the same time of the two weeks on either side.

    Their mean would make an effect of the days next to a long closure. NaN if the day says nothing of the sought one.
    """
    diary, step = sought.diary, sought.step - lag
    count, value, week = 0, _value(diary, step), dates.steps_a_week(diary.origin.lane)
    for weeks in (-2, -1, 1, 2):
        count = insert_in_order(ordered, count, _value(diary, step + weeks * week))
    if not count:
        return np.nan
    usual = middle_of(ordered, count)
    effect = value - median_of_three(ordered[(count - 1) // 2], value, ordered[count // 2])
    if not _is_unlike(sought, usual):
        return effect
    return effect if sought.is_rescaled and _differs_by_level_alone(sought, step, usual, ordered) else np.nan


@inner_exactly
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


@inner_exactly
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


@inner_exactly
def summarize(effects: np.ndarray, count: int, ordered: np.ndarray) -> Effect:
    for index in range(count):
        insert_in_order(ordered, index, effects[index])
    size, scatter = middle_of(ordered, count), 0.0
    for index in range(count):
        scatter += abs(ordered[index] - size) / count
    return Effect(size, scatter, count)


@inner_exactly
def _effect_of(sought: Sought, day: int, pattern: Pattern, room: np.ndarray) -> Effect:
    return summarize(room[EFFECTS], _read_pattern(sought, day, pattern, room, MOST_DAYS), room[ORDERED])


@inlined_exactly
def clarity(effect: Effect, error: float) -> float:
    if not effect.days:
        return 0.0
    return abs(effect.size) * np.sqrt(effect.days - DOUBTED_DAYS) / (effect.scatter + error / effect.days)


@inner_exactly
def _clearer(sought: Sought, day: int, pattern: Pattern, best: Effect, room: np.ndarray) -> Effect:
    """The pattern's effect, with its days put into `room`, if that is clearer than the best so far."""
    trial, is_notable = room[_TRIAL:], False
    for index in range(_read_pattern(sought, day, pattern, trial, GLANCED_DAYS)):
        is_notable |= _is_notable(sought, trial[EFFECTS, index])
    if not is_notable:
        return best
    bar = clarity(best, sought.error)
    if pattern.day != day:  # A weekend's date counts here only if it does move.
        unmoved = _effect_of(sought, day, Pattern(pattern.day, ON_DATE, MONTH, pattern.month_days), trial)
        # Without weekends the unmoved date has no misses, so the moved one need only be nearly as clear.
        allowance = CLEARER * CLEARER if sought.diary.origin.lane.unit == BUSINESS_DAYS else 1.0
        bar = max(bar, clarity(unmoved, sought.error) / allowance)
    found = _effect_of(sought, day, pattern, trial)
    if clarity(found, sought.error) <= CLEARER * bar:
        return best
    for index in range(found.days):
        room[LAGS, index], room[EFFECTS, index] = trial[LAGS, index], trial[EFFECTS, index]
    return found


@inner_exactly
def _monthly_pattern(sought: Sought, day: int, date: int, rule: int, room: np.ndarray) -> Pattern:
    """One of a month's last days is counted from its end, unless earlier months show that numbers matter."""
    month, trial = month_of(date), room[_TRIAL:]
    from_end = Pattern(date, rule, MONTH, FROM_END)
    if month_start(month + 1) - date > MONTH_END_DAYS:
        return from_end
    by_number = Pattern(date, rule, MONTH, month_start(month + 1) - month_start(month))
    ending, numbered = _effect_of(sought, day, from_end, trial), _effect_of(sought, day, by_number, trial)
    bar = CLEARER * clarity(ending, sought.error)
    if _is_notable(sought, numbered.size) and clarity(numbered, sought.error) > bar:
        return by_number
    if _is_notable(sought, ending.scatter) and ending.scatter > MIXED_SHARE * abs(ending.size):
        # Counted from the end, 28 April would borrow what the 29th brings in longer months.
        for month_days in (SHORT_MONTH_DAYS, LONG_MONTH_DAYS):
            lender = _effect_of(sought, day, Pattern(date, rule, MONTH, month_days), trial)
            if _is_notable(sought, lender.size) and clarity(lender, sought.error) > CLEARER * bar:
                return by_number
    return from_end


@inner_exactly
def _clearer_if_moved(sought: Sought, day: int, date: int, rule: int, best: Effect, room: np.ndarray) -> Effect:
    return _clearer(sought, day, _monthly_pattern(sought, day, date, rule, room), best, room)


@inner_exactly
def _clearest_in_months(sought: Sought, day: int, room: np.ndarray) -> Effect:
    """Of the plain day of the month, that date moved off weekends, that of each quarter, and the nth weekday."""
    monthly = _monthly_pattern(sought, day, day, ON_DATE, room)
    best = plain = _effect_of(sought, day, monthly, room)
    if plain.days < LEAST_DAYS:
        return plain
    weekday = weekday_of(day)
    if _is_notable(sought, abs(plain.size) + plain.scatter):
        for rule in (ON_FRIDAY_BEFORE, ON_MONDAY_AFTER):
            best = _clearer_if_moved(sought, day, day, rule, best, room)
        if weekday > FRIDAY and best != plain:  # What this date brings has moved to a weekday.
            best = Effect(0.0, 0.0, 0)
    for days in range(1, WEEKEND_DAYS + 1):
        if weekday == FRIDAY:
            best = _clearer_if_moved(sought, day, day + days, ON_FRIDAY_BEFORE, best, room)
        if weekday == MONDAY:
            best = _clearer_if_moved(sought, day, day - days, ON_MONDAY_AFTER, best, room)
    best = _clearer(sought, day, Pattern(day, ON_DATE, QUARTER, monthly.month_days), best, room)
    is_late = (day - month_start(month_of(day))) // 7 >= MONTH_END_WEEK
    by_weekday = Pattern(day, ON_NTH_LAST_WEEKDAY if is_late else ON_NTH_WEEKDAY, MONTH, FROM_END)
    return _clearer(sought, day, by_weekday, best, room)


@inner_exactly
def _is_owed_to_months(sought: Sought, yearly: Effect, room: np.ndarray) -> bool:
    """Whether earlier years' days stood out only as each month's do. The first of April may be a Saturday this year."""
    if not _is_notable(sought, yearly.size):
        return False
    typical = 0
    for index in range(yearly.days):
        if abs(room[EFFECTS, index] - yearly.size) < abs(room[EFFECTS, typical] - yearly.size):
            typical = index
    diary, step = sought.diary, sought.step - int(room[LAGS, typical])
    then = Sought(diary, step, sought.error, usual_at(diary, step, room[ORDERED]), sought.is_rescaled)
    monthly = _clearest_in_months(then, _day_of(then), room[_TRIAL:])
    return abs(monthly.size - yearly.size) + monthly.scatter < UNEXPLAINED_SHARE * abs(yearly.size)


@inner_exactly
def _holiday_effect(sought: Sought, day: int, is_any_alike: bool, room: np.ndarray) -> Effect:
    return summarize(room[EFFECTS], _read_holidays(sought, day, is_any_alike, room), room[ORDERED])


@inner_exactly
def _effect_of_any_holiday(sought: Sought, day: int, room: np.ndarray) -> Effect:
    """Other holidays say nothing of one that has shown itself to differ, such as the only one that a shop opens on."""
    own, every = _holiday_effect(sought, day, False, room), _holiday_effect(sought, day, True, room)
    difference = Effect(own.size - every.size, own.scatter, own.days)
    return _holiday_effect(sought, day, False, room) if _is_clear(sought, difference) else every


@inlined_exactly
def _is_clear(sought: Sought, effect: Effect) -> bool:
    is_large = effect.days >= LEAST_DAYS and _is_notable(sought, effect.size)
    return is_large and clarity(effect, sought.error) > OVERRULING_CLARITY


@inlined_exactly
def _closes(sought: Sought, effect: Effect) -> bool:
    return _is_clear(sought, effect) and sought.usual > max(UNLIKE_TIMES * (sought.usual + effect.size), 0.0)


@inner_exactly
def _is_overruled(sought: Sought, kind: int, effect: Effect, room: np.ndarray) -> bool:
    """A closed day gains nothing. And a date's own years already hold whatever each month brings on that day."""
    if not _is_notable(sought, effect.size):
        return False
    day, trial = _day_of(sought), room[_TRIAL:]
    yearly = _effect_of(sought, day, Pattern(day, ON_DATE, YEAR, FROM_END), trial)
    if kind == DAY_OF_MONTH and _is_clear(sought, yearly) and (yearly.size > 0) != (effect.size > 0):
        return True
    return effect.size > 0 and (_closes(sought, yearly) or _closes(sought, _effect_of_any_holiday(sought, day, trial)))


@inner_exactly
def recall(sought: Sought, kind: int, room: np.ndarray) -> Effect:
    """The effect of the like days of one kind. Each one's lag in steps, and its own effect, are left in `room`."""
    lane, _, _, oldest = sought.diary.origin
    day, weeks = _day_of(sought), (sought.step - oldest) // dates.steps_a_week(lane)
    if kind == SAME_HOLIDAY:
        return _holiday_effect(sought, day, False, room)
    if kind == ANY_HOLIDAY:
        return _effect_of_any_holiday(sought, day, room)
    if weeks < (WEEKS_A_MONTH if kind == DAY_OF_MONTH else WEEKS_A_YEAR):
        return Effect(0.0, 0.0, 0)
    if kind == DAY_OF_MONTH:
        effect = _clearest_in_months(sought, day, room)
    else:
        rule = ON_NTH_WEEKDAY if kind == NTH_WEEKDAY else ON_NTH_LAST_WEEKDAY if kind == NTH_LAST_WEEKDAY else ON_DATE
        effect = _effect_of(sought, day, Pattern(day, rule, YEAR, FROM_END), room)
        if _is_owed_to_months(sought, effect, room):
            return Effect(0.0, 0.0, 0)
    return Effect(0.0, 0.0, 0) if _is_overruled(sought, kind, effect, room) else effect
