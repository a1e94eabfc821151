"""Numbers as people write them: either decimal mark, grouped thousands, units, and words for a missing value."""

import contextlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.table import Column, Table
from bptt_engine.tables.words import setting, shown

MISSING_WORDS = (
    *("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "?", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "\\n"),
    *("nan", "-nan", "nat", "null", "nil", "none", "missing", "unavailable", "unknown", "undefined"),
)
TRUTH = "true/false"
SWITCHES = ("on/off", "yes/no")
"""Words for 1 and 0. In a numeric column they may as well mean that there is no reading, so they count as a unit."""
_SIGN = r"[-+]?"
_CURRENCY = r"(?:[A-Z]{0,2}\p{Sc})"
_ADORNED = (
    rf"^(?P<open>\(?)(?P<sign>{_SIGN}) ?(?P<prefix>{_CURRENCY}?) ?(?P<inner_sign>{_SIGN})"
    r"(?P<digits>[.,]?[0-9]+(?:[.,][0-9]+|[ '][0-9]{3})*[.,]?(?:[eE][-+]?[0-9]+)?)(?P<trailing_sign>-?)"
    r"(?P<suffix> ?[\p{L}\p{Sc}%°‰][\p{L}\p{Sc}%°/]{0,11}[23]?)?(?P<close>\)?)$"
)
_EITHER_WAY = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
# With each decimal mark: the other mark, which then groups thousands (or, as in India, lakhs).
_GROUPING = {".": ",", ",": "."}
_WELL_FORMED = {
    mark: rf"^(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+"
    rf"|[1-9][0-9]?(?:[{group}][0-9]{{2}})+[{group}][0-9]{{3}})"
    rf"(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?$"
    for mark, group in _GROUPING.items()
}
_NOWHERE = np.zeros(0, np.intp)


@dataclass
class Numerals:
    """What a column's cells say as numbers, before anything is refused."""

    values: np.ndarray
    """NaN where a cell is missing or unreadable."""
    unreadable: np.ndarray = field(default_factory=lambda: _NOWHERE)
    """Rows."""
    mark: str | None = None
    """The decimal mark, if the column proves it."""
    undecided: np.ndarray = field(default_factory=lambda: _NOWHERE)
    """Rows such as 1,234, given here as if the mark were decimal; as thousands they are 1,000 times as large."""
    undecided_marks: np.ndarray = field(default_factory=lambda: _NOWHERE)
    unit: str = ""
    unit_row: int = 0


def plain_numbers(column: Column) -> np.ndarray | None:
    """The column as float64, if its values are typed as numbers."""
    if isinstance(column, list):
        try:
            return np.frombuffer(array("d", column))
        except (TypeError, OverflowError):
            if set(map(type, column)) <= {float, int, bool, type(None)}:
                with contextlib.suppress(OverflowError):
                    return np.array(column, np.float64)
            return None
    if isinstance(column, np.ndarray):
        return column.astype(np.float64, copy=False)
    if isinstance(column, pl.Series) and (column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null)):
        return column.cast(pl.Float64).to_numpy()
    return None


def scan(table: Table, name: str, spec: ModelSpec, *, thorough: bool) -> Numerals:
    """Read a column by its own evidence. Unless `thorough`, skip the search for a mark where a point must be it."""
    column = table.columns[name]
    if (values := plain_numbers(column)) is not None:
        return Numerals(values)
    text = table.text(name)
    if words := [word for word in spec.missing_values if isinstance(word, str)]:
        text = _without(text, text.str.strip_chars().is_in(words))
    find_mark = thorough or _assumed_mark(table, spec.decimal_mark) != "."
    typed = [row for row, cell in enumerate(column) if type(cell) is float] if isinstance(column, list) else []
    if not typed:
        return _scan_text(text, spec, find_mark)
    found = _scan_text(text.scatter(typed, None), spec, find_mark)
    found.values = found.values.copy()
    found.values[typed] = [column[row] for row in typed]
    return found


def _without(text: pl.Series, missing: pl.Series) -> pl.Series:
    return text.set(missing.fill_null(False), None)


def _scan_text(text: pl.Series, spec: ModelSpec, find_mark: bool) -> Numerals:
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count():
        text = text.str.strip_chars()
        lower = text.str.to_lowercase()
        text = _without(text, lower.is_in(MISSING_WORDS))
        numbers = text.cast(pl.Float64, strict=False)
        if numbers.null_count() > text.null_count():
            return _scan_switch(_without(lower, text.is_null())) or _scan_adorned(text, numbers, spec)
    found = Numerals(numbers.to_numpy())
    if find_mark:
        either_way = text.str.contains(_EITHER_WAY)
        if (text.str.contains(".", literal=True) & ~either_way).any():
            found.mark = "."
        else:
            found.undecided = either_way.arg_true().to_numpy()
            found.undecided_marks = np.full(len(found.undecided), ".")
    return found


def _scan_switch(lower: pl.Series) -> Numerals | None:
    first = int(lower.is_not_null().to_numpy().argmax())
    for unit in (TRUTH, *SWITCHES):
        words = unit.split("/")
        if lower[first] in words and lower.is_in(words).all():
            return Numerals((lower == words[0]).cast(pl.Float64).to_numpy(), unit=unit, unit_row=first)
    return None


