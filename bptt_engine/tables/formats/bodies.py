"""Decode a whole request body."""

from bptt_engine.errors import DataError
from bptt_engine.tables.formats.arrow import read_arrow, read_parquet
from bptt_engine.tables.formats.delimited import read_delimited
from bptt_engine.tables.formats.documents import looks_like_json, read_json, read_ndjson
from bptt_engine.tables.formats.transport import inflated, is_gzipped, media_format, to_text
from bptt_engine.tables.table import Table, too_large


def decode(body: bytes, content_type: str, *, encoding: str | None = None, max_decoded_bytes: int) -> Table:
    """`encoding` is the Content-Encoding. An empty body, which can end a sequence, needs no type."""
    if not body:
        return Table({}, 0)
    name, charset = media_format(content_type)
    if is_gzipped(encoding, body):
        body = inflated(body, max_decoded_bytes)
    return decode_as(name, body, charset, max_decoded_bytes)


def decode_as(name: str, body: bytes, charset: str | None, max_bytes: int) -> Table:
    if len(body) > max_bytes:
        raise too_large(max_bytes)
    if name == "json":
        table = read_json(body, charset, max_bytes)
    elif name == "ndjson":
        table = read_ndjson(to_text(body, charset), max_bytes)
    elif name == "csv":
        if looks_like_json(body):
            raise DataError("The body is JSON, but its Content-Type says CSV. Send Content-Type: application/json.")
        table = read_delimited(to_text(body, charset), max_bytes)
    else:
        table = (read_arrow if name == "arrow" else read_parquet)(body, max_bytes)
    table.notes["format"] = name
    return table
