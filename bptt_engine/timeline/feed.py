"""Turn events into steps: place them on the grid, and write them into the streams' rings a stretch at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from bptt_engine.events import Events, starts
from bptt_engine.jit import inlined, kernel
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import HELD_ROWS, Layout, Position
from bptt_engine.state.plans import PlanFiles
from bptt_engine.state.vocabulary import END
from bptt_engine.timeline import grid
from bptt_engine.timeline.aggregation import (
    COUNT,
    MEAN,
    Merging,
    PlacedRows,
    aggregate,
    blank_step,
    merge,
    merge_rules,
    stamps_at,
)
from bptt_engine.timeline.moments import muted_steps
from bptt_engine.timeline.plans import Clocks, join_plans, plan_rules

GOES_ON, ENDED, GAP = range(3)
"""Why a stretch stops."""
SEQUENCE_TURNS = 8
"""Many whole sequences with outcomes go in so many turns. Together, all would be predicted before any was learned."""
LONGEST_FILLED_GAP = 4096
"""A longer gap begins a new sequence, unless the ring could bridge it."""


def longest_filled_gap(layout: Layout) -> int:
    return max(layout.ring_steps, min(layout.kept_steps, LONGEST_FILLED_GAP))


class Revised(NamedTuple):
    """One value that a late row changed."""

    stream: int
    step: int
    column: int
    was_known: bool
    """A correction, as opposed to a value for a hole."""


class _Rules(NamedTuple):
    blank: np.ndarray
    """The values of a step that has no row."""
    end_row: np.ndarray
    """Those of the step that ends a sequence; empty if that takes no step."""
    replaces: bool
    """Whether a late row takes the place of its step's values. Otherwise it is merged with them."""
    kept_steps: int
    longest_filled_gap: int
    muted_rows: np.ndarray
    """The ring lacks the values of their steps, and must go on lacking them."""


class _Unread(NamedTuple):
    """A feed's rows, and for each of its streams, its place in the cache and the rows that it has left."""

    rows: PlacedRows
    streams: np.ndarray
    first: np.ndarray
    stop: np.ndarray


LateValue = tuple[int, int, int, bool, float]
"""Its stream, row and column, whether the ring holds that step, and what it held."""


class Arrivals(NamedTuple):
    """A call's rows with their steps, before plans join them and they are merged."""

    rows: PlacedRows
    times: np.ndarray
    clocks_before: np.ndarray
    old: np.ndarray
    moves: np.ndarray
    """(streams,) both, as in `grid.Placement`."""


def cut_at_moves(spec: ModelSpec, clocks: np.ndarray, events: Events) -> Iterator[tuple[np.ndarray, Events]]:
    """Parts of the events, each with its streams' positions, in which a row or an end that moves a clock is alone.

    A move sorts the rows that come with it. Plans tell that order from the one they came in, so chunks would matter.
    """
    chosen = np.arange(len(clocks))
    while (placed := grid.place(spec, clocks.copy(), events)).moves.any():
        before = placed.rows_before_move
        counts = np.where(before > 0, before, np.minimum(events.counts, 1))
        is_done = (placed.moves == 0) | (events.counts == 0)
        part = replace(events.select(np.arange(len(chosen)), np.zeros_like(counts), counts), ends=events.ends & is_done)
        grid.place(spec, clocks, part)
        yield chosen, part
        left = np.flatnonzero(~is_done)
        chosen, clocks = chosen[left], clocks[left]
        events = events.select(left, counts[left], (events.counts - counts)[left])
    if len(chosen):
        yield chosen, events


