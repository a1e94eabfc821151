"""Four weeks of sales, with planned promotions. Start `bptt serve`, then: python examples/retail_promotions.py

The same as commands, on a file whose last rows have a promotion and no sales:

    bptt send sales.csv --model retail --target sales --future-covariate promotion --holidays US --horizon 28
    bptt forecast retail --csv
"""

import numpy as np
import polars as pl

from bptt_client import Client

PAST_DAYS, HORIZON = 420, 28
WEEK = np.array([0.8, 0.8, 0.9, 1.0, 1.2, 1.5, 0.8])
random = np.random.default_rng(0)


def item(name: str, usual_sales: float, planned_days: range = range(0)) -> pl.DataFrame:
    """A promotion doubles sales. The days to come have a promotion, 0 or 1, and no sales."""
    day = np.arange(PAST_DAYS + HORIZON)
    promotion = np.append((random.random(PAST_DAYS // 3) < 0.15).repeat(3), np.isin(range(HORIZON), planned_days))
    sales = np.where(day < PAST_DAYS, random.poisson(usual_sales * WEEK[day % 7] * (1 + promotion)), np.nan)
    date = np.datetime64("2024-01-01") + day
    return pl.DataFrame({"stream": name, "date": date, "sales": sales, "promotion": promotion.astype(int)})


rows = pl.concat([item("north coffee", 40, range(7, 14)), item("south coffee", 40), item("north kettle", 0.3)])
with Client() as client:
    client.create("retail", targets=["sales"], future_covariates=["promotion"], holidays="US", horizon=HORIZON)
    client.send("retail", None, rows, wait=True)
    table = client.forecasts("retail")

totals = table.select("stream", "sales_total", "sales_total_q0.1", "sales_total_q0.9").unique(maintain_order=True)
for name, total, low, high in totals.iter_rows():
    print(f"{name}: {total:.0f} in four weeks, and with 80% certainty {low:.0f} to {high:.0f}")
