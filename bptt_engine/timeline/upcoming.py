"""The steps that streams' forecasts are for. Where rows still wait for their interval, these are a best guess."""

from typing import NamedTuple

import numpy as np

from bptt_engine.intervals import UNKNOWN
from bptt_engine.jit import kernel
from bptt_engine.spec import ModelSpec
from bptt_engine.timeline.cadence import infer_interval, lay_grid
from bptt_engine.timeline.clock import Zone, index_at, time_at, zone_table


class Upcoming(NamedTuple):
    clocks: np.ndarray
    """Copies, with a grid laid through any held rows."""
    first_indexes: np.ndarray
    times: np.ndarray
    """(streams, horizon)"""

    @property
    def has_times(self) -> np.ndarray:
        """(streams,): one row shows no interval."""
        return self.clocks["unit"] != UNKNOWN


def upcoming_steps(spec: ModelSpec, clocks: np.ndarray, next_steps: np.ndarray) -> Upcoming:
    """The steps that follow each stream's newest held row or, if it has none, those from `next_steps` on."""
    clocks, floor = clocks.copy(), spec.aggregate is not None
    return Upcoming(clocks, *_look_ahead(clocks, zone_table(spec.timezone), next_steps.copy(), floor, spec.horizon))


@kernel
def _look_ahead(
    clocks: np.ndarray, zone: Zone, next_steps: np.ndarray, floor: bool, horizon: int
) -> tuple[np.ndarray, np.ndarray]:
    first_indexes, times = np.zeros_like(next_steps), np.zeros((len(clocks), horizon), np.int64)
    for stream in range(len(clocks)):
        clock = clocks[stream]
        held = clock.held_times[: clock.held].copy()
        if clock.unit == UNKNOWN and len(held) > 1:
            unit, size = infer_interval(held, zone)
            lay_grid(clock, zone, held, unit, size, floor)
        if clock.unit == UNKNOWN:
            continue
        first = index_at(clock, zone, held[-1], floor) + 1 if len(held) else next_steps[stream] - clock.shift
        first_indexes[stream] = first
        for ahead in range(horizon):
            times[stream, ahead] = time_at(clock, zone, first + ahead)
    return first_indexes, times
