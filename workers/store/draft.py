"""A copy of what it takes to change a model, and the changes that have not been stored yet.

Reads here need not be consistent with each other: nothing that is concluded from a draft counts, not even a refusal,
until `Writer` has confirmed that the model's version is still the one that the draft began from.
"""

import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import msgspec
import numpy as np
import redis

from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import WEIGHTS_FILE
from bptt_engine.state.storage import Changes, RecordFile
from bptt_engine.state.vocabulary import Vocabulary
from bptt_engine.tables.formats.prometheus import RATE, VALUE
from bptt_engine.timeline.admission import DropReason
from workers.store import charges, entries
from workers.store.connection import Commands
from workers.store.entries import Head, Kind, Piece
from workers.store.files import BIRTHS, CATEGORIES_FILE, LAST_SEEN, Files, labels_file, ledger_file
from workers.store.keys import EXPIRING, Keys
from workers.store.ledgers import Ledgers
from workers.store.model import Model, parse_spec, unknown_model
from workers.store.progress import Ticket
from workers.store.roster import BYTES_A_NAME, NO_SLOT, Roster
from workers.store.shards import by_shard, shard_of

EMPTY_DRAFT_BYTES = 10_000


@dataclass(frozen=True)
class Limits:
    """Each is named like the setting that it comes from."""

    max_backlog_bytes: int
    max_streams: int
    max_models: int
    ingest_memory_share: float
    max_idempotency_keys: int
    idempotency_seconds: float


NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize, 1.0, sys.maxsize, 0)
"""For a writer that adds no data."""


@dataclass
class Pending:
    commands: Commands = field(default_factory=Commands)
    accepted: int = 0
    entry_bytes: int = 0
    event_bytes: int = 0
    """The part of `entry_bytes` that is subject to backpressure."""
    snapshot_bytes: int = 0
    needs_room: bool = False
    reserved: int = 0
    """What the new entries will add to Redis once they are processed."""
    model_growth: int = 0
    """What the next entry must reserve for the model as a whole."""
    logged_shards: set[str] = field(default_factory=set)
    receipts: dict[str, bytes] = field(default_factory=dict)
    unseen_keys: list[str] = field(default_factory=list)
    """Idempotency keys that were taken to be new without asking."""

    @property
    def written_bytes(self) -> int:
        return self.entry_bytes + self.snapshot_bytes

    @property
    def needed_bytes(self) -> int:
        """Of Redis: what is written now, and what will come of it."""
        return self.written_bytes + self.reserved


