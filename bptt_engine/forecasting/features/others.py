"""A stream's numeric columns as each of its lanes reads them: where they stand, and their last few surprises.

A column's *surprise* is its value less what its last value foretold, by a first-order autoregression. That is the value
itself for white noise and the change for a random walk, so a target's response is a simple sum of recent surprises.
"""

from typing import Any

import numpy as np

from bptt_engine.forecasting.features.history import SMALLEST, History, Passage, bounded, clipped, value_at
from bptt_engine.forecasting.features.trackers import CALM_STEPS, NEGLIGIBLE, TRUSTED_AFTER
from bptt_engine.jit import exact, inlined_exactly

ECHO_LAGS = 8
STANDING, COMING, SURPRISES = range(3)
FEATURES = SURPRISES + ECHO_LAGS
"""The value in mean deviations from its mean; the next step's surprise, if it is known ahead; and the last ones."""
RATE, WILD_SPREADS, BOUND = 1 / 1024, 20.0, 8.0
LEAST_MEMORY = 0.2
"""A weaker correlation between steps is taken for chance."""


@inlined_exactly
def _absorb(tracker: Any, value: float) -> None:
    if value != tracker.last:
        tracker.calm = tracker.calm + 1 if abs(value - tracker.last) < NEGLIGIBLE * tracker.jitter else 0
    if tracker.calm >= CALM_STEPS:
        tracker.seen = tracker.calm = tracker.spread = tracker.jitter = 0.0
    if tracker.seen:
        limit = WILD_SPREADS * tracker.spread if tracker.seen > TRUSTED_AFTER and tracker.spread else np.inf
        distance, rate = clipped(value - tracker.mean, limit), max(1 / tracker.seen, RATE)
        tracker.mean += max(1 / (tracker.seen + 1), RATE) * distance
        tracker.spread += rate * (abs(distance) - tracker.spread)
        tracker.jitter += rate * (min(abs(value - tracker.last), limit) - tracker.jitter)
    else:
        tracker.mean = value
    tracker.last = value
    tracker.seen += 1


@inlined_exactly
def _describe(tracker: Any, values: np.ndarray, step: int, oldest: int, stop: int, features: np.ndarray) -> None:
    """The column before `step`, which is read too if it lies before `stop`."""
    ratio = tracker.jitter / tracker.spread
    memory = max(1 - ratio * ratio / 2, 0.0)
    per_unit = 1 / (tracker.jitter * np.sqrt((1 + memory) / 2))
    later = value_at(values, step, oldest, stop) - tracker.mean
    for back in range(1 + ECHO_LAGS):
        earlier = value_at(values, step - 1 - back, oldest, stop) - tracker.mean
        foretold = memory * earlier if memory > LEAST_MEMORY else 0.0
        features[COMING + back] = bounded((later - foretold) * per_unit, BOUND)
        later = earlier
    features[STANDING] = clipped((tracker.last - tracker.mean) / tracker.spread, BOUND)


@exact
def _read(
    history: History, columns: np.ndarray, ahead: np.ndarray, passage: Passage, trackers: np.ndarray, out: np.ndarray
) -> None:
    first, lengths, keep = passage
    working = np.empty_like(trackers[0, :1])
    for index, lane in enumerate(history.lanes):
        for place, column in enumerate(columns):
            working[0] = trackers[index, place]
            tracker, values = working[0], history.ring[lane.row, column]
            for row in range(lengths[index] + 1):
                step = first[index] + row
                if row == keep[index]:
                    trackers[index, place] = tracker
                if min(tracker.spread, tracker.jitter) > SMALLEST:
                    stop = min(step + ahead[place], lane.stop)
                    _describe(tracker, values, step, lane.start, stop, out[row, index, place])
                value = value_at(values, step, lane.start, lane.stop)
                if not np.isnan(value):
                    _absorb(tracker, value)


def read_columns(
    history: History, columns: np.ndarray, ahead: np.ndarray, passage: Passage, trackers: np.ndarray
) -> np.ndarray:
    """(steps + 1, streams, columns, FEATURES) float32, with rows as `trackers.track` gives them.

    `history` has one lane of each stream. `ahead` is whether each column is known ahead.
    """
    lengths = passage.lengths
    out = np.zeros((int(lengths.max(initial=0)) + 1, len(lengths), len(columns), FEATURES), np.float32)
    if out.size:
        _read(history, columns, ahead, passage, trackers, out)
    return out
