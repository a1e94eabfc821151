"""One shard in the care of a trainer: take a slice of its backlog, learn, commit.

All that it holds is a cache of Redis. After any failure it is thrown away, and a new one starts from the last commit.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import redis

from workers.backlog import Backlog, Slice
from workers.clock_check import ClockCheck
from workers.commit_timer import COMMIT_SECONDS, CommitTimer
from workers.merger import Merging
from workers.orders import Orders
from workers.pace import TOLERATED_EXCESS
from workers.shard_engine import EngineFactory, ShardEngine
from workers.store.leases import Lease
from workers.store.log import FETCH_ENTRIES, Log, Outcome
from workers.store.model import parse_spec
from workers.suspects import STRIKES, Suspects

QUIET_SECONDS, LONGEST_STALE_SECONDS = 2.0, 60.0
"""Streams that have not earned their rebuild get it once their shard is this quiet, and otherwise this often."""

Trial = Callable[[Lease, int], bool]
"""Whether an entry kills a process that stands in for the trainer."""


@dataclass
class _Underway:
    """A slice that the engine has begun."""

    taken: Slice
    work: Iterator[None]
    allowed_seconds: float
    spent_seconds: float = 0.0


class LeasedShard:
    def __init__(self, client: redis.Redis, lease: Lease, make_engine: EngineFactory, merger: Merging) -> None:
        spec = parse_spec(lease.spec)
        self.lease, self.has_siblings = lease, spec.shards > 1
        self.has_news = True
        """Whether the log may hold entries that have not been fetched."""
        self.cached_bytes = 0
        self.last_event_at = time.monotonic()
        self.last_awaited = -math.inf
        """When a request last came to wait while other events were queued."""
        self._log = Log(client, lease, spec.shards)
        self._backlog = Backlog(spec, self._load_bodies)
        self._engine = ShardEngine(self._log, spec, make_engine, merger)
        self._orders = Orders(self._log, self._backlog, self._engine)
        self._suspects = Suspects(self._log)
        self._clock_check = ClockCheck(self._log)
        self._commit_timer = CommitTimer()
        self._underway: _Underway | None = None
        self._finished_its_streams = False
        """Whether the last slice did."""
        self._stale_since = time.monotonic()
        self._takes_up_stale = self._merges_while_idle = self._waits_for_siblings = False

    @property
    def has_work(self) -> bool:
        can_go_on = bool(self._backlog) and not self._waits_for_siblings
        return self.has_news or can_go_on or self._engine.is_rebuilding or not self._engine.is_up_to_date

    @property
    def is_paused(self) -> bool:
        """A slice has overrun its time. Nothing can be committed until it is done."""
        return self._underway is not None

    @property
    def commit_due_at(self) -> float:
        """When to commit if there is no more work by then."""
        return self._commit_timer.idle_due_at if self._has_uncommitted else 0.0

    @property
    def _has_uncommitted(self) -> bool:
        return bool(self._backlog.outcome) or self._engine.has_changed

    def use_spare_time(self) -> bool:
        """Plan a merge or the rebuild of some stale streams, if it is time. True if there is then work to do."""
        now, engine = time.monotonic(), self._engine
        if engine.sibling and not self.has_work and now >= engine.sibling.merge_due_at + QUIET_SECONDS:
            self._merges_while_idle = True
            return True
        if not engine.has_stale_streams:
            self._stale_since = now
            return False
        is_quiet = now - self.last_event_at >= QUIET_SECONDS
        if engine.is_rebuilding or not (is_quiet or now - self._stale_since >= LONGEST_STALE_SECONDS):
            return False
        self._stale_since, self._takes_up_stale = now, True
        return True

    def work(self, seconds: float, kills_a_stand_in: Trial) -> None:
        """Do about this much of the backlog, and commit if it is time."""
        self._suspects.attempt = []
        self._log.await_commit(block=False)
        if self._underway:
            self._resume(seconds)
        elif self._bring_up_to_date(seconds):
            self._begin_spare_work()
            self._waits_for_siblings = self._would_freeze_too_soon()
            if not self._backlog and not self._engine.is_rebuilding:
                self._suspects.careful_seconds = 0.0
            elif not self._waits_for_siblings:  # Else each of the trainer's ticks brings another look.
                self._advance(seconds, kills_a_stand_in)
        self._measure()

    def commit(self, in_background: bool = False) -> None:
        if self._underway:
            self._go_on(math.inf)
        if not self._has_uncommitted:
            self._log.await_commit()
            return
        started, backlog, engine = time.monotonic(), self._backlog, self._engine
        if engine.spec.on_grid:  # Before the commit, after which nothing would bring a trainer back to these streams.
            self._clock_check.check(engine.clocks, backlog.queued_slots())
        if engine.sibling and engine.sibling.has_unmerged_updates(engine.open()):
            self._merge()
        changes, suspicion, seconds = engine.export(), self._suspects.to_commit(), self._commit_timer.last_took_seconds
        self._log.commit(backlog.outcome, changes, suspicion, seconds, in_background=in_background)
        backlog.outcome, backlog.has_answers = Outcome(), False
        self._commit_timer.note_commit(started)
        self._measure()

    def abandon(self) -> None:
        """End a paused slice here, and not in whichever thread collects it."""
        self._underway = None

    def blame(self, error: Exception) -> bool:
        """Leave word of an exception for the shard's next holder. False if no entry can be at fault."""
        return self._suspects.blame(error)

    def try_entry(self, number: int, on_start: Callable[[], None]) -> None:
        """Process all that is left of one entry, and store nothing."""
        self._fetch()
        self._engine.spec = self._backlog.spec
        engine = self._engine.open_for_entries()
        on_start()
        while number in self._backlog and self._step(COMMIT_SECONDS, number, careful=False):
            if (order := self._backlog.due_order()) and order.head.kind == "epochs":
                break  # They may take hours, and all their passes are alike.
        engine.export()

    def _bring_up_to_date(self, seconds: float) -> bool:
        """Migrate the files, fetch new entries and follow their spec. False if that has used up this turn."""
        engine = self._engine
        if not engine.is_up_to_date:
            engine.migrate(seconds)
            if not engine.is_up_to_date:
                return False
        self._fetch()
        if engine.spec != self._backlog.spec:
            engine.follow(self._backlog.spec)
        if not engine.is_up_to_date:
            self._commit_if_due(careful=False)
        return engine.is_up_to_date

    def _fetch(self) -> None:
        while self.has_news and self._backlog.wants_more:
            entries = self._log.fetch()
            if self._backlog and any(entry.head.awaited for entry in entries):
                self.last_awaited = time.monotonic()
            self._backlog.add(entries)
            if self._engine.spec.on_grid:
                self._clock_check.note(entries, self._suspects.strikes)
            self.has_news = len(entries) == FETCH_ENTRIES
        self._suspects.attempt = []

    def _load_bodies(self, numbers: Sequence[int]) -> list[bytes]:
        self._suspects.attempt = list(numbers)  # A body may be too damaged to unpack.
        return self._log.bodies(numbers)

    def _begin_spare_work(self) -> None:
        if self._merges_while_idle:
            self._merge()
        if self._takes_up_stale:
            self._engine.open().revise(self._engine.spec)
            self._engine.open().rebuild_stale_streams()
        self._merges_while_idle = self._takes_up_stale = False

    def _would_freeze_too_soon(self) -> bool:
        """Whoever freezes a model expects its weights to have learned all earlier events, whichever shard had them."""
        order, engine = self._backlog.due_order(), self._engine
        if not (order and engine.sibling and engine.spec.learning) or order.number in self._suspects.strikes:
            return False
        self._suspects.attempt = [order.number]
        freezes = self._orders.freezes(order)
        self._suspects.attempt = []
        if not freezes or engine.is_rebuilding:
            return False
        self.commit()  # The others wait for this shard too.
        if not self._log.others_have_reached(order.number):
            return True
        self._merge()
        return False

    def _advance(self, seconds: float, kills_a_stand_in: Trial) -> None:
        started, suspects, sibling = time.monotonic(), self._suspects, self._engine.sibling
        if not self._has_uncommitted:
            self._commit_timer.uncommitted_since = started
        self._engine.open_for_entries()
        if sibling and started >= sibling.merge_due_at:
            self._merge()
        suspect = suspects.oldest(self._backlog)
        if suspect is not None and suspects.strikes[suspect] >= STRIKES:
            self._judge(suspect, kills_a_stand_in)
            return
        careful = suspects.careful_seconds > 0 or suspect is not None
        if not self._step(seconds, suspect, careful=careful) and suspect is not None:
            del suspects.strikes[suspect]
        if not self._underway:
            suspects.careful_seconds -= time.monotonic() - started
            self._commit_if_due(careful=careful)

    def _resume(self, seconds: float) -> None:
        if self.has_news:
            self._log.confirm_lease()  # The news may be that the model was deleted.
        if underway := self._go_on(seconds):
            careful = self._suspects.careful_seconds > 0
            self._suspects.careful_seconds -= underway.spent_seconds
            self._commit_if_due(careful=careful)

    def _commit_if_due(self, *, careful: bool) -> None:
        if not self._engine.is_up_to_date:
            self.commit()
            self._engine.close()
        elif careful or self._backlog.has_answers:
            self.commit()
        elif self._engine.open().needs_export or self._commit_timer.is_due or self._can_commit_ahead():
            self.commit(in_background=True)

    def _can_commit_ahead(self) -> bool:
        """Streams that are done will not change again soon, so Redis can store them while the next ones are run."""
        return self._finished_its_streams and bool(self._backlog) and self._engine.open().is_worth_exporting

    def _merge(self) -> None:
        with self._suspects.blameless():
            self._engine.merge()

    def _step(self, seconds: float, only_entry: int | None, *, careful: bool) -> bool:
        """Apply the next order, stretch of a rebuild, or slice; False if there is none."""
        engine, order = self._engine, self._backlog.due_order()
        if order and only_entry in (None, order.number):
            self._suspects.begin([order.number], careful=careful)
            self._orders.obey(order, seconds)
        elif engine.is_rebuilding:
            engine.rebuild(seconds, self._backlog.pace.rebuilt_steps)
        elif taken := self._backlog.take(seconds, only_entry, engine.open().streams_at_once, engine.clocks):
            self._suspects.begin(taken.entries, careful=careful)
            self.last_event_at = time.monotonic()
            is_suspect = only_entry is not None
            self._underway = _Underway(taken, self._processing(taken, with_rebuilds=is_suspect), seconds)
            self._go_on(math.inf if is_suspect else TOLERATED_EXCESS * seconds)
        else:
            return False
        return True

    def _processing(self, taken: Slice, *, with_rebuilds: bool) -> Iterator[None]:
        """The rebuilds that a suspect sets off must fail in its name."""
        engine = self._engine
        engine.open().revise(taken.spec)
        if len(taken.slots):
            yield from engine.open().processing(engine.own_slots(taken.slots), taken.events)
        while with_rebuilds and engine.is_rebuilding:
            engine.rebuild(COMMIT_SECONDS, self._backlog.pace.rebuilt_steps)

    def _go_on(self, seconds: float) -> _Underway | None:
        """Work on the slice for about so long, and return it if it is done."""
        underway, started = self._underway, time.monotonic()
        assert underway is not None
        taken = underway.taken
        self._suspects.attempt = taken.entries
        is_paused = any(time.monotonic() - started >= seconds for _ in underway.work)
        underway.spent_seconds += time.monotonic() - started
        if is_paused:
            return None
        self._underway, self._finished_its_streams = None, bool(taken.finished.all())
        self._backlog.pace.record(taken.events.counts, taken.steps, underway.spent_seconds, underway.allowed_seconds)
        # Entries stay open until their rebuilds are done: a request waits for those, and a crash resumes them.
        self._backlog.count_as_processed(taken, keep_open=self._engine.is_rebuilding)
        return underway

    def _judge(self, number: int, kills_a_stand_in: Trial) -> None:
        suspects = self._suspects
        # A death leaves no cause behind: it may have been someone's `kill -9`, three times over.
        if suspects.error or kills_a_stand_in(self.lease, number):
            ends_crash_too = suspects.strikes[number] > STRIKES
            if not ends_crash_too and len(slots := self._backlog.slots_ended_next_by(number)):
                suspects.begin([number], careful=True)
                self._orders.end_sequences(slots)
            self._orders.set_aside(number, suspects.error or "The trainer's process died.")
        del suspects.strikes[number]
        self.commit()

    def _measure(self) -> None:
        self.cached_bytes = self._engine.measure() + self._backlog.cached_bytes
