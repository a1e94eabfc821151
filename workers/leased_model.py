"""One model in the care of a trainer: take a slice of its backlog, learn, commit.

All that it holds is a cache of Redis. After any failure it is thrown away, and a new one starts from the last
commit. That one is careful at first: it notes each slice's entries before it tries them and commits after, so that
the next crash has a name. Entries that crash together are then tried alone, and three crashes alone set one aside.
"""

import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import redis

from bptt_engine.errors import DataError, DeviceError
from bptt_engine.events import Events
from bptt_engine.spec import ModelSpec
from bptt_engine.state.shape import Shape
from bptt_engine.state.storage import Changes, Storage
from bptt_engine.timeline.admission import ledger_dtype
from workers.backlog import Backlog, Slice
from workers.clock_check import ClockCheck, forget_sent_rows
from workers.merger import Merging
from workers.pace import TOLERATED_EXCESS
from workers.sibling import Sibling
from workers.store.catalog import parse_spec
from workers.store.leases import Lease
from workers.store.log import FETCH_ENTRIES, Entry, Log, Outcome, SetAside, Suspicion
from workers.store.shards import engine_slots

if TYPE_CHECKING:
    from bptt_engine.engine import Engine

EngineFactory = Callable[[ModelSpec, Storage], "Engine"]

COMMIT_SECONDS = 1.0
QUICK_COMMIT_SECONDS = 0.25
MOST_COMMIT_SHARE = 0.03
"""A backlog is committed more often than every `COMMIT_SECONDS` while that takes no more of the time than this."""
HEAVY_COMMIT_SHARE = 0.1
"""And less often where it would take more than this, as with a wide network."""
LEAST_COMMIT_GAP_SECONDS = 0.05
"""Between commits that nobody waits for, lest a trickle of events be all commits."""
CAREFUL_SECONDS = 2 * COMMIT_SECONDS
STRIKES = 3
DROPPED_AT_ONCE = 1024
QUIET_SECONDS, LONGEST_STALE_SECONDS = 2.0, 60.0
"""Streams that have not earned their rebuild get it once their model is this quiet, and otherwise this often."""
IDLE_ENGINE_BYTES = 2**19

logger = logging.getLogger(__name__)


@dataclass
class _Underway:
    """A slice that the engine has begun."""

    taken: Slice
    work: Iterator[None]
    allowed_seconds: float
    spent_seconds: float = 0.0


