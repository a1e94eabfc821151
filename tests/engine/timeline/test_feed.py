"""Rows become steps: held, late, missing and aggregated ones, however they are chunked."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine import Learner, ModelSpec
from bptt_engine.state.layout import REPORT_FILE, CoreSizes, EngineRecords, Layout
from bptt_engine.state.report import Report
from bptt_engine.state.snapshot import Snapshot
from bptt_engine.state.storage import Changes, MemoryStorage

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("rare_audits")]

START, HOUR = np.datetime64("2020-01-06", "us"), np.timedelta64(1, "h")
SMALL = {"horizon": 4, "network": {"hidden_size": 8}, "training": {"replay": 0}}
FROZEN = {"learning": False, "training": {"window_steps": 256}}
"""For tests of thousands of steps, whose cost goes by the window."""


def small(**fields):
    return Learner(ModelSpec(**SMALL | fields))


def send(learner, hours, values, **options):
    learner.observe("s", {"time": START + np.asarray(hours) * HOUR, "y": np.asarray(values, float)}, **options)


def actual(learner, first=0, limit=100_000):
    return learner.scores("s", first, limit)["columns"]["y"]["actual"]


def restarted(learner, folder):
    learner.save(folder / "model")
    return Learner.load(folder / "model", cache_bytes=1)


def test_rows_wait_for_their_interval_and_are_answered_meanwhile(tmp_path):
    learner = small()
    send(learner, [0], [5])
    assert learner.forecast("s")["columns"]["y"]["median"] == [5] * 4
    send(learner, [2, 1], [7, 6])
    forecast = learner.forecast("s")
    assert (forecast["status"], forecast["first_step"]) == ("warming_up", 3)
    assert forecast["time"][0] == "2020-01-06T03:00:00Z"
    assert forecast["columns"]["y"]["median"] == pytest.approx([8, 9, 10, 11], abs=1.5)
    assert learner.scores("s")["columns"]["y"] == {"actual": [5, 6, 7], "expected": [None, 5, 6]}
    assert learner.status("s")["interval"] is None

    learner = restarted(learner, tmp_path)
    send(learner, range(4, 20), range(9, 25))
    assert actual(learner) == [5, 6, 7, None, *range(9, 25)]
    assert learner.status("s")["interval"] == "1h"


def test_a_mistyped_date_is_dropped_and_a_real_gap_is_kept():
    learner = small()
    send(learner, range(20), range(20))
    send(learner, [9000], [-1])
    send(learner, [20], [20])
    send(learner, [120], [120])
    send(learner, [121], [121])
    assert actual(learner) == [*range(21), *[None] * 99, 120, 121]
    scores = learner.scores("s", 50, 1)
    assert (scores["time"], scores["surprise"], scores["is_anomaly"]) == (["2020-01-08T02:00:00Z"], [None], [False])


@pytest.mark.parametrize("history_steps", [1, 10_000_000])
def test_a_gap_of_years_of_seconds_costs_no_more_than_a_short_one(history_steps, tmp_path):
    learner, seconds = small(history_steps=history_steps), np.append(np.arange(100), 10**8 + np.arange(100))
    learner.observe("s", {"time": START + seconds * np.timedelta64(1, "s"), "y": seconds * 1.0})
    assert actual(learner) == list(range(10**8, 10**8 + 100))
    assert learner.status()["steps_trained"] <= 200
    assert learner.forecast("s")["time"][0] == "2023-03-08T09:48:20Z"
    learner.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size - len(learner.snapshot()) < 600_000  # The replay, and a copy of weights.


@pytest.mark.parametrize("restart", [False, True])
def test_late_rows_revise_history_inside_the_ring_and_beyond(restart, tmp_path):
    learner, hours = small(history_steps=5000, **FROZEN), np.setdiff1d(np.arange(6000), [1100, 5900])
    send(learner, hours, hours)
    issued = learner.scores("s", 0, 5000)["columns"]["y"]["expected"]
    learner = restarted(learner, tmp_path) if restart else learner
    for hour in (5, 1100, 1200, 5900, 5950):
        send(learner, [hour], [-hour])
    send(learner, [5960], [np.nan])

    learner = restarted(learner, tmp_path) if restart else learner
    assert actual(learner) == [-hour if hour in (1100, 1200, 5900, 5950) else hour for hour in range(1000, 6000)]
    expected = learner.scores("s", 0, 5000)["columns"]["y"]["expected"]
    assert all(now == then for now, then in zip(expected, issued, strict=True) if then is not None)


def test_a_backfill_reaches_a_gap_that_began_a_new_sequence():
    learner = small(history_steps=20_000, covariates=["x"], targets=["y"])
    for hours in (np.arange(20), np.arange(9000, 9020)):
        learner.observe("s", {"time": START + hours * HOUR, "y": hours * 1.0, "x": hours * 2.0})
    learner.observe("s", {"time": START + np.array([21, 5000]) * HOUR, "y": [0.0, 2.0], "x": [np.nan, 3.0]})
    assert learner.scores("s", 20, 3)["columns"]["x"] == {"actual": [None] * 3}
    assert actual(learner, 20, 3) == [None, 0, None]
    assert learner.scores("s", 5000, 1)["columns"] == {"y": {"actual": [2], "expected": [None]}, "x": {"actual": [3]}}


@pytest.mark.parametrize(
    ("aggregate", "steps"),
    [
        ("mean", [3, None, 5, None, 8]),
        ("sum", [9, 0, 5, 0, 16]),
        ("min", [1, None, 5, None, 7]),
        ("max", [6, None, 5, None, 9]),
        ("last", [2, None, 5, None, 7]),
        ("count", [3, 0, 1, 0, 2]),
    ],
)
@pytest.mark.parametrize("cuts", [(0, 7), range(8)], ids=["whole", "singly"])
def test_rows_of_one_step_are_aggregated(aggregate, steps, cuts):
    learner = small(targets=["y"], aggregate=aggregate, interval="1h")
    minutes, values = np.array([0, 10, 20, 59, 130, 240, 299]), np.array([1, 6, np.nan, 2, 5, 9, 7])
    for first, stop in pairwise(cuts):
        learner.observe("s", {"time": START + minutes[first:stop] * np.timedelta64(1, "m"), "y": values[first:stop]})
    assert actual(learner) == steps[:4][: learner.forecast("s")["first_step"]]
    learner.observe("s", {}, end_sequence=True)
    assert actual(learner) == steps


@pytest.mark.parametrize(("aggregate", "steps"), [("sum", [1, 2, 3, 0, 5]), ("count", [1, 1, 1, 0, 1])])
def test_a_late_row_fills_a_hole_just_behind_the_open_step(aggregate, steps):
    learner = small(targets=["y"], aggregate=aggregate, interval="1h")
    for hours in ([0, 1, 4], [2], [5]):
        send(learner, hours, np.add(hours, 1))
    assert actual(learner) == steps


def test_months_and_business_days_are_steps():
    months = np.arange("2015-01", "2018-01", dtype="datetime64[M]").astype("datetime64[D]")
    days = np.busday_offset("2024-01-01", np.arange(30))
    for times, seasons, following in ((months, [12], ["2018-01-01", "2018-02-01"]), (days, [5], ["2024-02-12"])):
        learner = small()
        learner.observe("s", {"time": times, "y": np.arange(len(times)) * 1.0})
        assert actual(learner) == list(range(len(times)))
        assert learner.status("s")["seasons"] == seasons
        assert [time[:10] for time in learner.forecast("s")["time"][: len(following)]] == following


def test_ending_a_numeric_sequence_learns_its_tail_and_forgets_its_level():
    learner = small()
    learner.observe("s", {"y": np.arange(10.0)}, end_sequence=True)
    assert (learner.status()["steps_trained"], learner.status("s")["steps"]) == (10, 10)
    assert learner.forecast("s")["columns"]["y"]["median"][0] == pytest.approx(10, abs=0.5)
    learner.observe("s", {"y": [1000.0]})
    assert learner.scores("s", 10)["columns"]["y"] == {"actual": [1000], "expected": [None]}
    assert learner.forecast("s")["columns"]["y"]["median"][0] == pytest.approx(1000, abs=1)


def test_the_end_of_a_timed_sequence_of_categories_takes_a_step_but_no_time():
    learner = small(interval="1h")
    learner.observe("s", {"time": START + np.arange(2) * HOUR, "y": ["a", "b"]}, end_sequence=True)
    learner.observe("s", {"time": START + np.arange(2, 4) * HOUR, "y": ["c", "d"]})
    assert actual(learner) == ["a", "b", None, "c", "d"]
    assert [time and time[11:13] for time in learner.scores("s")["time"]] == ["00", "01", None, "02", "03"]
    assert learner.forecast("s")["time"][0] == "2020-01-06T04:00:00Z"


@pytest.mark.parametrize(("history_steps", "oldest"), [(1, 5000 - 4096), (4500, 500), (10_000_000, 0)])
def test_scores_come_in_pages_from_the_oldest_kept(history_steps, oldest):
    learner = small(history_steps=history_steps, **FROZEN)
    learner.observe("s", {"y": np.arange(5000.0)})
    found, step = [], -5
    while (page := learner.scores("s", step, 777))["step"]:
        assert page["step"] == page["columns"]["y"]["actual"]
        found, step = found + page["step"], page["step"][-1] + 1
    assert found == list(range(oldest, 5000))
    assert learner.scores("s", 10**12)["step"] == learner.scores("s", 0, 0)["step"] == []


@pytest.mark.parametrize(("aggregate", "horizon", "in_order"), [(None, 30, True), ("sum", 1, True), ("sum", 4, False)])
def test_chunks_evictions_and_restarts_change_no_bit(tmp_path, aggregate, horizon, in_order):
    random = np.random.default_rng(horizon)
    cuts = random.integers(1, 5000, 5).tolist()
    hours = np.cumsum(random.choice([1, 2, 40, 300, 5000], 5000, p=[0.95, 0.0485, 0.001, 0.0004, 0.0001]))
    hours += hours >= 83 * 24 + 2  # The clocks skip that hour, so its row would be late.
    values = np.where(random.random(5000) < 0.02, np.nan, np.sin(hours * np.pi / 12) + random.normal(0, 0.2, 5000))
    late = {row: hours[row - 1] - random.integers(0, reach, 3) for row, reach in ((90, 30), (2500, 99), (4900, 5000))}
    late = {} if in_order else late
    fields = {"targets": ["y"], "horizon": horizon, "timezone": "Europe/Berlin", "interval": aggregate and "1h"}
    spec = ModelSpec(**SMALL | fields | {"aggregate": aggregate, "training": {"window_steps": 192, "replay": 1}})

    def outcome(edges, between):
        """Collected late rows take effect at the end of a request, so with those, both runs have the same requests."""
        learner = Learner(spec, cache_bytes=1)
        for first, stop in pairwise(sorted({0, *(cuts if late else edges), *late, 5000})):
            send(learner, hours[first:stop], values[first:stop])
            learner = between(learner)
            if stop in late:
                send(learner, np.unique(late[stop]), np.unique(late[stop]) % 3)
        return learner.scores("s", 0, 5000), learner.forecast("s"), learner.status("s"), learner.snapshot()

    def evicted(learner):
        learner.observe("other", {}, end_sequence=True)
        return restarted(learner, tmp_path) if random.random() < 0.5 else learner

    assert outcome([1, 7, *cuts], evicted) == outcome([], lambda learner: learner)


ROLES = {
    "numbers": {"targets": ["y", "x"]},
    "covariates": {"targets": ["y"], "covariates": ["x", "kind"], "categorical": ["kind"]},
    "outcomes": {"targets": ["kind"], "covariates": ["x"], "outcomes": ["y"], "categorical": ["kind"]},
}


@pytest.mark.parametrize("roles", ROLES)
@settings(max_examples=3)
@given(step=st.integers(1, 399), horizon=st.sampled_from([1, 5, 40]))
def test_no_answer_depends_on_later_rows(roles, step, horizon):
    pages = []
    for seed in (1, 2):
        noise = np.random.default_rng(0).normal(size=(400, 3))
        noise[step:] = np.random.default_rng(seed).normal(size=(400 - step, 3)) * 50**seed
        table = {
            "y": 3 * np.sin(np.arange(400)) + noise[:, 0],
            "x": noise[:, 1],
            "kind": noise[:, 2].round().astype(str),
        }
        if roles == "outcomes":  # An outcome's prediction reads the step's other columns.
            table["y"][step - 1] += seed
        learner = small(**ROLES[roles], horizon=horizon, training={"replay": 2})
        learner.observe("s", {name: table[name] for name in learner.spec.columns})
        scores, sure = learner.scores("s"), step - (roles == "outcomes")
        pages.append(
            [scores["surprise"][:sure], scores["anomaly_score"][:sure]]
            + [scores["columns"][name]["expected"][: step + 1] for name in learner.spec.targets]
            + [scores["columns"][name]["expected"][:step] for name in learner.spec.outcomes]
        )
    assert pages[0] == pages[1]


def fleet(streams, steps):
    phases, noise = np.arange(streams)[:, None], np.random.default_rng(0).normal(0, 0.1, (streams, steps))
    return np.sin(np.arange(steps) * np.pi / 12 + phases) + noise


def send_fleet(learner, values):
    names = np.repeat([f"s{number}" for number in range(len(values))], values.shape[1])
    learner.observe(None, {"stream": names, "y": values.ravel()})


def test_a_second_thread_changes_no_bit():
    allowed, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            send_fleet(learner := Learner(), fleet(150, 130))
            answers = [(learner.scores(f"s{number}"), learner.forecast(f"s{number}")) for number in range(0, 150, 7)]
            found.append((answers, learner.status(), learner.snapshot()))
    finally:
        torch.set_num_threads(allowed)
    assert found[0] == found[1]


def test_reading_changes_nothing():
    read, unread = small(), small()
    for part in np.split(fleet(3, 200), 20, axis=1):
        for learner in (read, unread):
            send_fleet(learner, part)
        read.forecast("s0"), read.scores("s1"), read.status("s2"), read.status(), read.gradients()
    assert (read.forecast("s0"), read.scores("s1")) == (unread.forecast("s0"), unread.scores("s1"))


def with_spoiled_states(learner, path):
    """The first stream's hidden states are not numbers."""
    learner.save(path)
    files = {name: bytearray(data) for name, data in Snapshot.unpack(path.read_bytes()).files.items()}
    storage, first = MemoryStorage(files), np.array([0])
    sizes = {"series": CoreSizes(learner.network.series.core.state_size)}
    states = EngineRecords(Layout(learner.spec), sizes).networks["series"]
    for record in (states.serving, states.training):
        stored = record.file.read(storage, first)
        record.within(stored).packed[:] = np.nan
        storage.apply(Changes(writes=record.file.writes(first, stored)))
    path.write_bytes(Snapshot(learner.spec, files).pack())
    return Learner.load(path)


