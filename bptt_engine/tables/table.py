"""Named columns, kept as their decoder gave them: a data frame would cost a small request more than all the rest."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import polars as pl
import pyarrow as pa

from bptt_engine.errors import DataError, TooLargeError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.words import folded, shown

MAX_TABLE_COLUMNS = 1024
CELL_BYTES = 8
TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
PANDAS_PERIOD = "pandas.period"
_ARROW_TYPES = (pa.Array, pa.ChunkedArray)
_COLUMN_TYPES = (list, np.ndarray, pl.Series, *_ARROW_TYPES)
_NESTED_TYPES = frozenset({dict, list, tuple, set, bytes})

Column: TypeAlias = list[Any] | np.ndarray | pl.Series | pa.DictionaryArray
"""Python values, plain numbers, any typed column, or text with a dictionary."""


@dataclass(slots=True)
class Table:
    columns: dict[str, Column]
    height: int
    max_bytes: int = sys.maxsize
    """The most that its cells may grow to as they are read."""
    lines: np.ndarray | None = None
    """Each row's line, where the cells come from delimited text or a sheet."""
    rows_before: int = 0
    """Where this is one block of a larger table."""
    preamble: str = ""
    """The text above the header."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What the decoder found, such as the `format` and the `separator`."""
    notes: list[str] = field(default_factory=list)
    """What the decoder skipped."""
    fit: Callable[["Table", ModelSpec], "Table"] | None = None
    """The rest of the decoding, where that depends on the model."""

    def __len__(self) -> int:
        return self.height

    def for_model(self, spec: ModelSpec) -> "Table":
        return self.fit(replace(self, fit=None), spec) if self.fit else self

    def rows(self, start: int, stop: int) -> "Table":
        return replace(
            self,
            columns={name: cells[start:stop] for name, cells in self.columns.items()},
            height=min(stop, self.height) - start,
            lines=None if self.lines is None else self.lines[start:stop],
            rows_before=self.rows_before + start,
        )

    def find(self, name: str, reserved: Collection[str] = ()) -> str | None:
        """The table's own spelling of a name. One in `reserved` stands only for itself, as `T` must beside `t`."""
        if name in self.columns:
            return name
        others = [other for other in self.columns if other not in reserved]
        spellings = (str.strip, folded, lambda text: folded(text).replace(" ", "").replace("-", ""))
        return next((other for plain in spellings for other in others if plain(other) == plain(name)), None)

    def is_nested(self, name: str) -> bool:
        column = self.columns[name]
        if isinstance(column, pl.Series):
            return column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration)
        return isinstance(column, list) and not _NESTED_TYPES.isdisjoint(map(type, column))

    def text(self, name: str) -> pl.Series:
        column = self.columns[name]
        if isinstance(column, list) and set(map(type, column)) <= {str, type(None)}:
            return pl.Series(column, dtype=pl.String)
        if self.is_nested(name):
            row = next((row for row, cell in enumerate(column) if type(cell) in _NESTED_TYPES), 0)
            raise self.refusal(name, row, "which is not a single number, text or time. Flatten it into columns.")
        if isinstance(column, list):
            return pl.Series(list(map(spelled, column)), dtype=pl.String)
        if isinstance(column, pa.DictionaryArray):
            return pl.Series(column.dictionary).gather(pl.Series(column.indices))
        series = pl.Series(column)
        if series.dtype.is_float():
            return series.cast(pl.Float64).fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        return series.cast(pl.String)

    def refusal(self, name: str, row: int, fault: str) -> DataError:
        """The error for one cell; `fault` continues "which"."""
        cell = self.columns[name][int(row)]
        cell = cell.as_py() if isinstance(cell, pa.Scalar) else cell.item() if isinstance(cell, np.generic) else cell
        place = f"Row {self.rows_before + row + 1}" if self.lines is None else f"Line {self.lines[row]}"
        return DataError(f"{place}, column {shown(name)}, has {'no value' if cell is None else shown(cell)}, {fault}")


