import io
import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest.mock import ANY

import httpx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_client import AccessError, BpttError, Client, ConflictError, DataError, NotFoundError, UnavailableError
from bptt_client._bodies import Table
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import read_events
from tests.support.processes import free_port
from tests.support.series import assert_twins, wave

TIMES = [datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=hour) for hour in range(40)]
VALUES = [None if step == 20 else step + 0.5 for step in range(40)]
FLOATS = np.array(VALUES, dtype=float)
NAIVE = pd.DatetimeIndex(TIMES).tz_localize(None)
SHAPES = {
    "columns": {"time": TIMES, "y": VALUES},
    "columns with NaN": {"time": [time.isoformat() for time in TIMES], "y": FLOATS.tolist()},
    "arrays": {"time": NAIVE.to_numpy(), "y": FLOATS.astype(np.float32)},
    "arrays in hours": {"time": NAIVE.to_numpy().astype("datetime64[h]"), "y": FLOATS},
    "arrays and a scalar": {"time": pd.Series(TIMES), "y": FLOATS, "stream": "s"},
    "rows": [{"time": time, "y": value} for time, value in zip(TIMES, FLOATS, strict=True)],
    "pandas": pd.DataFrame({"time": TIMES, "y": FLOATS}, index=range(100, 140)),
    "pandas, local times": pd.DataFrame({"y": FLOATS}, index=pd.DatetimeIndex(TIMES).tz_convert("Asia/Tokyo")),
    "pandas, periods": pd.Series(VALUES, NAIVE.to_period("h"), dtype="Float64", name="y"),
    "pandas, times as text": pd.Series(FLOATS, [time.isoformat() for time in TIMES], name="y"),
    "pandas, times twice": pd.DataFrame({"time": TIMES, "y": FLOATS}).set_index("time", drop=False),
    "pandas, mixed cells": pd.DataFrame({"time": TIMES, "y": ["0.5", *VALUES[1:]]}),
    "polars": pl.DataFrame({"time": TIMES, "y": VALUES}),
    "polars, lazy": pl.LazyFrame({"time": TIMES, "y": VALUES}),
    "arrow": pa.table({"time": TIMES, "y": VALUES}),
}


@pytest.fixture
def pauses(monkeypatch):
    """Those that the client takes. They pass at once, and only its own clock moves."""
    taken = []
    monkeypatch.setattr("bptt_client._client.time", SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken)))
    return taken


class Unreliable(httpx.HTTPTransport):
    """Loses every other answer, after the service has acted."""

    calls = 0

    def handle_request(self, request):
        response = super().handle_request(request)
        self.calls += 1
        if self.calls % 2:
            response.close()
            raise httpx.ReadError("lost")
        return response


def answering(*responses, **options):
    requests, queue = [], list(responses)

    def answer(request):
        requests.append(request)
        return queue.pop(0) if len(queue) > 1 else queue[0]

    return Client(transport=httpx.MockTransport(answer), **options), requests


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_data_arrives_as_the_same_events(client, model, shape):
    assert client.send(model, "s", SHAPES[shape], wait=True).accepted == 40
    scores = client.scores(model, "s").to_columns()
    assert (scores["time"], scores["y"]) == (TIMES, VALUES)
    in_process = read_events(SHAPES[shape], ModelSpec(), stream="s")
    assert in_process.spec.model_dump(mode="json") == client.status(model)["spec"] | {"time_format": ANY}
    assert in_process.column("y").to_list() == VALUES


def test_results_become_frames(client, model):
    client.create(model, horizon=3, quantiles=[0.1, 0.9], targets=["y", "state"], categorical=["state"])
    client.send(model, "s", {"time": TIMES, "y": VALUES, "state": ["on", "off"] * 20}, wait=True)
    forecast = client.forecast(model, "s")
    frame = forecast.to_pandas()
    assert list(frame.columns[:7]) == ["step", "time", "y", "y_q0.1", "y_q0.9", "state", "state_probability"]
    assert list(frame.columns[7:]) == ["y_mean", "y_total", "y_total_q0.1", "y_total_q0.9"]
    assert frame["y_total"].tolist() == pytest.approx([frame["y_mean"].sum()] * len(frame))
    assert list(frame["time"]) == [TIMES[-1] + timedelta(hours=ahead) for ahead in (1, 2, 3)]
    assert forecast.to_polars()["y"].to_list() == forecast["columns"]["y"]["median"]
    assert client.scores(model, "s", from_step=19, limit=2).to_polars()["y"].to_list() == [19.5, None]