@pytest.mark.parametrize("poison", ["extremes", "exponents", "state"])
def test_a_poisoned_stream_does_not_harm_the_others(poison, tmp_path):
    values, random, errors = fleet(8, 600), np.random.default_rng(1), []
    for poisoned in (False, True):
        if poisoned and poison == "extremes":
            values[0] = random.choice([-1.79e308, 1.79e308, 5e-324, 0, np.nan], 600)
        if poisoned and poison == "exponents":
            values[0] = random.choice([-1, 1], 600) * 10 ** random.uniform(-300, 300, 600)
        learner = Learner(ModelSpec(network={"hidden_size": 16}, training={"replay": 2}))
        send_fleet(learner, values[:, :300])
        if poisoned and poison == "state":
            learner = with_spoiled_states(learner, tmp_path / "model")
        send_fleet(learner, values[:, 300:576])
        medians = [learner.forecast(f"s{number}")["columns"]["y"]["median"] for number in range(8)]
        errors.append(np.abs(medians[1:] - values[1:, 576:]).mean())
    assert None not in medians[0]
    learner.save(tmp_path / "model")
    report = Report.decode(Snapshot.unpack((tmp_path / "model").read_bytes()).files[REPORT_FILE])
    assert report.lanes_skipped == (poison == "state")
    assert errors[1] < 1.1 * errors[0] < 0.13
