from datetime import UTC, date, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine.errors import DataError
from bptt_engine.events import Events
from bptt_engine.intervals import DAY, HOUR, MINUTE, SECOND
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import CLOCK, COURSE
from bptt_engine.timeline import grid
from bptt_engine.timeline.clock import month_of, month_start, zone_table
from bptt_engine.timeline.upcoming import upcoming_steps
from tests.engine.tables.reading import events_at, moments, timed


class Stream:
    """Follows placements as a learner does, and records which time got which step."""

    def __init__(self, **fields):
        self.spec, self.clocks = timed(**fields), np.zeros(1, CLOCK)
        self.held, self.placed, self.late = [], [], 0

    def send(self, when, end=False):
        placement = grid.place(self.spec, self.clocks, events_at(when, end))

        def time_of(source):
            return int(when[source]) if source >= 0 else self.held[-1 - source]

        self.placed += zip(placement.steps.tolist(), map(time_of, placement.sources), strict=True)
        self.held = [time_of(source) for source in placement.held_sources[0, : self.clocks["held"][0]]]
        self.late += placement.late[0]
        return self

    @property
    def steps(self):
        return [step for step, _ in self.placed]

    @property
    def interval(self):
        return grid.describe_interval(self.spec, self.clocks[0])

    def time_of(self, step):
        return grid.format_times(grid.step_times(self.spec, self.clocks[0], np.array([step])))[0]


def micros(dates):
    return np.asarray(dates).astype("datetime64[us]").astype(int)


MONTH_STARTS = np.datetime64("2019-11") + np.arange(60)


@pytest.mark.parametrize(
    ("when", "interval", "next_time", "seasons"),
    [
        (moments("2024-01-01", 20, "1s"), "1s", "2024-01-01T00:00:20Z", [60, 3600]),
        (moments("2024-01-01", 20, "1m"), "1m", "2024-01-01T00:20:00Z", [60, 1440]),
        (moments("2024-01-01T00:02", 20, "5m"), "5m", "2024-01-01T01:42:00Z", [288, 2016]),
        (moments("2024-01-01", 20, "7m"), "7m", "2024-01-01T02:20:00Z", [1440, 0]),
        (moments("2024-01-01T00:30", 20, "1h"), "1h", "2024-01-01T20:30:00Z", [24, 168]),
        (moments("2024-01-01", 20, "1D"), "1d", "2024-01-21T00:00:00Z", [7, 365]),
        (micros(np.busday_offset("2024-01-01", np.arange(20))), "1bd", "2024-01-29T00:00:00Z", [5, 0]),
        (moments("2024-01-03", 20, "7D"), "1w", "2024-05-22T00:00:00Z", [52, 0]),
        (moments("2020-01-01", 20, "30D"), "30d", "2021-08-23T00:00:00Z", [0, 0]),
        (micros(MONTH_STARTS[:20]), "1mo", "2021-07-01T00:00:00Z", [12, 0]),
        (micros(MONTH_STARTS[1:21]) - DAY, "1mo", "2021-07-31T00:00:00Z", [12, 0]),
        (micros(MONTH_STARTS[::3]), "1q", "2024-11-01T00:00:00Z", [4, 0]),
        (micros(np.datetime64("1960") + np.arange(20)), "1y", "1980-01-01T00:00:00Z", [0, 0]),
    ],
)
def test_regular_times_get_their_interval_and_consecutive_steps(when, interval, next_time, seasons):
    stream = Stream().send(when)
    assert (stream.interval, stream.steps, stream.time_of(20)) == (interval, list(range(20)), next_time)
    assert grid.step_times(stream.spec, stream.clocks[0], np.arange(20)).tolist() == when.tolist()
    assert grid.calendar_seasons(stream.spec, stream.clocks).tolist() == [seasons]


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("jitter", [2 * SECOND, 5 * MINUTE, 12 * MINUTE])
def test_a_jittery_sensor_with_holes_is_hourly(seed, jitter):
    rng = np.random.default_rng(seed)
    kept = np.flatnonzero(rng.random(100) > 0.15)
    stream = Stream().send(moments("2024-01-01", 100)[kept] + rng.integers(-jitter, jitter, len(kept)))
    assert (stream.interval, stream.steps, stream.late) == ("1h", (kept - kept[0]).tolist(), 0)


