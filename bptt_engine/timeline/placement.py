"""The loop that gives each row its step. It decides row by row, so how rows are cut into calls cannot matter."""

from functools import partial
from typing import NamedTuple

import numpy as np

from bptt_engine.intervals import MICROSECONDS, MONTHS, UNKNOWN
from bptt_engine.jit import inlined, inner, inner_per_row, kernel
from bptt_engine.state.layout import HELD_ROWS, SUSPECT_ROWS
from bptt_engine.timeline.cadence import infer_interval, lay_grid
from bptt_engine.timeline.clock import Clock, Zone, index_at, is_day_off, time_at
from bptt_engine.timeline.course import (
    NEVER,
    Course,
    begin_course,
    can_wait_ahead,
    has_course,
    note_stride,
    note_unseen,
    number_from,
    take_unseen,
    turn_back,
    wait_ahead,
)

PLACED, LATE, SHARED, DETOURS, AHEAD, TOO_OLD, FAR_AHEAD, REPLACED, TALLIES = range(9)
"""What is counted for each stream. `grid.Placement` explains them."""
PLAN, ASIDE = -1, -2
"""These stand for the step of a plan, and of a row that lies before the kept history or ahead of its stream."""

REJOINING_STEPS = 8
"""Rows that wait ahead rejoin their stream when it has come this near."""
SLOW_STRIDES, SLOW_TO_EARLIER = 10, 4
"""An interval is too short once so many rows keep to a longer one, over so many steps for each earlier row."""

_allocating = partial(inner, _nrt=True)
"""Or a kernel would inherit the ban on allocation from its caller."""


class Rules(NamedTuple):
    on_grid: bool
    unit: int
    size: int
    aggregate: bool
    ends_take_a_step: bool
    kept_steps: int


class _Stream(NamedTuple):
    clock: Clock
    course: Course
    zone: Zone
    rules: Rules
    held: np.ndarray
    """The sources of the rows whose times the clock holds."""
    out: np.ndarray
    tally: np.ndarray


@inlined
def _index(stream: _Stream, time: int) -> int:
    return index_at(stream.clock, stream.zone, time, stream.rules.aggregate)


@inlined
def _plausible_jump(clock: Clock) -> int:
    """The most steps that a lone row may move the clock. A gap must have come twice to be usual."""
    # Just short of a mistyped year or month, where the interval is that long.
    least = 64 if clock.unit == MICROSECONDS else 11 if clock.unit == MONTHS else 27
    return max(least, 2 * clock.widest_gaps[1])


@inlined
def _can_move(stream: _Stream) -> bool:
    """Whether every step still follows from its time, so that the history can be laid out anew."""
    return stream.clock.first_step <= 0 and not stream.rules.ends_take_a_step


@inlined
def _open_step(clock: Clock, step: int) -> None:
    if not clock.in_sequence:
        clock.in_sequence, clock.sequence_start = 1, step
    clock.next_step = step + 1


@inner_per_row
def _restart_at(clock: Clock, index: int) -> None:
    """Make `index` the next step, with no row yet to vouch for it."""
    clock.shift, clock.first_step = clock.next_step - index, clock.next_step
    clock.newest_index, clock.trusted_index, clock.newest_time = index - 1, NEVER, NEVER


@inlined
def _put(stream: _Stream, source: int, step: int, time: int) -> None:
    at = stream.tally[PLACED]
    stream.out[0, at], stream.out[1, at], stream.out[2, at] = source, step, time
    stream.tally[PLACED] += 1


@inner_per_row
def _emit(stream: _Stream, index: int, time: int, source: int) -> None:
    if index > stream.clock.newest_index:
        _emit_new(stream, index, time, source)
    else:
        _emit_late(stream, index, time, source)


@inlined
def _emit_new(stream: _Stream, index: int, time: int, source: int) -> None:
    clock, course = stream.clock, stream.course
    step, gap = index + clock.shift, index - clock.newest_index
    if gap > 1:
        note_unseen(course, clock.newest_index + 1, index)
        if gap > _plausible_jump(clock):
            course.gap_from, course.gap_to = clock.newest_index, index
        if gap > stream.rules.kept_steps:
            course.oldest = index
    if gap > clock.widest_gaps[1]:
        clock.widest_gaps[1] = min(gap, clock.widest_gaps[0])
        clock.widest_gaps[0] = max(gap, clock.widest_gaps[0])
    if step > clock.first_step or clock.trusted_index != NEVER:
        clock.trusted_index = index
    clock.newest_index, clock.newest_time, course.gap_rows = index, max(clock.newest_time, time), 0
    _open_step(clock, step)
    _put(stream, source, step, time)
    if course.ahead_first != NEVER and index + REJOINING_STEPS >= course.ahead_first:
        _rejoin(stream)


