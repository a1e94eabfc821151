"""Late labels, outcomes in forecasts, metrics, epochs and predictions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine import Learner, ModelSpec
from bptt_engine.backtest import backtest
from bptt_engine.engine import Engine
from bptt_engine.epochs import _Lanes
from bptt_engine.errors import BpttError
from bptt_engine.state.report import HISTORY_POINTS, Report

pytestmark = pytest.mark.filterwarnings("error")

START = 1_704_067_200


def outcome_spec(**fields):
    return ModelSpec(**{"targets": [], "covariates": ["x"], "outcomes": ["y"], "network": {"hidden_size": 16}} | fields)


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def sums(sequences, seed=0, steps=6):
    x = noise((sequences, steps), seed)
    return {"stream": np.arange(sequences).repeat(steps), "x": x.ravel(), "y": x.cumsum(axis=1).ravel()}


@pytest.mark.parametrize("interval", ["1h", "event"])
def test_labels_that_come_a_day_late_are_learned_and_measured(interval):
    learner = Learner(outcome_spec(time_column="time", interval=interval))
    x, times = noise(720), START + 3600 * np.arange(720)
    for day in range(24, 720, 24):
        learner.observe("s", {"time": times[day : day + 24], "x": x[day : day + 24]})
        if day > 24:
            learner.observe("s", {"time": times[day - 24 : day], "y": 2 * x[day - 24 : day]})
    scores = learner.scores("s")["columns"]["y"]
    assert scores["actual"] == [*(2 * x[24:-24]), *[None] * 24]
    assert np.abs(scores["expected"][-24:] - 2 * x[-24:]).mean() < 0.5
    assert learner.status()["skill"] > 0.4 and learner.status()["metrics"]["y"]["mae"] < 1


@pytest.mark.parametrize("categorical", [[], ["y"]])
@pytest.mark.parametrize("are_late", [False, True])
def test_the_first_labels_give_figures_and_quantiles(categorical, are_late):
    learner, x = Learner(outcome_spec(categorical=categorical)), noise(256)
    inputs = {"stream": np.arange(256), "x": x}
    labels = {"stream": np.arange(256), "y": np.sign(x) if categorical else x}
    learner.observe(None, inputs if are_late else inputs | labels, end_sequence=True)
    if are_late:
        learner.observe(None, labels)
    assert None not in learner.status()["metrics"]["y"].values() and learner.status()["skill"] > 0.3
    assert categorical or None not in learner.forecast("255")["columns"]["y"]["quantiles"].values()


@pytest.mark.parametrize("interval", ["1s", "event"])
def test_labels_from_before_the_history_are_dropped_in_the_receipt(interval):
    learner = Learner(outcome_spec(time_column="time", interval=interval, history_steps=256, learning=False))
    learner.observe("s", {"time": START + np.arange(300), "x": np.ones(300)})
    receipt = learner.observe("s", {"time": START + np.arange(300), "y": np.ones(300)})
    assert receipt["dropped"] == 44 and "history" in receipt["notes"][0]


def test_no_class_is_predicted_before_a_label_was_learned():
    learner = Learner(outcome_spec(categorical=["y"]))
    learner.observe("s", {"x": [1, 2]})
    assert learner.forecast("s")["columns"]["y"] == {"value": None, "classes": []}


@pytest.mark.parametrize("interval", ["1s", "event"])
def test_late_labels_can_be_learned_for_several_epochs(interval):
    updates, rows = [], sums(4) | {"time": START + np.tile(np.arange(6), 4)}
    for epochs in (1, 3):
        learner = Learner(outcome_spec(time_column="time", interval=interval))
        learner.observe(None, {name: rows[name] for name in ("stream", "time", "x")}, end_sequence=True)
        labels = {name: rows[name][::2] for name in ("stream", "time", "y")}
        assert "notes" not in learner.observe(None, labels, end_sequence=True, epochs=epochs)
        updates.append(learner.status()["updates"])
    assert updates[1] > updates[0]


def test_interrupted_epochs_do_not_take_the_place_of_the_next(monkeypatch):
    learner, repeated = Learner(outcome_spec()), set()

    def start(lanes, slots, start=_Lanes.start):
        repeated.update(slots.tolist())
        if learner.status()["steps_trained"] == 24:
            raise KeyboardInterrupt
        start(lanes, slots)

    monkeypatch.setattr(_Lanes, "start", start)
    with pytest.raises(KeyboardInterrupt):
        learner.observe(None, sums(4), end_sequence=True, epochs=2)
    learner.observe("next", {"x": [1, 2], "y": [1, 3]}, end_sequence=True, epochs=2)
    assert 4 in repeated


@settings(max_examples=25, deadline=None)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=100), st.lists(st.integers(-2, 200), min_size=1, max_size=5))
def test_a_timed_label_goes_to_the_newest_event_that_is_not_later(gaps, moments):
    learner = Learner(outcome_spec(time_column="time", interval="event", learning=False))
    times, wanted = np.cumsum(gaps), [None] * len(gaps)
    learner.observe("s", {"time": START + times, "x": np.ones(len(gaps))})
    unmatched = 0
    for label, moment in enumerate(min(moment, times[-1]) for moment in moments):
        learner.observe("s", {"time": [START + moment], "y": [label]})
        step = np.searchsorted(times, moment, side="right") - 1
        if step >= 0 and (wanted[step] is None or times[step] == moment):
            wanted[step] = label
        else:
            unmatched += 1
    assert learner.scores("s")["columns"]["y"]["actual"] == wanted
    assert learner.status()["labels_unmatched"] == unmatched


@pytest.mark.parametrize("rows_a_request", [1, 6])
def test_labels_that_compete_for_steps_take_them_in_turn_or_are_counted(rows_a_request):
    learner = Learner(outcome_spec(time_column="time", interval="event", learning=False))
    learner.observe("s", {"time": START + np.array([0, 5, 5, 5, 9]), "x": np.ones(5)})
    labels = np.array([[1, 2, 5, 5, 5, 5], [1, 2, 3, 3, 4, 5]])
    for moments, values in np.split(labels, 6 // rows_a_request, axis=1):
        learner.observe("s", {"time": START + moments, "y": values})
    assert learner.scores("s")["columns"]["y"]["actual"] == [1, 3, 3, 4, None]
    assert learner.status()["labels_unmatched"] == 2


def test_of_several_labels_without_times_all_but_the_last_are_dropped():
    learner = Learner(outcome_spec(outcomes=["y", "z"]))
    learner.observe("s", {"x": [1, 2, 3]}, end_sequence=True)
    assert learner.observe("s", {"y": [7, 8, 9], "z": [None, 1, None]})["dropped"] == 1
    assert [learner.scores("s")["columns"][name]["actual"][-1] for name in "yz"] == [9, 1]


@pytest.mark.parametrize("timed", [False, True])
def test_a_row_whose_input_is_missing_keeps_its_own_step(timed):
    learner = Learner(outcome_spec(time_column="time" if timed else None, interval="event"))
    for turn, x in enumerate(([1, None, 3], [None, 2, None])):
        times = {"time": START + 100 * turn + np.array([0, 7, 30])} if timed else {}
        learner.observe("s", {**times, "x": x, "y": 3 * turn + np.arange(3)}, end_sequence=True)
    assert learner.scores("s")["columns"]["y"]["actual"] == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("interval", ["1s", "event"])
def test_resent_sequences_are_not_repeated_and_the_receipt_says_so(interval):
    learner = Learner(outcome_spec(time_column="time", interval=interval))
    rows = sums(4) | {"time": START + np.tile(np.arange(6), 4)}
    learner.observe(None, rows, end_sequence=True, epochs=3)
    updates = learner.status()["updates"]
    assert "no epochs" in learner.observe(None, rows, end_sequence=True, epochs=3)["notes"][-1]
    assert learner.status()["updates"] == updates


@pytest.mark.parametrize("reads_events", [False, True])
def test_a_class_sent_after_the_end_labels_the_last_step(reads_events):
    columns = (
        {"targets": ["x"], "covariates": [], "categorical": ["x", "y"]} if reads_events else {"categorical": ["y"]}
    )
    learner = Learner(outcome_spec(**columns))
    for turn in range(12):
        names, levels = [f"{turn} {number}" for number in range(64)], np.sign(noise(64, turn))
        learner.observe(None, {"stream": np.repeat(names, 3), "x": levels.repeat(3)}, end_sequence=True)
        learner.observe(None, {"stream": names, "y": np.where(levels > 0, "up", "down")})
    label = "up" if levels[0] > 0 else "down"
    assert learner.scores(names[0])["columns"]["y"]["actual"] == [None, None, label] + [None] * reads_events
    column = learner.forecast(names[0])["columns"]["y"]
    assert column["value"] == label and column["classes"][0]["probability"] > 0.8
    assert sum(each["probability"] for each in column["classes"]) == pytest.approx(1, abs=1e-4)
    metrics = learner.status()["metrics"]["y"]
    assert metrics["accuracy"] > 0.9 and metrics["log_loss"] < 0.5


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_metrics_and_quantiles_tell_the_noise_that_is_left(scale):
    learner, x = Learner(outcome_spec(training={"replay": 2})), noise(8000)
    learner.observe("s", {"x": x, "y": scale * (3 * x + noise(8000, 1))})
    status, column = learner.status(), learner.forecast("s")["columns"]["y"]
    assert status["metrics"]["y"]["rmse"] / scale == pytest.approx(1, abs=0.15)
    assert status["metrics"]["y"]["mae"] / scale == pytest.approx(0.8, abs=0.12)
    assert status["skill"] == pytest.approx(1 - 10**-0.5, abs=0.06)
    assert column["value"] == learner.scores("s", 7999)["columns"]["y"]["expected"][0]
    assert (column["quantiles"]["0.9"] - column["quantiles"]["0.1"]) / scale == pytest.approx(2.56, abs=0.6)
    assert learner.forecasts().row(0, named=True)["y_q0.9"] == column["quantiles"]["0.9"]


def test_labels_that_last_long_are_held_against_a_constant_and_not_the_last_label():
    learner, levels = Learner(outcome_spec(categorical=["y"])), np.resize([1.0, -1.0], 60).repeat(50)
    learner.observe("s", {"x": levels + noise(3000) / 2, "y": np.where(levels > 0, "a", "b")})
    assert learner.status()["skill"] > 0.8 and learner.status("s")["skill_by_column"]["y"] > 0.8


def test_numeric_targets_have_one_step_metrics():
    learner = Learner(ModelSpec(horizon=2))
    learner.observe("s", {"load": 100 + noise(1500)})
    assert learner.status()["metrics"]["load"] == pytest.approx({"mae": 0.8, "rmse": 1}, abs=0.15)


def test_epochs_learn_more_and_count_once():
    once, often, test = Learner(outcome_spec()), Learner(outcome_spec()), sums(200, seed=1)
    errors = []
    for learner, epochs in ((once, 1), (often, 30)):
        learner.observe(None, sums(128), end_sequence=True, epochs=epochs)
        predicted = [each["columns"]["y"]["value"] for each in learner.predict(test).values()]
        errors.append(np.abs(predicted - test["y"][5::6]).mean())
    assert errors[1] < 0.3 * errors[0]
    assert often.status()["steps_trained"] == once.status()["steps_trained"] == 768
    assert often.scores("5") == once.scores("5")
    assert often.status()["metrics"]["y"]["mae"] < 0.4


def test_epochs_reach_past_a_window_and_leave_the_scales_alone():
    x, labels = np.zeros((64, 12)), np.full((64, 12), np.nan)
    x[:, 0] = labels[:, -1] = noise(64)
    rows, scales = sums(64, steps=12) | {"x": x.ravel(), "y": labels.ravel()}, []
    for epochs in (1, 30):
        learner = Learner(outcome_spec(training={"window_steps": 3, "batch_size": 16}))
        learner.observe(None, rows, end_sequence=True, epochs=epochs)
        scales.append(learner._engine.model.stats.moments.tolist())
    predicted = [each["columns"]["y"]["value"] for each in learner.predict(rows).values()]
    assert np.abs(predicted - x[:, 0]).mean() < 0.4  # Windows of three steps leave 0.7.
    assert scales[0] == scales[1] and learner._engine.model.spec == learner.spec


def test_epochs_do_not_pass_memorizing_off_as_skill():
    learner, x = Learner(outcome_spec(network={"hidden_size": 64})), noise((192, 8))
    labels = np.full((192, 8), np.nan)
    labels[:, -1] = noise(192, 1)
    learner.observe(None, sums(192, steps=8) | {"x": x.ravel(), "y": labels.ravel()}, end_sequence=True, epochs=40)
    assert learner.status()["skill"] < 0.2


@pytest.mark.parametrize(
    "fields",
    [
        {"training": {"method": "full"}},
        {"training": {"method": "rtrl"}, "network": {"cell": "lru", "hidden_size": 8}},
        {"training": {"window_steps": 2, "backprop_steps": 4}},
        {"targets": ["y"], "outcomes": [], "horizon": 2},
    ],
)
def test_epochs_repeat_only_the_last_sequence_and_resume_after_a_restart(fields):
    learner = Learner(outcome_spec(**fields))
    for seed in range(2):
        learner.observe(None, sums(3, seed, steps=40 if seed else 300), end_sequence=True)
    before, calls = learner.scores("0"), 0
    learner._commit()
    while (engine := Engine(learner.spec, learner._storage)).repeat(7, np.arange(3), 2, most_steps=120):
        learner._storage.apply(engine.export())
        calls += 1
    assert calls == 2 and engine.report.updates > learner.status()["updates"]
    assert learner.scores("0") == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epochs": 2}, "end_sequence"),
        ({"epochs": 0}, "from 1"),
        ({"epochs": 2, "end_sequence": True}, "history_steps"),
    ],
)
def test_epochs_that_cannot_be_done_are_refused(options, cause):
    with pytest.raises(BpttError, match=cause):
        Learner(outcome_spec(history_steps=4)).observe(None, sums(2), **options)


@pytest.mark.parametrize(
    ("spec", "hidden"),
    [
        (outcome_spec(), 16),
        (outcome_spec(targets=["x"], covariates=[], horizon=3), 32),
        (outcome_spec(targets=["x"], covariates=[], categorical=["x", "y"]), 16),
    ],
)
def test_a_prediction_is_a_frozen_models_forecast_and_changes_nothing(spec, hidden):
    learner, rows = Learner(spec), {"x": noise(20, 1).round()}
    learner.observe("s", {"x": noise(300).round(), "y": noise(300, 2).round()})
    learner.revise(learner.spec.patched({"learning": False}))
    before = learner.snapshot(), learner.status()
    (predicted,) = learner.predict(rows).values()
    assert (learner.snapshot(), learner.status()) == before
    learner.observe("new", rows)
    assert len(predicted.pop("hidden")) == hidden and predicted == learner.forecast("new")


def test_labels_in_the_body_of_a_prediction_do_not_change_it():
    learner, rows = Learner(outcome_spec()), sums(40, seed=1)
    learner.observe(None, sums(80), end_sequence=True)
    unlabelled = learner.predict({name: rows[name] for name in ("stream", "x")})
    assert unlabelled["0"]["columns"]["y"]["quantiles"]["0.9"] is not None
    assert learner.predict(rows | {"y": rows["y"] + 10}) == unlabelled


def test_a_prediction_needs_no_more_rows_than_tell_the_interval_and_quantiles_travel_in_snapshots(tmp_path):
    learner, x, times = Learner(outcome_spec(time_column="time")), noise(1000), START + 60 * np.arange(1000)
    learner.observe("s", {"time": times, "x": x, "y": x})
    rows = {"stream": ["a"] * 3, "time": times[:3], "x": [0, 0, 1]}
    (tmp_path / "snapshot").write_bytes(learner.snapshot())
    column = learner.predict(rows)["a"]["columns"]["y"]
    assert column["value"] == pytest.approx(1, abs=0.15) and column["quantiles"]["0.1"] < column["quantiles"]["0.9"]
    assert Learner.load(tmp_path / "snapshot").predict(rows)["a"]["columns"]["y"] == column


def test_the_loss_curve_covers_the_whole_run():
    report = Report()
    for _ in range(5001):
        report.note_update(1.0, 1.0, 1.0)
    updates = [point.update for point in report.history]
    assert HISTORY_POINTS / 2 <= len(updates) <= HISTORY_POINTS and updates[-1] == 5001
    assert max(np.diff([0, *updates])) <= 5001 / (HISTORY_POINTS / 2)


def test_a_backtest_shows_what_more_epochs_would_give():
    result = backtest(sums(60), outcome_spec())
    assert result.by_epochs[20]["y"] < 0.7 * result.by_epochs[1]["y"]
    assert result.scores[0].last_value == pytest.approx(1.4, abs=0.3)
