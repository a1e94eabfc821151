"""Remaining life, from labels that come late. Start `bptt serve`, then: python examples/remaining_life.py"""

import numpy as np
import polars as pl

from bptt_client import Client

random = np.random.default_rng(0)


def machine(name: str, life: int) -> pl.DataFrame:
    """It shakes more and more until it fails."""
    day = np.arange(life)
    vibration = 1 + 4 * (day / life) ** 2 + random.normal(0, 0.05, life)
    date = np.datetime64("2024-01-01") + day
    return pl.DataFrame({"stream": name, "date": date, "vibration": vibration, "days_left": life - 1 - day})


with Client() as client:
    client.create("life", targets=[], covariates=["vibration"], outcomes=["days_left"], interval="1d")
    for plant in ("north", "south", "east"):
        fleet = pl.concat(machine(f"{plant} {number}", random.integers(20, 41)) for number in range(40))
        client.send("life", None, fleet.drop("days_left"), end_sequence=True)
        # Only once a machine has failed is it known how long it had left. Each label finds its step by its date.
        client.send("life", None, fleet.drop("vibration"), wait=True)
    print(f"Mean error so far: {client.status('life')['metrics']['days_left']['mae']:.1f} days")

    for name, life in {"weak": 24, "sturdy": 38}.items():
        client.send("life", None, machine(name, life).head(18).drop("days_left"), wait=True)
        left = client.forecast("life", name)["columns"]["days_left"]
        low, high = left["quantiles"]["0.1"], left["quantiles"]["0.9"]
        print(f"{name}: {left['value']:.0f} days left ({low:.0f} to {high:.0f}), and in truth {life - 18}")
