"""Prometheus as a sender. It sends a batch again after a 5xx, and drops it after anything else."""

import asyncio

from fastapi import APIRouter, Request, Response

from bptt_engine.errors import BpttError, UnknownFormatError
from service.answers import takes
from service.bodies import read_body
from service.gateway import Gateway, GatewayDependency
from service.problems import problem
from service.remote_write.feed import AddSamples
from service.remote_write.wire import Decoded, Refusal, Samples, decode
from workers.store import metric_types
from workers.store.errors import BacklogFullError, StoreFullError
from workers.store.model import parse_spec
from workers.store.samples import enlist

MEDIA_TYPE = "application/x-protobuf"
REASONS_SHOWN = 3

router = APIRouter(tags=["monitoring"])


@router.post(
    "/api/v1/write", status_code=204, openapi_extra=takes({MEDIA_TYPE: {"type": "string", "format": "binary"}})
)
async def remote_write(request: Request, gateway: GatewayDependency) -> Response:
    """Prometheus remote write 1.0. A 400 names the series that were refused; all others are stored."""
    content_type = request.headers.get("content-type", MEDIA_TYPE).replace(" ", "")
    encoding = request.headers.get("content-encoding", "snappy")
    if content_type not in (MEDIA_TYPE, f"{MEDIA_TYPE};proto=prometheus.WriteRequest") or encoding != "snappy":
        raise UnknownFormatError(
            f"This route takes remote write 1.0: {MEDIA_TYPE} in snappy. In Prometheus, leave protobuf_message out."
        )
    body = await read_body(request, gateway.settings.max_body_bytes)
    metrics, refusals, _, label_sets = await asyncio.to_thread(_decode_within_cap, gateway, body)
    try:
        for found in await asyncio.gather(*(_store(gateway, *metric, label_sets) for metric in metrics.items())):
            refusals += found
    except (BacklogFullError, StoreFullError) as error:
        return problem(503, str(error))
    if not refusals:
        return Response(status_code=204)
    reasons = list(dict.fromkeys(refusal.reason for refusal in refusals))[:REASONS_SHOWN]
    count = sum(refusal.series for refusal in refusals)
    return problem(400, f"Refused {count:,} series, and stored any others. {' '.join(reasons)}")


def _decode_within_cap(gateway: Gateway, body: bytes) -> Decoded:
    settings = gateway.settings
    metrics, refusals, columns, _ = decoded = decode(body, settings.max_decoded_bytes)
    if columns:
        metric_types.declare(gateway.catalog, columns)
    places = enlist(gateway.catalog.client, list(metrics), settings.remote_write_max_models)
    if surplus := [name for name, has_place in zip(metrics, places, strict=True) if not has_place]:
        reason = (
            f"There is no room for the metric {surplus[0]!r}: remote write feeds {settings.remote_write_max_models:,} "
            "models at most (BPTT_REMOTE_WRITE_MAX_MODELS). Raise that, delete models, or send fewer with "
            "write_relabel_configs."
        )
        refusals.append(Refusal(sum(len(metrics.pop(name).names) for name in surplus), reason))
    return decoded


async def _store(gateway: Gateway, model: str, samples: Samples, label_sets: dict[str, str]) -> list[Refusal]:
    settings = gateway.settings
    spec = parse_spec(settings.remote_write_spec.encode())
    change = AddSamples(samples, label_sets, spec, settings.remote_write_max_series)
    try:
        return await gateway.ingest.change(model, change)
    except (BacklogFullError, StoreFullError):
        raise
    except BpttError as error:
        return [Refusal(len(samples.names), str(error))]
