"""Lay a stream's kept steps out anew, after its clock was renumbered, turned back or given a longer interval."""

from typing import NamedTuple

import numpy as np

from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.history import Runs, encode
from bptt_engine.state.layout import COURSE
from bptt_engine.timeline import grid
from bptt_engine.timeline.aggregation import blank_step
from bptt_engine.timeline.clock import Clock
from bptt_engine.timeline.placement import PLAN


class Rows(NamedTuple):
    """Of one stream."""

    steps: np.ndarray
    times: np.ndarray
    values: np.ndarray

    def where(self, chosen: np.ndarray) -> "Rows":
        return Rows(*(field[chosen] for field in self))

    @staticmethod
    def join(*parts: "Rows") -> "Rows":
        return Rows(*map(np.concatenate, zip(*parts, strict=True)))


class Move(NamedTuple):
    """What becomes of a stream's rows. Steps are those of its clock as it now is."""

    rows: Rows
    """To be fed, in order."""
    old: Rows
    """From before the kept history, in order."""
    ahead: Rows
    kept: Runs | None
    """The history, if it was laid out anew. All that follows from it is then to be renewed."""
    added_steps: int
    """Those that were put in front of it."""


class Mover:
    def __init__(self, spec: ModelSpec, cache: StreamCache, stream: int, before: Clock) -> None:
        """`before` is the clock by which the history was laid out."""
        self._spec, self._cache, self._stream, self._before = spec, cache, stream, before
        self._clock = cache.position.view.clock[stream].copy()
        self._one = np.array([stream])
        self._has_grid = bool(before["unit"])
        self.changes_grid = self._has_grid and any(before[name] != self._clock[name] for name in ("unit", "size"))
        self.renumbers = self.changes_grid or (self._has_grid and before["shift"] != self._clock["shift"])

    def move(self, rows: Rows) -> Move:
        """`rows` are those that waited ahead, and then the new ones."""
        position, stream, stop = self._cache.position.view, self._stream, self._clock["next_step"]
        plans, rows = rows.where(rows.steps == PLAN), rows.where(rows.steps != PLAN)
        rows = rows._replace(steps=grid.steps_at(self._spec, self._clock, rows.times))
        rows = Rows.join(self._move_open_step(), rows)
        keepable = rows.steps[rows.steps >= max(0, position.steps[stream] - self._cache.layout.kept_steps)]
        reaches_back = (keepable < position.kept_from[stream]).any()

        kept, added = None, 0
        if self.renumbers or reaches_back or position.steps[stream] > stop:
            cut, kept, added = self._move_history(rows.steps)
            rows = Rows.join(cut, rows)
        rows = rows.where(np.argsort(rows.steps, kind="stable"))
        is_old, is_ahead = rows.steps < self._cache.oldest_steps(self._one)[0], rows.steps >= stop
        fed = Rows.join(plans, rows.where(~is_old & ~is_ahead))
        return Move(fed, rows.where(is_old), rows.where(is_ahead & self._wait(rows.steps)), kept, added)

    def _wait(self, steps: np.ndarray) -> np.ndarray:
        """Which of the steps ahead the clock waits for. It has given up the others."""
        course, indexes = np.array([self._clock]).view(COURSE)[0], steps - self._clock["shift"]
        return (course["ahead_first"] <= indexes) & (indexes <= course["ahead_last"])

    def _renumbered(self, steps: np.ndarray) -> np.ndarray:
        if self.changes_grid:
            return grid.steps_at(self._spec, self._clock, grid.step_times(self._spec, self._before, steps))
        return steps + (self._clock["shift"] - self._before["shift"]) * self._has_grid

    def _as_rows(self, steps: np.ndarray, values: np.ndarray) -> Rows:
        return Rows(steps, grid.step_times(self._spec, self._clock, steps), values)

    def _move_open_step(self) -> Rows:
        """Return it as a row if it now lies ahead."""
        open_step, one = self._cache.open_step.edit(self._one), self._one
        if open_step.stop[one]:
            open_step.stop[one] = self._renumbered(open_step.stop[one] - 1) + 1
        if open_step.stop[one] <= self._clock["next_step"]:
            return self._as_rows(one[:0], np.zeros((0, self._cache.layout.width)))
        row = self._as_rows(open_step.stop[one] - 1, open_step.values[one])
        open_step.stop[one] = 0
        return row

    def _move_history(self, row_steps: np.ndarray) -> tuple[Rows, Runs, int]:
        """Return the steps that now lie ahead, those that stay, and how many were put in front of these."""
        cache, one, stream = self._cache, self._one, self._stream
        position = cache.position.view
        first, stop = cache.oldest_steps(one), position.steps[one]
        stored, opens = cache.history.read(cache.slots[one], first, stop - first)
        opens |= np.arange(first[0], stop[0]) == position.sequence_start[stream]
        steps = self._renumbered(np.arange(first[0], stop[0]))
        is_known = ~np.isnan(stored["actual"])
        has_values = is_known.any(axis=1)
        exists = has_values | (stored["score"] > 0)
        is_cut = exists & (steps >= self._clock["next_step"])
        stays = np.flatnonzero(exists & ~is_cut)

        if self.changes_grid:  # Of the steps that now are one, the last with a value stands for all.
            stays, opens[:] = stays[has_values[stays]], False
            stays = stays[np.diff(steps[stays], append=-1) != 0]
        elif is_cut.any():  # What lay before them is no gap, but still to come.
            had_row = (is_known & (stored["actual"] != blank_step(self._spec, cache.layout))).any(axis=1)
            stays = stays[stays <= np.flatnonzero(had_row & ~is_cut).max(initial=-1)]
        opens[stays[:1]] = False
        has_ended = position.sequence_start[stream] == stop[0] and not is_cut.any()

        start, end = self._span(steps[stays], row_steps)
        opened = end if has_ended else steps[stays[opens[stays]]].max(initial=start)
        kept = self._as_runs(steps[stays], encode(stored[stays], opens[stays]))
        self._renumber_records(end)
        cache.lay_out(stream, kept, first=start, sequence_start=opened, stop=end)
        added = int(steps[stays[0]]) - start if len(stays) else 0
        return self._as_rows(steps[is_cut], stored["actual"][is_cut]), kept, added

    def _span(self, kept_steps: np.ndarray, row_steps: np.ndarray) -> tuple[int, int]:
        """The first and the stop of the history: it takes the kept steps, and has room for the rows before them."""
        if open_stop := self._cache.open_step.view.stop[self._stream]:
            row_steps = np.append(row_steps, open_stop - 1)
        if not len(kept_steps):
            start = int(row_steps[row_steps >= 0].min(initial=self._clock["next_step"]))
            return start, start
        end = int(kept_steps[-1]) + 1
        reachable = row_steps[row_steps >= max(0, end - self._cache.layout.kept_steps)]
        return int(reachable.min(initial=kept_steps[0])), end

    def _as_runs(self, steps: np.ndarray, stored: np.ndarray) -> Runs:
        begins = np.flatnonzero(np.diff(steps, prepend=steps[:1]) != 1)
        slots = np.full(len(begins), self._cache.slots[self._stream])
        return Runs(slots, steps[begins], np.diff(begins, append=len(steps)), stored)

    def _renumber_records(self, end: int) -> None:
        """Those that name steps, and that a rebuild reads or leaves alone. It is to reach `end`."""
        cache, one = self._cache, self._one
        revised, learned = cache.revisions.edit(one), cache.learned.edit(one)
        thresholds = cache.thresholds.edit(one)
        has_revisions = revised.stop[one] > 0
        for steps in (revised.first, revised.stop, learned.until, thresholds.first):
            steps[one] = self._renumbered(steps[one].ravel()).clip(0, end).reshape(steps[one].shape)
        revised.paid_at[one] = 0
        if self.changes_grid:
            revised.first[one], revised.stop[one], revised.keeps_scores[one] = 0, end, False
        elif not has_revisions:
            revised.first[one] = revised.stop[one] = end
