"""CSV and its relatives. Every cell stays text here; what it means is decided with the model's spec."""

import csv
import re
from array import array
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from operator import and_

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from bptt_engine.errors import DataError
from bptt_engine.tables.formats.layout import LINE, VALUE, Layout, find_layout
from bptt_engine.tables.table import Column, Table, check_size, shown

_TOTAL = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|average|mean", re.IGNORECASE)
_VALUE = re.compile(VALUE)
_FOOTER_ROWS = 12
_FEW_CHARACTERS = 4096
_BATCH_CELLS = 1 << 17


def read_delimited(text: str, max_bytes: int) -> Table:
    layout = find_layout(text)
    return read_rows(text[layout.skipped_characters :], layout, layout.skipped_lines + 1, max_bytes)


def read_rows(text: str, layout: Layout, first_line: int, max_bytes: int) -> Table:
    """The rows under a header that is already known."""
    if not layout.names:
        return Table({}, 0)
    if len(text) * len(layout.names) * 8 > max_bytes:
        check_size(max(text.count("\n"), text.count("\r")), len(layout.names), max_bytes)
    notes: dict[str, object] = {"separator": layout.separator, "lines_above_rows": layout.skipped_lines}
    if len(text) <= _FEW_CHARACTERS and (rows := _plain_rows(text, layout)):
        cells: dict[str, Column] = dict(zip(layout.names, map(list, zip(*rows, strict=True)), strict=True))
        return Table(cells, len(rows), max_bytes, layout.separator, np.arange(len(rows)) + first_line, notes)
    columns, lines = _regular_rows(text, layout) or _irregular_rows(text, layout, first_line)
    if len(dropped := _rows_without_data(columns, layout)):
        kept = np.ones(len(lines), bool)
        kept[dropped] = False
        notes["skipped_lines"] = (lines[dropped[:20]] + first_line).tolist()
        columns, lines = [column.filter(kept) for column in columns], lines[kept]
    table = Table({}, len(lines), max_bytes, layout.separator, lines + first_line, notes)
    for position, (name, column) in enumerate(zip(layout.names, columns, strict=True)):
        unnamed = bool(layout.header) and not "".join(layout.header[position : position + 1])
        if unnamed and not (filled := column.str.strip_chars().fill_null("") != "").any():
            continue
        if unnamed and position >= len(layout.header):
            raise _too_many_cells(first_line + lines[filled.arg_true()[0]], column.filter(filled)[0], layout)
        table.columns[name] = column
    return table


def _plain_rows(text: str, layout: Layout) -> list[list[str]] | None:
    """The cells, if there is nothing to unquote, trim or skip. For a few rows, arrays would be the main cost."""
    if not layout.valued or '"' in text or layout.separator == " " or layout.header not in ([], layout.names):
        return None
    rows = [line.removesuffix("\r").split(layout.separator) for line in text.removesuffix("\n").split("\n")]
    for cells in rows:
        if len(cells) != len(layout.names) or not _VALUE.match(cells[layout.valued[0]]):
            return None
        if not all(cell and cell.isprintable() and cell == cell.strip() for cell in cells):
            return None
    return None if _TOTAL.fullmatch(rows[-1][0].strip(" :")) else rows


