"""Incidents, mutes and streams' series, through the API, the client and the commands."""

import json
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from bptt_client import Client, DataError
from bptt_engine.tables.formats.prometheus import spelled_label, stream_name
from service.cli.main import app
from service.metrics.streams import series_labels
from tests.engine.scoring.watching import MONDAY, QUICK, moment, noise, timed
from tests.monitoring.prometheus import promtool, series, write
from tests.service.harness import ok, refused, serving
from tests.workers.harness import training
from workers.store import connect

ODD = '{column="x",host="a\\"\\\\b\\n",job="node"}'
STREAMS = {"calm": 300, "early": 250, ODD: 300, "down": 300}
OUTAGE = 200


@pytest.fixture(params=[1, 2], ids=["one shard", "two shards"])
def client(request, http, redis_url):
    """The model `m`, whose stream `down` has been at zero for 100 minutes, and whose odd one was for ten."""
    with training(redis_url, make_engine=None), Client(str(http.base_url)) as client:
        client.create("m", **QUICK, shards=request.param)
        for seed, (stream, steps) in enumerate(STREAMS.items()):
            values = 50 + 2 * noise(seed, steps)
            values[OUTAGE : {"down": steps, ODD: OUTAGE + 10}.get(stream, 0)] = 0
            client.send("m", stream, timed(values), wait=True)
        yield client


def gauges(text):
    """{(name without its prefix, stream): sample}"""
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {(sample.name.removeprefix("bptt_stream_"), sample.labels.get("stream")): sample for sample in samples}


def test_a_scrape_has_each_streams_band_incident_and_own_labels(client, redis_url):
    promtool("check", "metrics", input=client.stream_metrics("m"))
    found = gauges(client.stream_metrics("m"))
    assert [found["incident_open", stream].value for stream in STREAMS] == [0, 0, 0, 1]
    for stream, steps in STREAMS.items():
        lower, expected, upper = (found[name, stream].value for name in ("lower", "expected", "upper"))
        assert 30 < lower < expected < 52 < upper < (70 if stream != "down" else 110)
        newest = client.scores("m", stream, limit=1)
        assert [found["actual", stream].value] == newest["columns"]["y"]["actual"]
        assert [found["anomaly_score", stream].value] == pytest.approx(newest["anomaly_score"], abs=1e-4)
        assert found["last_event_timestamp_seconds", stream].value == MONDAY.astype(int) + 60 * (steps - 1)
        assert (found["interval_seconds", stream].value, found["muted", stream].value) == (60, 0)
    own = {"exported_column": "x", "host": 'a"\\b\n', "job": "node"}
    assert found["expected", ODD].labels == {"model": "m", "stream": ODD, "column": "y"} | own

    with serving(redis_url, metrics_max_columns=2) as capped:
        found = gauges(capped.get("/metrics/streams").text)
    assert {stream for _, stream in found} == {"down", "calm", None} and found["columns_omitted", None].value == 2


def test_lists_put_incidents_and_silence_first(client):
    assert next(client.streams("m", sort="incident")).items() >= {"name": "down", "incident_open": True}.items()
    assert next(client.streams("m", sort="last_event")).items() >= {"name": "early", "last_event": moment(249)}.items()
    assert [(each["stream"], each["open"]) for each in client.anomalies("m", sort="open")] == [
        ("down", True),
        (ODD, False),
    ]
    assert [(each["stream"], each["ended"]) for each in client.anomalies("m", ODD)] == [(ODD, moment(OUTAGE + 10))]


def test_a_mute_has_taken_effect_when_it_is_answered_and_so_has_its_deletion(client):
    mute = client.mute("m", moment(OUTAGE), datetime.now(UTC) + timedelta(hours=1), ["down", "to come"])
    assert [each["stream"] for each in client.anomalies("m")] == [ODD] and client.mutes("m") == [mute]
    found = gauges(client.stream_metrics("m"))
    assert [found[name, "down"].value for name in ("incident_open", "muted")] == [0, 1]
    assert found["muted", "calm"].value == 0
    client.send("m", "to come", timed(np.r_[np.ones(OUTAGE), 9.0]), wait=True)
    assert client.scores("m", "to come", limit=2)["is_muted"] == [False, True]

    client.unmute("m", mute["id"])
    assert {each["stream"] for each in client.anomalies("m") if each["open"]} == {"down", "to come"}
    with pytest.raises(DataError, match="must end after it begins"):
        client.mute("m", moment(2), moment(1))


