"""From a table to events: the one reader behind the gateway, the commands and the library."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from bptt_engine.errors import DataError
from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from bptt_engine.tables import mistakes
from bptt_engine.tables.labels import check_stream_name, read_categories, read_streams
from bptt_engine.tables.numerals import proven_mark, resolve, scan
from bptt_engine.tables.roles import COUNT_TARGET, Survey, settle_roles
from bptt_engine.tables.table import Table, as_frame, as_text, check_size, find_column, listed, shown
from bptt_engine.tables.times import Times, read_times
from bptt_engine.timeline import grid

__all__ = ["Reading", "Table", "as_frame", "read_events", "sorted_for_upload", "warm_up"]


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
        used = set(self.sources.values())
        ignored = [name[:256] for name in self.table.columns if name not in used]
        absent = [name for name in self.spec.columns if name not in self.sources and not _is_tally(self.spec, name)]
        found = {"ignored_columns": ignored, "absent_columns": absent if len(self.table) else []}
        return {kind: names for kind, names in found.items() if names}

    @cached_property
    def description(self) -> dict[str, Any]:
        """How the body was read, ready for JSON."""
        spec, events, survey = self.spec, self.events, Survey(self.table, self.spec)
        roles = {spec.stream_column: "stream"} | dict.fromkeys(spec.time_columns, "time")
        for role, names in (("target", spec.targets), ("covariate", spec.covariates), ("outcome", spec.outcomes)):
            roles |= {name: f"categorical {role}" if name in events.labels else role for name in names or []}
        used = {source: roles[name] for name, source in self.sources.items()}
        times = None if events.times is None or not len(events) else events.times
        span = [None, None] if times is None else grid.format_times(np.array([times.min(), times.max()]))
        return self.table.notes | {
            "rows": len(events),
            "streams": len(self.names),
            "columns": {name[:256]: used.get(name) or _why_ignored(survey, name) for name in self.table.columns},
            "time_format": spec.time_format,
            "decimal_mark": spec.decimal_mark,
            "first_time": span[0],
            "last_time": span[1],
            "missing": dict(zip(spec.columns, np.isnan(events.values).sum(axis=0).tolist(), strict=True)),
            "first_rows": {
                name: [
                    None if value != value else events.labels[name][int(value)] if name in events.labels else value
                    for value in column
                ]
                for name, column in zip(spec.columns, events.values[:5].T.tolist(), strict=True)
            },
        }


def _why_ignored(survey: Survey, name: str) -> str:
    kind = survey.kind(name) if len(survey.table) else "empty"
    return f"ignored ({(survey.why_no_target(name) or 'not in the spec') if kind == 'numbers' else kind})"


def read_events(frame: Any, spec: ModelSpec, *, stream: str | None, end_sequence: bool = False) -> Reading:
    """Read the events of one stream or, with `stream=None`, of those that `spec.stream_column` names."""
    table = as_frame(frame)
    if stream is not None:
        check_stream_name(stream)
    if not table.height:
        return _no_rows(table, spec, stream, end_sequence)
    if spec.settled:
        return _read(table, spec, stream, end_sequence, None)
    survey = Survey(table, spec)
    fields = settle_roles(survey)
    if spec.interval == "event" and "time_column" in fields:
        # Times are then only labels, and no reason to refuse the events.
        with contextlib.suppress(DataError):
            return _read(table, _with(spec, fields), stream, end_sequence, survey)
        del fields["time_column"]
    return _read(table, _with(spec, fields), stream, end_sequence, survey)


def _with(spec: ModelSpec, fields: dict[str, Any]) -> ModelSpec:
    return ModelSpec.parse(spec.model_dump() | fields)


def _no_rows(table: Table, spec: ModelSpec, stream: str | None, end_sequence: bool) -> Reading:
    if stream is None or not end_sequence or not spec.settled:
        raise DataError(
            'The body has no rows. Send at least one, such as {"value": 1.5}, or a header and a line of CSV.'
        )
    times = None if spec.time_column is None else np.zeros(0, np.int64)
    labels: dict[str, list[str]] = {name: [] for name in spec.categorical or []}
    events = Events(np.zeros(1, np.int64), np.ones(1, bool), np.zeros((0, len(spec.columns))), times, labels)
    return Reading(spec, [stream], events, replace(table, columns={}), {})


def _read(table: Table, spec: ModelSpec, stream: str | None, end_sequence: bool, survey: Survey | None) -> Reading:
    """`survey` is given while this table settles the spec."""
    sources = _find_sources(table, spec)
    codes, names = _streams(table, spec, sources, stream)
    values, labels = _values(table, spec, sources, survey)
    times = None
    if spec.time_column is not None:
        streams = np.arange(table.height) if codes is None and len(names) > 1 else codes
        times = read_times(table, _time_sources(table, spec, sources), spec, streams)
    if survey is not None:
        spec = _with(spec, _settle_steps(spec, times, codes))
        if survey.spec.targets is None and stream is not None and not spec.aggregate and not labels:
            mistakes.check_series_by_name(table, [name for name in table.columns if name not in sources.values()])

    counts, order = _grouping(codes, len(names), table.height, times and times.microseconds)
    moments = None if times is None else times.microseconds if order is None else times.microseconds[order]
    if times and moments is not None and len(names) < table.height and spec.on_grid and not spec.aggregate:
        repeats = np.count_nonzero(moments[1:] == moments[:-1])
        if repeats >= max(2, table.height / 4):
            mistakes.check_series_by_time(table, _separators(table, spec, sources, survey), times.microseconds, codes)
    ends = np.ones(len(names), bool) if end_sequence else np.zeros(len(names), bool)
    events = Events(counts, ends, values if order is None else values.take(order, axis=0), moments, labels)
    return Reading(spec, names, events, table, sources)


def _is_tally(spec: ModelSpec, name: str) -> bool:
    return name == COUNT_TARGET and spec.aggregate == "count"


def _find_sources(table: Table, spec: ModelSpec) -> dict[str, str]:
    columns = spec.columns
    wanted = [*columns, *spec.time_columns, spec.stream_column]
    sources = {name: name for name in wanted if name in table.columns}
    for name in wanted if len(sources) < len(table.columns) else ():
        if name not in sources and (source := find_column(table, name, {*wanted, *sources.values()})) is not None:
            sources[name] = source
    if absent := [name for name in columns if name not in sources and not _is_tally(spec, name)]:
        mistakes.check_absent_columns(
            table, spec, absent, [name for name in table.columns if name not in sources.values()]
        )
    return sources


def _streams(
    table: Table, spec: ModelSpec, sources: dict[str, str], stream: str | None
) -> tuple[np.ndarray | None, list[str]]:
    source = sources.get(spec.stream_column)
    if stream is not None:
        names_streams = table.height > 1 and spec.stream_column not in spec.columns
        if source is not None and names_streams and as_text(table, source).drop_nulls().n_unique() > 1:
            raise mistakes.several_series(table, source)
        return None, [stream]
    if source is None:
        raise DataError(
            f"No column {shown(spec.stream_column)} tells the streams apart among {listed(list(table.columns))}. "
            "Add it, create the model with another stream_column, or send the rows to one named stream."
        )
    return read_streams(table, source)


def _values(
    table: Table, spec: ModelSpec, sources: dict[str, str], survey: Survey | None
) -> tuple[np.ndarray, dict[str, list[str]]]:
    columns, categorical = spec.columns, spec.categorical or []
    check_size(table.height, len(columns), table.max_bytes)
    numerals = {
        name: survey.numerals(sources[name]) if survey else scan(table, sources[name], spec, thorough=False)
        for name in columns
        if name in sources and name not in categorical
    }
    mark = proven_mark(numerals.values())
    values = np.empty((table.height, len(columns)))
    labels: dict[str, list[str]] = {name: [] for name in categorical}
    for position, name in enumerate(columns):
        if name in numerals:
            values[:, position] = resolve(table, sources[name], numerals[name], spec, mark, spec.units.get(name))
        elif name in sources:
            values[:, position], labels[name] = read_categories(table, sources[name], spec.missing_values)
        else:
            values[:, position] = 1.0 if _is_tally(spec, name) else np.nan
    return values, labels


def _time_sources(table: Table, spec: ModelSpec, sources: dict[str, str]) -> list[str]:
    found = [sources[name] for name in spec.time_columns if name in sources]
    if len(found) == len(spec.time_columns):
        return found
    # An upload joins the parts of a time once, and sends the instant under the first one's name.
    first = table.columns[sources[spec.time_columns[0]]] if spec.time_columns[0] in sources else None
    if isinstance(first, pl.Series) and getattr(first.dtype, "time_zone", None):
        return found[:1]
    lacking = next(name for name in spec.time_columns if name not in sources)
    raise DataError(
        f"The model takes its times from column {shown(lacking)}, but the body has only "
        f"{listed(list(table.columns))}. Add that column."
    )


def _settle_steps(spec: ModelSpec, times: Times | None, codes: np.ndarray | None) -> dict[str, Any]:
    if times is None:
        if spec.aggregate or spec.interval not in (None, "event"):
            raise DataError(
                f"The spec sets {'aggregate' if spec.aggregate else 'an interval'}, which needs times, but no column "
                "holds any. Add one, or create the model with time_column and time_format."
            )
        return {"interval": "event"}
    interval = spec.interval if spec.on_grid else "event"
    if spec.aggregate and interval is None:
        interval = grid.regular_interval(times.microseconds if codes is None else times.microseconds[codes == 0], spec)
        if interval is None:
            raise DataError(
                "These times are too few or too irregular to show what aggregate should combine. Create the model "
                "with an interval too, such as 1m or 1h."
            )
    return {"interval": interval, "time_format": spec.time_format or times.format}


def _separators(table: Table, spec: ModelSpec, sources: dict[str, str], survey: Survey | None) -> list[str]:
    """The columns that might name a series: the unused ones, and whole numbers that were just taken for targets."""
    guessed = [sources[name] for name in spec.targets or []] if survey and survey.spec.targets is None else []
    whole = [name for name in guessed if survey and len(guessed) > 1 and survey.is_whole(name)]
    return [name for name in table.columns if name not in sources.values() or name in whole]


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


def sorted_for_upload(frame: Any, spec: ModelSpec, rest: Iterable[Table] = ()) -> tuple[ModelSpec, pl.DataFrame]:
    """Give a file's rows typed and in time order, so that any split of them reads the same.

    `frame` settles the spec, and `rest` has any further blocks of the file.
    """
    table = as_frame(frame)
    many = find_column(table, spec.stream_column, spec.columns) is not None and spec.stream_column not in spec.columns
    stream = None if many else "upload"
    reading = read_events(table, spec, stream=stream)
    spec = reading.spec
    blocks = [_typed_rows(reading, many), *(_typed_rows(read_events(each, spec, stream=stream), many) for each in rest)]
    # Streams advance together, as they would have live, so that their windows train in one batch.
    if not spec.time_columns:
        rows, turn = pl.concat(blocks, rechunk=False), pl.int_range(pl.len()).over(spec.stream_column)
        return spec, rows.sort(turn, maintain_order=True) if many else rows
    time = spec.time_columns[0]
    if blocks[0][time].to_physical()[0] > blocks[-1][time].to_physical()[0]:
        blocks.reverse()  # In a newest-first file, rows that share a time are reversed too.
    rows = pl.concat(blocks, rechunk=False)
    return spec, rows if rows[time].is_sorted() else rows.sort(time, maintain_order=True)


def _typed_rows(reading: Reading, many: bool) -> pl.DataFrame:
    spec, events, columns = reading.spec, reading.events, {}
    if many:
        owners = np.repeat(np.arange(len(reading.names)), events.counts)
        columns[spec.stream_column] = pl.Series(reading.names).gather(owners)
    if events.times is not None:
        columns[spec.time_columns[0]] = pl.Series(events.times).cast(pl.Datetime("us", "UTC"))
    for name, cells in zip(spec.columns, events.values.T, strict=True):
        column = pl.Series(cells, nan_to_null=True)
        labels = events.labels.get(name)
        columns[name] = column if labels is None else pl.Series(labels, dtype=pl.String).gather(column.cast(pl.Int64))
    rows = pl.DataFrame(columns)
    return rows[np.argsort(events.times, kind="stable")] if many and events.times is not None else rows


def warm_up() -> None:
    """Load what the first request would otherwise wait for."""
    grid.warm_up()
    read_events({"time": ["2024-01-01T00:00:00Z"], "value": ["1"]}, ModelSpec(), stream="warm")
