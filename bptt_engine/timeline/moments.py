"""The times of many streams' steps at once, and which of those steps are muted."""

import numpy as np

from bptt_engine.intervals import UNKNOWN
from bptt_engine.jit import kernel
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.timeline.clock import Zone, time_at, zone_table
from bptt_engine.timeline.grid import format_times


@kernel
def _times(clocks: np.ndarray, zone: Zone, owners: np.ndarray, steps: np.ndarray) -> np.ndarray:
    times = np.empty(len(steps))
    for at, owner in enumerate(owners):
        clock = clocks[owner]
        times[at] = clock.origin if clock.unit == UNKNOWN else time_at(clock, zone, steps[at] - clock.shift)
    return times


def grid_times(spec: ModelSpec, cache: StreamCache, streams: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """In microseconds, of one step of each of some cached streams, which may come more than once. NaN off a grid."""
    if not spec.on_grid:
        return np.full(len(steps), np.nan)
    owners, steps = np.array(streams, np.int64), np.array(steps, np.int64)
    return _times(cache.position.view.clock, zone_table(spec.timezone), owners, steps)


def step_times(
    spec: ModelSpec, cache: StreamCache, streams: np.ndarray, steps: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """The same on or off a grid, given the steps' values."""
    layout = cache.layout
    return values[:, layout.width - 1] if layout.stores_times else grid_times(spec, cache, streams, steps)


def time_texts(spec: ModelSpec, times: np.ndarray) -> list[str | None]:
    """None for NaN."""
    texts = format_times(np.nan_to_num(times).astype(np.int64), spec.timezone)
    return [None if is_absent else text for is_absent, text in zip(np.isnan(times).tolist(), texts, strict=True)]


def muted_steps(
    spec: ModelSpec, cache: StreamCache, streams: np.ndarray, steps: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """A step that gathers the rows of a whole interval is muted if any part of that is."""
    first_times = last_times = step_times(spec, cache, streams, steps, values)
    if spec.aggregate and not cache.layout.stores_times:
        last_times = np.maximum(grid_times(spec, cache, streams, steps + 1) - 1, first_times)
    return cache.mutes.cover(cache.slots[streams], first_times, last_times)
