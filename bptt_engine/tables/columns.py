"""From a table to events: the one reader behind the gateway, the commands and the library."""

import contextlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from bptt_engine.tables import mistakes
from bptt_engine.tables.formats import read_file
from bptt_engine.tables.frames import plain_columns
from bptt_engine.tables.labels import MAX_LABEL_LENGTH, check_stream_name, read_categories, read_streams
from bptt_engine.tables.numerals import only_mark, resolve, scan
from bptt_engine.tables.profiles import Profile
from bptt_engine.tables.roles import COUNT_TARGET, Survey
from bptt_engine.tables.rows_ahead import check_plans_are_marked, check_reach, note_trailing_rows
from bptt_engine.tables.table import Table, check_size, from_columns, from_rows
from bptt_engine.tables.times import read_times
from bptt_engine.tables.words import listed, shown
from bptt_engine.timeline import grid

__all__ = ["Reading", "Table", "as_frame", "read_events", "warm_up"]

_SHOWN_ROWS = 5


@dataclass
class Reading:
    spec: ModelSpec
    """Settled; the given one itself if that was."""
    names: list[str]
    events: Events
    table: Table
    sources: dict[str, str]
    """For each column that the spec names and the table has, the table's spelling of it."""
    notes: list[str] = field(default_factory=list)
    """What was skipped or assumed, in sentences for the receipt."""

    @property
    def notices(self) -> dict[str, list[str]]:
        """Columns that the body has and the model does not read, and the reverse. For every receipt."""
        ignored = [name[:MAX_LABEL_LENGTH] for name in _unused(self.table, self.sources)]
        absent = _absent(self.spec, self.sources) if len(self.table) else []
        if absent and self.spec.future_covariates and grid.plan_like(self.spec, self.events.values).all():
            absent = [name for name in absent if name in self.spec.future_covariates]
        return {kind: names for kind, names in (("ignored_columns", ignored), ("absent_columns", absent)) if names}

    @cached_property
    def description(self) -> dict[str, Any]:
        """How the body was read, ready for JSON."""
        spec, events = self.spec, self.events
        span: list[Any] = [None, None]
        if events.times is not None and len(events):
            span = grid.format_times(np.array([events.times.min(), events.times.max()]))
        return self.table.facts | {
            "rows": len(events),
            "streams": len(self.names),
            "columns": {source[:MAX_LABEL_LENGTH]: self._role(source) for source in self.table.columns},
            "time_format": spec.time_format,
            "decimal_mark": spec.decimal_mark,
            "first_time": span[0],
            "last_time": span[1],
            "missing": dict(zip(spec.columns, np.isnan(events.values).sum(axis=0).tolist(), strict=True)),
            "first_rows": {name: self.column(name, _SHOWN_ROWS).to_list() for name in spec.columns},
        }

    def column(self, name: str, rows: int | None = None) -> pl.Series:
        """The numbers or categories that were read, null where missing."""
        values = pl.Series(name, self.events.values[:rows, self.spec.columns.index(name)], nan_to_null=True)
        labels = self.events.labels.get(name)
        return values if labels is None else pl.Series(name, labels, pl.String).gather(values.cast(pl.Int64))

    def _role(self, source: str) -> str:
        spec = self.spec
        name = next((name for name in self.sources if self.sources[name] == source), None)
        if name is None:
            column = Profile(self.table, source, spec)
            reason = (column.why_no_target or "not in the spec") if column.kind == "numbers" else column.kind
            return f"ignored ({reason})"
        if name not in spec.columns:
            return "time" if name in spec.time_columns else "stream"
        role = "target" if name in (spec.targets or []) else "outcome" if name in spec.outcomes else "covariate"
        role = "future covariate" if name in spec.future_covariates else role
        return f"categorical {role}" if name in self.events.labels else role


def as_frame(data: Any) -> Table:
    """Take a row, a list of rows, a mapping of columns, a pandas, polars or Arrow table, or the path of a file."""
    if isinstance(data, Table):
        return data
    if isinstance(data, str | PathLike):
        return read_file(Path(data))
    columns = plain_columns(data)
    return from_rows(data) if columns is None else from_columns(columns)


