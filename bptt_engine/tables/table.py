"""Named columns, kept as their decoder gave them: a data frame would cost a small request more than all the rest."""

import re
import sys
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, repeat
from typing import Any, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa

from bptt_engine.errors import DataError, TooLargeError

MAX_TABLE_COLUMNS = 1024
CELL_BYTES = 8

Column: TypeAlias = list[Any] | np.ndarray | pl.Series | pa.DictionaryArray
"""Python values, plain numbers, any typed column, or text with a dictionary."""


@dataclass(slots=True)
class Table:
    columns: dict[str, Column]
    height: int
    max_bytes: int = sys.maxsize
    """The most that its cells may grow to as they are read."""
    separator: str | None = None
    """Set where the cells come from delimited text."""
    lines: np.ndarray | None = None
    """Each row's line in that text."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What the decoder found, to show to the sender."""
    rows_before: int = 0
    """Where this is one block of a larger table."""

    def __len__(self) -> int:
        return self.height

    def refusal(self, name: str, row: int, fault: str) -> DataError:
        """The error for one cell; `fault` continues "which"."""
        column = self.columns[name]
        cell = column[int(row)]
        cell = cell.as_py() if isinstance(cell, pa.Scalar) else cell.item() if isinstance(cell, np.generic) else cell
        place = f"Row {self.rows_before + row + 1}" if self.lines is None else f"Line {self.lines[row]}"
        return DataError(f"{place}, column {shown(name)}, has {'no value' if cell is None else shown(cell)}, {fault}")


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value[:80] if isinstance(value, str | list) else value)
    return text if len(text) <= 64 else text[:60] + "..."


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(map(shown, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def folded(name: str) -> str:
    """A column's name without the case, spacing and joiners that differ from one export to the next."""
    return _folded(name[:512])


@lru_cache(maxsize=4096)
def _folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def find_column(table: Table, name: str, reserved: Collection[str] = ()) -> str | None:
    """The table's own spelling of a name. One in `reserved` stands only for itself, as `T` must beside `t`."""
    if name in table.columns:
        return name
    others = [other for other in table.columns if other not in reserved]
    for plain in (str.strip, folded, lambda text: folded(text).replace(" ", "").replace("-", "")):
        wanted = plain(name)
        for other in others:
            if plain(other) == wanted:
                return other
    return None


def check_size(rows: int, columns: int, max_bytes: int) -> None:
    if columns > MAX_TABLE_COLUMNS:
        raise TooLargeError(
            f"The table has {columns} columns, and at most {MAX_TABLE_COLUMNS} are read. "
            "Send many series as rows, with a column that names their stream."
        )
    if rows * max(columns, 1) * CELL_BYTES > max_bytes:
        raise too_large(max_bytes)


def too_large(max_bytes: int) -> TooLargeError:
    return TooLargeError(
        f"Decoded, the body would pass max_decoded_bytes ({max_bytes:,}). Send it in parts, as `bptt send` does."
    )


def as_frame(data: Any, max_bytes: int = sys.maxsize) -> Table:
    """Take a row, a list of rows, a mapping of columns, or a pandas, polars or Arrow table."""
    if isinstance(data, Table):
        return data
    if isinstance(data, dict | Mapping):
        return _from_columns(data, max_bytes)
    if isinstance(data, list | tuple):
        return _from_rows(data, max_bytes)
    if isinstance(data, pl.Series):
        data = data.to_frame(data.name or "value")
    if isinstance(data, pl.DataFrame):
        return _from_columns(data.to_dict(), max_bytes)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return _from_columns(dict(zip(data.column_names, data.columns, strict=True)), max_bytes)
    if hasattr(data, "reset_index"):
        return _from_pandas(data, max_bytes)
    raise DataError(
        f'Events cannot be a bare {type(data).__name__}. Name the column, as in {{"value": [1.5, 2.5]}}, '
        'or send rows such as [{"value": 1.5}].'
    )


def _from_pandas(frame: Any, max_bytes: int) -> Table:
    if frame.ndim == 1:
        frame = frame.to_frame("value" if frame.name is None else frame.name)
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    elif frame.index.dtype.kind == "M" or hasattr(frame.index, "to_timestamp"):
        frame = frame.reset_index(names="time", allow_duplicates=True)
    if frame.columns.has_duplicates:
        raise DataError(f"Column {shown(frame.columns[frame.columns.duplicated()][0])} comes twice. Rename one.")
    columns = {}
    for name, cells in frame.items():
        cells = cells.dt.to_timestamp() if str(cells.dtype).startswith("period") else cells
        mixed = cells.dtype == object
        columns[name] = cells.where(cells.notna(), None).tolist() if mixed else pa.array(cells, from_pandas=True)
    return _from_columns(columns, max_bytes)


def _from_rows(rows: Sequence[Any], max_bytes: int) -> Table:
    if set(map(type, rows)) - {dict}:
        for position, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise DataError(
                    f"Row {position + 1} is {shown(row)}, not an object. Name each value, as in "
                    '[{"value": 1.5}] or {"value": [1.5, 2.5]}.'
                )
        rows = list(map(dict, rows))
    names = dict.fromkeys(chain.from_iterable(rows))
    check_size(len(rows), len(names), max_bytes)
    return Table({str(name): list(map(dict.get, rows, repeat(name))) for name in names}, len(rows), max_bytes)


def _from_columns(data: Mapping[Any, Any], max_bytes: int) -> Table:
    """A single value stands for every row."""
    columns: dict[str, Any] = {}
    singles, height, first = [], -1, ""
    for key, cells in data.items():
        name = str(key)
        column = None if type(cells) in _SINGLE_TYPES else _column(name, cells)
        columns[name] = cells if column is None else column
        if column is None:
            singles.append(name)
        elif height < 0:
            height, first = len(column), name
        elif len(column) != height:
            raise DataError(
                f"Column {shown(name)} has {len(column)} values, but {shown(first)} has {height}. "
                "Give each column one value a row, with null where it is missing."
            )
    height = height if height >= 0 else int(bool(columns))
    check_size(height, len(columns), max_bytes)
    if height > 1 and height * sum(len(columns[name]) for name in singles if type(columns[name]) is str) > max_bytes:
        raise too_large(max_bytes)
    for name in singles:
        columns[name] = [columns[name]] * height
    return Table(columns, height, max_bytes)


_SINGLE_TYPES = frozenset({float, int, str, bool, dict, type(None)})


def _column(name: str, cells: Any) -> Column | None:
    if isinstance(cells, list | pl.Series):
        return cells
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return _from_arrow(name, cells)
    if isinstance(cells, tuple | range):
        return list(cells)
    if not getattr(cells, "ndim", 0):
        return None
    if cells.ndim > 1:
        raise DataError(f"Column {shown(name)} has {cells.ndim} dimensions. Give each series a column of its own.")
    if hasattr(cells, "to_series") or hasattr(cells, "reset_index"):
        series = cells.to_series() if hasattr(cells, "to_series") else cells
        return _from_pandas(series.reset_index(drop=True).rename(name), sys.maxsize).columns[name]
    if np.ma.isMaskedArray(cells):
        return cells.tolist()
    cells = np.asarray(cells)
    if cells.dtype.kind == "M":
        return pl.Series(cells.astype("datetime64[us]"))
    return cells if cells.dtype.kind in "fiu" else cells.tolist()


def _from_arrow(name: str, cells: pa.Array | pa.ChunkedArray) -> Column:
    kind = cells.type
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_dictionary(kind) and _is_text(kind.value_type):
        return cells
    if pa.types.is_dictionary(kind) and pa.types.is_primitive(kind.value_type):
        return _from_arrow(name, cells.dictionary_decode())
    if pa.types.is_floating(kind) or (pa.types.is_integer(kind) and not cells.null_count):
        return cells.to_numpy(zero_copy_only=False)
    if pa.types.is_decimal(kind):
        return _from_arrow(name, cells.cast(pa.float64(), safe=False))
    if pa.types.is_timestamp(kind):
        return pl.Series(cells.cast(pa.timestamp("us", kind.tz and "UTC"), safe=kind.unit != "ns"))
    simple = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_date, pa.types.is_time, pa.types.is_null, _is_text)
    if any(test(kind) for test in simple):
        return pl.Series(cells)
    return [{"type": str(kind)[:40]}] * len(cells)


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_nested(column: Column) -> bool:
    if isinstance(column, list):
        return not {dict, list, tuple, set, bytes}.isdisjoint(map(type, column))
    return isinstance(column, pl.Series) and (
        column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration)
    )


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


def as_text(table: Table, name: str) -> pl.Series:
    column = table.columns[name]
    if is_nested(column):
        row = next((row for row, cell in enumerate(column) if isinstance(cell, dict | list | tuple | set | bytes)), 0)
        raise table.refusal(name, row, "which is not a single number, text or time. Flatten it into columns.")
    if isinstance(column, pa.DictionaryArray):
        return pl.Series(column.dictionary).gather(pl.Series(column.indices))
    if isinstance(column, list):
        plain = set(map(type, column)) <= {str, type(None)}
        return pl.Series(column if plain else list(map(spelled, column)), dtype=pl.String)
    series = pl.Series(column)
    if series.dtype.is_float():
        return series.cast(pl.Float64).fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return series.cast(pl.String)
