"""Data frames and arrays as plain columns, for the reader and for the client. It imports no library until given one."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from bptt_engine.errors import DataError


def plain_columns(data: Any) -> dict[str, Any] | None:
    """Each column as a list, an array of NumPy or Arrow, a polars series or a single value. None for other data."""
    kind = type(data)  # A pandas frame has an attribute for each column.
    if isinstance(data, (dict, Mapping)):
        pairs = list(data.items())
    elif hasattr(kind, "column_names"):
        pairs = list(zip(data.column_names, data.columns, strict=True))
    elif hasattr(kind, "to_frame"):
        return plain_columns(data.to_frame("value" if data.name in (None, "") else data.name))
    elif hasattr(kind, "lazy"):
        pairs = list((data.collect() if hasattr(kind, "collect") else data).to_dict().items())
    elif hasattr(kind, "reset_index"):
        pairs = [*_index_columns(data), *data.items()]
    else:
        return None
    columns = {}
    for name, cells in pairs:
        if str(name) in columns:
            raise DataError(f"Column {str(name)[:60]!r} comes twice. Rename one.")
        columns[str(name)] = _plain_column(str(name), cells)
    return columns


def _index_columns(frame: Any) -> list[tuple[Any, Any]]:
    """The levels of a pandas index, but for bare row numbers and for copies of a column."""
    levels: dict[Any, Any] = {}
    for level, name in enumerate(frame.index.names):
        labels = frame.index.get_level_values(level)
        if name is None and labels.dtype.kind not in "iuf" and len(labels):
            is_time = str(labels[0])[:1].isdigit() and "time" not in [*frame.columns, *levels]
            name = "time" if is_time else f"index_{level}"
        if name is not None and name not in frame.columns:
            levels[name] = labels
    return list(levels.items())


def _plain_column(name: str, cells: Any) -> Any:
    if isinstance(cells, (list, float, int, str)) or type(cells).__module__.startswith(("polars", "pyarrow")):
        return cells
    if not hasattr(cells, "ndim"):
        return list(cells) if isinstance(cells, Collection) and not isinstance(cells, bytes | Mapping) else cells
    if cells.ndim > 1:
        raise DataError(f"Column {name[:60]!r} has {cells.ndim} dimensions. Give each series a column of its own.")
    return _from_array(cells) if cells.ndim else cells[()]


def _from_array(cells: Any) -> Any:
    if type(cells).__name__ == "ndarray" and cells.dtype.kind in "fiu":
        return cells
    import numpy as np
    import pyarrow as pa

    if hasattr(cells, "isna"):
        if str(cells.dtype).startswith("period"):
            cells = getattr(cells, "dt", cells).to_timestamp()
        are_bins = hasattr(getattr(cells.dtype, "categories", None), "closed")  # Arrow would hide their labels.
        if cells.dtype != object and not are_bins:
            with contextlib.suppress(pa.ArrowException):  # It has no sparse columns, nor categories of mixed types.
                return pa.array(cells, from_pandas=True)
        return cells.astype(object).to_numpy(na_value=None).tolist()
    if np.ma.isMaskedArray(cells):
        return cells.tolist()
    cells = np.asarray(cells)
    if cells.dtype.kind == "M":
        return pa.array(cells.astype("datetime64[us]"))
    return cells if cells.dtype.kind in "fiu" else cells.tolist()
