"""A whole file's rows, typed and in time order, so that any split of them reads the same."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import Reading, as_frame, read_events
from bptt_engine.tables.table import Table


def sorted_for_upload(
    frame: Any, spec: ModelSpec, rest: Iterable[Table] = (), on_block: Callable[[Reading], None] = lambda _: None
) -> tuple[ModelSpec, pl.DataFrame]:
    """`frame` settles the spec, and `rest` has any further blocks of the file."""
    first = as_frame(frame).for_model(spec)
    many = first.find(spec.stream_column, spec.columns) is not None and spec.stream_column not in spec.columns
    blocks = []
    for table in chain([first], rest):
        reading = read_events(table, spec, stream=None if many else "upload")
        on_block(reading)
        blocks.append(_typed_rows(reading, many))
        spec = reading.spec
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
    rows = pl.DataFrame(columns | {name: reading.column(name) for name in spec.columns})
    return rows[np.argsort(events.times, kind="stable")] if many and events.times is not None else rows
