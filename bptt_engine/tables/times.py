"""A table's times, as microseconds since 1970 in UTC."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from bptt_engine.errors import DataError
from bptt_engine.intervals import DAY, SECOND
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.numerals import plain_numbers
from bptt_engine.tables.spellings import ORDERS, SPAN_JOINT, WallTimes, needs_order, read_spelled, tidied
from bptt_engine.tables.table import Column, Table, holds_typed_times
from bptt_engine.tables.words import folded, setting, shown
from bptt_engine.tables.zones import as_offsets, is_named_zone, localized, offset_in_name

_EPOCH_UNITS = {"epoch_ns": 1e-3, "epoch_us": 1.0, "epoch_ms": 1e3, "epoch_s": 1e6}
_UNITS = _EPOCH_UNITS | {"excel": float(DAY)}
"""In microseconds."""
_EARLIEST_EPOCH = 1e14
"""1973, in microseconds. A number is in the finest unit that puts it after this."""
_SECONDS_OF_2001, _WEEKS_INTO_1970 = 1e9, 100 * DAY
"""The epoch of a recent time, read in too fine a unit, lands early in 1970."""
_LARGEST_MICROSECONDS = 4e18  # Safely within 64 bits.
_SERIAL_OF_1955, _SERIAL_OF_1970, _SERIAL_OF_2064 = 20_090, 25_569, 59_902
_MONTH = "(?:0[1-9]|1[0-2])"
_DATE_IN_DIGITS = re.compile(
    rf"(?:1[7-9]|20)\d\d(?:{_MONTH}(?:[0-3]\d)?)?"
    rf"|(?:19[7-9]|20\d)\d{_MONTH}[0-3]\d[0-2]\d"  # Years before 1970 are left to the epoch seconds of 2030.
    rf"|(?:19|20)\d\d{_MONTH}[0-3]\d[0-2]\d(?:[0-5]\d){{1,2}}"
)
_ELAPSED_NAME = re.compile(r"(t|ts|time|timestamp) ?([(\[].*|s|ms|us|ns|millis)?")
"""Under such a name, 2024 is not a year."""
_LEAST_FULLNESS, _CLEAR_LEAD = 0.2, 4
"""An order of day and month wins if it fills this share of a grid, and this many times the share of the next."""
_UNTIL = rf"\s?{SPAN_JOINT}\s?"
_CLOCK_SPAN = rf"(?i)^(?:(\d\d?(?:[:.]\d\d)?(?:\s?[ap]m)?){_UNTIL}\d|(\d\d?:\d\d:\d\d){_UNTIL}\d\d?:\d\d:\d\d).*"
"""Its start is the first group or the second. 09:00:00-10:00 is none: it has an offset."""
_DASHED_CLOCKS = re.compile(r"(?:^| )(\d\d?:\d\d)-(\d\d?:\d\d)(?: |$)")
_FRACTION_OF_SECOND = re.compile(r"(:\d\d|^\d+)\.\d*$")
_CUT_WITHIN_A_PART = re.compile(r"^\d{4}-\d\d-\d$|\d[ T]\d\d?$")
_UTC, _NAIVE, _TEXT = pa.timestamp("us", "UTC"), pa.timestamp("us"), pa.large_string()


class Times(NamedTuple):
    microseconds: np.ndarray
    format: str | None
    """None where the column's type says it all."""
    is_local: bool
    """Whether the model's zone decided any of them."""


def read_times(table: Table, names: Sequence[str], spec: ModelSpec, streams: np.ndarray | None) -> Times:
    """Read one column, or several that spell a time together. `streams` has each row's, if there are several."""
    if len(names) > 1:
        table = replace(table, columns={names[0]: _joined(table, names)})
    else:
        _check_dashes(table, names[0], are_spans=False)
    if len(table) > 2 and not names[2:] and not holds_typed_times(table.columns[names[0]]):
        _check_last_is_whole(table, names[0])
    (walls, offsets, readable), time_format = _wall_times(table, names[0], spec.time_format)
    if readable is not None and not readable.all():
        raise table.refusal(
            names[0],
            int(readable.argmin()),
            f"which is not a date or time{f' in the format {shown(time_format)}' if time_format else ''}. "
            "Give every row a time such as 2024-12-31T23:00:00Z, or set the model's time_format.",
        )
    if isinstance(offsets, int):
        return Times(walls, time_format, False)
    named = offset_in_name(" ".join(names))
    times = localized(walls, spec.timezone, streams) if named is None else walls - named
    if offsets is None:
        return Times(times, time_format, named is None)
    times = np.where(np.isnan(offsets), times, walls - np.nan_to_num(offsets).astype(np.int64))
    return Times(times, time_format, named is None and bool(np.isnan(offsets).any()))