@inner_per_row
def _emit_late(stream: _Stream, index: int, time: int, source: int) -> None:
    clock, rules, tally = stream.clock, stream.rules, stream.tally
    is_newest, previous = index == clock.newest_index, tally[PLACED] - 1
    if clock.trusted_index < index and (rules.aggregate or not is_newest):
        clock.trusted_index = clock.newest_index
    if not (is_newest and rules.aggregate and clock.in_sequence):
        tally[LATE] += 1
        follows_its_twin = previous >= 0 and stream.out[1, previous] == index + clock.shift >= 0
        is_later = is_newest and time > clock.newest_time
        tally[SHARED] += follows_its_twin or is_later
        if not rules.aggregate:
            tally[REPLACED] += stream.out[2, previous] != time if follows_its_twin else is_later
    clock.newest_time = max(clock.newest_time, time)
    _put_behind(stream, index, time, source)


@inner_per_row
def _put_behind(stream: _Stream, index: int, time: int, source: int) -> None:
    """A row for a step that has passed revises the history. One from before that is only learned, if it is new."""
    clock, course, tally = stream.clock, stream.course, stream.tally
    step = index + clock.shift
    if step < clock.first_step <= 0:
        note_unseen(course, index, clock.first_step - clock.shift)
        clock.first_step = step
    is_new = take_unseen(course, index, stream.rules.aggregate)
    is_kept = step >= clock.next_step - stream.rules.kept_steps and (index >= course.oldest or _can_move(stream))
    if is_kept and step >= clock.first_step:
        if index < course.oldest:
            number_from(clock, index)
            course.oldest = index
            tally[DETOURS] += 1
        _put(stream, source, index + clock.shift, time)
    elif is_kept or not is_new:
        tally[TOO_OLD] += 1
    else:
        _put(stream, source, ASIDE, time)
        tally[DETOURS] += 1


@inner_per_row
def _rejoin(stream: _Stream) -> None:
    clock, course = stream.clock, stream.course
    if course.ahead_last > clock.newest_index:
        clock.newest_index = clock.trusted_index = course.ahead_last
        clock.newest_time = time_at(clock, stream.zone, course.ahead_last)
        _open_step(clock, course.ahead_last + clock.shift)
    course.ahead_first = course.ahead_last = course.gap_from = course.gap_to = NEVER
    stream.tally[DETOURS] += 1


@inner_per_row
def _may_wait_alone(stream: _Stream, index: int, stream_at: int) -> bool:
    """A row that its stream has contradicted may have come early. Beyond a history's length, its time is wrong."""
    kept_steps = stream.rules.kept_steps
    if _can_move(stream) and index - stream_at < kept_steps and can_wait_ahead(stream.course, index, index, kept_steps):
        wait_ahead(stream.course, index, index)
        stream.tally[AHEAD] += 1
        return True
    stream.tally[FAR_AHEAD] += 1
    return False


@inner_per_row
def _doubt_the_newest(stream: _Stream, index: int) -> None:
    """Turn the clock back if rows go on from before a jump, and outnumber the steps after it."""
    clock, course, reach = stream.clock, stream.course, _plausible_jump(stream.clock)
    if clock.trusted_index < index < clock.newest_index - reach:
        if not _can_move(stream):
            _restart_at(clock, index)
            begin_course(clock, course)
            return
        _may_wait_alone(stream, clock.newest_index, index)
    elif course.gap_from < index < course.gap_to:
        course.gap_rows = course.gap_rows + 1 if index - course.gap_from <= reach else 1
        course.gap_from, after = index, clock.newest_index + 1 - course.gap_to
        fits = can_wait_ahead(course, course.gap_to, clock.newest_index, stream.rules.kept_steps)
        if not (course.gap_rows > after and index < course.gap_to - reach and fits and _can_move(stream)):
            return
        wait_ahead(course, course.gap_to, clock.newest_index)
        stream.tally[AHEAD] += after
    else:
        return
    turn_back(clock, course, index)
    stream.tally[DETOURS] += 1


@inlined
def _is_slowing(stream: _Stream) -> bool:
    """Whether the newest rows suggest that an inferred interval is too short."""
    course = stream.course
    if course.stride < 2 or stream.rules.unit != UNKNOWN or course.ahead_first != NEVER or not _can_move(stream):
        return False
    is_steady = course.strides > SLOW_STRIDES or course.stride > _plausible_jump(stream.clock)
    return is_steady and course.stride * (course.strides + SUSPECT_ROWS) >= SLOW_TO_EARLIER * (
        course.rows - course.strides
    )


