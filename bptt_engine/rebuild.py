"""Run streams again from their kept history, with today's weights.

The run takes place in a scratch cache, so it can stop between any two stretches, and readers see a stream's old state
until the new one is whole. After a crash it begins again.
"""

from collections.abc import Callable, Iterator

import msgspec
import numpy as np

from bptt_engine import revisions
from bptt_engine.advance import Advance
from bptt_engine.events import spans, starts
from bptt_engine.scoring.scorer import Scorer
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.history import Runs, join_runs
from bptt_engine.state.layout import Progress
from bptt_engine.state.report import Report
from bptt_engine.timeline.aggregation import PlacedRows
from bptt_engine.timeline.feed import Feed
from bptt_engine.training.loop import TrainingLoop
from bptt_engine.training.model import Model

STREAMS_AT_ONCE = 64
FEW_FILLED, REPLAY_FOR_FEW = 0.25, 2
"""Windows that gained values in less than this share of their steps were mostly learned, and earn just this replay."""


class _Relearning:
    """Pass over the windows before the revised steps, learn those that have them, and keep later ones for replay."""

    def __init__(
        self, model: Model, training: TrainingLoop, resume: np.ndarray, first: np.ndarray, stop: np.ndarray
    ) -> None:
        """Each has a step for each stream of the scratch cache. From `resume` to `first`, windows only lead up."""
        self._model, self._training = model, training
        self._resume, self._first, self._stop = resume, first, stop
        self.most_replay = np.inf

    def due_at(self, cache: StreamCache, streams: np.ndarray) -> np.ndarray:
        waiting = cache.learned.view.until[streams] < self._resume[streams]
        room = cache.position.view.steps[streams] + cache.layout.ring_steps // 2  # Steps are scored from the ring.
        return np.where(waiting, np.minimum(self._resume[streams], room), self._training.due_at(cache, streams))

    def learn(self, cache: StreamCache, streams: np.ndarray, due: np.ndarray, closing: np.ndarray) -> Iterator[None]:
        training, until = self._training, cache.learned.view.until
        passing = (until[streams] < self._resume[streams]) | (not self._model.spec.learning)
        training.skip(cache, streams[passing & due])
        for batch, stops in training.batches(cache, streams, due & ~passing, closing & ~passing):
            revised = (stops > self._first[batch]) & (until[batch] < self._stop[batch])
            for chosen, update in ((revised, True), (~revised, False)):
                if chosen.any():
                    training.take_windows(
                        cache, batch[chosen], stops[chosen], update=update, most_replay=self.most_replay
                    )
            yield


