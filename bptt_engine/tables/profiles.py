"""What a column holds, by its name and its cells. Each is scanned once, for settling a spec and for reading."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from bptt_engine.spec import ModelSpec
from bptt_engine.tables.numerals import SWITCHES, TRUTH, Numerals, plain_numbers, scan
from bptt_engine.tables.spellings import look_like_dates, tidied
from bptt_engine.tables.table import Table, holds_typed_times
from bptt_engine.tables.times import numeric_time_format
from bptt_engine.tables.words import folded

_SAMPLE_ROWS = 64
_STEADY_SHARE = 0.9
_LEAST_ROW_NUMBERS = 20
_TIME_NAME = re.compile(
    r"[_@#]? ?((unix|epoch|utc|local|event|start|observation) ?)?"
    r"(t|ts|ds|dt|time|date|date ?time|time ?stamp|epoch|unix|datum|zeit|zeitstempel|uhrzeit|fecha|hora|heure|période)"
    r"(,? ?((utc|gmt).*|local|s|ms|us|ns|millis|\(.*\)|\[.*\]))?"
)
_HINT_OF_TIME = re.compile(r"time|dat[eu]|zeit|epoch|yyyymm|stamp|^(column 1|ms|millis|seconds)$")
_LONG_MOMENT = r"^(?:1[2-9]\d{8}(?:\d{3}){0,3}(?:\.\d+)?|(?:19|20)\d\d[01]\d[0-3]\d(?:\d\d){0,3})$"
"""An epoch since 2008, or a date in digits alone."""
_MOMENT_NAME = re.compile(r".* (at|timestamp|date)")
# The names of each part of a time, and its largest value: HR is also a heart rate.
PARTS = (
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
    r"|#|unnamed(: ?\d+)?|index|idx|row|row ?(id|no|num|number)|no\.|nr\.?|step|record"
    r"|instant|seq|sequence|index level \d+"
)


@dataclass(eq=False)
class Profile:
    table: Table
    name: str
    spec: ModelSpec

    @cached_property
    def numerals(self) -> Numerals:
        return scan(self.table, self.name, self.spec, thorough=True)

    @cached_property
    def finite(self) -> np.ndarray:
        return self.numerals.values[np.isfinite(self.numerals.values)]

    @cached_property
    def text(self) -> pl.Series:
        return self.table.text(self.name)

    @cached_property
    def sample(self) -> pl.Series:
        """Some cells from all over the column, tidied."""
        column = self.table.columns[self.name]
        # Spelling out every typed value would cost more than reading the whole table.
        cells = (self.text if isinstance(column, list | pa.Array) else pl.Series(column)).drop_nulls()
        text = tidied(cells.gather_every(max(1, len(cells) // _SAMPLE_ROWS)).cast(pl.String))
        return text.filter(text != "")

    def mostly(self, pattern: str) -> bool:
        return self.kind != "nested" and 2 * self.sample.str.contains(pattern).sum() > len(self.sample)

    @cached_property
    def kind(self) -> str:
        """`numbers`, `true or false`, `text`, `dates`, `nested` or `empty`. Some bad cells leave numbers numbers."""
        column = self.table.columns[self.name]
        if self.table.is_nested(self.name):
            return "nested"
        if holds_typed_times(column):
            return "dates"
        if plain_numbers(column) is not None:
            if np.isnan(self.numerals.values).all():
                return "empty"
            first = column[int(np.isnan(self.numerals.values).argmin())]
            return "true or false" if isinstance(first, bool) else "numbers"
        are_dates = look_like_dates(self.sample) & self.sample.cast(pl.Float64, strict=False).is_null()
        if len(are_dates) and are_dates.all():
            return "dates"
        if self.numerals.unit in (TRUTH, *SWITCHES):
            return "true or false"
        readable = np.count_nonzero(~np.isnan(self.numerals.values))
        if readable >= len(self.numerals.unreadable):
            return "text" if self._holds_codes() else "numbers" if readable else "empty"
        return "dates" if 2 * are_dates.sum() >= max(1, len(are_dates)) else "text"

    def _holds_codes(self) -> bool:
        """Whether the digits spell a name, as 007 and 5G do."""
        if self.numerals.mark or len(self.numerals.undecided):
            return False
        pattern = r"^\s*(?:0[0-9]+|[0-9]\p{L})\s*$" if self.numerals.unit else r"^\s*0[0-9]+\s*$"
        return bool(self.text.str.contains(pattern).any())

    @cached_property
    def holds_dates(self) -> bool:
        name = folded(self.name)
        if self.kind == "numbers" and len(self.finite):
            if self.is_named_like_time or name in ("day", "month", "period", "year month"):
                return numeric_time_format(self.finite, name) is not None
            runs = _HINT_OF_TIME.search(name) and self.gaps.any() and self.is_steady
            return bool(runs) and len(self.table.columns) > 1 and self.mostly(_LONG_MOMENT)
        # Versions such as 1.2.10 are spelled like dates.
        return self.kind == "dates" and (
            self.is_named_like_time or self.is_first or not self.mostly(r"^(?:\d+\.){2}\d\d$")
        )

    @cached_property
    def variety(self) -> int:
        return self.text.n_unique()

    @cached_property
    def is_whole(self) -> bool:
        return not np.any(self.finite > np.floor(self.finite))

    @cached_property
    def gaps(self) -> np.ndarray:
        return np.diff(self.finite.clip(-1e300, 1e300))

    @property
    def is_steady(self) -> bool:
        """Whether its numbers mostly run one way."""
        return not len(self.gaps) or max((self.gaps >= 0).mean(), (self.gaps <= 0).mean()) >= _STEADY_SHARE

    @property
    def is_first(self) -> bool:
        return self.name == next(iter(self.table.columns))

    @property
    def is_named_time(self) -> bool:
        """A capital T is a temperature."""
        return self.name.strip() != "T" and bool(_TIME_NAME.fullmatch(folded(self.name)))

    @property
    def is_named_like_time(self) -> bool:
        return self.is_named_time or bool(_MOMENT_NAME.fullmatch(folded(self.name)))

    @property
    def is_named_id(self) -> bool:
        return bool(re.search(r"(?:^|[\s_])(?i:id|uuid)\s*$|[a-z]I[Dd]$", self.name))

    @cached_property
    def part(self) -> int | None:
        """Which part of a time it is, from 0 for the year."""
        for part, (names, largest) in enumerate(PARTS):
            if folded(self.name) in names and self.kind not in ("nested", "dates", "empty"):
                return part if self.is_whole and not np.any(self.finite > largest) else None
        return None

    @cached_property
    def why_no_target(self) -> str | None:
        """Why a column of numbers measures nothing, if so."""
        if _CALENDAR_NAME.fullmatch(folded(self.name)) or self.part is not None:
            return "calendar"
        if self.is_named_id or self.holds_dates:
            return "an id" if self.is_named_id else "times"
        counts_up = len(self.finite) >= _LEAST_ROW_NUMBERS and self.finite[0] in (0, 1) and (self.gaps == 1).all()
        named_so = _ROW_NUMBER_NAME.fullmatch(folded(self.name))
        if (counts_up and self.is_first) or (named_so and self.is_whole and self.is_steady):
            return "row numbers"
        return "elapsed time" if self.is_named_like_time and self.is_steady else None

    @property
    def is_measured(self) -> bool:
        return self.kind == "numbers" and not self.why_no_target
