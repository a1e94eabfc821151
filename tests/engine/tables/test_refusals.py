"""Every refusal names its cause, and every fix that it offers works."""

import ast
import gzip
import io
import json
import re
import traceback
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bptt_engine import tables
from bptt_engine.errors import BpttError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import read_events
from bptt_engine.tables.formats import BatchDecoder, decode, files, read_file
from bptt_engine.timeline.admission import admit, ledger_dtype
from tests.engine.tables.test_exports import DAY, export, range_answer
from tests.engine.tables.test_formats import ARROW, CSV, JSON, NDJSON, arrow

LIMIT = 1 << 20
SETTLED = {"targets": ["y"], "categorical": [], "time_column": "time"}
GOOD = "time,y\n2024-01-01,1\n2024-01-02,2\n"


@dataclass(eq=False)
class Case:
    cause: str
    body: Any
    """Text is CSV, a dict or list is JSON, and a function gives what the library is called with."""
    mended: Any = None
    """The body as the message asks for it."""
    spec: dict = field(default_factory=dict)
    specs: tuple = ()
    """Settings that the message gives in words. Those that it spells as JSON are taken from it."""
    stream: str | None = "s"


def sent(body, content_type, **options):
    return lambda: decode(body, content_type, max_decoded_bytes=LIMIT, **options)


def streamed(body, content_type):
    return lambda: BatchDecoder(content_type, max_decoded_bytes=LIMIT).read(body, final=True)


def opened(body):
    return lambda: read_file(io.BytesIO(body))


def orders(header, row):
    rng = np.random.default_rng(0)
    moments = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.sort(rng.integers(0, 20 * 86_400, 300)), "s")
    rows = (
        row.format(n=1000 + n, t=t, item="abc"[rng.integers(3)], y=rng.uniform(5, 90)) for n, t in enumerate(moments)
    )
    return "\n".join([header, *rows])


def table(header, row, count):
    return "\n".join([header, *(row.format(n=n, y=n * 7 % 11) for n in range(count))]) + "\n"


def wide(names, top=""):
    return top + table(",".join(["Country", *map(str, names)]), "Land {n}" + ",{y}.5" * len(names), 20)


SHOPS = "time,stream,item,y\n" + "".join(
    f"2024-01-{day:02},{shop},{item},{day}.5\n" for day in range(1, 21) for shop in "ab" for item in "xy"
)
USERS, ACTIVE = table("Day,Users", "{n},{y}", 28), table("Day,New,Back", "{n},{y},{y}", 28)
RECENT = table("Nth day,30 days,7 days,1 day", "{n},{y},{y},{y}", 28)
WEEKS = table("week,y", "2023-W1{n},{y}", 9)
MONTHS = pd.DataFrame({"month": pd.period_range("2020-01", periods=3, freq="M"), "y": 1.5})
PERIODS_WITHOUT_PANDAS = pa.table(
    {"month": [600, 601], "y": [1, 2]},
    pa.schema([pa.field("month", pa.int64(), metadata={"unknown extension": "pandas.period"}), ("y", pa.int64())]),
)
TWO_METRICS = range_answer("up", "1")
TWO_METRICS["data"]["result"][0]["metric"]["__name__"] = "down"

