"""Large commits, which go by a transaction where they can."""

import random

import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine.state.storage import Changes, MemoryStorage
from workers.store import commits
from workers.store.commits import TRANSACTION_BYTES, commit
from workers.store.connection import LARGE_WRITE_BYTES, Commands
from workers.store.errors import LeaseLostError
from workers.store.files import Files
from workers.store.keys import LEASES, Keys
from workers.store.leases import Load, Membership

LARGE = b"x" * TRANSACTION_BYTES
NAMES = ["a", "b/1", "c"]


@pytest.fixture
def lease(store):
    store.send("m", {"s": [1.0]})
    trainer = Membership(store.client, lease_seconds=600)
    trainer.beat(Load(busy=0, shards=0))
    return trainer.claim(store.catalog.open("m").keys.shard_id)


def commit_and_count(store, lease):
    commands = Commands()
    commands.add("INCRBY", "bptt:count", 1)
    commit(store.client, lease, Changes(writes=[("large", 0, LARGE), ("small", 0, b"y")]), commands)


def stored(store, lease):
    files = Files(store.client, Keys.of_shard(lease.shard_id))
    return files.whole("large"), files.whole("small"), store.client.get("bptt:count")


def around_exec(monkeypatch, before=lambda: None, after=lambda: None):
    real = redis.connection.AbstractConnection.send_command

    def send(connection, *words, **options):
        if words != ("EXEC",):
            return real(connection, *words, **options)
        before()
        real(connection, *words, **options)
        connection.can_read(timeout=10)
        return after()

    monkeypatch.setattr(redis.connection.AbstractConnection, "send_command", send)


def test_files_change_as_they_do_in_memory_and_all_are_listed(store, lease, monkeypatch):
    monkeypatch.setattr(commits, "TRANSACTION_BYTES", 1)
    memory, keys = MemoryStorage(), Keys.of_shard(lease.shard_id)
    sizes = st.sampled_from([1, 7, LARGE_WRITE_BYTES - 1, LARGE_WRITE_BYTES, 100_000])
    names, data = st.sampled_from(NAMES), sizes.map(lambda size: random.Random(size).randbytes(size))

    @settings(max_examples=100)
    @given(st.builds(Changes, st.lists(names), st.lists(st.tuples(names, sizes | st.just(0), data), max_size=6)))
    def check(changes):
        memory.apply(changes)
        commit(store.client, lease, changes, Commands())
        ranges = [(name, 0, None) for name in NAMES]
        assert Files(store.client, keys).read(ranges) == memory.read(ranges)
        assert {name.decode() for name in store.client.smembers(keys.files)} & set(NAMES) == set(memory.files)

    check()


def test_a_stale_lease_writes_nothing(store, lease):
    store.client.hset(LEASES, lease.shard_id, "another token")
    with pytest.raises(LeaseLostError):
        commit_and_count(store, lease)
    assert stored(store, lease) == (b"", b"", None)


def test_a_lease_that_is_lost_at_the_last_moment_writes_nothing(store, lease, monkeypatch):
    around_exec(monkeypatch, before=lambda: store.client.hset(LEASES, lease.shard_id, "another token"))
    with pytest.raises(LeaseLostError):
        commit_and_count(store, lease)
    assert stored(store, lease) == (b"", b"", None)


def test_a_change_of_another_lease_costs_no_commit(store, lease, monkeypatch):
    around_exec(monkeypatch, before=lambda: store.client.hset(LEASES, "another shard", "its token"))
    commit_and_count(store, lease)
    assert stored(store, lease) == (LARGE, b"y", b"1")


def test_a_full_redis_takes_the_commit(store, lease):
    store.client.config_set("maxmemory", 1)
    commit_and_count(store, lease)
    assert stored(store, lease) == (LARGE, b"y", b"1")


def test_a_commit_whose_reply_is_lost_is_not_repeated(store, lease, monkeypatch):
    def lose_reply():
        raise redis.ConnectionError("no reply")

    around_exec(monkeypatch, after=lose_reply)
    with pytest.raises(redis.ConnectionError):
        commit_and_count(store, lease)
    assert stored(store, lease) == (LARGE, b"y", b"1")
