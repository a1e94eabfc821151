"""A backtest checks forecasts that were issued before their rows, on any shape of table."""

import numpy as np
import pytest

from bptt_engine import ModelSpec
from bptt_engine.backtest import backtest
from bptt_engine.errors import DataError
from service.cli.backtest import run


def wave(steps, seed=0):
    return 50 + 10 * np.sin(np.arange(steps) * 2 * np.pi / 24) + np.random.default_rng(seed).normal(size=steps)


def test_the_naive_errors_are_exact():
    (score,) = backtest({"y": np.arange(100.0)}, ModelSpec(horizon=1, learning=False)).scores
    assert (score.last_value, score.last_season) == (1, None)
    (score,) = backtest({"y": np.arange(160.0) % 4}, ModelSpec(horizon=1, seasons=[4], learning=False)).scores
    assert (score.last_value, score.last_season, score.skill) == (1.5, 0, None)


def test_noise_cannot_be_foreseen():
    (score,) = backtest({"y": np.random.default_rng(0).normal(size=800)}, ModelSpec()).scores
    assert score.model == pytest.approx(np.sqrt(2 / np.pi), rel=0.1)


def test_many_streams_with_times_beat_the_last_season():
    times = np.datetime64("2024-01-01", "us") + np.arange(400) * np.timedelta64(1, "h")
    table = {"stream": np.repeat(list("abc"), 400), "time": np.tile(times, 3)}
    table["y"] = np.concatenate([wave(400, seed) for seed in range(3)])
    result = backtest(table, ModelSpec())
    (score,) = result.scores
    assert (result.rows, result.streams, list(result.tracks)) == (1200, 3, ["a", "b", "c"])
    assert score.last_season == pytest.approx(2 / np.sqrt(np.pi), rel=0.1)
    assert score.skill > 0.1
    assert 0.7 < score.coverage < 0.95


@pytest.mark.parametrize("timed", [False, True])
def test_sessions_shorter_than_a_window_teach_later_ones(timed, monkeypatch):
    monkeypatch.setattr("bptt_engine.epoch_trial.TRIED_EPOCHS", ())
    monkeypatch.setattr("bptt_engine.backtest.MOST_ORIGINS", 150)
    buys = np.random.default_rng(0).random(600) < 0.5
    table = {
        "stream": np.repeat([f"visit {number}" for number in range(600)], 4),
        "page": [page for buy in buys for page in ("home", *(("cart", "pay") if buy else ("blog", "news")), "bye")],
        "result": [cell for buy in buys for cell in (None, None, None, "sale" if buy else "none")],
    }
    if timed:
        table["time"] = np.datetime64("2024-01-01", "us") + np.arange(2400) * np.timedelta64(7, "s")
    result = backtest(table, ModelSpec(targets=["page"], outcomes=["result"], categorical=["page", "result"]))
    page, outcome = result.scores
    assert len(result.tracks) == 450
    assert (page.model, page.last_value) == (pytest.approx(1 / 8, abs=0.02), 1)
    assert (outcome.model, outcome.last_value) == (pytest.approx(0, abs=0.02), pytest.approx(0.5, abs=0.06))


@pytest.mark.parametrize("orders_a_day", [1, 2])
def test_each_forecast_gets_its_plans(orders_a_day):
    promo = (np.random.default_rng(0).random((2, 190)) < 0.3).repeat(orders_a_day, axis=1)
    times = np.datetime64("2024-01-01", "us") + np.arange(promo.shape[1]) * np.timedelta64(24 // orders_a_day, "h")
    table = {"stream": np.repeat(["a", "b"], len(times)), "time": np.tile(times, 2), "promo": promo.ravel()}
    table["y"] = 50 + 30 * promo.ravel() + np.random.default_rng(1).normal(size=promo.size)
    steps = {"aggregate": "sum", "interval": "1d"} if orders_a_day > 1 else {}
    spec = ModelSpec(future_covariates=["promo"], horizon=3, learning=False, **steps)
    (score,) = backtest(table, spec).scores
    assert 0.7 < score.model < 0.3 * score.last_value


def test_streams_that_have_only_plans_are_passed_over():
    times = np.datetime64("2024-01-01", "us") + np.arange(40) * np.timedelta64(1, "D")
    table = {"stream": np.repeat(["old", "new"], 40), "time": np.tile(times, 2), "promo": np.arange(80) % 2}
    table["y"] = np.append(np.arange(40.0), np.full(40, np.nan))
    result = backtest(table, ModelSpec(future_covariates=["promo"], horizon=1))
    assert (list(result.tracks), result.scores[0].last_value) == (["old"], 1)


def test_a_numeric_outcome_is_scored_where_it_is_known():
    heat = np.random.default_rng(0).normal(size=2000)
    table = {"heat": heat, "cost": np.where(np.arange(2000) % 5, np.nan, 100 + 10 * heat)}
    (score,) = backtest(table, ModelSpec(targets=[], covariates=["heat"], outcomes=["cost"])).scores
    assert score.last_value == pytest.approx(10 * np.sqrt(2 / np.pi), rel=0.15)  # Of the best constant.
    assert score.skill > 0.7


def test_streams_that_end_early_do_not_use_up_the_checks():
    names = [*np.repeat([f"early {number}" for number in range(60)], 2), *["late"] * 400]
    times = np.datetime64("2024-01-01", "us") + np.arange(520) * np.timedelta64(1, "h")
    assert list(backtest({"stream": names, "time": times, "y": wave(520)}, ModelSpec(learning=False)).tracks) == [
        "late"
    ]


def test_a_gap_of_millions_of_steps_is_not_listed():
    seconds = np.arange(400) + 9_000_000 * (np.arange(400) >= 200)
    times = np.datetime64("2024-01-01", "us") + seconds * np.timedelta64(1, "s")
    (track,) = backtest({"time": times, "y": wave(400)}, ModelSpec(learning=False)).tracks.values()
    assert track.scores["step"] == list(range(9_000_200, 9_000_400))


def test_what_was_assumed_or_dropped_is_noted():
    times = np.datetime64("2024-01-01", "us") + np.append(np.arange(20) * 60, 1030) * np.timedelta64(1, "m")
    chosen, dropped = backtest({"time": times, "paid": times, "y": wave(21)}, ModelSpec(learning=False)).notes
    assert "not of 'paid'" in chosen
    assert dropped.startswith("1 of the rows") and "took their steps" in dropped


def test_a_target_that_stops_early_is_named():
    result = backtest({"y": wave(40), "early": [1.5, 2.5] + [None] * 38}, ModelSpec(learning=False))
    assert [score.column for score in result.scores] == ["y"]
    assert result.notes == ["Column 'early' has no value to check a forecast against."]


def test_one_row_is_too_few_and_two_are_enough():
    with pytest.raises(DataError, match="Use a longer file"):
        backtest({"y": [1.0]}, ModelSpec())
    assert backtest({"y": [1.0, 4.0]}, ModelSpec()).scores[0][:3] == ("y", 3, 3)


def test_the_command_prints_a_table_and_draws(tmp_path, capsys):
    rows = [f"{step % 4},{'ab'[step % 2]},{step % 4 * 2}" for step in range(160)]
    (tmp_path / "rows.csv").write_text("\n".join(["y,kind,cost", *rows]))
    spec = {"targets": ["y", "kind"], "outcomes": ["cost"], "categorical": ["kind"], "horizon": 1, "seasons": [4]}
    run(tmp_path / "rows.csv", spec, tmp_path / "plot.png")
    lines = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert [float(lines[column][2]) for column in ("y", "kind", "cost")] == [1.5, 1, 2]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
