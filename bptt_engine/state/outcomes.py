"""What a model knows of its outcomes' labels, and the quantiles that follow. It keeps no single value."""

from collections.abc import Sequence

import numpy as np

from bptt_engine.state.layout import ERROR_BINS, LEVEL_BINS, OUTCOME

LEAST_ERROR, MOST_ERROR = 1e-4, 1e2
"""In units. Between these, each bin of errors is a third wider than the last."""
_SIZES = np.geomspace(LEAST_ERROR, MOST_ERROR, (ERROR_BINS + 1) // 2)
ERROR_EDGES = np.concatenate([-_SIZES[::-1], _SIZES])
LEVEL_EDGES = np.linspace(-1.5, 1.5, LEVEL_BINS - 1)
"""In units from the centre. Errors are kept apart by the level that was predicted."""
ENOUGH_LABELS = 32
"""A level that has had this many counts as much as all levels together."""


def decode_outcomes(stored: bytes, count: int) -> np.ndarray:
    """An `OUTCOME` for each categorical outcome, and then for each numeric one."""
    return np.frombuffer(bytearray(stored or bytes(count * OUTCOME.itemsize)), OUTCOME)


def evidence(outcomes: np.ndarray) -> np.ndarray:
    """About how many labels each of these rests on."""
    return outcomes["labels"].sum(axis=-1) + outcomes["class_counts"].sum(axis=-1)


def best_informed(stored: Sequence[bytes], count: int) -> bytes:
    """Each outcome as that shard knows it which has had most of its labels. Their bins differ, so they do not add."""
    shards = np.stack([decode_outcomes(each, count) for each in stored])
    return shards[evidence(shards).argmax(axis=0), np.arange(count)].tobytes()


def outcome_quantiles(outcome: np.void, values: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """(values, levels), from the errors of earlier predictions like these; NaN before any was checked."""
    labels, shares = outcome["labels"], outcome["errors"]
    if not labels.any():
        return np.full((len(values), len(levels)), np.nan)
    trust = (labels / (labels + ENOUGH_LABELS))[:, None] ** 2
    shares = trust * shares + (1 - trust) * np.average(shares, axis=0, weights=labels)
    below = np.pad(shares.cumsum(axis=1), ((0, 0), (1, 0)))
    offsets = np.array([np.interp(levels, row / row[-1], ERROR_EDGES) for row in below])
    with np.errstate(over="ignore"):
        level_bins = np.searchsorted(LEVEL_EDGES, (values - outcome["centre"]) / outcome["unit"])
        return values[:, None] + outcome["unit"] * offsets[level_bins]
