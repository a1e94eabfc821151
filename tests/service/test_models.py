"""Models and streams: creating, changing, listing, deleting, and their limits."""

import gzip

import numpy as np
import pytest

from tests.monitoring.prometheus import scrape
from tests.service.harness import ok, refused, serving
from tests.support.processes import wait_until
from tests.workers.harness import training
from workers.store.files import LAST_SEEN


def test_put_is_idempotent_even_after_the_columns_settle(http):
    assert ok(http.put("/v1/models/m", json={"horizon": 3}), 201)["spec"]["horizon"] == 3
    ok(http.send_events("m", "s", {"y": 1.5}))
    settled = ok(http.put("/v1/models/m", json={"horizon": 3}), 200)["spec"]
    ok(http.put("/v1/models/m", json=settled), 200)
    refused(http.put("/v1/models/m", json={"horizon": 4}), 409, "horizon")
    assert [model["name"] for model in ok(http.get("/v1/models"))["models"]] == ["m"]


@pytest.mark.parametrize(
    ("body", "status", "word"),
    [
        (b'{"horizont": 3}', 422, "horizont"),
        (b'{"network": {"hidden_size": 100000}}', 422, "hidden_size"),
        (b'{"horizon": NaN}', 422, "JSON"),
        (b"[1]", 422, "object"),
        (b"\xff", 422, "JSON"),
        (b'{"a":' + b"[" * 100_000, 422, "nested"),
        (b" " * 300_000, 413, "bytes"),
    ],
    ids=range(7),
)
def test_a_bad_spec_is_refused_and_creates_nothing(http, store, body, status, word):
    refused(http.put("/v1/models/m", content=body), status, word)
    assert store.model_keys() == set()


def test_patch_changes_only_live_fields_before_or_after_the_first_events(http, store, recorder):
    ok(http.put("/v1/models/m"))
    ok(http.patch("/v1/models/m", json={"learning": False}))
    http.learn("m", "s", {"y": 1.5})
    spec = ok(http.patch("/v1/models/m", json={"learning": True, "training": {"learning_rate": 0.5}}))["spec"]
    assert spec["training"]["learning_rate"] == 0.5
    refused(http.patch("/v1/models/m", json={"seed": 2}), 422, "seed")
    http.learn("m", "s", {"y": 2.5})
    assert store.recorded("m", "s") == [["frozen", 1.5], 2.5]


def test_unknown_things_get_problem_documents(http):
    for method, path in [("GET", ""), ("PATCH", ""), ("DELETE", ""), ("POST", "/snapshots"), ("DELETE", "/streams/s")]:
        refused(http.request(method, f"/v1/models/m{path}"), 404, "no model 'm'")
    ok(http.put("/v1/models/m"))
    for method, path in [("GET", ""), ("DELETE", ""), ("GET", "/forecast"), ("GET", "/scores")]:
        refused(http.request(method, f"/v1/models/m/streams/s{path}"), 404, "no stream 's'")
    assert http.read("m/streams")["streams"] == http.read("m/anomalies")["anomalies"] == []
    refused(http.get("/v2"), 404, "route")
    refused(http.post("/v1/models"), 405)
    refused(http.get("/v1/models/m/streams?limit=0"), 422, "limit")


def test_streams_are_paged_and_searched(http):
    names = [f"Host{index}" for index in range(25)]
    ok(http.send_events("m", None, {"stream": names, "y": [1.5] * 25}))
    listed, cursor = [], 0
    while cursor is not None:
        page = http.read("m/streams", cursor=cursor, limit=10)
        listed, cursor = listed + [stream["name"] for stream in page["streams"]], page["next_cursor"]
    assert sorted(listed) == sorted(names) and page["total"] == 25
    found = http.read("m/streams", search="host2", limit=4)
    assert (found["total"], len(found["streams"]), found["next_cursor"]) == (6, 4, 4)


def test_a_stream_made_again_starts_afresh_with_another_id(http, store):
    ids = set()
    with training(store.url):
        for _ in range(2):
            http.learn("m", "s", {"y": [3.5, 1.5]}, offset=0)
            assert store.recorded("m", "s") == [3.5, 1.5]
            ids.add(store.catalog.open("m").stream_ids(np.array([0]))[0])
            ok(http.delete("/v1/models/m/streams/s"), 204)
            store.drain()
    assert len(ids) == 2 and http.read("m")["streams"] == 0