def read_events(frame: Any, spec: ModelSpec, *, stream: str | None, end_sequence: bool = False) -> Reading:
    """Read the events of one stream or, with `stream=None`, of those that `spec.stream_column` names."""
    table = as_frame(frame).for_model(spec)
    if stream is not None:
        check_stream_name(stream)
    if not table.height:
        return _no_rows(table, spec, stream, end_sequence)
    if spec.settled:
        return _read(table, spec, stream, end_sequence, None)
    if spec.interval == "event":
        # Times are then only labels, and no reason to refuse the events.
        with contextlib.suppress(DataError):
            survey = Survey(table, spec)
            return _read(table, survey.settle_roles(find_times=True), stream, end_sequence, survey)
    survey = Survey(table, spec)
    return _read(table, survey.settle_roles(find_times=spec.interval != "event"), stream, end_sequence, survey)


def read_for_prediction(frame: Any, spec: ModelSpec) -> Reading:
    """A table without the stream column is one stream, under that column's name."""
    table = as_frame(frame).for_model(spec)
    is_one = spec.stream_column in spec.columns or table.find(spec.stream_column, set(spec.columns)) is None
    return read_events(frame, spec, stream=spec.stream_column if is_one else None)


def _no_rows(table: Table, spec: ModelSpec, stream: str | None, end_sequence: bool) -> Reading:
    if stream is None or not end_sequence or not spec.settled:
        raise DataError('The body has no rows. Send one such as {"value": 1.5}, or a header and a line of CSV.')
    times = None if spec.time_column is None else np.zeros(0, np.int64)
    labels: dict[str, list[str]] = {name: [] for name in spec.categorical or []}
    events = Events(np.zeros(1, np.int64), np.ones(1, bool), np.zeros((0, len(spec.columns))), times, labels)
    return Reading(spec, [stream], events, replace(table, columns={}), {}, table.notes)


def _read(table: Table, spec: ModelSpec, stream: str | None, end_sequence: bool, survey: Survey | None) -> Reading:
    """`survey` is given while this table settles the spec."""
    sources = _find_sources(table, spec)
    codes, names = (None, [stream]) if stream is not None else _streams(table, spec, sources)
    values, labels = _values(table, spec, sources, survey)
    streams = np.arange(table.height) if codes is None and len(names) > 1 else codes
    time_sources, times = _time_sources(table, spec, sources), None
    if survey:
        spec, times = survey.settle_steps(spec, time_sources, streams)
    elif time_sources:
        times = read_times(table, time_sources, spec, streams).microseconds
    if times is not None:
        check_reach(table, time_sources[0], spec, values, times)

    counts, order = _grouping(codes, len(names), table.height, times)
    events = Events(counts, np.full(len(names), end_sequence), values, times, labels)
    if order is not None:
        events = replace(events, values=values.take(order, axis=0), times=None if times is None else times[order])
    unused, chose_targets = _unused(table, sources), survey is not None and survey.spec.targets is None
    if len(names) < table.height:
        series = mistakes.SeriesCheck(table, spec, times, codes)
        if stream is not None and spec.stream_column in sources and spec.stream_column not in spec.columns:
            series.by_label(sources[spec.stream_column])
        if chose_targets and stream is not None and not spec.aggregate and not labels:
            series.by_name(unused)
        if events.times is not None and spec.on_grid and not spec.aggregate:
            # One of several chosen targets may be a shop's or a meter's number instead.
            chosen = [sources[name] for name in spec.targets or [] if chose_targets and spec.columns[1:]]
            series.by_time(events.times, unused + chosen)
    notes = table.notes + (survey.notes if survey else [])
    notes += note_trailing_rows(spec, events, unused, chose_targets=chose_targets)
    return Reading(spec, names, events, table, sources, notes)


def _unused(table: Table, sources: dict[str, str]) -> list[str]:
    used = set(sources.values())
    return [name for name in table.columns if name not in used]


def _absent(spec: ModelSpec, sources: dict[str, str]) -> list[str]:
    tally = COUNT_TARGET if spec.aggregate == "count" else None
    return [name for name in spec.columns if name not in sources and name != tally]


