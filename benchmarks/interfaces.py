"""CPU time of plans, forecasts, corrections, predictions and streams' metrics, through each interface.

Run as `python -m benchmarks.interfaces [STREAMS ...]`. A time is that of this process, its commands and the service,
and its ratio is to that of the first interface.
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
WARM_UP_STREAMS = 10
PREDICTED_PART = 10
"""Of the streams, one in so many is predicted from a fresh state."""
FORMATS = "json", "csv", "parquet"

Ways = dict[str, Callable[[], object]]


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
    corrections = history.group_by("stream", maintain_order=True).head(1).with_columns(pl.col("sales") + 1)
    samples = history.head(len(history) // PREDICTED_PART)

    def request(method: str, path: str, **options: object) -> None:
        service.http.request(method, f"/v1/models/{model}/{path}", timeout=600, **options).raise_for_status()

    def post(path: str, rows: pl.DataFrame) -> Callable[[], None]:
        return partial(request, "POST", path, content=rows.write_csv(), headers={"content-type": "text/csv"})

    def command(*arguments: object) -> None:
        bptt(*arguments, env={"BPTT_URL": service.url, "XDG_STATE_HOME": service.folder}).check_returncode()

    def sending(name: str, revise: Callable[[int], pl.DataFrame]) -> Ways:
        """Each interface sends other values, or the later ones would have nothing to change."""
        revise(3).write_csv(file := Path(service.folder) / f"{name}.csv")

        def observe() -> None:
            learner.observe(None, revise(0))
            learner.status("item 0")  # This commits, as the service does.

        return {
            "Learner": observe,
            "HTTP, CSV": post("events?wait=true&timeout_seconds=600", revise(1)),
            "Client": partial(client.send, model, None, revise(2), wait=True),
            "bptt send": partial(command, "send", file, "--model", model),
        }

    tasks: dict[str, Ways] = {
        "plans": sending("plans", lambda turn: plans.with_columns(pl.col("promotion") + turn)),
        "table": {
            "Learner": learner.forecasts,
            **{f"HTTP, {name}": partial(request, "GET", f"forecasts?format={name}") for name in FORMATS},
            "Client": partial(client.forecasts, model),
            "bptt forecast --csv": partial(command, "forecast", model, "--csv"),
            "bptt forecast": partial(command, "forecast", model),
        },
        "rebuilds": sending("corrections", lambda turn: corrections.with_columns(pl.col("sales") + turn)),
        "predict": {
            "Learner": partial(learner.predict, samples),
            "HTTP, CSV": post("predict", samples),
            "Client": partial(client.predict, model, samples),
        },
        "metrics": {"Client": partial(client.stream_metrics, model)},
    }
    return {
        task: {name: cpu_seconds(None if name == "Learner" else service, work) for name, work in ways.items()}
        for task, ways in tasks.items()
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Service(folder) as service, Client(service.url) as client:
        measure(service, client, WARM_UP_STREAMS)
        for streams in map(int, sys.argv[1:] or [1000, 10_000]):
            for task, ways in measure(service, client, streams).items():
                first = next(iter(ways.values()))
                for name, seconds in ways.items():
                    print(f"{streams:>7,} streams, {task:<9}{name:<20}{seconds:6.2f} s{seconds / first:6.1f}")


if __name__ == "__main__":
    main()
