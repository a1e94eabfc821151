"""In whatever order rows come, each is kept, learned or counted as dropped."""

import json

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from bptt_engine import Learner, ModelSpec
from bptt_engine.engine import Engine
from bptt_engine.errors import DataError
from bptt_engine.state.layout import ANOMALIES_FILE, LIBRARY_LEDGERS
from tests.engine.driver import Driver

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("rare_audits")]

START, HOUR = 1_500_001_200, 3600
ROLES = {
    "outcomes": {"targets": [], "covariates": ["x"], "outcomes": ["y"]},
    "numbers": {"targets": ["y"], "covariates": ["x"], "horizon": 2},
}
LONG_WINDOWS = {"training": {"window_steps": 256, "replay": 0}}
"""For tests of thousands of steps, whose cost goes by the window."""


class Stream:
    def __init__(self, roles, every=HOUR, **fields):
        small = {"network": {"hidden_size": 4}, "training": {"replay": 0}, "time_column": "time"}
        self.learner, self.every = Learner(ModelSpec(**ROLES[roles] | small | fields), cache_bytes=1), every
        self.accepted = self.dropped = 0

    def send(self, steps, values=None, **options):
        steps = np.asarray(steps)
        values = np.asarray(steps if values is None else values, float)
        table = {"time": START + (steps * self.every).round().astype(int), "x": values, "y": values}
        receipt = self.learner.observe("s", table, **options)
        self.accepted += receipt["accepted"]
        self.dropped += receipt["dropped"]
        return receipt

    @property
    def scores(self):
        return self.learner.scores("s", 0, 100_000)

    @property
    def history(self):
        return (scores := self.scores)["time"], scores["columns"]["x"]["actual"]

    @property
    def values(self):
        return self.history[1]

    @property
    def trained(self):
        return self.learner.status()["steps_trained"]


@pytest.fixture(params=ROLES)
def roles(request):
    return request.param


@pytest.mark.parametrize(
    ("roles", "aggregate"),
    [("numbers", None), *(("outcomes", name) for name in ("sum", "mean", "max", "count", "last"))],
)
@settings(max_examples=6, phases=[Phase.generate])
@given(seed=st.integers(0, 10**6), pieces=st.sampled_from([2, 5, 25]), mixed=st.booleans())
def test_rows_in_any_order_leave_the_history_of_the_sorted_upload(roles, aggregate, seed, pieces, mixed):
    random = np.random.default_rng(seed)
    steps = np.flatnonzero(random.random(300) < 0.95)
    if aggregate:
        steps = np.sort(np.concatenate([steps, random.choice(steps, 100) + random.uniform(0, 0.9, 100)]))
    values = random.integers(0, 100, len(steps))
    fields = {"interval": "1h", "aggregate": aggregate, "learning": False, **LONG_WINDOWS}
    clean, shuffled = Stream(roles, **fields), Stream(roles, **fields)
    clean.send(steps, values, end_sequence=True)

    rows = random.permutation(len(steps)) if mixed else np.arange(len(steps))
    chunks = np.split(rows, np.sort(random.choice(np.arange(1, len(rows)), pieces, replace=False)))
    wrong = np.zeros(len(rows), bool) if aggregate else random.random(len(rows)) < 0.02
    for chunk in (chunks[number] for number in random.permutation(len(chunks))):
        shuffled.send(steps[chunk], values[chunk] + 1000 * wrong[chunk])
        if random.random() < 0.3:
            shuffled.learner.status("s")  # This commits, and evicts the stream.
    if wrong.any():
        shuffled.send(steps[wrong], values[wrong])
    shuffled.learner.observe("s", {}, end_sequence=True)

    assert (shuffled.accepted, shuffled.dropped) == (len(steps) + wrong.sum(), 0)
    assert shuffled.history[0] == clean.history[0]
    np.testing.assert_allclose(np.array(shuffled.values, float), np.array(clean.values, float), rtol=1e-12)


