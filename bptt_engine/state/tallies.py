"""Sums over checked predictions, and the skill and coverage that follow from them."""

from typing import Any

import numpy as np

_BEYOND = 1025
BUCKETS = np.unique(np.rint(np.geomspace(1, _BEYOND, 32))).astype(np.int64)[:-1]
"""The first horizon of each bucket. Near horizons have one each."""
ERROR, NAIVE_ERROR, COVERED, COUNT, TALLY_SUMS = range(5)
"""A *tally* has these sums for each bucket."""


def one_step_tallies(errors: np.ndarray, naive_errors: np.ndarray) -> np.ndarray:
    """Of predictions that have no horizon and no band."""
    tallies = np.zeros((*np.shape(errors), len(BUCKETS), TALLY_SUMS))
    tallies[..., 0, :] = np.stack(np.broadcast_arrays(errors, naive_errors, np.nan, 1), axis=-1)
    return tallies


def _weighted_means(tallies: np.ndarray, horizon: int) -> np.ndarray:
    """Every horizon up to `horizon` counts alike, however often it was checked."""
    widths = np.diff(np.append(BUCKETS, _BEYOND).clip(max=horizon + 1))
    counts = tallies[..., COUNT, None]
    return tallies / np.where(counts > 0, counts, np.inf) * widths[:, None]


def overall_errors(tallies: np.ndarray, horizon: int) -> np.ndarray:
    """(..., 2): the error over all horizons, and the naive forecast's."""
    return _weighted_means(tallies, horizon)[..., [ERROR, NAIVE_ERROR]].sum(axis=-2)


def skills(errors: np.ndarray) -> np.ndarray:
    """From `overall_errors`; NaN where the naive forecast made no error."""
    return 1 - errors[..., 0] / np.where(errors[..., 1] > 0, errors[..., 1], np.nan).astype(np.float64)


def quality(tally: np.ndarray, horizon: int) -> dict[str, Any]:
    """Skill, coverage, and each horizon's error over the naive forecast's at that horizon."""
    means = _weighted_means(tally, horizon)
    total, known = means.sum(axis=0), means[:, NAIVE_ERROR] > 0
    by_horizon = []
    if known.any():
        middles = (BUCKETS + np.append(BUCKETS[1:], _BEYOND) - 1) / 2
        ratios = means[known, ERROR] / means[known, NAIVE_ERROR]
        by_horizon = np.interp(np.arange(1, horizon + 1), middles[known], ratios).tolist()
    return {
        "skill": float(skills(total)) if known.any() else None,
        "coverage": float(total[COVERED] / total[COUNT]) if total[COUNT] and total[COVERED] >= 0 else None,
        "error_by_horizon": by_horizon,
    }
