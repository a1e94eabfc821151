"""The promises, results and snapshots, with the real learner."""

import numpy as np
import pytest

from bptt_engine import Learner
from tests.service.harness import ok, refused, serving
from tests.support.series import hours, wave
from tests.workers.harness import training

SMALL = {"horizon": 4, "network": {"hidden_size": 16}}
FILE = {"content-type": "application/octet-stream"}


def answers(http, model):
    scores, forecast = http.read(f"{model}/streams/s/scores"), http.read(f"{model}/streams/s/forecast")
    return np.array(scores["columns"]["y"]["expected"][1:] + forecast["columns"]["y"]["median"], float)


def test_chunks_resends_reads_and_restarts_do_not_matter(http, store):
    values, times = wave(400), hours(400)
    edges = [0, 1, 2, 9, 40, 41, 100, 170, 171, 260, 333, 400]
    for part in range(0, len(edges) - 1, 4):
        with training(store.url, make_engine=None):
            for start, stop in zip(edges[part : part + 4], edges[part + 1 :], strict=False):
                chunk = {"time": times[start:stop], "y": values[start:stop]}
                ok(http.send_events("rough", "s", chunk, offset=start))
                assert http.learn("rough", "s", chunk, offset=start)["duplicates"] == stop - start
                answers(http, "rough")
            if not part:
                http.learn("calm", "s", {"time": times, "y": values})
    assert http.read("rough")["events_processed"] == 400 and http.read("rough")["updates"] > 0
    np.testing.assert_allclose(answers(http, "rough"), answers(http, "calm"), atol=1e-3)


def test_epochs_run_before_a_waiting_request_is_answered_and_a_prediction_changes_nothing(http, store):
    x = np.random.default_rng(0).normal(size=(64, 5))
    rows = {"stream": np.arange(64).repeat(5).tolist(), "x": x.ravel().tolist(), "y": x.cumsum(1).ravel().tolist()}
    ok(http.put("/v1/models/m", json={"targets": [], "covariates": ["x"], "outcomes": ["y"]}), 201)
    refused(http.post("/v1/models/m/predict", json=rows), 409, "no weights")
    refused(http.post("/v1/models/m/events?epochs=2", json=rows), 422, "end_sequence")
    with training(store.url, make_engine=None):
        for _ in range(2):
            path = "/v1/models/m/events?end_sequence=true&epochs=40&wait=true"
            ok(http.post(path, json=rows, headers={"idempotency-key": "once"}), 200)
    status, before = http.read("m"), store.contents()
    assert status["events_processed"] == status["steps_trained"] == 320 and status["skill"] > 0.7
    assert status["newest_entry"] == 2 and status["metrics"]["y"]["mae"] < 0.4

    predicted = http.post("/v1/models/m/predict", json={"stream": ["a", "a", "b"], "x": [1, 1, -1]}).json()["streams"]
    assert [predicted[name]["columns"]["y"]["value"] for name in "ab"] == pytest.approx([2, -1], abs=0.4)
    assert len(predicted["a"]["hidden"]) == 64 and store.contents() == before
    refused(http.post("/v1/models/m/predict", json={"stream": ["a"], "x": ["much"]}), 422, "much")


def test_turning_learning_off_ends_the_epochs_and_a_deleted_stream_drops_out(http, store):
    for model in ("stopped", "emptied"):
        ok(http.put(f"/v1/models/{model}", json={"targets": [], "covariates": ["x"], "outcomes": ["y"]}), 201)
        path = f"/v1/models/{model}/streams/s/events?end_sequence=true&epochs=1000"
        ok(http.post(path, json={"x": [1, 2], "y": [3, 4]}))
    ok(http.patch("/v1/models/stopped", json={"learning": False}))
    ok(http.delete("/v1/models/emptied/streams/s"))
    with training(store.url, make_engine=None):
        for model in ("stopped", "emptied"):
            http.learn(model, "other", {"x": [1]})
            assert http.read(model)["updates"] < 100


def test_later_values_do_not_change_earlier_forecasts(http, trainer):
    for model, future in (("a", wave(100)), ("b", [50.0] * 100)):
        http.learn(model, "s", {"y": wave(300) + future})
    np.testing.assert_allclose(answers(http, "a")[:300], answers(http, "b")[:300], atol=1e-5)


def test_reading_writes_nothing(http, store):
    with training(store.url, make_engine=None):
        http.learn("m", "s", {"y": wave(200)})
    before = store.contents()
    for path in ("", "/gradients", "/anomalies", "/snapshots", "/streams", "/streams/s", "/streams/s/forecast"):
        http.read(f"m{path}")
    assert http.read("m/streams/s/scores", limit=3, newest=True)["step"] == [197, 198, 199]
    assert store.contents() == before


