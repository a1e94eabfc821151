"""Find the table in a text or a sheet: its header, and which of the rows under it are data."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import filterfalse, pairwise, takewhile
from typing import Any

import msgspec
import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.numerals import CURRENCIES, MISSING_WORDS
from bptt_engine.tables.table import Column, Table, check_size, spelled
from bptt_engine.tables.words import listed, shown

HEAD_LINES = 120
VALUE = re.compile(
    rf"^\s*[-+(\u2212]?\s?(?:(?:[A-Z]{{0,2}}[$€£¥₹]|{CURRENCIES})\s*)?[-(]?[.,]?\d"
    r"|^\s*(?:\w{2,9}\.?,? ){1,2}\d\d?,? \d\d"
)
"""How a number or a date begins, in the syntax that Python and polars share."""
COMMENT = re.compile(r"#(?![A-Z/0]{3,}[!?]?(?:\W|$))|//|```")
"""`#N/A` and `#DIV/0!` are cells."""
_DATE = re.compile(r"^\s*(?:\d{1,4}[-/.]\d\d?[-/.]\d|\d{4}[-/]\d\d?$|(?:\d\d?[-. ]+)?[A-Za-z]{3}[-.a-z, ]+\d\d)")
_PERIOD = re.compile(rf"(19|20)\d\d( |$)|\d\d?:\d\d|{_DATE.pattern}")
_VALUE_OR_GAP = re.compile(f"{VALUE.pattern}|^(?:NA|NaN|null)$")
_ANYTHING = re.compile(r"^[\s\S]")
_RULE = re.compile(r"[-=_+*: ]{3,}")
_TIME_WORD = re.compile(r"time|dat[eu]|zeit|^(day|month|year)$", re.IGNORECASE)
_UNIT = re.compile(r"[(\[].*[)\]]|units?|[%°$€].{0,2}|[kmg]?(?:wh?|v|a|g|m|pa|hz)|m/s|deg.?|-|", re.IGNORECASE)
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean|min(imum)?|max(imum)?)[ :]*", re.IGNORECASE)
_ANY_TOTAL = re.compile(rf"{_TOTAL.pattern}|\w+ totals?[ :]*", re.IGNORECASE)
"""In a row that could be an event, `Running total` is a category."""
_PHRASE = re.compile(r"[^\W\d][ :]| [^\W\d]")
_SAMPLE_ROWS = 24
_SMALL_TABLE_ROWS = 3
_LISTED_LINES = 20


class Row(msgspec.Struct):
    line: int
    next_line: int
    cells: list[Any]

    def as_text(self) -> "Row":
        cells = [cell.strip() if type(cell) is str else spelled(cell) or "" for cell in self.cells]
        return Row(self.line, self.next_line, cells)

    def at(self, columns: Iterable[int]) -> list[str]:
        return [self.cells[column] if column < len(self.cells) else "" for column in columns]

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.cells))


def usual_width(rows: list[Row]) -> int:
    """That of the later rows which hold values, since titles come first and notes hold none."""
    later = rows[len(rows) // 3 :][::-1]
    if len({len(row.cells) for row in later}) == 1:
        return len(later[0].cells)
    widths = Counter(len(row.cells) for row in [row for row in later if any(map(VALUE.match, row.cells))] or later)
    return max(widths, key=lambda width: (widths[width], width == len(rows[0].cells)))


class Layout:
    """Made from the first rows that are not blank. A later row is data if its leading column has a value."""

    def __init__(self, head: list[Row], last_comments: list[list[str]]) -> None:
        width = usual_width(head)
        check_size(0, width, 0)
        sample = [row.at(range(width)) for row in head[len(head) // 2 :][:_SAMPLE_ROWS]]
        columns = list(enumerate(zip(*sample, strict=True)))
        self.valued = [at for at, cells in columns if _count(VALUE, cells) >= max(1, len(_words(cells)))]
        """The columns that hold numbers or dates."""
        dated = [at for at in self.valued if 2 * _count(_DATE, columns[at][1]) >= len(sample)]
        self._is_dated, self._lead = bool(dated), (dated or self.valued or [0])[0]
        self._data = _DATE if dated else _VALUE_OR_GAP if self.valued else _ANYTHING

        header = self._find_header(head, width)
        top = header or next(filterfalse(self._is_title, head), head[0])
        self._above = head[: head.index(top)]
        _check_is_no_table(self._above, top)
        self.header = header.cells if header else _commented_header(last_comments, width)
        _check_not_side_by_side(self.header, head[len(self._above) + 1 :])
        self.names = _names(self.header, width)
        units = list(takewhile(self._describes_columns, head[len(self._above) + 1 :])) if header else []
        self._above += units
        self.first_line = [header, *units][-1].next_line if header else top.line

        self._skipped: dict[str, list[range]] = {}
        self._last_skipped = 0
        self._foot: Row | None = None
        self._skip("above the table", range(1, top.line))
        self._skip("under the header", range(top.next_line, self.first_line))

    def _find_header(self, head: list[Row], width: int) -> Row | None:
        if not self.valued:
            return next((row for row in head if len(row.cells) >= width and len(row.filled) >= min(width, 2)), head[0])

        def first_data(top: int) -> int:
            return next((at for at in range(top, len(head)) if self._is_all_values(head[at], width)), len(head))

        # A small table, such as a station's position, may stand above the one that is meant.
        top, start = 0, first_data(0)
        for at in range(start + 1, len(head) - 1):
            if self._begins_table(head, at) and first_data(at) < len(head):
                top, start = at, first_data(at)
        if head[start + 1 :] and self._names_by_value(head[start], head[start + 1 :][:_SAMPLE_ROWS]):
            return head[start]
        last_blank = max((below.line for row, below in pairwise(head[:start]) if below.line > row.next_line), default=0)

        def merits(row: Row) -> tuple[int, ...]:
            """A header is full, names the time, has distinct names and no units, fits, and stands by its rows."""
            names_time = len(row.filled) > 1 and any(map(_TIME_WORD.search, row.cells))
            # Without times, a row of words may be data with faulty cells. Under the first, it is refused as that.
            is_surely_no_data = len(self.valued) > 1 and (self._is_dated or names_time)
            return (
                len(row.filled) >= max(2, width - 1),
                names_time,
                len(set(_words(row.at(self.valued)))),
                not any(map(_UNIT.fullmatch, row.filled)),
                len(row.cells) <= width,
                row.line >= last_blank,
                row.line if is_surely_no_data else -row.line,
            )

        named = [row for row in head[top:start] if _words(row.at(self.valued)) and not self._is_title(row)]
        return max(named, key=merits) if named[1:] else next(iter(named), None)

    def _is_title(self, row: Row) -> bool:
        """A spreadsheet pads it to the table's width, but it would leave most columns without a name."""
        return 2 * len(row.filled) < len(self.valued) and bool(_words(row.filled))

    def _is_all_values(self, row: Row, width: int) -> bool:
        cells = row.at(self.valued)
        return bool(_count(VALUE, cells)) and not _words(cells) and 2 * len(row.cells) > width

    def _is_heading(self, row: Row) -> bool:
        """Whether it has names where the data has values. A name may begin as a value does: `7 days`."""
        cells = row.at(self.valued)
        values = [cell for cell in cells if _DATE.match(cell) or (VALUE.match(cell) and not _PHRASE.search(cell))]
        return bool(_words(cells)) and not values and len(row.filled) > 1

    def _begins_table(self, head: list[Row], at: int) -> bool:
        """With one column of values, a word after a blank line may as well be a faulty cell."""
        row, previous = head[at], head[at - 1]
        has_new_width = len(row.cells) not in (len(previous.cells), len(head[0].cells))
        is_set_apart = has_new_width or (row.line > previous.next_line and len(self.valued) > 1)
        return is_set_apart and self._is_heading(row) and all(row.cells != earlier.cells for earlier in head[:at])

    def _names_by_value(self, row: Row, below: list[Row]) -> bool:
        """As pandas numbers columns that have no names, and as years or dates do that run across the top."""
        if row.cells[1:] and row.cells == ["", *map(str, range(len(row.cells) - 1))]:
            return True
        periods = (_count(_PERIOD, set(each.at(self.valued))) for each in [row, *below])
        return (across := next(periods)) > max(1, len(self.valued) / 2) and across > 2 * max(periods)

    def _describes_columns(self, row: Row) -> bool:
        """Units, a rule or a total may follow the header. Any other row with a value in it is data, however faulty."""
        cells = row.at(self.valued)
        if not cells or _count(VALUE, cells):
            return self._is_dated and self._is_total(row)
        are_units = bool(_words(cells)) and all(map(_UNIT.fullmatch, cells))
        return are_units or (self._is_dated and len(cells) > 1) or _is_rule(row)

    def _is_total(self, row: Row) -> bool:
        is_named_so = len(row.filled) > 1 and any(map(_ANY_TOTAL.fullmatch, row.filled[:2]))
        return is_named_so and not _count(VALUE, row.at([self._lead]))

    def sift(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The rows of data, each with a cell for every column."""
        width, lead, is_data = len(self.names), self._lead, self._data.match
        for row in rows:
            cells = row.cells
            if (lead < len(cells) <= width and is_data(str(cells[lead]))) or self._keeps(row.as_text()):
                if len(cells) != width:
                    row.cells = row.at(range(width))
                yield row

    def sift_columns(self, columns: list[pl.Series], lines: np.ndarray) -> tuple[list[Column], np.ndarray]:
        """The same for rows of one width, of which only the doubtful are looked at one by one."""
        is_data = columns[self._lead].str.contains(self._data.pattern)
        if is_data.all(ignore_nulls=False):
            return list(columns), lines
        frame = pl.DataFrame(columns)
        if self.valued and not self._is_dated:
            is_data = frame.select(pl.coalesce(pl.nth(self.valued))).to_series().str.contains(self._data.pattern)
        kept = is_data.fill_null(False).to_numpy(writable=True)
        doubtful = np.flatnonzero(~kept)
        for at, line, cells in zip(doubtful, lines[doubtful].tolist(), frame[doubtful].iter_rows(), strict=True):
            kept[at] = self._keeps(Row(line, line + 1, [] if cells == (None,) else list(cells)).as_text())
        return list(frame.filter(kept)), lines[kept]

    def _keeps(self, row: Row) -> bool:
        follows_skipped = self._last_skipped == row.line - 1
        if reason := self._why_no_data(row, follows_skipped):
            self._skip(reason, range(row.line, row.next_line))
            return False
        extra = "".join(row.cells[len(self.names) :])
        if follows_skipped and (extra or self.valued[1:]) and self._is_heading(row):
            raise _several_tables(row)
        if extra:
            raise _several_tables(self._foot) if self._foot else self._too_many_cells(row.line, extra)
        return True

    def _why_no_data(self, row: Row, follows_skipped: bool) -> str | None:
        cells, filled, width = row.cells, row.filled, len(self.names)
        if not filled:
            return None if cells and width == 1 else "blank"  # In one column, "" is a missing value.
        if not self.valued:
            return None
        if _is_rule(row):
            return "a rule"
        if cells[: len(self.header)] == self.header != [] or any(cells == above.cells for above in self._above):
            return "the header again"
        if COMMENT.match(cells[0]) and (0 in self.valued or cells[0].startswith("# ") or len(cells) < width):
            return "a comment"
        could_be_event = not self._is_dated and not _words(row.at([self._lead])) and len(cells) == width
        if could_be_event or width == 1 or not self.header:
            return None
        stands_apart = follows_skipped or (len(filled) == 1 and self._is_dated)
        if self._is_total(row) or (stands_apart and _PHRASE.search(filled[0]) and not self._data.match(filled[0])):
            self._foot = self._foot or row
            return "a total or a note at the foot"
        return None

    def _skip(self, reason: str, lines: range) -> None:
        if not lines:
            return
        runs = self._skipped.setdefault(reason, [])
        if runs and runs[-1].stop == lines.start:
            lines = range(runs.pop().start, lines.stop)
        runs[_LISTED_LINES:] = [lines]
        self._last_skipped = lines[-1]

    def table(self, columns: list[Column], lines: np.ndarray, max_bytes: int, *, final: bool) -> Table:
        """The rows that were kept. The final table has the notes of all."""
        if self._foot and len(lines) and lines[-1] > self._foot.line:
            raise DataError(
                f"Line {self._foot.line} has {shown(self._foot.filled[0])} and no event, and more rows follow. "
                "Remove it or, if the body has several tables, send each by itself."
            )
        table = Table(dict(zip(self.names, columns, strict=True)), len(lines), max_bytes, lines)
        table.preamble = "\n".join(" ".join(row.cells) for row in self._above)
        if self.header not in ([], self.names):
            self._drop_blank_columns(table, lines)
        table.facts["lines_above_rows"] = self.first_line - 1
        if skipped := [line for runs in self._skipped.values() for run in runs for line in run[:_LISTED_LINES]]:
            table.facts["skipped_lines"] = sorted(skipped)[:_LISTED_LINES]
        if final:
            table.notes = [_note(reason, runs) for reason, runs in self._skipped.items()]
            table.fit = _without_total if self.header and self._lead and not self._is_dated else None
        return table

    def _drop_blank_columns(self, table: Table, lines: np.ndarray) -> None:
        for position, name in enumerate(self.names):
            if name in self.header:
                continue
            text = table.text(name)
            filled = text.str.contains(r"\S").arg_true()
            if not len(filled):
                del table.columns[name]
            elif position >= len(self.header):
                raise self._too_many_cells(lines[filled[0]], text[filled[0]])

    def _too_many_cells(self, line: int, extra: str) -> DataError:
        return DataError(
            f"Line {line} has more cells than there are columns ({listed(self.header or self.names)}): {shown(extra)} "
            "is left over. Name every column in a header, and quote values that contain the separator."
        )


def _count(pattern: re.Pattern[str], cells: Iterable[str]) -> int:
    return len(list(filter(pattern.match, cells)))


def _words(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if not (VALUE.match(cell) or cell.lower() in MISSING_WORDS or _RULE.fullmatch(cell))]


def _is_rule(row: Row) -> bool:
    return any(map(_RULE.fullmatch, row.cells)) and bool(_RULE.fullmatch("".join(row.cells)))


def _check_is_no_table(above: list[Row], header: Row) -> None:
    """Above the header may stand a small table, or details: names with a mix of words and values."""
    marks = "".join("v" if _count(VALUE, row.cells) else "w" for row in above if len(row.filled) > 1)
    has_values_under_names = "w" + "v" * 2 * _SMALL_TABLE_ROWS in marks
    if has_values_under_names or _count(VALUE, (row.cells[0] for row in above)) > _SMALL_TABLE_ROWS:
        raise _several_tables(header)


def _commented_header(comments: list[list[str]], width: int) -> list[str]:
    """The last comment, unless it gives the units of the one before. One letter may as well be a name."""
    if not comments or len(last := comments[-1]) != width or not all(last):
        return []
    has_units = any(cell[1:] and _UNIT.fullmatch(cell) for cell in last)
    are_units = has_units and len(comments[0]) == width and not any(map(_TIME_WORD.search, last))
    return comments[0] if are_units else last


def _check_not_side_by_side(header: list[str], rows: list[Row]) -> None:
    """Each has its own dates and then values. The second follows a blank column, or repeats a name as pandas does."""
    dated = {at for row in rows[:_SMALL_TABLE_ROWS] for at, cell in enumerate(row.cells) if _DATE.match(cell)}
    for left, right in pairwise(at for at in sorted(dated) if any(header[at + 1 : at + 2])):
        is_set_apart = "" in header[left + 1 : right] or header[right].removesuffix(".1") == header[left]
        if is_set_apart and any(row.at([left]) != row.at([right]) for row in rows):
            raise DataError(
                f"The body has several tables side by side: another begins at column {shown(header[right])}, with "
                "dates of its own. Send each by itself."
            )


def _names(header: list[str], width: int) -> list[str]:
    if not header:
        return [f"column_{position + 1}" for position in range(width)]
    check_size(0, len(header), 0)
    names = [name or f"Unnamed: {position}" for position, name in enumerate(header + [""] * (width - len(header)))]
    if len(set(names)) < len(names):
        name = max(names, key=names.count)
        raise DataError(f"The header names {names.count(name)} columns {shown(name)}. Give each a name of its own.")
    return names


def _without_total(table: Table, spec: ModelSpec) -> Table:
    """Without dates, only the model shows whether a last row called Total is one, or is a stream or a category."""
    name = next(iter(table.columns))
    if len(table) < 3 or table.lines is None or not _TOTAL.fullmatch(str(table.columns[name][-1])):
        return table
    labels = table.text(name)
    if name in map(table.find, [spec.stream_column, *spec.columns]) or (labels == labels[-1]).sum() > 1:
        return table
    table.notes = [*table.notes, f"Skipped line {table.lines[-1]}: a total."]
    return table.rows(0, len(table) - 1)


def _note(reason: str, runs: list[range]) -> str:
    spans = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs]
    if len(spans) > _LISTED_LINES:
        spans[-1] = f"and more up to {runs[-1][-1]}"
    return f"Skipped line{'s' if runs[1:] or runs[0][1:] else ''} {', '.join(spans)}: {reason}."


def _several_tables(heading: Row) -> DataError:
    return DataError(f"The body has several tables: another begins at line {heading.line}. Send each by itself.")
