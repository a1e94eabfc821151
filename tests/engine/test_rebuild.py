"""A stream that is run again from its history ends up as if its rows had been right from the start."""

import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine import Learner, ModelSpec, revisions
from bptt_engine.state.layout import ANOMALIES_FILE
from tests.engine.driver import Driver

pytestmark = pytest.mark.filterwarnings("error")

HOURLY = {"time_column": "time", "interval": "1h", "seasons": [24]}
ROLES = {
    "numbers": {},
    "outcomes": {"targets": [], "covariates": ["x"], "outcomes": ["y"]},
    "mixed": {"targets": ["y"], "covariates": ["x"], "outcomes": ["z"]},
}


def wave(steps, columns=1, seed=0):
    cycle = 10 + np.sin(np.arange(steps) * np.pi / 12)
    return cycle[:, None] + np.random.default_rng(seed).normal(0, 0.1, (steps, columns))


def frozen_twins(roles):
    """Two engines with the same trained weights, which no longer learn."""
    twins = [Driver(**HOURLY | ROLES[roles], training={"replay": 0}, cache_bytes=1) for _ in range(2)]
    for twin in twins:
        twin.send(9, wave(300, len(twin.spec.columns)), np.arange(300))
        twin.spec = twin.spec.patched({"learning": False})
        twin.engine.revise(twin.spec)
    return twins


def alarms(driver):
    listed = json.loads(driver.storage.files.get(ANOMALIES_FILE) or b"[]")
    return sorted((alarm["slot"], alarm["step"]) for alarm in listed)


def answers(driver, slot=0):
    scores = driver.results.scores(slot, 0, 10_000)
    actual = {name: column["actual"] for name, column in scores.pop("columns").items()}
    forecast = driver.results.forecast(slot)
    for name in driver.spec.outcomes:  # They come from the model's errors as they were at the time.
        forecast["columns"][name].pop("quantiles", None)
    return scores, actual, forecast, alarms(driver)


def send_sequences(driver, values, ends, slot=0):
    for first, stop in zip([0, *ends], [*ends, len(values)], strict=True):
        driver.send(slot, values[first:stop], np.arange(first, stop), end=stop in ends)


@pytest.mark.parametrize("roles", ROLES)
@settings(max_examples=8)
@given(
    wrong=st.lists(st.integers(0, 699), min_size=1, max_size=5, unique=True).map(sorted),
    ends=st.lists(st.integers(1, 700), max_size=3, unique=True).map(sorted),
    most_steps=st.sampled_from([50, 333, 2**16]),
    crashes=st.booleans(),
)
def test_a_corrected_stream_is_the_clean_one(roles, wrong, ends, most_steps, crashes):
    clean, corrected = frozen_twins(roles)
    values = wave(800, len(clean.spec.columns), seed=1)
    spoiled = values[:700].copy()
    spoiled[wrong] *= 10
    send_sequences(clean, values[:700], ends)
    send_sequences(corrected, spoiled, ends)
    corrected.commit()
    issued = corrected.results.scores(0)["columns"]["y"]["expected"]

    with mock.patch.object(revisions, "EVENT_WARM_UP_STEPS", len(values)):  # To the bit, it takes the whole past.
        corrected.send(0, values[wrong], wrong)
        if crashes:
            corrected.engine.catch_up(most_steps)
            corrected.commit()
            corrected.restart()
        corrected.catch_up(most_steps)
    for twin in (clean, corrected):
        twin.send(0, values[700:], np.arange(700, 800))
        twin.commit()
    assert answers(corrected) == answers(clean)
    assert corrected.results.scores(0, 0, 700)["columns"]["y"]["expected"] == issued


def test_many_streams_are_rebuilt_together_each_from_its_own_step():
    clean, rebuilt = frozen_twins("numbers")
    slots = np.arange(70)
    for twin in (clean, rebuilt):
        twin.engine.drop(np.array([9]))
        for slot in slots:
            send_sequences(twin, wave(100 + slot, seed=slot), [40] * (slot % 2), slot)
    rebuilt.engine.rebuild(slots[::-1], slots[::-1])
    assert rebuilt.catch_up(1000) == sum(100 + slots)
    for twin in (clean, rebuilt):
        twin.commit()
    assert [answers(rebuilt, slot) for slot in slots] == [answers(clean, slot) for slot in slots]


