from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine import Learner, ModelSpec
from bptt_engine.results import Results
from bptt_engine.state.anomaly_lists import KEPT_A_MODEL
from tests.engine.scoring.watching import courses, moment, noise, timed, watcher

pytestmark = pytest.mark.usefixtures("rare_audits")

STEPS = np.arange(3000)
SHAPES = {
    "flat": 100 + 2 * noise(0, 3000),
    "seasonal": 100 + 40 * np.sin(STEPS * np.pi / 30) + 2 * noise(1, 3000),
    "trend": 100 + 0.2 * STEPS + 2 * noise(2, 3000),
    "walk": 300 + noise(3, 3000).cumsum(),
    "skewed": 100 * np.exp(0.1 * noise(4, 3000)),
    "constant": np.full(3000, 100.0),
}


def with_outages(values, *spans):
    values = values.copy()
    for first, stop in spans:
        values[first:stop] = 0
    return values


def fed(values, **spec):
    model = watcher(**spec)
    model.observe("s", timed(values))
    return model


def standing(model):
    return Results(model.spec, model._results().storage).standings(np.array([0]))


@pytest.mark.parametrize("shape", SHAPES)
def test_an_incident_lasts_as_long_as_its_outage_and_hides_no_later_one(shape):
    values, model = with_outages(SHAPES[shape], (1600, 2000), (2500, 2540)), watcher()
    model.observe("s", timed(values[:1990]))
    assert courses(model) == [(1600, None)] and model.status("s")["incident_open"]
    before = standing(model)
    assert before.actual == 0 < before.lower <= SHAPES[shape][1989] <= before.upper

    model.observe("s", timed(values[1990:], 1990))
    assert courses(model) == [(1600, 2000), (2500, 2540)] and not model.status("s")["incident_open"]
    assert model.anomalies()[0]["ended"] == moment(2540)


def test_an_incident_that_began_as_a_slope_ends_with_the_return():
    values = SHAPES["flat"].copy()
    values[2000:2300] += np.minimum(np.arange(300), 40)
    ((began, ended),) = courses(fed(values))
    assert 2000 < began < 2020 and 2300 <= ended < 2310


def test_a_stuck_value_is_an_incident_until_it_moves():
    values = SHAPES["flat"].copy()
    values[2000:2400] = 100
    ((began, ended),) = courses(fed(values))
    assert 2000 < began < 2060 and ended == 2400


def test_a_count_that_stood_at_zero_recovers_though_it_often_repeats_itself():
    counts = np.random.default_rng(0).poisson(0.7, 3000).astype(float)
    began, ended = courses(fed(with_outages(counts[:2600], (2000, 2400))))[-1]
    assert 2000 < began < 2100 and 2400 <= ended < 2410


def test_an_outages_echo_in_the_forecast_is_no_incident():
    steps = np.arange(6500)
    sawtooth = 200 + 10.0 * (steps % 37) + noise(0, len(steps))
    assert courses(fed(with_outages(sawtooth, (6000, 6300)))) == [(6000, 6300)]


def test_an_outage_on_a_first_morning_ends_though_the_day_has_gone_on():
    model, traffic = watcher(), 200 + 150 * np.sin(STEPS[:2000] * np.pi / 2880 - 2) + 12 * noise()
    model.observe("s", timed(with_outages(traffic, (1500, 1900)), seconds=15))
    assert courses(model) == [(1500, 1900)]


@pytest.mark.parametrize("old", [SHAPES["flat"] + 1000, 100 * SHAPES["flat"]], ids=["moved", "shrunk"])
def test_an_accepted_level_hides_no_later_slide(old):
    values = np.where(STEPS < 800, old, SHAPES["flat"])
    values[2500:2800] += np.minimum(np.arange(300), 60)
    first, (began, ended) = courses(fed(values, accept_after_seconds=600 * 60))
    assert first == (800, 1400) and 2500 < began < 2540 and 2800 <= ended < 2820


