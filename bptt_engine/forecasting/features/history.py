"""What kernels know of the lanes in a batch: their recent values, seasons and calendar."""

from typing import Any, NamedTuple

import numpy as np

from bptt_engine.intervals import DAY, MICROSECONDS
from bptt_engine.jit import inlined
from bptt_engine.timeline.clock import FIRST_MONDAY

LARGEST = 1e300
"""Values are clipped to this, which leaves room in float64 for their sums."""
SMALLEST = 1e-290
"""A unit below this counts as no movement at all."""
_NEVER = -(2**62)

LANE = np.dtype(
    [
        ("row", "i8"),  # Of the ring.
        ("column", "i8"),
        ("start", "i8"),  # The sequence's first step.
        ("stop", "i8"),  # One past the last step that the ring holds.
        ("short", "i8"),  # Seasons in steps, ascending; zero where there are fewer.
        ("long", "i8"),
        ("longest", "i8"),
        ("phase", "i8"),  # Whole intervals from a fixed Monday, or January, to step 0.
        ("unit", "i8"),  # The interval, as a clock holds it.
        ("size", "i8"),
    ]
)
Lane = Any
"""One record of an array of `LANE`."""


class History(NamedTuple):
    ring: np.ndarray
    """(rows, columns, a power of two) float64: step `s` lies at `s` modulo that size. NaN is missing."""
    lanes: np.ndarray
    """(lanes,) of `LANE`."""
    lookback: int
    """The most steps, up to and with its own, that anything at a step depends on."""
    zone: np.ndarray
    """(2, changes) int64 microseconds: when each offset from UTC begins, and that offset."""
    holidays: np.ndarray
    """(days since 1970,) uint8: a number for each holiday's name, and zero on other days."""


class Era(NamedTuple):
    """The offset from UTC at some step, and its last change. All are in steps."""

    offset: int
    jump: int
    began: int


class Origin(NamedTuple):
    """The newest step that a forecast knows."""

    lane: Lane
    step: int
    era: Era
    oldest: int
    """The first step that it may read."""


class Passage(NamedTuple):
    """For each lane or stream: take it through `lengths` steps from `first` on, and its tracker through `keep`."""

    first: np.ndarray
    lengths: np.ndarray
    keep: np.ndarray


@inlined
def era_at(lane: Lane, zone: np.ndarray, step: int) -> Era:
    if lane.unit != MICROSECONDS or lane.size >= DAY:
        return Era(0, 0, _NEVER)
    first_time = FIRST_MONDAY + lane.phase * lane.size
    low, high = 0, zone.shape[1]
    while high - low > 1:
        middle = (low + high) // 2
        if zone[0, middle] <= first_time + step * lane.size:
            low = middle
        else:
            high = middle
    offset = zone[1, low] // lane.size
    if low == 0 or not lane.short:
        return Era(offset, 0, _NEVER)
    return Era(offset, offset - zone[1, low - 1] // lane.size, -((first_time - zone[0, low]) // lane.size))


@inlined
def on_wall_clock(step: int, era: Era) -> int:
    """The step whose wall time is the one that `step` would have had under this era's offset."""
    return step + era.jump if step < era.began else step


@inlined
def value_at(values: np.ndarray, step: int, oldest: int, stop: int) -> float:
    """From one column of a ring; missing outside the steps from `oldest` up to `stop`."""
    return clipped(values[step & (len(values) - 1)], LARGEST) if oldest <= step < stop else np.nan


@inlined
def clipped(value: float, bound: float) -> float:
    """A missing value stays missing."""
    return bound if value > bound else -bound if value < -bound else value


@inlined
def bounded(value: float, bound: float) -> float:
    """A missing value becomes zero."""
    return clipped(value, bound) if value == value else 0.0


@inlined
def median_of_three(first: float, second: float, third: float) -> float:
    return max(min(first, second), min(max(first, second), third))


@inlined
def insert_in_order(ordered: np.ndarray, count: int, value: float) -> int:
    """Add a value, unless it is missing, to the first `count` of `ordered`, and return the new count."""
    if np.isnan(value):
        return count
    place = count
    while place and ordered[place - 1] > value:
        ordered[place] = ordered[place - 1]
        place -= 1
    ordered[place] = value
    return count + 1


@inlined
def middle_of(ordered: np.ndarray, count: int) -> float:
    return 0.5 * (ordered[(count - 1) // 2] + ordered[count // 2]) if count else 0.0
