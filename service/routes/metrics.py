"""The scrape. Every figure is read from Redis, so any gateway gives the whole service's."""

import asyncio

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric

from service.gateway import GatewayDependency
from service.metrics.families import model_families, service_families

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
