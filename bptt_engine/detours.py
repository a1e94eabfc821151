"""Make room for rows that their streams' histories have no place for: older ones, and those after a wrong clock.

Placement has already moved the clocks. This brings the streams to where the rows can be fed as any others are.
"""

from collections.abc import Iterator

import numpy as np

from bptt_engine.advance import Rerun
from bptt_engine.events import starts
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import Progress
from bptt_engine.state.pages import Runs
from bptt_engine.state.plans import PlanFiles, Plans
from bptt_engine.timeline import grid
from bptt_engine.timeline.aggregation import PlacedRows
from bptt_engine.timeline.feed import Arrivals, merge_rows, stamped
from bptt_engine.timeline.moving import Move, Mover, Rows
from bptt_engine.timeline.stepping import ASIDE
from bptt_engine.training.loop import TrainingLoop
from bptt_engine.training.model import Model

OLD_STREAMS_AT_ONCE = 256


class Detours:
    """Those of one call."""

    def __init__(
        self, model: Model, cache: StreamCache, progress: Progress, training: TrainingLoop, ahead: PlanFiles
    ) -> None:
        self._model, self._cache, self._progress, self._training, self._ahead = model, cache, progress, training, ahead
        self.moved: dict[int, Runs] = {}
        """By stream, the histories that were laid out anew. These streams must be rebuilt before they are fed."""
        self.added_steps = 0
        self._old: dict[int, Rows] = {}

    def follow(self, streams: np.ndarray, arrivals: Arrivals) -> Arrivals:
        """Set apart the rows that are too old to keep, store those that lie ahead, and return the others."""
        rows, before = arrivals.rows, arrivals.clocks_before.copy()
        every, counts = Rows(rows.steps, arrivals.times, rows.values), rows.counts.copy()
        firsts, parts, taken = starts(rows.counts), [], 0
        detoured = np.flatnonzero(arrivals.old + arrivals.moves)
        waited = self._ahead.read(self._cache.slots[streams[detoured]])
        waited_rows = Rows(np.full(len(waited.times), ASIDE), waited.times, waited.values)
        for at, first, count in zip(detoured, starts(waited.counts), waited.counts, strict=True):
            own = every.where(np.s_[firsts[at] : firsts[at] + rows.counts[at]])
            if count:
                own = Rows.join(waited_rows.where(np.s_[first : first + count]), own)
            fed = self._follow_one(
                int(streams[at]), before[at], own, has_moved=arrivals.moves[at] > 0, had_rows_ahead=count > 0
            )
            parts += [every.where(np.s_[taken : firsts[at]]), fed]
            taken, counts[at] = firsts[at] + rows.counts[at], len(fed.steps)
        steps, times, values = Rows.join(*parts, every.where(np.s_[taken:]))
        return arrivals._replace(rows=PlacedRows(counts, rows.ends, steps, values), times=times, clocks_before=before)

    def _follow_one(self, stream: int, before: np.void, rows: Rows, *, has_moved: bool, had_rows_ahead: bool) -> Rows:
        """`before` is changed to say where the stream stands afterwards."""
        cache, spec = self._cache, self._model.spec
        clock, slots = cache.position.view.clock[stream], cache.slots[stream : stream + 1]
        if spec.ends_take_a_step or clock["first_step"] > 0:  # Its steps do not follow from their times.
            old = rows.where(rows.steps == ASIDE)
            old = old._replace(steps=grid.steps_at(spec, clock, old.times)).where(np.argsort(old.times, kind="stable"))
            move = Move(rows.where(rows.steps != ASIDE), old, ahead=rows.where(np.s_[:0]), kept=None, added_steps=0)
        else:
            was_open = cache.count_open(np.array([stream]))
            mover = Mover(spec, cache, stream, before)
            move = mover.move(rows, sorts=has_moved)
            self._progress.open_sequences += cache.count_open(np.array([stream])) - was_open
            if mover.renumbers or (move.kept is not None and not len(move.kept.steps)):
                self._training.forget(slots, after=np.zeros_like(slots))
            open_stop = cache.open_step.view.stop[stream]
            before["next_step"] = open_stop or cache.position.view.steps[stream]
            before["in_sequence"] = open_stop > 0

        if move.kept is not None:
            self.moved[stream] = move.kept
            self.added_steps += move.added_steps
        if len(move.old.steps):
            self._old[stream] = move.old
        if had_rows_ahead or len(move.ahead.steps):
            waiting = Plans(np.array([len(move.ahead.steps)]), move.ahead.times, move.ahead.values)
            self._ahead.write(slots, waiting, np.array([True]))
        return move.rows

    def learn_old_rows(self) -> Iterator[None]:
        """With a pause after each batch."""
        old = list(self._old) if self._model.spec.learning else []
        for first in range(0, len(old), OLD_STREAMS_AT_ONCE):
            yield from self._learn_old(np.array(old[first : first + OLD_STREAMS_AT_ONCE]))

    def _learn_old(self, streams: np.ndarray) -> Iterator[None]:
        """Each stream's old rows are a sequence of their own, in a scratch cache."""
        model, cache, parts = self._model, self._cache, [self._old[stream] for stream in streams.tolist()]
        counts, firsts = np.array([(len(part.steps), part.steps[0]) for part in parts]).T.copy()
        steps, times, values = Rows.join(*parts)
        rerun = Rerun(model, cache, self._progress, self._training)
        places = rerun.start(cache.slots[streams], np.zeros_like(firsts))
        rerun.scratch.position.edit(places).clock["shift"][places] -= firsts
        rows = PlacedRows(counts, np.ones(len(streams), bool), steps - firsts.repeat(counts), values)
        rows = stamped(model.spec, rows, times)
        return rerun.pausing(places, merge_rows(model.spec, rerun.scratch, places, rows, np.zeros(len(steps), bool)))
