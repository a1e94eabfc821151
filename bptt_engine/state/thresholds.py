"""A step stays an anomaly, or none, by the threshold that it was scored under."""

import numpy as np

from bptt_engine.state.layout import Thresholds


def thresholds_at(
    known: Thresholds, streams: np.ndarray | int, steps: np.ndarray, first_threshold: float
) -> np.ndarray:
    """`streams` is one for all the steps, or one for each."""
    found = np.full(len(steps), first_threshold)
    for first, value in zip(known.first[streams].T, known.values[streams].T, strict=True):
        found = np.where((value > 0) & (first <= steps), value, found)
    return found


def under_another(known: Thresholds, streams: np.ndarray, threshold: float, first_threshold: float) -> np.ndarray:
    """Which of these streams' newest steps had another threshold."""
    newest = known.values[streams, -1]
    return np.where(newest > 0, newest, first_threshold) != threshold


def hold_from(known: Thresholds, stream: int, step: int, threshold: float) -> None:
    """When all places are taken, the two oldest thresholds become the higher of them, which makes no new alarm."""
    first, values = known.first[stream], known.values[stream]
    earlier = (values > 0) & (first < step)
    new_first, new_values = np.append(first[earlier], step), np.append(values[earlier], threshold)
    if len(new_first) > len(first):
        new_values[1] = new_values[:2].max()
        new_first, new_values = np.delete(new_first, 1), new_values[1:]
    first[:] = values[:] = 0
    first[-len(new_first) :], values[-len(new_values) :] = new_first, new_values
