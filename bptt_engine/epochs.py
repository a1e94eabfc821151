"""Learn finished sequences again from their histories, shuffled. Nothing of their streams is changed.

Errors on a sequence that is being learned would flatter the model. So some sequences are left out of most passes,
and the model's figures are taken from those before they join the rest.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from bptt_engine.advance import MOST_STEPS_AT_ONCE, Learning, Rerun
from bptt_engine.events import spans, starts
from bptt_engine.scoring.checker import Checker
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import Layout, Progress
from bptt_engine.timeline.aggregation import PlacedRows
from bptt_engine.training.loop import TrainingLoop
from bptt_engine.training.model import Model

ONE_TESTED_IN, MOST_TESTED = 8, 1024
LEAST_TESTED_LABELS, COUNTED_STEPS = 24, 64
"""A column's figures come from a test that has so many labels, within the last so many steps of its sequences."""
LAST_PASSES_SHARE = 0.25
"""The tested sequences take part in these."""
MOST_REPLAY = 2.0
"""Epochs are replay already. More of it overfits."""
SHORT_WINDOWS_SHARE, LEAST_LANES, LONGEST_WINDOW = 0.5, 4, 512
"""Short windows learn fastest. After this share of the passes, a batch's lanes are traded for longer ones."""
AVERAGED_SHARE = 0.4
"""The data stays the same, so the weights are averaged over about this share of the batches so far."""


class _Repeating:
    """Windows are learned as new ones are, but their steps are not counted again."""

    def __init__(self, training: TrainingLoop) -> None:
        self._training = training

    def due_at(self, cache: StreamCache, streams: np.ndarray) -> np.ndarray:
        return self._training.due_at(cache, streams)

    def learn(self, cache: StreamCache, streams: np.ndarray, due: np.ndarray, closing: np.ndarray) -> Iterator[None]:
        for batch, stops in self._training.batches(cache, streams, due, closing):
            self._training.take_windows(cache, batch, stops, most_replay=MOST_REPLAY, repeated=True)
            yield


class _Testing(_Repeating):
    def learn(self, cache: StreamCache, streams: np.ndarray, due: np.ndarray, closing: np.ndarray) -> Iterator[None]:
        self._training.skip(cache, streams[due])
        yield


