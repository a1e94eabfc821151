"""Carry out the entries that hold no events, and set aside those of any kind that cannot be processed."""

import logging
import math
import time

import numpy as np

from bptt_engine.errors import DataError
from bptt_engine.events import Events
from bptt_engine.timeline.admission import ledger_dtype
from workers.backlog import Backlog
from workers.clock_check import forget_sent_rows
from workers.shard_engine import ShardEngine
from workers.store.log import Entry, Log, SetAside
from workers.store.model import parse_spec

DROPPED_AT_ONCE = 1024

logger = logging.getLogger(__name__)


class Orders:
    def __init__(self, log: Log, backlog: Backlog, engine: ShardEngine) -> None:
        self._log, self._backlog, self._engine = log, backlog, engine

    def obey(self, order: Entry, seconds: float) -> None:
        """Do about this much of the order that is due. It stays due until it is done."""
        self._engine.open().revise(self._engine.spec)
        match order.head.kind:
            case "drop":
                self._drop()
            case "epochs":
                self._repeat(order, seconds)
            case "patch":
                self._patch(order, seconds)
            case "restore":
                self._restore(order)

    def freezes(self, order: Entry) -> bool:
        """Whether it is a patch that leaves learning off."""
        return order.head.kind == "patch" and not parse_spec(self._body(order)).learning

    def _body(self, order: Entry) -> bytes:
        return self._log.bodies([order.number])[0]

    def _drop(self) -> None:
        engine = self._engine.open()
        most_streams = min(DROPPED_AT_ONCE, engine.streams_at_once)
        self._backlog.drop_next(most_streams, lambda slots: engine.drop(self._engine.own_slots(slots)))

    def _repeat(self, order: Entry, seconds: float) -> None:
        """Epochs end early once a later order turns learning off, and pass over streams that a later one deletes."""
        engine, deadline = self._engine.open(), time.monotonic() + seconds
        slots, passes = self._engine.own_slots(order.head.parts["slot"].astype(int)), int(self._body(order))
        drops = [self._engine.own_slots(entry.head.parts["slot"]) for entry in self._backlog.queued("drop")]
        deleted = np.concatenate([slots[:0], *drops])
        is_called_off = any(map(self.freezes, self._backlog.queued("patch")))
        while not is_called_off and engine.repeat(order.number, slots, passes, 1, deleted):
            self._engine.has_changed = True
            if time.monotonic() >= deadline or engine.needs_export:
                return
        self._backlog.finish_order()

    def _patch(self, order: Entry, seconds: float) -> None:
        spec = parse_spec(self._body(order))
        if spec.mutes != self._engine.spec.mutes:
            self._engine.open().remute(spec, self._log.slot_count())
            if self._engine.is_rebuilding:  # The entry stays open meanwhile, so that a request can wait for it.
                self._engine.rebuild(seconds, self._backlog.pace.rebuilt_steps)
                return
        self._backlog.change_spec(spec)
        self._engine.follow(self._backlog.spec)

    def _restore(self, order: Entry) -> None:
        from bptt_engine.migrations import fitted  # It loads torch, as engines do.

        try:
            self._engine.open().restore(fitted(self._body(order), self._engine.spec))
        except DataError as error:
            self.set_aside(order.number, str(error))
            return
        self._begin_era(order, restored=True)
        self._backlog.finish_order()

    def _begin_era(self, restore: Entry, *, restored: bool) -> None:
        if sibling := self._engine.sibling:
            sibling.begin_era(restore.head.awaited, self._engine.open(), restored=restored)

    def end_sequences(self, slots: np.ndarray) -> None:
        """For an entry that is about to be set aside, or its streams' next sequences would be joined to these."""
        spec, engine = self._engine.spec, self._engine.open()
        no_values, no_times = np.zeros((0, len(spec.columns))), np.zeros(0, np.int64)
        engine.revise(spec.patched({"learning": False}))
        for some in np.array_split(self._engine.own_slots(slots), math.ceil(len(slots) / engine.streams_at_once)):
            engine.process(some, Events(np.zeros_like(some), np.ones(len(some), bool), no_values, no_times))
            if engine.needs_export:  # Ending a sequence twice is harmless, so the log need not move with this.
                self._log.store(self._engine.export())
        engine.revise(spec)

    def set_aside(self, number: int, error: str) -> None:
        spec, entry = self._engine.spec, self._backlog.remove(number)
        if entry.head.kind == "restore":  # Or this shard would never merge with the others again.
            self._begin_era(entry, restored=False)
        events = int(entry.progress.clip(0).sum())
        if events and "sent" in (ledger_dtype(spec).names or ()):
            forget_sent_rows(self._log, entry.head.parts["slot"][entry.progress > 0].astype(np.int64))
        report = SetAside(number, entry.head.kind, events, error, len(spec.future_covariates))
        self._backlog.outcome.set_aside.append((entry, report))
        logger.error("Model %r: entry %d (%d events) is set aside. %s", self._log.lease.name, number, events, error)
