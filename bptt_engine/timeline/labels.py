"""Find the steps that labels belong to, where each event is a step. On a grid, a label is simply a late row."""

from typing import NamedTuple

import numpy as np

from bptt_engine.events import Events, starts
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.timeline.aggregation import PlacedRows

FIRST_SEARCH_STEPS, SEARCH_GROWTH = 64, 8
NO_STEP = -1


class Labels(NamedTuple):
    owners: np.ndarray
    """Indexes into the streams of the call, ascending."""
    values: np.ndarray
    times: np.ndarray | None


def label_rows(spec: ModelSpec, clocks: np.ndarray, events: Events) -> np.ndarray:
    """Which rows label an earlier step: those with outcomes alone that have a time, or that follow an end."""
    if spec.on_grid or not spec.outcomes:
        return np.zeros(len(events), bool)
    known = ~np.isnan(events.values)
    inputs = len(spec.columns) - len(spec.outcomes)
    alone = known[:, inputs:].any(axis=1) & ~known[:, :inputs].any(axis=1)
    if not alone.any():
        return alone
    others = np.append(0, np.cumsum(~alone))
    first, stop = starts(events.counts), np.cumsum(events.counts)
    if events.times is not None:
        return alone & np.repeat((clocks["next_step"] > 0) | (others[stop] > others[first]), events.counts)
    has_ended = (clocks["next_step"] > 0) & (clocks["in_sequence"] == 0)
    return np.repeat(has_ended, events.counts) & (others[1:] == np.repeat(others[first], events.counts))


def take_labels(events: Events, values: np.ndarray, chosen: np.ndarray) -> Labels:
    owners = np.repeat(np.arange(len(events.counts)), events.counts)
    return Labels(owners[chosen], values[chosen], None if events.times is None else events.times[chosen])


def with_labels(
    spec: ModelSpec, cache: StreamCache, streams: np.ndarray, rows: PlacedRows, labels: Labels
) -> tuple[PlacedRows, int]:
    """The rows, followed in each stream by its labels as late rows; and how many labels found no step."""
    if labels.times is None:
        steps = cache.position.view.steps[streams[labels.owners]] - 1 - spec.ends_take_a_step
    else:
        steps, first = np.empty(len(labels.owners), np.int64), starts(rows.counts)
        owners, begins, counts = np.unique(labels.owners, return_index=True, return_counts=True)
        for owner, begin, count in zip(owners.tolist(), begins.tolist(), counts.tolist(), strict=True):
            own, new = np.s_[begin : begin + count], np.s_[first[owner] : first[owner] + rows.counts[owner]]
            steps[own] = _steps_at(cache, streams[owner], labels.times[own], rows.steps[new], rows.values[new, -1])
    found = steps != NO_STEP
    values = np.full((np.count_nonzero(found), cache.layout.width), np.nan)  # The step keeps its own time.
    values[:, : len(spec.columns)] = labels.values[found]
    owners = np.concatenate([np.repeat(np.arange(len(streams)), rows.counts), labels.owners[found]])
    order = np.argsort(owners, kind="stable")
    joined = PlacedRows(
        np.bincount(owners, minlength=len(streams)),
        rows.ends,
        np.concatenate([rows.steps, steps[found]])[order],
        np.concatenate([rows.values, values])[order],
    )
    return joined, int(np.count_nonzero(~found))


def _steps_at(cache: StreamCache, stream: int, wanted: np.ndarray, steps: np.ndarray, times: np.ndarray) -> np.ndarray:
    """For each time, the newest step that is not later. `steps` and `times` are those not yet in the history."""
    one = np.array([stream])
    stop, oldest, size = cache.position.view.steps[stream], cache.oldest_steps(one)[0], FIRST_SEARCH_STEPS
    while stop > oldest and not (times <= wanted.min()).any():
        first = max(oldest, stop - size)
        stored = cache.history.read(cache.slots[one], np.array([first]), np.array([stop - first])).steps
        steps, times = np.append(np.arange(first, stop), steps), np.append(stored["actual"][:, -1], times)
        stop, size = first, size * SEARCH_GROWTH
    order = np.argsort(times, kind="stable")  # The step of an end has no time, and so comes last.
    places = np.searchsorted(times[order], wanted, side="right")
    return np.append(NO_STEP, steps[order])[places]
