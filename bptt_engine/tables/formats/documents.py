"""JSON and NDJSON. The parser takes NaN, as Python and pandas write it, and bounds nesting."""

import contextlib
import re
from typing import Any

from pydantic_core import from_json

from bptt_engine.errors import DataError
from bptt_engine.tables.formats.transport import to_text
from bptt_engine.tables.table import Table, as_frame, shown, too_large

# Parsed values are Python objects, several times the size of their text.
_VALUE_BYTES, _CONTAINER_BYTES = 8, 64
_JSON_START = re.compile(rb'\s*+(?:(?://|#|```).*+\s*+)*+(?:\{\s*["}]|\[\s*(?:[\[{\]]|[-\d.]+\s*,))')


def looks_like_json(body: bytes) -> bool:
    """Valid or not, and in any encoding: read as CSV, its lines would pass for categories."""
    return bool(_JSON_START.match(body[:4096].translate(None, b"\0\xef\xbb\xbf\xfe\xff")))


def read_json(body: bytes, charset: str | None, max_bytes: int) -> Table:
    _check_growth(body, max_bytes)
    try:
        document = from_json(body, cache_strings="keys")
    except ValueError:
        text = to_text(body, charset)
        try:
            document = from_json(text, cache_strings="keys")
        except ValueError as error:
            with contextlib.suppress(DataError):
                return read_ndjson(text, max_bytes)
            raise DataError(f"The body is not valid JSON: {error}. Correct it, or check the Content-Type.") from None
    return as_frame(_unwrapped(document), max_bytes)


def read_ndjson(text: str, max_bytes: int, first_line: int = 1) -> Table:
    body = text.encode(errors="replace")
    joined = b"[" + b",".join(filter(None, map(bytes.strip, body.splitlines()))) + b"]"
    _check_growth(joined, max_bytes)
    try:
        rows = from_json(joined, cache_strings="keys")
    except ValueError:
        with contextlib.suppress(ValueError):
            return as_frame(_unwrapped(from_json(body)), max_bytes)
        raise _broken_line(body, first_line) from None
    return as_frame(rows[0] if len(rows) == 1 and isinstance(rows[0], list) else rows, max_bytes)


def _broken_line(body: bytes, first_line: int) -> DataError:
    for number, line in enumerate(body.splitlines(), first_line):
        try:
            from_json(line.strip() or b"{}")
        except ValueError as error:
            fault = str(error).replace("line 1 ", "")
            return DataError(f"Line {number} is not valid JSON: {fault}. Write one whole object on each line.")
    return DataError("The lines are nested too deeply. Write one flat object on each line.")


def _check_growth(body: bytes, max_bytes: int) -> None:
    if len(body) * _CONTAINER_BYTES > max_bytes:
        size = body.count(b",") * _VALUE_BYTES + (body.count(b"{") + body.count(b"[")) * _CONTAINER_BYTES
        if size > max_bytes:
            raise too_large(max_bytes)


def _unwrapped(document: Any) -> Any:
    """The rows of an envelope such as {"events": [...]}."""
    for key, cells in document.items() if type(document) is dict else ():
        if type(cells) is list and cells and type(cells[0]) in (dict, list):
            if len(document) == 1:
                return cells
            # Beside other columns it is one more, which is ignored; beside single values it would hide the data.
            if sum(type(other) is list and len(other) == len(cells) for other in document.values()) == 1:
                raise DataError(
                    f"The body nests its rows under {shown(key)}, beside other fields. Send the rows alone, as in "
                    '[{"value": 1.5}], or columns such as {"value": [1.5, 2.5]}.'
                )
            if key == "data" and "columns" in document:
                raise DataError("The body is in pandas' 'split' layout. Write it with orient='records'.")
    return document
