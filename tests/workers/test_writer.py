"""The gateway's side of the store."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine.errors import ConflictError, NotFoundError, TooLargeError
from bptt_engine.state.storage import Changes, MemoryStorage
from service.ingest.changes import DeleteStream, PatchSpec
from tests.support.processes import wait_until
from tests.support.redis_servers import running_redis
from tests.workers.harness import Store, training
from workers.store import connect
from workers.store.connection import LARGE_WRITE_BYTES, run_script
from workers.store.errors import BacklogFullError, StoreFormatError, StoreFullError
from workers.store.files import Files


def scripts_run(store):
    stats = store.client.info("commandstats")
    return sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("evalsha", "eval", "zmscore"))


def test_a_request_for_known_streams_is_one_round_trip_of_few_commands():
    streams = {f"s{index}": [1.0] for index in range(10_000)}
    with running_redis(appendonly="no") as server:  # Its own, since it counts the commands of every client.
        store = Store(server.url)
        store.send("m", streams)
        store.client.config_resetstat()
        store.send("m", streams)
        assert scripts_run(store) == 1
        assert store.client.info("stats")["total_commands_processed"] < 40


sizes = st.sampled_from([0, 1, 7, LARGE_WRITE_BYTES - 1, LARGE_WRITE_BYTES, 100_000])
file_names = st.sampled_from(["a", "b/1", "c"])
writes = st.tuples(file_names, sizes, sizes.filter(bool).map(lambda size: random.Random(size).randbytes(size)))


def test_files_change_and_read_as_they_do_in_memory(store):
    memory = MemoryStorage()
    store.send("m", {"s": [1.0]})
    model = store.catalog.open("m")

    @settings(max_examples=60)
    @given(st.builds(Changes, st.lists(file_names), st.lists(writes, max_size=5)), sizes, sizes | st.none())
    def check(changes, offset, length):
        memory.apply(changes)
        draft = store.writer.open("m")
        draft.pending.commands.change_files(draft.keys, changes)
        assert store.writer.store(draft)
        ranges = [(name, offset, length) for name in ("a", "b/1", "c")]
        assert model.files.read(ranges) == memory.read(ranges)

    check()
    store.catalog.delete("m")
    assert store.model_keys() == set()


def test_gateways_that_race_lose_nothing_and_all_finish(store):
    def gateway(index):
        own = Store(store.url)
        for step in range(40):
            own.send("m", {"shared": [index * 100.0 + step], f"new{index}-{step}": [1.0]})

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(gateway, range(4)))
    with training(store.url):
        store.drain()
    rows = store.recorded("m", "shared")
    for index in range(4):
        assert [row for row in rows if row // 100 == index] == [index * 100 + step for step in range(40)]
    assert len(set(store.catalog.open("m").streams(0, 1000)[0].values())) == 161


def test_a_slow_draft_is_not_starved_by_quick_ones(store):
    quick, attempts = Store(store.url), []
    store.send("m", {"s": [1.0]})

    def slow(draft):
        attempts.append(threads.submit(quick.send, "m", {"s": [1.0]}))
        if len(attempts) < 3:
            attempts[-1].result()
        else:
            with pytest.raises(TimeoutError):
                attempts[-1].result(0.1)
        PatchSpec({"learning": False}).apply(draft)

    with ThreadPoolExecutor(1) as threads:
        store.change("m", SimpleNamespace(apply=slow))
    assert len(attempts) == 3 and store.catalog.state("m").events_accepted == 4


def test_a_refusal_from_an_outdated_cache_does_not_count(store):
    store.send("m", {"s": [1.0]})
    Store(store.url).send("m", {"s": [2.0]})
    store.send("m", {"s": [3.0]}, offset=2)
    with pytest.raises(ConflictError, match="expects offset 3"):
        store.send("m", {"s": [4.0]}, offset=5)


def test_a_cached_slot_is_not_used_after_another_gateway_deletes_its_stream(store):
    other = Store(store.url)
    with training(store.url):
        store.send("m", {"old": [1.0]})
        other.change("m", DeleteStream("old"))
        store.drain()
        other.send("m", {"heir": [2.0]})
        store.send("m", {"old": [3.0]}, offset=0)
        store.drain()
    assert store.catalog.open("m").streams(0, 10)[0] == {"heir": 0, "old": 1}
    assert (store.recorded("m", "heir"), store.recorded("m", "old")) == ([2.0], [3.0])
    with pytest.raises(NotFoundError):
        Files(store.client, store.catalog.open("m").keys, "old", 0).whole("history/0")


@pytest.mark.parametrize(
    ("limit", "model", "streams", "error"),
    [
        ({"max_streams": 2}, "m", {"a": [1.0], "b": [1.0]}, TooLargeError),
        ({"max_models": 1}, "other", {"a": [1.0]}, TooLargeError),
        ({"max_backlog_bytes": 1500}, "m", {"a": [1.0] * 100}, BacklogFullError),
        ({"max_backlog_bytes": 1500}, "other", {"a": [1.0] * 1000}, TooLargeError),
    ],
)
def test_a_limit_is_named_and_its_refusal_changes_nothing(redis_url, limit, model, streams, error):
    store = Store(redis_url, **limit)
    store.send("m", {"s": [1.0] * 100})
    before = store.contents()
    with pytest.raises(error, match=f"BPTT_{next(iter(limit)).upper()}"):
        store.send(model, streams)
    assert store.contents() == before
    store.send("m", {"s": [2.0]}, offset=100)


def test_a_full_redis_refuses_events_but_drains_and_deletes(store):
    for _ in range(8):
        store.send("m", {"s": [1.0] * 30_000})
    store.client.config_set("maxmemory", store.client.info("memory")["used_memory"] // 2)
    with pytest.raises(StoreFullError, match="BPTT_INGEST_MEMORY_SHARE"):
        store.send("m", {"s": [2.0]})
    store.change("m", PatchSpec({"learning": False}))
    with training(store.url):
        store.drain()
    assert store.catalog.survey().models[0].events_processed == len(store.recorded("m", "s")) == 240_000
    store.catalog.delete("m")
    assert store.model_keys() == set()


def test_a_trainer_finishes_a_deletion_that_a_crash_cut_short(store):
    store.send("m", {f"s{index}": [1.0] for index in range(3000)})
    with training(store.url):
        store.drain()
        run_script(store.client, "delete", "m")
        wait_until(lambda: store.model_keys() == set())


def test_newer_data_is_refused_by_name(store):
    store.client.set("bptt:format", 99)
    with pytest.raises(StoreFormatError, match=r"store format 99.*Upgrade"):
        store.send("m", {"s": [1.0]})
    assert store.model_keys() == set()


def test_a_bad_url_does_not_show_its_password():
    with pytest.raises(ValueError, match="BPTT_REDIS_URL") as refusal:
        connect("rediss://:hunter2/x@127.0.0.1:1")
    assert "hunter2" not in str(refusal.value) and refusal.value.__suppress_context__
