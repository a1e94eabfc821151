"""Find the columns that give a table's times, and refuse where that would be a guess."""

import re
from itertools import takewhile

import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.tables.profiles import PARTS, Profile
from bptt_engine.tables.spellings import MONTH_NAME
from bptt_engine.tables.words import folded, listed, setting, shown

Option = list[Profile]
"""A column of dates, and those that add its time of day."""

_COARSE_SHARE = 0.75
"""Dates that tell fewer rows apart than this share of what a finer column does are not the rows' times."""
_START = re.compile(r"start|\b(from|begin|von|created|open|clock)")
_FINER_PART = re.compile(
    r"(settlement |trading )?(week|wk|kw|doy|day ?of ?year|period|interval|hours?|he|time|zeit)( ending| of .*| \(.*)?"
)
_HINT_OF_DATE = "|".join(
    (
        r"^\D{0,12}(?:19|20)\d\d(?:[-/. ]*[wq]\d|[-/.]\d{1,3}(?:\D|$))",
        r"^\D{0,12}(?:\d\d?[-/. ]+){1,2}(?:19|20)\d\d(?:\D|$)",
        r"^\D{0,12}\d\d?[-/.]\d\d?(?:[-/.]\d\d)?\.?,? +\d\d?:\d\d",
        rf"^(?:\D{{0,12}}\d\d?[-. ]+{MONTH_NAME}\b|{MONTH_NAME}[-.' ]+\d|fy ?\d\d|/date\()",
    )
)


def find_time_columns(free: list[Profile], stream: Profile | None, notes: list[str]) -> Option:
    parts = [next((column for column in free if column.part == part), None) for part in range(len(PARTS))]
    year, _, day, *clock_parts = parts
    clocks = list(filter(_holds_times_of_day, free))
    options = [_with_clock(date, free, clocks, _leading(clock_parts)) for date in free if date.holds_dates]
    options = [option for option in options if not any(option[0] in other[1:] for other in options)]
    if options:
        found = _choose(options, stream, notes) if options[1:] else options[0]
    else:
        found = _leading(parts) if year and year.mostly(r"^[12][0-9]{3}(\.0)?$") else []
    for column in free:
        if not options and not (found and day) and column not in clocks and _hints_at_dates(column):
            if column.spec.time_format:
                return [column]
            raise _not_understood(column, column.kind == "text")
        if found and not column.spec.aggregate and _divides_steps(column, found, stream):
            raise _not_understood(column, False)
    if clocks and not found:
        notes.append(f"Column {shown(clocks[0].name)} has times of day but no dates, so each row is a step.")
    return found


def _not_understood(column: Profile, fits_pattern: bool) -> DataError:
    return column.table.refusal(
        column.name,
        0,
        "which seems to give the time, but is not understood. Write times in one column as 2024-12-31T23:00:00Z"
        f"{', or give the model their pattern as time_format' if fits_pattern else ''}. "
        f"To make each row a step instead, create the model with {setting(interval='event')}.",
    )


def _divides_steps(column: Profile, found: Option, stream: Profile | None) -> bool:
    if column.kind == "nested" or not _FINER_PART.fullmatch(folded(column.name)) or _has_clock(found[:1]):
        return False
    return _distinct([*found, column], stream) > _distinct(found, stream)


def _distinct(columns: Option, stream: Profile | None) -> int:
    return pl.DataFrame({column.name: column.text for column in [*columns, stream] if column}).n_unique()


def _leading(parts: list[Profile | None]) -> Option:
    return [part for part in takewhile(bool, parts) if part]


def _hints_at_dates(column: Profile) -> bool:
    if column.kind == "nested":
        return bool(re.search(r"\b1\d{9}|\d{4}-\d\d-\d\d", str(column.table.columns[column.name][0])))
    if column.kind != "text" or column.is_named_id:
        return False
    # In a column of its own, it is likelier the line of a log.
    return column.is_named_like_time or (len(column.table.columns) > 1 and column.mostly(_HINT_OF_DATE))


def _holds_times_of_day(column: Profile) -> bool:
    if column.kind == "numbers" and not column.numerals.unit:
        return False
    may_have_points = column.is_named_time and "dat" not in folded(column.name)
    return column.mostly(r"^\d\d?(?::\d\d| ?[ap]m$)") or (may_have_points and column.mostly(r"^\d\d?(?:\.\d\d){1,2}$"))


def _has_clock(option: Option) -> bool:
    sample = option[0].sample.str.replace(r"[t ]0?0:00(:00(\.0+)?)?$", "")
    return (
        len(option) > 1 or sample.str.contains(r"\d[:h]\d\d|\dt\d| \d\d?(?:\.\d\d){1,2}$|^\d{9}|^\d{5}\.\d*[1-9]").any()
    )


def _with_clock(date: Profile, free: list[Profile], clocks: list[Profile], clock_parts: Option) -> Option:
    """Where each date has one row, a time of day such as that of sunrise is no part of it."""
    if _has_clock([date]):
        return [date]
    position = free.index(date)
    nearest_first = [column for column in free[position + 1 :] + free[:position][::-1] if column in clocks]
    for clock in sorted(nearest_first, key=lambda clock: not clock.is_named_time):
        if clock.is_named_time or _START.search(folded(clock.name)) or date.variety < len(date.table):
            return [date, clock]
    return [date, *clock_parts]


def _choose(options: list[Option], stream: Profile | None, notes: list[str]) -> Option:
    """Of several columns of dates, the one that tells rows apart and is named as a table's time is."""
    finest = max((_distinct(option, stream) for option in options if _has_clock(option)), default=0)

    def merits(option: Option) -> tuple[bool, ...]:
        name = folded(option[0].name)
        return (
            any(column.variety > 1 for column in option),
            _has_clock(option) or _distinct(option, stream) > max(1, _COARSE_SHARE * finest),
            option[0].is_named_time or name in ("day", "month", "period"),
            bool(_START.search(name)),
            _has_clock(option),
            "utc" in name or "gmt" in name,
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
