"""Dates and times written as text, read into the time on a wall clock and, where one is given, its offset."""

import re
from typing import NamedTuple

import numpy as np
import polars as pl

from bptt_engine.intervals import DAY, HOUR, MINUTE, SECOND

# English, then German, French, Spanish, Italian, Dutch and Portuguese where they differ.
_MONTH_NAMES = (
    "jan january januar jän jänner janv janvier ene enero gen gennaio januari janeiro",
    "feb february februar févr février febrero febbraio februari fev fevereiro",
    "mar march mär märz mrz mars marzo mrt maart março",
    "apr april avr avril abr abril aprile",
    "may mai mayo mag maggio mei maio",
    "jun june juni juin junio giu giugno junho",
    "jul july juli juil juillet julio lug luglio julho",
    "aug august août ago agosto augustus",
    "sep sept september septembre septiembre set settembre setembro",
    "oct october okt oktober octobre octubre ott ottobre out outubro",
    "nov november novembre noviembre novembro",
    "dec december dez dezember déc décembre dic diciembre dicembre dezembro",
)
_MONTHS = {
    name: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in (*names.split(), str(number), f"{number:02}")
}
# Abbreviations with several meanings, such as CST, BST and IST, are left out and so refused.
_ZONE_HOURS = {
    **dict.fromkeys(["z", "utc", "gmt", "wet"], 0),
    **{"west": 1, "cet": 1, "cest": 2, "mez": 1, "mesz": 2, "eet": 2, "eest": 3, "jst": 9, "aest": 10, "aedt": 11},
    **{"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7},
}

MONTH_NAME = "(?:" + "|".join(name for name in _MONTHS if not name.isdigit()) + ")"
ZONE_NAME = "(?:" + "|".join(_ZONE_HOURS) + ")"
_FIRST_SHORT_YEAR = 69  # As in POSIX, 69 is 1969 and 68 is 2068.
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?:[a-z]+tag|mittwoch|mo|di|mi|do|fr|sa|so)\.?,? )?"
_DAY = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th)?"
_YEAR, _SHORT_YEAR = r"(?P<year>[0-9]{4})", r"(?P<year>[0-9]{4}|[0-9]{2})"
_JOIN = r"(?:[-/.] ?| )"
_TIME = (
    r"(?P<hour>[0-9]{1,2})(?:[:.h]?(?P<minute>[0-5][0-9])(?:[:.]?(?P<second>[0-5][0-9]|60)"
    r"(?:[.,](?P<fraction>[0-9]{1,6})[0-9]*)?)?)?(?: ?(?P<half>[ap])\.? ?m\.?| uhr)?"
)
_ZONE = (
    rf" ?(?P<zone>{ZONE_NAME})?"
    r"(?:(?P<sign>[-+])(?P<zone_hours>1[0-4]|0?[0-9])(?::?(?P<zone_minutes>[0-5][0-9]))?"
    r"(?: ?\(?[a-z ]+\)?|\[[a-z_/]+\])?)?"
)
_CLOCK = rf"(?:(?:[t_]|,? (?:at |- |@ )?){_TIME}{_ZONE})?"
# A span of time is read as its start.
SPAN_JOINT = r"(?:-|\u2013|to|bis)"
_SPAN_END = rf"(?: {SPAN_JOINT} [0-9][-0-9:./ t]*(?:[ap]m)?)?"
_MONTH_NUMBER = r"(?P<month>[0-9]{1,2})"
_ONE_READING = (
    rf"{_YEAR}{_JOIN}(?P<month>[0-9]{{1,2}}|{MONTH_NAME}){_JOIN}{_DAY}\.?{_CLOCK}",
    rf"{_YEAR}年{_MONTH_NUMBER}月{_DAY}日{_CLOCK}",
    rf"{_YEAR}(?P<month>[0-9]{{2}})(?P<day>[0-9]{{2}})(?:[t_ :-]?{_TIME}{_ZONE})?",
    rf"{_DAY}{_JOIN}?(?P<month>{MONTH_NAME})[.,]?{_JOIN}?{_SHORT_YEAR}{_CLOCK}",
    rf"{_DAY}/?(?P<month>{MONTH_NAME})/?{_YEAR}:{_TIME}{_ZONE}",
    rf"(?P<month>{MONTH_NAME})\.?{_JOIN}{_DAY},?{_JOIN}{_SHORT_YEAR}{_CLOCK}",
    rf"(?P<month>{MONTH_NAME}) {_DAY} {_TIME}{_ZONE} {_YEAR}",
    rf"{_YEAR}(?:[-/ ]| ?m)(?P<month>[0-9]{{1,2}}|{MONTH_NAME})",
    rf"(?P<month>{MONTH_NAME})\.?{_JOIN}?{_YEAR}",
    rf"{_MONTH_NUMBER}[-/]{_YEAR}",
    rf"{_YEAR}[-/ ]?q(?P<quarter>[1-4])",
    rf"q(?P<quarter>[1-4])[-/ ]?{_YEAR}",
)
_DIGITS_ALONE = (_YEAR, rf"{_YEAR}(?P<month>[0-9]{{2}})")
_BY_ORDER = {
    "day_first": rf"{_DAY}{_JOIN}{_MONTH_NUMBER}{_JOIN}{_SHORT_YEAR}{_CLOCK}",
    "month_first": rf"{_MONTH_NUMBER}{_JOIN}{_DAY}{_JOIN}{_SHORT_YEAR}{_CLOCK}",
    "year_first": rf"(?P<year>[0-9]{{2}}){_JOIN}{_MONTH_NUMBER}{_JOIN}{_DAY}{_CLOCK}",
}
ORDERS = tuple(_BY_ORDER)
_ANY_DATE = "|".join(re.sub(r"\?P<\w+>", "?:", pattern) for pattern in (*_ONE_READING, *_BY_ORDER.values()))


