"""Settle what a spec leaves open from the first table: which columns are times, targets or neither."""

import re
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.spec import MAX_COLUMNS, ModelSpec
from bptt_engine.tables.numerals import Numerals, guessed_mark, plain_numbers, proven_mark, scan
from bptt_engine.tables.spellings import look_like_dates, tidied
from bptt_engine.tables.table import Table, as_text, find_column, folded, is_nested, listed, shown
from bptt_engine.tables.times import numeric_time_format

COUNT_TARGET = "count"
_SAMPLE_ROWS = 64
_TIME_NAME = re.compile(
    r"[_@#]? ?((unix|epoch|utc|local|event|start|observation) ?)?"
    r"(t|ts|ds|dt|time|date|date ?time|time ?stamp|epoch|unix|datum|zeit|zeitstempel|uhrzeit|fecha|hora|heure|période)"
    r"( ?(utc|local|s|ms|us|ns|millis|\(.*\)|\[.*\]))?|.* (at|timestamp|date)"
)
# The names of each part of a time, and its largest value: HR is also a heart rate.
_PARTS = (
    (("year", "yr", "yyyy", "jahr", "año", "année"), 2100),
    (("month", "mo", "mnth", "mon", "monat", "mes", "mois", "quarter", "qtr"), 12),
    (("day", "dy", "dd", "day of month", "tag", "día", "jour"), 31),
    (("hour", "hr", "hh", "hour of day", "stunde", "hora", "heure"), 24),
    (("minute", "mn"), 59),
    (("second",), 60),
)
_CALENDAR_NAME = re.compile(
    r"(is ?)?(week ?day|week ?end|work(ing)? ?day|holiday)|(day ?of ?|week ?of ?)(week|year)|dow|doy|week|season"
    r"|(decimal|fractional) ?(date|year)|year ?month|period"
)
_ROW_NUMBER_NAME = re.compile(
    r"|#|unnamed(: ?\d+)?|index|idx|row|row ?(id|no|num|number)|no\.|nr\.?|step|instant|seq|sequence|index level \d+"
)
_ID_NAME = re.compile(r"(.* )?(id|uuid)")


