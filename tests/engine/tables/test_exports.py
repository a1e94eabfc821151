"""Layouts of real exports, with generated values."""

from datetime import datetime, timedelta

import pytest
import xlsxwriter

from bptt_engine.errors import DataError
from bptt_engine.spec import ModelSpec
from bptt_engine.tables.columns import read_events
from bptt_engine.tables.formats import BatchDecoder
from tests.engine.tables.reading import LIMIT, cells, read, times

START, COUNT = datetime(2023, 11, 13), 30
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
VALUES = [100.5 + row * 7 % 11 for row in range(COUNT)]


def export(top, row, bottom="", step=HOUR):
    """`row` is a format of the step's start `a` and end `b`, a time `peak` within it, the value `y` and the row `n`."""
    lines = []
    for n, y in enumerate(VALUES):
        a = START + n * step
        peak = a + step * (1 + n * 37 % 90) / 96
        comma = str(y).replace(".", ",")
        lines.append(row.format(a=a, b=a + step, peak=peak, y=y, comma=comma, n=n, epoch=1_699_833_600 + 3600 * n))
    return "\n".join([top, *lines, bottom])


HOURLY = {
    "from and until": export(
        "From (date);From (time);Until (date);Until (time);y", "{a:%d/%m/%Y;%T};{b:%d/%m/%Y;%T};{comma}"
    ),
    "until first": export("End date,End time,Start date,Start time,y", "{b:%F,%R},{a:%F,%R},{y}"),
    "one date, two clocks": export("Datum;von;bis;y", "{a:%d.%m.%Y;%R};{b:%R};{comma}"),
    "a bill's start and end": export(
        "TYPE,DATE,START TIME,END TIME,y,UNITS", "Electric usage,{a:%F,%R},{a:%H}:59,{y},kWh"
    ),
    "start and end": export("y,End,Start", "{y},{b:%FT%T}Z,{a:%FT%T}Z"),
    "a span": export('"Time (UTC)","y"', '"{a:%d.%m.%Y %R} - {b:%d.%m.%Y %R}","{y}"'),
    "a span of clocks": export("Date,Interval,y", "{a:%F},{a:%R}-{b:%R},{y}"),
    "a span of seconds": export("Date,Time,y", "{a:%F},{a:%T}-{b:%T},{y}"),
    "a span of hours": export("Date,Hour,y", "{a:%F},{a:%H}-{b:%H},{y}"),
    "a market's hours": export("Date,Hours,y", "{a:%d-%m-%Y},{a:%H}\xa0-\xa0{b:%H},{y}"),
    "a span in words": export("Datum;Zeit;y", "{a:%d.%m.%Y};{a:%R}-{b:%R} Uhr;{comma}"),
    "a span beside parts": export("year,month,day,slot,y", "{a:%Y,%m,%d},{a:%R}-{b:%R},{y}"),
    "a clock with an offset": export("Date,Time,y", "{b:%F},{b:%T}+01:00,{y}"),
    "an offset beside epochs": export("timestamp,gmtoffset,y", "{epoch},3600,{y}"),
    "an offset of nothing": export("time,y,UTC offset", "{a:%F %T},{y},+00:00"),
    "a span within a day": export("Period;y", "{a:%F %R} \N{EN DASH} {b:%R};{comma}"),
    "utc beside local": export("local_timestamp,utc_timestamp,y", "{b:%FT%T},{a:%FT%T},{y}"),
    "one time in two spellings": export("timestamp,datetime,y", "{epoch},{a:%F %T},{y}"),
    "a date beside its time": export("date,recorded,y", "{a:%F},{a:%F %T},{y}"),
    "the day of the export": export("Date,read_at,y", "2024-01-01 09:30,{a:%F %T},{y}"),
    "created and updated": export("updated_at,created_at,y", "{peak:%F %T},{a:%F %T},{y}"),
    "an offset in the name": export("Time (UTC+1),y", "{b:%F %T},{y}"),
    "a logger's offset": export('"Plot Title: 1"\n"#","Date Time, GMT+01:00","y"', "{n},{b:%m/%d/%y %I:%M:%S %p},{y}"),
    "a zone above": export("lat,utc_offset_seconds,timezone\n52.5,3600,Europe/Berlin\n\ntime,y", "{b:%FT%R},{y}"),
    "a site's zone, times in UTC": export("# Site: Europe/Berlin\n# All times UTC\ntime,y", "{a:%FT%R},{y}"),
    "four header lines": export(
        '"TOA5","site","CR1000","123","Std.32","CPU:a.CR1","4","Hourly"\n'
        '"TIMESTAMP","RECORD","y"\n"TS","RN","Deg C"\n"","","Avg"',
        '"{a:%F %T}",{n},{y}',
    ),
    "compact dates": export("STATIONS_ID;MESS_DATUM;y;eor", "  433;{a:%Y%m%d%H};  {y};eor"),
    "compact start and end": export("TIMESTAMP_START,TIMESTAMP_END,y", "{a:%Y%m%d%H%M},{b:%Y%m%d%H%M},{y}"),
    "candles": export("open_time,y,close_time", "{epoch}000,{y},{epoch}999"),
    "a commented header": export("# Source: a station\n#\n# STN_ID,YYYYMMDD,HH,y\n#", "260,{a:%Y%m%d},{a.hour},{y}"),
    "details above": export("Name,Jo Doe\nAddress,1 Main St\nAccount,12345\n\nDate,Time,y", "{a:%F,%R},{y}"),
    "a summary below": export("time,y", "{a:%F %T},{y}", "\nMinimum,100.5\nMaximum,110.5\nExported by: admin, 2024"),
    "a site above parts": export(
        "Source,Id,Lat,Time Zone,Unit\nLab,1,39.7,0,W\nYear,Month,Day,Hour,y", "{a:%Y,%m,%d,%H},{y}"
    ),
    "annotated": export(
        "#group,true,true,false,false\n,_start,_stop,_time,y",
        ",2023-11-01T00:00:00Z,2023-12-01T00:00:00Z,{a:%FT%TZ},{y}",
    ),
    "a legend below": export(
        "time,y,id", "{a:%Y%m%d:%H%M},{y},1", "\ny: power, in W\n\nAll rights reserved, 2001-2023"
    ),
    "a total on top": export("time,y\nService total,3165", "{a:%F %T},{y}"),
    "epochs in camel case": export("y,createdAt", "{y},{epoch}000"),
    "german words": export("Zeitpunkt;y", "Mo, {a:%d.%m.%Y, %R} Uhr;{comma}"),
    "kibana": export("@timestamp,y", '"{a:%b %d, %Y @ %T}.000",{y}'),
    "sas": export("dt,y", "{a:%d%b%Y:%T},{y}"),
    "a buoy": export("#YY  MM DD hh mm y\n#yr  mo dy hr mn degT", "{a:%Y %m %d %H %M} {y}"),
    "commented units": export("# time,y\n# UTC,kW", "{a:%F %T},{y}"),
    "write.table": export('"time" "y" "site"', '"{n}" "{a:%F %T}" {y} "a b"'),
    "psql": export("        time         |   y\n---------------------+-------", " {a:%F %T} | {y}", "(30 rows)\n"),
    "markdown": export("| time | y |\n|:---|---:|", "| {a:%F %T} | {y} |"),
    "aligned": export("Station 7\ndate        time      y", "{a:%F  %T}  {y}"),
    "a sheet's padding": export(";;;\n;Report;;\n;;;\n;Zeit;y;", ";{a:%d.%m.%Y %R};{comma};", ";Summe;3165;\n;;;"),
}
DAILY = {
    "the time of the maximum": export('"TIMESTAMP","y","AirT_TMx"', '"{a:%F %T}",{y},"{peak:%F %T}"', step=DAY),
    "the clock of the maximum": export("Date,y,Time of max", "{a:%F},{y},{peak:%R}", step=DAY),
    "sunrise": export("day,sunrise,y", "{a:%F},{peak:%FT%R},{y}", step=DAY),
    "a fiscal year beside dates": export("FY,fiscal_quarter,date,y", "2010-11,3,{a:%F},{y}", step=DAY),
    "short years after an account": export("Konto;Buchungstag;y", "DE12;{a:%d.%m.%y};{comma}", step=DAY),
    "the same dates twice": export("Date,y,,Day,id", "{a:%F},{y},,{a:%F},1", step=DAY),
    "spans of days": export("Week,y", "{a:%F} - {b:%F},{y}", step=DAY),
    "three header lines": export("Price,y,id\nTicker,ABC,ABC\nDate,,", "{a:%F},{y},1", step=DAY),
}