class WallTimes(NamedTuple):
    walls: np.ndarray
    """Microseconds since 1970 on the writer's clock."""
    offsets: np.ndarray | int | None
    """Microseconds ahead of UTC, or NaN where a cell names no zone. Just 0 if all are in UTC; None if all are local."""
    readable: np.ndarray | None = None
    """None if all are."""


def tidied(text: pl.Series) -> pl.Series:
    """The form that the other functions here expect."""
    return text.str.normalize("NFKC").str.to_lowercase().str.strip_chars().str.replace_all(r"\s{2,}", " ")


def look_like_dates(text: pl.Series) -> pl.Series:
    return text.str.contains(f"^{_WEEKDAY}(?:{_ANY_DATE}){_SPAN_END}$")


def needs_order(text: pl.Series) -> pl.Series:
    """Which cells, such as 01/02/2024, leave it open what the day is."""
    return text.str.contains(f"^{_WEEKDAY}{_BY_ORDER['day_first']}{_SPAN_END}$")


def read_spelled(text: pl.Series, order: str | None) -> WallTimes:
    """Read every cell that has one reading, and those that need it in the given order."""
    walls, offsets, readable = np.zeros(len(text), np.int64), np.full(len(text), np.nan), np.zeros(len(text), bool)
    unread = np.arange(len(text))
    for form in (*([_BY_ORDER[order]] if order else []), *_ONE_READING, *_DIGITS_ALONE):
        pattern = f"^{_WEEKDAY}{form}{_SPAN_END}$"
        if (matches := text.str.contains(pattern).fill_null(False)).any():
            parts = text.filter(matches).str.extract_groups(pattern).struct.unnest()
            rows, unread, text = unread[matches.to_numpy()], unread[~matches.to_numpy()], text.filter(~matches)
            walls[rows], offsets[rows], readable[rows] = _assembled(parts)
        if not len(unread):
            break
    return WallTimes(walls, offsets, readable)


def _assembled(parts: pl.DataFrame) -> WallTimes:
    def number(name: str, default: float = 0, meanings: dict[str, int] | None = None) -> np.ndarray:
        if name not in parts.columns or not parts[name].count():
            return np.full(len(parts), default)
        cells = parts[name].str.pad_end(6, "0") if name == "fraction" else parts[name]
        numbers = cells.replace_strict(meanings, default=None) if meanings else cells.cast(pl.Int64)
        return numbers.fill_null(default).to_numpy()

    year, day, hour = number("year"), number("day", 1), number("hour")
    century = np.where(year < _FIRST_SHORT_YEAR, 2000, 1900) * (parts["year"].str.len_bytes() == 2).to_numpy()
    month = number("month", 0, _MONTHS) if "month" in parts.columns else 3 * number("quarter", 1) - 2
    months = ((century + year - 1970) * 12 + month - 1).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + (day - 1)

    half = number("half", -1, {"a": 0, "p": 1})
    time_of_day = np.where(half < 0, hour, hour % 12 + 12 * half) * HOUR
    time_of_day += number("minute") * MINUTE + number("second") * SECOND + number("fraction")
    is_real = (month > 0) & (dates.astype(months.dtype) == months) & (time_of_day <= DAY) & ((half < 0) | (hour <= 12))

    sign = number("sign", 0, {"+": 1, "-": -1})
    offsets = sign * (number("zone_hours") * HOUR + number("zone_minutes") * MINUTE)
    offsets = np.where(sign, offsets, number("zone", np.nan, _ZONE_HOURS) * HOUR)
    return WallTimes(dates.astype(np.int64) * DAY + time_of_day, offsets, is_real)
