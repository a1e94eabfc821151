"""Find the columns that give a table's times, and refuse where that would be a guess."""

import re
from itertools import takewhile, zip_longest

import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.intervals import DAY, SECOND
from bptt_engine.tables.profiles import FISCAL_NAME, PARTS, STEADY_SHARE, Profile
from bptt_engine.tables.spellings import MONTH_NAME
from bptt_engine.tables.table import PANDAS_PERIOD
from bptt_engine.tables.words import listed, setting, shown

Option = list[Profile]
"""A column of dates, and those that add its time of day."""

_HOUR = 3
"""Its place among the parts of a time."""
_COARSE_SHARE = 0.75
"""Dates that tell fewer rows apart than this share of what a finer column does are not the rows' times."""
_START = r".*(start|\b(from|begin|von|created|open|clock)).*"
_FINER_PART = (
    r"\W?(settlement |trading |local )?"
    r"(week|wk|kw|doy|day ?of ?year|period|interval|hours?|he|time|zeit|uhrzeit|hora|heure)(\W| ending| of .*| \(.*)?"
)
_HINT_OF_DATE = (
    r"^\D{0,12}(?:19|20)\d\d(?:[-/. ]*[wq]\d|[-/.\p{Lo}] ?\d\d?(?:\D|$))|^(?:19|20)\d\d[-/.]\d{3}(?:\D|$)"
    r"|^\D{0,12}(?:\d\d?[-/. ]+){1,2}(?:19|20)\d\d(?:\D|$)"
    r"|^(?:\D{0,12}, )?\d\d?[-/. ]+(?:de )?\p{L}{3,12}[-/., ]+(?:de )?(?:19|20)\d\d(?:\D|$)"
    r"|^\D{0,12}\d\d?[-/.]\d\d?(?:[-/.]\d\d)?\.?,? +\d\d?:\d\d"
    rf"|^(?:\D{{0,12}}\d\d?[-. ]+{MONTH_NAME}\b|{MONTH_NAME}[-.' ]+\d|/date\()"
)
_CLOCK_AND_DATE = r"^\d\d?:\d\d.*[ ,](?:\d+[-/.]\d\d?[-/.]\d+|(?:19|20)\d\d)$"
_DATE_AS_DECIMAL = r"^(?:[0-3]\d\.[01]\d\.?|\d\d?\.(?:19|20)\d\d|(?:19|20)\d\d\.\d+)$"
"""Such as 24.12, 12.2024 or 2024.12."""
_DATE_IN_SIX_DIGITS = r"^\d\d(?:0[1-9]|1[0-2])[0-3]\d$"
_YEAR = r"^[12][0-9]{3}(\.0)?$"
_RECENT_YEAR = r"^(19|20)[0-9]{2}(\.0)?$"
_WEEK = r"^(?:19|20)\d\d[-/]?[0-5]\d$"
_SHORT_DURATION = r"^(0?[0-2]:\d\d):\d\d"
"""The group is its hours and minutes."""
_LEAST_ROWS_FOR_PATTERN = 16
_LEAST_EPOCH = 1e9
"""In seconds. Each finer unit adds three digits."""
_ROUND_STEP = 5
"""A clock is read at multiples of this many units, where ids count by one and counters by anything."""
_TWO_YEARS = re.compile(r"^(?:19|20)(\d\d) ?[-/\u2013] ?(?:19|20)?(\d\d)(?: ?q[1-4])?$")
_AS_STEPS = f"To make each row a step instead, create the model with {setting(interval='event')}."


def find_time_columns(free: list[Profile], stream: Profile | None, notes: list[str]) -> Option:
    parts = [next((column for column in free if column.part == part), None) for part in range(len(PARTS))]
    year, _, day, *_ = parts
    options = _options(free, parts, stream)
    found = _choose(options, stream, notes) if options[1:] else next(iter(options), [])
    _check_is_no_duration(found)
    lacks_days = not found or (found[0] is year and day not in found)
    clocks = list(filter(_holds_times_of_day, free))
    if free and lacks_days:
        _check_no_unnamed_times(free, clocks[:1] or _leading(parts[_HOUR:]))
    for column in free:
        if not found:
            check_is_not_fiscal(column)
        if lacks_days and column not in clocks and _hints_at_dates(column) and not _repeats(column, found, stream):
            if column.spec.time_format:
                return [column]
            raise _not_understood(column, may_fit_pattern=not column.is_nested)
        if found and not column.spec.aggregate and _divides_steps(column, found, stream):
            raise _not_understood(column, may_fit_pattern=False)
    numbers = (column for column in free if column.kind == "numbers")
    if not found and (undated := clocks or [column for column in numbers if column.why_no_target == "elapsed time"]):
        notes.append(f"Column {shown(undated[0].name)} has no dates that are understood, so each row is a step.")
    return found


