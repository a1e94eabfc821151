from itertools import pairwise

import numpy as np
import pytest

from bptt_engine import Learner
from bptt_engine.scoring import bars
from tests.engine.scoring.watching import alarms, flagged, noise, scores, timed, watcher

pytestmark = pytest.mark.usefixtures("rare_audits")

STEPS = np.arange(2000)
EVENTS = {"targets": ["y"], "categorical": ["y"], "learning": True, "training": {"replay": 2}}


def wave(seed=0):
    return 10 + np.sin(STEPS * 2 * np.pi / 24 + seed) + 0.1 * noise(seed)


@pytest.mark.parametrize(
    ("values", "most"),
    [
        pytest.param(wave(), 0, id="seasonal"),
        pytest.param(np.sin(STEPS * 2 * np.pi / 24), 0, id="noiseless"),
        pytest.param(20 + 60.0 * (STEPS % 48 > 30), 0, id="square"),
        pytest.param(noise(), 0, id="noise"),
        pytest.param(0.05 * STEPS + noise(), 0, id="trend"),
        pytest.param(noise().cumsum(), 1, id="walk"),
        pytest.param(1e9 + np.random.default_rng(0).poisson(5, len(STEPS)).cumsum(), 0, id="counter"),
        pytest.param(0.1 * STEPS, 0, id="line"),
        pytest.param(0.0 * STEPS, 0, id="constant"),
        pytest.param(np.random.default_rng(0).standard_t(3, len(STEPS)), 2, id="heavy tails"),
        pytest.param((noise() > 1.6) * np.random.default_rng(1).poisson(4, len(STEPS)), 2, id="intermittent"),
    ],
)
def test_ordinary_streams_seldom_alarm(values, most):
    assert len(alarms(values)) <= most


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-12, 0), (1e20, 0), (1, 1e9)])
def test_each_of_two_equal_spikes_alarms_once_at_any_scale(scale, offset):
    values = wave()
    values[[1500, 1800]] += 8
    assert alarms(scale * values + offset) == [1500, 1800]


def test_a_spike_is_seen_again_exactly_a_week_later_and_its_echoes_are_not():
    values = wave()
    values[[1200, 1368]] += 8
    assert alarms(values, seasons=[24, 168]) == [1200, 1368]


def test_a_level_shift_alarms_once_and_hides_no_later_spike():
    values = wave() + 20 * (STEPS >= 1200)
    values[1800] += 3
    assert alarms(values) == [1200, 1800]


def test_only_a_much_worse_step_alarms_within_an_incident():
    values = wave()
    values[[1500, 1510, 1520]] += [3, 3, 30]
    assert alarms(values) == [1500, 1520]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda values: values[1500], id="stuck"),
        pytest.param(lambda values: 4 * values[1500:], id="louder"),
        pytest.param(lambda values: values[1500:] + np.minimum(STEPS[:500] / 10, 5), id="drifting"),
    ],
)
def test_changes_without_a_spike_alarm(change):
    values = noise()
    values[1500:] = change(values)
    assert 1500 <= alarms(values)[0] < 1560


def test_a_pattern_that_stays_away_alarms():
    values = 1.0 * (STEPS % 48 >= 24) + 0.02 * noise()
    values[1800:1824] -= 1
    assert alarms(values, seasons=[48])[0] == 1800


def test_a_change_after_a_constant_stretch_alarms():
    assert alarms(7 + 0.001 * (STEPS >= 1500)) == [1500]


@pytest.mark.parametrize(
    "launched",
    [100 + 5 * noise(), np.random.default_rng(0).poisson(3, len(STEPS)) + (STEPS == 400), 1e9 * wave()],
    ids=["gauge", "counts", "huge"],
)
@pytest.mark.parametrize("idle", [0.0, 1e-4])
def test_a_start_after_idling_alarms_once(launched, idle):
    assert alarms(np.where(STEPS < 400, idle * abs(noise(1)), launched)) == [400]


@pytest.mark.parametrize(("slope", "swing"), [(0.01, 2.5), (-0.01, 0), (0.003, 5)])
def test_a_slow_leak_alarms_before_it_is_ten_times_the_noise(slope, swing):
    steps = np.arange(2500 + round(10 / abs(slope)))
    values = 500 + swing * np.sin(steps * np.pi / 72) + noise(3, len(steps)) + slope * np.maximum(steps - 2500, 0)
    found = alarms(values, seasons=[144] * bool(swing), accept_after_seconds=1e7)
    assert 1 <= len(found) <= 3 and found[0] > 2500


def test_a_change_under_min_change_does_not_alarm_by_any_signal():
    values = noise(0, 4000)
    values[1000] += 30
    values[1500:1600] = values[1500]
    values[2000:2200] *= 4
    values[2500:] += np.minimum(np.arange(1500) / 50, 20)
    values[3900] += 100
    assert len(alarms(values)) >= 5
    assert alarms(values, min_change={"y": 50}) == [3900]
    with pytest.raises(ValueError, match="min_change is for numeric targets and outcomes, and 'x' is none"):
        alarms(values, min_change={"x": 50})