@pytest.mark.parametrize("aggregate", [None, "sum"])
@given(st.lists(st.sampled_from([60] * 12 + [0, 29, 30, 31, 90, 120, -60, -120]), min_size=20, max_size=80))
def test_the_fast_path_leaves_the_clock_as_the_slow_one_would(aggregate, minutes):
    """A day is no fixed interval, so its rows all take the slow path."""
    found = []
    for interval, minute in (("1h", MINUTE), ("1d", 24 * MINUTE)):
        spec, clocks = timed(interval=interval, aggregate=aggregate), np.zeros(1, CLOCK)
        placed = grid.place(spec, clocks, events_at(1000 * DAY + np.cumsum([0, *minutes]) * minute, False))
        course = clocks.view(COURSE)[["rows", "stride", "strides", "gap_rows"]]
        found.append((placed.steps.tolist(), clocks[["next_step", "trusted_index"]].tolist(), course.tolist()))
    assert found[0] == found[1]


def test_mostly_missing_steps_do_not_double_the_interval():
    hours = np.cumsum([0, 2, 1, 2, 3, 2, 1, 2, 2, 4, 1, 2, 2, 3, 2, 2])
    assert Stream().send(hours * HOUR).steps == hours.tolist()


def test_rows_wait_for_sixteen_distinct_times():
    when = moments("2024-01-01", 16)
    stream = Stream().send(when[:15]).send(when[3:5])
    assert (stream.steps, stream.late, stream.interval) == ([], 2, None)
    assert upcoming_steps(stream.spec, stream.clocks, np.zeros(1, np.int64)).times[0, 0] == when[15]
    assert stream.send(when[15:]).steps == list(range(16))


def test_an_end_settles_with_what_there_is():
    when = moments("2024-01-01", 6, "15m")
    stream = Stream().send(when[:1], end=True).send(when[:1], end=True).send(when[1:], end=True)
    assert (stream.steps, stream.interval, stream.late) == ([0, *range(6)], "15m", 1)


def test_days_follow_local_time_across_daylight_saving():
    berlin = ZoneInfo("Europe/Berlin")
    when = [int(datetime(2024, 3, day, tzinfo=berlin).timestamp()) * SECOND for day in range(10, 32)]
    stream = Stream(timezone="Europe/Berlin").send(when)
    assert (stream.time_of(21), stream.time_of(22)) == ("2024-03-30T23:00:00Z", "2024-03-31T22:00:00Z")


def test_offsets_agree_with_zoneinfo():
    for name in ("America/New_York", "Australia/Lord_Howe", "Africa/Casablanca", "Asia/Kolkata", "UTC"):
        changes, offsets = zone_table(name)
        for second in np.random.default_rng(0).integers(0, 2 * 10**9, 200).tolist():
            expected = datetime.fromtimestamp(second, UTC).astimezone(ZoneInfo(name)).utcoffset().total_seconds()
            assert offsets[np.searchsorted(changes, second * SECOND, "right") - 1] == expected * SECOND


@given(st.dates(date(1000, 1, 1), date(9000, 1, 1)))
@settings(deadline=None)
def test_month_arithmetic_agrees_with_the_calendar(day):
    epoch, month = date(1970, 1, 1), (day.year - 1970) * 12 + day.month - 1
    assert (month_of((day - epoch).days), month_start(month)) == (month, (day.replace(day=1) - epoch).days)


@pytest.mark.parametrize("interval", [None, "1h"])
@pytest.mark.parametrize("position", [0, 1, 7, 15, 16, 30])
def test_one_mistyped_date_makes_no_later_row_late(position, interval):
    when, stream = moments("2014-01-01", 60), Stream(interval=interval)
    stream.send(when[:position]).send(moments("2024-01-01", 1)).send(when[position:])
    true_steps = [step for step, time in stream.placed if time in when]
    assert np.diff(true_steps).tolist() == [1] * 59 and stream.late <= 1
    assert stream.time_of(true_steps[-1] + 1) == "2014-01-03T12:00:00Z"


def test_a_mistyped_date_that_ends_a_sequence_is_survived():
    when = moments("2014-01-01", 40)
    stream = Stream().send([*when[:20], *moments("2024-01-01", 1)], end=True).send(when[20:])
    assert stream.steps[-20:] == list(range(20, 40)) and stream.late == 0