@pytest.mark.parametrize("name", HOURLY | DAILY)
def test_an_export_gives_its_series(name):
    body, step = (HOURLY[name], HOUR) if name in HOURLY else (DAILY[name], DAY)
    first = read(body)
    for reading in (first, read(body, first.spec)):
        assert times(reading) == [f"{START + row * step:%FT%T}Z" for row in range(COUNT)]
        assert (reading.spec.targets, cells(reading, "y")) == (["y"], VALUES)


@pytest.mark.parametrize(
    ("name", "cell"), [("utc_offset", "+01:00"), ("offset", "1"), ("zone", "UTC+0100"), ("tz_cd", "CET")]
)
def test_a_column_of_offsets_is_read_once_the_model_says_how(name, cell):
    body = export(f"date,time,{name},y", f"{{b:%F,%R}},{cell},{{y}}")
    with pytest.raises(DataError, match=f"Column '{name}' gives a zone or an offset"):
        read(body)
    local, in_utc = read(body, time_column=["date", "time", name]), read(body, timezone="Etc/UTC")
    assert (times(local)[0], times(in_utc)[0]) == ("2023-11-13T00:00:00Z", "2023-11-13T01:00:00Z")
    assert local.spec.targets == in_utc.spec.targets == ["y"]


def test_offsets_in_minutes_are_not_taken_for_hours():
    with pytest.raises(DataError, match="not a date or time"):
        read("time,tz_offset,y\n2024-01-01 10:00,-300,1\n", time_column=["time", "tz_offset"])


