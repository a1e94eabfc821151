"""Forecasts of generated series, whose best possible errors are known."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bptt_engine import Learner, ModelSpec
from bptt_engine.forecasting import decoder

pytestmark = pytest.mark.filterwarnings("error")

STEPS = np.arange(900)
NOISE = np.random.default_rng(0).normal(size=len(STEPS))
WAVE = 50 + 10 * np.sin(STEPS * np.pi / 12) + NOISE
BEST = np.sqrt(2 / np.pi)
"""The mean absolute error that the noise alone causes. Repeating the last season has 1.41 times as much."""


class Trial(NamedTuple):
    error: float
    last_value_error: float
    coverage: float
    lowest: float


def trial(values, start=600, every=13, **fields):
    """Forecast every so often from `start` on, each time before the values that follow."""
    learner, sent, found = Learner(ModelSpec(**fields)), 0, []
    for origin in range(start, len(values) - learner.spec.horizon + 1, every):
        learner.observe("s", {"y": values[sent:origin]})
        forecast, sent = learner.forecast("s")["columns"]["y"], origin
        truth, low, high = values[origin:][: learner.spec.horizon], *map(forecast["quantiles"].get, ("0.1", "0.9"))
        errors = np.abs(forecast["median"] - truth), np.abs(values[origin - 1] - truth)
        found.append([*errors, (low <= truth) & (truth <= high), forecast["quantiles"]["0.05"]])
    return Trial(*np.mean(found, axis=(0, 2))[:3], np.min(found, axis=(0, 2))[3])


def seasons_of(table):
    learner = Learner(ModelSpec(learning=False, horizon=1, training={"window_steps": 256}))
    learner.observe("s", table)
    return learner.status("s")["seasons"]


@pytest.mark.parametrize(("minutes", "seasons"), [(5, [288, 2016]), (60, [24, 168]), (1440, [7, 365])])
def test_seasons_follow_from_the_interval(minutes, seasons):
    times = np.datetime64("2020-01-01", "us") + STEPS * np.timedelta64(minutes, "m")
    assert seasons_of({"time": times, "y": NOISE}) == seasons


@pytest.mark.parametrize("period", [2, 7, 63, 400])
@pytest.mark.parametrize("shape", ["smooth", "spiky"])
def test_seasons_are_found_in_the_data(shape, period):
    steps = np.arange(max(1100, 8 * period))
    cycle = 3 * np.cos(steps * 2 * np.pi / period) if shape == "smooth" else 100.0 * (steps % period == 1)
    found = seasons_of({"y": cycle + steps / 100 + np.random.default_rng(0).normal(size=len(steps))})
    assert found[0] == pytest.approx(period, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_noise_and_walks_have_no_season(seed):
    noise = np.random.default_rng(seed).normal(size=2000)
    assert seasons_of({"y": noise}) == seasons_of({"y": noise.cumsum()}) == []


@pytest.mark.parametrize("change", ["2024-03-31T01", "2024-10-27T01"])
def test_seasons_keep_to_the_wall_clock_when_it_changes(change):
    times = np.datetime64(change, "us") + np.arange(-800, 24) * np.timedelta64(1, "h")
    summer = (times >= np.datetime64("2024-03-31T01")) & (times < np.datetime64("2024-10-27T01"))
    local_hours = (times.astype("datetime64[h]").astype(int) + 1 + summer) % 24
    values, errors = 20.0 * (local_hours // 8 == 1) + NOISE[:824], {}
    for zone in ("Europe/Berlin", "UTC"):
        learner = Learner(ModelSpec(timezone=zone, learning=False))
        learner.observe("s", {"time": [f"{time}Z" for time in times[:797]], "y": values[:797]})
        errors[zone] = np.abs(learner.forecast("s")["columns"]["y"]["median"] - values[797:821]).max()
    assert errors["Europe/Berlin"] < 5
    assert errors["UTC"] > 15


@pytest.mark.parametrize("kind", ["number", "category"])
def test_a_covariate_that_leads_the_target_is_used(kind):
    cause = np.random.default_rng(1).integers(0, 3, 3000)
    table = {"y": 10 * np.roll(cause, 1) + np.resize(NOISE, 3000), "x": 1e6 + cause * 1.0}
    fields = {"targets": ["y"], "covariates": ["x"], "horizon": 1}
    if kind == "category":
        table["x"], fields["categorical"] = np.array(["low", "middle", "high"])[cause], ["x"]
    learner = Learner(ModelSpec(**fields))
    learner.observe("s", table)
    expected = learner.scores("s", 2500)["columns"]["y"]["expected"]
    assert np.abs(expected - table["y"][2500:]).mean() < 2  # Without the covariate, 6.9 at best.


@pytest.mark.parametrize("scale", [1e-280, 1e298])
def test_any_scale_gets_the_same_quality(scale):
    result = trial(WAVE * scale)
    assert result.error / scale < 1.2 * BEST
    assert 0.72 < result.coverage < 0.88


COUNTS = np.random.default_rng(0).poisson(100, len(STEPS)).cumsum() * 1.0


@pytest.mark.parametrize(
    ("values", "most"),
    [
        (1e9 + 5.0 * STEPS, 0.02),
        (1e9 + 5 * STEPS + NOISE, 2.5),
        (1e9 + COUNTS, 50),
        (np.where(STEPS < 580, 1e9 + COUNTS, COUNTS - COUNTS[580]), 55),
    ],
    ids=["line", "trend", "counter", "reset"],
)
def test_trends_and_counters_are_followed_at_a_billion(values, most):
    assert trial(values).error < most  # The last value is off by 62 on the trends, and by 1,250 on the counters.


def test_an_intermittent_series_is_forecast_near_zero_and_never_below():
    random = np.random.default_rng(1)
    values = (random.random(len(STEPS)) < 0.05) * random.poisson(20, len(STEPS)) * 1.0
    result = trial(values, every=5)
    assert result.error < 0.8 * result.last_value_error
    assert result.lowest == 0


@pytest.mark.parametrize("value", [0.0, 0.1, -1e9])
def test_a_constant_is_forecast_exactly_even_by_a_trained_model(value):
    learner = Learner()
    learner.observe("moving", {"y": WAVE[:300]})
    learner.observe("s", {"y": [value] * 50})
    forecast = learner.forecast("s")["columns"]["y"]
    assert {*forecast["median"], *forecast["quantiles"]["0.05"]} == {value}


def test_a_series_that_starts_to_move_is_learned():
    assert trial(np.where(STEPS < 200, 50, WAVE)).error < 1.3 * BEST


def test_a_first_change_is_no_surprise():
    learner = Learner()
    learner.observe("s", {"y": [30.1, 30.9]})
    assert learner.scores("s")["surprise"] == [0, 0]


@pytest.mark.parametrize(("shift", "factor"), [(30, 1), (1000, 1), (0, 1000), (0, 1 / 30), (0, 1e-6)])
def test_a_new_level_or_scale_is_soon_forecast_about_as_well_as_by_the_last_season(shift, factor):
    values = np.where(STEPS < 450, WAVE, shift + factor * WAVE)
    assert trial(values).error / factor < 1.8 * BEST


@pytest.mark.parametrize("wild", [1e3, -1.79e308])
@pytest.mark.parametrize(("at", "start"), [(0, 260), (3, 260), (20, 260), (260, 261)])
def test_one_wild_value_is_not_forecast_to_last_or_to_recur(wild, at, start):
    values = WAVE[: start + 75].copy()
    values[at] = wild
    learner, errors = Learner(), []
    for sent, origin in pairwise([0, *range(start, start + 50, 3)]):
        learner.observe("s", {"y": values[sent:origin]})
        errors.append(np.abs(learner.forecast("s")["columns"]["y"]["median"] - WAVE[origin : origin + 24]))
    assert np.mean(errors) < 1.5 * BEST
    assert np.max(errors) < 15


@pytest.mark.parametrize(("period", "height"), [(50, 100), (100, 1000)])
def test_a_spike_that_comes_every_season_is_forecast_at_its_height(period, height):
    assert trial(NOISE + height * (STEPS % period == 7)).error < 1.4 * BEST


@pytest.mark.parametrize("seed", range(2))
def test_a_random_walk_is_forecast_about_as_well_as_by_its_last_value(seed):
    result = trial(np.random.default_rng(seed).normal(size=1200).cumsum(), start=400, every=17)
    assert result.error < 1.1 * result.last_value_error


@pytest.mark.parametrize("kind", ["season", "walk"])
@pytest.mark.parametrize("missing", [100, 400])
def test_bands_keep_their_width_in_an_outage_and_after_it(kind, missing):
    streams, stop = 16, 500 + missing
    noise = np.random.default_rng(0).normal(size=(streams, stop + 40))
    values = 100 + (noise.cumsum(axis=1) if kind == "walk" else noise + 9 * np.sin(np.arange(stop + 40) * np.pi / 12))
    values[:, 500:stop] = np.nan
    learner = Learner(ModelSpec(learning=False, seasons=[24] if kind == "season" else []))
    for part, waited in ((values[:, :stop], missing), (values[:, stop:], 0)):
        learner.observe(None, {"stream": np.arange(streams).repeat(part.shape[1]), "y": part.ravel()})
        bands = [learner.forecast(str(stream))["columns"]["y"]["quantiles"] for stream in range(streams)]
        widths = np.median([np.subtract(band["0.9"], band["0.1"]) for band in bands], axis=0)
        true_widths = 2.56 * (np.sqrt(waited + np.arange(1, 25)) if kind == "walk" else 1)
        assert (widths > 0.7 * true_widths).all()
        assert (widths < 2.5 * true_widths).all()


def test_a_new_stream_profits_from_a_trained_model():
    values = np.full(2300, 0.3)
    for step in range(1, len(values)):
        values[step] = 3.9 * values[step - 1] * (1 - values[step - 1])  # No generated series is like this one.
    trained, errors = Learner(ModelSpec(seasons=[], horizon=1)), []
    trained.observe("old", {"y": values[:2200]})
    for learner in (trained, Learner(trained.spec)):
        learner.observe("new", {"y": 1000 * values[2200:]})
        errors.append(np.abs(learner.scores("new", 40)["columns"]["y"]["expected"] - 1000 * values[2240:]).mean())
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize(
    "fields",
    [{"horizon": 1}, {"horizon": 100}, {"seasons": []}, {"seasons": [12, 24, 168]}],
    ids=str,
)
def test_any_horizon_and_seasons_beat_the_last_season(fields):
    assert trial(WAVE, every=7, **fields).error < np.sqrt(2) * BEST


def test_the_longest_horizon_beats_the_last_season():
    values = 10 * np.sin(np.arange(3500) * np.pi / 12) + np.random.default_rng(0).normal(size=3500)
    assert trial(values, 2400, 50, horizon=1024).error < 1.35 * BEST


@settings(max_examples=12)
@given(st.lists(st.floats(0, 1, exclude_min=True, exclude_max=True), max_size=21), st.sampled_from([1, 2, 40, 400]))
def test_quantiles_never_cross(levels, steps):
    learner = Learner(ModelSpec(quantiles=levels, horizon=5, network={"hidden_size": 4}, training={"replay": 1}))
    learner.observe("s", {"y": NOISE[:steps] ** 3})
    forecast = learner.forecast("s")["columns"]["y"]
    assert list(forecast["quantiles"]) == [str(level) for level in sorted(set(levels))]
    paths = forecast["quantiles"] | {"0.5": forecast["median"]}
    assert (np.diff(np.array([paths[level] for level in sorted(paths, key=float)], float), axis=0) >= 0).all()


def test_each_quantile_of_skewed_noise_covers_its_share():
    levels, values = [0.01, 0.25, 0.4, 0.75, 0.99], np.random.default_rng(0).exponential(size=3900) - 5
    learner, below = Learner(ModelSpec(quantiles=levels, training={"replay": 4})), []
    learner.observe("s", {"y": values[:1500]})
    for part in values[1500:].reshape(-1, 24):
        below.append(part <= list(learner.forecast("s")["columns"]["y"]["quantiles"].values()))
        learner.observe("s", {"y": part})
    assert np.mean(below, axis=(0, 2)) == pytest.approx(levels, abs=0.03)
    assert learner.status("s")["coverage"] == pytest.approx(0.8, abs=0.04)


def test_each_of_64_targets_has_its_own_forecast_and_an_empty_one_has_none():
    table = {f"y{number}": (number + 1) * WAVE[number : number + 424] for number in range(63)}
    learner = Learner(ModelSpec(targets=[*table, "empty"], covariates=["unknown"]))
    empty = dict.fromkeys(("empty", "unknown"), np.full(400, np.nan))
    learner.observe("s", {name: values[:400] for name, values in table.items()} | empty)
    columns = learner.forecast("s")["columns"]
    assert columns["empty"]["median"] == columns["empty"]["quantiles"]["0.9"] == [None] * 24
    for number, (name, values) in enumerate(table.items()):
        assert np.abs(columns[name]["median"] - values[400:]).mean() / (number + 1) < 2


def test_skill_soon_forgets_the_warm_up():
    learner = Learner(ModelSpec(seasons=[24]))
    learner.observe("s", {"y": WAVE[:700]})
    for status in (learner.status(), learner.status("s")):
        assert 0.1 < status["skill"] < 0.35  # A perfect forecast has 0.29.


def test_a_crowd_teaches_the_decoder_in_a_few_of_its_updates(monkeypatch):
    decode, decoded = decoder.decode, []
    monkeypatch.setattr(decoder, "decode", lambda *given: decoded.append(len(given[2].scale)) or decode(*given))
    learner = Learner(ModelSpec(horizon=2, training={"window_steps": 16}))
    learner.observe(None, {"stream": np.repeat([f"s{n}" for n in range(1056)], 18), "y": np.resize(WAVE, 1056 * 18)})
    assert learner.status()["updates"] == 33
    assert 0 < decoded.count(64) < 16
