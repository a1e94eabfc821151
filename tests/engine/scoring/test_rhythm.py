"""The day and the week of streams whose history holds neither."""

import numpy as np
import pytest

from bptt_engine import Learner
from tests.engine.scoring.watching import QUICK, courses, moment, noise, timed, watcher

pytestmark = pytest.mark.usefixtures("rare_audits")

SECONDS, DAY = 120, 720
DAYS = 16
STEPS = np.arange((DAYS + 1) * DAY)
SPEC = QUICK | {"timezone": "Europe/Berlin", "seasons": [], "training": {"window_steps": 1024}}


def office(steps, traffic=1.0):
    """Daytime traffic that is a quarter at weekends, and a job at two each night, on Berlin's wall clock."""
    days, hours = np.divmod(steps * SECONDS / 3600 + 1, 24)
    day = 100 / (1 + np.exp(2 * (8 - hours))) / (1 + np.exp(2 * (hours - 18))) * np.where(days % 7 < 5, 1, 0.25)
    return (20 + traffic * day + 80 * ((hours >= 2) & (hours < 2.2))) * (1 + 0.03 * noise(int(steps[0]), len(steps)))


@pytest.fixture(scope="module")
def sixteen_days():
    model = Learner(SPEC)
    model.observe("s", timed(office(STEPS[:-DAY]), seconds=SECONDS))
    return model


@pytest.fixture
def model(sixteen_days, tmp_path):
    sixteen_days.save(tmp_path / "model")
    return Learner.load(tmp_path / "model")


def on_last_day(model, values):
    """The courses of that day's anomalies, in its hours by UTC."""
    model.observe("s", timed(values, DAYS * DAY, SECONDS))
    found = [course for course in courses(model) if course[0] >= DAYS * DAY]
    return [tuple(step and step / DAY * 24 - DAYS * 24 for step in course) for course in found]


@pytest.mark.parametrize("noise_share", [0.01, 0.05])
def test_a_new_streams_first_mornings_open_no_incident_but_its_outage_does(noise_share):
    hours = (np.arange(3 * 1440) / 60 + 22) % 24
    day = 100 / (1 + np.exp(2 * (8 - hours))) / (1 + np.exp(2 * (hours - 18)))
    values, model = (20 + day) * (1 + noise_share * noise(1, len(day))), watcher()
    model.observe("calm", timed(values))
    values[840:900] = 0
    model.observe("failing", timed(values))
    assert (courses(model, "calm"), courses(model, "failing")) == ([], [(840, 900)])


def test_a_nightly_job_and_the_weekends_are_usual_after_three_days(model):
    assert [step for step, _ in courses(model) if step >= 3 * DAY] == []
    assert on_last_day(model, office(STEPS[-DAY:])) == []


def test_the_same_job_at_another_time_alarms(model):
    values = office(STEPS[-DAY:])
    values[630:636] += 80
    assert on_last_day(model, values) == [pytest.approx((21, 21.2))]


def test_a_weekday_with_weekend_traffic_is_an_incident_until_the_evening(model):
    ((began, ended),) = on_last_day(model, office(STEPS[-DAY:], traffic=0.25))
    assert 5 < began < 8 and 16 < ended < 20


def test_a_stream_at_five_minutes_has_its_week_too():
    model, steps = Learner(QUICK | {"timezone": "Europe/Berlin"}), np.arange(0, len(STEPS), 300 / SECONDS)
    model.observe("s", timed(office(steps, np.where(steps < DAYS * DAY, 1, 0.25)), seconds=300))
    began, ended = (step / 12 - DAYS * 24 for step in courses(model)[-1])
    assert 5 < began < 9 and 16 < ended < 20


def test_an_outage_from_noon_into_the_night_ends_at_the_nights_level(model):
    values = office(STEPS[-DAY:])
    values[330:660] = 0
    assert on_last_day(model, values) == [pytest.approx((11, 22))]


def test_a_new_time_zone_makes_no_day_an_incident(model):
    model.revise(model.spec.patched({"timezone": "Asia/Tokyo"}))
    assert all(ended and ended - began < 1 for began, ended in on_last_day(model, office(STEPS[-DAY:])))


def test_a_rebuild_keeps_the_weeks_that_the_history_lacks(model):
    model.observe("s", timed([20.0], DAYS * DAY - 5, SECONDS))
    assert len(on_last_day(model, office(STEPS[-DAY:], traffic=0.25))) == 1


def test_a_mute_takes_its_times_out_of_the_weeks_though_their_steps_are_gone(model):
    model.mute(moment(0), moment((DAYS - 1) * DAY, SECONDS))
    assert on_last_day(model, office(STEPS[-DAY:]))[0][0] == pytest.approx(1)


def test_a_rhythm_has_a_fixed_size_counts_towards_the_cache_and_goes_with_its_stream(model):
    def stored():
        return {name: len(data) for name, data in model._results().storage.files.items() if name.startswith("rhythm")}

    assert stored() == {"rhythm/0": 39_168}
    model.delete("s")
    assert stored() == {}

    crowded, rows = Learner(SPEC, cache_bytes=2**21), timed(np.ones(300), seconds=SECONDS)
    for stream in range(0, 48, 4):
        names = np.arange(stream, stream + 4).astype(str).repeat(300)
        crowded.observe(None, {"stream": names} | {name: np.tile(cells, 4) for name, cells in rows.items()})
        assert crowded._engine._cache.nbytes < 2**21
