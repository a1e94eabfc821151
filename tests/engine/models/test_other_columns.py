"""Other targets, covariates and plans count."""

import numpy as np
import pytest

from bptt_engine import Learner, ModelSpec

pytestmark = pytest.mark.filterwarnings("error")


def noise(steps, seed=0):
    return np.random.default_rng(seed).normal(size=steps)


@pytest.mark.parametrize("kind", ["white", "walk"])
def test_a_follower_is_forecast_as_far_ahead_as_its_leader_leads(kind):
    leader = noise(2604) if kind == "white" else noise(2604).cumsum()
    learner, errors = Learner(ModelSpec(horizon=6, seasons=[], targets=["y"], covariates=["leader"])), []
    for first, stop in zip([0, *range(2500, 2600, 5)], range(2500, 2601, 5), strict=True):
        learner.observe("s", {"leader": leader[first + 4 : stop + 4], "y": leader[first:stop]})
        errors.append(learner.forecast("s")["columns"]["y"]["median"][:4] - leader[stop : stop + 4])
    without_leader = 0.8 * np.sqrt(np.arange(1, 5) if kind == "walk" else 1)
    assert (np.abs(errors).mean(axis=0) / without_leader).max() < 0.5


@pytest.mark.parametrize("kind", ["adds", "bends", "multiplies", "category"])
def test_a_plan_moves_the_forecast_before_any_learning(kind):
    times = np.datetime64("2024-01-01", "us") + np.arange(207) * np.timedelta64(1, "D")
    cause, usual = noise(207, 1), 100 + 20 * (np.arange(207) % 7 == 5) + noise(207)
    cause[200:] = [2, -2, 0, 2, 0, -1, 1]
    effects = {"adds": 15 * cause, "bends": 30 * np.maximum(cause, 0), "multiplies": usual * np.expm1(0.5 * cause)}
    values = usual + effects.get(kind, 40 * (cause > 0.5))
    column = np.where(cause > 0.5, "sale", "none") if kind == "category" else cause
    fields = {"categorical": ["x"]} if kind == "category" else {}
    learner = Learner(ModelSpec(targets=["y"], future_covariates=["x"], horizon=7, learning=False, **fields))
    learner.observe("s", {"time": times[:200], "y": values[:200], "x": column[:200]})
    learner.observe("s", {"time": times[200:], "x": column[200:]})
    assert learner.forecast("s")["columns"]["y"]["median"] == pytest.approx(values[200:], rel=0.06)


@pytest.mark.parametrize(("usual", "sale"), [(0, 1), ("none", "sale")])
def test_a_rare_sale_is_not_taken_for_a_wild_value(usual, sale):
    times = np.datetime64("2024-01-01", "us") + np.arange(404) * np.timedelta64(1, "D")
    is_sale = np.isin(np.arange(404), [90, 200, 310, 402])
    values, column = 100 + 200 * is_sale + 3 * noise(404), np.where(is_sale, sale, usual)
    learner = Learner(ModelSpec(targets=["y"], future_covariates=["x"], horizon=4, learning=False))
    learner.observe("s", {"time": times[:400], "y": values[:400], "x": column[:400]})
    learner.observe("s", {"time": times[400:], "x": column[400:]})
    assert learner.forecast("s")["columns"]["y"]["median"] == pytest.approx([100, 100, 300, 100], rel=0.15)


def test_columns_that_say_nothing_do_little_harm():
    values, errors = 10 * np.sin(np.arange(1200) * np.pi / 12) + noise(1200), []
    for columns in ({}, {f"x{number}": noise(1200, 1 + number) for number in range(8)}):
        learner = Learner(ModelSpec(targets=["y"], covariates=list(columns), seasons=[24], horizon=1))
        learner.observe("s", {"y": values} | columns)
        errors.append(np.abs(learner.scores("s", 600)["columns"]["y"]["expected"] - values[600:]).mean())
    assert errors[1] < 1.06 * errors[0]


@pytest.mark.parametrize("horizon", [3, 20])
def test_skill_and_coverage_are_those_of_forecasts_with_plans_however_rows_come(horizon):
    times, cause = np.datetime64("2024-01-01", "us") + np.arange(500) * np.timedelta64(1, "D"), noise(500, 1)
    rows, found = {"time": times, "y": 100 + 15 * cause + noise(500), "x": cause}, []
    for size in (500, 77):
        learner = Learner(ModelSpec(targets=["y"], future_covariates=["x"], horizon=horizon, training={"replay": 0}))
        for first in range(0, 500, size):
            learner.observe("s", {name: column[first : first + size] for name, column in rows.items()})
        found.append(learner.status("s"))
    assert found[0] == found[1]
    assert found[0]["skill"] > 0.9  # Without plans, 0.29 at best.
    assert found[0]["coverage"] == pytest.approx(0.8, abs=0.1)
