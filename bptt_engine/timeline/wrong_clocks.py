"""Judge the times of rows: hold those that jump, turn a fast clock back, and outgrow an interval that is too short."""

import numpy as np

from bptt_engine.intervals import UNKNOWN
from bptt_engine.jit import inlined, inner_per_row
from bptt_engine.state.layout import SUSPECT_ROWS
from bptt_engine.timeline.cadence import infer_interval, lay_grid
from bptt_engine.timeline.clock import time_at
from bptt_engine.timeline.course import NEVER, begin_course, can_wait_ahead, note_stride, turn_back, wait_ahead
from bptt_engine.timeline.stepping import (
    AHEAD,
    ASIDE,
    FAR_AHEAD,
    LATE,
    MOVES,
    SHARED,
    Stream,
    allocating,
    can_move,
    emit,
    emit_late,
    emit_new,
    index_of,
    plausible_jump,
    put,
    restart_at,
)

SLOW_STRIDES, SLOW_TO_EARLIER = 10, 4
"""An interval is too short once so many rows keep to a longer one, over so many steps for each earlier row."""


@inner_per_row
def offer(stream: Stream, time: int, source: int) -> None:
    """Place a row on a settled grid. One that jumps far ahead is held until later rows judge it."""
    clock, index = stream.clock, index_of(stream, time)
    if index <= clock.newest_index:
        _doubt_the_newest(stream, index)
    if index <= clock.newest_index:
        emit_late(stream, index, time, source)
        return
    if clock.held:
        _judge_suspects(stream, index)
    front = index_of(stream, clock.held_times[clock.held - 1]) if clock.held else clock.newest_index
    if index > front:
        note_stride(stream.course, index - front, 1)
    if clock.held or (index > front + 1 and (index > front + plausible_jump(clock) or _is_slowing(stream))):
        _suspect(stream, time, source)
    else:
        emit_new(stream, index, time, source)


@inner_per_row
def _may_wait_alone(stream: Stream, index: int, stream_at: int) -> bool:
    """A row that its stream has contradicted may have come early. Beyond a history's length, its time is wrong."""
    kept_steps = stream.rules.kept_steps
    if can_move(stream) and index - stream_at < kept_steps and can_wait_ahead(stream.course, index, index, kept_steps):
        wait_ahead(stream.course, index, index)
        stream.tally[AHEAD] += 1
        return True
    stream.tally[FAR_AHEAD] += 1
    return False


@inner_per_row
def _doubt_the_newest(stream: Stream, index: int) -> None:
    """Turn the clock back if rows go on from before a jump, and outnumber the steps after it."""
    clock, course, reach = stream.clock, stream.course, plausible_jump(stream.clock)
    if clock.trusted_index < index < clock.newest_index - reach:
        if not can_move(stream):
            restart_at(clock, index)
            begin_course(clock, course)
            return
        _may_wait_alone(stream, clock.newest_index, index)
    elif course.gap_from < index < course.gap_to:
        course.gap_rows = course.gap_rows + 1 if index - course.gap_from <= reach else 1
        course.gap_from, after = index, clock.newest_index + 1 - course.gap_to
        fits = can_wait_ahead(course, course.gap_to, clock.newest_index, stream.rules.kept_steps)
        if not (course.gap_rows > after and index < course.gap_to - reach and fits and can_move(stream)):
            return
        wait_ahead(course, course.gap_to, clock.newest_index)
        stream.tally[AHEAD] += after
    else:
        return
    turn_back(clock, course, index)
    stream.tally[MOVES] += 1


@inlined
def _is_slowing(stream: Stream) -> bool:
    """Whether the newest rows suggest that an inferred interval is too short."""
    course = stream.course
    if course.stride < 2 or stream.rules.unit != UNKNOWN or course.ahead_first != NEVER or not can_move(stream):
        return False
    is_steady = course.strides > SLOW_STRIDES or course.stride > plausible_jump(stream.clock)
    slow_steps, earlier_rows = course.stride * (course.strides + SUSPECT_ROWS), course.rows - course.strides
    return is_steady and slow_steps >= SLOW_TO_EARLIER * earlier_rows


