"""Changes to a model by a gateway: drafted in memory, then stored by one script that compares and sets.

While one gateway has a model to itself, that is one round trip for any number of requests.
"""

import random
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import msgspec
import redis

from bptt_engine.errors import BpttError, TooLargeError
from workers.store.connection import run_script
from workers.store.draft import Draft, Limits, Pending
from workers.store.errors import BacklogFullError, StoreFullError

T = TypeVar("T")

CACHE_BYTES = 128 * 2**20
OPTIMISTIC_ATTEMPTS = 2
LEAST_TURN_SECONDS = 1.0


class Writer:
    """Threads may share it, as long as each model is changed by one thread at a time."""

    def __init__(self, client: redis.Redis, limits: Limits) -> None:
        self.client, self.limits = client, limits
        self._id = secrets.token_hex(8)
        self._drafts: OrderedDict[str, Draft] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def change(self, name: str, edit: Callable[[Draft], T], idempotency_keys: Sequence[str] = ()) -> T:
        """Run `edit` and store what it did. It runs again if another gateway got in first."""
        draft, attempts = self._check_out(name) or self._open(name), 0
        while True:
            attempts, started = attempts + 1, time.monotonic()
            try:
                result = edit(draft)
            except BpttError:
                # An edit that refuses half-way is dropped whole. One that changed nothing may have been misled.
                if draft.pending.commands.words or self._store(draft):
                    raise
            else:
                if self._store(draft):
                    return result
            # A slow draft could lose every race against quick ones, so after a few it has the others wait.
            turn_seconds = max(LEAST_TURN_SECONDS, 3 * (time.monotonic() - started))
            draft = self._reopen(draft, turn_seconds if attempts >= OPTIMISTIC_ATTEMPTS else 0)
            if idempotency_keys:
                receipts = cast(list[bytes | None], self.client.hmget(draft.keys.receipts, list(idempotency_keys)))
                draft.stored_receipts = dict(zip(idempotency_keys, receipts, strict=True))

    def _open(self, name: str, turn_seconds: float = 0) -> Draft:
        while (stored := run_script(self.client, "open", name, self._id, round(1000 * turn_seconds))) is None:
            time.sleep(random.uniform(0.001, 0.005))
        return Draft(self.client, self.limits, name, stored)

    def _reopen(self, stale: Draft, turn_seconds: float) -> Draft:
        draft = self._open(stale.name, turn_seconds)
        if (draft.keys, draft.roster) == (stale.keys, stale.roster):
            for stream in stale.pending.new_streams:
                stale.slots.pop(stream, None)
            draft.slots = stale.slots
        return draft

    def _store(self, draft: Draft) -> bool:
        """False if the draft is out of date."""
        pending, limits, version = draft.pending, self.limits, secrets.token_hex(8)
        words = draft.seal(version).words
        plan = {
            "writer": self._id,
            "is_new": not draft.version,
            "version": draft.version,
            "unseen_keys": pending.unseen_keys,
            "new_keys": list(pending.receipts),
            "has_entries": pending.entry_bytes > 0,
            "event_bytes": pending.event_bytes,
            "needs_room": pending.needs_room,
            "idempotency_ms": round(1000 * limits.idempotency_seconds),
            "max_backlog_bytes": int(limits.max_backlog_bytes),
            "max_models": limits.max_models,
            "max_idempotency_keys": limits.max_idempotency_keys,
            "ingest_memory_share": limits.ingest_memory_share,
        }
        verdict, *figures = run_script(
            self.client, "write", draft.name, draft.keys.incarnation, msgspec.json.encode(plan), *words
        )
        if verdict == b"stale":
            return False
        if verdict != b"ok":
            raise self._refusal(draft.name, verdict, figures)
        draft.version = version if words else draft.version
        draft.pending, draft.stored_receipts = Pending(), {}
        if draft.version:
            self._check_in(draft)
        return True

    def _refusal(self, name: str, verdict: bytes, figures: list[Any]) -> BpttError:
        limits = self.limits
        if verdict == b"backlog":
            return BacklogFullError(
                f"Model {name!r} has {figures[0]:,} bytes of events waiting, and these would pass the limit of "
                f"{limits.max_backlog_bytes:,} (BPTT_MAX_BACKLOG_BYTES). Send them again shortly."
            )
        if verdict == b"memory":
            return StoreFullError(
                f"Redis uses {figures[0]:,} of its {figures[1]:,} bytes, over the {limits.ingest_memory_share:.0%} at "
                "which new data is refused (BPTT_INGEST_MEMORY_SHARE). Wait for backlogs to drain, delete streams or "
                "models, or give Redis more memory (BPTT_REDIS_MAX_BYTES, or an outside server's maxmemory)."
            )
        return TooLargeError(
            f"There are already {limits.max_models:,} models (BPTT_MAX_MODELS). Delete one or raise the limit."
        )

    def _check_out(self, name: str) -> Draft | None:
        """A draft is out of the cache while in use, so one that fails half-way is never seen again."""
        with self._lock:
            if draft := self._drafts.pop(name, None):
                self._cached_bytes -= draft.cached_bytes
            return draft

    def _check_in(self, draft: Draft) -> None:
        with self._lock:
            self._drafts[draft.name] = draft
            self._cached_bytes += draft.cached_bytes
            while self._cached_bytes > CACHE_BYTES and len(self._drafts) > 1:
                self._cached_bytes -= self._drafts.popitem(last=False)[1].cached_bytes
