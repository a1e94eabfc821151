"""How a seasonally adjusted series has been distributed. The decoder can give its quantiles that shape."""

import numpy as np

from bptt_engine.forecasting.features.context import ERROR_BOUND
from bptt_engine.forecasting.features.history import clipped
from bptt_engine.forecasting.knots import KNOTS, MEDIAN
from bptt_engine.jit import inner

OF_VALUES, OF_RESIDUALS, SHAPES = range(3)
"""Residuals are from a moving mean, and so keep their shape while the level wanders."""
SAMPLED_STEPS = 384
SHAPE_BOUND = 60.0


@inner
def _in_order(sample: np.ndarray) -> np.ndarray:
    """Counting ranks is vectorized, and so beats a sort at this size."""
    ordered = np.full(len(sample), np.nan, np.float32)
    for value in sample:
        rank = np.int32(0)
        for index in range(len(sample)):
            rank = np.int32(rank + (sample[index] < value))
        ordered[rank] = value
    for index in range(1, len(ordered)):
        if np.isnan(ordered[index]):  # A tie.
            ordered[index] = ordered[index - 1]
    return ordered


@inner
def _describe_shape(sample: np.ndarray, shape: np.ndarray) -> float:
    """Fill in each knot's distance from the median, in mean distances from it. Return the median."""
    ordered, last = _in_order(sample), len(sample) - 1
    for knot, level in enumerate(KNOTS):
        place = min(max(level * (last + 2) - 1, 0.0), float(last))
        below = int(place)
        shape[knot] = ordered[below] + (place - below) * (ordered[min(below + 1, last)] - ordered[below])
    median, distance = shape[MEDIAN], 1e-3
    for value in ordered:
        distance += min(abs(value - median), ERROR_BOUND) / len(ordered)
    for knot in range(len(shape)):
        shape[knot] = clipped((shape[knot] - median) / distance, SHAPE_BOUND)
    return float(median)


@inner
def describe_shapes(values: np.ndarray, means: np.ndarray, shapes: np.ndarray) -> tuple[float, float]:
    """Fill in (SHAPES, KNOTS), and return the two medians."""
    first = max(len(values) - SAMPLED_STEPS, 0)
    residuals = np.empty(len(values) - first, np.float32)
    for index in range(first, len(values)):
        residuals[index - first] = values[index] - means[max(index - 1, 0)]
    return _describe_shape(values[first:], shapes[OF_VALUES]), _describe_shape(residuals, shapes[OF_RESIDUALS])
