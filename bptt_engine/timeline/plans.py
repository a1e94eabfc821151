"""Plans wait under their times, since a stream may have no grid yet. They join its rows when their steps pass.

Rows are taken one by one, in the order that they came, so how they are cut into calls cannot matter.
"""

from typing import NamedTuple

import numpy as np

from bptt_engine.intervals import UNKNOWN
from bptt_engine.jit import inner, kernel, per_row
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import MOST_PLANS, Layout
from bptt_engine.state.plans import Plans
from bptt_engine.timeline.aggregation import PlacedRows, merge_into, merge_rules
from bptt_engine.timeline.clock import Clock, Zone, index_at, is_day_off, zone_table
from bptt_engine.timeline.stepping import PLAN
from bptt_engine.timeline.upcoming import Upcoming


class _Rules(NamedTuple):
    zone: Zone
    aggregate: bool
    merging: np.ndarray
    """How each column of several plans for one step is merged."""
    kept_steps: int


class _Queue(NamedTuple):
    """One stream's plans, in time order from `span[0]` up to `span[1]`."""

    times: np.ndarray
    values: np.ndarray
    span: np.ndarray
    merged: np.ndarray
    """(2, columns): the values that `_merge` found, and how many went into each."""
    unmatched: np.ndarray
    """(1,): the plans that were taken off, and that no step got."""


class Joined(NamedTuple):
    rows: PlacedRows
    """With the plans for their steps filled in, and a row for each passed step that had only a plan."""
    only_fills: np.ndarray
    """(rows,) which are of that second kind."""
    plans: Plans
    """Those that go on waiting."""
    changed: np.ndarray
    """(streams,) whether its plans did."""
    unmatched: int
    """Plans that were given up."""


class Clocks(NamedTuple):
    """The streams', before and after their rows were placed."""

    before: np.ndarray
    after: np.ndarray


def plans_ahead(spec: ModelSpec, layout: Layout, plans: Plans, upcoming: Upcoming) -> np.ndarray:
    """(streams, horizon, future covariates): what is planned for the steps of each forecast, or NaN."""
    planned = _by_step(plans, upcoming.clocks, upcoming.first_indexes, spec.horizon, plan_rules(spec, layout))
    return planned[..., [spec.columns.index(name) for name in spec.future_covariates]]


def plan_rules(spec: ModelSpec, layout: Layout) -> _Rules:
    merging = merge_rules(spec, layout)[: len(spec.columns)]
    return _Rules(zone_table(spec.timezone), spec.aggregate is not None, merging, layout.kept_steps)


@inner
def _new_queue(times: np.ndarray, values: np.ndarray) -> _Queue:
    return _Queue(times, values, np.zeros(2, np.int64), np.empty((2, values.shape[1])), np.zeros(1, np.int64))


@per_row
def _index(clock: Clock, rules: _Rules, time: int) -> int:
    """A lone row whose sequence ended has a step and no grid. Then only its own time is of that step."""
    return time if clock.unit == UNKNOWN else index_at(clock, rules.zone, time, rules.aggregate)


@per_row
def _merge(queue: _Queue, first: int, stop: int, clock: Clock, rules: _Rules) -> None:
    values, counts = queue.merged[0], queue.merged[1]
    for column in range(len(values)):
        values[column], counts[column] = np.nan, 0
    for plan in range(first, stop):
        if rules.aggregate or not is_day_off(clock, rules.zone, queue.times[plan]):
            merge_into(values, counts, queue.values[plan], rules.merging, 0.0)
        else:
            queue.unmatched[0] += 1


@per_row
def _take_step(queue: _Queue, clock: Clock, rules: _Rules) -> int:
    """Take off and merge the plans of the earliest step, and return its index."""
    first = stop = queue.span[0]
    index = _index(clock, rules, queue.times[first])
    while stop < queue.span[1] and _index(clock, rules, queue.times[stop]) == index:
        stop += 1
    _merge(queue, first, stop, clock, rules)
    queue.span[0] = stop
    return index


@per_row
def _move(queue: _Queue, first: int, stop: int, to: int) -> None:
    count = 0 if to == first else stop - first
    for turn in range(count):
        offset = count - 1 - turn if to > first else turn  # The two stretches may overlap.
        queue.times[to + offset] = queue.times[first + offset]
        for column in range(queue.values.shape[1]):
            queue.values[to + offset, column] = queue.values[first + offset, column]


@per_row
def _add(queue: _Queue, time: int, values: np.ndarray, clock: Clock, rules: _Rules, by_step: bool) -> None:
    """Replace the values of the plans for this time or, with `by_step`, for its step."""
    head, tail = queue.span[0], queue.span[1]
    first, stop = head, tail
    while first < stop:
        middle = (first + stop) // 2
        first, stop = (middle + 1, stop) if queue.times[middle] < time else (first, middle)
    stop += stop < tail and queue.times[stop] == time
    if by_step:
        index = _index(clock, rules, time)
        while first > head and _index(clock, rules, queue.times[first - 1]) == index:
            first -= 1
        while stop < tail and _index(clock, rules, queue.times[stop]) == index:
            stop += 1
        _merge(queue, first, stop, clock, rules)
    for column in range(queue.values.shape[1]):
        if not by_step:
            queue.merged[0, column] = queue.values[first, column] if stop > first else np.nan
        if not np.isnan(values[column]):
            queue.merged[0, column] = values[column]
    _move(queue, stop, tail, first + 1)
    queue.times[first] = time
    for column in range(queue.values.shape[1]):
        queue.values[first, column] = queue.merged[0, column]
    queue.span[1] = min(first + 1 + tail - stop, head + MOST_PLANS)
    queue.unmatched[0] += first + 1 + tail - stop - queue.span[1]


