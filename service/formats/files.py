"""Read a file of any format and size, for the commands."""

import csv
import io
import sys
import zipfile
from pathlib import Path
from typing import BinaryIO

from python_calamine import CalamineError, CalamineWorkbook

from bptt_engine.data.errors import DataError, TooLargeError
from bptt_engine.data.reading.table import Table, spelled
from service.formats.bodies import decode_as
from service.formats.delimited import read_delimited
from service.formats.documents import looks_like_json
from service.formats.transport import GZIP_MAGIC, inflated

MAX_EXPANSION = 500
"""How many times its own size a compressed file may hold, beyond the first `_ALWAYS_ALLOWED_BYTES`."""
_ALWAYS_ALLOWED_BYTES = 1 << 30
_ZIP_MAGIC, _OLD_WORKBOOK_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def read_file(path: Path | BinaryIO) -> Table:
    """The content shows the format, so standard input and misnamed files read alike."""
    try:
        body = Path(path).read_bytes() if isinstance(path, Path | str) else path.read()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    max_bytes = _ALWAYS_ALLOWED_BYTES + MAX_EXPANSION * len(body)
    try:
        if body.startswith(GZIP_MAGIC):
            body = inflated(body, max_bytes)
        if body.startswith((_ZIP_MAGIC, _OLD_WORKBOOK_MAGIC)):
            return _read_workbook(body, max_bytes)
        return decode_as(_format_of(body), body, None, max_bytes)
    except TooLargeError as error:
        if "max_decoded_bytes" not in str(error):
            raise
        raise TooLargeError(f"The file holds over {MAX_EXPANSION} times its size. Unpack or split it first.") from None


def _format_of(body: bytes) -> str:
    if body.startswith(b"PAR1") and body.endswith(b"PAR1"):
        return "parquet"
    if body.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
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
