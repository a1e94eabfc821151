"""Try an entry in a process of its own, to tell one that kills trainers from one that was merely there."""

import contextlib
import multiprocessing
import threading
import time
from multiprocessing.connection import Connection

from workers.leased_shard import LeasedShard
from workers.merger import Merger
from workers.shard_engine import EngineFactory
from workers.store import connect
from workers.store.errors import LeaseLostError, RedisError
from workers.store.leases import Lease

TRIAL_SHARE = 0.4
"""Of the time that a call may take. All trials must end before their trainer counts as stuck itself."""
POLL_SECONDS = 0.1
TRIALS = 2
"""The first stand-in could be killed from outside too, a moment before its trainer."""


def kills_a_stand_in(
    redis_url: str, make_engine: EngineFactory, stop: threading.Event, stall_seconds: float, lease: Lease, entry: int
) -> bool:
    context = multiprocessing.get_context("spawn")
    for _ in range(TRIALS):
        receiver, sender = context.Pipe(duplex=False)
        with receiver:
            with sender:
                stand_in = context.Process(target=_try_entry, args=(redis_url, make_engine, lease, entry, sender))
                stand_in.start()
            deadline = time.monotonic() + TRIAL_SHARE * stall_seconds
            while stand_in.is_alive() and not stop.is_set() and time.monotonic() < deadline:
                stand_in.join(POLL_SECONDS)
            stand_in.kill()
            stand_in.join()
            said = []
            with contextlib.suppress(EOFError):
                while True:
                    said.append(receiver.recv_bytes())
        if stop.is_set() or said != [b"started"]:
            return False
    return True


def _try_entry(redis_url: str, make_engine: EngineFactory, lease: Lease, entry: int, sender: Connection) -> None:
    with contextlib.suppress(RedisError, LeaseLostError):
        shard = LeasedShard(connect(redis_url), lease, make_engine, Merger(redis_url))
        shard.try_entry(entry, lambda: sender.send_bytes(b"started"))
    sender.send_bytes(b"survived")
