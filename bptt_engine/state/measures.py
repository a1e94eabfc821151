"""A model's recent errors by column, each one step ahead and from before its value was learned."""

from collections.abc import Sequence

import numpy as np

from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import MEASURE


def decode_measures(stored: bytes, count: int) -> np.ndarray:
    """A `MEASURE` for each of `Layout.predicted`."""
    return np.frombuffer(bytearray(stored or bytes(count * MEASURE.itemsize)), MEASURE)


def pool_measures(stored: Sequence[bytes]) -> np.ndarray:
    """One set from those of several shards, in which each counts for the values that it rests on."""
    parts = np.stack([np.frombuffer(each, MEASURE) for each in stored])
    pooled = np.zeros(parts.shape[1], MEASURE)
    pooled["count"], pooled["surprises"] = parts["count"].sum(axis=0), parts["surprises"].sum(axis=0)
    shares = parts["count"] / np.maximum(pooled["count"], 1)
    for name in ("absolute", "own", "naive"):
        pooled[name] = (shares * parts[name]).sum(axis=0)
    pooled["root_square"] = np.hypot.reduce(np.sqrt(shares) * parts["root_square"], axis=0)
    pooled["log_loss"] = (parts["surprises"] / np.maximum(pooled["surprises"], 1) * parts["log_loss"]).sum(axis=0)
    return pooled


def describe_measures(spec: ModelSpec, stored: bytes) -> dict[str, dict[str, float | None]]:
    categorical = set(spec.categorical or [])
    targets = sorted(spec.targets or [], key=lambda name: name in categorical)
    names = targets + sorted(spec.outcomes, key=lambda name: name not in categorical)
    metrics = {}
    for name, measure in zip(names, decode_measures(stored, len(names)), strict=True):
        absolute, root_square, log_loss = measure[["absolute", "root_square", "log_loss"]].tolist()
        if name in categorical:
            figures = {"accuracy": 1 - absolute, "log_loss": log_loss if measure["surprises"] else None}
        else:
            figures = {"mae": absolute, "rmse": root_square}
        metrics[name] = figures if measure["count"] else dict.fromkeys(figures)
    return metrics
