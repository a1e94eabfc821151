"""Give a row whose time is believed its step, and move its stream's clock."""

from functools import partial
from typing import NamedTuple

import numpy as np

from bptt_engine.intervals import MICROSECONDS, MONTHS
from bptt_engine.jit import inlined, inner, inner_per_row
from bptt_engine.timeline.clock import Clock, Zone, index_at, time_at
from bptt_engine.timeline.course import NEVER, Course, keep_unseen, note_unseen, number_from, take_unseen

PLACED, ROWS_BEFORE_MOVE, LATE, SHARED, OLD, MOVES, AHEAD, TOO_OLD, FAR_AHEAD, REPLACED, DAYS_OFF, TALLIES = range(12)
"""What is counted for each stream. `grid.Placement` explains them."""
PLAN, ASIDE = -1, -2
"""These stand for the step of a plan, and of a row that lies before the kept history or ahead of its stream."""

USUAL_JUMP, USUAL_JUMP_OF_DAYS, USUAL_JUMP_OF_MONTHS = 64, 27, 11
"""In steps. The last two fall just short of a mistyped month and a mistyped year."""
REJOINING_STEPS = 8
"""Rows that wait ahead rejoin their stream when it has come this near."""

allocating = partial(inner, _nrt=True)
"""Or a kernel would inherit the ban on allocation from its caller."""


class Rules(NamedTuple):
    on_grid: bool
    unit: int
    size: int
    aggregate: bool
    ends_take_a_step: bool
    kept_steps: int


class Stream(NamedTuple):
    clock: Clock
    course: Course
    zone: Zone
    rules: Rules
    held: np.ndarray
    """The sources of the rows whose times the clock holds."""
    amends: np.ndarray
    out: np.ndarray
    tally: np.ndarray


@inlined
def index_of(stream: Stream, time: int) -> int:
    return index_at(stream.clock, stream.zone, time, stream.rules.aggregate)


@inlined
def plausible_jump(clock: Clock) -> int:
    """The most steps that a lone row may move the clock. A gap must have come twice to be usual."""
    on_calendar = USUAL_JUMP_OF_MONTHS if clock.unit == MONTHS else USUAL_JUMP_OF_DAYS
    least = USUAL_JUMP if clock.unit == MICROSECONDS else on_calendar
    return max(least, 2 * clock.widest_gaps[1])


@inlined
def can_move(stream: Stream) -> bool:
    """Whether every step still follows from its time, so that the history can be laid out anew."""
    return stream.clock.first_step <= 0 and not stream.rules.ends_take_a_step


@inlined
def open_step(clock: Clock, step: int) -> None:
    if not clock.in_sequence:
        clock.in_sequence, clock.sequence_start = 1, step
    clock.next_step = step + 1


@inner_per_row
def restart_at(clock: Clock, index: int) -> None:
    """Make `index` the next step, with no row yet to vouch for it."""
    clock.shift, clock.first_step = clock.next_step - index, clock.next_step
    clock.newest_index, clock.trusted_index, clock.newest_time = index - 1, NEVER, NEVER


@inlined
def put(stream: Stream, source: int, step: int, time: int) -> None:
    at = stream.tally[PLACED]
    stream.out[0, at], stream.out[1, at], stream.out[2, at] = source, step, time
    stream.tally[PLACED] += 1


@inner_per_row
def emit(stream: Stream, index: int, time: int, source: int) -> None:
    if index > stream.clock.newest_index:
        emit_new(stream, index, time, source)
    else:
        emit_late(stream, index, time, source)


@inlined
def emit_new(stream: Stream, index: int, time: int, source: int) -> None:
    clock, course = stream.clock, stream.course
    step, gap = index + clock.shift, index - clock.newest_index
    if gap > 1:
        note_unseen(course, clock.newest_index + 1, index)
        if gap > plausible_jump(clock):
            course.gap_from, course.gap_to = clock.newest_index, index
        if gap > stream.rules.kept_steps:
            course.oldest = index
    if gap > clock.widest_gaps[1]:
        clock.widest_gaps[1] = min(gap, clock.widest_gaps[0])
        clock.widest_gaps[0] = max(gap, clock.widest_gaps[0])
    if step > clock.first_step or clock.trusted_index != NEVER:
        clock.trusted_index = index
    clock.newest_index, clock.newest_time, course.gap_rows = index, max(clock.newest_time, time), 0
    open_step(clock, step)
    put(stream, source, step, time)
    if course.ahead_first != NEVER and index + REJOINING_STEPS >= course.ahead_first:
        rejoin(stream)


@inner_per_row
def emit_late(stream: Stream, index: int, time: int, source: int) -> None:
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
def _put_behind(stream: Stream, index: int, time: int, source: int) -> None:
    """A row for a step that has passed revises the history. One from before that is only learned, if it is new."""
    clock, course, tally = stream.clock, stream.course, stream.tally
    step = index + clock.shift
    is_kept = step >= clock.next_step - stream.rules.kept_steps and (index >= course.oldest or can_move(stream))
    if step < clock.first_step <= 0:
        if is_kept:
            note_unseen(course, index, clock.first_step - clock.shift)
        else:  # However small a page of history is, only this span shows that its rows are new.
            keep_unseen(course, index, clock.first_step - clock.shift)
        clock.first_step = step
    is_new = take_unseen(course, index, stream.rules.aggregate)
    if is_kept and step >= clock.first_step:
        if index < course.oldest:
            number_from(clock, index)
            course.oldest = index
            tally[MOVES] += 1
        put(stream, source, index + clock.shift, time)
    elif is_kept or not is_new:
        tally[TOO_OLD] += 1
    else:
        put(stream, source, ASIDE, time)
        tally[OLD] += 1


@inner_per_row
def rejoin(stream: Stream) -> None:
    clock, course = stream.clock, stream.course
    if course.ahead_last > clock.newest_index:
        clock.newest_index = clock.trusted_index = course.ahead_last
        clock.newest_time = time_at(clock, stream.zone, course.ahead_last)
        open_step(clock, course.ahead_last + clock.shift)
    course.ahead_first = course.ahead_last = course.gap_from = course.gap_to = NEVER
    stream.tally[MOVES] += 1