def test_idle_streams_expire_and_busy_ones_stay(http, store, recorder):
    ok(http.put("/v1/models/m", json={"expire_after_seconds": 1}))
    http.learn("m", None, {"stream": ["idle", "busy"], "y": [1.5, 2.5]})
    wait_until(lambda: http.learn("m", "busy", {"y": 1.5}) and http.read("m")["streams"] == 1)
    # A pause of this test's own must not cost the busy one its place.
    ok(http.patch("/v1/models/m", json={"expire_after_seconds": None}))
    http.learn("m", "busy", {"y": 1.5})
    store.drain()
    assert [stream["name"] for stream in http.read("m/streams")["streams"]] == ["busy"]
    assert len(store.client.keys("*history*")) == 1
    ok(http.delete("/v1/models/m"))
    assert store.model_keys() == set()


def test_a_stream_does_not_expire_while_its_events_are_queued(http, store):
    ok(http.put("/v1/models/m", json={"expire_after_seconds": 1}))
    ok(http.send_events("m", "s", {"y": [1.5, 2.5]}))
    files, slots = store.catalog.open("m").files, np.array([0])
    (sent_at,) = LAST_SEEN.read(files, slots)
    wait_until(lambda: LAST_SEEN.read(files, slots) != sent_at)
    assert (http.read("m")["streams"], http.read("m")["backlog"]) == (1, 2)


def test_dropped_rows_show_in_the_receipt_the_status_and_the_metrics(http):
    times = 1_700_000_000 + 60 * np.arange(40)
    ok(http.send_events("m", "s", {"time": [*times[:20].tolist(), 1_710_000_000], "y": [1.5] * 21}))
    receipt = ok(http.send_events("m", "s", {"time": times[18:].tolist(), "y": [1.5] * 22}))
    assert (receipt["late"], receipt["dropped"]) == (2, 1) and "clock" in receipt["notes"][0]
    status, metrics = http.read("m"), scrape(http)
    assert (status["events_late"], status["events_dropped"], status["concerns"]) == (2, 1, ["dropped"])
    assert [(each["reason"], each["events"]) for each in status["dropped"]] == [("wrong_time", 1)]
    assert (metrics["bptt_events_late_total", "m"], metrics["bptt_events_dropped_total", "m", "wrong_time"]) == (2, 1)


def test_like_rows_under_their_own_keys_all_count(http):
    ok(http.put("/v1/models/m", json={"interval": "1m", "aggregate": "count"}))

    def accepted(key, **options):
        body, path = {"time": [1_700_000_001, 1_700_000_002]}, "/v1/models/m/streams/s/events"
        return ok(http.post(path, json=body, headers={"idempotency-key": key}, params=options))["accepted"]

    assert [accepted("a", skip_resent=True), accepted("b"), accepted("c", skip_resent=True)] == [2, 2, 0]


def test_each_limit_is_refused_by_name(store):
    limits = {"max_body_bytes": 2000, "max_decoded_bytes": 4000, "max_backlog_bytes": 3000}
    with serving(store.url, max_streams=2, max_models=1, **limits) as http:
        rows = b"y\n" + b"1.5\n" * 250
        ok(http.send_events("m", "s", rows))
        refused(http.send_events("m", "s", rows * 2), 413, "BPTT_MAX_BODY_BYTES")
        refused(http.send_events("m", "s", iter([rows, rows])), 413, "BPTT_MAX_BODY_BYTES")
        bomb = gzip.compress(rows + b"1.5\n" * 100_000)
        refused(http.send_events("m", "s", bomb, {"content-encoding": "gzip"}), 413, "max_decoded_bytes")
        refused(http.send_events("m", None, {"stream": ["a", "b"], "y": [1, 2]}), 413, "BPTT_MAX_STREAMS")
        refused(http.put("/v1/models/other"), 413, "BPTT_MAX_MODELS")
        refused(http.send_events("m", "s", rows), 429, "BPTT_MAX_BACKLOG_BYTES")
        ok(http.patch("/v1/models/m", json={"learning": False}))
        with training(store.url):
            store.drain()
        ok(http.send_events("m", "s", rows))
        store.client.config_set("maxmemory", 500_000)
        refused(http.send_events("m", "s", {"y": 1}), 503, "BPTT_INGEST_MEMORY_SHARE")
        assert http.read("m")["events_accepted"] == 500
        ok(http.delete("/v1/models/m"))


def test_ready_needs_a_trainer_and_a_store_that_it_can_read(http, store):
    refused(http.get("/readyz"), 503, "trainer")
    with training(store.url):
        wait_until(lambda: http.get("/readyz").is_success)
    refused(http.get("/readyz"), 503, "trainer")
    store.client.set("bptt:format", 99)
    refused(http.get("/v1/models"), 503, "format 99")


def test_without_redis_the_gateway_is_alive_and_asks_for_retries(tmp_path):
    with serving(f"unix://:hunter2@{tmp_path}/none") as http:
        ok(http.get("/healthz"))
        for response in (http.get("/readyz"), http.get("/v1/models"), http.send_events("m", "s", {"y": 1})):
            refused(response, 503, "unavailable")
            assert "hunter2" not in response.text