def test_a_single_row_keeps_its_span():
    assert times(read("Date,Interval,y\n2024-01-01,09:00-10:00,1\n")) == ["2024-01-01T09:00:00Z"]


def test_a_command_that_repeats_its_two_header_lines():
    top = ["procs ------memory------ -system- -cpu-", " r  b   swpd   free   buff  in us"]
    rows = [f" 0  0    524 {763388 - 8 * row} 147216 {60 + row:3}  {row % 5}" for row in range(20)]
    reading = read("\n".join([*top, *rows[:12], *top, *rows[12:]]))
    assert cells(reading, "free") == [763388 - 8 * row for row in range(20)]
    assert reading.notes == ["Skipped line 1: above the table.", "Skipped lines 15 to 16: the header again."]


def test_years_win_over_the_day_of_the_export():
    for name in ("Year", "TIME_PERIOD"):
        reading = read(f"Updated,{name},y\n2024-03-15,2001,1\n2024-03-15,2002,2\n")
        assert times(reading) == ["2001-01-01T00:00:00Z", "2002-01-01T00:00:00Z"]
    cars = read("stream,date,year,y\na,2024-03-15,2001,1\nb,2024-03-15,2002,2\n", stream=None)
    assert cars.spec.time_column == "date"


def test_times_of_day_alone_are_noted():
    reading = read(
        "Linux 6.1 (host)\n\n12:00:01  CPU  %user  %idle\n12:10:01  all  1.5  98.5\n12:20:01  all  2.5  97.5\n"
    )
    assert cells(reading, "%user") == [1.5, 2.5]
    assert "has no dates" in reading.notes[-1]


NOTED = "Report\n\ntime,y\nUTC,kW\n2024-01-01,1\n\n# checked\n2024-01-02,2\ntime,y\n2024-01-03,3\nTotal,6\n"
NOTES = [
    "Skipped lines 1 to 2: above the table.",
    "Skipped line 4: under the header.",
    "Skipped line 6: blank.",
    "Skipped line 7: a comment.",
    "Skipped line 9: the header again.",
    "Skipped line 11: a total or a note at the foot.",
]


def test_every_skipped_line_is_noted():
    assert read(NOTED).notes == read(NOTED, read(NOTED).spec).notes == NOTES
    decoder = BatchDecoder("text/csv", max_decoded_bytes=LIMIT)
    assert sum(len(decoder.read(line.encode())) for line in NOTED.splitlines(True)) == 3
    assert decoder.read(b"", final=True).notes == NOTES


def test_notes_stay_short_however_much_is_skipped():
    (note,) = read("y,z\n" + "1,2\n\n" * 5000).notes
    assert len(note) < 200 and "10001" in note


