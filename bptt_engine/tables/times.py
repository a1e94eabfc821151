"""A table's times, as microseconds since 1970 in UTC."""

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from bptt_engine.errors import DataError
from bptt_engine.intervals import DAY, HOUR, SECOND
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.numerals import plain_numbers
from bptt_engine.tables.spellings import WallTimes, needs_order, read_spelled, tidied
from bptt_engine.tables.table import Column, Table, as_text, folded, shown
from bptt_engine.timeline.clock import zone_table

ORDERS = ("day_first", "month_first", "year_first")
_EARLIEST = int(np.datetime64("1000-01-01", "us").astype(np.int64))
_EXCEL_EPOCH = -25_569 * DAY
_EPOCH_MICROSECONDS = {"epoch_s": 1e6, "epoch_ms": 1e3, "epoch_us": 1.0, "epoch_ns": 1e-3, "excel": float(DAY)}
_UTC, _NAIVE, _TEXT = pa.timestamp("us", "UTC"), pa.timestamp("us"), pa.large_string()


class Times(NamedTuple):
    microseconds: np.ndarray
    format: str | None
    """None where the column's type says it all."""


def read_times(table: Table, names: Sequence[str], spec: ModelSpec, streams: np.ndarray | None) -> Times:
    """Read one column, or several that spell a time together. `streams` has each row's, if there are several."""
    walls, offsets, time_format = _wall_times(table, names, spec.time_format)
    if offsets is None:
        times = _localized(walls, spec.timezone, streams)
    elif isinstance(offsets, int):
        times = walls
    else:
        named = walls - np.nan_to_num(offsets).astype(np.int64)
        times = np.where(np.isnan(offsets), _localized(walls, spec.timezone, streams), named)
    earliest, latest = (times[0], times[0]) if len(times) == 1 else (times.min(), times.max())
    if latest > time.time_ns() // 1000 + DAY:
        raise table.refusal(
            names[0],
            int(times.argmax()),
            f"which as {time_format or 'a time'} is more than a day in the future. Correct it, or check time_format.",
        )
    if earliest < _EARLIEST:
        raise table.refusal(names[0], int(times.argmin()), "which is before the year 1000. Check time_format.")
    return Times(times, time_format)


_Reading = tuple[np.ndarray, np.ndarray | int | None, str | None]
"""Wall times; their offsets (0 for all in UTC, None for all local); and the format."""


def _wall_times(table: Table, names: Sequence[str], time_format: str | None) -> _Reading:
    column, patterned = table.columns[names[0]], "%" in (time_format or "")
    if len(names) > 1:
        text = _joined(table, names)
    elif isinstance(column, pl.Series) and column.dtype in (pl.Datetime, pl.Date):
        if column.null_count():
            raise _unreadable(table, names, column.is_null().to_numpy(), None)
        return column.dt.epoch("us").to_numpy(), 0 if getattr(column.dtype, "time_zone", None) else None, None
    else:
        # ISO 8601 has one meaning, so every model takes it, unless a pattern could give the same text another.
        if not patterned and (reading := _plain_iso(column)):
            return reading
        if not patterned and time_format not in ORDERS and (reading := _epochs(table, names[0], time_format)):
            return reading
        text = as_text(table, names[0])
    if time_format and patterned:
        return _by_pattern(table, names, text.str.strip_chars(), time_format)
    text = tidied(text)
    order = time_format if time_format in ORDERS else None
    if time_format is None and (open_cells := needs_order(text)).any():
        order, found = _in_likely_order(table, names, text, open_cells)
    else:
        found = read_spelled(text, order)
    if not found.readable.all():
        raise _unreadable(table, names, ~found.readable, time_format or order)
    # A named month shows nothing about how the sender would write a numbered one.
    is_iso = text[0][:4].isdigit()
    return found.walls, found.offsets, order or ("iso8601" if is_iso else None)


