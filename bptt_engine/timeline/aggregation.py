"""Merge the rows that share a step."""

from typing import NamedTuple

import numpy as np

from bptt_engine.jit import kernel, per_row
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import Layout, OpenStep

LAST, MEAN, SUM, MIN, MAX, COUNT = range(6)
_BY_NAME = {"last": LAST, "mean": MEAN, "sum": SUM, "min": MIN, "max": MAX, "count": COUNT}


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


def blank_step(spec: ModelSpec, layout: Layout) -> np.ndarray:
    """The values of a step that has no row. Nothing sums to zero, but an outcome stays unknown."""
    blank = np.full(layout.width, np.nan)
    if spec.aggregate in ("sum", "count"):
        blank[merge_rules(spec, layout) == _BY_NAME[spec.aggregate]] = 0
    if spec.aggregate == "sum":
        blank[layout.numeric_outcomes] = np.nan
    return blank


class Merged(NamedTuple):
    rows: PlacedRows
    """One for each step that was completed, and each late row as it came."""
    is_new: np.ndarray
    """(rows,) which are the first of their step."""
    weights: np.ndarray
    """(rows, columns): how many went into each value of those."""


@kernel
def aggregate(
    rows: PlacedRows,
    only_fills: np.ndarray,
    rules: np.ndarray,
    blank: np.ndarray,
    streams: np.ndarray,
    next_steps: np.ndarray,
    open_step: OpenStep,
) -> Merged:
    """A step stays open until a later row, or the end, shows that it is complete.

    A row that `only_fills` gives its step just the values that no other row did.
    """
    counts = np.zeros_like(rows.counts)
    steps = np.empty(len(rows.steps) + len(streams), np.int64)
    values, weights = np.empty((len(steps), len(rules))), np.empty((len(steps), len(rules)))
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
                for column, rule in enumerate(rules):
                    value = rows.values[row, column]
                    is_blank = np.isnan(value) and (rule == COUNT or only_fills[row])
                    values[out, column] = blank[column] if is_blank else value
                    weights[out, column] = not np.isnan(value)
                out += 1
            else:
                _add_row(open_step, stream, rows.values[row], rules, blank, only_fills[row])
                open_step.stop[stream] = rows.steps[row] + 1
            row += 1
        counts[index] = out - begin
    return Merged(PlacedRows(counts, rows.ends, steps[:out], values[:out]), is_new[:out], weights[:out])


@kernel
def _add_row(
    open_step: OpenStep, stream: int, row: np.ndarray, rules: np.ndarray, blank: np.ndarray, only_fills: bool
) -> None:
    values, counts = open_step.values[stream], open_step.counts[stream]
    for column, rule in enumerate(rules):
        if not open_step.stop[stream]:
            values[column] = blank[column] if rule == COUNT or only_fills else np.nan
            counts[column] = 0
        if only_fills and not counts[column] and not np.isnan(row[column]):
            values[column], counts[column] = row[column], 1
    if not only_fills:
        merge_into(values, counts, row, rules)


@per_row
def merge_into(values: np.ndarray, counts: np.ndarray, row: np.ndarray, rules: np.ndarray) -> None:
    """Add a row to `values`, each of which stands for `counts` earlier ones."""
    for column in range(len(rules)):
        if not np.isnan(row[column]):
            counts[column] += 1
            values[column] = merge(rules[column], values[column], row[column], counts[column])


@kernel
def merge(rule: int, so_far: float, value: float, count: float) -> float:
    """`count` includes the new value. Under `COUNT`, that is how many rows it stands for."""
    if count == 1 or rule == LAST:
        return value
    if rule == MEAN:
        return so_far + (value - so_far) / count
    if rule in (SUM, COUNT):
        return so_far + value
    return min(so_far, value) if rule == MIN else max(so_far, value)
