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
from bptt_engine.state.layout import Layout, Progress


class Span(NamedTuple):
    """`counts` steps from `first` on, for each of some cached streams."""

    streams: np.ndarray
    first: np.ndarray
    counts: np.ndarray


class Excerpts(NamedTuple):
    """What was known at each step of a batch of lanes. Replay keeps these, and windows are made of them."""

    features: np.ndarray
    """(lanes, steps + the task's margin, the task's width)"""
    lengths: np.ndarray
    skips: np.ndarray
    origins: np.ndarray
    """(lanes, the task's origins) records of its `origin_type`: what is known at just a few of the steps."""

    def lanes(self, chosen: np.ndarray) -> "Excerpts":
        return Excerpts(*(array[chosen] for array in self))

    def without(self, spoiled: np.ndarray) -> "Excerpts":
        """The same lanes, with nothing left in the spoiled ones."""
        features = np.where(spoiled[:, None, None], np.nan, self.features)
        return self._replace(features=features, lengths=np.where(spoiled, 0, self.lengths))

    def joined(self, other: "Excerpts") -> "Excerpts":
        lanes, steps, width = self.features.shape
        shape = lanes + len(other.lengths), max(steps, other.features.shape[1]), width
        features = np.full(shape, np.nan, self.features.dtype)
        features[:lanes, :steps] = self.features
        features[lanes:, : other.features.shape[1]] = other.features
        return Excerpts(features, *(np.concatenate(pair) for pair in zip(self[1:], other[1:], strict=True)))


class Predictions(NamedTuple):
    """For each new step of each stream in turn, and each predicted column."""

    expected: np.ndarray
    deviation: np.ndarray
    """A number's signed error in units of its usual error; a category's surprise. NaN where there is none."""


class Appetite(NamedTuple):
    """How many updates a network wants from its replayed windows."""

    past_for_each_fresh: int = 8
    """More than this in one update are spread over several, which learns faster."""
    youth_boost: int = 4
    """A new model takes so many times the updates, or a few hundred steps would barely train it."""
    mature_share: float = 1.0
    """Of its replay, what a network still needs once it has had many updates."""


class Task(ABC):
    name: str
    lanes: int
    """Of each stream."""
    width: int
    """Features of a step."""
    margin: int
    """Steps of features that a window needs beyond its own."""
    feature_type: np.dtype = np.dtype("f8")
    origins = 0
    """Of a window."""
    origin_type: np.dtype = np.dtype("u1")
    appetite = Appetite()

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
    def excerpts(
        self, cache: StreamCache, span: Span, skips: np.ndarray, strides: np.ndarray, crowd: int, updates: int = 0
    ) -> Excerpts:
        """To learn from. Each stream's next window will begin `strides` steps after this one.

        `crowd` is the number of the model's open sequences, and `updates` that of the network's so far.
        """

    @abstractmethod
    def window(self, excerpts: Excerpts, device: torch.device) -> Window: ...

    @abstractmethod
    def serve(
        self, network: Any, cache: StreamCache, progress: Progress, span: Span, state: Tensor, predictions: Predictions
    ) -> tuple[Tensor, np.ndarray | None]:
        """Run new steps from `state`, and fill in this task's columns. Return the next state, and any audits."""

    def labelled_share(self, fresh: Excerpts) -> float:
        """Of these lanes' steps, those that have something to learn from. A crowd with few gives little variety."""
        return 1.0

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
