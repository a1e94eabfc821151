"""Requests that wait for a trainer. Those of one model share a look at Redis after each of its commits."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import redis

from workers.store.errors import RedisError
from workers.store.progress import Fate, Ticket, fates

RECHECK_SECONDS = 0.5
"""In case a commit went unheard."""


@dataclass
class _Watch:
    waiters: dict[asyncio.Future[Fate], Ticket] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task | None = None


class Waiting:
    def __init__(self, client: redis.Redis) -> None:
        self._client = client
        self._watches: dict[str, _Watch] = {}
        self._stopped = False

    def stop(self) -> None:
        """Nobody waits any longer, or again."""
        self._stopped = True
        for watch in self._watches.values():
            for answer in watch.waiters:
                if not answer.done():
                    answer.set_result(Fate.PENDING)

    def notice_commit(self, incarnation: str) -> None:
        if watch := self._watches.get(incarnation):
            watch.changed.set()

    async def fate(self, ticket: Ticket, timeout_seconds: float) -> Fate:
        if not ticket.entries:
            return Fate.PROCESSED
        if self._stopped:
            return Fate.PENDING
        if not (watch := self._watches.get(ticket.incarnation)):
            watch = self._watches[ticket.incarnation] = _Watch()
            watch.task = asyncio.create_task(self._watch(ticket.incarnation, watch))
        answer = asyncio.get_running_loop().create_future()
        watch.waiters[answer] = ticket
        watch.changed.set()  # The commit may have come already.
        try:
            return await asyncio.wait_for(answer, timeout_seconds)
        except TimeoutError:
            return Fate.PENDING
        finally:
            watch.waiters.pop(answer, None)

    async def _watch(self, incarnation: str, watch: _Watch) -> None:
        try:
            while waiters := dict(watch.waiters):
                watch.changed.clear()
                with contextlib.suppress(RedisError):
                    found = await asyncio.to_thread(fates, self._client, list(waiters.values()))
                    for answer, fate in zip(waiters, found, strict=True):
                        if fate is not Fate.PENDING and not answer.done():
                            answer.set_result(fate)
                            del watch.waiters[answer]
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(watch.changed.wait(), RECHECK_SECONDS)
        finally:
            del self._watches[incarnation]