def _joined(table: Table, names: Sequence[str]) -> pl.Series:
    """A date and a time of day, or year, month, day, hour, minute and second; and then perhaps an offset."""
    *others, last = names
    if others and (is_named_zone(last) or re.match("(?i)[-+]|utc|gmt", str(table.columns[last][0]))):
        return _joined(table, others) + " " + as_offsets(table.text(last)).fill_null("?")
    first, *rest = (table.text(name).str.strip_chars().str.strip_suffix(".0") for name in names)
    if not rest:
        return first
    if first.str.contains(r"^[0-9]{4}$").any():
        joints = ["-q" if folded(names[1]) in ("quarter", "qtr") else "-", "-", " ", ":", ":"]
        rest[0] = rest[0].str.strip_chars_start("qQ")
    else:
        joints = [" ", ":", ":", ".", "."]
        first = first.str.replace(r"[T ]00:00(:00(\.0+)?)?$", "")
    for name, joint, part in zip(names[1:], joints, rest, strict=False):
        if joint == " " and part.str.contains(SPAN_JOINT).any():
            _check_dashes(table, name, are_spans=True)
            part = part.str.replace(_CLOCK_SPAN, "$1$2")
        first = first + joint + (part.str.zfill(2) if joint == ":" else part).fill_null("?")
    return first


def _check_dashes(table: Table, name: str, *, are_spans: bool) -> None:
    """09:00-10:00 is a span beside a date, and has an offset after one. A span's end moves with its start."""
    column = table.columns[name]
    if isinstance(first := column[0], str) and _DASHED_CLOCKS.search(first):
        starts, ends = (table.text(name).str.extract(_DASHED_CLOCKS.pattern, part).n_unique() for part in (1, 2))
        if (2 * ends < starts) if are_spans else (ends == starts > 1):
            raise table.refusal(
                name,
                0,
                "whose end could be that of a span, or an offset from UTC. Write a span as 2024-12-31 09:00 - 10:00, "
                "and an offset as 2024-12-31T09:00:00-10:00.",
            )


def _check_last_is_whole(table: Table, name: str) -> None:
    """What is left of a time where a file breaks off may be a time too. Programs only drop a fraction of zeros."""
    previous, last = table.columns[name][-2], table.columns[name][-1]
    if not isinstance(previous, str) or not isinstance(last, str) or not 0 < len(last) < len(previous):
        return
    is_prefix = previous.startswith(last) and not _FRACTION_OF_SECOND.search(previous[: len(last) + 1])
    is_cut = is_prefix or (_CUT_WITHIN_A_PART.search(last) and (":" in previous or " " not in last))
    if is_cut and (table.text(name)[:-1].str.len_chars() > len(last)).all():
        fault = f"which seems to be cut short, after {shown(previous)}. Write it in full, or remove that row."
        raise table.refusal(name, len(table) - 1, fault)


def _wall_times(table: Table, name: str, time_format: str | None) -> tuple[WallTimes, str | None]:
    column = table.columns[name]
    if holds_typed_times(column):
        return _typed(column), None
    if time_format and "%" in time_format:
        return _by_pattern(table.text(name).str.strip_chars(), time_format), time_format
    # ISO 8601 has one meaning, so every model takes it.
    if found := _plain_iso(column):
        return found, "iso8601"
    order = time_format if time_format in ORDERS else None
    if not order and (epochs := _epochs(table, name, time_format)):
        return epochs
    text = tidied(table.text(name))
    if time_format is None and (open_cells := needs_order(text)).any():
        return _in_likely_order(table, name, text, open_cells.arg_true()[0])
    # A named month shows nothing about how the sender would write a numbered one.
    return read_spelled(text, order), time_format or ("iso8601" if (text[0] or "")[:4].isdigit() else None)


def _typed(moments: pl.Series) -> WallTimes:
    readable = moments.is_not_null().to_numpy() if moments.null_count() else None
    return WallTimes(
        moments.dt.epoch("us").to_numpy(), 0 if getattr(moments.dtype, "time_zone", None) else None, readable
    )


def _plain_iso(column: Column) -> WallTimes | None:
    if not isinstance(column, list | pl.Series) or not isinstance(first := column[0], str) or first[4:5] != "-":
        return None
    zoned = len(first) > len("2024-12-31") and (first[-1] == "Z" or "+" in first or first.count("-") > 2)
    with contextlib.suppress(pa.ArrowException):
        if isinstance(column, list):
            text = pa.array(column, _TEXT)
        else:
            text = column.to_arrow(compat_level=pl.CompatLevel.oldest())
        if not text.null_count:
            walls = np.frombuffer(text.cast(_UTC if zoned else _NAIVE).buffers()[1], np.int64, len(text))
            return WallTimes(walls, 0 if zoned else None)
    return None


