"""What the forecaster learns from: the features of each step, and of a few origins among those steps."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bptt_engine.forecasting.columns import Columns, Seen
from bptt_engine.forecasting.features import origins, others, trackers
from bptt_engine.forecasting.features.origins import Origins
from bptt_engine.forecasting.forecaster import label_rows
from bptt_engine.forecasting.sampling import HORIZONS
from bptt_engine.models.interface import Window
from bptt_engine.models.task import Excerpts, on_device

TRUTH, JITTER, TARGET, INPUTS = range(4)
"""A step's features: these, the core's inputs, the numeric columns, and the ids of the categorical ones."""
LARGEST_HALF = 6e4
"""Origins are kept in float16."""


class Sampled(NamedTuple):
    """The origins of a window."""

    origins: Origins
    steps: np.ndarray
    lanes: np.ndarray
    weights: np.ndarray
    """How many steps each stands for."""

    def within(self, kept: np.ndarray, steps: np.ndarray, lanes: np.ndarray) -> "Sampled":
        """The `kept` ones, at new places."""
        index = np.flatnonzero(kept)
        return Sampled(
            Origins(*(part[index] for part in self.origins)), steps[index], lanes[index], self.weights[index]
        )


@dataclass(frozen=True)
class ForecasterWindow(Window):
    """`numbers` has the core's inputs and then the numeric columns; `categories` the target and then the labels."""

    truth: Tensor
    """(steps, lanes): the next value, in the tracker's units; NaN where there is nothing to learn."""
    jitter: Tensor
    sampled: Sampled

    def stretch(self, first: int, stop: int) -> Self:
        _, steps, lanes, _ = self.sampled
        sampled = self.sampled.within((first <= steps) & (steps < stop), steps - first, lanes)
        return replace(super().stretch(first, stop), sampled=sampled)

    def lanes(self, chosen: np.ndarray) -> Self:
        places = np.full(len(self.lengths), -1)
        places[chosen] = np.arange(len(places[chosen]))
        lanes = places[self.sampled.lanes]
        return replace(super().lanes(chosen), sampled=self.sampled.within(lanes >= 0, self.sampled.steps, lanes))

    def after(self, first: np.ndarray) -> Self:
        steps = self.sampled.steps - first[self.sampled.lanes]
        return replace(super().after(first), sampled=self.sampled.within(steps >= 0, steps, self.sampled.lanes))


class Packing:
    """Between what kernels give, the flat arrays that replay keeps, and windows."""

    def __init__(self, columns: Columns) -> None:
        self._labels = INPUTS + trackers.INPUTS + len(columns.numbers) * others.FEATURES
        self.width = self._labels + len(columns.labels)
        self._shapes = origins.shapes(HORIZONS, len(columns.known.columns))
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self.origin = np.dtype([("step", "i4"), ("weight", "f4"), ("values", "f2", (sum(self._sizes),))])
        """One with no weight is an empty place."""

    def steps(self, seen: Seen, targets: np.ndarray) -> np.ndarray:
        """(lanes, steps, width)"""
        steps, lanes = seen.steps.truth[1:].shape
        features = np.empty((steps, lanes, self.width), np.float32)
        features[..., TRUTH], features[..., JITTER] = seen.steps.truth[1:], seen.steps.jitter[1:]
        features[..., TARGET] = targets
        features[..., INPUTS : INPUTS + trackers.INPUTS] = seen.steps.inputs[1:]
        features[..., INPUTS + trackers.INPUTS : self._labels] = seen.numbers[1:].reshape(steps, lanes, -1)
        features[..., self._labels :] = seen.labels[1:]
        return features.swapaxes(0, 1)

    def values_of(self, described: Origins) -> np.ndarray:
        flat = np.concatenate(
            [part.reshape(len(part), size) for part, size in zip(described, self._sizes, strict=True)], 1
        )
        return torch.from_numpy(flat).clamp_(-LARGEST_HALF, LARGEST_HALF).half().numpy()  # Torch converts far faster.

    def window(self, excerpts: Excerpts, label_ranges: np.ndarray, device: torch.device) -> ForecasterWindow:
        features, dtype = excerpts.features.swapaxes(0, 1), torch.get_default_dtype()
        if np.isnan(features[..., TARGET]).any():  # Past a lane's length, or in a lane that was left out.
            features = np.where(np.isnan(features[..., TARGET, None]), 0, features)
        targets = features[..., TARGET, None].astype(np.int64)
        categories = np.concatenate([targets, label_rows(features[..., self._labels :], label_ranges)], axis=2)
        return ForecasterWindow(
            numbers=on_device(np.ascontiguousarray(features[..., INPUTS : self._labels]), device, dtype),
            categories=on_device(categories, device),
            lengths=excerpts.lengths,
            skips=excerpts.skips,
            truth=on_device(features[..., TRUTH], device, dtype),
            jitter=on_device(features[..., JITTER], device, dtype),
            sampled=self._sampled(excerpts, device),
        )

    def _sampled(self, excerpts: Excerpts, device: torch.device) -> Sampled:
        held = excerpts.origins
        lanes, places = np.nonzero((held["weight"] > 0) & (held["step"] < excerpts.lengths[:, None]))
        values = on_device(held["values"][lanes, places], device).to(torch.get_default_dtype())
        parts = zip(values.split(self._sizes, dim=1), self._shapes, strict=True)
        described = Origins(*(part.view(len(lanes), *shape) for part, shape in parts))
        return Sampled(described, held["step"][lanes, places].astype(np.int64), lanes, held["weight"][lanes, places])
