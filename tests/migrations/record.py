"""Record what a release stores and answers, as `formats/N.msgpack.xz`. Run it once, with that release's Python:

    RELEASE/.venv/bin/python tests/migrations/record.py

It drives the release through its command, HTTP and `Learner` alone. Of Redis it knows only which keys belong to the
running trainers, and where to damage an entry.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import msgspec
import redis

sys.path.append(str(Path(__file__).parents[2]))  # Last, so that `bptt_engine` is the release's.

from bptt_engine import Learner, ModelSpec
from tests.migrations import cases
from tests.migrations.recording import (
    ALL_STEPS,
    Chunk,
    Exchange,
    Recording,
    SavedModel,
    ServedModel,
    library_results,
    served_results,
    stream_path,
)
from tests.monitoring.prometheus import series, write_request
from tests.support.processes import wait_until
from tests.support.service import Service

LIVE_KEYS = {b"bptt:trainers", b"bptt:loads"}
EXPIRY_SECONDS = 20
STORIES = {
    "orders": cases.case(cases.spec(), {name: {"action": cases.actions()} for name in ("s", "gone", "doomed")}),
    "set_aside": cases.numeric(),
    "expiring": cases.numeric(expire_after_seconds=1e10),
}
"""Models to which more happens than events."""


class Recorder:
    def __init__(self, service, client):
        self.http, self.client = service.http, client
        (self.trainer,) = service.find("trainer")
        self.cases = cases.CASES | STORIES
        self.served = {name: ServedModel(truth=case.truth) for name, case in self.cases.items()}
        self.snapshots = {}

    def call(self, method, path, **arguments):
        response = self.http.request(method, f"/v1/models/{path}", **arguments)
        assert response.is_success, response.text
        return response

    def status(self, model):
        return self.call("GET", model).json()

    def post(self, model, chunk, key=None, **options):
        path = stream_path(model, chunk.stream) if chunk.stream else f"/v1/models/{model}"
        headers = {"content-type": "application/json"} | ({"idempotency-key": key} if key else {})
        options["end_sequence"] = chunk.end_sequence
        return self.exchange(Exchange(f"{path}/events", msgspec.json.encode(chunk.columns), headers, options))

    def scrape(self, first, stop):
        """Remote write of a gauge and a counter."""
        moments = [1_700_000_010_000 + 10_000 * row for row in range(first, stop)]
        values, requests = cases.wave(), []
        totals = [round(10 * sum(values[: row + 1]), 1) for row in range(len(values))]
        headers = {"content-type": "application/x-protobuf", "content-encoding": "snappy"}
        for metric, readings in (("gauge", values), ("requests_total", totals)):
            body = write_request(series(metric, list(zip(moments, readings[first:stop], strict=True)), path="/a"))
            requests.append((metric, self.exchange(Exchange("/api/v1/write", body, headers, {}))))
        return requests

    def exchange(self, request):
        request.receipt = request.send(self.http)
        return request

    def drain(self):
        wait_until(lambda: not self.client.exists("bptt:pending"), 300)

    def train(self):
        for model, case in self.cases.items():
            self.call("PUT", model, json=case.spec)
            for number, chunk in enumerate(case.trained):
                request = self.post(model, chunk, f"trained {number}", wait=True, timeout_seconds=300)
            self.served[model].resends.append(request)
        for metric, _ in self.scrape(0, cases.TRAINED):
            self.served[metric] = ServedModel()
        for model in cases.SNAPSHOTS:
            self.snapshots[model] = self.call("GET", f"{model}/snapshots/{self.take_snapshot(model)}").content
        self.call("PUT", "unsettled", json=cases.spec())
        self.call("DELETE", "orders/streams/gone")
        self.drain()

    def take_snapshot(self, model):
        return self.call("POST", f"{model}/snapshots").json()["id"]

    def set_an_entry_aside(self):
        """The entry is unreadable while the trainer tries it, and whole afterwards."""
        self.trainer.suspend()
        self.post("set_aside", self.cases["set_aside"].queued[0])
        (key,) = self.client.keys("bptt:*:bodies")
        ((number, body),) = self.client.hgetall(key).items()
        self.client.hset(key, number, b"damaged")
        self.trainer.resume()
        wait_until(lambda: self.status("set_aside")["set_aside"])
        self.client.hset(key, number, body)

    def stop_inside_an_entry(self):
        """Leaves the trainer suspended."""
        rows = 600
        self.call("PUT", "partly", json=cases.spec(training={"window_steps": 2, "replay": 1}))
        self.served["partly"] = ServedModel()
        self.post("partly", Chunk(None, {"stream": ["a"] * rows + ["b"] * rows, "action": cases.actions(rows) * 2}))
        wait_until(lambda: self.status("partly")["events_processed"], pause=0.001)
        self.trainer.suspend()
        assert self.status("partly")["backlog"], "The trainer was too quick: raise `rows`."

    def queue(self):
        for model, case in self.cases.items():
            for number, chunk in enumerate(case.queued if model != "set_aside" else []):
                self.served[model].resends.append(self.post(model, chunk, f"queued {number}"))
        for metric, request in self.scrape(cases.TRAINED, cases.QUEUED):
            self.served[metric].resends.append(request)
        # Without a key, a timed log knows a resend by its content, and any stream by its offset.
        self.served["log"].resends.append(self.post("log", self.cases["log"].queued[0]))
        self.served["gru"].resends.append(self.post("gru", self.cases["gru"].queued[0], offset=cases.TRAINED))

        self.call(
            "POST", "orders/restore", json={"snapshot": self.take_snapshot("orders")}, params={"timeout_seconds": 0}
        )
        self.call("PATCH", "orders", json={"learning": False, "anomaly_threshold": 0.9})
        self.call("DELETE", "orders/streams/doomed")
        self.served["unsettled"] = ServedModel()
        self.served["untouched"] = ServedModel()
        self.call("PUT", "untouched", json=cases.spec())
        self.post("untouched", cases.events().trained[0])
        self.call("PUT", "expired", json=cases.spec(expire_after_seconds=EXPIRY_SECONDS))
        self.post("expired", Chunk("s", {"y": [1.0, 2.0]}))

    def stored_answers(self, model):
        def read(path):
            return self.http.get(path).raise_for_status().json()

        root = f"/v1/models/{model}"
        paths = [root, f"{root}/streams", f"{root}/anomalies", f"{root}/snapshots"]
        paths += [f"{root}/set-aside/{report['entry']}" for report in read(root)["set_aside"]]
        streams = [stream["name"] for stream in read(f"{root}/streams")["streams"]]
        paths += [f"{stream_path(model, stream)}/scores?limit={ALL_STEPS}" for stream in streams]
        return {path: read(path) for path in paths}

    def go_on(self):
        self.trainer.resume()
        self.drain()
        for model, served in self.served.items():
            served.drained = served_results(self.http, model)
        later = {model: case.later for model, case in self.cases.items()} | {"unsettled": cases.events().trained}
        for model, chunks in later.items():
            self.served[model].later_requests = [self.post(model, chunk, wait=True) for chunk in chunks]
        for metric, request in self.scrape(cases.QUEUED, cases.LATER):
            self.served[metric].later_requests.append(request)
        self.drain()
        for model, served in self.served.items():
            served.later, served.later_status = served_results(self.http, model), self.status(model)


def commands_to_rebuild(client, key):
    """Unlike DUMP, these suit any version of Redis."""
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


def going_on_from(file, streams, later_chunks, truth):
    learner = Learner.load(file)
    stored = library_results(learner, streams)
    for chunk in later_chunks:
        chunk.observe(learner)
    later = library_results(learner, {chunk.stream: None for chunk in later_chunks})
    return SavedModel(file.read_bytes(), learner.spec.model_dump(mode="json"), stored, later_chunks, later, truth)


def save(case, file):
    learner = Learner(ModelSpec.parse(case.spec))
    for chunk in case.trained:
        chunk.observe(learner)
    learner.save(file)
    return going_on_from(file, {chunk.stream: None for chunk in case.trained}, case.queued + case.later, case.truth)


def open_snapshot(case, data, file):
    file.write_bytes(data)
    return going_on_from(file, [], case.queued + case.later, case.truth)


@contextlib.contextmanager
def private_redis(folder):
    socket = folder / "redis.sock"
    command = ["redis-server", "--port", "0", "--unixsocket", socket, "--save", "", "--appendonly", "yes"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            with redis.Redis.from_url(f"unix://{socket}") as client:
                wait_until(client.ping, ignoring=redis.ConnectionError)
                yield f"unix://{socket}", client
        finally:
            server.kill()


def record(folder):
    file = folder / "model.safetensors"
    saved = {name: save(case, file) for name, case in cases.CASES.items()}
    settings = {
        "BPTT_WORKERS": 1,
        "BPTT_LEASE_SECONDS": 600,
        "BPTT_REMOTE_WRITE_SPEC": msgspec.json.encode(cases.spec()).decode(),
    }
    with private_redis(folder) as (url, client), Service(folder, env=settings | {"BPTT_REDIS_URL": url}) as service:
        recorder = Recorder(service, client)
        recorder.train()
        recorder.set_an_entry_aside()
        recorder.stop_inside_an_entry()
        recorder.queue()
        expired_by = time.time() + EXPIRY_SECONDS
        keys = sorted(set(client.keys()) - LIVE_KEYS)
        commands = [command for key in keys for command in commands_to_rebuild(client, key)]
        for model, served in recorder.served.items():
            served.stored = recorder.stored_answers(model)
        recorder.go_on()
        version = int(client.get("bptt:format"))
        service.stop()
    snapshots = {name: open_snapshot(cases.CASES[name], data, file) for name, data in recorder.snapshots.items()}
    Recording(commands, recorder.served, saved, snapshots, expired_by).write(version)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="bptt-record-") as scratch:
        record(Path(scratch))
