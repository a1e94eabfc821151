"""Find the table in delimited text: its separator, its header, and where its rows begin."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from bptt_engine.errors import DataError
from bptt_engine.tables.numerals import MISSING_WORDS
from bptt_engine.tables.table import MAX_TABLE_COLUMNS, check_size, shown

LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
VALUE = r"^\s*[-+(\u2212]?\s?(?:[A-Z]{0,2}[$€£¥₹]\s?)?-?[.,]?\d|^\s*(?:\w{2,9}\.?,? ){1,2}\d\d?,? \d\d"
"""How a number or a date begins, in the syntax that Python and polars share."""
_SEPARATORS = ("\t", ";", "|", ",")
_VALUE = re.compile(VALUE)
_WORD = re.compile(r"[^\W\d_]{2}")
_COMMENT = re.compile(r"""\s*"?(?:#(?![A-Z/0]{3,}[!?]?(?:\W|$))|//|```)""")
_TIME_WORD = re.compile(r"time|dat[eu]|zeit", re.IGNORECASE)
_UNIT = re.compile(r"[(\[].*[)\]]|units?|utc|[%°$€].{0,2}|[kmg]?(?:wh?|v|a|g|m|pa|hz)|m/s|-|", re.IGNORECASE)
_SAMPLE_ROWS, _SAMPLE_LINES, _MOST_PREAMBLE_LINES = 24, 120, 5000


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    header: list[str]
    """As written, to know it where it repeats; empty if there is none."""
    valued: list[int]
    """The columns that hold numbers or dates."""
    skipped_lines: int
    skipped_characters: int


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    first_line: int
    last_line: int

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def find_layout(text: str) -> Layout:
    lines, comments = _leading_lines(text)
    separators = [separator for separator in _SEPARATORS if any(separator in line for line in lines)]
    if declared := re.match(r'"?sep=([,;:|\t])"?\W*?[\r\n]', text):
        separators, lines[0] = [declared[1]], ""
    splits = {separator: _split(lines, separator) for separator in separators or [","]}
    separator = max(splits, key=lambda separator: _agreement(splits[separator]))
    rows = splits[separator]
    if _agreement(rows) == 0 and not declared:
        spaced = _split(lines, " ")
        aligned = len({len(row.cells) for row in spaced}) == 1 and len(spaced) > 1 and len(spaced[0].cells) > 1
        if aligned and all(map(_VALUE.match, spaced[-1].cells)) and not _is_one_value(spaced[-1].cells):
            separator, rows = " ", spaced
        else:
            separator = next(unused for unused in (",", ";", "\t", "\x1f") if unused not in separators)
            rows = _split(lines, separator)
    if not rows:
        return Layout(separator, [], [], [], len(lines), len(text))

    width = _usual_width(rows)
    check_size(0, width, 0)
    recent = rows[len(rows) // 2 :]
    valued = [column for column in range(width) if _holds_values(recent, column)] if len(rows) > 1 else []
    header, first_line = _find_header(rows, width, valued)
    cells = header.cells if header else _commented_header(comments, first_line, separator, width)
    skipped = sum(len(line[0]) for line in islice(LINE.finditer(text), first_line))
    return Layout(separator, _names(cells, width), cells, valued, first_line, skipped)


def _leading_lines(text: str) -> tuple[list[str], dict[int, str]]:
    """The first lines, with those of any comment at the top blanked."""
    lines: list[str] = []
    comments, kept = {}, 0
    for match in islice(LINE.finditer(text), _MOST_PREAMBLE_LINES):
        line = match[0]
        if len(line) > 256 * MAX_TABLE_COLUMNS:
            raise DataError(f"Line {len(lines) + 1} has {len(line):,} characters, too many for a row. Check the file.")
        if _COMMENT.match(line) and (not kept or line.startswith(("# ", "```"))):
            comments[len(lines)], line = line, ""
        lines.append(line)
        if (kept := kept + bool(line.strip())) == _SAMPLE_LINES:
            break
    return lines, comments


def _split(lines: list[str], separator: str) -> list[_Row]:
    rows, start = [], 0
    reader = csv.reader((line.strip(" \r\n") for line in lines), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) or (cells == [""] and '"' in lines[start]):
                rows.append(_Row(cells, start, reader.line_num - 1))
            start = reader.line_num
    except csv.Error as error:
        raise DataError(f"Line {start + 1} is not valid CSV ({error}). Check its quotes.") from None
    return rows


def _usual_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in rows[len(rows) // 3 :][::-1])
    return max(widths, key=lambda width: (widths[width], width == len(rows[0].cells)))


def _agreement(rows: list[_Row]) -> float:
    """How well a separator makes a table: 0 if it makes none, as a decimal comma in one column does not."""
    if not rows:
        return 0
    width = _usual_width(rows)
    if width == 1:
        return 0.1 if len(rows[0].cells) > 1 and len(rows) > 1 and _VALUE.match(rows[-1].cells[0]) else 0
    first = next(row for row in rows if len(row.cells) == width)
    earlier = rows[: rows.index(first)]
    if earlier and all(len(row.cells) == 1 for row in earlier) and not any(map(_WORD.search, first.cells)):
        return 0 if all(map(_VALUE.match, first.cells)) else 0.5
    return sum(len(row.cells) == width for row in rows[len(rows) // 3 :]) / len(rows) + (not earlier) / 4


def _is_one_value(cells: list[str]) -> bool:
    return bool(re.fullmatch(r"\d{1,3}( \d{3})+([.,]\d+)?|\S+ \d\d?:\S+", " ".join(cells)))


def _cell(row: _Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_WORDS and not _VALUE.match(cell) and not re.fullmatch(r"[-=_*+ ]+", cell)


def _holds_values(rows: list[_Row], column: int) -> bool:
    cells = [_cell(row, column) for row in rows[:_SAMPLE_ROWS]]
    return sum(bool(_VALUE.match(cell)) for cell in cells) >= max(1, sum(map(_is_word, cells)))


def _count_values(row: _Row, valued: list[int]) -> int:
    return sum(bool(_VALUE.match(_cell(row, column))) for column in valued)


def _count_words(row: _Row, valued: list[int]) -> int:
    return sum(_is_word(_cell(row, column)) for column in valued)


def _find_header(rows: list[_Row], width: int, valued: list[int]) -> tuple[_Row | None, int]:
    """The header, if there is one, and the line on which the rows under it begin."""
    first = rows[0]
    if not valued:
        if len(rows) == 1 and _VALUE.match(first.cells[0]):
            return None, first.first_line
        header = next((row for row in rows if len(row.cells) >= width and row.filled >= min(width, 2)), first)
        return header, header.last_line + 1
    # pandas numbers the columns that have no names.
    if first.cells == ["", *map(str, range(width - 1))] and width > 1:
        return first, first.last_line + 1

    above = _rows_above_data(rows, width, valued)
    candidates = [row for row in above if _count_words(row, valued)]
    if not candidates:
        return None, first.first_line
    header = _lone_header(candidates) if width == 1 else max(candidates, key=lambda row: _fitness(row, width, valued))
    next_line = header.last_line + 1
    for row in above[above.index(header) + 1 :]:
        if not _describes_columns(row, valued):
            break
        next_line = row.last_line + 1
    return header, next_line


def _rows_above_data(rows: list[_Row], width: int, valued: list[int]) -> list[_Row]:
    def is_data(row: _Row) -> bool:
        return bool(_count_values(row, valued)) and not _count_words(row, valued) and 2 * len(row.cells) > width

    start = next((index for index, row in enumerate(rows) if is_data(row)), len(rows))
    # A small table of its own, such as a station's position, may stand above the real one.
    for index in range(start + 1, min(start + 12, len(rows) - 1)):
        row, previous = rows[index], rows[index - 1]
        set_apart = len(previous.cells) != width or (row.first_line > previous.last_line + 1 and len(valued) > 1)
        is_new = all(row.cells != earlier.cells for earlier in rows[:start])
        if set_apart and is_new and row.filled > 1 and _count_words(row, valued) == len(valued):
            return [row]
    return rows[:start]


def _fitness(row: _Row, width: int, valued: list[int]) -> tuple[int, bool, int]:
    """How much a row looks like the header, beside titles, metadata and units."""
    names_time = row.filled > 1 and any(map(_TIME_WORD.search, row.cells))
    words = _count_words(row, valued) + 2 * names_time + width * (row.filled >= max(2, width - 1))
    has_units = any(_UNIT.fullmatch(cell) for cell in row.cells if cell)
    # With one column of values, a later row of words may be data with a faulty cell.
    return words, not has_units, row.first_line if len(valued) > 1 else -row.first_line


def _lone_header(candidates: list[_Row]) -> _Row:
    """In one column a title looks like a header, and a header like a faulty cell; only spacing tells them apart."""
    *titles, last = candidates
    set_apart = bool(titles) and last.first_line > titles[-1].last_line + 1
    wordy = len(titles) > 1 and all(" " in title.cells[0] for title in titles)
    return last if set_apart or wordy else candidates[0]


def _describes_columns(row: _Row, valued: list[int]) -> bool:
    """Units or a rule may follow the header, but a row with any value in it is data, however faulty."""
    if _count_values(row, valued):
        return False
    if re.fullmatch(r"[-=_+]{3,}", "".join(row.cells)):
        return True
    units = all(_UNIT.fullmatch(_cell(row, column)) for column in valued)
    if len(valued) == 1:
        return units and bool(_count_words(row, valued))
    return bool(_count_words(row, valued)) or (units and not _cell(row, valued[0]))


def _commented_header(comments: dict[int, str], first_line: int, separator: str, width: int) -> list[str]:
    rows = _split([comments.get(first_line - 1, "").lstrip("#/ ")], separator)
    return rows[0].cells if rows and len(rows[0].cells) == width else []


def _names(header: list[str], width: int) -> list[str]:
    if not header:
        return [f"column_{position + 1}" for position in range(width)]
    header = header + [""] * (width - len(header))
    check_size(0, len(header), 0)
    names = [name or f"Unnamed: {position}" for position, name in enumerate(header)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DataError(f"The header names {count} columns {shown(name)}. Give each column a name of its own.")
    return names
