"""The columns of a numeric lane's rows: what is known at each step, from the past alone."""

import numpy as np

from bptt_engine.jit import inlined
from bptt_engine.models.columns import LARGEST as LARGEST
from bptt_engine.models.columns import SMALLEST as SMALLEST

# The step's value, the moving averages after it, and which analog is in force. Then seasons, traces and covariates.
VALUE, LEVEL, SCALE, JITTER, FAST, SLOW, DRIFT, CHANGE, ANALOG, SEASONS = range(10)
PERIOD, PHASE, SEASON_WIDTH = range(3)

# A *trace* is a guess at each step, made from whole seasons before it. Each season has three. The shortest has its
# last value, the most similar past seasons, and the mean of many. A longer one has how the last shorter season
# usually goes, the mean of a few, and the mean of many.
LAST, CLOSE, MANY, TRACES_A_SEASON = range(4)
ANALOGS = 4
"""Similar seasons are chosen anew every few steps, and each choice reaches a horizon ahead, so this many overlap.
One lies in the first season's `CLOSE` trace, and the others after all the traces."""

ROUNDING = 1e-13
"""The least unit, as a share of the level."""


def own_features(season_slots: int) -> int:
    """How many columns come before the covariates."""
    return first_trace.py_func(season_slots) + trace_columns.py_func(season_slots)  # type: ignore[attr-defined]


@inlined
def first_trace(season_slots: int) -> int:
    return SEASONS + SEASON_WIDTH * season_slots


@inlined
def trace_columns(season_slots: int) -> int:
    return TRACES_A_SEASON * season_slots + ANALOGS - 1 if season_slots else 0


@inlined
def analog_trace(season_slots: int, number: int) -> int:
    return TRACES_A_SEASON * season_slots + number - 1 if number else CLOSE


@inlined
def trace_in_force(rows: np.ndarray, lane: int, step: int, trace: int) -> int:
    return int(rows[lane, step, ANALOG]) if trace == CLOSE and rows[lane, step, ANALOG] > 0 else trace


@inlined
def bounded(value: float, bound: float) -> float:
    """Clip, and read a missing value as zero."""
    return bound if value > bound else -bound if value < -bound else value if value == value else 0.0


@inlined
def clipped(value: float, bound: float) -> float:
    """Clip, and leave a missing value missing."""
    return bound if value > bound else -bound if value < -bound else value


@inlined
def unit_of(level: float, scale: float) -> float:
    """A constant lane has no scale, but still needs a unit to divide by."""
    return max(scale, ROUNDING * abs(level), SMALLEST)
