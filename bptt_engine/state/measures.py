"""A model's recent errors by column, each one step ahead and from before its value was learned."""

import numpy as np

from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import MEASURE


def decode_measures(stored: bytes, count: int) -> np.ndarray:
    """A `MEASURE` for each of `Layout.predicted`."""
    return np.frombuffer(bytearray(stored or bytes(count * MEASURE.itemsize)), MEASURE)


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
