from datetime import UTC, datetime, timedelta

import pytest

from bptt_engine.errors import DataError
from tests.engine.tables.reading import cells, read, times


def at(*spelled, **fields):
    return read({"time": list(spelled), "y": list(range(len(spelled)))}, **fields)


@pytest.mark.parametrize(
    "spelled",
    [
        *("2024-03-15T14:30:00Z", "2024-03-15 14:30", "2024-03-15t14:30:00.000000000z", " 2024-03-15 14:30:00 UTC"),
        *("2024-03-15T20:00+05:30", "2024-03-15 09:30:00 -0500", "2024-03-15 15:30:00+01", "2024-03-15 15:30 CET"),
        *("20240315T143000Z", "202403151430", "2024/3/15 14:30", "2024年3月15日 14:30", "15.03.2024 14.30.00"),
        *("15/03/24 14:30", "3/15/2024 2:30 PM", "3/15/2024, 2:30:00\u202fpm", "15-Mar-2024 14:30"),
        *("March 15th, 2024 at 2:30pm", "15. März 2024 14:30", "Fri, 15 Mar 2024 14:30:00 GMT"),
        *("15/Mar/2024:07:30:00 -0700", "Fri Mar 15 14:30:00 2024", "Fri Mar 15 2024 15:30:00 GMT+0100 (CET)"),
        *(1710513000, "1710513000", 1710513000000, 1710513000000000, 1710513000000000000, 45366.604167),
    ],
)
def test_spellings_of_one_instant(spelled):
    first = at(spelled)
    assert times(first) == times(at(spelled, spec=first.spec)) == ["2024-03-15T14:30:00Z"]


@pytest.mark.parametrize(
    "spelled", ["2024-04", "2024M04", "Apr 2024", "04/2024", "2024-Q2", "Q2 2024", 20240401, 202404]
)
def test_spellings_of_a_period(spelled):
    assert times(read({"date": spelled, "y": 1})) == ["2024-04-01T00:00:00Z"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("Date;Time;y\n15/03/2004;18.00.00;1\n", "2004-03-15T18:00:00Z"),
        ("day,clock,y\n2024-03-15,6:05 PM,1\n", "2024-03-15T18:05:00Z"),
        ("date,hr,y\n2024-03-15,24,1\n", "2024-03-16T00:00:00Z"),
        ("year,month,day,hour,minute,y\n2024,3,15,7,5,1\n", "2024-03-15T07:05:00Z"),
        ("Year,Month,y\n1958,March,1\n", "1958-03-01T00:00:00Z"),
        ("year,quarter,y\n1958,Q3,1\n", "1958-07-01T00:00:00Z"),
        ("Week,y\n20240311,1\n", "2024-03-11T00:00:00Z"),
        ("year,month,date,y\n1958,3,1958.21,1\n", "1958-03-01T00:00:00Z"),
        ("year,y\n1958,1\n", "1958-01-01T00:00:00Z"),
        ("Date,Time,y\n2012-01-01,2011-12-31T13:00:00Z,1\n", "2011-12-31T13:00:00Z"),
        ("time,y\n1710513000.25,1\n", "2024-03-15T14:30:00.250Z"),
    ],
)
def test_time_columns_are_found_and_joined(body, expected):
    reading = read(body)
    assert (times(reading), reading.spec.targets) == ([expected], ["y"])
    assert times(read(body, reading.spec)) == [expected]


@pytest.mark.parametrize(
    "spelled",
    [
        ["01/02/2024 10:00", "01/02/2024 11:00"],
        [f"{day:02}/01/2024" for day in range(1, 13)],
        [f"24-01-{day:02}" for day in range(13, 25)],
        ["01/01/2024"],
    ],
)
def test_an_ambiguous_order_asks_for_time_format(spelled):
    with pytest.raises(DataError, match="time_format"):
        at(*spelled)


