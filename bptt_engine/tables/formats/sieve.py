"""Tell the data under a header from blank rows, comments and totals, and keep count of what is skipped."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.formats.outline import DATE, RULE, VALUE, Outline, Row, is_word, two_tables
from bptt_engine.tables.table import Column, Table
from bptt_engine.tables.words import shown

COMMENT = re.compile(r"#(?![A-Z/0]{3,}[!?]?(?:\W|$))|//|```")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean|min(imum)?|max(imum)?)[ :]*", re.IGNORECASE)
_VALUE_OR_GAP, _ANYTHING = re.compile(f"{VALUE.pattern}|^(?:NA|NaN|null)$"), re.compile(r"^[\s\S]")
_LISTED_RUNS = 20


class Sieve:
    """A row is data if its leading cell is a value. The others are looked at one by one, in order."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.lead = outline.valued[0] if outline.valued else 0
        self.sure = DATE if outline.is_dated else _VALUE_OR_GAP if outline.valued else _ANYTHING
        self._skipped: dict[str, list[range]] = {}
        self._last_skipped = 0
        self._foot: Row | None = None
        header = next((row for row in outline.above if row.cells is outline.header), None)
        self._skip("Above the table", range(1, header.line if header else outline.first_line))
        self._skip("Under the header", range(header.next_line if header else outline.first_line, outline.first_line))

    def sift(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The rows of data, each with a cell for every column."""
        width, lead, is_sure = len(self.outline.names), self.lead, self.sure.match
        for row in rows:
            cells = row.cells
            if (lead < len(cells) <= width and is_sure(str(cells[lead]))) or self._keeps(row):
                if len(cells) != width:
                    row.cells = cells[:width] + [""] * (width - len(cells))
                yield row

    def sift_columns(self, columns: list[pl.Series], lines: np.ndarray) -> tuple[list[Column], np.ndarray]:
        sure = columns[self.lead].str.contains(self.sure.pattern)
        if sure.all(ignore_nulls=False):
            return list(columns), lines
        frame = pl.DataFrame(columns)
        if self.outline.valued[1:] and not self.outline.is_dated:
            others = pl.any_horizontal(pl.nth(self.outline.valued[1:]).str.contains(VALUE.pattern))
            sure = frame.select(pl.lit(sure).fill_null(others)).to_series()
        doubtful = np.flatnonzero(~(kept := sure.fill_null(False).to_numpy(writable=True)))
        for row, line, cells in zip(doubtful, lines[doubtful].tolist(), frame[doubtful].iter_rows(), strict=True):
            kept[row] = self._keeps(Row(line, line + 1, [] if cells == (None,) else list(cells)))
        return list(frame.filter(kept)), lines[kept]

    def _keeps(self, row: Row) -> bool:
        row = row.as_text()
        if reason := self._why_no_data(row):
            self._skip(reason, range(row.line, row.next_line))
            return False
        outline, extra = self.outline, "".join(row.cells[len(self.outline.names) :])
        if self._last_skipped == row.line - 1 and (extra or outline.valued[1:]) and row.is_heading(outline.valued):
            raise two_tables(row.line)
        if extra:
            raise two_tables(self._foot.line) if self._foot else _too_many_cells(row.line, extra)
        return True

    def _why_no_data(self, row: Row) -> str | None:
        outline, cells = self.outline, row.cells
        filled, width = [cell for cell in cells if cell], len(outline.names)
        if not filled:
            return None if cells and width == 1 else "Blank"  # In one column, "" is a missing value.
        if not outline.valued:
            return None
        if RULE.fullmatch("".join(cells)) and max(map(len, cells)) > 2:
            return "A rule"
        if cells[: len(outline.header)] == outline.header != [] or any(cells == above.cells for above in outline.above):
            return "The header again"
        if COMMENT.match(cells[0]) and (0 in outline.valued or cells[0].startswith("# ") or len(cells) < width):
            return "A comment"
        could_be_event = not outline.is_dated and not is_word(row.cell(self.lead)) and len(cells) == width
        if could_be_event or width == 1 or not outline.header:
            return None
        set_apart = self._last_skipped == row.line - 1
        is_total = any(map(_TOTAL.fullmatch, filled[:2])) and not VALUE.match(row.cell(self.lead))
        is_remark = not self.sure.match(filled[0]) and re.search(r"[^\W\d][ :]| [^\W\d]", filled[0])
        if (is_total and len(filled) > 1) or (is_remark and (set_apart or (len(filled) == 1 and outline.is_dated))):
            self._foot = self._foot or row
            return "A total or a note at the foot"
        return None

    def _skip(self, reason: str, lines: range) -> None:
        if lines:
            runs = self._skipped.setdefault(reason, [])
            if runs and runs[-1].stop == lines.start:
                lines = range(runs.pop().start, lines.stop)
            runs[_LISTED_RUNS:] = []
            runs.append(lines)
            self._last_skipped = lines[-1]

    def table(self, columns: list[Column], lines: np.ndarray, max_bytes: int, *, final: bool) -> Table:
        """The rows that were kept. The final table has the notes of all."""
        outline = self.outline
        if self._foot and len(lines) and lines[-1] > self._foot.line:
            raise DataError(
                f"Line {self._foot.line} has {shown(next(filter(None, self._foot.cells)))} and no event, and more rows "
                "follow. Remove it or, if the body has several tables, send each by itself."
            )
        table = Table(dict(zip(outline.names, columns, strict=True)), len(lines), max_bytes, lines)
        table.preamble = "\n".join(" ".join(row.cells) for row in outline.above if row.cells is not outline.header)
        for position, name in enumerate(outline.names if outline.header not in ([], outline.names) else []):
            if not "".join(outline.header[position : position + 1]):
                filled = (text := table.text(name)).str.contains(r"\S").arg_true()
                if not len(filled):
                    del table.columns[name]
                elif position >= len(outline.header):
                    raise _too_many_cells(lines[filled[0]], text[filled[0]])
        listed = sorted(islice(chain.from_iterable(chain.from_iterable(self._skipped.values())), _LISTED_RUNS))
        table.facts = {"lines_above_rows": outline.first_line - 1} | ({"skipped_lines": listed} if listed else {})
        if final:
            table.notes = [_note(reason, runs) for reason, runs in self._skipped.items()]
            table.fit = _without_total if outline.header and self.lead and not outline.is_dated else None
        return table


def _note(reason: str, runs: list[range]) -> str:
    spans = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs]
    if len(spans) > _LISTED_RUNS:
        spans[-1] = f"and more up to {runs[-1][-1]}"
    return f"Skipped line{'s' if runs[1:] or runs[0][1:] else ''} {', '.join(spans)}: {reason.lower()}."


def _too_many_cells(line: int, extra: str) -> DataError:
    return DataError(
        f"Line {line} has more cells than the header has names: {shown(extra)} is left over. "
        "Name every column, and quote values that contain the separator."
    )


def _without_total(table: Table, spec: ModelSpec) -> Table:
    """Without dates, only the model shows whether a last row called Total is one, or is a stream or a category."""
    name = next(iter(table.columns))
    read = {table.find(other) for other in [spec.stream_column, *spec.columns]}
    if len(table) < 3 or table.lines is None or name in read or not _TOTAL.fullmatch(str(table.columns[name][-1])):
        return table
    if (table.text(name) == table.text(name)[-1]).sum() > 1:
        return table
    table.notes = [*table.notes, _note("A total", [range(table.lines[-1], table.lines[-1] + 1)])]
    return table.rows(0, len(table) - 1)