def place_events(
    spec: ModelSpec, cache: StreamCache, streams: np.ndarray, events: Events, values: np.ndarray
) -> Arrivals:
    """Give each row its step. `values` are the events', with categories as ids."""
    if cache.layout.stores_times:
        values = np.column_stack([values, np.full(len(values), np.nan) if events.times is None else events.times])
    position = cache.position.edit(streams)
    before, clocks = position.clock.take(streams), position.clock.take(streams)
    placed = grid.place(spec, clocks, events)
    position.clock[streams] = clocks
    if len(holding := np.flatnonzero((before["held"] > 0) | (clocks["held"] > 0))) or placed.amends.any():
        values = _exchange_held(cache, streams, holding, placed, replace(events, values=values))
    else:
        values = values.take(placed.sources, axis=0)
    if spec.aggregate == "count":
        values = np.where((merge_rules(spec, cache.layout) == COUNT) & ~np.isnan(values), 1.0, values)
    rows = PlacedRows(placed.counts.copy(), events.ends.copy(), placed.steps, values)
    return Arrivals(rows, placed.times, before, placed.old, placed.moves)


def rows_to_feed(
    spec: ModelSpec, cache: StreamCache, plans: PlanFiles, streams: np.ndarray, arrivals: Arrivals
) -> tuple[PlacedRows, int]:
    """Keep the rows that are plans, and fill in those whose steps have come. Also count the plans that found none."""
    rows = stamped(spec, arrivals.rows, arrivals.times)
    if spec.future_covariates:
        slots, clocks = cache.slots[streams], Clocks(arrivals.clocks_before, cache.position.view.clock.take(streams))
        joined = join_plans(rows, arrivals.times, plans.read(slots), clocks, plan_rules(spec, cache.layout))
        plans.write(slots, joined.plans, joined.changed)
        return merge_rows(spec, cache, streams, joined.rows, joined.only_fills), joined.unmatched
    return merge_rows(spec, cache, streams, rows, np.zeros(len(rows.steps), bool)), 0


def stamped(spec: ModelSpec, rows: PlacedRows, times: np.ndarray) -> PlacedRows:
    """As `merge_rows` takes them."""
    return rows._replace(values=np.column_stack([rows.values, stamps_at(spec, times)])) if spec.aggregate else rows


def merge_rows(
    spec: ModelSpec, cache: StreamCache, streams: np.ndarray, rows: PlacedRows, only_fills: np.ndarray
) -> PlacedRows:
    if not spec.aggregate:
        return rows
    layout, position, open_step = cache.layout, cache.position.view, cache.open_step.edit(streams)
    merging = Merging(merge_rules(spec, layout), blank_step(spec, layout))
    rows, is_new, weights = aggregate(rows, only_fills, merging, streams, position.steps, open_step)
    if layout.weighed and len(new := np.flatnonzero(is_new)):
        owners = streams.repeat(rows.counts)[new]
        for own in np.split(np.arange(len(new)), np.flatnonzero(np.diff(owners)) + 1):
            stream = owners[own[0]]
            indexes = rows.steps[new[own]] - position.clock["shift"][stream]
            cache.merged_rows.write(int(cache.slots[stream]), indexes, weights[new[own]])
    return rows


def _exchange_held(
    cache: StreamCache, streams: np.ndarray, holding: np.ndarray, placed: grid.Placement, events: Events
) -> np.ndarray:
    """Store the rows that go on waiting, and return the values of those that were placed."""
    held_rows, values = cache.held_rows.edit(streams[holding]), events.values
    # Rows held from earlier calls go after the new ones, so that one index reaches both.
    every = np.concatenate([values, held_rows.values[streams[holding]].reshape(-1, values.shape[1])])
    base = np.zeros(len(streams), np.int64)
    base[holding] = len(values) + HELD_ROWS * np.arange(len(holding))

    def located(sources: np.ndarray, bases: np.ndarray) -> np.ndarray:
        return np.where(sources < 0, bases - 1 - sources, sources)

    later = np.flatnonzero(placed.amends)
    earlier = located(later - placed.amends[later], base.repeat(events.counts)[later])
    while (lacking := np.isnan(every[later]) & ~np.isnan(every[earlier])).any():  # One may be amended in turn.
        every[later] = np.where(lacking, every[earlier], every[later])

    in_use = np.arange(HELD_ROWS) < cache.position.view.clock["held"][streams[holding], None]
    held = np.where(in_use, located(placed.held_sources[holding], base[holding, None]), 0)
    held_rows.values[streams[holding]] = np.where(in_use[..., None], every[held], 0)
    return every[located(placed.sources, base.repeat(placed.counts))]