@_allocating
def _lengthen_interval(stream: _Stream) -> None:
    """Lay a new grid through the held rows. The steps so far move to its nearest ones."""
    clock, zone, rows = stream.clock, stream.zone, stream.course.rows
    times = clock.held_times[: clock.held].copy()
    first_time, newest_time = time_at(clock, zone, -clock.shift), time_at(clock, zone, clock.newest_index)
    unit, size = infer_interval(times, zone)
    lay_grid(clock, zone, times, unit, size, False)
    clock.shift = -_index(stream, first_time)
    clock.newest_index = clock.trusted_index = _index(stream, newest_time)
    clock.first_step, clock.next_step = 0, clock.newest_index + clock.shift + 1
    clock.sequence_start = clock.widest_gaps[0] = clock.widest_gaps[1] = 0
    begin_course(clock, stream.course)
    stream.course.rows = rows
    stream.tally[DETOURS] += 1


@inner_per_row
def _hold(stream: _Stream, time: int, source: int) -> None:
    """Keep a row among the held ones, in time order. Unless rows are merged, it replaces one of the same time."""
    clock, held, position = stream.clock, stream.held, 0
    while position < clock.held and clock.held_times[position] < time + stream.rules.aggregate:
        position += 1
    if position < clock.held and clock.held_times[position] == time:
        stream.tally[LATE] += 1
        stream.tally[SHARED] += held[position] >= 0
    else:
        for later in range(clock.held, position, -1):
            clock.held_times[later], held[later] = clock.held_times[later - 1], held[later - 1]
        clock.held += 1
    clock.held_times[position], held[position] = time, source


@inner_per_row
def _emit_held(stream: _Stream, doubts_the_last: bool) -> None:
    clock, held, count = stream.clock, stream.held, stream.clock.held
    clock.held = 0
    for position in range(count):
        time = clock.held_times[position]
        index = _index(stream, time)
        if doubts_the_last and position == count - 1 and index > clock.newest_index + _plausible_jump(clock):
            clock.held, clock.held_times[0], held[0] = 1, time, held[position]
        else:
            _emit(stream, index, time, held[position])


@inner_per_row
def _judge_suspects(stream: _Stream, index: int) -> None:
    """A new row that lies well before the held ones shows that the stream has not jumped."""
    clock, reach = stream.clock, _plausible_jump(stream.clock)
    first, near = _index(stream, clock.held_times[0]), clock.newest_index + reach
    if first > near and (index <= near or index < first - reach):
        for position in range(clock.held):
            time = clock.held_times[position]
            if _may_wait_alone(stream, _index(stream, time), index):
                _put(stream, stream.held[position], ASIDE, time)
                stream.tally[DETOURS] += 1
        clock.held = 0


@inner_per_row
def _suspect(stream: _Stream, time: int, source: int) -> None:
    """A second row confirms a jump. One that would cost the history, or the grid, needs `SUSPECT_ROWS`."""
    clock = stream.clock
    _hold(stream, time, source)
    is_slowing = _is_slowing(stream)
    is_grave = is_slowing or _index(stream, clock.held_times[0]) - clock.newest_index > stream.rules.kept_steps
    if clock.held < (SUSPECT_ROWS if is_grave else 2):
        return
    if is_slowing and stream.course.strides >= SUSPECT_ROWS - 1:
        _lengthen_interval(stream)
    _emit_held(stream, True)


@inner_per_row
def _offer(stream: _Stream, time: int, source: int) -> None:
    """Place a row on a settled grid. One that jumps far ahead is held until later rows judge it."""
    clock, index = stream.clock, _index(stream, time)
    if index <= clock.newest_index:
        _doubt_the_newest(stream, index)
    if index <= clock.newest_index:
        _emit_late(stream, index, time, source)
        return
    if clock.held:
        _judge_suspects(stream, index)
    front = _index(stream, clock.held_times[clock.held - 1]) if clock.held else clock.newest_index
    if index > front:
        note_stride(stream.course, index - front)
    if clock.held or (index > front + 1 and (index > front + _plausible_jump(clock) or _is_slowing(stream))):
        _suspect(stream, time, source)
    else:
        _emit_new(stream, index, time, source)


@inner_per_row
def _offer_plan(stream: _Stream, time: int, source: int) -> None:
    """Place a row that has future covariates and no target. It never moves the clock on."""
    clock, out, tally, aggregate = stream.clock, stream.out, stream.tally, stream.rules.aggregate
    if clock.unit == UNKNOWN:
        tally[LATE] += clock.held > 0 and time <= clock.held_times[clock.held - 1]
        _put(stream, source, PLAN, time)
        return
    if not aggregate and is_day_off(clock, stream.zone, time):  # It would replace its Friday's values.
        return
    index = _index(stream, time)
    is_open = aggregate and clock.in_sequence != 0
    if index > clock.newest_index - is_open:
        previous = tally[PLACED] - 1
        if previous >= 0 and out[1, previous] == PLAN and out[2, previous] != time:
            tally[SHARED] += _index(stream, out[2, previous]) == index
        _put(stream, source, PLAN, time)
        return
    tally[LATE] += 1
    if index + clock.shift >= max(0, clock.first_step, clock.next_step - stream.rules.kept_steps):
        _put(stream, source, index + clock.shift, time)
    else:
        tally[TOO_OLD] += 1