def spelled(cell: Any) -> str | None:
    """One spelling for a value, whatever type carried it."""
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, bool | np.bool_):
        return "true" if cell else "false"
    if cell != cell:
        return None
    if isinstance(cell, float | np.floating) and float(cell).is_integer() and abs(float(cell)) < 1e19:
        return str(int(cell))
    return str(cell)


def holds_typed_times(column: Column) -> TypeGuard[pl.Series]:
    return isinstance(column, pl.Series) and column.dtype in (pl.Datetime, pl.Date)


def check_size(rows: int, columns: int, max_bytes: int) -> None:
    if columns > MAX_TABLE_COLUMNS:
        raise TooLargeError(
            f"The table has {columns} columns, and at most {MAX_TABLE_COLUMNS} are read. "
            "Send many series as rows, with a column that names their stream."
        )
    check_bytes(rows * max(columns, 1) * CELL_BYTES, max_bytes)


class DecodedSizeError(TooLargeError):
    """Kept apart because the commands word this limit differently."""


def check_bytes(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise DecodedSizeError(
            f"Decoded, the body would pass max_decoded_bytes ({max_bytes:,}). Send it in parts, as `bptt send` does."
        )


def from_rows(rows: Any, max_bytes: int = sys.maxsize) -> Table:
    example = 'Name each value, as in [{"value": 1.5}] or {"value": [1.5, 2.5]}.'
    if not isinstance(rows, Sequence) or isinstance(rows, str | bytes):
        raise DataError(f"Events cannot be a bare {type(rows).__name__}. {example}")
    if set(map(type, rows)) - {dict}:
        for position, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise DataError(f"Row {position + 1} is {shown(row)}, not an object. {example}")
        rows = list(map(dict, rows))
    names = dict.fromkeys(chain.from_iterable(rows))
    check_size(len(rows), len(names), max_bytes)
    return Table({str(name): list(map(dict.get, rows, repeat(name))) for name in names}, len(rows), max_bytes)


def from_columns(data: dict[str, Any], max_bytes: int = sys.maxsize) -> Table:
    """Take what `plain_columns` gives. A single value stands for every row."""
    heights = {name: len(cells) for name, cells in data.items() if isinstance(cells, _COLUMN_TYPES)}
    first, height = next(iter(heights.items()), ("", int(bool(data))))
    check_size(height, len(data), max_bytes)
    if len(heights) < len(data):
        check_bytes(height * sum(len(cell) for cell in data.values() if type(cell) is str), max_bytes)
    columns: dict[str, Column] = {}
    for name, cells in data.items():
        if name not in heights:
            columns[name] = [cells] * height
        elif heights[name] == height:
            columns[name] = _from_arrow(cells) if isinstance(cells, _ARROW_TYPES) else cells
        else:
            raise DataError(
                f"Column {shown(name)} has {heights[name]} values, but {shown(first)} has {height}. "
                "Give each column one value a row, with null where it is missing."
            )
    return Table(columns, height, max_bytes)


def _from_arrow(cells: pa.Array | pa.ChunkedArray) -> Column:
    kind = cells.type
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_dictionary(kind) and kind.value_type in TEXT_TYPES:
        return cells
    if pa.types.is_dictionary(kind) and pa.types.is_primitive(kind.value_type):
        return _from_arrow(cells.dictionary_decode())
    if pa.types.is_floating(kind) or (pa.types.is_integer(kind) and not cells.null_count):
        return cells.to_numpy(zero_copy_only=False)
    if pa.types.is_decimal(kind):
        return _from_arrow(cells.cast(pa.float64(), safe=False))
    if pa.types.is_timestamp(kind):
        return pl.Series(cells.cast(pa.timestamp("us", kind.tz and "UTC"), safe=kind.unit != "ns"))
    if kind == pa.uuid():
        return cells.to_pylist()
    simple = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_date, pa.types.is_time, pa.types.is_null)
    if kind in TEXT_TYPES or any(test(kind) for test in simple):
        return pl.Series(cells)
    return [{"type": str(kind)[:40]}] * len(cells)