class Rebuild:
    """The rebuild of a few streams whose `revisions` are marked. They must get no events until it is done."""

    first_rescored: np.ndarray
    """For each stream, the step from which its scores are renewed."""

    def __init__(
        self, model: Model, cache: StreamCache, progress: Progress, training: TrainingLoop, slots: np.ndarray
    ) -> None:
        self.slots, self._model, self._cache = slots, model, cache
        streams = cache.fetch(slots)
        position, revised = cache.position.view, cache.revisions.view
        self._stop = position.steps[streams]
        self._sequence_start = position.sequence_start[streams]
        self._next = revisions.first_steps(cache, streams)
        self._first_revised = np.maximum(revised.first[streams], self._next)
        self.first_rescored = np.where(revised.keeps_scores[streams], self._stop, self._first_revised)
        self._resume = self._resume_steps(streams)
        training.forget(slots, after=self._resume)

        self._scratch = cache.scratch()
        self._places = self._scratch.fetch(slots)
        self._scratch.position.edit(self._places).clock[self._places] = position.clock[streams]
        self._scratch.start_sequences(self._places, self._next)
        self._scored: list[Runs] = []
        # These steps were counted when they first came, so what scoring them adds to any count is thrown away.
        counts = msgspec.structs.replace(progress)
        scorer = Scorer(model, self._scratch, counts, Report(), lambda _, runs: self._scored.append(runs))
        first_changed = self._first_revised - cache.layout.lookahead
        self._relearning = _Relearning(model, training, self._resume, first_changed, revised.stop[streams])
        self._advance = Advance(model, self._scratch, counts, scorer, self._relearning)

    @property
    def _steps_borne_on(self) -> int:
        """Before a revised step: those that forecast it, and those that a late label's gradient has to reach."""
        spec = self._model.spec
        reaches_back = spec.outcomes and spec.training.method == "truncated"
        return self._cache.layout.lookahead + (spec.training.longest_pass - 1 if reaches_back else 0)

    def _resume_steps(self, streams: np.ndarray) -> np.ndarray:
        """Where training takes up again: the edge of the first window that a revised value can bear on."""
        cache, window = self._cache, self._model.method.window_steps
        until = cache.learned.view.until[streams]
        reach = self._first_revised - self._steps_borne_on
        edge = until - np.maximum(-((reach - until) // window), 0) * window
        start = self._sequence_start
        edge = np.where(self._first_revised >= start, np.maximum(edge, start), self._earlier_edges(edge))
        return np.maximum(edge, self._next)

    def _earlier_edges(self, edges: np.ndarray) -> np.ndarray:
        """The same for revised steps in sequences that are over, whose windows were counted from their openings."""
        edges, window = edges.copy(), self._model.method.window_steps
        for index in np.flatnonzero(self._first_revised < self._sequence_start):
            one = np.s_[index : index + 1]
            found = self._cache.history.read(
                self.slots[one], self._next[one], (self._first_revised + 1 - self._next)[one]
            )
            opening = self._next[index] + np.flatnonzero(found.opens).max(initial=0)
            reach = max(self._first_revised[index] - self._steps_borne_on, opening)
            edges[index] = reach - (reach - opening) % window
        return edges

    @property
    def done(self) -> bool:
        return bool((self._next == self._stop).all())

    def go_on(self, most_steps: int, keep: Callable[[np.ndarray, Runs], None]) -> int:
        """Run about so many steps, and return how many. `keep` is given the renewed ones, with their streams."""
        share = max(self._model.spec.training.window_steps, most_steps // len(self.slots))
        limits = np.where(self._next < self._resume, self._resume, self._stop)
        counts = np.minimum(limits - self._next, share)
        self._run_stretch(counts)
        self._next = self._next + counts
        if self.done:
            self._feed(
                np.zeros_like(counts),
                self._sequence_start == self._stop,
                counts[:0],
                np.zeros((0, self._cache.layout.width)),
            )
        streams = self._cache.fetch(self.slots)
        self._cache.position.edit(streams)  # An export writes the history of those streams alone.
        if self._scored:
            self._renew_history(keep)
        if self.done:
            self._cache.adopt(streams, self._scratch, self._places)
            self._cache.revisions.edit(streams).stop[streams] = 0
        return int(counts.sum())

    def _run_stretch(self, counts: np.ndarray) -> None:
        """A feed can end each sequence once, so the stretch goes in as many parts as a stream has sequences in it."""
        stored, opens = self._cache.history.read(self.slots, self._next, counts)
        steps, owners = spans(self._next, counts), np.repeat(np.arange(len(counts)), counts)
        opens |= steps == self._sequence_start[owners]  # Format 1 marked no openings, but knew this one.
        opened = np.append(0, np.cumsum(opens))
        before = opened[starts(counts)]
        parts, last_parts = opened[1:] - before[owners], opened[np.cumsum(counts)] - before
        has_row = (stored["score"] > 0) | ~np.isnan(stored["actual"]).all(axis=1)
        filled = np.count_nonzero(np.isnan(stored["surprise"]) & ~np.isnan(stored["actual"]).all(axis=1) & ~opens)
        has_few = self._cache.layout.lanes and 0 < filled < FEW_FILLED * len(steps)
        self._relearning.most_replay = REPLAY_FOR_FEW if has_few and not self._model.spec.outcomes else np.inf
        for part in range(last_parts.max() + 1):
            rows = np.flatnonzero(has_row & (parts == part))
            row_counts = np.bincount(owners[rows], minlength=len(counts))
            self._feed(row_counts, part < last_parts, steps[rows], stored["actual"][rows])

    def _feed(self, counts: np.ndarray, ends: np.ndarray, steps: np.ndarray, values: np.ndarray) -> None:
        rows = PlacedRows(counts, ends, steps, np.ascontiguousarray(values))
        self._advance.through(Feed(self._model.spec, self._scratch, self._places, rows, adds_ends=False))

    def _renew_history(self, keep: Callable[[np.ndarray, Runs], None]) -> None:
        scored = join_runs(self._scored)
        self._scored.clear()
        places = self._scratch.fetch(scored.slots)
        skipped = np.clip(self.first_rescored[places] - scored.first, 0, scored.counts)
        order = np.argsort(places, kind="stable")
        if not len(order := order[skipped[order] < scored.counts[order]]):
            return
        slots, first, counts = scored.slots[order], (scored.first + skipped)[order], (scored.counts - skipped)[order]
        steps = scored.steps.take(spans((starts(scored.counts) + skipped)[order], counts))
        # Reported errors stay honest only if a step keeps what was expected of it at the time.
        issued = self._cache.history.read(slots, first, counts).steps["expected"]
        steps["expected"] = np.where(np.isnan(issued), steps["expected"], issued)
        keep(self._cache.fetch(slots), Runs(slots, first, counts, steps))
