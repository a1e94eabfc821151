"""Read a file of any format and size. Its content shows the format, so that pipes and misnamed files read alike."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from bptt_engine.errors import DataError, TooLargeError
from bptt_engine.tables.formats.bodies import BatchDecoder, can_be_cut, decode_as
from bptt_engine.tables.formats.documents import END_OF_ROW, JSON_START
from bptt_engine.tables.formats.layout import HEAD_LINES, Layout, Row
from bptt_engine.tables.formats.transport import Inflater
from bptt_engine.tables.table import CELL_BYTES, Column, DecodedSizeError, Table, check_bytes
from bptt_engine.tables.words import listed, shown

BLOCK_BYTES = 16 * 2**20
MAX_EXPANSION = 500
"""How many times its own size a compressed file may hold, beyond the first `_ALWAYS_ALLOWED_BYTES`."""
_ALWAYS_ALLOWED_BYTES = 1 << 30
_READ_BYTES = 1 << 16
_ZIP_MAGIC = b"PK\x03\x04"
_MAGICS = {
    "workbook": (_ZIP_MAGIC, b"\xd0\xcf\x11\xe0"),
    "parquet": (b"PAR1\x15",),
    "arrow": (b"ARROW1\0", b"\xff\xff\xff\xff"),
}


def read_file(path: Path | BinaryIO) -> Table:
    """The whole file at once."""
    with _opened(path) as (blocks, max_bytes):
        return _read_whole(b"".join(blocks), max_bytes)


def read_blocks(path: Path | BinaryIO) -> Iterator[Table]:
    """The file as one or more tables. Decoding takes many times a table's size, so a large one comes in blocks."""
    with _opened(path) as (blocks, max_bytes):
        first = next(blocks)
        if len(first) >= BLOCK_BYTES and (name := _format_of(first)) in ("csv", "ndjson") and can_be_cut(first):
            decoder = BatchDecoder(f"application/{name}", max_decoded_bytes=max_bytes)
            yield from _with_rows(
                decoder.read(block, final=len(block) < BLOCK_BYTES) for block in chain([first], blocks)
            )
            return
        whole = _read_whole(b"".join([first, *blocks]), max_bytes)
    if whole.facts["format"] not in ("arrow", "parquet") or not whole:
        yield whole
        return
    step = BLOCK_BYTES // (CELL_BYTES * max(1, len(whole.columns)))
    yield from (whole.rows(start, start + step) for start in range(0, len(whole), step))


def _with_rows(tables: Iterator[Table]) -> Iterator[Table]:
    """The last table has the notes, and may have no rows."""
    held = next(tables)
    for table in tables:
        if held and table:
            yield held
        held = table or replace(held, notes=table.notes)
    yield held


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
        raise DataError(f"The file {shown(str(path))} cannot be read: {error.strerror}.") from None
    except DecodedSizeError:
        raise TooLargeError(f"The file holds over {MAX_EXPANSION} times its size. Unpack or split it first.") from None


def _unzipped(file: BinaryIO, max_bytes: int) -> Iterator[bytes]:
    """Blocks of `BLOCK_BYTES`, and then a shorter one."""
    inflater, held, total = Inflater(None, max_bytes), bytearray(), 0
    while data := file.read(_READ_BYTES):
        held += inflater.inflate(data, final=False)
        check_bytes(total + len(held), max_bytes)
        while len(held) >= BLOCK_BYTES:
            yield bytes(held[:BLOCK_BYTES])
            del held[:BLOCK_BYTES]
            total += BLOCK_BYTES
    yield bytes(held) + inflater.inflate(b"", final=True)


def _format_of(body: bytes) -> str:
    if binary := next((name for name, magics in _MAGICS.items() if body.startswith(magics)), None):
        return binary
    # Only punctuation matters here, which is the same in every encoding but for the zeros of UTF-16.
    start = body[:_READ_BYTES].decode("ascii", "ignore").replace("\0", "")
    return "csv" if not JSON_START.match(start) else "ndjson" if END_OF_ROW.search(start) else "json"


def _read_whole(body: bytes, max_bytes: int) -> Table:
    name = _format_of(body)
    return _read_workbook(body, max_bytes) if name == "workbook" else decode_as(name, body, None, max_bytes)


def _read_workbook(body: bytes, max_bytes: int) -> Table:
    """The first visible sheet that is not just a cover. Its cells keep their types."""
    try:
        if body.startswith(_ZIP_MAGIC):
            check_bytes(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(body)).infolist()), max_bytes)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(body))
        visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in visible]
        tallest = max(sheet.height for sheet in sheets)
        sheet = next(sheet for sheet in sheets if 2 * sheet.height >= tallest)
        rows = [Row(line, line + 1, cells) for line, cells in enumerate(sheet.to_python(skip_empty_area=False), 1)]
    except (CalamineError, zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise DataError(f"The file is not a readable workbook ({error}). Unzip it, or save it as CSV.") from None
    rows = [row if any(cell != "" for cell in row.cells) else Row(row.line, row.next_line, []) for row in rows]
    if not (head := [row for row in map(Row.as_text, rows[:HEAD_LINES]) if any(row.cells)]):
        return Table({}, 0, facts={"format": "workbook"})
    layout = Layout(head, [])
    rows = list(layout.sift(rows[layout.first_line - 1 :]))
    columns: list[Column] = [
        [None if row.cells[at] == "" else row.cells[at] for row in rows] for at in range(len(layout.names))
    ]
    table = layout.table(columns, np.array([row.line for row in rows]), max_bytes, final=True)
    table.facts |= {"format": "workbook", "sheet": sheet.name}
    if others := [other.name for other in sheets if other is not sheet and other.height]:
        table.notes.append(f"Read sheet {shown(sheet.name)}, and skipped {listed(others)}.")
    return table
