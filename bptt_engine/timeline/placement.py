"""The loop that gives each row its step. It decides row by row, so how rows are cut into calls cannot matter."""

from typing import NamedTuple

import numpy as np

from bptt_engine.intervals import MICROSECONDS, MONTHS, UNKNOWN
from bptt_engine.jit import kernel, per_row
from bptt_engine.state.layout import HELD_ROWS
from bptt_engine.timeline.cadence import infer_interval, lay_grid
from bptt_engine.timeline.clock import Clock, Zone, index_at, is_day_off

# Rows of the tally, which has a column for each stream.
PLACED, LATE, SHARED = range(3)
PLAN = -1
"""Stands for the step of a row that is a plan."""
_NEVER = -(2**62)


class Rules(NamedTuple):
    on_grid: bool
    unit: int
    size: int
    aggregate: bool
    ends_take_a_step: bool


@per_row
def _plausible_jump(clock: Clock) -> int:
    """The most steps that a lone row may move the clock. A gap must have come twice to be usual."""
    # Just short of a mistyped year or month, where the interval is that long.
    least = 64 if clock.unit == MICROSECONDS else 11 if clock.unit == MONTHS else 27
    return max(least, 2 * clock.widest_gaps[1])


@kernel
def _open_step(clock: Clock, step: int) -> None:
    if not clock.in_sequence:
        clock.in_sequence, clock.sequence_start = 1, step
    clock.next_step = step + 1


@kernel
def _restart_at(clock: Clock, index: int) -> None:
    """Make `index` the next step, with no row yet to vouch for it."""
    clock.shift, clock.first_step = clock.next_step - index, clock.next_step
    clock.newest_index, clock.trusted_index, clock.newest_time = index - 1, _NEVER, _NEVER


@per_row
def _put(source: int, step: int, time: int, out: np.ndarray, tally: np.ndarray) -> None:
    at = tally[PLACED]
    out[0, at], out[1, at], out[2, at] = source, step, time
    tally[PLACED] += 1


@per_row
def _emit(clock: Clock, index: int, time: int, source: int, rules: Rules, out: np.ndarray, tally: np.ndarray) -> None:
    step, gap = index + clock.shift, index - clock.newest_index
    if step < clock.first_step:
        tally[LATE] += 1
        return
    if gap > 0:
        if gap > clock.widest_gaps[1]:
            clock.widest_gaps[1] = min(gap, clock.widest_gaps[0])
            clock.widest_gaps[0] = max(gap, clock.widest_gaps[0])
        if step > clock.first_step or clock.trusted_index != _NEVER:
            clock.trusted_index = index
        clock.newest_index = index
        _open_step(clock, step)
    elif gap < 0 or not rules.aggregate or not clock.in_sequence:
        tally[LATE] += 1
        follows_its_twin = tally[PLACED] > 0 and out[1, tally[PLACED] - 1] == step
        tally[SHARED] += follows_its_twin or (gap == 0 and time > clock.newest_time)
    clock.newest_time = max(clock.newest_time, time)
    _put(source, step, time, out, tally)


@per_row
def _offer(
    clock: Clock, zone: Zone, time: int, source: int, held: np.ndarray, rules: Rules, out: np.ndarray, tally: np.ndarray
) -> None:
    """Place a row on a settled grid. One that jumps far ahead is held until the next new row judges it."""
    index, reach = index_at(clock, zone, time, rules.aggregate), _plausible_jump(clock)
    if clock.trusted_index < index < clock.newest_index - reach:
        _restart_at(clock, index)
    if clock.held and index > clock.newest_index:
        suspect_time = clock.held_times[0]
        suspect = index_at(clock, zone, suspect_time, rules.aggregate)
        clock.held = 0
        resent = time == suspect_time and not rules.aggregate
        if not resent and index > clock.newest_index + reach and index >= suspect - reach:
            _emit(clock, suspect, suspect_time, held[0], rules, out, tally)
        else:
            tally[LATE] += 1
    if index > clock.newest_index + reach:
        clock.held, clock.held_times[0], held[0] = 1, time, source
    else:
        _emit(clock, index, time, source, rules, out, tally)


