"""Series whose continuation anyone can see. The pretrained weights must see it too, before any learning."""

import numpy as np
import pytest

from bptt_engine import Learner, ModelSpec
from bptt_engine.forecasting.features.dates import holiday_table

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("rare_audits")]

WEEK = np.array([12, 4, 0, 2, 8, -25, -35])


def noise(steps, seed=1):
    return np.random.default_rng(seed).normal(size=steps)


def days(first, last):
    return np.arange(first, last, dtype="datetime64[D]")


def weekly(dates):
    return 120 + WEEK[(dates.astype(int) + 3) % 7] + 3 * noise(len(dates))


def forecast(values, times=None, **fields):
    learner = Learner(ModelSpec(learning=False, **fields))
    learner.observe("s", {"y": values} | ({} if times is None else {"time": times.astype("datetime64[us]")}))
    return learner.forecast("s")["columns"]["y"]


def median(values, times=None, **fields):
    return np.array(forecast(values, times, **fields)["median"])


@pytest.mark.parametrize("months", [15, 26, 40])
def test_a_few_years_of_months_repeat(months):
    values = 500 + 90 * np.cos(np.arange(months + 24) * np.pi / 6 + 1) + 4 * noise(months + 24)
    found = median(values[:months], np.datetime64("2019-03") + np.arange(months), interval="1mo")
    assert np.abs(found - values[months:]).mean() < (30 if months < 24 else 11)  # A flat line is off by 57.


@pytest.mark.parametrize("rate", [0.96, 1.02, 1.06])
def test_steady_growth_and_decay_go_on(rate):
    values = 1000 * rate ** np.arange(100) * (1 + 0.01 * noise(100))
    found = median(values[:90], horizon=10)
    assert found[0] / values[89] == pytest.approx(rate, abs=0.03)
    assert found[-1] / values[-1] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("slope", [0.05, -0.02])
def test_a_trend_is_followed_as_far_as_the_history_is_long(slope):
    hours = np.datetime64("2023-05-01T00") + np.arange(600)
    found = median(40 + slope * np.arange(600) + 0.2 * noise(600), hours, horizon=600)
    assert (found[-1] - 40 - 600 * slope) / (600 * slope) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(("shift", "place"), [(0, 13), (1, 12), (-14, 27)], ids=["first", "last", "fifteenth"])
def test_a_day_of_the_month_recurs(shift, place):
    dates = days("2021-02-01", "2023-06-18")
    marked = (dates + shift).astype("datetime64[M]") == dates + shift
    found = median(weekly(dates) + 80 * marked, dates, horizon=30)
    usual = 120 + WEEK[(dates[-1].astype(int) + 4 + np.arange(30)) % 7]
    assert found[place] - usual[place] > 55
    assert np.abs(np.delete(found - usual, place)).max() < 12


@pytest.mark.parametrize("ahead", [1, 9])
def test_a_date_recurs_each_year(ahead):
    dates = days("2018-01-01", np.datetime64("2023-08-16") - ahead)
    closed = np.char.endswith(dates.astype(str), "08-15")
    assert median(weekly(dates) * ~closed, dates)[ahead - 1] < 40


def test_a_holiday_that_moves_is_known_by_its_name():
    dates = days("2019-01-01", "2025-04-10")
    good_fridays = np.array(
        ["2019-04-19", "2020-04-10", "2021-04-02", "2022-04-15", "2023-04-07", "2024-03-29"], "M8[D]"
    )
    values = weekly(dates) * ~np.isin(dates, good_fridays)
    told, untold = median(values, dates, holidays="DE-BY"), median(values, dates)
    assert told[8] < 50
    assert min(told[1], untold[8]) > 100


def test_a_floor_and_a_ceiling_that_the_data_show_are_kept():
    values = np.clip(10 * np.sin(np.arange(900) * np.pi / 12) + 2 * noise(900), -6, 7)
    quantiles = forecast(values, seasons=[24], quantiles=[0.001, 0.999])["quantiles"]
    assert (min(quantiles["0.001"]), max(quantiles["0.999"])) == (-6, 7)


def test_a_level_that_was_only_rested_at_is_no_ceiling():
    assert max(forecast(np.repeat(np.arange(30.0), 20), horizon=60)["quantiles"]["0.9"]) > 29.5


@pytest.mark.parametrize(("bounds", "lowest"), [(None, 0), ((5, None), 5), ((-3, 500), -3)])
def test_bounds_take_the_place_of_the_floor(bounds, lowest):
    values = 300 - 3 * np.arange(95) + noise(95)
    found = forecast(values, bounds={"y": bounds} if bounds else {})
    assert min(found["quantiles"]["0.05"]) == min(found["median"]) == lowest
    assert min(found["mean"]) >= lowest


