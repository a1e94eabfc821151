"""Read a file of any format and size, for the commands."""

import csv
import io
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from python_calamine import CalamineError, CalamineWorkbook

from bptt_engine.errors import DataError, TooLargeError
from bptt_engine.tables.formats.batches import BatchDecoder
from bptt_engine.tables.formats.bodies import decode_as
from bptt_engine.tables.formats.delimited import read_delimited
from bptt_engine.tables.formats.documents import looks_like_json
from bptt_engine.tables.formats.transport import GZIP_MAGIC, Inflater
from bptt_engine.tables.table import CELL_BYTES, Table, spelled

BLOCK_BYTES = 16 * 2**20
MAX_EXPANSION = 500
"""How many times its own size a compressed file may hold, beyond the first `_ALWAYS_ALLOWED_BYTES`."""
_ALWAYS_ALLOWED_BYTES = 1 << 30
_READ_BYTES = 1 << 16
_ZIP_MAGIC, _OLD_WORKBOOK_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_ARROW_MAGICS = (b"ARROW1\0", b"\xff\xff\xff\xff")
_BINARY_MAGICS = (_ZIP_MAGIC, _OLD_WORKBOOK_MAGIC, b"PAR1", *_ARROW_MAGICS)
_OBJECT_LINES = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{.*\}\s*\n\s*\{")


def read_file(path: Path | BinaryIO) -> Table:
    """The whole file at once. The content shows the format, so standard input and misnamed files read alike."""
    with _opened(path) as (blocks, max_bytes):
        return _read_whole(b"".join(blocks), max_bytes)


def read_blocks(path: Path | BinaryIO) -> Iterator[Table]:
    """The file as one or more tables. Decoding takes many times a table's size, so a large one comes in blocks."""
    with _opened(path) as (blocks, max_bytes):
        first = next(blocks)
        if len(first) >= BLOCK_BYTES and (content_type := _line_format(first)):
            decoder = BatchDecoder(content_type, max_decoded_bytes=max_bytes)
            for block in chain([first], blocks):
                decoder.feed(block)
                if table := decoder.take(final=len(block) < BLOCK_BYTES):
                    yield table
            return
        table = _read_whole(b"".join([first, *blocks]), max_bytes)
    if table.notes["format"] not in ("arrow", "parquet") or not len(table):
        yield table
        return
    step = max(1, BLOCK_BYTES // (CELL_BYTES * max(1, len(table.columns))))
    for start in range(0, len(table), step):
        columns = {name: cells[start : start + step] for name, cells in table.columns.items()}
        yield replace(table, columns=columns, height=min(step, len(table) - start), rows_before=start)


@contextmanager
def _opened(path: Path | BinaryIO) -> Iterator[tuple[Iterator[bytes], int]]:
    """A file's unzipped bytes, and the most that they may grow to."""
    try:
        with path.open("rb") if isinstance(path, Path) else nullcontext(path) as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read())
            max_bytes = _ALWAYS_ALLOWED_BYTES + MAX_EXPANSION * file.seek(0, io.SEEK_END)
            file.seek(0)
            yield _unzipped(file, max_bytes), max_bytes
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    except TooLargeError as error:
        if "max_decoded_bytes" not in str(error):
            raise
        raise TooLargeError(f"The file holds over {MAX_EXPANSION} times its size. Unpack or split it first.") from None


def _unzipped(file: BinaryIO, max_bytes: int) -> Iterator[bytes]:
    """Blocks of `BLOCK_BYTES`, and then a shorter one."""
    data, held, total = file.read(_READ_BYTES), bytearray(), 0
    inflater = Inflater(max_bytes) if data.startswith(GZIP_MAGIC) else None
    while data:
        data = inflater.inflate(data, total) if inflater else data
        held += data
        total += len(data)
        while len(held) >= BLOCK_BYTES:
            yield bytes(held[:BLOCK_BYTES])
            del held[:BLOCK_BYTES]
        data = file.read(_READ_BYTES)
    if inflater:
        inflater.finish()
    yield bytes(held)


def _line_format(start: bytes) -> str | None:
    """The media type of text that has a row on each line. UTF-16, which shows in its zeros, cannot be cut there."""
    if start.startswith(_BINARY_MAGICS) or b"\0" in start[:64]:
        return None
    if looks_like_json(start):
        return "application/x-ndjson" if _OBJECT_LINES.match(start) else None
    return "text/csv"


def _read_whole(body: bytes, max_bytes: int) -> Table:
    if body.startswith((_ZIP_MAGIC, _OLD_WORKBOOK_MAGIC)):
        return _read_workbook(body, max_bytes)
    return decode_as(_format_of(body), body, None, max_bytes)


def _format_of(body: bytes) -> str:
    if body.startswith(b"PAR1") and body.endswith(b"PAR1"):
        return "parquet"
    if body.startswith(_ARROW_MAGICS):
        return "arrow"
    return "json" if looks_like_json(body) else "csv"


def _read_workbook(body: bytes, max_bytes: int) -> Table:
    """The first sheet that is not just a cover, read as the CSV that it would be saved as."""
    try:
        if (
            body.startswith(_ZIP_MAGIC)
            and sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(body)).infolist()) > max_bytes
        ):
            raise TooLargeError(f"The workbook holds over {MAX_EXPANSION} times its size. Save the sheet as CSV.")
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(body))
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names]
        tallest = max(sheet.height for sheet in sheets)
        sheet = next(sheet for sheet in sheets if 2 * sheet.height >= tallest)
        rows = sheet.to_python(skip_empty_area=False)
    except (CalamineError, zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise DataError(f"The file is not a readable workbook ({error}). Unzip it, or save it as CSV.") from None
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(
        list(map(_cell_text, row)) if any(cell != "" for cell in row) else [] for row in rows
    )
    table = read_delimited(text.getvalue(), sys.maxsize)
    table.notes = table.notes | {"format": "workbook", "sheet": sheet.name, "separator": None}
    return table


def _cell_text(cell: object) -> str | None:
    """A fourth decimal keeps a number such as 1.234 from being taken for thousands."""
    text = spelled(cell)
    return f"{text}0" if isinstance(cell, float) and text and text[-4:-3] == "." and "e" not in text else text
