"""A trainer's side of a shard's log: reading entries, and committing what came of them."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import cast

import msgspec
import numpy as np
import redis

from bptt_engine.spec import ModelSpec
from bptt_engine.state.storage import Changes, Range
from workers.store.commits import commit
from workers.store.connection import Commands, run_script
from workers.store.entries import PROGRESS, Head
from workers.store.errors import LeaseLostError
from workers.store.files import Files
from workers.store.keys import Keys
from workers.store.leases import Lease
from workers.store.shards import engine_slots, shard_of

FETCH_ENTRIES = 128
READ_AHEAD = 16

_senders = ThreadPoolExecutor(4, "commit")


@dataclass(eq=False)
class Entry:
    number: int
    head: Head
    progress: np.ndarray
    """For each stream, the rows that it has left, or `FINISHED`."""


class SetAside(msgspec.Struct, frozen=True):
    entry: int
    kind: str
    events: int
    error: str
    future_covariates: int = 0
    """How many the model had then. The width of the rows tells how many other covariates it had."""


class Suspicion(msgspec.Struct, omit_defaults=True):
    """What is known of a shard's crashes. It is stored, since a crash may leave nothing else."""

    attempt: list[int] = []
    """Entries that were being processed and have not been committed."""
    error: str = ""
    """The exception that ended the attempt; empty if the process died."""
    strikes: dict[int, int] = {}
    """For each suspect entry, how often it has failed by itself."""


@dataclass
class Outcome:
    """What has become of the log since the last commit."""

    advanced: set[Entry] = field(default_factory=set)
    finished: list[Entry] = field(default_factory=list)
    set_aside: list[tuple[Entry, SetAside]] = field(default_factory=list)
    processed: int = 0
    deleted: int = 0
    """Events whose stream was deleted before their turn."""
    freed_slots: list[int] = field(default_factory=list)
    spec: ModelSpec | None = None

    def __bool__(self) -> bool:
        return bool(self.advanced or self.finished or self.set_aside)


