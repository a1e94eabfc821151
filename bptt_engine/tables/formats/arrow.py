"""Arrow and Parquet. A few bytes of either can stand for gigabytes, so sizes are checked before they are made."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from bptt_engine.errors import BpttError, DataError
from bptt_engine.tables.frames import plain_columns
from bptt_engine.tables.table import PANDAS_PERIOD, TEXT_TYPES, Table, check_bytes, check_size, from_columns
from bptt_engine.tables.words import shown

_FILE_MAGIC = b"ARROW1\0\0"
_CODED_BATCH_ROWS, _PLAIN_BATCH_ROWS = 2**20, 1024
_BATCH_BYTES = 4096
_DICTIONARY_ALLOWANCE = 4
"""A dictionary counts once for each batch, as the work on it does."""


def read_arrow(body: bytes, max_bytes: int) -> Table:
    with _damage_refused("an Arrow IPC stream"):
        stream = pa.py_buffer(body).slice(len(_FILE_MAGIC) if body.startswith(_FILE_MAGIC) else 0)
        check_bytes(sum(map(_inflated_size, pa.ipc.MessageReader.open_stream(stream))), max_bytes)
        reader = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
        return _table(reader, reader.schema, max_bytes)


def read_parquet(body: bytes, max_bytes: int) -> Table:
    with _damage_refused("Parquet"):
        # Never ask for a row group's columns: on damaged metadata, pyarrow then aborts the process.
        metadata = pq.read_metadata(pa.BufferReader(body))
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        rows = sum(max(group.num_rows, 0) for group in groups)
        check_size(rows, metadata.num_columns, max_bytes)
        leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
        flat = [leaf for leaf in leaves if not leaf.max_repetition_level and leaf.path == leaf.name]
        check_bytes(rows * sum(max(leaf.length, 0) for leaf in flat), max_bytes)
        check_bytes(sum(max(group.total_byte_size, 0) for group in groups), max_bytes)

        def read(coded: list[str], batch_rows: int) -> Table:
            file = pq.ParquetFile(pa.BufferReader(body), metadata=metadata, read_dictionary=coded)
            schema = pa.schema(field for field in file.schema_arrow if not pa.types.is_nested(field.type))
            return _table(file.iter_batches(batch_rows, columns=schema.names, use_threads=False), schema, max_bytes)

        try:
            # Text stays coded, or one long value repeated would fill the memory.
            table = read([leaf.path for leaf in flat if leaf.physical_type == "BYTE_ARRAY"], _CODED_BATCH_ROWS)
        except (OSError, NotImplementedError):
            # Delta-encoded text cannot be read that way.
            table = read([], _PLAIN_BATCH_ROWS)
        # Lists may hold any number of values, so they stay unread; they still show among the ignored columns.
        for field in metadata.schema.to_arrow_schema():
            table.columns.setdefault(field.name, [{"type": "nested"}] * table.height)
        return table


@contextmanager
def _damage_refused(expected: str) -> Iterator[None]:
    try:
        yield
    except BpttError:
        raise
    except (pa.ArrowException, OSError, TypeError, ValueError, LookupError, OverflowError, struct.error) as error:
        raise DataError(f"The body is not {expected}, or is damaged: {shown(str(error))}. Write it again.") from None


def _table(batches: Iterable[pa.RecordBatch], schema: pa.Schema, max_bytes: int) -> Table:
    kept, size = [], 0
    for batch in batches:
        kept.append(batch)
        size += _BATCH_BYTES + batch.get_total_buffer_size()
        check_bytes(size // _DICTIONARY_ALLOWANCE, max_bytes)
    arrow = pa.Table.from_batches(kept, schema)
    check_size(arrow.num_rows, arrow.num_columns, max_bytes)
    arrow.validate(full=True)
    check_bytes(sum(_shared_text_size(chunk) for column in arrow.columns for chunk in column.chunks), max_bytes)
    columns = plain_columns(arrow) or {}
    for field in schema:  # Unless pandas is loaded, its periods pass for plain numbers.
        if PANDAS_PERIOD.encode() in (field.metadata or {}).values():
            columns[field.name] = [{"type": PANDAS_PERIOD}] * arrow.num_rows
    return from_columns(columns, max_bytes)


def _shared_text_size(cells: pa.Array) -> int:
    """The size of values that point into shared storage, were each written out."""
    if pa.types.is_string_view(cells.type):
        return int(pl.Series(cells).str.len_bytes().cast(pl.Int64).sum())
    if not pa.types.is_dictionary(cells.type) or cells.type.value_type not in TEXT_TYPES:
        return 0
    lengths = pl.Series(cells.dictionary).str.len_bytes().cast(pl.Int64)
    return int(max(lengths.sum(), lengths.gather(pl.Series(cells.indices)).sum()))


def _inflated_size(message: pa.ipc.Message) -> int:
    """What a message's buffers claim to hold. pyarrow allocates that on trust, and offers no way to ask first."""
    if message.type not in ("record batch", "dictionary") or message.body is None:
        return 0
    metadata, body = message.metadata.to_pybytes(), memoryview(message.body)
    # The field numbers are those of Message.fbs in the Arrow format.
    batch = _flatbuffer_field(metadata, struct.unpack_from("<I", metadata)[0], 2)
    if message.type == "dictionary":
        batch = _flatbuffer_field(metadata, batch, 1)
    buffers, compressed = _flatbuffer_field(metadata, batch, 2), _flatbuffer_field(metadata, batch, 3)
    if not buffers:
        return 0
    count = struct.unpack_from("<I", metadata, buffers)[0]
    spans = struct.iter_unpack("<qq", metadata[buffers + 4 : buffers + 4 + 16 * count])
    return sum(
        max(length, struct.unpack_from("<q", body, start)[0] if compressed else 0)
        for start, length in spans
        if length > 0
    )


def _flatbuffer_field(data: bytes, table: int, field: int) -> int:
    """Where a table's field points; 0 if it is absent."""
    layout = table - struct.unpack_from("<i", data, table)[0]
    if 4 + 2 * field >= struct.unpack_from("<H", data, layout)[0]:
        return 0
    position = struct.unpack_from("<H", data, layout + 4 + 2 * field)[0]
    return position and table + position + struct.unpack_from("<I", data, table + position)[0]