@pytest.mark.parametrize(("pattern", "order"), [("%d/%m/%Y %H:%M", "day_first"), ("%m/%d/%Y %H:%M", "month_first")])
def test_regular_steps_settle_the_order_and_later_chunks_keep_it(pattern, order):
    spelled = [(datetime(2024, 2, 3) + timedelta(hours=hour)).strftime(pattern) for hour in range(49)]
    spec = at(*spelled[:48]).spec
    assert spec.time_format == order
    assert times(at(spelled[48], spec=spec)) == times(at(spelled[48], time_format=pattern)) == ["2024-02-05T00:00:00Z"]
    assert times(at("2024-02-05T00:00:00Z", spec=spec)) == ["2024-02-05T00:00:00Z"]


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("15/03/2024", "03/16/2024"),
        ("2024-03-15", "03/04/2024"),
        ("2024-03-15", 1710513000),
        (1710513000, 1710513000000),
        (1710513000000, 1710513000),
    ],
)
def test_a_model_has_one_time_format(first, later):
    with pytest.raises(DataError, match="time_format"):
        at(later, spec=at(first).spec)


@pytest.mark.parametrize("faulty", ["2024-02-30", "2024-01-02 25:00", "2024-01-02 10:00 CST", "soon", None, 7])
def test_a_faulty_time_is_refused_with_its_row(faulty):
    with pytest.raises(DataError, match="Row 2, column 'time'"):
        at("2024-01-01", faulty, "2024-01-03")


def test_more_than_a_day_ahead_is_refused():
    assert len(at((datetime.now(UTC) + timedelta(hours=23)).isoformat()).events) == 1
    with pytest.raises(DataError, match="future"):
        at((datetime.now(UTC) + timedelta(hours=25)).isoformat())


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    "clocks", [["01:00", "02:00", "02:00", "03:00"], ["02:00", "02:30", "02:00", "02:30", "03:00"]]
)
def test_the_order_of_rows_tells_the_repeated_autumn_hour_apart(clocks, direction):
    rows = [{"time": f"2023-10-29 {clock}", "y": row} for row, clock in enumerate(clocks)]
    reading = read(rows[::direction], timezone="Europe/Berlin")
    assert cells(reading, "y") == list(range(len(clocks)))
    assert len(set(times(reading))) == len(clocks) and times(reading)[-1] == "2023-10-29T02:00:00Z"


@pytest.mark.parametrize("versions", [["1.2.10", "1.2.11"], ["14.2.10", "10.15.11"]])
def test_versions_are_no_dates(versions):
    assert read({"y": 1.5, "version": versions}).spec.time_column is None


def test_what_only_differs_between_streams_is_not_their_time():
    now, made = ["2024-01-01 10:00", "2024-01-01 11:00"], ["2020-01-01 03:00", "2021-01-01 04:00"]
    devices = {"stream": ["a", "b"] * 2, "created_at": made * 2, "updated_at": sorted(now * 2), "y": 1}
    cars = {"stream": ["a", "b"], "year": [2015, 2019], "updated_at": now[0], "y": 1}
    assert read(devices, stream=None).spec.time_column == read(cars, stream=None).spec.time_column == "updated_at"


@pytest.mark.parametrize(
    "spelled",
    [
        ["2024-01-01 22:00", "2024-01-01 23:00", "2024-01-02"],
        ["2024-01-01 10:00:00.5", "2024-01-01 10:00:00.25", "2024-01-01 10:00:00"],
        ["2024/3/30", "2024/3/31", "2024/4/1"],
        ["2024-01-01 22", "2024-01-01 23", "2024-01-02 0"],
    ],
)
def test_a_last_time_may_rightly_be_shorter(spelled):
    assert len(set(times(at(*spelled)))) == 3


def test_a_nightly_time_is_no_duration():
    body = {"date": ["2024-01-01", "2024-01-02"], "time": ["02:00:03", "02:00:05"], "y": 1}
    assert times(read(body))[-1] == "2024-01-02T02:00:05Z"


def test_spreadsheet_serials_of_quarter_days():
    assert times(at(45362, 45362.25, 45362.5))[1] == "2024-03-11T06:00:00Z"


def test_an_offset_wins_over_the_models_zone():
    reading = at("2024-07-01 12:00", "2024-07-01T12:00Z", timezone="Europe/Berlin")
    assert times(reading) == ["2024-07-01T10:00:00Z", "2024-07-01T12:00:00Z"]
