"""Learners for tests of what is scored, where learning would only take time."""

import numpy as np

from bptt_engine import Learner, ModelSpec

QUICK = {"learning": False, "horizon": 1, "training": {"window_steps": 256}}
MONDAY = np.datetime64("2026-01-05T00:00:00", "s")


def noise(seed=0, steps=2000):
    return np.random.default_rng(seed).normal(size=steps)


def moment(step, seconds=60):
    return f"{MONDAY + step * seconds}Z"


def timed(values, first=0, seconds=60):
    return {"time": MONDAY.astype(np.int64) + (first + np.arange(len(values))) * seconds, "y": values}


def watcher(**spec):
    return Learner(ModelSpec.parse(QUICK | spec))


def scores(data, **spec):
    model = watcher(**{"history_steps": 10_000} | spec)
    model.observe("s", data if isinstance(data, dict) else {"y": data})
    return model.scores("s", limit=10_000)


def flagged(page):
    return [step for step, is_anomaly in zip(page["step"], page["is_anomaly"], strict=True) if is_anomaly]


def alarms(data, **spec):
    return flagged(scores(data, **spec))


def courses(model, stream="s"):
    """Each anomaly's step, with that of its end or None if it is open, oldest first."""
    listed = model.anomalies(stream)[::-1]
    assert all(anomaly["open"] == (anomaly["ended_step"] is None) for anomaly in listed)
    return [(anomaly["step"], anomaly["ended_step"]) for anomaly in listed]
