import contextlib
import gzip
import io
import json
import uuid
from datetime import datetime
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bptt_engine.errors import BpttError, DataError, TooLargeError, UnknownFormatError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import read_events
from bptt_engine.tables.formats import BatchDecoder, decode, read_file
from bptt_engine.timeline.admission import admit, ledger_dtype
from tests.engine.tables.reading import LIMIT, cells, read, times

ARROW, PARQUET = "application/vnd.apache.arrow.stream", "application/vnd.apache.parquet"
JSON, NDJSON, CSV = "application/json", "application/x-ndjson", "text/csv"
TIMES = ["2024-01-01T00:00:00Z", "2024-01-01T01:00:00Z"]
COLUMNS = {"stream": ["é", "é"], "time": TIMES, "y": [1.5, None]}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
TYPED = pa.table(COLUMNS | {"stream": pa.array(COLUMNS["stream"]).dictionary_encode()})
TYPED = TYPED.set_column(1, "time", TYPED["time"].cast(pa.timestamp("ns", "UTC")))


def arrow(table, compression=None, writer=pa.ipc.new_stream):
    sink = io.BytesIO()
    with writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as stream:
        stream.write_table(table)
    return sink.getvalue()


def parquet(table, **options):
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


BODIES = [
    (JSON, json.dumps(COLUMNS).encode()),
    (JSON, json.dumps(ROWS, indent=1).replace("null", "NaN").encode("utf-16")),
    (NDJSON, "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig")),
    (CSV, f"stream,time,y\né,{TIMES[0]},1.5\né,{TIMES[1]},\n".encode()),
    (ARROW, arrow(TYPED)),
    (ARROW, arrow(TYPED, "zstd", pa.ipc.new_file)),
    (
        ARROW,
        pl.DataFrame(COLUMNS).with_columns(pl.col("stream").cast(pl.Categorical)).write_ipc_stream(None).getvalue(),
    ),
    (PARQUET, parquet(TYPED)),
    (PARQUET, parquet(TYPED.append_column("tags", pa.array([[1], []])))),
    (PARQUET, parquet(pa.table(COLUMNS), use_dictionary=False, column_encoding={"stream": "DELTA_BYTE_ARRAY"})),
    (PARQUET, parquet(pa.table(COLUMNS), row_group_size=1)),
]
SAMPLES = pytest.mark.parametrize(("content_type", "body"), BODIES, ids=range(len(BODIES)))


@SAMPLES
@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])])
def test_every_format_gives_the_same_events(content_type, body, pack):
    for table in (decode(pack(body), content_type, max_decoded_bytes=LIMIT), read_file(io.BytesIO(pack(body)))):
        reading = read_events(table, ModelSpec(), stream=None)
        assert (reading.names, times(reading), cells(reading, "y")) == (["é"], TIMES, [1.5, None])


def test_a_uuid_names_a_stream_as_its_text_does():
    name = uuid.UUID(int=7)
    table = pa.table({"stream": pa.array([name.bytes], pa.uuid()), "y": [1.5]})
    for body in (arrow(table), parquet(table)):
        assert read_events(read_file(io.BytesIO(body)), ModelSpec(), stream=None).names == [str(name)]


def test_a_charset_is_honoured():
    assert read("ток\n1\n".encode("cp1251"), content_type="text/csv; charset=windows-1251").spec.targets == ["ток"]


def test_a_workbook_is_read_past_its_cover_and_title():
    with xlsxwriter.Workbook(file := io.BytesIO(), {"default_date_format": "dd/mm/yy hh:mm"}) as workbook:
        workbook.add_worksheet().write(0, 0, "Cover")
        sheet = workbook.add_worksheet()
        rows = [["Report"], [], ["time", "y"], [datetime(2024, 1, 1), 1.234], [datetime(2024, 1, 1, 1), 1 / 3]]
        for number, row in enumerate(rows):
            sheet.write_row(number, 1, row)
    reading = read_events(read_file(io.BytesIO(file.getvalue())), ModelSpec(decimal_mark=","), stream="s")
    assert (times(reading), cells(reading, "y")) == (TIMES, [1.234, 1 / 3])


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "text/plain", ""])
def test_an_unknown_type_names_the_header_to_add(content_type):
    with pytest.raises(UnknownFormatError, match="-H 'Content-Type: text/csv'"):
        decode(b"y\n1\n", content_type, max_decoded_bytes=LIMIT)