@pytest.mark.parametrize(("rate", "size"), [(0.02, 1), (0.05, 1), (0.15, 1), (0.4, 1), (6, 1), (0.1, 20)])
def test_the_total_of_counts_has_their_mean_and_spread(rate, size):
    learner, dates = Learner(ModelSpec(learning=False, horizon=30)), days("2021-01-01", "2022-12-02")
    values = size * np.random.default_rng(3).poisson(rate, 6 * len(dates))
    learner.observe(None, {"stream": np.repeat(list("abcdef"), len(dates)), "time": np.tile(dates, 6), "y": values})
    table, orders = learner.forecasts(), 30 * values.mean() / size
    assert table["y_total"].mean() == pytest.approx(30 * table["y_mean"].mean())
    assert table["y_total"].mean() / size == pytest.approx(orders, rel=0.12, abs=0.25)
    width = (table["y_total_q0.9"] - table["y_total_q0.1"]).mean() / size
    assert width == pytest.approx(2.56 * orders**0.5, rel=0.25, abs=1.25)


@pytest.mark.parametrize("memory", [0, 0.7, 1])
def test_a_total_is_as_uncertain_as_its_steps_move_together(memory):
    lasting = memory ** np.arange(1500)
    total = forecast(np.convolve(noise(1500), lasting)[:1500], horizon=20)["total"]["quantiles"]
    spread = np.linalg.norm(lasting[:20].cumsum())  # From 4.5 to 54.
    assert (total["0.9"] - total["0.1"]) / (2.56 * spread) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(("first", "factor"), [("2022-01-01", 3), ("2022-01-01", 40), ("2022-12-01", 8)])
@pytest.mark.parametrize("days_since", [1, 5])
def test_one_wild_week_does_not_carry_on(first, factor, days_since):
    dates = days(first, "2023-03-29")
    values, usual = weekly(dates[:-28]), 120 + WEEK[(dates[-28:].astype(int) + 3) % 7]
    values[-7 - days_since : -days_since] *= factor
    found = forecast(values, dates[:-28], horizon=28)
    assert found["median"] == pytest.approx(usual, abs=6)
    assert found["total"]["mean"] == pytest.approx(usual.sum(), rel=0.03)


@pytest.mark.parametrize("network", [{}, {"cell": "gru", "hidden_size": 7}, {"layers": 2, "readout": "mealy"}], ids=str)
def test_any_core_starts_with_a_real_forecast(network):
    values = 30 + 8 * np.sin(np.arange(124) * np.pi / 12) + 0.5 * noise(124)
    errors = np.abs(median(values[:100], seasons=[24], network=network) - values[100:])
    assert max(errors.mean(), errors[0] / 2) < 0.7


def test_rows_that_wait_for_their_interval_get_a_real_forecast():
    found = forecast(100 + 10 * np.arange(9.0) + noise(9), days("2024-01-01", "2024-01-10"), horizon=3)
    assert found["median"] == pytest.approx([190, 200, 210], abs=12)
    assert found["quantiles"]["0.1"] < found["median"] < found["quantiles"]["0.9"]


@pytest.mark.parametrize("factor", [0, 0.5, 1.5, 3])
def test_a_new_level_is_kept_once_it_has_outlasted_a_week(factor):
    dates = days("2022-01-01", "2023-03-01")
    values = weekly(dates)
    values[-28 - 12 :] *= factor
    change = values[-28:].mean() - values[:28].mean()
    found = median(values[:-28], dates[:-28], horizon=28)
    assert found.mean() == pytest.approx(values[-28:].mean(), abs=0.2 * abs(change))


@pytest.mark.parametrize("factor", [0, 0.4, 3])
def test_one_odd_last_value_is_no_new_level(factor):
    dates = days("2022-01-01", "2023-03-01")
    values = weekly(dates)
    values[-29] *= factor
    assert median(values[:-28], dates[:-28], horizon=28).mean() == pytest.approx(values[-28:].mean(), rel=0.04)


def test_goods_that_sell_only_in_season_come_back():
    dates = days("2021-01-01", "2023-06-15")
    day = (dates - dates.astype("datetime64[Y]")).astype(int)
    rates = 40 * np.sin((day - 130) * np.pi / 120) * (abs(day - 190) < 60)
    found = median(np.random.default_rng(0).poisson(rates[:-45]), dates[:-45], horizon=45)
    assert found.sum() == pytest.approx(rates[-45:].sum(), rel=0.25)


def month_starts(dates):
    return np.unique(dates.astype("datetime64[M]")).astype("datetime64[D]")


