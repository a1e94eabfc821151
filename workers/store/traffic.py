"""Counts of requests, summed over all gateways and kept across their restarts."""

import secrets
import threading
from collections.abc import Mapping
from typing import cast

import redis

from workers.store.connection import run_script

TRAFFIC = "bptt:traffic"
"""Hash: counter -> its total."""


class Totals:
    """One gateway's way to the shared counters. What it adds is counted once, even if Redis or a reply goes missing."""

    def __init__(self, client: redis.Redis) -> None:
        self._client = client
        self._gateway, self._batch = secrets.token_hex(8), 0
        self._in_doubt: dict[str, int] = {}
        self._waiting: dict[str, int] = {}
        self._lock = threading.Lock()

    def add(self, counts: Mapping[str, int]) -> None:
        """If this raises, the counts go with the next call."""
        with self._lock:
            for name, count in counts.items():
                self._waiting[name] = self._waiting.get(name, 0) + count
            self._send()
            self._in_doubt, self._waiting = self._waiting, {}
            self._send()

    def read(self) -> dict[str, int]:
        stored = cast(dict[bytes, bytes], self._client.hgetall(TRAFFIC))
        return {name.decode(): int(total) for name, total in stored.items()}

    def _send(self) -> None:
        if self._in_doubt:
            words = [word for pair in self._in_doubt.items() for word in pair]
            run_script(self._client, "traffic", TRAFFIC, self._gateway, self._batch, *cast(list[str | int], words))
            self._in_doubt, self._batch = {}, self._batch + 1
