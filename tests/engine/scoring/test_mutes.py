from datetime import datetime

import numpy as np
import pytest

from bptt_engine import Learner
from bptt_engine.errors import DataError, NotFoundError
from bptt_engine.spec import MAX_MUTES
from tests.engine.scoring.watching import courses, flagged, moment, noise, timed, watcher

pytestmark = pytest.mark.usefixtures("rare_audits")

DRAINS = range(400, 2001, 400)
VALUES = 100 + 5 * noise(0, 2600)
for start in (*DRAINS, 2400):
    VALUES[start : start + 30] = 0


def mute_drains(model, streams=None):
    return [model.mute(moment(start), moment(start + 30), streams) for start in DRAINS]


@pytest.mark.parametrize("spec", [{}, {"interval": "event"}, {"interval": "1m", "aggregate": "sum"}], ids=str)
@pytest.mark.parametrize("afterwards", [False, True])
def test_muted_drains_neither_alarm_nor_hide_a_real_outage(spec, afterwards):
    model = watcher(**spec)
    if afterwards:
        model.observe("s", timed(VALUES))
        assert 400 in flagged(model.scores("s"))
    mute_drains(model)
    if not afterwards:
        model.observe("s", timed(VALUES))
    page = model.scores("s", limit=3000)
    assert flagged(page) == [2400] and courses(model) == [(2400, 2430)]
    assert page["columns"]["y"]["actual"][:2599] == VALUES[:2599].tolist()
    assert np.flatnonzero(page["is_muted"]).tolist() == [start + step for start in DRAINS for step in range(30)]


def test_muted_values_teach_what_missing_ones_do(tmp_path):
    def forecast_after(values, muted):
        model = watcher(learning=True, horizon=4, training={"replay": 1})
        if muted:
            model.mute(moment(400), moment(430))
        model.observe("s", timed(values[:410]))
        model.save(tmp_path / "model")
        model = Learner.load(tmp_path / "model")
        model.observe("s", timed(values[410:470], 410))
        return model.forecast("s")

    assert forecast_after(VALUES, True) == forecast_after(np.where(VALUES == 0, np.nan, VALUES), False)


def test_a_mute_covers_only_the_streams_that_it_names_whenever_they_come():
    model = watcher()
    model.observe("first", timed(VALUES[:500]))
    model.mute(moment(400), moment(430), ["first", "third"])
    for stream in ("second", "third"):
        model.observe(stream, timed(VALUES[:500]))
    model.delete("first")
    model.observe("in the first one's slot", timed(VALUES[:500]))
    assert {anomaly["stream"] for anomaly in model.anomalies()} == {"second", "in the first one's slot"}


def test_deleting_a_mute_brings_its_steps_back():
    model = watcher()
    mute = model.mute(moment(400), moment(430))
    model.observe("s", timed(VALUES[:500]))
    model.unmute(mute["id"])
    assert courses(model) == [(400, 430)] and model.mutes() == []
    with pytest.raises(NotFoundError, match=mute["id"]):
        model.unmute(mute["id"])


def test_a_mute_ends_an_incident_and_what_outlasts_the_mute_alarms_again():
    model, values = watcher(), np.r_[VALUES[:390], np.zeros(410), VALUES[:100]]
    model.observe("s", timed(values[:500]))
    model.mute(moment(450), moment(700))
    assert courses(model) == [(390, 450)] and not model.status("s")["incident_open"]
    model.observe("s", timed(values[500:], 500))
    assert courses(model) == [(390, 450), (700, 800)]


def test_an_outage_that_is_mended_under_a_mute_hides_no_later_slide():
    model, values = watcher(), 100 + noise(0, 2400)
    values[500:1100] = 0
    values[2000:2200] -= np.minimum(np.arange(200) / 2, 30)
    model.mute(moment(1000), moment(1120))
    model.observe("s", timed(values))
    first, (began, ended) = courses(model)
    assert first == (500, 1000) and 2000 < began < 2040 and 2200 <= ended < 2220


def test_a_late_row_for_a_muted_step_is_kept_and_stays_muted():
    model = watcher(interval="1m", aggregate="sum")
    model.mute(moment(400), moment(430))
    model.observe("s", timed(VALUES[:500] + 1))
    model.observe("s", timed([1e6], 410))
    assert model.scores("s", 410)["columns"]["y"]["actual"][0] == 1e6 + 1
    assert model.anomalies() == [] and model.forecast("s")["columns"]["y"]["median"][0] < 120


def test_a_mute_withdraws_an_anomaly_whose_steps_are_gone():
    model = watcher()
    model.observe("s", timed(np.r_[VALUES[:500], 100 + 5 * noise(1, 4500)]))
    assert courses(model) == [(400, 430)] and model.scores("s")["step"][0] > 500
    model.mute(moment(400), moment(430))
    assert model.anomalies() == model.anomalies("s") == []


def test_times_are_read_in_the_models_zone_and_asking_twice_makes_one_mute():
    model = watcher(timezone="Europe/Berlin")
    mute = model.mute("2026-07-01 22:00", datetime(2026, 7, 1, 23), "north")
    assert model.mute("2026-07-01T20:00:00Z", 1_782_939_600, ["north"]) == mute
    times = {"from": "2026-07-01T22:00:00+02:00", "to": "2026-07-01T23:00:00+02:00"}
    assert model.mutes() == [{"id": mute["id"], "streams": ["north"]} | times]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((moment(1), moment(1)), "must end after it begins"),
        (("tonight", moment(1)), "'from' must be an ISO 8601 time"),
        ((moment(1), None), "'to' must be an ISO 8601 time"),
        ((moment(1), "9999-01-01"), "year 9999"),
        ((moment(1), moment(2), []), "streams"),
    ],
)
def test_a_mute_that_makes_no_sense_is_refused(arguments, words):
    with pytest.raises(DataError, match=words):
        watcher().mute(*arguments)


def test_mutes_need_times_and_are_limited():
    untimed = watcher()
    untimed.observe("s", {"y": [1.5]})
    with pytest.raises(DataError, match="events have none"):
        untimed.mute(moment(0), moment(1))
    full = watcher(mutes=[{"from": moment(step), "to": moment(step + 1)} for step in range(MAX_MUTES)])
    with pytest.raises(DataError, match="delete old ones"):
        full.mute(moment(0), moment(2))


@pytest.mark.parametrize("start", ["2026", "202603", "20260301"])
def test_a_date_of_bare_digits_is_not_taken_for_seconds_since_1970(start):
    with pytest.raises(DataError, match="with dashes"):
        Learner().mute(start, "2027-01-01")
