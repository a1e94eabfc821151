"""Requests queue by model, and each group of them costs one write to Redis."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from bptt_engine.errors import BpttError, NotFoundError
from service.bodies import LARGE_BYTES
from service.ingest.changes import Change, Result, store_change
from service.ingest.events import store_events
from service.ingest.submission import Accepted, Submission
from workers.store.catalog import Catalog
from workers.store.errors import RedisError
from workers.store.writer import Writer

GROUP_REQUESTS = 1024
GROUP_BYTES = 4 * 2**20
LARGE_AT_ONCE = 2
WRITING_THREADS = 32


class _Job(NamedTuple):
    work: Submission | Change[Any]
    answer: asyncio.Future


class Ingest:
    def __init__(self, writer: Writer, catalog: Catalog) -> None:
        self._writer, self._catalog = writer, catalog
        self._queues: dict[str, deque[_Job]] = {}
        self._tasks: set[asyncio.Task] = set()
        self._threads = ThreadPoolExecutor(WRITING_THREADS, "ingest")
        self._room_for_large = asyncio.Semaphore(LARGE_AT_ONCE)

    async def submit(self, model: str, submission: Submission) -> Accepted:
        """Returns once the events are durable. A `BpttError` means that nothing was stored."""
        if submission.size < LARGE_BYTES:
            return await self._queue(model, submission)
        # It is read before it joins the queue, so that small ones need not wait for that.
        async with self._room_for_large:
            await asyncio.to_thread(self._read_ahead, model, submission)
            return await self._queue(model, submission)

    async def change(self, model: str, change: Change[Result]) -> Result:
        """Make any other change to a model, in order with its events."""
        return await self._queue(model, change)

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)
        self._threads.shutdown()

    def _read_ahead(self, model: str, submission: Submission) -> None:
        try:
            spec = self._catalog.open(model).spec
        except NotFoundError:
            spec = None
        # The spec may change before the events' turn, so only a refusal in the queue counts.
        with contextlib.suppress(BpttError):
            submission.read_with(spec)

    def _queue(self, model: str, work: Submission | Change[Any]) -> asyncio.Future:
        if model not in self._queues:
            self._queues[model] = deque()
            task = asyncio.create_task(self._drain(model))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        answer = asyncio.get_running_loop().create_future()
        self._queues[model].append(_Job(work, answer))
        return answer

    async def _drain(self, model: str) -> None:
        queue, loop = self._queues[model], asyncio.get_running_loop()
        try:
            while queue:
                group = _next_group(queue)
                outcomes = await loop.run_in_executor(self._threads, self._write, model, [job.work for job in group])
                if isinstance(outcomes[0], RedisError):
                    # Those behind would each wait out the same timeout.
                    group, outcomes = [*group, *queue], [*outcomes, *[outcomes[0]] * len(queue)]
                    queue.clear()
                for (_, answer), outcome in zip(group, outcomes, strict=True):
                    if not answer.done():
                        (answer.set_exception if isinstance(outcome, Exception) else answer.set_result)(outcome)
        finally:
            del self._queues[model]

    def _write(self, model: str, group: Sequence[Any]) -> Sequence[Any]:
        try:
            if isinstance(group[0], Submission):
                return store_events(self._writer, model, group)
            return [store_change(self._writer, model, group[0])]
        except Exception as error:
            if len(group) == 1 or isinstance(error, RedisError):
                return [error] * len(group)
        # Nothing was stored. One request may have been too much for the queue, or may have hit a bug: the others
        # should not share its fate.
        half = len(group) // 2
        return [*self._write(model, group[:half]), *self._write(model, group[half:])]


def _next_group(queue: deque[_Job]) -> list[_Job]:
    """A run of submissions, or one job of another kind."""
    group, size = [queue.popleft()], 0
    while isinstance(last := group[-1].work, Submission) and queue and isinstance(queue[0].work, Submission):
        size += last.size
        if len(group) == GROUP_REQUESTS or size + queue[0].work.size > GROUP_BYTES:
            break
        group.append(queue.popleft())
    return group