SPECIAL_DAYS = {
    "first working day": lambda starts: np.busday_offset(starts, 0, "forward"),
    "last working day": lambda starts: np.busday_offset(starts - 1, 0, "backward"),
    "payday": lambda starts: np.busday_offset(starts + 24, 0, "backward"),
    "first, even at a weekend": lambda starts: starts,
    "second Tuesday": lambda starts: np.busday_offset(starts, 1, "forward", "Tue"),
    "last Friday": lambda starts: np.busday_offset(starts - 1, 0, "backward", "Fri"),
    "end of a quarter": lambda starts: starts[::3] - 1,
    "last Friday of April": lambda starts: np.busday_offset(starts[4::12] - 1, 0, "backward", "Fri"),
}


@pytest.mark.parametrize("name", SPECIAL_DAYS)
def test_special_days_recur_by_their_own_rule(name):
    dates = days("2018-01-01", "2023-05-20")  # The last 60 have a first, a last and a 25th that fall on weekends.
    marked = np.isin(dates, SPECIAL_DAYS[name](month_starts(dates)))
    found = median((weekly(dates) + 150 * marked)[:-60], dates[:-60], horizon=60)
    added = found - 120 - WEEK[(dates[-60:].astype(int) + 3) % 7]
    assert added[marked[-60:]].min() > 100
    assert np.abs(added[~marked[-60:]]).max() < 40


def day_of_month(times):
    return (times.astype("datetime64[D]") - times.astype("datetime64[M]")).astype(int) + 1


def expected(values, times, first_step, **fields):
    learner = Learner(ModelSpec(learning=False, **fields))
    learner.observe("s", {"y": values, "time": times.astype("datetime64[us]")})
    return np.array(learner.scores("s", first_step)["columns"]["y"]["expected"])


@pytest.mark.parametrize(
    ("name", "date", "effect"),
    [
        ("first working day", "2023-04-03", 150),
        ("last working day", "2023-04-28", 150),
        ("payday", "2023-03-24", 150),
        ("first, even at a weekend", "2023-04-03", 0),
    ],
)
def test_a_date_moves_off_a_weekend_that_has_no_steps_if_it_has_before(name, date, effect):
    dates = days("2021-01-01", np.datetime64(date) + 1)
    dates = dates[np.is_busday(dates)]
    values = weekly(dates) + 150 * np.isin(dates, SPECIAL_DAYS[name](month_starts(days("2021-01", "2023-06"))))
    found = median(values[:-4], dates[:-4], interval="1bd", horizon=4)
    assert found[-1] - weekly(dates)[-1] == pytest.approx(effect, abs=50)


@pytest.mark.parametrize(("number", "month"), [(26, "02"), (29, "03"), (29, "04"), (30, "04"), (30, "05")])
def test_a_late_day_of_the_month_may_recur_by_its_number(number, month):
    dates = days("2021-01-01", np.datetime64(f"2023-{month}-20") + 12)
    values = weekly(dates) + 150 * (day_of_month(dates) == number)
    assert median(values[:-12], dates[:-12], horizon=12) == pytest.approx(values[-12:], abs=45)


@pytest.mark.parametrize("holidays", [None, "US"])
def test_a_yearly_closure_outweighs_what_each_month_brings(holidays):
    dates = days("2017-01-01", "2024-01-02")
    values = (weekly(dates) + 150 * (day_of_month(dates) == 1)) * ~np.char.endswith(dates.astype(str), "01-01")
    assert median(values[:-6], dates[:-6], holidays=holidays)[5] < 70
    assert expected(values, dates, len(dates) - 1, holidays=holidays)[0] < 70


def test_the_only_holiday_that_a_shop_opens_on_is_not_taken_for_the_others():
    dates = days("2017-01-01", "2023-10-10")
    names = holiday_table("US")[dates.astype(int)]
    values = weekly(dates) * np.isin(names, [0, names[-1]])  # The last day is Columbus Day.
    assert median(values[:-5], dates[:-5], holidays="US")[4] > 90
    assert expected(values, dates, len(dates) - 1, holidays="US")[0] > 90


@pytest.mark.parametrize(("first", "ahead"), [("2023-03-01", 2), ("2023-07-01", 2), ("2023-08-01", 3)])
def test_a_slow_sellers_big_day_is_not_taken_for_growth(first, ahead):
    dates = days("2021-01-01", np.datetime64(first) + 1 - ahead)
    values = np.random.default_rng(0).poisson(0.3, len(dates)) + 1000 * (day_of_month(dates) == 1)
    assert median(values, dates)[ahead - 1] == pytest.approx(1000, rel=0.35)


