"""What a release has stored opens in every later one.

`formats/` has a file for each released format, made by `record.py` with that release. A change that breaks these tests
needs a new `FORMAT_VERSION` and a migration. The tests of a format share one Redis, and each keeps to its own model.
"""

import time
from functools import cache
from typing import NamedTuple
from unittest import mock

import pytest
import redis

from bptt_engine import Learner
from bptt_engine.migrations.format_1 import teaching
from tests.migrations.comparing import assert_holds, assert_went_on_alike, without
from tests.migrations.recording import ALL_STEPS, Recording, library_results, served_results, stream_path
from tests.service.harness import Http, ok, serving
from tests.support.processes import wait_until
from tests.workers.harness import training

pytestmark = pytest.mark.usefixtures("rare_audits")

RELEASED_FORMATS = [1]
ESTIMATES = ("status", "skill", "coverage", "error_by_horizon", "loss", "hidden_norm", "seasons", "trainer", "bytes")
"""Fields of a status that describe the forecaster, the trainer or the format, and not what a user has stored."""
COUNTS = ("spec", "streams", "events_accepted", "events_processed", "backlog", "set_aside")
ONLY_SERVED = ["idle", "untimed", "two_targets", "sum", "short_history"]
ONLY_SERVED += ["numeric_sequences", "numeric_gru_sgd", "numeric_reservoir", "numeric_full"]
"""A forecaster's migration is costly, and these differ only in files that the service and the library share."""

recording = cache(Recording.read)


def each(part, but=()):
    names = [
        (version, name) for version in RELEASED_FORMATS for name in getattr(recording(version), part) if name not in but
    ]
    return pytest.mark.parametrize(("version", "model"), names, scope="module")


class Upgraded(NamedTuple):
    http: Http
    stored: dict
    """By path, the responses from after the migration, but before any queued event was processed."""


@pytest.fixture(scope="module", autouse=True)
def short_lessons():
    """Only the chaotic model has learned more than pretraining and its history give, so it alone is taught in full."""
    lesson = teaching.Lesson

    class Shortened(lesson):
        def __init__(self, spec, *arguments, **options):
            super().__init__(spec, *arguments, **options)
            self.rounds = iter(range(teaching.MOST_ROUNDS if spec.seasons == [] else 1))

        def go_on(self):
            return next(self.rounds, None) is not None and super().go_on()

    with mock.patch.object(teaching, "Lesson", Shortened):
        yield


def no_engine(spec, storage):
    raise OSError("This trainer only migrates.")


@pytest.fixture(scope="module")
def upgraded(version, redis_socket):
    url, recorded = f"unix://{redis_socket}", recording(version)
    with redis.Redis.from_url(url) as client, client.pipeline(transaction=False) as pipeline:
        pipeline.config_set("maxmemory", 0).flushall()
        for command in recorded.redis_commands:
            pipeline.execute_command(*command)
        pipeline.execute()
    with serving(url) as http:
        with training(url, make_engine=no_engine):
            stored = {path: http.get(path) for served in recorded.served.values() for path in served.stored}
        with training(url, make_engine=None):
            yield Upgraded(http, stored)


def drained(http, model):
    """The model's results, once a trainer has caught up with it."""
    for stream in http.read(f"{model}/streams")["streams"]:
        forecast = f"{stream_path(model, stream['name'])}/forecast"
        wait_until(lambda path=forecast: http.get(path).is_success and not http.read(model)["backlog"], 200, pause=0.01)
    return served_results(http, model)


@each("served")
def test_a_served_model_answers_as_it_did(upgraded, version, model):
    for path, answer in recording(version).served[model].stored.items():
        found = ok(upgraded.stored[path])
        if "updates" in answer:  # A new forecaster learns the history again.
            assert found["updates"] >= answer["updates"], path
        assert_holds(found, without(answer, *ESTIMATES, "updates"), path)


@each("served")
def test_a_served_model_goes_on(upgraded, version, model):
    http, then = upgraded.http, recording(version).served[model]
    spec = then.later_status["spec"]
    stored_scores = {
        stream: then.stored.get(f"{stream_path(model, stream)}/scores?limit={ALL_STEPS}", {"step": []})
        for stream in then.drained.scores
    }
    assert_went_on_alike(spec, drained(http, model), then.drained, stored_scores, {})

    for request in [*then.resends, *then.later_requests]:
        if receipt := request.send(http):  # Remote write has none.
            receipt["late"] += receipt.get("dropped", 0)  # Format 1's release counted both as late.
        assert_holds(receipt, request.receipt, request.path)
    assert_went_on_alike(spec, drained(http, model), then.later, stored_scores, then.truth)
    # How many of a deleted stream's queued events are processed first depends on the trainer's pace.
    counts = [field for field in COUNTS if (model, field) != ("orders", "events_processed")]
    assert_holds(http.read(model), {field: then.later_status[field] for field in counts})


@pytest.mark.parametrize("version", RELEASED_FORMATS, scope="module")
def test_streams_expire_by_the_time_of_their_last_event(upgraded, version):
    if time.time() < recording(version).expired_by:
        pytest.skip("this machine's clock is behind the recording's")
    wait_until(lambda: upgraded.http.read("expired")["streams"] == 0)
    assert upgraded.http.read("expiring")["streams"] == 1


@each("snapshots")
def test_a_kept_snapshot_restores_into_a_new_model(upgraded, version, model):
    http, then, copy = upgraded.http, recording(version).snapshots[model], f"copy_of_{model}"
    (kept,) = http.read(f"{model}/snapshots")["snapshots"]
    file = http.get(f"/v1/models/{model}/snapshots/{kept['id']}").content
    ok(http.post(f"/v1/models/{copy}/restore", content=file, headers={"content-type": "application/octet-stream"}), 200)
    for chunk in then.later_chunks:
        http.learn(copy, chunk.stream, chunk.columns, end_sequence=chunk.end_sequence)
    assert_went_on_alike(then.spec, served_results(http, copy), then.later, {}, then.truth)


def assert_file_goes_on(then, folder):
    (folder / "model").write_bytes(then.file)
    learner = Learner.load(folder / "model")
    assert_holds(learner.spec.model_dump(mode="json"), then.spec)
    found = library_results(learner, then.stored.scores)
    assert_holds(found.scores, then.stored.scores)
    assert_went_on_alike(then.spec, found, then.stored, then.stored.scores, {})
    for stream, forecast in found.forecasts.items():
        assert None not in [forecast["columns"][name]["value"] for name in then.spec["outcomes"]], stream

    for chunk in then.later_chunks:
        chunk.observe(learner)
    found = library_results(learner, then.later.scores)
    assert_went_on_alike(then.spec, found, then.later, then.stored.scores, then.truth)


@each("saved", but=ONLY_SERVED)
def test_a_saved_learner_goes_on(tmp_path, version, model):
    assert_file_goes_on(recording(version).saved[model], tmp_path)


@each("snapshots")
def test_a_downloaded_snapshot_opens_in_the_library(tmp_path, version, model):
    assert_file_goes_on(recording(version).snapshots[model], tmp_path)
