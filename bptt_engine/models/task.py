"""A task stands between the streams and one network: it makes steps into windows, and outputs into predictions."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bptt_engine.models.columns import ColumnStats
from bptt_engine.models.interface import Network, Window
from bptt_engine.network.cores import CoreFactory
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import Layout


class Span(NamedTuple):
    """`counts` steps from `first` on, for each of some cached streams."""

    streams: np.ndarray
    first: np.ndarray
    counts: np.ndarray


class Excerpts(NamedTuple):
    """What was known at each step of a batch of lanes. Replay keeps these, and windows are made of them."""

    features: np.ndarray
    """(lanes, steps + the task's margin, the task's width) float64."""
    lengths: np.ndarray
    skips: np.ndarray

    def lanes(self, chosen: np.ndarray) -> "Excerpts":
        return Excerpts(self.features[chosen], self.lengths[chosen], self.skips[chosen])

    def without(self, spoiled: np.ndarray) -> "Excerpts":
        """The same lanes, with nothing left in the spoiled ones."""
        features = np.where(spoiled[:, None, None], np.nan, self.features)
        return Excerpts(features, np.where(spoiled, 0, self.lengths), self.skips)

    def joined(self, other: "Excerpts") -> "Excerpts":
        lanes, steps, width = self.features.shape
        features = np.full((lanes + len(other.lengths), max(steps, other.features.shape[1]), width), np.nan)
        features[:lanes, :steps] = self.features
        features[lanes:, : other.features.shape[1]] = other.features
        return Excerpts(features, np.append(self.lengths, other.lengths), np.append(self.skips, other.skips))


class Served(NamedTuple):
    """One pass of the averaged network over new steps."""

    span: Span
    excerpts: Excerpts
    window: Any
    outputs: Any
    final: Tensor


class Predictions(NamedTuple):
    """For each new step of each stream in turn, and each predicted column."""

    expected: np.ndarray
    deviation: np.ndarray
    """A number's signed error in units of its usual error; a category's surprise. NaN where there is none."""


class Task(ABC):
    name: str
    lanes: int
    """Of each stream."""
    width: int
    """Features of a step."""
    margin: int
    """Steps of features that a window needs beyond its own."""

    def __init__(self, spec: ModelSpec, layout: Layout, stats: ColumnStats) -> None:
        self.spec, self.layout, self.stats = spec, layout, stats

    def lanes_of(self, streams: np.ndarray) -> np.ndarray:
        return streams if self.lanes == 1 else (streams[:, None] * self.lanes + np.arange(self.lanes)).ravel()

    @abstractmethod
    def build(self, generator: torch.Generator, core: CoreFactory | None) -> Network: ...

    @abstractmethod
    def replay_rate(self, streams: int) -> float:
        """What `"replay": "auto"` comes to while this many streams are in a sequence."""

    @abstractmethod
    def serving_features(self, cache: StreamCache, span: Span) -> np.ndarray: ...

    @abstractmethod
    def training_features(self, cache: StreamCache, span: Span, strides: np.ndarray) -> np.ndarray:
        """The next window of each stream will begin `strides` steps after this one."""

    @abstractmethod
    def window(self, excerpts: Excerpts, device: torch.device) -> Window: ...

    @abstractmethod
    def predict(self, network: Any, cache: StreamCache, served: Served, predictions: Predictions) -> np.ndarray:
        """Fill in this task's columns for the new steps, and the streams' forecasts. Return a tally of errors."""

    def start(self, cache: StreamCache, streams: np.ndarray) -> None:  # noqa: B027
        """Called before the first step of a sequence."""

    def review(self, cache: StreamCache, streams: np.ndarray) -> None:  # noqa: B027
        """Called as windows fall due, which is at the same steps however events were chunked."""

    def note(self, fresh: Excerpts) -> None:  # noqa: B027
        """Called with fresh windows before they are learned."""

    def skip(self, cache: StreamCache, streams: np.ndarray) -> None:  # noqa: B027
        """Called when training passes over steps, to go on from where serving stands."""


def on_device(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    return torch.from_numpy(array).to(device, dtype)
