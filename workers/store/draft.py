"""A gateway's copy of what it must know to change a model, and the changes that it has not stored yet.

Reads here need not be consistent with each other: nothing that a draft concludes counts, not even a refusal,
until `Writer` has confirmed that the model's version is still the one that the draft began from.
"""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, cast

import msgspec
import numpy as np
import redis

from bptt_engine.errors import NotFoundError, TooLargeError
from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from bptt_engine.state.storage import Changes, RecordFile
from bptt_engine.timeline.admission import Admission, admit, ledger_dtype
from workers.store import entries
from workers.store.catalog import parse_spec, unknown_model, unknown_stream
from workers.store.connection import Commands
from workers.store.entries import Head, Kind
from workers.store.files import BIRTHS, LAST_SEEN, Files, ledger_file
from workers.store.keys import EXPIRING, Keys
from workers.store.progress import Ticket

NO_SLOT = -1


@dataclass(frozen=True)
class Limits:
    """Each is named like the setting that it comes from."""

    max_backlog_bytes: int
    max_streams: int
    max_models: int
    ingest_memory_share: float
    max_idempotency_keys: int
    idempotency_seconds: float


@dataclass
class Pending:
    commands: Commands = field(default_factory=Commands)
    changed_slots: list[np.ndarray] = field(default_factory=list)
    new_streams: list[str] = field(default_factory=list)
    reused_slots: int = 0
    accepted: int = 0
    entry_bytes: int = 0
    event_bytes: int = 0
    """The part of `entry_bytes` that is subject to backpressure."""
    needs_room: bool = False
    receipts: dict[str, bytes] = field(default_factory=dict)
    unseen_keys: list[str] = field(default_factory=list)
    """Idempotency keys that were taken to be new without asking."""