@pytest.mark.parametrize("client", [1], indirect=True)
def test_the_commands_show_incidents_and_set_mutes(client):
    def run(*words):
        return CliRunner().invoke(app, [*words, "--url", client.url], catch_exceptions=False).output

    assert "still open" in run("anomalies", "m", "down") and moment(OUTAGE + 10) in run("anomalies", "m")
    assert [each["stream"] for each in json.loads(run("anomalies", "m", "--open", "--json"))] == ["down"]
    listed = run("mute", "m", "--from", "-30m", "--to", "+2h", "--stream", "calm")
    (mute,) = client.mutes("m")
    assert mute["id"] in listed and mute["streams"] == ["calm"]
    assert datetime.fromisoformat(mute["to"]).timestamp() == pytest.approx(time.time() + 7200, abs=100)
    assert "no mutes" in run("mute", "m", "--delete", mute["id"])


def test_models_without_results_are_scraped_and_unknown_ones_refused(http):
    ok(http.put("/v1/models/empty", json={}))
    ok(http.post("/v1/models/empty/mutes", json={"from": moment(0), "to": moment(1)}), 201)
    for model in ("waiting", "bptt_stream_expected"):
        ok(http.send_events(model, "s", {"time": moment(0), "y": 1.5}))
    ok(http.post("/v1/models/waiting/mutes?timeout_seconds=0", json={"from": moment(0), "to": moment(1)}), 202)
    text = http.get("/metrics/streams").text
    assert {name for name, _ in gauges(text)} == {"incident_open", "muted", "columns_omitted"}
    assert 'model="bptt_stream_expected"' not in text
    assert http.get("/metrics/streams?model=typo&model=waiting").status_code == 200
    refused(http.get("/metrics/streams?model=typo"), 404, "typo")
    refused(http.delete("/v1/models/empty/mutes/typo"), 404, "typo")
    refused(http.post("/v1/models/empty/mutes", json={"start": moment(0)}), 422, "start")


@pytest.mark.parametrize("client", [1], indirect=True)
def test_no_event_is_due_after_the_end_of_a_sequence(client):
    client.send("m", "early", timed([50.0], STREAMS["early"]), end_sequence=True, wait=True)
    assert gauges(client.stream_metrics("m"))["interval_seconds", "early"].value == np.inf


def test_a_series_whose_name_is_shortened_keeps_all_its_labels_until_it_is_deleted(http, redis_url):
    labels = {name: f"{name}…,{'x' * 60}" for name in ("container", "image", "instance", "node", "pod")}
    ok(write(http, series("memory", [(1_700_000_000_000, 1.0)], **labels)), 204)
    (stream,) = (each["name"] for each in http.read("memory/streams")["streams"])
    found = gauges(http.get("/metrics/streams").text)["incident_open", stream]
    assert found.labels == {"model": "memory", "stream": stream, "column": "value"} | labels
    with connect(redis_url) as store:
        assert store.keys("*store/labels/*")
        ok(http.post("/v1/models/memory/delete-streams", json={"names": [stream]}))
        assert not store.keys("*store/labels/*")


@given(st.dictionaries(st.text("abc", min_size=1, max_size=3), st.text(min_size=1, max_size=8), max_size=4))
def test_a_streams_name_gives_back_its_labels(labels):
    assert series_labels(stream_name(sorted(spelled_label(*label) for label in labels.items()))) == labels


@pytest.mark.parametrize(
    ("stream", "labels"),
    [
        ('{"a.b"="1",a_b="2","9"="3",__x="4"}', {"a_b": "1", "exported_a_b": "2", "_9": "3", "exported___x": "4"}),
        ('{a="\\q"}', {}),
        ('north,a="1",', {}),
    ],
)
def test_label_names_are_made_valid_and_distinct(stream, labels):
    assert series_labels(stream) == labels


@pytest.mark.parametrize("client", [1], indirect=True)
def test_a_target_is_missing_from_a_null_until_its_next_value(client):
    def missing_after(value, step):
        client.send("m", "calm", timed([value], step), wait=True)
        return [stream for name, stream in gauges(client.stream_metrics("m")) if name == "missing"]

    assert missing_after(np.nan, STREAMS["calm"]) == ["calm"]
    assert missing_after(50.0, STREAMS["calm"] + 1) == []