@pytest.mark.parametrize("live", [3, 20])
def test_history_after_live_rows_is_kept_scored_and_learned(roles, live):
    stream = Stream(roles)
    stream.send(range(500, 500 + live))
    assert stream.send(range(500))["dropped"] == 0
    assert stream.values == list(range(500 + live)) and stream.scores["step"][0] == 0
    assert None not in stream.scores["columns"]["y"]["expected"][64:]
    assert 460 < stream.trained <= 520


@pytest.mark.parametrize("order", [[5, 4, 3, 2, 1, 0], [5, 0, 1, 2, 3, 4], [5, 2, 0, 3, 1, 4]])
def test_history_from_before_the_kept_span_is_learned_once(order):
    stream, pages = Stream("outcomes", history_steps=256), np.arange(1200).reshape(6, -1)
    for page in order:
        stream.send(pages[page])
    assert stream.values == list(range(1200 - 256, 1200)) and stream.dropped == 0
    assert 1150 < (trained := stream.trained) <= 1200
    receipt = stream.send(pages[1])
    assert (receipt["late"], receipt["dropped"], stream.trained) == (200, 200, trained)
    assert "history_steps" in receipt["notes"][0]
    assert (stream.send(range(1201))["dropped"], stream.values[-1]) == (0, 1200)


@pytest.mark.parametrize(("roles", "aggregate"), [("numbers", None), ("outcomes", "sum")])
@pytest.mark.parametrize(("fast_rows", "ahead", "dropped"), [(2, 5000, 2), (2, 1000, 0), (20, 1000, 0)])
@pytest.mark.parametrize("rows_a_request", [1, 30])
def test_a_stream_outlives_a_fast_clock(roles, aggregate, fast_rows, ahead, dropped, rows_a_request):
    stream = Stream(roles, interval="1h", aggregate=aggregate, **LONG_WINDOWS)
    stream.send(range(1, 100))
    stream.send(np.arange(100, 100 + fast_rows) + ahead)
    for steps in np.arange(120, 150).reshape(-1, rows_a_request):
        stream.send(steps)
    gap = [0 if aggregate else None] * 20
    assert stream.values == [*range(1, 100), *gap, *range(120, 149 if aggregate else 150)]
    assert stream.dropped == dropped
    if not dropped:
        stream.send(range(150, 1096), end_sequence=True)
        assert stream.values[-fast_rows:] == list(range(1100, 1100 + fast_rows))


@pytest.mark.parametrize("order", [(0, 1, 3, 2), (2, 0, 1, 3), (2, 1, 0, 3)])
def test_a_sum_is_zero_without_rows_and_unknown_without_values_in_any_order(order):
    stream = Stream("outcomes", interval="1h", aggregate="sum", history_steps=8192, learning=False, **LONG_WINDOWS)
    pages = [([0, 3], [1, 2]), ([2500, 2503], [3, 4]), ([5000, 5001, 5005], [5, 6, 7]), ([2, 5003], [np.nan] * 2)]
    for page in order:
        stream.send(*pages[page])
    stream.learner.observe("s", {}, end_sequence=True)
    given = {step: None if np.isnan(value) else value for page in pages for step, value in zip(*page, strict=True)}
    assert stream.values == [given.get(step, 0) for step in range(5006)]


@pytest.mark.parametrize("rows_a_request", [1, 2, 8, 48])
def test_rows_that_wait_for_their_steps_keep_the_values_that_later_ones_lack(rows_a_request):
    stream, steps = Stream("outcomes"), np.array([*range(42), 200, 201])
    rows = [{"time": START + HOUR * step, "x": step, "y": None} for step in steps.tolist()]
    for at in (42, 15, 3, 3):
        rows.insert(at + 1, rows[at] | {"x": None, "y": -steps[at].item()})
    for first in range(0, len(rows), rows_a_request):
        stream.learner.observe("s", rows[first : first + rows_a_request])
    labels = stream.scores["columns"]["y"]["actual"]
    assert [value for value in stream.values if value is not None] == steps.tolist()
    assert [(step, label) for step, label in enumerate(labels) if label] == [(3, -3), (15, -15), (200, -200)]


