"""Posting events: receipts, resends, waiting, grouping and streaming."""

import gzip
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from urllib.parse import quote

import pytest

from bptt_engine.tables.columns import read_events
from service import bodies
from service.ingest import Submission
from service.ingest.events import store_events
from tests.service.harness import ok, refused, serving
from tests.support.processes import wait_until
from tests.support.series import hours
from tests.workers.harness import training
from tests.workers.recorder import RAISES


def counts(receipt):
    return [receipt[name] for name in ("accepted", "duplicates", "late", "next_offset")]


def test_the_first_events_create_the_model_and_say_how_they_were_read(http):
    first = ok(http.send_events("m", "s", {"time": hours(20), "y": list(range(100, 120))}), 202)
    assert counts(first) == [20, 0, 0, 20] and "y" in str(first["read"])
    later = ok(http.send_events("m", "s", f"time,y\n{hours(5)[4]},7\n".encode()), 202)
    assert later == {"accepted": 1, "duplicates": 0, "late": 1, "dropped": 0, "next_offset": 21}
    model = http.read("m")
    assert (model["spec"]["targets"], model["streams"], model["events_accepted"], model["backlog"]) == (
        ["y"],
        1,
        21,
        21,
    )
    assert http.read("m/streams/s")["next_offset"] == 21
    refused(http.get("/v1/models/m/streams/s/forecast"), 404, "wait=true")


def test_a_streaming_upload_notes_the_lines_that_it_skipped(http):
    body = b"Report\n\ntime,y\n2024-01-01,1\n2024-01-02,2\nTotal,3\n"
    whole, streamed = (ok(http.send_events(model, "s", body, streaming=model == "b"), 202) for model in "ab")
    assert len(whole["notes"]) == 2 and (streamed["accepted"], streamed["notes"]) == (2, whole["notes"])


def test_offsets_skip_what_was_sent_and_refuse_a_gap(http, store, recorder):
    http.learn("m", "s", {"y": [5, 1, 2]}, offset=0)
    assert counts(http.learn("m", "s", {"y": [1, 2, 3]}, offset=1)) == [1, 2, 0, 4]
    refused(http.send_events("m", "s", {"y": 9}, offset=6), 409, "offset 4")
    refused(http.send_events("m", None, {"stream": "s", "y": 9}, offset=4), 422, "Idempotency-Key")
    assert store.recorded("m", "s") == [5, 1, 2, 3]


def test_a_readings_notes_are_in_its_receipt_and_in_every_repeat_of_it(store):
    def read(spec):
        return replace(read_events({"y": [1.5]}, spec, stream="s"), notes=["A line was skipped."])

    for options in ({"dry_run": True}, {"idempotency_key": "once"}, {"idempotency_key": "once"}):
        (accepted,) = store_events(store.writer, "m", [Submission(read, "s", **options)])
        assert accepted.receipt["notes"] == ["A line was skipped."]
    assert store.catalog.state("m").events_accepted == 1


@pytest.mark.parametrize(("stream", "rows"), [("s", {"y": [4, 2]}), (None, {"stream": ["s", "t"], "y": [4, 2]})])
def test_a_repeat_says_that_its_stream_was_deleted(http, stream, rows):
    key = {"idempotency-key": "once"}
    first = ok(http.send_events("m", stream, rows, key))
    http.delete("/v1/models/m/streams/s").raise_for_status()
    repeat = ok(http.send_events("m", stream, rows, key))
    assert "1 of its streams" in repeat.pop("notes")[-1] and repeat == first


def test_a_key_replays_its_first_receipt_through_any_gateway(http, store):
    key = {"idempotency-key": "once"}
    first = ok(http.send_events("m", "s", {"y": [4, 2]}, key))
    ok(http.send_events("m", "s", {"y": 3}))
    with serving(store.url) as other:
        for gateway in (http, other):
            assert ok(gateway.send_events("m", "s", {"y": [4, 2]}, key, wait=True, timeout_seconds=0.05), 202) == first
            refused(gateway.send_events("m", "s", {"y": [4, 3]}, key), 409, "once")
            refused(gateway.send_events("m", "t", {"y": [4, 2]}, key), 409, "once")
    with training(store.url):
        assert http.learn("m", "s", {"y": [4, 2]}, headers=key) == first
        store.drain()
    assert store.recorded("m", "s") == [4, 2, 3]


