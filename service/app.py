"""The gateway: it validates, stores and reads, and never trains. Any number of copies can share one Redis."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute

from service import dashboard, problems
from service.answers import Problem
from service.examples import add_examples
from service.gateway import Gateway
from service.guards import Guard
from service.metrics.traffic import CountRequests
from service.names import KeepEncodedSlashes
from service.prefix import StripPrefix
from service.routes import (
    events,
    forecasts,
    health,
    metrics,
    models,
    mutes,
    predictions,
    remote_write,
    snapshots,
    streams,
)
from service.settings import Settings


class App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}, {}]
        add_examples(document)
        return document


def create_app(settings: Settings) -> FastAPI:
    """The app comes up whether or not Redis does."""
    gateway = Gateway(settings)
    refusal = {
        "description": "A problem document",
        "content": {problems.MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
    }
    app = App(
        title="bptt",
        summary="Post event streams; get forecasts and anomaly scores from a network that keeps learning.",
        version=version("bptt"),
        lifespan=lambda _: gateway.running(),
        servers=[{"url": settings.root_path or "/"}],
        responses={"default": refusal},
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        redirect_slashes=False,
        docs_url=None,
        redoc_url=None,
        telemetry={"auto_configure": False},
    )
    app.state.gateway = gateway
    parts = events, streams, forecasts, predictions, models, mutes, snapshots, health, metrics, remote_write, dashboard
    routers = [part.router for part in parts]
    for router in routers:
        app.include_router(router)
    problems.answer_errors_as_problems(app)
    app.add_middleware(events.Shortcut)
    app.add_middleware(Guard, settings=settings)
    app.add_middleware(KeepEncodedSlashes)
    app.add_middleware(CountRequests, traffic=gateway.traffic)
    if settings.root_path:
        own_paths = {route.path for router in routers for route in router.routes if isinstance(route, APIRoute)}
        app.add_middleware(StripPrefix, prefix=settings.root_path, own_paths=own_paths)
    return app
