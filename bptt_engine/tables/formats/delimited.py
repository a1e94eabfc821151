"""CSV and its relatives. Every cell stays text here; what it means is decided with the model's spec."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from bptt_engine.errors import DataError
from bptt_engine.tables.formats.documents import JSON_START
from bptt_engine.tables.formats.layout import COMMENT, HEAD_LINES, VALUE, Layout, Row, usual_width
from bptt_engine.tables.table import CELL_BYTES, Column, Table, check_bytes, check_size

_SEPARATORS = "\t;|,"
_NO_SEPARATOR = "\x1f"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_TOP_COMMENTS = re.compile(rf'(?:[ \t]*+(?:"?(?:{COMMENT.pattern}|sep=)[^\r\n]*+)?(?:\r\n?|\n))*+')
_ONE_VALUE = re.compile(r"\d{1,3}( \d{3})+([.,]\d+)?|\S+ \d\d?:\S+")
_MARKUP_START = re.compile(r"\s*<(?:!doctype html|html|\?xml|table)[\s>]", re.IGNORECASE)
_METRIC_LINE = r"""[a-zA-Z_](?:(?:\\.|\S)*+ \w++=[-\d"tf]|[\w:]*+\{\w++=").*+\s*+"""
_METRIC_LINES = re.compile(rf"{_METRIC_LINE}(?:{_METRIC_LINE}|\Z)")
"""`cpu,host=a idle=3` or `up{job="a"} 1`. One such line above others may be a header."""
_R_ROW_NAMES = re.compile(r'".*+\n"\d++".*[ \t;,]-?\d')
"""R quotes names and the numbers of rows, but no other numbers."""
_HEAD_CHARACTERS = 1 << 20
_FEW_CHARACTERS = 4096
"""Up to here, arrays would be the main cost."""
_BATCH_CELLS = 1 << 17
_ROWS_WITHOUT_DOUBT = 3


class Delimited:
    """Reads a text in one piece or in many, each of whole lines."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._layout: Layout | None = None
        self._separator = self._comments = self._held = ""
        self._line = 1

    def read(self, text: str, *, final: bool) -> Table:
        # Each of several joined files may begin with this mark.
        text, self._held = self._held + text.replace("\N{BYTE ORDER MARK}", ""), ""
        check_bytes(len(text), self._max_bytes)
        if self._layout is None:
            text = self._begin(text, final)
        if (layout := self._layout) is None:
            self._held = text
            return Table({}, 0)
        if len(text) * len(layout.names) * CELL_BYTES > self._max_bytes:
            check_size(max(text.count("\n"), text.count("\r")), len(layout.names), self._max_bytes)
        columns, lines = self._read_even_rows(text, layout) or self._read_rows(text, layout)
        if final and self._held:
            raise DataError(f"Line {self._line} opens a quote that is never closed. Close or remove it.")
        table = layout.table(columns, lines, self._max_bytes, final=final)
        table.preamble += self._comments
        table.facts["separator"] = self._separator.replace(_NO_SEPARATOR, ",")
        return table

    def _begin(self, text: str, final: bool) -> str:
        """Find the layout, if enough of the text has come, and give what is left to read."""
        if JSON_START.match(text):
            raise DataError("The body is JSON, but its Content-Type says CSV. Send Content-Type: application/json.")
        if _MARKUP_START.match(text):
            raise DataError("The body is HTML or XML, perhaps a page to sign in. Export the table as CSV.")
        self._comments = next(_TOP_COMMENTS.finditer(text))[0]
        head = "".join(line[0] for line in islice(_LINE.finditer(text, len(self._comments)), HEAD_LINES))
        if _METRIC_LINES.match(head):
            raise DataError(
                "The body is lines of metrics, such as Influx's line protocol or a page for Prometheus. Export them "
                "as CSV, with a column for the time and one for each field."
            )
        self._separator, rows = _find_separator(head[:_HEAD_CHARACTERS], 1 + len(_LINE.findall(self._comments)))
        if not rows:
            return text
        if _R_ROW_NAMES.match(head) and len(rows[0].cells) + 1 == usual_width(rows) and rows[1].cells[-1]:
            rows[0].cells.insert(0, "")
        last_comments = re.split(r"[\r\n]+", self._comments.rstrip("#\r\n "))[-2:]
        commented = [row for line in last_comments for row in _filled_rows(line.lstrip("#/ "), self._separator, 1)]
        layout = Layout(rows, [row.cells for row in commented])
        # Until a value is in sight, what looks like a header and a row may be a title and a header.
        rows_needed = 1 if layout.valued and layout.header else _ROWS_WITHOUT_DOUBT
        if not final and sum(row.line >= layout.first_line for row in rows) < rows_needed:
            return text
        self._layout, self._line = layout, layout.first_line
        return _from_line(text, layout.first_line)

    def _read_rows(self, text: str, layout: Layout) -> tuple[list[Column], np.ndarray]:
        rows, width = layout.sift(self._split(text)), len(layout.names)
        if len(text) <= _FEW_CHARACTERS:
            few = list(rows)
            return [[row.cells[at] or None for row in few] for at in range(width)], np.array([row.line for row in few])
        schema = dict.fromkeys(map(str, range(width)), pl.String)
        parts, lines = [pl.DataFrame(schema=schema)], [np.zeros(0, np.int64)]
        while batch := list(islice(rows, _BATCH_CELLS // width)):
            parts.append(pl.DataFrame([row.cells for row in batch], schema, orient="row"))
            lines.append(np.array([row.line for row in batch]))
        return [column.replace("", None) for column in pl.concat(parts, rechunk=True)], np.concatenate(lines)

    def _split(self, text: str) -> Iterator[Row]:
        """Whole rows. One whose quote is still open is held for the next piece."""
        first_line = self._line
        for row in _split_rows(text, self._separator, first_line):
            self._line = row.next_line
            yield row
        self._held = _from_line(text, self._line - first_line + 1) if '"' in text else ""

    def _read_even_rows(self, text: str, layout: Layout) -> tuple[list[Column], np.ndarray] | None:
        """The same by Arrow's parser, which is several times as fast but takes only rows of one width and line."""
        if len(text) <= _FEW_CHARACTERS or _is_padded(text, self._separator):
            return None
        names = list(map(str, range(len(layout.names))))
        try:
            arrow = pyarrow.csv.read_csv(
                pa.BufferReader(text.encode(errors="replace")),
                pyarrow.csv.ReadOptions(use_threads=False, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator, newlines_in_values='"' in text, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.large_string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=len(names) > 1,
                ),
            )
        except ValueError:
            return None
        columns = [pl.Series(name, arrow[name].combine_chunks()) for name in names]
        if '"' in text and (text.count('"') % 2 or any(column.str.contains("[\r\n]").any() for column in columns)):
            return None
        lines = self._line + np.arange(arrow.num_rows)
        self._line += len(lines)
        return layout.sift_columns(columns, lines)


def _from_line(text: str, line: int) -> str:
    first = next(islice(_LINE.finditer(text), line - 1, None), None)
    return text[first.start() :] if first else ""


def _is_padded(text: str, separator: str) -> bool:
    return separator == " " or ('"' in text and f'{separator} "' in text)


def _split_rows(text: str, separator: str, first_line: int) -> Iterator[Row]:
    """All but a last row that leaves a quote open."""
    ran_out = False

    def lines() -> Iterator[str]:
        nonlocal ran_out
        for match in _LINE.finditer(text):
            yield match[0].strip(" \r\n") if separator == " " else match[0]
        ran_out = True

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=_is_padded(text, separator))
    line = first_line
    try:
        for cells in reader:
            if not ran_out:
                yield Row(line, line := first_line + reader.line_num, cells)
    except csv.Error as error:
        raise DataError(f"Line {line} is not valid CSV ({error}). Check its quotes.") from None


def _filled_rows(head: str, separator: str, first_line: int) -> list[Row]:
    rows = map(Row.as_text, _split_rows(head, separator, first_line))
    return [row for row in rows if any(row.cells) and not row.cells[0].startswith(("# ", "```"))]


def _find_separator(head: str, first_line: int) -> tuple[str, list[Row]]:
    """The one that gives the most rows of one width."""
    splits = {separator: _filled_rows(head, separator, first_line) for separator in _SEPARATORS if separator in head}
    shares = {separator: _share_of_table(rows, separator) for separator, rows in splits.items() if rows}
    if any(shares.values()):
        return (best := max(shares, key=shares.__getitem__)), splits[best]
    spaced = _filled_rows(head, " ", first_line) if " " in head else []
    if len(spaced) > 1 and _share_of_table(spaced, " ") > 0.5:
        cells = next(row.cells for row in reversed(spaced) if len(row.cells) == usual_width(spaced))
        are_values = sum(map(bool, map(VALUE.match, cells))) > len(cells) / 2
        if _R_ROW_NAMES.match(head) or (are_values and not _ONE_VALUE.fullmatch(" ".join(cells))):
            return " ", spaced
    return _NO_SEPARATOR, _filled_rows(head, _NO_SEPARATOR, first_line)


def _share_of_table(rows: list[Row], separator: str) -> float:
    width = usual_width(rows)
    even = [row for row in rows if len(row.cells) == width]
    under_one_name = even[0] is not rows[0] and all(len(row.cells) == 1 for row in rows[: rows.index(even[0])])
    if width == 1 or (separator == "," and under_one_name and all(map(VALUE.match, even[0].cells))):
        return 0  # The commas, if any, are within numbers.
    return len(even) / len(rows)
