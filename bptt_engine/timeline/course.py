"""What a settled clock remembers of the order in which rows came, and the moves that renumber or turn it back."""

from typing import Any

import numpy as np

from bptt_engine.jit import inner_per_row
from bptt_engine.timeline.cadence import GAP_JITTER
from bptt_engine.timeline.clock import Clock

Course = Any
"""One record of an array of `COURSE`, which shares its clock's bytes."""

NEVER = -(2**62)
_IN_USE = -(2**15)
"""As the top bytes of a time, this would lie 290,000 years back. So it tells a course from the times that were held."""
_MOST_ROWS = 2**30


@inner_per_row
def begin_course(clock: Clock, course: Course) -> None:
    course.mark, course.oldest, course.rows = _IN_USE, clock.newest_index + 1, min(clock.next_step, _MOST_ROWS)
    course.stride = course.strides = course.gap_rows = 0
    course.gap_from = course.gap_to = course.ahead_first = course.ahead_last = NEVER
    for span in range(len(course.unseen_first)):
        course.unseen_first[span] = course.unseen_stop[span] = 0


@inner_per_row
def has_course(course: Course) -> bool:
    """A clock that format 1 settled has none yet."""
    return course.mark == _IN_USE


@inner_per_row
def note_stride(course: Course, gap: int, rows: int) -> None:
    """Count rows that each lie `gap` steps after the one before."""
    course.rows = min(course.rows + rows, _MOST_ROWS)
    if abs(gap - course.stride) > GAP_JITTER * course.stride:
        course.stride, course.strides = gap, 0
    course.strides = min(course.strides + rows, np.iinfo(np.int16).max)


@inner_per_row
def note_unseen(course: Course, first: int, stop: int) -> None:
    """Remember that these indexes have had no row, unless the spans that are known are all wider."""
    narrowest = _narrowest_unseen(course)
    if course.unseen_stop[narrowest] - course.unseen_first[narrowest] < stop - first:
        keep_unseen(course, first, stop)


@inner_per_row
def keep_unseen(course: Course, first: int, stop: int) -> None:
    narrowest = _narrowest_unseen(course)
    course.unseen_first[narrowest], course.unseen_stop[narrowest] = first, stop


@inner_per_row
def _narrowest_unseen(course: Course) -> int:
    first, stop = course.unseen_first, course.unseen_stop
    return 1 if stop[1] - first[1] < stop[0] - first[0] else 0


@inner_per_row
def take_unseen(course: Course, index: int, stays_open: bool) -> bool:
    """Whether this index is known to have had no row. From now on it has had one, unless it `stays_open`."""
    for span in range(len(course.unseen_first)):
        first = course.unseen_first[span]
        if first <= index < course.unseen_stop[span]:
            course.unseen_first[span] = index + (not stays_open)
            note_unseen(course, first, index)
            return True
    return False


@inner_per_row
def can_wait_ahead(course: Course, first: int, last: int, kept_steps: int) -> bool:
    """Rows that wait ahead all rejoin their stream at once, so they must fit in its history together."""
    return course.ahead_first == NEVER or max(last, course.ahead_last) - min(first, course.ahead_first) < kept_steps


@inner_per_row
def wait_ahead(course: Course, first: int, last: int) -> None:
    course.ahead_first = first if course.ahead_first == NEVER else min(first, course.ahead_first)
    course.ahead_last = max(last, course.ahead_last)


@inner_per_row
def number_from(clock: Clock, index: int) -> None:
    """Make room for an index that lies before step 0."""
    missing = -(index + clock.shift)
    if missing > 0:
        clock.shift += missing
        clock.next_step += missing
        clock.first_step = min(clock.first_step + missing, 0)
        clock.sequence_start += missing * (clock.sequence_start > 0)


@inner_per_row
def turn_back(clock: Clock, course: Course, index: int) -> None:
    """Make `index` the next step. No row may lie between it and those that are taken off the stream."""
    number_from(clock, index)
    clock.newest_index, clock.newest_time, clock.next_step = index - 1, NEVER, index + clock.shift
    clock.sequence_start = min(clock.sequence_start, clock.next_step)
    clock.widest_gaps[0] = clock.widest_gaps[1]
    course.oldest, course.gap_from, course.gap_to = index, NEVER, NEVER
    for span in range(len(course.unseen_first)):
        course.unseen_stop[span] = max(course.unseen_first[span], min(course.unseen_stop[span], index))