class Draft:
    """A method that refuses has changed nothing, so one draft can serve many requests."""

    def __init__(self, client: redis.Redis, limits: Limits, name: str, stored: Sequence[Any]) -> None:
        self.client, self.limits, self.name = client, limits, name
        incarnation, streams, version, roster, spec, first_spec, next_slot, next_entry = stored or (
            (secrets.token_hex(8).encode(), 0, b"", b"", None, None, 0, 1)
        )
        self.keys = Keys(incarnation.decode())
        self.files = Files(client, self.keys.incarnation)
        self.version: str = version.decode()
        """Changes with every write by a gateway; empty until the model is stored."""
        self.roster: str = roster.decode()
        """Changes when a stream is deleted, which is when known slots can turn wrong."""
        self.spec = parse_spec(spec) if spec else None
        self.first_spec = parse_spec(first_spec) if first_spec else None
        self.stream_count, self.next_slot, self.next_entry = int(streams), int(next_slot), int(next_entry)
        self.slots: dict[str, int] = {}
        self.stored_receipts: dict[str, bytes | None] = {}
        self.pending = Pending()
        self._ledgers = np.zeros(0)
        self._known = np.zeros(0, bool)

    @property
    def cached_bytes(self) -> int:
        return self._ledgers.nbytes + 150 * len(self.slots) + 10_000

    def existing_spec(self) -> ModelSpec:
        if self.spec is None:
            raise unknown_model(self.name)
        return self.spec

    def define(self, spec: ModelSpec) -> None:
        """Create the model, or replace a spec that is not settled and so has never reached a trainer."""
        commands, text = self.pending.commands, spec.model_dump_json()
        if self.spec is None:
            self.first_spec, self.pending.needs_room = spec, True
            commands.add("HSET", self.keys.meta, "name", self.name, "first_spec", text)
        commands.add("HSET", self.keys.meta, "spec", text, *(("trained_spec", text) if spec.settled else ()))
        commands.add("SADD" if spec.expire_after_seconds else "SREM", EXPIRING, self.name)
        self.spec = spec

    def patch(self, changes: dict[str, Any]) -> None:
        spec = self.existing_spec().patched(changes)
        if not spec.settled:
            self.define(spec)
        elif spec != self.spec:
            self.pending.commands.add("HSET", self.keys.meta, "spec", spec.model_dump_json())
            self._log("patch", spec.model_dump_json().encode())
            self.spec = spec

    def restore(self, snapshot: bytes) -> Ticket:
        self.pending.needs_room = True
        return Ticket(self.keys.incarnation, [self._log("restore", snapshot, awaited=self.next_entry)])

    def review(
        self, spec: ModelSpec, names: list[str], events: Events, offset: int | None
    ) -> tuple[np.ndarray, Admission]:
        """Each stream's slot, or `NO_SLOT`, and what of the events is new. Changes nothing."""
        slots = self.find(names)
        exists = slots != NO_SLOT
        total = self.stream_count + len(names) - np.count_nonzero(exists)
        if total > self.limits.max_streams and not exists.all():
            raise TooLargeError(
                f"Model {self.name!r} would have {total:,} streams, and the limit is {self.limits.max_streams:,} "
                "(BPTT_MAX_STREAMS). Delete streams, use another model or raise the limit."
            )
        ledgers = np.zeros(len(names), ledger_dtype(spec))
        if exists.any():
            ledgers.put(np.flatnonzero(exists), self._read_ledgers(slots[exists]))
        return slots, admit(spec, ledgers, names, events, offset=offset)

    def append(
        self, spec: ModelSpec, names: list[str], slots: np.ndarray, admission: Admission, *, awaited: bool, shared: bool
    ) -> Ticket:
        """Queue what `review` found. An awaited resend still leaves an empty entry, to mark its place in the queue."""
        events = admission.events
        if not names or not (awaited or len(events) or events.ends.any()):
            # A resend can still teach the ledger something: that its sender has started over.
            if admission.duplicates and admission.ledgers.tobytes() != self._read_ledgers(slots).tobytes():
                self._write_ledgers(slots, admission.ledgers)
            return Ticket(self.keys.incarnation, [])
        pieces = [
            (streams, piece.counts, piece.ends, entries.pack_rows(piece))
            for streams, piece in entries.split(spec, events)
        ]
        size = sum(len(streams) * entries.PART.itemsize + len(body) for streams, _, _, body in pieces)
        size += len(pieces) * entries.ENTRY_OVERHEAD_BYTES
        if size > self.limits.max_backlog_bytes:
            raise TooLargeError(
                f"These events take {size:,} bytes in the queue, which holds {self.limits.max_backlog_bytes:,} "
                "(BPTT_MAX_BACKLOG_BYTES). Send them in smaller parts."
            )

        if self.spec is None or not self.spec.settled:
            if self.spec is None:
                self.define(ModelSpec())
            self.define(spec)
        self._add_streams(names, slots)
        self._write_ledgers(slots, admission.ledgers)
        if spec.expire_after_seconds:
            self._fill(LAST_SEEN, slots, time.time())
        self.pending.accepted += len(events)
        self.pending.event_bytes += size
        self.pending.needs_room = True
        first = self.next_entry if awaited else 0
        numbers = [
            self._log("events", body, entries.pack_parts(slots[streams], counts, ends), awaited=first, shared=shared)
            for streams, counts, ends, body in pieces
        ]
        return Ticket(self.keys.incarnation, numbers)

    def drop_stream(self, name: str) -> None:
        self.existing_spec()
        slots = self.find([name])
        if slots[0] == NO_SLOT:
            raise unknown_stream(self.name, name)
        self.slots.pop(name)
        self._drop(slots)

    def expire_streams(self, now: float) -> float:
        """Delete the streams that have been idle too long, and return when the next one can be due."""
        lifetime = self.existing_spec().expire_after_seconds
        if lifetime is None:
            raise NotFoundError(f"The streams of model {self.name!r} do not expire.")
        seen = LAST_SEEN.read(self.files, np.arange(self.next_slot))
        idle = (seen > 0) & (seen <= now - lifetime)
        if idle.any():
            self.slots.clear()
            self._drop(np.flatnonzero(idle))
        return float(seen[seen > now - lifetime].min(initial=now)) + lifetime

    def recall(self, key: str) -> bytes | None:
        """What was remembered under an idempotency key. A key is taken to be new unless the writer looked it up."""
        if key not in self.stored_receipts and key not in self.pending.receipts:
            self.pending.unseen_keys.append(key)
        return self.pending.receipts.get(key) or self.stored_receipts.get(key)

    def remember(self, key: str, receipt: bytes) -> None:
        if self.spec is not None:
            self.pending.receipts[key] = receipt
            self.pending.commands.add("HSET", self.keys.receipts, key, receipt)

    def seal(self, version: str) -> Commands:
        """Every command that stores the pending changes as `version`."""
        pending, keys, commands = self.pending, self.keys, self.pending.commands
        if pending.changed_slots:
            changed = np.unique(np.concatenate(pending.changed_slots))
            writes = self._ledger_file.writes(changed, self._ledgers.take(changed))
            commands.change_files(keys, Changes(writes=writes))
        if pending.reused_slots:
            commands.add("LTRIM", keys.free_slots, pending.reused_slots, -1)
        if pending.entry_bytes:
            commands.add("HINCRBY", keys.meta, "accepted", pending.accepted)
            commands.add("HINCRBY", keys.meta, "backlog_bytes", pending.entry_bytes)
        if commands.words:
            positions = ("next_slot", self.next_slot, "next_entry", self.next_entry)
            commands.add("HSET", keys.meta, "version", version, "roster", self.roster, *positions)
        return commands

    def _log(self, kind: Kind, body: bytes, parts: bytes = b"", *, awaited: int = 0, shared: bool = False) -> int:
        number, size = self.next_entry, len(parts) + len(body) + entries.ENTRY_OVERHEAD_BYTES
        head = msgspec.msgpack.encode(Head(kind, size, parts, awaited, shared))
        self.pending.commands.add("XADD", self.keys.log, number, "head", head)
        self.pending.commands.add("HSET", self.keys.bodies, number, memoryview(body))
        self.pending.entry_bytes += size
        self.next_entry += 1
        return number

    def find(self, names: list[str]) -> np.ndarray:
        slots = np.fromiter(map(self.slots.get, names, repeat(NO_SLOT)), np.int64, len(names))
        if len(self.slots) < self.stream_count and len(unknown := np.flatnonzero(slots == NO_SLOT)):
            asked = [names[index] for index in unknown.tolist()]
            scores = np.array(self.client.zmscore(self.keys.streams, asked), float)
            slots[unknown] = np.nan_to_num(scores, nan=NO_SLOT)
            self.slots.update(pair for pair in zip(asked, slots[unknown].tolist(), strict=True) if pair[1] != NO_SLOT)
        return slots

    def _add_streams(self, names: list[str], slots: np.ndarray) -> None:
        new, pending = np.flatnonzero(slots == NO_SLOT), self.pending
        if not len(new):
            return
        chosen: list[int] = []
        if self.stream_count < self.next_slot:
            # Trainers only add to the end of this list, so its start is as stable as the model's version.
            free = self.client.lrange(self.keys.free_slots, pending.reused_slots, pending.reused_slots + len(new) - 1)
            chosen = [int(slot) for slot in cast(list[bytes], free)]
        pending.reused_slots += len(chosen)
        fresh = len(new) - len(chosen)
        chosen += range(self.next_slot, self.next_slot + fresh)
        self.next_slot += fresh
        self.stream_count += len(new)
        slots[new] = chosen
        self._fill(BIRTHS, slots[new], self.next_entry)
        added = [names[index] for index in new.tolist()]
        self.slots.update(zip(added, chosen, strict=True))
        pending.new_streams += added
        pairs = [word for pair in zip(chosen, added, strict=True) for word in pair]
        pending.commands.add_each(["ZADD", self.keys.streams], cast(list[str | int], pairs))

    def _drop(self, slots: np.ndarray) -> None:
        for run in np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1):
            self.pending.commands.add("ZREMRANGEBYSCORE", self.keys.streams, int(run[0]), int(run[-1]))
        self._write_ledgers(slots, np.zeros(len(slots), self._ledger_file.dtype))
        if self.existing_spec().expire_after_seconds:
            self._fill(LAST_SEEN, slots, 0)
        self._log("drop", b"", entries.pack_parts(slots))
        self.stream_count -= len(slots)
        self.roster = secrets.token_hex(8)

    def _fill(self, records: RecordFile, slots: np.ndarray, value: float) -> None:
        writes = records.writes(slots, np.full(len(slots), value, records.dtype))
        self.pending.commands.change_files(self.keys, Changes(writes=writes))

    @property
    def _ledger_file(self) -> RecordFile:
        return ledger_file(self.existing_spec())

    def _read_ledgers(self, slots: np.ndarray) -> np.ndarray:
        self._make_room(slots)
        if len(unknown := slots[~self._known[slots]]):
            self._ledgers.put(unknown, self._ledger_file.read(self.files, unknown))
            self._known[unknown] = True
        return self._ledgers.take(slots)

    def _write_ledgers(self, slots: np.ndarray, ledgers: np.ndarray) -> None:
        self._make_room(slots)
        self._ledgers.put(slots, ledgers)
        self._known[slots] = True
        self.pending.changed_slots.append(slots)

    def _make_room(self, slots: np.ndarray) -> None:
        held, needed = len(self._known), int(slots.max(initial=-1)) + 1
        if needed > held:
            size = needed + needed // 4
            ledgers, known = np.zeros(size, self._ledger_file.dtype), np.zeros(size, bool)
            ledgers.view(np.uint8)[: self._ledgers.nbytes], known[:held] = self._ledgers.view(np.uint8), self._known
            self._ledgers, self._known = ledgers, known
