"""What a model knows of its columns. It changes only in updates, so that no step is scored with its future."""

from collections.abc import Mapping

import numpy as np

from bptt_engine.sizes import capacity
from bptt_engine.state.vocabulary import FIRST_LABEL, MISSING, OTHER

INPUT_BOUND = 10.0
"""The most units that an input lies from its centre."""
SMALLEST, LARGEST = 1e-290, 1e300
"""Bounds on units and values, which leave room in float64 for sums and inverses."""
MOMENTS_MEMORY = 100_000
CONSTANT_SPREAD = 1e-6
"""The unit of a column that never moved, as a share of its value."""


class ColumnStats:
    def __init__(self, width: int, saved: Mapping[str, np.ndarray]) -> None:
        self.known = saved.get("columns/known", np.full(width, FIRST_LABEL)).copy()
        """Category ids from this one on are still `OTHER` to the network."""
        self.moments = saved.get("columns/moments", np.zeros((width, 3))).copy()
        """Count, mean and mean absolute deviation."""

    def export(self) -> dict[str, np.ndarray]:
        return {"columns/known": self.known, "columns/moments": self.moments}

    def capacities(self, columns: np.ndarray) -> list[int]:
        return list(map(capacity, self.known[columns].tolist()))

    def ids(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """`values` has those columns on its last axis."""
        return np.where(values >= self.known[columns], OTHER, np.where(values > 0, values, MISSING)).astype(np.int64)

    def units(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Centre and scale. They are the model's, not a stream's: here a level means the same in every stream."""
        count, mean, spread = self.moments[columns].T
        scale = np.where(spread > 0, spread, np.abs(mean) * CONSTANT_SPREAD)
        return np.where(count > 0, mean, np.nan), np.maximum(scale, SMALLEST)

    def standardized(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        centre, scale = self.units(columns)
        distances = np.clip(values, -LARGEST, LARGEST) - centre
        return np.clip(distances, -INPUT_BOUND * scale, INPUT_BOUND * scale) / scale

    def note(self, column: int, values: np.ndarray) -> None:
        """Move a numeric column's mean and spread towards those of these values."""
        if not len(values := np.clip(values[~np.isnan(values)], -LARGEST, LARGEST)):
            return
        count, mean, spread = self.moments[column]
        if spread == 0:  # Until there is a scale to clip by, only medians are safe from a wild value.
            mean = np.median(values) if count == 0 else mean
            spread = np.median(np.abs(values - mean)) or np.abs(values - mean).mean()
        distances = np.clip(values - mean, -2 * INPUT_BOUND * spread, 2 * INPUT_BOUND * spread)
        count = min(count, MOMENTS_MEMORY) + len(values)
        rate = len(values) / count
        mean += rate * distances.mean()
        spread += rate * (np.abs(distances).mean() - spread)
        self.moments[column] = count, mean, spread