def test_an_anomaly_is_listed_as_open_only_while_its_stream_is_in_an_incident():
    model, streams = watcher(accept_after_seconds=1), list("abcdefgh")
    for seed, stream in enumerate(streams):
        model.observe(stream, timed(np.r_[noise(seed, 400), 30 + (1 + seed) * noise(seed, 600).cumsum()]))
    assert all(model.status(each)["incident_open"] == (courses(model, each)[-1][1] is None) for each in streams)


@pytest.mark.parametrize("fault", ["stuck", "leak"])
def test_an_incident_that_turns_into_an_outage_stays_open(fault):
    values = SHAPES["seasonal"] + 0.05 * np.maximum(STEPS - 1800, 0) if fault == "leak" else SHAPES["flat"].copy()
    values[1800 : 2700 * (fault == "stuck")], values[2700:] = 100, 0
    found = courses(fed(values))
    assert 1800 < found[0][0] < 2700 and found[-1] == (2700, None)


def test_a_relapse_reopens_the_incident_without_a_second_alarm():
    values, model = with_outages(SHAPES["flat"], (2000, 2020), (2045, 2100)), watcher()
    for (first, stop), course in zip(pairwise([0, 2040, 2060, 2200]), [2020, None, 2100], strict=True):
        model.observe("s", timed(values[first:stop], first))
        assert courses(model) == [(2000, course)]


@pytest.mark.parametrize(
    ("seconds", "spec", "steps"),
    [
        (60, {}, 1440),
        (60, {"accept_after_seconds": 3600}, 60),
        (30, {"accept_after_seconds": 3600, "interval": "event"}, 120),
        (3600, {"accept_after_seconds": 60}, 12),
    ],
)
def test_a_new_level_is_accepted_after_the_stated_time(seconds, spec, steps):
    model = watcher(**spec)
    model.observe("s", timed(SHAPES["flat"] + 50 * (STEPS >= 1000), seconds=seconds))
    assert courses(model) == [(1000, 1000 + steps)]
    assert 135 < standing(model).lower < 150 < standing(model).upper < 165


def test_missing_values_keep_an_incident_open_and_the_end_of_a_sequence_closes_it():
    model = fed(np.r_[SHAPES["flat"][:1000], 0, [np.nan] * 100])
    assert courses(model) == [(1000, None)]
    model.observe("s", timed([0.0], 1101), end_sequence=True)
    assert courses(model) == [(1000, 1101)] and not model.status("s")["incident_open"]


def test_each_column_has_its_own_incident_and_the_stream_is_in_one_while_any_is():
    model, rows = watcher(), timed(with_outages(SHAPES["flat"], (2000, 2100)))
    rows["z"] = with_outages(SHAPES["skewed"], (2010, 2300))
    model.observe("s", {name: cells[:2200] for name, cells in rows.items()})
    assert standing(model).in_incident.tolist() == [[False, True]] and courses(model) == [(2000, None)]
    model.observe("s", {name: cells[2200:] for name, cells in rows.items()})
    assert courses(model) == [(2000, 2300)]


def test_a_rebuild_keeps_an_incident_that_is_older_than_the_history():
    values, model = np.r_[SHAPES["flat"], noise(0, 5000)], watcher(accept_after_seconds=1e6)
    model.observe("s", timed(values))
    model.observe("s", timed([0.5], 7900))
    assert model.scores("s")["step"][0] > 3000 and model.scores("s", 7900)["columns"]["y"]["actual"][0] == 0.5
    assert courses(model) == [(3000, None)] and model.status("s")["incident_open"]
    model.observe("s", timed(SHAPES["flat"][:50], 8000))
    assert courses(model) == [(3000, 8000)]


