"""One model in the care of a trainer: take a slice of its backlog, learn, commit.

All that a tenant holds is a cache of Redis. After any failure it is thrown away, and a new one starts from the last
commit. That one is careful at first: it notes each slice's entries before it tries them and commits after, so that
the next crash has a name. Entries that crash together are then tried alone, and three crashes alone set one aside.
"""

import logging
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
import redis

from bptt_engine.errors import DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.state.storage import Changes, Storage
from workers.backlog import Backlog
from workers.store.catalog import parse_spec
from workers.store.files import ANOMALIES
from workers.store.leases import Lease
from workers.store.log import FETCH_ENTRIES, Entry, Log, Outcome, SetAside, Suspicion

if TYPE_CHECKING:
    from bptt_engine.learner import Learner

LearnerFactory = Callable[[ModelSpec, Storage], "Learner"]

COMMIT_SECONDS = 1.0
QUICK_COMMIT_SECONDS = 0.25
MOST_COMMIT_SHARE = 0.03
"""A backlog is committed more often than every `COMMIT_SECONDS` while that takes no more of the time than this."""
LEAST_COMMIT_GAP_SECONDS = 0.05
"""Between commits that nobody waits for, lest a trickle of events be all commits."""
CAREFUL_SECONDS = 2 * COMMIT_SECONDS
STRIKES = 3
KEPT_ANOMALIES = 1000
IDLE_LEARNER_BYTES = 2**19

logger = logging.getLogger(__name__)