@pytest.mark.parametrize("step", [0, 1, 16, 40, 64, 96, 600])
def test_a_wild_value_does_not_blind_the_detector(step):
    values = wave()
    values[step] = 5e19
    values[[1500, 1800]] += 8
    assert alarms(values) == [step] * (step > bars.WARM_UP) + [1500, 1800]


@pytest.mark.parametrize(
    "start",
    [3000 * np.exp(-STEPS / 25) * abs(noise(1)), 5000 * (STEPS < 70), 1e9 * np.isin(STEPS, [30, 80])],
    ids=["dying down", "another level", "two sentinels"],
)
def test_a_wild_start_neither_alarms_nor_blinds_the_detector(start):
    assert alarms(100 + noise() + start + 20 * (STEPS == 1500)) == [1500]


def test_the_largest_floats_and_holes_leave_scores_finite():
    values = wave()
    values[[600, 601, 624, 625]], values[700:900] = [1.7e308, -1.7e308] * 2, np.nan
    values[1800] += 8
    page = scores(values)
    for name in ("surprise", "anomaly_score"):
        assert [cell is None for cell in page[name]] == np.isnan(values).tolist()
    assert flagged(page)[-1] == 1800


def test_warming_up_is_quiet():
    values = wave()[: bars.WARM_UP]
    values[[5, 30, 70, 95]] += [10, 100, 1000, 10_000]
    assert alarms(values) == []


def test_the_column_at_fault_is_named_and_the_others_add_no_alarms():
    columns = {f"c{index}": 10.0**index * wave(index) for index in range(8)}
    columns["c1"][1500] += 30
    columns["c5"][1800] -= 3e5
    page = scores(columns | {"kind": list("ab") * 1000}, targets=[*columns, "kind"], categorical=["kind"])
    assert {step: page["anomaly_column"][step] for step in flagged(page)} == {1500: "c1", 1800: "c5"}


def test_a_higher_threshold_still_gives_one_alarm_for_what_passes_it():
    values = wave()
    values[[1200, 1500]] += [1.2, 20]
    assert alarms(values) == [1200, 1500]
    assert alarms(values, anomaly_threshold=0.99) == [1500]


@pytest.mark.parametrize("values", [wave(), np.random.default_rng(0).standard_t(2, len(STEPS))], ids=["wave", "heavy"])
def test_surprise_is_calibrated(values):
    surprise = np.array(scores(values)["surprise"][300:])
    assert 0.035 < np.mean(surprise > 3.0) < 0.065
    assert 0.002 < np.mean(surprise > 4.6) < 0.02


def test_a_new_label_alarms_among_random_ones():
    labels = np.random.default_rng(0).choice(list("abcdefgh"), len(STEPS)).tolist()
    labels[1500] = "z"
    assert alarms(labels, **EVENTS) == [1500]


def test_short_sequences_are_judged_by_what_the_model_has_seen():
    model, visit = watcher(**EVENTS), ["open", "read", "read", "write", "sync", "close"]
    for batch in range(150):
        streams = [f"{batch}/{index}" for index in range(4) for _ in visit]
        model.observe(None, {"stream": streams, "y": visit * 4}, end_sequence=True)
    model.observe("usual", {"y": visit}, end_sequence=True)
    model.observe("odd", {"y": ["open", "read", "close"]}, end_sequence=True)
    assert flagged(model.scores("0/0")) == flagged(model.scores("usual")) == []
    assert flagged(model.scores("odd")) == [2]

    model.revise(model.spec.patched({"learning": False}))
    failing = [f"failing/{index}" for index in range(1000) for _ in visit]
    model.observe(None, {"stream": failing, "y": visit[::-1] * 1000}, end_sequence=True)
    assert flagged(model.scores("failing/999")) == flagged(model.scores("failing/0")) != []


def test_chunks_and_restarts_change_no_score(tmp_path):
    values, labels = wave()[:900], list("abc") * 300
    values[[500, 505, 700]], labels[800] = [20, np.nan, 30], "z"
    spec = {"targets": ["y", "kind"], "categorical": ["kind"], "learning": True, "training": {"replay": 2}}
    whole, model = scores({"y": values, "kind": labels}, **spec), watcher(**spec)
    for first, stop in pairwise([0, 1, 17, 300, 501, 502, 530, 799, 900]):
        model.observe("s", {"y": values[first:stop], "kind": labels[first:stop]})
        model.save(tmp_path / "model")
        model = Learner.load(tmp_path / "model")
    assert flagged(model.scores("s")) == flagged(whole) == [500, 700, 800]
    np.testing.assert_allclose(model.scores("s")["anomaly_score"], whole["anomaly_score"], atol=1e-4)


def test_later_values_change_no_score():
    values = wave()[:700]
    assert scores(values)["anomaly_score"][:600] == scores(values + (STEPS[:700] >= 600))["anomaly_score"][:600]


def test_the_weekend_is_no_excuse_for_a_working_day_that_never_begins():
    hours, tuesday = np.arange(24 * 73), 24 * 71
    is_open = (hours % 24 >= 9) & (hours % 24 < 17) & (hours // 24 % 7 < 5) & (hours < tuesday)
    assert tuesday + 9 in alarms(timed(20 + 500 * is_open + 3 * noise(0, len(hours)), seconds=3600))