class Epochs:
    """Further passes over these streams' last sequences. A crash repeats or skips only those that were under way."""

    def __init__(
        self,
        model: Model,
        cache: StreamCache,
        progress: Progress,
        training: TrainingLoop,
        checker: Checker,
        slots: np.ndarray,
        passes: int,
    ) -> None:
        self._model, self._progress, self._checker = model, progress, checker
        self.deleted = slots[:0]
        lengths = _last_sequences(cache, slots)[1]
        windows = float(np.ceil(lengths / model.method.window_steps).sum())
        lanes = min(model.spec.training.batch_size, cache.streams_at_once, len(slots))
        self._batches_a_sequence = windows / max(1, len(slots) * lanes)
        self._later_windows, self._streams_at_once = _longer_windows(model.spec, lengths), cache.streams_at_once
        with _training_with(model, self._later_windows):  # The lanes need room for those.
            self._learning = _Lanes(model, cache, progress, _Repeating(training), checker=None)
            self._testing = _Lanes(model, cache, progress, _Testing(training), checker)

        self._shuffled = lru_cache(maxsize=1)(self._shuffle)
        last_passes = int(LAST_PASSES_SHARE * passes)
        count = min(len(slots) // ONE_TESTED_IN, MOST_TESTED) if last_passes and not cache.layout.lanes else 0
        slots = np.random.default_rng(model.spec.seed).permutation(slots)
        tested, untested = np.split(slots, [count])
        self._tested_columns = _count_labels(cache, tested) * model.spec.shards >= LEAST_TESTED_LABELS
        self._passes, self._test_pass = [slots] * passes, None
        if self._tested_columns.any():
            self._test_pass = passes - last_passes
            self._passes = [untested] * self._test_pass + [tested] + [slots] * last_passes
        self._firsts = starts(np.array([*map(len, self._passes), 0]))
        self._started = progress.repeated_sequences
        if self._test_pass and not self.done:
            training.forget(tested, after=np.zeros_like(tested))

    @property
    def done(self) -> bool:
        return self._progress.repeated_sequences >= self._firsts[-1] or not self._model.spec.learning

    def go_on(self) -> int:
        """Take a window of each sequence that is under way. Those that end make room, so that phases are mixed."""
        model, finished = self._model, self._progress.repeated_sequences
        windows = self._later_windows if finished >= SHORT_WINDOWS_SHARE * self._firsts[-1] else {}
        batches = max(1, finished * self._batches_a_sequence)
        with _training_with(model, windows), model.averaging(1 / (AVERAGED_SHARE * batches)):
            self._start_sequences()
            steps = sum(lanes.go_on() for lanes in (self._learning, self._testing) if len(lanes.slots))
        self._progress.repeated_sequences = self._started - len(self._learning.slots) - len(self._testing.slots)
        return steps

    def _start_sequences(self) -> None:
        if self._started == self._firsts[-1]:
            return
        number = int(np.searchsorted(self._firsts, self._started, side="right")) - 1
        is_test, place = number == self._test_pass, self._started - self._firsts[number]
        lanes, others = (self._testing, self._learning) if is_test else (self._learning, self._testing)
        if len(others.slots):
            return
        if is_test and not place:
            self._checker.begin_test(self._tested_columns)
        room = min(self._model.spec.training.batch_size, self._streams_at_once) - len(lanes.slots)
        slots = self._shuffled(number)[place : place + max(room, 0)]
        slots = slots[np.cumsum(np.isin(slots, lanes.slots)) == 0]  # One may still be under way from the pass before.
        lanes.start(slots[~np.isin(slots, self.deleted)])
        self._started += len(slots)

    def _shuffle(self, number: int) -> np.ndarray:
        return np.random.default_rng([self._model.spec.seed, number]).permutation(self._passes[number])


class _Lanes:
    """The sequences that are under way, in a scratch cache."""

    def __init__(
        self, model: Model, cache: StreamCache, progress: Progress, learning: Learning, checker: Checker | None
    ) -> None:
        self._model, self._cache = model, cache
        self._rerun = Rerun(model, cache, progress, learning, checker=checker, layout=Layout(model.spec))
        self.slots, self._stops = np.zeros((2, 0), np.int64)

    def start(self, slots: np.ndarray) -> None:
        streams = self._cache.fetch(slots)
        oldest, stops = self._cache.oldest_steps(streams), self._cache.position.view.steps[streams]
        self._rerun.start(slots, self._cache.history.search_back(slots, oldest, stops, lambda found: found.opens))
        self.slots = np.append(self.slots, slots)
        self._stops = np.append(self._stops, stops)

    def go_on(self) -> int:
        scratch = self._rerun.scratch
        places = scratch.fetch(self.slots)
        first = scratch.position.view.steps[places]
        counts = np.minimum(self._stops - first, min(self._model.method.window_steps, MOST_STEPS_AT_ONCE))
        values = self._cache.history.read(self.slots, first, counts).steps["actual"]
        ends = first + counts == self._stops
        rows = PlacedRows(counts, ends.copy(), spans(first, counts), np.ascontiguousarray(values))
        self._rerun.through(places, rows)
        scratch.release(places[ends])
        self.slots, self._stops = self.slots[~ends], self._stops[~ends]
        return int(counts.sum())


def _last_sequences(cache: StreamCache, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their stops and lengths, by the clocks alone: the cache may have no room for so many streams."""
    clocks = cache.clocks(slots)
    return clocks["next_step"], np.minimum(clocks["next_step"] - clocks["sequence_start"], cache.layout.kept_steps)


@contextmanager
def _training_with(model: Model, settings: dict[str, int | None]) -> Iterator[None]:
    usual = model.spec
    model.revise(usual.model_copy(update={"training": usual.training.model_copy(update=settings)}))
    try:
        yield
    finally:
        model.revise(usual)


def _longer_windows(spec: ModelSpec, lengths: np.ndarray) -> dict[str, int | None]:
    """Training settings that put the steps of a batch into fewer lanes, for sequences of these lengths.

    A truncated gradient does not see what a change does to later windows' states. Pass after pass, those drift, and
    outcomes swing with them. Targets mostly follow from the last few steps, and gain more from many updates.
    """
    training = spec.training
    lanes, windows = min(training.batch_size, len(lengths)), math.ceil(lengths.max(initial=0) / training.window_steps)
    times = min(windows, lanes // LEAST_LANES, LONGEST_WINDOW // training.window_steps)
    if spec.targets or training.method != "truncated" or times * training.window_steps <= training.longest_pass:
        return {}
    longer = {"window_steps": times * training.window_steps, "batch_size": lanes // times}
    return longer | {"backprop_steps": None, "replay": 0}


def _count_labels(cache: StreamCache, slots: np.ndarray) -> np.ndarray:
    """For each predicted column, its values near the ends of these streams' last sequences."""
    stops, lengths = _last_sequences(cache, slots)
    counts = np.minimum(lengths, COUNTED_STEPS)
    values = cache.history.read(slots, stops - counts, counts).steps["actual"]
    return np.count_nonzero(~np.isnan(values[:, cache.layout.predicted]), axis=0)
