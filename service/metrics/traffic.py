"""Request latency and refusals: counted in memory, and added to Redis's totals once a second."""

import asyncio
import contextlib
from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate
from time import perf_counter

import redis
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.guards import PROBES
from service.metrics.families import bucket_labels
from workers.store.errors import RedisError
from workers.store.traffic import Totals

FLUSH_SECONDS = 1.0
LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0)
BUCKETS = bucket_labels(LATENCY_BOUNDS)
USUAL_REFUSALS = ("400", "401", "403", "404", "409", "413", "415", "422", "429", "500", "503")
"""Exported from zero, or Prometheus would miss the first of each."""
UNCOUNTED = frozenset([*PROBES, "/metrics", "/metrics/streams"])
"""An idle service that is only watched writes nothing."""


class Traffic:
    def __init__(self, client: redis.Redis) -> None:
        self._totals = Totals(client)
        self._counts: defaultdict[tuple[str, str], int] = defaultdict(int)

    def note(self, route: str, status: int, seconds: float) -> None:
        self._counts[route, BUCKETS[bisect_left(LATENCY_BOUNDS, seconds)]] += 1
        self._counts[route, "microseconds"] += round(1e6 * seconds)
        if status >= 400:
            self._counts["refused", str(status)] += 1

    async def flush(self) -> None:
        counts, self._counts = self._counts, defaultdict(int)
        await asyncio.to_thread(self._totals.add, {" ".join(name): count for name, count in counts.items()})

    async def keep_flushing(self) -> None:
        """Until cancelled, and once more then."""
        try:
            while True:
                await asyncio.sleep(FLUSH_SECONDS)
                with contextlib.suppress(RedisError):
                    await self.flush()
        finally:
            with contextlib.suppress(RedisError):
                await self.flush()

    def families(self) -> list[Metric]:
        routes: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for name, total in self._totals.read().items():
            route, part = name.split()
            routes[route][part] = total

        refusals = CounterMetricFamily("bptt_refusals", "Requests that were answered with an error.", labels=["status"])
        for status, total in sorted((dict.fromkeys(USUAL_REFUSALS, 0) | routes.pop("refused", {})).items()):
            refusals.add_metric([status], total)
        latency = HistogramMetricFamily(
            "bptt_request_duration_seconds", "Time until the answer, any wait=true included.", labels=["route"]
        )
        for route, totals in sorted(routes.items()):
            buckets = zip(BUCKETS, accumulate(totals.get(bucket, 0) for bucket in BUCKETS), strict=True)
            latency.add_metric([route], list(buckets), totals["microseconds"] / 1e6)
        return [refusals, latency]


class CountRequests:
    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self._app, self._traffic = app, traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in UNCOUNTED:
            await self._app(scope, receive, send)
            return
        started, status = perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            # Routes' names are few and ours; paths are neither.
            route = getattr(scope.get("route"), "name", "other")
            self._traffic.note(route, status, perf_counter() - started)
