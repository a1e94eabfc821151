"""Mutes: times that neither alarm nor teach."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from bptt_engine.mutes import describe_mute
from service import answers
from service.bodies import Json, read_document
from service.gateway import GatewayDependency
from service.ingest.changes import AddMute, DeleteMute
from service.names import ModelName
from workers.store.progress import Fate

router = APIRouter(prefix="/v1/models/{model}/mutes", tags=["mutes"])

Timeout = Annotated[
    float, Query(ge=0, le=3600, description="How long to wait until the steps that have passed are scored anew.")
]


@router.get("", response_model=answers.MuteList)
def list_mutes(model: ModelName, gateway: GatewayDependency) -> Response:
    spec = gateway.catalog.open(model).spec
    return Json({"mutes": [describe_mute(spec, mute) for mute in spec.mutes]})


@router.post(
    "",
    status_code=201,
    response_model=answers.StoredMute,
    responses={202: {"model": answers.StoredMute, "description": "It is stored, and a trainer has yet to take it up"}},
    openapi_extra=answers.takes({"application/json": {"$ref": "#/components/schemas/Mute"}}),
)
async def add_mute(
    model: ModelName, request: Request, gateway: GatewayDependency, timeout_seconds: Timeout = 30
) -> Response:
    """Mute from one time up to another, in all streams or in those named. The times may have passed."""
    mute, ticket = await gateway.ingest.change(model, AddMute(await read_document(request)))
    return Json(mute, 202 if await gateway.waiting.fate(ticket, timeout_seconds) is Fate.PENDING else 201)


@router.delete("/{mute}", status_code=204)
async def delete_mute(
    model: ModelName,
    mute: Annotated[str, Path(max_length=64, description="Its `id`.")],
    gateway: GatewayDependency,
    timeout_seconds: Timeout = 30,
) -> None:
    """Its steps alarm and teach again, as far as the history still has them."""
    await gateway.waiting.fate(await gateway.ingest.change(model, DeleteMute(mute)), timeout_seconds)