class Draft:
    def __init__(self, client: redis.Redis, limits: Limits, name: str, stored: Sequence[Any]) -> None:
        """`stored` is the answer of `open.lua`."""
        self.client, self.limits, self.name = client, limits, name
        incarnation, streams, version, roster_version, spec, first_spec, next_slot, next_entry, replay = stored or (
            (secrets.token_hex(8).encode(), 0, b"", b"", None, None, 0, 1, 0)
        )
        self.keys = Keys(incarnation.decode())
        self.files = Files(client, self.keys)
        self.version: str = version.decode()
        """Changes with every stored draft; empty until the model is stored."""
        self.spec = parse_spec(spec) if spec else None
        self.first_spec = parse_spec(first_spec) if first_spec else None
        self.roster = Roster(client, self.keys, roster_version.decode(), int(streams), int(next_slot))
        self.next_entry = int(next_entry)
        self._replay_charged = int(replay or 0)
        self.pending = Pending()
        self.races_lost = 0
        self.opened_at = 0.0
        self._ledgers: Ledgers | None = None
        self._categories: Vocabulary | None = None
        self._stored_receipts: dict[str, bytes | None] = {}

    @property
    def cached_bytes(self) -> int:
        categories = sum(map(len, self._categories.labels.values())) if self._categories else 0
        ledger_bytes = self._ledgers.cached_bytes if self._ledgers else 0
        return EMPTY_DRAFT_BYTES + self.roster.cached_bytes + ledger_bytes + BYTES_A_NAME * categories

    @property
    def is_settled(self) -> bool:
        return self.spec is not None and self.spec.settled

    @property
    def ledgers(self) -> Ledgers:
        """Only a settled model has any."""
        if self._ledgers is None:
            self._ledgers = Ledgers(self.files, ledger_file(self.existing_spec()))
        return self._ledgers

    @property
    def categories(self) -> Vocabulary:
        """Only a settled model has any. Several shards take their numbers from here, and a lone one has its own."""
        if self._categories is None:
            self._categories = Vocabulary(self.existing_spec(), self.files.whole(CATEGORIES_FILE))
        return self._categories

    @property
    def stored(self) -> Model:
        """The model without the pending changes."""
        spec = self.existing_spec()
        shards = [Files(self.client, keys) for keys in self.keys.all_shards(spec.shards)]
        return Model(self.name, spec, self.files, shards)

    def existing_spec(self) -> ModelSpec:
        if self.spec is None:
            raise unknown_model(self.name)
        return self.spec

    def define(self, spec: ModelSpec) -> None:
        """Create the model, or replace a spec that is not settled and so has never reached a trainer."""
        commands, text = self.pending.commands, spec.model_dump_json()
        if self.spec is None:
            self.first_spec, self.pending.needs_room = spec, True
            asked = spec.model_dump_json(exclude_unset=True)  # A restore must know which defaults were chosen.
            commands.add("HSET", self.keys.meta, "name", self.name, "first_spec", asked)
        commands.add("HSET", self.keys.meta, "spec", text, "shards", spec.shards)
        for keys in self.keys.all_shards(spec.shards) if spec.settled else ():
            commands.add("HSET", keys.shard_meta, "name", self.name, "trained_spec", text)
        commands.add("SADD" if spec.expire_after_seconds else "SREM", EXPIRING, self.name)
        self.spec = spec

    def add_streams(self, names: list[str], slots: np.ndarray, new_slots: list[int]) -> None:
        """Create the streams that have `NO_SLOT`, and fill in their slots from the roster's next ones."""
        if len(new := np.flatnonzero(slots == NO_SLOT)):
            slots[new] = new_slots
            self._charge_first_streams(new_slots)
            self.roster.add([names[index] for index in new.tolist()], new_slots, self.pending.commands)
            self._fill(BIRTHS, slots[new], self.next_entry)

    def _charge_first_streams(self, new_slots: list[int]) -> None:
        """A shard stores its weights with its first stream, which may come long after the first entry paid for all."""
        spec = self.existing_spec()
        if self.next_entry > 1 and 0 < self.roster.next_slot < spec.shards:
            firsts = np.intersect1d(new_slots, np.arange(self.roster.next_slot, spec.shards))
            for shard in shard_of(firsts, spec.shards).tolist():
                if not self.stored.shards[shard].read([(WEIGHTS_FILE, 0, 1)])[0]:
                    self.pending.model_growth += charges.shard_charge(spec)

    def add_categories(self, events: Events) -> None:
        def most() -> int:
            return max(map(len, self.categories.labels.values()))

        before = most()
        self.categories.number(events)
        if most() > before:
            self.pending.model_growth += charges.categories_charge(self.existing_spec(), before, most())

    def drop_streams(self, slots: np.ndarray, names: list[str] | None = None) -> None:
        """The names are free at once, and the slots when the trainer has come to this entry."""
        self.roster.remove(slots, names, self.pending.commands)
        self.ledgers.clear(slots)
        if self.existing_spec().expire_after_seconds:
            self.note_seen(slots, 0)
        if self.existing_spec().columns in ([RATE], [VALUE]):
            self.pending.commands.change_files(self.keys, Changes(deletes=list(map(labels_file, slots.tolist()))))
        self._log_order("drop", slots=slots)

    def note_seen(self, slots: np.ndarray, moment: float | np.ndarray) -> None:
        self._fill(LAST_SEEN, slots, moment)

    def count_rows(self, late: int, dropped: Mapping[DropReason, int]) -> None:
        commands, meta = self.pending.commands, self.keys.meta
        if late:
            commands.add("HINCRBY", meta, "late", late)
        for reason, count in dropped.items():
            commands.add("HINCRBY", meta, f"dropped:{reason}", count)
        if dropped:
            commands.add("HSET", meta, "dropped_at", int(time.time()))

    def log_events(
        self, slots: np.ndarray, pieces: list[Piece], growth: charges.Growth, *, awaited: bool, shared: bool
    ) -> Ticket:
        first = self.next_entry if awaited else 0
        replay = charges.replay_charge(self.existing_spec(), growth.steps, self._replay_charged)
        self._replay_charged += replay
        reservations = growth.by_piece(pieces)
        reservations[-1] += replay
        numbers = []
        for piece, reserved in zip(pieces, reservations, strict=True):
            parts = entries.pack_parts(slots[piece.streams], piece.counts, piece.ends)
            head = Head("events", piece.size, parts, first, shared, piece.packed_digests, reserved)
            numbers.append(self._append(piece.shard, head, piece.body))
            self.pending.accepted += int(piece.counts.sum())
            self.pending.event_bytes += piece.size
        self.pending.needs_room = True
        return Ticket(self.keys.incarnation, numbers)

    def log_patch(self, spec: ModelSpec, *, awaited: bool = False) -> Ticket:
        """Replace a settled spec. Trainers follow by way of the log."""
        before, text = self.existing_spec(), spec.model_dump_json()
        if spec.columns != before.columns:
            self.pending.model_growth += charges.columns_charge(before, spec, self.ledgers.read(self.stored.slots()))
        self.pending.commands.add("HSET", self.keys.meta, "spec", text)
        numbers = self._log_order("patch", text.encode(), awaited=awaited)
        self.spec, self._categories = spec, None
        return Ticket(self.keys.incarnation, numbers)

    def log_restore(self, snapshot: bytes) -> Ticket:
        self.pending.needs_room = True
        return Ticket(self.keys.incarnation, self._log_order("restore", snapshot, awaited=True))

    def log_epochs(self, slots: np.ndarray, passes: int) -> list[int]:
        """Have these streams' last sequences learned so many more times. Returns the entries' numbers."""
        return self._log_order("epochs", str(passes).encode(), slots, awaited=True)

    def receipt(self, key: str) -> bytes | None:
        """What is kept under an idempotency key. One that was not looked up is taken to be new, and storing checks."""
        if key not in self._stored_receipts and key not in self.pending.receipts:
            self.pending.unseen_keys.append(key)
        return self.pending.receipts.get(key) or self._stored_receipts.get(key)

    def look_up_receipts(self, keys: list[str]) -> None:
        if keys:
            found = cast(list[bytes | None], self.client.hmget(self.keys.receipts, keys))
            self._stored_receipts = dict(zip(keys, found, strict=True))

    def keep_receipt(self, key: str, receipt: bytes) -> None:
        if self.spec is not None:
            self.pending.receipts[key] = receipt
            self.pending.commands.add("HSET", self.keys.receipts, key, receipt)

    def seal(self, version: str) -> Commands:
        """Every command that stores the pending changes as `version`."""
        pending, meta, commands = self.pending, self.keys.meta, self.pending.commands
        self.roster.flush(commands)
        if self._ledgers:
            self._ledgers.flush(commands)
        if self._categories and self._categories.changed:
            changes, self._categories.changed = Changes(), False
            changes.replace(CATEGORIES_FILE, self._categories.encode())
            commands.change_files(self.keys, changes)
        if pending.entry_bytes:
            commands.add("HINCRBY", meta, "accepted", pending.accepted)
            commands.add("HINCRBY", meta, "backlog_bytes", pending.entry_bytes)
            commands.reserve(self.keys, pending.reserved)
        if commands.words:
            positions = ("next_slot", self.roster.next_slot, "next_entry", self.next_entry)
            charged = ("replay_charged", self._replay_charged)
            commands.add("HSET", meta, "version", version, "roster", self.roster.version, *positions, *charged)
        return commands

    def mark_stored(self, version: str) -> None:
        if self.pending.commands.words:
            self.version = version
        self.roster.mark_stored()
        self.pending, self._stored_receipts, self.races_lost = Pending(), {}, 0

    def _log_order(
        self, kind: Kind, body: bytes = b"", slots: np.ndarray | None = None, *, awaited: bool = False
    ) -> list[int]:
        """An entry for each shard that has any of these streams, or without any, for every shard."""
        shards, first = self.existing_spec().shards, self.next_entry if awaited else 0
        if slots is None:
            parts = dict.fromkeys(range(shards), b"")
        else:
            parts = {shard: entries.pack_parts(slots[own]) for shard, own in by_shard(slots, shards)}
        size = len(body) + entries.ENTRY_OVERHEAD_BYTES
        return [self._append(shard, Head(kind, size + len(own), own, first), body) for shard, own in parts.items()]

    def _append(self, shard: int, head: Head, body: bytes) -> int:
        """An entry's number, over the number of shards, leaves its shard's as the remainder."""
        spec, keys = self.existing_spec(), Keys(self.keys.incarnation, shard)
        if self.next_entry == 1:  # Whatever its kind, it has trainers store the weights.
            self.pending.model_growth += charges.model_charge(spec)
        if self.pending.model_growth:
            head = msgspec.structs.replace(head, reserved=head.reserved + self.pending.model_growth)
            self.pending.model_growth, self.pending.needs_room = 0, True
        number = self.next_entry + (shard - self.next_entry) % spec.shards
        self.pending.reserved += head.reserved
        self.pending.commands.add("XADD", keys.log, number, "head", msgspec.msgpack.encode(head))
        self.pending.commands.add("HSET", keys.bodies, number, memoryview(body))
        self.pending.entry_bytes += head.size
        self.pending.logged_shards.add(keys.shard_id)
        self.next_entry = number + 1
        return number

    def _fill(self, records: RecordFile, slots: np.ndarray, value: float | np.ndarray) -> None:
        writes = records.writes(slots, np.full(len(slots), value, records.dtype))
        self.pending.commands.change_files(self.keys, Changes(writes=writes))
