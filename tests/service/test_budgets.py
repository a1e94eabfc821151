"""What would not fit is refused before it is stored, and there is a way to make room."""

import numpy as np
import pytest

from bptt_client import Client
from bptt_engine.costs import weight_bytes
from bptt_engine.spec import MAX_CATEGORIES, ModelSpec
from bptt_engine.state.snapshot import Snapshot
from bptt_engine.state.storage import RECORD_FILE_BYTES
from tests.service.harness import ok, refused, serving
from tests.support.processes import wait_until
from tests.support.series import wave
from tests.workers.harness import AddEvents, events_of, training
from workers.store import expiry
from workers.store.charges import MOST_WEIGHT_BYTES

MIB = 2**20
FILE = {"content-type": "application/octet-stream"}
HUGE = {"hidden_size": 1024, "layers": 4}


def fleet(streams, targets=1, prefix="s"):
    columns = {f"y{index}": [1.0] * streams for index in range(targets)}
    return columns | {"stream": [f"{prefix}{index}" for index in range(streams)]}


def reserved(store):
    return int(store.client.get("bptt:reserved") or 0)


def used(store):
    return store.client.info("memory")["used_memory"]


def names(http):
    return [stream["name"] for stream in http.read("m/streams")["streams"]]


@pytest.fixture
def small_redis(store):
    before = store.client.config_get("maxmemory")["maxmemory"]
    store.client.config_set("maxmemory", 64 * MIB)
    yield
    store.client.config_set("maxmemory", before)


def test_queued_streams_count_before_a_trainer_has_stored_them(http, store, small_redis):
    refused(http.send_events("wide", None, fleet(20_000, 2)), 413, "'wide'", "BPTT_REDIS_MAX_BYTES")
    assert not store.model_keys()
    answers = [http.send_events("m", None, fleet(1000, 2, f"batch{batch}-")) for batch in range(6)]
    assert answers[0].status_code == 202
    refused(answers[-1], 503, "queued events will add", "BPTT_INGEST_MEMORY_SHARE")
    ok(http.send_events("small", "s", {"y": [1.0]}))
    ok(http.send_events("m", "batch0-0", {"y0": 2.0, "y1": 2.0}))
    for model in ("m", "small"):
        ok(http.delete(f"/v1/models/{model}"))
    assert not store.model_keys()


def test_gaps_and_weights_are_charged(http, small_redis):
    ok(http.put("/v1/models/sparse", json={"interval": "1s"}))
    rows = {"stream": np.arange(1000).repeat(12).tolist(), "time": [1.7e9 + 600 * row for row in range(12)] * 1000}
    refused(http.send_events("sparse", None, rows | {"y": [1.0] * 12_000}), 413, "history")
    ok(http.put("/v1/models/deep", json={"network": {"hidden_size": 512, "layers": 2}}))
    refused(http.send_events("deep", "s", {"y": 1.0}), 413, "weights")


def test_new_categories_and_columns_are_charged(http, small_redis):
    ok(http.put("/v1/models/words", json={"network": {"hidden_size": 512}}))
    ok(http.send_events("words", "s", {"word": ["a", "b"]}))
    refused(http.send_events("words", "s", {"word": [f"w{index}" for index in range(4000)]}), 413, "weights")
    ok(http.send_events("words", "s", {"word": ["c"]}))
    for index in range(60):  # Room that the weights gain ahead of the categories is charged once.
        ok(http.send_events("words", "s", {"word": [f"w{index}"]}))
    ok(http.delete("/v1/models/words"))

    ok(http.put("/v1/models/m", json={"training": {"replay": 0}}))
    ok(http.send_events("m", None, {"stream": np.arange(50).repeat(3000).tolist(), "y": [1.0] * 150_000}))
    refused(http.patch("/v1/models/m", json={"covariates": [f"x{index}" for index in range(60)]}), 413, "columns")
    ok(http.patch("/v1/models/m", json={"covariates": ["x"]}))


def test_each_shard_is_charged_for_its_weights_and_for_its_copy_of_a_snapshot(http, store, trainer, small_redis):
    ok(http.put("/v1/models/m", json={"shards": 2}))
    http.learn("m", "first", {"y": [1.0]})
    snapshot = ok(http.post("/v1/models/m/snapshots"))["id"]
    data = http.get(f"/v1/models/m/snapshots/{snapshot}").content
    draft = store.writer.open("m")
    AddEvents(draft.spec, ["second"], events_of({"second": [1.0]})).apply(draft)
    assert draft.pending.reserved > len(data)

    ok(http.put("/v1/models/many", json={"shards": 16}))
    padded = Snapshot.unpack(data)
    padded = Snapshot(padded.spec, {**padded.files, "padding": bytes(3 * MIB)}).pack()
    refused(http.post("/v1/models/many/restore", content=padded, headers=FILE), 413, "'many'")


