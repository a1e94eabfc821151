"""From a block's predictions to its steps as the history keeps them, and to the turns of its incidents."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bptt_engine.events import spans, starts
from bptt_engine.models.task import Predictions, Span
from bptt_engine.scoring import anomalies
from bptt_engine.scoring.alarms import Turns
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.history import mark_openings
from bptt_engine.state.layout import MUTED_SCORE, SCORE_STEPS, USUAL_SURPRISE, Progress
from bptt_engine.state.rhythms import NO_PLACE, has_rhythm
from bptt_engine.state.watching import CALM, OPEN
from bptt_engine.timeline.clock import zone_table
from bptt_engine.timeline.moments import muted_steps, step_times
from bptt_engine.training.model import Model

_NEVER = np.iinfo(np.int64).max


class Listener(NamedTuple):
    """Whoever wants to hear of incidents."""

    hear: Callable[[Turns], None]
    from_steps: np.ndarray | None = None
    """By place in the cache. Earlier steps only lead up."""
    thresholds: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """Those that steps were first scored under, given each one's place in the cache and its number."""


class Block(NamedTuple):
    """Steps that are ready to be judged beside the learning: nothing more has to be read or hidden."""

    span: Span
    muted: np.ndarray
    """For each step of each stream in turn."""
    muted_values: np.ndarray
    rhythm_places: np.ndarray


class Judgement(NamedTuple):
    steps: np.ndarray
    """Of the type `Layout.step`."""
    heard: np.ndarray
    """Their values, but for those that are muted."""
    turns: np.ndarray