def test_keys_are_bounded_and_expire(store):
    with serving(store.url, max_idempotency_keys=3, idempotency_seconds=100) as http:
        for index in range(6):
            ok(http.send_events("m", "s", {"y": 1.5}, {"idempotency-key": f"k{index}"}))
            time.sleep(0.002)
    receipts = store.catalog.open("m").keys.receipts
    assert set(store.client.hkeys(receipts)) == {b"k3", b"k4", b"k5"} and 0 < store.client.ttl(receipts) <= 100


@pytest.mark.parametrize(
    ("body", "options", "status", "word"),
    [
        ({"y": [1, "broken", 3, 4, 5, 6, 7, 8, 9, 10]}, {}, 422, "broken"),
        ({"y": [1]}, {"offset": 3}, 409, "offset 0"),
        ({"y": [1]}, {"ofset": 0}, 422, "ofset"),
        ({"y": [1]}, {"wait": "perhaps"}, 422, "wait"),
        ({"y": [1]}, {"headers": {"idempotency-key": "k" * 300}}, 422, "256"),
        (b"\x00\x01", {"headers": {"content-type": "image/png"}}, 415, "image/png"),
        ({"y": [1]}, {"dry_run": True}, 200, "y"),
    ],
)
def test_a_refused_request_or_a_dry_run_stores_and_creates_nothing(http, store, body, options, status, word):
    response = http.send_events("m", "s", body, **options)
    assert response.status_code == status and word in response.text
    assert store.model_keys() == set()


def test_a_waiting_resend_waits_for_the_first_copy(http, store):
    ok(http.send_events("m", "s", {"y": [4, 2]}, offset=0))
    assert (
        ok(http.send_events("m", "s", {"y": [4, 2]}, offset=0, wait=True, timeout_seconds=0.05), 202)["duplicates"] == 2
    )
    with training(store.url):
        http.learn("m", "s", {"y": [4, 2]}, offset=0)
        assert http.read("m")["events_processed"] == 2


def test_a_waiting_request_hears_of_a_deletion(http):
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(http.send_events, "m", "s", {"y": 1.5}, wait=True)
        wait_until(lambda: http.delete("/v1/models/m").is_success, pause=0.005)
        refused(answer.result(60), 404, "deleted")


def test_events_that_were_set_aside_are_reported(http, recorder):
    assert ok(http.send_events("m", "s", {"y": RAISES}, wait=True), 202)["set_aside"]
    http.learn("m", "s", {"y": 1})
    model = http.read("m")
    assert model["set_aside"] == [{"entry": 1, "kind": "events", "events": 1, "error": "ArithmeticError: poison"}]
    assert (model["events_processed"], model["backlog"]) == (1, 0)
    assert http.read("m/set-aside/1") == {"stream": ["s"], "y": [RAISES]}
    ok(http.delete("/v1/models/m/set-aside/1"), 204)
    assert http.read("m")["set_aside"] == [] and http.read("m")["backlog"] == 0
    refused(http.get("/v1/models/m/set-aside/1"), 404, "set_aside")


def test_events_set_aside_come_back_as_they_were_sent(http, recorder):
    ok(http.put("/v1/models/m", json={"targets": ["y", "kind"], "categorical": ["kind"], "interval": "1h"}))
    sent = {"stream": ["a", "a", "b"], "time": hours(3), "y": [RAISES, None, 1.5], "kind": ["x", "y", None]}
    ok(http.send_events("m", None, sent, wait=True), 202)
    assert http.read("m/set-aside/1") == sent


def test_concurrent_single_events_share_writes_and_keep_their_own_answers(http, store, recorder):
    http.learn("m", "first", {"y": 0.5})

    def client(index):
        stream = ["NA", " padded ", "007"][index % 3]
        for step in range(15):
            key = {"idempotency-key": f"{index}-{step}"}
            receipt = http.learn("m", stream, {"y": index * 100 + step}, headers=key)
            assert store.recorded("m", stream)[receipt["next_offset"] - 1] == index * 100 + step
            assert ok(http.send_events("m", stream, {"y": index * 100 + step}, key)) == receipt
            refused(http.send_events("m", stream, {"y": "broken"}), 422, "broken")

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(client, range(12)))
    assert http.read("m")["events_processed"] == 181


