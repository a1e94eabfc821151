"""Changes to a model: drafted in memory, then stored by one script that compares and sets.

    draft = writer.open(model)
    ...  # Change it.
    if not writer.store(draft):
        draft = writer.reopen(draft)  # Someone else got in first, so make the changes again.

While one writer has a model to itself, that is one round trip for any number of changes.
"""

import random
import secrets
import threading
import time
from collections import OrderedDict
from typing import Any

import msgspec
import redis

from bptt_engine.errors import BpttError, TooLargeError
from workers.store.connection import run_script
from workers.store.draft import Draft, Limits
from workers.store.errors import BacklogFullError, StoreFullError

CACHE_BYTES = 128 * 2**20
OPTIMISTIC_ATTEMPTS = 2
LEAST_TURN_SECONDS = 1.0
TURN_MARGIN = 3
"""A turn lasts this many times as long as the attempt that failed."""
SPARED_SHARE = 0.1
"""Of the room for new data. A write must leave as much free as it takes, up to this."""
MORE_MEMORY = "give Redis more memory (BPTT_REDIS_MAX_BYTES, or an outside server's maxmemory)"


class Writer:
    """Threads may share it, as long as each model is changed by one thread at a time."""

    def __init__(self, client: redis.Redis, limits: Limits) -> None:
        self.client, self.limits = client, limits
        self._id = secrets.token_hex(8)
        self._drafts: OrderedDict[str, Draft] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def open(self, name: str) -> Draft:
        """The model as this writer last left it, which may be out of date. It need not exist."""
        draft = self._check_out(name) or self._read(name)
        draft.opened_at = time.monotonic()
        return draft

    def reopen(self, stale: Draft) -> Draft:
        """The model as it is now, without the changes of the draft that could not be stored."""
        races_lost = stale.races_lost + 1
        # A slow draft could lose every race against quick ones, so after a few it has the others wait.
        turn_seconds = max(LEAST_TURN_SECONDS, TURN_MARGIN * (time.monotonic() - stale.opened_at))
        draft = self._read(stale.name, turn_seconds if races_lost >= OPTIMISTIC_ATTEMPTS else 0)
        draft.roster.inherit(stale.roster)
        draft.races_lost, draft.opened_at = races_lost, time.monotonic()
        return draft

    def store(self, draft: Draft) -> bool:
        """Store all of the draft's changes or none: False if it is out of date, and a `BpttError` past a limit."""
        pending, limits, version = draft.pending, self.limits, secrets.token_hex(8)
        words = draft.seal(version).words
        plan = {
            "writer": self._id,
            "is_new": not draft.version,
            "version": draft.version,
            "unseen_keys": pending.unseen_keys,
            "new_keys": list(pending.receipts),
            "logged_shards": list(pending.logged_shards),
            "event_bytes": pending.event_bytes,
            "needs_room": pending.needs_room,
            "written_bytes": pending.written_bytes,
            "needed_bytes": pending.needed_bytes,
            "spared_share": SPARED_SHARE,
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
            raise self._refusal(draft, verdict, figures)
        draft.mark_stored(version)
        if draft.version:
            self._check_in(draft)
        return True

    def _read(self, name: str, turn_seconds: float = 0) -> Draft:
        while (stored := run_script(self.client, "open", name, self._id, round(1000 * turn_seconds))) is None:
            time.sleep(random.uniform(0.001, 0.005))
        return Draft(self.client, self.limits, name, stored)

    def _refusal(self, draft: Draft, verdict: bytes, figures: list[Any]) -> BpttError:
        name, limits, needed = draft.name, self.limits, draft.pending.needed_bytes
        if verdict == b"backlog":
            return BacklogFullError(
                f"Model {name!r} has {figures[0]:,} bytes of events waiting, and these would pass the limit of "
                f"{limits.max_backlog_bytes:,} (BPTT_MAX_BACKLOG_BYTES). Send them again shortly."
            )
        if verdict == b"never":
            return TooLargeError(
                f"This would add {needed:,} bytes to Redis for the weights, snapshots, streams and history of model "
                f"{name!r}. Redis has {figures[2]:,} in all, and takes new data up to {limits.ingest_memory_share:.0%} "
                "of that (BPTT_INGEST_MEMORY_SHARE). Use fewer streams, columns or shards or a smaller network, or "
                f"{MORE_MEMORY}."
            )
        if verdict == b"memory":
            used, reserved, limit = figures
            return StoreFullError(
                f"Redis uses {used:,} of its {limit:,} bytes, queued events will add {reserved:,}, and this would add "
                f"{needed:,}. That leaves too little of the {limits.ingest_memory_share:.0%} that new data may fill "
                "(BPTT_INGEST_MEMORY_SHARE). Wait for backlogs to drain, delete streams or models, or "
                f"{MORE_MEMORY}."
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
