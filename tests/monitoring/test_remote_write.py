import itertools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

import cramjam
import httpx
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from bptt_engine.errors import BpttError
from bptt_engine.tables.labels import check_stream_name
from service.remote_write.rates import advance, unseen
from service.remote_write.wire import decode
from tests.monitoring.prometheus import (
    ROOT,
    STALE,
    nested,
    promtool,
    running_prometheus,
    series,
    varint,
    write,
    write_request,
)
from tests.service.harness import ok, refused, serving
from tests.support.processes import free_port, wait_until
from workers.store import connect
from workers.store.catalog import Catalog
from workers.store.samples import LAST_SAMPLE

START = 1_700_000_010_000
EXAMPLE = ROOT / "examples/prometheus/prometheus.yml"


def scraped(values, first=0, every=10_000):
    return [(START + every * (first + index), value) for index, value in enumerate(values)]


def actuals(http, model, stream):
    """Once all is processed: {column: values}."""
    wait_until(lambda: ok(http.get(f"/v1/models/{model}"))["backlog"] == 0)
    scores = ok(http.get(f"/v1/models/{model}/streams/{quote(stream, safe='')}/scores"))
    return {name: column["actual"] for name, column in scores["columns"].items()}


def offsets(http, model):
    return {stream["name"]: stream["next_offset"] for stream in http.read(f"{model}/streams", limit=1000)["streams"]}


def test_gauges_stay_values_counters_become_rates_and_stale_markers_are_missing(service):
    totals = [100, 120, 150, 40, 50, STALE, 90, *range(100, 250, 10)]
    levels = [0, 1.5, STALE, math.inf, *range(18)]
    for at in range(0, 22, 2):
        counter = series("rw_requests_total", scraped(totals[at : at + 2], at), path="/a", code="200")
        ok(write(service.http, counter, series("rw_level", scraped(levels[at : at + 2], at))), 204)
    rates = [None, 2, 3, 4, 1, None, 2, *[1] * 15]
    assert actuals(service.http, "rw_requests_total", '{code="200",path="/a"}') == {"rate": rates}
    assert actuals(service.http, "rw_level", "{}") == {"value": [0, 1.5, None, None, *range(18)]}


def test_rates_are_right_across_gateways_restarts_and_retries(service):
    def send(http, at):
        ok(write(http, series("rw_shared_total", scraped([10 * at * at], at))), 204)

    with serving(service.redis_url) as other, ThreadPoolExecutor(2) as threads:
        for at in range(10):
            list(threads.map(send, [service.http, other], [at, at]))
    with serving(service.redis_url) as restarted:
        for at in range(9, 20):
            send([service.http, restarted][at % 2], at)
    assert actuals(service.http, "rw_shared_total", "{}") == {"rate": [None, *range(1, 39, 2)]}
    assert ok(service.http.get("/v1/models/rw_shared_total"))["events_accepted"] == 20


def test_a_stream_that_takes_a_deleted_ones_place_starts_afresh(service):
    ok(write(service.http, series("rw_reused_total", scraped([5, 6], 100), pod="old")), 204)
    ok(service.http.delete('/v1/models/rw_reused_total/streams/{pod="old"}'))
    with connect(service.redis_url) as client:
        wait_until(lambda: client.llen(Catalog(client).open("rw_reused_total").keys.free_slots))
    ok(write(service.http, series("rw_reused_total", scraped([50, 80]), pod="new")), 204)
    assert actuals(service.http, "rw_reused_total", '{pod="new"}') == {"rate": [None, 3]}


def test_a_model_made_beforehand_keeps_its_spec_and_its_target_decides_the_kind(service):
    ok(service.http.put("/v1/models/rw_threads_count", json={"targets": ["value"], "horizon": 6}))
    ok(service.http.put("/v1/models/rw_segments", json={"targets": ["rate"], "interval": "20s", "aggregate": "max"}))
    ok(
        write(
            service.http,
            series("rw_threads_count", scraped([7, 5])),
            series("rw_segments", scraped([0, 10, 40, 50, 70, 70])),
        ),
        204,
    )
    assert actuals(service.http, "rw_threads_count", "{}") == {"value": [7, 5]}
    assert ok(service.http.get("/v1/models/rw_threads_count"))["spec"]["horizon"] == 6
    assert actuals(service.http, "rw_segments", "{}")["rate"][:3] == [None, 3, 2]


def dropped(http, model):
    return {each["reason"]: each["events"] for each in ok(http.get(f"/v1/models/{model}"))["dropped"]}


