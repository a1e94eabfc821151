"""Turn events into steps: place them on the grid, and write them into the streams' rings a stretch at a time."""

from typing import NamedTuple

import numpy as np

from bptt_engine.events import Events, starts
from bptt_engine.jit import inlined, kernel
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.state.layout import HELD_ROWS, Position
from bptt_engine.state.plans import PlanFiles
from bptt_engine.state.vocabulary import END
from bptt_engine.timeline import grid
from bptt_engine.timeline.aggregation import COUNT, MEAN, PlacedRows, aggregate, blank_step, merge, merge_rules
from bptt_engine.timeline.plans import join_plans

GOES_ON, ENDED, GAP = range(3)
"""Why a stretch stops."""
LONGEST_FILLED_GAP = 4096
"""A longer gap begins a new sequence, unless the ring could bridge it."""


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


class _Unread(NamedTuple):
    """For each stream of a feed, its place in the cache and the rows that it has left."""

    streams: np.ndarray
    first: np.ndarray
    stop: np.ndarray


class Arrivals(NamedTuple):
    """A call's rows with their steps, before plans join them and they are merged."""

    rows: PlacedRows
    times: np.ndarray
    clocks_before: np.ndarray
    detours: np.ndarray
    """(streams,), as in `grid.Placement`."""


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
    if len(holding := np.flatnonzero((before["held"] > 0) | (clocks["held"] > 0))):
        values = _exchange_held(cache, streams, holding, placed, values)
    else:
        values = values.take(placed.sources, axis=0)
    if spec.aggregate == "count":
        values = np.where((merge_rules(spec, cache.layout) == COUNT) & ~np.isnan(values), 1.0, values)
    rows = PlacedRows(placed.counts.copy(), events.ends.copy(), placed.steps, values)
    return Arrivals(rows, placed.times, before, placed.detours)


def rows_to_feed(
    spec: ModelSpec, cache: StreamCache, plans: PlanFiles, streams: np.ndarray, arrivals: Arrivals
) -> PlacedRows:
    """Keep the rows that are plans, and fill in those whose steps have come."""
    rows, only_fills = arrivals.rows, np.zeros(len(arrivals.times), bool)
    if spec.future_covariates:
        slots, clocks = cache.slots[streams], (arrivals.clocks_before, cache.position.view.clock.take(streams))
        rows, only_fills, waiting, changed = join_plans(
            spec, cache.layout, rows, arrivals.times, plans.read(slots), clocks
        )
        plans.write(slots, waiting, changed)
    return merge_rows(spec, cache, streams, rows, only_fills)


def merge_rows(
    spec: ModelSpec, cache: StreamCache, streams: np.ndarray, rows: PlacedRows, only_fills: np.ndarray
) -> PlacedRows:
    if not spec.aggregate:
        return rows
    layout, position, open_step = cache.layout, cache.position.view, cache.open_step.edit(streams)
    rules, blank = merge_rules(spec, layout), blank_step(spec, layout)
    rows, is_new, weights = aggregate(rows, only_fills, rules, blank, streams, position.steps, open_step)
    if layout.averaged and len(new := np.flatnonzero(is_new)):
        owners = streams.repeat(rows.counts)[new]
        for own in np.split(np.arange(len(new)), np.flatnonzero(np.diff(owners)) + 1):
            stream = owners[own[0]]
            indexes = rows.steps[new[own]] - position.clock["shift"][stream]
            cache.merged_rows.write(int(cache.slots[stream]), indexes, weights[new[own]])
    return rows


def _exchange_held(
    cache: StreamCache, streams: np.ndarray, holding: np.ndarray, placed: grid.Placement, values: np.ndarray
) -> np.ndarray:
    """Store the rows that go on waiting, and return the values of those that were placed."""
    held_rows = cache.held_rows.edit(streams[holding])
    # Rows held from earlier calls go after the new ones, so that one index reaches both.
    every = np.concatenate([values, held_rows.values[streams[holding]].reshape(-1, values.shape[1])])
    base = np.zeros(len(streams), np.int64)
    base[holding] = len(values) + HELD_ROWS * np.arange(len(holding))
    sources = np.where(placed.sources < 0, np.repeat(base, placed.counts) - 1 - placed.sources, placed.sources)
    held = placed.held_sources[holding]
    in_use = np.arange(HELD_ROWS) < cache.position.view.clock["held"][streams[holding], None]
    held = np.where(in_use, np.where(held < 0, base[holding, None] - 1 - held, held), 0)
    held_rows.values[streams[holding]] = np.where(in_use[..., None], every[held], 0)
    return every[sources]