def test_single_events_read_together_get_the_receipts_that_they_would_alone(http, store):
    times = hours(40)

    def submit(model, rows, together):
        def submission(stream, row):
            return Submission(partial(read_events, row, stream=stream), stream, row=row if together else None)

        group = [submission(stream, {"time": times[hour], "y": y}) for stream, hour, y in rows]
        outcomes = store_events(store.writer, model, group)
        return [str(outcome) if isinstance(outcome, Exception) else outcome.receipt for outcome in outcomes]

    for model in ("apart", "together"):
        ok(http.put(f"/v1/models/{model}", json={"interval": "1h"}))
        ok(http.send_events(model, "a", {"time": times[:20], "y": [1.5] * 20}))
    entries = store.catalog.open("together").keys.log
    for rows in ([("a", 20, 1.0), ("b", 0, 2.0), ("c", 0, 3.0)], [("a", 3, 1.0), ("b", 1, 2.0), ("b", 2, None)]):
        assert submit("together", rows, True) == submit("apart", rows, False)
    assert store.client.xlen(entries) == 5


@pytest.mark.parametrize("name", ['{job="a/b"}', "50%25/events", "<b>ü</b> ?#", ".."])
def test_names_stay_text(http, name):
    model = stream = quote(name, safe="").replace(".", "%2E")
    ok(http.send_events(model, stream, {"y": 1.5}))
    assert http.read(model)["name"] == name
    assert http.read(f"{model}/streams/{stream}")["name"] == name
    assert [found["name"] for found in http.read(f"{model}/streams", search=name[1:].upper())["streams"]] == [name]
    ok(http.delete(f"/v1/models/{model}/streams/{stream}"), 204)


def test_names_are_bounded(http):
    refused(http.send_events("m" * 201, "s", {"y": 1}), 422, "200")
    refused(http.send_events("m", "s" * 257, {"y": 1}), 422, "256")
    refused(http.send_events("m", None, {"stream": "s" * 257, "y": 1}), 422, "256")
    refused(http.get("/v1/models/%FF"), 422, "UTF-8")


def test_a_streaming_upload_is_stored_as_it_arrives_and_may_pass_the_body_limit(store, recorder):
    def rows():
        yield b"stream,y\na,0.5\nb,1.5\na,2"
        wait_until(lambda: store.client.exists("bptt:models") and store.catalog.state("m").events_processed == 2)
        yield b".5\n" + b"a,3.5\n" * 3000

    with serving(store.url, max_body_bytes=1000, max_backlog_bytes=50_000) as http:
        receipt = http.learn("m", None, rows(), streaming=True, end_sequence=True)
    assert counts(receipt) == [3003, 0, 0, None]
    assert store.recorded("m", "a") == [0.5, 2.5, *[3.5] * 3000, "end"] and store.recorded("m", "b") == [1.5, "end"]


def test_a_broken_streaming_upload_resumes_from_the_next_offset(http, store, recorder):
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/models/m/streams/s/events?streaming=true&offset=0 HTTP/1.1\r\nhost: localhost\r\n"
            b"content-type: text/csv\r\ncontent-length: 1000\r\n\r\ny\n0.5\n1.5\n2"
        )
        wait_until(lambda: http.get("/v1/models/m/streams/s").is_success)
    body = gzip.compress(b"y\n0.5\n1.5\n2.5\n")
    assert counts(http.learn("m", "s", body, streaming=True, offset=0, headers={"content-encoding": "gzip"})) == [
        1,
        2,
        0,
        3,
    ]
    assert store.recorded("m", "s") == [0.5, 1.5, 2.5]


def test_large_bodies_take_turns_and_a_silent_one_gives_up_its_place(redis_url, monkeypatch):
    for name, value in {"LARGE_BODIES": 1, "LARGE_BYTES": 100, "SILENCE_SECONDS": 1}.items():
        monkeypatch.setattr(bodies, name, value)
    large = b"y\n" + b"1.5\n" * 50
    with serving(redis_url) as http, socket.create_connection((http.base_url.host, http.base_url.port)) as silent:
        silent.sendall(
            b"POST /v1/models/m/streams/s/events HTTP/1.1\r\nhost: localhost\r\n"
            b"content-type: text/csv\r\ncontent-length: 1000\r\n\r\n" + large
        )
        ok(http.send_events("m", "s", {"y": 1.5}))
        assert ok(http.send_events("m", "s", large))["next_offset"] == 51
        assert silent.recv(1000, socket.MSG_DONTWAIT).startswith(b"HTTP/1.1 408")
        refused(http.send_events("m", "s", large + b"oops"), 422)
        assert ok(http.send_events("m", "s", large))["next_offset"] == 101


def test_a_bad_row_in_a_streaming_upload_says_what_was_stored(http):
    def rows():
        yield b"y\n0.5\n1.5\n"
        wait_until(lambda: http.get("/v1/models/m").is_success)
        yield b"broken\n"

    refused(http.send_events("m", "s", rows(), streaming=True), 422, "broken", "Resume from offset 2")