@pytest.mark.parametrize("name", ["total", "mean", "Sum"])
@pytest.mark.parametrize(
    "body",
    [
        "stream,y\nnorth,1\nsouth,2\n{},3\n",
        "stream,z,y\nnorth,1,1\nsouth,1,2\n{},,3\n",
        "stream,time,y\nnorth,2024-01-01,1\nsouth,2024-01-01,2\n{},2024-01-01,3\n",
    ],
)
def test_a_stream_may_be_named_like_a_total(body, name):
    reading = read(body.format(name), stream=None)
    assert (reading.names, cells(reading, "y"), reading.notes) == (["north", "south", name], [1, 2, 3], [])


def test_a_total_is_skipped_where_it_can_be_no_event():
    for body, stream in [
        ("item,y\na,1\nb,2\nTotal,3\n", "s"),
        ("stream,time,y\na,2024-01-01,1\nb,2024-01-01,2\nTotal,,3\n", None),
    ]:
        reading = read(body, stream=stream)
        assert cells(reading, "y") == [1, 2] and reading.notes[0].startswith("Skipped line 4: a total")
    assert cells(read("item,y\na,1\nb,2\nTotal,3\n", targets=["y", "item"]), "item") == ["a", "b", "Total"]


def test_names_that_print_alike_are_one_stream():
    names = ["Café room", " Café room ", "Café\N{NO-BREAK SPACE}room", "Cafe\N{COMBINING ACUTE ACCENT}  room\t"]
    reading = read({"stream": [*names, '{a="x  y"}'], "y": 1}, stream=None)
    assert (reading.names, reading.events.counts.tolist()) == (["Café room", '{a="x  y"}'], [4, 1])


@pytest.mark.parametrize("name", ["stream", "site"])
def test_names_that_print_alike_are_one_series(name):
    assert len(read({name: ["a b", " a b", "a\N{NO-BREAK SPACE}b", ""] * 2, "y": 1}).events) == 8


def test_colour_codes_are_text():
    assert cells(read("y\n\x1b[31mé\x1b[0m\n"), "y") == ["\x1b[31mé\x1b[0m"]


def test_the_library_opens_a_workbook_past_its_hidden_sheet(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as workbook:
        hidden, visible, other = map(workbook.add_worksheet, ["Old", "New", "Other"])
        for sheet, values in ((hidden, [7, 8, 9]), (visible, [1.234, None, "NA", 2]), (other, [5])):
            sheet.write_column(0, 0, ["y", *values])
        visible.activate()
        hidden.hide()
    for source in (path, str(path)):
        reading = read_events(source, ModelSpec(), stream="s")
        assert cells(reading, "y") == [1.234, None, 2]
        assert reading.notes == ["Skipped line 3: blank.", "Read sheet 'New', and skipped 'Other'."]


def range_answer(name, *values):
    samples = [[1_700_000_000 + 10 * step, value] for step, value in enumerate(values)]
    labels = [{"job": job, "a.b": 'x"y', "empty": ""} | ({"__name__": name} if name else {}) for job in ("web", "db")]
    result = [{"metric": metric, "values": samples} for metric in labels]
    return {"status": "success", "data": {"resultType": "matrix", "result": result}}


@pytest.mark.parametrize(
    ("name", "fields", "column", "expected"),
    [
        ("depth", {}, "value", [10, 30, None, 70, 5]),
        ("requests_total", {}, "rate", [None, 2, None, 2, 0.5]),
        ("requests_total", {"targets": ["value"]}, "value", [10, 30, None, 70, 5]),
        ("bytes", {"targets": ["rate"]}, "rate", [None, 2, None, 2, 0.5]),
        (None, {"targets": ["rate"]}, "rate", [10, 30, None, 70, 5]),
    ],
)
def test_a_range_answer_reads_as_remote_write_would_have_sent_it(name, fields, column, expected):
    reading = read(range_answer(name, "10", "30", "+Inf", "70", "5"), stream=None, **fields)
    assert reading.names == ['{"a.b"="x\\"y",job="web"}', '{"a.b"="x\\"y",job="db"}']
    assert (reading.spec.targets, cells(reading, column)) == ([column], expected * 2)
    assert times(reading)[:2] == ["2023-11-14T22:13:20Z", "2023-11-14T22:13:30Z"]