class LeasedModel:
    def __init__(self, client: redis.Redis, lease: Lease, make_engine: EngineFactory, merger: Merging) -> None:
        self.lease, self.spec = lease, parse_spec(lease.spec)
        self._log, self._make_engine = Log(client, lease, self.spec.shards), make_engine
        self._sibling = Sibling(self._log, merger) if self.spec.shards > 1 else None
        self.backlog = Backlog(self.spec, self._load_bodies)
        self._clock_check = ClockCheck(self._log)
        self.has_news = True
        """Whether the log may hold entries that have not been fetched."""
        self.cached_bytes = 0
        self.last_awaited = float("-inf")
        """When a request last came to wait while other events were queued."""
        self._engine: Engine | None = None
        self._underway: _Underway | None = None
        self._migration: Iterator[Changes] | None = None
        self._is_up_to_date = False
        """Whether the files are known to be laid out for `spec`, and any engine to have been built from it."""
        self._attempt: list[int] = []
        self.last_event_at = self._spare_due_at = time.monotonic()
        self._takes_up_stale = self._catches_up = self._waits_for_siblings = False
        self._committed_at, self._uncommitted_since, self._commit_seconds = float("-inf"), 0.0, 0.0

        self._suspicion = found = msgspec.json.decode(lease.suspicion or b"{}", type=Suspicion)
        troubled = lease.after_death or found != Suspicion()
        self._careful_seconds = CAREFUL_SECONDS if troubled else 0.0
        for number in found.attempt:
            found.strikes[number] = found.strikes.get(number, 0) + (len(found.attempt) == 1)
        found.attempt = []

    @property
    def has_work(self) -> bool:
        can_go_on = bool(self.backlog) and not self._waits_for_siblings
        return self.has_news or can_go_on or self._rebuilding or not self._is_up_to_date

    @property
    def is_paused(self) -> bool:
        """A slice has overrun its time. Nothing can be committed until it is done."""
        return self._underway is not None

    @property
    def _rebuilding(self) -> bool:
        return self._engine is not None and self._engine.rebuilding

    @property
    def commit_due_at(self) -> float:
        """When to commit if there is no more work by then."""
        return self._committed_at + LEAST_COMMIT_GAP_SECONDS if self.backlog.outcome else 0.0

    def use_spare_time(self) -> bool:
        """Take up the rebuild of some stale streams, if it is time. True if there is then work to do."""
        now, engine = time.monotonic(), self._engine
        if self._sibling and not self.has_work and now >= self._sibling.merge_due_at + QUIET_SECONDS:
            self._catches_up = True
            return True
        if engine is None or not engine.has_stale_streams:
            self._spare_due_at = max(self._spare_due_at, now)
            return False
        is_quiet = now - self.last_event_at >= QUIET_SECONDS
        if engine.rebuilding or now < self._spare_due_at + (0 if is_quiet else LONGEST_STALE_SECONDS):
            return False
        self._spare_due_at, self._takes_up_stale = now, True
        return True

    def work(self, seconds: float, kills_a_stand_in: Callable[[Lease, int], bool]) -> None:
        """Do about this much of the backlog, and commit if it is time."""
        self._attempt = []
        self._log.await_commit(block=False)
        if self._underway:
            self._resume(seconds)
            return
        if not self._is_up_to_date and self._migrate(seconds):
            return
        self._fetch()
        if self.spec != self.backlog.spec:
            self._follow_spec()
        if not self._is_up_to_date:
            self._commit_if_due(careful=False)
            return
        if self._catches_up:  # With what the other shards have learned while this one was idle.
            self._catches_up = False
            self._merge()
        if self._takes_up_stale:
            self._takes_up_stale = False
            self._open_engine().revise(self.spec)
            self._open_engine().rebuild_stale_streams()
        if not self.backlog and not self._rebuilding:
            self._careful_seconds = 0.0
            return
        self._waits_for_siblings = self._would_freeze_too_soon()
        if self._waits_for_siblings:  # The log is not empty, so each of the trainer's ticks brings another look.
            return
        started = time.monotonic()
        if not self.backlog.outcome:
            self._uncommitted_since = started
        engine = self._open_engine()
        if self._sibling:
            self._sibling.read_categories(engine)
            if started >= self._sibling.merge_due_at:
                self._merge()
        suspect = self._next_suspect()
        if suspect is not None and self._suspicion.strikes[suspect] >= STRIKES:
            self._judge(suspect, kills_a_stand_in)
            return
        careful = self._careful_seconds > 0 or suspect is not None
        if not self._step(seconds, suspect, careful) and suspect is not None:
            del self._suspicion.strikes[suspect]
        if not self._underway:
            self._careful_seconds -= time.monotonic() - started
            self._commit_if_due(careful)
        self._measure()

    def _would_freeze_too_soon(self) -> bool:
        """Whoever freezes a model expects its weights to have learned all earlier events, whichever shard had them."""
        order = self.backlog.due_order()
        if not (self._sibling and self.spec.learning and order and order.head.kind == "patch") or self._rebuilding:
            return False
        if order.number in self._suspicion.strikes or parse_spec(*self._load_bodies([order.number])).learning:
            return False
        self._attempt = []
        self.commit()  # The others wait for this shard too.
        if not self._log.others_have_reached(order.number):
            return True
        self._merge()
        return False

    def _resume(self, seconds: float) -> None:
        if self.has_news:
            self._log.confirm_lease()  # The news may be that the model was deleted.
        if underway := self._go_on(seconds):
            careful = self._careful_seconds > 0
            self._careful_seconds -= underway.spent_seconds
            self._commit_if_due(careful)
        self._measure()

    def _commit_if_due(self, careful: bool) -> None:
        interval = min(COMMIT_SECONDS, max(QUICK_COMMIT_SECONDS, self._commit_seconds / MOST_COMMIT_SHARE))
        interval = max(interval, self._commit_seconds / HEAVY_COMMIT_SHARE)
        if not self._is_up_to_date:
            self.commit()
            self._engine = None
            if self._sibling:
                self._sibling.forget_engine()
            gc.collect()  # Or its streams would stay in memory beside the next engine's.
        elif careful or self.backlog.has_answers:
            self.commit()
        elif self._open_engine().needs_export or time.monotonic() - self._uncommitted_since >= interval:
            self.commit(in_background=True)

    def abandon(self) -> None:
        """End a paused slice here, and not in whichever thread collects it."""
        self._underway = None

    def _migrate(self, seconds: float) -> bool:
        """Do about this much of what the files need before an engine can open them. False once they need nothing."""
        if self._migration is None and Shape.read(self.spec, self._log) != Shape.of(self.spec):
            from bptt_engine.migrations import migrate  # It loads torch, as engines do.

            self._migration = migrate(self.spec, self._log, self._log.slot_count())
        deadline = time.monotonic() + seconds
        for changes in self._migration or ():
            if changes.deletes or changes.writes:
                self._log.store(changes)
            if time.monotonic() >= deadline:
                return True
        self._migration, self._is_up_to_date = None, True
        return False

    def commit(self, in_background: bool = False) -> None:
        if self._underway:
            self._go_on(float("inf"))
        outcome, started = self.backlog.outcome, time.monotonic()
        if not outcome:
            self._log.await_commit()
            return
        if self.spec.on_grid:  # Before the commit, after which nothing would bring a trainer back to these streams.
            self._clock_check.check(self._clocks, self.backlog.queued_slots())
        engine = self._open_engine()
        if self._sibling and self._sibling.has_unmerged_updates(engine):
            self._merge()
        changes = engine.export()
        if self._sibling:
            self._sibling.export(engine, changes)
        self._suspicion.error = self._suspicion.error if self._suspicion.strikes else ""
        self._log.commit(outcome, changes, self._suspicion, self._commit_seconds, in_background=in_background)
        self.backlog.outcome, self.backlog.has_answers = Outcome(), False
        self._committed_at = time.monotonic()
        self._commit_seconds = self._committed_at - started
        self._measure()

    def blame(self, error: Exception) -> bool:
        """Leave word of an exception for the model's next holder. False if no entry can be at fault."""
        entries = [] if isinstance(error, OSError | ImportError | DeviceError) else self._attempt
        text = f"{type(error).__name__}: {error}"[:500].encode(errors="replace").decode()
        self._log.record(Suspicion(entries, text, self._suspicion.strikes))
        return bool(entries)

    def try_entry(self, number: int, on_start: Callable[[], None]) -> None:
        """Process all that is left of one entry, and store nothing."""
        self._fetch()
        self.spec = self.backlog.spec
        engine = self._open_engine()
        if self._sibling:
            self._sibling.read_categories(engine)
        on_start()
        while number in self.backlog and self._step(COMMIT_SECONDS, number, careful=False):
            if (order := self.backlog.due_order()) and order.head.kind == "epochs":
                break  # They may take hours, and all their passes are alike.
        engine.export()

    def _open_engine(self) -> "Engine":
        if self._engine is None:
            self._engine = self._make_engine(self.spec, self._log)
            self._engine.find_streams_with(self._log.find_slots)
            self._engine.remute(self.spec, self._log.slot_count())
            self._measure()  # This loads the stored state now, when a failure to do so cannot pass for an entry's.
        return self._engine

    def _in_engine(self, slots: np.ndarray) -> np.ndarray:
        return engine_slots(slots, self.spec.shards)

    def _clocks(self, slots: np.ndarray) -> np.ndarray:
        return self._open_engine().clocks(self._in_engine(slots))

    def _merge(self) -> None:
        attempt, self._attempt = self._attempt, []  # No entry is to blame if this fails.
        if self._sibling and self._sibling.merge(self._open_engine()):
            self.backlog.outcome.rebuilt = True
        self._attempt = attempt

    def _load_bodies(self, numbers: Sequence[int]) -> list[bytes]:
        self._attempt = list(numbers)  # A body may be too damaged to unpack.
        return self._log.bodies(numbers)

    def _fetch(self) -> None:
        while self.has_news and self.backlog.wants_more:
            entries = self._log.fetch()
            if self.backlog and any(entry.head.awaited for entry in entries):
                self.last_awaited = time.monotonic()
            self.backlog.add(entries)
            if self.spec.on_grid:
                self._clock_check.note(entries, self._suspicion.strikes)
            self.has_news = len(entries) == FETCH_ENTRIES
        self._attempt = []

    def _step(self, seconds: float, only_entry: int | None, careful: bool) -> bool:
        """Apply the next order, stretch of a rebuild, or slice; False if there is none."""
        engine, order = self._open_engine(), self.backlog.due_order()
        if order and only_entry in (None, order.number):
            engine.revise(self.spec)
            self._begin([order.number], careful)
            self._obey(order, seconds)
        elif self._rebuilding:
            self._catch_up(seconds)
        elif taken := self.backlog.take(seconds, only_entry, engine.streams_at_once, self._clocks):
            self._begin(taken.entries, careful)
            self.last_event_at = time.monotonic()
            engine.revise(taken.spec)
            work = engine.processing(self._in_engine(taken.slots), taken.events) if len(taken.slots) else iter(())
            if only_entry is None:
                self._underway = _Underway(taken, work, seconds)
                self._go_on(TOLERATED_EXCESS * seconds)
            else:
                self._underway = _Underway(taken, self._with_rebuilds(work), seconds)
                self._go_on(float("inf"))
        else:
            return False
        return True

    def _with_rebuilds(self, work: Iterator[None]) -> Iterator[None]:
        """What a suspect sets off must fail in its name."""
        yield from work
        while self._rebuilding:
            self._catch_up(COMMIT_SECONDS)

    def _go_on(self, seconds: float) -> _Underway | None:
        """Work on the slice for about so long, and return it if it is done."""
        underway, started = self._underway, time.monotonic()
        assert underway is not None
        taken = underway.taken
        self._attempt = taken.entries
        is_paused = any(time.monotonic() - started >= seconds for _ in underway.work)
        underway.spent_seconds += time.monotonic() - started
        if is_paused:
            return None
        self._underway = None
        self.backlog.pace.record(taken.events.counts, taken.steps, underway.spent_seconds, underway.allowed_seconds)
        # Entries stay open until their rebuilds are done: a request waits for those, and a crash resumes them.
        self.backlog.count_as_processed(taken, keep_open=self._rebuilding)
        return underway

    def _catch_up(self, seconds: float) -> None:
        engine, deadline = self._open_engine(), time.monotonic() + seconds
        while engine.rebuilding:
            engine.catch_up(self.backlog.pace.rebuilt_steps)
            self.backlog.outcome.rebuilt = True
            if time.monotonic() >= deadline or engine.needs_export:
                break

    def _begin(self, entries: list[int], careful: bool) -> None:
        self._attempt = entries
        if careful:
            self._log.record(Suspicion(entries, "", self._suspicion.strikes))

    def _obey(self, order: Entry, seconds: float) -> None:
        engine = self._open_engine()
        if order.head.kind == "drop":
            most_streams = min(DROPPED_AT_ONCE, engine.streams_at_once)
            self.backlog.drop_next(most_streams, lambda slots: engine.drop(self._in_engine(slots)))
            return
        if order.head.kind == "epochs":
            if self._repeat(order, seconds):
                return
        elif order.head.kind == "patch":
            spec = parse_spec(*self._log.bodies([order.number]))
            if spec.mutes != self.spec.mutes:
                engine.remute(spec, self._log.slot_count())
                if self._rebuilding:  # The entry stays open meanwhile, so that a request can wait for it.
                    self._catch_up(seconds)
                    return
            self.backlog.change_spec(spec)
            self._follow_spec()
            return
        else:
            from bptt_engine.migrations import fitted

            try:
                engine.restore(fitted(self._log.bodies([order.number])[0], self.spec))
            except DataError as error:
                self._set_aside(order.number, str(error))
                return
            if self._sibling:
                self._sibling.begin_era(order.head.awaited, engine, restored=True)
        self.backlog.finish_order()

    def _follow_spec(self) -> None:
        """Take up the backlog's newest spec, with a new engine if need be."""
        is_renamed = self.spec.targets != self.backlog.spec.targets  # Remote write undoes a guess so.
        if is_renamed or self.spec.needs_new_engine(self.backlog.spec):
            self._is_up_to_date = False
        else:
            self._open_engine().revise(self.backlog.spec)
            self._open_engine().remute(self.backlog.spec, self._log.slot_count())
        self.spec = self.backlog.spec

    def _repeat(self, order: Entry, seconds: float) -> bool:
        """Do about this much of an entry's epochs. False once they are done, or learning has been turned off."""
        slots, passes = order.head.parts["slot"].astype(int), int(self._log.bodies([order.number])[0])
        engine, deadline = self._open_engine(), time.monotonic() + seconds
        patches = self._log.bodies([entry.number for entry in self.backlog.queued("patch")])
        if not all(parse_spec(patch).learning for patch in patches):
            return False
        deleted = np.concatenate([slots[:0], *(entry.head.parts["slot"] for entry in self.backlog.queued("drop"))])
        while engine.repeat(order.number, self._in_engine(slots), passes, 1, self._in_engine(deleted)):
            self.backlog.outcome.rebuilt = True
            if time.monotonic() >= deadline or engine.needs_export:
                return True
        return False

    def _next_suspect(self) -> int | None:
        strikes = self._suspicion.strikes
        for number in [number for number in strikes if number not in self.backlog]:
            del strikes[number]
        return min(strikes, default=None)

    def _judge(self, number: int, kills_a_stand_in: Callable[[Lease, int], bool]) -> None:
        # A death leaves no cause behind: it may have been someone's `kill -9`, three times over.
        if self._suspicion.error or kills_a_stand_in(self.lease, number):
            if self._suspicion.strikes[number] == STRIKES:  # A further strike means that the ends crash too.
                self._end_sequences(number)
            self._set_aside(number, self._suspicion.error or "The trainer's process died.")
        del self._suspicion.strikes[number]
        self.commit()

    def _end_sequences(self, number: int) -> None:
        """End those that an entry would have, or their streams' next ones would be joined to them. Learn nothing."""
        if not len(slots := self._in_engine(self.backlog.slots_ended_next_by(number))):
            return
        self._begin([number], careful=True)
        no_values, no_times = np.zeros((0, len(self.spec.columns))), np.zeros(0, np.int64)
        engine = self._open_engine()
        engine.revise(self.spec.patched({"learning": False}))
        for some in np.array_split(slots, -(-len(slots) // engine.streams_at_once)):
            engine.process(some, Events(np.zeros_like(some), np.ones(len(some), bool), no_values, no_times))
            if engine.needs_export:  # Ending a sequence twice is harmless, so the log need not move with this.
                self._log.store(engine.export())
        engine.revise(self.spec)

    def _set_aside(self, number: int, error: str) -> None:
        entry = self.backlog.remove(number)
        if self._sibling and entry.head.kind == "restore":  # Or it would never merge with the others again.
            self._sibling.begin_era(entry.head.awaited, self._open_engine(), restored=False)
        events = int(entry.progress.clip(0).sum())
        if events and "sent" in (ledger_dtype(self.spec).names or ()):
            forget_sent_rows(self._log, entry.head.parts["slot"][entry.progress > 0].astype(np.int64))
        report = SetAside(number, entry.head.kind, events, error, len(self.spec.future_covariates))
        self.backlog.outcome.set_aside.append((entry, report))
        logger.error("Model %r: entry %d (%d events) is set aside. %s", self.lease.name, number, report.events, error)

    def _measure(self) -> None:
        engine_bytes = IDLE_ENGINE_BYTES + self._engine.cached_bytes if self._engine else 0
        self.cached_bytes = engine_bytes + self.backlog.cached_bytes
