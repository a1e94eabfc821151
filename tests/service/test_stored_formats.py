"""What a release has stored opens in every later one.

`formats/N.msgpack.xz` holds a small Redis of format N, a snapshot, and what the service answered then. A change that
breaks this test needs a new `FORMAT_VERSION` and code that still reads the old. To add the new format's file:

    BPTT_TEST_RECORD_FORMAT=1 pytest tests/service/test_stored_formats.py
"""

import lzma
import os
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
import pytest

from bptt_engine import Learner
from bptt_engine.state.storage import FORMAT_VERSION
from tests.service.harness import ok
from tests.support.series import hours, wave
from tests.workers.harness import training

FOLDER = Path(__file__).parent / "formats"
SMALL = {"horizon": 4, "network": {"hidden_size": 4}}
KEY = {"idempotency-key": "queued"}


def rows(model, start, stop):
    values = wave(200) if model == "series" else ["open", "read", "read", "close"] * 50
    return {"time": hours(200)[start:stop], "y": values[start:stop]}


def answers(http):
    return {
        "series": http.read("series/streams/s/scores")["columns"]["y"],
        "log": http.read("log/streams/s/scores")["columns"]["y"],
        "forecast": http.read("series/streams/s/forecast"),
    }


def commands_to_rebuild(client, key):
    match client.type(key):
        case b"string":
            return [["SET", key, client.get(key)]]
        case b"hash":
            return [["HSET", key, *chain(*client.hgetall(key).items())]]
        case b"set":
            return [["SADD", key, *client.smembers(key)]]
        case b"zset":
            return [["ZADD", key, score, name] for name, score in client.zrange(key, 0, -1, withscores=True)]
        case b"stream":
            return [["XADD", key, number, *chain(*fields.items())] for number, fields in client.xrange(key)]
    return [["RPUSH", key, *client.lrange(key, 0, -1)]]


def record(http, store):
    """Two trained models, each with events still queued."""
    with training(store.url, make_learner=None, lease_seconds=4):
        for model in ("series", "log"):
            ok(http.put(f"/v1/models/{model}", json=SMALL))
            http.learn(model, "s", rows(model, 0, 150))
    snapshot = ok(http.post("/v1/models/series/snapshots"))["id"]
    for model in ("series", "log"):
        ok(http.send_events(model, "s", rows(model, 150, 180), KEY))
    keys = sorted({*store.model_keys(), b"bptt:format"})
    stored = {
        "commands": [command for key in keys for command in commands_to_rebuild(store.client, key)],
        "snapshot": http.get(f"/v1/models/series/snapshots/{snapshot}").content,
        "answers": answers(http),
    }
    with training(store.url, make_learner=None, lease_seconds=4):
        http.learn("series", "s", rows("series", 180, 200))
    stored["later_median"] = http.read("series/streams/s/forecast")["columns"]["y"]["median"]
    store.client.flushall()
    return lzma.compress(msgspec.msgpack.encode(stored))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_data_opens_and_training_goes_on(http, store, tmp_path, version):
    file = FOLDER / f"{version}.msgpack.xz"
    if version == FORMAT_VERSION and os.environ.get("BPTT_TEST_RECORD_FORMAT"):
        file.write_bytes(record(http, store))
    stored = msgspec.msgpack.decode(lzma.decompress(file.read_bytes()))
    for command in stored["commands"]:
        store.client.execute_command(*command)

    found, then = answers(http), stored["answers"]
    assert found["log"] == then["log"] and found["forecast"]["time"] == then["forecast"]["time"]
    for part in ("actual", "expected"):
        np.testing.assert_allclose(found["series"][part][1:], then["series"][part][1:], rtol=1e-5)
    median = found["forecast"]["columns"]["y"]["median"]
    np.testing.assert_allclose(median, then["forecast"]["columns"]["y"]["median"], rtol=1e-4)

    with training(store.url, make_learner=None, lease_seconds=4):
        for model in ("series", "log"):
            assert ok(http.send_events(model, "s", rows(model, 150, 180), KEY))["next_offset"] == 180
            assert http.learn(model, "s", rows(model, 180, 200))["next_offset"] == 200
            assert http.read(model)["events_processed"] == 200
    assert http.read("log/streams/s/scores")["columns"]["y"]["actual"] == rows("log", 0, 200)["y"]
    # Later versions may learn a little differently, but not from misread state.
    median = http.read("series/streams/s/forecast")["columns"]["y"]["median"]
    np.testing.assert_allclose(median, stored["later_median"], atol=0.05)

    (tmp_path / "snapshot").write_bytes(stored["snapshot"])
    learner = Learner.load(tmp_path / "snapshot")
    learner.observe("s", rows("series", 0, 200))
    np.testing.assert_allclose(learner.forecast("s")["columns"]["y"]["median"], median, atol=0.5)
