"""Snapshots of a model's weights and optimizer: saving, downloading and restoring them."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from bptt_engine.errors import BpttError, ConflictError, DataError, NotFoundError
from bptt_engine.state.snapshot import snapshot_spec
from service import answers
from service.bodies import Json, read_document, read_snapshot
from service.gateway import Gateway, GatewayDependency
from service.ingest.changes import DeleteSnapshot, RestoreSnapshot, SaveSnapshot
from service.names import ModelName
from service.routes.models import answer_with_status
from workers.store import snapshots
from workers.store.progress import Fate, Ticket

FILE_TYPE = "application/octet-stream"
FILE = {"type": "string", "format": "binary"}
KEPT = {"type": "string", "description": "The id of a kept snapshot, or `newest`."}
CHOICE = {"type": "object", "properties": {"snapshot": KEPT}, "required": ["snapshot"]}

router = APIRouter(prefix="/v1/models/{model}", tags=["snapshots"])


@router.post("/snapshots", status_code=201, response_model=answers.Snapshot)
async def save_snapshot(model: ModelName, gateway: GatewayDependency) -> Response:
    """Keep the weights and optimizer as last committed."""
    return Json(await gateway.ingest.change(model, SaveSnapshot(gateway.settings.max_snapshots)), 201)


@router.get("/snapshots", response_model=answers.SnapshotList)
def list_snapshots(model: ModelName, gateway: GatewayDependency) -> Response:
    return Json({"snapshots": snapshots.listing(gateway.catalog.open(model))})


@router.get("/snapshots/{id}", response_class=Response, responses={200: {"content": {FILE_TYPE: {"schema": FILE}}}})
def download_snapshot(model: ModelName, id: str, gateway: GatewayDependency) -> Response:
    """A file for `Learner.load`, or for a restore in any service."""
    data = snapshots.load(gateway.catalog.open(model), id)
    return Response(data, 200, {"content-disposition": f'attachment; filename="{id}.safetensors"'}, FILE_TYPE)


@router.delete("/snapshots/{id}", status_code=204)
async def delete_snapshot(model: ModelName, id: str, gateway: GatewayDependency) -> None:
    await gateway.ingest.change(model, DeleteSnapshot(id))


@router.post(
    "/restore",
    response_model=answers.ModelStatus,
    responses={202: {"model": answers.ModelStatus, "description": "Queued behind earlier events"}},
    openapi_extra=answers.takes({"application/json": CHOICE, FILE_TYPE: FILE}),
)
async def restore_snapshot(
    model: ModelName,
    request: Request,
    gateway: GatewayDependency,
    timeout_seconds: Annotated[float, Query(ge=0, le=3600)] = 60,
) -> Response:
    """Roll back to a kept snapshot or an uploaded file, after the events accepted so far. Offsets never rewind.

    A model that is new, or has had no events, takes the snapshot's spec.
    """
    try:
        ticket = await _queue_restore(gateway, request, model)
    finally:
        gateway.snapshot_room.leave(request)
    fate = await gateway.waiting.fate(ticket, timeout_seconds)
    if fate is Fate.DELETED:
        raise NotFoundError(f"Model {model!r} was deleted before it was restored.")
    if fate is Fate.SET_ASIDE:
        raise ConflictError("The trainer could not use this snapshot. The model's set_aside list says why.")
    return await answer_with_status(gateway, model, 200 if fate is Fate.PROCESSED else 202)


async def _queue_restore(gateway: Gateway, request: Request, model: str) -> Ticket:
    data = await _chosen_snapshot(gateway, request, model)
    spec = await asyncio.to_thread(snapshot_spec, data)
    return await gateway.ingest.change(model, RestoreSnapshot(data, spec))


async def _chosen_snapshot(gateway: Gateway, request: Request, model: str) -> bytes:
    if request.headers.get("content-type", "").startswith(FILE_TYPE):
        return await read_snapshot(request, gateway.snapshot_room)
    hint = f"To upload a snapshot, send it with the Content-Type {FILE_TYPE}."
    try:
        choice = await read_document(request)
    except BpttError as error:
        error.add_note(hint)
        raise
    if list(choice) != ["snapshot"] or not isinstance(choice["snapshot"], str):
        raise DataError(f'Name the snapshot to restore as {{"snapshot": "<id>"}}. {hint}')
    return await asyncio.to_thread(_kept_snapshot, gateway, model, choice["snapshot"])


def _kept_snapshot(gateway: Gateway, model: str, snapshot_id: str) -> bytes:
    opened = gateway.catalog.open(model)
    if snapshot_id == "newest":
        if not (kept := snapshots.listing(opened)):
            raise NotFoundError(f"Model {model!r} has no snapshot yet. POST to its /snapshots to save one.")
        snapshot_id = kept[-1].id
    return snapshots.load(opened, snapshot_id)
