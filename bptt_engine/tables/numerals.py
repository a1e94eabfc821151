"""Numbers as people write them: either decimal mark, grouped thousands, units, and words for a missing value."""

import contextlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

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
_PLAIN_SIGNS = {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
CURRENCIES = r"(?:CHF|EUR|USD|GBP|CAD|AUD|SEK|NOK|DKK|PLN|INR|JPY|Fr\.|Rs\.?|kr\.?)\s"
"""Those that stand before a number. Any letters would also take codes such as `ERR 5`."""
_ADORNED = (
    rf"^(?P<sign>\(?[-+]?) ?(?P<prefix>(?:[A-Z]{{0,2}}\p{{Sc}}|{CURRENCIES})?) *(?P<inner_sign>[-+(]?)"
    r"(?P<digits>[.,]?[0-9]+(?:[.,][0-9]+|[ '][0-9]{3})*[.,]?(?:[eE][-+]?[0-9]+)?)(?P<trailing_sign>-?)"
    r" ?(?P<suffix>(?:[\p{L}\p{Sc}%°‰][\p{L}\p{Sc}%°/]{0,11}[23.]?)?)(?P<close>\)?)$"
)
_ACCOUNTING_ZERO = r"^\p{Sc} *-$|^- *\p{Sc}$"
_MULTIPLIERS = ("k", "K", "M", "B", "G", "Mil", "Bil", "Mio", "Mio.", "bn")
_EITHER_WAY = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_LEAST_TELLING_WHOLE = 10
_HALFWAY_TO_1000 = 1000**0.5
# With each decimal mark: the other mark, which then groups thousands (or, as in India, lakhs).
_GROUPING = {".": ",", ",": "."}
_WELL_FORMED = {
    mark: rf"^(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+"
    rf"|[1-9][0-9]?(?:[{group}][0-9]{{2}})+[{group}][0-9]{{3}})"
    rf"(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?$"
    for mark, group in _GROUPING.items()
}


@dataclass
class Numerals:
    """What a column's cells say as numbers, before anything is refused."""

    values: np.ndarray
    """NaN where a cell is missing or unreadable."""
    unreadable: pl.Series | list[int] = field(default_factory=list)
    """Rows."""
    unit: str = ""
    mark: str | None = None
    """The decimal mark, if the column proves it."""
    with_comma: np.ndarray | None = None
    """If cells such as 1,234 leave the mark open: the values if it is a comma. `values` are those with a point."""
    likely_mark: str | None = None
    """Of those two, the one to take if nothing else decides and the other is far-fetched."""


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


def scan(table: Table, name: str, spec: ModelSpec, *, seeks_mark: bool) -> Numerals:
    """Read a column by its own evidence. Unless it `seeks_mark`, a point is decimal wherever that is usual."""
    column = table.columns[name]
    if (values := plain_numbers(column)) is not None:
        return Numerals(values)
    text = table.text(name)
    if words := [word for word in spec.missing_values if isinstance(word, str)]:
        text = _without(text, text.str.strip_chars().is_in(words))
    # Spreadsheets write semicolons where the comma is decimal.
    usual_mark = spec.decimal_mark or (None if table.facts.get("separator") == ";" else ".")
    typed = [row for row, cell in enumerate(column) if type(cell) is float] if isinstance(column, list) else []
    found = _scan_text(text.scatter(typed, None) if typed else text, spec, seeks_mark or usual_mark != ".")
    for values in (found.values, found.with_comma):
        if typed and values is not None:
            values[typed] = [column[row] for row in typed]
    if found.with_comma is not None:
        found.likely_mark = _likely_mark(found.values, found.with_comma, usual_mark)
    return found


def _without(text: pl.Series, missing: pl.Series) -> pl.Series:
    return text.set(missing.fill_null(False), None)


def _scan_text(text: pl.Series, spec: ModelSpec, seeks_mark: bool) -> Numerals:
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count():
        text = text.str.strip_chars()
        text = _without(text, text.str.to_lowercase().is_in(MISSING_WORDS))
        numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count():
        return _scan_switch(text) or _scan_adorned(text, spec)
    if not seeks_mark or not (has_point := text.str.contains(".", literal=True)).any():
        return Numerals(numbers.to_numpy())
    if (has_point & ~text.str.contains(_EITHER_WAY)).any():
        return Numerals(numbers.to_numpy(), mark=".")
    return _scan_adorned(text, spec)


def _scan_switch(text: pl.Series) -> Numerals | None:
    first = text.drop_nulls()[0].lower()
    for unit in (TRUTH, *SWITCHES):
        words = unit.split("/")
        if first in words and (lower := text.str.to_lowercase()).is_in(words).all():
            return Numerals((lower == words[0]).cast(pl.Float64).to_numpy(), unit=unit)
    return None


def _scan_adorned(text: pl.Series, spec: ModelSpec) -> Numerals:
    digits, signs, unit = _dissected(text, spec)
    fits = {mark: digits.str.contains(pattern) for mark, pattern in _WELL_FORMED.items()}
    mark = None if fits["."].equals(fits[","]) else max(fits, key=lambda mark: fits[mark].sum())

    def read(mark: str) -> pl.Series:
        plain = digits.str.replace_many([_GROUPING[mark], " ", "'", mark], ["", "", "", "."])
        return _without(plain, ~fits[mark]).cast(pl.Float64, strict=False) * signs

    values = read(mark or ".")
    is_open = mark is None and digits.str.contains(_EITHER_WAY).any()
    unreadable = (values.is_null() & text.is_not_null()).arg_true()
    return Numerals(values.to_numpy(), unreadable, unit, mark, read(",").to_numpy() if is_open else None)


def _dissected(text: pl.Series, spec: ModelSpec) -> tuple[pl.Series, pl.Series, str]:
    """Each cell's digits with their marks, or null if it is no number; each cell's sign; and the column's unit."""
    if text.str.contains(r"^-?[0-9][0-9.,]*$").all():
        return text.str.strip_prefix("-"), 1.0 - 2.0 * text.str.starts_with("-"), ""
    text = text.str.normalize("NFKC").str.replace_many(_PLAIN_SIGNS).str.replace(_ACCOUNTING_ZERO, "0")
    parts = text.str.extract_groups(_ADORNED).struct.unnest()
    signs = parts["sign"] + parts["inner_sign"] + parts["trailing_sign"] + parts["close"]
    negations = signs.str.count_matches("[-(]")
    units = parts["prefix"].str.strip_chars() + parts["suffix"]
    given, unit = units.filter(units != ""), ""
    # A letter after one number in many is a slip of the hand, not a unit.
    if len(given) and (2 * len(given) > units.count() or given[0] in spec.units.values()):
        unit = given[0]
    # Beside 1.2 K, a bare 950 is on another scale.
    has_unit = (units == unit) | ((units == "") & (unit not in _MULTIPLIERS))
    is_faulty = (negations > 1) | (signs.str.count_matches("[()]") == 1) | ~has_unit
    return _without(parts["digits"], is_faulty), 1.0 - 2.0 * negations, unit


def _likely_mark(with_point: np.ndarray, with_comma: np.ndarray, usual_mark: str | None) -> str | None:
    """Beside 955 and 987, 1,020 is a count: whoever writes three decimals does not drop them from whole numbers."""
    with_point, with_comma = abs(with_point), abs(with_comma)
    pointed, has_commas = with_point[with_point < with_comma], (with_point > with_comma).any()
    wholes = with_point[(with_point == with_comma) & (with_point >= _LEAST_TELLING_WHOLE)]
    if has_commas:
        return "." if len(wholes) > 1 and not len(pointed) else None
    # Programs do write 12 beside 12.125, so points also have to fit the others' size.
    points_group = len(wholes) > 1 and len(pointed) > 0 and np.median(wholes) > _HALFWAY_TO_1000 * np.median(pointed)
    if usual_mark:
        # A program that writes 955 may write 1.125 too, but never 1.020.
        ends_in_zero = (with_comma[with_point < with_comma] % 10 == 0).any()
        return None if points_group and ends_in_zero else "."
    return "," if points_group else None


def only_mark(marks: Iterable[str | None]) -> str | None:
    """The decimal mark that several columns agree on, if any has one."""
    distinct = set(marks) - {None}
    return distinct.pop() if len(distinct) == 1 else None


def resolve(table: Table, source: str, name: str, found: Numerals, spec: ModelSpec, mark: str | None) -> np.ndarray:
    """The values of the model's column `name`, or a refusal. `mark` is the one that the other columns prove."""
    values, unit = found.values, spec.units.get(name)
    if len(found.unreadable):
        raise table.refusal(
            source,
            found.unreadable[0],
            f"which is not a number{f' in {shown(found.unit)}' if found.unit else ' like the others'}. Correct it, "
            "or add it to the model's missing_values, or create the model with the column in categorical.",
        )
    if found.unit not in ("", TRUTH, unit):
        raise table.refusal(
            source,
            table.text(source).str.contains_any(found.unit.split("/"), ascii_case_insensitive=True).arg_max() or 0,
            f"but the model reads this column {f'in {shown(unit)}' if unit else 'as bare numbers'}. Convert it, or "
            f"give the model {setting(units=spec.units | {name: found.unit})}"
            + (" to read it as 1 or 0, or add it to missing_values." if found.unit in SWITCHES else "."),
        )
    if found.with_comma is not None:
        if not (mark := spec.decimal_mark or mark or found.likely_mark):
            raise table.refusal(
                source,
                int((abs(values - found.with_comma) > 0).argmax()),
                "whose mark could be decimal or could group thousands. "
                f"Give the model {setting(decimal_mark='.')} or {setting(decimal_mark=',')}.",
            )
        values = values if mark == "." else found.with_comma
    for sentinel in spec.missing_values:
        with contextlib.suppress(ValueError):
            values = np.where(values == float(sentinel), np.nan, values)
    if np.count_nonzero(infinite := np.isinf(values)):
        raise table.refusal(source, int(infinite.argmax()), "which is not finite. Send null for a missing value.")
    return values