@per_row
def _offer_plan(
    clock: Clock, zone: Zone, time: int, source: int, rules: Rules, out: np.ndarray, tally: np.ndarray
) -> None:
    """Place a row that has future covariates and no target. It never moves the clock."""
    if clock.unit == UNKNOWN:
        tally[LATE] += clock.held > 0 and time <= clock.held_times[clock.held - 1]
        _put(source, PLAN, time, out, tally)
        return
    if not rules.aggregate and is_day_off(clock, zone, time):  # It would replace its Friday's values.
        return
    index = index_at(clock, zone, time, rules.aggregate)
    is_open = rules.aggregate and clock.in_sequence != 0
    if index > clock.newest_index - is_open:
        previous = tally[PLACED] - 1
        if previous >= 0 and out[1, previous] == PLAN and out[2, previous] != time:
            tally[SHARED] += index_at(clock, zone, out[2, previous], rules.aggregate) == index
        _put(source, PLAN, time, out, tally)
        return
    tally[LATE] += 1
    if index + clock.shift >= clock.first_step:
        _put(source, index + clock.shift, time, out, tally)


@per_row
def _hold(clock: Clock, time: int, source: int, held: np.ndarray, tally: np.ndarray) -> None:
    """Keep a row until the interval is known."""
    if clock.next_step and time <= clock.newest_time:
        tally[LATE] += 1
        return
    position = 0
    while position < clock.held and clock.held_times[position] < time:
        position += 1
    if position < clock.held and clock.held_times[position] == time:
        tally[LATE] += 1
        tally[SHARED] += held[position] >= 0
    else:
        for later in range(clock.held, position, -1):
            clock.held_times[later], held[later] = clock.held_times[later - 1], held[later - 1]
        clock.held += 1
    clock.held_times[position], held[position] = time, source


@kernel
def _release(clock: Clock, zone: Zone, held: np.ndarray, rules: Rules, out: np.ndarray, tally: np.ndarray) -> None:
    """Settle the grid on the held rows, and place them."""
    times, sources = clock.held_times[: clock.held].copy(), held[: clock.held].copy()
    unit, size = (rules.unit, rules.size) if rules.unit else infer_interval(times, zone)
    lay_grid(clock, zone, times, unit, size, rules.aggregate)
    _restart_at(clock, index_at(clock, zone, times[0], rules.aggregate))
    clock.held = 0
    for position in range(len(times)):
        _offer(clock, zone, times[position], sources[position], held, rules, out, tally)


@kernel
def _end(clock: Clock, zone: Zone, held: np.ndarray, rules: Rules, out: np.ndarray, tally: np.ndarray) -> None:
    """No later row can speak for the held ones, so they take their steps now."""
    if clock.unit == UNKNOWN and clock.held > 1:
        _release(clock, zone, held, rules, out, tally)
    if clock.held:
        time, trusted = clock.held_times[0], clock.trusted_index
        if clock.unit == UNKNOWN:
            clock.origin = time
            index = clock.newest_index + 1
            _restart_at(clock, index)
        else:
            index = index_at(clock, zone, time, rules.aggregate)
        _emit(clock, index, time, held[0], rules, out, tally)
        clock.held, clock.trusted_index = 0, trusted
    if clock.in_sequence and rules.ends_take_a_step:
        clock.next_step += 1
        clock.shift += 1
        clock.first_step = clock.next_step
    clock.in_sequence = 0


@kernel
def place_rows(
    clocks: np.ndarray,
    zone: Zone,
    counts: np.ndarray,
    ends: np.ndarray,
    times: np.ndarray,
    plan_like: np.ndarray,
    packed_rules: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return sources, steps and times (3, placed), held sources (streams, HELD_ROWS) and tallies (streams, 3)."""
    on_grid, unit, size, aggregate, ends_take_a_step = packed_rules
    rules = Rules(on_grid != 0, unit, size, aggregate != 0, ends_take_a_step != 0)
    most = 0
    for stream in range(len(counts)):
        most += counts[stream] + clocks[stream].held
    placed = np.empty((3, most), np.int64)
    held_sources = np.zeros((len(counts), HELD_ROWS), np.int64)
    tallies = np.zeros((len(counts), 3), np.int64)
    first = filled = 0
    for stream in range(len(counts)):
        clock, held, tally, out = clocks[stream], held_sources[stream], tallies[stream], placed[:, filled:]
        for position in range(clock.held):
            held[position] = -1 - position
        for row in range(first, first + counts[stream]):
            if not rules.on_grid:
                _put(row, clock.next_step, 0, out, tally)
                _open_step(clock, clock.next_step)
            elif plan_like[row]:
                _offer_plan(clock, zone, times[row], row, rules, out, tally)
            elif clock.unit == UNKNOWN:
                _hold(clock, times[row], row, held, tally)
                if clock.held == HELD_ROWS or rules.unit != UNKNOWN:
                    _release(clock, zone, held, rules, out, tally)
            else:
                _offer(clock, zone, times[row], row, held, rules, out, tally)
        if ends[stream]:
            _end(clock, zone, held, rules, out, tally)
        first += counts[stream]
        filled += tally[PLACED]
    return placed[:, :filled], held_sources, tallies