def test_a_reader_sees_whole_pages_and_the_old_forecast_until_a_rebuild_is_done():
    driver, values = Driver(**HOURLY, training={"replay": 0}), wave(1000)
    driver.send(0, values, np.arange(1000))
    driver.commit()
    driver.engine.revise(driver.spec.patched({"learning": False}))  # Forecasts follow the weights at once.
    forecast = driver.results.forecast(0)
    driver.engine.rebuild(np.array([0]), np.array([0]))
    while driver.engine.rebuilding:
        assert driver.results.forecast(0) == forecast
        assert driver.engine.catch_up(100) <= 100
        driver.commit()
        assert driver.results.scores(0)["columns"]["y"]["actual"] == values[:, 0].tolist()
    assert driver.results.forecast(0) != forecast


@pytest.mark.parametrize("method", ["truncated", "full"])
def test_a_corrected_week_leaves_the_forecast_and_the_alarms(method):
    driver, values = Driver(**HOURLY, horizon=24, training={"method": method, "replay": 2}), 140 * wave(1500)
    week, spoiled = np.arange(1332, 1500), values.copy()
    spoiled[week] *= 10
    driver.send(0, spoiled, np.arange(1500), end=method == "full")
    driver.commit()
    trained = driver.engine.report.steps_trained
    assert alarms(driver)[0] == (0, 1332)

    driver.send(0, values[week], week)
    driver.catch_up()
    driver.commit()
    assert driver.results.forecast(0)["columns"]["y"]["median"] == pytest.approx(140 * wave(1524)[1500:, 0], rel=0.05)
    assert alarms(driver) == [] and not any(driver.results.scores(0, 1300)["is_anomaly"])
    assert driver.engine.report.steps_trained == trained


@pytest.mark.parametrize("roles", ROLES)
def test_rows_that_come_again_start_no_rebuild(roles):
    driver = Driver(**HOURLY | ROLES[roles], training={"replay": 0})
    values = wave(600, len(driver.spec.columns))
    send_sequences(driver, values, [200])
    for _ in range(2):  # Before and after the history is stored.
        driver.send(0, values, np.arange(600))
        assert not driver.engine.rebuilding
        driver.commit()


def test_a_trickle_of_late_rows_is_collected():
    driver, values, rebuilt = Driver(**HOURLY, training={"replay": 0}), wave(3000), 0
    for first in range(0, 3000, 10):
        hours = [*range(first, first + 3), *range(first + 4, first + 10)]
        driver.send(0, values[hours], hours)
        driver.send(0, values[[first + 3]], [first + 3])
        rebuilt += driver.catch_up()
    allowed = revisions.STEPS_REBUILT_A_STEP * (3000 + 300 * revisions.STEPS_PAID_A_VALUE)
    assert 3000 < rebuilt <= allowed + 3000


def test_labels_that_come_late_are_learned():
    learner = Learner(ModelSpec(targets=[], covariates=["x"], outcomes=["y"], interval="1h"))
    inputs, times = np.random.default_rng(0).normal(size=1200), 1_704_067_200 + 3600 * np.arange(1200)
    for first in range(0, 1200, 24):
        learner.observe("s", {"time": times[first : first + 24], "x": inputs[first : first + 24], "y": [None] * 24})
        if first >= 48:
            past = np.s_[first - 48 : first - 24]
            learner.observe("s", {"time": times[past], "x": inputs[past], "y": 2 * inputs[past]})
    assert learner.scores("s", 1176)["columns"]["y"]["expected"] == pytest.approx(2 * inputs[1176:], abs=0.8)


def test_a_stream_that_is_dropped_is_not_rebuilt():
    driver = Driver(**HOURLY, training={"replay": 0})
    driver.send(0, wave(300), np.arange(300))
    driver.send(0, [5.0], [7])
    driver.engine.catch_up(40)
    driver.engine.drop(np.array([0]))
    driver.commit()
    assert not driver.engine.rebuilding and driver.stream_files() == {}
