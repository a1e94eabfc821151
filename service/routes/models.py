"""Models: their specs, status, gradients and anomalies."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request, Response

from bptt_engine import diagnosis
from bptt_engine.spec import ModelSpec
from bptt_engine.timeline.admission import WHY_DROPPED
from service import answers
from service.bodies import Json, read_document
from service.concerns import concerns, gravest_first
from service.gateway import Gateway, GatewayDependency
from service.ingest.changes import CreateModel, DeleteSetAside, PatchSpec
from service.names import ModelName
from service.routes.paging import Cursor, Limit, Search, page
from workers.store import set_aside
from workers.store.model_state import ModelState

router = APIRouter(prefix="/v1/models", tags=["models"])

EntryNumber = Annotated[int, Path(ge=1, lt=2**62, description="From the model's `set_aside` list.")]


def describe(model: ModelState) -> dict[str, Any]:
    return {
        "name": model.name,
        "spec": model.spec.model_dump(mode="json"),
        "streams": model.streams,
        "events_accepted": model.events_accepted,
        "events_processed": model.events_processed,
        "events_late": model.events_late,
        "events_dropped": model.events_dropped,
        "dropped": [
            {"reason": reason, "events": count, "detail": WHY_DROPPED[reason]}
            for reason, count in model.dropped.items()
            if count
        ],
        "backlog": model.backlog,
        "newest_entry": max(0, model.next_entry - 1),
        "oldest_waiting_entry": model.oldest_waiting_entry,
        **model.report.summary(model.spec),
        "trainer": next(iter(model.trainers), None),
        "trainers": model.trainers,
        "set_aside": [
            {name: getattr(each, name) for name in answers.SetAside.model_fields} for each in model.set_aside
        ],
        "concerns": concerns(model),
    }


async def answer_with_status(gateway: Gateway, model: str, status_code: int = 200) -> Response:
    return Json(describe(await asyncio.to_thread(gateway.catalog.state, model)), status_code)


@router.get("", response_model=answers.ModelPage)
def list_models(
    gateway: GatewayDependency,
    cursor: Cursor = 0,
    limit: Annotated[int | None, Query(ge=1, le=1000, description="Without it, all of them.")] = None,
    search: Search = "",
    sort: Annotated[Literal["name", "concerns"], Query(description="`concerns` puts the gravest first.")] = "name",
) -> Response:
    catalog = gateway.catalog
    names = catalog.names(search)
    if sort == "concerns":
        names = gravest_first(catalog.states(names))
    limit = limit or len(names)
    shown = catalog.states(names[cursor : cursor + limit])
    return page("models", [describe(model) for model in shown], cursor, limit, len(names))


@router.get("/{model}", response_model=answers.ModelStatus)
async def get_model(model: ModelName, gateway: GatewayDependency) -> Response:
    return await answer_with_status(gateway, model)


@router.put(
    "/{model}",
    status_code=201,
    response_model=answers.ModelStatus,
    responses={200: {"model": answers.ModelStatus, "description": "It already has this spec"}},
    openapi_extra=answers.takes({"application/json": {"$ref": "#/components/schemas/ModelSpec"}}),
)
async def create_model(model: ModelName, request: Request, gateway: GatewayDependency) -> Response:
    """Create a model with a spec. Without this, the first events create it with the defaults."""
    spec = ModelSpec.parse(await read_document(request))
    is_new = await gateway.ingest.change(model, CreateModel(spec))
    return await answer_with_status(gateway, model, 201 if is_new else 200)


@router.patch(
    "/{model}",
    response_model=answers.ModelStatus,
    openapi_extra=answers.takes({"application/json": {"type": "object"}}),
)
async def change_model(model: ModelName, request: Request, gateway: GatewayDependency) -> Response:
    """Change a live model. The change applies to all later events. Some fields, such as `bounds`, reach queued ones."""
    await gateway.ingest.change(model, PatchSpec(await read_document(request)))
    return await answer_with_status(gateway, model)


@router.delete("/{model}", status_code=204)
def delete_model(model: ModelName, gateway: GatewayDependency) -> None:
    """Delete a model with its streams, backlog and snapshots."""
    gateway.catalog.delete(model)


@router.get("/{model}/gradients", response_model=answers.Gradients)
def get_gradients(model: ModelName, gateway: GatewayDependency) -> Response:
    state = gateway.catalog.state(model)
    return Json(diagnosis.gradients(state.report, state.spec))


@router.get("/{model}/anomalies", response_model=answers.AnomalyPage)
def list_anomalies(
    model: ModelName,
    gateway: GatewayDependency,
    cursor: Cursor = 0,
    limit: Limit = 100,
    stream: Annotated[str, Query(max_length=1024, description="Only those of the stream of this name.")] = "",
    sort: Annotated[
        Literal["newest", "score", "open"],
        Query(description="`score` puts the worst first, and `open` those whose incident goes on."),
    ] = "newest",
) -> Response:
    """The model's newest 1,000 anomalies. A stream also keeps its own newest 100."""
    opened = gateway.catalog.open(model, stream)
    recent = opened.stream_anomalies() if stream else opened.anomalies()
    if sort == "score":
        recent.sort(key=lambda anomaly: (anomaly["anomaly_score"], anomaly["surprise"] or 0), reverse=True)
    elif sort == "open":
        recent.sort(key=lambda anomaly: not anomaly["open"])
    shown = recent[cursor : cursor + limit]
    names = opened.names({anomaly["slot"] for anomaly in shown})
    named = [{"stream": names[anomaly.pop("slot")], **anomaly} for anomaly in shown if anomaly["slot"] in names]
    return page("anomalies", named, cursor, limit, len(recent))


@router.get("/{model}/set-aside/{entry}", response_model=dict[str, list[float | str | None]])
def get_set_aside_events(model: ModelName, entry: EntryNumber, gateway: GatewayDependency) -> Response:
    """The events that an entry had left when it was set aside, as columns."""
    return Json(set_aside.columns(gateway.catalog.open(model), entry))


@router.delete("/{model}/set-aside/{entry}", status_code=204)
async def delete_set_aside_events(model: ModelName, entry: EntryNumber, gateway: GatewayDependency) -> None:
    await gateway.ingest.change(model, DeleteSetAside(entry))