def _options(free: list[Profile], parts: list[Profile | None], stream: Profile | None) -> list[Option]:
    """Each column of dates and, where those give no more than the day of an export, a year with its finer parts."""
    dated = [column for column in free if column.holds_dates]
    dates = [[column] for column in dated if not (_counts_fiscal_years(column) or _counts_weeks(column))]
    hours = _leading(parts[_HOUR:])
    options = [date if _has_clock(date) else date + (_clock_of(date, free) or hours) for date in dates]
    options = [option for option in options if not any(option[0] in other[1:] for other in options)]
    date = _leading(parts)
    if not date or not date[0].mostly(_YEAR):
        return options
    has_better = any(_varies(option) or option[0].is_named_time for option in options)
    if has_better or (options and not _varies(date, stream)):
        return options
    return [*options, date + _clock_of(date, free) if len(date) == _HOUR else date]


def _unnamed_parts(free: list[Profile], clock: Option) -> Option:
    """Under names such as `MM`, or in any language, a year and a month show in how they count together."""

    def counts_to(column: Profile, largest: int) -> bool:
        return column.kind == "numbers" and bool(np.isin(column.numerals.values, range(1, largest + 1)).all())

    for year, month, day in zip_longest(free[:-1], free[1:], free[2:]):
        if year.kind == "numbers" and year.mostly(_RECENT_YEAR) and month.part is None and counts_to(month, 12):
            steps = np.diff(12 * year.numerals.values + month.numerals.values)
            has_days = day and np.median(steps) == 0 and counts_to(day, 31)
            date = [year, month, day, *clock] if has_days else [year, month]
            if max(np.isin(steps, (0, way)).mean() for way in (1, -1)) >= STEADY_SHARE and _varies(date[1:3]):
                return date
    return []


