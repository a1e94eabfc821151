"""CPU time of sending plans, and of reading all forecasts, through each interface over the library's.

Run as `python -m benchmarks.planning [STREAMS ...]`. A time is that of this process, its commands and the service.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from bptt_client import Client
from bptt_engine import Learner, ModelSpec
from tests.support.service import Service, bptt

PAST_DAYS, HORIZON = 30, 24
SPEC = {"targets": ["sales"], "future_covariates": ["promotion"], "horizon": HORIZON, "learning": False}
WARM_UP_STREAMS = 2


def history_and_plans(streams: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    random, day = np.random.default_rng(0), np.tile(np.arange(PAST_DAYS + HORIZON), streams)
    rows = pl.DataFrame(
        {
            "stream": np.repeat([f"item {number}" for number in range(streams)], PAST_DAYS + HORIZON),
            "date": np.datetime64("2024-01-01") + day,
            "sales": random.poisson(20, len(day)),
            "promotion": random.integers(0, 2, len(day)),
        }
    )
    return rows.filter(day < PAST_DAYS), rows.filter(day >= PAST_DAYS).drop("sales")


def cpu_seconds(service: Service | None, work: Callable[[], object]) -> float:
    def spent() -> float:
        others = sum(sum(process.cpu_times()[:2]) for process in service.family()) if service else 0
        return time.process_time() + os.times().children_user + os.times().children_system + others

    before = spent()
    work()
    return spent() - before


def measure(service: Service, client: Client, streams: int) -> dict[str, dict[str, float]]:
    (history, plans), model, learner = history_and_plans(streams), f"retail{streams}", Learner(ModelSpec(**SPEC))
    learner.observe(None, history)
    client.create(model, **SPEC)
    client.send(model, None, history, wait=True)
    plans.write_csv(file := Path(service.folder) / "plans.csv")

    def observe() -> None:
        learner.observe(None, plans)
        learner.status("item 0")  # This commits, as the service does.

    def request(method: str, path: str, **options: object) -> None:
        service.http.request(method, f"/v1/models/{model}/{path}", **options).raise_for_status()

    def command(*arguments: object) -> None:
        bptt(*arguments, env={"BPTT_URL": service.url, "XDG_STATE_HOME": service.folder}).check_returncode()

    body = {"content": file.read_bytes(), "headers": {"content-type": "text/csv"}}
    sending = {
        "HTTP, CSV": partial(request, "POST", "events?wait=true", **body),
        "Client": partial(client.send, model, None, plans, wait=True),
        "bptt send": partial(command, "send", file, "--model", model),
    }
    reading = {
        **{f"HTTP, {name}": partial(request, "GET", f"forecasts?format={name}") for name in ("json", "csv", "parquet")},
        "Client": partial(client.forecasts, model),
        "bptt forecast --csv": partial(command, "forecast", model, "--csv"),
        "bptt forecast": partial(command, "forecast", model),
    }
    return {
        task: {"Learner": cpu_seconds(None, own)} | {name: cpu_seconds(service, work) for name, work in ways.items()}
        for task, own, ways in (("plans", observe, sending), ("table", learner.forecasts, reading))
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Service(folder) as service, Client(service.url) as client:
        measure(service, client, WARM_UP_STREAMS)
        for streams in map(int, sys.argv[1:] or [1500, 15_000]):
            for task, ways in measure(service, client, streams).items():
                for name, seconds in ways.items():
                    print(f"{streams:>7,} streams, {task}, {name:<20}{seconds:6.2f} s{seconds / ways['Learner']:6.1f}")


if __name__ == "__main__":
    main()
