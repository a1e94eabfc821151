"""The time between a stream's events, in bins on a log scale."""

from collections.abc import Sequence

import numpy as np

from bptt_engine.intervals import MILLISECOND, SECOND
from bptt_engine.state.layout import GAP_BINS

BINS_A_DOUBLING = 2
_EDGE_SECONDS = np.append(0, MILLISECOND / SECOND * 2 ** (np.arange(GAP_BINS) / BINS_A_DOUBLING))
"""From none, by way of a millisecond, to two years."""


def gap_positions(gaps: np.ndarray) -> np.ndarray:
    """For gaps in microseconds, their bins with the way through them as a fraction. NaN stays."""
    positions = 1 + BINS_A_DOUBLING * np.log2(np.maximum(gaps, 1) / MILLISECOND)
    return np.clip(positions, 0, GAP_BINS - 1)


def gap_quantiles(probabilities: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """In seconds, from the probability of each bin."""
    below = np.append(0, np.cumsum(probabilities, dtype=float))
    return np.interp(levels, below / below[-1], _EDGE_SECONDS)
