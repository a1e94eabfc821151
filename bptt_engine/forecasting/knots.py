"""The levels at which the decoder gives quantiles. Others are interpolated."""

import numpy as np

KNOTS = np.array([0.005, 0.025, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.975, 0.995])
MEDIAN = len(KNOTS) // 2
LOW, HIGH = np.searchsorted(KNOTS, (0.1, 0.9)).tolist()
"""The knots of the band whose coverage is reported."""
MASSES = np.diff(np.concatenate([[0], (KNOTS[1:] + KNOTS[:-1]) / 2, [1]]))
"""The probability that each knot stands for."""


def laplace_quantiles(levels: np.ndarray) -> np.ndarray:
    return np.sign(0.5 - levels) * np.log(2 * np.minimum(levels, 1 - levels))