def test_parts_and_lost_answers_end_where_one_request_does(service, client, model):
    values = np.array(wave(900))
    for name in (model, f"{model} twin"):
        client.create(name, training={"replay": 1})
    with Client(service.url, part_bytes=2000, transport=Unreliable()) as unlucky:
        receipt = unlucky.send(model, "s", {"y": values}, wait=True)
    assert (receipt.accepted, receipt.next_offset) == (900, 900)
    client.send(f"{model} twin", "s", {"y": values}, wait=True)
    assert_twins(client, model, f"{model} twin")


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("times", [TIMES, [int(time.timestamp()) for time in TIMES]], ids=["datetimes", "epochs"])
def test_a_split_frame_arrives_in_time_order(service, model, library, times):
    with Client(service.url, part_bytes=600) as client:
        receipt = client.send(model, "s", library.DataFrame({"time": times[::-1], "y": FLOATS[::-1]}), wait=True)
        assert (receipt.accepted, receipt.late) == (40, 0)
        assert client.scores(model, "s").to_columns()["y"] == VALUES


def test_text_times_that_a_split_would_disorder_are_refused(service, model):
    texts = [time.isoformat() for time in TIMES]
    with Client(service.url, part_bytes=600) as client:
        with pytest.raises(DataError, match="Sort them"):
            client.send(model, "s", {"time": texts[::-1], "y": VALUES})
        with pytest.raises(NotFoundError):
            client.status(model)
        assert client.send(model, "s", {"time": texts, "y": VALUES}).accepted == 40


@pytest.mark.parametrize("name", ["a/b", "..", ".", "a?b=c#d", "50%", "%2F", "naïve 名前", "a/../../events"])
def test_names_stay_text(client, name):
    client.send(name, name, {"y": 1.5}, wait=True)
    assert [stream["name"] for stream in client.streams(name)] == [name]
    client.delete(name, name)
    assert client.status(name)["name"] == name and client.status(name)["streams"] == 0
    client.delete(name)


def test_refusals_have_types_and_the_services_words(client, model):
    client.send(model, "s", {"y": [1.0, 2.0]})
    with pytest.raises(DataError, match="broken"):
        client.send(model, "s", pd.DataFrame({"y": [1.0, "broken"]}))
    with pytest.raises(DataError, match="one length"):
        client.send(model, "s", {"y": [1.0, 2.0], "z": [1.0]})
    with pytest.raises(ConflictError, match="offset 2"):
        client.send(model, "s", {"y": [1.0]}, offset=5)
    with pytest.raises(NotFoundError):
        client.forecast(model, "other")
    assert client.status(model)["events_accepted"] == 2


def test_models_can_be_changed_saved_and_rolled_back(client, model):
    client.send(model, "s", {"y": wave(200)}, wait=True)
    saved = client.snapshot(model)
    assert client.snapshots(model) == [saved]
    client.update(model, learning=False)
    assert client.status(model)["spec"]["learning"] is False
    client.restore(model, saved["id"])
    client.restore(f"{model} copy", client.download(model, saved["id"]))
    assert client.status(f"{model} copy")["spec"]["targets"] == ["y"]
    assert client.gradients(model)["norm"] > 0
    client.delete_snapshot(model, saved["id"])
    assert client.snapshots(model) == []


def test_a_busy_service_is_asked_again_when_it_says(pauses):
    busy = httpx.Response(429, headers={"retry-after": "7"}, json={"detail": "full"})
    client, requests = answering(busy, busy, httpx.Response(202, json={"accepted": 1}), token="secret")
    assert client.send("m", "s", {"y": 1}).accepted == 1
    assert [int(pause) for pause in pauses] == [7, 7]
    assert len({request.headers["idempotency-key"] for request in requests}) == 1
    assert requests[0].headers["authorization"] == "Bearer secret"


def test_waiting_is_not_ended_by_the_progress_of_later_senders(pauses):
    steps = [(10, 0, 2, 1), (500, 400, 9, 1), (600, 450, 12, 2), (700, 500, 15, 3), (700, 700, 15, None)]
    fields = ("events_accepted", "events_processed", "newest_entry", "oldest_waiting_entry")
    client, _ = answering(*(httpx.Response(200, json=dict(zip(fields, step, strict=True))) for step in steps))
    assert client.wait("m")["oldest_waiting_entry"] == 3


