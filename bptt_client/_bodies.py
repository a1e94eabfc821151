"""Turn what callers hold into request bodies: Arrow for frames and arrays, JSON for plain Python values."""

import contextlib
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from bptt_client._errors import DataError
from bptt_engine.tables.frames import plain_columns

ARROW = "application/vnd.apache.arrow.stream"
JSON = "application/json"
SAMPLE_ROWS = 4096
_WORTH_TRYING, _FILL = 1.5, 0.9
"""As shares of the limit: the estimated size up to which rows are tried as one body, and the size that parts aim at."""
_ARRAY_LIBRARIES = ("numpy", "polars", "pyarrow")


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
            lengths = {name: len(cells) for name, cells in self._data.items() if isinstance(cells, list)}
            if len(set(lengths.values())) > 1:
                raise DataError(f"The columns must be of one length, and have {lengths} values. Nothing was sent.")
            self.rows = max(lengths.values(), default=1)
        else:
            self.rows = len(self._data)

    def sort_by(self, column: str) -> bool:
        """Sort, if the column holds times or numbers. The order of text would take interpreting."""
        data = self._data
        if not isinstance(data, dict | list) and column in data.schema.names:
            from pyarrow import types

            kind = data.schema.field(column).type
            if types.is_temporal(kind) or types.is_integer(kind) or types.is_floating(kind):
                self._data = data.sort_by(column)
        return self._data is not data

    def body(self, start: int, stop: int) -> Body:
        data = self._data
        if isinstance(data, dict):
            part = {name: cells[start:stop] if isinstance(cells, list) else cells for name, cells in data.items()}
            return Body(_json(part), JSON, start, stop)
        if isinstance(data, list):
            return Body(_json(data[start:stop]), JSON, start, stop)
        return Body(_arrow(data.slice(start, stop - start)), ARROW, start, stop)

    def bodies(self, max_bytes: int, start: int = 0, stop: int | None = None) -> Iterator[Body]:
        """As few bodies as will do, in order; only a single row can be larger than `max_bytes`."""
        stop = self.rows if stop is None else stop
        sample = min(stop - start, SAMPLE_ROWS)
        body = self.body(start, start + sample)
        if start + sample < stop and len(body.content) * (stop - start) / sample < _WORTH_TRYING * max_bytes:
            body = self.body(start, stop)
        if body.stop == stop and (len(body.content) <= max_bytes or stop - start == 1):
            yield body
            return
        step = max(1, int(_FILL * (body.stop - start) * max_bytes / len(body.content)))
        for edge in range(start, stop, step):
            yield from self.bodies(max_bytes, edge, min(edge + step, stop))


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _arrow_or_plain(data: Any) -> Any:
    try:
        columns = plain_columns(data)
    except ValueError as error:
        raise DataError(f"{error} Nothing was sent.") from None
    if columns is None:
        if isinstance(data, str | bytes) or not isinstance(data, Iterable) or _library(data) == "numpy":
            raise DataError(f"Cannot send a {type(data).__name__}: pass a frame, a dict of columns, or rows as dicts.")
        return list(data)
    arrays = [
        name for name, cells in columns.items() if _library(cells) in _ARRAY_LIBRARIES and hasattr(cells, "__len__")
    ]
    if not arrays:
        return columns
    import pyarrow as pa

    for name in arrays:
        if _library(columns[name]) == "polars":
            columns[name] = columns[name].alias("").to_arrow()  # Arrow's C interface takes no NUL in a name.
    if all(name in arrays or isinstance(cells, list) for name, cells in columns.items()):
        # Mixed types are left to JSON, so that the service can name the cell at fault.
        with contextlib.suppress(ValueError, TypeError, NotImplementedError, OverflowError):
            return pa.table(columns)
    return columns | {name: pa.table({name: columns[name]})[name].to_pylist() for name in arrays}


def _arrow(table: Any) -> bytes:
    import pyarrow as pa

    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


def _json(value: Any) -> bytes:
    try:
        text = json.dumps(value, allow_nan=False, default=jsonable, separators=(",", ":"))
    except ValueError:
        text = json.dumps(jsonable(value), separators=(",", ":"))
    return text.encode()


def jsonable(value: Any) -> Any:
    """The same value in JSON's own types. NaN is null; infinity goes as text, for the service to judge."""
    if type(value) is datetime:
        return value.isoformat()
    if isinstance(value, Mapping):
        return {str(name): jsonable(cell) for name, cell in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(cell) for cell in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if _library(value) in ("pandas", "numpy") and str(value) in ("NaT", "<NA>"):
        return None
    if _library(value) in ("pandas", "numpy") and hasattr(value, "tolist") and value.dtype.kind != "M":
        return jsonable(value.tolist())
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