def _regular_rows(text: str, layout: Layout) -> tuple[list[pl.Series], np.ndarray] | None:
    """Columns and each row's line, counted from 0, by the native parser, which takes only rows of one width."""
    if (
        layout.separator == " "
        or not layout.separator.isascii()
        or (f'{layout.separator} "' in text)
        or text.count('"') % 2
    ):
        return None
    names = [str(position) for position in range(len(layout.names))]
    try:
        arrow = pyarrow.csv.read_csv(
            pa.BufferReader(text.encode(errors="replace")),
            pyarrow.csv.ReadOptions(use_threads=False, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator, newlines_in_values='"' in text, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except ValueError:
        return None
    if '"' in text and text.count("\n") > arrow.num_rows:
        return None
    return [pl.Series(column.combine_chunks()) for column in arrow.columns], np.arange(arrow.num_rows)


def _irregular_rows(text: str, layout: Layout, first_line: int) -> tuple[list[pl.Series], np.ndarray]:
    schema = dict.fromkeys(map(str, range(len(layout.names))), pl.String)
    rows, parts, lines = _padded_rows(text, layout, first_line), [pl.DataFrame(schema=schema)], array("q")
    while batch := list(islice(rows, _BATCH_CELLS // len(schema))):
        lines.extend(line for line, _ in batch)
        parts.append(pl.DataFrame([cells for _, cells in batch], schema, orient="row"))
    return pl.concat(parts, rechunk=True).get_columns(), np.array(lines, np.int64)


def _padded_rows(text: str, layout: Layout, first_line: int) -> Iterator[tuple[int, list[str | None]]]:
    width, start, line = len(layout.names), 0, 0
    source = (match[0] for match in LINE.finditer(text + "\n\n"))
    if layout.separator == " ":
        source = (line.strip(" \r\n") for line in source)
    reader = csv.reader(source, delimiter=layout.separator, skipinitialspace=True)
    cells: list[str] = []
    try:
        for cells in reader:
            line, start = start, reader.line_num
            if len(cells) > width and (extra := "".join(cells[width:]).strip()) and not cells[0].startswith("#"):
                raise _too_many_cells(first_line + line, extra, layout)
            if cells:
                yield line, [*cells[:width], *[None] * (width - len(cells))]
    except csv.Error as error:
        raise DataError(f"Line {first_line + start} is not valid CSV ({error}). Check its quotes.") from None
    # Only an open quote can swallow the empty line that was added at the end.
    if cells:
        raise DataError(f"Line {first_line + line} opens a quote that is never closed. Close or remove it.")


def _too_many_cells(line: int, extra: str, layout: Layout) -> DataError:
    return DataError(
        f"Line {line} has more cells than the header has names: {shown(extra)} is left over. "
        f"Name every column, and quote values that contain {layout.separator!r}."
    )


def _rows_without_data(columns: list[pl.Series], layout: Layout) -> np.ndarray:
    """Blank rows, comments, rules, repeats of the header, and totals or notes at the foot."""
    if len(columns) == 1:
        blank = columns[0].is_null() | (columns[0] == "".join(layout.header)) if layout.valued else columns[0].is_null()
        comment = columns[0].str.contains(r"^\s+$|^# |^```") if layout.valued else False
        return (blank | comment).arg_true().to_numpy()
    leading = layout.valued[0] if layout.valued else 0
    doubtful = ~columns[leading].str.contains(VALUE).fill_null(False)
    last = len(doubtful) - 1
    if last > 0 and leading and _TOTAL.fullmatch((columns[0][last] or "").strip(" :")):
        doubtful[last] = not (columns[0].head(last) == columns[0][last]).any()
    if not doubtful.any():
        return np.zeros(0, np.int64)
    rows = doubtful.arg_true().to_numpy()
    cells = [column.gather(rows).fill_null("").str.strip_chars() for column in columns]
    empty = reduce(and_, (cell.str.contains(r"^(?:[-=_+]{3,})?$") for cell in cells))
    if not layout.valued:
        return rows[empty.to_numpy()]
    repeated = reduce(and_, (cell == name for cell, name in zip(cells, layout.header or layout.names, strict=False)))
    comment = cells[0].str.contains(r"^#(?:[^A-Z0-9]|[A-Z][a-z]|$)|^```")
    dropped = (empty | repeated | comment).to_numpy().copy()
    for position in range(len(rows) - 1, max(-1, len(rows) - 1 - _FOOTER_ROWS), -1):
        first, *rest = (cell[position] for cell in cells)
        is_note = leading == 0 and len(first.split()) > 1 and not any(rest)
        is_total = any(_TOTAL.fullmatch(cell.strip(" :")) for cell in (first, rest[0]))
        if rows[position] != last - (len(rows) - 1 - position) or not (dropped[position] or is_note or is_total):
            break
        dropped[position] = True
    return rows[dropped]
