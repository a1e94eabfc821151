"""A model with several shards is one model to its users."""

import io
import threading

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

from bptt_engine import Learner
from bptt_engine.state.layout import WEIGHTS_FILE
from bptt_engine.state.merging import shared_tensors
from tests.service.harness import ok, refused, serving
from tests.support.processes import wait_until
from tests.support.series import wave
from tests.workers.harness import training
from workers.merger import Merger

NAMES = [f"s{index}" for index in range(7)]
PLANT = {"targets": [], "covariates": ["x"], "outcomes": ["y"], "training": {"learning_rate": 0.01}}


class Actor(Merger):
    """It takes one call at a time, as Ray's actors do."""

    turn = threading.Lock()

    def merge(self, offer):
        with self.turn:
            return super().merge(offer)


@pytest.fixture
def trainers(redis_url, request):
    """Two. Where they are on `two Rays`, each hears of the other's learning only from its commits."""
    merger = None if hasattr(request, "param") else Actor(redis_url)
    with training(redis_url, None, merger=merger), training(redis_url, None, merger=merger):
        yield


def table(**columns):
    """From each column's (streams, steps) values."""
    steps = len(next(iter(columns.values()))[0])
    return {"stream": np.repeat(NAMES, steps).tolist()} | {name: np.ravel(x).tolist() for name, x in columns.items()}


def stored_weights(store, model):
    return [safetensors.numpy.load(files.whole(WEIGHTS_FILE)) for files in store.catalog.open(model).shards]


def have_same_weights(store, model):
    first, *others = map(shared_tensors, stored_weights(store, model))
    return all(np.array_equal(first[name], other[name]) for other in others for name in first if "." in name)


def test_a_frozen_model_answers_alike_with_any_number_of_shards(http, trainers):
    values = np.array([wave(300, seed) for seed in range(len(NAMES))]) + 10 * np.arange(len(NAMES))[:, None]
    values[[1, 2, 5], [280, 270, 290]] += 500
    times = np.tile(np.datetime64("2024-01-01T00") + np.arange(300), (len(NAMES), 1)).astype(str)
    for model, shards in (("one", 1), ("three", 3)):
        ok(http.put(f"/v1/models/{model}", json={"shards": shards, "learning": False, "horizon": 3}))
        http.learn(model, None, table(time=times[:, :200], y=values[:, :200]))
        ok(http.delete(f"/v1/models/{model}/streams/s3"))
        http.learn(model, None, table(time=times[:, 200:], y=values[:, 200:]))

    one, three = http.read("one"), http.read("three")
    for figure in ("streams", "events_processed", "backlog", "oldest_waiting_entry"):
        assert three[figure] == one[figure]
    assert three["skill"] == pytest.approx(one["skill"], abs=0.1)
    for name in NAMES:
        scores = [http.read(f"{model}/streams/{name}/scores")["columns"]["y"] for model in ("one", "three")]
        assert scores[1]["actual"] == scores[0]["actual"]
        assert scores[1]["expected"][1:] == pytest.approx(scores[0]["expected"][1:], rel=1e-3, abs=1e-3)
    listed = [(each["stream"], each["step"]) for each in http.read("three/anomalies")["anomalies"]]
    assert listed == [("s5", 290), ("s1", 280), ("s2", 270)]
    assert [each["step"] for each in http.read("three/anomalies", stream="s1")["anomalies"]] == [280]
    worst_first = [each["skill"] for each in http.read("three/streams", sort="skill")["streams"]]
    assert worst_first == sorted(worst_first) and len(worst_first) == len(NAMES)
    forecasts = pl.read_csv(io.BytesIO(http.get("/v1/models/three/forecasts", params={"format": "csv"}).content))
    for name in NAMES:
        own = http.read(f"three/streams/{name}/forecast")["columns"]["y"]["median"]
        assert forecasts.filter(stream=name)["y"].to_list() == pytest.approx(own)


