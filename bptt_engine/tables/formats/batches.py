"""Decode an upload that stays open, batch by batch and in flat memory."""

import re
from functools import cache

from bptt_engine.errors import DataError, UnknownFormatError
from bptt_engine.tables.formats.delimited import read_rows
from bptt_engine.tables.formats.documents import read_ndjson
from bptt_engine.tables.formats.layout import Layout, find_layout
from bptt_engine.tables.formats.transport import GZIP_MAGIC, Inflater, is_gzipped, media_format, to_text
from bptt_engine.tables.table import Table, too_large


class BatchDecoder:
    """`max_decoded_bytes` bounds what waits to be taken, not the whole upload."""

    def __init__(self, content_type: str, *, encoding: str | None = None, max_decoded_bytes: int) -> None:
        self._format, self._charset = media_format(content_type)
        if self._format not in ("csv", "ndjson"):
            raise UnknownFormatError("A streaming upload is read line by line: send text/csv or application/x-ndjson.")
        self._max_bytes = max_decoded_bytes
        self._inflater = Inflater(max_decoded_bytes) if is_gzipped(encoding, b"") else None
        self._pending = bytearray()
        self._layout: Layout | None = None
        self._next_line, self._rows = 1, 0
        self._begun = False

    def feed(self, data: bytes) -> None:
        if not self._begun and data.startswith(GZIP_MAGIC):
            self._inflater = Inflater(self._max_bytes)
        self._begun |= bool(data)
        self._pending += self._inflater.inflate(data, len(self._pending)) if self._inflater else data
        if len(self._pending) > self._max_bytes:
            raise too_large(self._max_bytes)

    def take(self, final: bool = False) -> Table | None:
        """The rows that are complete so far, or with `final` all that are left; None if there are none."""
        if final and self._inflater and self._begun:
            self._inflater.finish()
        if self._next_line == 1 and b"\0" in self._pending[:64]:
            raise DataError("A streaming upload cannot be UTF-16. Send UTF-8, or send the file whole.")
        size = len(self._pending) if final else self._complete_size()
        if not size:
            return None
        text = to_text(bytes(self._pending[:size]), self._charset)
        if self._format == "ndjson":
            table = read_ndjson(text, self._max_bytes, self._next_line)
        elif self._layout is not None:
            table = read_rows(text, self._layout, self._next_line, self._max_bytes)
        else:
            layout = find_layout(text)
            table = read_rows(text[layout.skipped_characters :], layout, layout.skipped_lines + 1, self._max_bytes)
            # Until a value is in sight, what looks like a header and a row may be a title and a header.
            if not final and len(table) < (1 if layout.valued else 3):
                return None
            self._layout = layout
        self._next_line += text.count("\n") or text.count("\r")
        del self._pending[:size]
        table.notes["format"], table.rows_before = self._format, self._rows
        self._rows += len(table)
        return table if len(table) else None

    def _complete_size(self) -> int:
        """Up to the last line end that is not inside quotes."""
        pending = self._pending
        size = pending.rfind(b"\n") + 1 or pending.rfind(b"\r", 0, -1) + 1
        if self._format != "csv" or pending.find(b'"', 0, size) < 0:
            return size
        rows = _whole_rows(self._layout.separator if self._layout else ",;\t|").match(pending, 0, size)
        return rows.end() if rows else 0


@cache
def _whole_rows(separators: str) -> re.Pattern[bytes]:
    """Only a quote that begins a cell opens anything; one in the middle, as in 5" nail, does not."""
    separators = re.escape(separators)
    cell = rf' *+(?:"(?:[^"]++|"")*+"|(?!"))[^{separators}\r\n]*+'
    return re.compile(rf"(?:{cell}(?:[{separators}]{cell})*+(?:\r\n?+|\n))*+".encode())