def _scan_adorned(text: pl.Series, numbers: pl.Series, spec: ModelSpec) -> Numerals:
    digits, signs, units = _dissected(text)
    fits = {mark: digits.str.contains(pattern).fill_null(False).to_numpy() for mark, pattern in _WELL_FORMED.items()}
    proofs = {mark: int((fits[mark] & ~fits[other]).sum()) for mark, other in _GROUPING.items()}
    found = Numerals(_NOWHERE, mark=max(proofs, key=proofs.__getitem__) if any(proofs.values()) else None)
    if found.mark:
        digits = digits.str.replace_all(_GROUPING[found.mark], "", literal=True)
    else:
        found.undecided = digits.str.contains(_EITHER_WAY).arg_true().to_numpy()
        found.undecided_marks = digits.gather(found.undecided).str.slice(-4, 1).to_numpy()
    magnitudes = digits.str.replace_many([" ", "'", ","], ["", "", "."]).cast(pl.Float64, strict=False)
    readable = fits[found.mark or "."]
    if len(bearing := np.flatnonzero(readable & (units != "").fill_null(False).to_numpy())):
        # A letter after one number in many is a slip of the hand, not a unit.
        unit = units[int(bearing[0])]
        if 2 * len(bearing) > np.count_nonzero(readable) or unit in spec.units.values():
            found.unit_row, found.unit = int(bearing[0]), unit
        readable = readable & units.is_in(["", found.unit]).fill_null(False).to_numpy()
    infinite = numbers.is_infinite().fill_null(False).to_numpy()
    found.values = np.where(infinite, np.inf, np.where(readable, (magnitudes * signs).to_numpy(), np.nan))
    found.unreadable = np.flatnonzero(np.isnan(found.values) & text.is_not_null().to_numpy())
    return found


def _dissected(text: pl.Series) -> tuple[pl.Series, pl.Series, pl.Series]:
    """Each cell's digits with their marks, its sign and its unit; null digits where it is no number."""
    if text.str.contains(r"^-?[0-9][0-9.,]*$").all():
        return text.str.strip_prefix("-"), 1.0 - 2.0 * text.str.starts_with("-"), text.str.slice(0, 0)
    tidy = text.str.normalize("NFKC").str.replace_many(
        ["\N{MINUS SIGN}", "\N{EN DASH}", "\N{RIGHT SINGLE QUOTATION MARK}"], ["-", "-", "'"]
    )
    parts = tidy.str.extract_groups(_ADORNED).struct.unnest()
    negations = (parts["open"] + parts["sign"] + parts["inner_sign"] + parts["trailing_sign"]).str.count_matches("[-(]")
    sound = (negations <= 1) & (parts["open"].str.len_bytes() == parts["close"].str.len_bytes())
    units = parts["prefix"] + parts["suffix"].fill_null("").str.strip_chars()
    return _without(parts["digits"], ~sound.fill_null(False)), 1.0 - 2.0 * negations, units


def _assumed_mark(table: Table, settled: str | None) -> str | None:
    """A point is decimal, except in the files that spreadsheets write where the comma is."""
    return settled or (None if table.facts.get("separator") == ";" else ".")


def proven_mark(columns: Iterable[Numerals]) -> str | None:
    marks = {numerals.mark for numerals in columns} - {None}
    return marks.pop() if len(marks) == 1 else None


def resolve(table: Table, name: str, found: Numerals, spec: ModelSpec, mark: str | None) -> np.ndarray:
    """The values of the model's column `name`, or a refusal. `mark` is the one that the other columns prove."""
    values, unit = found.values, spec.units.get(name)

    def refusal(row: int, fault: str) -> DataError:
        return table.refusal(table.find(name, spec.columns) or name, row, fault)

    if len(found.unreadable):
        raise refusal(
            found.unreadable[0],
            f"which is not a number{f' in {shown(found.unit)}' if found.unit else ' like the others'}. Correct it, "
            "or add it to the model's missing_values, or create the model with the column in categorical.",
        )
    if found.unit not in ("", TRUTH, unit):
        raise refusal(
            found.unit_row,
            f"but the model reads this column {f'in {shown(unit)}' if unit else 'as bare numbers'}. Convert it, or "
            f"give the model {setting(units=spec.units | {name: found.unit})}"
            + (" to read it as 1 or 0, or add it to missing_values." if found.unit in SWITCHES else "."),
        )
    if len(found.undecided):
        if not (mark := spec.decimal_mark or mark or guessed_mark(table, found)):
            raise refusal(
                found.undecided[0],
                "whose mark could be decimal or could group thousands. "
                f"Give the model {setting(decimal_mark='.')} or {setting(decimal_mark=',')}.",
            )
        grouped = found.undecided[found.undecided_marks != mark]
        values = values.copy()
        values[grouped] = np.round(values[grouped] * 1000)
    for sentinel in spec.missing_values:
        with contextlib.suppress(ValueError):
            values = np.where(values == float(sentinel), np.nan, values)
    if np.count_nonzero(infinite := np.isinf(values)):
        raise refusal(int(infinite.argmax()), "which is not finite. Send null for a missing value.")
    return values


def guessed_mark(table: Table, found: Numerals) -> str | None:
    """The decimal mark of a column that proves none, where the alternative is far-fetched."""
    marks = set(found.undecided_marks.tolist())
    if marks == {"."} and _assumed_mark(table, None):
        return "."
    # Beside 955 and 987, 1,020 is a count: whoever writes three decimals does not drop them from whole numbers.
    bare = np.abs(np.delete(found.values, found.undecided))
    if len(marks) == 1 and np.count_nonzero(bare >= 10) >= 2:
        return _GROUPING[marks.pop()]
    return None
