"""Which forecasts are learned from and audited: a few horizons stand for all."""

import numpy as np

HORIZONS = 8
"""Drawn for each origin."""
NEARNESS = 1.4
"""Near horizons differ most from each other, so they are drawn more often: this is the power of a uniform draw."""


def draw_horizons(draws: np.ndarray, horizon: np.ndarray | int) -> np.ndarray:
    """(origins, count) horizons from 1 to `horizon`, ascending: each uniform draw picks from its own stratum."""
    count = draws.shape[1]
    return 1 + (((np.arange(count) + draws) / count) ** NEARNESS * np.reshape(horizon, (-1, 1))).astype(np.int64)


def uniform_draws(steps: np.ndarray, salts: np.ndarray, count: int) -> np.ndarray:
    """(lanes, count) numbers from 0 to 1. They are a hash of their arguments, so there is no random state to store."""
    bits = ((steps * 4099 + salts)[:, None] * 1021 + np.arange(count)).astype(np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's.
        bits = (bits ^ bits >> np.uint64(30)) * np.uint64(factor)
    return (bits >> np.uint64(40)) / 2**24
