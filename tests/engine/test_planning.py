"""Plans, local times and the table of all forecasts, as the library's users meet them."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from bptt_client import Forecast, Scores
from bptt_engine import Learner, forecast_table
from bptt_engine.errors import DataError, NotFoundError
from bptt_engine.timeline.grid import format_times

SHOP = {"targets": ["sales"], "future_covariates": ["promo"], "horizon": 4}


def shop(days=120, planned=("none", "flyer", "none", "flyer"), start="2024-01-01"):
    promo = [*np.random.default_rng(0).choice(["none", "none", "flyer"], days).tolist(), *planned]
    sales = 50 + 40 * (np.array(promo[:days]) == "flyer") + np.random.default_rng(1).normal(size=days)
    dates = np.datetime64(start) + np.arange(len(promo))
    sales = pl.Series(sales).extend_constant(None, len(planned))
    return pl.DataFrame({"date": dates, "sales": sales, "promo": promo})


def test_history_and_plans_give_the_same_bits_together_apart_and_from_a_file(tmp_path):
    rows, learners = shop(), [Learner(SHOP) for _ in range(3)]
    receipt = learners[0].observe("s", rows)
    assert (receipt["accepted"], receipt["late"], receipt["plans"], receipt["next_offset"]) == (124, 0, 4, 120)
    assert receipt["read"]["columns"]["promo"] == "categorical future covariate"
    learners[1].observe("s", rows[:50])
    receipt = learners[1].observe("s", rows[50:].drop("sales"))
    assert receipt == {"accepted": 74, "duplicates": 0, "late": 0, "dropped": 0, "next_offset": 50, "plans": 74}
    learners[1].save(tmp_path / "saved")
    learners[1] = Learner.load(tmp_path / "saved")
    learners[1].observe("s", rows[50:120].drop("promo"))
    rows.write_csv(tmp_path / "rows.csv")
    learners[2].observe("s", tmp_path / "rows.csv")
    forecast = learners[0].forecast("s")
    assert [each.forecast("s") for each in learners[1:]] == [forecast] * 2
    assert forecast["time"][0] == "2024-04-30T00:00:00Z"
    assert forecast["columns"]["sales"]["median"] == pytest.approx([50, 90, 50, 90], abs=10)


def test_only_plans_may_lie_far_ahead():
    learner, today = Learner(SHOP), datetime.now(UTC).date()
    assert learner.observe("s", {"date": str(today + timedelta(3650)), "promo": 1})["plans"] == 1
    with pytest.raises(NotFoundError, match="no plan"):
        learner.forecast("s")
    for days, row, words in [
        (3, {"sales": 1, "promo": 1}, r"a day in the future\. Correct it, or check time_format\.$"),
        (3, {"sales": None, "promo": None}, "Only a plan may lie further ahead"),
        (20_000, {"promo": 1}, "50 years in the future"),
    ]:
        with pytest.raises(DataError, match=words):
            learner.observe("s", {"date": str(today + timedelta(days)), **row})


@pytest.mark.parametrize("fields", [{}, {"targets": ["sales"]}, {"targets": ["sales"], "covariates": ["promo"]}])
def test_trailing_rows_without_the_setting_get_a_note(fields):
    rows = shop(30).with_columns((pl.col("promo") == "flyer").cast(int))
    (note,) = Learner(fields).observe("s", rows)["notes"]
    assert '{"future_covariates": ["promo"]}' in note
    assert "notes" not in Learner(fields).observe("s", rows[:30])


def test_a_blank_row_among_plans_gets_a_note():
    (note,) = Learner(SHOP).observe("s", shop(30, ["flyer", None, "flyer"]))["notes"]
    assert "no value at all" in note


def test_counted_events_must_be_told_from_plans():
    learner, rows = Learner({"aggregate": "count", "interval": "1d", "future_covariates": ["promo"]}), shop(2)
    with pytest.raises(DataError, match="1 for an event and null for a plan"):
        learner.observe("s", rows.drop("sales"))
    assert learner.observe("s", rows.rename({"sales": "count"}))["plans"] == 4


@pytest.mark.parametrize(
    ("zone", "moment", "text"),
    [
        ("Etc/UTC", "2024-07-01T00:00", "2024-07-01T00:00:00Z"),
        ("Europe/London", "2024-01-01T00:00", "2024-01-01T00:00:00+00:00"),
        ("Europe/Berlin", "2024-10-27T00:30", "2024-10-27T02:30:00+02:00"),
        ("Europe/Berlin", "2024-10-27T01:30", "2024-10-27T02:30:00+01:00"),
        ("America/St_Johns", "2024-01-01T00:00:00.25", "2023-12-31T20:30:00.250-03:30"),
        ("Africa/Monrovia", "1970-01-01T00:00", "1969-12-31T23:15:00-00:45"),
    ],
)
def test_a_time_has_its_zones_offset(zone, moment, text):
    assert format_times(np.array([moment], "datetime64[us]").astype(np.int64), zone) == [text]


def test_frames_keep_local_days_across_a_change_of_clocks():
    learner = Learner(SHOP | {"timezone": "Europe/Berlin"})
    learner.observe("s", shop(30, start="2024-02-29"))
    forecast = Forecast(learner.forecast("s"))
    assert forecast["time"][1:3] == ["2024-03-31T00:00:00+01:00", "2024-04-01T00:00:00+02:00"]
    days = pd.date_range("2024-03-30", periods=4, tz="Europe/Berlin").tolist()
    for frame in (forecast.to_pandas(), forecast.to_polars().to_pandas(), learner.forecasts().to_pandas()):
        assert (frame["time"].tolist(), str(frame["time"].dt.tz)) == (days, "Europe/Berlin")
    assert Scores(learner.scores("s")).to_pandas()["time"].dt.hour.unique().tolist() == [0]


@pytest.mark.parametrize(
    "fields",
    [
        SHOP,
        {"targets": ["sales", "promo", "sales_total", "step"], "categorical": ["promo"], "horizon": 3},
        {"targets": ["promo"], "categorical": ["promo"]},
    ],
)
def test_the_table_has_each_streams_frame(fields, monkeypatch):
    monkeypatch.setattr(forecast_table, "CELLS_AT_ONCE", 2 * 4 * 13)
    learner, lengths = Learner(fields | {"network": {"hidden_size": 4}}), {"long": 40, "gone": 3, "one": 1, "held": 5}
    assert learner.forecasts().is_empty()
    if fields is SHOP:
        learner.observe("only plans", shop(0))
    for name, days in lengths.items():
        learner.observe(
            name,
            shop(days).with_columns(
                sales_total=pl.lit(None, pl.Float64) if days < 5 else pl.col("sales"), step=pl.col("sales") * 2
            ),
        )
    learner.delete("gone")
    frames = [
        Forecast(learner.forecast(name)).to_polars().select(pl.lit(name).alias("stream"), pl.all())
        for name in ("long", "one", "held")
    ]
    assert_frame_equal(learner.forecasts(), pl.concat(frames, how="diagonal_relaxed"))