class Judge:
    def __init__(self, model: Model, cache: StreamCache, progress: Progress, listener: Listener | None) -> None:
        self._model, self._cache, self._progress, self._listener = model, cache, progress, listener
        layout = cache.layout
        self._is_category = np.isin(layout.predicted, layout.categorical)
        self._is_outcome = np.isin(layout.predicted, [*layout.categorical_outcomes, *layout.numeric_outcomes])
        stored = progress.usual_surprises or bytes(USUAL_SURPRISE.itemsize * int(self._is_category.sum()))
        self._usual_surprises = np.frombuffer(bytearray(stored), USUAL_SURPRISE)

    def prepare(self, span: Span) -> Block:
        """Take muted values out of the rings, so that the networks find them missing."""
        cache, layout = self._cache, self._cache.layout
        muted, muted_values = np.zeros(span.counts.sum(), bool), np.zeros((0, layout.width))
        if cache.mutes:
            streams, steps = span.streams.repeat(span.counts), spans(span.first, span.counts)
            values = cache.ring[streams, :, steps % layout.ring_steps]
            muted = muted_steps(self._model.spec, cache, streams, steps, values)
            muted_values = values[muted]
            cache.ring[streams[muted], : len(layout.columns), steps[muted] % layout.ring_steps] = np.nan
        places = np.full(len(span.streams), NO_PLACE)
        if layout.lanes and self._model.spec.on_grid and not layout.stores_times:
            fine = has_rhythm(cache.position.view.clock.take(span.streams), span.first + span.counts)
            if fine.any():
                places[fine] = cache.rhythms.fetch(cache.slots[span.streams[fine]])
        return Block(span, muted, muted_values, places)

    def _live_from(self, streams: np.ndarray) -> np.ndarray:
        if self._listener is None or self._listener.from_steps is None:
            return np.full(len(streams), 0 if self._listener else _NEVER)
        return self._listener.from_steps[streams]

    def _thresholds(self, span: Span) -> np.ndarray:
        if self._listener is None or self._listener.thresholds is None:
            return np.full(span.counts.sum(), self._model.spec.anomaly_threshold)
        return self._listener.thresholds(span.streams.repeat(span.counts), spans(span.first, span.counts))

    def judge(self, block: Block, predictions: Predictions, ready: bool) -> Judgement:
        cache, layout, spec, span = self._cache, self._cache.layout, self._model.spec, block.span
        position, zone = cache.position.view, zone_table(spec.timezone)
        min_changes = np.array([spec.min_change.get(layout.columns[at], 0.0) for at in layout.predicted.tolist()])
        thresholds, live_from = self._thresholds(span), self._live_from(span.streams)
        judged = anomalies.score_steps(
            anomalies.Steps(span, predictions, block.muted, thresholds, live_from, block.rhythm_places),
            anomalies.Streams(
                cache.ring, position, cache.seasons.view.periods, layout.lookback, layout.stores_times, zone
            ),
            anomalies.Columns(
                layout.predicted,
                self._is_category,
                self._is_outcome,
                min_changes,
                self._model.stats.known,
                self._usual_surprises,
            ),
            anomalies.Rules(ready, spec.learning, float(spec.accept_after_seconds)),
            anomalies.Watch(
                cache.detectors.edit(span.streams),
                cache.incidents.unmarked,
                cache.verdicts.edit(span.streams).columns,
                cache.open_cells.edit(span.streams[block.rhythm_places != NO_PLACE]).columns,
                cache.rhythms.cells,
                cache.rhythms.changed,
            ),
        )
        cache.incidents.edit(span.streams[judged.edited])
        if layout.stores_times:
            self._note_times(span, judged.actual[:, -1])
        self._progress.usual_surprises = self._usual_surprises.tobytes()
        steps = np.empty(len(judged.actual), layout.step)
        steps["actual"] = judged.actual
        steps["expected"] = predictions.expected
        steps["surprise"] = judged.surprises
        steps["score"] = judged.scores * SCORE_STEPS + 1.5
        steps["culprit"] = judged.culprits[:, None]
        if len(block.muted_values):
            steps["actual"][block.muted], steps["score"][block.muted] = block.muted_values, MUTED_SCORE
        if (opening := span.first == position.sequence_start[span.streams]).any():
            mark_openings(steps, starts(span.counts)[opening])
        return Judgement(steps, judged.actual, judged.turns)

    def _note_times(self, span: Span, times: np.ndarray) -> None:
        newest = self._cache.verdicts.unmarked.newest_time
        before = np.where(newest[span.streams] != 0, newest[span.streams], np.nan)
        newest[span.streams] = np.nan_to_num(np.fmax(before, np.fmax.reduceat(times, starts(span.counts))))

    def tell(self, span: Span, turns: np.ndarray) -> None:
        """Of a judgement's turns."""
        if len(turned := np.flatnonzero(turns)):
            streams, steps = span.streams.repeat(span.counts)[turned], spans(span.first, span.counts)[turned]
            opens = turns[turned] == anomalies.OPENED
            self._tell(streams, steps, opens, np.where(opens, steps, steps + 1 - turns[turned]))

    def end_sequences(self, streams: np.ndarray) -> None:
        """An incident ends with its sequence."""
        cache = self._cache
        states = cache.incidents.view.columns["state"][streams]
        if (ending := (states != CALM).any(axis=1)).any():
            was_open, ended = ending & (states == OPEN).any(axis=1), streams[ending]
            cache.incidents.edit(ended).columns["state"][ended] = CALM
            cache.verdicts.edit(ended).columns["in_incident"][ended] = False
            self.tell_closed(streams[was_open])

    def tell_open(self, streams: np.ndarray, steps: np.ndarray) -> None:
        """These streams' last incidents go on at these steps."""
        self._tell(streams, steps, np.ones(len(streams), bool), steps)

    def tell_closed(self, streams: np.ndarray) -> None:
        """Whatever is listed as open in these streams has ended with their newest step."""
        stops = self._cache.position.view.steps[streams]
        self._tell(streams, stops, np.zeros(len(streams), bool), stops - 1)

    def _tell(self, streams: np.ndarray, steps: np.ndarray, opens: np.ndarray, ended: np.ndarray) -> None:
        cache, told = self._cache, steps >= self._live_from(streams)
        if self._listener and told.any():
            streams, ended = streams[told], ended[told]
            values = cache.ring[streams, :, ended % cache.layout.ring_steps]
            times = step_times(self._model.spec, cache, streams, ended, values)
            self._listener.hear(Turns(cache.slots[streams], steps[told], opens[told], ended, times))