@pytest.mark.parametrize("factor", [0.2, 5])
def test_a_special_day_follows_a_very_different_level(factor):
    dates = days("2021-01-01", "2023-07-02")
    values = weekly(dates) + 150 * (day_of_month(dates) == 1)
    values[-25 - 7 :] *= factor
    assert median(values[:-7], dates[:-7])[6] == pytest.approx(values[-1], rel=0.25)


def hours_with_a_monthly_sale():
    """They end six hours after one."""
    hours = np.arange("2023-02-10T00", "2023-08-02T06", dtype="datetime64[h]")
    usual = 100 + 20 * np.sin(np.arange(len(hours)) * np.pi / 12) + 2 * noise(len(hours))
    return usual + 100 * (day_of_month(hours) == 1), hours


@pytest.mark.parametrize("hours_left", [18, 8])
def test_an_effect_that_has_begun_counts_once_and_ends(hours_left):
    values, hours = hours_with_a_monthly_sale()
    found = median(values[:-hours_left], hours[:-hours_left], horizon=hours_left)
    assert found[2:] == pytest.approx(values[2 - hours_left :], abs=25)


def test_the_end_of_a_special_day_is_expected():
    values, hours = hours_with_a_monthly_sale()
    assert expected(values, hours, len(hours) - 6) == pytest.approx(values[-6:], abs=25)


@pytest.mark.parametrize("factor", [0.1, 3])
def test_a_special_day_that_has_begun_is_believed_though_it_has_varied(factor):
    hours = np.arange("2023-02-10T00", "2023-08-03T00", dtype="datetime64[h]")
    usual = weekly(hours.astype("datetime64[D]")) + 10 * np.sin(np.arange(len(hours)) * np.pi / 12)
    values = usual * np.where(day_of_month(hours) == 1, factor, 1)
    tolerance = 0.2 * abs(factor - 1) * usual.mean()
    assert np.abs(median(values[:-42], hours[:-42], horizon=42) - values[-42:]).mean() < tolerance
    assert np.abs(expected(values, hours, len(hours) - 42)[:18] - values[-42:-24]).mean() < tolerance / 2


def planned(values, plans, times, horizon):
    known = np.where(np.arange(len(values)) < len(values) - horizon, values, np.nan)
    learner = Learner(ModelSpec(learning=False, future_covariates=["plan"], horizon=horizon))
    learner.observe("s", {"y": known, "plan": plans, "time": times.astype("datetime64[us]")})
    return np.array(learner.forecast("s")["columns"]["y"]["median"])


@pytest.mark.parametrize(("at_once", "delay", "later"), [(0, 2, 20), (30, 1, -10), (10, 5, 10)])
def test_a_plan_may_take_effect_some_steps_later(at_once, delay, later):
    dates = days("2022-01-01", "2023-03-01")
    spent = np.random.default_rng(0).gamma(2, size=len(dates))
    values = weekly(dates) + at_once * spent + later * np.roll(spent, delay)
    assert np.abs(planned(values, spent, dates, 14) - values[-14:]).mean() < 4  # The noise alone gives 2.4.


@pytest.mark.parametrize(("offset", "one_night"), [(0, 0), (0, -0.01), (0.01, 0)])
def test_a_plan_can_scale_a_series_that_rests_at_zero(offset, one_night):
    hours = np.datetime64("2023-05-01T00") + np.arange(1200)
    clearness = np.random.default_rng(0).uniform(0.2, 1, 200).repeat(6)
    power = 100 * np.sin(np.arange(1200) * np.pi / 12).clip(0).round(6) * clearness * (1 + 0.03 * noise(1200))
    power += offset
    power[20] += one_night
    assert np.abs(planned(power, clearness, hours, 48) - power[-48:]).mean() < 0.1 * power.mean()


def test_a_date_that_a_plan_explains_counts_once():
    dates = days("2021-01-01", "2023-03-10")
    is_first = np.isin(dates, month_starts(dates))
    values = weekly(dates) + 150 * is_first
    assert np.abs(planned(values, is_first * 1.0, dates, 14) - values[-14:]).max() < 20


@pytest.mark.parametrize(("closed", "missing"), [(0, []), (0, [-1]), (0, [-1, -8, -15]), (-0.01, [])], ids=str)
def test_a_special_day_brings_nothing_when_it_is_a_closed_one(closed, missing):
    dates = days("2021-01-01", "2023-09-25")
    values = np.where(np.is_busday(dates, "1111110"), weekly(dates) + 100 * (day_of_month(dates) == 1), closed)
    values[missing] = np.nan
    assert median(values, dates)[6] < 15  # The first of October is a Sunday.