def test_older_samples_are_kept_or_counted(service):
    ok(service.http.put("/v1/models/rw_summed", json={"interval": "10s", "aggregate": "sum"}))
    for first, stop in ((40, 60), (0, 20), (20, 40), (20, 40), (60, 62)):
        samples = scraped([10 * at for at in range(first, stop)], first)
        ok(write(service.http, *(series(name, samples) for name in ("rw_older", "rw_older_total", "rw_summed"))), 204)
    assert actuals(service.http, "rw_older", "{}") == {"value": list(range(0, 620, 10))}
    assert actuals(service.http, "rw_older_total", "{}") == {"rate": [*[1] * 39, None, *[1] * 21]}
    found = [dropped(service.http, name) for name in ("rw_older", "rw_older_total", "rw_summed")]
    assert found == [{}, {"out_of_order": 1}, {"out_of_order": 60}]


def test_a_sample_from_a_fast_clock_does_not_cost_those_that_follow(service):
    for first, stop in ((0, 20), (9000, 9001), (20, 50)):
        samples = scraped([10 * at for at in range(first, stop)], first)
        ok(write(service.http, series("rw_fast", samples), series("rw_fast_total", samples)), 204)
    assert actuals(service.http, "rw_fast", "{}") == {"value": list(range(0, 500, 10))}
    assert actuals(service.http, "rw_fast_total", "{}") == {"rate": [None, *[1] * 19, None, *[1] * 29]}
    assert dropped(service.http, "rw_fast") == {"wrong_time": 1}
    refused(write(service.http, series("rw_fast", [(int(time.time() + 900) * 1000, 1)])), 400, "10 minutes")


@pytest.mark.parametrize("lag_ms", [1000, 4000, 7000])
def test_a_redundant_pair_of_senders_keeps_its_interval(service, lag_ms):
    for first in range(0, 60, 3):
        for lag in (0, lag_ms):
            samples = [(moment + lag, value) for moment, value in scraped(range(first, first + 3), first, 15_000)]
            ok(write(service.http, series("rw_pair", samples, lag=str(lag_ms))), 204)
    stream = f'{{lag="{lag_ms}"}}'
    assert actuals(service.http, "rw_pair", stream) == {"value": list(range(60))}
    assert ok(service.http.get(f"/v1/models/rw_pair/streams/{quote(stream)}"))["interval"] == "15s"


COUNTER, GAUGE = 1, 2


def declare(http, name, kind):
    body = cramjam.snappy.compress_raw(nested(3, bytes([8, kind]) + nested(2, name)))
    ok(http.post("/api/v1/write", content=bytes(body)), 204)


def test_metadata_overrules_what_a_name_suggests(service):
    ok(service.http.put("/v1/models/rw_chosen_count", json={"targets": ["rate"]}))
    declare(service.http, "rw_octets", COUNTER)
    names = ("rw_octets", "rw_worker_count", "rw_chosen_count", "rw_late_octets")
    for first in (0, 2, 4):
        ok(write(service.http, *(series(name, scraped([10 * first, 10 * first + 10], first)) for name in names)), 204)
        declare(service.http, "rw_worker_count", GAUGE)
        declare(service.http, "rw_chosen_count", GAUGE)
        if first:
            declare(service.http, "rw_late_octets", COUNTER)
    rates, values = {"rate": [None, *[1] * 5]}, {"value": [0, 10, 20, 30, 40, 50]}
    assert [actuals(service.http, name, "{}") for name in names] == [rates, values, rates, rates]
    assert dropped(service.http, "rw_worker_count") == {}


def test_one_spec_has_settings_for_gauges_and_for_counters(redis_url):
    with serving(redis_url, remote_write_spec='{"min_change": {"value": 5, "rate": 0.1}}') as http:
        names = ("level", "requests_total", "octets")
        for first in (0, 1):
            ok(write(http, *(series(name, scraped([1], first)) for name in names)), 204)
            declare(http, "octets", COUNTER)
        found = [http.read(name)["spec"]["min_change"] for name in names]
    assert found == [{"value": 5}, {"rate": 0.1}, {"rate": 0.1}]


def test_a_guess_stands_once_its_model_has_other_events(service):
    ok(write(service.http, series("rw_used_count", scraped([0, 10]))), 204)
    ok(service.http.post("/v1/models/rw_used_count/streams/own/events", json={"time": 1_700_000_000, "rate": 7}), 202)
    declare(service.http, "rw_used_count", GAUGE)
    ok(write(service.http, series("rw_used_count", scraped([20], 2))), 204)
    assert actuals(service.http, "rw_used_count", "own") == {"rate": [7]}


readings = st.lists(st.none() | st.integers(0, 1000), min_size=1, max_size=12)


def rates_one_by_one(totals):
    earlier = None
    for at, total in enumerate(totals):
        if total is None or earlier is None:
            yield math.nan
        else:
            yield (total if total < totals[earlier] else total - totals[earlier]) / (10 * (at - earlier))
        earlier = earlier if total is None else at


