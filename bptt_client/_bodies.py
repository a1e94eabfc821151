"""Turn what callers hold into request bodies: Arrow for frames and arrays, JSON for plain Python values."""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from bptt_client._errors import DataError

ARROW = "application/vnd.apache.arrow.stream"
JSON = "application/json"
SAMPLE_ROWS = 4096


@dataclass(frozen=True)
class Body:
    content: bytes
    content_type: str
    start: int
    stop: int


class Table:
    """Rows that can be cut anywhere and encoded."""

    def __init__(self, data: Any) -> None:
        self._data = _arrow_or_plain(data)
        if isinstance(self._data, dict):
            lengths = {name: len(cells) for name, cells in self._data.items() if _is_column(cells)}
            if len(set(lengths.values())) > 1:
                raise DataError(f"The columns must be of one length, and have {lengths} values. Nothing was sent.")
            self.rows = max(lengths.values(), default=1)
        else:
            self.rows = len(self._data)

    def sort_by(self, column: str) -> bool:
        """Sort, if the column holds times or numbers. The order of text would take interpreting."""
        data = self._data
        if _library(data) == "polars":
            if (kind := data.schema.get(column)) is not None and (kind.is_temporal() or kind.is_numeric()):
                self._data = data.sort(column, maintain_order=True)
        elif _library(data) == "pyarrow" and column in data.schema.names:
            from pyarrow import types

            kind = data.schema.field(column).type
            if types.is_temporal(kind) or types.is_integer(kind) or types.is_floating(kind):
                self._data = data.sort_by(column)
        return self._data is not data

    def body(self, start: int, stop: int) -> Body:
        data = self._data
        if isinstance(data, dict):
            part = {name: cells[start:stop] if _is_column(cells) else cells for name, cells in data.items()}
            return Body(_json(part), JSON, start, stop)
        if isinstance(data, list):
            return Body(_json(data[start:stop]), JSON, start, stop)
        return Body(_arrow(data.slice(start, stop - start)), ARROW, start, stop)

    def bodies(self, max_bytes: int, start: int = 0, stop: int | None = None) -> Iterator[Body]:
        """As few bodies as will do, in order; only a single row can be larger than `max_bytes`."""
        stop = self.rows if stop is None else stop
        sample = min(stop - start, SAMPLE_ROWS)
        body = self.body(start, start + sample)
        if start + sample < stop and len(body.content) * (stop - start) / sample < 1.5 * max_bytes:
            body = self.body(start, stop)
        if body.stop == stop and (len(body.content) <= max_bytes or stop - start == 1):
            yield body
            return
        step = max(1, int(0.9 * (body.stop - start) * max_bytes / len(body.content)))
        for edge in range(start, stop, step):
            yield from self.bodies(max_bytes, edge, min(edge + step, stop))


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_column(cells: Any) -> bool:
    return isinstance(cells, Sized) and not isinstance(cells, str | bytes | Mapping) and getattr(cells, "ndim", 1) > 0


def _arrow_or_plain(data: Any) -> Any:
    if _library(data) == "pandas":
        data = _pandas_columns(data)
    elif _library(data) == "polars":
        return (data.to_frame() if hasattr(data, "to_frame") else data).lazy().collect()
    elif _library(data) == "pyarrow":
        return data
    if not isinstance(data, Mapping):
        if isinstance(data, str | bytes) or not hasattr(data, "__iter__") or _library(data) == "numpy":
            raise DataError(f"Cannot send a {type(data).__name__}: pass a frame, a dict of columns, or rows as dicts.")
        return list(data)
    columns = {str(name): cells for name, cells in data.items()}
    if any(hasattr(cells, "dtype") for cells in columns.values()) and all(map(_is_column, columns.values())):
        try:
            import pyarrow as pa

            return pa.table(columns)
        except (ImportError, ValueError, TypeError, NotImplementedError, OverflowError):
            pass  # Such as a column of mixed types. JSON carries it, and the service names the cell at fault.
    return {name: _cells(cells) if _is_column(cells) else cells for name, cells in columns.items()}


def _pandas_columns(frame: Any) -> dict[Any, Any]:
    import pandas as pd

    if isinstance(frame, pd.Series):
        frame = frame.to_frame("value" if frame.name is None else frame.name)
    if not frame.columns.is_unique:
        raise DataError("Two columns have the same name: rename one. Nothing was sent.")
    columns = dict(frame.items())
    for level, name in enumerate(frame.index.names):
        labels = frame.index.get_level_values(level)
        if name is not None or not pd.api.types.is_numeric_dtype(labels):  # Bare row numbers are not data.
            columns.setdefault("time" if name is None else name, pd.Series(labels))
    return {
        name: cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells
        for name, cells in columns.items()
    }


def _cells(column: Any) -> list[Any]:
    if _library(column) == "pandas":
        return [None if missing else cell for cell, missing in zip(column, column.isna(), strict=True)]
    return column if isinstance(column, list) else list(column)


def _arrow(table: Any) -> bytes:
    sink = io.BytesIO()
    if _library(table) == "polars":
        table.write_ipc_stream(sink)
    else:
        import pyarrow as pa

        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write(table)
    return sink.getvalue()


def _json(value: Any) -> bytes:
    try:
        text = json.dumps(value, allow_nan=False, default=_plain, separators=(",", ":"))
    except ValueError:
        text = json.dumps(_plain(value), separators=(",", ":"))
    return text.encode()


def _plain(value: Any) -> Any:
    """The same value in JSON's own types. NaN is null; infinity goes as text, for the service to judge."""
    if type(value) is datetime:
        return value.isoformat()
    if isinstance(value, Mapping):
        return {str(name): _plain(cell) for name, cell in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(cell) for cell in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if _library(value) in ("pandas", "numpy") and str(value) in ("NaT", "<NA>"):
        return None
    if _library(value) == "numpy" and value.dtype.kind != "M":
        return _plain(value.tolist())
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
