"""Decide what a request adds to its streams: skip what was sent before, count late rows, and refuse gaps."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bptt_engine.errors import ConflictError, DataError, TooLargeError
from bptt_engine.events import Events, starts
from bptt_engine.spec import ModelSpec
from bptt_engine.state.layout import EVENT_LEDGER, GRID_LEDGER, LEDGER, UNTIMED_LEDGER
from bptt_engine.timeline.grid import Placement, describe_interval, place, plan_like
from bptt_engine.timeline.placement import PLAN
from bptt_engine.timeline.resends import count_resent

FEW_REPEATS = 8
"""Rows that may share steps however short the stream is."""
CROWDED_SHARE = 0.25
CROWDING_MEMORY_ROWS = 512
MOST_EPOCHS = 1000
MOST_PREDICTED_STREAMS = 10_000


class Admission(NamedTuple):
    events: Events
    """The same streams, without the rows that were sent before."""
    ledgers: np.ndarray
    accepted: int
    """The rows of `events`, late ones included."""
    duplicates: int
    late: int
    plans: np.ndarray
    """(streams,): the accepted rows that are plans, and are not followed by a row with a target."""


def ledger_dtype(spec: ModelSpec) -> np.dtype:
    """The smallest ledger that serves a settled model."""
    if spec.on_grid:
        return LEDGER if spec.aggregate else GRID_LEDGER
    return UNTIMED_LEDGER if spec.time_column is None else EVENT_LEDGER


def admit(
    spec: ModelSpec, ledgers: np.ndarray, names: list[str], events: Events, *, offset: int | None = None
) -> Admission:
    """Admit events against their streams' ledgers, changing neither."""
    offered, ledgers, late, plans = len(events), _copy(ledgers), 0, np.zeros_like(events.counts)
    if offset is not None:
        events = _from_offset(spec, ledgers, names, events, offset)
    elif events.times is not None and (spec.aggregate or not spec.on_grid):
        events = _without_resent_rows(spec, ledgers, events)
    if spec.on_grid:
        clocks = ledgers["clock"]
        if offset is None and events.ends.any():
            events = replace(events, ends=events.ends & ~_is_stale(clocks, _without_plans(spec, events)))
        placement = place(spec, clocks, events)
        late = int(placement.late.sum())
        _refuse_crowding(spec, ledgers, names, events, placement if late or placement.shared.any() else None)
        if spec.future_covariates:
            plans = _count_plans(spec, events, placement)
    if spec.training.method == "full":
        _refuse_long_sequences(spec, ledgers, names, events)
    if offset is None:
        # Plans often come from another sender. If they took offsets, the next real rows would pass for resent ones.
        ledgers["next_offset"] += events.counts - plans
    else:
        ledgers["next_offset"] = np.maximum(ledgers["next_offset"], offset + offered)
    return Admission(events, ledgers, len(events), offered - len(events), late, plans)


def check_epochs(spec: ModelSpec, names: list[str], events: Events, epochs: int, *, end_sequence: bool) -> None:
    """Further epochs are read from the history, so it has to hold each sequence whole."""
    if not 1 <= epochs <= MOST_EPOCHS:
        raise DataError(f"Give epochs from 1 to {MOST_EPOCHS:,}, not {epochs:,}.")
    if epochs == 1:
        return
    if not end_sequence:
        raise DataError("Only complete sequences can be learned several times: give end_sequence=true with epochs.")
    if not spec.learning:
        raise ConflictError("This model's learning is false, so epochs would do nothing. Turn it on first.")
    if not spec.aggregate and events.counts.max(initial=0) > spec.history_steps:
        raise TooLargeError(
            f"Stream {names[events.counts.argmax()]!r} has {events.counts.max():,} rows, but epochs repeat only what "
            f"the history keeps ({spec.history_steps:,} steps). Create the model with more history_steps."
        )


def admit_for_prediction(spec: ModelSpec, names: list[str], events: Events) -> Events:
    """The events of streams that begin here, ended where rows could otherwise be left waiting for their steps."""
    if len(names) > MOST_PREDICTED_STREAMS:
        raise TooLargeError(
            f"This body has {len(names):,} streams. Predict up to {MOST_PREDICTED_STREAMS:,} at a time."
        )
    events = admit(spec, np.zeros(len(names), ledger_dtype(spec)), names, events).events
    return replace(events, ends=np.full(len(names), spec.on_grid and not spec.ends_take_a_step))


def _without_plans(spec: ModelSpec, events: Events) -> Events:
    return events.where(~plan_like(spec, events.values)) if spec.future_covariates else events


def _rows_through(spec: ModelSpec, events: Events, counts: np.ndarray) -> np.ndarray:
    """How many of each stream's first rows it takes to have `counts` that are not like plans."""
    if not spec.future_covariates:
        return counts
    first, others = starts(events.counts), np.flatnonzero(~plan_like(spec, events.values))
    last = np.append(others, 0)[np.searchsorted(others, first) + counts - 1]
    return np.where(counts > 0, last + 1 - first, 0)


def _count_plans(spec: ModelSpec, events: Events, placement: Placement) -> np.ndarray:
    trailing_from = starts(events.counts) + _rows_through(spec, events, _without_plans(spec, events).counts)
    owners = np.repeat(np.arange(len(events.counts)), placement.counts)
    counted = (placement.steps == PLAN) & (placement.sources >= trailing_from[owners])
    return np.bincount(owners[counted], minlength=len(events.counts))


