"""From the head's bands to what is reported of each step."""

import numpy as np

from bptt_engine.forecasting.features.history import SMALLEST, History
from bptt_engine.forecasting.features.trackers import TRUSTED_AFTER, Steps
from bptt_engine.jit import exact
from bptt_engine.models.task import Predictions, Span

ROUNDING = 1e-13
"""As a share of the value, the least width that a deviation is measured in."""
NEGLIGIBLE_SHARE = 0.005
"""An error within this share of the usual change is the network's own drift. A noiseless series has no other."""


@exact
def judge(history: History, span: Span, steps: Steps, bands: np.ndarray, bounds: np.ndarray, out: Predictions) -> None:
    """Fill in what was expected of each step that has a value, and its deviation in half-widths of the band."""
    done = 0
    for stream, count in enumerate(span.counts):
        for target in range(len(bounds)):
            index = stream * len(bounds) + target
            lane, low, high = history.lanes[index], bounds[target, 0], bounds[target, 1]
            values = history.ring[lane.row, lane.column]
            for row in range(count):
                step = span.first[stream] + row
                actual, expected = values[step & (len(values) - 1)], bands[row, index, 1]
                if np.isnan(actual) or np.isnan(expected):
                    continue
                expected = max(expected, steps.floor[row, index]) if np.isnan(low) else min(max(expected, low), high)
                out.expected[done + row, target] = expected
                # A first change has nothing to be measured by.
                if steps.unit[row, index] or step - lane.start >= TRUSTED_AFTER:
                    width = max((bands[row, index, 2] - bands[row, index, 0]) / 2, ROUNDING * abs(expected) + SMALLEST)
                    error, usual_change = actual - expected, steps.jitter[row, index] * steps.unit[row, index]
                    is_negligible = abs(error) < NEGLIGIBLE_SHARE * usual_change
                    out.deviation[done + row, target] = 0.0 if is_negligible else error / width
        done += count
