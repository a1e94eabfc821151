"""Serving under a sub-path of a proxy. The proxy need not take it off, which most do by decoding the whole path."""

from collections.abc import Collection

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class StripPrefix:
    """Paths without the prefix pass as they are, so that probes and Prometheus can come directly."""

    def __init__(self, app: ASGIApp, prefix: str, own_paths: Collection[str]) -> None:
        """`own_paths` are the routes' paths, one of which may begin as the prefix does: `/api/v1/write` and `/api`."""
        self._app, self._prefix, self._own_paths = app, prefix, own_paths
        self._raw_folder = f"{prefix}/".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in self._own_paths:
            if scope["path"] == self._prefix:
                # The dashboard's links are relative to a folder.
                await RedirectResponse(f"{self._prefix}/")(scope, receive, send)
                return
            if scope["raw_path"].startswith(self._raw_folder):
                scope["path"] = scope["path"][len(self._prefix) :]
                scope["raw_path"] = scope["raw_path"][len(self._prefix) :]
        await self._app(scope, receive, send)
