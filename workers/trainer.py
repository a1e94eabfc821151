"""A trainer: it claims shards that have a backlog, gives them turns, and keeps them while they fit in its memory."""

import contextlib
import gc
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from bptt_engine.errors import DeviceLostError
from bptt_engine.spec import ModelSpec
from bptt_engine.state.storage import Storage
from workers.balance import plan_handover
from workers.leased_shard import LeasedShard
from workers.merger import Merger, Merging
from workers.shard_engine import EngineFactory
from workers.store import connect
from workers.store.errors import LeaseLostError, RedisError
from workers.store.keys import Keys
from workers.store.leases import Load, Membership, sweep_trash
from workers.trial import kills_a_stand_in

if TYPE_CHECKING:
    from bptt_engine.engine import Engine

SHORT_SLICE_SECONDS = 0.01
LONG_SLICE_SECONDS = 0.1
CROWDED_SECONDS = 30.0
"""Slices stay short for this long after anyone has had to wait behind one."""
IDLE_SECONDS = 600.0
MOST_UNCOLLECTED_BYTES = 32 * 2**20
"""Shards hold cycles, so the memory of those that were let go comes back only with a collection."""
RETRY_SECONDS = 0.25
REDIS_START_SECONDS = 5.0
COMPLAINT_GAP_SECONDS = 60.0
BROKEN_SHARD_SECONDS = 5.0
TICKS_BEFORE_HANDOVER = 3
PEERS_FIRST_SECONDS = 0.2
ENGINE_CACHE_SHARE = 0.75
"""One shard's engine may not take it all: its backlog and the other shards need room too."""
TICKS_A_LEASE, LONGEST_TICK_SECONDS = 4, 1.0
OVERDUE_TICKS = 1.5
"""A trainer that has not ticked for so long is in a long call, and another thread beats for it."""
SWEEP_ROUNDS_A_TICK = 20

logger = logging.getLogger(__name__)


@dataclass
class Seat:
    """A leased shard, and what the trainer knows of its needs."""

    shard: LeasedShard
    served_seconds: float
    busy: float = 0.0
    """The recent share of time with a backlog."""
    busy_seconds: float = 0.0
    busy_since: float = 0.0


def _engine(cache_bytes: int, device: str, spec: ModelSpec, storage: Storage) -> "Engine":
    from bptt_engine.engine import Engine

    return Engine(spec, storage, cache_bytes=cache_bytes, device=device)