def _plain_iso(column: Column) -> _Reading | None:
    if not isinstance(column, list | pl.Series) or not isinstance(first := column[0], str) or first[4:5] != "-":
        return None
    zoned = len(first) > 10 and (first[-1] == "Z" or "+" in first or "-" in first[10:])
    with contextlib.suppress(pa.ArrowException):
        if isinstance(column, list):
            text = pa.array(column, _TEXT)
        else:
            text = column.to_arrow(compat_level=pl.CompatLevel.oldest())
        if not text.null_count:
            walls = np.frombuffer(text.cast(_UTC if zoned else _NAIVE).buffers()[1], np.int64, len(text))
            return walls, 0 if zoned else None, "iso8601"
    return None


def _joined(table: Table, names: Sequence[str]) -> pl.Series:
    """A date and a time of day, or year, month, day, hour, minute and second, as one text."""
    first, *rest = (as_text(table, name).str.strip_chars().str.strip_suffix(".0") for name in names)
    if first.str.contains(r"^[0-9]{4}$").any():
        joints = ["-q" if folded(names[1]) in ("quarter", "qtr") else "-", "-", " ", ":", ":"]
        rest[0] = rest[0].str.strip_chars_start("qQ")
    else:
        first, joints = first.str.replace(r"[T ]00:00(:00(\.0+)?)?$", ""), [" ", ":", ":", ".", "."]
    for joint, part in zip(joints, rest, strict=False):
        first = first + joint + (part.str.zfill(2) if joint == ":" else part)
    return first


def _epochs(table: Table, name: str, time_format: str | None) -> _Reading | None:
    column = table.columns[name]
    numbers = plain_numbers(column)
    if numbers is None:
        numbers = as_text(table, name).str.strip_chars().cast(pl.Float64, strict=False).to_numpy()
    finite = np.isfinite(numbers)
    if (count := np.count_nonzero(finite)) * 2 <= len(numbers):
        return None
    if time_format not in _EPOCH_MICROSECONDS:
        guess = numeric_time_format(numbers[finite], name)
        if guess == "iso8601":
            return None
        if time_format:
            raise _unreadable(table, [name], finite, time_format)
        time_format = guess or "epoch_s"
    if count < len(numbers):
        raise _unreadable(table, [name], ~finite, time_format)
    assert time_format is not None
    unit = _EPOCH_MICROSECONDS[time_format]
    scaled = np.minimum(np.maximum(numbers, -4e18 / unit), 4e18 / unit) * unit
    if time_format == "excel":
        # A serial number is written with too few decimals for more than whole seconds.
        return np.rint(scaled / SECOND).astype(np.int64) * SECOND + _EXCEL_EPOCH, None, time_format
    if time_format != "epoch_s" and numbers[0] >= 1e9 and scaled[0] < 100 * DAY:
        raise table.refusal(name, 0, f"which is in a coarser unit than the model's time_format, {time_format}.")
    return np.rint(scaled).astype(np.int64), 0, time_format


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
    if 20_000 <= middle < 60_000 and ("dat" in folded(name) or _whole_minutes_of_days(numbers)):
        return "excel"
    for least, time_format in ((1e17, "epoch_ns"), (1e14, "epoch_us"), (1e11, "epoch_ms"), (1e8, "epoch_s")):
        if middle >= least:
            return time_format
    return None


def _whole_minutes_of_days(numbers: np.ndarray) -> bool:
    minutes = numbers % 1 * 1440
    # Quarters of a day could be any decimals, unless several all fall in this century.
    telling = (numbers * 1000 % 1 > 1e-3).any() or (len(numbers) > 2 and numbers.min() > 36_526 and minutes.any())
    return bool(telling and (np.abs(minutes - np.rint(minutes)) < 0.02).all())


