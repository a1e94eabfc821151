"""Streams: their status, forecasts and scores."""

from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from fastapi import APIRouter, Query, Request, Response

from bptt_engine.errors import DataError, NotFoundError
from bptt_engine.results import Results
from service import answers
from service.bodies import Json, read_document
from service.gateway import GatewayDependency
from service.ingest.changes import DeleteStream, DeleteStreams
from service.names import ModelName, StreamName
from service.routes.paging import Cursor, Limit, Search, page
from workers.store.model import Model

RANKED_VALUES_AT_ONCE = 2**15
"""Streams times columns times horizon. It keeps a read to about a megabyte, so that Redis goes on serving others."""
LEAST_VALUES_A_COLUMN = 16

MOST_SELECTION_BYTES = 16 * 2**20

router = APIRouter(prefix="/v1/models/{model}", tags=["streams"])


class Selection(msgspec.Struct, forbid_unknown_fields=True):
    """The streams that have one of these names, or whose names begin with the prefix."""

    names: list[str] = []
    prefix: Annotated[str, msgspec.Meta(min_length=1)] | None = None


def _describe(model: Model, streams: dict[str, int]) -> list[dict[str, Any]]:
    if not streams:
        return []
    slots = np.array(list(streams.values()))
    results = model.gather(slots, Results.streams)
    return [
        {"name": name, "id": stream_id, "next_offset": next_offset, **result}
        for name, stream_id, next_offset, result in zip(
            streams, model.stream_ids(slots), model.next_offsets(slots), results, strict=True
        )
    ]


Sort = Literal["skill", "last_event", "incident"]


def _ranks(results: Results, slots: np.ndarray, sort: Sort) -> np.ndarray:
    """The lowest is the worst, and NaN is unknown."""
    if sort == "skill":
        return results.skills(slots)
    standings = results.standings(slots)
    if sort == "last_event":
        return standings.last_events
    return np.where(standings.in_incident.any(axis=1), -np.inf, results.skills(slots))


def _worst_first(model: Model, slots: np.ndarray, sort: Sort) -> np.ndarray:
    if not len(slots):
        return slots
    values_a_stream = len(model.spec.columns) * max(model.spec.horizon, LEAST_VALUES_A_COLUMN)
    at_once, read = max(1, RANKED_VALUES_AT_ONCE // values_a_stream), partial(_ranks, sort=sort)
    parts = [model.gather(slots[first : first + at_once], read) for first in range(0, len(slots), at_once)]
    return slots[np.argsort(np.concatenate(parts), kind="stable")]


@router.get("/streams", response_model=answers.StreamPage)
def list_streams(
    model: ModelName,
    gateway: GatewayDependency,
    cursor: Cursor = 0,
    limit: Limit = 100,
    search: Search = "",
    sort: Annotated[
        Sort | None,
        Query(description="The worst skill, the longest silence or open incidents first, and unknown last."),
    ] = None,
) -> Response:
    opened = gateway.catalog.open_results(model)
    if sort:
        ranked = _worst_first(opened, opened.slots(search), sort)
        shown = ranked[cursor : cursor + limit].tolist()
        names = opened.names(set(shown))
        streams, total = {names[slot]: slot for slot in shown if slot in names}, len(ranked)
    else:
        streams, total = opened.streams(cursor, limit, search)
    return page("streams", _describe(opened, streams), cursor, limit, total)


@router.get("/streams/{stream}", response_model=answers.StreamStatus)
def get_stream(model: ModelName, stream: StreamName, gateway: GatewayDependency) -> Response:
    opened = gateway.catalog.open_results(model, stream)
    return Json(_describe(opened, {stream: opened.files.slot})[0])


@router.delete("/streams/{stream}", status_code=204)
async def delete_stream(model: ModelName, stream: StreamName, gateway: GatewayDependency) -> None:
    """Delete a stream with its history and backlog. The weights keep what they learned from it."""
    await gateway.ingest.change(model, DeleteStream(stream))


@router.post(
    "/delete-streams",
    response_model=answers.DeletedStreams,
    openapi_extra=answers.takes({"application/json": msgspec.json.schema(Selection)["$defs"]["Selection"]}),
)
async def delete_streams(model: ModelName, request: Request, gateway: GatewayDependency) -> Response:
    """Delete many streams at once. Names that the model does not have are passed over."""
    document = await read_document(request, MOST_SELECTION_BYTES)
    hint = 'Say which streams to delete, as {"names": ["a", "b"]} or {"prefix": "session-"}.'
    if not document:
        raise DataError(hint)
    try:
        selection = msgspec.convert(document, Selection)
    except msgspec.ValidationError as error:
        raise DataError(f"{str(error)[:200]}. {hint}") from None
    return Json({"deleted": await gateway.ingest.change(model, DeleteStreams(selection.names, selection.prefix))})


@router.get("/streams/{stream}/forecast", response_model=answers.Forecast)
def get_forecast(model: ModelName, stream: StreamName, gateway: GatewayDependency) -> Response:
    """The newest forecast."""
    results, slot = gateway.catalog.open_results(model, stream, forecasts=True).stream_results()
    if (forecast := results.forecast(slot)) is None:
        raise NotFoundError(
            f"No event of stream {stream!r} has been processed yet, other than plans. Ask again shortly, or post "
            "a row that has a target with wait=true."
        )
    return Json(forecast)


@router.get("/streams/{stream}/scores", response_model=answers.Scores)
def get_scores(
    model: ModelName,
    stream: StreamName,
    gateway: GatewayDependency,
    from_step: Annotated[int, Query(ge=0, lt=2**62)] = 0,
    limit: Annotated[int, Query(ge=1, le=100_000)] = 1000,
    newest: Annotated[bool, Query(description="The last `limit` steps, instead of those from `from_step`.")] = False,
) -> Response:
    """Per-step results that are still in the history, oldest first."""
    results, slot = gateway.catalog.open_results(model, stream).stream_results()
    return Json(results.scores(slot, None if newest else from_step, limit))