@inner_per_row
def _await_interval(stream: _Stream, time: int, source: int) -> None:
    """Hold a row until the interval is known. Until then, only a lone row whose sequence ended can have a step."""
    clock = stream.clock
    if not clock.next_step or time > clock.newest_time:
        _hold(stream, time, source)
        return
    stream.tally[LATE] += 1
    if time == clock.newest_time and not stream.rules.ends_take_a_step:
        _put(stream, source, clock.next_step - 1, time)
    else:
        stream.tally[TOO_OLD] += 1


@_allocating
def _release(stream: _Stream) -> None:
    """Settle the grid on the held rows, and place them."""
    clock, zone, rules = stream.clock, stream.zone, stream.rules
    times, sources = clock.held_times[: clock.held].copy(), stream.held[: clock.held].copy()
    unit, size = (rules.unit, rules.size) if rules.unit else infer_interval(times, zone)
    lay_grid(clock, zone, times, unit, size, rules.aggregate)
    _restart_at(clock, _index(stream, times[0]))
    clock.held = 0
    begin_course(clock, stream.course)
    for position in range(len(times)):
        _offer(stream, times[position], sources[position])


@inner_per_row
def _end(stream: _Stream) -> None:
    """No later row can speak for the held ones, so they take their steps now."""
    clock, course, rules = stream.clock, stream.course, stream.rules
    if clock.unit == UNKNOWN and clock.held > 1:
        _release(stream)
    if clock.unit == UNKNOWN and clock.held:
        _restart_at(clock, clock.newest_index + 1)
        clock.origin = clock.newest_time = clock.held_times[0]
        clock.newest_index, clock.held = clock.newest_index + 1, 0
        _put(stream, stream.held[0], clock.next_step, clock.origin)
        _open_step(clock, clock.next_step)
    elif clock.held:
        if clock.held > 1:
            _emit_held(stream, True)
        trusted, is_lone = clock.trusted_index, clock.held > 0
        _emit_held(stream, False)
        if is_lone and clock.newest_index == course.gap_to:
            clock.trusted_index = trusted
    if clock.unit != UNKNOWN and course.ahead_first != NEVER:
        _rejoin(stream)
    if clock.in_sequence and rules.ends_take_a_step:
        clock.next_step += 1
        clock.shift += 1
        clock.first_step = clock.next_step
    clock.in_sequence = 0


@kernel
def place_rows(
    clocks: np.ndarray,
    courses: np.ndarray,
    zone: Zone,
    counts: np.ndarray,
    ends: np.ndarray,
    times: np.ndarray,
    plan_like: np.ndarray,
    packed_rules: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return sources, steps and times (3, placed), held sources (streams, HELD_ROWS) and tallies (streams, TALLIES)."""
    on_grid, unit, size, aggregate, ends_take_a_step, kept_steps = packed_rules
    rules = Rules(on_grid != 0, unit, size, aggregate != 0, ends_take_a_step != 0, kept_steps)
    most = 0
    for at in range(len(counts)):
        most += counts[at] + clocks[at].held
    placed = np.empty((3, most), np.int64)
    held_sources = np.zeros((len(counts), HELD_ROWS), np.int64)
    tallies = np.zeros((len(counts), TALLIES), np.int64)
    first = filled = 0
    for at in range(len(counts)):
        stream = _Stream(clocks[at], courses[at], zone, rules, held_sources[at], placed[:, filled:], tallies[at])
        _place_stream(stream, first, first + counts[at], times, plan_like)
        if ends[at]:
            _end(stream)
        first += counts[at]
        filled += stream.tally[PLACED]
    return placed[:, :filled], held_sources, tallies


@inner_per_row
def _place_stream(stream: _Stream, first: int, stop: int, times: np.ndarray, plan_like: np.ndarray) -> None:
    clock = stream.clock
    for position in range(clock.held):
        stream.held[position] = -1 - position
    if clock.unit != UNKNOWN and not has_course(stream.course):
        begin_course(clock, stream.course)
        stream.course.oldest = clock.first_step - clock.shift if not _can_move(stream) else stream.course.oldest
    for row in range(first, stop):
        if not stream.rules.on_grid:
            _put(stream, row, clock.next_step, 0)
            _open_step(clock, clock.next_step)
        elif plan_like[row]:
            _offer_plan(stream, times[row], row)
        elif clock.unit == UNKNOWN:
            _await_interval(stream, times[row], row)
            if clock.held == HELD_ROWS or (clock.held and stream.rules.unit != UNKNOWN):
                _release(stream)
        else:
            _offer(stream, times[row], row)