def _copy(ledgers: np.ndarray) -> np.ndarray:
    """NumPy copies records field by field, many times slower than it copies their bytes."""
    return np.ascontiguousarray(ledgers).view(np.uint8).copy().view(ledgers.dtype)


def _from_offset(spec: ModelSpec, ledgers: np.ndarray, names: list[str], events: Events, offset: int) -> Events:
    if len(names) != 1:
        raise DataError(
            f"An offset counts one stream's events, but this body has {len(names)} streams. "
            "Send an Idempotency-Key header instead."
        )
    expected = int(ledgers["next_offset"][0])
    if not 0 <= offset <= expected:
        raise ConflictError(
            f"Stream {names[0]!r} expects offset {expected}, but this chunk starts at {offset}. "
            f"Nothing was stored. Resend from offset {expected}."
        )
    if offset == expected:
        return events
    known = min(expected - offset, len(events))
    if spec.future_covariates and events.times is not None:
        # Only plans can have had the offsets of rows that lie ahead, and these rows replace them.
        known = min(known, _rows_behind(ledgers["clock"][0], events.times))
    # An end that lies behind the newest event is a resent one. At the newest, it is new or ends nothing.
    return replace(
        events.select(np.array([0]), np.array([known]), events.counts - known),
        ends=events.ends & (offset + len(events) >= expected),
    )


def _rows_behind(clock: np.void, times: np.ndarray) -> int:
    """How many of these ascending times are not after the stream's newest row."""
    if not (clock["held"] or clock["next_step"]):
        return 0
    newest = clock["held_times"][clock["held"] - 1] if clock["held"] else clock["newest_time"]
    return int(np.searchsorted(times, newest, side="right"))


def _without_resent_rows(spec: ModelSpec, ledgers: np.ndarray, events: Events) -> Events:
    """Plans are never taken for resent: one may come back after another has replaced it."""
    others = _without_plans(spec, events)
    resent = count_resent(spec, ledgers["sent"], others)
    if not np.count_nonzero(resent):
        return events
    skipped = _rows_through(spec, events, resent)
    rest = events.select(np.arange(len(resent)), skipped, events.counts - skipped)
    return replace(rest, ends=rest.ends & ((resent < others.counts) | (resent == 0)))


def _is_stale(clocks: np.ndarray, events: Events) -> np.ndarray:
    """A chunk that lies wholly behind its stream must not end the sequence that has begun since."""
    if events.times is None or not len(events):
        return np.zeros_like(events.ends)
    last_times = events.times[np.maximum(np.cumsum(events.counts) - 1, 0)]
    reached = np.where(clocks["held"] > 0, last_times <= clocks["newest_time"], last_times < clocks["newest_time"])
    vouched = clocks["trusted_index"] >= clocks["newest_index"]
    return (events.counts > 0) & (clocks["next_step"] > 0) & reached & (vouched | (clocks["held"] > 0))


def _refuse_crowding(
    spec: ModelSpec, ledgers: np.ndarray, names: list[str], events: Events, placement: Placement | None
) -> None:
    rows, shared = ledgers["recent_rows"], ledgers["recent_shared"]
    rows += events.counts
    if placement is None or spec.aggregate:
        return
    # Older rows fade only when there is something to weigh them against, which keeps the usual request cheap.
    earlier = rows - events.counts
    kept = CROWDING_MEMORY_ROWS / np.maximum(earlier, CROWDING_MEMORY_ROWS)
    rows[:] = earlier * kept + events.counts
    shared[:] = shared * kept + placement.shared
    crowded = (placement.shared > 0) & (shared > FEW_REPEATS) & (shared > CROWDED_SHARE * rows)
    if crowded.any():
        stream = int(crowded.argmax())
        interval = describe_interval(spec, ledgers["clock"][stream])
        raise DataError(
            f"Rows of stream {names[stream]!r} keep sharing a {f'step of {interval}' if interval else 'time'}: "
            f"{shared[stream]:.0f} of the last {rows[stream]:.0f} would replace another. Create the model with an "
            'aggregate and an interval, such as {"aggregate": "sum", "interval": "1d"}, to combine them, or with '
            '{"interval": "event"} to make each row a step. If clocks went back, give it a timezone.'
        )


def _refuse_long_sequences(spec: ModelSpec, ledgers: np.ndarray, names: list[str], events: Events) -> None:
    if spec.on_grid:
        clocks = ledgers["clock"]
        ended = (clocks["in_sequence"] == 0) & spec.ends_take_a_step
        lengths = clocks["next_step"] - clocks["sequence_start"] - ended
    else:
        lengths = ledgers["sequence_rows"] + events.counts
        ledgers["sequence_rows"] = np.where(events.ends, 0, lengths)
    if len(lengths) and lengths.max() > spec.training.max_sequence_steps:
        raise DataError(
            f"The sequence of stream {names[lengths.argmax()]!r} would have {lengths.max()} steps, but method 'full' "
            f"keeps at most training.max_sequence_steps ({spec.training.max_sequence_steps}). End sequences sooner "
            "with end_sequence=true, or create the model with a higher limit or method 'truncated'."
        )
