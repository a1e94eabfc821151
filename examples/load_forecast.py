"""Forecast electric load, with the temperature as a covariate. Start `bptt serve`, then:

    python examples/load_forecast.py [FILE]

FILE is a CSV with the columns time, load and temperature. Without it, 60 days are generated. The same as commands:

    bptt send FILE --model load --stream site --target load --covariate temperature
    bptt forecast load site
"""

import sys

import numpy as np
import polars as pl

from bptt_client import Client


def sample(hours: int = 60 * 24) -> pl.DataFrame:
    """A daily rhythm, quieter weekends, and heating that follows the cold three hours later."""
    random, hour = np.random.default_rng(0), np.arange(hours)
    weather = np.convolve(random.normal(0, 0.6, hours), 0.98 ** np.arange(200))[:hours]
    temperature = 6 - 3 * np.cos(2 * np.pi * hour / 24) + weather
    rhythm = 50 - 12 * np.cos(2 * np.pi * (hour - 3) / 24) - 8 * (hour // 24 % 7 >= 5)
    load = rhythm + 1.5 * (15 - np.roll(temperature, 3)) + random.normal(0, 0.5, hours)
    time = np.datetime64("2024-01-01", "ms") + hour * np.timedelta64(1, "h")
    return pl.DataFrame({"time": time, "load": load, "temperature": temperature})


rows = pl.read_csv(sys.argv[1], infer_schema=False) if sys.argv[1:] else sample()
with Client() as client:
    client.create("load", targets=["load"], covariates=["temperature"], horizon=24)
    client.send("load", "site", rows, wait=True)
    print(client.forecast("load", "site").to_polars().select("time", "load", "load_q0.1", "load_q0.9"))
    if (skill := client.status("load")["skill"]) is not None:
        print(f"Skill {skill:.2f}: above 0 is better than repeating the last season.")