@dataclass
class Survey:
    """A table's columns by what they hold. Each is scanned once, for settling and for reading."""

    table: Table
    spec: ModelSpec
    scanned: dict[str, Numerals] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    samples: dict[str, pl.Series] = field(default_factory=dict)

    def numerals(self, name: str) -> Numerals:
        if name not in self.scanned:
            self.scanned[name] = scan(self.table, name, self.spec, thorough=True)
        return self.scanned[name]

    def sample(self, name: str) -> pl.Series:
        """Some cells from all over the column, tidied."""
        if name not in self.samples:
            column = self.table.columns[name]
            # Spelling out every typed time would cost more than reading the whole table.
            is_time = isinstance(column, pl.Series) and column.dtype in (pl.Datetime, pl.Date)
            cells = (pl.Series(column) if is_time else as_text(self.table, name)).drop_nulls()
            text = tidied(cells.gather_every(max(1, len(cells) // _SAMPLE_ROWS)).cast(pl.String))
            self.samples[name] = text.filter(text != "")
        return self.samples[name]

    def kind(self, name: str) -> str:
        """`numbers`, `true or false`, `text`, `dates`, `nested` or `empty`. Some bad cells leave numbers numbers."""
        if name not in self.kinds:
            self.kinds[name] = self._find_kind(name)
        return self.kinds[name]

    def _find_kind(self, name: str) -> str:
        column = self.table.columns[name]
        if is_nested(column):
            return "nested"
        if isinstance(column, pl.Series) and column.dtype in (pl.Datetime, pl.Date):
            return "dates"
        if plain_numbers(column) is None and self._share_of_dates(name) == 1:
            return "dates"
        found = self.numerals(name)
        if found.booleans:
            return "true or false"
        readable = np.count_nonzero(~np.isnan(found.values))
        if readable >= len(found.unreadable):
            return "text" if self._is_code(name, found) else "numbers" if readable else "empty"
        return "dates" if self._share_of_dates(name) >= 0.5 else "text"

    def _share_of_dates(self, name: str) -> float:
        sample = self.sample(name)
        unlike_numbers = sample.cast(pl.Float64, strict=False).is_null()
        return int((look_like_dates(sample) & unlike_numbers).sum()) / max(len(sample), 1)

    def _is_code(self, name: str, found: Numerals) -> bool:
        """Whether the digits spell a name, as 007 and 5G do."""
        if found.mark or len(found.undecided) or plain_numbers(self.table.columns[name]) is not None:
            return False
        pattern = r"^\s*(?:0[0-9]+|[0-9]\p{L})\s*$" if found.unit else r"^\s*0[0-9]+\s*$"
        return bool(as_text(self.table, name).str.contains(pattern).any())

    def why_no_target(self, name: str) -> str | None:
        """Why a column of numbers measures nothing, if so."""
        plain, values = folded(re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", name)), self.numerals(name).values
        known = values[np.isfinite(values)]
        if _CALENDAR_NAME.fullmatch(plain) or any(self.is_part(name, part) for part in _PARTS):
            return "calendar"
        if _ID_NAME.fullmatch(plain):
            return "an id"
        gaps = np.diff(known.clip(-1e300, 1e300))
        steady = not len(gaps) or max((gaps >= 0).mean(), (gaps <= 0).mean()) >= 0.9
        counts_up = len(values) >= 20 and values[0] in (0, 1) and bool((gaps == 1).all())
        if self.is_whole(name) and (
            (steady and _ROW_NUMBER_NAME.fullmatch(plain)) or (counts_up and self.is_first(name))
        ):
            return "row numbers"
        return "elapsed time" if steady and _named_like_time(name) else None

    def is_first(self, name: str) -> bool:
        return name == next(iter(self.table.columns))

    def is_part(self, name: str, part: tuple[tuple[str, ...], int]) -> bool:
        """Whether a column is that part of a time, by its name and its values."""
        names, largest = part
        if folded(name) not in names or self.kind(name) in ("nested", "dates", "empty"):
            return False
        return self.is_whole(name) and not np.any(self.numerals(name).values > largest)

    def is_whole(self, name: str) -> bool:
        values = self.numerals(name).values
        return not np.any(values > np.floor(values))


def find_time_columns(survey: Survey, free: list[str]) -> list[str]:
    """The columns that give the rows' times, if any do."""
    dated = [name for name in free if _holds_dates(survey, name)]
    parts = [next((name for name in free if survey.is_part(name, part)), None) for part in _PARTS]
    if dated:
        ranks = {name: (_has_clock(survey, name), _named_like_time(name)) for name in dated}
        best, *tied = (name for name in dated if ranks[name] == max(ranks.values()))
        if tied:
            best = max(best, *tied, key=lambda name: _variety(survey.table, name))
        if _has_clock(survey, best):
            return [best]
        clocks = [name for name in free if name != best and _holds_times_of_day(survey, name)]
        return [best, *(sorted(clocks, key=_named_like_time, reverse=True)[:1] or _leading(parts[3:]))]
    if parts[0] and (years := survey.sample(parts[0])).str.contains(r"^[12][0-9]{3}(\.0)?$").all() and len(years):
        return _leading(parts)
    for name in filter(_named_like_time, free):
        if survey.kind(name) == "text" and not _holds_times_of_day(survey, name):
            return [name]
    return []


def _named_like_time(name: str) -> bool:
    """A capital T is a temperature."""
    return name.strip() != "T" and bool(_TIME_NAME.fullmatch(folded(name)))


def _leading(parts: list[str | None]) -> list[str]:
    return [name for name in takewhile(bool, parts) if name]


def _holds_dates(survey: Survey, name: str) -> bool:
    kind = survey.kind(name)
    if kind == "numbers" and (_named_like_time(name) or folded(name) in ("day", "month", "period", "year month")):
        values = survey.numerals(name).values
        finite = values[np.isfinite(values)]
        return bool(len(finite)) and numeric_time_format(finite, name) is not None
    if kind == "dates" and not _named_like_time(name) and not survey.is_first(name):
        # Versions such as 1.2.10 are spelled like dates.
        return not survey.sample(name).str.contains(r"^[0-9]+\.[0-9]+\.[0-9]{2}$").all()
    return kind == "dates"


def _has_clock(survey: Survey, name: str) -> bool:
    if survey.kind(name) == "numbers":
        return bool(np.nanmax(survey.numerals(name).values) >= 1e8)
    sample = survey.sample(name).str.replace(r"[t ]0?0:00(:00(\.0+)?)?$", "")
    return bool(sample.str.contains(r"[0-9][:h][0-9]{2}|[0-9]t[0-9]| [0-9]{1,2}\.[0-9]{2}(\.[0-9]{2})?$").any())


def _holds_times_of_day(survey: Survey, name: str) -> bool:
    if survey.kind(name) == "nested":
        return False
    marks = "[:.]" if _named_like_time(name) and survey.kind(name) != "numbers" else ":"
    sample = survey.sample(name)
    return 2 * sample.str.contains(rf"^[0-9]{{1,2}}({marks}[0-9]{{2}}| ?[ap]m$)").sum() > len(sample)


def _variety(table: Table, name: str) -> int:
    return as_text(table, name).n_unique()


def settle_roles(survey: Survey) -> dict[str, Any]:
    """The fields of a spec that the table settles, but for those that need its times."""
    table, spec = survey.table, survey.spec
    given = {name: find_column(table, name, spec.columns) for name in spec.columns}
    named_times = spec.time_columns
    taken = {*given.values(), *(find_column(table, name, spec.columns) for name in named_times)}
    stream_column = find_column(table, spec.stream_column, spec.columns)
    free = [name for name in table.columns if name not in taken and name != stream_column]

    fields: dict[str, Any] = {}
    if not named_times and (found := find_time_columns(survey, free)):
        names = [name.strip() or name for name in found]
        fields["time_column"], free = (
            names if len(names) > 1 else names[0],
            [name for name in free if name not in found],
        )

    declared = {find_column(table, name, spec.columns): name for name in spec.categorical or []}
    if spec.targets is None:
        chosen = _choose_targets(survey, free, declared)
        given |= {declared.get(name) or name.strip() or name: name for name in chosen}
        fields["targets"] = [name for name in given if name not in spec.columns]
        if spec.aggregate == "count" and not chosen:
            fields["targets"] = [COUNT_TARGET]
    present = {name: source for name, source in given.items() if source is not None}
    if spec.categorical is None:
        fields["categorical"] = [
            name
            for name, source in present.items()
            if survey.kind(source) in ("text", "dates")
            or (survey.kind(source) == "true or false" and name not in spec.covariates)
        ]
    categorical = fields.get("categorical", spec.categorical) or []
    numeric = {name: survey.numerals(source) for name, source in present.items() if name not in categorical}
    guesses = {guessed_mark(table, found) for found in numeric.values() if len(found.undecided)} - {None}
    fields["decimal_mark"] = (
        spec.decimal_mark or proven_mark(numeric.values()) or (guesses.pop() if len(guesses) == 1 else None)
    )
    fields["units"] = {name: found.unit for name, found in numeric.items() if found.unit} | spec.units
    return fields


def _choose_targets(survey: Survey, free: list[str], declared: dict[str | None, str]) -> list[str]:
    spec = survey.spec
    if spec.aggregate == "count":
        return []
    kinds = {name: survey.kind(name) for name in free}
    numbers = [name for name in free if kinds[name] == "numbers" and name not in declared]
    measured = [name for name in numbers if not survey.why_no_target(name)]
    # In a few rows an empty column is likelier a sensor that is silent just now than one that is never filled.
    silent = [name for name in free if kinds[name] == "empty" and len(survey.table) < 16 and measured and name.strip()]
    chosen = {*measured, *(name for name in silent if not survey.why_no_target(name)), *declared}
    if len(targets := [name for name in free if name in chosen]) > MAX_COLUMNS:
        raise DataError(
            f"{len(targets)} columns hold numbers, but a model has at most {MAX_COLUMNS} targets. Name the ones to "
            "forecast in targets, or send each series as a stream."
        )
    if targets or (spec.outcomes and spec.covariates):
        return targets
    texts = [name for name in free if kinds[name] in ("text", "true or false")]
    for candidates in (
        [name for name in texts if not _ID_NAME.fullmatch(folded(name))] or texts,
        [name for name in numbers if name.strip()],
        [name for name in free if kinds[name] == "empty" and name.strip()],
    ):
        varying = [name for name in candidates if _variety(survey.table, name) > 1]
        if len(candidates) == 1 or len(varying) == 1:
            return varying or candidates
        if candidates:
            raise DataError(
                f"No column measures a number, and it is not clear which of {listed(candidates)} to predict. "
                "Create the model with targets."
            )
    held = ", ".join(f"{shown(name)} is {kind}" for name, kind in list(kinds.items())[:4])
    raise DataError(
        f"The body has nothing to predict{f' ({held})' if held else ''}. Send a column of numbers or text, as in "
        "{\"value\": [1.5, 2.5]}, or create the model with aggregate 'count' to forecast how often events come."
    )
