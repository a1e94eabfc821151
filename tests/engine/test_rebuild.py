"""A stream that is run again from its history ends up as if its rows had been right from the start."""

import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine import Learner, ModelSpec, engine, revisions
from bptt_engine.state.layout import ANOMALIES_FILE
from tests.engine.driver import Driver

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("rare_audits")]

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
    training = {"replay": 0, "window_steps": 96}
    twins = [Driver(**HOURLY | ROLES[roles], training=training, cache_bytes=1) for _ in range(2)]
    for twin in twins:
        twin.send(99, wave(300, len(twin.spec.columns)), np.arange(300))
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
@settings(max_examples=4)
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


def test_many_streams_are_rebuilt_together_each_from_its_own_step(monkeypatch):
    clean, rebuilt = frozen_twins("numbers")
    monkeypatch.setattr(engine, "STREAMS_AT_ONCE", 8)
    slots = np.arange(11)
    for twin in (clean, rebuilt):
        twin.engine.drop(np.array([99]))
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
    driver, values, rebuilt = Driver(**HOURLY, learning=False, training={"window_steps": 256}), wave(3000), 0
    for first in range(0, 3000, 10):
        hours = [*range(first, first + 3), *range(first + 4, first + 10)]
        driver.send(0, values[hours], hours)
        driver.send(0, values[[first + 3]], [first + 3])
        rebuilt += driver.catch_up()
    allowed = revisions.STEPS_REBUILT_A_STEP * (3000 + 300 * revisions.STEPS_PAID_A_VALUE)
    assert 3000 < rebuilt <= allowed + 3000


def test_collected_rows_are_scored_when_the_library_catches_up_or_their_sequence_ends():
    learner, values = Learner(ModelSpec(horizon=2, training={"replay": 0})), wave(200)[:, 0]

    def send(stream, hours, **options):
        learner.observe(stream, {"time": 1_704_067_200 + 3600 * np.array(hours), "y": values[hours]}, **options)

    def is_scored(stream):
        return learner.scores(stream, 60, 1)["surprise"] != [None]

    for stream in "ab":
        for hours in (np.setdiff1d(range(199), [40, 50, 60]), [40], [50], [60]):
            send(stream, hours)
    send("a", [199], end_sequence=True)
    assert is_scored("a") and not is_scored("b")
    learner.catch_up()
    assert is_scored("b")


@pytest.mark.parametrize("roles", ROLES)
def test_a_corrected_value_leaves_nothing_in_the_replay_pool(roles):
    """Streams that differed in one value keep the same features once it is corrected."""
    pools = []
    for wrong in (10.5, 11.5):
        driver = Driver(**HOURLY | ROLES[roles], training={"replay": 1})
        values = wave(300, len(driver.spec.columns))
        driver.send(0, np.where(np.arange(300)[:, None] == 150, wrong, values), np.arange(300))
        for _ in range(2):
            driver.commit()
            pools.append({name: bytes(data) for name, data in driver.storage.files.items() if "/rows/" in name})
            driver.send(0, values[[150]], [150])
            driver.catch_up()
    first_spoiled, first_corrected, second_spoiled, second_corrected = pools
    assert first_spoiled != second_spoiled and first_corrected == second_corrected


def test_a_stream_that_is_dropped_is_not_rebuilt():
    driver = Driver(**HOURLY, training={"replay": 0})
    driver.send(0, wave(300), np.arange(300))
    driver.send(0, [5.0], [7])
    driver.engine.catch_up(40)
    driver.engine.drop(np.array([0]))
    driver.commit()
    assert not driver.engine.rebuilding and driver.stream_files() == {}
