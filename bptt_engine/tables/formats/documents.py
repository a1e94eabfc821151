"""JSON, as one document or as a row on each line. The parser takes NaN, as pandas writes it, and bounds nesting."""

import re
from typing import Any

from pydantic_core import from_json

from bptt_engine.errors import DataError
from bptt_engine.tables.formats.prometheus import is_prometheus_answer, read_range_answer
from bptt_engine.tables.formats.transport import to_text
from bptt_engine.tables.table import Table, check_bytes, from_columns, from_rows
from bptt_engine.tables.words import shown

JSON_START = re.compile(r'\s*+(?:(?://|#|```).*+\s*+)*+(?:\{\s*["\'}]|\[\s*(?:[\[{\]]|[-\d.]+\s*,))')
"""Valid or not: read as CSV, its lines would pass for categories."""
END_OF_ROW = re.compile(r"\}(?=[ \t]*[\r\n]\s*\{)")
"""No single document has this."""
# Parsed values are Python objects, several times the size of their text.
_VALUE_BYTES, _CONTAINER_BYTES = 8, 64
_MOST_FIELDS = 8
"""An object with more, all of them named by digits, is a series keyed by time."""


def read_json(body: bytes, charset: str | None, max_bytes: int) -> Table:
    _check_growth(body, max_bytes)
    try:
        document = from_json(body, cache_strings="keys")
    except ValueError:
        # Only what is not plain UTF-8 pays for decoding.
        if END_OF_ROW.search(text := to_text(body, charset)):
            return read_json_lines(text, max_bytes)
        document = _parse(text, 0)
    if type(document) is not dict:
        return from_rows(document, max_bytes)
    if "status" in document and is_prometheus_answer(document):
        return read_range_answer(document, max_bytes)
    # From the end, since a schema or other details come before the rows.
    for key, value in reversed(document.items()):
        if (inner := _path_to_rows(value)) is None:
            continue
        if len(document) == 1 and type(value) is list:
            return from_rows(value, max_bytes)
        # Beside other columns it is one more, which is ignored; beside single values it would hide the data.
        heights = [len(other) for other in document.values() if type(other) is list and _path_to_rows(other) is None]
        if not heights or (type(value) is list and (len(value) not in heights or "columns" in document)):
            raise DataError(
                f"The body nests its rows under {shown(key + inner)}. Send them alone and with each value named, as "
                'rows such as [{"time": 1700000000, "value": 1.5}] or as columns such as {"value": [1.5, 2.5]}.'
            )
    return from_columns(document, max_bytes)


def read_json_lines(text: str, max_bytes: int, lines_before: int = 0) -> Table:
    """Commas make a list of the rows, and leave each on its line."""
    if not text.lstrip().startswith("["):
        text = text.rstrip().replace("}\n{", "},\n{")  # The usual case, at half the pattern's cost.
        text = f"[{END_OF_ROW.sub('},', text)}]"
    _check_growth(body := text.encode(errors="replace"), max_bytes)
    return from_rows(_parse(body, lines_before), max_bytes)


def _parse(text: str | bytes, lines_before: int) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        fault = re.sub(r"(?<=at line )\d+", lambda line: str(int(line[0]) + lines_before), str(error))
        raise DataError(f"The body is not valid JSON: {fault}. Correct it, or check the Content-Type.") from None


def _check_growth(body: bytes, max_bytes: int) -> None:
    if len(body) * _CONTAINER_BYTES > max_bytes:
        containers = body.count(b"{") + body.count(b"[")
        check_bytes(body.count(b",") * _VALUE_BYTES + containers * _CONTAINER_BYTES, max_bytes)


def _path_to_rows(value: Any) -> str | None:
    """Where a field holds a table of its own, if it does: empty for itself, or such as `.result`."""
    if type(value) is not dict:
        return "" if type(value) is list and value and type(value[0]) in (dict, list) else None
    heights = [len(cells) for cells in value.values() if type(cells) is list and len(cells) > 1]
    if len(set(heights)) < len(heights) or (len(value) > _MOST_FIELDS and all(key[:1].isdigit() for key in value)):
        return ""
    return next((f".{key}{path}" for key, inner in value.items() if (path := _path_to_rows(inner)) is not None), None)
