"""Where streams stand now: when they were last heard of, and how their newest steps were judged."""

from typing import NamedTuple, Self

import numpy as np

from bptt_engine.intervals import BUSINESS_DAYS, DAY, DAYS, MICROSECONDS, MONTHS
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import Layout, Position
from bptt_engine.state.watching import Verdicts
from bptt_engine.timeline.course import NEVER

_LONGEST_UNITS = {MICROSECONDS: 1, DAYS: DAY, BUSINESS_DAYS: 3 * DAY, MONTHS: 31 * DAY}


class Standings(NamedTuple):
    """Each array is led by the streams. What a stream lacks is NaN."""

    last_events: np.ndarray
    intervals: np.ndarray
    """Both in microseconds. One of the calendar counts as its longest, and that after a sequence's end is infinite."""
    in_incident: np.ndarray
    """(streams, predicted columns), as are all that follow."""
    scores: np.ndarray
    is_missing: np.ndarray
    """Only of a numeric target: labels are often rare or late, and a sequence's end has no category."""
    actual: np.ndarray
    expected: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def of(cls, spec: ModelSpec, layout: Layout, position: Position, verdicts: Verdicts) -> Self:
        columns = verdicts.columns
        names = [layout.columns[at] for at in layout.predicted]
        low, high = np.array([spec.bounds.get(name, (None, None)) for name in names], float).reshape(-1, 2).T

        def bounded(field: str) -> np.ndarray:
            return np.where(columns["has_band"], np.fmin(np.fmax(columns[field], low), high), np.nan)

        return cls(
            last_events=_last_events(spec, position.clock, verdicts),
            intervals=_intervals(position),
            in_incident=columns["in_incident"],
            scores=np.where(position.steps[:, None] > 0, columns["score"].astype(float).round(5), np.nan),
            is_missing=np.isnan(columns["actual"]) & (np.arange(len(names)) < layout.lanes),
            actual=np.where(columns["has_band"], columns["actual"], np.nan),
            expected=bounded("expected"),
            lower=bounded("lower"),
            upper=bounded("upper"),
        )


def _intervals(position: Position) -> np.ndarray:
    clocks = position.clock
    units = np.select([clocks["unit"] == unit for unit in _LONGEST_UNITS], list(_LONGEST_UNITS.values()), np.nan)
    has_ended = (position.steps > 0) & (position.sequence_start == position.steps)
    return np.where(has_ended, np.inf, units * clocks["size"])


def _last_events(spec: ModelSpec, clocks: np.ndarray, verdicts: Verdicts) -> np.ndarray:
    if not spec.on_grid:
        return np.where(verdicts.newest_time != 0, verdicts.newest_time, np.nan)
    placed = np.where((clocks["next_step"] > 0) & (clocks["newest_time"] != NEVER), clocks["newest_time"], np.nan)
    held = clocks["held_times"][np.arange(len(clocks)), np.maximum(clocks["held"] - 1, 0)]
    return np.where(clocks["held"] > 0, held, placed)
