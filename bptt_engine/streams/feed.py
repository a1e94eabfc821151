"""Turn events into steps: place them on the grid, aggregate them, and write them into the streams' rings."""

import numpy as np

from bptt_engine.events import Events, starts
from bptt_engine.jit import kernel
from bptt_engine.spec import ModelSpec
from bptt_engine.state.vocabulary import END
from bptt_engine.streams.cache import StreamCache
from bptt_engine.timeline import grid

LAST, MEAN, SUM, MIN, MAX, COUNT = range(6)
AGGREGATES = {"last": LAST, "mean": MEAN, "sum": SUM, "min": MIN, "max": MAX, "count": COUNT}
GOES_ON, ENDED, GAP = range(3)


class Feed:
    """The placed rows of one call, handed out a stretch at a time."""

    def __init__(
        self, spec: ModelSpec, cache: StreamCache, rows: np.ndarray, events: Events, values: np.ndarray
    ) -> None:
        layout = cache.layout
        self.cache, self.rows, self.ends = cache, rows, events.ends.copy()
        self.replaces = spec.aggregate is None
        if layout.stores_times:
            values = np.column_stack([values, np.full(len(values), np.nan) if events.times is None else events.times])
        counts, self.steps, self.values = self._place(spec, events, values)

        self.blank = np.full(layout.width, np.nan)
        self.end_row = np.full(layout.width if spec.ends_take_a_step else 0, np.nan)
        self.end_row[layout.categorical_targets] = END
        if spec.aggregate:
            how = np.full(layout.width, AGGREGATES[spec.aggregate])
            how[layout.categorical] = how[len(layout.columns) :] = LAST
            self.blank[how == COUNT] = 0
            counts, self.steps, self.values = _aggregate(
                rows, counts, self.ends, self.steps, self.values, how,
                cache["steps"], cache["open_step"], cache["open_values"], cache["open_counts"],
            )  # fmt: skip
        self.position, self.stop = starts(counts), np.cumsum(counts)

    def _place(self, spec: ModelSpec, events: Events, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cache, rows = self.cache, self.rows
        clocks = cache["clock"].take(rows)
        held_before = clocks["held"] > 0
        placed = grid.place(spec, clocks, events)
        cache["clock"][rows] = clocks
        holding = np.flatnonzero(held_before | (clocks["held"] > 0))
        if not len(holding):
            return placed.counts, placed.steps, values.take(placed.sources, axis=0)

        # Rows held from earlier calls go after the new ones, so that one index reaches both.
        every = np.concatenate([values, cache["held_values"][rows[holding]].reshape(-1, values.shape[1])])
        base = np.zeros(len(rows), np.int64)
        base[holding] = len(values) + grid.HELD_ROWS * np.arange(len(holding))
        sources = np.where(placed.sources < 0, np.repeat(base, placed.counts) - 1 - placed.sources, placed.sources)
        held = placed.held_sources[holding]
        in_use = np.arange(grid.HELD_ROWS) < clocks["held"][holding, None]
        held = np.where(in_use, np.where(held < 0, base[holding, None] - 1 - held, held), 0)
        cache["held_values"][rows[holding]] = np.where(in_use[..., None], every[held], 0)
        cache.touch(cache.layout.held, rows[holding])
        return placed.counts, placed.steps, every[sources]

    def waiting(self) -> np.ndarray:
        """The streams, as positions in `rows`, that have more to give."""
        return np.flatnonzero((self.position < self.stop) | self.ends)

    def next_steps(self, streams: np.ndarray) -> np.ndarray:
        return self.steps[self.position[streams]]

    def fill(self, streams: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Write new steps into the rings, up to step `limits`. Return how many, and why each stretch ends."""
        cache = self.cache
        counts, outcomes, revised = _fill(
            streams, self.rows, limits, self.position, self.stop, self.ends, self.steps, self.values,
            self.blank, self.end_row, self.replaces, cache["ring"], cache["steps"], cache["sequence_start"],
            cache["kept_from"], cache.layout.kept_steps,
        )  # fmt: skip
        for row, source, column in revised:
            cache.history.revise(int(cache["slot"][row]), int(self.steps[source]), column, self.values[source, column])
        return counts, outcomes


@kernel
def _fill(
    streams: np.ndarray,
    rows: np.ndarray,
    limits: np.ndarray,
    position: np.ndarray,
    stop: np.ndarray,
    ends: np.ndarray,
    steps: np.ndarray,
    values: np.ndarray,
    blank: np.ndarray,
    end_row: np.ndarray,
    replaces: bool,
    ring: np.ndarray,
    advanced: np.ndarray,
    sequence_start: np.ndarray,
    kept_from: np.ndarray,
    kept_steps: int,
) -> tuple[np.ndarray, np.ndarray, list[tuple[int, int, int]]]:
    width, size = ring.shape[1:]
    counts, outcomes = np.zeros(len(streams), np.int64), np.zeros(len(streams), np.int64)
    revised = [(0, 0, 0) for _ in range(0)]
    for index, stream in enumerate(streams):
        row, source = rows[stream], position[stream]
        first = step = advanced[row]
        while source < stop[stream]:
            target = steps[source]
            if target < step:
                if step > first:
                    break  # The steps before a late row are scored without it, however the rows were chunked.
                if target >= max(kept_from[row], step - kept_steps):
                    in_ring = target >= max(sequence_start[row], step - size)
                    for column in range(width):
                        new, old = values[source, column], ring[row, column, target & (size - 1)]
                        fills_hole = in_ring and np.isnan(old)
                        if not np.isnan(new) and (fills_hole or (replaces and not (in_ring and new == old))):
                            revised.append((row, source, column))
                            if in_ring:
                                ring[row, column, target & (size - 1)] = new
                source += 1
            elif target - step > max(size, min(kept_steps, 4096)):
                outcomes[index] = GAP
                break
            elif step >= limits[index]:
                break
            else:
                for column in range(width):
                    ring[row, column, step & (size - 1)] = values[source, column] if target == step else blank[column]
                source += target == step
                step += 1
        if source == stop[stream] and ends[stream]:
            needs_step = len(end_row) > 0 and step > sequence_start[row]
            if not needs_step or step < limits[index]:
                if needs_step:
                    for column in range(width):
                        ring[row, column, step & (size - 1)] = end_row[column]
                    step += 1
                outcomes[index], ends[stream] = ENDED, False
        position[stream], counts[index] = source, step - first
    return counts, outcomes, revised


@kernel
def _aggregate(
    rows: np.ndarray,
    counts: np.ndarray,
    ends: np.ndarray,
    steps: np.ndarray,
    values: np.ndarray,
    how: np.ndarray,
    advanced: np.ndarray,
    open_step: np.ndarray,
    open_values: np.ndarray,
    open_counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the rows of each step. A step stays open until a later row, or the end, shows that it is complete."""
    out_counts = np.zeros_like(counts)
    out_steps = np.empty(len(steps) + len(rows), np.int64)
    out_values = np.empty((len(out_steps), len(how)))
    source = out = 0
    for stream, row in enumerate(rows):
        begin, closed = out, advanced[row]
        for offset in range(counts[stream] + ends[stream]):
            ending = offset == counts[stream]
            if open_step[row] and (ending or steps[source] >= open_step[row]):
                out_steps[out], closed = open_step[row] - 1, open_step[row]
                for column in range(len(how)):
                    out_values[out, column] = open_values[row, column]
                open_step[row], out = 0, out + 1
            if ending:
                break
            if steps[source] < max(closed, open_step[row] - 1):  # Late: it may still fill a missing step.
                out_steps[out], closed = steps[source], max(closed, steps[source] + 1)
                for column, method in enumerate(how):
                    value = values[source, column]
                    out_values[out, column] = (0.0 if np.isnan(value) else 1.0) if method == COUNT else value
                out += 1
            else:
                for column, method in enumerate(how):
                    if not open_step[row]:
                        open_values[row, column], open_counts[row, column] = 0 if method == COUNT else np.nan, 0
                    if not np.isnan(values[source, column]):
                        open_counts[row, column] += 1
                        open_values[row, column] = _merge(
                            method, open_values[row, column], values[source, column], open_counts[row, column]
                        )
                open_step[row] = steps[source] + 1
            source += 1
        out_counts[stream] = out - begin
    return out_counts, out_steps[:out], out_values[:out]


@kernel
def _merge(method: int, so_far: float, value: float, count: float) -> float:
    if method == COUNT:
        return count
    if count == 1 or method == LAST:
        return value
    if method == MEAN:
        return so_far + (value - so_far) / count
    if method == SUM:
        return so_far + value
    return min(so_far, value) if method == MIN else max(so_far, value)
