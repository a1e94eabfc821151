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
from bptt_engine.tables.rows_ahead import find_too_far_ahead
from bptt_engine.tables.spellings import WallTimes, needs_order, read_spelled, tidied
from bptt_engine.tables.table import Column, Table, holds_typed_times
from bptt_engine.tables.words import folded, setting, shown
from bptt_engine.tables.zones import localized, offset_in_name

_ORDERS = ("day_first", "month_first", "year_first")
_EARLIEST = int(np.datetime64("1000-01-01", "us").astype(np.int64))
_MICROSECONDS = {"epoch_s": 1e6, "epoch_ms": 1e3, "epoch_us": 1.0, "epoch_ns": 1e-3, "excel": float(DAY)}
_LEAST_EPOCH = {"epoch_ns": 1e17, "epoch_us": 1e14, "epoch_ms": 1e11, "epoch_s": 1e8}  # 1973, in each unit.
_SERIAL_OF_1955, _SERIAL_OF_1970, _SERIAL_OF_2000, _SERIAL_OF_2064 = 20_090, 25_569, 36_526, 59_902
_LARGEST_MICROSECONDS = 4e18  # Safely within 64 bits.
_LEAST_FULLNESS, _CLEAR_LEAD = 0.2, 4
"""An order of day and month wins if it fills this share of a grid, and this many times the share of the next."""
_UTC, _NAIVE, _TEXT = pa.timestamp("us", "UTC"), pa.timestamp("us"), pa.large_string()


class Times(NamedTuple):
    microseconds: np.ndarray
    format: str | None
    """None where the column's type says it all."""
    is_local: bool
    """Whether the model's zone decided any of them."""


class _Walls(NamedTuple):
    microseconds: np.ndarray
    offsets: np.ndarray | int | None
    """One for each row, NaN where it names none; or 0 if all are in UTC; or None if all are local."""
    format: str | None


def read_times(
    table: Table, names: Sequence[str], streams: np.ndarray | None, values: np.ndarray, spec: ModelSpec
) -> Times:
    """Read one column, or several that spell a time together. `streams` has each row's, if there are several."""
    if len(names) > 1:
        table = _joined(table, names)
    walls, offsets, time_format = _wall_times(table, names[0], spec.time_format)
    times, is_local = walls, False
    if not isinstance(offsets, int):
        named = offset_in_name(" ".join(names)[:512])
        is_local = named is None and (offsets is None or bool(np.isnan(offsets).any()))
        times = localized(walls, spec.timezone, streams) if named is None else walls - named
        if offsets is not None:
            times = np.where(np.isnan(offsets), times, walls - np.nan_to_num(offsets).astype(np.int64))
    earliest, latest = (times[0], times[0]) if len(times) == 1 else (times.min(), times.max())
    if found := find_too_far_ahead(spec, values, times, latest):
        row, fault = found
        raise table.refusal(names[0], row, f"which as {time_format or 'a time'} is {fault}")
    if earliest < _EARLIEST:
        raise table.refusal(names[0], int(times.argmin()), "which is before the year 1000. Correct it.")
    return Times(times, time_format, is_local)


def _wall_times(table: Table, name: str, time_format: str | None) -> _Walls:
    column, order = table.columns[name], time_format if time_format in _ORDERS else None
    if holds_typed_times(column):
        return _typed(table, name, column, None)
    if time_format and "%" in time_format:
        return _by_pattern(table, name, time_format)
    # ISO 8601 has one meaning, so every model takes it.
    if (walls := _plain_iso(column)) or (not order and (walls := _epochs(table, name, time_format))):
        return walls
    text = tidied(table.text(name))
    if time_format is None and (open_cells := needs_order(text)).any():
        order, found = _in_likely_order(table, name, text, int(open_cells.arg_true()[0]))
    else:
        found = read_spelled(text, order)
    _check_readable(table, name, found.readable, time_format or order)
    # A named month shows nothing about how the sender would write a numbered one.
    return _Walls(found.walls, found.offsets, order or ("iso8601" if text[0][:4].isdigit() else None))


def _typed(table: Table, name: str, moments: pl.Series, time_format: str | None) -> _Walls:
    if moments.null_count():
        _check_readable(table, name, moments.is_not_null().to_numpy(), time_format)
    offset = 0 if getattr(moments.dtype, "time_zone", None) else None
    return _Walls(moments.dt.epoch("us").to_numpy(), offset, time_format)


def _plain_iso(column: Column) -> _Walls | None:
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
            return _Walls(walls, 0 if zoned else None, "iso8601")
    return None


def _joined(table: Table, names: Sequence[str]) -> Table:
    """A date and a time of day, or year, month, day, hour, minute and second, as one text in the first's place."""
    first, *rest = (table.text(name).str.strip_chars().str.strip_suffix(".0") for name in names)
    if first.str.contains(r"^[0-9]{4}$").any():
        joints = ["-q" if folded(names[1]) in ("quarter", "qtr") else "-", "-", " ", ":", ":"]
        rest[0] = rest[0].str.strip_chars_start("qQ")
    else:
        first, joints = first.str.replace(r"[T ]00:00(:00(\.0+)?)?$", ""), [" ", ":", ":", ".", "."]
        # 00:00-01:00 is a span here, and not a time with an offset.
        rest[0] = rest[0].str.replace(r"^(\d\d?:\d\d)[-\u2013]\d\d?:\d\d$", "$1")
    for joint, part in zip(joints, rest, strict=False):
        first = first + joint + (part.str.zfill(2) if joint == ":" else part).fill_null("?")
    return replace(table, columns={names[0]: first})


