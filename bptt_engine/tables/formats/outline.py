"""Find the table among the first rows of text or of a sheet: its header, and where its rows begin."""

import re
from collections import Counter
from itertools import pairwise, takewhile
from typing import Any

import msgspec

from bptt_engine.errors import DataError
from bptt_engine.tables.numerals import MISSING_WORDS
from bptt_engine.tables.table import check_size, spelled
from bptt_engine.tables.words import shown

HEAD_LINES = 120
VALUE = re.compile(r"^\s*[-+(\u2212]?\s?(?:[A-Z]{0,2}[$€£¥₹]\s?)?-?[.,]?\d|^\s*(?:\w{2,9}\.?,? ){1,2}\d\d?,? \d\d")
"""How a number or a date begins, in the syntax that Python and polars share."""
RULE = re.compile(r"[-=_+*: ]{3,}")
DATE = re.compile(r"^\s*(?:\d{1,4}[-/.]\d\d?[-/.]\d|\d{4}[-/]\d\d?$|(?:\d\d?[-. ]+)?[A-Za-z]{3}[-.a-z, ]+\d\d)")
_PERIOD = re.compile(rf"(19|20)\d\d( |$)|\d\d?:\d\d|{DATE.pattern}")
_LETTERS = re.compile(r"[^\W\d]{3}")
_TIME_WORD = re.compile(r"time|dat[eu]|zeit|^(day|month|year)$", re.IGNORECASE)
_UNIT = re.compile(r"[(\[].*[)\]]|units?|utc|[%°$€].{0,2}|[kmg]?(?:wh?|v|a|g|m|pa|hz)|m/s|-|", re.IGNORECASE)
_SAMPLE_ROWS = 24
_FEW_ROWS = 3


class Row(msgspec.Struct):
    line: int
    next_line: int
    cells: list[Any]

    def as_text(self) -> "Row":
        cells = [cell.strip() if type(cell) is str else spelled(cell) or "" for cell in self.cells]
        return Row(self.line, self.next_line, cells)

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def values(self, columns: list[int]) -> int:
        return sum(bool(VALUE.match(self.cell(column))) for column in columns)

    def words(self, columns: list[int]) -> int:
        return sum(is_word(self.cell(column)) for column in columns)

    def is_heading(self, columns: list[int]) -> bool:
        """Whether it has names where these columns have values. A name may begin as a value does: `7 days`."""
        names = [cell for cell in map(self.cell, columns) if cell]
        are_names = all(is_word(name) or (_LETTERS.search(name) and not DATE.match(name)) for name in names)
        return are_names and _filled(self) > 1 and self.words(columns) > 0


class Outline(msgspec.Struct):
    header: list[str]
    """Empty if there is none."""
    names: list[str]
    above: list[Row]
    """The header and all else above the data."""
    first_line: int
    valued: list[int]
    """The columns that hold numbers or dates, with the first of dates at the front."""
    is_dated: bool


def is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_WORDS and not VALUE.match(cell) and not RULE.fullmatch(cell)