def _by_pattern(table: Table, names: Sequence[str], text: pl.Series, pattern: str) -> _Reading:
    try:
        # In strptime a fraction follows its point; polars takes the two as one.
        moments = text.str.to_datetime(pattern.replace(".%f", "%.f"), time_unit="us", strict=False)
    except pl.exceptions.PolarsError:
        raise DataError(
            f"time_format {shown(pattern)} does not spell a whole date and time. Use a pattern such as "
            "'%d/%m/%Y %H:%M', or day_first or month_first."
        ) from None
    if moments.null_count() == len(moments) and (reading := _plain_iso(text)):
        return reading
    if moments.null_count():
        raise _unreadable(table, names, moments.is_null().to_numpy(), pattern)
    return moments.dt.epoch("us").to_numpy(), 0 if getattr(moments.dtype, "time_zone", None) else None, pattern


def _in_likely_order(
    table: Table, names: Sequence[str], text: pl.Series, open_cells: pl.Series
) -> tuple[str, WallTimes]:
    """The one order of day and month that gives real dates or, failing that, regular steps."""
    row = int(open_cells.arg_true()[0])
    joint = text[row : row + 1].str.extract(r"[0-9]([-/. ])")[0]
    readings = {order: read_spelled(text, order) for order in ORDERS}
    most = max(found.readable.sum() for found in readings.values())
    readings = {order: found for order, found in readings.items() if found.readable.sum() == most}
    # Nobody writes 12.31.2024, or 24/12/31 where another reading works.
    for order, unusual in (("month_first", joint == "."), ("year_first", joint != "-")):
        if unusual and len(readings) > 1:
            readings.pop(order, None)
    fullness = {order: _fullness(found.walls[found.readable]) for order, found in readings.items()}
    best, *others = sorted(fullness, key=fullness.__getitem__, reverse=True)
    if others and most == len(text) and (fullness[best] < 0.2 or fullness[others[0]] > fullness[best] / 4):
        raise table.refusal(
            names[0],
            row,
            "and the dates here do not show which number is the day. Set the model's time_format to "
            f"{' or '.join(map(repr, readings))}, or write dates as 2024-12-31.",
        )
    return best, readings[best]


def _fullness(walls: np.ndarray) -> float:
    """The share of steps that have a row, were these times on a grid."""
    gaps = np.diff(np.unique(walls))
    return min(1.0, float(np.quantile(gaps, 0.5, method="lower") / gaps.mean())) if len(gaps) else 1.0


def _unreadable(table: Table, names: Sequence[str], faulty: np.ndarray, time_format: str | None) -> DataError:
    row = int(faulty.argmax())
    partners = "".join(f" with {shown(as_text(table, name)[row])} in {shown(name)}" for name in names[1:])
    return table.refusal(
        names[0],
        row,
        f"which{partners} is not a date or time{f' in the format {shown(time_format)}' if time_format else ''}. "
        "Give every row a time such as 2024-12-31T23:00:00Z, or set the model's time_format.",
    )


def _localized(walls: np.ndarray, timezone: str, streams: np.ndarray | None) -> np.ndarray:
    if timezone == "UTC":
        return walls
    changes, offsets = zone_table(timezone)

    def offset_at(times: np.ndarray) -> np.ndarray:
        return offsets[np.searchsorted(changes, times, side="right") - 1]

    before, after = walls - offset_at(walls - DAY), walls - offset_at(walls + DAY)
    fits_before, fits_after = before + offset_at(before) == walls, after + offset_at(after) == walls
    times = np.where(fits_after & ~fits_before, after, before)
    # Where clocks go back an hour comes twice, and the order of a stream's rows shows where the second begins.
    doubled = np.flatnonzero(fits_before & fits_after & (before != after))
    newest_first = len(doubled) and np.sign(np.diff(walls)).sum() < 0 and walls[0] > walls[-1]
    previous: dict[int, int] = {}
    for row in doubled[:: -1 if newest_first else 1].tolist():
        stream = 0 if streams is None else int(streams[row])
        if times[row] <= previous.get(stream, _EARLIEST) < times[row] + 3 * HOUR:
            times[row] = after[row]
        previous[stream] = int(times[row])
    return times
