"""From stored records to the `History` that kernels read."""

from typing import NamedTuple

import numpy as np

from bptt_engine.forecasting.features.dates import holiday_table
from bptt_engine.forecasting.features.history import LANE, History
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import Layout, Seasons
from bptt_engine.timeline.clock import zone_table


def periods_of(spec: ModelSpec, stored: np.ndarray) -> np.ndarray:
    """Streams' seasons. Those of the spec hold for all at once, though it may have changed since they were stored."""
    if spec.seasons is None:
        return stored
    periods = np.zeros_like(stored)
    periods[:, : len(spec.seasons)] = spec.seasons
    return periods


class Held(NamedTuple):
    """Streams' rows in a ring and in their `Seasons`, and the steps of their sequences."""

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


def history_of(spec: ModelSpec, layout: Layout, ring: np.ndarray, held: Held, seasons: Seasons) -> History:
    """A lane for each numeric target of each stream in turn."""
    rows, starts, stops = held
    streams = np.empty(len(rows), LANE)
    streams["row"], streams["stop"] = rows, stops
    streams["start"] = np.maximum(starts, stops - ring.shape[2])  # A rebuild runs further ahead than the lookback.
    streams["short"], streams["long"], streams["longest"] = periods_of(spec, seasons.periods[rows]).T
    streams["phase"], streams["unit"], streams["size"] = seasons.phase[rows], seasons.unit[rows], seasons.size[rows]
    lanes = streams.repeat(layout.lanes)
    lanes["column"] = np.tile(layout.numeric_targets, len(rows))
    return History(ring, lanes, layout.lookback, zone_table(spec.timezone), holiday_table(spec.holidays))
