"""Run streams again from their kept history, with today's weights.

The run takes place in a scratch cache, so it can stop between any two stretches, and readers see a stream's old state
until the new one is whole. After a crash it begins again.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bptt_engine import revisions
from bptt_engine.advance import Rerun
from bptt_engine.events import spans, starts
from bptt_engine.scoring import handover
from bptt_engine.scoring.alarms import Turns
from bptt_engine.scoring.checker import Checker
from bptt_engine.scoring.judge import Listener
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import Progress, Thresholds
from bptt_engine.state.pages import Runs, join_runs
from bptt_engine.state.thresholds import thresholds_at
from bptt_engine.state.watching import OPEN
from bptt_engine.timeline.aggregation import PlacedRows
from bptt_engine.timeline.feed import longest_filled_gap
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


def _revise_gaps_before(cache: StreamCache, streams: np.ndarray) -> None:
    """Late rows may have cut a gap that was too long to fill. What is left of it then sums to nothing, too."""
    first = cache.revisions.view.first[streams]
    too_far = first - longest_filled_gap(cache.layout) - 2
    oldest = np.minimum(np.maximum(too_far, cache.oldest_steps(streams)), first)
    scored = cache.history.search_back(cache.slots[streams], oldest, first, lambda found: found.steps["score"] > 0)
    cache.revisions.edit(streams).first[streams] = np.where(scored > too_far, np.minimum(scored + 1, first), first)


class Rebuild:
    """The rebuild of a few streams whose `revisions` are marked. They must get no events until it is done."""

    first_rescored: np.ndarray
    """For each stream, the step from which its scores are renewed."""

    def __init__(
        self,
        model: Model,
        cache: StreamCache,
        progress: Progress,
        training: TrainingLoop,
        checker: Checker,
        slots: np.ndarray,
    ) -> None:
        self.slots, self._model, self._cache, self._checker = slots, model, cache, checker
        streams = cache.fetch(slots)
        position, revised = cache.position.view, cache.revisions.view
        self._stop = position.steps[streams]
        self._sequence_start = position.sequence_start[streams]
        if model.spec.aggregate in ("sum", "count"):
            _revise_gaps_before(cache, streams)
        self._next = revisions.first_steps(cache, streams)
        self._first_revised = np.maximum(revised.first[streams], self._next)
        self.first_rescored = np.where(revised.keeps_scores[streams], self._stop, self._first_revised)
        self._resume = self._resume_steps(streams)
        training.forget(slots, after=self._resume)

        self._scored: list[Runs] = []
        self._turns: list[Turns] = []
        self._unchecked: list[np.ndarray] = []
        """Each is (3, labels): places in the scratch cache, steps, and positions among the columns."""
        self._leads_up = np.ones(len(slots), bool)
        first_changed = self._first_revised - cache.layout.lookahead
        self._relearning = _Relearning(model, training, self._resume, first_changed, revised.stop[streams])
        # A scratch cache's places count from zero.
        thresholds = Thresholds(*(field[streams] for field in cache.thresholds.view))
        scored_under = partial(thresholds_at, thresholds, first_threshold=progress.first_threshold)
        listener = Listener(self._turns.append, self.first_rescored, scored_under)
        self._rerun = Rerun(
            model, cache, progress, self._relearning, keep=lambda _, runs: self._scored.append(runs), listener=listener
        )
        self._scratch, self._places = self._rerun.scratch, self._rerun.start(slots, self._next)
        partly = self._next > 0
        handover.take_long_memory(cache, streams[partly], self._scratch, self._places[partly])

    def _hand_over(self) -> None:
        """Incidents go on from where the streams' lists of anomalies leave off."""
        if (due := self._leads_up & (self._next >= self.first_rescored)).any():
            self._leads_up &= ~due
            streams, places = self._cache.fetch(self.slots[due]), self._places[due]
            is_open = handover.take_incidents(self._cache, streams, self._scratch, places)
            self._rerun.judge.tell_open(places[is_open], self.first_rescored[due][is_open])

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
        edge = np.maximum(edge, self._sequence_start)
        # In a sequence that is over, windows were counted from its opening.
        over = np.flatnonzero(self._first_revised < self._sequence_start)
        opening = cache.history.search_back(
            self.slots[over], self._next[over], self._first_revised[over] + 1, lambda found: found.opens
        )
        edge[over] = opening + np.maximum(reach[over] - opening, 0) // window * window
        return np.maximum(edge, self._next)

    @property
    def done(self) -> bool:
        return bool((self._next == self._stop).all())

    def go_on(self, most_steps: int, keep: Callable[[np.ndarray, Runs], None], hear: Callable[[Turns], None]) -> int:
        """Run about so many steps, and return how many.

        `keep` is given the renewed ones, with their streams, and then `hear` the turns of their incidents.
        """
        share = max(self._model.spec.training.window_steps, most_steps // len(self.slots))
        self._hand_over()
        limits = np.where(self._leads_up, self.first_rescored, self._stop)
        limits = np.where(self._next < self._resume, np.minimum(self._resume, limits), limits)
        counts = np.minimum(limits - self._next, share)
        self._run_stretch(counts)
        self._next = self._next + counts
        self._hand_over()
        if self.done:
            has_ended, no_values = self._sequence_start == self._stop, np.zeros((0, self._cache.layout.width))
            self._rerun.through(self._places, PlacedRows(np.zeros_like(counts), has_ended, counts[:0], no_values))
        streams = self._cache.fetch(self.slots)
        self._cache.position.edit(streams)  # An export writes the history of those streams alone.
        if self._scored:
            self._renew_history(keep)
        if self.done:
            self._finish(streams)
        while self._turns:
            hear(self._turns.pop(0))
        return int(counts.sum())

    def _finish(self, streams: np.ndarray) -> None:
        self._cache.adopt(streams, self._scratch, self._places)
        self._cache.load_values(streams)  # Other steps may be muted now.
        self._cache.revisions.edit(streams).stop[streams] = 0
        is_open = (self._scratch.incidents.view.columns["state"][self._places] == OPEN).any(axis=1)
        self._rerun.judge.tell_closed(self._places[~is_open])
        if self._unchecked:
            places, steps, positions = np.concatenate(self._unchecked, axis=1)
            self._checker.check_late_labels(streams[places], steps, positions)

    def _run_stretch(self, counts: np.ndarray) -> None:
        """A feed can end each sequence once, so the stretch goes in as many parts as a stream has sequences in it."""
        stored, opens = self._cache.history.read(self.slots, self._next, counts)
        steps, owners = spans(self._next, counts), np.repeat(np.arange(len(counts)), counts)
        opens |= steps == self._sequence_start[owners]  # Format 1 marked no openings, but knew this one.
        opened = np.append(0, np.cumsum(opens))
        before = opened[starts(counts)]
        parts, last_parts = opened[1:] - before[owners], opened[np.cumsum(counts)] - before
        has_values = ~np.isnan(stored["actual"]).all(axis=1)
        has_row = (stored["score"] > 0) | has_values
        filled = np.count_nonzero(np.isnan(stored["surprise"]) & has_values & ~opens)
        has_few = self._cache.layout.lanes and 0 < filled < FEW_FILLED * len(steps)
        self._relearning.most_replay = REPLAY_FOR_FEW if has_few and not self._model.spec.outcomes else np.inf
        for part in range(last_parts.max() + 1):
            rows = np.flatnonzero(has_row & (parts == part))
            row_counts = np.bincount(owners[rows], minlength=len(counts))
            values = np.ascontiguousarray(stored["actual"][rows])
            self._rerun.through(self._places, PlacedRows(row_counts, part < last_parts, steps[rows], values))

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
        streams, runs = self._cache.fetch(slots), Runs(slots, first, counts, steps)
        keep(streams, runs)
        if self._model.spec.outcomes:
            self._note_unchecked(streams, runs, issued)

    def _note_unchecked(self, streams: np.ndarray, runs: Runs, issued: np.ndarray) -> None:
        """A model that has had no label predicts none. So its first are held against what this run expects of them."""
        layout, revised = self._cache.layout, self._cache.revisions.view
        owners, steps = streams.repeat(runs.counts), spans(runs.first, runs.counts)
        outcomes = np.s_[-len(self._model.spec.outcomes) :]
        positions = layout.predicted[outcomes]
        is_unchecked = np.isnan(issued[:, outcomes]) & ~np.isnan(runs.steps["actual"][:, positions])
        rows, columns = np.nonzero(is_unchecked & (steps < revised.stop[owners])[:, None])
        if len(rows):
            places = self._scratch.fetch(runs.slots).repeat(runs.counts)
            self._unchecked.append(np.stack([places[rows], steps[rows], positions[columns]]))
