"""The scrapes. Every figure is read from Redis, so any gateway gives the whole service's."""

import asyncio
import contextlib
import time
from typing import Annotated

from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric

from bptt_engine.errors import NotFoundError
from service.gateway import GatewayDependency
from service.metrics import streams
from service.metrics.families import model_families, service_families
from workers.store.errors import MigratingError
from workers.store.model import unknown_model

router = APIRouter(tags=["monitoring"])


class _Scrape(list[Metric]):
    def collect(self) -> list[Metric]:
        return self


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(gateway: GatewayDependency) -> Response:
    """Every model's metrics and the service's, for Prometheus."""

    def render() -> bytes:
        survey = gateway.catalog.survey()
        families = [*model_families(survey.models), *service_families(survey), *gateway.traffic.families()]
        return generate_latest(_Scrape(families))

    await gateway.traffic.flush()
    return Response(await asyncio.to_thread(render), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/metrics/streams", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_stream_metrics(
    gateway: GatewayDependency,
    model: Annotated[list[str] | None, Query(description="Repeat it for several. Without it, all models.")] = None,
) -> Response:
    """Each stream's band, score and incident, for Prometheus. Scrape it with `honor_labels`."""
    catalog = gateway.catalog
    if model:
        if not (names := sorted(set(model).intersection(catalog.names()))):
            raise unknown_model(model[0][:256])
    else:  # Where these series are written back, each scrape would otherwise add more.
        names = [name for name in catalog.names() if not name.startswith(streams.PREFIX)]
    opened = []
    for name in names:
        with contextlib.suppress(NotFoundError, MigratingError):  # One model must not silence the others.
            opened.append(catalog.open_results(name))
    text = streams.render(opened, gateway.settings.metrics_max_columns, time.time())
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
