"""Probes. They need no token."""

from fastapi import APIRouter, Response

from service.bodies import Json
from service.gateway import GatewayDependency
from service.problems import problem

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def alive() -> Response:
    """The gateway is running."""
    return Json({"status": "alive"})


@router.get("/readyz")
def ready(gateway: GatewayDependency) -> Response:
    """Redis answers, and a trainer is alive and warmed up."""
    if not gateway.catalog.live_trainers():
        return problem(503, "No trainer is ready. Events are still accepted, and wait for one.")
    if not gateway.warm:
        return problem(503, "The gateway is still compiling its kernels.")
    return Json({"status": "ready"})
