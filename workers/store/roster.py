"""A draft's streams: which slot each name has."""

import secrets
from itertools import repeat
from typing import cast

import numpy as np
import redis

from workers.store.connection import Commands
from workers.store.keys import Keys

NO_SLOT = -1
BYTES_A_NAME = 150


class Roster:
    def __init__(self, client: redis.Redis, keys: Keys, version: str, count: int, next_slot: int) -> None:
        self._client, self._keys = client, keys
        self.version = version
        """Changes when a stream is deleted, which is when known slots can turn wrong."""
        self.count, self.next_slot = count, next_slot
        self._known: dict[str, int] = {}
        self._unstored_names: list[str] = []
        self._reused_slots = 0

    @property
    def cached_bytes(self) -> int:
        return BYTES_A_NAME * len(self._known)

    def find(self, names: list[str]) -> np.ndarray:
        """Each stream's slot, or `NO_SLOT`."""
        slots = np.fromiter(map(self._known.get, names, repeat(NO_SLOT)), np.int64, len(names))
        if len(self._known) < self.count and len(unknown := np.flatnonzero(slots == NO_SLOT)):
            asked = [names[index] for index in unknown.tolist()]
            scores = np.array(self._client.zmscore(self._keys.streams, asked), float)
            slots[unknown] = np.nan_to_num(scores, nan=NO_SLOT)
            self._known.update(pair for pair in zip(asked, slots[unknown].tolist(), strict=True) if pair[1] != NO_SLOT)
        return slots

    def next_slots(self, count: int) -> list[int]:
        """Those that so many new streams would get: freed ones first."""
        slots: list[int] = []
        if count and self.count < self.next_slot:
            # Trainers only add to the end of this list, so its start is as stable as the model's version.
            free = self._client.lrange(self._keys.free_slots, self._reused_slots, self._reused_slots + count - 1)
            slots = [int(slot) for slot in cast(list[bytes], free)]
        return [*slots, *range(self.next_slot, self.next_slot + count - len(slots))]

    def add(self, names: list[str], slots: list[int], commands: Commands) -> None:
        """Give new streams the `next_slots`."""
        fresh = max(0, slots[-1] + 1 - self.next_slot)
        self._reused_slots += len(slots) - fresh
        self.next_slot += fresh
        self.count += len(names)
        self._known.update(zip(names, slots, strict=True))
        self._unstored_names += names
        pairs = [word for pair in zip(slots, names, strict=True) for word in pair]
        commands.add_each(["ZADD", self._keys.streams], cast(list[str | int], pairs))

    def remove(self, slots: np.ndarray, names: list[str] | None, commands: Commands) -> None:
        """The slots must ascend. Without their names, every name has to be looked up again."""
        for run in np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1):
            commands.add("ZREMRANGEBYSCORE", self._keys.streams, int(run[0]), int(run[-1]))
        for name in list(self._known) if names is None else names:
            del self._known[name]
        self.count -= len(slots)
        self.version = secrets.token_hex(8)

    def flush(self, commands: Commands) -> None:
        if self._reused_slots:
            commands.add("LTRIM", self._keys.free_slots, self._reused_slots, -1)

    def mark_stored(self) -> None:
        self._unstored_names, self._reused_slots = [], 0

    def inherit(self, stale: "Roster") -> None:
        """Take over the slots that an outdated roster knows, if they still hold."""
        if (self._keys, self.version) == (stale._keys, stale.version):
            self._known = stale._known
            for name in stale._unstored_names:
                self._known.pop(name, None)
