"""The HTTP server around the app, and what becomes of requests under way when it stops."""

import asyncio
import socket

import uvicorn
from starlette.types import Message, Receive, Scope, Send

from service.app import create_app
from service.problems import problem
from service.settings import Settings

# Longer than clients and load balancers keep idle connections, so that they are the ones to close them.
KEEP_ALIVE_SECONDS = 75
DRAIN_SECONDS = 2
CUT_SHORT = (
    "The gateway is stopping. Events may have been stored, in part if streaming, so resend them with the same offset "
    "or Idempotency-Key."
)


class Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        self._app = create_app(settings)
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that wait for a trainer have their events stored, so they get their 202 now."""
        self._app.state.gateway.waiting.stop()
        await super().shutdown(sockets)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Uvicorn cancels the requests that outlast the drain, and would answer them with 500."""
        begun = scope["type"] != "http"

        async def note_beginning(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await self._app(scope, receive, note_beginning)
        except asyncio.CancelledError:
            if begun:
                raise
            await problem(503, CUT_SHORT, {"connection": "close"})(scope, receive, send)