@pytest.mark.parametrize("trainers", ["two Rays"], indirect=True)
def test_what_one_shard_learns_reaches_the_others_the_snapshot_and_a_restore(http, store, trainers, tmp_path):
    inputs = np.random.default_rng(0).normal(size=(len(NAMES), 1056))
    labels = np.where(np.arange(len(NAMES))[:, None] == 1, np.roll(inputs, 1, axis=1), None)

    def errors_after(first, stop):
        http.learn("m", None, table(x=inputs[:, first:stop], y=labels[:, first:stop]))
        scores = [http.read(f"m/streams/{name}/scores", newest=True, limit=8) for name in NAMES]
        expected = np.array([page["columns"]["y"]["expected"] for page in scores], float)
        return np.abs(expected - inputs[:, stop - 9 : stop - 1]).mean(axis=1)

    ok(http.put("/v1/models/m", json=PLANT | {"shards": 2}))
    errors_after(0, 32)
    untrained = ok(http.post("/v1/models/m/snapshots"))["id"]
    errors_after(32, 1024)
    data = http.get(f"/v1/models/m/snapshots/{ok(http.post('/v1/models/m/snapshots'))['id']}").content
    (tmp_path / "snapshot").write_bytes(data)
    question = {"stream": ["q"] * 4, "x": [0.3, -0.2, 1.0, 0.0]}
    predictions = [
        Learner.load(tmp_path / "snapshot").predict(question)["q"],
        ok(http.post("/v1/models/m/predict", json=question))["streams"]["q"],
    ]
    assert all(each["columns"]["y"]["value"] > 0.7 for each in predictions)

    ok(http.patch("/v1/models/m", json={"learning": False}))
    wait_until(lambda: have_same_weights(store, "m"))
    assert errors_after(1024, 1040).max() < 0.25
    for each in [*predictions, *(http.read(f"m/streams/{name}/forecast") for name in NAMES)]:
        assert None not in each["columns"]["y"]["quantiles"].values()
    ok(http.post("/v1/models/m/restore", json={"snapshot": untrained}), 200)
    assert errors_after(1040, 1056).min() > 0.3


def test_shards_agree_on_categories_that_they_meet_in_different_orders(http, store, trainers):
    words = [f"w{index}" for index in range(20)]
    cycles = np.array([[words[(3 * stream + step) % 20] for step in range(640)] for stream in range(len(NAMES))])
    ok(http.put("/v1/models/m", json={"shards": 3, "network": {"hidden_size": 16}}))
    for first in range(0, 640, 160):
        http.learn("m", None, table(y=cycles[:, first : first + 160]))
    ok(http.patch("/v1/models/m", json={"covariates": ["x"]}))
    http.learn("m", None, table(y=cycles[:, :40], x=np.ones((len(NAMES), 40))))
    wait_until(lambda: have_same_weights(store, "m"))
    for name, cycle in zip(NAMES, cycles, strict=True):
        assert http.read(f"m/streams/{name}/forecast")["columns"]["y"]["next"][0]["value"] == cycle[0]
        assert http.read(f"m/streams/{name}/scores", limit=640)["columns"]["y"]["actual"] == cycle.tolist()


def test_the_labels_that_epochs_are_tested_on_are_counted_over_all_shards(http, trainer):
    signs = np.random.default_rng(0).choice([-1, 1], 200)
    ok(http.put("/v1/models/m", json=PLANT | {"shards": 2, "network": {"hidden_size": 4}}))
    rows = {"stream": list(range(200)), "x": signs.tolist(), "y": np.where(signs > 0, "up", "down").tolist()}
    http.learn("m", None, rows, end_sequence=True, epochs=8)
    assert http.read("m")["metrics"]["y"]["accuracy"] > 0.9


def test_the_limit_on_streams_is_each_shards_and_deleting_leaves_nothing(redis_url, store, trainer):
    with serving(redis_url, max_streams=3) as http:
        ok(http.put("/v1/models/m", json={"shards": 2}))
        refused(http.send_events("m", None, table(y=np.ones((7, 1)))), 413, "limit is 6", "shards")
        http.learn("m", None, {"stream": NAMES[:6], "y": [1.0] * 6})
        ok(http.delete("/v1/models/m"))
    wait_until(lambda: not store.model_keys())