def _find_sources(table: Table, spec: ModelSpec) -> dict[str, str]:
    wanted = [*spec.columns, *spec.time_columns, spec.stream_column]
    sources = {name: name for name in wanted if name in table.columns}
    for name in wanted if len(sources) < len(table.columns) else ():
        if name not in sources and (source := table.find(name, {*wanted, *sources.values()})) is not None:
            sources[name] = source
    if spec.aggregate == "count" and spec.targets == [COUNT_TARGET]:
        check_plans_are_marked(spec, sources)
    if absent := _absent(spec, sources):
        mistakes.check_absent_columns(table, spec, absent, _unused(table, sources))
    return sources


def _streams(table: Table, spec: ModelSpec, sources: dict[str, str]) -> tuple[np.ndarray | None, list[str]]:
    if spec.stream_column not in sources:
        raise DataError(
            f"No column {shown(spec.stream_column)} tells the streams apart among {listed(list(table.columns))}. "
            "Add it, create the model with another stream_column, or send the rows to one named stream."
        )
    return read_streams(table, sources[spec.stream_column])


def _values(
    table: Table, spec: ModelSpec, sources: dict[str, str], survey: Survey | None
) -> tuple[np.ndarray, dict[str, list[str]]]:
    columns = spec.columns
    check_size(table.height, len(columns), table.max_bytes)
    labels: dict[str, list[str]] = {name: [] for name in spec.categorical or []}
    numerals = {
        name: survey.profiles[sources[name]].numerals if survey else scan(table, sources[name], spec, seeks_mark=False)
        for name in columns
        if name in sources and name not in labels
    }
    mark = only_mark(found.mark for found in numerals.values())
    values = np.empty((table.height, len(columns)))
    for position, name in enumerate(columns):
        if name in numerals:
            values[:, position] = resolve(table, sources[name], name, numerals[name], spec, mark)
        elif name in sources:
            values[:, position], labels[name] = read_categories(table, sources[name], spec.missing_values)
        else:
            values[:, position] = np.nan if name in _absent(spec, sources) else 1.0
    return values, labels


def _time_sources(table: Table, spec: ModelSpec, sources: dict[str, str]) -> list[str]:
    if not (lacking := [name for name in spec.time_columns if name not in sources]):
        return [sources[name] for name in spec.time_columns]
    # An upload joins the parts of a time once, and sends the instant under the first one's name.
    first = table.columns.get(source := sources.get(spec.time_columns[0], ""))
    if isinstance(first, pl.Series) and getattr(first.dtype, "time_zone", None):
        return [source]
    raise DataError(
        f"The model takes its times from column {shown(lacking[0])}, but the body has only "
        f"{listed(list(table.columns))}. Add that column."
    )


def _grouping(
    codes: np.ndarray | None, streams: int, rows: int, times: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each stream's count of rows, and the order that groups rows by stream and time; None if they are in it."""
    if streams == rows and codes is None:
        return np.ones(streams, np.int64), None
    order = None
    if codes is None:
        counts = np.array([rows])
    elif np.count_nonzero(codes[1:] < codes[:-1]):
        # NumPy sorts 16-bit keys by radix, in linear time.
        order = np.argsort(codes.astype(np.uint16) if streams <= 2**16 else codes, kind="stable")
        counts = np.bincount(codes, minlength=streams)
    else:
        counts = np.diff(np.searchsorted(codes, np.arange(streams + 1)))
    if times is not None:
        gaps = np.diff(times if order is None else times[order])
        gaps[np.cumsum(counts)[:-1] - 1] = 0
        if backwards := np.count_nonzero(gaps < 0):
            # In a newest-first file, rows that share a time are reversed too.
            positions = np.arange(rows)[:: -1 if backwards > np.count_nonzero(gaps > 0) else 1]
            order = positions[np.lexsort([times[positions]] + ([] if codes is None else [codes[positions]]))]
    return counts, order


def warm_up() -> None:
    """Load what the first request would otherwise wait for."""
    grid.warm_up()
    read_events({"time": ["2024-01-01T00:00:00Z"], "value": ["1"]}, ModelSpec(), stream="warm")
