"""Tables that could be read, but not as their sender means: a misspelt column, or several series sent as one."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import filterfalse

import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.intervals import DAY, HOUR, MINUTE, SECOND
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.labels import count_streams
from bptt_engine.tables.profiles import Profile
from bptt_engine.tables.spellings import look_like_dates, tidied
from bptt_engine.tables.table import Table
from bptt_engine.tables.words import folded, listed, setting, shown
from bptt_engine.timeline import grid

_SERIES_NAME = re.compile(
    r"(series|sensor|device|meter|host|hostname|instance|symbol|ticker|station|site|store|sku|entity|metric|variable)"
    r"( ?(id|name))?|(unique|item) ?id"
)
_PERIOD_NAME = (
    r"^(?:[xy]|fy ?|yr)?(?:1[89]|20)\d\d(?:\.0| \[.*)?$|^\d\d?:\d\d"
    r"|^(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t?ember|ober)?(?:[- ]\d\d)?$"
)
_NUMBERED_PERIOD = r"^(?:(?:d|day|he?|hour|hr|wk|week|month)[ _]?\d+|[1-9]\d?)$"
_WHOLE_ROW = r"\d.*\s.*\d.*\s.*\d|\d[-/.:]\d\d?z?[,;\t] ?-?\d"
"""Three numbers between spaces, or a time and then a separator."""
_LEAST_NUMBERED_PERIODS = 12
_CLOSE_SPELLING = 0.75
_LEAST_SPLIT, _LEAST_SHARE_OF_TIMES = 1.3, 0.25
"""A column tells series apart if it splits each time this many ways, and each series has this share of the times."""
_ROUND_INTERVALS = {"1s": SECOND, "1m": MINUTE, "1h": HOUR, "1d": DAY, "1w": 7 * DAY}


def check_absent_columns(table: Table, spec: ModelSpec, absent: list[str], unused: list[str]) -> None:
    """A column may be left out, as from a row of JSON, unless another seems to have taken its place."""
    if len(absent) == len(spec.columns):
        raise DataError(
            f"The body has none of the model's columns: it has {listed(list(table.columns))}, and the model reads "
            f"{listed(spec.columns)}. Rename them, or send this body to another model."
        )
    strangers = {folded(name): Profile(table, name, spec) for name in unused}
    for name in absent:
        suspects = [strangers[match] for match in get_close_matches(folded(name), strangers, 1, _CLOSE_SPELLING)]
        if not suspects and name not in spec.outcomes and name not in (spec.categorical or []):
            suspects = [column for column in strangers.values() if column.is_measured]
        if suspects:
            raise DataError(
                f"The body lacks the model's column {shown(name)}, and has {shown(suspects[0].name)}, which the model "
                f"does not read. Rename it or, if {shown(name)} is missing, send it as null."
            )


def check_time_runs_down(names: list[str]) -> None:
    text = tidied(written := pl.Series(names, dtype=pl.String))
    periods = written.filter(look_like_dates(text) | text.str.contains(_PERIOD_NAME))
    numbered = written.filter(text.str.contains(_NUMBERED_PERIOD))
    # pandas numbers columns that have no names from 0.
    if len(numbered) >= _LEAST_NUMBERED_PERIODS and "0" not in names:
        periods = numbered
    if len(periods) > 1:
        raise DataError(
            f"Time runs across the columns: {listed(periods.to_list(), 3)} seem to be years, days or other times. "
            "Reshape the table to one row for each series and time, as pandas' melt does. If each of these columns is "
            f"a series, name them, as in {setting(targets=periods.head(2).to_list())}."
        )


def check_cells_are_split(target: Profile) -> None:
    table = target.table
    if len(table.columns) == 1 and table.lines is not None and target.mostly(_WHOLE_ROW):
        raise table.refusal(
            target.name,
            0,
            "which seems to be a whole row. Separate the cells with commas alone, under one header line, and quote "
            f"no whole line. If each line is a category, create the model with {setting(targets=[target.name])}.",
        )


@dataclass
class SeriesCheck:
    """Refuses several series that were sent as one stream, with the column that tells them apart."""

    table: Table
    spec: ModelSpec
    times: np.ndarray | None
    streams: np.ndarray | None

    def by_label(self, name: str) -> None:
        if count_streams(self.table, name) > 1:
            raise self._refusal(name)

    def by_name(self, unused: list[str]) -> None:
        """Series whose times never coincide, or that have none, show only in what their column is called."""
        for name in unused:
            is_named = _SERIES_NAME.fullmatch(folded(name)) and not self.table.is_nested(name)
            if is_named and 2 <= count_streams(self.table, name) <= len(self.table) / 2:
                raise self._refusal(name, " If they are one series, create the model with targets.")

    def by_time(self, sorted_times: np.ndarray, candidates: list[str]) -> None:
        if np.count_nonzero(sorted_times[1:] == sorted_times[:-1]) < max(2, len(sorted_times) / 4):
            return
        rows = pl.DataFrame({"time": self.times, "stream": 0 if self.streams is None else self.streams})
        moments, series = rows.n_unique(), {}
        for name in filterfalse(self.table.is_nested, candidates):
            labelled = rows.with_columns(label=self.table.text(name))
            labels, pairs = labelled["label"].n_unique(), labelled.n_unique()
            if pairs >= _LEAST_SPLIT * moments and pairs >= max(2, _LEAST_SHARE_OF_TIMES * moments) * labels:
                series[name] = labels
        if series:
            together = f" To combine them, use {setting(**self._summed(sorted_times))} or another aggregate."
            raise self._refusal(min(series, key=series.__getitem__), together)

    def _summed(self, times: np.ndarray) -> dict[str, str]:
        return {"aggregate": "sum", "interval": self.spec.interval or round_interval(times)}

    def _refusal(self, name: str, otherwise: str = "") -> DataError:
        text, apart = self.table.text(name), {"stream_column": name}
        labels = text.drop_nulls().unique(maintain_order=True).to_list()
        if self.times is not None and self.spec.on_grid and not self.spec.aggregate:
            # Orders and the like come at any time, so a stream of their own is not enough.
            first = self.times[text.eq_missing(labels[0]).to_numpy()]
            if len(np.unique(first)) < len(first) or (len(first) > 2 and not grid.regular_interval(first, self.spec)):
                apart |= self._summed(first)
        fix = f"Post them to the model's own /events, with {setting(**apart)} in its spec."
        if self.streams is not None:
            fix = f"Join it into column {shown(self.spec.stream_column)}."
        return DataError(
            f"Column {shown(name)} tells {len(labels)} series apart ({listed(labels[:3])}), but they were sent as one "
            f"stream. {fix}{otherwise}"
        )


def round_interval(times: np.ndarray) -> str:
    """One to suggest, which would leave few steps without a row."""
    gaps = np.diff(np.unique(times))
    usual = np.median(gaps) if len(gaps) else 0
    return next((name for name, length in _ROUND_INTERVALS.items() if length >= usual), "1mo")