class Tenant:
    def __init__(self, client: redis.Redis, lease: Lease, make_learner: LearnerFactory) -> None:
        self.lease, self.spec = lease, parse_spec(lease.spec)
        self._log, self._make_learner = Log(client, lease), make_learner
        self.backlog = Backlog(self.spec, self._load_bodies)
        self.has_news = True
        """Whether the log may hold entries that have not been fetched."""
        self.cached_bytes = 0
        self.last_awaited = float("-inf")
        """When a request last came to wait while other events were queued."""
        self._learner: Learner | None = None
        self._attempt: list[int] = []
        self._committed_at, self._uncommitted_since, self._commit_seconds = float("-inf"), 0.0, 0.0

        self._suspicion = found = msgspec.json.decode(lease.suspicion or b"{}", type=Suspicion)
        troubled = lease.after_death or found != Suspicion()
        self._careful_seconds = CAREFUL_SECONDS if troubled else 0.0
        for number in found.attempt:
            found.strikes[number] = found.strikes.get(number, 0) + (len(found.attempt) == 1)
        found.attempt = []

    @property
    def has_work(self) -> bool:
        return self.has_news or bool(self.backlog)

    @property
    def commit_due_at(self) -> float:
        """When to commit if there is no more work by then."""
        return self._committed_at + LEAST_COMMIT_GAP_SECONDS if self.backlog.outcome else 0.0

    def work(self, seconds: float, kills_a_stand_in: Callable[[Lease, int], bool]) -> None:
        """Do about this much of the backlog, and commit if it is time."""
        self._attempt = []
        self._log.settle(wait=False)
        self._fetch()
        if not self.backlog:
            self._careful_seconds = 0.0
            return
        started = time.monotonic()
        if not self.backlog.outcome:
            self._uncommitted_since = started
        learner, suspect = self._open_learner(), self._next_suspect()
        if suspect is not None and self._suspicion.strikes[suspect] >= STRIKES:
            self._judge(suspect, kills_a_stand_in)
            return
        careful = self._careful_seconds > 0 or suspect is not None
        if not self._step(seconds, suspect, careful) and suspect is not None:
            del self._suspicion.strikes[suspect]
        now = time.monotonic()
        self._careful_seconds -= now - started
        interval = min(COMMIT_SECONDS, max(QUICK_COMMIT_SECONDS, self._commit_seconds / MOST_COMMIT_SHARE))
        if careful or self.backlog.has_answers:
            self.commit()
        elif learner.needs_export or now - self._uncommitted_since >= interval:
            self.commit(in_background=True)
        self._measure()

    def commit(self, in_background: bool = False) -> None:
        outcome, started = self.backlog.outcome, time.monotonic()
        if not outcome:
            self._log.settle()
            return
        export = self._open_learner().export()
        self._note_anomalies(export.anomalies, outcome.freed_slots, export.changes)
        self._suspicion.error = self._suspicion.error if self._suspicion.strikes else ""
        self._log.commit(outcome, export.changes, self._suspicion, self._commit_seconds, in_background=in_background)
        self.backlog.outcome, self.backlog.has_answers = Outcome(), False
        self._committed_at = time.monotonic()
        self._commit_seconds = self._committed_at - started
        self._measure()

    def blame(self, error: Exception) -> bool:
        """Leave word of an exception for the next tenant. False if no entry can be at fault."""
        entries = [] if isinstance(error, OSError | ImportError) else self._attempt
        text = f"{type(error).__name__}: {error}"[:500].encode(errors="replace").decode()
        self._log.record(Suspicion(entries, text, self._suspicion.strikes))
        return bool(entries)

    def rehearse(self, number: int, on_start: Callable[[], None]) -> None:
        """Process all that is left of one entry, and store nothing."""
        self._fetch()
        learner = self._open_learner()
        on_start()
        while number in self.backlog and self._step(COMMIT_SECONDS, number, careful=False):
            pass
        learner.export()

    def _open_learner(self) -> "Learner":
        if self._learner is None:
            self._learner = self._make_learner(self.spec, self._log)
            self._measure()  # This loads the stored state now, when a failure to do so cannot pass for an entry's.
        return self._learner

    def _load_bodies(self, numbers: Sequence[int]) -> list[bytes]:
        self._attempt = list(numbers)  # A body may be too damaged to unpack.
        return self._log.bodies(numbers)

    def _fetch(self) -> None:
        while self.has_news and self.backlog.wants_more:
            entries = self._log.fetch()
            if self.backlog and any(entry.head.awaited for entry in entries):
                self.last_awaited = time.monotonic()
            self.backlog.add(entries)
            self.has_news = len(entries) == FETCH_ENTRIES

    def _step(self, seconds: float, only_entry: int | None, careful: bool) -> bool:
        """Apply the next order or slice; False if there is none."""
        order = self.backlog.due_order()
        if order and only_entry in (None, order.number):
            self._begin([order.number], careful)
            self._obey(order)
        elif taken := self.backlog.take(seconds, only_entry):
            self._begin(taken.entries, careful)
            started = time.monotonic()
            if len(taken.slots):
                self._open_learner().process(taken.slots, taken.events)
            self.backlog.pace.record(taken.events.counts, time.monotonic() - started, seconds)
        else:
            return False
        return True

    def _begin(self, entries: list[int], careful: bool) -> None:
        self._attempt = entries
        if careful:
            self._log.record(Suspicion(entries, "", self._suspicion.strikes))

    def _obey(self, order: Entry) -> None:
        learner = self._open_learner()
        if order.head.kind == "drop":
            learner.drop(order.head.parts["slot"].astype(int))
        elif order.head.kind == "patch":
            self.spec = self.backlog.outcome.spec = parse_spec(*self._log.bodies([order.number]))
            learner.revise(self.spec)
        else:
            try:
                learner.restore(*self._log.bodies([order.number]))
            except DataError as error:
                self._set_aside(order.number, str(error))
                return
        self.backlog.finish_order()

    def _next_suspect(self) -> int | None:
        strikes = self._suspicion.strikes
        for number in [number for number in strikes if number not in self.backlog]:
            del strikes[number]
        return min(strikes, default=None)

    def _judge(self, number: int, kills_a_stand_in: Callable[[Lease, int], bool]) -> None:
        # A death leaves no cause behind: it may have been someone's `kill -9`, three times over.
        if self._suspicion.error or kills_a_stand_in(self.lease, number):
            self._set_aside(number, self._suspicion.error or "The trainer's process died.")
        del self._suspicion.strikes[number]
        self.commit()

    def _set_aside(self, number: int, error: str) -> None:
        entry = self.backlog.remove(number)
        report = SetAside(number, entry.head.kind, int(entry.progress.clip(0).sum()), error)
        self.backlog.outcome.set_aside.append((entry, report))
        logger.error("Model %r: entry %d (%d events) is set aside. %s", self.lease.name, number, report.events, error)

    @cached_property
    def _anomalies(self) -> list[dict]:
        return msgspec.json.decode(self._log.read([(ANOMALIES, 0, None)])[0] or b"[]")

    def _note_anomalies(self, new: list[dict], freed_slots: list[int], changes: Changes) -> None:
        if new or (freed_slots and self._anomalies):
            freed = set(freed_slots)
            kept = [anomaly for anomaly in new[::-1] + self._anomalies if anomaly["slot"] not in freed]
            self._anomalies = kept[:KEPT_ANOMALIES]
            changes.replace(ANOMALIES, msgspec.json.encode(self._anomalies))

    def _measure(self) -> None:
        learner_bytes = IDLE_LEARNER_BYTES + self._learner.cached_bytes if self._learner else 0
        self.cached_bytes = learner_bytes + self.backlog.cached_bytes