@pytest.mark.parametrize("body", [fleet(600, 3), {"stream": ["s"] * 1500, "y": wave(1500)}], ids=["fleet", "long"])
def test_the_reserved_room_is_what_redis_then_takes(http, store, body):
    ok(http.send_events("m", None, body))
    charge, before = reserved(store), used(store)
    with training(store.url, make_engine=None):
        wait_until(lambda: not store.client.exists("bptt:pending"), 200)
    keys = store.client.scan_iter("bptt:*:file:*", count=10_000)
    slack = 2 * RECORD_FILE_BYTES  # Redis doubles a string that grows, as the last file of each replay ring does.
    taken = sum(map(store.client.memory_usage, keys))
    assert 0.6 * charge < taken < 1.25 * charge + slack, (charge, used(store) - before)
    assert not store.client.exists("bptt:reserved")


def test_a_spec_that_could_not_be_committed_is_refused_but_one_that_is_stored_loads(http):
    mixed = {"targets": ["y", "kind"], "categorical": ["kind"], "network": HUGE}
    refused(http.put("/v1/models/m", json=mixed), 422, "network.hidden_size", "network.layers")
    assert ModelSpec.from_stored(ModelSpec(**mixed).model_dump_json().encode()).network.layers == 4

    labels = [f"c{index}" for index in range(20)]
    many = {"targets": labels, "categorical": labels, "network": {"hidden_size": 512}}
    refused(http.put("/v1/models/m", json=many), 422, "4,096 categories")

    barely = {"targets": labels[:10], "categorical": labels[:10], "network": {"hidden_size": 512}}
    assert weight_bytes(ModelSpec(**barely), MAX_CATEGORIES) < MOST_WEIGHT_BYTES  # But weights grow ahead of them.
    refused(http.put("/v1/models/m", json=barely), 422, "4,096 categories")

    ok(http.put("/v1/models/m", json={"targets": ["y", "kind"], "network": HUGE}), 201)
    refused(http.send_events("m", "s", {"y": [1.0], "kind": ["a"]}), 422, "network.hidden_size")
    assert http.read("m")["events_accepted"] == 0


def test_a_backward_pass_is_counted_over_all_targets(http):
    wide = {"targets": [f"y{index}" for index in range(64)], "categorical": []}
    refused(http.put("/v1/models/m", json=wide | {"training": {"method": "full"}}), 422, "max_sequence_steps")
    refused(http.put("/v1/models/m", json=wide | {"training": {"backprop_steps": 16_000}}), 422, "backprop_steps")
    ok(http.put("/v1/models/m", json=wide | {"training": {"method": "full", "max_sequence_steps": 1000}}), 201)


def test_a_snapshot_is_restored_however_small_bodies_must_be(redis_url, trainer):
    with serving(redis_url, max_body_bytes=10_000, max_backlog_bytes=10_000) as http:
        http.learn("m", "s", {"y": wave(100)})
        snapshot = ok(http.post("/v1/models/m/snapshots"))["id"]
        data = http.get(f"/v1/models/m/snapshots/{snapshot}").content
        assert len(data) > MIB
        refused(http.post("/v1/models/copy/restore", content=data[:-1], headers=FILE), 422, "damaged")
        for _ in range(2):
            ok(http.post("/v1/models/copy/restore", content=data, headers=FILE), 200)


def test_the_refusal_of_one_stream_too_many_names_two_ways_out_that_work(redis_url, recorder):
    with serving(redis_url, max_streams=6) as http, Client(str(http.base_url)) as client:
        for prefix in ("web-", "a web-"):
            http.learn("m", None, fleet(3, prefix=prefix))
        refused(http.send_events("m", "more", {"y0": 1}), 413, "expire_after_seconds", "/delete-streams")

        assert client.delete_streams("m", prefix="web-") == 3
        assert client.delete_streams("m", ["a web-1", "a web-1", "unknown"]) == 1
        assert client.delete_streams("m", []) == 0
        for body in ({}, {"prefix": ""}, {"name": ["a web-0"]}, {"names": "a web-0"}, {"names": [0]}):
            refused(http.post("/v1/models/m/delete-streams", json=body), 422, '"prefix"')
        refused(http.post("/v1/models/other/delete-streams", json={"prefix": "a"}), 404)
        assert names(http) == ["a web-0", "a web-2"]

        assert client.update("m", expire_after_seconds=1)["spec"]["expire_after_seconds"] == 1
        wait_until(lambda: not names(http))
        assert http.read("m")["streams"] == 0
        http.learn("m", None, fleet(6))


def test_idle_time_counts_from_when_expiry_is_turned_on(http, store):
    def last_seen():
        return expiry.last_seen(store.writer.reopen(store.writer.open("m")))

    ok(http.put("/v1/models/m", json={"expire_after_seconds": 3600}))
    ok(http.send_events("m", None, fleet(3)))
    first = last_seen()
    ok(http.patch("/v1/models/m", json={"expire_after_seconds": None}))
    assert not store.catalog.models_that_expire_streams()
    ok(http.delete("/v1/models/m/streams/s1"))
    ok(http.patch("/v1/models/m", json={"expire_after_seconds": 60, "learning": False}))
    assert np.sign(last_seen() - first).tolist() == [1, -1, 1] and last_seen()[1] == 0
    assert store.catalog.models_that_expire_streams() == ["m"]
    assert {"expire_after_seconds": 60, "learning": False}.items() <= http.read("m")["spec"].items()
