"""Decode a request's body, whole or as it arrives."""

from bptt_engine.errors import DataError, UnknownFormatError
from bptt_engine.tables.formats.arrow import read_arrow, read_parquet
from bptt_engine.tables.formats.delimited import Delimited
from bptt_engine.tables.formats.documents import read_json, read_json_lines
from bptt_engine.tables.formats.transport import Inflater, media_format, to_text
from bptt_engine.tables.table import Table, check_bytes

_HEAD_BYTES = 64


def decode(body: bytes, content_type: str, *, encoding: str | None = None, max_decoded_bytes: int) -> Table:
    """`encoding` is the Content-Encoding. An empty body, which can end a sequence, needs no type."""
    if not body:
        return Table({}, 0)
    name, charset = media_format(content_type)
    return decode_as(name, Inflater(encoding, max_decoded_bytes).inflate(body, final=True), charset, max_decoded_bytes)


def decode_as(name: str, body: bytes, charset: str | None, max_bytes: int) -> Table:
    if name == "json":
        table = read_json(body, charset, max_bytes)
    elif name == "ndjson":
        table = read_json_lines(to_text(body, charset), max_bytes)
    elif name == "csv":
        table = Delimited(max_bytes).read(to_text(body, charset), final=True)
    else:
        table = (read_arrow if name == "arrow" else read_parquet)(body, max_bytes)
    table.facts["format"] = name
    return table


def can_be_cut(text: bytes) -> bool:
    """Whether the byte of a line feed ends a line. In UTF-16, it is half a character."""
    return b"\0" not in text[:_HEAD_BYTES]


class BatchDecoder:
    """Reads lines in flat memory: `max_decoded_bytes` bounds what waits to be read, not the whole upload."""

    def __init__(self, content_type: str, *, encoding: str | None = None, max_decoded_bytes: int) -> None:
        self._format, self._charset = media_format(content_type)
        if self._format not in ("csv", "ndjson"):
            raise UnknownFormatError("A streaming upload is read line by line: send text/csv or application/x-ndjson.")
        self._max_bytes = max_decoded_bytes
        self._inflater = Inflater(encoding, max_decoded_bytes)
        self._delimited = Delimited(max_decoded_bytes)
        self._pending = b""
        self._lines = self._rows = 0

    def read(self, data: bytes, *, final: bool = False) -> Table:
        """The rows that `data` completes, if any. The final table has the notes of the whole upload."""
        pending = self._pending + self._inflater.inflate(data, final=final)
        check_bytes(len(pending), self._max_bytes)
        if not self._rows and not can_be_cut(pending):
            raise DataError("A streaming upload cannot be UTF-16. Send UTF-8, or send the file whole.")
        size = len(pending) if final else pending.rfind(b"\n") + 1 or pending.rfind(b"\r", 0, -1) + 1
        text, self._pending = to_text(pending[:size], self._charset), pending[size:]
        if self._format == "csv":
            table = self._delimited.read(text, final=final)
        else:
            table = read_json_lines(text, self._max_bytes, self._lines)
            self._lines += text.count("\n")
        table.facts["format"], table.rows_before = self._format, self._rows
        self._rows += len(table)
        return table