LONG_TEXT = pa.table({"y": pa.DictionaryArray.from_arrays(np.zeros(2000, np.int8), ["x" * 2000])})
OVERSIZED = {
    "gzip": lambda: (CSV, gzip.compress(b"1\n" * 10**6)),
    "compressed arrow": lambda: (ARROW, arrow(pa.table({"y": ["x" * 2 * 10**6]}), "zstd")),
    "arrow of nulls": lambda: (ARROW, arrow(pa.table({"y": pa.nulls(10**6)}))),
    "arrow dictionary": lambda: (ARROW, arrow(LONG_TEXT)),
    "parquet rows": lambda: (PARQUET, parquet(pa.table({"y": np.zeros(10**6)}))),
    "parquet dictionary": lambda: (PARQUET, parquet(LONG_TEXT)),
    "json containers": lambda: (JSON, b"[" + b"{}," * 10**5 + b"{}]"),
    "json keys": lambda: (JSON, json.dumps([{f"k{row}": 1} for row in range(1000)]).encode()),
    "json singles": lambda: (JSON, json.dumps({"y": [1] * 1000} | {f"k{row}": 1 for row in range(1000)}).encode()),
    "json single text": lambda: (JSON, json.dumps({"y": [1] * 2000, "stream": "x" * 2000}).encode()),
    "csv columns": lambda: (CSV, b",".join(b"c%d" % column for column in range(2000))),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_a_small_body_cannot_grow_past_the_limit(name):
    content_type, body = OVERSIZED[name]()
    assert len(body) < 10**6
    with pytest.raises(TooLargeError):
        decode(body, content_type, max_decoded_bytes=10**6)


@pytest.mark.parametrize(
    ("content_type", "body", "message"),
    [
        (JSON, b"[" * 10**4, "not valid JSON"),
        (JSON, b'{"y": 1,}', "line 1 column 9"),
        (NDJSON, b'{"y": 1}\n\n{"y": \n', "line 3"),
        (CSV, gzip.compress(b"y\n1\n")[:-4], "cut short"),
        (CSV, parquet(TYPED), "not text"),
        (ARROW, arrow(TYPED)[:-30], "damaged"),
    ],
    ids=range(6),
)
def test_a_damaged_body_names_its_fault(content_type, body, message):
    with pytest.raises(DataError, match=message):
        decode(body, content_type, max_decoded_bytes=LIMIT)


UPLOADS = [
    (CSV, b'Report\nof today\n\nnote;y\n"a\nb";0\n5" nail;1\n"x ""y""\nz";2\r\nd;3\ne;4'),
    (NDJSON, b"".join(b'{"note": "\\"", "y": %d}\n' % value for value in range(5))),
]


@given(st.sampled_from(UPLOADS), st.lists(st.integers(0, 130), max_size=8), st.booleans())
@example(UPLOADS[0], list(range(70)), False)
@settings(deadline=None, max_examples=60)
def test_a_streamed_upload_may_be_cut_anywhere(upload, cuts, zipped):
    content_type, body = upload
    body, spec = gzip.compress(body) if zipped else body, ModelSpec(targets=["y"], categorical=[], interval="event")
    decoder, tables = BatchDecoder(content_type, encoding="gzip" if zipped else None, max_decoded_bytes=1000), []
    for start, stop in pairwise([0, *sorted(cuts), len(body)]):
        tables.append(decoder.read(body[start:stop]))
    tables.append(decoder.read(b"", final=True))
    assert [y for table in tables if table for y in cells(read_events(table, spec, stream="s"), "y")] == [0, 1, 2, 3, 4]


def test_a_streamed_upload_is_bounded_by_what_waits_and_counts_lines_throughout():
    decoder = BatchDecoder(CSV, max_decoded_bytes=100)
    decoder.read(b"y\n")
    for _ in range(100):
        assert len(decoder.read(b"1\n2\n")) == 2
    with pytest.raises(DataError, match="Line 202"):
        read_events(decoder.read(b"oops\n"), read({"y": 1}).spec, stream="s")
    with pytest.raises(TooLargeError):
        decoder.read(b"1" * 101)


CELLS = st.sampled_from(
    [
        *(
            "",
            " ",
            "1",
            "2.5",
            "1,234",
            "1.234",
            "007",
            "-",
            "NA",
            "inf",
            "1e400",
            "5 kW",
            "(3)",
            "true",
            "x",
            '"',
            "#",
        ),
        *(
            "2024-01-01",
            "2024-01-02 10:00",
            "01/02/2024",
            "13.01.24",
            "10:00",
            "1700000000",
            "2024",
            "Q1",
            "Total",
            "٣",
        ),
    ]
)
NAMES = st.sampled_from(["time", "date", "year", "month", "hour", "stream", "y", "Y", "id", "", "count"])
VALUES = CELLS | st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from([[], [1], {"a": 1}, 1.7e9])
SPECS = st.sampled_from(
    [
        *[{}] * 4,
        {"targets": ["y"], "categorical": [], "time_column": "time"},
        {"targets": ["y"], "categorical": ["y"], "interval": "event"},
        {"time_column": ["year", "month"], "timezone": "Europe/Berlin"},
        {"time_column": "time", "time_format": "%Y-%m-%d"},
        {"time_format": "epoch_ms", "decimal_mark": ",", "missing_values": ["x", 1]},
        {"aggregate": "count", "interval": "1mo"},
        {"aggregate": "sum"},
    ]
)


def assert_read_or_refused(body, content_type, fields, stream):
    with contextlib.suppress(BpttError):
        reading = read(body, content_type=content_type, stream=stream, **fields)
        events, spec = reading.events, reading.spec
        assert spec.settled and events.counts.sum() == len(events) and not np.isinf(events.values).any()
        assert len(set(reading.names)) == len(events.counts)
        json.dumps(reading.description | reading.notices, allow_nan=False)
        admit(spec, np.zeros(len(reading.names), ledger_dtype(spec)), reading.names, events)


@given(
    st.lists(NAMES, max_size=4, unique=True),
    st.lists(st.lists(CELLS, min_size=1, max_size=4), max_size=5),
    st.sampled_from(",;\t "),
    SPECS,
    st.sampled_from(["s", "s", None]),
)
@settings(deadline=None, max_examples=100)
def test_any_delimited_text_is_read_or_refused(header, rows, separator, fields, stream):
    assert_read_or_refused("\n".join(map(separator.join, [header, *rows])), CSV, fields, stream)


@given(st.lists(st.dictionaries(NAMES, VALUES, max_size=4), max_size=4), SPECS, st.sampled_from(["s", "s", None]))
@settings(deadline=None, max_examples=100)
def test_any_json_is_read_or_refused(rows, fields, stream):
    assert_read_or_refused(rows, JSON, fields, stream)


@given(st.sampled_from(BODIES), st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), min_size=1, max_size=3))
@settings(deadline=None, max_examples=100)
def test_any_damaged_body_is_read_or_refused(sample, damage):
    content_type, body = sample[0], bytearray(sample[1])
    for position, byte in damage:
        body[position % len(body)] = byte
    assert_read_or_refused(bytes(body), content_type, {}, None)


def test_no_damage_to_a_parquet_footer_ends_the_process():
    body = parquet(pa.table({"y": [1.5, None]}), store_schema=False)
    for position in range(len(body) - int.from_bytes(body[-8:-4], "little") - 8, len(body)):
        for byte in (0, 255):
            assert_read_or_refused(body[:position] + bytes([byte]) + body[position + 1 :], PARQUET, {}, "s")
