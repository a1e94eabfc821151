"""The one-step head: from a linear map of the core's output to a band for the next value."""

import numpy as np

from bptt_engine.forecasting.arrays import Array, Operations
from bptt_engine.forecasting.features.context import VALUE_BOUND
from bptt_engine.forecasting.features.history import bounded, clipped
from bptt_engine.forecasting.features.others import ECHO_LAGS, FEATURES, SURPRISES
from bptt_engine.forecasting.features.trackers import PATHS, Steps
from bptt_engine.jit import exact, inlined_exactly

BAND_LEVELS = np.array([0.1, 0.5, 0.9])
SHIFT, BELOW, ABOVE, OUTPUTS = range(PATHS, PATHS + 4)
"""The outputs are a gate for each path, and then these."""
USUAL_REACH = 1.5
"""From the median to either edge of the band, in units, before the head has a say."""
LOG_REACH_BOUND = 6.0
GATE_STEP = 0.5

_ARRIVALS = np.stack([np.eye(ECHO_LAGS, k=-wait).ravel() for wait in range(ECHO_LAGS)], axis=1)
"""A surprise of some age meets the weight of a longer lag after waiting for the difference."""


def band(ops: Operations, outputs: Array, inputs: Array) -> Array:
    """(..., 3): quantiles as distances from the tracker's guess, in its unit.

    outputs: (..., OUTPUTS), with the `push` of other columns added to the shift
    inputs: (..., INPUTS), as the tracker gave them
    """
    gates, shift, reaches = ops.split(outputs, [PATHS, 1, 2])
    median = GATE_STEP * (gates * inputs[..., :PATHS]).sum(-1)[..., None] + shift
    below, above = ops.split(USUAL_REACH * ops.module.exp(reaches.clip(-LOG_REACH_BOUND, LOG_REACH_BOUND)), [1, 1])
    return ops.join([median - below, median, median + above])


@inlined_exactly
def band_at(outputs: np.ndarray, inputs: np.ndarray) -> tuple[float, float, float]:
    """`band` for kernels, at one step: the median, and the distances to either edge."""
    gated = np.float32(0)
    for path in range(PATHS):
        gated += outputs[path] * inputs[path]
    return (
        GATE_STEP * gated + outputs[SHIFT],
        USUAL_REACH * np.exp(np.float32(clipped(outputs[BELOW], LOG_REACH_BOUND))),
        USUAL_REACH * np.exp(np.float32(clipped(outputs[ABOVE], LOG_REACH_BOUND))),
    )


@exact
def fill_bands(outputs: np.ndarray, steps: Steps, bands: np.ndarray) -> None:
    """Fill in (rows, lanes, 3) values, from the (rows, lanes, OUTPUTS) outputs for the first rows of `steps`."""
    for row in range(len(bands)):
        for lane in range(bands.shape[1]):
            median, below, above = band_at(outputs[row, lane], steps.inputs[row, lane])
            guess, unit = steps.guess[row, lane], steps.unit[row, lane]
            for place, distance in enumerate((median - below, median, median + above)):
                bands[row, lane, place] = guess + unit * bounded(distance, VALUE_BOUND)


def push(echo: Array, label_pushes: Array, numbers: Array, labels: Array, targets: Array) -> Array:
    """(..., lanes): what other columns add to the next value, in mean absolute changes of the target.

    echo: (targets, numeric columns, others.FEATURES)
    label_pushes: (categories of all columns, targets)
    numbers: (..., lanes, numeric columns, others.FEATURES)
    labels: (..., lanes, categorical columns), rows of `label_pushes`
    targets: (lanes,)
    """
    products = echo[targets] * numbers
    from_numbers = products.reshape(*products.shape[:-2], products.shape[-2] * FEATURES).sum(-1)
    return from_numbers + label_pushes[labels, targets[:, None]].sum(-1)


def later_pushes(ops: Operations, echo: Array, numbers: Array, targets: Array) -> Array:
    """(lanes, ECHO_LAGS): what the surprises so far add to each of the next steps. Later ones average zero."""
    products = echo[targets][..., SURPRISES:].swapaxes(1, 2) @ numbers[..., SURPRISES:]
    return (products.reshape(len(products), 1, ECHO_LAGS**2) @ ops.constant(_ARRIVALS, products))[:, 0]