def usual_width(rows: list[Row]) -> int:
    later = rows[len(rows) // 3 :][::-1]
    if len({len(row.cells) for row in later}) == 1:
        return len(later[0].cells)
    widths = Counter(len(row.cells) for row in [row for row in later if any(map(VALUE.match, row.cells))] or later)
    return max(widths, key=lambda width: (widths[width], width == len(rows[0].cells)))


def two_tables(line: int) -> DataError:
    return DataError(f"The body has several tables: another begins at line {line}. Send each by itself.")


def find_outline(rows: list[Row], first_line: int, commented_header: list[str]) -> Outline:
    """`rows` are trimmed, and none is blank."""
    width = usual_width(rows)
    check_size(0, width, 0)
    recent = rows[len(rows) // 2 :][:_SAMPLE_ROWS]
    cells = [[row.cell(column) for row in recent] for column in range(width)]
    valued = [column for column in range(width) if _holds_values(cells[column])]
    dated = [column for column in valued if 2 * sum(map(bool, map(DATE.match, cells[column]))) >= len(recent)]
    header, above = _find_header(rows, width, valued, bool(dated))
    names = header.cells if header else commented_header if len(commented_header) == width else []
    first_line = above[-1].next_line if above else first_line
    return Outline(names, _names(names, width), above, first_line, list(dict.fromkeys(dated[:1] + valued)), bool(dated))


def _holds_values(cells: list[str]) -> bool:
    others = [cell for cell in cells if not VALUE.match(cell)]
    return len(cells) - len(others) >= max(1, sum(map(is_word, others)))


def _find_header(rows: list[Row], width: int, valued: list[int], is_dated: bool) -> tuple[Row | None, list[Row]]:
    """The header, if there is one, and the rows above the data."""
    if not valued:
        header = next((row for row in rows if len(row.cells) >= width and _filled(row) >= min(width, 2)), rows[0])
        return header, rows[: rows.index(header) + 1]

    def is_data(row: Row) -> bool:
        return bool(row.values(valued)) and not row.words(valued) and 2 * len(row.cells) > width

    top = _last_heading(rows, valued)
    start = next((index for index in range(top, len(rows)) if is_data(rows[index])), len(rows))
    if start < len(rows) - 1 and _names_columns_by_value(rows[start], rows[start + 1 :][:_SAMPLE_ROWS], valued):
        header = rows[start]
    elif any(row.words(valued) for row in rows[:start]):
        first = top if any(map(is_data, rows[:top])) else 0
        header = _best_header(rows[first:start], width, valued, is_dated) if start > 1 else rows[0]
    else:
        return None, []
    if header is not rows[0] and _is_more_than_details(rows[: rows.index(header)]):
        raise two_tables(header.line)
    position = rows.index(header) + 1
    units = takewhile(lambda row: _describes_columns(row, valued, is_dated), rows[position:start])
    return header, [*rows[:position], *units]


def _last_heading(rows: list[Row], valued: list[int]) -> int:
    """Where a header is set apart from what is above it, such as a small table of a station's position; or 0."""
    top = 0
    for index, (previous, row) in enumerate(pairwise(rows[:-1]), 1):
        new_width = len(row.cells) not in (len(previous.cells), len(rows[0].cells))
        set_apart = new_width or (row.line > previous.next_line and len(valued) > 1)
        if set_apart and row.is_heading(valued):
            is_new = all(row.cells != earlier.cells for earlier in rows[:index])
            top = index if is_new and any(2 * later.values(valued) > len(valued) for later in rows[index:]) else top
    return top


def _is_more_than_details(rows: list[Row]) -> bool:
    """Details are a few rows, or names with a mix of words and values."""
    kinds = "".join("v" if any(map(VALUE.match, row.cells)) else "w" for row in rows if _filled(row) > 1)
    return sum(bool(VALUE.match(row.cells[0])) for row in rows) > _FEW_ROWS or "w" + "v" * 2 * _FEW_ROWS in kinds


def _filled(row: Row) -> int:
    return len(row.cells) - row.cells.count("")


def _names_columns_by_value(row: Row, below: list[Row], valued: list[int]) -> bool:
    """As pandas numbers columns that have no names, and as years or dates do that run across the top."""
    if len(row.cells) > 1 and row.cells == ["", *map(str, range(len(row.cells) - 1))]:
        return True

    def periods(row: Row) -> int:
        return len({cell for cell in map(row.cell, valued) if _PERIOD.match(cell)})

    return periods(row) > max(1, len(valued) / 2) and 2 * max(map(periods, below)) < periods(row)


def _best_header(above: list[Row], width: int, valued: list[int], is_dated: bool) -> Row:
    """The row that looks most like a header, beside titles, metadata and units."""
    fitness, block = {}, 0
    for index, row in enumerate(above):
        block += bool(index) and row.line > above[index - 1].next_line
        if row.words(valued):
            names_time = _filled(row) > 1 and any(map(_TIME_WORD.search, row.cells))
            words = len({row.cell(column) for column in valued if is_word(row.cell(column))})
            has_units = any(_UNIT.fullmatch(cell) for cell in row.cells if cell)
            fitness[index] = (_filled(row) >= max(2, width - 1), words + 2 * names_time, not has_units, block)
    best = [above[index] for index in fitness if fitness[index] == max(fitness.values())]
    # Without times, a row of words may be data with faulty cells. Under the first, it is refused as that.
    has_times = is_dated or any(map(_TIME_WORD.search, best[-1].cells))
    return best[-1] if has_times and len(valued) > 1 else best[0]


def _describes_columns(row: Row, valued: list[int], is_dated: bool) -> bool:
    """Units or a rule may follow the header, but a row with any value in it is data, however faulty."""
    if row.values(valued):
        return False
    units = [bool(_UNIT.fullmatch(row.cell(column))) for column in valued]
    return bool(RULE.fullmatch("".join(row.cells)) or (is_dated and valued[1:]) or (all(units) and row.words(valued)))


def _names(header: list[str], width: int) -> list[str]:
    if not header:
        return [f"column_{position + 1}" for position in range(width)]
    check_size(0, len(header), 0)
    names = [name or f"Unnamed: {position}" for position, name in enumerate(header + [""] * (width - len(header)))]
    if len(set(names)) < len(names):
        name = max(names, key=names.count)
        raise DataError(f"The header names {names.count(name)} columns {shown(name)}. Give each a name of its own.")
    return names
