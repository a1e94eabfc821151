"""Forecasts for sequences that are neither stored nor learned."""

import asyncio

from fastapi import APIRouter, Request, Response

from bptt_engine.errors import ConflictError
from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import PREDICTION_FILES, WEIGHTS_FILE
from bptt_engine.tables.columns import read_for_prediction
from bptt_engine.tables.formats import decode
from bptt_engine.timeline.admission import admit_for_prediction
from service import answers
from service.bodies import Json, read_body
from service.gateway import GatewayDependency
from service.names import ModelName
from service.routes.events import BODIES

router = APIRouter(prefix="/v1/models/{model}", tags=["streams"])


@router.post("/predict", response_model=answers.Predictions, openapi_extra=answers.takes(BODIES))
async def predict(model: ModelName, request: Request, gateway: GatewayDependency) -> Response:
    """Each stream's forecast from a fresh state, with its hidden state. Nothing is stored or learned."""
    headers, settings = request.headers, gateway.settings

    def prepare(body: bytes) -> tuple[ModelSpec, dict[str, bytes], list[str], Events]:
        shard = gateway.catalog.open_results(model, forecasts=True).leading_shard()
        spec, stored = shard.spec, shard.read([(name, 0, None) for name in PREDICTION_FILES])
        files = dict(zip(PREDICTION_FILES, stored, strict=True))
        if not files[WEIGHTS_FILE]:
            raise ConflictError(f"Model {model!r} has no weights yet. Send it events with wait=true first.")
        content_type, encoding = headers.get("content-type", ""), headers.get("content-encoding")
        table = decode(body, content_type, encoding=encoding, max_decoded_bytes=settings.max_decoded_bytes)
        reading = read_for_prediction(table, spec)
        return spec, files, reading.names, admit_for_prediction(spec, reading.names, reading.events)

    try:
        body = await read_body(request, settings.max_body_bytes, gateway.room)
        prepared = await asyncio.to_thread(prepare, body)
        return Json({"streams": await gateway.predictor.predict(*prepared)})
    finally:
        gateway.room.leave(request)
