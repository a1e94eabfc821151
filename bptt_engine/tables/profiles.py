"""What a column holds, by its name and its cells. Each is scanned once, for settling a spec and for reading."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from bptt_engine.spec import ModelSpec
from bptt_engine.tables.numerals import SWITCHES, TRUTH, Numerals, plain_numbers, scan
from bptt_engine.tables.spellings import MONTH_NAME, look_like_dates, tidied
from bptt_engine.tables.table import Table, holds_typed_times
from bptt_engine.tables.times import numeric_time_format
from bptt_engine.tables.words import folded
from bptt_engine.tables.zones import is_named_zone

_SAMPLE_ROWS = 64
STEADY_SHARE = 0.9
_LEAST_ROW_NUMBERS = 20
_TIME_NAME = (
    r"[_@#]? ?((unix|epoch|utc|local|event|start|observation) ?)?"
    r"(t|ts|ds|dt|time|date|date ?time|time ?stamp|epoch|unix|datum|zeit|zeitstempel|uhrzeit|fecha|hora|heure|période)"
    r"(,? ?((utc|gmt)(?!.?offset).*|local|s|ms|us|ns|millis|\(.*\)|\[.*\]))?"
)
_COUNTER_NAME = r".*\b(uptime|cpu|total|count|rows|bytes)\b"
_HINT_OF_TIME = (
    rf"(?!{_COUNTER_NAME}).*(time|dat[eu]|zeit|epoch|yyyymm|stamp|unix).*|.*ed ?at|column 1|ms|millis|seconds"
)
_LONG_MOMENT = r"^(?:1[2-9]\d{8}(?:\d{3}){0,3}(?:\.\d+)?|(?:19|20)\d\d[01]\d[0-3]\d(?:\d\d){0,3})$"
"""An epoch since 2008, or a date in digits alone."""
_VERSION = r"^(?:\d\.\d\d?|\d\d\.(?:\d|1[3-9]))\.\d\d$"
"""Such as 1.2.10, which is spelled like a date, but not as 01.02.10."""
_QUANTITY = r"^[<>] ?\d[\d.,]*$|^-?[\d.,']*\d[.,]\d+ ?\p{L}{1,4}$"
"""Unreadable, such as <0.5 or a number in another unit."""
_FEW_CATEGORIES = 8
"""So few quantities, such as sizes or bands of age, are categories."""
# The names of each part of a time, and its largest value: HR is also a heart rate.
PARTS = (
    ("year|yr|yyyy|jahr|año|année", 2100),
    ("month|mo|mnth|mon|monat|mes|mois|quarter|qtr", 12),
    ("day|dy|dd|day of month|tag|día|jour", 31),
    ("hour|hr|hh|hour of day|stunde|hora|heure", 24),
    ("minute|mn", 59),
    ("second", 60),
)
_PARTS_BY_NEIGHBOUR = {0: r".*\|yy\|mm", 1: r"yy(yy)?\|mm\|.*", 4: r"hh\|mm\|.*"}
"""A name between those on either side. Only its place tells whether `mm` is a month, a minute or rain."""
FISCAL_NAME = r"(fiscal|financial|tax|school|academic) ?(year|yr|quarter|qtr|month|period)|fy|fyear|geschäftsjahr"
_CALENDAR_NAME = (
    r"(is ?)?(week ?day|week ?end|work(ing)? ?day|holiday)|(day ?of ?|week ?of ?)(week|year)|dow|doy|week|season"
    rf"|(decimal|fractional) ?(date|year)|year ?month|period|{FISCAL_NAME}"
)
_ROW_NUMBER_NAME = (
    r"|#|unnamed(: ?\d+)?|index|idx|row|row ?(id|no|num|number)|no\.|nr\.?|step|record|instant|seq|sequence"
)
_FRAME_INDEX_NAME = r"unnamed: 0|index level \d+"
"""Its row numbers are in any order once the frame has been sorted."""
_OFFSETS_IN_A_YEAR = 2


@dataclass(eq=False)
class Profile:
    table: Table
    name: str
    spec: ModelSpec

    @cached_property
    def is_nested(self) -> bool:
        return self.table.is_nested(self.name)

    @cached_property
    def numerals(self) -> Numerals:
        return scan(self.table, self.name, self.spec, seeks_mark=True)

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
        return not self.is_nested and 2 * self.sample.str.contains(pattern).sum() > len(self.sample)

    def is_named(self, pattern: str) -> bool:
        """A capital T is a temperature, and no name of a time."""
        return self.name.strip() != "T" and bool(re.fullmatch(pattern, folded(self.name)))

    @cached_property
    def kind(self) -> str:
        """`numbers`, `true or false`, `text`, `dates`, `nested` or `empty`. Some bad cells leave numbers numbers."""
        column = self.table.columns[self.name]
        if self.is_nested:
            return "nested"
        if holds_typed_times(column):
            return "dates"
        if plain_numbers(column) is not None:
            first = int(np.isnan(self.numerals.values).argmin())
            is_empty = np.isnan(self.numerals.values[first])
            return "empty" if is_empty else "true or false" if isinstance(column[first], bool) else "numbers"
        are_dates = look_like_dates(self.sample) & self.sample.cast(pl.Float64, strict=False).is_null()
        if 2 * are_dates.sum() >= max(1, len(are_dates)):
            return "dates"
        if self.numerals.unit in (TRUTH, *SWITCHES):
            return "true or false"
        readable = np.count_nonzero(~np.isnan(self.numerals.values))
        if self._holds_codes() or (readable < len(self.numerals.unreadable) and not self._holds_quantities()):
            return "text"
        return "numbers" if readable or len(self.numerals.unreadable) else "empty"

    def _holds_quantities(self) -> bool:
        return self.mostly(_QUANTITY) and self.variety > _FEW_CATEGORIES

    def _holds_versions(self) -> bool:
        return self.mostly(_VERSION) and self.variety <= max(_FEW_CATEGORIES, len(self.table) / 2)

    def _holds_codes(self) -> bool:
        """Whether the digits spell a name, as 007, 5G and 1-Mar do."""
        if re.fullmatch(MONTH_NAME, folded(self.numerals.unit or "")):
            return True
        if self.numerals.mark or self.numerals.with_comma is not None:
            return False
        if self.numerals.unit and self.sample.str.contains(r"(?:^| )[0-9]\p{L}$").any():
            are_few = self.variety <= min(_FEW_CATEGORIES, len(self.table) / 2)
            return are_few or not self.sample.str.contains("[0-9]{2}").any()
        return bool(self.text.str.contains(r"^\s*0[0-9]+\s*$").any())

    @cached_property
    def holds_dates(self) -> bool:
        if self.kind != "numbers" or not len(self.finite):
            return self.kind == "dates" and (self.is_named_like_time or self.is_first or not self._holds_versions())
        if self.is_named_like_time or self.is_named("day|week|month|(time )?period|year month"):
            return numeric_time_format(self.finite, self.name) is not None
        return self.is_named(_HINT_OF_TIME) and self.runs_like_epochs

    @property
    def runs_like_epochs(self) -> bool:
        """So may a large counter."""
        if len(self.table.columns) == 1 or self.kind != "numbers" or not self.mostly(_LONG_MOMENT):
            return False
        return len(np.unique(self.finite)) > 1 and self.is_steady

    @cached_property
    def holds_zones(self) -> bool:
        if self.kind == "numbers" and self.is_named("offset"):  # A sensor has one too, and so has a log.
            return self.mostly(r"^[-+]?(?:1[0-4]|0?\d)(?:\.[05]|[03]0)?$") and self.variety <= _OFFSETS_IN_A_YEAR
        is_spelled_so = self.kind == "text" and self.mostly(r"^(?:(?:utc|gmt)[-+]\d|[-+]\d\d:\d\d$)")
        return is_spelled_so or (self.kind in ("numbers", "text") and is_named_zone(self.name))

    @cached_property
    def variety(self) -> int:
        return self.text.n_unique()

    @cached_property
    def is_whole(self) -> bool:
        return not np.any(self.finite > np.floor(self.finite))

    @property
    def is_steady(self) -> bool:
        """Whether its numbers mostly run one way."""
        earlier, later = self.finite[:-1], self.finite[1:]
        return bool(max((later >= earlier).sum(), (later <= earlier).sum()) >= STEADY_SHARE * len(later))

    @property
    def is_first(self) -> bool:
        return self.name == next(iter(self.table.columns))

    @property
    def is_named_time(self) -> bool:
        return self.is_named(_TIME_NAME)

    @property
    def is_named_like_time(self) -> bool:
        return self.is_named(f"{_TIME_NAME}|.* (at|timestamp|date)")

    @property
    def is_named_id(self) -> bool:
        return bool(re.search(r"(?:^|[\s_])(?i:id|uuid)\s*$|[a-z]I[Dd]$", self.name))

    @cached_property
    def part(self) -> int | None:
        """Which part of a time it is, from 0 for the year."""
        header = ["", *self.table.columns, ""]
        at = header.index(self.name, 1)
        place = "|".join(map(folded, header[at - 1 : at + 2]))
        for part, (names, largest) in enumerate(PARTS):
            is_placed = part in _PARTS_BY_NEIGHBOUR and re.fullmatch(_PARTS_BY_NEIGHBOUR[part], place)
            if (is_placed or self.is_named(names)) and self.kind not in ("nested", "dates", "empty"):
                return part if self.is_whole and not np.any(self.finite > largest) else None
        return None

    @cached_property
    def why_no_target(self) -> str | None:
        """Why a column of numbers measures nothing, if so."""
        if self.is_named(_CALENDAR_NAME) or self.part is not None or self.holds_zones:
            return "calendar"
        if self.is_named_id or self.holds_dates:
            return "an id" if self.is_named_id else "times"
        may_count = self.is_first and len(self.finite) >= _LEAST_ROW_NUMBERS and self.finite[0] in (0, 1)
        counts_up = may_count and (self.finite[1:] == self.finite[:-1] + 1).all()
        labels_rows = self.is_named(_FRAME_INDEX_NAME) or (self.is_named(_ROW_NUMBER_NAME) and self.is_steady)
        if counts_up or (labels_rows and self.is_whole):
            return "row numbers"
        return "elapsed time" if self.is_named_like_time and self.is_steady else None

    @property
    def is_measured(self) -> bool:
        return self.kind == "numbers" and not self.why_no_target