def test_a_mean_that_waited_ahead_keeps_its_weight():
    stream = Stream("outcomes", interval="1h", aggregate="mean")
    stream.send(range(20))
    stream.send([500, 500.1, 500.2, 501, 501.1], [1, 1, 1, 2, 2])
    stream.send(range(20, 500))
    stream.send([500.3, 501.2], [5, 8], end_sequence=True)
    assert stream.values[-2:] == [2, 4]


def test_a_gap_longer_than_the_history_can_be_filled_from_its_end():
    stream = Stream("outcomes", history_steps=256)
    for steps in (range(20), range(1000, 1100), range(900, 1000)):
        stream.send(steps)
    assert (stream.values, stream.dropped) == (list(range(900, 1100)), 0)


@pytest.mark.parametrize(("seconds", "interval"), [(10, "10s"), (60, "1m"), (HOUR, "1h"), (24 * HOUR, "1d")])
@pytest.mark.parametrize("rows_a_request", [1, 24])
def test_an_interval_that_trial_rows_gave_is_outgrown(roles, seconds, interval, rows_a_request):
    stream, later = Stream(roles, every=1), 2 * seconds + seconds * np.arange(1, 25)
    stream.send(range(16))
    notes = [note for steps in later.reshape(-1, rows_a_request) for note in stream.send(steps).get("notes", [])]
    assert len(notes) == 1 and f"is now {interval}" in notes[0]
    assert stream.learner.status("s")["interval"] == interval
    assert stream.values[-24:] == later.tolist()


@pytest.mark.parametrize(("interval", "stride", "hours"), [("30m", 0.5, [38, None, 39, None]), ("2h", 2, [36, 38])])
def test_a_stream_takes_up_a_new_interval_with_its_next_row(interval, stride, hours):
    stream, later = Stream("numbers", interval="1h"), 40 + stride * np.arange(20)
    stream.send(range(39 if stride > 1 else 40))
    stream.learner.revise(stream.learner.spec.patched({"interval": interval}))
    assert f"is now {interval}" in stream.send(later)["notes"][0]
    assert stream.values[-20 - len(hours) :] == [*hours, *later] and stream.dropped == 0
    ledger = LIBRARY_LEDGERS.read(stream.learner._storage, np.array([0]))
    assert ledger["clock"].tobytes() == stream.learner._engine.clocks(np.array([0])).tobytes()


@pytest.mark.parametrize(("fields", "interval"), [({}, "event"), ({"aggregate": "sum"}, "1d")])
def test_an_interval_that_the_history_cannot_follow_is_refused(fields, interval):
    stream = Stream("outcomes", interval="1h", **fields)
    stream.send(range(3))
    with pytest.raises(DataError, match="interval cannot change"):
        stream.learner.spec.patched({"interval": interval})


def test_days_keep_their_dates_in_a_new_timezone_and_new_seasons_act_at_once():
    learner, days = Learner(ModelSpec(horizon=5)), np.datetime64("2024-01-01") + np.arange(61)
    learner.observe("s", {"date": days[:60], "y": np.arange(60) % 5})
    learner.revise(learner.spec.patched({"timezone": "America/New_York", "seasons": [5]}))
    assert learner.status("s")["seasons"] == [5]
    assert learner.observe("s", {"date": days[60:], "y": [0]})["late"] == 0
    forecast = learner.forecast("s")
    assert (forecast["first_step"], forecast["time"][0]) == (61, "2024-03-02T00:00:00-05:00")
    assert forecast["columns"]["y"]["median"] == pytest.approx([1, 2, 3, 4, 0], abs=0.7)


def test_a_slow_spell_of_an_old_stream_keeps_its_interval():
    stream = Stream("outcomes")
    for steps in (range(500), range(500, 700, 10), range(700, 750)):
        stream.send(steps)
    assert (stream.learner.status("s")["interval"], len(stream.values)) == ("1h", 750)


def test_rows_of_another_interval_that_cannot_be_followed_are_refused():
    stream = Stream("outcomes", every=60)
    with pytest.raises(DataError, match="aggregate"):
        stream.send([*range(0, 10_000, 10), *range(10_000, 10_040)])
    stream.send(range(16))
    with pytest.raises(DataError, match=r"interval of 1m.*about 60 steps apart"):
        stream.send(range(-12_000, 0, 60))


