"""The way into a model: requests queue by model, and each group of them costs one write to Redis."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from bptt_engine.errors import BpttError
from service.bodies import LARGE_BYTES
from service.submissions import Accepted, Submission, apply
from workers.store.draft import Draft
from workers.store.errors import RedisError
from workers.store.writer import Writer

T = TypeVar("T")

GROUP_REQUESTS = 1024
GROUP_BYTES = 4 * 2**20
LARGE_AT_ONCE = 2
WRITING_THREADS = 32


class _Job(NamedTuple):
    work: Submission | Callable[[Draft], Any]
    answer: asyncio.Future


class Ingest:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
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
            spec = await self.change(model, lambda draft: draft.spec)
            # The spec may change before the events' turn, so only a refusal in the queue counts.
            with contextlib.suppress(BpttError):
                await asyncio.to_thread(submission.read_with, spec)
            return await self._queue(model, submission)

    async def change(self, model: str, edit: Callable[[Draft], T]) -> T:
        """Make any other change to a model, in order with its events. `edit` may run more than once."""
        return await self._queue(model, edit)

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)
        self._threads.shutdown()

    def _queue(self, model: str, work: Submission | Callable[[Draft], Any]) -> asyncio.Future:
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
            if not isinstance(group[0], Submission):
                return [self._writer.change(model, group[0])]
            keys = [submission.idempotency_key for submission in group if submission.idempotency_key]
            return self._writer.change(model, lambda draft: apply(draft, group), keys)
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