CASES = [
    # Transport
    Case("-H 'Content-Type: text/csv'", sent(GOOD.encode(), "text/plain"), GOOD),
    Case(
        "plain or with gzip", sent(b"x", CSV, encoding="br"), sent(gzip.compress(GOOD.encode()), CSV, encoding="gzip")
    ),
    Case("not valid gzip", sent(GOOD.encode(), CSV, encoding="gzip"), sent(gzip.compress(GOOD.encode()), CSV)),
    Case("cut short", sent(gzip.compress(GOOD.encode())[:-4], CSV), GOOD),
    Case("not text", sent(arrow(pa.table({"y": [1]})), CSV), sent(arrow(pa.table({"y": [1]})), ARROW)),
    Case("damaged", sent(arrow(pa.table({"y": [1]}))[:-20], ARROW), sent(arrow(pa.table({"y": [1]})), ARROW)),
    Case("line by line", streamed(b'{"y": 1}', JSON), streamed(b'{"y": 1}', NDJSON)),
    Case("UTF-16", streamed(GOOD.encode("utf-16"), CSV), sent(GOOD.encode("utf-16"), CSV)),
    Case("max_decoded_bytes", "y\n" + "1\n" * 200_000, "y\n" + "1\n" * 100_000),
    Case("at most 1024", table(",".join(f"c{n}" for n in range(1100)), "1," * 1099 + "1", 1), "stream,y\na,1\n"),
    Case("cannot be read", lambda: "no such file.csv", opened(GOOD.encode())),
    Case("times its size", opened(gzip.compress(b"y\n" + b"1\n" * 10**6)), opened(b"y\n" + b"1\n" * 1000)),
    Case("not a readable workbook", opened(b"PK\x03\x04 torn"), opened(GOOD.encode())),
    # JSON and frames
    Case("line 1 column 9", sent(b'{"y": 1,}', JSON), {"y": 1}),
    Case("at line 3", sent(b'{"y": 1}\n\n{"y": }\n', NDJSON), sent(b'{"y": 1}\n\n{"y": 2}\n', NDJSON)),
    Case("Content-Type: application/json", '[{"y": 1}]', [{"y": 1}]),
    Case("bare int", sent(b"7", JSON), {"value": [7]}),
    Case("Row 1 is .*not an object", [[1_700_000_000, 1]], [{"time": 1_700_000_000, "value": 1}]),
    Case("'b' has 1 values, but 'a' has 2", {"a": [1, 2], "b": [1]}, {"a": [1, 2], "b": [1, None]}),
    Case("under 'rows'", {"count": 1, "rows": [{"y": 1}]}, [{"y": 1}]),
    Case("under 'data'", {"columns": ["y"], "index": [0], "data": [[1]]}, [{"y": 1}]),
    Case("under 'a.b'", {"a": {"b": [{"y": 1}]}, "took": 3}, [{"y": 1}]),
    Case(
        "under 'hourly'",
        {"latitude": 52.5, "hourly": (HOURS := {"time": ["2024-01-01", "2024-01-02"], "y": [1, 2]})},
        HOURS,
    ),
    Case("under 'y'", {"y": {f"17000000{n}0": n for n in range(10)}}, {"y": [1, 2]}),
    Case("nothing to predict.*'main' is nested", [{"main": {"y": 1}}], [{"y": 1}]),
    Case("nothing to predict", [{"time": 1_700_000_000 + n**3, "main": {"y": 1}} for n in range(30)], [{"y": 1}]),
    Case("'fields' is nested", [{"name": "cpu", "fields": {"y": 1.5}}] * 20, [{"name": "cpu", "y": 1.5}]),
    Case("under 'data'", {"schema": {"fields": [{"name": "y"}]}, "data": [{"y": 1}]}, [{"y": 1}]),
    Case("Flatten", {"time": "2024-01-01", "y": {"kW": 1}}, {"time": "2024-01-01", "y": 1}, SETTLED),
    Case("comes twice", lambda: pd.DataFrame([[1, 2]], columns=["y", "y"]), lambda: pd.DataFrame({"y": [1], "z": [2]})),
    Case("2 dimensions", lambda: {"y": np.ones((2, 2))}, lambda: {"y": np.ones(2), "z": np.ones(2)}),
    Case(
        "query_range",
        {"status": "success", "data": {"resultType": "scalar", "result": [1, "1"]}},
        range_answer("up", "1"),
        stream=None,
    ),
    Case("several metrics", TWO_METRICS, range_answer("up", "1"), stream=None),
    # Layout
    Case("HTML", "<!DOCTYPE html>\n<html>\n<p>Sign in\n", GOOD),
    Case("line protocol", export("# DML", "cpu,host=a\\ b idle={y},n=3i {epoch}"), GOOD),
    Case("line protocol", "cpu idle=1.5\n", GOOD),
    Case("Prometheus", 'up{job="a"} 1\nup{job="b"} 0\n', GOOD),
    Case("side by side.*'Day'", export("Date,y,,Day,z", "{a:%F},{y},,{b:%F},1", step=DAY), GOOD),
    Case("side by side.*'Date.1'", export("Date,y,Date.1,z", "{a:%F},{y},{b:%F},1", step=DAY), GOOD),
    Case("quote no whole line", '"time,y"\n"2024-01-01,1"\n"2024-01-02,2"\n', GOOD),
    Case("no rows", "time,y\n", GOOD),
    Case("2 columns 'y'", "y,y\n1,2\n", "y,z\n1,2\n"),
    Case("Line 3 has more cells", "a,y\nx,1\nx,1,200.5\nx,3\nx,4\n", 'a,y\nx,1\nx,"1,200.5"\nx,3\nx,4\n'),
    Case("Line 2 has more cells", "time,y\n2024-01-01,2,5\n2024-01-02,3,5\n", 'time,y\n2024-01-01,"2,5"\n'),
    Case("Line 3 opens a quote", 'y,note\n1,a\n2,"b\n3,c\n', 'y,note\n1,a\n2,"b"\n3,c\n'),
    Case("Line 2 is not valid CSV", 'y,note\n1,"' + "a" * 200_000, "y,note\n1,a\n"),
    Case("several tables.*line 31", f"{USERS}\n{ACTIVE}", ACTIVE),
    Case("several tables.*line 32", f"{ACTIVE}\n# Users\n{USERS}", USERS),
    Case("several tables.*line 203", f"{table('Day,Users', '{n},{y}', 200)}\n{ACTIVE}", ACTIVE),
    *(
        Case(f"(?=.*several tables).*[Ll]ine {count + 3}", f"{table(header, row, count)}\n{RECENT}", RECENT)
        for header, row in [("n,A", "{n},{y}"), ("n,A,B", "{n},{y},1"), ("n,A,B,C,D", "{n},{y},1,2,3")]
        for count in (20, 300)
    ),
    Case("Line 4 has 'Total'.*more rows", f"{GOOD}Total,3\n2024-01-03,3\n", f"{GOOD}2024-01-03,3\n"),
    Case(
        "a whole row",
        "Device tps read written\nsda 1 2.5 3\nloop 0 x 4 5 y z\nsdb on 4 up 5 at 6 in a",
        "Device,tps\nsda,1\n",
    ),
    Case("across the columns: '1990'", wide(range(1990, 2020), "Source,Bank\n\n"), "stream,year,y\nLand,1990,1.5\n"),
    Case("across the columns: '1/22/20'", wide([f"1/{day}/20" for day in range(22, 30)]), GOOD),
    Case("across the columns: '00:00'", wide([f"{hour:02}:00" for hour in range(24)]), GOOD),
    Case("across the columns: '2019'", wide([2019, 2020]), GOOD),
    Case("across the columns: 'd_1'", wide([f"d_{day}" for day in range(1, 30)]), GOOD),
    Case("several tables.*line 11", f"{table('Country,Users', 'Land{n},{y}', 8)}\n{ACTIVE}", ACTIVE),
    Case("across the columns: 'Jan'", table("Year,Jan,Feb,Mar", "200{n},{y},{y},{y}", 9), GOOD),
    # Roles
    Case("at most 64 targets", table(",".join(f"c{n}" for n in range(70)), "1," * 69 + "1", 1)),
    Case("which of 'a', 'b'", "a,b\nx,u\ny,v\n"),
    Case("none of the model's columns", "time,price\n2024-01-01,1\n", GOOD, SETTLED),
    Case(
        "lacks.*'y'.*'Y2'",
        "time,z,Y2\n2024-01-01,1,2\n",
        "time,z,Y2,y\n2024-01-01,1,2,\n",
        SETTLED | {"targets": ["y", "z"]},
    ),
    Case("times from column 'time'", "y\n1\n", GOOD, SETTLED),
    Case("No column 'stream'", "host,y\na,1\n", "stream,y\na,1\n", specs=({"stream_column": "host"},), stream=None),
    Case("Line 3, column 'stream'", "stream,y\na,1\n,2\n", "stream,y\na,1\nb,2\n", stream=None),
    Case("cannot name a stream", GOOD, stream=""),
    Case("'stream' tells 2 series", "stream,y\na,1\nb,2\n"),
    Case("'sensor' tells 2 series", table("sensor,y", "a,{y}\nb,{y}", 9), specs=({"targets": ["y"]},)),
    Case("'sku' tells 3 series", orders("order_id,created_at,sku,y", "{n},{t},{item},{y:.2f}")),
    Case("'product' tells 3 series", orders("order_id,date,product,y", "{n},{t:%F},{item},{y:.2f}")),
    Case("'item' tells 2 series.*Join", SHOPS, re.sub(",([xy]),", r"\1,,", SHOPS), stream=None),
    Case("too irregular", orders("time,y", "{t},{y:.2f}"), spec={"aggregate": "sum"}),
    Case(
        "needs times",
        "at,y\n1 of 2024,1\n",
        GOOD,
        {"interval": "1d"},
        ({"time_column": "at", "time_format": "%m of %Y"},),
    ),
    # Cells
    Case(
        "Line 3, column 'y', has 'err'",
        "y\n1\nerr\n3\n",
        "y\n1\n2\n",
        specs=({"missing_values": ["err"]}, {"categorical": ["y"]}),
    ),
    Case("'3 MB'.*in 'kB'", "y\n3 MB\n", "y\n3000 kB\n", {"units": {"y": "kB"}}),
    Case("'off'.*bare numbers", "time,y\n2024-01-01,off\n", GOOD, SETTLED, ({"missing_values": ["off"]},)),
    Case("'No'.*bare numbers", {"y": "No"}, {"y": 0}, {"targets": ["y"], "categorical": []}),
    Case("'1,234'.*thousands", 'a,y\nx,"1,234"\nx,"5,678"\n'),
    Case("not finite", "y\n1\ninf\n", "y\n1\nnull\n"),
    Case("too long", {"y": "x" * 300}, {"y": "x" * 256}),
    # Times
    Case("Both 'ordered' and 'shipped'", export("ordered,shipped,y", "{a:%F},{b:%F},{y}", step=DAY)),
    Case("'week'.*not understood", WEEKS, GOOD, specs=({"time_format": "%G-W%V"},)),
    Case("'week'.*not understood", table("week,y", "2023-1{n},{y}", 3), GOOD, specs=({"time_format": "%G-%V"},)),
    Case("'Monat'.*not understood", table("Monat;y", "1{n}.2023;{y}", 3), GOOD, specs=({"time_format": "%m.%Y"},)),
    Case("'Día'.*not understood", table("Día;y", "1{n} de mayo de 2023;{y}", 3), GOOD),
    Case("'일시'.*not understood", table("일시,y", "2023년 5월 1{n}일,{y}", 3), GOOD),
    Case("'Time'.*a duration", table("Date,y,Time", "2024-01-1{n} 00:00:00,{y},00:4{n}:12", 5)),
    *(
        Case("Line 32.*cut short", export("y,time", "{y},{a:%F %T}", f"1,{cut}"), export("y,time", "{y},{a:%F %T}"))
        for cut in ("2023-11-14 1", "2023-11-14", "2023-11-2")
    ),
    Case("cut short", export("y,time", "{y},{epoch}", "1,16999"), export("y,time", "{y},{epoch}")),
    Case("'YYYY', 'M', 'DD', 'HH' could be", export("YYYY,M,DD,HH,y", "{a:%Y,%m,%d,%H},{y}")),
    Case("'Vuosi', 'Kk', 'Pv', 'Klo' could be", export("Vuosi,Kk,Pv,Klo,y", "{a:%Y,%m,%d,%R},{y}")),
    Case("'x' could be the rows' times", export("x,y", "{epoch}000,{y}")),
    Case("'Billed'.*not understood", "Billed,y\nJan-24,1\nFeb-24,2\n", GOOD, specs=({"time_format": "%b-%y"},)),
    Case("'time'.*not understood", "time,y\n2024.045,1\nday 2,2\nday 3,2\n", GOOD),
    Case("'DOY'.*not understood", table("YEAR,DOY,y", "2020,1{n},{y}", 9), GOOD),
    Case("'Hour Ending'.*not understood", export("Date,Hour Ending,y", "{a:%F},{b.hour},{y}"), GOOD),
    Case("'when'.*not understood", export("when,y", "{a:%b %d %T},{y}"), GOOD),
    Case("'10-Mar'.*not understood", table("Date,y", "1{n}-Mar,{y}", 9), GOOD),
    Case("'day'.*not understood", table("day,y", "24031{n},{y}", 9), specs=({"time_format": "%y%m%d"},)),
    Case("'10 Mar'.*not understood", table("when,y", "1{n} Mar,{y}", 9), GOOD),
    Case("'when'.*not understood", export("when,y", "{a:%R %d/%m/%Y},{y}"), specs=({"time_format": "%R %d/%m/%Y"},)),
    Case("'month'.*pandas.period.*not understood", opened(MONTHS.to_parquet()), lambda: MONTHS),
    Case("'month'.*pandas.period.*not understood", sent(arrow(PERIODS_WITHOUT_PANDAS), ARROW), GOOD),
    Case("'meta'.*not understood", [{"meta": {"time": 1_700_000_000}, "y": 1}], [{"time": 1_700_000_000, "y": 1}]),
    Case("'points'.*not understood", [{"name": "a", "points": [[1, 1_700_000_000]]}], GOOD),
    Case("mentions 'CET'", export("MTU (CET/CEST),y", "{a:%F %R} - {b:%F %R},{y}")),
    Case("mentions 'GMT-5'", export("# Times are GMT-5\ntime,y", "{a:%F %R},{y}")),
    Case("'tz' gives a zone.*'America/Lima'", export("time,tz,y", "{a:%F %R},America/Lima,{y}")),
    Case("'utc_offset' gives a zone", export("time,utc_offset,y", "{a:%F %R},-300,{y}")),
    Case("'offset' gives a zone", export("time,offset,y", "{a:%F %R},-0500,{y}")),
    Case("span, or an offset", export("time,y", "{a:%F %R}-{b:%R},{y}"), export("time,y", "{a:%F %R} - {b:%R},{y}")),
    Case("span, or an offset", export("day,time,y", "{a:%F,%R}-05:00,{y}"), export("time,y", "{a:%FT%T}-05:00,{y}")),
    *(
        Case("fiscal year", table(f"{name},y", row, 7), table(f"first day,{name},y", f"200{{n}}-04-01,{row}", 7))
        for name, row in [
            ("Year", "FY1{n},{y}"),
            ("Quarter", "Q1 FY201{n},{y}"),
            ("Fiscal Year", "201{n},{y}"),
            ("Season", "2019/20,{y}"),
            ("Year", "2001-02,{y}"),
            ("Year", "2019-2020,{y}"),
        ]
    ),
    Case("fiscal year.*If these are months", "Year,y\n2001-02,1\n2002-03,2\n", spec={"time_column": "Year"}),
    Case("which number is the day", "time,y\n01/02/2024 10:00,1\n01/02/2024 11:00,2\n"),
    Case(
        "'15/03/2024'.*'iso8601'",
        "time,y\n15/03/2024,1\n",
        GOOD,
        SETTLED | {"time_format": "iso8601"},
        ({"time_format": "day_first"},),
    ),
    Case("coarser unit", "time,y\n1700000000,1\n", spec=SETTLED | {"time_format": "epoch_ms"}),
    Case(
        "events to count, or plans",
        "time,promo\n2024-01-01,1\n",
        "time,promo,count\n2024-01-01,1,\n",
        {"aggregate": "count", "interval": "1d", "future_covariates": ["promo"]},
    ),
    Case(
        "in the future",
        "time,y\n1700000000000,1\n",
        GOOD,
        SETTLED | {"time_format": "epoch_s"},
        ({"time_format": "epoch_ms"},),
    ),
    Case("before the year 1000", "time,y\n0024-01-01,1\n", GOOD),
    Case(
        "whole date and time",
        "time,y\n13/01/2024 10:00,1\n",
        None,
        {"time_format": "%d/%m/%Y %H"},
        ({"time_format": "%d/%m/%Y %H:%M"}, {"time_format": "day_first"}),
    ),
]