class Feed:
    """The placed rows of one call, handed out a stretch at a time."""

    def __init__(
        self, spec: ModelSpec, cache: StreamCache, streams: np.ndarray, rows: PlacedRows, *, adds_ends: bool = True
    ) -> None:
        """Without `adds_ends`, the rows already have the steps that the ends of sequences take."""
        layout = cache.layout
        self.streams = streams
        self.revised: list[Revised] = []
        self._spec, self._cache, self._rows = spec, cache, rows
        self._unread = _Unread(rows, streams, starts(rows.counts), np.cumsum(rows.counts))
        end_row = np.full(layout.width if adds_ends and spec.ends_take_a_step else 0, np.nan)
        if len(end_row):
            end_row[layout.categorical_targets] = END
        muted = np.zeros(len(rows.steps), bool)
        if cache.mutes:
            muted = muted_steps(spec, cache, streams.repeat(rows.counts), rows.steps, rows.values)
        blank, replaces = blank_step(spec, layout), spec.aggregate is None
        self._rules = _Rules(blank, end_row, replaces, layout.kept_steps, longest_filled_gap(layout), muted)
        self._streams_a_turn, batch_size = len(streams), spec.training.batch_size
        if spec.outcomes and spec.learning and np.count_nonzero(rows.ends) > batch_size:
            self._streams_a_turn = batch_size * math.ceil(len(streams) / (batch_size * SEQUENCE_TURNS))

    def waiting(self) -> np.ndarray:
        """The indexes, in `streams`, of those that have more to give, and whose turn it is."""
        return np.flatnonzero((self._unread.first < self._unread.stop) | self._rows.ends)[: self._streams_a_turn]

    def next_steps(self, indexes: np.ndarray) -> np.ndarray:
        return self._rows.steps[self._unread.first[indexes]]

    def fill(self, indexes: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Write new steps into the rings, up to step `limits`. Return how many, and why each stretch stops."""
        cache = self._cache
        counts, reasons, late = _fill(indexes, limits, self._unread, self._rules, cache.ring, cache.position.view)
        if late:
            self._revise(late)
        return counts, reasons

    def _revise(self, late: list[LateValue]) -> None:
        """Store the values that change a step. A row that comes again changes nothing."""
        cache, steps, replaces = self._cache, self._rows.steps, self._rules.replaces
        stored = self._stored_values([(stream, row) for stream, row, _, in_ring, _ in late if not in_ring])
        rules = merge_rules(self._spec, cache.layout).tolist()
        for (stream, row, in_ring), of_row in groupby(late, key=itemgetter(0, 1, 3)):
            step, given = int(steps[row]), self._rows.values[row]
            values = cache.ring[stream, :, step % cache.layout.ring_steps] if in_ring else stored[stream, step]
            voids_zeros = not replaces and self._voids_zeros(given, values)
            for _, _, column, _, old in of_row:
                new = given[column]
                if np.isnan(new) and not voids_zeros:
                    continue
                if not (in_ring and replaces):  # Otherwise the ring has it, and may have moved on.
                    old = values[column]
                    new = new if replaces or np.isnan(new) else self._merged(stream, row, column, rules[column], old)
                    values[column] = new
                if new != old:
                    cache.history.revise(int(cache.slots[stream]), step, column, new)
                    self.revised.append(Revised(stream, step, column, not np.isnan(old)))

    def _voids_zeros(self, row: np.ndarray, step: np.ndarray) -> bool:
        """Whether a late row is the first of a step that summed to nothing. What it lacks is then unknown."""
        summed = self._rules.blank == 0
        if not np.isnan(row[: len(summed)][summed]).any():
            return False
        return not step[summed].any() and not grid.plan_like(self._spec, row[None])[0]

    def _merged(self, stream: int, row: int, column: int, rule: int, old: float) -> float:
        cache, weight = self._cache, float(not np.isnan(old))
        new, stamp = self._rows.values[row, column], self._rows.values[row, -1]
        if column not in cache.layout.weighed and rule == MEAN and weight:
            return old  # A future covariate beside sums, which was known for the whole step.
        age = cache.position.view.steps[stream] - self._rows.steps[row]
        if column not in cache.layout.weighed or age > cache.layout.weighed_steps:
            return merge(rule, old, weight, new, stamp)[0]
        slot, index = int(cache.slots[stream]), int(self._rows.steps[row] - cache.position.view.clock["shift"][stream])
        if weight:
            weight = max(weight, float(cache.merged_rows.read_one(slot, column, index)))
        value, weight = merge(rule, old, weight, new, stamp)
        cache.merged_rows.write_one(slot, column, index, weight)
        return value

    def _stored_values(self, rows: list[tuple[int, int]]) -> dict[tuple[int, int], np.ndarray]:
        """By stream and step, the values that the history has for the steps of these streams' rows."""
        places = list(dict.fromkeys((stream, int(self._rows.steps[row])) for stream, row in rows))
        if not places:
            return {}
        streams, steps = np.array(places).T
        # Neighbouring steps are read as one run.
        begins = np.flatnonzero(np.append(True, (np.diff(streams) != 0) | (np.diff(steps) != 1)))
        counts = np.diff(begins, append=len(places))
        found = self._cache.history.read(self._cache.slots[streams[begins]], steps[begins], counts)
        return dict(zip(places, found.steps["actual"], strict=True))


@inlined
def _write_step(ring: np.ndarray, stream: int, step: int, values: np.ndarray) -> None:
    for column in range(len(values)):
        ring[stream, column, step & (ring.shape[2] - 1)] = values[column]


@kernel
def _fill(
    indexes: np.ndarray, limits: np.ndarray, unread: _Unread, rules: _Rules, ring: np.ndarray, position: Position
) -> tuple[np.ndarray, np.ndarray, list[LateValue]]:
    rows = unread.rows
    width, size = ring.shape[1:]
    steps, values, blank = rows.steps, rows.values, rules.blank
    counts, reasons = np.zeros(len(indexes), np.int64), np.zeros(len(indexes), np.int64)
    late = [(0, 0, 0, False, 0.0) for _ in range(0)]
    for at, index in enumerate(indexes):
        stream, row, stop = unread.streams[index], unread.first[index], unread.stop[index]
        first = step = position.steps[stream]
        earlier_late = len(late)
        while row < stop:
            target = steps[row]
            if target < step:
                if step > first:
                    break  # The steps before a late row are scored without it, however the rows were chunked.
                if target >= max(position.kept_from[stream], step - rules.kept_steps):
                    in_ring = target >= max(position.sequence_start[stream], step - size) and not rules.muted_rows[row]
                    for column in range(width):
                        new, old = values[row, column], ring[stream, column, target & (size - 1)]
                        if np.isnan(new):
                            may_change = blank[column] == 0 and (not in_ring or old == 0)
                        else:
                            may_change = not in_ring or new != old or not rules.replaces
                        if may_change:
                            late.append((stream, row, column, in_ring, old))
                            if in_ring and rules.replaces:
                                ring[stream, column, target & (size - 1)] = new
                row += 1
            elif len(late) > earlier_late and not rules.replaces:
                break  # They are merged before the ring moves on.
            elif target - step > rules.longest_filled_gap:
                reasons[at] = GAP
                break
            elif step >= limits[at]:
                break
            else:
                for column in range(width):
                    ring[stream, column, step & (size - 1)] = values[row, column] if target == step else blank[column]
                row += target == step
                step += 1
        if row == stop and rows.ends[index] and (rules.replaces or len(late) == earlier_late):
            needs_step = len(rules.end_row) > 0 and step > position.sequence_start[stream]
            if not needs_step or step < limits[at]:
                if needs_step:
                    _write_step(ring, stream, step, rules.end_row)
                    step += 1
                reasons[at] = ENDED
                rows.ends[index] = False
        unread.first[index] = row
        counts[at] = step - first
    return counts, reasons, late