@given(st.lists(readings, min_size=1, max_size=4), st.integers(1, 5), st.integers(0, 3))
def test_rates_do_not_depend_on_batches_or_resends(counters, size, resent):
    last, found = np.zeros(len(counters), LAST_SAMPLE), [[] for _ in counters]
    samples = [scraped([STALE if total is None else total for total in totals]) for totals in counters]
    for at in range(0, max(map(len, counters)), size):
        parts = [own[max(0, at - resent) : at + size] or own[-1:] for own in samples]
        batch = [series("m", part[::-1] + part[:resent], n=str(index)) for index, part in enumerate(parts)]
        metrics = decode(write_request(*batch), 2**20).metrics
        events, _ = unseen(metrics["m"].events, last, is_counter=True, takes_older=True)
        events, _ = advance(events, last, is_counter=True)
        for rates, new in zip(found, np.split(events.values[:, 0], np.cumsum(events.counts)[:-1]), strict=True):
            rates.extend(new)
    for rates, totals in zip(found, counters, strict=True):
        np.testing.assert_allclose(rates, list(rates_one_by_one(totals)))


label_sets = st.dictionaries(
    st.sampled_from(["a", "b", 'a="1",b', "é.x"]), st.text(min_size=1).map(lambda text: text * len(text) ** 2)
)


@given(label_sets, label_sets)
def test_label_sets_get_valid_names_that_differ_just_when_they_do(one, other):
    batch = [series("m", scraped([1]), **labels) for labels in (one, dict(reversed(one.items()), empty=""), other)]
    names = decode(write_request(*batch), 2**24)[0]["m"].names
    assert len(names) == 1 + (one != other)
    for name in names:
        check_stream_name(name)


def test_a_long_label_set_stays_searchable():
    batch = [series("m", scraped([1]), id="x" * 500 + str(n), pod="web-7") for n in range(2)]
    names = decode(write_request(*batch), 2**20)[0]["m"].names
    assert len(names) == 2 and all('pod="web-7"' in name for name in names)