@pytest.mark.parametrize(("start", "rows"), [("2023-12-31", 2), ("2015-01-01", 5)])
def test_a_second_row_confirms_a_gap_unless_it_would_cost_the_history(start, rows):
    later = moments("2024-01-01", rows, "1m")
    stream = Stream().send(moments(start, 20, "1m")).send(later[:-1])
    assert (len(stream.steps), stream.held) == (20, later[:-1].tolist())
    assert stream.send(later[-1:]).time_of(stream.steps[-1]) == f"2024-01-01T00:0{rows - 1}:00Z"


def test_a_row_before_the_first_step_renumbers_the_stream():
    when = moments("2024-01-01", 30)
    stream = Stream().send(np.delete(when[1:], 20)).send(when[[0, 21]])
    assert (stream.steps[-3:], stream.late, stream.time_of(0)) == ([28, 0, 21], 2, "2024-01-01T00:00:00Z")


def test_aggregate_floors_to_round_local_boundaries():
    stream = Stream(interval="1h", aggregate="sum", timezone="Asia/Kolkata")
    stream.send(moments("2024-01-01T00:10", 8, "10m"))
    assert (stream.steps, stream.late, stream.time_of(0)) == ([0, 0, 1, 1, 1, 1, 1, 1], 0, "2023-12-31T23:30:00Z")
    months = Stream(interval="1q", aggregate="sum").send(micros(["2024-02-20", "2024-03-31T23", "2024-04-01"]))
    assert (months.steps, months.time_of(0)) == ([0, 0, 1], "2024-01-01T00:00:00Z")


def test_the_end_of_a_categorical_sequence_takes_a_step():
    when = moments("2024-01-01", 4)
    for interval in ("1h", "event"):
        stream = Stream(interval=interval, categorical=["y"]).send(when[:2], end=True).send([], end=True)
        assert stream.send(when[2:]).steps == [0, 1, 3, 4]


def test_streams_share_calendar_phases():
    first, second = Stream().send(moments("2024-01-01", 16)), Stream().send(moments("2024-01-09T05", 16))
    origins = grid.calendar_origins(first.spec, np.concatenate([first.clocks, second.clocks]))
    assert (origins % 168).tolist() == [0, 29]


GAPS = st.lists(st.sampled_from([0, 20, 60, 60, 60, 60, 61, 120, 6000, 10**6]), min_size=1, max_size=60)
FIELDS = st.sampled_from([{}, {"interval": "1h"}, {"interval": "1h", "aggregate": "sum"}, {"interval": "event"}])


@given(GAPS, st.lists(st.integers(0, 60), max_size=6), FIELDS, st.booleans())
@settings(deadline=None)
def test_steps_do_not_depend_on_how_rows_are_cut(gaps, cuts, fields, end):
    when, pieces = np.cumsum(gaps) * MINUTE, Stream(**fields)
    for start, stop in pairwise([0, *sorted(cuts), 60]):
        pieces.send(when[start:stop])
    whole = Stream(**fields).send(when, end)
    pieces.send([], end)
    assert (pieces.placed, pieces.held, pieces.late) == (whole.placed, whole.held, whole.late)
    assert pieces.clocks.tobytes() == whole.clocks.tobytes()


@given(st.lists(GAPS, min_size=2, max_size=4))
@settings(deadline=None)
def test_streams_in_one_call_do_not_affect_each_other(streams):
    whens = [np.cumsum(gaps) * MINUTE for gaps in streams]
    counts, joined = np.array(list(map(len, whens))), np.concatenate(whens)
    events = Events(counts, np.zeros(len(counts), bool), np.ones((len(joined), 1)), joined)
    together = grid.place(timed(), np.zeros(len(counts), CLOCK), events)
    alone = [row for when in whens for row in Stream().send(when).placed]
    assert list(zip(together.steps.tolist(), joined[together.sources].tolist(), strict=True)) == alone


@pytest.mark.parametrize(("written", "kept"), [("60min", "1h"), ("2 hours", "2h"), ("3mo", "1q"), ("D", "1d")])
def test_an_interval_has_one_spelling(written, kept):
    assert ModelSpec(interval=written).interval == kept


@pytest.mark.parametrize("written", ["1M", "0s", "1.5h", "soon", "99y", ""])
def test_a_doubtful_interval_is_refused(written):
    with pytest.raises(DataError, match="interval"):
        ModelSpec.parse({"interval": written})