@allocating
def _lengthen_interval(stream: Stream) -> None:
    times = stream.clock.held_times[: stream.clock.held].copy()
    unit, size = infer_interval(times, stream.zone)
    move_to_grid(stream, times, unit, size)


@allocating
def move_to_grid(stream: Stream, times: np.ndarray, unit: int, size: int) -> None:
    """Lay a new grid through these times. Steps that follow from their times move to its nearest ones."""
    clock, course, zone = stream.clock, stream.course, stream.zone
    rows, has_rows_ahead = course.rows, course.ahead_first != NEVER
    first_time, newest_time = time_at(clock, zone, -clock.shift), time_at(clock, zone, clock.newest_index)
    ahead_from = time_at(clock, zone, course.ahead_first * has_rows_ahead)
    ahead_to = time_at(clock, zone, course.ahead_last * has_rows_ahead)
    lay_grid(clock, zone, times, unit, size, False)
    if can_move(stream):
        clock.shift = -index_of(stream, first_time)
        clock.newest_index = clock.trusted_index = index_of(stream, newest_time)
        clock.first_step, clock.next_step = 0, clock.newest_index + clock.shift + 1
        clock.sequence_start = 0
    else:
        restart_at(clock, min(index_of(stream, newest_time) + 1, index_of(stream, times[0])))
    clock.widest_gaps[0] = clock.widest_gaps[1] = 0
    begin_course(clock, course)
    course.rows = rows
    if has_rows_ahead:
        wait_ahead(course, index_of(stream, ahead_from), index_of(stream, ahead_to))
    stream.tally[MOVES] += 1


@inner_per_row
def hold(stream: Stream, time: int, source: int) -> None:
    """Keep a row among the held ones, in time order. Unless rows are merged, it amends one of the same time."""
    clock, held, position = stream.clock, stream.held, 0
    while position < clock.held and clock.held_times[position] < time + stream.rules.aggregate:
        position += 1
    if position < clock.held and clock.held_times[position] == time:
        stream.tally[LATE] += 1
        stream.tally[SHARED] += held[position] >= 0
        stream.amends[source] = source - held[position]
    else:
        for later in range(clock.held, position, -1):
            clock.held_times[later], held[later] = clock.held_times[later - 1], held[later - 1]
        clock.held += 1
    clock.held_times[position], held[position] = time, source


@inner_per_row
def emit_held(stream: Stream, doubts_the_last: bool) -> None:
    clock, held, count = stream.clock, stream.held, stream.clock.held
    clock.held = 0
    for position in range(count):
        time = clock.held_times[position]
        index = index_of(stream, time)
        if doubts_the_last and position == count - 1 and index > clock.newest_index + plausible_jump(clock):
            clock.held, clock.held_times[0], held[0] = 1, time, held[position]
        else:
            emit(stream, index, time, held[position])


@inner_per_row
def _judge_suspects(stream: Stream, index: int) -> None:
    """A new row that lies well before the held ones shows that the stream has not jumped."""
    clock, reach = stream.clock, plausible_jump(stream.clock)
    first, near = index_of(stream, clock.held_times[0]), clock.newest_index + reach
    if first > near and (index <= near or index < first - reach):
        for position in range(clock.held):
            time = clock.held_times[position]
            if _may_wait_alone(stream, index_of(stream, time), index):
                put(stream, stream.held[position], ASIDE, time)
                stream.tally[MOVES] += 1
        clock.held = 0


@inner_per_row
def _suspect(stream: Stream, time: int, source: int) -> None:
    """A second row confirms a jump. One that would cost the history, or the grid, needs `SUSPECT_ROWS`."""
    clock = stream.clock
    hold(stream, time, source)
    is_slowing = _is_slowing(stream)
    is_grave = is_slowing or index_of(stream, clock.held_times[0]) - clock.newest_index > stream.rules.kept_steps
    if clock.held < (SUSPECT_ROWS if is_grave else 2):
        return
    if is_slowing and stream.course.strides >= SUSPECT_ROWS - 1:
        _lengthen_interval(stream)
    emit_held(stream, True)
