"""Paging, searching and sorting the lists of models, streams and anomalies."""

import numpy as np
import pytest

from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import REPORT_FILE
from bptt_engine.state.report import Report
from service.ingest.changes import CreateModel
from tests.service.harness import ok, refused
from tests.support.series import wave
from workers.store import catalog


def walk(http, path, kind, **query):
    """Every page's items."""
    items, cursor = [], 0
    while cursor is not None:
        page = ok(http.get(f"/v1/models{path}", params={**query, "cursor": cursor}))
        assert len(page[kind]) <= query["limit"]
        items += page[kind]
        cursor = page["next_cursor"]
    assert page["total"] == len(items)
    return items


def names(items):
    return [item["name"] for item in items]


def test_models_come_in_pages_or_all_at_once(http):
    assert ok(http.get("/v1/models")) == {"models": [], "total": 0, "next_cursor": None}
    created = [f"Model-{number:03}" for number in range(catalog.SURVEYED_AT_ONCE + 5)]
    for name in reversed(created):
        ok(http.put(f"/v1/models/{name}", json={}))
    assert names(ok(http.get("/v1/models"))["models"]) == created
    assert names(walk(http, "", "models", limit=80)) == created
    assert names(walk(http, "", "models", limit=3, search="mODEL-01")) == created[10:20]
    refused(http.get("/v1/models?sort=size"), 422, "sort", "concerns")


def test_models_in_trouble_come_first(http, store):
    reports = {
        "a-chance": Report(maturity=100, skill=-0.01),
        "b-new": Report(maturity=1, skill=-3),
        "c-poor": Report(maturity=100, skill=-0.5),
        "d-wild": Report(maturity=100, skill=-3, typical_log_norm=20),
    }
    for name, report in reports.items():
        store.change(name, CreateModel(ModelSpec()))
        store.client.set(f"bptt:{{{store.catalog.open(name).keys.incarnation}}}:file:{REPORT_FILE}", report.encode())
    assert [(model["name"], model["concerns"]) for model in walk(http, "", "models", limit=3, sort="concerns")] == [
        ("d-wild", ["exploding", "worse_than_naive"]),
        ("c-poor", ["worse_than_naive"]),
        ("a-chance", []),
        ("b-new", []),
    ]


@pytest.mark.usefixtures("trainer")
def test_streams_and_anomalies_come_worst_first(http, monkeypatch):
    monkeypatch.setattr("service.routes.streams.RANKED_VALUES_AT_ONCE", 100)
    ok(http.put("/v1/models/m", json={"learning": False}))
    assert walk(http, "/m/streams", "streams", limit=5, sort="skill") == []
    http.learn("m", "new", {"y": 1.5})
    for number, spike in enumerate(np.random.default_rng(0).permutation(12).tolist()):
        http.learn("m", f"s{number}", {"y": [*wave(300, number), 13 + spike / 2]})

    def check_streams(search):
        unsorted = http.read("m/streams", search=search)["streams"]
        assert len({stream["skill"] for stream in unsorted}) > 2
        wanted = sorted(unsorted, key=lambda stream: np.inf if stream["skill"] is None else stream["skill"])
        assert walk(http, "/m/streams", "streams", limit=5, sort="skill", search=search) == wanted

    check_streams("")
    check_streams("S1")
    ok(http.delete("/v1/models/m/streams/s3"))
    check_streams("")
    http.learn("m", "heir", {"y": 1.5})
    check_streams("")

    newest = http.read("m/anomalies")["anomalies"]
    worst = walk(http, "/m/anomalies", "anomalies", limit=5, sort="score")
    scores = [anomaly["anomaly_score"] for anomaly in worst]
    assert scores == sorted(scores, reverse=True)
    assert worst != newest and sorted(worst, key=newest.index) == newest
    stream = newest[-1]["stream"]
    own = [anomaly for anomaly in newest if anomaly["stream"] == stream]
    assert walk(http, "/m/anomalies", "anomalies", limit=1, stream=stream) == own
    assert walk(http, "/m/anomalies", "anomalies", limit=1, stream="heir") == []
    refused(http.get("/v1/models/m/anomalies?stream=s3"), 404, "no stream 's3'")
