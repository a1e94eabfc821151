"""Long runs of missing values. Filled as short holes are, they would pass for a calm, and shrink every error."""

import numpy as np

from bptt_engine.forecasting.features.history import History, Lane, insert_in_order, middle_of, value_at
from bptt_engine.jit import inner, inner_per_row

LONGEST_WAIT, LONGEST_HOLE = 8, 24
"""The decoder allows for so many missing steps at the end of the context, and within it."""
MEETING_STEPS = 5
"""The values after an outage that tell how far the series has moved in it."""
CHANCE_CHANGES, NOISE_STEPS = 2.5, 48
"""One value may be off by so many usual changes without any move, and those are a mean over so many steps."""


@inner_per_row
def steps_in_outage(history: History, lane: Lane, step: int, oldest: int) -> int:
    """How far back the last value lies, if a forecast is better made from there. Otherwise zero."""
    values, last = history.ring[lane.row, lane.column], step
    while last >= oldest and np.isnan(value_at(values, last, oldest, step + 1)):
        last -= 1
    return step - last if oldest <= last < step - LONGEST_WAIT else 0


@inner_per_row
def _mirrored(past: np.ndarray, first: int, place: int, season: int) -> float:
    """The seasons before `first`, one after the other from the newest, and then back again."""
    held = first // season
    turn, phase = divmod(place - first, season)
    turn %= 2 * held
    return past[first - season * (1 + min(turn, 2 * held - 1 - turn)) + phase]


@inner_per_row
def _usual_change(past: np.ndarray, stop: int, season: int) -> float:
    """From one season to the next, shortly before `stop`."""
    total, count = 0.0, 0
    for place in range(max(season, stop - NOISE_STEPS), stop):
        change = abs(past[place] - past[place - season])
        if not np.isnan(change):
            total, count = total + change, count + 1
    return total / max(count, 1)


@inner
def _movement(past: np.ndarray, first: int, stop: int, season: int) -> float:
    """How far the values after an outage lie from its mirror image, less what may be chance."""
    ordered, count = np.empty(MEETING_STEPS), 0
    for place in range(stop, min(stop + MEETING_STEPS, len(past))):
        count = insert_in_order(ordered, count, past[place] - _mirrored(past, first, place, season))
    moved, chance = middle_of(ordered, count), CHANCE_CHANGES * _usual_change(past, first, season)
    return moved * max(1 - (chance / moved) ** 2 / count, 0.0) if moved else 0.0


@inner
def bridge_outages(past: np.ndarray, season: int, floor: float) -> None:
    """Fill each with a mirror image of what came before, tilted to meet what came after."""
    season, first = max(season, 1), 0
    for stop in range(len(past)):
        if np.isnan(past[stop]):
            continue
        if stop - first > max(LONGEST_HOLE, season) and first >= season:
            slope = _movement(past, first, stop, season) / (stop - first)
            for place in range(first, stop):
                value = _mirrored(past, first, place, season) + slope * (place - first)
                past[place] = floor if value < floor else value
        first = stop + 1
