"""A trainer: it claims models that have a backlog, gives them turns, and keeps them while they fit in its memory."""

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
from workers.leased_model import EngineFactory, LeasedModel
from workers.merger import Merger, Merging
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
"""Models hold cycles, so the memory of those that were let go comes back only with a collection."""
RETRY_SECONDS = 0.25
REDIS_START_SECONDS = 5.0
COMPLAINT_GAP_SECONDS = 60.0
BROKEN_MODEL_SECONDS = 5.0
TICKS_BEFORE_HANDOVER = 3
PEERS_FIRST_SECONDS = 0.2

logger = logging.getLogger(__name__)


@dataclass
class Seat:
    """A leased model, and what the trainer knows of its needs."""

    model: LeasedModel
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
        # One model may not take it all: its backlog and the other models need room too.
        self._make_engine = make_engine or partial(_engine, 3 * self._cache_bytes // 4, device)
        self._merger = merger or Merger(redis_url)
        self._client = connect(redis_url)
        self._membership = Membership(self._client, lease_seconds)
        self.name = self._membership.trainer
        self._tick_seconds = min(1.0, lease_seconds / 4)
        self._seats: dict[str, Seat] = {}
        """By shard, the least recently served first."""
        self._active: dict[str, Seat] = {}
        self._uncommitted: dict[str, Seat] = {}
        self._wanted: dict[str, float] = {}
        """Shards to claim, each with the time from which this trainer may."""
        self._has_peers = False
        self._broken_until: dict[str, float] = {}
        self._load, self._uneven_ticks = Load(0.0, 0), 0
        self._last_tick, self._crowded_at = time.monotonic(), float("-inf")
        self._fair_seconds = 0.0
        """What a model would have been served if it had always had a backlog."""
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
        """Train until `stop` is set, then commit and let go of every model."""
        if self._needs_warm_up:
            from bptt_engine.engine import warm_up

            warm_up()
            gc.freeze()  # Or the tuples of each large commit set off a collection that walks all of torch.
        self._verdict = partial(kills_a_stand_in, self._redis_url, self._make_engine, stop, self._stall_seconds)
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
                for shard in list(self._seats):
                    self._evict(shard)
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
        if shard := next((shard for shard, due in self._wanted.items() if due <= time.monotonic()), None):
            self._claim(shard)
        if self._active:
            self._serve(min(self._active, key=lambda shard: self._active[shard].served_seconds))
        for shard, seat in list(self._uncommitted.items()):
            if seat.model.commit_due_at <= time.monotonic():
                del self._uncommitted[shard]
                self._guard(shard, seat.model.commit)

    def _spare_seconds(self) -> float:
        if self._active:
            return 0
        commits = [seat.model.commit_due_at for seat in self._uncommitted.values()]
        due = min([self._last_tick + self._tick_seconds, *commits, *self._wanted.values()])
        return min(RETRY_SECONDS, max(0, due - time.monotonic()))

    def _hear(self, timeout_seconds: float) -> None:
        for shard, trainer in self._membership.news(timeout_seconds).items():
            if shard in self._seats:
                self._stir(shard)
            elif trainer in ("", self.name):
                self._wanted.setdefault(shard, 0.0)

    def _stir(self, shard: str) -> None:
        seat = self._seats[shard]
        seat.model.has_news = True
        if shard not in self._active:
            # Idle time earns no credit, beyond going next.
            seat.served_seconds = max(seat.served_seconds, self._fair_seconds - LONG_SLICE_SECONDS)
            seat.busy_since = time.monotonic()
            self._active[shard] = seat
            self._uncommitted.pop(shard, None)

    def _claim(self, shard: str) -> None:
        del self._wanted[shard]
        if shard not in self._broken_until and (lease := self._membership.claim(shard)):
            model = LeasedModel(self._client, lease, self._make_engine, self._merger)
            self._seats[shard] = Seat(model, self._fair_seconds)
            self._stir(shard)
            if model.spec.shards > 1 and self._has_peers:
                self._leave_to_peers(Keys.of_shard(shard).incarnation)

    def _leave_to_peers(self, incarnation: str) -> None:
        """A model's shards are for several trainers, so the others get a moment to claim the rest."""
        for shard in self._wanted:
            if Keys.of_shard(shard).incarnation == incarnation:
                self._wanted[shard] = time.monotonic() + PEERS_FIRST_SECONDS

    def _serve(self, shard: str) -> None:
        seat, started = self._active[shard], time.monotonic()
        model = seat.model
        if len(self._active) > 1 or self._wanted:
            self._crowded_at = started
        crowded = started - max(self._crowded_at, model.last_awaited) < CROWDED_SECONDS
        held_bytes = model.cached_bytes
        seconds = SHORT_SLICE_SECONDS if crowded else LONG_SLICE_SECONDS
        if not self._guard(shard, partial(model.work, seconds, self._verdict)):
            return
        ended = time.monotonic()
        spent = ended - started
        self._fair_seconds = max(self._fair_seconds, seat.served_seconds) + spent / len(self._active)
        seat.served_seconds += spent
        self._seats[shard] = self._seats.pop(shard)
        if not model.has_work:
            seat.busy_seconds += ended - seat.busy_since
            self._uncommitted[shard] = self._active.pop(shard)
        if model.cached_bytes > held_bytes:
            self._fit_in_memory()

    def _guard(self, shard: str, action: Callable[[], None]) -> bool:
        """Run a model's action. If it fails, nothing that the model holds can be trusted, and the model goes."""
        model = self._seats[shard].model
        try:
            action()
        except LeaseLostError:
            self._evict(shard)
        except RedisError as error:
            self._evict(shard)
            self._client.ping()  # In an outage this raises too. Otherwise the trouble is this one model's.
            logger.warning("Model %r starts again from its last commit. Redis: %s", model.lease.name, error)
        except Exception as error:
            self._evict(shard)
            if isinstance(error, DeviceLostError):
                raise  # Only a new process gets a new context on the GPU.
            with contextlib.suppress(LeaseLostError):
                entries_at_fault = model.blame(error)
                logger.exception("Model %r failed, and starts again from its last commit.", model.lease.name)
                if entries_at_fault:
                    self._wanted.setdefault(shard, 0.0)
                else:
                    self._broken_until[shard] = time.monotonic() + BROKEN_MODEL_SECONDS
        else:
            return True
        return False

    def _evict(self, shard: str) -> Seat:
        self._active.pop(shard, None)
        self._uncommitted.pop(shard, None)
        seat = self._seats.pop(shard)
        seat.model.abandon()
        self._uncollected_bytes += seat.model.cached_bytes
        return seat

    def _release(self, shards: list[str], heir: str = "", *, finish: bool = False) -> None:
        """Unless told to `finish` it, a paused slice is left to the next holder, who begins at the last commit."""
        ready = [
            each
            for each in shards
            if (self._seats[each].model.is_paused and not finish) or self._guard(each, self._seats[each].model.commit)
        ]
        self._membership.release([self._evict(each).model.lease for each in ready], heir)

    def _fit_in_memory(self) -> None:
        """Let go of idle models first, the least recently served first, and never of the one just served."""
        excess = sum(seat.model.cached_bytes for seat in self._seats.values()) - self._cache_bytes
        if excess > 0:
            leaving = []
            others = list(self._seats)[:-1]
            for shard in sorted(others, key=lambda each: (each in self._active, self._seats[each].model.is_paused)):
                if excess > 0:
                    leaving.append(shard)
                    excess -= self._seats[shard].model.cached_bytes
            self._release(leaving, finish=True)  # Or two large models could undo each other's work for ever.

    def _tick(self) -> None:
        now = time.monotonic()
        self._weigh_models(now)
        self._last_tick = now
        pulse = self._membership.beat(self._load)
        if pulse is None:
            logger.warning("A newer run of the service has taken over; this trainer stops.")
            self._retired = True
            return
        self._broken_until = {each: until for each, until in self._broken_until.items() if until > now}
        for shard in pulse.work:
            if shard in self._seats:
                self._stir(shard)
            else:
                self._wanted.setdefault(shard, 0.0)
        for shard, seat in self._seats.items():
            if seat.model.use_spare_time():
                self._stir(shard)
        if pulse.has_trash:
            sweep_trash(self._client, 20)
        quiet = [each for each, seat in self._seats.items() if now - seat.model.last_event_at > IDLE_SECONDS]
        self._release([each for each in quiet if each not in self._active])
        self._has_peers = len(pulse.loads) > 1
        self._share_out({trainer: load for trainer, load in pulse.loads.items() if trainer != self.name})

    def _weigh_models(self, now: float) -> None:
        for seat in self._active.values():
            seat.busy_seconds += now - seat.busy_since
            seat.busy_since = now
        for seat in self._seats.values():
            seat.busy = (seat.busy + min(1.0, seat.busy_seconds / max(now - self._last_tick, 1e-3))) / 2
            seat.busy_seconds = 0.0
        self._load = Load(round(sum(seat.busy for seat in self._seats.values()), 3), len(self._seats))

    def _share_out(self, peers: dict[str, Load]) -> None:
        heir, models = plan_handover({each: seat.busy for each, seat in self._seats.items()}, peers)
        # Waiting lets a passing burst pass, and lets the last handover show in the heir's load.
        self._uneven_ticks = self._uneven_ticks + 1 if models else 0
        if self._uneven_ticks >= TICKS_BEFORE_HANDOVER:
            self._uneven_ticks = 0
            self._release(models, heir)

    def _beat_through_long_calls(self, done: threading.Event) -> None:
        while not done.wait(self._tick_seconds):
            if time.monotonic() - self._last_tick > 1.5 * self._tick_seconds and not self.is_stuck:
                with contextlib.suppress(RedisError):
                    self._membership.beat(self._load)
