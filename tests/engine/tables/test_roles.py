import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from bptt_engine.errors import DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import read_events
from bptt_engine.tables.formats import read_file
from bptt_engine.tables.ordering import sorted_for_upload
from bptt_engine.timeline.grid import format_times
from tests.engine.tables.reading import cells, moments, read, times

HOURS = format_times(moments("2024-01-01", 24))


@pytest.mark.parametrize("save", [lambda frame: frame.to_csv().encode(), pd.DataFrame.to_parquet])
def test_the_index_of_a_sorted_frame_is_no_target(save):
    frame = pd.DataFrame({"time": HOURS[::2] + HOURS[1::2], "y": 1.5}).sort_values("time")
    assert read_events(read_file(io.BytesIO(save(frame))), ModelSpec(), stream="s").spec.targets == ["y"]


def test_only_measurements_become_targets():
    body = {"No": list(range(1, 25)), "time": HOURS, "hour": list(range(24)), "weekday": 0, "sensor_id": 7}
    body |= {"code": "007", "weather": "clear", "holiday": True, "tags": {"a": 1}, "HR": 72, "T": 20.5}
    reading = read(body)
    assert reading.spec.settled and reading.spec.targets == ["HR", "T"]
    assert json.loads(json.dumps(reading.description))["columns"] == {
        "No": "ignored (row numbers)",
        "time": "time",
        "hour": "ignored (calendar)",
        "weekday": "ignored (calendar)",
        "sensor_id": "ignored (an id)",
        "code": "ignored (text)",
        "weather": "ignored (text)",
        "holiday": "ignored (true or false)",
        "tags": "ignored (nested)",
        "HR": "target",
        "T": "target",
    }


@pytest.mark.parametrize(
    ("body", "targets"),
    [
        ({"y": list(range(50))}, ["y"]),
        ({"a": [1, 2, 3], "b": [4, 5, 6]}, ["a", "b"]),
        ({"y": [1.7e9, 1.7e9 + 3]}, ["y"]),
        ({"t": [0, 0.1, 0.2], "y": [3, 1, 2]}, ["y"]),
        ({"a": 1.5, "b": None}, ["a", "b"]),
        ({"y": [1.7e9 + 4099 * n + n % 3 for n in range(20)], "z": 1}, ["y", "z"]),
        ({"built": 1999, "doors": [1, 2] * 10, "y": 1}, ["built", "doors", "y"]),
        ({"y": 1.5, "swap": "USD10Y", "address": "1 Main Street 2000"}, ["y"]),
        ({"y": 1.5, "age": ["<18", ">65"]}, ["y"]),
        ({"Time (ms)": [1800, 1900, 2000], "y": 1.5}, ["y"]),
        ({"y": 1.5, "version": "1.2.10"}, ["y"]),
        ({"y": [1_500_000_000 + 1000 * n for n in range(20)], "z": 1}, ["y", "z"]),
        ({"order_id": [1_500_000_000 + 10 * n for n in range(20)], "y": 1}, ["y"]),
        ({"cpu_time_ns": [1_500_000_000, 1_500_001_003], "y": 1}, ["cpu_time_ns", "y"]),
        ({"revenue_week": [203_506, 200_111, 201_369], "y": 1}, ["revenue_week", "y"]),
        ({"y": 1.5, "net": ["4G", "5G", "LTE"]}, ["y"]),
        ({"y": 1.5, "window": ["1m", "5m", "15m", "1h"] * 2, "swap": ["USD 2Y", "USD 10Y"] * 4}, ["y"]),
        ({"y": 1.5, "invoice": "INV-2024-001", "car": "Mazda 3 Sport 2019"}, ["y"]),
        ({"events": [{"y": 1}]}, ["y"]),
        ({"y": [3, 1], "raw": [{"a": 1}, {"a": 2}], "meta": {"probes": [{"id": 1}]}}, ["y"]),
    ],
)
def test_without_times_each_event_is_a_step(body, targets):
    spec = read(body).spec
    assert (spec.targets, spec.interval, spec.time_column) == (targets, "event", None)


def test_a_lone_text_column_is_a_log_with_irregular_times():
    reading = read({"time": HOURS[:1] * 3, "event": ["login", "NA", None]})
    assert (reading.spec.categorical, reading.spec.interval) == (["event"], "event")
    assert cells(reading, "event") == ["login", "NA", None]


def test_a_category_is_the_same_in_every_format():
    spec = read({"key": "a"}).spec
    assert cells(read({"key": [7, "7", 7.0, "007", True, " "]}, spec), "key") == ["7", "7", "7", "007", "true", " "]
    assert cells(read("key\n7\n7.0\n 7\n007\nTRUE\n", spec), "key") == ["7", "7", "7", "007", "true"]
    for column in (np.array([7.0, np.nan]), pl.Series([7, None]), pa.array(["7", None]).dictionary_encode()):
        assert cells(read_events({"key": column}, spec, stream="s"), "key") == ["7", None]


def test_later_bodies_may_differ_in_case_order_and_extras():
    spec = read({"time": HOURS[0], "Wind Speed": 1, "load": 2}).spec
    reading = read(f"LOAD ,note,wind_speed,Time\n5,x,6,{HOURS[1]}\n", spec)
    assert reading.spec is spec and reading.events.values.tolist() == [[6, 5]]
    assert reading.notices == {"ignored_columns": ["note"]}
    sparse = read({"time": HOURS[1], "load": 5}, spec)
    assert (cells(sparse, "Wind Speed"), sparse.notices) == ([None], {"absent_columns": ["Wind Speed"]})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"time": HOURS[1], "price": 1}, "none of the model's columns"),
        ({"time": HOURS[1], "wind": 1, "laod": 2}, "lacks the model's column 'load', and has 'laod'"),
        ({"time": HOURS[1], "wind": 1, "demand": 2}, "lacks the model's column 'load', and has 'demand'"),
        ({"wind": 1, "load": 2}, "times from column 'time'"),
        ({"time": HOURS[1], "wind": 1, "load": "high"}, "'high'"),
        ({"time": HOURS[1], "wind": 1, "load": {"kW": 1}}, "Flatten"),
    ],
)
def test_a_later_body_that_would_lose_data_is_refused(body, message):
    with pytest.raises(DataError, match=message):
        read(body, read({"time": HOURS[0], "wind": 1, "load": 2}).spec)


