"""Forecast electric load with tomorrow's weather. Start `bptt serve`, then: python examples/load_forecast.py"""

import numpy as np
import polars as pl

from bptt_client import Client


def sample(hours: int) -> pl.DataFrame:
    """A daily rhythm, quieter weekends, and heating that follows the cold."""
    random, hour = np.random.default_rng(0), np.arange(hours)
    weather = np.convolve(random.normal(0, 0.8, hours), 0.98 ** np.arange(200))[:hours]
    temperature = 6 - 3 * np.cos(2 * np.pi * hour / 24) + weather
    rhythm = 50 - 12 * np.cos(2 * np.pi * (hour - 3) / 24) - 8 * (hour // 24 % 7 >= 5)
    load = rhythm + 1.5 * (15 - temperature) + random.normal(0, 0.5, hours)
    time = np.datetime64("2024-01-01", "ms") + hour * np.timedelta64(1, "h")
    return pl.DataFrame({"time": time, "load": load, "temperature": temperature})


rows = sample(61 * 24)
history, weather = rows[:-24], rows[-24:].select("time", "temperature")
cold_snap = weather.with_columns(pl.col("temperature") - 8)

with Client() as client:
    client.create("load", targets=["load"], future_covariates=["temperature"], horizon=24)
    client.send("load", "site", history)
    # Rows with a temperature and no load are plans, and later ones replace them.
    for outlook, plans in {"As first forecast": weather, "With a cold snap": cold_snap}.items():
        client.send("load", "site", plans, wait=True)
        forecast = client.forecast("load", "site")
        print(f"{outlook}: {forecast['columns']['load']['total']['mean']:.0f} MWh tomorrow")
    print(forecast.to_polars().select("time", "load", "load_q0.1", "load_q0.9"))