class Trainer:
    def __init__(
        self,
        redis_url: str,
        *,
        cache_bytes: int,
        device: str = "auto",
        lease_seconds: float = 10.0,
        stall_seconds: float = 600.0,
        make_engine: EngineFactory | None = None,
        merger: Merging | None = None,
    ) -> None:
        """`make_engine` stands in for the engine. It is also called in a new process, so it must be importable."""
        self._redis_url, self._cache_bytes, self._needs_warm_up = redis_url, int(cache_bytes), make_engine is None
        self._make_engine = make_engine or partial(_engine, int(ENGINE_CACHE_SHARE * cache_bytes), device)
        self._merger = merger or Merger(redis_url)
        self._client = connect(redis_url)
        self._membership = Membership(self._client, lease_seconds)
        self.name = self._membership.trainer
        self._tick_seconds = min(LONGEST_TICK_SECONDS, lease_seconds / TICKS_A_LEASE)
        self._seats: dict[str, Seat] = {}
        """By shard id, the least recently served first."""
        self._active: dict[str, Seat] = {}
        self._uncommitted: dict[str, Seat] = {}
        self._wanted: dict[str, float] = {}
        """Shards to claim, each with the time from which this trainer may."""
        self._has_peers = False
        self._broken_until: dict[str, float] = {}
        self._load, self._uneven_ticks = Load(0.0, 0), 0
        self._last_tick, self._crowded_at = time.monotonic(), float("-inf")
        self._fair_seconds = 0.0
        """What a shard would have been served if it had always had a backlog."""
        self._retired = False
        self._uncollected_bytes = 0
        self._turned_at: float | None = None
        self._stall_seconds = stall_seconds

    @property
    def is_stuck(self) -> bool:
        """Then its leases lapse, and it is replaced. For any thread to ask.

        Compiling at the start and waiting for Redis do not count.
        """
        return self._turned_at is not None and time.monotonic() - self._turned_at > self._stall_seconds

    def run(self, stop: threading.Event) -> None:
        """Train until `stop` is set, then commit and let go of every shard."""
        if self._needs_warm_up:
            from bptt_engine.engine import warm_up

            warm_up()
            gc.freeze()  # Or the tuples of each large commit set off a collection that walks all of torch.
        self._trial = partial(kills_a_stand_in, self._redis_url, self._make_engine, stop, self._stall_seconds)
        done = threading.Event()
        heart = threading.Thread(target=self._beat_through_long_calls, args=(done,), name="heartbeat", daemon=True)
        heart.start()
        try:
            self._serve_through_outages(stop)
            with contextlib.suppress(RedisError):
                self._release(list(self._seats))
        finally:
            done.set()
            heart.join()
            with contextlib.suppress(RedisError):
                self._membership.leave()
            self._client.close()

    def _serve_through_outages(self, stop: threading.Event) -> None:
        complain_at = time.monotonic() + REDIS_START_SECONDS
        while not stop.is_set() and not self._retired:
            self._turned_at = time.monotonic()
            try:
                self._membership.listen()
                self._tick()
                while not stop.is_set() and not self._retired:
                    self._turn()
            except RedisError as error:
                # A commit may or may not have landed, and Redis may come back from a backup. Claiming again fences
                # what is still on its way, and reading again shows how things stand.
                for shard_id in list(self._seats):
                    self._evict(shard_id)
                if time.monotonic() >= complain_at:
                    logger.warning("Waiting for Redis: %s", error)
                    complain_at = time.monotonic() + COMPLAINT_GAP_SECONDS
                stop.wait(RETRY_SECONDS)

    def _turn(self) -> None:
        self._turned_at = time.monotonic()
        if self._uncollected_bytes > MOST_UNCOLLECTED_BYTES:
            self._uncollected_bytes = 0
            gc.collect()
        if time.monotonic() - self._last_tick >= self._tick_seconds:
            self._tick()
        self._hear(self._spare_seconds())
        # One at a time, so that a trainer with less to do gets more of them.
        if shard_id := next((each for each, due in self._wanted.items() if due <= time.monotonic()), None):
            self._claim(shard_id)
        if self._active:
            self._serve(min(self._active, key=lambda each: self._active[each].served_seconds))
        for shard_id, seat in list(self._uncommitted.items()):
            if seat.shard.commit_due_at <= time.monotonic():
                del self._uncommitted[shard_id]
                self._guard(shard_id, seat.shard.commit)

    def _spare_seconds(self) -> float:
        if self._active:
            return 0
        commits = [seat.shard.commit_due_at for seat in self._uncommitted.values()]
        due = min([self._last_tick + self._tick_seconds, *commits, *self._wanted.values()])
        return min(RETRY_SECONDS, max(0, due - time.monotonic()))

    def _hear(self, timeout_seconds: float) -> None:
        for shard_id, trainer in self._membership.news(timeout_seconds).items():
            if shard_id in self._seats:
                self._stir(shard_id)
            elif trainer in ("", self.name):
                self._wanted.setdefault(shard_id, 0.0)

    def _stir(self, shard_id: str) -> None:
        seat = self._seats[shard_id]
        seat.shard.has_news = True
        if shard_id not in self._active:
            # Idle time earns no credit, beyond going next.
            seat.served_seconds = max(seat.served_seconds, self._fair_seconds - LONG_SLICE_SECONDS)
            seat.busy_since = time.monotonic()
            self._active[shard_id] = seat
            self._uncommitted.pop(shard_id, None)

    def _claim(self, shard_id: str) -> None:
        del self._wanted[shard_id]
        if shard_id not in self._broken_until and (lease := self._membership.claim(shard_id)):
            shard = LeasedShard(self._client, lease, self._make_engine, self._merger)
            self._seats[shard_id] = Seat(shard, self._fair_seconds)
            self._stir(shard_id)
            if shard.has_siblings and self._has_peers:
                self._leave_to_peers(Keys.of_shard(shard_id).incarnation)

    def _leave_to_peers(self, incarnation: str) -> None:
        """A model's shards are for several trainers, so the others get a moment to claim the rest."""
        for shard_id in self._wanted:
            if Keys.of_shard(shard_id).incarnation == incarnation:
                self._wanted[shard_id] = time.monotonic() + PEERS_FIRST_SECONDS

    def _serve(self, shard_id: str) -> None:
        seat, started = self._active[shard_id], time.monotonic()
        shard = seat.shard
        if len(self._active) > 1 or self._wanted:
            self._crowded_at = started
        crowded = started - max(self._crowded_at, shard.last_awaited) < CROWDED_SECONDS
        held_bytes = shard.cached_bytes
        seconds = SHORT_SLICE_SECONDS if crowded else LONG_SLICE_SECONDS
        if not self._guard(shard_id, partial(shard.work, seconds, self._trial)):
            return
        ended = time.monotonic()
        spent = ended - started
        self._fair_seconds = max(self._fair_seconds, seat.served_seconds) + spent / len(self._active)
        seat.served_seconds += spent
        self._seats[shard_id] = self._seats.pop(shard_id)
        if not shard.has_work:
            seat.busy_seconds += ended - seat.busy_since
            self._uncommitted[shard_id] = self._active.pop(shard_id)
        if shard.cached_bytes > held_bytes:
            self._fit_in_memory()

    def _guard(self, shard_id: str, action: Callable[[], None]) -> bool:
        """Run a shard's action. If it fails, nothing that the shard holds can be trusted, and the shard goes."""
        shard = self._seats[shard_id].shard
        try:
            action()
        except LeaseLostError:
            self._evict(shard_id)
        except RedisError as error:
            self._evict(shard_id)
            self._client.ping()  # In an outage this raises too. Otherwise the trouble is this one shard's.
            logger.warning("Model %r starts again from its last commit. Redis: %s", shard.lease.name, error)
        except Exception as error:
            self._evict(shard_id)
            if isinstance(error, DeviceLostError):
                raise  # Only a new process gets a new context on the GPU.
            with contextlib.suppress(LeaseLostError):
                entries_at_fault = shard.blame(error)
                logger.exception("Model %r failed, and starts again from its last commit.", shard.lease.name)
                if entries_at_fault:
                    self._wanted.setdefault(shard_id, 0.0)
                else:
                    self._broken_until[shard_id] = time.monotonic() + BROKEN_SHARD_SECONDS
        else:
            return True
        return False

    def _evict(self, shard_id: str) -> Seat:
        self._active.pop(shard_id, None)
        self._uncommitted.pop(shard_id, None)
        seat = self._seats.pop(shard_id)
        seat.shard.abandon()
        self._uncollected_bytes += seat.shard.cached_bytes
        return seat

    def _release(self, shard_ids: list[str], heir: str = "", *, finish: bool = False) -> None:
        """Unless told to `finish` it, a paused slice is left to the next holder, who begins at the last commit."""
        ready = [
            each
            for each in shard_ids
            if (self._seats[each].shard.is_paused and not finish) or self._guard(each, self._seats[each].shard.commit)
        ]
        self._membership.release([self._evict(each).shard.lease for each in ready], heir)

    def _fit_in_memory(self) -> None:
        """Let go of idle shards first, the least recently served first, and never of the one just served."""
        excess = sum(seat.shard.cached_bytes for seat in self._seats.values()) - self._cache_bytes
        if excess > 0:
            leaving = []
            others = list(self._seats)[:-1]
            for shard_id in sorted(others, key=lambda each: (each in self._active, self._seats[each].shard.is_paused)):
                if excess > 0:
                    leaving.append(shard_id)
                    excess -= self._seats[shard_id].shard.cached_bytes
            self._release(leaving, finish=True)  # Or two large shards could undo each other's work for ever.

    def _tick(self) -> None:
        now = time.monotonic()
        self._weigh_shards(now)
        self._last_tick = now
        pulse = self._membership.beat(self._load)
        if pulse is None:
            logger.warning("A newer run of the service has taken over; this trainer stops.")
            self._retired = True
            return
        self._broken_until = {each: until for each, until in self._broken_until.items() if until > now}
        for shard_id in pulse.work:
            if shard_id in self._seats:
                self._stir(shard_id)
            else:
                self._wanted.setdefault(shard_id, 0.0)
        for shard_id, seat in self._seats.items():
            if seat.shard.use_spare_time():
                self._stir(shard_id)
        if pulse.has_trash:
            sweep_trash(self._client, SWEEP_ROUNDS_A_TICK)
        quiet = [each for each, seat in self._seats.items() if now - seat.shard.last_event_at > IDLE_SECONDS]
        self._release([each for each in quiet if each not in self._active])
        self._has_peers = len(pulse.loads) > 1
        self._share_out({trainer: load for trainer, load in pulse.loads.items() if trainer != self.name})

    def _weigh_shards(self, now: float) -> None:
        for seat in self._active.values():
            seat.busy_seconds += now - seat.busy_since
            seat.busy_since = now
        for seat in self._seats.values():
            seat.busy = (seat.busy + min(1.0, seat.busy_seconds / max(now - self._last_tick, 1e-3))) / 2
            seat.busy_seconds = 0.0
        self._load = Load(round(sum(seat.busy for seat in self._seats.values()), 3), len(self._seats))

    def _share_out(self, peers: dict[str, Load]) -> None:
        heir, leaving = plan_handover({each: seat.busy for each, seat in self._seats.items()}, peers)
        # Waiting lets a passing burst pass, and lets the last handover show in the heir's load.
        self._uneven_ticks = self._uneven_ticks + 1 if leaving else 0
        if self._uneven_ticks >= TICKS_BEFORE_HANDOVER:
            self._uneven_ticks = 0
            self._release(leaving, heir)

    def _beat_through_long_calls(self, done: threading.Event) -> None:
        while not done.wait(self._tick_seconds):
            if time.monotonic() - self._last_tick > OVERDUE_TICKS * self._tick_seconds and not self.is_stuck:
                with contextlib.suppress(RedisError):
                    self._membership.beat(self._load)