class Feed:
    """The placed rows of one call, handed out a stretch at a time."""

    def __init__(
        self, spec: ModelSpec, cache: StreamCache, streams: np.ndarray, rows: PlacedRows, *, adds_ends: bool = True
    ) -> None:
        """Without `adds_ends`, the rows already have the steps that the ends of sequences take."""
        layout = cache.layout
        self.streams = streams
        self.revised: list[Revised] = []
        self._cache, self._rows = cache, rows
        self._unread = _Unread(streams, starts(rows.counts), np.cumsum(rows.counts))
        end_row = np.full(layout.width if adds_ends and spec.ends_take_a_step else 0, np.nan)
        if len(end_row):
            end_row[layout.categorical_targets] = END
        self._spec = spec
        self._rules = _Rules(blank_step(spec, layout), end_row, spec.aggregate is None, layout.kept_steps)

    def waiting(self) -> np.ndarray:
        """The indexes, in `streams`, of those that have more to give."""
        return np.flatnonzero((self._unread.first < self._unread.stop) | self._rows.ends)

    def next_steps(self, indexes: np.ndarray) -> np.ndarray:
        return self._rows.steps[self._unread.first[indexes]]

    def fill(self, indexes: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Write new steps into the rings, up to step `limits`. Return how many, and why each stretch stops."""
        cache = self._cache
        counts, reasons, late = _fill(
            indexes, limits, self._rows, self._unread, self._rules, cache.ring, cache.position.view
        )
        if late:
            self._revise(late)
        return counts, reasons

    def _revise(self, late: list[tuple[int, int, int, bool, float]]) -> None:
        """Store the values that change a step. A row that comes again changes nothing."""
        cache, steps, replaces = self._cache, self._rows.steps, self._rules.replaces
        stored = self._stored_values([(stream, row) for stream, row, _, in_ring, _ in late if not in_ring])
        rules = merge_rules(self._spec, cache.layout).tolist()
        for stream, row, column, in_ring, old in late:
            step, new = int(steps[row]), self._rows.values[row, column]
            if not (in_ring and replaces):
                values = cache.ring[stream, :, step % cache.layout.ring_steps] if in_ring else stored[stream, step]
                old = values[column]
                new = values[column] = new if replaces else self._merged(stream, step, column, rules[column], old, new)
                if new == old:
                    continue
            cache.history.revise(int(cache.slots[stream]), step, column, new)
            self.revised.append(Revised(stream, step, column, not np.isnan(old)))

    def _merged(self, stream: int, step: int, column: int, rule: int, old: float, new: float) -> float:
        cache, had_value = self._cache, not np.isnan(old)
        count = 1 + had_value
        if column in cache.layout.averaged:
            index = step - int(cache.position.view.clock["shift"][stream])
            count = cache.merged_rows.add_one(int(cache.slots[stream]), column, index, had_value)
        elif rule == MEAN and had_value:  # A future covariate beside sums, which was known for the whole step.
            return old
        return merge(rule, old, new, count)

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
    indexes: np.ndarray,
    limits: np.ndarray,
    rows: PlacedRows,
    unread: _Unread,
    rules: _Rules,
    ring: np.ndarray,
    position: Position,
) -> tuple[np.ndarray, np.ndarray, list[tuple[int, int, int, bool, float]]]:
    """Also list the late values: stream, row, column, whether the ring holds that step, and what it held."""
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
                    in_ring = target >= max(position.sequence_start[stream], step - size)
                    for column in range(width):
                        new, old = values[row, column], ring[stream, column, target & (size - 1)]
                        if not np.isnan(new) and (not in_ring or new != old or not rules.replaces):
                            late.append((stream, row, column, in_ring, old))
                            if in_ring and rules.replaces:
                                ring[stream, column, target & (size - 1)] = new
                row += 1
            elif len(late) > earlier_late and not rules.replaces:
                break  # They are merged before the ring moves on.
            elif target - step > max(size, min(rules.kept_steps, LONGEST_FILLED_GAP)):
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
