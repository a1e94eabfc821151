"""Times to steps and back. The gateway runs this for exact receipts, and the learner on its own copy of the clocks."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from bptt_engine.events import Events
from bptt_engine.intervals import (
    BUSINESS_DAYS,
    DAY,
    DAYS,
    HOUR,
    MICROSECONDS,
    MILLISECOND,
    MINUTE,
    MONTHS,
    SECOND,
    UNKNOWN,
    WEEK,
    Interval,
    parse_interval,
)
from bptt_engine.jit import kernel
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import CLOCK, COURSE, HELD_ROWS, kept_steps
from bptt_engine.timeline.cadence import GAP_JITTER, infer_interval
from bptt_engine.timeline.clock import FIRST_MONDAY, Clock, Zone, index_at, times_at, zone_table
from bptt_engine.timeline.placement import Offered, place_rows
from bptt_engine.timeline.stepping import LATE, Rules
from bptt_engine.timeline.upcoming import upcoming_steps

REGULAR_SHARE = 0.7
"""Of the gaps between a stream's first times, those that must be alike."""
_NO_TIMES = np.empty(0, np.int64)
# Each cycle, with the most steps in which it is worth following.
_CYCLES = ((MINUTE, 4096), (HOUR, 4096), (DAY, 20_000), (WEEK, 4096))


class Placement(NamedTuple):
    """Rows with their steps, grouped by stream, in the order to apply them. Every array is int64."""

    counts: np.ndarray
    """(streams,)"""
    sources: np.ndarray
    """(placed,): a row of the events or, as `-1 - i`, the stream's i-th row held from earlier calls."""
    steps: np.ndarray
    """(placed,): they may skip, and a late row's is not past the newest. A plan has `PLAN`."""
    times: np.ndarray
    """(placed,), on a grid."""
    held_sources: np.ndarray
    """(streams, HELD_ROWS): the first `clock["held"]` are the rows that wait after this call."""
    amends: np.ndarray
    """(rows,): for one that took the place of a held row, its own source less that row's; else zero."""
    is_plain: bool
    """Whether the counts from `late` on are all zero."""
    rows_before_move: np.ndarray
    """(streams,), as are all that follow: the rows before the first that made one of the `moves`, or all of them."""
    late: np.ndarray
    """Rows for a step that had passed."""
    shared: np.ndarray
    """Rows that crowd into their neighbour's step, as opposed to resent or delayed ones."""
    old: np.ndarray
    """Rows that were set `ASIDE`, to be learned but not kept."""
    moves: np.ndarray
    """Above zero where the clock was moved, or rows began or ceased to wait ahead. Then `steps` may be out of date."""
    ahead: np.ndarray
    """Steps' worth of rows that were found to lie ahead of their stream, and now wait for it."""
    too_old: np.ndarray
    """Rows left out for lying before the kept history, in steps that may have had one."""
    far_ahead: np.ndarray
    """Rows given up for a time that their stream contradicted."""
    replaced: np.ndarray
    """Rows whose step was taken by one of another time."""
    days_off: np.ndarray
    """Plans for a weekend, on a grid of weekdays."""


def place(spec: ModelSpec, clocks: np.ndarray, events: Events) -> Placement:
    """Give rows their steps, and move `clocks`, one for each stream of `events`, in place."""
    unit, size = parse_interval(spec.interval) if spec.on_grid and spec.interval else (UNKNOWN, 0)
    rules = Rules(spec.on_grid, unit, size, spec.aggregate is not None, spec.ends_take_a_step, kept_steps(spec))
    times = events.times if events.times is not None else _NO_TIMES
    if len(clocks) != len(events.counts) or (spec.on_grid and len(times) != len(events)):
        raise ValueError("each stream needs a clock, and on a grid each row needs a time")
    packed = _plain(clocks)
    rows = Offered(_plain(events.counts), _plain(events.ends), _plain(times), plan_like(spec, events.values))
    placed, held, amends, tallies = place_rows(packed, packed.view(COURSE), zone_table(spec.timezone), rows, rules)
    if packed is not clocks:
        clocks[:] = packed
    sources, steps, times = placed
    counts, *others = tallies.T
    return Placement(counts, sources, steps, times, held, amends, not tallies[:, LATE:].any(), *others)


def plan_like(spec: ModelSpec, values: np.ndarray) -> np.ndarray:
    """Which rows have future covariates and no target. Such a row is a plan, unless its step has passed."""
    if not spec.future_covariates:
        return np.zeros(len(values), bool)
    missing, first = np.isnan(values), spec.columns.index(spec.future_covariates[0])
    no_target = missing[:, : len(spec.targets or [])].all(axis=1)
    return no_target & ~missing[:, first : first + len(spec.future_covariates)].all(axis=1)


def outcomes_alone(spec: ModelSpec, values: np.ndarray) -> np.ndarray:
    """Which rows have an outcome and no input."""
    known, inputs = ~np.isnan(values), len(spec.columns) - len(spec.outcomes)
    return known[:, inputs:].any(axis=1) & ~known[:, :inputs].any(axis=1)


def _plain(array: np.ndarray) -> np.ndarray:
    """Numba would compile the loop again for each strided or read-only argument."""
    return array if array.flags.carray else array.copy()


