"""What the routes of one gateway share, and the work that it does in the background."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request

from bptt_engine.errors import BpttError
from bptt_engine.forecasting import reading
from bptt_engine.tables import columns
from service.bodies import Room
from service.ingest import Ingest
from service.ingest.changes import ExpireStreams
from service.metrics.traffic import Traffic
from service.predictor import Predictor
from service.settings import Settings
from service.waiting import Waiting
from workers.store import connect_if_fit
from workers.store.catalog import Catalog
from workers.store.draft import Limits
from workers.store.errors import RedisError
from workers.store.progress import hear_commits
from workers.store.writer import Writer

EXPIRY_POLL_SECONDS = 1.0
LONGEST_EXPIRY_PAUSE_SECONDS = 10.0
"""A model can be replaced by one whose streams expire sooner."""


class Gateway:
    def __init__(self, settings: Settings) -> None:
        if not settings.redis_url:
            raise ValueError("A gateway needs a Redis: set BPTT_REDIS_URL.")
        self.settings, self._redis_url = settings, settings.redis_url
        self._client = connect_if_fit(settings.redis_url, accept_data_loss=settings.accept_data_loss)
        limits = Limits(*(getattr(settings, limit.name) for limit in dataclasses.fields(Limits)))
        self.catalog = Catalog(self._client)
        self.ingest = Ingest(Writer(self._client, limits), self.catalog)
        self.room, self.snapshot_room = Room(), Room(places=1)
        self.waiting = Waiting(self._client)
        self.traffic = Traffic(self._client)
        self.predictor = Predictor()
        self.warm = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        chores = [self._warm_up(), hear_commits(self._redis_url, self.waiting.notice_commit), self._expire_streams()]
        tasks = list(map(asyncio.create_task, [*chores, self.traffic.keep_flushing()]))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self.predictor.close()
            await self.ingest.close()
            self._client.close()

    async def _warm_up(self) -> None:
        await asyncio.to_thread(columns.warm_up)
        await asyncio.to_thread(reading.warm_up)
        self.warm = True

    async def _expire_streams(self) -> None:
        due: dict[str, float] = {}
        while True:
            await asyncio.sleep(EXPIRY_POLL_SECONDS)
            with contextlib.suppress(RedisError):
                models = await asyncio.to_thread(self.catalog.models_that_expire_streams)
                due = {model: due.get(model, 0) for model in models}
                for model in models:
                    if due[model] <= time.time():
                        with contextlib.suppress(BpttError):
                            next_due = await self.ingest.change(model, ExpireStreams())
                            due[model] = min(next_due, time.time() + LONGEST_EXPIRY_PAUSE_SECONDS)


def gateway_of(request: Request) -> Gateway:
    return request.app.state.gateway


async def _dependency(request: Request) -> Gateway:
    """Asynchronous, or FastAPI would give it a thread."""
    return gateway_of(request)


GatewayDependency = Annotated[Gateway, Depends(_dependency)]