def _epochs(table: Table, name: str, time_format: str | None) -> _Walls | None:
    if (numbers := plain_numbers(table.columns[name])) is None:
        numbers = table.text(name).str.strip_chars().cast(pl.Float64, strict=False).to_numpy()
    finite = np.isfinite(numbers)
    if 2 * np.count_nonzero(finite) <= len(numbers):
        return None
    if time_format not in _MICROSECONDS:
        guess = numeric_time_format(numbers[finite], name)
        if guess == "iso8601":
            return None
        _check_readable(table, name, ~finite if time_format else finite, time_format)
        time_format = guess or "epoch_s"
    assert time_format is not None
    _check_readable(table, name, finite, time_format)
    unit = _MICROSECONDS[time_format]
    scaled = np.minimum(np.maximum(numbers, -_LARGEST_MICROSECONDS / unit), _LARGEST_MICROSECONDS / unit) * unit
    if time_format == "excel":
        # A serial number is written with too few decimals for more than whole seconds.
        return _Walls(np.rint(scaled / SECOND).astype(np.int64) * SECOND - _SERIAL_OF_1970 * DAY, None, time_format)
    if time_format != "epoch_s" and numbers[0] >= 1e9 and scaled[0] < 100 * DAY:
        fix = setting(time_format=numeric_time_format(numbers[:1], name))
        raise table.refusal(name, 0, f"which is in a coarser unit than {time_format}. Give the model {fix}.")
    return _Walls(np.rint(scaled).astype(np.int64), 0, time_format)


def numeric_time_format(numbers: np.ndarray, name: str) -> str | None:
    """How finite numbers spell times, by their size. Small ones only count or measure, and get None."""
    middle, whole = float(np.median(numbers)), bool((numbers == np.rint(numbers)).all())
    digits = str(int(middle))
    if whole and len(digits) in (4, 6, 8, 10, 12, 14):
        year, month, day = int(digits[:4]), int(digits[4:6] or 1), int(digits[6:8] or 1)
        # Ten digits from 19 or 20 would be epoch seconds after 2029, but by then they no longer look like a date.
        earliest = 1970 if len(digits) == 10 else 1900 if len(digits) > 8 else 1700
        if earliest <= year <= 2100 and 1 <= month <= 12 and 1 <= day <= 31:
            dated = len(digits) > 6 or folded(name) not in ("t", "time", "ts", "timestamp")
            return "iso8601" if dated else None
    if _SERIAL_OF_1955 <= middle < _SERIAL_OF_2064 and ("dat" in folded(name) or _are_whole_minutes(numbers)):
        return "excel"
    return next((time_format for time_format, least in _LEAST_EPOCH.items() if middle >= least), None)


def _are_whole_minutes(days: np.ndarray) -> bool:
    minutes = days % 1 * 24 * 60
    # Quarters of a day could be any decimals, unless several all fall in this century.
    telling = (days * 1000 % 1 > 1e-3).any() or (len(days) > 2 and days.min() > _SERIAL_OF_2000 and minutes.any())
    return bool(telling and np.allclose(minutes, np.rint(minutes), rtol=0, atol=1 / 50))


def _by_pattern(table: Table, name: str, pattern: str) -> _Walls:
    text = table.text(name).str.strip_chars()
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
    iso = _plain_iso(text) if moments.null_count() == len(moments) else None
    return iso or _typed(table, name, moments, pattern)


def _in_likely_order(table: Table, name: str, text: pl.Series, open_row: int) -> tuple[str, WallTimes]:
    """The one order of day and month that gives real dates or, failing that, regular steps."""
    joint = text[open_row : open_row + 1].str.extract(r"[0-9]([-/. ])")[0]
    readings = {order: read_spelled(text, order) for order in _ORDERS}
    most = max(found.readable.sum() for found in readings.values())
    readings = {order: found for order, found in readings.items() if found.readable.sum() == most}
    # Nobody writes 12.31.2024, or 24/12/31 where another reading works.
    for order, unusual in (("month_first", joint == "."), ("year_first", joint != "-")):
        if unusual and len(readings) > 1:
            readings.pop(order, None)
    fullness = {order: _fullness(found.walls[found.readable]) for order, found in readings.items()}
    best, *others = sorted(fullness, key=fullness.__getitem__, reverse=True)
    if others and most == len(text) and fullness[best] < max(_LEAST_FULLNESS, _CLEAR_LEAD * fullness[others[0]]):
        fixes = " or ".join(setting(time_format=order) for order in readings)
        fault = f"and the dates here do not show which number is the day. Give the model {fixes}."
        raise table.refusal(name, open_row, fault)
    return best, readings[best]


def _fullness(walls: np.ndarray) -> float:
    """The share of steps that have a row, were these times on a grid."""
    gaps = np.diff(np.unique(walls))
    return min(1.0, float(np.quantile(gaps, 0.5, method="lower") / gaps.mean())) if len(gaps) else 1.0


def _check_readable(table: Table, name: str, readable: np.ndarray, time_format: str | None) -> None:
    if np.count_nonzero(readable) < len(readable):
        raise table.refusal(
            name,
            int(readable.argmin()),
            f"which is not a date or time{f' in the format {shown(time_format)}' if time_format else ''}. "
            "Give every row a time such as 2024-12-31T23:00:00Z, or set the model's time_format.",
        )