def _record(clock: Clock) -> Clock:
    return np.array(clock, CLOCK).reshape(1)[0]


def step_times(spec: ModelSpec, clock: Clock, steps: np.ndarray) -> np.ndarray:
    """The times of one stream's steps, past or future. Those before `clock["first_step"]` may have had others."""
    clock = _record(clock)
    return times_at(clock, zone_table(spec.timezone), np.asarray(steps, np.int64) - clock["shift"])


def steps_at(spec: ModelSpec, clock: Clock, times: np.ndarray) -> np.ndarray:
    """The steps of one stream that these times belong to."""
    clock, zone = _record(clock), zone_table(spec.timezone)
    return _indexes_at(clock, zone, np.array(times, np.int64), spec.aggregate is not None) + clock["shift"]


@kernel
def _indexes_at(clock: Clock, zone: Zone, times: np.ndarray, floor: bool) -> np.ndarray:
    indexes = np.empty_like(times)
    for position in range(len(times)):
        indexes[position] = index_at(clock, zone, times[position], floor)
    return indexes


def regular_interval(times: np.ndarray, spec: ModelSpec) -> str | None:
    """The interval of a stream's first distinct times, if most of them keep to one."""
    times = np.unique(times)[:HELD_ROWS].copy()
    gaps = np.diff(times)
    if len(gaps) < 2 or np.mean(np.abs(gaps / np.median(gaps) - 1) < GAP_JITTER) < REGULAR_SHARE:
        return None
    return str(Interval(*infer_interval(times, zone_table(spec.timezone))))


def describe_interval(spec: ModelSpec, clock: Clock) -> str | None:
    """Such as `1h`, `1mo` or `event`; None while it is unknown."""
    if not spec.on_grid:
        return "event"
    clock = _record(clock)
    return spec.interval if clock["unit"] == UNKNOWN else str(Interval(int(clock["unit"]), int(clock["size"])))


def calendar_seasons(spec: ModelSpec, clocks: np.ndarray) -> np.ndarray:
    """(streams, 2): the cycles that the calendar suggests, in steps and ascending; 0 where there are fewer."""
    seasons = np.zeros((len(clocks), 2), np.int64)
    if spec.on_grid:
        for unit, size in set(clocks[["unit", "size"]].tolist()):
            found = _seasons(Interval(unit, size))
            seasons[(clocks["unit"] == unit) & (clocks["size"] == size), : len(found)] = found
    return seasons


def _seasons(interval: Interval) -> list[int]:
    unit, size = interval
    if unit == MICROSECONDS:
        return [cycle // size for cycle, most in _CYCLES if cycle % size == 0 and 2 <= cycle // size <= most][-2:]
    if unit == DAYS:
        return {1: [7, 365], 7: [52], 14: [26], 28: [13]}.get(size, [])
    if unit == MONTHS:
        return [12 // size] if size in (1, 2, 3, 4, 6) else []
    return [5] if unit == BUSINESS_DAYS else []


def calendar_origins(spec: ModelSpec, clocks: np.ndarray) -> np.ndarray:
    """(streams,): whole intervals from a fixed Monday, or January, to step 0, so that streams share phases."""
    unit, size, origin = clocks["unit"], np.maximum(clocks["size"], 1), clocks["origin"]
    days = (origin - FIRST_MONDAY) // DAY
    counted = np.select(
        [unit == MICROSECONDS, unit == DAYS, unit == BUSINESS_DAYS, unit == MONTHS],
        [
            origin - FIRST_MONDAY,
            days,
            days // 7 * 5 + np.minimum(days % 7, 4),
            origin.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64),
        ],
    )
    return np.where(spec.on_grid & (unit != UNKNOWN), counted // size - clocks["shift"], 0)


def format_times(times: np.ndarray, timezone: str = "UTC") -> list[str]:
    """ISO 8601 with the zone's offset, or `Z` for UTC. There is a fraction of a second only if some time has one."""
    times, (begins, offsets) = np.asarray(times, np.int64), zone_table(timezone)
    unit: Any = "us" if (times % MILLISECOND).any() else "ms" if (times % SECOND).any() else "s"
    if not offsets.any():
        return np.datetime_as_string(times.astype("datetime64[us]"), unit, timezone="UTC").tolist()
    # Some old offsets have seconds, for which the standard has no place.
    minutes = offsets[np.searchsorted(begins, times, side="right") - 1] // MINUTE
    walls = np.datetime_as_string((times + minutes * MINUTE).astype("datetime64[us]"), unit).tolist()
    return [wall + _format_offset(offset) for wall, offset in zip(walls, minutes.tolist(), strict=True)]


@lru_cache(maxsize=1024)
def _format_offset(minutes: int) -> str:
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


def warm_up() -> None:
    """Load or compile the loops, so that no request waits for that."""
    spec, clocks, times = ModelSpec(time_column="time"), np.zeros(1, CLOCK), np.arange(2)
    place(spec, clocks, Events(np.array([2]), np.array([False]), np.zeros((2, 1)), times))
    upcoming_steps(spec, clocks, np.zeros(1, np.int64))
