"""Every stream's forecast as one table, made and sent a part at a time."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Annotated, Any, Literal, cast

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from bptt_engine.errors import NotFoundError
from bptt_engine.forecast_table import forecast_table, streams_at_once
from bptt_engine.results import Results
from bptt_engine.timeline.grid import format_times
from service.gateway import GatewayDependency
from service.names import ModelName
from service.spreadsheets import inert
from workers.store.catalog import Catalog
from workers.store.model import Model

router = APIRouter(prefix="/v1/models/{model}", tags=["streams"])

_JSON, _CSV, _PARQUET = "application/json", "text/csv", "application/vnd.apache.parquet"
_SCHEMAS: dict[str, Any] = {
    _JSON: {"schema": {"type": "array", "items": {"type": "object"}}},
    _CSV: {"schema": {"type": "string"}},
    _PARQUET: {"schema": {"type": "string", "format": "binary"}},
}


@router.get("/forecasts", response_class=Response, responses={200: {"content": _SCHEMAS}})
def get_forecasts(
    model: ModelName,
    gateway: GatewayDependency,
    table_format: Annotated[Literal["json", "csv", "parquet"], Query(alias="format")] = "json",
) -> Response:
    """Every stream's forecast, with one row for each stream and step."""
    parts = _parts(gateway.catalog, gateway.catalog.open_results(model, forecasts=True))
    first = next(parts)  # Once the answer has begun, a failure can only cut it short.
    media_type, write = _WRITERS[table_format]
    return StreamingResponse(write(chain([first], parts)), media_type=media_type)


def _parts(catalog: Catalog, model: Model) -> Iterator[pl.DataFrame]:
    """At least one, which may have no rows."""
    count, first_slot = streams_at_once(model.spec), 0
    while True:
        streams = model.streams_from(first_slot, count)
        part = _table(model, streams)
        # A stream that was deleted meanwhile may have left its slot to another.
        if gone := dict(streams.items() - model.streams_from(first_slot, count).items()):
            part = part.filter(~part.to_series(0).is_in(list(gone)))
        if catalog.open(model.name).keys != model.keys:
            raise NotFoundError(f"Model {model.name!r} was deleted while its forecasts were being read.")
        yield part
        if len(streams) < count:
            return
        first_slot = max(streams.values()) + 1


def _table(model: Model, streams: dict[str, int]) -> pl.DataFrame:
    """In the order of the streams' slots within each shard."""
    names, slots = np.array(list(streams), object), np.array(list(streams.values()), np.int64)
    if not streams:
        return forecast_table(Results(model.spec, model.files), [], slots)
    return pl.concat(forecast_table(results, names[at].tolist(), own) for results, own, at in model.results(slots))


def _spelled(column: pl.Series, spell: Callable[[pl.Series], list[str]]) -> pl.Series:
    """Each distinct value is spelled once."""
    distinct = column.drop_nulls().unique()
    return column.replace_strict(distinct, spell(distinct), return_dtype=pl.String) if len(distinct) else column


def _with_times_as_text(part: pl.DataFrame) -> pl.DataFrame:
    def as_text(times: pl.Series) -> pl.Series:
        zone = cast(pl.Datetime, times.dtype).time_zone or "UTC"
        return _spelled(times.to_physical(), lambda distinct: format_times(distinct.to_numpy(), zone))

    return part.with_columns(as_text(column) for column in part.iter_columns() if column.dtype == pl.Datetime)


def _write_json(parts: Iterable[pl.DataFrame]) -> Iterator[bytes]:
    yield b"["
    separator = b""
    for part in filter(len, parts):
        _with_times_as_text(part).write_json(rows := io.BytesIO())
        yield separator + rows.getbuffer()[1:-1]
        separator = b","
    yield b"]"


def _write_csv(parts: Iterable[pl.DataFrame]) -> Iterator[bytes]:
    for number, part in enumerate(parts):
        if not number:
            csv.writer(header := io.StringIO(), lineterminator="\n").writerow(map(inert, part.columns))
            yield header.getvalue().encode()
        texts = [column for column in part.iter_columns() if column.dtype == pl.String]
        safe = part.with_columns(_spelled(column, lambda cells: list(map(inert, cells))) for column in texts)
        _with_times_as_text(safe).write_csv(rows := io.BytesIO(), include_header=False)
        yield rows.getvalue()


class _Outbox(io.RawIOBase):
    """A file whose bytes are taken away as they are written."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


def _write_parquet(parts: Iterable[pl.DataFrame]) -> Iterator[bytes]:
    tables, outbox = (part.to_arrow() for part in parts), _Outbox()
    first = next(tables)
    with pq.ParquetWriter(outbox, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
            yield outbox.take()
    yield outbox.take()


_WRITERS = {"json": (_JSON, _write_json), "csv": (_CSV, _write_csv), "parquet": (_PARQUET, _write_parquet)}
