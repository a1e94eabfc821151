"""Find the steps that labels belong to, where each event is a step. On a grid, a label is simply a late row."""

from typing import NamedTuple

import numpy as np

from bptt_engine.events import Events, starts
from bptt_engine.spec import ModelSpec
from bptt_engine.state.cache import StreamCache
from bptt_engine.timeline.aggregation import PlacedRows
from bptt_engine.timeline.grid import outcomes_alone

DISORDER_STEPS = 512
"""A label's event is found even if older events came up to so many steps after it."""
NO_STEP = -1


class Labels(NamedTuple):
    owners: np.ndarray
    """Indexes into the streams of the call, ascending."""
    values: np.ndarray
    times: np.ndarray | None


def label_rows(spec: ModelSpec, cache: StreamCache, streams: np.ndarray, events: Events) -> np.ndarray:
    """Which rows label an earlier step. One with outcomes alone may also be a new step whose inputs are missing."""
    if spec.on_grid or not (alone := outcomes_alone(spec, events.values)).any():
        return np.zeros(len(events), bool)
    others = np.append(0, np.cumsum(~alone))
    first, stop = starts(events.counts), np.cumsum(events.counts)
    other_counts, clocks = others[stop] - others[first], cache.position.view.clock[streams]
    is_asked = (other_counts < events.counts) & (clocks["next_step"] > 0)
    has_ended = is_asked & (clocks["in_sequence"] == 0)
    newest = np.full((len(streams), cache.layout.width), np.nan)
    steps = (clocks["next_step"] - 1 - has_ended * spec.ends_take_a_step)[is_asked]
    newest[is_asked] = cache.history.read(cache.slots[streams[is_asked]], steps, np.ones_like(steps)).steps["actual"]

    is_labelled = ~np.isnan(newest[:, len(spec.columns) - len(spec.outcomes) : len(spec.columns)]).all(axis=1)
    awaits_label = has_ended & ~(is_labelled & (other_counts > 0))
    chosen = np.repeat(awaits_label, events.counts) & (others[1:] == np.repeat(others[first], events.counts))
    if events.times is not None:
        for index in np.flatnonzero(other_counts < events.counts).tolist():
            own = np.s_[first[index] : stop[index]]
            chosen[own] |= alone[own] & _is_past(events.times[own], ~alone[own], newest[index, -1])
    return chosen


def _is_past(times: np.ndarray, has_inputs: np.ndarray, newest_time: float) -> np.ndarray:
    """Whether each of a stream's rows has the time of a step, or lies before one that came earlier."""
    reached = np.fmax.accumulate(np.append(newest_time, times))[:-1]
    return (times <= reached) | np.isin(times, times[has_inputs])


def take_labels(events: Events, values: np.ndarray, chosen: np.ndarray) -> Labels:
    owners = np.repeat(np.arange(len(events.counts)), events.counts)
    return Labels(owners[chosen], values[chosen], None if events.times is None else events.times[chosen])


def with_labels(
    spec: ModelSpec, cache: StreamCache, streams: np.ndarray, rows: PlacedRows, labels: Labels
) -> tuple[PlacedRows, int]:
    """The rows, followed in each stream by its labels as late rows; and how many labels found no step."""
    if labels.times is None:
        steps = cache.position.view.steps[streams[labels.owners]] - 1 - spec.ends_take_a_step
        steps[_are_superseded(labels)] = NO_STEP
    else:
        steps, first = np.empty(len(labels.owners), np.int64), starts(rows.counts)
        owners, begins, counts = np.unique(labels.owners, return_index=True, return_counts=True)
        for owner, begin, count in zip(owners.tolist(), begins.tolist(), counts.tolist(), strict=True):
            own, new = np.s_[begin : begin + count], np.s_[first[owner] : first[owner] + rows.counts[owner]]
            times = labels.times[own]
            stored_steps, stored = _steps_since(cache, streams[owner], times.min())
            known_steps, known = np.append(stored_steps, rows.steps[new]), np.concatenate([stored, rows.values[new]])
            steps[own] = _steps_at(times, labels.values[own], known_steps, known)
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


def _are_superseded(labels: Labels) -> np.ndarray:
    """Without times, all of a stream's labels are for one step. That keeps only the last value of each outcome."""
    superseded = np.ones(len(labels.owners), bool)
    for column in labels.values.T:
        rows = np.flatnonzero(~np.isnan(column))
        superseded[rows[np.diff(labels.owners[rows], append=NO_STEP) != 0]] = False
    return superseded


def _steps_since(cache: StreamCache, stream: int, earliest: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps of the history that a label of this time or later may belong to, and their values."""
    slots, oldest = cache.slots[[stream]], cache.oldest_steps(np.array([stream]))
    stop = cache.position.view.steps[[stream]]
    first = cache.history.search_back(slots, oldest, stop, lambda found: found.steps["actual"][:, -1] < earliest)
    first = np.maximum(first - DISORDER_STEPS, oldest)
    return np.arange(first[0], stop[0]), cache.history.read(slots, first, stop - first).steps["actual"]


def _steps_at(times: np.ndarray, labels: np.ndarray, steps: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each label, the newest of these steps that is not later. Steps of its very time take their labels in turn."""
    order = np.argsort(values[:, -1], kind="stable")  # The step of an end has no time, and so comes last.
    step_times, known = values[order, -1], values[order, :-1]
    first, stop = np.searchsorted(step_times, times), np.searchsorted(step_times, times, side="right")
    places = stop - 1
    has_own_step = stop - first == 1  # Only such a label may replace the one that its step has.
    is_shared = np.bincount(stop)[stop] > 1
    for at in np.flatnonzero((stop > 0) & (~has_own_step | is_shared)).tolist():
        if not has_own_step[at]:
            places[at] = _open_place(known, np.arange(min(first[at], places[at]), stop[at]), labels[at])
        if places[at] != NO_STEP:
            np.copyto(known[places[at]], labels[at], where=~np.isnan(labels[at]))
    return np.where(places == NO_STEP, NO_STEP, steps[order[places]])


def _open_place(known: np.ndarray, places: np.ndarray, label: np.ndarray) -> int:
    """The first of these places that lacks the label's outcomes, or else one that does not contradict them."""
    given = ~np.isnan(label)
    found = known[places][:, given]
    lacking = np.isnan(found)
    fitting = np.append(places[lacking.all(axis=1)], places[(lacking | (found == label[given])).all(axis=1)])
    return int(fitting[0]) if len(fitting) else NO_STEP