def test_outcomes_may_be_unknown_at_first():
    reading = read({"x": [1, 2], "y": [None, None]}, targets=[], covariates=["x"], outcomes=["y"])
    assert (reading.spec.categorical, cells(reading, "y")) == ([], [None, None])


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("probe", {"time": HOURS * 2, "probe": ["a"] * 24 + ["b"] * 24}),
        ("shop", {"time": HOURS * 2, "shop": [1] * 24 + [2] * 24}),
        ("sensor", {"sensor": ["a", "b"] * 24}),
        ("stream", {"stream": ["a", "b"] * 24}),
    ],
)
def test_several_series_sent_as_one_name_their_column(name, body):
    body = body | {"y": np.linspace(0, 1, 48).tolist()}
    with pytest.raises(DataError, match=f"Column '{name}' tells 2 series apart"):
        read(body)
    assert read(body, stream=None, stream_column=name).events.counts.tolist() == [24, 24]


def test_rows_are_grouped_by_stream_and_sorted_by_time():
    order = [2, 0, 1, 1, 0]
    body = {"stream": ["007", 7, "007", 7.0, "007"], "time": [HOURS[hour] for hour in order], "y": [1, 2, 3, 4, 5]}
    reading = read(body, stream=None)
    assert (reading.names, reading.events.counts.tolist()) == (["007", "7"], [3, 2])
    assert cells(reading, "y") == [5, 3, 1, 2, 4]


@pytest.mark.parametrize("name", [None, "", "x" * 257, "a\nb"])
def test_a_faulty_stream_name_is_refused(name):
    with pytest.raises(DataError, match="Row 2, column 'stream'"):
        read({"stream": ["a", name], "y": [1, 2]}, stream=None)


def test_aggregate_settles_an_interval_or_asks_for_one():
    assert read({"time": HOURS * 2, "y": 1}, aggregate="sum").spec.interval == "1h"
    with pytest.raises(DataError, match="interval"):
        read({"time": [1.7e9, 1.7e9 + 7, 1.7e9 + 100, 1.7e9 + 130], "y": 1}, aggregate="sum")
    with pytest.raises(DataError, match="needs times"):
        read({"y": 1}, interval="1h")


def test_count_needs_no_numbers():
    reading = read({"time": HOURS[:2], "page": ["a", "b"]}, aggregate="count", interval="1d")
    assert cells(reading, "count") == cells(read({"time": HOURS[2:4]}, reading.spec), "count") == [1, 1]


def test_an_empty_body_can_end_a_sequence():
    reading = read_events({}, read({"y": 1}).spec, stream="s", end_sequence=True)
    assert (reading.events.counts.tolist(), reading.events.ends.tolist(), reading.description["rows"]) == (
        [0],
        [True],
        0,
    )


INDEX = pd.date_range("2024-01-01 01:00", periods=2, freq="h", tz="Europe/Berlin")


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame({"y": [1, None]}, index=INDEX),
        pd.DataFrame({"y": [1, None], "lazy": "no"}, index=HOURS[:2]),
        pd.DataFrame({"y": pd.arrays.SparseArray([1, np.nan])}, index=INDEX),
        pd.Series([1, pd.NA], index=INDEX, name="y", dtype="Int64"),
        pl.DataFrame({"time": HOURS[:2], "y": [1, None]}),
        pa.table({"time": pa.array(INDEX), "y": [1, None]}),
        {"time": INDEX, "y": pd.Series([1, np.nan])},
        {"time": np.array(["2024-01-01T00", "2024-01-01T01"], "datetime64[h]"), "y": np.array([1, np.nan], "f4")},
        [{"time": INDEX[0].to_pydatetime(), "y": np.float32(1)}, {"time": INDEX[1].to_pydatetime()}],
    ],
)
def test_frames_and_arrays_read_like_bodies(data):
    reading = read_events(data, ModelSpec(), stream="s")
    assert (times(reading), cells(reading, "y")) == (HOURS[:2], [1, None])


def test_the_bins_of_a_frame_are_categories():
    frame = pd.DataFrame({"size": pd.cut([1, 9, np.nan], [0, 5, 10])})
    reading = read_events(frame, ModelSpec(targets=["size"]), stream="s")
    assert cells(reading, "size") == ["(0, 5]", "(5, 10]", None]


def test_any_part_of_an_upload_reads_as_it_did_in_the_whole_file():
    rows = [f"{'ab'[day % 2]};{day:02}/01/2024;10:00;{day}.000{',5' * (day == 20)};k{day}" for day in range(20, 0, -1)]
    file = read_file(io.BytesIO("\n".join(["stream;date;time;y;key", *rows]).encode()))
    spec, frame = sorted_for_upload(file, ModelSpec(targets=["y", "key"]))
    part = read_events(frame[1:2], spec, stream=None)
    assert (part.names, times(part)) == (["a"], ["2024-01-02T10:00:00Z"])
    assert (cells(part, "y"), cells(part, "key")) == ([2000], ["k2"])
