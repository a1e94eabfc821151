"""When streams were last seen, and deleting those that have been idle too long. It is the gateways' business alone."""

import time
from collections.abc import Iterator
from typing import cast

import msgspec
import numpy as np

from workers.store.draft import Draft
from workers.store.entries import Head
from workers.store.files import LAST_SEEN
from workers.store.keys import EXPIRING, Keys
from workers.store.shards import by_shard

HEADS_AT_ONCE = 1000


def last_seen(draft: Draft) -> np.ndarray:
    """For each slot, its `LAST_SEEN`."""
    return LAST_SEEN.read(draft.files, np.arange(draft.roster.next_slot))


def set_lifetime(draft: Draft, seconds: float | None) -> None:
    """No entry waits for this. If streams did not expire before, their idle time counts from now on."""
    spec = draft.existing_spec()
    if seconds and not spec.expire_after_seconds:
        every = np.arange(draft.roster.next_slot)
        draft.note_seen(every, np.isin(every, draft.stored.slots()) * time.time())
    draft.spec = spec.model_copy(update={"expire_after_seconds": seconds})
    draft.pending.commands.add("HSET", draft.keys.meta, "spec", draft.spec.model_dump_json())
    draft.pending.commands.add("SADD" if seconds else "SREM", EXPIRING, draft.name)


def drop_idle(draft: Draft, lifetime_seconds: float) -> float:
    """Returns when the next stream can be due."""
    now, seen = time.time(), last_seen(draft)
    idle = np.flatnonzero((seen > 0) & (seen <= now - lifetime_seconds))
    is_queued = _queued(draft, idle)
    if is_queued.any():  # They are not idle, but behind.
        seen[idle[is_queued]] = now
        draft.note_seen(idle[is_queued], now)
    if not is_queued.all():
        draft.drop_streams(idle[~is_queued])
    return float(seen[seen > now - lifetime_seconds].min(initial=now)) + lifetime_seconds


def _queued(draft: Draft, slots: np.ndarray) -> np.ndarray:
    """Which of these streams are in an entry that is still in a log."""
    found = np.zeros(len(slots), bool)
    for shard, own in by_shard(slots, draft.existing_spec().shards):
        for logged in _logged_slots(draft, shard):
            found[own] |= np.isin(slots[own], logged)
            if found[own].all():
                break
    return found


def _logged_slots(draft: Draft, shard: int) -> Iterator[np.ndarray]:
    log, first = Keys(draft.keys.incarnation, shard).log, 0
    while page := cast(list, draft.client.xrange(log, first, count=HEADS_AT_ONCE)):
        heads = [msgspec.msgpack.decode(fields[b"head"], type=Head) for _, fields in page]
        yield np.concatenate([head.parts["slot"] for head in heads])
        first = int(page[-1][0].partition(b"-")[0]) + 1
