"""Lay a stream's kept steps out anew, after its clock was renumbered, turned back or given a longer interval."""

from typing import NamedTuple

import numpy as np

from bptt_engine.events import spans
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.history import encode
from bptt_engine.state.layout import COURSE
from bptt_engine.state.pages import Runs
from bptt_engine.timeline import grid
from bptt_engine.timeline.aggregation import MEAN, STAMPS, blank_step, merge_rules, stamp_microseconds, stamps_at
from bptt_engine.timeline.clock import Clock
from bptt_engine.timeline.feed import longest_filled_gap
from bptt_engine.timeline.stepping import PLAN

MOST_SPLIT_ROWS = 2**22
"""Bounds the memory that means take while they wait ahead."""


class Rows(NamedTuple):
    """Of one stream."""

    steps: np.ndarray
    times: np.ndarray
    values: np.ndarray

    def where(self, chosen: np.ndarray | slice) -> "Rows":
        return Rows(*(field[chosen] for field in self))

    @staticmethod
    def join(*parts: "Rows") -> "Rows":
        return Rows(*map(np.concatenate, zip(*parts, strict=True)))


class _Steps(NamedTuple):
    """Those that were taken off a stream, since they lie ahead of it."""

    steps: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    """The `MERGED_ROWS` of each value."""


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
        self._changes_grid = self._has_grid and any(before[name] != self._clock[name] for name in ("unit", "size"))
        self.renumbers = self._changes_grid or (self._has_grid and before["shift"] != self._clock["shift"])

    def move(self, rows: Rows, *, sorts: bool) -> Move:
        """`rows` are those that waited ahead, and then the new ones. Unless it `sorts`, they are fed in that order."""
        position, stream, stop = self._cache.position.view, self._stream, self._clock["next_step"]
        plans, rows = rows.where(rows.steps == PLAN), rows.where(rows.steps != PLAN)
        rows = rows._replace(steps=grid.steps_at(self._spec, self._clock, rows.times))
        open_step = self._move_open_step()
        keepable = rows.steps[rows.steps >= max(0, position.steps[stream] - self._cache.layout.kept_steps)]
        reaches_back = (keepable < position.kept_from[stream]).any()

        cut, kept, added = open_step, None, 0
        if self.renumbers or reaches_back or position.steps[stream] > stop:
            cut, kept, added = self._move_history(rows.steps)
            cut = _Steps(*map(np.concatenate, zip(cut, open_step, strict=True)))
        returned, cut = self._take_back_plans(cut)
        rows = Rows.join(self._as_rows(cut), rows)
        in_order = rows.where(np.argsort(rows.steps, kind="stable"))
        rows, oldest = in_order if sorts else rows, self._cache.oldest_steps(self._one)[0]
        fed = Rows.join(returned, plans, rows.where((oldest <= rows.steps) & (rows.steps < stop)))
        is_ahead = (in_order.steps >= stop) & self._wait(in_order.steps)
        return Move(fed, in_order.where(in_order.steps < oldest), in_order.where(is_ahead), kept, added)

    def _take_back_plans(self, cut: _Steps) -> tuple[Rows, _Steps]:
        """The plans that a fast clock made into steps, and those steps without the values that only a plan gave."""
        spec, values = self._spec, cut.values.copy()
        targets, blank = len(spec.targets or []), blank_step(spec, self._cache.layout)
        has_target = (~np.isnan(values) & (values != blank))[:, :targets].any(axis=1)
        planned = np.where(np.arange(len(blank)) < targets, np.nan, values)
        is_plan = grid.plan_like(spec, planned) & (~has_target | self._wait(cut.steps))
        values[is_plan & ~has_target] = blank
        times = grid.step_times(spec, self._clock, cut.steps[is_plan])
        return Rows(np.full(len(times), PLAN), times, planned[is_plan]), cut._replace(values=values)

    def _wait(self, steps: np.ndarray) -> np.ndarray:
        """Which of the steps ahead the clock waits for. It has given up the others."""
        course, indexes = np.array([self._clock]).view(COURSE)[0], steps - self._clock["shift"]
        return (course["ahead_first"] <= indexes) & (indexes <= course["ahead_last"])

    def _renumbered(self, steps: np.ndarray) -> np.ndarray:
        if self._changes_grid:
            return grid.steps_at(self._spec, self._clock, grid.step_times(self._spec, self._before, steps))
        return steps + (self._clock["shift"] - self._before["shift"]) * self._has_grid

    def _as_rows(self, cut: _Steps) -> Rows:
        """So that weights are kept, a mean becomes as many rows as went into it, and a last value has its time."""
        spec, times = self._spec, grid.step_times(self._spec, self._clock, cut.steps)
        if not spec.aggregate:
            return Rows(cut.steps, times, cut.values)
        later = np.where(cut.weights >= STAMPS, (cut.weights - stamps_at(spec, times)[:, None]) % STAMPS, 0).max(axis=1)
        times += np.where(later > 0, later * stamp_microseconds(spec) - times % stamp_microseconds(spec), 0)
        is_mean = merge_rules(spec, self._cache.layout) == MEAN
        counts = (cut.weights * is_mean).clip(1, max(1, MOST_SPLIT_ROWS // max(1, len(cut.steps))))
        repeats = counts.max(axis=1)
        ranks = spans(np.zeros_like(repeats), repeats)[:, None]
        values = np.where(ranks < counts.repeat(repeats, axis=0), cut.values.repeat(repeats, axis=0), np.nan)
        return Rows(cut.steps.repeat(repeats), times.repeat(repeats), values)

    def _move_open_step(self) -> _Steps:
        """Take it off the stream if it now lies ahead."""
        open_step, one, width = self._cache.open_step.edit(self._one), self._one, self._cache.layout.width
        if open_step.stop[one]:
            open_step.stop[one] = self._renumbered(open_step.stop[one] - 1) + 1
        if open_step.stop[one] <= self._clock["next_step"]:
            return _Steps(one[:0], np.zeros((0, width)), np.zeros((0, width), np.int64))
        cut = _Steps(open_step.stop[one] - 1, open_step.values[one], open_step.counts[one].astype(np.int64))
        open_step.stop[one] = 0
        return cut

    def _move_history(self, row_steps: np.ndarray) -> tuple[_Steps, Runs, int]:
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

        if self._changes_grid:  # Of the steps that now are one, the last with a value stands for all.
            stays, opens[:] = stays[has_values[stays]], False
            stays = stays[np.diff(steps[stays], append=-1) != 0]
        elif is_cut.any():  # What lay before them is no gap, but still to come.
            had_row = (is_known & (stored["actual"] != blank_step(self._spec, cache.layout))).any(axis=1)
            stays = stays[stays <= np.flatnonzero(had_row & ~is_cut).max(initial=-1)]
        opens[stays[:1]] = False
        has_ended = position.sequence_start[stream] == stop[0] and not is_cut.any()

        start, end = self._span(steps[stays], row_steps)
        opened = end if has_ended else steps[stays[opens[stays]]].max(initial=start)
        kept = self._as_runs(*self._with_zeros(start, steps[stays], encode(stored[stays], opens[stays])))
        self._renumber_records(end)
        cache.lay_out(stream, kept, first=start, sequence_start=opened, stop=end)
        added = int(steps[stays[0]]) - start if len(stays) else 0
        weights = cache.merged_rows.read(int(cache.slots[stream]), steps[is_cut] - self._clock["shift"])
        return _Steps(steps[is_cut], stored["actual"][is_cut], weights), kept, added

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

    def _with_zeros(self, start: int, steps: np.ndarray, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Steps that are put in front of a history sum to nothing until they get rows, as those of any gap do."""
        layout = self._cache.layout
        count = steps[0] - start if len(steps) else 0
        if self._spec.aggregate not in ("sum", "count") or count > longest_filled_gap(layout):
            return steps, stored
        front = np.zeros(count, layout.step)
        front["actual"] = blank_step(self._spec, layout)
        return np.append(start + np.arange(count), steps), np.append(encode(front, np.zeros(count, bool)), stored)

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
        if self._changes_grid:
            revised.first[one], revised.stop[one], revised.keeps_scores[one] = 0, end, False
        elif not has_revisions:
            revised.first[one] = revised.stop[one] = end
