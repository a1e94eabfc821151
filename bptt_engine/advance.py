"""Take streams through a feed: score each step with the weights as they are, and learn the windows that fall due."""

from collections.abc import Callable, Iterator
from typing import Protocol

import msgspec
import numpy as np

from bptt_engine.network.threads import beside
from bptt_engine.scoring.checker import Checker
from bptt_engine.scoring.judge import Listener
from bptt_engine.scoring.scorer import Scorer
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import Layout, Progress
from bptt_engine.state.pages import Runs
from bptt_engine.state.report import Report
from bptt_engine.timeline.aggregation import PlacedRows
from bptt_engine.timeline.feed import GAP, GOES_ON, Feed
from bptt_engine.training.model import Model

MOST_STEPS_AT_ONCE = 1024
CROWD_STREAMS = 32
"""From this many, streams run on past a due update, by less than a window, so that more is scored beside it."""
THREAD_STEPS = 2048
"""Steps from which scoring them is worth a thread beside the learning. Results are the same either way."""


class Learning(Protocol):
    def due_at(self, cache: StreamCache, streams: np.ndarray) -> np.ndarray: ...

    def learn(
        self, cache: StreamCache, streams: np.ndarray, due: np.ndarray, closing: np.ndarray
    ) -> Iterator[None]: ...


class Advance:
    def __init__(
        self, model: Model, cache: StreamCache, progress: Progress, scorer: Scorer, learning: Learning
    ) -> None:
        self._model, self._cache, self._progress = model, cache, progress
        self._scorer, self._learning = scorer, learning

    def pausing(self, feed: Feed) -> Iterator[None]:
        """One row can stand for thousands of steps, or make thousands of windows due, so this pauses between them."""
        cache = self._cache
        while len(waiting := feed.waiting()):
            streams, steps = feed.streams[waiting], cache.position.view.steps
            due_at = self._learning.due_at(cache, streams)
            overshoot = self._model.spec.training.window_steps - 1 if len(streams) >= CROWD_STREAMS else 0
            counts, reasons = feed.fill(waiting, np.minimum(due_at + overshoot, steps[streams] + MOST_STEPS_AT_ONCE))
            closing = reasons != GOES_ON
            yield from self._score_and_learn(streams, counts, steps[streams] + counts >= due_at, closing)
            if closing.any():
                self._scorer.judge.end_sequences(streams[closing])
                starts = steps[streams]
                starts[reasons == GAP] = feed.next_steps(waiting[reasons == GAP])
                self._progress.open_sequences -= cache.count_open(streams[closing])
                cache.start_sequences(streams[closing], starts[closing])
            yield

    def _score_and_learn(
        self, streams: np.ndarray, counts: np.ndarray, due: np.ndarray, closing: np.ndarray
    ) -> Iterator[None]:
        cache, model = self._cache, self._model
        score = self._scorer.claim(streams[counts > 0], counts[counts > 0])
        if not (due | closing).any():
            score()
            return
        if model.can_serve_while_learning and counts.sum() >= THREAD_STEPS:
            with model.steady_averages(), beside(score):
                yield from self._learning.learn(cache, streams, due, closing)
        else:
            score()
            yield from self._learning.learn(cache, streams, due, closing)
        for task, _ in model.branches:
            task.review(cache, streams[due | closing])


class Rerun:
    """Streams in a scratch cache. Their steps are not new, so what scoring adds to any count is thrown away."""

    def __init__(
        self,
        model: Model,
        cache: StreamCache,
        progress: Progress,
        learning: Learning,
        *,
        keep: Callable[[np.ndarray, Runs], None] = lambda streams, runs: None,
        checker: Checker | None = None,
        listener: Listener | None = None,
        layout: Layout | None = None,
    ) -> None:
        self._model, self._cache, self.scratch = model, cache, cache.scratch(layout or cache.layout)
        uncounted = msgspec.structs.replace(progress)
        scorer = Scorer(model, self.scratch, uncounted, Report(), keep=keep, checker=checker, listener=listener)
        self.judge = scorer.judge
        self._advance = Advance(model, self.scratch, uncounted, scorer, learning)

    def start(self, slots: np.ndarray, first_steps: np.ndarray) -> np.ndarray:
        """Begin these streams' sequences, on their own clocks. Return their places in the scratch cache."""
        places = self.scratch.fetch(slots)
        self.scratch.position.edit(places).clock[places] = self._cache.clocks(slots)
        self.scratch.start_sequences(places, first_steps)
        return places

    def pausing(self, places: np.ndarray, rows: PlacedRows) -> Iterator[None]:
        """The rows already have the steps that the ends of sequences take."""
        return self._advance.pausing(Feed(self._model.spec, self.scratch, places, rows, adds_ends=False))

    def through(self, places: np.ndarray, rows: PlacedRows) -> None:
        for _ in self.pausing(places, rows):
            pass