class Log:
    """Fetches and writes raise `LeaseLostError` once the lease is another's. It is also the engine's `Storage`."""

    def __init__(self, client: redis.Redis, lease: Lease, shards: int) -> None:
        self.client, self.lease, self.keys = client, lease, Keys.of_shard(lease.shard_id)
        self._next_entry = 0
        self.shards = shards
        self._ahead: dict[int, bytes] = {}
        self._in_flight: Future[None] | None = None

    def await_commit(self, block: bool = True) -> None:
        """Raise what the commit in the background raised."""
        if (in_flight := self._in_flight) and (block or in_flight.done()):
            self._in_flight = None
            in_flight.result()

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        self.await_commit()
        return Files(self.client, self.keys).read(ranges)

    def slot_count(self) -> int:
        """One more than the highest slot that a stream can have had in the engine."""
        return math.ceil(int(cast(bytes, self.client.hget(self.keys.meta, "next_slot")) or 0) / self.shards)

    def find_slots(self, names: list[str]) -> list[int]:
        """In the engine, of those that are this shard's streams. None is used again before its stream is dropped."""
        scores = cast(list[float | None], self.client.zmscore(self.keys.streams, names))
        slots = np.array([slot for slot in scores if slot is not None], np.int64)
        return engine_slots(slots[shard_of(slots, self.shards) == self.keys.shard], self.shards).tolist()

    def others_have_reached(self, order: int) -> bool:
        """Whether the other shards have committed all that precedes their copies of an order, numbered in a row."""
        first_copy = order - self.keys.shard
        with self.client.pipeline(transaction=False) as pipeline:
            for keys in self.keys.all_shards(self.shards):
                if keys != self.keys:
                    pipeline.xrange(keys.log, max=first_copy - 1, count=1)
            return not any(pipeline.execute())

    def store(self, changes: Changes) -> None:
        """Change files without moving on in the log."""
        self.await_commit()
        commit(self.client, self.lease, changes, Commands())

    def fetch(self) -> list[Entry]:
        """Up to `FETCH_ENTRIES` entries that were not returned before."""
        if entries := self.peek():
            self._next_entry = entries[-1].number + 1
        return entries

    def confirm_lease(self) -> None:
        run_script(self.client, "confirm", self.lease.shard_id, self.lease.token)

    def peek(self) -> list[Entry]:
        """What `fetch` would return."""
        lease, entries = self.lease, []
        for number, packed, stored in run_script(
            self.client, "fetch", lease.shard_id, lease.token, self._next_entry, FETCH_ENTRIES
        ):
            head = msgspec.msgpack.decode(packed, type=Head)
            progress = head.parts["rows"] if stored is None else np.frombuffer(stored, PROGRESS)
            entries.append(Entry(int(number), head, progress.copy()))
        return entries

    def bodies(self, numbers: Sequence[int]) -> list[bytes]:
        """The next few entries come along, since a later read may have to wait for a commit in the background."""
        if missing := [number for number in numbers if number not in self._ahead]:
            following = range(max(missing) + self.shards, self._next_entry, self.shards)
            wanted = [*missing, *following[:READ_AHEAD]]
            found = cast(list[bytes | None], self.client.hmget(self.keys.bodies, list(map(str, wanted))))
            self._ahead = {number: self._ahead[number] for number in numbers if number in self._ahead}
            self._ahead |= {number: body for number, body in zip(wanted, found, strict=True) if body is not None}
        if not self._ahead.keys() >= set(numbers):
            raise LeaseLostError(self.lease.shard_id)
        return [self._ahead.pop(number) for number in numbers]

    def record(self, suspicion: Suspicion) -> None:
        commands = Commands()
        commands.add("HSET", self.keys.shard_meta, "suspicion", msgspec.json.encode(suspicion))
        self.await_commit()
        commit(self.client, self.lease, Changes(), commands)

    def commit(
        self,
        outcome: Outcome,
        changes: Changes,
        suspicion: Suspicion,
        last_commit_seconds: float,
        *,
        in_background: bool,
    ) -> None:
        """A commit in the background is certain only after `await_commit`."""
        keys, commands = self.keys, Commands()
        finished = [entry.number for entry in outcome.finished]
        gone = outcome.finished + [entry for entry, _ in outcome.set_aside]
        commands.add_each(["XDEL", keys.log], [entry.number for entry in gone])
        commands.add_each(["HDEL", keys.bodies], finished)
        commands.add_each(["HDEL", keys.progress], finished)
        for entry in outcome.advanced.difference(outcome.finished):
            commands.add("HSET", keys.progress, entry.number, entry.progress.tobytes())
        for entry, report in outcome.set_aside:
            commands.add("HSET", keys.set_aside, entry.number, msgspec.json.encode(report))
            commands.add("HSET", keys.kept_heads, entry.number, msgspec.msgpack.encode(entry.head))
        commands.add_each(["RPUSH", keys.free_slots], outcome.freed_slots)
        commands.reserve(keys, -sum(entry.head.reserved for entry in gone))

        counts = {
            "processed": outcome.processed,
            "dropped": outcome.deleted,  # Format 1 named it so.
            "events_set_aside": sum(report.events for _, report in outcome.set_aside),
            "backlog_bytes": -sum(entry.head.size for entry in gone),
            "commits": 1,
        }
        for counter, count in counts.items():
            if count:
                commands.add("HINCRBY", keys.meta, counter, count)
        commands.add("HINCRBYFLOAT", keys.meta, "commit_seconds", last_commit_seconds)
        commands.add("HSET", keys.shard_meta, "suspicion", msgspec.json.encode(suspicion))
        if outcome.spec:
            commands.add("HSET", keys.shard_meta, "trained_spec", outcome.spec.model_dump_json())
        self.await_commit()
        if in_background:
            self._in_flight = _senders.submit(commit, self.client, self.lease, changes, commands)
        else:
            commit(self.client, self.lease, changes, commands)