def test_anomalies_name_their_stream_and_go_with_it(http, store, trainer):
    values = wave(900)
    values[850] += 30
    http.learn("m", None, {"stream": ["calm"] * 900 + ["a/b"] * 900, "y": wave(900, 1) + values})
    listed = http.read("m/anomalies")["anomalies"]
    assert ("a/b", 850) in [(anomaly["stream"], anomaly["step"]) for anomaly in listed]
    ok(http.delete("/v1/models/m/streams/a%2Fb"))
    store.drain()
    http.learn("m", "heir", {"y": 1.5})
    assert {anomaly["stream"] for anomaly in http.read("m/anomalies")["anomalies"]} <= {"calm"}
    assert http.read("m/streams/heir/scores")["columns"]["y"]["actual"] == [1.5]
    ok(http.delete("/v1/models/m"))
    assert store.model_keys() == set()


def test_a_streams_stored_size_levels_off(http, store, trainer):
    ok(http.put("/v1/models/m", json={**SMALL, "history_steps": 500, "training": {"replay": 0, "window_steps": 256}}))
    sizes = []
    for _ in range(3):
        http.learn("m", "s", {"y": wave(4096)})
        sizes.append(sum(map(store.client.strlen, store.client.keys("*:file:*"))))
    assert sizes[-1] < 1.02 * sizes[1]


def test_snapshots_are_saved_moved_and_restored_while_events_arrive(http, store, trainer, tmp_path):
    def save(model):
        saved = ok(http.post(f"/v1/models/{model}/snapshots"), 201)
        return saved["id"], http.get(f"/v1/models/{model}/snapshots/{saved['id']}").content

    ok(http.put("/v1/models/m", json=SMALL))
    refused(http.post("/v1/models/m/snapshots"), 409, "no weights")
    http.learn("m", "s", {"y": wave(300)})
    first, data = save("m")
    (tmp_path / "saved").write_bytes(data)
    assert Learner.load(tmp_path / "saved").spec.horizon == 4

    ok(http.post("/v1/models/copy/restore", content=data, headers=FILE), 200)
    assert http.read("copy")["spec"] == http.read("m")["spec"]
    ok(http.send_events("m", "s", {"y": wave(500, 1)}))
    ok(http.post("/v1/models/m/restore", json={"snapshot": first}, params={"timeout_seconds": 0}))
    ok(http.patch("/v1/models/m", json={"learning": False}))
    assert http.learn("m", "s", {"y": wave(100)})["next_offset"] == 900
    ok(http.patch("/v1/models/copy", json={"learning": False}))
    for model in ("m", "copy"):
        http.learn(model, "new", {"y": wave(60, 2)})
    rolled_back, copied = (http.read(f"{model}/streams/new/forecast")["columns"]["y"] for model in ("m", "copy"))
    assert rolled_back["median"] == pytest.approx(copied["median"], abs=1e-4)

    second, _ = save("m")
    assert [snapshot["id"] for snapshot in http.read("m/snapshots")["snapshots"]] == [first, second]
    with serving(store.url, max_snapshots=2) as strict:
        refused(strict.post("/v1/models/m/snapshots"), 413, "BPTT_MAX_SNAPSHOTS")
    ok(http.delete(f"/v1/models/m/snapshots/{first}"), 204)
    refused(http.post("/v1/models/m/restore", json={"snapshot": first}), 404, first)
    refused(http.post("/v1/models/m/restore", content=data[:-1], headers=FILE), 422, "damaged")
    refused(http.post("/v1/models/m/restore", content=data[:5000]), 422, "octet-stream")
    http.learn("other", "s", {"y": 1.5})
    refused(http.post("/v1/models/other/restore", content=data, headers=FILE), 422, "network")
    for model in ("m", "copy", "other"):
        ok(http.delete(f"/v1/models/{model}"))
    assert store.model_keys() == set()


def test_a_restore_keeps_what_was_asked_of_a_new_model(http, trainer):
    ok(http.put("/v1/models/m", json=SMALL))
    http.learn("m", "s", {"y": wave(100)})
    saved = ok(http.post("/v1/models/m/snapshots"), 201)["id"]
    data = http.get(f"/v1/models/m/snapshots/{saved}").content

    ok(http.put("/v1/models/asked", json={"horizon": 24, "quantiles": [0.2, 0.8]}))
    spec = ok(http.post("/v1/models/asked/restore", content=data, headers=FILE), 200)["spec"]
    assert spec == http.read("m")["spec"] | {"horizon": 24, "quantiles": [0.2, 0.8]}
    ok(http.put("/v1/models/larger", json={"network": {"hidden_size": 128}}))
    refused(http.post("/v1/models/larger/restore", content=data, headers=FILE), 422, "hidden_size")
    assert http.read("larger")["spec"]["network"]["hidden_size"] == 128
