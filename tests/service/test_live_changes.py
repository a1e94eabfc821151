"""Covariates and horizons that change while events are queued."""

from tests.service.harness import ok
from tests.support.series import hours, wave
from tests.workers.harness import training

SPEC = {"targets": ["y"], "horizon": 2, "network": {"hidden_size": 4}}


def rows(start, stop, *covariates):
    return {"time": hours(300)[start:stop], **dict.fromkeys(("y", *covariates), wave(300)[start:stop])}


def test_queued_events_keep_their_columns_and_reads_go_on(http, store):
    ok(http.put("/v1/models/m", json=SPEC))
    with training(store.url, make_engine=None):
        http.learn("m", "s", rows(0, 100))
    ok(http.send_events("m", "s", rows(100, 150)))
    ok(http.patch("/v1/models/m", json={"covariates": ["heat"], "horizon": 5}))
    ok(http.send_events("m", "s", rows(150, 200, "heat")))
    ok(http.patch("/v1/models/m", json={"covariates": ["wind", "heat"]}))
    snapshot = ok(http.post("/v1/models/m/snapshots"))["id"]
    assert list(http.read("m/streams/s/scores")["columns"]) == ["y"]
    assert len(http.read("m/streams/s/forecast")["columns"]["y"]["median"]) == 5

    with training(store.url, make_engine=None):
        http.learn("m", "s", rows(200, 300, "heat", "wind"))
        ok(http.post("/v1/models/m/restore", json={"snapshot": snapshot}), 200)
    actual = {name: column["actual"] for name, column in http.read("m/streams/s/scores")["columns"].items()}
    assert actual == {"y": wave(300), "heat": [None] * 150 + wave(300)[150:], "wind": [None] * 200 + wave(300)[200:]}
    assert http.read("m")["set_aside"] == []
