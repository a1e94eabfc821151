"""Which trainer holds which shard. A lease lasts as long as its trainer's heartbeat, and its token fences the rest."""

import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import msgspec
import redis

from workers.store.connection import connect, run_script
from workers.store.keys import APPENDED, LOADS


class Load(NamedTuple):
    busy: float
    """How many of a trainer's shards have had a backlog lately, on average."""
    shards: int


@dataclass(frozen=True)
class Pulse:
    loads: dict[str, Load]
    """Of every live trainer."""
    work: list[str]
    """The ids of shards with a backlog that are this trainer's or nobody's."""
    has_trash: bool


@dataclass(frozen=True)
class Lease:
    shard_id: str
    token: str
    name: str
    spec: bytes
    """As of the position that is committed."""
    suspicion: bytes | None
    after_death: bool
    """The last holder did not let go by itself."""


class Membership:
    """One trainer's place in the pool."""

    def __init__(self, client: redis.Redis, lease_seconds: float) -> None:
        self.client, self.lease_seconds = client, lease_seconds
        self.trainer = f"{''.join(socket.gethostname().split())}-{secrets.token_hex(4)}"
        self._news = client.pubsub(ignore_subscribe_messages=True)

    def beat(self, load: Load) -> Pulse | None:
        """Renew every lease. None means that this trainer has been retired for good."""
        lifetime_ms = round(1000 * self.lease_seconds)
        reply = run_script(self.client, "heartbeat", self.trainer, lifetime_ms, msgspec.json.encode(load))
        if reply is None:
            return None
        listed, work, trash = reply
        loads = {
            trainer.decode(): msgspec.json.decode(packed, type=Load)
            for trainer, packed in zip(listed[::2], listed[1::2], strict=True)
        }
        return Pulse(loads, [shard_id.decode() for shard_id in work], trash > 0)

    def leave(self) -> None:
        self._news.close()
        run_script(self.client, "heartbeat", self.trainer, 0, "")

    def claim(self, shard_id: str) -> Lease | None:
        token = f"{self.trainer} {secrets.token_hex(8)}"
        reply = run_script(self.client, "claim", shard_id, self.trainer, token)
        if reply is None:
            return None
        after_death, name, spec, suspicion = reply
        return Lease(shard_id, token, name.decode(), spec, suspicion, bool(after_death))

    def release(self, leases: Sequence[Lease], heir: str = "") -> None:
        if leases:
            words = [word for lease in leases for word in (lease.shard_id, lease.token)]
            run_script(self.client, "release", heir, *words)

    def listen(self) -> None:
        """Begin to hear of appends, or begin again after an outage."""
        self._news.reset()
        self._news.subscribe(APPENDED)
        self._news.get_message(timeout=1)

    def news(self, timeout_seconds: float) -> dict[str, str]:
        """Shards that have changed, each with its live trainer or "". Waits for the first one only."""
        heard = {}
        while message := self._news.get_message(timeout=timeout_seconds):
            shard, _, trainer = message["data"].decode().partition(" ")
            heard[shard], timeout_seconds = trainer, 0
        return heard


def release_all_leases(redis_url: str) -> None:
    """Fence every trainer at once. Only for a caller that knows that none of them should be running."""
    with connect(redis_url) as client:
        run_script(client, "retire")


def live_trainers(client: redis.Redis) -> int:
    return run_script(client, "trainers")


def busy_shards(client: redis.Redis) -> float:
    """How many have had a backlog lately, on average, by the loads that trainers publish."""
    return sum(msgspec.json.decode(load, type=Load).busy for load in cast(list[bytes], client.hvals(LOADS)))


def sweep_trash(client: redis.Redis, most_rounds: int) -> None:
    """Remove the files of deleted models, some thousands a round so that Redis stays responsive."""
    for _ in range(most_rounds):
        if not run_script(client, "sweep"):
            return