def _unnamed_epochs(free: list[Profile]) -> Option:
    for column in free:
        if column.runs_like_epochs and not column.is_named_id:
            steps = np.diff(np.unique(column.finite))
            usual = np.median(steps)
            units_in_a_day = DAY / SECOND * 1000 ** (np.log10(np.median(column.finite) / _LEAST_EPOCH) // 3)
            fits_days = max(usual, units_in_a_day) % min(usual, units_in_a_day) == 0
            if fits_days and usual % _ROUND_STEP == 0 and np.mean(steps == usual) >= STEADY_SHARE:
                return [column]
    return []


def _check_no_unnamed_times(free: list[Profile], clock: Option) -> None:
    if len(free[0].table) < _LEAST_ROWS_FOR_PATTERN:
        return
    if found := _unnamed_parts(free, clock) or _unnamed_epochs(free):
        names = [column.name for column in found]
        raise DataError(
            f"The numbers in {listed(names)} could be the rows' times. If they are, create the model with "
            f"{setting(time_column=names)}. {_AS_STEPS}"
        )


def _varies(option: Option, within: Profile | None = None) -> bool:
    return _distinct(option, within) > (within.variety if within else 1)


def _leading(parts: list[Profile | None]) -> Option:
    return [part for part in takewhile(bool, parts) if part]


def _distinct(columns: Option, stream: Profile | None) -> int:
    return pl.DataFrame({column.name: column.text for column in [*columns, stream] if column}).n_unique()


def _holds_times_of_day(column: Profile) -> bool:
    if column.kind == "numbers" and not column.numerals.unit:
        return False
    if column.is_named(_FINER_PART) and column.mostly(r"^\d\d(?:(?:\.\d\d){1,2}| ?[-\u2013] ?\d\d)$"):
        return True
    return column.mostly(r"^\d\d?(?::\d\d| ?[ap]m$)") and not column.mostly(_CLOCK_AND_DATE)


def _has_clock(option: Option) -> bool:
    sample = option[0].sample.str.replace(r"[t ]0?0:00(:00(\.0+)?)?$", "")
    clock = r"\d[:h]\d\d|\dt\d| \d\d?(?:\.\d\d){1,2}$|^\d{9}|^\d{5}\.\d*[1-9]"
    return len(option) > 1 or sample.str.contains(clock).any()


def _clock_of(date: Option, free: list[Profile]) -> Option:
    """Where each of many dates has one row, a time of day such as that of sunrise is no part of it."""
    position, rows = free.index(date[-1]), len(date[0].table)
    nearest_first = filter(_holds_times_of_day, free[position + 1 :] + free[:position][::-1])
    for clock in sorted(nearest_first, key=lambda clock: not clock.is_named_time):
        if clock.is_named_time or clock.is_named(_START) or rows == 1 or _distinct(date, None) < rows:
            return [clock]
    return []


def _check_is_no_duration(found: Option) -> None:
    """Day after day at another minute of the small hours is likelier the length of a run than when it began."""
    if not found[1:] or not found[-1].mostly(_SHORT_DURATION):
        return
    *date, clock = found
    minutes, rows = clock.text.str.extract(_SHORT_DURATION), len(clock.table)
    if min(minutes.n_unique(), _distinct(date, None)) > max(1, _COARSE_SHARE * rows):
        names = [column.name for column in found]
        fixes = f"{setting(time_column=names[:-1])} or, for a time of day, {setting(time_column=names)}"
        raise clock.table.refusal(clock.name, 0, f"which could be a duration. Create the model with {fixes}.")


def _choose(options: list[Option], stream: Profile | None, notes: list[str]) -> Option:
    """Of several columns of dates, the one that tells rows apart and is named as a table's time is."""
    finest = max((_distinct(option, stream) for option in options if _has_clock(option)), default=0)

    def merits(option: Option) -> tuple[bool, ...]:
        return (
            _varies(option, stream),
            _varies(option),
            _has_clock(option) or _distinct(option, stream) > max(1, _COARSE_SHARE * finest),
            option[0].is_named_time or option[0].is_named("day|month|period"),
            option[0].is_named(_START),
            _has_clock(option),
            option[0].is_named(".*(utc|gmt).*"),
        )

    best, *others = sorted(options, key=merits, reverse=True)
    if merits(best) == merits(others[0]) and not best[0].is_named_time:
        fixes = [setting(time_column=[column.name for column in option]) for option in (best, others[0])]
        raise DataError(
            f"Both {shown(best[0].name)} and {shown(others[0][0].name)} could give the rows' times. "
            f"Create the model with {' or '.join(fixes)}."
        )
    passed_over = listed([option[0].name for option in others])
    notes.append(f"The times are those of {shown(best[0].name)}, and not of {passed_over}; time_column sets that.")
    return best


def _counts_fiscal_years(column: Profile) -> bool:
    """2010-11 is a month beside 2010-12, but not beside 2011-12."""
    if column.spec.time_format or column.kind == "nested":
        return False
    if column.kind != "dates" and (column.is_named(FISCAL_NAME) or column.mostly(r"\bfy ?'?\d\d")):
        return True
    years = map(_TWO_YEARS.match, column.sample)
    return len(column.sample) > 0 and all(pair and (int(pair[1]) + 1) % 100 == int(pair[2]) for pair in years)


def _counts_weeks(column: Profile) -> bool:
    """Under that name, 2024-03 is not March."""
    is_named_so = column.is_named(r".*(week|woche|wk)|kw")
    return is_named_so and column.mostly(_WEEK) and column.sample.str.contains(_WEEK).all()


def check_is_not_fiscal(column: Profile) -> None:
    if _counts_fiscal_years(column):
        could_be_months = column.sample.str.contains(r"^\d{4}[-/](?:0[1-9]|1[0-2])$").all()
        as_months = f" If these are months, give the model {setting(time_format='iso8601')}." if could_be_months else ""
        fix = f"Add a column with each row's first day, as in 2024-04-01.{as_months} {_AS_STEPS}"
        raise column.table.refusal(column.name, 0, f"which seems to be a fiscal year, of unknown start. {fix}")


def _hints_at_dates(column: Profile) -> bool:
    if column.kind == "nested":
        first = str(column.table.columns[column.name][0])
        return PANDAS_PERIOD in first or bool(re.search(r"\b1\d{9}|\d{4}-\d\d-\d\d", first))
    is_named_date = column.is_named("|".join(["date|datum|fecha", *(names for names, _ in PARTS[:3])]))
    if _counts_weeks(column) or (is_named_date and column.mostly(f"{_DATE_AS_DECIMAL}|{_DATE_IN_SIX_DIGITS}")):
        return True
    if column.kind != "text" or column.is_named_id:
        return False
    # In a column of its own, it is likelier the line of a log.
    is_spelled_so = len(column.table.columns) > 1 and column.mostly(f"{_HINT_OF_DATE}|{_CLOCK_AND_DATE}")
    return column.is_named_like_time or is_spelled_so


def _repeats(column: Profile, found: Option, stream: Profile | None) -> bool:
    """Whether it only spells the times again, as a decimal year does beside a year and a month."""
    return len(found) > 1 and not column.is_nested and _distinct([*found, column], stream) == _distinct(found, stream)


def _divides_steps(column: Profile, found: Option, stream: Profile | None) -> bool:
    if column.kind == "nested" or not column.is_named(_FINER_PART) or _has_clock(found[:1]):
        return False
    return _distinct([*found, column], stream) > _distinct(found, stream)


def _not_understood(column: Profile, *, may_fit_pattern: bool) -> DataError:
    other_fix = ", or give the model their pattern as time_format" if may_fit_pattern else ""
    fix = f"Write times in one column as 2024-12-31T23:00:00Z{other_fix}. {_AS_STEPS}"
    return column.table.refusal(column.name, 0, f"which seems to give the time, but is not understood. {fix}")
