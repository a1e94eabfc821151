"""Forecasts in numpy, from a copy of the averaged weights. Readers and the trainer's audits share this."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting import head
from bptt_engine.forecasting.arrays import NUMPY
from bptt_engine.forecasting.columns import Columns, Seen
from bptt_engine.forecasting.decoder import Lanes, decode
from bptt_engine.forecasting.distribution import Distributions
from bptt_engine.forecasting.features import origins
from bptt_engine.forecasting.features.context import VALUE_BOUND
from bptt_engine.forecasting.features.history import History
from bptt_engine.forecasting.features.origins import Frame, Origins
from bptt_engine.forecasting.knots import HIGH, LOW, MEDIAN
from bptt_engine.state.vocabulary import MISSING, OTHER

Weights = Mapping[str, np.ndarray]
"""The decoder's, and `head`, `head_bias`, `echo`, `label_pushes` and `label_ranges`."""
HEAD_DOUBT, TRUST_POWER = 1.15, 6
"""At equal widths the head has about 30% of the first step: on public series it was a tenth worse than the decoder."""


class Newest(NamedTuple):
    """What each lane's newest step left."""

    readouts: np.ndarray
    """(lanes, readout size): what the head and the decoder read of the core."""
    targets: np.ndarray
    numbers: np.ndarray
    band: np.ndarray
    """(lanes, 3): the head's, as values."""


def label_rows(labels: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Ids as rows of one table. `ranges` has each column's first row, and how many of its ids are known."""
    firsts, known = ranges.T
    return firsts + np.where(labels >= known, OTHER, np.where(labels > 0, labels, MISSING)).astype(np.int64)


def next_bands(weights: Weights, seen: Seen, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(rows, lanes, 3) values, from the head's linear `outputs` for each row of `seen`. Those are changed."""
    if seen.numbers.size or seen.labels.size:
        labels = label_rows(seen.labels, weights["label_ranges"])
        push = head.push(weights["echo"], weights["label_pushes"], seen.numbers, labels, targets)
        outputs[..., head.SHIFT] += push * seen.steps.jitter
    bands = np.empty((*outputs.shape[:2], len(head.BAND_LEVELS)))
    head.fill_bands(outputs, seen.steps, bands)
    return bands


def newest_of(weights: Weights, seen: Seen, readouts: np.ndarray, targets: np.ndarray) -> Newest:
    """From a `Seen` of no new steps."""
    outputs = (readouts[:, None] @ weights["head"] + weights["head_bias"]).reshape(1, len(readouts), -1)
    return Newest(readouts, targets, seen.numbers[0], next_bands(weights, seen, outputs, targets)[0])


def forecast(
    weights: Weights, columns: Columns, history: History, steps: np.ndarray, horizons: np.ndarray, newest: Newest
) -> tuple[Distributions, np.ndarray]:
    """From each lane's step `steps`, for (lanes, count) ascending `horizons`. Also return the naive forecast."""
    described, frame = origins.describe(history, columns.known, steps, horizons)
    bound(described, frame, columns.bounds[newest.targets])
    pushes = head.later_pushes(NUMPY, weights["echo"], newest.numbers, newest.targets) if newest.numbers.size else None
    with np.errstate(all="ignore"):  # Weights that have run away give no warnings, and the naive forecast.
        answer = decode(NUMPY, weights, described, Lanes(newest.readouts, newest.targets, pushes))
        knots, mean = (array.astype(np.float64) for array in (answer.quantiles, answer.mean))
        if not len(columns.known.columns):
            _join_head(knots, mean, described, frame, newest.band)
    knots, mean = (np.nan_to_num(array, copy=False).clip(-VALUE_BOUND, VALUE_BOUND) for array in (knots, mean))
    coherence = np.nan_to_num(answer.coherence)
    return Distributions(knots, mean, coherence, frame.centre, frame.unit, frame.limits), frame.naive


def bound(described: Origins, frame: Frame, bounds: np.ndarray) -> None:
    """Put the (lanes, 2) bounds that a spec gives in place of the limits that the data show."""
    if (given := ~np.isnan(bounds[:, 0])).any():
        frame.limits[given] = bounds[given]
        with np.errstate(all="ignore"):
            distances = (bounds[given, None] - frame.centre[given, :, None]) / frame.unit[given, :, None]
        described.limits[given] = np.nan_to_num(distances).clip(-VALUE_BOUND, VALUE_BOUND)


def truths(history: History, steps: np.ndarray, horizons: np.ndarray, frame: Frame) -> np.ndarray:
    """`Origins.truth`, for origins that were described with less of the history."""
    lanes, due = history.lanes[:, None], steps[:, None] + horizons
    actual = history.ring[lanes["row"], lanes["column"], due % history.ring.shape[2]]
    with np.errstate(all="ignore"):
        distances = ((actual - frame.centre) / frame.unit).clip(-VALUE_BOUND, VALUE_BOUND)
    return np.where((due < lanes["stop"]) & (frame.unit > 0), distances, np.nan)


def _join_head(knots: np.ndarray, mean: np.ndarray, described: Origins, frame: Frame, band: np.ndarray) -> None:
    """The head and the decoder both forecast the first step, and the one with the narrower band counts for more.

    The head learns dynamics fastest, and the decoder sees seasons and dates best.
    """
    lanes, places = np.nonzero((described.horizons == 1) & (frame.unit > 0) & (band[:, 2:] > band[:, :1]))
    own, scale = knots[lanes, places], described.scale[lanes, places]
    low, median, high = (band[lanes].T - frame.centre[lanes, places]) / frame.unit[lanes, places]
    width = own[:, HIGH] - own[:, LOW]
    slack = np.maximum(scale - width, 0)  # A band that is nil, as a slow seller's is, says nothing of the tails.
    ratio = (high - low + slack) / (width + slack)
    share = 1 / (1 + (HEAD_DOUBT * ratio) ** TRUST_POWER)
    joined, stretch = own[:, MEDIAN] + share * (median - own[:, MEDIAN]), 1 + share * (ratio - 1)
    knots[lanes, places] = joined[:, None] + stretch[:, None] * (own - own[:, MEDIAN, None])
    limits = described.limits[lanes, places].T
    mean[lanes, places] += joined.clip(*limits) - own[:, MEDIAN].clip(*limits)