@per_row
def _fill(row: np.ndarray, values: np.ndarray) -> None:
    for column in range(len(values)):
        if np.isnan(row[column]):
            row[column] = values[column]


@per_row
def _has_passed(queue: _Queue, clock: Clock, rules: _Rules, stop_index: int) -> bool:
    return queue.span[0] < queue.span[1] and _index(clock, rules, queue.times[queue.span[0]]) < stop_index


@per_row
def _pass_steps(
    queue: _Queue, clock: Clock, rules: _Rules, steps: tuple[int, int], shift: int, out: PlacedRows, filled: int
) -> int:
    """Take off the plans before `steps[1]`. Those from `steps[0]` on become rows of `out`; return its new length."""
    while _has_passed(queue, clock, rules, steps[1] - shift):
        first, unmatched = queue.span[0], queue.unmatched[0]
        step = _take_step(queue, clock, rules) + shift
        if step >= max(steps[0], steps[1] - rules.kept_steps):
            out.steps[filled] = step
            _fill(out.values[filled], queue.merged[0])
            filled += 1
        else:
            queue.unmatched[0] = unmatched + queue.span[0] - first
    return filled


@kernel
def join_plans(rows: PlacedRows, times: np.ndarray, plans: Plans, clocks: Clocks, rules: _Rules) -> Joined:
    """Take the new plans out of placed rows."""
    before, after = clocks
    most, columns = len(rows.steps) + len(plans.times), plans.values.shape[1]
    out = PlacedRows(
        np.zeros_like(rows.counts), rows.ends, np.empty(most, np.int64), np.full((most, rows.values.shape[1]), np.nan)
    )
    queue = _new_queue(np.empty(most, np.int64), np.empty((most, columns)))
    only_fills, changed = np.ones(most, np.bool_), np.zeros(len(rows.counts), np.bool_)
    kept_counts = np.zeros_like(rows.counts)
    first_row = first_plan = filled = kept = 0
    for stream in range(len(rows.counts)):
        clock, begin = after[stream], filled
        _load(queue, plans, first_plan, plans.counts[stream], kept)
        has_grid = before[stream].unit != UNKNOWN
        is_open = rules.aggregate and before[stream].in_sequence != 0
        unpassed = before[stream].next_step - is_open
        for row in range(first_row, first_row + rows.counts[stream]):
            step = rows.steps[row]
            if step == PLAN:
                _add(queue, times[row], rows.values[row], clock, rules, has_grid and not rules.aggregate)
                changed[stream] = True
                continue
            is_new, index = step >= unpassed, _index(clock, rules, times[row])
            if is_new:
                filled = _pass_steps(queue, clock, rules, (unpassed, step), step - index, out, filled)
                has_grid, is_open, unpassed = True, rules.aggregate, step + (not rules.aggregate)
            out.steps[filled], only_fills[filled] = step, False
            _fill(out.values[filled], rows.values[row])
            if is_new and not is_open and _has_passed(queue, clock, rules, index + 1):
                _take_step(queue, clock, rules)
                _fill(out.values[filled], queue.merged[0])
            filled += 1
        if is_open and rows.ends[stream]:
            shift = unpassed - clock.newest_index
            filled = _pass_steps(queue, clock, rules, (unpassed, unpassed + 1), shift, out, filled)

        out.counts[stream], kept_counts[stream] = filled - begin, queue.span[1] - queue.span[0]
        changed[stream] |= kept_counts[stream] != plans.counts[stream]
        _move(queue, queue.span[0], queue.span[1], kept)
        first_row += rows.counts[stream]
        first_plan += plans.counts[stream]
        kept += kept_counts[stream]
    joined = PlacedRows(out.counts, out.ends, out.steps[:filled], out.values[:filled])
    waiting = Plans(kept_counts, queue.times[:kept], queue.values[:kept])
    return Joined(joined, only_fills[:filled], waiting, changed, queue.unmatched[0])


@per_row
def _load(queue: _Queue, plans: Plans, first: int, count: int, to: int) -> None:
    for offset in range(count):
        queue.times[to + offset] = plans.times[first + offset]
        for column in range(queue.values.shape[1]):
            queue.values[to + offset, column] = plans.values[first + offset, column]
    queue.span[0], queue.span[1] = to, to + count


@kernel
def _by_step(plans: Plans, clocks: np.ndarray, first_indexes: np.ndarray, horizon: int, rules: _Rules) -> np.ndarray:
    columns = plans.values.shape[1]
    planned = np.full((len(clocks), horizon, columns), np.nan)
    queue = _new_queue(plans.times, plans.values)
    for stream in range(len(clocks)):
        clock, first = clocks[stream], first_indexes[stream]
        queue.span[0] = queue.span[1]
        queue.span[1] += plans.counts[stream]
        while clock.unit != UNKNOWN and _has_passed(queue, clock, rules, first + horizon):
            ahead = _take_step(queue, clock, rules) - first
            if ahead >= 0:
                _fill(planned[stream, ahead], queue.merged[0])
    return planned