def test_a_row_that_loses_its_step_is_counted():
    stream = Stream("outcomes")
    receipt = stream.send([*range(30), 29.2])
    assert (receipt["dropped"], stream.values[-1]) == (1, 29.2) and "aggregate" in receipt["notes"][0]


@pytest.mark.parametrize(
    ("aggregate", "step"), [("sum", 12), ("count", 4), ("mean", 3), ("min", 1), ("max", 6), ("last", 1)]
)
@pytest.mark.parametrize("commits", [False, True])
def test_late_rows_are_merged_into_their_steps(aggregate, step, commits):
    stream = Stream("outcomes", interval="1h", aggregate=aggregate)
    for part, value in enumerate([2, 3, 6, 1]):
        stream.send(np.arange(200) + part / 10, [value] * 200)
        assert not commits or stream.values
    assert stream.values == pytest.approx([step] * 199)


def spiky_driver():
    driver, values = Driver(time_column="time", interval="1h", training={"replay": 0}), np.sin(np.arange(900) / 4)
    values += np.random.default_rng(0).normal(0, 0.05, 900)
    values[700] = 50
    driver.send(0, values[50:], np.arange(50, 900))
    driver.commit()
    return driver, values


def test_numbers_keep_their_alarms_and_what_was_expected_when_renumbered():
    driver, values = spiky_driver()
    issued = driver.results.scores(0)["columns"]["y"]["expected"]
    driver.send(0, values[:50], np.arange(50))
    driver.catch_up()
    driver.commit()
    assert driver.results.scores(0)["columns"]["y"]["expected"][51:] == issued[1:]
    alarms = json.loads(driver.storage.files[ANOMALIES_FILE])
    assert [alarm["step"] for alarm in alarms if alarm["actual"] == 50] == [700]


def test_a_new_threshold_leaves_past_steps_as_they_were():
    stream = Stream("outcomes")
    noise = np.random.default_rng(0).normal(size=1400)
    stream.send(range(1000), noise[:1000])
    before = stream.scores["is_anomaly"]
    stream.learner.revise(stream.learner.spec.patched({"anomaly_threshold": 1e-4}))
    assert stream.scores["is_anomaly"] == before
    stream.send(range(1000, 1400), 5 * noise[1000:])
    flags, scores = stream.scores["is_anomaly"], stream.scores["anomaly_score"]
    assert flags == before + [score >= 1e-4 for score in scores[1000:]]
    assert before != [score is not None and score >= 1e-4 for score in scores[:1000]]


@pytest.mark.parametrize("threshold", [0.01, 0.9999])
def test_a_rebuild_judges_past_steps_by_the_threshold_that_they_had(threshold):
    values = np.random.default_rng(0).normal(size=500)
    values[400:403] = 12
    twins = [Stream("numbers", learning=False) for _ in range(2)]
    for stream in twins:
        stream.send(range(500), values)
    twins[0].learner.revise(twins[0].learner.spec.patched({"anomaly_threshold": threshold}))
    for stream in twins:
        stream.send([200], [0.5])
        stream.learner.catch_up()
    assert twins[0].scores == twins[1].scores
    assert twins[0].learner.anomalies() == twins[1].learner.anomalies()
    assert np.flatnonzero(twins[0].scores["is_anomaly"]).tolist() == [400]


def test_an_older_event_does_not_move_the_newest_time_back():
    stream = Stream("numbers", interval="event")
    stream.send([5, 6])
    newest = stream.learner.status("s")["last_event"]
    stream.send([2])
    assert stream.learner.status("s")["last_event"] == newest == stream.scores["time"][1]


def test_rows_that_an_interrupt_kept_from_the_engine_can_be_sent_again(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    stream = Stream("outcomes", interval="1h", aggregate="sum")
    stream.send(range(20))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "process", interrupt)
        stream.send(range(20, 40))
    assert stream.send(range(20, 40))["late"] == 0 and stream.values == list(range(39))