@pytest.fixture(autouse=True)
def small_limit_for_files(monkeypatch):
    monkeypatch.setattr(files, "_ALWAYS_ALLOWED_BYTES", 1000)


def send(body, fields, stream):
    """As far as the service takes a request before it stores it."""
    if not callable(body):
        body = sent(body.encode(), CSV) if isinstance(body, str) else sent(json.dumps(body).encode(), JSON)
    reading = read_events(body(), ModelSpec(**fields), stream=stream)
    ledgers = np.zeros(len(reading.names), ledger_dtype(reading.spec))
    return admit(reading.spec, ledgers, reading.names, reading.events)


@cache
def refusal(case):
    with pytest.raises(BpttError, match=case.cause) as caught:
        send(case.body, case.spec, case.stream)
    return caught.value


def settings_in(message):
    found = (json.JSONDecoder().raw_decode(message, start.start())[0] for start in re.finditer(r'(?<= )\{"', message))
    return [fields for fields in found if set(fields) <= set(ModelSpec.model_fields)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.cause)
def test_every_fix_that_a_refusal_offers_works(case):
    attempts = [
        (case.body, case.spec | fields, None if "stream_column" in fields else case.stream)
        for fields in [*settings_in(str(refusal(case))), *case.specs]
    ]
    if case.mended is not None or case.stream == "":
        attempts.append((case.mended or case.body, case.spec, "s" if case.stream == "" else case.stream))
    assert attempts
    for attempt in attempts:
        assert send(*attempt).accepted


def test_the_cases_reach_every_refusal_of_the_reader():
    reached = {
        (Path(frame.filename), frame.lineno)
        for case in CASES
        for frame in traceback.extract_tb(refusal(case).__traceback__)
    }
    written = {
        (path, node.lineno)
        for path in Path(tables.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Raise) and node.exc
    }
    assert not written - reached
