"""Forecasts of many kinds of public series with default settings, as errors over Chronos-2's.

python -m benchmarks.breadth FOLDER [default] [frozen] [unpretrained] [memoryless]

FOLDER holds `tasks.json` and a Parquet file for each set; docs/benchmarks.md describes them.
"""

import argparse
import json
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

from bptt_engine import Learner, ModelSpec, Recurrent
from bptt_engine.models.forecaster import network
from pretraining.network import Pretrained

Task = dict[str, Any]
LEVELS = ["0.1", "0.5", "0.9"]


def load(folder: Path, task: Task) -> pd.DataFrame:
    """`left` counts the stream's rows that follow."""
    frame = pd.read_parquet(folder / f"{task['file']}.parquet").astype({"stream": str, "target": float})
    frame = frame[frame.stream.isin(frame.stream.unique()[: task.get("streams")])]
    if "resample" in task:
        rule, how, *whole_weeks = task["resample"].split()
        periods = frame.set_index("time").groupby("stream", sort=False).target.resample(rule)
        frame = (periods.agg(how)[periods.count() == 7] if whole_weeks else periods.agg(how)).reset_index()
    frame = frame[["stream", "time", "target", *task.get("future_covariates", [])]]
    return frame.assign(left=frame.groupby("stream", sort=False).cumcount(ascending=False))


def walk(task: Task, frame: pd.DataFrame, learning: bool) -> tuple[float, float]:
    """The mean absolute scaled error, and the share within the 80% band, over the task's last horizons."""
    horizon, season, known = task["horizon"], task["season"], task.get("future_covariates", [])
    fields = {"targets": ["target"], "time_column": "time", "future_covariates": known, "horizon": horizon}
    learner, sent, errors = Learner(ModelSpec(**fields, learning=learning)), np.inf, []
    series = {name: rows.target.to_numpy() for name, rows in frame.groupby("stream")}
    for left in range(task["windows"] * horizon, 0, -horizon):
        learner.observe(None, frame[frame.left.between(left, sent - 1)].drop(columns="left"))
        sent = left
        if known:
            plans = frame[frame.left.between(left - horizon, left - 1)].dropna(subset=known, how="all")
            learner.observe(None, plans[["stream", "time", *known]])
        forecasts = learner.forecast_each(series)
        for name, values in series.items():
            changes = np.abs(values[:-left][season:] - values[:-left][:-season])
            if np.nansum(changes) > 0:
                quantiles = forecasts[name]["columns"]["target"]["quantiles"]
                issued = np.array([quantiles[level] for level in LEVELS], float)
                errors.append((values[-left:][:horizon] - issued) / np.nanmean(changes))
    low, median, high = np.concatenate(errors, axis=1)
    return float(np.nanmean(np.abs(median))), float(np.mean(((low >= 0) & (high <= 0))[~np.isnan(median)]))


def ablated(variant: str) -> AbstractContextManager:
    if variant == "unpretrained":
        first_weights = Pretrained(torch.Generator().manual_seed(0)).shipped()
        return mock.patch.object(network, "pretrained", lambda: first_weights)
    if variant == "memoryless":
        run = Recurrent.run
        return mock.patch.object(Recurrent, "run", lambda *given: tuple(0 * part for part in run(*given)))
    return nullcontext()


def breadth(folder: Path, variant: str) -> None:
    ratios: dict[bool, list[float]] = {False: [], True: []}
    for task in json.loads((folder / "tasks.json").read_text()):
        frame, started = load(folder, task), time.process_time()
        with ablated(variant):
            error, coverage = walk(task, frame, learning=variant != "frozen")
        ratios["future_covariates" in task].append(ratio := error / task["chronos2"])
        print(f"{task['name']:18} {ratio:6.3f} {coverage:5.0%} {time.process_time() - started:5.0f} s", flush=True)
    print(f"{variant}: {geometric_mean(ratios[False]):.3f}, and with plans {geometric_mean(ratios[True]):.3f}")


if __name__ == "__main__":
    variants = ["default", "frozen", "unpretrained", "memoryless"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("variants", nargs="*", metavar="|".join(variants))
    arguments = parser.parse_args()
    for variant in arguments.variants or variants:
        breadth(arguments.folder, variant)