def _by_pattern(text: pl.Series, pattern: str) -> WallTimes:
    # In strptime a fraction follows its point; polars takes the two as one. It also needs a week's or month's day.
    complete, padded = pattern.replace(".%f", "%.f"), text
    if not re.search(r"%-?[dejaAuwFDscx+]", pattern) and (period := re.search(r"%-?([VUW])|%-?[mbB]", pattern)):
        complete, padded = complete + (" %u" if period[1] else " %d"), text + " 1"
    try:
        moments = padded.str.to_datetime(complete, time_unit="us", strict=False)
    except pl.exceptions.PolarsError:
        raise DataError(
            f"time_format {shown(pattern)} does not spell a whole date and time. Use a pattern such as "
            "'%d/%m/%Y %H:%M', or day_first or month_first."
        ) from None
    return (None if moments.count() else _plain_iso(text)) or _typed(moments)


def _epochs(table: Table, name: str, time_format: str | None) -> tuple[WallTimes, str] | None:
    """None unless most cells are numbers that count from some day."""
    if (numbers := plain_numbers(table.columns[name])) is None:
        numbers = table.text(name).str.strip_chars().cast(pl.Float64, strict=False).to_numpy()
    finite = np.isfinite(numbers)
    if 2 * np.count_nonzero(finite) <= len(numbers):
        return None
    if time_format not in _UNITS:
        by_size = numeric_time_format(numbers[finite], name)
        if by_size == "iso8601":
            return None
        if time_format:
            return WallTimes(numbers, None, ~finite), time_format
        time_format = by_size or "epoch_s"
    if not finite.all():
        return WallTimes(numbers, None, finite), time_format
    limit = _LARGEST_MICROSECONDS / _UNITS[time_format]
    scaled = np.minimum(np.maximum(numbers, -limit), limit) * _UNITS[time_format]
    if time_format == "excel":
        # A serial number is written with too few decimals for more than whole seconds.
        return WallTimes(np.rint(scaled / SECOND).astype(np.int64) * SECOND - _SERIAL_OF_1970 * DAY, None), time_format
    if scaled[0] < _WEEKS_INTO_1970 and numbers[0] >= _SECONDS_OF_2001:
        fix = setting(time_format=numeric_time_format(numbers[:1], name))
        raise table.refusal(name, 0, f"which is in a coarser unit than {time_format}. Give the model {fix}.")
    return WallTimes(np.rint(scaled).astype(np.int64), 0), time_format


def numeric_time_format(numbers: np.ndarray, name: str) -> str | None:
    """How finite numbers spell times, by their size. Small ones only count or measure, and get None."""
    middle, are_whole = float(np.quantile(numbers, 0.5, method="lower")), (numbers == np.rint(numbers)).all()
    if are_whole and _DATE_IN_DIGITS.fullmatch(digits := str(int(middle))):
        return None if len(digits) <= len("YYYYMM") and _ELAPSED_NAME.fullmatch(folded(name)) else "iso8601"
    if _SERIAL_OF_1955 <= middle < _SERIAL_OF_2064:
        # Elapsed seconds may be as large, but they begin small, and their fractions are no minutes of a day.
        are_minutes = numbers.min() >= _SERIAL_OF_1955 and not np.any(np.rint(numbers % 1 * DAY / SECOND) % 60)
        return "excel" if "dat" in folded(name) or (are_minutes and not are_whole) else None
    return next((epoch for epoch, unit in _EPOCH_UNITS.items() if middle * unit >= _EARLIEST_EPOCH), None)


def _in_likely_order(table: Table, name: str, text: pl.Series, open_row: int) -> tuple[WallTimes, str]:
    """The one order of day and month that gives real dates or, failing that, regular steps."""
    joint = text[open_row : open_row + 1].str.extract(r"[0-9]([-/. ])")[0]
    readings = {order: read_spelled(text, order) for order in ORDERS}
    real = {order: found.walls[found.readable] for order, found in readings.items()}
    most = max(map(len, real.values()))
    fullness = {order: _fullness(walls) for order, walls in real.items() if len(walls) == most}
    # Nobody writes 12.31.2024, or 24/12/31 where another reading works.
    for order, is_unusual in (("month_first", joint == "."), ("year_first", joint != "-")):
        if is_unusual and len(fullness) > 1:
            fullness.pop(order, None)
    best, *others = sorted(fullness, key=fullness.__getitem__, reverse=True)
    if others and most == len(text) and fullness[best] < max(_LEAST_FULLNESS, _CLEAR_LEAD * fullness[others[0]]):
        fixes = " or ".join(setting(time_format=order) for order in fullness)
        fault = f"and the dates here do not show which number is the day. Give the model {fixes}."
        raise table.refusal(name, open_row, fault)
    return readings[best], best


def _fullness(walls: np.ndarray) -> float:
    """The share of steps that have a row, were these times on a grid."""
    gaps = np.diff(np.unique(walls))
    return min(1.0, float(np.quantile(gaps, 0.5, method="lower") / gaps.mean())) if len(gaps) else 1.0
