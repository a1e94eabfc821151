"""The loop that gives each row its step. It decides row by row, so how rows are cut into calls cannot matter."""

from typing import NamedTuple

import numpy as np

from bptt_engine.intervals import MICROSECONDS, UNKNOWN
from bptt_engine.jit import inlined, inner_per_row, kernel
from bptt_engine.state.layout import HELD_ROWS
from bptt_engine.timeline.cadence import infer_interval, lay_grid
from bptt_engine.timeline.clock import Zone, is_day_off
from bptt_engine.timeline.course import NEVER, begin_course, has_course, note_stride
from bptt_engine.timeline.stepping import (
    DAYS_OFF,
    LATE,
    MOVES,
    PLACED,
    PLAN,
    ROWS_BEFORE_MOVE,
    SHARED,
    TALLIES,
    TOO_OLD,
    Rules,
    Stream,
    allocating,
    can_move,
    index_of,
    open_step,
    put,
    rejoin,
    restart_at,
)
from bptt_engine.timeline.wrong_clocks import emit_held, hold, move_to_grid, offer


class Offered(NamedTuple):
    """What placement reads of `Events`."""

    counts: np.ndarray
    ends: np.ndarray
    times: np.ndarray
    plan_like: np.ndarray


@kernel
def place_rows(
    clocks: np.ndarray, courses: np.ndarray, zone: Zone, rows: Offered, rules: Rules
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the parts of a `Placement`: (3, placed), `held_sources`, `amends` and (streams, TALLIES)."""
    counts, most = rows.counts, 0
    for at in range(len(counts)):
        most += counts[at] + clocks[at].held
    placed = np.empty((3, most), np.int64)
    held, amends = np.zeros((len(counts), HELD_ROWS), np.int64), np.zeros(len(rows.times), np.int64)
    tallies = np.zeros((len(counts), TALLIES), np.int64)
    first = filled = 0
    for at in range(len(counts)):
        stream = Stream(clocks[at], courses[at], zone, rules, held[at], amends, placed[:, filled:], tallies[at])
        if rules.on_grid:
            _place_stream(stream, first, first + counts[at], rows.times, rows.plan_like)
        else:
            _number_events(stream, first, first + counts[at])
        if rows.ends[at]:
            _end(stream)
        first += counts[at]
        filled += stream.tally[PLACED]
    return placed[:, :filled], held, amends, tallies


@inner_per_row
def _number_events(stream: Stream, first: int, stop: int) -> None:
    for row in range(first, stop):
        put(stream, row, stream.clock.next_step, 0)
        open_step(stream.clock, stream.clock.next_step)


@inner_per_row
def _place_stream(stream: Stream, first: int, stop: int, times: np.ndarray, plan_like: np.ndarray) -> None:
    clock, has_moved = stream.clock, False
    stream.tally[ROWS_BEFORE_MOVE] = stop - first
    for position in range(clock.held):
        stream.held[position] = -1 - position
    if clock.unit != UNKNOWN and not has_course(stream.course):
        begin_course(clock, stream.course)
        stream.course.oldest = clock.first_step - clock.shift if not can_move(stream) else stream.course.oldest
    is_outdated = clock.unit != stream.rules.unit or clock.size != stream.rules.size
    if first < stop and is_outdated and clock.unit != UNKNOWN and stream.rules.unit != UNKNOWN:  # The spec was changed.
        move_to_grid(stream, times[first : first + 1], stream.rules.unit, stream.rules.size)
    row = _place_steady_rows(stream, first, stop, times, plan_like)
    while row < stop:
        if plan_like[row]:
            _offer_plan(stream, times[row], row)
        elif clock.unit == UNKNOWN:
            _await_interval(stream, times[row], row)
            if clock.held == HELD_ROWS or (clock.held and stream.rules.unit != UNKNOWN):
                _release(stream)
        else:
            offer(stream, times[row], row)
        if stream.tally[MOVES] and not has_moved:
            has_moved, stream.tally[ROWS_BEFORE_MOVE] = True, row - first
        row = _place_steady_rows(stream, row + 1, stop, times, plan_like)


@inlined
def _place_steady_rows(stream: Stream, first: int, stop: int, times: np.ndarray, plan_like: np.ndarray) -> int:
    """The fast path of `offer`, while rows each take the next step of a fixed interval. Return where that stops."""
    clock, course = stream.clock, stream.course
    is_steady = clock.unit == MICROSECONDS and course.stride == 1 and clock.widest_gaps[1] >= 1 and clock.in_sequence
    if not is_steady or clock.held or course.ahead_first != NEVER or clock.trusted_index == NEVER:
        return first
    size, row = clock.size, first
    earliest = clock.origin + (clock.newest_index + 1) * size - (0 if stream.rules.aggregate else size // 2)
    while row < stop and earliest <= times[row] < earliest + size and not plan_like[row]:
        earliest += size
        row += 1
    count = row - first
    if count:
        _put_in_turn(stream, first, times[first:row], clock.newest_index + 1 + clock.shift)
        clock.newest_index = clock.trusted_index = clock.newest_index + count
        clock.newest_time, course.gap_rows = max(clock.newest_time, times[row - 1]), 0
        note_stride(course, 1, count)
    return row


@inlined
def _put_in_turn(stream: Stream, first_source: int, times: np.ndarray, first_step: int) -> None:
    at = stream.tally[PLACED]
    sources, steps, placed_times = stream.out[0, at:], stream.out[1, at:], stream.out[2, at:]
    for offset in range(len(times)):
        sources[offset], steps[offset], placed_times[offset] = first_source + offset, first_step + offset, times[offset]
    stream.tally[PLACED] += len(times)
    stream.clock.next_step = first_step + len(times)


@inner_per_row
def _offer_plan(stream: Stream, time: int, source: int) -> None:
    """Place a row that has future covariates and no target. It never moves the clock on."""
    clock, out, tally, aggregate = stream.clock, stream.out, stream.tally, stream.rules.aggregate
    if clock.unit == UNKNOWN:
        tally[LATE] += clock.held > 0 and time <= clock.held_times[clock.held - 1]
        put(stream, source, PLAN, time)
        return
    if not aggregate and is_day_off(clock, stream.zone, time):  # It would replace its Friday's values.
        tally[DAYS_OFF] += 1
        return
    index = index_of(stream, time)
    is_open = aggregate and clock.in_sequence != 0
    if index > clock.newest_index - is_open:
        previous = tally[PLACED] - 1
        if previous >= 0 and out[1, previous] == PLAN and out[2, previous] != time:
            tally[SHARED] += index_of(stream, out[2, previous]) == index
        put(stream, source, PLAN, time)
        return
    tally[LATE] += 1
    step, reaches_back = index + clock.shift, index < stream.course.oldest
    is_kept = step >= max(0, clock.first_step, clock.next_step - stream.rules.kept_steps)
    if not is_kept or (reaches_back and not can_move(stream)):
        tally[TOO_OLD] += 1
        return
    if reaches_back:
        stream.course.oldest = index
        tally[MOVES] += 1
    put(stream, source, step, time)


@inner_per_row
def _await_interval(stream: Stream, time: int, source: int) -> None:
    """Hold a row until the interval is known. Until then, only a lone row whose sequence ended can have a step."""
    clock = stream.clock
    if not clock.next_step or time > clock.newest_time:
        hold(stream, time, source)
        return
    stream.tally[LATE] += 1
    if time == clock.newest_time and not stream.rules.ends_take_a_step:
        put(stream, source, clock.next_step - 1, time)
    else:
        stream.tally[TOO_OLD] += 1


@allocating
def _release(stream: Stream) -> None:
    """Settle the grid on the held rows, and place them."""
    clock, zone, rules = stream.clock, stream.zone, stream.rules
    times, sources = clock.held_times[: clock.held].copy(), stream.held[: clock.held].copy()
    unit, size = (rules.unit, rules.size) if rules.unit else infer_interval(times, zone)
    lay_grid(clock, zone, times, unit, size, rules.aggregate)
    restart_at(clock, index_of(stream, times[0]))
    clock.held = 0
    begin_course(clock, stream.course)
    for position in range(len(times)):
        offer(stream, times[position], sources[position])


@inner_per_row
def _end(stream: Stream) -> None:
    """No later row can speak for the held ones, so they take their steps now."""
    clock, course, rules = stream.clock, stream.course, stream.rules
    if clock.unit == UNKNOWN and clock.held > 1:
        _release(stream)
    if clock.unit == UNKNOWN and clock.held:
        restart_at(clock, clock.newest_index + 1)
        clock.origin = clock.newest_time = clock.held_times[0]
        clock.newest_index, clock.held = clock.newest_index + 1, 0
        put(stream, stream.held[0], clock.next_step, clock.origin)
        open_step(clock, clock.next_step)
    elif clock.held:
        if clock.held > 1:
            emit_held(stream, True)
        trusted, is_lone = clock.trusted_index, clock.held > 0
        emit_held(stream, False)
        if is_lone and clock.newest_index == course.gap_to:
            clock.trusted_index = trusted
    if clock.unit != UNKNOWN and course.ahead_first != NEVER:
        rejoin(stream)
    if clock.in_sequence and rules.ends_take_a_step:
        clock.next_step += 1
        clock.shift += 1
        clock.first_step = clock.next_step
    clock.in_sequence = 0
