"""Each stream's seasons: from the spec, from its interval, or found in its values as it grows."""

import numpy as np

from bptt_engine.forecasting.features import seasons
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.timeline import grid

FIRST_SEARCH, SEARCH_EVERY = 64, 2048
"""Seasons are looked for at this many steps, each time that doubles, and then at this interval."""
SPAN_GRAIN, VALUES_AT_ONCE = 32, 2**17


def begin(spec: ModelSpec, cache: StreamCache, streams: np.ndarray) -> None:
    """Place new sequences in the calendar. Seasons that were found in an earlier one stay."""
    clocks, calendar = cache.position.view.clock.take(streams), cache.seasons.edit(streams)
    calendar.phase[streams] = grid.calendar_origins(spec, clocks)
    calendar.unit[streams], calendar.size[streams] = clocks["unit"] * spec.on_grid, clocks["size"]
    calendar.next_search[streams] = 0
    if spec.seasons is not None:
        calendar.periods[streams] = np.pad(spec.seasons, (0, calendar.periods.shape[1] - len(spec.seasons)))
    else:
        new = calendar.periods[streams, 0] == 0
        calendar.periods[streams[new], :2] = grid.calendar_seasons(spec, clocks[new])


def search(spec: ModelSpec, cache: StreamCache, streams: np.ndarray) -> None:
    """Look for seasons in the streams that have grown enough since the last look."""
    position, layout = cache.position.view, cache.layout
    ages = position.steps[streams] - position.sequence_start[streams]
    due = ages >= np.maximum(cache.seasons.view.next_search[streams], FIRST_SEARCH)
    if not due.any():
        return
    streams, ages = streams[due], ages[due]
    calendar = cache.seasons.edit(streams)
    calendar.next_search[streams] = ages + np.minimum(ages, SEARCH_EVERY)
    spans = np.minimum(ages, layout.lookback) // SPAN_GRAIN * SPAN_GRAIN
    for span in np.unique(spans).tolist():
        alike = streams[spans == span]
        for some in np.array_split(alike, min(len(alike), -(-len(alike) * layout.lanes * span // VALUES_AT_ONCE))):
            steps = (position.steps[some, None] - np.arange(span, 0, -1)) % layout.ring_steps
            values = cache.ring[some[:, None, None], layout.numeric_targets[:, None], steps[:, None]]
            usual = grid.calendar_seasons(spec, position.clock.take(some))
            calendar.periods[some, :2] = seasons.choose(seasons.autocorrelations(values), usual)