def test_waiting_ends_when_the_queue_is_through(client, model):
    client.create(model, learning=False)
    for stream in "ab":
        client.send(model, stream, {"y": wave(1000)})
    status = client.wait(model)
    assert (status["events_processed"], status["newest_entry"], status["oldest_waiting_entry"]) == (2000, 2, None)


def test_a_full_queue_can_be_outwaited(pauses):
    full = httpx.Response(429, headers={"retry-after": "100"}, json={"detail": "full"})
    answers = [*[full] * 9, httpx.Response(202, json={"accepted": 1})]
    assert answering(*answers, outwait_backlog=True)[0].send("m", "s", {"y": 1}).accepted == 1
    with pytest.raises(UnavailableError):
        answering(*answers)[0].send("m", "s", {"y": 1})


def test_a_restore_behind_a_backlog_is_waited_for_and_its_failure_is_raised():
    def status(code, oldest, *set_aside):
        return httpx.Response(code, json={"newest_entry": 3, "oldest_waiting_entry": oldest, "set_aside": set_aside})

    earlier, own = ({"entry": entry, "kind": "restore", "events": 0, "error": f"bad {entry}"} for entry in (1, 3))
    client, requests = answering(status(202, 2, earlier), status(200, 3, earlier), status(200, None, earlier))
    client.restore("m", "newest")
    assert [request.method for request in requests] == ["POST", "GET", "GET"]
    with pytest.raises(ConflictError, match="bad 3"):
        answering(status(202, 2, earlier), status(200, None, earlier, own))[0].restore("m", "newest")


@pytest.mark.parametrize("url", ["http://127.0.0.1/some/path", "http://127.0.0.1/some/path/"])
def test_a_proxy_keeps_its_path_and_its_refusal_is_explained(url):
    client, requests = answering(httpx.Response(413, html="<h1>Too large"), url=url)
    with pytest.raises(DataError, match="client_max_body_size"):
        client.send("m", "a/b", {"y": 1})
    assert requests[0].url.raw_path.startswith(b"/some/path/v1/models/m/streams/a%2Fb/events?")


def test_the_client_gives_up_with_the_cause():
    with pytest.raises(UnavailableError, match="full"):
        answering(httpx.Response(503, json={"detail": "full"}), retry_seconds=0.1)[0].models()
    with pytest.raises(AccessError):
        answering(httpx.Response(401, json={"detail": "no token"}))[0].models()
    with pytest.raises(BpttError, match="Check the URL"):
        answering(httpx.Response(200, html="<p>Another site"))[0].send("m", "s", {"y": 1})
    with pytest.raises(UnavailableError, match="bptt serve"):
        Client(f"127.0.0.1:{free_port()}", retry_seconds=0).models()


@settings(max_examples=40)
@given(
    cells=st.lists(st.text('a"\\é名\n', max_size=40) | st.floats(allow_nan=False, allow_infinity=False)),
    limit=st.integers(1, 400),
)
def test_parts_fit_the_limit_and_hold_every_row_once(cells, limit):
    bodies = list(Table({"y": cells}).bodies(limit))
    assert [cell for body in bodies for cell in json.loads(body.content)["y"]] == cells
    assert all(len(body.content) <= limit or body.stop - body.start <= 1 for body in bodies)


def test_a_table_that_breaks_off_is_fetched_again_whole():
    def broken():
        yield b"a longer first try"
        raise httpx.ReadError("cut")

    answers, file = iter([broken(), b"whole"]), io.BytesIO(b"kept,")
    file.seek(0, io.SEEK_END)
    with Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=next(answers)))) as client:
        client.write_forecasts("m", file)
    assert file.getvalue() == b"kept,whole"


def test_settings_and_keys_may_be_what_callers_hold(client, model):
    spec = client.create(model, targets=pd.Index(["y"]), horizon=np.int64(3), quantiles=np.array([0.1, 0.9]))["spec"]
    assert (spec["targets"], spec["horizon"], spec["quantiles"]) == (["y"], 3, [0.1, 0.9])
    for key in [0, 0, "café", "café"]:
        client.send(model, "7", {"y": 1}, idempotency_key=key)
    assert client.status(model)["events_accepted"] == 2
    assert client.delete_streams(model, np.array(["7"])) == 1