@pytest.mark.parametrize("corrected", [1000, 1700, 2005, 2520, 2900])
def test_a_rebuild_from_any_step_leaves_incidents_as_they_were(corrected):
    values = with_outages(SHAPES["flat"], (1600, 2000), (2500, 2540), (2800, 3000))
    model = fed(values)
    model.observe("s", timed([values[corrected] + 0.1], corrected))
    assert courses(model) == [(1600, 2000), (2500, 2540), (2800, None)]


def test_an_anomaly_keeps_its_end_when_older_history_renumbers_it():
    values, model = with_outages(SHAPES["flat"], (2000, 2100), (2950, 3000)), watcher()
    model.observe("s", timed(values[500:], 500))
    model.observe("s", timed(values[:500]))
    assert courses(model) == [(2000, 2100), (2950, None)] and model.status("s")["incident_open"]


@settings(max_examples=5)
@given(st.lists(st.integers(1, 799), max_size=4, unique=True))
def test_chunks_and_restarts_change_no_incident(tmp_path_factory, cuts):
    values, model = with_outages(SHAPES["seasonal"][:800], (400, 500), (530, 531), (700, 800)), watcher()
    path = tmp_path_factory.mktemp("saved") / "model"
    for first, stop in pairwise([0, *sorted(cuts), 800]):
        model.observe("s", timed(values[first:stop], first))
        model.save(path)
        model = Learner.load(path)
    assert courses(model) == [(400, 500), (530, 531), (700, None)]


def test_a_streams_anomalies_outlast_the_models_list_and_go_with_the_stream():
    model, crowd = watcher(), KEPT_A_MODEL + 1
    values = np.r_[np.ones(130), 9.0]
    model.observe("s", {"y": values})
    model.observe(None, {"stream": np.arange(crowd).astype(str).repeat(len(values)), "y": np.tile(values, crowd)})
    assert "s" not in {anomaly["stream"] for anomaly in model.anomalies()}
    model.observe("s", {"y": np.ones(20)})
    assert courses(model) == [(130, 131)]
    model.delete("s")
    model.observe("successor", {"y": [1.0]})
    assert model.anomalies("successor") == []


def test_an_outcomes_incident_ends_once_it_is_as_predicted_again():
    model = Learner(ModelSpec(targets=[], covariates=["x"], outcomes=["y"], network={"hidden_size": 16}))
    x = np.random.default_rng(0).uniform(-2, 2, 900)
    y = x + 0.1 * noise(1, 900)
    model.observe("taught", {"x": x, "y": y})
    model.revise(model.spec.patched({"learning": False}))
    y[500:530] += 3
    model.observe("s", {"x": x, "y": y})
    assert courses(model) == [(500, 530)]


@pytest.mark.parametrize("side", [1, -1])
def test_a_sawtooth_alarms_until_its_second_jump_and_when_it_breaks(side):
    lengths = [500, 380, 610, 450, 560, 420, 530, 480]
    heap = np.concatenate([np.linspace(200, 800, length) for length in lengths])
    heap += noise(0, len(heap))
    heap[2800:2900] = 0
    model = watcher()
    model.observe("s", timed(1000 + side * heap, seconds=15))
    first, (began, ended) = courses(model)
    assert first == (500, 880) and 2800 <= began < 2830 and 2900 <= ended < 3000


def test_an_outage_that_flaps_on_a_trend_is_no_sawtooth():
    values = 1000 + 0.2 * np.arange(2000) + noise()
    values[1500:1600] -= 500
    values[1605:1800] -= 500
    model = watcher()
    model.observe("s", timed(values))
    assert {ended for _, ended in courses(model)} == {1800}


def test_a_nightly_stair_becomes_usual_and_the_same_at_noon_does_not():
    minutes, noon = np.arange(1440 * 7), 1440 * 6 + 720
    stairs = np.cumsum((minutes % 1440 == 120) | (minutes == noon))
    model = watcher()
    model.observe("s", timed(1e9 + 1e8 * stairs + 1e4 * noise(1, len(minutes))))
    assert [step for step, _ in courses(model) if step > 1440 * 3] == [noon]
