"""Merge the rows that share a step."""

from typing import NamedTuple

import numpy as np

from bptt_engine.intervals import BUSINESS_DAYS, DAY, DAYS, MICROSECONDS, MONTHS, parse_interval
from bptt_engine.jit import kernel, per_row
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import Layout, OpenStep

LAST, MEAN, SUM, MIN, MAX, COUNT = range(6)
_BY_NAME = {"last": LAST, "mean": MEAN, "sum": SUM, "min": MIN, "max": MAX, "count": COUNT}
STAMPS = 2**31
"""A stamp orders the rows of one step in 32 bits. It goes round, from this number on; any lower one is unknown."""
_LONGEST_UNIT = {MICROSECONDS: 1, DAYS: 2 * DAY, BUSINESS_DAYS: 4 * DAY, MONTHS: 32 * DAY}


class PlacedRows(NamedTuple):
    """Rows with their steps, grouped by stream, in the order to apply them."""

    counts: np.ndarray
    ends: np.ndarray
    """(streams,) whether the sequence is complete after these rows."""
    steps: np.ndarray
    values: np.ndarray


def merge_rules(spec: ModelSpec, layout: Layout) -> np.ndarray:
    """How each column is merged. Categories and times can only be replaced."""
    rules = np.full(layout.width, _BY_NAME[spec.aggregate or "last"])
    if spec.aggregate in ("sum", "count"):
        # A price that was summed over a day's orders would tell their number, and match no plan.
        rules[[layout.columns.index(name) for name in spec.future_covariates]] = MEAN
    rules[layout.categorical] = rules[len(layout.columns) :] = LAST
    return rules


def stamp_microseconds(spec: ModelSpec) -> int:
    """The time that one stamp stands for. A step has at most half of all stamps."""
    assert spec.interval is not None
    unit, size = parse_interval(spec.interval)
    return -(-_LONGEST_UNIT[unit] * size // (STAMPS // 2))


def stamps_at(spec: ModelSpec, times: np.ndarray) -> np.ndarray:
    return STAMPS + times // stamp_microseconds(spec) % STAMPS


def blank_step(spec: ModelSpec, layout: Layout) -> np.ndarray:
    """The values of a step that has no row. Nothing sums to zero, but an outcome stays unknown."""
    blank = np.full(layout.width, np.nan)
    if spec.aggregate in ("sum", "count"):
        blank[merge_rules(spec, layout) == _BY_NAME[spec.aggregate]] = 0
    if spec.aggregate == "sum":
        blank[layout.numeric_outcomes] = np.nan
    return blank


class Merging(NamedTuple):
    """What `merge_rules` and `blank_step` give."""

    rules: np.ndarray
    blank: np.ndarray


class Merged(NamedTuple):
    rows: PlacedRows
    """One for each step that was completed, and each late row as it came, with its stamp as a last column."""
    is_new: np.ndarray
    """(rows,) which are the first of their step."""
    weights: np.ndarray
    """(rows, columns): the `MERGED_ROWS` of each value of those."""


@kernel
def aggregate(
    rows: PlacedRows,
    only_fills: np.ndarray,
    merging: Merging,
    streams: np.ndarray,
    next_steps: np.ndarray,
    open_step: OpenStep,
) -> Merged:
    """A step stays open until a later row, or the end, shows that it is complete.

    The rows have their stamps as a last column. One that `only_fills` gives just the values that no other row did.
    """
    rules, blank = merging
    counts = np.zeros_like(rows.counts)
    steps = np.empty(len(rows.steps) + len(streams), np.int64)
    values, weights = np.zeros((len(steps), len(rules) + 1)), np.empty((len(steps), len(rules)))
    is_new = np.ones(len(steps), np.bool_)
    row = out = 0
    for index, stream in enumerate(streams):
        begin, closed = out, next_steps[stream]
        for offset in range(rows.counts[index] + rows.ends[index]):
            ending = offset == rows.counts[index]
            if open_step.stop[stream] and (ending or rows.steps[row] >= open_step.stop[stream]):
                closed = open_step.stop[stream]
                steps[out] = closed - 1
                for column in range(len(rules)):
                    values[out, column] = open_step.values[stream, column]
                    weights[out, column] = open_step.counts[stream, column]
                open_step.stop[stream] = 0
                out += 1
            if ending:
                break
            if rows.steps[row] < max(closed, open_step.stop[stream] - 1):
                steps[out], is_new[out] = rows.steps[row], rows.steps[row] >= closed
                closed = max(closed, rows.steps[row] + 1)
                stamp = values[out, -1] = 0 if only_fills[row] else rows.values[row, -1]
                for column, rule in enumerate(rules):
                    value = rows.values[row, column]
                    is_blank = np.isnan(value) and (rule == COUNT or only_fills[row])
                    values[out, column] = blank[column] if is_blank else value
                    weights[out, column] = 0 if np.isnan(value) else stamp if rule == LAST else 1
                out += 1
            else:
                _add_row(open_step, stream, rows.values[row], merging, only_fills[row])
                open_step.stop[stream] = rows.steps[row] + 1
            row += 1
        counts[index] = out - begin
    return Merged(PlacedRows(counts, rows.ends, steps[:out], values[:out]), is_new[:out], weights[:out])


@kernel
def _add_row(open_step: OpenStep, stream: int, row: np.ndarray, merging: Merging, only_fills: bool) -> None:
    rules, blank = merging
    values, counts = open_step.values[stream], open_step.counts[stream]
    for column, rule in enumerate(rules):
        if not open_step.stop[stream]:
            values[column] = blank[column] if rule == COUNT or only_fills else np.nan
            counts[column] = 0
        if only_fills and not counts[column] and not np.isnan(row[column]):
            values[column], counts[column] = row[column], 1
    if not only_fills:
        merge_into(values, counts, row, rules, row[-1])


@per_row
def merge_into(values: np.ndarray, counts: np.ndarray, row: np.ndarray, rules: np.ndarray, stamp: float) -> None:
    """Add a row to `values`, whose weights are `counts`."""
    for column in range(len(rules)):
        if not np.isnan(row[column]):
            values[column], counts[column] = merge(rules[column], values[column], counts[column], row[column], stamp)


@kernel
def merge(rule: int, so_far: float, weight: float, value: float, stamp: float) -> tuple[float, float]:
    """A step's value and weight after one more row. Under `COUNT`, `value` is how many rows that stands for."""
    if rule == LAST:
        is_earlier = min(weight, stamp) >= STAMPS and (stamp - weight) % STAMPS > STAMPS // 2
        return (so_far, weight) if is_earlier else (value, max(stamp, 1.0))
    if weight == 0:
        return value, 1.0
    if rule == MEAN:
        return so_far + (value - so_far) / (weight + 1), weight + 1
    if rule in (SUM, COUNT):
        return so_far + value, weight + 1
    return min(so_far, value) if rule == MIN else max(so_far, value), weight + 1