@given(st.integers(0, 200), st.binary(max_size=4), st.booleans())
def test_damaged_requests_are_refused_and_never_crash(at, noise, inside):
    def damaged(data):
        return data[: at % len(data)] + noise + data[at % len(data) + 1 :]

    one = series("m_total", scraped([1, 2]), job="a")
    try:
        metrics, *_ = decode(write_request(damaged(one)) if inside else damaged(write_request(one)), 2**20)
    except BpttError as error:
        assert "request" in str(error)
    else:
        assert all(len(events) == events.counts.sum() > 0 for _, events in metrics.values())


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (series("", scraped([1]), job="a"), "__name__"),
        (series("m" * 300, scraped([1])), "200 printable"),
        (series("m", scraped([1]), job=b"\xff"), "UTF-8"),
        (series("m", [(2**62, 1)], job="future"), "clock"),
        (series("m", [(-5, 1)], job="past"), "clock"),
        (series("m", [], job="native") + nested(4, b""), "native histogram"),
        (series("taken", scraped([1])), "cannot take samples"),
        (series("m", scraped(range(16)) + scraped(range(50), 160, every=1000), job="crowded"), "aggregate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_bad_series_does_not_cost_the_others(http, bad, cause):
    ok(http.send_events("taken", "s", {"load": 1.5}))
    good = [series("m", scraped([1, 2]), job=name) for name in "abc"]
    refused(write(http, good[0], bad, *good[1:]), 400, "Refused 1 series", cause)
    assert offsets(http, "m") == {'{job="a"}': 2, '{job="b"}': 2, '{job="c"}': 2}


def test_metadata_and_the_stale_marker_of_an_unknown_series_create_nothing(http):
    ok(write(http), 204)
    ok(write(http, series("gone", scraped([STALE])), series("exemplars_only", [])), 204)
    assert ok(http.get("/v1/models"))["models"] == []


def test_bodies_of_another_kind_or_size_are_refused(http):
    def post(body, **headers):
        return http.post(
            "/api/v1/write", content=body, headers={name.replace("_", "-"): text for name, text in headers.items()}
        )

    body = write_request(series("m", scraped([1])))
    refused(post(body, content_type="application/x-protobuf;proto=io.prometheus.write.v2.Request"), 415, "1.0")
    refused(post(body, content_encoding="zstd"), 415, "snappy")
    refused(post(b"up 1"), 422, "snappy")
    refused(post(varint(2**31)), 413, "max_samples_per_send")
    refused(write(http, *[b""] * 500_001), 413, "max_samples_per_send")


def test_models_and_series_are_capped_and_a_deletion_makes_room(redis_url):
    def send(metric, jobs, at=0):
        return write(http, *(series(metric, scraped([1], at), job=job) for job in jobs))

    settings = {"remote_write_max_models": 2, "remote_write_max_series": 3, "remote_write_spec": '{"horizon": 5}'}
    with serving(redis_url, **settings) as http:
        ok(http.send_events("not_from_prometheus", "s", {"load": 1.5}))
        ok(send("first", "ab"), 204)
        refused(send("first", "cdeab", 1), 400, "Refused 2 series", "BPTT_REMOTE_WRITE_MAX_SERIES")
        assert offsets(http, "first") == {'{job="a"}': 2, '{job="b"}': 2, '{job="c"}': 1}
        assert http.read("first")["spec"]["horizon"] == 5
        ok(send("second", "a"), 204)
        refused(send("third", "ab"), 400, "Refused 2 series", "BPTT_REMOTE_WRITE_MAX_MODELS")
        ok(http.delete("/v1/models/second"))
        ok(send("third", "a"), 204)


def test_backpressure_is_a_503_and_the_retry_stores_each_sample_once(redis_url):
    batch = [series("busy", scraped(range(400), 400)), series("calm", scraped([1, 2]))]
    with serving(redis_url, max_backlog_bytes=10_000) as tight, serving(redis_url) as roomy:
        ok(write(tight, series("busy", scraped(range(400)))), 204)
        refused(write(tight, *batch), 503, "BPTT_MAX_BACKLOG_BYTES")
        with connect(redis_url) as client:
            client.config_set("maxmemory", 1)
            refused(write(roomy, *batch), 503, "Redis")
            client.config_set("maxmemory", 0)
        ok(write(roomy, *batch), 204)
        assert (offsets(roomy, "busy"), offsets(roomy, "calm")) == ({"{}": 800}, {"{}": 2})


class Target(BaseHTTPRequestHandler):
    """A counter that restarts at the 10th scrape, and a gauge that is absent from the 20th to the 22nd."""

    def do_GET(self):
        scrape = next(self.server.scrapes)
        lines = [f"process_cpu_seconds_total {3 * (scrape + 1 if scrape < 10 else scrape - 9)}", "rw_unwanted 1"]
        if not 20 <= scrape <= 22:
            lines.append(f"process_resident_memory_bytes {scrape}")
        self.send_response(200)
        self.send_header("content-type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write("\n".join([*lines, ""]).encode())

    def log_message(self, *_):
        pass


def held_by_prometheus(port, metric):
    answer = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": f"{metric}[5m]"}, trust_env=False)
    return np.array(ok(answer)["data"]["result"][0]["values"], float).T


def test_a_real_prometheus_feeds_the_service_with_the_examples_config(service, tmp_path):
    promtool("check", "config", EXAMPLE)
    with HTTPServer(("127.0.0.1", 0), Target) as target:
        target.scrapes = itertools.count()
        threading.Thread(target=target.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{target.server_port}"
        text = (
            EXAMPLE.read_text()
            .replace("127.0.0.1:9090", address)
            .replace("127.0.0.1:8000", f"127.0.0.1:{service.port}")
        )
        config = yaml.safe_load(text) | {"global": {"scrape_interval": "200ms"}, "rule_files": [], "alerting": {}}
        config["remote_write"][0]["queue_config"] = {"batch_send_deadline": "200ms"}
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        stream = f'{{instance="{address}",job="fleet"}}'
        paths = [
            f"/v1/models/process_{name}/streams/{stream}" for name in ("cpu_seconds_total", "resident_memory_bytes")
        ]
        # One step a sample, so that a scrape which a busy machine delays cannot shift the others.
        for path in paths:
            ok(service.http.put(path.partition("/streams")[0], json={"interval": "event", "learning": False}))
        with running_prometheus(tmp_path / "prometheus.yml", port := free_port()):
            wait_until(lambda: all(service.http.get(path).json().get("steps", 0) > 25 for path in paths))
            seconds, totals = held_by_prometheus(port, "process_cpu_seconds_total")
            _, levels = held_by_prometheus(port, "process_resident_memory_bytes")
        target.shutdown()

    found = actuals(service.http, "process_resident_memory_bytes", stream)["value"][:25]
    present = [level for level in found if level is not None]
    assert present == levels[: len(present)].tolist()
    assert found[found.index(min(level for level in present if level > 22)) - 1] is None

    found = actuals(service.http, "process_cpu_seconds_total", stream)["rate"][:25]
    present, restarted = [rate for rate in found if rate is not None], np.diff(totals) < 0
    rates = np.where(restarted, totals[1:], np.diff(totals)) / np.diff(seconds)
    assert present == pytest.approx(rates[: len(present)], rel=1e-4) and restarted[: len(present)].any()
    assert service.http.get("/v1/models/rw_unwanted").status_code == 404
